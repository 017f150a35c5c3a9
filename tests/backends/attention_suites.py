"""Other kinds of attention against formulas in float64. Subclass them as those of `op_suites`."""

import itertools

import numpy as np
import pytest

from tests.support.ops import error, make_batch, stored, weights
from tokenmill.backends.ops import AttentionSpec, CachePlace, CacheSpec


def attend(queries, keys, values, scale, window=None, sink=-np.inf):
    """One head over one whole sequence."""
    ages = np.subtract.outer(*[np.arange(len(queries))] * 2)
    visible = (ages >= 0) & (ages < (window or np.inf))
    shares = np.exp(queries.astype(np.float64) @ keys.T * scale) * visible
    return shares @ values / (shares.sum(axis=1, keepdims=True) + np.exp(np.float64(sink)))


def in_chunks(runner, x, *cuts, table=0):
    chunks = itertools.pairwise([0, *cuts, len(x)])
    return np.vstack([runner.forward(make_batch((table, a, b)), x[a:b]) for a, b in chunks])


class SinkSuite:
    context = 300

    @pytest.mark.parametrize("window", [None, 5])
    def test_a_sink_takes_its_share_of_each_softmax(self, subject, window):
        sinks = np.array([-200, 1.5, 4, 200], np.float32)

        def build(ops):
            spec = AttentionSpec(4, 2, 16, 0.25, window)
            layer = ops.attention_with_sinks(spec, CachePlace(0), stored(sinks))
            return lambda batch, qkv: layer(qkv, None, batch)

        qkv = weights(self.context, 128).astype(np.float32)
        runner = subject.start(build, 128, [CacheSpec(2, 16)])
        actual = np.hsplit(in_chunks(runner, qkv, self.context - 4, self.context - 1), 4)
        heads = np.hsplit(qkv, 8)
        for head, rows in itertools.product(range(3), (slice(None), slice(-4, None))):
            inputs = heads[head], heads[4 + head // 2], heads[6 + head // 2]
            expected = attend(*inputs, 0.25, window, sinks[head])
            assert error(actual[head][rows], expected[rows]) < 2 * subject.attention_bound
        assert np.abs(actual[3]).max() < 1e-20
