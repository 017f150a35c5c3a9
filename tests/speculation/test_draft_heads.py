"""Draft heads, against the same heads made of Transformers' layers."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import qwen_vl
from tests.support.draft_heads import Eagle3, Mtp
from tests.support.families import CONFIGS, PROMPT, open_llm, random_network, save, write_family
from tests.support.vision import ImageEngine
from tokenmill import SamplingParams
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.speculation.costs import StepCosts
from tokenmill.worker import draft_head

pytestmark = pytest.mark.usefixtures("free_drafts")

TAPS = "eagle_aux_hidden_state_layer_ids"
EAGLES = {
    "original": {},
    "speculators": {"norm_before_residual": True, "norm_before_fc": True, TAPS: [0, 3, 8]},
    "specforge": {"eagle_config": {TAPS: [1, 3, 4]}},  # Outputs, so these are the default taps.
    "nested inputs": {"eagle_config": {TAPS: [2, 4, 5]}},
    "two taps": {"fc_norm": True, "norm_output": True, TAPS: [1, 4]},
}


def with_mtp(folder, case="qwen3.5"):
    network = random_network(CONFIGS[case])
    head = Mtp(network).randomize()
    return network, head, head.add_to(save(network, folder)), {"method": "mtp"}


def with_eagle3(folder, case="original"):
    network = random_network(CONFIGS["llama"] | {"num_hidden_layers": 8})
    head = Eagle3(network, None if case == "two taps" else range(3, 320, 4), **EAGLES[case])
    path = head.randomize().save(folder / "head", case if case == "speculators" else "original")
    return network, head, save(network, folder / "model"), {"method": "eagle3", "model": path}


@pytest.fixture
def guesses(monkeypatch):
    """From each sequence that was drafted for to its (token, logprob) guesses."""
    seen, propose = {}, draft_head.HeadProposer.propose

    class Scored(tuple):
        token, logprob, bucket = property(lambda s: s[0]), property(lambda s: s[1]), -1

    def noting(self, contexts):
        proposals = propose(self, contexts)
        for context, proposal in zip(contexts, proposals, strict=True):
            seen.setdefault(tuple(context.tokens), []).append(proposal)
        return proposals

    monkeypatch.setattr(draft_head, "graded", lambda *pair: Scored(pair))
    monkeypatch.setattr(draft_head.HeadProposer, "propose", noting)
    monkeypatch.setattr("tokenmill.speculation.speculator.Acceptance.record", lambda *_: None)
    monkeypatch.setattr(StepCosts, "is_untried", lambda self, num_tokens: False)
    return seen


@pytest.mark.parametrize(
    ("write", "case", "backend"),
    [
        (with_mtp, "qwen3.5", "cpu"),
        (with_mtp, "qwen3.5", "torch"),
        # Two experts tie within 2e-5 on one of these tokens, which needs float32.
        pytest.param(with_mtp, "qwen3.5-moe", "torch", marks=pytest.mark.slow),
        pytest.param(with_mtp, "glm4-moe", "cpu", marks=pytest.mark.slow),
        pytest.param(with_mtp, "glm4-moe-lite", "torch", marks=pytest.mark.slow),
        (with_mtp, "deepseek-v3", "cpu"),
        (with_eagle3, "original", "cpu"),
        (with_eagle3, "speculators", "torch"),
        (with_eagle3, "two taps", "cpu"),
        (with_eagle3, "specforge", "cpu"),
        (with_eagle3, "nested inputs", "cpu"),
    ],
)
def test_guesses_match_in_chunks_in_a_batch_and_after_a_hit(
    tmp_path, guesses, write, case, backend
):
    network, head, model, config = write(tmp_path, case)
    config |= {"num_speculative_tokens": 3}
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    with open_llm(
        model, speculative_config=config, backend=backend, max_num_batched_tokens=24
    ) as llm:
        llm.generate([{"prompt_token_ids": ids} for ids in (PROMPT[:45], PROMPT[50:63])], params)
        (second,) = llm.generate({"prompt_token_ids": PROMPT[:43]}, params)
    assert second.num_cached_tokens >= 32
    assert sum(len(found) == 3 for found in guesses.values()) >= 6
    for tokens, found in guesses.items():
        head.check(network, tokens, found)


class MtpAfterImages(Mtp):
    """For sequences that start with the prompt of a processor's `inputs`."""

    def given(self, ids):
        types = self.inputs["mm_token_type_ids"]
        types = torch.nn.functional.pad(types, (0, ids.shape[1] - types.shape[1]))
        return self.inputs | {"input_ids": ids, "mm_token_type_ids": types}

    def states(self, network, ids):
        return network.model(**self.given(ids), use_cache=False).last_hidden_state

    def positions(self, network, ids):
        return network.model.get_rope_index(**self.given(ids))[0]

    def embedded(self, network, ids):
        return super().embedded(network, ids * (ids != network.config.image_token_id))


