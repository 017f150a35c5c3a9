import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.compare import compare
from benchmarks.engines import common_length
from benchmarks.summary import Run, summarize
from benchmarks.to_gguf import convert
from benchmarks.workloads import Data, build
from tokenmill.errors import ConfigError
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.models.registry import open_supported


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("decode", [(1, 53, 128)]),
        ("prefill", [(1, 1024, 1024)]),
        ("batch", [(32, 3221, 2512)]),
        ("shared", [(16, 12067, 768)]),
        ("long", [(1, 8000, 8000), (1, 8001, 128)]),
    ],
)
def test_the_workloads_have_their_documented_sizes(tiny_model, name, sizes) -> None:
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    data = Data(
        mt_bench=folder / "mt_bench/question.jsonl",
        text=folder / "wikitext2/test.txt",
        gsm8k=folder / "gsm8k/test.jsonl",
    )
    batches = build(name, data, Tokenizer(open_supported(tiny_model).text))
    assert [(len(b.prompts), sum(map(len, b.prompts)), b.counted_tokens) for b in batches] == sizes


def test_a_common_prefix_leaves_each_prompt_a_token() -> None:
    assert common_length([[1, 2, 3, 4], [1, 2, 9, 4]]) == 2
    assert common_length([[1, 2, 3], [1, 2]]) == 1
    assert common_length([[], [1]]) == 0


def test_the_lead_is_over_the_best_peers_median() -> None:
    rates = {
        "tokenmill": [90, 1, 100],
        "llama.cpp": [30, 30, 500],
        "llama.cpp-unified": [45, 45, 45],
        "openvino": [40, 40, 40],
    }
    runs = [
        Run("int8", "batch", engine, "1", 2.0 + index, (4 - index) * 10**6, {"batch": rate})
        for index, engine in enumerate(rates)
        for rate in rates[engine]
    ]
    speed, launch, memory = summarize(runs)
    assert speed.medians == {"tokenmill": 90, "llama.cpp": 45, "openvino": 40}
    assert (speed.ratio, launch.ratio, memory.ratio) == (2, 1.5, 0.25)


def test_a_run_in_its_own_process(tiny_model, tmp_path, capsys) -> None:
    (tmp_path / "questions").write_text('{"turns": ["Why?"]}')
    compare(
        data=Data(mt_bench=tmp_path / "questions"),
        model=tiny_model,
        widths=("int8",),
        workloads=("decode",),
        engines=("tokenmill",),
        repeats=1,
        output_json=tmp_path / "out",
    )
    (run,) = json.loads((tmp_path / "out").read_text())["runs"]
    assert f"{run['rates']['decode']:,.1f}" in capsys.readouterr().out
    assert run["peak_bytes"] > Path(tiny_model, "model.safetensors").stat().st_size


def test_missing_peers_are_named_before_anything_runs(tmp_path) -> None:
    with pytest.raises(ConfigError, match="setup_peers"):
        compare(peers=tmp_path)


def test_a_converted_model_reads_back(tiny_model, tmp_path) -> None:
    convert(tiny_model, tmp_path / "model.gguf", "f16")
    converted = open_supported(str(tmp_path / "model.gguf")).tensors
    for name, tensor in open_supported(tiny_model).tensors.items():
        expected = tensor.read_float32().astype(np.float16)
        np.testing.assert_array_equal(converted[name].read_float32().astype(np.float16), expected)
