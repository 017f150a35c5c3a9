import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.compare import check_reuse, compare
from benchmarks.job import Batch, Job, Result, common_length
from benchmarks.lineup import contenders, next_turn
from benchmarks.summary import Run, Spread, summarize
from benchmarks.to_gguf import convert
from benchmarks.workloads import Data, build
from tokenmill.errors import ConfigError, TokenmillError
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.models.registry import open_supported


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("decode", [(1, 53, 128)]),
        ("prefill", [(1, 1024, 1024)]),
        ("batch", [(32, 3221, 2512)]),
        ("shared", [(16, 12067, 768)]),
        ("stream", [(1, 1, 128)]),
        ("long", [(1, 7000, 7000), (1, 7001, 128)]),
        ("agent", [(4, 10000, 1280)]),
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


def runs_of(rates):
    return [
        Run("int8", "batch", engine, "1", 2.0 + index, (4 - index) * 10**6, {"batch": rate}, {})
        for index, engine in enumerate(rates)
        for rate in rates[engine]
    ]


def test_the_lead_is_over_the_best_peers_median() -> None:
    rates = {
        "tokenmill": [90, 9, 135],
        "llama.cpp-split": [30, 30, 500],
        "llama.cpp-unified": [45, 45, 45],
        "openvino": [40, 40, 40],
    }
    speed, launch, memory = summarize(runs_of(rates))
    medians = {name: spread.median for name, spread in speed.values.items()}
    assert medians == {"tokenmill": 90, "llama.cpp": 45, "openvino": 40}
    assert speed.lead == Spread(2, 0.2, 3, 3)
    assert (launch.lead.median, memory.lead.median) == (1.5, 0.25)


@pytest.mark.parametrize(
    ("samples", "text"),
    [
        ([1047.3, 912.0, 1180.9], "1,000 (900 to 1,200)"),
        ([1047.3, 1032.0, 1061.9], "1,050 (1,030 to 1,060)"),
        ([87.61, 80.2, 91.0], "88 (80 to 91)"),
        ([1.283, 1.251, 1.302], "1.28 (1.25 to 1.30)"),
        ([1.283, 1.1, 1.42], "1.3 (1.1 to 1.4)"),
        ([379.2], "380 (one run)"),
    ],
)
def test_a_figure_has_the_digits_that_its_spread_supports(samples, text) -> None:
    assert str(Spread.of(samples)) == text


def test_cache_modes_run_only_where_they_differ_or_are_named() -> None:
    one, many = Batch("", [[1]], [1]), Batch("", [[1], [2]], [1, 1])
    talk = Batch("", [[1], [2]], [1, 1], [[[3], [4]]])
    both = "llama.cpp", "ik_llama.cpp"
    assert [len(contenders(both, [batch])) for batch in (one, many, talk)] == [2, 3, 4]
    assert contenders(["ik_llama.cpp-split"], [talk]) == ["ik_llama.cpp-split"]


def test_engines_take_turns_and_those_far_behind_drop_out() -> None:
    rates = {"tokenmill": [1], "llama.cpp-split": [30], "llama.cpp-unified": [45], "openvino": [70]}
    engines, runs = list(rates), runs_of(rates)
    assert next_turn(engines, [], 0, 1.5) == engines
    assert next_turn(engines, runs, 1, None) == ["llama.cpp-unified", "openvino", "tokenmill"]
    assert next_turn(engines, runs, 3, 1.6) == ["tokenmill", "llama.cpp-unified", "openvino"]
    assert next_turn(engines, runs, 2, 1.5) == ["tokenmill", "openvino"]


def test_a_peer_that_computes_a_prefix_again_stops_the_comparison() -> None:
    job = Job("openvino", "", 1, [Batch("b", [[7] * 200 + [1], [7] * 200 + [2]], [1, 1])])
    check_reuse(job, Result("", 0, 0, {}, {"b": 202 + 2 * 8}))
    with pytest.raises(TokenmillError, match="computed 402 prompt tokens of b, which needs 202"):
        check_reuse(job, Result("", 0, 0, {}, {"b": 402}))


def test_a_run_of_a_gguf_file_in_its_own_process(tiny_model, tmp_path, capsys) -> None:
    convert(tiny_model, file := tmp_path / "model.gguf", "q8_0")
    peak = {"set": "avx2", "type": "int16", "best": 1e6}
    limits = {"threads": 1, "reads": [{"best": 1e3}], "multiply_adds": [peak]}
    (tmp_path / "limits").write_text(json.dumps(limits))
    compare(
        gguf=file,
        workloads=("stream",),
        engines=("tokenmill",),
        repeats=1,
        threads=1,
        limits=tmp_path / "limits",
        output_json=tmp_path / "out",
    )
    results, printed = json.loads((tmp_path / "out").read_text()), capsys.readouterr().out
    (run,) = results["runs"]
    assert str(Spread.of([run["rates"]["stream"]])) in printed
    assert f"on {results['cpu']}, 1 threads" in printed
    assert run["peak_bytes"] > file.stat().st_size
    assert run["prompt_tokens"] == {"stream": 1}
    tensors = open_supported(str(file)).tensors
    read = [t.nbytes for n, t in tensors.items() if len(t.shape) == 2 and "embed" not in n]
    read += [] if "lm_head.weight" in tensors else [tensors["model.embed_tokens.weight"].nbytes]
    assert results["table"][0]["bound"]["bandwidth_limit"] == pytest.approx(1e12 / sum(read))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "setup_peers"),
        ({"engines": ("ik_llama.cpp",)}, "needs --ik"),
        ({"engines": ("tokenmill",), "ik": Path("nowhere")}, "nowhere/CMakeCache.txt is missing"),
        ({"gguf": Path("nowhere")}, "not a file"),
        ({"gguf": Path(__file__), "widths": ("int8",)}, "leave out --widths"),
        ({"gguf": Path(__file__), "engines": ("openvino",)}, "openvino cannot"),
    ],
)
def test_what_is_missing_is_named_before_anything_runs(tiny_model, tmp_path, keywords, message):
    with pytest.raises(ConfigError, match=message):
        compare(peers=tmp_path, model=tiny_model, workloads=("stream",), **keywords)


def test_a_converted_model_reads_back(tiny_model, tmp_path) -> None:
    convert(tiny_model, tmp_path / "model.gguf", "f16")
    checkpoint = open_supported(str(tmp_path / "model.gguf"))
    template = open_supported(tiny_model).text.chat_templates["default"]
    assert checkpoint.text.chat_templates["default"] == template
    converted = checkpoint.tensors
    for name, tensor in open_supported(tiny_model).tensors.items():
        expected = tensor.read_float32().astype(np.float16)
        np.testing.assert_array_equal(converted[name].read_float32().astype(np.float16), expected)
