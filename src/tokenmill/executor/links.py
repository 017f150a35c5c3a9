"""Ordered, reliable messages between two of an engine's processes.

Messages are pickles, so a link exists only once both ends have proved that they hold the engine's
key. Nothing is encrypted.
"""

import contextlib
import io
import ipaddress
import os
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from types import FunctionType
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
_HANDSHAKE_SECONDS = 10
_READ_BYTES = 2**18
_KEEPALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 7000}
"""A host that vanishes closes no socket. With TCP keepalive, its link fails after 7 seconds."""


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def of(listener: socket.socket) -> "Address":
        return Address(*listener.getsockname()[:2])


class Lost:
    """The last message of every link: one end has closed it, or died."""


class Unreadable(NamedTuple):
    """Replaces a message that cannot be unpickled, as this process cannot import a part of it."""

    cause: str


def encode_portable(message: object) -> bytes:
    """Pickle a message that may hold the user's values, for a process without the user's code."""
    data = io.BytesIO()
    _PlainPickler(data, pickle.HIGHEST_PROTOCOL).dump(message)
    return data.getvalue()


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> tuple[type, tuple[object]]:
        """Pickle skips this for built-in values, so a number here is a subclass, like an enum."""
        if isinstance(value, str):
            return str, (str.__str__(value),)
        if isinstance(value, int):
            return int, (int.__int__(value),)
        if isinstance(value, float):
            return float, (float.__float__(value),)
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            raise pickle.PicklingError(f"{value.__qualname__} is defined in the main program")
        as_usual: tuple[type, tuple[object]] = NotImplemented
        return as_usual


class Link:
    """Any thread may send, and one receives. A dead peer shows as `Lost`, never as an error."""

    def __init__(self, trusted: socket.socket) -> None:
        self._socket = trusted
        self._frames = Connection(os.dup(trusted.fileno()))
        self._sending = threading.Lock()
        self._unread = bytearray()

    def send(self, message: object) -> None:
        self.send_encoded(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def send_encoded(self, data: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._frames.send_bytes(data)

    def receive(self) -> object:
        try:  # `Connection` frames it so.
            (size,) = struct.unpack("!i", self._read(4))
            data = self._read(size if size >= 0 else int.from_bytes(self._read(8)))
        except (EOFError, OSError):
            return Lost()
        try:
            return pickle.loads(data)
        except (ImportError, AttributeError) as error:
            return Unreadable(f"a message cannot be read: {error}")

    def listen(self, deliver: Callable[[object], None]) -> None:
        """Receive in a thread from now on, so that the peer never blocks however much it sends."""

        def read() -> None:
            try:
                while not isinstance(message := self.receive(), Lost):
                    deliver(message)
            finally:
                deliver(Lost())

        threading.Thread(target=read, name="tokenmill-link", daemon=True).start()

    def close(self) -> None:
        """Wake both ends. The duplicate descriptor, which threads may be using, stays until GC."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        """It reads ahead: after each system call, a busy process makes it wait for the GIL."""
        while len(self._unread) < size:
            if not (more := os.read(self._frames.fileno(), _READ_BYTES)):
                raise EOFError
            self._unread += more
        data, self._unread = self._unread, self._unread[size:]
        del data[size:]
        return data


def listen_on(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)


def accept(listener: socket.socket, key: bytes) -> Link:
    """Wait for a peer that holds the key, and hang up on any other."""
    while True:
        peer, _ = listener.accept()
        with contextlib.suppress(OSError):
            return _handshake(peer, key, accepting=True)


def connect(address: Address, key: bytes) -> Link:
    """Wait until the listener accepts. Raises `OSError` if it is gone or lacks the key."""
    peer = socket.create_connection(address, _HANDSHAKE_SECONDS)
    peer.settimeout(None)
    return _handshake(peer, key, accepting=False)


def _handshake(peer: socket.socket, key: bytes, accepting: bool) -> Link:
    try:
        _set_tcp_options(peer)
        with Connection(os.dup(peer.fileno())) as frames:
            if accepting:
                _set_read_timeout(peer, _HANDSHAKE_SECONDS)
                deliver_challenge(frames, key)
                answer_challenge(frames, key)
                _set_read_timeout(peer, 0)
            else:
                answer_challenge(frames, key)
                deliver_challenge(frames, key)
    except BaseException as error:
        peer.close()
        # Python 3.11 asserts the form of a challenge.
        if isinstance(error, AuthenticationError | EOFError | AssertionError):
            raise ConnectionError("the peer hung up, or does not hold the key") from error
        raise
    return Link(peer)


def _set_tcp_options(peer: socket.socket) -> None:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not ipaddress.ip_address(peer.getpeername()[0]).is_loopback:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _set_read_timeout(peer: socket.socket, seconds: int) -> None:
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
