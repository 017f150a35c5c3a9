"""The server's own flags. Importing them must stay cheap, since `--help` imports them."""

import re
from dataclasses import dataclass, field

from tokenmill.errors import ConfigError
from tokenmill.server.lora_modules import read_lora_modules

_LEAST = {
    "memory_budget_bytes": 1,
    "max_body_bytes": 1,
    "max_body_image_bytes": 0,
    "max_audio_bytes": 1,
    "response_store_bytes": 0,
    "max_queued_body_bytes": 1,
    "max_connections": 1,
    "read_timeout": 0.01,
    "sse_keep_alive_interval": 0,
    "shutdown_timeout": 0,
    "max_log_len": 0,
}
MODEL_OPTIONS = frozenset(
    {
        "served_model_name",
        "tool_call_parser",
        "enable_auto_tool_choice",
        "reasoning_parser",
        "lora_modules",
        "auto_truncate",
    }
)
"""With `models`, each model has its own values for these."""


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on. `0.0.0.0` opens the server to other machines."""

    port: int = 8000
    """0 picks a free port."""

    served_model_name: tuple[str, ...] = ()
    """Names for the model in requests; replies carry the first. By default, the model argument."""

    models: str | None = None
    """A YAML list of further models, each with `model` and its own options. A request's `model`
    picks one, which is loaded on first use."""

    memory_budget_bytes: int | None = None
    """With `--models`, the memory of all models together; the least recently used make room. By
    default, four fifths of what is available."""

    allowed_origins: tuple[str, ...] = ()
    """Web origins whose pages may call the server, or `*` for all. By default, none."""

    tool_call_parser: str | None = None
    """The model's format for tool calls. By default the chat template tells."""

    enable_auto_tool_choice: bool = True
    """Accepted for vLLM's sake: `tool_choice: auto` is always on."""

    reasoning_parser: str | None = None
    """How the model marks its reasoning, or `none`. By default the chat template tells."""

    lora_modules: tuple[str, ...] = ()
    """Adapters to serve, each as `name=path` or as JSON with `name` and `path`."""

    allow_runtime_lora_updating: bool = False
    """Add `/v1/load_lora_adapter` and `/v1/unload_lora_adapter`. Whoever can call them can have
    the server read any folder or hub repository."""

    allow_runtime_weight_updating: bool = False
    """Add `/update_weights`, `/sleep`, `/pause` and their kin. Whoever can call them can stop the
    server's replies, and have it read any folder or hub repository."""

    auto_truncate: bool = False
    """Cut an input to embed, score or rerank that is too long, in place of refusing it."""

    max_body_bytes: int = 2**24
    """A request that is larger, apart from its images, gets a 413."""

    max_body_image_bytes: int = 2**26
    """How much larger its images may make it, in base64, unless the only model takes none."""

    max_audio_bytes: int = 2**27
    """A larger form, with its recording, gets a 413."""

    response_store_bytes: int = 2**28
    """Memory for stored responses of `/v1/responses`. Past it, the least recently used are
    forgotten. 0 stores none."""

    max_queued_body_bytes: int = 2**29
    """The most bytes in the bodies of all unfinished requests. Past it, a large one gets a 503."""

    max_connections: int | None = None
    """Further connections wait. By default 65,536, and never more than the limit of open files
    leaves room for."""

    read_timeout: float = 30
    """Seconds that a client may stay silent, or fall behind 1 KiB/s, while it owes a request."""

    sse_keep_alive_interval: float = 15
    """A stream that is silent for this many seconds gets a comment line. 0 sends none."""

    engine_process: bool | None = None
    """Run the engine in a process of its own. By default it has one on an accelerator, and on a CPU
    if `--num-threads` leaves a core free."""

    shutdown_timeout: float = 25
    """Seconds that running requests get after SIGTERM or SIGINT. A second signal stops at once."""

    api_key: tuple[str, ...] = field(default=(), repr=False)
    """Keys, one of which a request must bring. `TOKENMILL_API_KEY` gives one too, and keeps it out
    of the process list."""

    ssl_certfile: str | None = None
    """A certificate chain in PEM. With it, the server speaks HTTPS."""

    ssl_keyfile: str | None = None
    """Its private key, unless that is in the same file."""

    ssl_ca_certs: str | None = None
    """The authorities that sign clients' certificates."""

    ssl_cert_reqs: int = 0
    """2 requires a certificate of each client, and 1 checks one if it is shown."""

    disable_uvicorn_access_log: bool = False
    """Do not log a line for each request."""

    disable_log_stats: bool = False
    """Do not log the status line, which comes every 10 seconds while there is work."""

    enable_log_requests: bool = False
    """Log the body of each request, prompts included."""

    max_log_len: int | None = None
    """The most characters of a body to log."""

    enable_request_id_headers: bool = True
    """Accepted for vLLM's sake: replies always have `X-Request-Id`."""

    otlp_traces_endpoint: str | None = None
    """Send traces to this OTLP/HTTP collector, such as `http://localhost:4318`."""

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"port must be from 0 to 65535, got {self.port}")
        if "" in self.served_model_name:
            raise ConfigError("served_model_name must not be empty")
        if not self.enable_auto_tool_choice:
            raise ConfigError("tool_choice 'auto' cannot be turned off; send 'none' in requests")
        if not self.enable_request_id_headers:
            raise ConfigError("request id headers cannot be turned off")
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not value >= least:
                raise ConfigError(f"{name} must be at least {least}, got {value}")
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.api_key):
            raise ConfigError("an API key must be visible ASCII characters, and not empty")
        if self.memory_budget_bytes and self.models is None:
            raise ConfigError("--memory-budget-bytes needs --models; see --kv-cache-memory-bytes")
        read_lora_modules(self.lora_modules)
        self._check_tls()

    def _check_tls(self) -> None:
        if self.ssl_cert_reqs not in (0, 1, 2):
            raise ConfigError(f"ssl_cert_reqs must be 0, 1 or 2, got {self.ssl_cert_reqs}")
        if self.ssl_certfile is None and (self.ssl_keyfile or self.ssl_ca_certs):
            raise ConfigError("TLS needs --ssl-certfile")
        if bool(self.ssl_cert_reqs) != bool(self.ssl_ca_certs):
            raise ConfigError("to check clients, give both --ssl-ca-certs and --ssl-cert-reqs")
