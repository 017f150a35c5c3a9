"""The request and reply types of Anthropic's `/v1/messages`."""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field, Tag
from typing_extensions import TypedDict

from tokenmill.frontend.types.field_rules import Rules
from tokenmill.server.apis.chat.schema import TextPart
from tokenmill.server.apis.chat.translation import HostedTool, by_type
from tokenmill.server.apis.common.sampling import InlineJsonSchemaFormat, SamplingFields, TokenCount
from tokenmill.server.apis.common.wire import FreeObject, RequestModel, refusing

_Text = str | list[Annotated[TextPart, Field(discriminator="type")]]


class _Block(RequestModel):
    ignored = frozenset({"cache_control", "caller", "citations"})


class ClientTool(RequestModel):
    """A tool that the client runs."""

    type: Literal["custom"] = "custom"
    name: str
    """What the model calls it by."""
    description: str | None = None
    """Tells the model what it does."""
    input_schema: FreeObject
    """The JSON schema of its arguments."""
    input_examples: list[FreeObject] | None = None
    """Shown after the description."""
    strict: bool | None = None
    """Enforce the schema under `tool_choice: auto` too."""
    defer_loading: bool = False
    """Hide the tool until a `tool_reference` names it."""

    refused = refusing("only the model itself calls tools here", allowed_callers=(["direct"],))
    ignored = frozenset({"cache_control", "eager_input_streaming"})


MessagesTool = Annotated[
    Annotated[ClientTool, Tag("custom")] | Annotated[HostedTool, Tag("hosted")],
    by_type("custom"),
]


class ThinkingBlock(_Block):
    type: Literal["thinking"]
    thinking: str
    """The assistant's earlier reasoning. The template decides whether the model sees it."""
    signature: str = ""
    """Holds the text, if `thinking.display` was `omitted`."""


class RedactedThinkingBlock(_Block):
    """Only Anthropic's own models can read it, so it is left out of the prompt."""

    type: Literal["redacted_thinking"]

    ignored = _Block.ignored | {"data"}


class ImageSource(RequestModel):
    type: str
    """`base64` or `url`."""
    data: str = ""
    """The image file in base64, for that type."""
    url: str | None = None
    """For that type: one that `--allowed-media-domains` or `--allowed-local-media-path` covers."""

    ignored = frozenset({"file_id", "media_type"})


class ImageBlock(_Block):
    """Beside a tool's result, a model that takes no images reads a note that it was left out."""

    type: Literal["image"]
    source: ImageSource | None = None
    """Holds the image, or tells where it is."""

    def url(self) -> str | None:
        if self.source and self.source.type == "base64":
            return f"data:;base64,{self.source.data}"
        return self.source.url if self.source else None


class DocumentSource(RequestModel):
    type: str
    """`text` and `content` are read."""
    data: str = ""
    """The text of a `text` source."""
    content: str | list[Annotated[TextPart | ImageBlock, Field(discriminator="type")]] = ""
    """The text or the blocks of a `content` source."""

    ignored = frozenset({"file_id", "media_type", "url"})


class DocumentBlock(_Block):
    """The model reads a `text` or `content` source. Any other is a 400, or beside a tool's
    result a note that it was left out."""

    type: Literal["document"]
    source: DocumentSource
    """Holds the document."""
    title: str | None = None
    """Shown before it."""
    context: str | None = None
    """A note about it, which is shown too."""


class SearchResultBlock(_Block):
    type: Literal["search_result"]
    title: str
    """Shown before the content."""
    source: str
    """Where it is from, such as a URL. It is only shown."""
    content: _Text
    """What was found."""


class ToolReferenceBlock(_Block):
    """The model reads the tool's definition in this place, and can call it from here on."""

    type: Literal["tool_reference"]
    tool_name: str = Field(validation_alias=AliasChoices("tool_name", "name"))
    """One of the request's tools."""

    ignored = _Block.ignored | {"name"}


class ToolDefinition(RequestModel):
    type: Literal["tool_definition"]
    definition: ClientTool
    """A tool that the request's `tools` need not have."""


class ToolChangeBlock(_Block):
    type: Literal["tool_addition", "tool_removal"]
    """Whether the tool can be called from here on, or no longer."""
    tool: Annotated[ToolReferenceBlock | ToolDefinition, Field(discriminator="type")]
    """By its name, or in full."""


class ToolUseBlock(_Block):
    type: Literal["tool_use"]
    id: str
    """What its result gives as `tool_use_id`."""
    name: str
    """The tool that was called."""
    input: FreeObject
    """The call's arguments."""


ContentBlock = TextPart | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    """The call that it answers."""
    content: str | list[Annotated[ContentBlock, Field(discriminator="type")]] = ""
    """What the tool returned."""
    is_error: bool = False
    """The model then reads the content after `Error: `."""


Block = Annotated[
    ContentBlock
    | ThinkingBlock
    | RedactedThinkingBlock
    | ToolUseBlock
    | ToolResultBlock
    | ToolChangeBlock,
    Field(discriminator="type"),
]


class Effort(RequestModel):
    effort: str | None = None
    """Handed to the chat template as `reasoning_effort`."""


