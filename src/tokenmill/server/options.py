"""The server's own flags. Importing them must stay cheap, since `--help` does."""

from dataclasses import dataclass

from tokenmill.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on. `0.0.0.0` opens the server to other machines."""

    port: int = 8000
    """0 picks a free port."""

    served_model_name: tuple[str, ...] = ()
    """Names for the model in requests; replies carry the first. By default, the model argument."""

    allowed_origins: tuple[str, ...] = ()
    """Web origins whose pages may call the server, or `*` for all. By default, none."""

    tool_call_parser: str | None = None
    """The model's format for tool calls. By default the chat template tells."""

    enable_auto_tool_choice: bool = True
    """Accepted for vLLM's sake: `tool_choice: auto` is always on."""

    reasoning_parser: str | None = None
    """How the model marks its reasoning, or `none`. By default the chat template tells."""

    disable_uvicorn_access_log: bool = False
    """Do not log a line for each request."""

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"port must be from 0 to 65535, got {self.port}")
        if "" in self.served_model_name:
            raise ConfigError("served_model_name must not be empty")
        if not self.enable_auto_tool_choice:
            raise ConfigError("tool_choice 'auto' cannot be turned off; send 'none' in requests")
