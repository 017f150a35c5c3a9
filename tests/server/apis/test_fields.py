"""The fields of vLLM and SGLang on completions and chat completions."""

import json
import logging
import re
from pathlib import Path

import openai
import pytest

from tests.support.models import write_llama
from tests.support.sentencepiece import sentencepiece_tokenizer
from tests.support.server import running_server
from tests.support.tools import CHAT_TOOLS
from tokenmill.server.apis.common import wire

C, CH = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
BOTH = pytest.mark.parametrize(
    ("path", "prompt"), [(C, {"prompt": "a"}), (CH, {"messages": HELLO})]
)
FIM = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<|endoftext|>"]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A server whose tokenizer is SentencePiece's, adds BOS and has fill-in-the-middle tokens."""
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_special_tokens(FIM)
    folder = Path(write_llama(tmp_path_factory.mktemp("sp"), vocab_size=tokenizer.get_vocab_size()))
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}</s>{% endfor %}"
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with running_server(str(folder)) as running:
        yield running


def choice(server, path=C, **body):
    return server.post(path, **{"max_tokens": 3, "temperature": 0, **body})["choices"][0]


def text(reply):
    return reply["text"] if "text" in reply else reply["message"]["content"]


@BOTH
def test_one_error_names_every_refused_field_with_its_way_out(server, path, prompt):
    error = server.refusal(path, **prompt, best_of=2, stop_regex="a+", lora_path="/x", rid="fine")
    assert error["param"] == "best_of"
    assert re.fullmatch(
        "best_of is not supported: .*use_beam_search; stop_regex is not supported: use stop.*; "
        "lora_path is not supported: name the adapter.*",
        error["message"],
    )


@pytest.mark.parametrize(
    "idle",
    [
        {"early_stopping": True, "watermarking": True, "watermark": False},
        {"regex": "", "ebnf": "", "json_schema": "", "extra_key": "", "input_ids": []},
        {"no_stop_trim": False, "include_stop_str_in_output": True},
        {"rid": ["one"], "reasoning": True},
        {"rid": "one", "request_id": "two"},
    ],
)
def test_what_could_change_no_reply_is_not_refused(server, idle):
    assert choice(server, CH, messages=HELLO, **idle) == choice(server, CH, messages=HELLO)


def test_a_field_without_effect_is_logged_once(server, caplog):
    wire._note_once.cache_clear()
    idle = {"store": True, "verbosity": "low", "stream_interval": 4, "return_hidden_states": False}
    plain = choice(server, CH, messages=HELLO)
    with caplog.at_level(logging.INFO, wire.logger.name):
        assert [choice(server, CH, messages=HELLO, **idle) for _ in range(2)] == [plain] * 2
    notes = [line for line in caplog.messages if "has no effect" in line]
    assert [note.split()[3] for note in notes] == list(idle)


@BOTH
@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ({"regex": "m[i]ll"}, "mill"),
        ({"ebnf": 'root ::= "mi" "ll"'}, "mill"),
        ({"json_schema": '{"const": 7}'}, "7"),
    ],
)
def test_sglangs_constraints_are_enforced(server, path, prompt, field, expected):
    assert text(choice(server, path, **prompt, **field, max_tokens=20)) == expected


def test_sglangs_other_spellings(server):
    with server.saying("a mill by"):
        reply = server.post(C, prompt="a", stop="mill", no_stop_trim=True, rid="mine")
    assert (reply["id"], reply["choices"][0]["text"]) == ("cmpl-mine", "a mill")
    assert server.refusal(C, prompt="a", rid=5)["param"] == "request_id"
    replies = [server.post(C, prompt=[9] * 40, max_tokens=0, extra_key=key) for key in "xyx"]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert [count > 0 for count in cached] == [False, False, True]


