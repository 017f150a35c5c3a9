"""`tokenmill serve`."""

import dataclasses
import os
from pathlib import Path

from cyclopts import CycloptsError

from tokenmill.cli.config_file import ConfigFlag
from tokenmill.cli.flags import OptionalEngineFlags, ServerFlags
from tokenmill.cli.model_list import read_model_list
from tokenmill.config.args import EngineArgs
from tokenmill.errors import ConfigError
from tokenmill.server.options import ServerOptions
from tokenmill.server.pool.entry import PoolEntry
from tokenmill.server.process.listener import claim_port
from tokenmill.server.process.signals import StopSignals

_KEY_VARIABLES = "TOKENMILL_API_KEY", "VLLM_API_KEY"
"""vLLM's variable is read too, so that a deployment written for vLLM keeps its API key."""


def serve(
    engine: OptionalEngineFlags = None, *, server: ServerFlags = None, config: ConfigFlag = None
) -> None:
    """Serve models over OpenAI's, Anthropic's and Ollama's HTTP APIs."""
    options = _with_key_of_environment(server or ServerOptions())
    if options.models is not None:
        _serve_several(engine, options, Path(options.models))
        return
    if engine is None:
        raise CycloptsError(msg="give a MODEL to serve, or a list of them with --models FILE.yaml")
    with StopSignals() as signals, claim_port(options.host, options.port) as listener:
        from tokenmill.server.process.run import run_server

        run_server(engine, options, listener, signals)


def _serve_several(engine: EngineArgs | None, options: ServerOptions, path: Path) -> None:
    entries = read_model_list(path, options)
    if engine is not None:
        entries.insert(0, PoolEntry(engine, options, pinned=True, is_default=True))
    with StopSignals() as signals, claim_port(options.host, options.port) as listener:
        from tokenmill.server.process.run import run_pool

        run_pool(entries, options, listener, signals)


def _with_key_of_environment(options: ServerOptions) -> ServerOptions:
    name = next((name for name in _KEY_VARIABLES if name in os.environ), None)
    if options.api_key or name is None:
        return options
    try:  # A key that was read from a file often ends with its newline.
        return dataclasses.replace(options, api_key=(os.environ[name].strip(),))
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
