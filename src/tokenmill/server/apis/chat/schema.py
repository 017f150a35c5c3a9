"""The request and reply types of `/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NotRequired, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict

from tokenmill.config.screening import Renamed
from tokenmill.frontend.types.field_rules import CHAT_RULES, Rules
from tokenmill.server.apis.common.openai import ChoiceFields, Envelope, PromptLogprobs
from tokenmill.server.apis.common.sampling import TokenCount
from tokenmill.server.apis.common.wire import FreeObject, RequestModel, refusing


class TextPart(RequestModel):
    type: Literal["text", "input_text", "output_text"]
    text: str

    ignored = frozenset({"annotations", "cache_control", "citations", "logprobs", "parsed"})


class RefusalPart(RequestModel):
    type: Literal["refusal"]
    refusal: str


Detail = Literal["auto", "low", "high", "original"]


class ImageUrl(RequestModel):
    url: str
    """A data URL, or one that `--allowed-media-domains` or `--allowed-local-media-path` covers."""
    detail: Detail | None = None
    """`low` shrinks the image to fit 512 by 512 pixels. The others leave its size to the model."""

    ignored = frozenset({"format"})
    refused = refusing(
        "start the server with --mm-processor-kwargs", max_dynamic_patch=(), min_dynamic_patch=()
    )


class ImagePart(RequestModel):
    type: Literal["image_url", "input_image"]
    image_url: ImageUrl | str | None = None
    detail: Detail | None = None
    label: str | None = None
    """What errors call this image, in place of its position. The model never reads it."""

    ignored = frozenset({"cache_control", "uuid"})


def image_part(
    url: str | None, label: str | None = None, detail: Detail | None = None
) -> FreeObject:
    """For an API that is translated onto a chat, whose own positions `label` gives."""
    return {"type": "image_url", "image_url": url, "label": label, "detail": detail}


def _with_type(part: object) -> object:
    """vLLM lets an image leave its type out."""
    is_bare = isinstance(part, dict) and "image_url" in part and part.get("type") is None
    return {**part, "type": "image_url"} if isinstance(part, dict) and is_bare else part


_Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]
Content = str | list[Annotated[_Part, BeforeValidator(_with_type)]]


def text_of(content: str | Sequence[TextPart | RefusalPart]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text if isinstance(part, TextPart) else part.refusal for part in content)


class CalledFunction(RequestModel):
    name: str
    arguments: str | FreeObject = "{}"

    ignored = frozenset({"parsed_arguments"})


class PastToolCall(RequestModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    ignored = frozenset({"index"})


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    """Stands in for empty content."""

    refused: ClassVar[Rules] = {
        **refusing("send text", audio=()),
        **refusing("use tool_calls", function_call=()),
        **refusing("use the request's tools", tools=([],)),
    }
    ignored = frozenset({"annotations", "parsed"})

    def as_json(self) -> FreeObject:
        fields = super().as_json()
        if refusal := fields.pop("refusal", None):
            fields["content"] = fields.get("content") or refusal
        return fields


class Function(RequestModel):
    name: str
    description: str | None = None
    parameters: FreeObject | None = None
    """A JSON schema."""
    strict: bool | None = None
    """Enforce the schema under `tool_choice: auto` too."""


class ChatTool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


class _ToolChoice(RequestModel):
    # A choice is tried as each kind, so the other kind's field is not an unknown one.
    ignored = frozenset({"allowed_tools", "function"})


class NamedToolChoice(_ToolChoice):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice]


class AllowedToolsChoice(_ToolChoice):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ReasoningOptions(RequestModel):
    effort: str | None = None
    """Another spelling of `reasoning_effort`."""
    enabled: bool | None = None
    """Sets the chat template's `enable_thinking`."""

    refused: ClassVar[Rules] = {
        "reasoning_effort": Renamed("effort"),
        "enable": Renamed("enabled"),
        **refusing("use include_reasoning", exclude=(False,)),
        **refusing("use thinking_token_budget", max_tokens=()),
    }


def _only_objects(value: object) -> object:
    return value if isinstance(value, dict) else None


class ConversationFields(RequestModel):
    """What decides a chat's prompt."""

    messages: list[ChatMessage]
    tools: list[ChatTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice = "auto"
    documents: list[FreeObject] | None = None
    """For a chat template that takes documents."""
    add_generation_prompt: bool | None = None
    """True, unless `continue_final_message` is."""
    continue_final_message: bool = False
    add_special_tokens: bool = False
    """Add the tokenizer's special tokens to those that the template wrote."""
    chat_template_kwargs: FreeObject | None = None
    reasoning_effort: str | None = None
    """Handed to the chat template; `none` also sets its `enable_thinking` to false."""
    reasoning: Annotated[ReasoningOptions | None, BeforeValidator(_only_objects)] = None
    """SGLang's way to say the same. A value that is no object has no effect."""

    # A template is a program, and only the operator chooses what the server runs.
    refused = refusing("start the server with --chat-template", chat_template=())

    @model_validator(mode="after")
    def _spell_out_reasoning(self) -> Self:
        if self.reasoning is not None:
            self.reasoning_effort = self.reasoning_effort or self.reasoning.effort
            if self.reasoning.enabled is not None:
                switch: FreeObject = {"enable_thinking": self.reasoning.enabled}
                self.chat_template_kwargs = switch | (self.chat_template_kwargs or {})
        return self


class ChatRequest(ChoiceFields, ConversationFields):
    max_completion_tokens: TokenCount | None = None
    """An upper bound. By default the reply may run to the end of the context."""
    max_tokens: TokenCount | None = None
    """The older name of `max_completion_tokens`."""
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=-1)
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False
    """Add the rendered chat template to the reply, as `prompt_text`."""

    refused = CHAT_RULES

    @model_validator(mode="after")
    def _check_logprob_token_ids(self) -> Self:
        if self.logprob_token_ids and not self.logprobs:
            context = {"field": "logprob_token_ids"}
            raise PydanticCustomError("refused", "needs logprobs to be true", context)
        return self


FinishReason = Literal["stop", "length", "tool_calls"]


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class FunctionCall(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class ReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    token_ids: list[int] | None


class PromptFields(TypedDict, total=False):
    """A whole reply has them all, and so has the first chunk of a stream."""

    prompt_text: str | None
    prompt_token_ids: list[int] | None
    prompt_logprobs: PromptLogprobs | None


class ChatCompletion(Envelope, PromptFields):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ToolCallDelta(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class MessageDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[ToolCallDelta]


class ChunkChoice(TypedDict):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    token_ids: list[int] | None


class ChatChunk(Envelope, PromptFields):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
