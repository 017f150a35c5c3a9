"""The port is claimed before the model loads, and answers only once the model is ready."""

import contextlib
import ipaddress
import resource
import socket
from pathlib import Path

from tokenmill.errors import ConfigError

_DESCRIPTORS = 2**16
_SPARE_DESCRIPTORS = 64
"""For what the server opens later: modules, adapters, cache entries and links to workers."""


def claim_port(host: str, port: int) -> socket.socket:
    """A bound socket that does not listen yet, so clients are refused and do not hang."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # Many clients try only IPv4 for a name like `localhost`.
        family, kind, protocol, _, address = min(addresses, key=lambda a: a[0] != socket.AF_INET)
        # asyncio turns off Nagle's algorithm only if the socket names its protocol.
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on the host {host!r}: {error}") from None
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _unavailable(host, port, error) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def allow_many_connections(asked: int | None = None) -> None:
    """Each takes a descriptor, and the usual soft limit of 1,024 is below a full queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS + (asked or 0)
    wanted = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def connection_limit(asked: int | None) -> int:
    """As many as were asked for, or else as the limit of open files leaves room for."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return asked or _DESCRIPTORS
    room = max(soft - len(list(Path("/dev/fd").iterdir())) - _SPARE_DESCRIPTORS, 1)
    return min(asked or _DESCRIPTORS, room)


def open_port(listener: socket.socket, scheme: str = "http") -> str:
    """Start to accept connections, and return the URL to reach them at."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError as error:  # Another server claimed the port too, and was ready sooner.
        raise _unavailable(host, port, error) from None
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _unavailable(host: str, port: int, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
    )
