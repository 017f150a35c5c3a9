"""The engine's process: it loads the model, and steps until it is closed or its link ends."""

import dataclasses
import functools
import logging
import operator
import os
import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

from tokenmill.checkpoints import Checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.engine.interface import Engine
from tokenmill.engine.loop import EngineLoop, describe
from tokenmill.engine.options import checkpoint_options
from tokenmill.engine.startup import head_start, start_engine
from tokenmill.errors import TokenmillError
from tokenmill.executor.children import attach_to_parent
from tokenmill.executor.links import Link, Lost
from tokenmill.executor.protocol import HEARTBEAT_SECONDS, Ack, Close, Command, Failed
from tokenmill.executor.service import LogForwarder
from tokenmill.frontend.defaults import with_chat_template
from tokenmill.frontend.engine_process.lanes import GrammarLanes
from tokenmill.frontend.engine_process.protocol import (
    Abort,
    Add,
    Batched,
    DropAdapter,
    Heartbeat,
    Load,
    Outputs,
)
from tokenmill.frontend.engine_process.requests import RequestReader
from tokenmill.frontend.generate.constraints import ConstraintBuilder
from tokenmill.frontend.generate.recipes import Packed, Rebuilder
from tokenmill.frontend.runtime.garbage import rare_collections, return_free_pages, share_one_heap
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.messages.adapter import Adapter
from tokenmill.messages.control import REFUSALS
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId
from tokenmill.models.registry import open_supported

logger = logging.getLogger("tokenmill.engine")

_stats_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(EngineStats)))

_SECONDS_BETWEEN_TRIMS = 2.0


class _Service:
    """The listener of the engine's loop."""

    def __init__(self, link: Link, engine: Engine, constraints: Rebuilder) -> None:
        self._link, self._constraints = link, constraints
        self._requests = RequestReader()
        self._lanes = GrammarLanes()
        self._compiling: set[RequestId] = set()
        """Requests that wait for their constraints. Only the loop's thread changes it."""
        self._stats = engine.stats()
        link.send(Outputs((), _stats_fields(self._stats)))
        self._loop = EngineLoop(engine, self, "tokenmill-engine")

    def __len__(self) -> int:
        """Unfinished sequences."""
        return self._stats.num_running + self._stats.num_waiting

    def run(self) -> None:
        """Return once the engine is closed."""
        self._link.listen(self._on_message)
        threading.Thread(target=self._beat, name="tokenmill-heartbeat", daemon=True).start()
        while self._loop.thread.is_alive():
            return_free_pages()
            self._loop.thread.join(_SECONDS_BETWEEN_TRIMS)
        if self._compiling:
            os._exit(0)  # An orderly exit would wait for the grammars.

    def on_outputs(self, engine: Engine, outputs: list[EngineOutput]) -> None:
        before, stats = self._stats, engine.stats()
        if self._compiling:
            stats = dataclasses.replace(stats, num_waiting=stats.num_waiting + len(self._compiling))
        self._stats = stats
        if outputs or stats != before:
            self._link.send(Outputs(list(map(tuple, outputs)), _stats_fields(stats)))

    def on_stop(self, error: BaseException | None) -> None:
        if error is not None:
            _report(self._link, error)

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self._link.send(Heartbeat(self._loop.busy_since))

    def _on_message(self, message: object) -> None:
        match message:
            case list():
                self._loop.call(functools.partial(self._apply, message))
            case Command(serial, control):
                answer = functools.partial(self._acknowledge, serial)
                self._loop.control(control).add_done_callback(answer)
            case Close():
                self._loop.stop()
            case Lost():
                os._exit(0)  # At once, even in the middle of a step.
            case _:
                _report(self._link, TypeError(f"the server sent {message!r}"))

    def _apply(self, messages: Sequence[Batched], engine: Engine) -> None:
        for message in messages:
            match message:
                case Add():
                    request, constraint = self._requests.read(message)
                    if constraint is None:
                        engine.add(request)
                    else:
                        self._begin_compiling(request, constraint)
                case Abort(request_ids):
                    self._compiling.difference_update(request_ids)
                    engine.abort(request_ids)
                case Adapter(digest):
                    self._requests.adapters[digest] = message
                case DropAdapter(digest):
                    del self._requests.adapters[digest]

    def _begin_compiling(self, request: EngineRequest, packed: Packed) -> None:
        self._compiling.add(request.id)
        group = request.id if request.group is None else request.group
        self._lanes.submit(packed.lane, group, functools.partial(self._compile, request, packed))

    def _compile(self, request: EngineRequest, packed: Packed) -> None:
        if request.id not in self._compiling:
            return
        result: TokenConstraint | str
        try:
            result = self._constraints.unpack(packed)
        except BaseException as error:  # Which is what a panic in Rust derives from.
            logger.exception("A grammar failed")
            result = f"its grammar failed: {describe(error)}"
        self._loop.call(functools.partial(self._add_compiled, request, result))

    def _add_compiled(
        self, request: EngineRequest, result: TokenConstraint | str, engine: Engine
    ) -> None:
        if request.id not in self._compiling:
            return
        self._compiling.remove(request.id)
        if isinstance(result, str):
            self.on_outputs(engine, [EngineOutput(request.id, (), (), (), 0, "error", result)])
        else:
            engine.add(request, result)

    def _acknowledge(self, serial: int, done: Future[None]) -> None:
        """Any other failure has ended the loop, which has reported it."""
        if (error := done.exception()) is None or isinstance(error, REFUSALS):
            self._link.send(Ack(serial, error))


def _load(args: EngineArgs, log_level: int) -> tuple[Engine, Checkpoint]:
    package = logging.getLogger("tokenmill")
    package.setLevel(logging.ERROR)  # The server has opened the model, and given the warnings.
    with head_start(args):
        files = checkpoint_options(args)
        checkpoint = open_supported(
            args.model, args.revision, args.load_format, files, args.model_impl
        )
        package.setLevel(log_level)
        return start_engine(args, checkpoint), checkpoint


def _report(link: Link, error: BaseException) -> None:
    if not isinstance(error, TokenmillError):
        logger.error("Unexpected error in the engine's process", exc_info=error)
    link.send(Failed(error if isinstance(error, TokenmillError) else describe(error)))


def _serve(link: Link) -> None:
    if not isinstance(load := link.receive(), Load):
        return
    args = load.args
    try:
        engine, checkpoint = _load(args, load.log_level)
    except OSError as error:  # The command line shows it as one line, like an error of ours.
        link.send(OSError(str(error)))
        return

    @functools.cache
    def builder() -> ConstraintBuilder:
        text = with_chat_template(checkpoint.text, args.chat_template)
        limits = engine.config.model.vocab_size, args.max_bad_words_chars, args.max_schema_steps
        return ConstraintBuilder(dataclasses.replace(checkpoint, text=text), *limits)

    service = _Service(link, engine, Rebuilder(builder))
    with rare_collections(service):
        link.send(engine.config)
        service.run()


if __name__ == "__main__":
    # systemd and Slurm signal every process of a job, and the server still needs this one to let
    # its requests finish. Unlike a handler, `SIG_IGN` would pass on to workers.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    share_one_heap()
    server = Link(attach_to_parent(lambda: os._exit(0)))
    logging.getLogger().addHandler(LogForwarder(server))
    try:
        _serve(server)
    except BaseException as failure:
        _report(server, failure)
