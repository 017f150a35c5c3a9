import json

import pytest

from benchmarks.job import Batch
from benchmarks.roofline import Limits, Shape, bounds
from tokenmill.bench.files import DataError
from tokenmill.models.registry import describe_model, open_supported

ZEN_5 = {
    "threads": 2,
    "reads": [{"best": 25}, {"best": 35}],
    "multiply_adds": [
        {"set": "avx512", "type": "float32", "best": 206},
        {"set": "avx512-bf16", "type": "bfloat16", "best": 386},
        {"set": "avx512-vnni", "type": "int16", "best": 402},
        {"set": "avx512-vnni", "type": "int8", "best": 807},
    ],
}
LIMITS = Limits.model_validate(ZEN_5)
SMOLLM2_360M = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "tie_word_embeddings": True,
}


def shape_of(folder, width, **changes):
    (folder / "config.json").write_text(json.dumps(SMOLLM2_360M | changes))
    return Shape.of(describe_model(open_supported(str(folder), None, "dummy")), width, LIMITS)


@pytest.mark.parametrize(
    ("width", "prompt", "output", "expected"),
    [
        ("16-bit", 53, 128, 47),
        ("int4", 53, 128, 140),
        ("16-bit", 1024, 1, 1160),
        ("int8", 1024, 1, 2140),
        ("int8", 7000, 1, 1080),
    ],
)
def test_limits_agree_with_a_separate_calculation(tmp_path, width, prompt, output, expected):
    bound = bounds([Batch("b", [[1] * prompt], [output])], shape_of(tmp_path, width), LIMITS)["b"]
    assert bound.limit == pytest.approx(expected, rel=0.025)
    assert (bound.bandwidth_limit is None) == (output == 1)


def test_a_step_reads_only_the_experts_that_it_uses(tmp_path):
    mixture = {"num_local_experts": 4, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    shape = shape_of(tmp_path, "int8", architectures=["MixtralForCausalLM"], **mixture)
    expert = 3 * 960 * 2560 * 8.25 / 8
    others = (2 * 960 * (960 + 320) + 4 * 960 + 49152 * 960) * 8.25 / 8
    assert shape.step_bytes(1) == pytest.approx(others + expert)
    assert shape.step_bytes(2) == pytest.approx(others + 1.75 * expert)
    assert shape.step_bytes(99) == pytest.approx(others + 4 * expert)


def test_limits_that_do_not_fit_are_refused(tmp_path):
    (file := tmp_path / "limits").write_text(json.dumps(ZEN_5))
    with pytest.raises(DataError, match="is for 2 threads, but this run has 4"):
        Limits.read(file, 4)
    file.write_text("2 threads")
    with pytest.raises(DataError, match="not the output of limits"):
        Limits.read(file, 2)
