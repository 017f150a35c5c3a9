"""Any conversation on any template, and an agent's loop as a growing prefix."""

import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.constraints import accepts, checkpoint
from tests.support.replies import join_events
from tests.support.templates import TEMPLATES, Chats, chats
from tests.support.tools import CHAT_TOOLS, call_text
from tokenmill import ChatPrompt
from tokenmill.errors import InvalidRequestError

ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "T": "tool"}
KINDS = [*ROLES, "U0", "A0", "S0", "C", "CC", "AC"]
"""A message by its role's letter. `0` is an empty one, and each `C` is a call."""


def conversation(kinds):
    messages = []
    for number, kind in enumerate(kinds):
        role = ROLES.get(kind[0], "assistant")
        message = {"role": role, "content": "" if kind[0] == "C" or "0" in kind else f"t{number}."}
        message["tool_calls"] = [
            {"id": "a", "function": {"name": "weather", "arguments": f'{{"x": "c{number}{n}."}}'}}
            for n in range(kind.count("C"))
        ]
        messages.append(message)
    return messages


def texts(text):
    return re.findall(r"[tc]\d+\.", text)


def unfitted(template, messages, **options):
    try:
        return chats(template).tokenizer.render_chat(ChatPrompt(messages, **options))
    except InvalidRequestError:
        return None


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(KINDS), min_size=1, max_size=7),
    st.sampled_from([{}, {"tool_choice": "auto", "tools": CHAT_TOOLS}]),
)
@example(["S", "D", "U"], {})
@example(["S0", "U0", "S"], {})
@example(["A0"], {})
@example(["U", "S", "U", "AC", "T", "U", "CC", "T", "T", "A0", "U"], {})
def test_every_text_reaches_the_prompt_and_a_whole_prompt_is_kept(name, kinds, options):
    template, messages = TEMPLATES[name], conversation(kinds)
    sent = texts(json.dumps(messages))
    prompt = chats(template).prompt(messages, **options).text
    assert sorted(texts(prompt)) == sorted(sent)
    instructions = {m["content"] for m in messages if m["role"] in ("system", "developer")}
    in_order = [text for text in sent if text not in instructions]
    assert [text for text in texts(prompt) if text not in instructions] == in_order
    before = unfitted(template, messages)
    if not options and before is not None and sorted(texts(before)) == sorted(sent):
        assert prompt == before


@pytest.mark.parametrize(
    ("name", "kinds", "turns"),
    [
        ("shows only the last system message", "S D U", "t0.\n\nt1.|user t2.|"),
        ("skips later system messages and calls", "S U S", "t0.|user t1.|user t2.|"),
        ("alternates, with no system message", "S D U S", "|user t0.\n\nt1.\n\nt2.\n\nt3.|"),
        (
            "alternates after one system message",
            "S A U",
            "|system t0.|user Continue.|assistant t1.|user t2.|",
        ),
        ("names the developer, but shows one instruction", "D S U", "t0.\n\nt1.|user t2.|"),
        (
            "alternates around calls, and refuses empty answers",
            "U C T U",
            f"|user t0.|assistant {call_text('weather', x='c10.')}"
            "|tool t2.|assistant OK.|user t3.|",
        ),
    ],
)
def test_a_conversation_is_changed_no_more_than_it_must_be(name, kinds, turns):
    messages = conversation(kinds.split())
    before = unfitted(TEMPLATES[name], messages)
    assert before is None or len(texts(before)) < len(messages)
    prompt = chats(TEMPLATES[name]).prompt(messages).text.replace("<|im_end|>\n", "")
    assert re.sub(r"<\|im_start\|>(\w+)\n", r"|\1 ", prompt) == turns + "assistant "


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("kinds", ["S D U A", "S A A", "U A0"])
def test_the_last_message_can_still_be_continued(name, kinds):
    messages = conversation(kinds.split())
    options = {"continue_final_message": True, "add_generation_prompt": False}
    prompt = chats(TEMPLATES[name]).prompt(messages, **options).text
    assert texts(prompt) == texts(json.dumps(messages))
    assert prompt.endswith(messages[-1]["content"] or "assistant\n")


def test_a_text_that_the_template_restyles_counts_as_shown():
    template = "{% for m in messages %}"
    template += "{{ m.content | title if m.role == 'system' else m.content }};{% endfor %}"
    assert chats(template).prompt(conversation("SUA")).text == "T0.;t1.;t2.;"


def test_a_refusal_that_no_rewrite_lifts_is_passed_on():
    with pytest.raises(InvalidRequestError, match="refused this conversation: never"):
        chats("{{ raise_exception('never') }}").prompt(conversation("SDU"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ f | list }}", "['name']['name', 'parameters']"),
        (
            "{{ f.name + f.description + f.parameters.type }}"
            "{% for name, own in f.parameters.properties.items() %}{{ name + own.description }}"
            "{% endfor %};",
            "fobject;gobjecta;",
        ),
    ],
)
def test_tools_get_their_optional_fields_only_if_the_template_needs_them(body, expected):
    template = "{% for tool in tools %}{% set f = tool.function %}" + body + "{% endfor %}"
    functions = [{"name": "f"}, {"name": "g", "parameters": {"properties": {"a": {}}}}]
    tools = [{"function": function} for function in functions]
    assert chats(template).prompt(conversation("U"), tools=tools).text == expected


