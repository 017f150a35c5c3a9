"""Updates and sleep reach every rank, stage and replica, and a replica that restarts."""

import numpy as np
import pytest

from tests.support.live import PARAMS, PROMPT, bits, fresh, open_llm
from tests.support.processes import spawned, wait_until
from tokenmill.errors import CheckpointError, EnginePausedError


@pytest.mark.parametrize(
    "split",
    ["pipeline_parallel_size", pytest.param("tensor_parallel_size", marks=pytest.mark.slow)],
)
def test_every_share_is_updated(pair, split):
    with open_llm(pair.old, enable_sleep_mode=True, **{split: 2}) as llm:
        first = bits(llm)
        expected = pair.new_bits if "pipeline" in split else fresh(pair.new, **{split: 2})
        llm.update_weights(pair.new_tensors)
        assert bits(llm) == expected

        spoilt = pair.old_tensors[name := "model.layers.1.mlp.down_proj.weight"].copy()
        spoilt[-1, -1] = np.inf  # Only one worker holds it.
        with pytest.raises(CheckpointError, match="infinite"):
            llm.update_weights(pair.old_tensors | {name: spoilt})
        with pytest.raises(EnginePausedError):
            bits(llm)
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(pair.old)
        assert bits(llm) == first


def test_a_replica_restarts_with_the_latest_weights(pair):
    with spawned() as workers:
        llm = open_llm(pair.old, data_parallel_size=2, max_num_seqs=1)
    with llm:
        names = list(pair.new_tensors)
        llm.update_weights(pair.new)
        llm.update_weights({name: pair.old_tensors[name] for name in names[:9]})
        lent = {name: pair.new_tensors[name].copy() for name in names[:9]}
        llm.update_weights(lent, weight_version="last")
        for tensor in lent.values():
            tensor[...] = 0
        llm.pause_generation()
        workers[0].kill()
        wait_until(lambda: llm.stats().num_replica_restarts, 300)
        llm.resume_generation()
        workers[1].kill()  # Only the restarted one can answer.
        (output,) = llm.generate(PROMPT, PARAMS, use_tqdm=False)
        assert (output.outputs[0], output.weight_version) == (pair.new_bits, "last")
