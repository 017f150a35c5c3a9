"""The main loop of a worker process, under `mp` or Ray: load, then run every plan in order."""

import contextlib
import importlib.util
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn, TypeVar

from tokenmill.backends.group import Alone, Group
from tokenmill.backends.platforms import find_platform
from tokenmill.checkpoints.checkpoint import Checkpoint, DeferredText
from tokenmill.config.checkpoint import CheckpointOptions
from tokenmill.config.machine import Machine
from tokenmill.config.sections import ModelSource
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
    HEARTBEAT_SECONDS,
    Ack,
    Close,
    Command,
    Done,
    Failed,
    Heartbeat,
    Hello,
    Load,
    Logged,
    Measure,
    OpenStore,
    Restrict,
    Start,
    Store,
)
from tokenmill.messages.control import REFUSALS
from tokenmill.messages.step import IntermediateTensors, StepPlan, StepResult
from tokenmill.models.drafting import with_draft_head
from tokenmill.models.registry import describe_model, open_supported
from tokenmill.version import __version__
from tokenmill.worker.loading import LoadedWorker, load_worker
from tokenmill.worker.worker import Worker

logger = logging.getLogger(__name__)

_OVERLAP_SECONDS = 0.002
"""How long a worker whose device is busy waits for the next plan, before it blocks on the
device. That plan is sent as soon as the result before the running one has been committed."""
_PEER_LOSS_DELAY_SECONDS = 1.0
"""A worker that has lost a peer waits this long, so that the peer's death is reported first."""

_T = TypeVar("_T")


def serve(listener: socket.socket, key: bytes) -> NoReturn:
    """Serve the first peer that holds the key. The process ends when that link does."""
    engine = accept(listener, key)
    service = _Service(engine, listener, key)
    try:
        service.run()
    except BaseException as error:
        if isinstance(error, EngineStoppedError):
            time.sleep(_PEER_LOSS_DELAY_SECONDS)
        if isinstance(error, TokenmillError):
            engine.send(Failed(error))
        else:
            logger.exception("Unexpected error")
            engine.send(Failed(f"{type(error).__name__}: {error}"))
        # Exiting before the engine hangs up would make the peers fail too, and hide the cause.
        while True:
            time.sleep(60)
    os._exit(0)


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError("tensor_parallel_size needs PyTorch: pip install 'tokenmill[torch]'")


