"""A pytest plugin: `--part 2/3` runs the second of three parts, which together are the suite."""

import re

import pytest


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", metavar="K/N", help="run part K of N")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Tests are dealt out in turn, since the long ones tend to stand together."""
    match = re.fullmatch(r"(\d+)/(\d+)", config.getoption("part"))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise pytest.UsageError("--part must be K/N, with K from 1 to N")
    kept = items[int(match[1]) - 1 :: int(match[2])]
    if left := set(items) - set(kept):
        config.hook.pytest_deselected(items=list(left))
    items[:] = kept
