import signal
import sys
import traceback

import pytest

from tests.support.connectors import Cache, RedisServer, block_hash, transfer_config
from tests.support.server import wait_until
from tokenmill.config.transfer import KVTransferConfig
from tokenmill.connectors import redis as connector
from tokenmill.connectors.entry import entry_key
from tokenmill.connectors.registry import make_connector
from tokenmill.errors import ConfigError


def open_cache(url, **settings):
    return Cache(transfer_config("redis", url=url, **settings))


def name_of(name):
    return "tokenmill:kv:" + entry_key(b"model", block_hash(name)).hex()


def test_blocks_travel_in_batches_and_expire(redis_server, monkeypatch):
    monkeypatch.setattr(connector, "_BATCH_BYTES", 11_000)
    with open_cache(redis_server.url) as cache, redis_server.client() as client:
        assert cache.save(range(35)) == cache.load(range(100)) == 35
        assert client.info("commandstats")["cmdstat_mget"]["calls"] == 4
        assert 86_000 < client.ttl(name_of(34)) <= 86_400
        with open_cache(redis_server.url, ttl=0) as lasting:
            lasting.save([34])
        assert client.ttl(name_of(34)) == -1


def test_damaged_and_foreign_values_are_misses_and_get_replaced(redis_server):
    with open_cache(redis_server.url) as cache, redis_server.client() as client:
        cache.save(range(3))
        for damage in (
            lambda: client.setrange(name_of(1), 200, "damage"),
            lambda: client.set(name_of(1), client.get(name_of(2))),
            lambda: (client.delete(name_of(1)), client.rpush(name_of(1), "a list")),
        ):
            damage()
            assert (cache.load(range(3)), cache.save([1]), cache.load(range(3))) == (1, 1, 3)


def test_a_server_may_be_down_at_the_start_and_die_later(redis_server):
    redis_server.kill()
    with open_cache(redis_server.url) as cache:
        for _ in range(2):
            assert cache.load([0]) == cache.save([0]) == 0
            redis_server.start()
            wait_until(lambda: cache.save([0]) == 1)
            wait_until(lambda: cache.load([0]) == 1)
            redis_server.kill()


def test_a_hanging_server_delays_only_the_first_load(redis_server):
    with open_cache(redis_server.url) as cache:
        cache.save([0])
    with open_cache(redis_server.url, timeout=0.3) as cache:
        redis_server.process.send_signal(signal.SIGSTOP)
        assert cache.load([0]) == 0
        for _ in range(20):
            id_ = cache.start("load", [0])
            assert cache.side.poll(0).failed == ((id_, 0),)
        redis_server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: cache.load([0]) == 1)


def test_a_full_server_still_serves(redis_server, caplog):
    with open_cache(redis_server.url) as cache, redis_server.client() as client:
        cache.save([0])
        client.config_set("maxmemory", 1)
        assert (cache.save([1]), cache.load([0, 1])) == (0, 1)
    assert "maxmemory" in caplog.text


def test_a_password_works_and_is_never_logged(tmp_path, caplog):
    caplog.set_level("DEBUG")
    with RedisServer(tmp_path, "--requirepass", "s3cret/@") as server:
        with open_cache(server.url.replace("//", "//:s3cret%2F%40@")) as cache:
            assert cache.save([0]) == 1
        with open_cache(server.url + "?password=s3cret") as cache:
            assert cache.load([0]) == 0
    # This server quotes the command that it does not know.
    with (
        RedisServer(tmp_path, "--rename-command", "AUTH", "") as server,
        open_cache(server.url.replace("//", "//:s3cret%2F@")) as cache,
    ):
        assert cache.load([0]) == 0
    assert caplog.text.count("loading failed (redis://127.0.0.1:") == 2
    assert "s3cret" not in caplog.text


def test_a_unix_socket_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with (
        RedisServer(tmp_path, "--unixsocket", "s"),
        open_cache("unix:///proc/self/cwd/s?db=1") as cache,
    ):
        wait_until(lambda: cache.save([0]) == 1)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:6379",
        "http://:s3cret@127.0.0.1",
        "redis://:s3cret/x@127.0.0.1",
        "redis://u:1?s3cret=@127.0.0.1",
        "redis://:s3cret@127.0.0.1:port",
        "redis://:s3cret@127.0.0.1/first",
        "redis://:s3cret@127.0.0.1?decode_responses=1",
        "redis://:s3cret@127.0.0.1?db=x",
        "rediss://:s3cret@127.0.0.1?ssl_nonsense=1",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(ConfigError, match="url") as refusal:
        open_cache(url)
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ConfigError, match=r"tokenmill\[redis\]"):
        make_connector(KVTransferConfig(**transfer_config("redis", url="redis://127.0.0.1")))
