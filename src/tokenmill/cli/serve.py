"""`tokenmill serve`."""

import dataclasses
import os
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tokenmill.cli.config_file import ConfigFlag
from tokenmill.cli.flags import EngineFlags, as_flags
from tokenmill.errors import ConfigError
from tokenmill.server.options import ServerOptions
from tokenmill.server.process.listener import claim_port
from tokenmill.server.process.signals import StopSignals

_SERVER_GROUPS = {
    "Server": "",  # And every option that no group names.
    "Served adapters": "lora_modules allow_runtime_lora_updating",
    "Security": "api_key allowed_origins ssl_certfile ssl_keyfile ssl_ca_certs ssl_cert_reqs",
    "Logs and traces": "disable_uvicorn_access_log disable_log_stats enable_log_requests "
    "max_log_len enable_request_id_headers otlp_traces_endpoint",
}
_KEY_VARIABLES = "TOKENMILL_API_KEY", "VLLM_API_KEY"
"""vLLM's variable is read too, so that a deployment written for vLLM keeps its API key."""

if TYPE_CHECKING:
    _Server = ServerOptions
else:
    _Server = as_flags(ServerOptions, _SERVER_GROUPS, rank=30)
_ServerFlags = Annotated[_Server | None, Parameter(name="*", negative_bool=(), consume_multiple=1)]


def serve(engine: EngineFlags, *, server: _ServerFlags = None, config: ConfigFlag = None) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    options = _with_key_of_environment(server or ServerOptions())
    with StopSignals() as signals, claim_port(options.host, options.port) as listener:
        from tokenmill.server.process.run import run_server

        run_server(engine, options, listener, signals)


def _with_key_of_environment(options: ServerOptions) -> ServerOptions:
    name = next((name for name in _KEY_VARIABLES if name in os.environ), None)
    if options.api_key or name is None:
        return options
    try:  # A key that was read from a file often ends with its newline.
        return dataclasses.replace(options, api_key=(os.environ[name].strip(),))
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
