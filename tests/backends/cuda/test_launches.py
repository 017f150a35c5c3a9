"""What a step launches, as the fake GPU records it in a graph."""

import itertools
import json
from collections import Counter

import pytest
import torch

from tests.support.models import TINY_LLAMA
from tokenmill import LLM
from tokenmill.backends.programs import TEXT, programs_of
from tokenmill.backends.torch.cuda.backend import CudaBackend
from tokenmill.backends.torch.cuda.padding import decoding_shape, mixed_shape

pytestmark = [pytest.mark.no_gpu, pytest.mark.usefixtures("no_warm_up", "full_size")]

SIZES = {"hidden_size": 64, "intermediate_size": 1024, "vocab_size": 320, "head_dim": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
"""Wide enough for a matmul to be split, and long enough for attention to be."""
FAMILIES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
CUBLAS = "aten::linear"


@pytest.fixture
def launches_of_a_layer(tmp_path, gpu, monkeypatch):
    """For each step, what a model of three layers launches and one of two does not."""
    started, start = [], CudaBackend.start
    monkeypatch.setattr(
        CudaBackend, "start", lambda *arguments: started.append(arguments) or start(*arguments)
    )

    def launches(family, layers, steps, **options):
        config = TINY_LLAMA | SIZES | {"num_hidden_layers": layers}
        config |= {"model_type": family, "architectures": [FAMILIES[family]]}
        (tmp_path / "config.json").write_text(json.dumps(config))
        options |= {"load_format": "dummy", "enforce_eager": True, "num_threads": 1}
        options |= {"max_num_seqs": 512, "kv_cache_memory_bytes": 8 << 20}
        with LLM(str(tmp_path), device="cuda", **options), torch.inference_mode():
            backend, limits, _ = started.pop()
            program = programs_of(backend.model)[TEXT]
            for make, tokens in steps:
                shape = make(tokens, limits)
                batch = backend._inputs(program.inputs, [shape], limits).view(shape)
                gpu.pool.capture(lambda batch=batch: program.forward(batch))
                yield Counter(gpu.pool.launches)

    def difference(family, steps, **options):
        two, three = (list(launches(family, layers, steps, **options)) for layers in (2, 3))
        return [more - fewer for fewer, more in zip(two, three, strict=True)]

    return difference


CASES = itertools.product(FAMILIES, [None, "int8", "int4", "fp8"], [False, True])
QUICK = [("llama", None, False), ("qwen3", "int4", False), ("qwen3", "int8", True)]
QUICK += [("llama", "fp8", False)]


@pytest.mark.parametrize(
    ("family", "quantization", "deterministic"),
    [case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in CASES],
)
def test_a_dense_layer_decodes_in_seven_launches(
    launches_of_a_layer, family, quantization, deterministic
):
    steps = [(decoding_shape, rows) for rows in (1, 32, 256 if quantization == "fp8" else 512)]
    options = {"quantization": quantization, "deterministic": deterministic}
    for launches in launches_of_a_layer(family, steps, **options):
        assert launches["_product"] + launches[CUBLAS] == 4
        assert launches[CUBLAS] == (0 if quantization or deterministic else 2)
        assert launches.total() <= 7, launches


@pytest.mark.slow
def test_long_prompts_in_fp8_go_to_cublas(launches_of_a_layer):
    (launches,) = launches_of_a_layer("llama", [(mixed_shape, 257)], quantization="fp8")
    assert [launches[name] for name in ("aten::_scaled_mm.out", "_round_inputs")] == [4, 4]


def test_long_prompts_keep_cublas(launches_of_a_layer):
    (launches,) = launches_of_a_layer("llama", [(mixed_shape, 513)])
    assert (launches[CUBLAS], launches["_product"]) == (4, 0)


@pytest.mark.slow
def test_float16_and_adapters_keep_both_norms(launches_of_a_layer):
    (half,) = launches_of_a_layer("llama", [(decoding_shape, 1)], dtype="float16")
    assert (half["_add_norm"], half["_gated"], half.total()) == (2, 0, 8)
    (adapted,) = launches_of_a_layer("llama", [(decoding_shape, 1)], enable_lora=True)
    assert (adapted["_add_norm"], adapted["_gated"]) == (2, 1)
