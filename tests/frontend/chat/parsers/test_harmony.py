"""gpt-oss's format: its parser, its grammars, its thinking budget and its efforts."""

import functools
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.constraints import (
    VOCAB_SIZE,
    accepts,
    allowed,
    allows,
    builder,
    checkpoint,
    encode,
    random_reply,
)
from tests.support.formats import HARMONY
from tests.support.replies import join_events
from tests.support.templates import chats
from tests.support.tools import CHAT_TOOLS, WEATHER_SCHEMA
from tokenmill import StructuredOutputsParams
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.parsers.events import Content, Reasoning
from tokenmill.frontend.chat.plan import NamedTool, ReplyFormat

START = "<|start|>assistant"
NEXT = f"<|end|>{START}"
THINK, FINAL, NOTE = (f"<|channel|>{c}<|message|>" for c in ("analysis", "final", "commentary"))
ARGS = '{"city": "Oslo", "days": 2}'
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGS}"
RECIPIENT_FIRST = f" to=functions.weather<|channel|>commentary json<|message|>{ARGS}"
CALLED = [("weather", ARGS)]


@functools.cache
def reply_format(**names):
    return ReplyFormat(checkpoint(HARMONY.template, markers=True), **names)


@functools.cache
def free_plan():
    return reply_format().plan([], CHAT_TOOLS)


def parse(pieces, prompt=START, plan=None, cut=False):
    parser = (plan or free_plan()).parser(encode(prompt, True))
    events = [event for piece in pieces for event in parser.feed(piece)]
    reply = join_events([*events, *parser.feed("", last=True, cut=cut)])
    return reply.reasoning, reply.content, [(c.name, c.arguments) for c in reply.tool_calls]


REPLIES = [
    (f"{THINK}Hm <|e{NEXT}{FINAL}Yes to=you\n", ("Hm <|e", "Yes to=you\n", [])),
    (f"{FINAL}Yes<|return|>", ("", "Yes", [])),
    (f"{THINK}Hm{NEXT}{CALL}", ("Hm", "", CALLED)),
    (f"{THINK}a{NEXT}{THINK}b{NEXT}{NOTE}Wait.{NEXT}{RECIPIENT_FIRST}", ("a\nb", "Wait.", CALLED)),
    (f"{NOTE}Wait.{NEXT}{FINAL}Yes", ("", "Wait.\nYes", [])),
    (CALL.replace("commentary", "analysis") + f"\n<|call|>{START}{CALL}", ("", "", CALLED * 2)),
    (f"<|channel|>commentary to=assistant{THINK}Hm", ("Hm", "", [])),
    (f"<|channel|>final <|constrain|>json<|message|>{ARGS}", ("", ARGS, [])),
    (CALL.replace("weather", "other"), ("", f"to=functions.other {ARGS}", [])),
    ("<|channel|>analysis to=python code<|message|>1 + 1", ("to=python 1 + 1", "", [])),
    (f"{THINK}Hm{FINAL}Yes", ("Hm", "Yes", [])),
    ("<|channel|>final Yes", ("", "Yes", [])),
    ("No header", ("", "No header", [])),
]


@pytest.mark.parametrize(("text", "expected"), REPLIES)
def test_replies_at_every_cut(text, expected):
    assert parse(list(text)) == expected
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]]) == expected


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*HARMONY.tokens, THINK, NEXT, CALL, " to=", "final", *'a {"<'])))
def test_any_order_of_markers_parses_alike_however_cut(pieces):
    assert parse(pieces) == parse(list("".join(pieces))) == parse(["".join(pieces)])


def test_a_reply_cut_after_any_token_shows_no_header():
    pieces = ["<|channel|>", "analysis", "<|message|>", "Hm", "<|end|>", "<|start|>", "assistant"]
    pieces += ["<|channel|>", "comment", "ary", " to", "=functions.weather", "<|message|>"]
    for count in range(len(pieces) + 1):
        assert parse(pieces[:count], cut=True) == ("Hm" if count > 3 else "", "", [])


def test_a_structured_answer_may_spell_a_marker():
    plan = reply_format().plan([], response_format=StructuredOutputsParams(json={"type": "string"}))
    assert parse([f'{THINK}Hm{NEXT}{FINAL}"<|end|>"'], plan=plan) == ("Hm", '"<|end|>"', [])


def test_text_is_passed_on_as_it_comes():
    parser = reply_format().plan([]).parser(encode(START, True))
    assert parser.feed(f"{THINK}Hm") == [Reasoning("Hm")]
    assert parser.feed(f"{NEXT}{FINAL}Ye") == [Content("Ye")]


