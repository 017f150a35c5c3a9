"""What the families with experts need beyond `test_families.py`."""

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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
from tokenmill.backends.cpu.recorder.matmuls import MatmulOps
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.sections import Shard
from tokenmill.errors import ConfigError
from tokenmill.models.registry import describe_model

VARIANTS = {
    "no selection bias": ("lfm2-moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    "a dense model's key": ("lfm2-moe", {"block_ff_dim": 300}),
    "no shared expert": ("glm4-moe", {"n_shared_experts": 0, "first_k_dense_replace": 0}),
    "relu2": ("qwen2-moe", {"hidden_act": "relu2", "mlp_only_layers": [0], "qkv_bias": False}),
}


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings_match_transformers(tmp_path, variant):
    case, keys = VARIANTS[variant]
    network = random_network(CONFIGS[case] | keys)
    assert abs(our_logprobs(save(network, tmp_path)) - network_logprobs(network)).mean() <= 0.01


def write_mxfp4_gpt_oss(folder, config=CONFIGS["gpt-oss"]):
    """In the published layout. The network gets the weights that Transformers decodes from it."""
    network, generator = random_network(config), torch.Generator().manual_seed(0)
    tensors = network.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors[name].shape
        shape, random = (count, outputs, inputs // 32), {"generator": generator}
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, **random)
        scales = torch.randint(120, 123, shape, dtype=torch.uint8, **random)
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save(network, folder, config | {"quantization_config": {"quant_method": "mxfp4"}})
    save_file(tensors, folder / "model.safetensors")
    return network, str(folder)


def test_gpt_oss_runs_from_its_mxfp4_codes(tmp_path):
    network, model = write_mxfp4_gpt_oss(tmp_path)
    spec, expected = describe_model(open_checkpoint(model)), network_logprobs(network)
    for shard in (Shard(), Shard(rank=1, num_ranks=2)):
        matrices = [t for t in spec.tensors(shard) if ".experts." in t.name and t.shape[1:]]
        assert [matrix.coded.format.name for matrix in matrices] == ["mxfp4"] * 24
    assert abs(our_logprobs(model, backend="torch") - expected).mean() <= 1e-4
    native = our_logprobs(model)
    assert abs(native - expected).mean() <= 0.01
    assert (our_logprobs(model, max_num_batched_tokens=13) == native).all()


def test_a_device_without_the_newer_op_runs_only_plain_experts(family, monkeypatch):
    def experts(self, spec, mixture=Recorder.mixture):
        layer = mixture(self, spec.as_mixture())
        return lambda x: layer(x, x)

    monkeypatch.setattr(Recorder, "experts", experts)
    monkeypatch.delattr(MatmulOps, "mixture")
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
