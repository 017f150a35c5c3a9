"""`tokenmill serve`."""

from typing import Annotated

from cyclopts import Group, Parameter

from tokenmill.cli.config_file import ConfigFlag
from tokenmill.cli.flags import EngineFlags
from tokenmill.server.listener import claim_port
from tokenmill.server.options import ServerOptions

_ServerFlags = Annotated[
    ServerOptions | None,
    Parameter(
        name="*",
        group=Group("Server", sort_key=2),
        negative_bool=(),
        consume_multiple=True,
        json_list=True,
    ),
]


def serve(engine: EngineFlags, *, server: _ServerFlags = None, config: ConfigFlag = None) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    options = server or ServerOptions()
    with claim_port(options.host, options.port) as listener:
        from tokenmill.server.run import run_server

        run_server(engine, options, listener)
