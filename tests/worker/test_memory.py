"""How one budget is shared between blocks and state slots, at the sizes of Qwen3.5-4B."""

import pytest

from tokenmill.backends.backend import policy_of
from tokenmill.backends.platforms import find_platform
from tokenmill.config.sections import StepLimits
from tokenmill.errors import ConfigError
from tokenmill.worker.memory import size_caches

MIB, GIB = 2**20, 2**30
BLOCK, STATE = MIB // 2, 50 * MIB


def sizes(asked=None, spare=7 * GIB, seqs=256, length=262_144):
    policy, limits = policy_of(find_platform("cpu", "auto")), StepLimits(seqs, 512, 256, length)
    return size_caches(asked, policy, limits, BLOCK, STATE, spare)


def test_each_side_gets_half():
    assert sizes() == (3668, 35)


@pytest.mark.parametrize(("seqs", "slots"), [(1, 16), (4, 24)])
def test_fewer_sequences_leave_more_for_a_long_context(seqs, slots):
    assert sizes(seqs=seqs) == (7168 - 100 * slots, slots)


def test_snapshots_get_what_the_blocks_have_no_use_for():
    assert sizes(seqs=1, length=4096) == (2048, 51)
    assert sizes(seqs=1, length=4096, spare=64 * GIB) == (2048, 128)


def test_a_budget_below_one_state_and_one_block_is_refused_with_both_sizes():
    assert sizes(STATE + BLOCK) == (1, 1)
    with pytest.raises(ConfigError, match=f"{STATE} for its recurrent state and {BLOCK} for a"):
        sizes(STATE + BLOCK - 1)
