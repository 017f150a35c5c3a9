import errno
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.connectors import ENTRY_BYTES, Cache, block_hash, transfer_config
from tests.support.server import wait_until
from tokenmill.connectors.entry import entry_key
from tokenmill.errors import ConfigError

ROOT = Path(__file__).parents[2]
WRITER = """
import os, random, sys
from tests.support.connectors import ENTRY_BYTES, Cache, transfer_config
if sys.argv[2] == "die":
    os.utime = lambda *args, **kwargs: os.kill(os.getpid(), 9)
with Cache(transfer_config("disk", path=sys.argv[1], max_bytes=30 * ENTRY_BYTES)) as cache:
    print(flush=True), sys.stdin.readline()
    for _ in range(150):
        first = random.randrange(60)
        assert cache.save(range(first, first + 4)) == 4
        cache.load(range(first // 2, first // 2 + 8))
"""


def open_cache(path, entries=1000, **settings):
    return Cache(transfer_config("disk", path=path, max_bytes=entries * ENTRY_BYTES, **settings))


def file_of(path, name):
    return path / "tokenmill-kv" / f"{entry_key(b'model', block_hash(name)).hex()}.kv"


def stored(path):
    return [name for name in range(100) if file_of(path, name).exists()]


def start_writer(path, mode):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", WRITER, path, mode], cwd=ROOT, **pipes)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry, other: b"",
        lambda entry, other: entry[:-1],
        lambda entry, other: entry + b"\n",
        lambda entry, other: entry[:500] + bytes(len(entry) - 500),
        lambda entry, other: other,
        lambda entry, other: pickle.dumps(entry),
    ],
    ids=["empty", "short", "long", "zeros", "foreign", "pickle"],
)
def test_a_damaged_entry_is_a_miss_and_gets_replaced(tmp_path, damage, caplog):
    with open_cache(tmp_path) as cache:
        cache.save(range(4))
        file = file_of(tmp_path, 2)
        file.write_bytes(damage(file.read_bytes(), file_of(tmp_path, 3).read_bytes()))
        assert cache.load(range(4)) == 2
        cache.save([2])
        assert cache.load(range(4)) == 4
    assert "damaged" in caplog.text


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_something_else_under_the_name_of_an_entry_is_a_miss(tmp_path, make):
    with open_cache(tmp_path) as cache:
        cache.save([0])
        make(file_of(tmp_path, 1))
        assert cache.load([0, 1]) == 1


def test_the_least_recently_used_go_first_and_tails_before_heads(tmp_path):
    with open_cache(tmp_path, entries=10) as cache:
        cache.save(range(5))
        cache.save(range(10, 15))
        cache.load(range(5))
        cache.save(range(20, 23))
    assert stored(tmp_path) == [0, 1, 2, 3, 4, 10, 11, 20, 21, 22]


def test_a_prompt_larger_than_the_limit_keeps_its_head(tmp_path):
    with open_cache(tmp_path, entries=10) as cache:
        cache.save(range(30))
        cache.save(range(10))
        assert cache.load(range(30)) == 10


def test_a_lower_limit_and_a_wrong_count_are_honoured_after_a_restart(tmp_path):
    with open_cache(tmp_path) as cache:
        cache.save(range(50))
    (tmp_path / "tokenmill-kv/usage").write_text("0" * 20)
    with open_cache(tmp_path, entries=10) as cache:
        cache.save([60])
        assert len(stored(tmp_path)) <= 10
        (tmp_path / "tokenmill-kv/usage").write_text("nonsense")
        assert cache.save(range(70, 80)) == 10
    assert stored(tmp_path) == list(range(70, 80))


def test_files_are_private_and_those_of_others_are_left_alone(tmp_path):
    with open_cache(tmp_path, entries=2) as cache:
        ours = tmp_path / "tokenmill-kv"
        others = [tmp_path / file_of(tmp_path, 0).name, tmp_path / "draft", ours / "notes.kv"]
        for file in others:
            file.write_bytes(b"x" * 5000)
        for name in range(10):
            cache.save([name])
    assert all(file.read_bytes() == b"x" * 5000 for file in others)
    assert {file.stat().st_mode & 0o077 for file in {ours, *ours.iterdir()} - {*others}} == {0}


def test_the_folder_may_be_deleted_while_in_use(tmp_path):
    with open_cache(tmp_path / "a" / "b") as cache:
        cache.save([0])
        shutil.rmtree(tmp_path / "a")
        assert (cache.load([0]), cache.save([0]), cache.load([0])) == (0, 1, 1)


def test_a_full_disk_fails_saves_but_not_loads(tmp_path, monkeypatch, caplog):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with open_cache(tmp_path) as cache:
        cache.save(range(10))
        with monkeypatch.context() as patch:
            patch.setattr(os, "utime", full)  # when the draft has been written
            assert cache.save([50]) == 0
            assert cache.load(range(10)) == 9, "a tenth has made room"
        assert not (tmp_path / "tokenmill-kv/draft").exists()
        wait_until(lambda: cache.save([50]) == 1)
    assert "No space left" in caplog.text
    monkeypatch.setattr(os, "mkdir", full)
    with open_cache(tmp_path / "new") as cache:
        assert cache.save([0]) == 0


def test_a_killed_writer_leaves_no_entry_and_its_draft_is_removed(tmp_path):
    writer = start_writer(tmp_path, "die")
    writer.communicate(b"\n")
    assert writer.returncode == -signal.SIGKILL
    assert sorted(file.name for file in tmp_path.glob("*/*")) == ["draft", "usage"]
    with open_cache(tmp_path) as cache:
        assert cache.save([0]) == 1
    assert not (tmp_path / "tokenmill-kv/draft").exists()


def test_processes_share_one_limit_and_never_see_a_torn_entry(tmp_path):
    writers = [start_writer(tmp_path, "live") for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [(b"", 0)] * 3
    assert 27 <= len(stored(tmp_path)) <= 30


def test_a_consumer_writes_nothing(tmp_path):
    with open_cache(tmp_path, role="kv_consumer") as cache:
        assert cache.load([0]) == 0
    assert not list(tmp_path.iterdir())


def test_an_impossible_folder_or_size_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"cannot write to .*file"):
        open_cache(tmp_path / "file")
    for name in ("max_bytes", "buffer_bytes"):
        with pytest.raises(ConfigError, match=f"{name} is 10, but one"):
            Cache(transfer_config("disk", path=tmp_path, **{name: 10}))
