import json

import pytest

from tokenmill.bench.report import Outputs
from tokenmill.cli.main import main
from tokenmill.errors import ConfigError


@pytest.fixture
def bench(tiny_model, tmp_path):
    def run(command: str, flags: str) -> dict:
        result = tmp_path / "result.json"
        main(["bench", command, tiny_model, *flags.split(), "--output-json", str(result)])
        return json.loads(result.read_text())

    return run


def test_latency_leaves_out_the_warm_up(bench) -> None:
    report = bench("latency", "--batch-size 2 --output-len 3 --num-iters 3 --num-iters-warmup 2")
    _, median, _ = sorted(report["latencies"])
    assert report["median_latency_ms"] == pytest.approx(1000 * median)
    assert report["output_throughput"] == pytest.approx(2 * 3 / median)


def test_latency_refuses_a_reply_that_would_be_cut_short(bench, capsys) -> None:
    with pytest.raises(SystemExit):
        bench("latency", "--max-model-len 64 --input-len 60 --output-len 5")
    assert "more than the 64 tokens" in capsys.readouterr().err


def test_throughput_on_random_prompts_with_a_prefix(bench, tmp_path) -> None:
    flags = f"--num-prompts 3 --input-len 5 --prefix-len 32 --output-len 4 --plot {tmp_path}/p.svg"
    report = bench("throughput", flags)
    counts = [report[f"total_{kind}_tokens"] for kind in ("input", "cached", "output")]
    assert counts == [3 * 37, 2 * 32, 3 * 4]
    assert report["output_throughput"] == pytest.approx(12 / report["duration"])
    assert "<svg" in (tmp_path / "p.svg").read_text()


def test_throughput_takes_reply_lengths_from_sharegpt(bench, tmp_path) -> None:
    turns = [{"from": "human", "value": "one two three"}, {"from": "gpt", "value": "one two"}]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}]))
    report = bench("throughput", f"--dataset-path {tmp_path}/chats.json")
    assert (report["total_input_tokens"], report["total_output_tokens"]) == (3, 2)


def test_outputs_are_checked_before_the_run(tmp_path) -> None:
    with pytest.raises(ConfigError, match="no folder"):
        Outputs(output_json=tmp_path / "missing" / "result.json")
    with pytest.raises(ConfigError, match="it is a folder"):
        Outputs(output_json=tmp_path)
    with pytest.raises(ConfigError, match="must end in"):
        Outputs(plot=tmp_path / "plot.txt")
