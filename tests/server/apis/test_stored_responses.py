import tracemalloc

import openai
import pytest
from openai.types.responses import ResponseItem
from pydantic import TypeAdapter

from tests.support.server import running_server
from tests.support.tools import WEATHER, call_text
from tokenmill.server.apis.responses.items import MessageItem
from tokenmill.server.apis.responses.store import ResponseStore, encode_items
from tokenmill.server.http.errors import ApiError

PATH = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER}]
SHORT = {"model": "tiny", "temperature": 0, "max_output_tokens": 3}


def user(text):
    return {"role": "user", "content": text}


def test_a_continued_response_is_the_whole_conversation_without_old_instructions(client, server):
    with server.saying("Wait.\n" + call_text("weather", city="Oslo", days=1)):
        first = client.responses.create(model="tiny", input="Rain?", tools=TOOLS, instructions="A")
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Yes"}
    with client.responses.stream(
        model="tiny", input=[result], previous_response_id=first.id, max_output_tokens=2
    ) as stream:
        second = list(stream)[-1].response
    client.responses.delete(first.id)

    with server.recording() as prompts:
        third = client.responses.create(**SHORT, input="More", previous_response_id=second.id)
        whole = [user("Rain?"), *first.output, result, *second.output, user("More")]
        client.responses.create(**SHORT, input=whole)
    assert prompts[0] == prompts[1]
    assert third.previous_response_id == second.id
    counted = client.responses.input_tokens.count(input="More", previous_response_id=second.id)
    assert counted.input_tokens == third.usage.input_tokens

    items = server.http.get(f"{PATH}/{third.id}/input_items?order=asc").json()["data"]
    TypeAdapter(list[ResponseItem]).validate_python(items, strict=True)
    assert [item.get("role", item["type"]) for item in items] == [
        *("user", "assistant", "function_call", "function_call_output", "assistant", "user")
    ]


def test_a_response_is_retrieved_until_it_is_deleted(client):
    response = client.responses.create(**SHORT, input="Hi", metadata={"a": "b"}, store=True)
    assert client.responses.retrieve(response.id) == response
    with pytest.raises(openai.BadRequestError, match="stream"):
        client.responses.retrieve(response.id, stream=True)
    client.responses.delete(response.id)
    unstored = client.responses.create(**SHORT, input="Hi", store=False)
    for gone in (response.id, unstored.id):
        responses = client.responses
        for call in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError, match=gone):
                call(gone)
        with pytest.raises(openai.BadRequestError) as caught:
            responses.create(**SHORT, input="More", previous_response_id=gone)
        assert caught.value.code == "previous_response_not_found"


def test_the_client_pages_through_items_even_if_their_ids_repeat(client):
    texts = list("abcde")
    response = client.responses.create(**SHORT, input=[{**user(t), "id": "same"} for t in texts])
    for options, expected in [({"order": "asc"}, texts), ({}, texts[::-1])]:
        page = client.responses.input_items.list(response.id, limit=2, **options)
        assert (len(page.data), page.has_more) == (2, True)
        assert [item.content[0].text for item in page] == expected
    with pytest.raises(openai.BadRequestError, match="limit"):
        client.responses.input_items.list(response.id, limit=0)
    with pytest.raises(openai.NotFoundError, match="other"):
        client.responses.input_items.list(response.id, after="other")


def test_a_reference_stands_for_a_stored_item(thinker):
    with thinker.saying("<think>Hm.</think>Yes."):
        output = thinker.post(PATH, input="Hi")["output"]
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    del references[1]["type"]
    with thinker.recording() as prompts:
        thinker.post(PATH, **SHORT, input=[user("Hi"), *references, user("More")])
    assert "assistant\n<think>Hm.</think>Yes.<|im_end|>" in prompts[0]
    references[0]["id"] += "9"
    assert references[0]["id"] in thinker.refusal(PATH, 404, input=references)["message"]


def test_references_cannot_multiply_a_body_past_its_limit(server):
    with server.saying("-" * 2000):
        [item] = server.post(PATH, input="Hi")["output"]
    references = [{"type": "item_reference", "id": item["id"]}] * 9000
    assert "--max-body-bytes" in server.refusal(PATH, 413, input=references)["message"]


def test_a_store_of_no_bytes_keeps_nothing_and_says_so(tiny_model, caplog):
    with running_server(tiny_model, {"response_store_bytes": 0}) as server:
        first = server.post(PATH, **SHORT, input="Hi", store=True)
        error = server.refusal(PATH, input="More", previous_response_id=first["id"])
    assert "--response-store-bytes (0)" in error["message"]
    assert "too large" not in caplog.text


def add(store, name, *texts):
    items = encode_items(MessageItem(role="user", content=text) for text in texts)
    store.add({"id": name, "output": []}, items)


def test_the_least_recently_used_go_and_one_too_large_evicts_nothing(caplog):
    store = ResponseStore(25_000)
    add(store, "a", "-" * 10_000)
    add(store, "b", "-" * 10_000)
    store.conversation("a")
    add(store, "c", "-" * 10_000)
    add(store, "d", "-" * 30_000)
    assert "too large" in caplog.text
    assert store.get("a") != store.get("c")
    for name in "bd":
        with pytest.raises(ApiError, match=r"--response-store-bytes \(25000\)"):
            store.get(name)


@pytest.mark.parametrize("texts", [["a"], ["a"] * 20, ["東" * 3000]])
def test_the_bound_is_on_real_memory(texts):
    store = ResponseStore(100_000)
    tracemalloc.start()
    try:
        for index in range(150):
            add(store, f"resp_{index:032}", *texts)
        held = tracemalloc.get_traced_memory()[0]
        del store
        held -= tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 60_000 < held <= 100_000
