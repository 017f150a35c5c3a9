"""Small requests in the shapes that Codex, the Agents SDK and pydantic-ai send."""

import json
import re

import pytest
from openai.types.responses import ResponseStreamEvent

from tests.server.test_wire_format import check
from tests.support.tools import CLOCK, WEATHER, call_text
from tokenmill.server.apis.chat.translation import warn_once
from tokenmill.server.apis.responses.tools import custom_input

PATH = "/v1/responses"
FUNCTION = {"type": "function", **WEATHER, "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edit a file.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'},
}
TIME = {
    "type": "namespace",
    "name": "time",
    "description": "About time.",
    "tools": [{"type": "function", **CLOCK}, {"type": "custom", "name": "note"}],
}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}},
}
CODEX = {
    "model": "tiny",
    "instructions": "You are a coding agent.",
    "tools": [FUNCTION, PATCH, TIME, SEARCH, {"type": "web_search", "external_web_access": False}],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "detailed"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "client_metadata": {"turn_id": "1"},
}


def message(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "role": role, "content": parts}


def turn(server, said, **body):
    """The items of a streamed reply as Codex gathers them, and its usage."""
    with server.saying(said):
        events = server.events(PATH, **body)
    check(list[ResponseStreamEvent], events)
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    return items, events[-1]["response"]["usage"]


def test_each_kind_of_tool_is_called_and_each_turn_is_a_prefix_hit(thinker, caplog):
    warn_once.cache_clear()
    picture = [{"type": "input_text", "text": "A clock:"}, {"type": "input_image", "image_url": ""}]
    found = {"type": "namespace", "name": "mail", "description": "", "tools": [FUNCTION]}
    steps = [
        (
            call_text("time__clock"),
            {"type": "function_call", "namespace": "time", "name": "clock", "arguments": "{}"},
            {"type": "function_call_output", "output": picture},
        ),
        (
            call_text("patch", input='*** Begin\n"é"'),
            {"type": "custom_tool_call", "name": "patch", "input": '*** Begin\n"é"'},
            {"type": "custom_tool_call_output", "output": "Done"},
        ),
        (
            call_text("time__note", input="noon"),
            {"type": "custom_tool_call", "namespace": "time", "name": "note", "input": "noon"},
            {"type": "custom_tool_call_output", "output": "Noted"},
        ),
        (
            call_text("tool_search", query="mail"),
            {"type": "tool_search_call", "execution": "client", "arguments": {"query": "mail"}},
            {"type": "tool_search_output", "execution": "client", "tools": [found]},
        ),
        (
            call_text("mail__weather", city="Oslo", days=1),
            {"type": "function_call", "namespace": "mail", "name": "weather"},
            {"type": "function_call_output", "output": "Rain"},
        ),
    ]
    history = [message("developer", "Be safe.", "Be kind."), message("user", "Go")]
    computed = 0
    with thinker.recording() as prompts:
        for said, expected, result in steps:
            items, usage = turn(thinker, f"<think>Hm.</think>{said}", **CODEX, input=history)
            assert items[-1].items() >= expected.items()
            assert usage["input_tokens_details"]["cached_tokens"] >= computed
            computed = (usage["total_tokens"] - 1) // 16 * 16
            history += [*items, {**result, "call_id": items[-1]["call_id"]}]
    for before, (said, *_), after in zip(prompts, steps, prompts[1:], strict=False):
        assert after.startswith(f"{before}<think>Hm.</think>{said}<|im_end|>")
    assert "A clock:\n[The image was left out" in prompts[-1]
    assert "*** Begin" in prompts[0]
    assert prompts[0].count("About time.") == 1
    assert "web_search" not in prompts[0]
    assert caplog.text.count("hosted tool 'web_search'") == 1
    assert "unknown request field" not in caplog.text


def test_a_summary_is_the_whole_reasoning_and_may_be_all_that_comes_back(thinker):
    said = "<think>Hm, well.</think>Yes."
    with thinker.saying(said):
        events = thinker.events(PATH, input="Hi", reasoning={"summary": "concise"})
    deltas = [e["delta"] for e in events if e["type"] == "response.reasoning_summary_text.delta"]
    reasoning, answer = events[-1]["response"]["output"]
    assert "".join(deltas) == reasoning["summary"][0]["text"] == "Hm, well."

    history = [message("user", "Hi"), reasoning | {"content": None}, answer, message("user", "So?")]
    with thinker.recording() as prompts:
        for context in ("auto", "current_turn"):
            thinker.post(PATH, input=history, reasoning={"context": context}, max_output_tokens=1)
    assert ["Hm, well." in prompt for prompt in prompts] == [True, False]

    items, _ = turn(thinker, said, input="Hi", include_reasoning=False)
    assert [item["type"] for item in items] == ["message"]


