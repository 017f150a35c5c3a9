"""Sleep gives memory back, and an engine that lacks anything refuses to run."""

import psutil
import pytest

from tests.support.live import Pair, bits, fresh, open_llm, run
from tokenmill.backends.cpu.runner import CpuRunner
from tokenmill.errors import ConfigError, EnginePausedError, InvalidRequestError


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("level", [0, 1])
def test_the_same_bits_after_waking(pair, backend, level):
    with open_llm(pair.old, backend=backend, enable_sleep_mode=True) as llm:
        first = bits(llm)
        llm.sleep(level)
        if level:
            assert not llm.wake_up(["weights"])
        assert llm.is_sleeping()
        with pytest.raises(EnginePausedError, match="asleep; call wake_up"):
            bits(llm)
        assert llm.wake_up()
        output = run(llm)
        assert (output.outputs[0], bool(output.num_cached_tokens)) == (first, level == 0)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_level_2_needs_every_tensor_again(pair, backend):
    options = {"backend": backend, "quantization": "int4"}
    with open_llm(pair.old, enable_sleep_mode=True, **options) as llm:
        llm.sleep(2)
        llm.sleep(1)
        llm.wake_up(["weights"])
        *most, last = pair.new_tensors.items()
        for item in most:
            llm.update_weights([item])
        assert llm.wake_up(["kv_cache"])
        with pytest.raises(EnginePausedError, match=f"lacks weights.*{last[0]}"):
            bits(llm)
        llm.update_weights([last])
        assert bits(llm) == fresh(pair.new, **options)


@pytest.mark.parametrize("is_cached", [False, True])
def test_level_2_returns_the_memory_to_the_system(tmp_path, is_cached):
    pair = Pair(tmp_path, hidden_size=512, intermediate_size=4096)
    size = sum(tensor.nbytes for tensor in pair.old_tensors.values())
    options = {"weight_cache": str(tmp_path / "cache") if is_cached else None}
    first = fresh(pair.old, **options)
    with open_llm(pair.old, enable_sleep_mode=True, **options) as llm:
        assert bits(llm) == first
        before = psutil.Process().memory_info().rss
        llm.sleep(2)
        assert before - psutil.Process().memory_info().rss > 0.9 * size
        llm.wake_up()
        llm.update_weights(pair.new_tensors)
        assert bits(llm) == pair.new_bits
    assert fresh(pair.old, **options) == first


def test_a_pause_outlasts_a_sleep(pair):
    with open_llm(pair.old, enable_sleep_mode=True) as llm:
        llm.pause_generation()
        llm.release_kv_cache_memory()
        llm.sleep(1)
        assert llm.wake_up()
        with pytest.raises(EnginePausedError, match="paused"):
            bits(llm)
        llm.resume_generation()
        assert bits(llm) == pair.old_bits


def test_bad_arguments_change_nothing(pair):
    with open_llm(pair.old) as llm:
        with pytest.raises(InvalidRequestError, match="must be a string"):
            llm.update_weight_version(None)
        with pytest.raises(ConfigError, match="needs enable_sleep_mode"):
            llm.sleep()
        for call, complaint in (
            (lambda: llm.sleep(3), "level must be one of 0, 1, 2"),
            (lambda: llm.pause_generation(mode="later"), "mode must be one of"),
            (lambda: llm.wake_up(["cache"]), "tags must be one of"),
            (lambda: llm.wake_up("weights"), "tags must be a list"),
            (lambda: llm.update_weights(pair.new, weight_version=3), "must be a string"),
            (llm.finish_weight_update, "no update has been started"),
        ):
            with pytest.raises(InvalidRequestError, match=complaint):
                call()
        assert bits(llm) == pair.old_bits


def test_a_device_that_lacks_these_verbs_goes_on_serving(pair, monkeypatch):
    monkeypatch.setattr("tokenmill.worker.live.LiveRunner", type("Lacking", (), {}))
    with open_llm(pair.old, enable_sleep_mode=True) as llm:
        for call in (lambda: llm.sleep(2), lambda: llm.update_weights(pair.new)):
            with pytest.raises(ConfigError, match="can neither change its weights nor sleep"):
                call()
            assert bits(llm) == pair.old_bits


def test_a_sleep_that_fails_midway_is_not_taken_back(pair, monkeypatch):
    release = CpuRunner.release

    def failing(runner, part, keeps_weights):
        release(runner, part, keeps_weights)
        if part == "weights":
            raise ConfigError("cannot give memory back")

    monkeypatch.setattr(CpuRunner, "release", failing)
    with open_llm(pair.old, enable_sleep_mode=True) as llm:
        with pytest.raises(ConfigError, match="cannot give memory back"):
            llm.sleep(2)
        llm.wake_up()
        with pytest.raises(EnginePausedError, match="lacks weights"):
            bits(llm)
        llm.update_weights(pair.new_tensors)
        assert bits(llm) == pair.new_bits
