"""Pins the release 2f71b65, so that a program written against it keeps working.

These tests use only public paths, and pass on that release. `generate.py` wrote `release/`.
"""

import pytest

from tests.compat.checkpoint import write_checkpoint


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    """A connector notes the digests of a model's files in the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
