import pytest

from benchmarks.scaling import Job, Model, time_steps
from tokenmill.config.sections import BackendConfig


def test_a_job_lasts_until_its_last_chunk_ends():
    assert Job("", [3, 1, 1, 2]).duration(threads=2, barrier=0.5) == 4.5
    assert Job("", [3]).duration(threads=2, barrier=0.5) == 3


@pytest.mark.parametrize(("experts", "matmuls"), [(0, 4), (4, 3)])
def test_the_timed_layers_stand_for_all(experts, matmuls):
    model = Model(10, 128, 32, 8, 600, experts, top_k=2)
    for jobs in time_steps(model, BackendConfig("auto", "int8", 4), rounds=1).values():
        # A matmul is two jobs, and the head is one more matmul.
        count = sum(job.repeats for job in jobs if job.source.startswith("matmul.h"))
        assert count == 2 * (10 * matmuls + 1)
