"""Which process becomes which worker, and what each gets of its host."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

from tokenmill.executor.links import Address
from tokenmill.executor.protocol import Hello

_T = TypeVar("_T")


class Offer(NamedTuple):
    """A process that waits to become a worker."""

    address: Address
    device: str | None = None
    """Its accelerator, as `Platform.visible_devices` spells it."""
    max_threads: int | None = None
    """The cores that a cluster has set aside for it."""


class Process(Protocol):
    """All that differs between `mp` and `ray`, once the processes have started."""

    @property
    def offer(self) -> Offer: ...

    def exit_reason(self) -> str:
        """Why its link was lost, such as "was killed by SIGKILL"."""

    def stop(self) -> None:
        """End it and give back what it held. Call it once."""


@dataclass(frozen=True)
class Share:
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


def share_out(
    workers: Sequence[tuple[Offer, Hello]], num_threads: int | None, visible_devices: str | None
) -> list[Share]:
    shares: dict[int, Share] = {}
    for indices in _by_host([hello.host_id for _, hello in workers]):
        offers, host = [workers[index][0] for index in indices], workers[indices[0]][1]
        limits = [host.max_threads // len(indices), *(o.max_threads for o in offers)]
        threads = num_threads or max(1, min(limit for limit in limits if limit is not None))
        if visible_devices is None:
            local = _share_cores(host.cores, len(indices), threads, num_threads is not None)
        else:
            local = _share_devices(offers, threads, visible_devices)
        shares.update(zip(indices, local, strict=True))
    return [shares[index] for index in range(len(workers))]


def _share_cores(
    nodes: Sequence[Sequence[int]], count: int, threads: int, is_fixed: bool
) -> list[Share]:
    """All cores are handed out, so that two small engines on a host do not crowd the first few."""
    cores = list(chain.from_iterable(nodes))
    if count == 1 or len(cores) < count * threads:
        return [Share(threads, num_sharers=count)] * count
    parts = _split_by_node(nodes, count)
    if is_fixed and min(map(len, parts)) < threads:
        parts = _split(cores, count)
    # Ranks wait for each other, so a thread more than the others have would gain nothing.
    threads = min(threads, *map(len, parts))
    return [Share(threads, tuple(part), count) for part in parts]


def _split_by_node(nodes: Sequence[Sequence[int]], count: int) -> list[Sequence[int]]:
    if count < len(nodes):
        return [list(chain.from_iterable(part)) for part in _split(nodes, count)]
    tenants = [0] * len(nodes)
    for _ in range(count):
        tenants[max(range(len(nodes)), key=lambda i: len(nodes[i]) / (tenants[i] + 1))] += 1
    return [part for node, n in zip(nodes, tenants, strict=True) for part in _split(node, n)]


def _share_devices(offers: Sequence[Offer], threads: int, variable: str) -> list[Share]:
    """Workers see each other's devices, which direct transfers between them need."""
    own = [offer.device or "" for offer in offers]
    visible = sorted(set(own), key=lambda device: (len(device), device))  # Numbers ascend.
    environment = {variable: ",".join(visible)}
    return [Share(threads, device_index=visible.index(d), environment=environment) for d in own]


def _split(items: Sequence[_T], count: int) -> list[Sequence[_T]]:
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]


def _by_host(hosts: Sequence[str]) -> Iterable[list[int]]:
    indices = defaultdict(list)
    for index, host in enumerate(hosts):
        indices[host].append(index)
    return indices.values()
