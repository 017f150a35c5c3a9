"""Starts the processes of all replicas, and has each load its share of the model."""

import contextlib
import functools
import logging
import pickle
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tokenmill.backends.backend import Platform, policy_of
from tokenmill.backends.platforms import find_platform
from tokenmill.config.sections import ParallelConfig, Shard, WorkerConfig
from tokenmill.errors import ConfigError, EngineStoppedError
from tokenmill.executor import mp, ray_cluster
from tokenmill.executor.interface import WorkerProcesses
from tokenmill.executor.links import Link, connect, encode_portable
from tokenmill.executor.placement import Process, Resources, assign_resources, order_by_host
from tokenmill.executor.protocol import Hello, Load, OpenStore, Store
from tokenmill.executor.remote import RemoteWorkers, WorkerHandle
from tokenmill.executor.service import require_torch
from tokenmill.version import __version__
from tokenmill.worker.loading import WorkerJob

logger = logging.getLogger(__name__)


class _Spawned(NamedTuple):
    process: Process
    link: Link
    hello: Hello

    @property
    def place(self) -> tuple[str, str | None]:
        return self.hello.host_id, self.process.endpoint.device


@dataclass(frozen=True)
class _Launcher:
    config: WorkerConfig
    parallel: ParallelConfig
    key: bytes
    device_variable: str | None

    def assign(self, spawned: Sequence[_Spawned]) -> list[Resources]:
        endpoints = [(each.process.endpoint, each.hello) for each in spawned]
        return assign_resources(endpoints, self.parallel.num_threads, self.device_variable)

    def load(
        self, replica: int, spawned: Sequence[_Spawned], resources: Sequence[Resources]
    ) -> Callable[[], RemoteWorkers]:
        """Tell a replica's processes to load. Calling the result hands them over."""
        handles = list(_send_loads(self.config, self.parallel, replica, spawned, resources))
        respawn = functools.partial(self._respawn, replica, spawned, resources)
        has_connector = self.config.transfer is not None
        return lambda: RemoteWorkers(handles, self.parallel.num_ranks, has_connector, respawn)

    def _respawn(
        self, replica: int, old: Sequence[_Spawned], resources: Sequence[Resources]
    ) -> RemoteWorkers:
        with contextlib.ExitStack() as until_owned:
            new = _connect_all((each.process.respawn() for each in old), self.key, until_owned)
            if [each.place for each in new] != [each.place for each in old]:  # Ray moved one.
                resources = self.assign(new)
            workers = self.load(replica, new, resources)()
            until_owned.pop_all()
        return workers


def launch_workers(config: WorkerConfig, parallel: ParallelConfig) -> Sequence[WorkerProcesses]:
    """Each replica's workers, once all have loaded. If this raises, no process is left."""
    if parallel.num_ranks > 1:
        require_torch()
    _check_sendable(
        compilation_config=config.backend.compilation, kv_transfer_config=config.transfer
    )
    platform, size = find_platform(config.device, config.backend_name), parallel.workers_per_replica
    variable = None if policy_of(platform).is_host else platform.visible_devices
    launcher = _Launcher(config, parallel, secrets.token_bytes(32), variable)
    with contextlib.ExitStack() as on_failure:
        with contextlib.ExitStack() as until_owned:
            spawned = _spawn(parallel, platform, launcher.key, until_owned)
            resources = launcher.assign(spawned)
            parts = [slice(at, at + size) for at in range(0, len(spawned), size)]
            loading = [launcher.load(i, spawned[p], resources[p]) for i, p in enumerate(parts)]
            replicas = [hand_over() for hand_over in loading]
            for workers in replicas:
                on_failure.callback(workers.close)
            until_owned.pop_all()
        for workers in replicas:
            workers.await_loading()
        on_failure.pop_all()
    return replicas


def _check_sendable(**options: object) -> None:
    for name, value in options.items():
        try:
            encode_portable(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"{name} cannot be sent to a worker process ({error}); "
                "its functions and classes must come from a module that can be imported"
            ) from error