def loop(template, replies, markers=False, opening="SDU"):
    """Play an agent. Yields each later prompt's ids, and those of all that came before it."""
    model, messages, before = chats(template, markers), conversation(opening), None
    options = {"tools": CHAT_TOOLS, "tool_choice": "auto"}
    for reply in [*replies, ""]:
        ids = model.prompt(messages, **options).token_ids
        if before:
            yield ids, before
        before = ids + model.tokenizer.encode(reply + "<|im_end|>", add_special_tokens=False)
        parser = model.turn(messages, **options).plan.parser(ids)
        parsed = join_events(parser.feed(reply, last=True))
        assert parsed.tool_calls or not reply
        calls = [{"id": call.id, "function": vars(call)} for call in parsed.tool_calls]
        messages.append(
            {
                "role": "assistant",
                "content": parsed.content,
                "reasoning": parsed.reasoning or None,
                "tool_calls": calls,
            }
        )
        messages += [{"role": "tool", "tool_call_id": c["id"], "content": "Rain"} for c in calls]
        if len(messages) > 6:  # Agents slip in reminders.
            messages.append({"role": "developer", "content": "Go on."})


CALL = call_text("weather", city="東京", days=2)
# These two templates move the system message as the conversation grows.
STABLE = [name for name in TEMPLATES if not name.startswith("shows")]


@pytest.mark.parametrize("name", STABLE)
def test_each_turn_of_a_loop_extends_the_last_prompt_and_its_reply(name):
    for ids, before in loop(TEMPLATES[name], [CALL, f"Next.\n{CALL}", f"{CALL}\n{CALL}", CALL]):
        assert ids[: len(before)] == before


@pytest.mark.parametrize("name", ["takes anything", "knows no tools"])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrows_the_calls_and_keeps_the_prompt(name, mode):
    model, messages = chats(TEMPLATES[name]), conversation("SU")
    choice = {"allowed_tools": {"mode": mode, "tools": [{"function": {"name": "clock"}}]}}
    free, narrowed = ({"tools": CHAT_TOOLS, "tool_choice": each} for each in ("auto", choice))
    assert model.prompt(messages, **narrowed) == model.prompt(messages, **free)
    grammar = model.turn(messages, **narrowed).structured_outputs
    replies = [call_text("clock"), CALL, "Hi"]
    assert [accepts(grammar, reply) for reply in replies] == [True, False, mode == "auto"]


def test_a_system_message_stays_where_the_template_had_it_before_the_call():
    template = TEMPLATES["shows the system message only in a last user message"]
    [(ids, before)] = loop(template, [CALL], opening="SUAU")
    assert ids[: len(before)] == before


@pytest.mark.parametrize(
    ("signs", "reply"),
    [
        ('<think> <tool_call> "name": "arguments": ', f"<think>\nHm.\n</think>\n{CALL}"),
        ("<|start_of_role|> <|tool_call|>", '<|tool_call|>[{"name": "clock", "arguments": {}}]'),
        (
            "List of tools: [",
            '<|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|>Checking.',
        ),
        ("functools[", 'functools[{"name": "clock", "arguments": {}}]'),
    ],
)
def test_a_reply_that_the_template_would_drop_is_written_as_the_model_wrote_it(signs, reply):
    template = "{# " + signs + " #}{{ tools }}" + TEMPLATES["knows no tools"]
    for ids, before in loop(template, [reply] * 2, markers=True):
        assert ids[: len(before)] == before


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content }}", "<think>r</think>\nc"),
        ("{{ m.content }}{# <response></response> #}", "<think>r</think><response>c</response>"),
        ("{{ m.content.split('</think>')[-1] }}", "c"),
        ("{{ m.reasoning_content if loop.last }}{{ m.content }}", "c"),
    ],
)
def test_reasoning_joins_the_content_only_where_the_template_keeps_it_there(body, expected):
    template = "{# <think> #}{% for m in messages %}" + body + "{% endfor %}"
    user = {"role": "user", "content": ""}
    answer = {"role": "assistant", "content": "c", "reasoning": "r"}
    assert chats(template).prompt([user, answer, user]).text == expected


@pytest.mark.parametrize(("system", "variables"), [("/no_think", None), ("", {"off": True})])
def test_reasoning_does_not_follow_an_empty_one_of_the_templates(system, variables):
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' and (off or messages[0].content) %}"
        "<think></think>{% endif %}{{ m.content }}{% endfor %}"
    )
    messages = [{"role": "system", "content": system}, *conversation("UAU")]
    messages[2]["reasoning"] = "r"
    prompt = chats(template).prompt(messages, chat_template_kwargs=variables)
    assert prompt.text == f"{system}t0.<think></think>t1.t2."


def test_arguments_are_decoded_once():
    call = {"function": {"name": "f", "arguments": json.dumps('{"a": 1}')}}
    messages, template = [{"role": "assistant", "tool_calls": [call]}], TEMPLATES["takes anything"]
    assert chats(template).prompt(messages).text == unfitted(template, messages)


@pytest.mark.parametrize(
    ("template", "defaults", "given", "expected"),
    [
        ("{{ a }}{{ b }}", {"a": 1, "b": 2}, {"b": 3}, "13"),
        ("{{ a }}{{ b }}", {"a": 1}, {"a": None, "b": None}, "1None"),
        ("{{ thinking }}", None, {"enable_thinking": True}, "True"),
        ("{{ thinking }}", {"enable_thinking": True}, None, "True"),
        ("{{ thinking }}", {"thinking": True}, {"enable_thinking": False}, "False"),
        ("{{ thinking }}", None, {"enable_thinking": True, "thinking": 7}, "7"),
        ("{{ thinking }}{{ enable_thinking }}", None, {"enable_thinking": True}, "True"),
    ],
)
def test_variables_come_from_the_request_then_the_operator(template, defaults, given, expected):
    model = Chats(checkpoint(template), default_chat_template_kwargs=defaults)
    assert model.prompt(conversation("U"), chat_template_kwargs=given).text == expected
