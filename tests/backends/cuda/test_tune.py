"""Tuning keeps the fastest tile that is right, and serving reads what it kept."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.cuda import exhaustive, left_unwritten, write_model
from tokenmill import LLM, SamplingParams
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.backends.torch.cuda.tuning import check, tuner
from tokenmill.backends.torch.cuda.tuning.case import SHARED_ROWS, Case, checked, noting_calls
from tokenmill.backends.torch.cuda.tuning.judge import judges
from tokenmill.backends.torch.cuda.tuning.store import Store
from tokenmill.backends.torch.cuda.tuning.tiles import Tiles, attach, stored
from tokenmill.config.args import EngineArgs
from tokenmill.config.sections import StepLimits
from tokenmill.engine import tuning
from tokenmill.errors import CheckpointError, ConfigError, KernelError

pytestmark = pytest.mark.usefixtures("own_cache")
OPTIONS = {"device": "cuda", "quantization": "int4", "num_threads": 1, "max_model_len": 16}
OPTIONS |= {"max_num_seqs": 2, "max_num_batched_tokens": 2, "kv_cache_memory_bytes": 1 << 20}
EFFECTS = {
    "right": lambda y: y,
    "wrong": lambda y: 2 * y,
    "wrong if odd": lambda y: y * (1 + len(y) % 2),
    "unwritten": left_unwritten,
    "huge": lambda y: 1 / 0,
    "reordered": lambda y: y * (1 + 2**-20),
    "rarely reordered": lambda y: y * (1 + 2**-20 * (y > 3)),
}


@pytest.fixture
def store(gpu):
    return Store(gpu or CUDA.open(0))


@pytest.fixture
def tune(gpu, store):
    """Tunes an op that copies its rows. A tile is its effect and its seconds, and may be a list
    of tiles for a second launch."""
    clock = []
    gpu.time = lambda work: (clock.clear(), work(), sum(clock))[-1]

    def run(*candidates, invariant=False, rows=2):
        def launch(x, name, tiles):
            listed = tiles if isinstance(tiles, list) else tiles(len(x))
            tile = Tiles(name, lambda *_: listed).choose(x.device, (x.shape[1],), len(x), invariant)
            if isinstance(tile, list):
                return launch(x, "inner", tile)
            clock.append(tile[1])
            return EFFECTS[tile[0]](x)

        def cases(trial, like):
            x = trial.like(like)
            yield Case(lambda: op(x), lambda: x, shared_rows=SHARED_ROWS)

        tiles = candidates[0] if callable(candidates[0]) else list(candidates)
        op = checked(cases)(lambda x: x if x.is_meta else launch(x, "copy", tiles))
        with noting_calls(wait=lambda: None) as calls:
            op(torch.empty(2, 32, device="meta"))
        its_tuner = tuner.Tuner(gpu, store, StepLimits(1, rows, 1), invariant)
        return its_tuner.run(judges(calls, torch.float32, invariant)).choices

    return run


def test_a_tile_is_asked_for_once_in_each_bucket_and_only_a_candidate_is_taken(gpu):
    device, asked = gpu or CUDA.open(0), []
    tiles = Tiles("k", lambda shape, rows, *_: asked.append(rows) or [(rows, 1), (rows, 2)])
    choices = {"k (7,), 4 rows": "(4, 2)", "k (7,), 8 rows": "(9, 9)"}
    attach(device.place, device.specs, stored(choices))
    chosen = [tiles.choose(device.place, (7,), rows, False) for rows in (1, 2, 3, 4, 5, 8)]
    assert chosen == [(1, 1), (2, 1), (4, 2), (4, 2), (8, 1), (8, 1)]
    assert asked == [1, 2, 4, 8]
    assert tiles.choose(device.place, (7,), 4, True) == (4, 1)


@pytest.mark.no_gpu
class TestChoices:
    def test_the_fastest_right_tile_is_saved_for_each_bucket(self, tune, store):
        choices = tune(("right", 4), ("wrong", 1), ("huge", 1), ("reordered", 2), rows=3)
        assert [choice[:5] for choice in choices] == [
            ("copy (32,)", rows, "('reordered', 2)", 2, 4) for rows in (4, 2, 1)
        ]
        assert re.match("its output is off by 100", choices[0].rejected["('wrong', 1)"])
        assert choices[0].rejected["('huge', 1)"].startswith("ZeroDivisionError")
        assert store.read_tiles() == {f"copy (32,), {n} rows": "('reordered', 2)" for n in "124"}

    def test_a_gain_within_the_noise_keeps_the_default(self, tune):
        assert tune(("right", 100), ("right", 99))[0].tile == "('right', 100)"

    def test_a_tile_must_be_right_when_it_is_not_full(self, tune):
        choices = tune(("right", 2), ("wrong if odd", 1), rows=4)
        assert [(c.rows, c.seconds) for c in choices] == [(4, 2), (2, 1), (1, 2)]

    def test_a_tile_cannot_pass_on_what_the_tile_before_left_in_memory(self, tune):
        choice = tune(("right", 2), ("unwritten", 1))[0]
        assert choice.rejected == {"('unwritten', 1)": "its output is not finite"}

    def test_a_wrong_default_is_replaced(self, tune):
        assert tune(("wrong", 1), ("right", 2))[0][2:5] == ("('right', 2)", 2, None)

    def test_without_a_right_tile_the_launch_is_named(self, tune, store):
        with pytest.raises(KernelError, match=r"no tile of copy \(32,\), 2 rows works.*off by"):
            tune(("wrong", 1), ("huge", 2))
        assert not store.read_tiles()

    def test_deterministic_tiles_have_the_defaults_bits(self, tune):
        tiles = ("right", 4), ("reordered", 1), ("rarely reordered", 2), ("right", 3)
        choices = tune(*tiles, invariant=True)
        assert {choice.tile for choice in choices} == {"('right', 3)"}
        assert all("other bits" in fault for c in choices for fault in c.rejected.values())

    def test_deterministic_tiles_have_the_same_bits_for_any_rows(self, tune):
        with pytest.raises(KernelError, match=r"1 rows, deterministic.*batch of another size"):
            tune(
                lambda n: [("reordered" if n == 1 else "right", t) for t in (1, 2)], invariant=True
            )

    def test_a_library_is_compared_with_the_kernels_best_tile(self, tune):
        kernel = [("right", 9), ("wrong", 1), ("right", 2)]
        inner, outer = tune(("right", 5), kernel, [("wrong", 0)], rows=1)
        assert (inner.tile, outer.tile, outer.seconds) == ("('right', 2)", repr(kernel), 2)

    def test_a_fault_on_the_device_ends_it_and_keeps_the_earlier_choices(self, tune, store, gpu):
        def crash(y):
            gpu.mark = lambda: (_ for _ in ()).throw(RuntimeError("illegal memory access"))

        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(EFFECTS, "crashing", crash)
            with pytest.raises(KernelError, match=r"1 rows crashed a fake GPU with \('crashing'"):
                tune(lambda n: [("right", 2), ("crashing" if n == 1 else "right", 1)])
        assert store.read_tiles() == {"copy (32,), 2 rows": "('right', 1)"}


def test_writers_at_once_keep_each_others_tiles(store):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: store.add_tiles({f"launch {n}": "tile"}), range(32)))
    assert len(store.read_tiles()) == 32


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_is_read(store, encoding):
    store.add_tiles({"launch": "tile"})
    store.path.write_text(store.path.read_text(), encoding, newline="\r\n")
    assert store.read_tiles() == {"launch": "tile"}


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: text[:50], "is not valid JSON"),
        (lambda text: "[" * 100_000, "is not valid JSON"),
        (lambda text: "[]", "is not a file of tiles"),
        (lambda text: text.replace('"tile"', "3"), "is not a file of tiles"),
        (lambda text: json.dumps(json.loads(text) | {"gpu": "T4"}), "is for the gpu 'T4', not"),
        (lambda text: json.dumps(json.loads(text) | {"triton": "3.0"}), "is for the triton '3.0'"),
    ],
)
def test_a_damaged_or_foreign_file_is_named_and_left_alone(store, damage, complaint):
    store.add_tiles({"launch": "tile"})
    store.path.write_text(text := damage(store.path.read_text()))
    for use in (store.read_tiles, lambda: store.add_tiles({"other": "tile"})):
        with pytest.raises(ConfigError, match=f"tiles.json {complaint}.*move it away"):
            use()
    assert store.path.read_text() == text


@pytest.mark.no_gpu
def test_a_cache_that_cannot_be_written_is_refused_before_any_timing(tune, gpu, tmp_path):
    (tmp_path / "cache").write_text("a file")
    gpu.time = None
    with pytest.raises(ConfigError, match=r"cannot write .*tiles.json: Not a dir.*XDG_CACHE_HOME"):
        tune(("right", 1), ("right", 2))


def test_a_cpu_has_nothing_to_tune():
    with pytest.raises(ConfigError, match=r"only the kernels for NVIDIA GPUs.*device is 'cpu'"):
        tuning.tune(EngineArgs("any", device="cpu"))


def test_weights_are_needed_only_if_they_are_quantized(tmp_path):
    args = EngineArgs(write_model(tmp_path), device="cuda")
    (tmp_path / "model.safetensors").unlink()
    assert tuning._open(args)[0].load_format == "dummy"
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="safetensors"):
        tuning._open(args)


@exhaustive
@pytest.mark.parametrize("deterministic", [False, True])
def test_serving_uses_what_the_command_chose_and_times_nothing(
    tmp_path, gpu, store, monkeypatch, capsys, caplog, deterministic
):
    pytest.importorskip("cyclopts")
    from tokenmill.cli.main import main

    def serve():
        caplog.clear()
        with caplog.at_level(logging.INFO, "tokenmill"), LLM(model, **options) as llm:
            params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
            (output,) = llm.generate("abc", params, use_tqdm=False)
            return llm.fingerprint, output.outputs[0].cumulative_logprob

    model, options = write_model(tmp_path), OPTIONS | {"deterministic": deterministic}
    fingerprint, logprob = serve()
    assert "Tiles are not tuned" in caplog.text

    if gpu:  # Each candidate is faster than the one before.
        times = iter(0.9**n for n in range(10_000))
        monkeypatch.setattr(gpu, "time", lambda work: next(times), raising=False)
        monkeypatch.setattr(tuner, "_MOST_DRAWS", 2)
    with monkeypatch.context() as patch:
        patch.delenv(check.SKIP)
        main(["tune", model, *(f"--{k.replace('_', '-')}={v}" for k, v in options.items())])
    printed = capsys.readouterr().out
    count, faster = map(int, re.search(r"Tuned (\d+) launches on .*\. (\d+) are", printed).groups())
    assert count == len(store.read_tiles()) > 0
    assert faster or not gpu
    assert f"Saved to {store.path}" in printed
    assert list(store.folder.glob("passed/*"))

    monkeypatch.setattr(tuner.Tuner, "run", None)
    assert serve() == (fingerprint, logprob if deterministic else pytest.approx(logprob, abs=0.05))
    assert re.search(r"Tiles are tuned for (\d+) of \1 launches", caplog.text)

    store.path.write_text("{")
    serve()
    assert re.search("Using the default tiles: .*tiles.json is not valid JSON", caplog.text)
