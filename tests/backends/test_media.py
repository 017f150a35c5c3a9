"""The ops that images need, on the native kernels and the reference."""

import numpy as np
import pytest

from tests.backends.media_suite import BEGINS, ENDS, INDICES, MediaSuite, start
from tests.support.ops import NATIVE_CACHES, Subject, _load_reference, make_batch, weights
from tokenmill.backends.batch import Input
from tokenmill.backends.ops import Sight


@pytest.mark.usefixtures("instruction_set")
class TestNative(MediaSuite):
    @pytest.fixture(params=NATIVE_CACHES)
    def subject(self, request):
        return NATIVE_CACHES[request.param]

    def test_ranges_that_break_the_contract_read_only_written_positions(self, subject):
        begins, ends = (
            np.random.default_rng(0).integers(2**31, size=(2, 300)) >> np.arange(300) % 31
        )
        run = self._ranges(subject, Sight(BEGINS, ENDS, 2**31 - 1))
        batch = make_batch((0, 0, 290), (1, 0, 10))
        assert np.isfinite(run(batch, qkv=weights(300, 64), begins=begins, ends=ends)).all()


class TestReference(MediaSuite):
    is_invariant = False

    @pytest.fixture
    def subject(self):
        return Subject(_load_reference, {"dtype": "float32"})


def test_rows_outside_their_buffer_are_refused():
    def place(ops):
        return lambda b: ops.place_rows(None, b.arrays["patches"], b.arrays["indices"])

    def merge(ops):
        return lambda batch: ops.merge_rows(batch.arrays["x"], batch.logit_rows, 3, "concat")

    run = start(Subject(), place, [Input("patches", "patch", 4), INDICES])
    with pytest.raises(ValueError, match="indices: a value is out of range"):
        run(make_batch((0, 0, 1)), patches=weights(9, 4), indices=[9])
    run = start(Subject(), merge, [Input("x", "token", 4)], "logit_row")
    with pytest.raises(ValueError, match="too few rows"):
        run(make_batch((0, 0, 3), logit_rows=[1]), x=weights(3, 4))