def test_a_reply_goes_on_in_the_message_that_the_prompt_has_begun():
    assert parse([f"m{NEXT}{FINAL}Yes"], f"{START}{THINK}H") == ("m", "Yes", [])
    assert parse([" to=s"], f"{START}{THINK}Hm{NEXT}{FINAL}Ye") == ("", " to=s", [])


@pytest.mark.parametrize("markers", [pytest.param(False, marks=pytest.mark.slow), True])
def test_what_each_tool_choice_allows(markers):
    form = StructuredOutputsParams(json=WEATHER_SCHEMA)
    texts = [CALL, RECIPIENT_FIRST, f"{NOTE}Wait.{NEXT}{CALL}", f"{FINAL}Yes", FINAL + ARGS]
    texts += [CALL.replace("city", "town"), ARGS, f"{THINK}a{NEXT}{THINK}b{NEXT}{CALL}", THINK]
    plan = ReplyFormat(checkpoint(HARMONY.template, markers)).plan
    for options, taken in [
        ((CHAT_TOOLS, "required"), {0, 1}),
        ((CHAT_TOOLS, NamedTool("clock")), set()),
        ((CHAT_TOOLS, "auto", False), {0, 1, 2, 3, 4}),
        ((CHAT_TOOLS, "auto", True, form), {0, 1, 4}),
        (((), None, True, form), {4}),
    ]:
        grammar = plan([], *options).structured_outputs
        for lead in ("", f"{THINK}Hm{NEXT}"):
            verdicts = [accepts(grammar, lead + text, markers, START) for text in texts]
            assert {index for index, verdict in enumerate(verdicts) if verdict} == taken


def test_every_walk_through_the_grammar_parses_to_a_valid_call():
    plan = reply_format().plan([], CHAT_TOOLS[:1], "required")
    for seed in range(6):
        constraint = builder(True).build(
            plan.structured_outputs, None, None, (), encode(START, True)
        )
        _, content, [(name, arguments)] = parse([random_reply(constraint, seed, True)], plan=plan)
        assert (content, name) == ("", "weather")
        jsonschema.validate(json.loads(arguments), WEATHER_SCHEMA)


@pytest.mark.parametrize(
    ("prompt", "lead"), [("Plain: ", ""), (START + FINAL, ""), (START + THINK, f"Hm{NEXT}{FINAL}")]
)
def test_a_form_gets_a_header_only_where_a_message_begins(prompt, lead):
    form = StructuredOutputsParams(regex="[0-9]", reasoning_parser="openai_gptoss")
    assert accepts(form, f"{lead}7", True, prompt)
    assert not accepts(form, f"{FINAL}7", True, prompt)


def test_a_spent_budget_ends_the_reasoning_for_good():
    def after(text):
        prompt = encode(START, True)
        budget = builder(True).build(None, None, None, (), prompt, 2, "openai_gptoss")
        for token_id in encode(text, True):
            assert allows(budget, token_id)
            budget.advance(token_id)
        return list(allowed(budget))

    assert after(f"{THINK}a") == encode("\n")
    assert after(f"{THINK}a\n") == encode("<|end|>", True)
    assert set(after(f"{THINK}a\n{NEXT}<|channel|>")) == {
        encode("final")[0],
        encode("commentary")[0],
    }
    for text in (f"{THINK}a\n{NEXT}{FINAL}", f"{THINK}a\n{NEXT}{RECIPIENT_FIRST}", FINAL):
        assert len(after(text)) == VOCAB_SIZE


@pytest.mark.parametrize(
    ("variables", "effort"),
    [
        ({}, "medium"),
        ({"reasoning_effort": "high", "enable_thinking": False}, "high"),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "max"}, "high"),
        ({"reasoning_effort": None, "enable_thinking": False}, "low"),
    ],
)
def test_the_prompt_names_an_effort_that_the_model_knows(variables, effort):
    messages = [{"role": "user", "content": "a"}]
    prompt = chats(HARMONY.template, True).prompt(messages, chat_template_kwargs=variables)
    assert prompt.text.startswith(f"Reasoning: {effort}\n")


def test_refusals():
    with pytest.raises(InvalidRequestError, match="reasoning_effort must be one of low"):
        chats(HARMONY.template, True).prompt(
            [{"role": "user", "content": "a"}], chat_template_kwargs={"reasoning_effort": "most"}
        )
    for names in ({"tool_call_parser": "hermes"}, {"reasoning_parser": "qwen3"}):
        with pytest.raises(InvalidRequestError, match="are one format"):
            reply_format(**names).plan([], CHAT_TOOLS)
