"""Starts the processes of all replicas, and has each load its share of the model."""

import contextlib
import dataclasses
import logging
import pickle
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenmill.backends.backend import Platform
from tokenmill.config.args import EngineArgs
from tokenmill.config.sections import Shard
from tokenmill.errors import ConfigError, EngineStoppedError
from tokenmill.executor import mp, ray_cluster
from tokenmill.executor.interface import LoadedWorkers
from tokenmill.executor.links import Link, connect, encode_order
from tokenmill.executor.placement import Process, Share, order_by_host, share_out
from tokenmill.executor.protocol import Hello, Load, OpenStore, Store
from tokenmill.executor.remote import Member, RemoteWorkers
from tokenmill.executor.service import require_torch
from tokenmill.version import __version__
from tokenmill.worker.loading import WorkerJob

logger = logging.getLogger(__name__)


class _Recruit(NamedTuple):
    process: Process
    link: Link
    hello: Hello


def launch_workers(args: EngineArgs, platform: Platform) -> Sequence[LoadedWorkers]:
    """One for each replica, once all have loaded. If this raises, no process is left."""
    if args.tensor_parallel_size > 1:
        require_torch()
    _check_sendable(args)
    if args.device == "auto" and platform.visible_devices is None:
        args = dataclasses.replace(args, device="cpu")  # Another host must not choose anew.
    num_ranks, has_connector = args.tensor_parallel_size, args.kv_transfer_config is not None
    size = num_ranks * args.pipeline_parallel_size
    with contextlib.ExitStack() as on_failure:
        with contextlib.ExitStack() as until_owned:
            recruits = _recruit(args, platform, size * args.data_parallel_size, until_owned)
            offers = [(recruit.process.offer, recruit.hello) for recruit in recruits]
            shares = share_out(offers, args.num_threads, platform.visible_devices)
            parts = [slice(at, at + size) for at in range(0, len(recruits), size)]
            crews = [
                list(_order_loading(args, replica, recruits[part], shares[part]))
                for replica, part in enumerate(parts)
            ]
            replicas = [RemoteWorkers(crew, num_ranks, has_connector) for crew in crews]
            for workers in replicas:
                on_failure.callback(workers.close)
            until_owned.pop_all()
        for workers in replicas:
            workers.await_loading()
        on_failure.pop_all()
    return replicas


def _check_sendable(args: EngineArgs) -> None:
    for field in dataclasses.fields(args):
        try:
            encode_order(getattr(args, field.name))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"{field.name} cannot be sent to a worker process ({error}); "
                "its functions and classes must come from a module that can be imported"
            ) from error


def _recruit(
    args: EngineArgs, platform: Platform, count: int, cleanup: contextlib.ExitStack
) -> list[_Recruit]:
    key = secrets.token_bytes(32)
    if args.distributed_executor_backend == "ray":
        starting = ray_cluster.start_processes(count, platform, key, args.num_threads)
    else:
        starting = mp.start_processes(count, platform, key)
    processes = []
    for process in starting:
        cleanup.callback(process.stop)
        processes.append(process)
    recruits = [_greet(process, key, cleanup) for process in processes]
    hosts = [recruit.hello.host_id for recruit in recruits]
    return [recruits[index] for index in order_by_host(hosts, args.tensor_parallel_size)]


def _greet(process: Process, key: bytes, cleanup: contextlib.ExitStack) -> _Recruit:
    host, port = process.offer.address
    try:
        link = connect(process.offer.address, key)
    except OSError as error:
        message = f"cannot reach the worker at {host}, port {port} ({error}): it {process.fate()}"
        raise EngineStoppedError(message) from error
    cleanup.callback(link.close)
    if not isinstance(hello := link.receive(), Hello):
        raise EngineStoppedError(f"a worker on {host} {process.fate()}")
    if hello.version != __version__:
        raise ConfigError(
            f"{hello.host_name} has tokenmill {hello.version}, but this host has {__version__}"
        )
    return _Recruit(process, link, hello)


def _order_loading(
    args: EngineArgs, replica: int, crew: Sequence[_Recruit], shares: Sequence[Share]
) -> Iterator[Member]:
    num_ranks, store = args.tensor_parallel_size, None
    for index, ((process, link, hello), share) in enumerate(zip(crew, shares, strict=True)):
        shard = Shard(index // num_ranks, args.pipeline_parallel_size, index % num_ranks, num_ranks)
        name = _name(args, replica, shard, hello)
        if num_ranks > 1 and shard.rank == 0:
            store = _open_store(name, crew[index : index + num_ranks])
        cores = f" on cores {','.join(map(str, share.cores))}" if share.cores else ""
        logger.info("Starting %s, with %d threads%s", name, share.num_threads, cores)
        job = WorkerJob(args, shard, share.num_threads, share.device_index, share.num_sharers)
        onward = None if shard.is_last_stage else crew[index + num_ranks].process.offer.address
        level = logging.getLogger("tokenmill").getEffectiveLevel()
        load = Load(job, share.cores, share.environment, _directory(), level, store, onward)
        link.send_encoded(encode_order(load))
        yield Member(name, process, link)


def _open_store(name: str, ranks: Sequence[_Recruit]) -> Store:
    process, link, _ = ranks[0]
    link.send(OpenStore(is_local=len({rank.hello.host_id for rank in ranks}) == 1))
    if not isinstance(store := link.receive(), Store):
        raise EngineStoppedError(f"{name} {process.fate()}")
    return store


def _name(args: EngineArgs, replica: int, shard: Shard, hello: Hello) -> str:
    axes = [
        ("replica", replica, args.data_parallel_size),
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
