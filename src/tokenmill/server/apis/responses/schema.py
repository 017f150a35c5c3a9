"""The request and reply types of `/v1/responses`."""

from typing import Annotated, ClassVar, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from tokenmill.frontend.types.field_rules import CHAT_RULES, Rules
from tokenmill.server.apis.common.openai import ACCOUNT_FIELDS
from tokenmill.server.apis.common.sampling import (
    InlineJsonSchemaFormat,
    JsonObjectFormat,
    SamplingFields,
    TextFormat,
    TokenCount,
)
from tokenmill.server.apis.common.wire import FreeObject, RequestModel, refusing
from tokenmill.server.apis.responses.items import InputItem
from tokenmill.server.apis.responses.tools import ResponsesTool, ToolChoice

Summary = Literal["auto", "concise", "detailed"]


class TextOptions(RequestModel):
    format: Annotated[
        TextFormat | JsonObjectFormat | InlineJsonSchemaFormat, Field(discriminator="type")
    ] = TextFormat(type="text")
    """The form of the reply, which is enforced."""

    refused: ClassVar[Rules] = {"verbosity": CHAT_RULES["verbosity"]}


class ReasoningOptions(RequestModel):
    effort: str | None = None
    """Handed to the chat template; `none` also sets its `enable_thinking` to false."""
    summary: Summary | None = None
    """With any value, the whole reasoning comes back as the summary too."""
    generate_summary: Summary | None = None
    """The older name of `summary`."""
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    """`current_turn` keeps earlier turns' reasoning from the template, which otherwise decides."""

    refused = refusing("use effort", experimental=({},), mode=("standard",))


class PromptCacheOptions(RequestModel):
    """They change nothing, since every prompt is cached."""

    refused = refusing("set max_output_tokens to 0", prewarm=(False,))
    ignored = frozenset({"comparison_response_id", "mode", "ttl"})


class InputTokensRequest(RequestModel):
    """What decides a response's prompt."""

    model: str | None = None
    """By default, the model that is served."""
    input: str | list[InputItem] = Field(default_factory=list)
    """A message of the user, or the items of a conversation."""
    previous_response_id: str | None = None
    """A stored response, whose input and output then come before `input`."""
    instructions: str | None = None
    """A system message. It is not carried over from the previous response."""
    tools: list[ResponsesTool] = Field(default_factory=list)
    """Tools that the client runs. Hosted ones are left out."""
    tool_choice: ToolChoice = "auto"
    """`required` and a named tool are enforced."""
    parallel_tool_calls: bool = True
    """If false, the reply has at most one call."""
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    chat_template_kwargs: FreeObject | None = None
    """Further variables for the chat template."""

    refused: ClassVar[Rules] = {
        **refusing("use previous_response_id", conversation=()),
        **refusing("use instructions", personality=(), prompt=()),
        **refusing(
            "shorten the input yourself", context_management=([],), truncation=("disabled",)
        ),
    }


class ResponsesRequest(InputTokensRequest, SamplingFields):
    max_output_tokens: TokenCount | None = None
    """An upper bound, reasoning included. By default the reply may fill the context."""
    store: bool = True
    """Keep the response in the server's memory, to be retrieved or continued."""
    metadata: dict[str, str] = Field(default_factory=dict)
    """Handed back in the reply."""
    include: list[
        Literal[
            "code_interpreter_call.outputs",
            "computer_call_output.output.image_url",
            "file_search_call.results",
            "message.input_image.image_url",
            "reasoning.encrypted_content",
            "web_search_call.action.sources",
            "web_search_call.results",
        ]
    ] = Field(default_factory=list)
    """These add nothing: reasoning comes as plain text, and the other items never occur."""
    include_reasoning: bool = True
    """If false, the reply has no reasoning items."""
    prompt_cache_options: PromptCacheOptions | None = None

    refused: ClassVar[Rules] = {
        "moderation": CHAT_RULES["moderation"],
        **refusing("wait for the reply, or stream it", background=(False,)),
        **refusing("use /v1/chat/completions", top_logprobs=(0,)),
        **refusing(
            "use the items of input and output",
            enable_response_messages=(False,),
            previous_input_messages=([],),
        ),
    }
    ignored = ACCOUNT_FIELDS | {"client_metadata", "max_tool_calls", "stream_options"}


class RetrievalQuery(RequestModel):
    refused = refusing("retrieve the whole response", starting_after=(), stream=("false",))
    ignored = frozenset({"include", "include[]", "include_obfuscation"})


class ItemsQuery(RequestModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    ignored = frozenset({"include", "include[]"})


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


class SummaryText(TypedDict):
    type: Literal["summary_text"]
    text: str


class OutputReasoning(TypedDict):
    type: Literal["reasoning"]
    id: str
    status: Status
    summary: list[SummaryText]
    content: list[ReasoningText]


class OutputCall(TypedDict):
    type: Literal["function_call"]
    id: str
    status: Status
    call_id: str
    name: str
    namespace: NotRequired[str]
    arguments: str


class OutputCustomCall(TypedDict):
    type: Literal["custom_tool_call"]
    id: str
    status: Status
    call_id: str
    name: str
    namespace: NotRequired[str]
    input: str


class OutputSearchCall(TypedDict):
    type: Literal["tool_search_call"]
    id: str
    status: Status
    call_id: str
    execution: Literal["client"]
    arguments: FreeObject


OutputItem = OutputMessage | OutputReasoning | OutputCall | OutputCustomCall | OutputSearchCall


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
    previous_response_id: str | None
    temperature: float
    top_p: float
    tool_choice: str | FreeObject
    tools: list[FreeObject]


class ItemList(TypedDict):
    object: Literal["list"]
    data: list[FreeObject]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class ResponseInputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int
