"""A server's life: load the model, serve it until a signal or a failure, and free it."""

import asyncio
import functools
import logging
import signal
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from tokenmill.config.args import EngineArgs
from tokenmill.errors import ConfigError
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.multiprocess import MultiprocessLLM, has_core_to_spare
from tokenmill.frontend.runtime.garbage import rare_collections, return_free_pages, share_one_heap
from tokenmill.server.apis.common.listing import Models, Trace
from tokenmill.server.apis.common.served import check_serving
from tokenmill.server.app import build_app
from tokenmill.server.http.connection import HttpConnection
from tokenmill.server.http.middleware import PacedStarts, RequestIds
from tokenmill.server.options import ServerOptions
from tokenmill.server.pool.entry import PoolEntry
from tokenmill.server.pool.single import SingleModel
from tokenmill.server.process.acceptor import Acceptor
from tokenmill.server.process.listener import (
    allow_many_connections,
    connection_limit,
    is_loopback,
    open_port,
)
from tokenmill.server.process.signals import StopSignals
from tokenmill.server.process.tls import tls_context

logger = logging.getLogger(__name__)

_TICKS_PER_TRIM = 20
_TICKS_PER_STATUS = 100
"""uvicorn ticks ten times a second."""
_SIGNAL_SECONDS = 0.1
_LAST_WORDS_SECONDS = 2
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that they never send on one that is closing."""


class HttpServer(uvicorn.Server):
    """Also exits when its only engine has failed, so that a supervisor can start it again."""

    def __init__(
        self, models: Models, options: ServerOptions, tls: ssl.SSLContext | None = None
    ) -> None:
        app = build_app(models, options)
        config = uvicorn.Config(
            RequestIds(PacedStarts(app), access_log=not options.disable_uvicorn_access_log),
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        super().__init__(config)
        self._models = models
        self._options = options
        self._tls = tls
        self._acceptors: list[Acceptor] = []

    def drain(self) -> None:
        self.should_exit = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`StopSignals` handles signals, from before the model loads until it is freed."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # uvicorn would accept without limit.
        starting = asyncio.create_task(self._models.start())
        while not (await asyncio.wait([starting], timeout=_SIGNAL_SECONDS))[0]:
            if self.should_exit:
                starting.cancel()
                return
        starting.result()
        limit = connection_limit(self._options.max_connections)
        names = ", ".join(model.names[0] for model in self._models.listed)
        for listener in sockets or ():
            url = open_port(listener, "https" if self._tls else "http")
            logger.info("Serving %s at %s/v1 (reference: %s/docs)", names, url, url)
            self._acceptors.append(Acceptor(listener, limit, self._serve_connection))

    async def _serve_connection(self, peer: socket.socket) -> None:
        timeout = self._options.read_timeout
        connection = HttpConnection(self.config, self.server_state, timeout)
        with suppress(OSError):  # A handshake that fails is the client's affair.
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection,
                peer,
                ssl=self._tls,
                ssl_handshake_timeout=timeout if self._tls else None,
            )
            await connection.closed.wait()

    async def on_tick(self, counter: int) -> bool:
        is_due = (counter + 1) % _TICKS_PER_STATUS == 0 and not self._options.disable_log_stats
        for line in self._models.status_lines() if is_due else ():
            logger.info("%s", line)
        self._models.tick()
        if counter % _TICKS_PER_TRIM == 0:
            asyncio.get_running_loop().run_in_executor(None, return_free_pages)
        return await super().on_tick(counter) or self._models.errored

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Close the port, let requests finish, fail those that do not, and hang up on the rest."""
        for acceptor in self._acceptors:
            acceptor.close()
        models, closing = self._models, asyncio.create_task(super().shutdown())
        if not models.errored:
            timeout, unfinished = self._options.shutdown_timeout, models.num_unfinished
            logger.info("Stopping; %d sequences have %g s to finish", unfinished, timeout)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._replies_sent(), timeout)
            if unfinished := models.num_unfinished:
                logger.warning("Giving up on %d unfinished sequences", unfinished)
                await models.stop()
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        await models.stop()

    async def _replies_sent(self) -> None:
        """Waiting for connections to close would not work: idle TLS clients keep theirs open."""
        state = self.server_state
        while state.tasks or any(c.transport.get_write_buffer_size() for c in state.connections):
            await asyncio.sleep(0.05)


def run_server(
    args: EngineArgs, options: ServerOptions, listener: socket.socket, signals: StopSignals
) -> None:
    """`listener` comes from `claim_port`. Options are checked before the model loads."""
    check_serving(args, options)
    with ExitStack() as stack:
        tls, trace = _prepare(options, listener), _start_tracing(stack, options)
        asked = options.engine_process
        has_process = has_core_to_spare(args) if asked is None else asked
        kind = MultiprocessLLM if has_process else AsyncLLM
        llm = stack.enter_context(kind.from_engine_args(args))
        models = SingleModel(llm, options)
        if trace:
            llm.observe(functools.partial(trace, models.listed[0].names[0]))
        _serve(HttpServer(models, options, tls), listener, signals)
    if llm.errored:
        asyncio.run(llm.check_health())  # Raises the cause.
    if signals.received == signal.SIGINT:
        raise KeyboardInterrupt


def run_pool(
    entries: Sequence[PoolEntry],
    options: ServerOptions,
    listener: socket.socket,
    signals: StopSignals,
) -> None:
    """`run_server` for several models, of which none can end the server."""
    from tokenmill.server.pool.pool import ModelPool

    if options.engine_process is not None:
        logger.warning("--engine-process has no effect with --models: only workers have processes")
    with ExitStack() as stack:
        tls, trace = _prepare(options, listener), _start_tracing(stack, options)
        _serve(HttpServer(ModelPool(entries, options, trace), options, tls), listener, signals)
    if signals.received == signal.SIGINT:
        raise KeyboardInterrupt


def _prepare(options: ServerOptions, listener: socket.socket) -> ssl.SSLContext | None:
    tls = tls_context(options)
    if not (is_loopback(listener) or options.api_key or options.ssl_cert_reqs == ssl.CERT_REQUIRED):
        logger.warning(
            "Anyone who can reach %s may use this server; set --api-key or TOKENMILL_API_KEY",
            options.host,
        )
    allow_many_connections(options.max_connections)
    share_one_heap()
    return tls


def _serve(server: HttpServer, listener: socket.socket, signals: StopSignals) -> None:
    """What is loaded by now is frozen for the garbage collector, so a pool loads only later."""
    with rare_collections(server.server_state.tasks):
        signals.drain_with(server.drain)
        server.run([listener])


def _start_tracing(stack: ExitStack, options: ServerOptions) -> Trace | None:
    if options.otlp_traces_endpoint is None:
        return None
    try:
        from tokenmill.server.telemetry.tracing import Tracer
    except ImportError as error:
        raise ConfigError(
            f"--otlp-traces-endpoint needs `pip install 'tokenmill[otel]'`: {error}"
        ) from None
    tracer = Tracer(options.otlp_traces_endpoint)
    stack.callback(tracer.close)
    return tracer.observe
