"""How attention divides its work, and that the division changes nothing else."""

import collections
import itertools

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from tests.support.cuda import exhaustive
from tests.support.fake_gpu import SPECS
from tests.support.paged import FAST, INVARIANT, PLACE, RANGES, Layer, distance
from tokenmill.backends.torch.cuda.kernels.attention import division, paged
from tokenmill.backends.torch.cuda.kernels.attention.division import Batch, Division
from tokenmill.backends.torch.cuda.kernels.attention.tiles import Heads
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.backends.torch.cuda.tuning.tiles import attach, specs_of

BOUND = 1.1e-3
"""Five roundings to float16."""
KERNELS = [pytest.param(FAST, id="fast"), pytest.param(INVARIANT, id="invariant")]
KINDS = {
    "plain": {},
    "window and sinks": {"window": 1050, "sinks": True},
    "bias": {"bias": True},
    "whole sequences": {"causal": False},
    "ranges": {"sight": RANGES},
    "cross": {"kind": "cross"},
    "latent": {"kind": "latent", "dim": 32},
    "odd heads": {"heads": 3, "kv_heads": 1, "dim": 9},
}


@pytest.fixture
def splits(monkeypatch):
    """Returns, for each step so far, whether a span was split.

    Scratch memory starts as NaN, and nothing may be written past its end.
    """
    divisions, margins, allocate = [], [], Division.scratch

    def scratch(self, launch):
        divisions.extend([self] * (self not in divisions))
        own, margin = allocate(self, launch).repeat(2).fill_(torch.nan).chunk(2)
        margins.append(margin)
        return own

    def was_split(each):
        fields = each.plan[: 8 * len(each.batch.span_tables)].view(2, 4, -1)
        parts = fields[[each.short is not None, each.long is not None], division.PARTS.value]
        return bool(parts.max() > 1)

    monkeypatch.setattr(Division, "scratch", scratch)
    yield lambda: list(map(was_split, divisions))
    assert all(margin.isnan().all() for margin in margins)


@pytest.fixture
def any_order(monkeypatch, gpu):
    """The interpreter runs a launch's programs in a shuffled order, as a GPU may."""
    builder = interpreter.interpreter_builder

    def shuffled(x, y, z):
        builder.grid_idx = np.random.default_rng(0).permutation(builder.grid_dim[0])[x], y, z

    if gpu:
        monkeypatch.setattr(builder, "set_grid_idx", shuffled)


@pytest.mark.usefixtures("any_order")
def test_a_long_context_among_short_ones_is_merged_by_its_last_program(splits):
    layer, spans = Layer(800, sinks=True), [(3, 4), (799, 800), (0, 1)]
    assert distance(layer.run(FAST, *spans), layer.expected(*spans)) < BOUND
    assert splits() == [True]


@pytest.mark.usefixtures("any_order")
def test_a_chunk_after_a_long_prefix_is_merged_by_another_launch(splits):
    layer, spans = Layer(1100, kv_heads=1), [(1091, 1100), (2, 4)]
    assert distance(layer.run(FAST, *spans, padding=1), layer.expected(*spans)) < BOUND
    assert splits() == [True]


@exhaustive
@pytest.mark.usefixtures("any_order")
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_attention_can_be_split(splits, kernels, kind):
    attach(PLACE, specs_of(PLACE)._replace(multiprocessors=16))
    layer = Layer(1300, **KINDS[kind])
    for spans in [(1299, 1300), (17, 18)], [(1230, 1300), (1100, 1103), (0, 20)]:
        actual = layer.run(kernels, *spans, padding=len(spans) - 2)
        assert distance(actual, layer.expected(*spans)) < BOUND
    assert splits() == [True, True]


@exhaustive
@pytest.mark.parametrize("kernels", KERNELS)
def test_more_spans_than_the_plan_takes_at_once(splits, kernels):
    attach(PLACE, specs_of(PLACE)._replace(multiprocessors=16))
    layer, spans = Layer(600, kv_heads=1), [(599, 600), *[(0, 1)] * 256, (598, 599)]
    actual, expected = layer.run(kernels, *spans), layer.expected(*spans)
    assert distance(actual[[0, -1]], expected[[0, -1]]) < BOUND > distance(actual, expected)
    assert splits() == [True]


@exhaustive
@pytest.mark.parametrize("kernels", KERNELS)
def test_one_graph_divides_each_replay_by_its_own_lengths(splits, kernels):
    layer, spans = Layer(800), [(799, 800), (799, 800)]
    batch = layer.batch(spans)
    pool = layer.pool(spans, batch, layer.dtype)
    layer.call(kernels, batch, pool, layer.dtype)  # Kernels must be loaded before a capture.
    graphs = CUDA.open(0).graph_pool()
    replay, out = graphs.capture(lambda: layer.call(kernels, batch, pool, layer.dtype))
    for ends, is_split in ((800, 5), True), ((9, 30), False), ((2, 790), True):
        spans = [(end - 1, end) for end in ends]
        batch.positions.copy_(layer.batch(spans).positions)
        pool.copy_(layer.pool(spans, batch, layer.dtype))
        replay()
        assert distance(out, layer.expected(*spans)) < BOUND
        assert splits()[-1] == is_split


def slow(*values):
    return pytest.param(*values, marks=exhaustive)


