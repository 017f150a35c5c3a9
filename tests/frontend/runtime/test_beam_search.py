import asyncio
import itertools

import pytest

from tests.support.models import TINY_LLAMA, llama_tensors, write_llama
from tokenmill import LLM, AsyncLLM, BeamSearchParams, SamplingParams, StructuredOutputsParams
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.runtime.beam_search import BeamSearch
from tokenmill.messages.request import EngineOutput, EngineRequest, TokenListing
from tokenmill.messages.scores import ListedToken, TokenScore

PROMPTS = [[5, 6, 7], list(range(10, 45))]
ENDS = [2, 3]
RECORDED = {(0.7, 0): [2, 4, 10, 12, 12], (2.0, 0): [12, 12, 12], (0.0, 5): [10, 12, 12, 12]}
"""The lengths of Transformers' beams for the first prompt, by length penalty and `min_tokens`."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its vocabulary is so small that some beams end early."""
    config = {"vocab_size": 48, "eos_token_id": ENDS, "tie_word_embeddings": False}
    return write_llama(
        tmp_path_factory.mktemp("beams"), llama_tensors(TINY_LLAMA | config), **config
    )


@pytest.fixture(scope="module")
def small(model):
    with LLM(model, max_model_len=128, num_threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(model):
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def search(prompt, width, **settings):
        found = network.generate(
            torch.tensor([prompt]),
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=12,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_scores=True,
            **settings,
        )
        lengths = (found.beam_indices >= 0).sum(dim=1).tolist()
        replies = found.sequences[:, len(prompt) :].tolist()
        return [
            r[:n] for r, n in zip(replies, lengths, strict=True)
        ], found.sequences_scores.tolist()

    return search


def beams(width, **settings):
    return SamplingParams(**{"use_beam_search": True, "n": width, "max_tokens": 12, **settings})


def test_beams_end_and_are_ranked_as_recorded_from_transformers(small):
    for (penalty, least), lengths in RECORDED.items():
        params = beams(len(lengths), length_penalty=penalty, min_tokens=least)
        (output,) = small.generate([PROMPTS[0]], params)
        assert [len(beam.token_ids) for beam in output.outputs] == lengths


@pytest.mark.slow
def test_the_beams_are_those_of_transformers(small, reference):
    for (penalty, least), lengths in RECORDED.items():
        replies, _ = reference(
            PROMPTS[0], len(lengths), length_penalty=penalty, min_new_tokens=least
        )
        assert list(map(len, replies)) == lengths
    reasons = set()
    for width, penalty, least in [(2, 1.0, 0), (4, 0.0, 0), (4, 0.0, 5), (5, 0.7, 0), (3, 2.0, 0)]:
        params = beams(width, length_penalty=penalty, min_tokens=least, logprobs=0)
        for prompt, output in zip(PROMPTS, small.generate(PROMPTS, params), strict=True):
            replies, ratings = reference(
                prompt, width, length_penalty=penalty, min_new_tokens=least
            )
            assert [beam.token_ids for beam in output.outputs] == replies
            ours = [b.cumulative_logprob / len(b.token_ids) ** penalty for b in output.outputs]
            assert ours == pytest.approx(ratings, abs=0.02)
            reasons |= {beam.finish_reason for beam in output.outputs}
    assert reasons == {"stop", "length"}


def test_a_round_computes_at_most_a_block_of_each_beam(small):
    before = small.stats()
    small.generate({"prompt_token_ids": PROMPTS[1], "cache_salt": "x"}, beams(3, ignore_eos=True))
    after = small.stats()
    queries = after.prefix_cache_queries - before.prefix_cache_queries
    computed = queries - (after.prefix_cache_hits - before.prefix_cache_hits)
    assert queries > 3 * 11 * len(PROMPTS[1])
    assert computed <= len(PROMPTS[1]) + 3 * 11 * 16
    assert after.num_free_blocks == after.num_blocks


def test_a_search_that_is_wide_enough_ranks_all_allowed_sequences(small):
    allowed, prompt = [8, 20, 31], PROMPTS[0]
    replies = [list(reply) for reply in itertools.product(allowed, repeat=3)]
    scored = small.generate(
        [prompt + reply for reply in replies], SamplingParams(max_tokens=0, prompt_logprobs=0)
    )
    totals = [
        sum(next(iter(at.values())).logprob for at in each.prompt_logprobs[-3:]) for each in scored
    ]
    expected = sorted(zip(totals, replies, strict=True), reverse=True)[:9]
    (found,) = small.beam_search([prompt], BeamSearchParams(9, 3, allowed_token_ids=allowed))
    assert [beam.tokens for beam in found.sequences] == [prompt + reply for _, reply in expected]
    assert [beam.cum_logprob for beam in found.sequences] == pytest.approx([t for t, _ in expected])


def test_a_grammar_may_allow_fewer_sequences_than_the_width(llm):
    form = StructuredOutputsParams(choice=["a", "b"])
    (found,) = llm.beam_search(["Say "], BeamSearchParams(4, 8, structured_outputs=form))
    assert sorted(beam.text for beam in found.sequences) == ["Say a", "Say b"]
    assert {(beam.finish_reason, len(beam.logprobs)) for beam in found.sequences} == {("stop", 2)}


def test_a_search_that_cannot_go_on_ends_in_an_error(llm, tokenizer):
    stuck = {"structured_outputs": StructuredOutputsParams(regex="ab")}
    (output,) = llm.generate("x", beams(2, allowed_token_ids=tokenizer.encode("a"), **stuck))
    assert [beam.finish_reason for beam in output.outputs] == ["error"] * 2
    assert "allowed_token_ids" in output.outputs[0].stop_reason


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: beams(2, stop="a", repetition_penalty=1.1), "stop, repetition_penalty"),
        (lambda: beams(2, early_stopping=True), "early_stopping"),
        (lambda: beams(2, max_tokens=0), "max_tokens"),
        (lambda: beams(2, length_penalty=1e9), "length_penalty"),
        (lambda: SamplingParams(length_penalty=2), "length_penalty needs use_beam_search"),
        (lambda: BeamSearchParams(0, 5), "beam_width"),
    ],
)
def test_what_a_search_cannot_honour_is_refused(make, named):
    with pytest.raises(InvalidRequestError, match=named):
        make()


