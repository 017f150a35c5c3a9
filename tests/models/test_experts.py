"""What the families with experts need beyond `test_families.py`."""

import pytest

from tests.support.families import (
    CONFIGS,
    network_logprobs,
    open_llm,
    our_logprobs,
    random_network,
    save,
)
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
