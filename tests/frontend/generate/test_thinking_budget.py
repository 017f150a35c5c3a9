import json

import pytest

from tests.support.constraints import EOS, VOCAB_SIZE, allowed, builder, encode, tokenizer
from tokenmill import LLM, SamplingParams
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.structured import StructuredOutputsParams as Form

TEMPLATE = "{{ messages[0].content }}<|im_start|><think>"
TOOL = {"function": {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}}}


def after(text, budget, markers, prompt="", form=None):
    constraint = builder(markers).build(
        form, None, None, (), encode(prompt, markers), budget, "qwen3"
    )
    for token_id in encode(text, markers) if isinstance(text, str) else text:
        constraint.advance(token_id)
    return constraint


def forced(constraint, markers):
    """The text for which the constraint leaves no choice."""
    token_ids = []
    while len(choices := allowed(constraint)) == 1:
        token_ids.append(int(choices[0]))
        constraint.advance(token_ids[-1])
    return tokenizer(markers).decode(token_ids, skip_special_tokens=False)


@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize("form", [None, Form(regex="[0-9]")])
@pytest.mark.parametrize(
    ("prompt", "text", "budget", "rest"),
    [
        ("", "<think>a", 3, ""),
        ("", "<think>a b", 3, "\n</think>"),
        ("", "<think>", 0, "</think>"),
        ("", "", 0, ""),
        ("", "<think>a</think>", 9, ""),
        ("<think>", "a", 2, "\n</think>"),
        ("<think>a", " b", 4, ""),
        ("<think>a", " b c", 4, "\n</think>"),
        ("<think>a b c d", "", 3, "</think>"),
    ],
)
def test_the_closer_is_forced_when_the_budget_is_spent(markers, form, prompt, text, budget, rest):
    constraint = after(text, budget, markers, prompt, form)
    assert forced(constraint.fork(), markers) == forced(constraint, markers) == rest


def test_a_closer_that_has_begun_is_finished():
    assert forced(after("<think>a</", 3, False), False) == "think>"


def test_a_marker_within_the_answer_is_text():
    assert len(allowed(after("Write <think> so", 0, True))) == VOCAB_SIZE
    assert len(allowed(after("<think></think><think>", 0, True))) == VOCAB_SIZE


def test_a_character_is_completed_before_the_closer():
    first, *rest = encode("𐍈")
    constraint = after([first], 2, True, "<think>", Form(regex="[0-9]"))
    assert rest
    for token_id in rest:
        assert token_id in allowed(constraint)
        assert len(allowed(constraint)) <= 64
        constraint.advance(token_id)
    assert forced(constraint, True) == "\n</think>"


def test_a_budget_costs_nothing_where_no_reasoning_can_come():
    assert builder().build(thinking_token_budget=5) is None
    assert after("", -1, False) is None
    assert after("", 5, False, "<think></think>") is None


@pytest.mark.parametrize("budget", [-2, 1.5, True])
def test_a_wrong_budget_is_refused(budget):
    with pytest.raises(InvalidRequestError, match="thinking_token_budget"):
        SamplingParams(thinking_token_budget=budget)


def test_a_chat_with_a_schema_tools_and_drafts(tiny_model):
    def chat(llm, form=None, **options):
        params = SamplingParams(
            thinking_token_budget=6,
            structured_outputs=form,
            logit_bias={encode(" hm")[0]: 100, EOS: 50},
            max_tokens=60,
            temperature=0,
        )
        messages = [{"role": "user", "content": "</think> no"}]
        (output,) = llm.chat(messages, params, False, chat_template=TEMPLATE, **options)
        assert output.outputs[0].reasoning == tokenizer().decode(encode(" hm")[:1] * 5) + "\n"
        return output.outputs[0]

    drafts = {"method": "ngram", "num_speculative_tokens": 4}
    options = {"kv_cache_memory_bytes": 2**22, "num_threads": 1}
    with LLM(tiny_model, speculative_config=drafts, **options) as llm:
        assert json.loads(chat(llm, Form(json={"type": "boolean"})).content) in (True, False)
        (call,) = chat(llm, tools=[TOOL], tool_choice="required").tool_calls
        assert call.function.name == "f"
        assert chat(llm).content
        assert llm.stats().num_draft_tokens
