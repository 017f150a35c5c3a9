"""Images through each API's official client, a batch file and `tokenmill chat`."""

import base64
import io
import json
from unittest import mock

import anthropic
import openai
import pytest

from tests.support.images import data_url, file_of, image_host, part, user
from tests.support.server import running_server, wait_until
from tests.support.vision import picture
from tokenmill.cli.main import main

A, B = picture(), picture(40, 100, seed=1)
CHAT, BODY_BYTES = "/v1/chat/completions", 4000
CUT = file_of(B)[:900]
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
AGENT = [
    user(part(A), "Compare"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    user("Here:", part(B)) | {"role": "tool", "tool_call_id": "1"},
]


@pytest.fixture(scope="module")
def host():
    with mock.patch.dict("os.environ", no_proxy="*"), image_host({"/b": file_of(B)}) as host:
        yield host


@pytest.fixture(scope="module")
def server(tiny_vision_model, host):
    """Each image is larger than its limit on a body."""
    options = {"max_body_bytes": BODY_BYTES, "max_body_image_bytes": 2**16}
    with running_server(tiny_vision_model, options, allowed_media_domains=[host.host]) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def prompts(server):
    """The ids and the placed images of each request that runs."""
    seen, original = [], server.llm.stream

    def stream(request):
        sequence = request.choices[0].sequence
        seen.append((sequence.prompt, sequence.media))
        return original(request)

    with mock.patch.object(server.llm, "stream", stream):
        yield seen


def block(image):
    data = base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def input_image(image):
    return {"type": "input_image", "image_url": data_url(image)}


def anthropic_agent(result):
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    answer = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": user("Here:", result)["content"],
    }
    return [user(block(A), "Compare"), {"role": "assistant", "content": [call]}, user(answer)]


def responses_agent(result):
    output = [{"type": "input_text", "text": "Here:"}, result]
    return [
        user(input_image(A), {"type": "input_text", "text": "Compare"}),
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": output},
    ]


def test_the_three_apis_run_and_count_the_same_prompt(server, client, claude, prompts, host):
    client.chat.completions.create(model="tiny", messages=AGENT, max_tokens=1)
    items = responses_agent(input_image(B))
    client.responses.create(model="tiny", input=items, max_output_tokens=1)
    by_url = {"type": "image", "source": {"type": "url", "url": f"http://{host.host}/b"}}
    for result in (block(B), by_url):
        claude.messages.create(model="tiny", messages=anthropic_agent(result), max_tokens=1)
    ids, media = prompts[0]
    assert len(media) == 7 + 7
    assert prompts == [(ids, media)] * 4

    as_in_a_chat = responses_agent(part(B) | {"type": "input_image"})
    assert server.post("/v1/responses/input_tokens", input=as_in_a_chat)["input_tokens"] == len(ids)
    assert server.post("/tokenize", messages=AGENT)["tokens"] == list(ids)
    counted = claude.messages.count_tokens(model="tiny", messages=anthropic_agent(block(B)))
    assert counted.input_tokens == len(ids)
    assert client.responses.input_tokens.count(model="tiny", input=items).input_tokens == len(ids)


def test_only_the_text_parts_of_one_message_are_left_to_the_template(server, prompts):
    def prompt(path, **fields):
        server.post(path, **fields)
        return server.llm.tokenizer.decode(list(prompts[-1][0]))

    texts = [{"type": "input_text", "text": text} for text in "ab"]
    assert "User: ab<" in prompt(CHAT, messages=[user("a", "b")], max_tokens=1)
    assert "User: ab<" in prompt("/v1/responses", input=[user(*texts)], max_output_tokens=1)
    source = {"type": "text", "media_type": "text/plain", "data": "e"}
    document = {"type": "document", "title": "d", "source": source}
    messages = [user("a", "b"), user("c", document, "f", block(A))]
    assert "User: ab\nc\nd\ne\nf<" in prompt("/v1/messages", messages=messages, max_tokens=1)
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}
    note = "Here:\n[The document was left out, because this model cannot read it.]"
    assert note in prompt("/v1/messages", messages=anthropic_agent(pdf), max_tokens=1)


def test_a_stored_response_keeps_its_images(server, client, prompts):
    items = responses_agent(input_image(B))
    first = client.responses.create(model="tiny", input=items, max_output_tokens=1)
    encoded = server.metrics()["encoded_media_total"]
    second = client.responses.create(
        model="tiny", input="And?", previous_response_id=first.id, max_output_tokens=1
    )
    assert prompts[1][1] == prompts[0][1]
    assert second.usage.input_tokens_details.cached_tokens >= prompts[0][1][-1].end
    assert server.metrics()["encoded_media_total"] == encoded > 0
    listed = client.responses.input_items.list(first.id, order="asc").data
    assert listed[0].content[0].image_url == data_url(A)
    assert listed[2].output[1].image_url == data_url(B)


