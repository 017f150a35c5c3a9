from types import SimpleNamespace

import pytest

from tests.support.parts import pytest_collection_modifyitems


def part(text):
    items, hook = list(range(10)), SimpleNamespace(pytest_deselected=lambda items: None)
    pytest_collection_modifyitems(SimpleNamespace(getoption=lambda _: text, hook=hook), items)
    return items


def test_the_parts_hold_every_test_once():
    assert sorted(part("1/3") + part("2/3") + part("3/3")) == part("1/1") == list(range(10))


@pytest.mark.parametrize("text", ["0/3", "4/3", "2", ""])
def test_an_impossible_part_is_refused(text):
    with pytest.raises(pytest.UsageError):
        part(text)
