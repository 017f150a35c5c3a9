"""A server's life: load the model, serve it until a signal or a failure, and free it."""

import asyncio
import logging
import signal
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from tokenmill.config.args import EngineArgs
from tokenmill.errors import ConfigError
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.runtime.observation import Activity
from tokenmill.server.apis.common.served import check_serving, serve_model
from tokenmill.server.app import build_app
from tokenmill.server.http.connection import HttpConnection
from tokenmill.server.http.middleware import RequestIds
from tokenmill.server.options import ServerOptions
from tokenmill.server.process.acceptor import Acceptor
from tokenmill.server.process.garbage import (
    rare_full_collections,
    return_free_pages,
    share_one_heap,
)
from tokenmill.server.process.listener import (
    allow_many_connections,
    connection_limit,
    is_loopback,
    open_port,
)
from tokenmill.server.process.signals import StopSignals
from tokenmill.server.process.tls import tls_context
from tokenmill.server.telemetry.status import StatusLine

logger = logging.getLogger(__name__)

_TICKS_PER_TRIM = 20
_TICKS_PER_STATUS = 100
"""uvicorn ticks ten times a second."""
_LAST_STEP_SECONDS = 5
_LAST_WORDS_SECONDS = 2
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that they never send on one that is closing."""


class HttpServer(uvicorn.Server):
    """Also exits when the engine has failed, so that a supervisor can start it again."""

    def __init__(
        self, llm: AsyncLLM, options: ServerOptions, tls: ssl.SSLContext | None = None
    ) -> None:
        served = serve_model(llm, options)
        app = build_app(served, options)
        config = uvicorn.Config(
            RequestIds(app, access_log=not options.disable_uvicorn_access_log),
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        super().__init__(config)
        self.served = served
        self._options = options
        self._tls = tls
        self._status = StatusLine(llm.stats)
        llm.observe(self._status.observe)

    def drain(self) -> None:
        self.should_exit = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`StopSignals` handles signals, from before the model loads until it is freed."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # uvicorn would accept without limit.
        limit = connection_limit(self._options.max_connections)
        self._acceptors = [Acceptor(each, limit, self._serve_connection) for each in sockets or ()]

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
        if is_due and (line := self._status.take()):
            logger.info("%s", line)
        if counter % _TICKS_PER_TRIM == 0:
            asyncio.get_running_loop().run_in_executor(None, return_free_pages)
        return await super().on_tick(counter) or self.served.llm.errored

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Close the port, let requests finish, fail those that do not, and hang up on the rest."""
        for acceptor in self._acceptors:
            acceptor.close()
        llm, closing = self.served.llm, asyncio.create_task(super().shutdown())
        if not llm.errored:
            timeout = self._options.shutdown_timeout
            logger.info("Stopping; %d sequences have %g s to finish", llm.num_unfinished, timeout)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._replies_sent(), timeout)
            if unfinished := llm.num_unfinished:
                logger.warning("Giving up on %d unfinished sequences", unfinished)
                llm.step_timeout = min(llm.step_timeout, _LAST_STEP_SECONDS)
                await asyncio.to_thread(llm.shutdown)
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)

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
    tls = tls_context(options)
    if not (is_loopback(listener) or options.api_key or options.ssl_cert_reqs == ssl.CERT_REQUIRED):
        logger.warning(
            "Anyone who can reach %s may use this server; set --api-key or TOKENMILL_API_KEY",
            options.host,
        )
    allow_many_connections(options.max_connections)
    share_one_heap()
    with ExitStack() as stack:
        trace = _start_tracing(stack, options, args.model)
        llm = stack.enter_context(AsyncLLM.from_engine_args(args))
        if trace:
            llm.observe(trace)
        server = HttpServer(llm, options, tls)
        stack.enter_context(rare_full_collections(server.server_state.tasks))
        signals.drain_with(server.drain)
        url = open_port(listener, "https" if tls else "http")
        logger.info("Serving %s at %s/v1 (reference: %s/docs)", server.served.names[0], url, url)
        server.run([listener])
    if llm.errored:
        asyncio.run(llm.check_health())  # Raises the cause.
    if signals.received == signal.SIGINT:
        raise KeyboardInterrupt


def _start_tracing(
    stack: ExitStack, options: ServerOptions, model: str
) -> Callable[[Activity], None] | None:
    if options.otlp_traces_endpoint is None:
        return None
    try:
        from tokenmill.server.telemetry.tracing import Tracer
    except ImportError as error:
        raise ConfigError(
            f"--otlp-traces-endpoint needs `pip install 'tokenmill[otel]'`: {error}"
        ) from None
    tracer = Tracer(options.otlp_traces_endpoint, (*options.served_model_name, model)[0])
    stack.callback(tracer.close)
    return tracer.observe