def _spawn(
    parallel: ParallelConfig, platform: Platform, key: bytes, cleanup: contextlib.ExitStack
) -> list[_Spawned]:
    count = parallel.workers_per_replica * parallel.num_replicas
    if parallel.executor == "ray":
        starting = ray_cluster.start_processes(count, platform, key, parallel.num_threads)
    else:
        starting = mp.start_processes(count, platform, key)
    spawned = _connect_all(starting, key, cleanup)
    hosts = [each.hello.host_id for each in spawned]
    return [spawned[index] for index in order_by_host(hosts, parallel.num_ranks)]


def _connect_all(
    starting: Iterator[Process], key: bytes, cleanup: contextlib.ExitStack
) -> list[_Spawned]:
    processes = []
    for process in starting:
        cleanup.callback(process.stop)
        processes.append(process)
    return [_connect(process, key, cleanup) for process in processes]


def _connect(process: Process, key: bytes, cleanup: contextlib.ExitStack) -> _Spawned:
    host, port = process.endpoint.address
    try:
        link = connect(process.endpoint.address, key)
    except OSError as error:
        message = (
            f"cannot reach the worker at {host}, port {port} ({error}): it {process.exit_reason()}"
        )
        raise EngineStoppedError(message) from error
    cleanup.callback(link.close)
    if not isinstance(hello := link.receive(), Hello):
        raise EngineStoppedError(f"a worker on {host} {process.exit_reason()}")
    if hello.version != __version__:
        raise ConfigError(
            f"{hello.host_name} has tokenmill {hello.version}, but this host has {__version__}"
        )
    return _Spawned(process, link, hello)


def _send_loads(
    config: WorkerConfig,
    parallel: ParallelConfig,
    replica: int,
    workers: Sequence[_Spawned],
    resources: Sequence[Resources],
) -> Iterator[WorkerHandle]:
    num_ranks, store = parallel.num_ranks, None
    for index, ((process, link, hello), own) in enumerate(zip(workers, resources, strict=True)):
        stage, rank = divmod(index, num_ranks)
        shard = Shard(stage, parallel.num_stages, rank, num_ranks, parallel.whole_experts)
        name = _name(parallel, replica, shard, hello)
        if num_ranks > 1 and shard.rank == 0:
            store = _open_store(name, workers[index : index + num_ranks])
        cores = f" on cores {','.join(map(str, own.cores))}" if own.cores else ""
        logger.info("Starting %s, with %d threads%s", name, own.num_threads, cores)
        job = WorkerJob(config.placed(own.num_threads, own.device_index), shard, own.num_sharers)
        next_stage = (
            None if shard.is_last_stage else workers[index + num_ranks].process.endpoint.address
        )
        level = logging.getLogger("tokenmill").getEffectiveLevel()
        load = Load(job, own.cores, own.environment, _directory(), level, store, next_stage)
        link.send_encoded(encode_portable(load))
        yield WorkerHandle(name, process, link)


def _open_store(name: str, ranks: Sequence[_Spawned]) -> Store:
    process, link, _ = ranks[0]
    link.send(OpenStore(is_local=len({rank.hello.host_id for rank in ranks}) == 1))
    if not isinstance(store := link.receive(), Store):
        raise EngineStoppedError(f"{name} {process.exit_reason()}")
    return store


def _name(parallel: ParallelConfig, replica: int, shard: Shard, hello: Hello) -> str:
    axes = [
        ("replica", replica, parallel.num_replicas),
        ("stage", shard.stage, shard.num_stages),
        ("rank", shard.rank, shard.num_ranks),
    ]
    place = ", ".join(f"{axis} {index}" for axis, index, size in axes if size > 1)
    return f"the worker{place and ' of '}{place} (pid {hello.pid} on {hello.host_name})"


def _directory() -> str:
    try:
        return str(Path.cwd())
    except FileNotFoundError:
        return ""
