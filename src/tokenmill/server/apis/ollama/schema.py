"""The request and reply types of Ollama's API."""

import math
import re
from typing import Annotated, ClassVar, Literal, NotRequired

from pydantic import BeforeValidator, Field, StrictFloat, field_validator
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
    """0 is greedy. An option that is absent takes the server's default."""
    top_k: int | None = None
    """Keep only this many of the likeliest tokens; 0 keeps all."""
    top_p: float | None = None
    """Keep the fewest likeliest tokens whose probabilities add up to this."""
    min_p: float | None = None
    """Drop the tokens whose probability is under this share of the likeliest one's."""
    seed: int | None = None
    """The same seed and request give the same reply."""
    stop: list[str] | None = None
    """The reply ends before the first of these texts."""
    repeat_penalty: float | None = None
    """Above 1, it makes the tokens of the prompt and the reply less likely to come again."""
    repeat_last_n: int | None = None
    """Penalties see the whole text (-1), or are off (0). A window is refused with a penalty."""
    presence_penalty: float | None = None
    """Taken off the logit of each token that the reply has."""
    frequency_penalty: float | None = None
    """Taken off a token's logit for each time that the reply has it."""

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
    """How to sample. Ollama's options for loading a model have no effect."""
    keep_alive: StrictFloat | str | None = None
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
    """Send the reply in pieces, as lines of JSON."""
    format: Literal["", "json"] | FreeObject = ""
    """`json`, or a JSON schema."""
    think: bool | str | None = None
    """Whether the model reasons, or with what effort."""
    logprobs: bool = False
    """Score each generated token."""
    top_logprobs: int = Field(0, ge=0)
    """With `logprobs`, also list this many of the likeliest tokens at each position."""

    refused = refusing(
        "a text that is too long for the context gets an error", truncate=(False,), shift=(False,)
    )


class CalledFunction(RequestModel):
    name: str
    """The function that was called."""
    arguments: FreeObject = Field(default_factory=dict)
    """Those of the call."""

    ignored = frozenset({"index"})


class PastCall(RequestModel):
    id: str | None = None
    """What the tool's message gives as `tool_call_id`."""
    function: CalledFunction
    """The call."""

    ignored = frozenset({"type"})


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


class OllamaInputMessage(RequestModel):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_lower)]
    """Who speaks."""
    content: str = ""
    """The text."""
    thinking: str | None = None
    """The assistant's earlier reasoning. The template decides whether the model sees it."""
    images: list[str] = Field(default_factory=list)
    """Each in base64."""
    tool_calls: list[PastCall] = Field(default_factory=list)
    """The calls that the assistant made in this turn."""
    tool_name: str | None = None
    """In a tool's message, the tool."""
    tool_call_id: str | None = None
    """In a tool's message, the call that it answers."""


class OllamaChatRequest(ReplyRequest):
    messages: list[OllamaInputMessage] = Field(default_factory=list)
    """Without any, the model is only loaded, or with `keep_alive: 0` unloaded."""
    tools: list[ChatTool] | None = None
    """Functions that the model may call, and the client runs."""


class GenerateRequest(ReplyRequest):
    prompt: str = ""
    """Without it, the model is only loaded, or with `keep_alive: 0` unloaded."""
    system: str = ""
    """A system message."""
    suffix: str = ""
    """The text after the reply, for a model with fill-in-the-middle tokens."""
    images: list[str] = Field(default_factory=list)
    """Each in base64."""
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
    """A text, or a list of texts."""
    truncate: bool = True
    """Cut an input that is too long, in place of refusing it."""
    dimensions: int | None = None
    """Keep only the first numbers of each embedding, before it is normalized."""


class OldEmbedRequest(RunRequest):
    prompt: str = ""
    """The text to embed."""


class Timings(TypedDict, total=False):
    """Durations are in nanoseconds."""

    total_duration: int
    """Of the whole request, in nanoseconds."""
    load_duration: int
    """Spent waiting for the model to load, in nanoseconds."""
    prompt_eval_count: int
    """The tokens of the prompt."""
    prompt_eval_duration: int
    """Until the first token, in nanoseconds."""
    eval_count: int
    """The generated tokens."""
    eval_duration: int
    """From the first token to the last, in nanoseconds."""


class FunctionCall(TypedDict):
    index: int
    """Which of the reply's calls this is."""
    name: str
    """The function to call."""
    arguments: FreeObject
    """Those of the call."""


class Call(TypedDict):
    id: str
    """Give it as `tool_call_id` with the result."""
    function: FunctionCall
    """What to call, and with what."""


class OllamaMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    """The answer, or in a stream its next piece."""
    thinking: NotRequired[str]
    """The model's reasoning, or its next piece."""
    tool_calls: NotRequired[list[Call]]
    """The calls that the client should run."""


class OllamaReply(Timings):
    """A whole reply, or a line of a stream. A chat's has `message`, and any other `response`."""

    model: str
    """The model that answered."""
    created_at: str
    """When this was written, in RFC 3339."""
    message: NotRequired[OllamaMessage]
    """The reply to a chat."""
    response: NotRequired[str]
    """The reply to a prompt, or in a stream its next piece."""
    thinking: NotRequired[str]
    """The reasoning before `response`, or its next piece."""
    logprobs: NotRequired[list[TokenLogprob]]
    """The tokens' scores, if they were asked for."""
    done: bool
    """True in a whole reply, and in a stream's last line, which has the counts and durations."""
    done_reason: NotRequired[Literal["stop", "length", "load", "unload"]]
    """Why it ended. `load` and `unload` answer a request with nothing to generate."""
    context: NotRequired[list[int]]
    """The tokens of the prompt and the reply. Give them as `context` to go on."""


class Embedded(Timings):
    model: str
    """The model that answered."""
    embeddings: list[list[float] | str]
    """One for each input, in their order."""


class OldEmbedded(TypedDict):
    embedding: list[float] | str
    """The vector."""


class Details(TypedDict):
    parent_model: str
    """Always empty."""
    format: str
    """`gguf` or `safetensors`."""
    family: str
    """The config's `model_type`."""
    families: list[str]
    """The same, as a list."""
    parameter_size: str
    """Such as `3.1B`."""
    quantization_level: str
    """The model's `quantization` option, if it has one."""


class Tag(TypedDict):
    name: str
    """The name that requests give as `model`."""
    model: str
    """The same."""
    modified_at: str
    """When the server started, in RFC 3339."""
    size: int
    """In bytes: of the stored weights, or in `/api/ps` of the model's memory."""
    digest: str
    """A hash of the model's first name, source, revision and quantization, not of its weights."""
    details: Details
    """Its format, family and size."""


class Tags(TypedDict):
    models: list[Tag]
    """Every served name of every model, and every adapter."""


class RunningModel(Tag):
    expires_at: str
    """When it will be unloaded if it stays idle, in RFC 3339."""
    size_vram: int
    """`size` on an accelerator, and 0 on a CPU."""
    context_length: int
    """In tokens of prompt and reply."""


class RunningModels(TypedDict):
    models: list[RunningModel]
    """Those that are loaded."""


class Shown(TypedDict):
    modified_at: str
    """When the server started, in RFC 3339."""
    template: str
    """The chat template, in Jinja. Empty until the model has been loaded."""
    details: Details
    """Its format, family and size."""
    model_info: dict[str, object]
    """Its shape, under GGUF's keys."""
    capabilities: list[str]
    """Such as `completion`, `embedding`, `tools`, `thinking` and `vision`."""
