import dataclasses
import importlib

import numpy as np
import pytest

from tests.compat.names import fault, read_sections
from tests.compat.stored import RELEASE
from tokenmill.backends.batch import ForwardBatch

NAMES = read_sections((RELEASE / "names.txt").read_text())
BATCH_FIELDS = (
    "token_ids",
    "positions",
    "token_types",
    "token_slots",
    "span_offsets",
    "span_tables",
    "block_tables",
    "logit_rows",
    "logit_slots",
)
ARRAYS = {name: np.array([place], np.int32) for place, name in enumerate(BATCH_FIELDS)}


@pytest.mark.parametrize("path", NAMES)
def test_released_names_and_signatures_still_work(path):
    module = importlib.import_module(path)
    faults = [f"{line}: {why}" for line in NAMES[path] if (why := fault(module, line))]
    assert not faults, "\n".join(faults)


def contents(batch):
    return [getattr(batch, name).item() for name in BATCH_FIELDS]


def test_a_batch_is_built_from_nine_arrays_or_nine_keywords():
    assert contents(ForwardBatch(*ARRAYS.values())) == list(range(9))
    assert contents(ForwardBatch(**dict(reversed(ARRAYS.items())))) == list(range(9))


def test_a_batch_is_converted_through_its_fields():
    batch = ForwardBatch(**ARRAYS)
    moved = {field.name: getattr(batch, field.name) + 10 for field in dataclasses.fields(batch)}
    assert contents(ForwardBatch(*moved.values())) == list(range(10, 19))
    assert contents(ForwardBatch(**moved)) == list(range(10, 19))


@pytest.mark.parametrize("name", BATCH_FIELDS)
def test_one_array_of_a_batch_is_replaced(name):
    batch = dataclasses.replace(ForwardBatch(**ARRAYS), **{name: np.array([-1], np.int32)})
    assert contents(batch) == [-1 if key == name else at for at, key in enumerate(BATCH_FIELDS)]
