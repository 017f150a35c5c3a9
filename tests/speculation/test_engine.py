"""Speculation through `LLM`, against the same requests without it."""

import json
from pathlib import Path

import pytest

from tests.support.models import write_llama
from tests.support.traffic import bits, mixed_requests
from tokenmill import LLM, SamplingParams
from tokenmill.errors import ConfigError

pytestmark = pytest.mark.usefixtures("free_drafts")


@pytest.fixture(scope="module")
def expected(tiny_model):
    with LLM(tiny_model, num_threads=1) as llm:
        return bits(llm, mixed_requests())


@pytest.mark.parametrize("options", [{}, {"max_num_batched_tokens": 9}], ids=str)
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_no_bit_changes_and_every_kind_of_request_gains(tiny_model, expected, method, options):
    config = {"method": method, "num_speculative_tokens": 4}
    if method == "draft_model":
        config |= {"model": tiny_model, "quantization": "int4"}
    with LLM(tiny_model, speculative_config=config, num_threads=1, **options) as llm:
        for request, answer in zip(mixed_requests(), expected, strict=True):
            before = llm.stats()
            assert bits(llm, [request]) == [answer]
            assert llm.stats().num_draft_tokens > before.num_draft_tokens, request
        assert bits(llm, mixed_requests()) == expected
        stats = llm.stats()
        llm.reset_prefix_cache()
        assert llm.stats() == stats
    assert 20 < stats.num_accepted_tokens < stats.num_draft_tokens <= 4 * stats.num_drafts
    assert stats.num_free_blocks == stats.num_blocks


def test_a_model_that_drafts_for_itself_is_always_right(tiny_model):
    """So the draft has the target's context, settings and noise, at any temperature."""
    config = {"model": tiny_model, "num_speculative_tokens": 3}
    plain = [request for request in mixed_requests() if not request[1].structured_outputs]
    with LLM(tiny_model, speculative_config=config, num_threads=1) as llm:
        bits(llm, [request for request in plain if not request[1].allowed_token_ids])
        assert llm.stats().num_accepted_tokens == llm.stats().num_draft_tokens > 50


@pytest.mark.parametrize("family", ["gemma3", "phi4-long"])
def test_windows_and_a_change_of_rotation_change_no_bit(tmp_path, family):
    from tests.support.families import PROMPT, open_llm, write_family

    model = write_family(tmp_path, family)
    params = SamplingParams(seed=1, max_tokens=50, ignore_eos=True, logprobs=1)
    requests = [({"prompt_token_ids": PROMPT[:length]}, params) for length in (5, 40, 63, 64, 90)]
    with open_llm(model) as llm:
        expected = bits(llm, requests)
    config = {"model": model, "num_speculative_tokens": 5}
    with open_llm(model, speculative_config=config, max_num_batched_tokens=40) as llm:
        assert bits(llm, requests) == expected
        stats = llm.stats()
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 100


def test_a_draft_model_with_a_shorter_context_stops_there(tiny_model, tmp_path):
    config = {
        "model": write_llama(tmp_path, max_position_embeddings=40),
        "num_speculative_tokens": 3,
    }
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)
    with LLM(tiny_model, speculative_config=config, num_threads=1) as llm:
        (output,) = llm.generate({"prompt_token_ids": [300] * 10}, params)
        assert len(output.outputs[0].token_ids) == 60
        assert 10 < llm.stats().num_accepted_tokens < 31


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"num_speculative_tokens": 3}, "num_speculative_tokens alone"),
        ({}, '"method": "ngram" or "mtp", or a draft "model"'),
        ({"model": "some/draft"}, "needs num_speculative_tokens"),
        ({"method": "ngram"}, "needs num_speculative_tokens"),
        ({"method": "draft_model", "num_speculative_tokens": 3}, "needs model"),
        ({"method": "guess", "num_speculative_tokens": 3}, "'ngram', 'draft_model'.*'guess'"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "from 1 to 64"),
        ({"method": "ngram", "num_speculative_tokens": "3"}, "must be an integer"),
        ({"method": "ngram", "num_speculative_tokens": 3, "model": "a/b"}, "no use for model"),
        ({"model": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 0}, "got 1 and 0"),
        ({"method": "ngram", "num_speculative_token": 3}, "did you mean 'num_speculative_tokens'"),
    ],
)
def test_a_wrong_config_is_refused_by_name(tiny_model, config, complaint):
    with pytest.raises(ConfigError, match=f"speculative_config: .*{complaint}"):
        LLM(tiny_model, speculative_config=config)


def test_a_method_that_only_vllm_has_is_refused_with_ours(tiny_model):
    with pytest.raises(
        ConfigError, match=r"method=eagle is refused: .*ngram, draft_model, mtp or eagle3"
    ):
        LLM(tiny_model, speculative_config={"method": "eagle", "num_speculative_tokens": 3})


def test_a_length_outside_the_config_is_pointed_there(tiny_model):
    with pytest.raises(ConfigError, match="speculative_config: num_speculative_tokens alone"):
        LLM(tiny_model, num_speculative_tokens=3)


def test_an_encoder_is_refused_as_a_draft(tiny_model, tmp_path):
    path = Path(write_llama(tmp_path), "config.json")
    path.write_text(json.dumps({"model_type": "bert"}))
    config = {"model": str(tmp_path), "num_speculative_tokens": 2}
    with pytest.raises(ConfigError, match=r"speculative_config: the draft .* cannot generate"):
        LLM(tiny_model, speculative_config=config, load_format="dummy")


def test_a_draft_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    larger, swapped = write_llama(tmp_path / "a", vocab_size=49216), write_llama(tmp_path / "b")
    path = Path(swapped, "tokenizer.json")
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    for draft, detail in [(larger, "49216 tokens against 49152"), (swapped, "tokenizers differ")]:
        with pytest.raises(ConfigError, match=f"another vocabulary.*{detail}"):
            LLM(tiny_model, speculative_config={"model": draft, "num_speculative_tokens": 2})
