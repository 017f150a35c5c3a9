"""The KV cache of 8 bits."""

import numpy as np
import pytest
import torch

from tests.backends.cuda.test_engine import answers, on_cpu, on_gpu
from tests.support.cuda import exhaustive, write_model
from tests.support.paged import FAST, INVARIANT, PLACE, RANGES, Layer, distance, random
from tokenmill import SamplingParams
from tokenmill.backends.ops import CacheSpec
from tokenmill.backends.torch.cache import PagedCache, block_bytes, read_slots, write_slots
from tokenmill.backends.torch.cuda.backend import CudaBackend
from tokenmill.backends.torch.cuda.tuning.tiles import attach, specs_of
from tokenmill.errors import ConfigError

pytestmark = pytest.mark.usefixtures("no_warm_up")

STEP = 2.8 / 127 / 12**0.5
"""The error of one code, relative to a deviation: a head's largest number is about 2.8 of those."""
KINDS = {
    "plain": {"dtype": torch.bfloat16, "dim": 64},
    "window and sinks": {"window": 30, "sinks": True},
    "ranges": {"sight": RANGES, "dim": 80},
    "odd heads": {"heads": 3, "kv_heads": 1, "dim": 9, "dtype": torch.float32},
    "cross": {"kind": "cross"},
    "latent": {"kind": "latent", "dim": 32},
}


@pytest.mark.parametrize(
    "kind", [name if name == "plain" else pytest.param(name, marks=exhaustive) for name in KINDS]
)
def test_attention_errs_by_no_more_than_its_codes(kind):
    layer = Layer(90, cache_dtype=torch.int8, **KINDS[kind])
    spans = (70, 90), (40, 41), (0, 3)
    actual = layer.run(FAST, *spans, padding=1)
    # A key's error reaches the output twice as large, since scores have a deviation of 2.
    assert STEP / 2 < distance(actual, layer.expected(*spans, cache_dtype=torch.float32)) < 3 * STEP
    assert distance(actual, layer.expected(*spans)) < STEP


@exhaustive
@pytest.mark.parametrize(
    ("kernels", "dtype"), [(FAST, torch.bfloat16), (INVARIANT, torch.float16)], ids=["fast", "same"]
)
def test_a_long_context_is_as_accurate_as_a_short_one(kernels, dtype):
    """One program sums it all, and each value is so small that its term is below float16's range.

    With a mean among the values, a sum that drops small terms falls short.
    """
    attach(PLACE, specs_of(PLACE)._replace(multiprocessors=0))

    def error(length):
        layer, span = Layer(length, 8, 1, 64, dtype, torch.int8), (length - 1, length)
        layer.cached[1] = (layer.cached[1] + 1) * 2**-9
        layer.inputs[:, 9 * 64 :] *= 2**-9
        return distance(layer.run(kernels, span), layer.expected(span, cache_dtype=torch.float32))

    assert error(65536) < error(64) < 3 * STEP


def test_keys_with_a_few_large_dimensions_err_less_than_in_e4m3():
    rows, cache, slots = random(2, 32, 2, 128), PagedCache(PLACE), torch.arange(32, device=PLACE)
    rows[0, :, :, 3] *= 100
    cache.allocate([CacheSpec(2, 128)], 2, torch.int8)
    write_slots(cache.pools[0], slots, rows)
    actual = read_slots(cache.pools[0], slots)
    e4m3 = rows.cpu().to(torch.float8_e4m3fn)
    assert (
        max(
            distance(actual[half], rows[half]) / distance(e4m3[half], rows[half]) for half in (0, 1)
        )
        < 0.3
    )
    assert distance(actual[0, :, :, 4:], rows[0, :, :, 4:]) < 0.05  # Plain codes would have 0.2.


def test_blocks_move_with_their_scales():
    specs, cache, slots = [CacheSpec(2, 9), CacheSpec(1, 16)], PagedCache(PLACE), torch.arange(48)
    cache.allocate(specs, 3, torch.int8)
    first, copied, written = slots.to(PLACE).chunk(3)
    for spec, pool in zip(specs, cache.pools, strict=True):
        pool.fill_(-1)
        write_slots(pool, first, random(2, 16, spec.num_kv_heads, spec.head_dim))
    cache.copy_block(0, 1)
    data = cache.read_blocks([0])
    cache.write_blocks([2], data)
    assert data.nbytes == block_bytes(specs, torch.int8) == 2 * 16 * (2 * 13 + 20)
    for pool in cache.pools:
        assert all(
            torch.equal(read_slots(pool, own), read_slots(pool, first)) for own in (copied, written)
        )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@exhaustive
def test_an_engine_holds_twice_the_tokens_sleeps_and_errs_as_little_as_a_cpus(model):
    options = {"dtype": "float16", "enable_sleep_mode": True}
    wide, narrow = (on_gpu(model, kv_cache_dtype=name, **options) for name in ("auto", "fp8"))
    assert narrow.config.scheduler.num_blocks == 2 * wide.config.scheduler.num_blocks
    assert "int8 keys and values" in narrow.config.arithmetic
    assert "int8" not in wide.config.arithmetic
    narrow.sleep()
    narrow.wake_up()
    (tokens, logprobs), (same_tokens, exact) = answers(narrow), answers(wide)
    assert tokens == same_tokens
    assert logprobs != exact
    pytest.importorskip("tokenmill.backends.cpu._native")
    _, native = answers(on_cpu(model, kv_cache_dtype="int8"))
    ours, theirs = (np.abs(np.subtract(each, exact)).mean() for each in (logprobs, native))
    assert ours < 1.5 * theirs


@exhaustive
def test_stored_blocks_hit_only_a_cache_of_their_type_and_change_no_bit(model, tmp_path):
    disk = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path)}}

    def ask(kv_cache_dtype):
        options = {"deterministic": True, "compilation_config": None, "enforce_eager": True}
        with on_gpu(
            model, kv_cache_dtype=kv_cache_dtype, kv_transfer_config=disk, **options
        ) as llm:
            params = SamplingParams(temperature=0, max_tokens=1, logprobs=3)
            (output,) = llm.generate({"prompt_token_ids": [*range(5, 23)]}, params, use_tqdm=False)
        return output.num_cached_tokens, output.outputs[0].logprobs

    (cold, computed), (other, _), (warm, loaded) = map(ask, ("fp8", "auto", "int8"))
    assert (cold, other, warm) == (0, 0, 16)
    assert loaded == computed


def test_the_scales_fit_into_the_memory_that_is_left(model, monkeypatch):
    backends = []
    monkeypatch.setattr(CudaBackend, "spare_memory", lambda b, _: backends.append(b) or 1 << 20)
    options = {"kv_cache_memory_bytes": None, "compilation_config": None, "enforce_eager": True}
    with on_gpu(model, kv_cache_dtype="fp8_e4m3", **options):
        pools = backends[0].ops.cache.pools
        assert {pool.dtype for pool in pools} == {torch.int8}
        assert 0 <= (1 << 20) - sum(pool.nbytes for pool in pools) <= backends[0].block_bytes


@exhaustive
def test_what_cannot_have_integers_is_refused_by_name(model, tmp_path):
    with pytest.raises(ConfigError, match=r"int16 needs the native .* remove kv_cache_dtype"):
        on_gpu(model, kv_cache_dtype="int16")
    pytest.importorskip("transformers")
    from tests.support.families import write_family

    with pytest.raises(ConfigError, match=r"convolutions .* remove kv_cache_dtype"):
        on_gpu(write_family(tmp_path, "lfm2"), kv_cache_dtype="fp8")
