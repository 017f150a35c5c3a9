"""Small requests in the shapes that Claude Code sends."""

import anthropic
import pytest

from tests.support.tools import WEATHER_SCHEMA, call_text
from tokenmill.server.apis.anthropic.signature import read_signature

PATH = "/v1/messages"
HELLO = {"role": "user", "content": "Hello"}
READ = {"name": "Read", "description": "Read a file.", "input_schema": {"type": "object"}}
DEFERRED = {
    "name": "weather",
    "description": "The forecast.",
    "input_schema": WEATHER_SCHEMA,
    "defer_loading": True,
}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def prompt_of(server, *messages, **body):
    with server.recording() as prompts:
        server.post(PATH, messages=messages or [HELLO], max_tokens=1, **body)
    return prompts[0]


def after_a_call(content, *beside):
    call = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": content}
    return [
        HELLO,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result, *beside]},
    ]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_each_turn_is_a_prefix_hit_though_the_header_and_the_tools_change(thinker, display, caplog):
    steps = [
        ("Read", {"path": "a.png"}, [IMAGE]),
        ("Read", {"path": "tools"}, [{"type": "tool_reference", "tool_name": "weather"}]),
        ("weather", {"city": "東京", "days": 1}, "Rain"),
    ]
    messages = [{"role": "user", "content": [text("<reminder/>"), text(display)]}]
    computed = 0
    with anthropic.Anthropic(base_url=thinker.url, api_key="none") as claude:
        for index, (name, arguments, result) in enumerate(steps):
            with (
                thinker.saying(f"<think>Hm {index}.</think>{call_text(name, **arguments)}"),
                claude.beta.messages.stream(
                    model="tiny",
                    system=[text(f"x-anthropic-billing-header: cch={index};"), text("You code.")],
                    messages=messages,
                    tools=[READ, DEFERRED] if name == "weather" else [READ],
                    max_tokens=32000,
                    metadata={"user_id": "someone"},
                    thinking={"type": "adaptive", "display": display},
                    context_management={
                        "edits": [{"type": "clear_thinking_20251015", "keep": "all"}]
                    },
                    extra_body={"chat_template_kwargs": {"enable_thinking": None}},
                ) as stream,
            ):
                reply = stream.get_final_message()
            thinking, call = reply.content
            assert thinking.thinking == ("" if display == "omitted" else f"Hm {index}.")
            assert thinking.signature
            assert (call.name, call.input) == (name, arguments)
            usage = reply.usage
            assert usage.cache_read_input_tokens >= computed // 16 * 16
            computed = usage.cache_read_input_tokens + usage.input_tokens + usage.output_tokens - 1
            answer = {"type": "tool_result", "tool_use_id": call.id, "content": result}
            messages += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": [answer]},
            ]
    assert "unknown request field" not in caplog.text


def test_budget_tokens_ends_the_thinking(thinker):
    thinking = {"type": "enabled", "budget_tokens": 3}
    body = {"messages": [HELLO], "max_tokens": 12, "temperature": 0}
    limited = thinker.post(PATH, **body, thinking=thinking)["content"]
    unlimited = thinker.post(PATH, **body, thinking={"type": "adaptive"})["content"]
    assert [block["type"] for block in limited] == ["thinking", "text"]
    assert [block["type"] for block in unlimited] == ["thinking"]
    assert unlimited[0]["thinking"].startswith(limited[0]["thinking"].removesuffix("\n"))


def test_thinking_is_turned_on_by_its_own_field_and_not_by_an_effort(thinker):
    body = {"output_config": {"effort": "high"}}
    assert prompt_of(thinker, **body).endswith("assistant\n")
    assert prompt_of(thinker, **body, thinking={"type": "adaptive"}).endswith("<think>")
    assert prompt_of(thinker, **body, thinking={"type": "disabled"}).endswith("</think>")


def test_only_the_billing_header_is_dropped(server):
    header = "x-anthropic-billing-header: cc_version=2; cch=1a2b3;"
    plain = prompt_of(server, system="You code.")
    assert prompt_of(server, system=[text(header), text("You code.")]) == plain
    assert prompt_of(server, system=f"{header}\nYou code.") == plain
    assert prompt_of(server, system=[text(header)]) == prompt_of(server)
    assert header in prompt_of(server, {"role": "user", "content": header})


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (IMAGE, "[The image was left out"),
        (PDF | {"title": "Plan"}, "Plan\n[The document was left out"),
        ({"type": "document", "source": {"type": "text", "data": "Dear Ada"}}, "Dear Ada"),
        (
            {"type": "document", "source": {"type": "content", "content": [text("Ada"), IMAGE]}},
            "Ada\n[The image was left out",
        ),
        (
            {"type": "search_result", "title": "T", "source": "S", "content": [text("Found")]},
            "T\nS\nFound",
        ),
        ({"type": "tool_reference", "tool_name": "gone"}, "gone is not available"),
    ],
)
def test_what_a_tool_returns_never_ends_the_run(server, block, expected):
    for messages in (after_a_call([block]), after_a_call("Read it.", block)):
        prompt = prompt_of(server, *messages, tools=[READ])
        assert expected in prompt
        assert "AAAA" not in prompt


def test_a_deferred_tool_is_hidden_until_it_is_named_and_then_defined_once(server):
    assert "forecast" not in prompt_of(server, tools=[READ, DEFERRED])
    references = [{"type": "tool_reference", "tool_name": "weather"}] * 2
    again = [{"type": kind, "tool": references[0]} for kind in ("tool_removal", "tool_addition")]
    messages = [*after_a_call(references), {"role": "system", "content": again}]
    prompt = prompt_of(server, *messages, tools=[READ, DEFERRED])
    assert prompt.count("forecast") == prompt.partition("Hello")[2].count("forecast") == 1
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    prompt = prompt_of(server, tools=[search, DEFERRED | {"input_examples": [{"days": 77}]}])
    assert ("forecast" in prompt, "77" in prompt, "bm25" in prompt) == (True, True, False)


def test_system_messages_add_and_remove_tools_and_expire(server):
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": DEFERRED}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "Read"}},
    ]
    hint = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    messages = [HELLO, {"role": "system", "content": changes}, hint]
    with server.saying(call_text("weather") + call_text("Read")):
        reply = server.post(PATH, messages=messages, tools=[READ], max_tokens=99)
    assert [block.get("name") for block in reply["content"]] == ["weather", None]
    assert "Hurry." in prompt_of(server, *messages)
    assert "Hurry." not in prompt_of(server, *messages, HELLO)


def test_thinking_is_cleared_from_all_but_the_last_turns(thinker):
    messages = [HELLO]
    for thought in ("one", "two"):
        content = [{"type": "thinking", "thinking": thought, "signature": "x"}, text("Hi")]
        messages += [{"role": "assistant", "content": content}, HELLO]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    prompt = prompt_of(thinker, *messages, context_management={"edits": [edit]})
    assert ("one" in prompt, "two" in prompt) == (False, True)


@pytest.mark.parametrize("signature", ["", "EqQBCgIYAhIM", "é", "dG9rZW5taWxs/w=="])
def test_a_foreign_or_broken_signature_has_no_text(signature):
    assert read_signature(signature) == ""


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"tools": [READ, {"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"messages": [{"role": "user", "content": [text("See"), PDF]}]}, "messages[0].content[1]"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0].type"),
        ({"system": " a" * 3000}, "prompt is too long"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, body, name):
    assert name in server.refusal(PATH, **{"messages": [HELLO], "max_tokens": 1, **body})["message"]