def test_the_async_engine_finds_the_same_beams_and_can_abort_a_search(model, small, gate):
    async def main():
        async with AsyncLLM(model, max_model_len=128, num_threads=1) as llm:
            params = BeamSearchParams(3, 12, ignore_eos=True)
            search = asyncio.ensure_future(anext(llm.beam_search(PROMPTS[0], "left", params)))
            gate.permits.release(2)
            while gate.steps < 2:
                await asyncio.sleep(0.001)
            await llm.abort("left")
            gate.permits.release(1)
            assert [beam.finish_reason for beam in (await search).outputs] == ["abort"] * 3
            assert llm.stats().num_running == llm.stats().num_waiting == 0
            gate.open()
            return [output async for output in llm.beam_search(PROMPTS[0], "kept", params)]

    (output,) = asyncio.run(main())
    (expected,) = small.generate(PROMPTS[0], beams(3, ignore_eos=True, logprobs=0))
    assert output.outputs == expected.outputs


def test_a_beam_that_a_replica_loses_fails_the_search():
    request = EngineRequest(0, (1,), 5, logprobs=0, listing=TokenListing(size=4, depth=9))
    search = BeamSearch([request] * 2, None, 1.0)
    listed = ListedToken(3, -1.0, 1), ListedToken(4, -2.0, 2)
    good = EngineOutput(-1, (3,), (TokenScore(3, -1.0, 1, (), listed),), (), 0, "length")
    search.advance([good])
    assert len(search.next_round()) == 2
    search.advance([good, EngineOutput(-2, (), (), (), 0, "error", "it died", retryable=True)])
    assert not search.next_round()
    assert {(each.error, each.retryable) for each in search.results()} == {("it died", True)}


@pytest.mark.parametrize(
    "options",
    [
        {"async_scheduling": True},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"enable_prefix_caching": False, "max_num_seqs": 1},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.slow
def test_no_feature_changes_a_bit_of_beams_or_listed_tokens(model, small, options):
    params = [
        beams(3, logprobs=2, prompt_logprobs=1),
        beams(3, logprobs=0, allowed_token_ids=[9, 20]),
        SamplingParams(logprob_token_ids=[7, 40], allowed_token_ids=[9]),
    ]

    def run(llm):
        return [
            (each.prompt_logprobs, each.outputs) for each in llm.generate([[9] * 9] * 3, params)
        ]

    with LLM(model, max_model_len=128, num_threads=1, **options) as llm:
        assert run(llm) == run(small)
        assert bool(llm.stats().num_accepted_tokens) == ("speculative_config" in options)
