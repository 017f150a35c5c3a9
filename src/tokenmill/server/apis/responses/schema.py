"""The request and reply types of `/v1/responses`."""

from typing import Annotated, Literal, NotRequired

from pydantic import Discriminator, Field, Tag
from typing_extensions import TypedDict

from tokenmill.server.apis.chat.schema import Content, Function
from tokenmill.server.apis.common.openai import ACCOUNT_FIELDS
from tokenmill.server.apis.common.sampling import (
    InlineJsonSchemaFormat,
    JsonObjectFormat,
    SamplingFields,
    TextFormat,
    TokenCount,
)
from tokenmill.server.apis.common.wire import FreeObject, RequestModel, refusing


class _Item(RequestModel):
    ignored = frozenset({"id", "parsed_arguments", "phase", "status"})


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningPart(RequestModel):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[ReasoningPart] | None = None
    summary: list[ReasoningPart] | None = None

    ignored = _Item.ignored | {"encrypted_content"}


def _item_type(item: object) -> str:
    kind = item.get("type") if isinstance(item, dict) else getattr(item, "type", None)
    return "message" if kind is None else str(kind)


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(_item_type),
]


class _IsFunction(RequestModel):
    type: Literal["function"]


class FunctionTool(Function, _IsFunction):
    """Only functions: the server runs no tool of its own."""


class AllowedFunctions(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


class TextOptions(RequestModel):
    format: Annotated[
        TextFormat | JsonObjectFormat | InlineJsonSchemaFormat, Field(discriminator="type")
    ] = TextFormat(type="text")

    refused = refusing(verbosity=("medium",))


class ReasoningOptions(RequestModel):
    """The reasoning comes back in full, and never as a summary."""

    effort: str | None = None

    refused = refusing(summary=("auto",), generate_summary=("auto",))


class ResponsesRequest(SamplingFields):
    input: str | list[InputItem]
    """The whole conversation: the server stores nothing."""
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: list[FunctionTool] = Field(default_factory=list)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[FunctionTool | AllowedFunctions, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    metadata: dict[str, str] = Field(default_factory=dict)
    """Handed back in the reply."""
    chat_template_kwargs: FreeObject | None = None

    refused = refusing(
        background=(False,),
        context_management=([],),
        conversation=(),
        include=([], ["reasoning.encrypted_content"]),
        moderation=(),
        previous_response_id=(),
        prompt=(),
        store=(False,),
        top_logprobs=(0,),
        truncation=("disabled",),
    )
    ignored = ACCOUNT_FIELDS | {"max_tool_calls", "stream_options"}


Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[object]
    logprobs: list[object]


class OutputMessage(TypedDict):
    type: Literal["message"]
    id: str
    status: Status
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(TypedDict):
    type: Literal["reasoning"]
    id: str
    status: Status
    summary: list[object]
    content: list[ReasoningText]


class OutputCall(TypedDict):
    type: Literal["function_call"]
    id: str
    status: Status
    call_id: str
    name: str
    arguments: str


OutputItem = OutputMessage | OutputReasoning | OutputCall


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class ResponseError(TypedDict):
    code: Literal["invalid_prompt", "server_error"]
    message: str


class ResponseObject(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status | Literal["failed"]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: NotRequired[ResponseUsage]
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    temperature: float
    top_p: float
    tool_choice: str | FreeObject
    tools: list[FreeObject]
