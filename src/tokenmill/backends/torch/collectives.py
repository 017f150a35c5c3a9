"""A stage's ranks as a `torch.distributed` process group."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from tokenmill.backends.batch import Floats
from tokenmill.config.sections import Shard
from tokenmill.errors import EngineStoppedError

_TIMEOUT = timedelta(minutes=30)
"""Longer than any step. A dead rank is noticed by its links, not by this."""
_SMALL_BYTES = 2**18
"""Up to this much sent by each rank, a second round costs more than the bytes that it saves."""
_SIOCGIFADDR = 0x8915


class TorchGroup:
    """Host arrays are summed in the order of the ranks.

    Gloo's own all-reduce starts each part of an array at another rank, so with three or more a
    token's bits would depend on its place in the batch.
    """

    def __init__(self, name: str, hosts: dist.ProcessGroup) -> None:
        self.size = hosts.size()
        self.name = name
        self._hosts, self._rank = hosts, hosts.rank()
        self._peers = [rank for rank in range(self.size) if rank != self._rank]
        self._scratch = np.empty(0, np.float32)

    def all_reduce(self, values: Floats) -> None:
        flat = values.reshape(-1)
        if self.size == 2 or flat.nbytes * len(self._peers) <= _SMALL_BYTES:
            self._sum_into(flat, [flat] * self.size)
        else:
            parts = np.array_split(flat, self.size)
            self._sum_into(parts[self._rank], parts)
            self._exchange([parts[self._rank]] * self.size, parts)

    def _sum_into(self, own: Floats, outgoing: list[Floats]) -> None:
        if len(self._scratch) < self.size * len(own):
            self._scratch = np.empty(self.size * len(own), np.float32)
        terms = list(self._scratch[: self.size * len(own)].reshape(self.size, len(own)))
        self._exchange(outgoing, terms)
        total, terms[self._rank] = terms[self._rank], own
        for rank in range(1, self.size):
            result = own if rank == self.size - 1 else total
            np.add(terms[0] if rank == 1 else total, terms[rank], out=result)

    def _exchange(self, outgoing: list[Floats], incoming: list[Floats]) -> None:
        """Both are indexed by rank."""
        try:
            pending = [self._hosts.recv([torch.from_numpy(incoming[p])], p, 0) for p in self._peers]
            pending += [
                self._hosts.send([torch.from_numpy(outgoing[p])], p, 0) for p in self._peers
            ]
            for transfer in pending:
                transfer.wait()
        except RuntimeError as error:
            raise EngineStoppedError(f"the link to another rank was lost: {error}") from error


def join_group(
    shard: Shard,
    backend: str,
    host: str,
    store: tuple[str, int] | str,
    listener: socket.socket | None,
) -> TorchGroup:
    """Wait at `store` for the other ranks, which can reach this one at `host`.

    `store` is a file, or the address of the `listener` that rank 0 brings.
    """
    if interface := _interface_of(host):
        # Left alone, each library would listen on whatever the host's name resolves to.
        for library in {"gloo", backend}:
            exact = "=" if library in ("nccl", "hccl") else ""
            os.environ.setdefault(f"{library.upper()}_SOCKET_IFNAME", exact + interface)
    try:
        meeting = _open_store(store, listener)
        with _patient_threads():
            dist.init_process_group(
                backend,
                store=meeting,
                rank=shard.rank,
                world_size=shard.num_ranks,
                timeout=_TIMEOUT,
            )
            devices = hosts = dist.group.WORLD
            if backend != "gloo":
                hosts = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    except RuntimeError as error:
        raise EngineStoppedError(f"cannot join the other ranks: {error}") from error
    assert devices is not None
    assert hosts is not None
    return TorchGroup(devices.group_name, hosts)


@contextlib.contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads started within this do not preempt others when they wake.

    Gloo's socket thread would preempt a sender on its core, and then spin for a whole time slice
    on the lock that the sender holds. That made a sum ten times slower.
    """
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(AttributeError, OSError):  # Linux only, and a sandbox may refuse.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _open_store(place: tuple[str, int] | str, listener: socket.socket | None) -> Store:
    if isinstance(place, str):
        return FileStore(place)
    if listener is None:
        return TCPStore(*place, timeout=_TIMEOUT)
    # Left to bind its own socket, it would listen on every interface.
    return TCPStore(*place, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach())


def _interface_of(host: str) -> str | None:
    names = [name for _, name in socket.if_nameindex()]
    if host == "127.0.0.1":
        return "lo0" if "lo0" in names else "lo"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        for name in names:
            with contextlib.suppress(OSError):  # It has no IPv4 address, or this is not Linux.
                request = fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(request[20:24]) == host:
                    return name
    return None
