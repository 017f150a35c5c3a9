import pytest

from tests.support.connectors import transfer_config
from tokenmill.config.transfer import KVTransferConfig
from tokenmill.connectors.registry import make_connector
from tokenmill.errors import ConfigError


def make(kind, **settings):
    return make_connector(KVTransferConfig(**transfer_config(kind, **settings)))


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("kv_both", (True, True, False)),
        ("kv_producer", (False, True, True)),
        ("kv_consumer", (True, False, False)),
    ],
)
def test_the_role_decides_what_moves(role, expected, tmp_path):
    side = make("disk", role=role, path=tmp_path, min_tokens=64).scheduler_side()
    assert (side.should_load(64), side.should_save(64), side.holds_replies) == expected
    assert (side.should_load(63), side.should_save(63)) == (False, False)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("NixlConnector", {}, "one of 'disk', 'redis', got 'NixlConnector'"),
        ("disk", {}, "needs path"),
        ("disk", {"path": 5}, "path must be a string"),
        ("disk", {"path": "x", "max_byte": 5}, "'max_byte' is not.*did you mean 'max_bytes'"),
        ("disk", {"path": "x", "url": "x"}, "'url' is not an option"),
        ("disk", {"path": "x", "max_bytes": 0}, "max_bytes must be positive"),
        ("disk", {"path": "x", "max_bytes": "1G"}, "max_bytes must be an integer"),
        ("disk", {"path": "x", "timeout": 1e300}, "timeout must be at most"),
        ("redis", {"url": "redis://127.0.0.1", "ttl": -1}, "ttl must be from 0"),
    ],
)
def test_bad_settings_are_refused_by_name(kind, settings, message):
    with pytest.raises(ConfigError, match=message):
        make(kind, **settings)


def test_another_package_can_add_a_connector(tmp_path, monkeypatch):
    (tmp_path / "tape_connector.py").write_text("def make(config): return ('tape', config.kv_role)")
    info = tmp_path / "tape-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: tape\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[tokenmill.connectors]\ntape = tape_connector:make\nbroken = absent_module:make\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert make("tape") == ("tape", "kv_both")
    with pytest.raises(ConfigError, match=r"'broken' cannot be loaded.*absent_module"):
        make("broken")
