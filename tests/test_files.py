import pytest

from tokenmill import LLM
from tokenmill.errors import ConfigError
from tokenmill.files import atomic_write


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "entry"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:  # noqa: PT012
        file.write(b"half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
    with atomic_write(path, mode=0o600) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"new")
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("path", ["a\0b", "~no-such-user/cache", "\ud800"], ids=ascii)
@pytest.mark.parametrize("name", ["cache_dir", "path", "chat_template", "generation_config"])
def test_an_impossible_path_names_its_option(tiny_model, name, path):
    disk = {"kv_connector": "disk", "kv_role": "kv_both", "kv_connector_extra_config": {name: path}}
    nested = {
        "cache_dir": {"compilation_config": {name: path}},
        "path": {"kv_transfer_config": disk},
    }
    with pytest.raises(ConfigError, match=f"{name}: .* is not a valid path"):
        LLM(tiny_model, **nested.get(name, {name: path}))