@pytest.mark.parametrize(
    ("others", "items", "is_shown"),
    [
        ([SEARCH], [], False),
        ([{"type": "tool_search"}], [], True),
        ([], [], True),
        ([SEARCH], [{"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}], True),
    ],
)
def test_a_tool_is_deferred_only_if_the_client_can_find_it(server, others, items, is_shown):
    tools = [FUNCTION | {"defer_loading": True}, *others]
    with server.recording() as prompts:
        server.post(PATH, input=[*items, message("user", "Hi")], tools=tools, max_output_tokens=1)
    assert prompts[0].count("The forecast.") == is_shown


def test_a_custom_tool_can_be_forced_and_its_regex_is_enforced(server):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|no"}}
    choice = {"type": "custom", "name": "patch"}
    [call] = server.post(PATH, input="?", tools=[FUNCTION, tool], tool_choice=choice)["output"]
    assert re.fullmatch("[0-9]{3}|no", call["input"])


def test_a_websocket_is_declined_with_the_status_that_ends_codexs_retries(server):
    headers = {"connection": "Upgrade", "upgrade": "websocket"}
    assert server.http.get(PATH, headers=headers).status_code == 426


def test_an_output_that_answers_no_call_is_a_message(server):
    with server.recording() as prompts:
        for item in ({"type": "function_call_output", "output": "News"}, message("user", "News")):
            server.post(PATH, input=[item], max_output_tokens=1)
    assert prompts[0] == prompts[1]


def test_a_faulty_tool_in_a_namespace_is_named(server):
    faulty = TIME | {"tools": [FUNCTION | {"parameters": {"type": "string"}}]}
    assert "time__weather" in server.refusal(PATH, input="?", tools=[TIME, faulty])["message"]


def test_two_tools_cannot_share_a_functions_name(server):
    tools = [TIME, {"type": "function", **CLOCK, "name": "time__clock"}]
    assert "time__clock" in server.refusal(PATH, input="?", tools=tools)["message"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"why": "b", "input": "a"}', "a"),
        ('{"patch": "a"}', "a"),
        ('{"input": "say "hi" now"}', '{"input": "say "hi" now"}'),
        ("{}", ""),
        ('{"input": 3}', '{"input": 3}'),
        ("{'input': 'a'}", "{'input': 'a'}"),
    ],
)
def test_a_custom_tools_input_is_never_lost(arguments, expected):
    assert custom_input(arguments, cut=False) == expected


def test_a_custom_call_that_is_cut_short_keeps_what_it_has():
    assert custom_input('{"input": "cut sho', cut=True) == "cut sho"


def test_a_hosted_tool_is_left_out_of_the_allowed_ones_too(server, caplog):
    hosted = {"type": "web_search"}
    allowed = [{"type": "function", "name": "weather"}, hosted]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    with server.saying(call_text("weather", city="Oslo", days=1)):
        reply = server.post(PATH, input="?", tools=[FUNCTION, TIME, hosted], tool_choice=choice)
    assert [call["name"] for call in reply["output"]] == ["weather"]
    assert reply["tool_choice"] == choice
    assert "unknown request field" not in caplog.text


def test_a_hosted_tools_call_is_refused_by_its_own_type(server):
    item = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    assert "type 'web_search_call'" in server.refusal(PATH, input=[item])["message"]


def test_a_strict_loop_with_stored_turns_is_a_prefix_hit(thinker):
    """The Agents SDK and pydantic-ai make every tool strict, and leave `store` on."""
    body = {"tools": [FUNCTION | {"strict": True}], "include": [], "instructions": "Help."}
    said = "<think>Hm.</think>Wait.\n" + call_text("weather", city="東京", days=2)
    with thinker.saying(said):
        first = thinker.post(PATH, **body, input=[{"role": "user", "content": "Rain?"}])
    call = first["output"][-1]
    assert json.loads(call["arguments"]) == {"city": "東京", "days": 2}
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Yes"}
    _, usage = turn(thinker, "Yes.", **body, input=[result], previous_response_id=first["id"])
    computed = (first["usage"]["total_tokens"] - 1) // 16 * 16
    assert usage["input_tokens_details"]["cached_tokens"] >= computed
