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
    """The form of the reply."""
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    """The effort, and what becomes of the reasoning."""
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
    """Accepted, with no effect."""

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
    """The answer."""
    annotations: list[object]
    """Always empty."""
    logprobs: list[object]
    """Always empty. `/v1/chat/completions` has logprobs."""


class OutputMessage(TypedDict):
    type: Literal["message"]
    id: str
    """Names the item, also for an `item_reference`."""
    status: Status
    """`incomplete` if the reply was cut within it."""
    role: Literal["assistant"]
    content: list[OutputText]
    """The text."""


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str
    """The model's reasoning, in full."""


class SummaryText(TypedDict):
    type: Literal["summary_text"]
    text: str
    """The same as the reasoning's own text."""


class OutputReasoning(TypedDict):
    type: Literal["reasoning"]
    id: str
    """Names the item, also for an `item_reference`."""
    status: Status
    """`incomplete` if the reply was cut within it."""
    summary: list[SummaryText]
    """Empty, unless the request had `reasoning.summary`."""
    content: list[ReasoningText]
    """The reasoning."""


class OutputCall(TypedDict):
    type: Literal["function_call"]
    id: str
    """Names the item, also for an `item_reference`."""
    status: Status
    """`incomplete` if the reply was cut within it."""
    call_id: str
    """Give it as `call_id` with the output."""
    name: str
    """The tool to call."""
    namespace: NotRequired[str]
    """The namespace that the tool is in, if any."""
    arguments: str
    """A JSON object, as text."""


class OutputCustomCall(TypedDict):
    type: Literal["custom_tool_call"]
    id: str
    """Names the item, also for an `item_reference`."""
    status: Status
    """`incomplete` if the reply was cut within it."""
    call_id: str
    """Give it as `call_id` with the output."""
    name: str
    """The tool to call."""
    namespace: NotRequired[str]
    """The namespace that the tool is in, if any."""
    input: str
    """The text for the tool."""


class OutputSearchCall(TypedDict):
    type: Literal["tool_search_call"]
    id: str
    """Names the item, also for an `item_reference`."""
    status: Status
    """`incomplete` if the reply was cut within it."""
    call_id: str
    """Give it as `call_id` with the output."""
    execution: Literal["client"]
    arguments: FreeObject
    """Of the search."""


OutputItem = OutputMessage | OutputReasoning | OutputCall | OutputCustomCall | OutputSearchCall


class InputTokensDetails(TypedDict):
    cached_tokens: int
    """Those that came from the prefix cache."""
    cache_write_tokens: int
    """Always 0, since every prompt is cached unasked."""


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int
    """Those of the reasoning."""


class ResponseUsage(TypedDict):
    input_tokens: int
    """In the prompt, cached ones included."""
    input_tokens_details: InputTokensDetails
    """How much of the prompt was cached."""
    output_tokens: int
    """Generated, with any reasoning."""
    output_tokens_details: OutputTokensDetails
    """How much of that was reasoning."""
    total_tokens: int
    """The sum of input and output."""


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class ResponseError(TypedDict):
    code: Literal["invalid_prompt", "server_error"]
    """Whether the request or the server was at fault."""
    message: str
    """The cause."""


class ResponseObject(TypedDict):
    id: str
    """For `previous_response_id`, and to retrieve or delete it."""
    object: Literal["response"]
    created_at: int
    """When the request arrived, in seconds since 1970."""
    model: str
    """The model or adapter that answered."""
    status: Status | Literal["failed"]
    """`incomplete` if it was cut at the limit of tokens or the end of the context."""
    error: ResponseError | None
    """Why it failed, if it did."""
    incomplete_details: IncompleteDetails | None
    """Why it is incomplete, if it is."""
    output: list[OutputItem]
    """Reasoning, messages and tool calls, in the order that they were generated."""
    usage: NotRequired[ResponseUsage]
    """Token counts, once it has ended."""
    instructions: str | None
    """As in the request."""
    max_output_tokens: int | None
    """As in the request."""
    metadata: dict[str, str]
    """As in the request."""
    parallel_tool_calls: bool
    """As in the request."""
    previous_response_id: str | None
    """As in the request."""
    temperature: float
    """The one that was used."""
    top_p: float
    """The one that was used."""
    tool_choice: str | FreeObject
    """As in the request."""
    tools: list[FreeObject]
    """As in the request."""


class ItemList(TypedDict):
    object: Literal["list"]
    data: list[FreeObject]
    """One page of items."""
    first_id: str | None
    """Of the page's first item."""
    last_id: str | None
    """Of its last item. Give it as `after` for the next page."""
    has_more: bool
    """Whether another page follows."""


class DeletedResponse(TypedDict):
    id: str
    """Of the response that is gone."""
    object: Literal["response"]
    deleted: Literal[True]


class ResponseInputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int
    """The length of the prompt."""
