"""The ops that images need, against formulas. Subclass it as the suites of `op_suites`."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.ops import LIMITS, NUM_BLOCKS, error, make_batch, weights
from tokenmill.backends.batch import NONE, ForwardBatch, Input
from tokenmill.backends.group import Alone
from tokenmill.backends.ops import (
    AttentionSpec,
    CachePlace,
    CacheSpec,
    MultiAxisRotarySpec,
    RotarySpec,
    Sight,
)
from tokenmill.backends.programs import TEXT, Programs
from tokenmill.config.sections import BackendConfig

BEGINS, ENDS, INDICES = (Input(name, "token") for name in ("begins", "ends", "indices"))


def start(subject, build, inputs, axis="token", caches=(), **options):
    """A function from a batch and its further arrays to the output of `build(ops)(batch)`."""

    def model(ops):
        layer = build(ops)
        forward = lambda batch: {"out": layer(batch)}  # noqa: E731
        program = SimpleNamespace(inputs=inputs, outputs={"out": axis}, forward=forward)
        return Programs(caches, {TEXT: program})

    settings = {"dtype": "auto", "quantization": None, "num_threads": 2, **subject.options}
    backend = subject.load(BackendConfig(**settings | options), model, Alone())
    limits = replace(LIMITS, max_num_patches=9)
    runner = backend.start(limits, NUM_BLOCKS)
    if caches:  # What a query must not see is NaN.
        blocks = list(range(NUM_BLOCKS))
        runner.write_blocks(blocks, np.full_like(runner.read_blocks(blocks), 0xFF))

    def run(batch, **arrays):
        typed = {n: np.array(a, "i4" if np.ndim(a) == 1 else "f4") for n, a in arrays.items()}
        return runner.launch(TEXT, ForwardBatch(**batch.arrays, **typed))().tensors["out"]

    return run


class MediaSuite:
    context = 300
    is_invariant = True

    def _ranges(self, subject, sight, window=None, **options):
        def build(ops):
            spec = AttentionSpec(2, 1, 16, 0.25, window)
            layer = ops.attention_in_ranges(spec, CachePlace(0), sight)
            return lambda batch: layer(batch.arrays["qkv"], None, batch)

        inputs = [Input("qkv", "token", 64), *sight.inputs]
        return start(subject, build, inputs, caches=[CacheSpec(1, 16)], **options)

    def _check(self, subject, actual, qkv, visible):
        *queries, keys, values = np.hsplit(qkv.astype(np.float64), 4)
        shares = [np.exp(query @ keys.T * 0.25) * visible for query in queries]
        expected = np.hstack([s @ values / s.sum(axis=1, keepdims=True) for s in shares])
        assert error(actual, expected) < 2 * subject.attention_bound

    @pytest.mark.parametrize("window", [None, 7])
    def test_the_tokens_of_an_image_see_each_other(self, subject, window):
        count = self.context
        qkv, own, ends = weights(count, 64), np.arange(count), np.zeros(count, int)
        for first, end in ((0, 3), (3, 20), (count // 3, count - 9)):
            ends[first:end] = end
        visible = (own <= own[:, None]) | (own < ends[:, None])
        visible &= own > own[:, None] - (window or count)
        run = self._ranges(subject, Sight(ends=ENDS), window)
        whole = run(make_batch((0, 0, count)), qkv=qkv, ends=ends)
        self._check(subject, whole, qkv, visible)
        # A prefix hit can end within an image, beside a step that decodes behind the same blocks.
        batch = make_batch((0, count - 1, count), (1, count - 12, count - 2))
        batch.block_tables[0, 1] = batch.block_tables[0, 0]
        rows = batch.positions
        again = run(batch, qkv=qkv[rows], ends=ends[rows])
        assert error(again, whole[rows]) <= (0 if self.is_invariant else subject.attention_bound)

    @pytest.mark.parametrize("size", [1, 24, 150])
    def test_attention_within_windows_of_patches(self, subject, size):
        qkv, own = weights(self.context, 64), np.arange(self.context)
        begins = own // size * size
        run = self._ranges(subject, Sight(BEGINS, ENDS))
        actual = run(make_batch((0, 0, len(own))), qkv=qkv, begins=begins, ends=begins + size)
        self._check(subject, actual, qkv, begins == begins[:, None])

    @pytest.mark.parametrize("reach", [4, 64])
    def test_a_window_to_both_sides_ends_with_its_span(self, subject, reach):
        batch = make_batch((0, 0, 3), (1, 0, self.context), (2, 0, 1))
        qkv, own = weights(self.context + 4, 64), batch.positions
        spans = np.repeat(range(3), np.diff(batch.span_offsets))
        visible = (np.abs(own - own[:, None]) <= reach) & (spans == spans[:, None])
        actual = self._ranges(subject, Sight(ahead=reach), reach + 1)(batch, qkv=qkv)
        self._check(subject, actual, qkv, visible)

    def test_each_pair_rotates_by_the_position_of_its_axis(self, subject):
        rates, axes = np.geomspace(1, 1e-3, 5, dtype="f4")[None], [0, 1, 1, 0, 1]
        spec = MultiAxisRotarySpec(rates, 1.5, positions=[BEGINS, ENDS], axes=axes)
        run = start(subject, lambda ops: ops.multi_axis_rotary(spec), [BEGINS, ENDS])
        batch, places = make_batch((0, 5, 8)), np.array([[3, 0, 90], [1, 44, 2]])
        angles = places.T[:, axes] * rates
        actual = run(batch, begins=places[0], ends=places[1])
        assert error(actual, 1.5 * np.hstack([np.cos(angles), np.sin(angles)])) < 1e-5
        plain = start(subject, lambda ops: ops.rotary(RotarySpec(rates, 1.5)), [])(batch)
        assert run(batch, begins=batch.positions, ends=batch.positions).tobytes() == plain.tobytes()

    @pytest.mark.parametrize("keeps_text", [True, False])
    @pytest.mark.parametrize("indices", [[NONE, 8, 0, NONE, 8], [NONE] * 5])
    def test_patches_take_the_places_of_their_tokens(self, subject, keeps_text, indices):
        def build(ops):
            return lambda b: ops.place_rows(
                b.arrays["x"] if keeps_text else None, b.arrays["patches"], b.arrays["indices"]
            )

        run = start(
            subject, build, [Input("x", "token", 21), Input("patches", "patch", 21), INDICES]
        )
        x, patches = weights(5, 21), weights(max(indices) + 1, 21)
        actual = run(make_batch((0, 0, 5)), x=x, patches=patches, indices=indices)
        expected = [
            x[row] * keeps_text if at < 0 else patches[at] for row, at in enumerate(indices)
        ]
        np.testing.assert_array_equal(actual, expected)

    @pytest.mark.parametrize("merging", ["concat", "mean"])
    def test_neighbouring_rows_merge(self, subject, merging):
        def build(ops):
            return lambda batch: ops.merge_rows(batch.arrays["x"], batch.logit_rows, 3, merging)

        run, x = start(subject, build, [Input("x", "token", 7)], "logit_row"), weights(9, 7)
        groups = x.reshape(3, 3, 7)[[0, 2]].astype(np.float32)
        expected = groups.reshape(2, -1) if merging == "concat" else groups.mean(axis=1)
        actual = run(make_batch((0, 0, 9), logit_rows=[2, 8]), x=x)
        assert error(actual, expected) < subject.row_bound
