"""The request and reply types of Anthropic's `/v1/messages`."""

from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from tokenmill.server.apis.chat.schema import TextPart
from tokenmill.server.apis.common.sampling import InlineJsonSchemaFormat, SamplingFields, TokenCount
from tokenmill.server.apis.common.wire import FreeObject, RequestModel, refusing

_Text = str | list[Annotated[TextPart, Field(discriminator="type")]]


class _Block(RequestModel):
    ignored = frozenset({"cache_control", "caller", "signature"})


class ThinkingBlock(_Block):
    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlock(_Block):
    """Only Anthropic's own models can read it, so it is left out of the prompt."""

    type: Literal["redacted_thinking"]

    ignored = _Block.ignored | {"data"}


class ToolUseBlock(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: FreeObject


class ToolResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Text = ""
    is_error: bool = False
    """The model then reads the content after `Error: `."""


Block = Annotated[
    TextPart | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class InputMessage(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class CustomTool(RequestModel):
    """Only the client's own tools: the server runs none."""

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: FreeObject
    strict: bool | None = None

    ignored = frozenset({"cache_control", "eager_input_streaming"})


class ToolMode(RequestModel):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class OneTool(RequestModel):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class Thinking(RequestModel):
    """Sets the chat template's `enable_thinking`. Only `max_tokens` bounds the reasoning."""

    type: Literal["enabled", "adaptive", "disabled"]

    ignored = frozenset({"budget_tokens", "display"})


class OutputConfig(RequestModel):
    format: InlineJsonSchemaFormat | None = None
    effort: str | None = None


class CountTokensRequest(RequestModel):
    model: str | None = None
    messages: list[InputMessage]
    """A last message of the assistant is continued."""
    system: _Text | None = None
    tools: list[CustomTool] | None = None
    tool_choice: Annotated[ToolMode | OneTool, Field(discriminator="type")] = ToolMode(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: InlineJsonSchemaFormat | None = None
    """The older place of `output_config.format`."""
    chat_template_kwargs: FreeObject | None = None

    refused = refusing(container=(), mcp_servers=([],))
    ignored = frozenset({"cache_control", "inference_geo", "metadata", "service_tier", "speed"})


class MessagesRequest(CountTokensRequest, SamplingFields):
    max_tokens: TokenCount
    stop_sequences: list[str] | None = None


class TextOutput(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingOutput(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseOutput(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: FreeObject


OutputBlock = TextOutput | ThinkingOutput | ToolUseOutput
StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class MessageUsage(TypedDict):
    """`input_tokens` are those of the prompt that the cache did not supply."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class Message(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[OutputBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class InputTokens(TypedDict):
    input_tokens: int
