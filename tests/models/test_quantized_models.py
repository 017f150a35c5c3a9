"""Quantized checkpoints through the whole engine, against Transformers on the same weights."""

import pytest
from transformers import AutoModelForCausalLM

from tests.support.families import network_logprobs, our_logprobs, save
from tests.support.packing import METHODS, write_quantized
from tokenmill.checkpoints import QuantizedMatrix, open_checkpoint
from tokenmill.config.sections import Shard
from tokenmill.models.registry import describe_model


def check(model, folder, method):
    packed, twin = write_quantized(model, folder, method)
    expected = network_logprobs(AutoModelForCausalLM.from_pretrained(twin))
    assert abs(our_logprobs(packed, backend="torch") - expected).mean() <= 0.01
    native = our_logprobs(packed)
    # The integer kernels round activations to 8 bits.
    assert abs(native - expected).mean() <= (0.01 if method == "fp8" else 0.05)
    assert (our_logprobs(packed, max_num_batched_tokens=13) == native).all()
    for tensor in describe_model(open_checkpoint(packed)).tensors(Shard(rank=1, num_ranks=2)):
        if "_proj" in tensor.name and len(tensor.shape) == 2:
            assert isinstance(tensor.read(), QuantizedMatrix) == (method != "fp8"), tensor.name


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", ["llama-biases", "phi3", "qwen3-moe"])
def test_a_quantized_model_scores_like_its_floats(family, tmp_path, case, method):
    check(family(case)[1], tmp_path, method)


@pytest.mark.parametrize("method", ["w8a8", "fp8"])
@pytest.mark.parametrize("version_4", [True, False])
def test_stacked_experts_in_bytes(family, tmp_path, version_4, method):
    network, _ = family("granite-moe")
    check(save(network, tmp_path / "floats", save_original_format=version_4), tmp_path, method)