def test_a_damaged_image_is_named_in_each_apis_own_terms(server):
    for path, fields, where in [
        (CHAT, {"messages": [user(part(A), "and", part(CUT))]}, "messages[0].content[2]"),
        ("/v1/responses", {"input": responses_agent(input_image(CUT))}, "input[2].output[1]"),
        (
            "/v1/messages",
            {"messages": anthropic_agent(block(CUT)), "max_tokens": 1},
            "messages[2].content[0].content[1]",
        ),
    ]:
        error = server.refusal(path, **fields, stream=True)
        assert error["message"].startswith(f"{where}: the image is damaged")
    assert server.llm.num_unfinished == 0


def test_what_cannot_be_honoured_is_refused(server):
    settings = {"mm_processor_kwargs": {"max_pixels": 9}, "max_tokens": 1}
    assert server.refusal(CHAT, messages=AGENT, **settings)["param"] == "mm_processor_kwargs"
    assert server.post(CHAT, messages=[user("Hello")], **settings)
    by_id = user({"type": "input_image", "file_id": "file-1"})
    assert "file id" in server.refusal("/v1/responses", input=[by_id])["message"]


def test_vllms_short_form_of_a_part(server):
    short = [user({"image_url": data_url(A), "uuid": "a"})]
    assert server.post("/tokenize", messages=short) == server.post(
        "/tokenize", messages=[user(part(A))]
    )


def test_images_and_text_have_a_limit_each_in_a_body(server):
    assert len(data_url(A)) > BODY_BYTES
    error = server.refusal(CHAT, 413, messages=[user(part(A), "a" * BODY_BYTES)])
    assert "--max-body-bytes" in error["message"]
    error = server.refusal(CHAT, 413, messages=[user(*[part(A)] * 20)])
    assert "--max-body-image-bytes" in error["message"]


def test_a_finished_request_holds_no_image(tiny_vision_model):
    options = {"mm_processor_cache_gb": 0, "max_queued_image_bytes": 1}
    with running_server(tiny_vision_model, **options) as server:
        for stream in (False, True, False):
            body = {"messages": AGENT, "max_tokens": 2, "stream": stream}
            assert server.http.post(CHAT, json=body).status_code == 200
            wait_until(lambda: not server.llm._preparer.images.cache.uncached_bytes, 10)


def test_the_card_says_that_it_takes_images(client):
    assert client.models.retrieve("tiny").input_modalities == ["text", "image"]


def test_a_batch_file(server, tiny_vision_model, tmp_path):
    (tmp_path / "a.png").write_bytes(file_of(A))
    bodies = [
        {"messages": messages, "max_tokens": 3, "temperature": 0, "logprobs": True}
        for messages in (
            AGENT,
            [user(part(f"file://{tmp_path}/a.png"), "Compare"), *AGENT[1:]],
            [user(part(CUT))],
            [user(part(A), "a" * BODY_BYTES)],
        )
    ]
    lines = (
        json.dumps({"custom_id": n, "url": CHAT, "body": body}) for n, body in enumerate(bodies)
    )
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    flags = f"--num-threads 1 --kv-cache-memory-bytes 16M --max-body-bytes {BODY_BYTES} "
    flags += f"--allowed-local-media-path {tmp_path} --limit-mm-per-prompt image=2 "
    flags += f"--allowed-media-domains a.example b.example -i {source} -o {tmp_path}/out.jsonl"
    main(["run-batch", tiny_vision_model, *flags.split()])
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    expected = server.post(CHAT, **bodies[0])["choices"]
    assert [record["response"]["body"]["choices"] for record in records[:2]] == [expected] * 2
    assert "messages[0].content[0]: the image is damaged" in json.dumps(records[2])
    assert "--max-body-bytes" in json.dumps(records[3])


def test_chat_attaches_images(server, tiny_vision_model, prompts, tmp_path, monkeypatch, capsys):
    files = {"a": file_of(A), "b b": file_of(B, "BMP"), "notes": b"BMW", "cut": CUT}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    flags = ["--temperature", "0", "--max-tokens", "3", "--attach", "notes", "--attach", "a"]
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\n/attach 'b b'\nAnd?\n"))
    main(["chat", "--url", server.url, *flags])
    first = capsys.readouterr().out.splitlines()[0]
    answer = {"role": "assistant", "content": first}
    messages = [user(part(A), "BMW\n\nWhat?"), answer, user(part(B), "And?")]
    server.post(CHAT, messages=messages, max_tokens=1)
    assert prompts[1] == prompts[2]

    main(["chat", tiny_vision_model, "--num-threads", "1", *flags, "-q", "What?"])
    assert capsys.readouterr().out == first + "\n"
    with pytest.raises(SystemExit, match="1"):
        main(["chat", "--url", server.url, "--attach", "cut", "-q", "What?"])
    assert "cut: the image is damaged" in capsys.readouterr().err