class _Service:
    def __init__(self, engine: Link, listener: socket.socket, key: bytes) -> None:
        self._engine, self._listener, self._key = engine, listener, key
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[object] = queue.SimpleQueue()
        engine.listen(self._on_message)

    def run(self) -> None:
        machine = Machine()
        name, cores, threads = socket.gethostname(), machine.cores(), machine.num_threads()
        self._engine.send(Hello(__version__, os.getpid(), name, machine.identity(), cores, threads))

        host, store_listener = Address.of(self._listener).host, None
        if isinstance(message := self._inbox.get(), OpenStore):
            store, store_listener = _open_store(host, message.is_local)
            self._engine.send(store)
            message = self._inbox.get()
        load = _expect(message, Load)
        self._configure_process(load)
        downstream = self._join_pipeline(load)
        group, source = _join_group(load, host, store_listener), load.job.config.source
        checkpoint = _open(source)
        spec = describe_model(checkpoint, source.runner, source.model_impl, source.pooler)
        checkpoint, spec = with_draft_head(checkpoint, spec, load.job.config.speculation, source)
        loaded = load_worker(load.job, group, checkpoint, spec)
        self._engine.send(Done())

        worker, overlaps = self._start(loaded)
        threading.Thread(target=self._beat, name="tokenmill-heartbeat", daemon=True).start()
        self._run_plans(worker, load, downstream, overlaps and load.job.shard.num_stages == 1)
        worker.close()

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self._engine.send(Heartbeat())

    def _on_message(self, message: object) -> None:
        if isinstance(message, Lost):
            os._exit(0)  # At once, even in the middle of loading or of a collective.
        if isinstance(message, Unreadable):
            self._engine.send(Failed(message.cause))
        else:
            self._inbox.put(message)

    def _configure_process(self, load: Load) -> None:
        os.environ.update(load.environment)
        if load.cores:
            os.sched_setaffinity(0, load.cores)  # Of this thread, and those that it starts.
        with contextlib.suppress(OSError):  # Another host may not have the folder.
            os.chdir(load.directory)
        package = logging.getLogger("tokenmill")
        package.handlers, package.propagate = [LogForwarder(self._engine)], False
        package.setLevel(load.log_level)

    def _join_pipeline(self, load: Load) -> Link:
        """Connect to the same rank of the neighbouring stages. Return where outputs go."""
        if load.job.shard.stage > 0:
            accept(self._listener, self._key).listen(self._incoming.put)
        self._listener.close()
        if load.next_stage is None:
            return self._engine
        try:
            return connect(load.next_stage, self._key)
        except OSError as error:
            host, port = load.next_stage
            message = f"cannot reach the next stage at {host}, port {port}: {error}"
            raise EngineStoppedError(message) from error

    def _start(self, loaded: LoadedWorker) -> tuple[Worker, bool]:
        overlaps = False
        while isinstance(message := self._inbox.get(), Measure):
            report = loaded.measure(message.limits)
            overlaps = report.overlaps
            self._engine.send(report)
        start = _expect(message, Start)
        worker = loaded.start(start.limits, start.num_blocks, start.numerics)
        self._engine.send(Done())
        return worker, overlaps

    def _run_plans(self, worker: Worker, load: Load, downstream: Link, overlaps: bool) -> None:
        def pass_on(finish: Callable[[], StepResult | IntermediateTensors]) -> None:
            """Only rank 0 sends the tokens."""
            output = finish()
            if isinstance(output, StepResult) and load.job.shard.rank > 0:
                output = StepResult(kv_connector_output=output.kv_connector_output)
            downstream.send(output)

        # A `Restrict` precedes every command, in case an interrupt has cut a plan's masks off. If
        # no plan awaits it, it is ignored.
        running = None
        while True:
            try:
                message = self._inbox.get(timeout=None if running is None else _OVERLAP_SECONDS)
            except queue.Empty:
                message = None
            earlier, running = running, None
            if isinstance(message, StepPlan):
                running = worker.begin(message, self._tensors() if load.job.shard.stage else None)
            if earlier is not None:
                pass_on(earlier)
            if isinstance(message, StepPlan) and message.awaits_masks:
                worker.restrict(_expect(self._inbox.get(), Restrict).masks)
            if running is not None and not overlaps:
                pass_on(running)
                running = None
            if isinstance(message, Command):
                self._engine.send(_obey(worker, message))
            elif isinstance(message, Close):
                return

    def _tensors(self) -> IntermediateTensors:
        if isinstance(message := self._incoming.get(), Lost):
            raise EngineStoppedError("the link to the previous stage was lost")
        return _expect(message, IntermediateTensors)


def _open(source: ModelSource) -> Checkpoint:
    """A tokenizer takes tens of megabytes, and few models need theirs to be built."""

    def open_with(options: CheckpointOptions) -> Checkpoint:
        return open_supported(
            source.model, source.revision, source.load_format, options, source.model_impl
        )

    bare = open_with(replace(source.options, skips_tokenizer=True))
    return replace(bare, text=DeferredText(lambda: open_with(source.options).text))


def _obey(worker: Worker, command: Command) -> Ack:
    try:
        worker.control(command.message)
    except REFUSALS as error:
        return Ack(command.serial, error)
    return Ack(command.serial)


def _open_store(host: str, is_local: bool) -> tuple[Store, socket.socket | None]:
    """On one host the store is an in-memory file, which needs no port, no DNS and no clean-up."""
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


class LogForwarder(logging.Handler):
    """Forwards a child process's log records to its parent."""

    def __init__(self, engine: Link) -> None:
        super().__init__()
        self._engine = engine

    def emit(self, record: logging.LogRecord) -> None:
        self._engine.send(Logged(record.name, record.levelno, self.format(record)))
