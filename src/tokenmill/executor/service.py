"""The life of a worker process, wherever it runs: load, then run every plan in order."""

import contextlib
import importlib.util
import logging
import os
import queue
import socket
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from tokenmill.backends.group import Alone, Group
from tokenmill.backends.platforms import find_platform
from tokenmill.config.machine import Machine
from tokenmill.errors import ConfigError, EngineStoppedError, TokenmillError
from tokenmill.executor.links import (
    LOOPBACK,
    Address,
    Link,
    Lost,
    Unreadable,
    accept,
    connect,
    listen_on,
)
from tokenmill.executor.protocol import (
    Close,
    Command,
    Done,
    Failed,
    Hello,
    Load,
    Logged,
    Measure,
    Obeyed,
    OpenStore,
    Start,
    Store,
)
from tokenmill.messages.step import IntermediateTensors, StepPlan, StepResult
from tokenmill.models.registry import describe_model, open_supported
from tokenmill.version import __version__
from tokenmill.worker.loading import LoadedWorker, load_worker
from tokenmill.worker.worker import Worker

logger = logging.getLogger(__name__)

_OVERLAP_SECONDS = 0.002
"""How long a worker whose device is busy looks out for the next plan, before it waits for the
device. That plan is sent as soon as the result before the running one has been committed."""
_BLAME_SECONDS = 1.0
"""A worker that has lost a peer keeps quiet this long, so that the peer's death is reported."""

_T = TypeVar("_T")


def serve(listener: socket.socket, key: bytes) -> NoReturn:
    """Work for the first peer that holds the key. The process ends when that link does."""
    front = accept(listener, key)
    service = _Service(front, listener, key)
    try:
        service.run()
    except BaseException as error:
        if isinstance(error, EngineStoppedError):
            time.sleep(_BLAME_SECONDS)
        if isinstance(error, TokenmillError):
            front.send(Failed(error))
        else:
            logger.exception("Unexpected error")
            front.send(Failed(f"{type(error).__name__}: {error}"))
        # Leaving before the front hangs up would make the peers fail too, and hide the cause.
        while True:
            time.sleep(60)
    os._exit(0)


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError("tensor_parallel_size needs PyTorch: pip install 'tokenmill[torch]'")


class _Service:
    def __init__(self, front: Link, listener: socket.socket, key: bytes) -> None:
        self._front, self._listener, self._key = front, listener, key
        self._orders: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[object] = queue.SimpleQueue()
        front.listen(self._take_order)

    def run(self) -> None:
        machine = Machine()
        name, cores, threads = socket.gethostname(), machine.cores(), machine.num_threads()
        self._front.send(Hello(__version__, os.getpid(), name, machine.identity(), cores, threads))

        host, store_listener = Address.of(self._listener).host, None
        if isinstance(order := self._orders.get(), OpenStore):
            store, store_listener = _open_store(host, order.is_local)
            self._front.send(store)
            order = self._orders.get()
        load = _expect(order, Load)
        self._settle(load)
        onward = self._join_pipeline(load)
        group, source = _join_group(load, host, store_listener), load.job.config.source
        checkpoint = open_supported(source.model, source.revision, source.load_format)
        loaded = load_worker(load.job, group, checkpoint, describe_model(checkpoint, source.runner))
        self._front.send(Done())

        worker, overlaps = self._start(loaded)
        self._run_plans(worker, load, onward, overlaps and load.job.shard.num_stages == 1)
        worker.close()

    def _take_order(self, order: object) -> None:
        if isinstance(order, Lost):
            os._exit(0)  # At once, even in the middle of loading or of a collective.
        if isinstance(order, Unreadable):
            self._front.send(Failed(order.cause))
        else:
            self._orders.put(order)

    def _settle(self, load: Load) -> None:
        os.environ.update(load.environment)
        if load.cores:
            os.sched_setaffinity(0, load.cores)  # Of this thread, and those that it starts.
        with contextlib.suppress(OSError):  # Another host may not have the folder.
            os.chdir(load.directory)
        package = logging.getLogger("tokenmill")
        package.handlers, package.propagate = [_Forwarder(self._front)], False
        package.setLevel(load.log_level)

    def _join_pipeline(self, load: Load) -> Link:
        """Link up with the same rank of the neighbouring stages. Return where outputs go."""
        if load.job.shard.stage > 0:
            accept(self._listener, self._key).listen(self._incoming.put)
        self._listener.close()
        if load.next_stage is None:
            return self._front
        try:
            return connect(load.next_stage, self._key)
        except OSError as error:
            host, port = load.next_stage
            message = f"cannot reach the next stage at {host}, port {port}: {error}"
            raise EngineStoppedError(message) from error

    def _start(self, loaded: LoadedWorker) -> tuple[Worker, bool]:
        overlaps = False
        while isinstance(order := self._orders.get(), Measure):
            report = loaded.measure(order.limits)
            overlaps = report.overlaps
            self._front.send(report)
        start = _expect(order, Start)
        worker = loaded.start(start.limits, start.num_blocks, start.numerics)
        self._front.send(Done())
        return worker, overlaps

    def _run_plans(self, worker: Worker, load: Load, onward: Link, overlaps: bool) -> None:
        def pass_on(finish: Callable[[], StepResult | IntermediateTensors]) -> None:
            output = finish()
            if isinstance(output, StepResult) and load.job.shard.rank > 0:
                output = StepResult((), output.kv_connector_output)  # Rank 0 tells the tokens.
            onward.send(output)

        running = None
        while True:
            try:
                order = self._orders.get(timeout=None if running is None else _OVERLAP_SECONDS)
            except queue.Empty:
                order = None
            earlier, running = running, None
            if isinstance(order, StepPlan):
                running = worker.begin(order, self._tensors() if load.job.shard.stage else None)
            if earlier is not None:
                pass_on(earlier)
            if running is not None and not overlaps:
                pass_on(running)
                running = None
            if isinstance(order, Command):
                worker.control(order.message)
                self._front.send(Obeyed(order.serial))
            elif isinstance(order, Close):
                return

    def _tensors(self) -> IntermediateTensors:
        if isinstance(message := self._incoming.get(), Lost):
            raise EngineStoppedError("the link to the previous stage was lost")
        return _expect(message, IntermediateTensors)


def _open_store(host: str, is_local: bool) -> tuple[Store, socket.socket | None]:
    """On one host a file in memory, which needs no port and no name server, and leaves no trace."""
    if is_local and hasattr(os, "memfd_create"):
        return Store(f"/proc/{os.getpid()}/fd/{os.memfd_create('store')}", is_local), None
    listener = listen_on(LOOPBACK if is_local else host)
    return Store(Address.of(listener), is_local), listener


def _join_group(load: Load, host: str, listener: socket.socket | None) -> Group:
    if load.store is None:
        return Alone()
    require_torch()
    from tokenmill.backends.torch.collectives import join_group

    platform = find_platform(load.job.config.device, load.job.config.backend_name)
    platform.count_devices()  # Imports the package that registers the device's collectives.
    own_host = LOOPBACK if load.store.is_local else host
    return join_group(load.job.shard, platform.collectives, own_host, load.store.place, listener)


def _expect(message: object, kind: type[_T]) -> _T:
    assert isinstance(message, kind), f"expected {kind.__name__}, got {type(message).__name__}"
    return message


class _Forwarder(logging.Handler):
    """Puts a worker's log into that of the front process."""

    def __init__(self, front: Link) -> None:
        super().__init__()
        self._front = front

    def emit(self, record: logging.LogRecord) -> None:
        self._front.send(Logged(record.name, record.levelno, self.format(record)))
