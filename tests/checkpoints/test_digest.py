import hashlib
import os
import shutil

import pytest

from tokenmill.checkpoints import digest
from tokenmill.checkpoints.digest import lazy_digest
from tokenmill.errors import CheckpointError


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "weights").write_bytes(b"one")
    return tmp_path / "weights"


def test_a_copy_has_the_same_digest_and_another_config_has_not(weights):
    copy = shutil.copyfile(weights, weights.with_name("copy"))
    assert lazy_digest([copy], {})() == lazy_digest([weights], {})()
    assert lazy_digest([copy], {"rope_theta": 1})() != lazy_digest([weights], {})()


@pytest.mark.parametrize("remembered", [False, True])
def test_an_edit_that_keeps_size_and_time_is_noticed(weights, monkeypatch, remembered):
    if remembered:
        monkeypatch.setattr(digest, "_SETTLED_NS", -(10**9))
    before, facts = lazy_digest([weights], {})(), weights.stat()
    while weights.read_bytes() == b"one" or (
        remembered and weights.stat().st_ctime_ns == facts.st_ctime_ns
    ):
        weights.write_bytes(b"two")
        os.utime(weights, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert lazy_digest([weights], {})() != before


def test_an_unchanged_file_is_read_once(weights, monkeypatch):
    monkeypatch.setattr(digest, "_SETTLED_NS", -(10**9))
    first = lazy_digest([weights], {})()
    monkeypatch.delattr(hashlib, "file_digest")
    assert lazy_digest([weights], {})() == first


def test_weights_that_change_while_loading_are_refused(weights):
    later = lazy_digest([weights], {})
    weights.write_bytes(b"another")
    with pytest.raises(CheckpointError, match="changed while"):
        later()
