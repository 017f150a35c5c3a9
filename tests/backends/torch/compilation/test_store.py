import pytest

from tokenmill.backends.torch.compilation.store import Store

CONTENT = bytes(range(256))


@pytest.fixture
def save(tmp_path):
    file = tmp_path / "built" / "ab" / "kernel.so"
    file.parent.mkdir(parents=True)
    file.write_bytes(CONTENT)
    return lambda store, key: store.save(key, tmp_path / "built", [file])


def load(store, key, into):
    (into / "ab" / "kernel.so").unlink(missing_ok=True)
    return store.load(key, into, (into / "ab" / "kernel.so").read_bytes)


def test_an_entry_is_found_by_its_key_alone(save, tmp_path, caplog):
    store = Store(str(tmp_path / "new" / "cache"))
    save(store, "one")
    assert load(store, "one", tmp_path / "out") == CONTENT
    assert load(store, "two", tmp_path / "out") is None
    assert not caplog.text
    (store.folder / "one.zip").rename(store.folder / "two.zip")
    assert load(store, "two", tmp_path / "out") is None


def test_no_damage_yields_wrong_bytes_or_an_error(save, tmp_path):
    store = Store(str(tmp_path / "cache"))
    save(store, "key")
    (entry,) = store.folder.iterdir()
    whole = entry.read_bytes()
    for at in range(0, len(whole), 3):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]):
            entry.write_bytes(data)
            assert load(store, "key", tmp_path / "out") in (None, CONTENT)


def test_a_cache_that_cannot_be_written_is_one_warning(save, tmp_path, caplog):
    (tmp_path / "file").touch()
    store = Store(str(tmp_path / "file" / "cache"))
    save(store, "one")
    save(store, "two")
    assert load(store, "one", tmp_path / "out") is None
    assert caplog.text.count("cannot be kept") == 1


def test_the_default_folder_is_among_the_users_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Store(None).folder == Store("").folder == tmp_path / "tokenmill" / "compiled"