@pytest.mark.parametrize(
    "options",
    [{"max_num_batched_tokens": 24}, pytest.param({"backend": "torch"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_head_follows_mrope_through_images(tmp_path, guesses, options):
    network, prompt = qwen_vl.network_of("qwen3.5"), (qwen_vl.TEXT, *qwen_vl.IMAGES)
    head = MtpAfterImages(network).randomize()
    head.inputs = qwen_vl.reference_inputs("qwen3.5", *prompt)
    model = head.add_to(qwen_vl.write_qwen(tmp_path, "qwen3.5"))
    config = {"method": "mtp", "num_speculative_tokens": 3}
    with ImageEngine(model, speculative_config=config, **options) as engine:
        assert qwen_vl.distance("qwen3.5", engine) < 0.01
        first = dict(guesses)
        guesses.clear()
        (after_a_hit,) = engine.run(engine.request(*prompt))
    assert after_a_hit[0].num_cached_tokens >= 64
    for each in (first, guesses):
        assert any(len(found) == 3 for found in each.values())
        for tokens, found in each.items():
            head.check(network, tokens, found)


@pytest.mark.parametrize(
    ("case", "complaint"),
    [("qwen3.5", "the tensor 'mtp.fc.weight' is missing"), ("llama", "its family, Llama")],
)
def test_a_checkpoint_without_a_head_is_refused(tmp_path, case, complaint):
    with pytest.raises(CheckpointError, match=f"no multi-token prediction head: {complaint}"):
        open_llm(write_family(tmp_path, case), speculative_config={"method": "mtp"})


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"vocab_size": 321}, "vocab_size.*the model's 320"),
        ({"target_hidden_size": 64}, "hidden states of 64, but the model's are 128"),
        ({"eagle_config": {TAPS: [2, 5, 9]}}, r"layers \[2, 5, 9\], but the model has 8"),
        ({"num_hidden_layers": 2}, "num_hidden_layers"),
        ({"speculators_model_type": "dflash"}, "speculators_model_type"),
        ({"d2t": torch.full((80,), 300)}, "'d2t' must hold integers that lead to tokens below 320"),
        ({"d2t": torch.zeros(80)}, "'d2t' must hold integers"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_head_for_another_model_is_refused(tmp_path, changes, complaint):
    _, head, model, config = with_eagle3(tmp_path)
    if "d2t" in changes:
        torch.save(head.state_dict() | changes, Path(config["model"], "pytorch_model.bin"))
    else:
        path = Path(config["model"], "config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(CheckpointError, match=complaint):
        open_llm(model, speculative_config=config | {"num_speculative_tokens": 2})


def test_a_whole_model_is_refused_as_a_head(tmp_path):
    model = write_family(tmp_path, "llama")
    config = {"method": "eagle3", "model": model, "num_speculative_tokens": 2}
    with pytest.raises(CheckpointError, match="not an EAGLE-3 head"):
        open_llm(model, speculative_config=config)
    with pytest.raises(ConfigError, match=r"'mtp' uses the head in .* itself"):
        open_llm(model, speculative_config={"method": "mtp", "model": "some/other"})


@pytest.mark.parametrize("case", ["original", "speculators"])
def test_a_head_is_refused_as_a_whole_model(tmp_path, case):
    *_, model, config = with_eagle3(tmp_path, case)
    draft = {"model": config["model"], "num_speculative_tokens": 2}
    for path, speculation in ((config["model"], None), (model, draft)):
        with pytest.raises(CheckpointError, match=r'is an EAGLE-3 head.*"method": "eagle3"'):
            open_llm(path, speculative_config=speculation)


@pytest.mark.parametrize("write", [with_mtp, with_eagle3])
def test_dummy_weights_have_a_head(tmp_path, write):
    *_, model, config = write(tmp_path)
    config |= {"num_speculative_tokens": 2}
    with open_llm(model, speculative_config=config, load_format="dummy") as llm:
        llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=5, ignore_eos=True))
        assert llm.stats().num_draft_tokens > 0


def test_the_weight_cache_notices_another_head(tmp_path, guesses):
    network, head, model, config = with_eagle3(tmp_path)
    options = {"speculative_config": config | {"num_speculative_tokens": 1}}
    for _ in range(2):
        guesses.clear()
        with open_llm(model, weight_cache=str(tmp_path / "cache"), **options) as llm:
            llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(temperature=0, max_tokens=3))
        ((tokens, found), *_) = guesses.items()
        head.check(network, tokens, found)
        assert any((tmp_path / "cache").iterdir())
        head.lm_head.weight.data *= -1
        head.save(config["model"])
