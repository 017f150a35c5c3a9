"""Scripted engine outputs, in groups of every size that speculation could deliver."""

import pytest

from tokenmill import RequestOutputKind, SamplingParams, StructuredOutputsParams
from tokenmill.frontend.generate.generation import Generation
from tokenmill.frontend.generate.preparation import RequestPreparer
from tokenmill.messages.request import EngineOutput
from tokenmill.messages.scores import TokenScore

REPLY = "one 🦩 two three four five"


@pytest.fixture(scope="module")
def start(llm):
    preparer = RequestPreparer(llm.args, llm.config, llm.checkpoint, llm.tokenizer)

    def start(shown=(), **settings):
        params = SamplingParams(logprobs=0, max_tokens=99, **settings)
        prompt = {"prompt_token_ids": [100, 101]}
        return Generation(preparer.prepare(prompt, params, 0, shown_token_ids=shown), llm.tokenizer)

    return start


def feed(generation, ids, finish=None, choice=0, prompt_scores=()):
    scores = tuple(TokenScore(id_, -1 / id_, 1, ()) for id_ in ids)
    output = EngineOutput(choice, tuple(ids), scores, prompt_scores, 0, finish)
    generation.update(choice, output)


def run(start, ids, group, **settings):
    generation, outputs = start(**settings), []
    for at in range(0, len(ids), group):
        reason = "stop" if ids[-1] in generation.parts[0].sequence.stop_token_ids else "length"
        feed(generation, ids[at : at + group], reason if at + group >= len(ids) else None)
        outputs += generation.take().outputs
        if generation.finished:
            break
    return outputs


@pytest.mark.parametrize(
    ("settings", "text", "tokens_of", "stop_reason"),
    [
        ({}, REPLY, REPLY, None),
        ({"stop": "o thr"}, "one 🦩 tw", "one 🦩 two three", "o thr"),
        ({"stop": ["four", "🦩"]}, "one ", "one 🦩", "🦩"),
        ({"stop": "wo", "include_stop_str_in_output": True}, "one 🦩 two", "one 🦩 two", "wo"),
        ({"stop": "o", "min_tokens": 1}, "one 🦩 tw", "one 🦩 two", "o"),
        ({"stop": "five six"}, REPLY, REPLY, None),
        ({"stop": "five"}, "one 🦩 two three four ", REPLY, "five"),
    ],
)
@pytest.mark.parametrize("group", [1, 2, 3, 5, 99])
def test_the_grouping_of_tokens_changes_nothing(
    start, tokenizer, group, settings, text, tokens_of, stop_reason
):
    ids, kept = tokenizer.encode(REPLY), tokenizer.encode(tokens_of)
    wholes = run(start, ids, group, **settings)
    last = wholes[-1]
    assert (last.text, last.token_ids, last.stop_reason) == (text, kept, stop_reason)
    assert last.finish_reason == ("stop" if stop_reason else "length")
    assert [next(iter(position)) for position in last.logprobs] == kept
    assert last.cumulative_logprob == pytest.approx(sum(-1 / id_ for id_ in kept))
    assert all(text.startswith(whole.text) for whole in wholes)

    deltas = run(start, ids, group, output_kind=RequestOutputKind.DELTA, **settings)
    assert "".join(delta.text for delta in deltas) == text
    assert [id_ for delta in deltas for id_ in delta.token_ids] == kept
    assert [position for delta in deltas for position in delta.logprobs] == last.logprobs
    assert deltas[-1].cumulative_logprob == last.cumulative_logprob


def test_a_stop_token_is_shown_only_on_request(start, tokenizer):
    ids = tokenizer.encode("one two")
    hidden = run(start, ids, 1, stop_token_ids=ids[1:])[-1]
    shown = run(start, ids, 1, stop_token_ids=ids[1:], include_stop_str_in_output=True)[-1]
    assert (hidden.text, shown.text) == ("one", "one two")
    assert (hidden.token_ids, hidden.stop_reason) == (ids, ids[1])


def test_special_tokens_are_shown_on_request_but_not_the_final_eos(start, tokenizer):
    ids = tokenizer.encode("a<|im_start|>b<|im_end|>")
    assert run(start, ids, 1)[-1].text == "ab"
    assert run(start, ids, 1, shown=[1])[-1].text == "a<|im_start|>b"
    last = run(start, ids, 1, skip_special_tokens=False)[-1]
    assert (last.text, last.finish_reason, last.stop_reason) == ("a<|im_start|>b", "stop", None)


def test_the_first_delta_has_the_prompt_logprobs_whichever_choice_moves_first(start):
    generation = start(n=2, prompt_logprobs=0, output_kind=RequestOutputKind.DELTA)
    feed(generation, [200], choice=1)
    assert not generation.reportable
    feed(generation, [201], prompt_scores=(TokenScore(101, -3.0, 7, ()),))
    first = generation.take()
    assert first.prompt_logprobs[1][101].rank == 7
    assert [choice.token_ids for choice in first.outputs] == [[201], [200]]
    feed(generation, [202], "length", choice=1)
    second = generation.take()
    assert (second.prompt_logprobs, second.finished) == (None, False)
    assert [choice.index for choice in second.outputs] == [1]


@pytest.mark.parametrize(
    ("regex", "stop", "keep", "text"),
    [
        (".*", "hre", False, "one 🦩 two t"),
        (".*(two|five)", " ", False, "one 🦩 two"),
        (".*(🦩|five)", " ", False, "one 🦩"),
        (".*(th|five)", ["e", "ree f", "o"], False, "one 🦩 two th"),
        (".*(thre|five)", "e", False, "one 🦩 two thre"),
        (".*(thre|five)", "e", True, "one 🦩 two thre"),
        ("one 🦩 two t(hree four five)?", ["n", "w", "h"], False, "one 🦩 two t"),
        (".*five", ["o", " ", "🦩"], False, REPLY),
    ],
)
def test_a_stop_string_cuts_only_where_the_grammar_is_complete(
    start, tokenizer, regex, stop, keep, text
):
    last = run(
        start,
        tokenizer.encode(REPLY),
        2,
        structured_outputs=StructuredOutputsParams(regex=regex),
        stop=stop,
        include_stop_str_in_output=keep,
    )[-1]
    assert (last.text, last.finish_reason) == (text, "length" if text == REPLY else "stop")
