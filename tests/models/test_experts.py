"""What the families with experts need beyond `test_families.py`."""

import pytest

from tests.support.families import (
    CONFIGS,
    PROMPT,
    network_logprobs,
    open_llm,
    our_logprobs,
    prompt_logprobs,
    random_network,
    save,
)
from tokenmill import SamplingParams
from tokenmill.backends.cpu.recorder import Recorder
from tokenmill.errors import ConfigError

VARIANTS = {
    "no selection bias": ("lfm2-moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    "no shared expert": ("glm4-moe", {"n_shared_experts": 0, "first_k_dense_replace": 0}),
    "relu2": ("qwen2-moe", {"hidden_act": "relu2", "mlp_only_layers": [0], "qkv_bias": False}),
}


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings_match_transformers(tmp_path, variant):
    case, keys = VARIANTS[variant]
    network = random_network(CONFIGS[case] | keys)
    assert abs(our_logprobs(save(network, tmp_path)) - network_logprobs(network)).mean() <= 0.01


def test_a_device_without_the_newer_op_runs_only_plain_experts(family, monkeypatch):
    def experts(self, spec, mixture=Recorder.mixture):
        layer = mixture(self, spec.as_mixture())
        return lambda x: layer(x, x)

    monkeypatch.setattr(Recorder, "experts", experts)
    monkeypatch.delattr(Recorder, "mixture")
    network, model = family("qwen2-moe")
    assert abs(our_logprobs(model) - network_logprobs(network)).mean() <= 0.01
    with pytest.raises(ConfigError, match="needs the op mixture"):
        open_llm(family("glm4-moe")[1])


@pytest.mark.parametrize("case", ["llama", "mixtral"])
def test_a_device_without_an_activation_refuses_it(family, monkeypatch, case):
    monkeypatch.delattr(Recorder, "activations")
    with pytest.raises(ConfigError, match="needs the activation relu2"):
        open_llm(family(case)[1], hf_overrides={"hidden_act": "relu2"})


@pytest.mark.slow
def test_expert_parallelism_over_two_processes(family):
    network, model = family("glm4-moe")
    with open_llm(model, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        (alone,) = llm.generate([PROMPT], params, use_tqdm=False)
        llm.reset_prefix_cache()
        _, mixed = llm.generate([PROMPT[::-1], PROMPT], params, use_tqdm=False)
    assert abs(prompt_logprobs(alone) - network_logprobs(network)).mean() <= 0.01
    assert mixed.prompt_logprobs == alone.prompt_logprobs
    assert (prompt_logprobs(alone) != our_logprobs(model, tensor_parallel_size=2)).any()


def test_expert_parallelism_needs_an_expert_for_each_rank(family):
    with pytest.raises(ConfigError, match="3 experts in a layer, and tensor_parallel_size is 4"):
        open_llm(
            family("mixtral")[1],
            load_format="dummy",
            hf_overrides={"num_local_experts": 3},
            tensor_parallel_size=4,
            enable_expert_parallel=True,
        )


@pytest.mark.parametrize(
    ("case", "cause"), [("llama", "this model has no experts"), ("mixtral", "tensor_parallel_size")]
)
def test_expert_parallelism_says_when_it_has_no_effect(family, caplog, case, cause):
    open_llm(family(case)[1], enable_expert_parallel=True).close()
    assert f"enable_expert_parallel=True has no effect: {cause}" in caplog.text
