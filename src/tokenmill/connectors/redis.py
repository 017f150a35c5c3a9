"""The `redis` connector: a cache that machines share through a Redis or Valkey server."""

import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from urllib.parse import parse_qs, unquote, urlsplit

from tokenmill.config.fields import read_section
from tokenmill.config.transfer import KVTransferConfig
from tokenmill.connectors.connector import StoreConnector
from tokenmill.connectors.entry import Key
from tokenmill.connectors.interface import Connector
from tokenmill.connectors.store import OPTION, StoreSettings
from tokenmill.errors import ConfigError

PREFIX = "tokenmill:kv:"
_BATCH_BYTES = 2**22
"""Per round trip: enough to hide its latency, and little enough to end within the timeout."""
_URL_OPTIONS = ("db", "password", "username", "client_name")
_BAD_URL = (
    f"{OPTION}: the redis connector needs url, such as redis://:password@host:6379/0, rediss://host"
    " or unix:///path. Percent-encode any of /?#@ in a password"
)


@dataclass(frozen=True, kw_only=True)
class RedisSettings(StoreSettings):
    url: str = field(default="", repr=False)
    ttl: int = 86_400
    """Seconds from saving an entry to its expiry; 0 for none."""
    timeout: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.ttl < 2**31:
            raise ConfigError(f"{OPTION}: ttl must be from 0 to {2**31 - 1}, got {self.ttl}")
        if not _is_url(self.url):
            raise ConfigError(_BAD_URL)  # The URL may hold a password, so it is not quoted.
        parts = urlsplit(self.url)
        for name in parse_qs(parts.query):
            if name not in _URL_OPTIONS and not (parts.scheme == "rediss" and name[:4] == "ssl_"):
                raise ConfigError(f"{OPTION}: {name!r} in url is not an option that is supported")


def _is_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        return False
    if parts.fragment or "@" in parts.query:
        return False
    if parts.scheme == "unix":
        return bool(parts.path)
    database = parts.path.strip("/") or "0"
    return parts.scheme in ("redis", "rediss") and bool(parts.hostname) and database.isdecimal()


def redis_connector(config: KVTransferConfig) -> Connector:
    settings = read_section(RedisSettings, OPTION, config.kv_connector_extra_config)
    if importlib.util.find_spec("redis") is None:
        raise ConfigError("kv_connector='redis' needs its client: pip install 'tokenmill[redis]'")
    return StoreConnector(config, settings, partial(RedisStore, settings))


class RedisStore:
    """Connects when first used, so a server that is down does not hold up the start."""

    def __init__(self, settings: RedisSettings, entry_bytes: int) -> None:
        import redis

        parts = urlsplit(settings.url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._passwords = [
            unquote(parts.password or ""),
            *parse_qs(parts.query).get("password", ()),
        ]
        self._ttl = settings.ttl or None
        self._batch = max(1, _BATCH_BYTES // entry_bytes)
        try:
            # Connections of an explicit pool do not retry; `TransferQueue` does.
            self._pool = redis.ConnectionPool.from_url(
                settings.url,
                protocol=2,
                socket_timeout=settings.timeout,
                socket_connect_timeout=settings.timeout,
                socket_read_size=2**20,
            )
            self._pool.connection_class(**self._pool.connection_kwargs)  # checks, without I/O
        except (TypeError, ValueError, redis.RedisError) as error:
            raise ConfigError(f"{OPTION}: url: {self._redact(error)}") from None
        self._client = redis.Redis(connection_pool=self._pool)

    def get(self, keys: Sequence[Key]) -> Iterator[bytes]:
        for start in range(0, len(keys), self._batch):
            with self._redacted():
                values = self._client.mget(
                    [_name(key) for key in keys[start : start + self._batch]]
                )
            for value in values:
                if not isinstance(value, bytes):
                    return
                yield value

    def put(self, entries: Iterable[tuple[Key, bytes]]) -> None:
        remaining = iter(entries)
        while batch := list(islice(remaining, self._batch)):
            with self._redacted(), self._client.pipeline(transaction=False) as pipeline:
                for key, entry in batch:
                    pipeline.set(_name(key), entry, ex=self._ttl)
                # The client's own error would quote the entry.
                for reply in pipeline.execute(raise_on_error=False):
                    if isinstance(reply, Exception):
                        raise reply

    def check(self) -> None:
        with self._redacted():
            self._client.mget([PREFIX])  # needs no other permission, as PING would

    def close(self) -> None:
        self._pool.disconnect()

    @contextmanager
    def _redacted(self) -> Iterator[None]:
        """A server may quote the command that it refuses, even AUTH."""
        try:
            yield
        except Exception as error:
            raise OSError(self._redact(error)) from None

    def _redact(self, error: Exception) -> str:
        message = str(error)
        for password in filter(None, self._passwords):
            message = message.replace(password, "***")
        return message


def _name(key: Key) -> str:
    return PREFIX + key.hex()