class InputMessage(RequestModel):
    role: Literal["user", "assistant", "system"]
    """Who speaks. Tools' results come in a message of the user."""
    content: str | list[Block] = Field(default_factory=list)
    """Text, or a list of blocks."""
    clear_at: Literal["next_user_message", "never"] = "never"
    """Of a system message: whether a later message of the user hides its text."""
    output_config: Effort = Field(default_factory=Effort)
    """Of a system message: the effort from here on."""


class ToolMode(RequestModel):
    type: Literal["auto", "any", "none"]
    """The model may call a tool, must call one, or must not."""
    disable_parallel_tool_use: bool = False
    """If true, the reply has at most one call."""


class OneTool(RequestModel):
    type: Literal["tool"]
    name: str
    """The tool that the model must call."""
    disable_parallel_tool_use: bool = False
    """If true, the reply has at most one call."""


class Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    """The first two set the chat template's `enable_thinking` to true, the others to false."""
    budget_tokens: TokenCount | None = None
    """After this many tokens the reasoning is closed, and the answer begins."""
    display: str | None = None
    """With `omitted`, a thinking block's text is only in its `signature`."""

    ignored = frozenset({"block_binding"})


class OutputConfig(Effort):
    format: InlineJsonSchemaFormat | None = None
    """A JSON schema for the reply, which is enforced."""

    refused = refusing("use max_tokens", task_budget=())


class KeptThinking(RequestModel):
    type: Literal["all", "thinking_turns"]
    """Keep all reasoning, or that of the last `value` turns."""
    value: int = Field(1, ge=1)
    """How many of the assistant's turns keep their reasoning."""


class ClearThinking(RequestModel):
    """Keeps the reasoning of earlier turns from the chat template."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptThinking = KeptThinking(type="thinking_turns", value=1)
    """Which turns keep theirs. By default, the last."""


class ContextManagement(RequestModel):
    edits: list[ClearThinking] = Field(default_factory=list)
    """Any other kind gets a 400."""


class CountTokensRequest(RequestModel):
    model: str | None = None
    """By default, the model that is served."""
    messages: list[InputMessage]
    """A last message of the assistant is continued."""
    system: _Text | None = None
    """Claude Code's billing header is dropped from it."""
    tools: list[MessagesTool] = Field(default_factory=list)
    """Tools that the client runs. Hosted ones are left out."""
    tool_choice: Annotated[ToolMode | OneTool, Field(discriminator="type")] = ToolMode(type="auto")
    """`any` and `tool` are enforced."""
    thinking: Thinking | None = None
    """Switches the model's reasoning, and bounds it."""
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    """The effort, and a JSON schema for the reply."""
    output_format: InlineJsonSchemaFormat | None = None
    """The older place of `output_config.format`."""
    context_management: ContextManagement = Field(default_factory=ContextManagement)
    """Drops the reasoning of earlier turns."""
    chat_template_kwargs: FreeObject | None = None
    """Further variables for the chat template."""

    refused: ClassVar[Rules] = {
        **refusing("ask for a summary in a message", compaction=()),
        **refusing("define tools that the client runs", container=(), mcp_servers=([],)),
        **refusing("send the whole conversation", resumption=({"type": "disabled"},), thread=()),
    }
    ignored = frozenset(
        {
            "cache_control",
            "diagnostics",
            "fallbacks",
            "inference_geo",
            "metadata",
            "service_tier",
            "speed",
        }
    )


class MessagesRequest(CountTokensRequest, SamplingFields):
    max_tokens: TokenCount
    """An upper bound, thinking included."""
    stop_sequences: list[str] | None = None
    """The reply ends before the first of these."""


class TextOutput(TypedDict):
    type: Literal["text"]
    text: str
    """The answer."""


class ThinkingOutput(TypedDict):
    type: Literal["thinking"]
    thinking: str
    """The model's reasoning. Empty if `thinking.display` was `omitted`."""
    signature: str
    """Send it back with the block. It holds the text if that was omitted."""


class ToolUseOutput(TypedDict):
    type: Literal["tool_use"]
    id: str
    """Give it as `tool_use_id` with the result."""
    name: str
    """The tool to call."""
    input: FreeObject
    """The call's arguments."""


OutputBlock = TextOutput | ThinkingOutput | ToolUseOutput
StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class MessageUsage(TypedDict):
    """`input_tokens` are those of the prompt that the cache did not supply."""

    input_tokens: int
    """Of the prompt, less those from the prefix cache."""
    cache_read_input_tokens: int
    """Of the prompt, from the prefix cache."""
    cache_creation_input_tokens: int
    """Always 0, since every prompt is cached unasked."""
    output_tokens: int
    """Generated, with any reasoning."""


class Message(TypedDict):
    id: str
    """Names this reply."""
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    """The model or adapter that answered."""
    content: list[OutputBlock]
    """Reasoning, text and tool calls, in the order that they were generated."""
    stop_reason: StopReason | None
    """Why the reply ended. Null in `message_start`."""
    stop_sequence: str | None
    """The one of `stop_sequences` that ended it, if any."""
    usage: MessageUsage
    """Token counts."""


class InputTokens(TypedDict):
    input_tokens: int
    """The length of the prompt."""
