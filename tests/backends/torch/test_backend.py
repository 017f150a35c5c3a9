"""What the differential tests take for granted of the reference."""

import dataclasses

import numpy as np
import pytest

from tests.backends.op_suites import attention
from tests.support.ops import NUM_BLOCKS, Subject, make_batch, normal, tokens
from tokenmill import LLM
from tokenmill.backends.ops import AttentionSpec
from tokenmill.errors import ConfigError, EngineStoppedError

SLIDING = attention(AttentionSpec(4, 2, 16, 0.25, window=20), 8)


def test_a_window_reads_no_block_outside_it():
    runner, qkv = Subject().reference(*SLIDING), normal(60, SLIDING[1])
    expected = runner.forward(tokens(60), qkv)[51:]
    behind = tokens(1).block_tables[0, 0, :2].tolist()  # position 51 sees 32 and later
    runner.write_blocks(behind, np.full_like(runner.read_blocks(behind), 0xFF))  # NaN
    np.testing.assert_allclose(
        runner.forward(make_batch((0, 51, 60)), qkv[51:]), expected, atol=1e-6
    )


def test_rows_after_the_last_span_do_not_reach_the_cache():
    runner, blocks = Subject().reference(*SLIDING), range(NUM_BLOCKS)
    runner.write_blocks(blocks, np.zeros_like(runner.read_blocks(blocks)))
    padded = dataclasses.replace(tokens(40), span_offsets=np.array([0, 16], np.int32))
    runner.forward(padded, normal(40, SLIDING[1]))
    assert runner.read_blocks(blocks).any(axis=1).nonzero()[0] == [padded.block_tables[0, 0, 0]]


def test_a_closed_runner_says_so():
    runner = Subject().reference(*SLIDING)
    runner.close()
    runner.close()
    with pytest.raises(EngineStoppedError, match="closed"):
        runner.copy_block(0, 1)


def test_batch_invariance_is_not_promised(tiny_model):
    with pytest.raises(ConfigError, match="deterministic=True needs"):
        LLM(tiny_model, backend="torch", device="cpu", deterministic=True)
