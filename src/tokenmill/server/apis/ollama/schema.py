"""The request and reply types of Ollama's API."""

import math
import re
from typing import Annotated, ClassVar, Literal, NotRequired

from pydantic import BeforeValidator, Field, field_validator
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict

from tokenmill.config.screening import Renamed
from tokenmill.frontend.types.field_rules import Rules
from tokenmill.server.apis.chat.schema import ChatTool, TokenLogprob
from tokenmill.server.apis.common.wire import FreeObject, RequestModel, TokenId, refusing

_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})")
_MAX_DURATION_CHARS = 64


def _seconds(value: float | str) -> float:
    """A text is one of Go's durations, such as `1h30m`. Less than none means no limit."""
    if isinstance(value, str):
        digits = value[value.startswith(("+", "-")) :]
        is_short = 0 < len(digits) <= _MAX_DURATION_CHARS
        if not is_short or (_TERM.sub("", digits) and not digits.isdecimal()):
            raise PydanticCustomError("duration", "should be seconds, or a duration such as '5m'")
        terms = _TERM.findall(digits) or [(digits, "s")]
        sign = -1 if value.startswith("-") else 1
        value = sign * sum(float(number) * _UNITS[unit] for number, unit in terms)
    return math.inf if value < 0 else value


class Options(RequestModel):
    num_predict: int | None = None
    """The most tokens of the reply. A negative number sets no limit."""
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: list[str] | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    """Penalties see the whole text (-1), or are off (0). A window is refused with a penalty."""
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    refused = refusing("use top_k, top_p or min_p", mirostat=(0,), tfs_z=(1,), typical_p=(1,))
    # How Ollama loads a model and shifts its context, and settings of what is refused above.
    ignored = frozenset(
        "draft_num_predict embedding_only f16_kv logits_all low_vram main_gpu mirostat_eta "  # noqa: SIM905
        "mirostat_tau num_batch num_ctx num_gpu num_keep num_thread numa penalize_newline "
        "use_mlock use_mmap vocab_only".split()
    )


class ModelRequest(RequestModel):
    model: str = Field(min_length=1)
    """One of the server's names, with or without `:latest`."""


class ShowRequest(ModelRequest):
    refused: ClassVar[Rules] = {"name": Renamed("model")}
    ignored = frozenset({"verbose"})


class RunRequest(ModelRequest):
    options: Options = Field(default_factory=Options)
    keep_alive: float | str | None = None
    """With `--models`, unload the model after it has been idle this long, such as `300` or `5m`."""

    @field_validator("keep_alive")
    @classmethod
    def _in_seconds(cls, value: float | str) -> float:
        return _seconds(value)

    @property
    def idle_timeout(self) -> float | None:
        return None if self.keep_alive is None else float(self.keep_alive)


class ReplyRequest(RunRequest):
    stream: bool = True
    format: Literal["", "json"] | FreeObject = ""
    """`json`, or a JSON schema."""
    think: bool | str | None = None
    """Whether the model reasons, or with what effort."""
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)

    refused = refusing(
        "a text that is too long for the context gets an error", truncate=(False,), shift=(False,)
    )


class CalledFunction(RequestModel):
    name: str
    arguments: FreeObject = Field(default_factory=dict)

    ignored = frozenset({"index"})


class PastCall(RequestModel):
    id: str | None = None
    function: CalledFunction

    ignored = frozenset({"type"})


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


class Message(RequestModel):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_lower)]
    content: str = ""
    thinking: str | None = None
    images: list[str] = Field(default_factory=list)
    """Each in base64."""
    tool_calls: list[PastCall] = Field(default_factory=list)
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatRequest(ReplyRequest):
    messages: list[Message] = Field(default_factory=list)
    """Without any, the model is only loaded, or with `keep_alive: 0` unloaded."""
    tools: list[ChatTool] | None = None


class GenerateRequest(ReplyRequest):
    prompt: str = ""
    """Without it, the model is only loaded, or with `keep_alive: 0` unloaded."""
    system: str = ""
    suffix: str = ""
    images: list[str] = Field(default_factory=list)
    raw: bool = False
    """Use no chat template."""
    context: list[TokenId] = Field(default_factory=list)
    """Of an earlier reply, to continue from."""

    refused: ClassVar[Rules] = {
        **refusing("use raw, or start the server with --chat-template", template=("",)),
        **refusing("this server makes no images", width=(0,), height=(0,), steps=(0,)),
    }


class EmbedRequest(RunRequest):
    input: str | list[str] = ""
    truncate: bool = True
    """Cut an input that is too long, in place of refusing it."""
    dimensions: int | None = None


class OldEmbedRequest(RunRequest):
    prompt: str = ""


class Timings(TypedDict, total=False):
    """Durations are in nanoseconds."""

    total_duration: int
    load_duration: int
    prompt_eval_count: int
    prompt_eval_duration: int
    eval_count: int
    eval_duration: int


class FunctionCall(TypedDict):
    index: int
    name: str
    arguments: FreeObject


class Call(TypedDict):
    id: str
    function: FunctionCall


class OllamaMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[Call]]


class OllamaReply(Timings):
    """A whole reply, or a line of a stream. A chat's has `message`, and any other `response`."""

    model: str
    created_at: str
    message: NotRequired[OllamaMessage]
    response: NotRequired[str]
    thinking: NotRequired[str]
    logprobs: NotRequired[list[TokenLogprob]]
    done: bool
    done_reason: NotRequired[Literal["stop", "length", "load", "unload"]]
    context: NotRequired[list[int]]


class Embedded(Timings):
    model: str
    embeddings: list[list[float] | str]


class OldEmbedded(TypedDict):
    embedding: list[float] | str


class Details(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class Tag(TypedDict):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: Details


class Tags(TypedDict):
    models: list[Tag]


class RunningModel(Tag):
    expires_at: str
    size_vram: int
    context_length: int


class RunningModels(TypedDict):
    models: list[RunningModel]


class Shown(TypedDict):
    modified_at: str
    template: str
    details: Details
    model_info: dict[str, object]
    capabilities: list[str]
