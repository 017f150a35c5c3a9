"""Earlier calls, results and reasoning, in the places that each family's template has for them."""

import pytest

from tests.support.constraints import accepts, checkpoint, deepseek
from tests.support.formats import FAMILIES, GEMMA, HARMONY
from tests.support.replies import join_events
from tests.support.templates import chats
from tests.support.tools import CHAT_TOOLS
from tokenmill.frontend.chat.plan import ReplyFormat

USER = {"role": "user", "content": "Q"}


def calling(*names, **fields):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(name):
    return {"role": "tool", "tool_call_id": name, "content": f"{name} says"}


def prompt(template, *messages):
    options = {"tools": CHAT_TOOLS, "tool_choice": "auto"}
    return chats(template, True).prompt([USER, *messages], **options).text.rpartition("Q")[2]


@pytest.mark.parametrize("with_ids", [True, False])
def test_each_harmony_call_is_followed_by_its_own_result(with_ids):
    results = [result("clock"), result("weather")]
    if not with_ids:
        results = [{**each, "tool_call_id": None} for each in reversed(results)]
    together = prompt(HARMONY.template, calling("weather", "clock", reasoning="Hm."), *results)
    apart = [
        calling("weather", reasoning="Hm."),
        result("weather"),
        calling("clock"),
        result("clock"),
    ]
    assert together == prompt(HARMONY.template, *apart)
    assert together.count("<|call|>") == 2


@pytest.mark.parametrize("family", [HARMONY, GEMMA], ids=["gpt-oss", "gemma4"])
def test_text_beside_a_call_joins_the_reasoning_and_later_the_answer(family):
    def turn(content, reasoning, *rest):
        call = calling("clock", content=content, reasoning=reasoning)
        return prompt(family.template, call, result("clock"), *rest)

    def said(text):
        return {"role": "assistant", "content": text}

    assert turn("Wait.", "Hm.") == turn("", "Hm.\n\nWait.")
    assert turn("Wait.", "Hm.", said("Noon.")) == turn("", "Hm.", said("Wait.\n\nNoon."))
    stop = {"role": "user", "content": "Stop."}
    assert turn("Wait.", "Hm.", stop) == turn("", "Hm.", said("Wait."), stop)


def test_kimis_ids_count_the_calls_of_the_whole_conversation():
    text = prompt(FAMILIES["kimi-k2"].template, *[calling("clock"), result("clock")] * 2)
    assert [text.count(f"functions.clock:{index}") for index in range(3)] == [2, 2, 0]


@pytest.mark.parametrize("markers", [False, True])
def test_deepseeks_template_gets_its_own_calls_only_where_they_are_tokens(markers):
    """It lists no tools, and adds the arguments to a string, which fails for an object."""
    template = deepseek(
        "{% for m in messages %}{{ '<|tool output begin|>' if m.role == 'tool' }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '<|tool calls begin|>' + c.function.arguments }}"
        "{% endfor %}{% endfor %}"
    )
    messages = [USER, calling("clock"), result("clock")]
    text = chats(template, markers).prompt(messages, tools=CHAT_TOOLS, tool_choice="auto").text
    own = "clock<|tool sep|>{}<|tool call end|><|tool calls end|><|tool output begin|>clock says"
    assert text.endswith(deepseek(own) if markers else "clock says\n</tool_response>")
    assert "The forecast." in text
    named = {"tools": CHAT_TOOLS, "tool_call_parser": "hermes"}
    text = chats(template, markers).prompt(messages, **named).text
    assert text.endswith("</tool_call><tool_response>\nclock says\n</tool_response>")


def test_mistrals_answer_follows_its_reasoning_at_once():
    template = "{# [THINK] #}{% for m in messages %}{{ m.content }}{% endfor %}"
    answer = {"role": "assistant", "reasoning": "Hm.", "content": "Yes"}
    assert prompt(template, answer) == "[THINK]Hm.[/THINK]Yes"


@pytest.mark.parametrize("markers", [False, True])
def test_glm_may_break_the_line_before_it_reasons(markers):
    template = r"[gMASK]{{ tools }}<tool_call><arg_key><arg_value>{{ '\n<think></think>' }}"
    reply_format = ReplyFormat(checkpoint(template, markers))
    text = "\n<think>Hm.</think>\n<tool_call>clock\n</tool_call>"
    for choice in ("auto", "required"):
        plan = reply_format.plan([], CHAT_TOOLS, choice, False)
        assert accepts(plan.structured_outputs, text, markers)
        reply = join_events(plan.parser([]).feed(text, last=True))
        assert (reply.reasoning, reply.content, reply.tool_calls[0].name) == ("Hm.", "", "clock")