@pytest.mark.usefixtures("any_order")
@pytest.mark.parametrize(
    "options",
    [
        {"sinks": True},
        slow({"window": 540}),
        slow({"dtype": torch.float32, "sinks": True}),
        slow({"dtype": torch.bfloat16, "cache_dtype": torch.int8, "dim": 64}),
        slow({"kind": "latent", "dim": 32}),
    ],
    ids=str,
)
def test_a_token_has_the_same_bits_split_or_not_in_any_span(monkeypatch, splits, options):
    """The tokens lie on both sides of position 576, where a growing segment ends."""
    attach(PLACE, specs_of(PLACE)._replace(multiprocessors=16))
    layer = Layer(580, kv_heads=1, **options)
    batch = layer.batch([(560, 580)])
    pool = layer.pool([(560, 580)], batch, layer.cache_dtype or layer.dtype)

    def run(start, end):
        return layer.call(INVARIANT, layer.batch([(start, end)]), pool, layer.dtype)

    with monkeypatch.context() as patch:
        patch.setattr(division, "_SEGMENT_BYTES", 0)
        whole = run(560, 580)
    assert distance(whole, layer.expected((560, 580))) < (
        BOUND if pool.itemsize > 1 else 10 * BOUND
    )
    for start, end in (575, 576), (579, 580), (574, 578), (561, 580):  # decoded, drafted, a chunk
        assert torch.equal(run(start, end), whole[start - 560 : end - 560])
    assert splits() == [False, True, True, True, True]


@exhaustive
def test_a_span_that_overflows_the_scratch_memory_stays_whole_beside_one_that_fits(
    monkeypatch, splits
):
    attach(PLACE, specs_of(PLACE)._replace(multiprocessors=16))
    layer, spans = Layer(600, kv_heads=1), [(590, 600), (599, 600), (598, 599)]
    roomy = layer.run(INVARIANT, *spans)
    monkeypatch.setattr(division, "_SEGMENT_BYTES", 4 * 3 * 20 * 4)  # one token's three segments
    assert torch.equal(layer.run(INVARIANT, *spans), roomy)
    assert splits() == [True, True]


@pytest.mark.parametrize(("invariant", "mebibytes"), [(False, 18), (True, 128)])
@pytest.mark.usefixtures("full_size")
@pytest.mark.no_gpu
def test_scratch_memory_is_bounded(invariant, mebibytes):
    tokens, spans, tables = torch.empty(65536), torch.empty(1024), torch.empty(1, 1 << 16)
    heads = Heads(8, 4, 128, torch.bfloat16, torch.bfloat16)
    work = Division(heads, Batch(tokens, spans, spans, tables), invariant)
    assert 0 < work.scratch(work.long).nbytes <= mebibytes << 20


@pytest.mark.no_gpu
@pytest.mark.usefixtures("full_size")
@pytest.mark.parametrize(
    ("kernels", "spans"),
    [
        pytest.param(FAST, [(32736, 32768)], id="a chunk after a prefix"),
        *(
            pytest.param(kernels, spans, id=f"{name}, {mode}", marks=exhaustive)
            for mode, kernels in {"fast": FAST, "invariant": INVARIANT}.items()
            for name, spans in {
                "one stream": [(32767, 32768)],
                "one long among short": [(99, 100)] * 40 + [(32767, 32768)] + [(299, 300)] * 23,
                "a longer chunk among short": [(99, 100)] * 9 + [(32668, 32768)],
                "drafts": [(32764, 32768), (1000, 1004)],
            }.items()
        ),
    ],
)
def test_no_program_gets_much_more_than_a_multiprocessors_share(monkeypatch, kernels, spans):
    """With Llama-3.1-8B's numbers of heads, on the 132 multiprocessors of an H100."""
    builder, launches = (
        interpreter.interpreter_builder,
        collections.defaultdict(collections.Counter),
    )

    def count_keys(state, queries, sight, memory, rotary, bias, bounds, *_):
        start, stop = (bound.handle.data.item() for bound in bounds)
        launches[queries.shape[0].value][builder.grid_idx] += max(stop - start, 0)
        return state

    monkeypatch.setattr(paged, "take_keys", count_keys)
    for name in ("store_piece", "is_last", "merge"):
        monkeypatch.setattr(paged, name, lambda *_: False)
    layer = Layer(32768, 32, 8, 8)
    batch = layer.batch(spans)
    layer.call(kernels, batch, torch.empty(2, 1 << 17, 16, 8, 8, dtype=layer.dtype), layer.dtype)
    largest = max(launches.values(), key=collections.Counter.total)
    assert largest.total() >= 8 * 32768
    assert len(largest) >= SPECS[90].multiprocessors
    assert max(largest.values()) <= 1.1 * largest.total() / SPECS[90].multiprocessors


@exhaustive
@pytest.mark.parametrize("index", range(1, 6))
def test_every_candidate_tile_is_right_and_keeps_the_deterministic_bits(index):
    layer = Layer(1100, kv_heads=1)
    steps = [(1099, 1100)], [(1080, 1100), (600, 602)]
    default = [layer.run(INVARIANT, *spans) for spans in steps]
    attach(PLACE, specs_of(PLACE), lambda launch, tiles: index % len(tiles))
    for spans, bits in zip(steps, default, strict=True):
        assert distance(layer.run(FAST, *spans), layer.expected(*spans)) < BOUND
        assert torch.equal(layer.run(INVARIANT, *spans), bits)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", KERNELS)
def test_programs_that_race_to_merge_always_give_one_result(kernels):
    layer, spans = Layer(16384, 32, 8, 128), [(16383, 16384), (9000, 9001), (5, 6)]
    batch = layer.batch(spans)
    pools = [layer.pool(spans, batch, layer.dtype)]
    pools.append(-pools[0])  # so that a piece left from the launch before would show
    first = [layer.call(kernels, batch, pool, layer.dtype) for pool in pools]
    assert distance(first[0], layer.expected(*spans)) < BOUND
    for pool, bits in itertools.islice(itertools.cycle(zip(pools, first, strict=True)), 500):
        assert torch.equal(layer.call(kernels, batch, pool, layer.dtype), bits)
