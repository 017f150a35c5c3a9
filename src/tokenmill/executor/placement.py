"""Which process becomes which worker, and which cores or device of its host each gets."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

from tokenmill.executor.links import Address
from tokenmill.executor.protocol import Hello

_T = TypeVar("_T")


class Endpoint(NamedTuple):
    """Where a spawned process listens, and the resources that were reserved for it."""

    address: Address
    device: str | None = None
    """Its accelerator, as `Platform.visible_devices` spells it."""
    max_threads: int | None = None
    """The cores that a cluster has set aside for it."""


class Process(Protocol):
    """All that differs between `mp` and `ray`, once the processes have started."""

    @property
    def endpoint(self) -> Endpoint: ...

    def exit_reason(self) -> str:
        """Why its link was lost, such as "was killed by SIGKILL"."""

    def stop(self) -> None:
        """End the process and release its resources. Call it once."""

    def respawn(self) -> "Process":
        """After `stop`: another in its place."""


@dataclass(frozen=True)
class Resources:
    num_threads: int
    cores: tuple[int, ...] = ()
    num_sharers: int = 1
    device_index: int = 0
    environment: Mapping[str, str] = field(default_factory=dict)


def order_by_host(hosts: Sequence[str], num_ranks: int) -> list[int]:
    """An order of the processes in which as few stages as possible span hosts."""
    whole: list[int] = []
    rest: list[int] = []
    for indices in _by_host(hosts):
        cut = len(indices) - len(indices) % num_ranks
        whole += indices[:cut]
        rest += indices[cut:]
    return whole + rest


def assign_resources(
    workers: Sequence[tuple[Endpoint, Hello]], num_threads: int | None, visible_devices: str | None
) -> list[Resources]:
    resources: dict[int, Resources] = {}
    for indices in _by_host([hello.host_id for _, hello in workers]):
        endpoints, host = [workers[index][0] for index in indices], workers[indices[0]][1]
        limits = [host.max_threads // len(indices), *(o.max_threads for o in endpoints)]
        threads = num_threads or max(1, min(limit for limit in limits if limit is not None))
        if visible_devices is None:
            local = _assign_cores(host.cores, len(indices), threads, num_threads is not None)
        else:
            local = _assign_devices(endpoints, threads, visible_devices)
        resources.update(zip(indices, local, strict=True))
    return [resources[index] for index in range(len(workers))]


def _assign_cores(
    nodes: Sequence[Sequence[int]], count: int, threads: int, is_fixed: bool
) -> list[Resources]:
    """All cores are assigned, so that two small engines on a host do not share the first few."""
    cores = list(chain.from_iterable(nodes))
    if count == 1 or len(cores) < count * threads:
        return [Resources(threads, num_sharers=count)] * count
    parts = _split_by_node(nodes, count)
    if is_fixed and min(map(len, parts)) < threads:
        parts = _split(cores, count)
    # Ranks wait for each other, so giving one more threads than the rest would gain nothing.
    threads = min(threads, *map(len, parts))
    return [Resources(threads, tuple(part), count) for part in parts]


def _split_by_node(nodes: Sequence[Sequence[int]], count: int) -> list[Sequence[int]]:
    if count < len(nodes):
        return [list(chain.from_iterable(part)) for part in _split(nodes, count)]
    num_workers = [0] * len(nodes)
    for _ in range(count):
        num_workers[max(range(len(nodes)), key=lambda i: len(nodes[i]) / (num_workers[i] + 1))] += 1
    return [part for node, n in zip(nodes, num_workers, strict=True) for part in _split(node, n)]


def _assign_devices(endpoints: Sequence[Endpoint], threads: int, variable: str) -> list[Resources]:
    """Workers see each other's devices, which direct transfers between them need."""
    own = [endpoint.device or "" for endpoint in endpoints]
    visible = sorted(set(own), key=lambda device: (len(device), device))  # Numbers ascend.
    environment = {variable: ",".join(visible)}
    return [Resources(threads, device_index=visible.index(d), environment=environment) for d in own]


def _split(items: Sequence[_T], count: int) -> list[Sequence[_T]]:
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]


def _by_host(hosts: Sequence[str]) -> Iterable[list[int]]:
    indices = defaultdict(list)
    for index, host in enumerate(hosts):
        indices[host].append(index)
    return indices.values()