@pytest.mark.parametrize(
    ("reasoning", "ending"), [({"effort": "none"}, "</think>"), ({"enable": True}, "<think>")]
)
def test_sglangs_reasoning_object_reaches_the_template(thinker, reasoning, ending):
    body = {"messages": HELLO, "max_tokens": 1, "return_prompt_text": True}
    assert thinker.post(CH, **body, reasoning=reasoning)["prompt_text"].endswith(ending)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (C, {"prompt": [5] * 2049}),
        (C, {"prompt": ["a", " a" * 2049], "stream": True}),
        (C, {"prompt": "a b " * 50_000}),
        (CH, {"messages": [{"role": "user", "content": " a" * 2049}]}),
        ("/v1/responses", {"input": " a" * 2049}),
    ],
)
def test_a_prompt_over_the_context_is_told_as_litellm_and_langchain_expect(server, path, body):
    error = server.refusal(path, **body)
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 2048 tokens")
    assert "context_length_exceeded" in error["message"]


@pytest.mark.parametrize(
    ("side", "kept"), [("right", [10, 11]), ("left", [13, 14]), (None, [13, 14])]
)
def test_truncation_side(server, side, kept):
    cut = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    assert choice(server, prompt=[10, 11, 12, 13, 14], **cut)["prompt_token_ids"] == kept


@pytest.mark.parametrize(("side", "keep"), [("right", 4), ("left", 4), ("left", 1)])
def test_truncation_keeps_bos_as_the_tokenizers_library_does(pieces, side, keep):
    reference = sentencepiece_tokenizer()
    reference.enable_truncation(keep, direction=side)
    ids = reference.encode("wxyz").ids
    cut = {"truncate_prompt_tokens": keep, "truncation_side": side, "return_token_ids": True}
    reply = choice(pieces, prompt="wxyz", echo=True, logprobs=0, max_tokens=0, **cut)
    assert (reply["prompt_token_ids"], reply["text"]) == (ids, reference.decode(ids))
    assert len(reply["logprobs"]["tokens"]) == keep - 1


def test_logprob_token_ids_are_scored_as_in_a_prompt(server):
    labels, settings = [5000, 42, 31000], {"return_tokens_as_token_ids": True, "logprobs": 1}
    reply = choice(server, prompt=[7, 8], echo=True, logprob_token_ids=labels, **settings)
    _, echoed, first, *rest = reply["logprobs"]["top_logprobs"]
    assert len(echoed) == 2  # The prompt keeps its likeliest token.
    assert [len(position) for position in (first, *rest)] == [4] * 3
    for label in labels:
        scored = choice(server, prompt=[7, 8, label], echo=True, max_tokens=0, **settings)
        assert first[f"token_id:{label}"] == scored["logprobs"]["token_logprobs"][-1]

    chunks = server.events(CH, messages=HELLO, max_tokens=2, logprob_token_ids=labels, **settings)
    scores = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    positions = [position for each in scores if each for position in each["content"]]
    listed = [{top["token"] for top in position["top_logprobs"]} for position in positions]
    assert listed == [{f"token_id:{label}" for label in labels}] * 2


@BOTH
@pytest.mark.parametrize(
    "body",
    [
        {"logprob_token_ids": [5]},
        {"logprob_token_ids": [10**6], "logprobs": True},
        {"logprob_token_ids": list(range(257)), "logprobs": True},
    ],
)
def test_bad_logprob_token_ids_are_refused(server, path, prompt, body):
    assert server.refusal(path, **prompt, **body)["param"] == "logprob_token_ids"


def test_what_was_not_asked_for_is_null_in_the_clients_objects(client):
    (completed,) = client.completions.create(model="tiny", prompt="a", max_tokens=1).choices
    assert completed.prompt_logprobs is completed.token_ids is completed.prompt_token_ids is None
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 2}
    reply = client.chat.completions.create(**body)
    assert reply.prompt_logprobs is reply.prompt_token_ids is reply.choices[0].token_ids is None
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**body, stream=True)]
    for message in (reply.choices[0].message, *(chunk.delta for chunk in chunks)):
        assert message.reasoning is message.reasoning_content is None
    assert {chunk.stop_reason for chunk in chunks} == {None}


def test_the_clients_stream_helper_joins_reasoning_across_the_nulls(thinker):
    with (
        openai.OpenAI(base_url=f"{thinker.url}/v1", api_key="none") as client,
        thinker.saying("<think>Let me see.</think>Yes."),
        client.chat.completions.stream(model="tiny", messages=HELLO) as stream,
    ):
        message = stream.get_final_completion().choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "Yes.")


