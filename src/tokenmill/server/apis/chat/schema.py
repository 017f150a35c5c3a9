"""The request and reply types of `/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NotRequired, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict

from tokenmill.config.screening import Renamed
from tokenmill.frontend.types.field_rules import CHAT_RULES, Rules
from tokenmill.server.apis.common.openai import (
    ChoiceFields,
    Envelope,
    PromptLogprobs,
    WeightVersions,
)
from tokenmill.server.apis.common.sampling import TokenCount
from tokenmill.server.apis.common.wire import FreeObject, RequestModel, refusing


class TextPart(RequestModel):
    type: Literal["text", "input_text", "output_text"]
    """The three are read alike."""
    text: str
    """What the model reads."""

    ignored = frozenset({"annotations", "cache_control", "citations", "logprobs", "parsed"})


class RefusalPart(RequestModel):
    type: Literal["refusal"]
    refusal: str
    """An earlier refusal of the assistant, which the model reads as text."""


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
    """The two are read alike."""
    image_url: ImageUrl | str | None = None
    """The image's URL, alone or in an object."""
    detail: Detail | None = None
    """The same as `image_url.detail`."""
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
    """The function that was called."""
    arguments: str | FreeObject = "{}"
    """A JSON object, or its text."""

    ignored = frozenset({"parsed_arguments"})


class PastToolCall(RequestModel):
    id: str | None = None
    """What the tool's message gives as `tool_call_id`."""
    type: Literal["function"] = "function"
    function: CalledFunction
    """The call."""

    ignored = frozenset({"index"})


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    """Who speaks. `developer` is read as `system` by a template that lacks it."""
    content: Content | None = None
    """Text, or a list of parts."""
    name: str | None = None
    """The speaker's or the tool's name, for a template that shows it."""
    reasoning: str | None = None
    """The assistant's earlier reasoning. The template decides whether the model sees it."""
    reasoning_content: str | None = None
    """Another name of `reasoning`."""
    tool_calls: list[PastToolCall] | None = None
    """The calls that the assistant made in this turn."""
    tool_call_id: str | None = None
    """In a tool's message, the call that it answers."""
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
    """What the model calls it by."""
    description: str | None = None
    """Tells the model what it does."""
    parameters: FreeObject | None = None
    """A JSON schema."""
    strict: bool | None = None
    """Enforce the schema under `tool_choice: auto` too."""


class ChatTool(RequestModel):
    type: Literal["function"] = "function"
    function: Function
    """Its name and parameters."""


class _ToolChoice(RequestModel):
    # A choice is tried as each kind, so the other kind's field is not an unknown one.
    ignored = frozenset({"allowed_tools", "function"})


class NamedToolChoice(_ToolChoice):
    type: Literal["function"] = "function"
    function: Function
    """Only its `name` is read."""


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"]
    """With `required`, the model must call one."""
    tools: list[NamedToolChoice]
    """The model sees all of the request's tools, but can call only these."""


class AllowedToolsChoice(_ToolChoice):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools
    """Which tools, and whether one must be called."""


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
    """The conversation so far, oldest first."""
    tools: list[ChatTool] | None = None
    """Functions that the model may call, and the client runs."""
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice = "auto"
    """Whether the model may or must call a tool, or which. `required` and a name are enforced."""
    documents: list[FreeObject] | None = None
    """For a chat template that takes documents."""
    add_generation_prompt: bool | None = None
    """True, unless `continue_final_message` is."""
    continue_final_message: bool = False
    """Go on with the last message, in place of starting a new one."""
    add_special_tokens: bool = False
    """Add the tokenizer's special tokens to those that the template wrote."""
    chat_template_kwargs: FreeObject | None = None
    """Further variables for the chat template, such as `enable_thinking`."""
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
    """Score each generated token."""
    top_logprobs: int = Field(0, ge=-1)
    """With `logprobs`, also list this many of the likeliest tokens at each position; -1 lists all.
    `--max-logprobs` bounds it."""
    parallel_tool_calls: bool = True
    """If false, the reply has at most one call."""
    include_reasoning: bool = True
    """If false, the reply leaves out the model's reasoning."""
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
    """Its text. Part of a character is written as U+FFFD; see `bytes`."""
    logprob: float
    """The natural logarithm of its probability. -9999 stands for a probability of zero."""
    bytes: list[int]
    """Its exact bytes, in UTF-8."""


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]
    """The likeliest tokens at its position, best first."""


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    """One for each generated token, with those of reasoning, tool calls and the reply's end."""
    refusal: None
    """Always null."""


class FunctionCall(TypedDict):
    name: NotRequired[str]
    """The function to call. A stream has it in the call's first chunk."""
    arguments: str
    """As JSON text, or in a stream its next piece."""


class ToolCall(TypedDict):
    id: str
    """Give it as `tool_call_id` with the result."""
    type: Literal["function"]
    function: FunctionCall
    """What to call, and with what."""


class ReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    """The answer, without reasoning and tool calls."""
    refusal: None
    """Always null."""
    reasoning: str | None
    """What the model thought before it answered, if anything."""
    reasoning_content: str | None
    """The same as `reasoning`."""
    tool_calls: NotRequired[list[ToolCall]]
    """The calls that the client should run."""


class ChatChoice(WeightVersions):
    index: int
    """Which of the `n` choices this is."""
    message: ReplyMessage
    """The reply."""
    logprobs: ChatLogprobs | None
    """The tokens' scores, if `logprobs` was asked for."""
    finish_reason: FinishReason | None
    """`length` at the limit of tokens or the end of the context."""
    stop_reason: int | str | None
    """The stop string or the one of `stop_token_ids` that ended the reply, if any."""
    token_ids: list[int] | None
    """The generated tokens, with `return_token_ids`."""


class PromptFields(TypedDict, total=False):
    """A whole reply has them all, and so has the first chunk of a stream."""

    prompt_text: str | None
    """The rendered chat template, with `return_prompt_text`."""
    prompt_token_ids: list[int] | None
    """Its tokens, with `return_token_ids`."""
    prompt_logprobs: PromptLogprobs | None
    """If asked for: for each token of the prompt but the first, itself and the likeliest, by id."""


class ChatCompletion(Envelope, PromptFields):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    """The `n` replies."""


class ToolCallDelta(TypedDict):
    index: int
    """Which of the reply's calls this continues."""
    id: NotRequired[str]
    """In the call's first chunk. Give it as `tool_call_id` with the result."""
    type: NotRequired[Literal["function"]]
    function: FunctionCall
    """What to call, and with what."""


class MessageDelta(TypedDict, total=False):
    role: Literal["assistant"]
    """In a choice's first chunk."""
    content: str
    """The next piece of the answer."""
    reasoning: str | None
    """The next piece of the reasoning."""
    reasoning_content: str | None
    """The same as `reasoning`."""
    tool_calls: list[ToolCallDelta]
    """The start of a call, or the next piece of its arguments."""


class ChunkChoice(WeightVersions):
    index: int
    """Which of the `n` choices this is."""
    delta: MessageDelta
    """What to add to the reply."""
    logprobs: ChatLogprobs | None
    """The tokens' scores, if `logprobs` was asked for."""
    finish_reason: FinishReason | None
    """Null until the choice's last chunk."""
    stop_reason: int | str | None
    """The stop string or the one of `stop_token_ids` that ended the reply, if any."""
    token_ids: list[int] | None
    """The generated tokens, with `return_token_ids`."""


class ChatChunk(Envelope, PromptFields):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    """One choice's news. Empty in the last chunk under `stream_options.include_usage`."""
