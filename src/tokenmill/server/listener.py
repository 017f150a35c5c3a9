"""The port is claimed before the model loads, and answers only once the model is ready."""

import socket

from tokenmill.errors import ConfigError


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


def open_port(listener: socket.socket) -> str:
    """Start to accept connections, and return the URL to reach them at."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError as error:  # Another server claimed the port too, and was ready sooner.
        raise _unavailable(host, port, error) from None
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _unavailable(host: str, port: int, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
    )