@pytest.mark.parametrize(
    ("settings", "extras"),
    [
        ({"max_completion_tokens": 1, "stream": False}, {"content": None}),
        ({"max_tokens": 1}, {"provider_specific_fields": {"refusal": None, "reasoning": None}}),
    ],
    ids=["langchain", "litellm"],
)
def test_a_tool_round_trip_as_frameworks_send_it(server, settings, extras):
    function = {"arguments": '{"city": "Oslo"}', "name": "weather"}
    calls = [{"type": "function", "id": "call_1", "function": function}]
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": calls, **extras},
        {"content": "Hail", "role": "tool", "tool_call_id": "call_1"},
    ]
    reply = server.post(
        CH, messages=messages, tools=CHAT_TOOLS, return_prompt_text=True, **settings
    )
    assert re.search("Oslo.*Hail", reply["prompt_text"], re.DOTALL)
    assert "None" not in reply["prompt_text"]


def test_continuous_usage_starts_at_zero_and_never_falls(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": HELLO, "n": 2, "max_tokens": 3, "ignore_eos": True}
    chunks = server.events(CH, **body, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert [chunk["choices"][0]["delta"]["role"] for chunk in chunks[:2]] == ["assistant"] * 2
    assert (counts[:2], counts[-1], counts) == ([0, 0], 6, sorted(counts))


def test_only_a_new_turn_drops_sentencepieces_leading_space(pieces):
    begun = [*HELLO, {"role": "assistant", "content": "a"}]
    strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in CHAT_TOOLS]
    with pieces.saying("ab a"):
        assert text(choice(pieces, CH, messages=HELLO)) == "ab a"
        assert text(choice(pieces, CH, messages=HELLO, tools=strict)) == "ab a"
        deltas = [chunk["choices"][0]["delta"] for chunk in pieces.events(CH, messages=HELLO)]
        assert "".join(delta.get("content", "") for delta in deltas) == "ab a"
        assert text(choice(pieces, CH, messages=begun, continue_final_message=True)) == " ab a"
        assert text(choice(pieces, prompt="a")) == " ab a"


def test_suffix_frames_the_prompt_and_ends_with_the_file(pieces):
    encode = pieces.llm.tokenizer.encode
    with pieces.saying("ab<|endoftext|>a"):
        reply = pieces.post(C, prompt=["x", "y"], suffix="z", return_token_ids=True)
    for prefix, each in zip("xy", reply["choices"], strict=True):
        assert each["prompt_token_ids"] == encode(f"{FIM[0]}{prefix}{FIM[1]}z{FIM[2]}")
        assert (each["text"].strip(), each["finish_reason"]) == ("ab", "stop")
    for body in ({"prompt": [5]}, {"echo": True}, {"truncate_prompt_tokens": 5}):
        assert pieces.refusal(C, **{"prompt": "x", "suffix": "z", **body})["param"] == "suffix"


@BOTH
def test_beam_search_returns_distinct_beams_best_first(server, path, prompt):
    body = {**prompt, "use_beam_search": True, "n": 3, "max_tokens": 4, "logprobs": True}
    reply = server.post(path, **body, return_token_ids=True)
    beams = [tuple(each["token_ids"]) for each in reply["choices"]]
    assert (len(set(beams)), reply["usage"]["completion_tokens"]) == (3, 12)
    scores = [each["logprobs"] for each in reply["choices"]]
    totals = [sum(s.get("token_logprobs") or [t["logprob"] for t in s["content"]]) for s in scores]
    assert totals == sorted(totals, reverse=True)
    streamed = [c["choices"][0] for c in server.events(path, **body, return_token_ids=True)]
    assert [tuple(each["token_ids"]) for each in streamed if each["token_ids"]] == beams


def test_beams_add_no_zeros_to_the_time_for_each_token(server):
    ended, timed = "request_generation_tokens_count", "request_time_per_output_token_seconds_count"
    before = server.metrics()
    choice(server, prompt="a", use_beam_search=True, n=2)
    after = server.metrics()
    assert (after[ended] - before[ended], after[timed] - before[timed]) == (2, 0)
