"""A server's life: load the model, serve it until a signal or a failure, and free it."""

import gc
import logging
import socket
from collections.abc import Collection

import uvicorn

from tokenmill.config.args import EngineArgs
from tokenmill.errors import ConfigError, EngineStoppedError
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.parsers.formats import TOOL_FORMATS
from tokenmill.frontend.parsers.plan import ReplyFormat
from tokenmill.frontend.parsers.reasoning import REASONING_FORMATS
from tokenmill.server.app import build_app
from tokenmill.server.listener import open_port
from tokenmill.server.options import ServerOptions
from tokenmill.server.served import ServedModel

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that they never send on one that is closing."""


class HttpServer(uvicorn.Server):
    """Also exits when the engine has failed, so that a supervisor can start it again."""

    def __init__(self, llm: AsyncLLM, options: ServerOptions) -> None:
        reply_format = ReplyFormat(
            llm.checkpoint,
            tool_call_parser=options.tool_call_parser,
            reasoning_parser=options.reasoning_parser,
        )
        served = ServedModel(llm, options.served_model_name or (llm.args.model,), reply_format)
        config = uvicorn.Config(
            build_app(served, options.allowed_origins),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=not options.disable_uvicorn_access_log,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        super().__init__(config)
        self.served = served

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.served.llm.errored


def run_server(args: EngineArgs, options: ServerOptions, listener: socket.socket) -> None:
    """`listener` comes from `claim_port`."""
    _check_choice("--tool-call-parser", options.tool_call_parser, TOOL_FORMATS)
    _check_choice("--reasoning-parser", options.reasoning_parser, REASONING_FORMATS)
    with AsyncLLM.from_engine_args(args) as llm:
        server = HttpServer(llm, options)
        logging.getLogger("uvicorn.access").setLevel(logger.getEffectiveLevel())
        gc.freeze()  # What start-up made lives on; a full collection of it would pause all streams.
        url = open_port(listener)
        logger.info("Serving %s at %s/v1 (reference: %s/docs)", server.served.names[0], url, url)
        server.run([listener])
        if llm.errored:
            raise EngineStoppedError("the engine failed; the cause is in the log above")


def _check_choice(flag: str, name: str | None, known: Collection[str]) -> None:
    """`ReplyFormat` would object too, but only after the model has loaded."""
    if name and name not in known:
        raise ConfigError(f"{flag} must be one of {', '.join(known)}, got {name!r}")
