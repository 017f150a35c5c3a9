"""Anthropic's `/v1/messages`, as a translation onto the chat path."""

from fastapi import APIRouter, Response

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.server.apis.anthropic.conversation import chat_messages
from tokenmill.server.apis.anthropic.schema import (
    CountTokensRequest,
    InputTokens,
    Message,
    MessagesRequest,
    OneTool,
)
from tokenmill.server.apis.anthropic.writer import MessageWriter
from tokenmill.server.apis.chat.job import ChatJob, prompt_token_ids
from tokenmill.server.apis.chat.schema import ChatRequest, ConversationFields
from tokenmill.server.apis.chat.translation import OfferedTools
from tokenmill.server.apis.common.served import Served
from tokenmill.server.apis.common.wire import FreeObject
from tokenmill.server.http.errors import AnthropicError
from tokenmill.server.http.offload import offload_if_large_body
from tokenmill.server.http.transport import JsonRoute, documented, json_response

_TOOL_MODES = {"auto": "auto", "any": "required", "none": "none"}

router = APIRouter(route_class=JsonRoute)


@router.post(
    "/v1/messages",
    responses=documented(Message, AnthropicError, events="from `message_start` to `message_stop`."),
)
async def create_message(body: MessagesRequest, served: Served) -> Response:
    """Reply to a conversation in Anthropic's format."""
    tools = OfferedTools()
    chat = await offload_if_large_body(lambda: _as_chat(body, tools, served.llm.takes_images))
    with renamed_fields(stop="stop_sequences", response_format="output_config.format"):
        job = await ChatJob.prepare(served, chat, tools.unlisted)
    omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
    writer = MessageWriter(job, shows_thinking=not omits_thinking)
    return await writer.respond(stream=body.stream)


@router.post("/v1/messages/count_tokens", responses=documented(InputTokens, AnthropicError))
async def count_tokens(body: CountTokensRequest, served: Served) -> Response:
    """The length of the prompt that `/v1/messages` would run."""
    served.check_name(body.model)
    tools = OfferedTools()
    fields = await offload_if_large_body(
        lambda: ConversationFields.model_validate(
            _conversation(body, tools, served.llm.takes_images)
        )
    )
    count = len(await prompt_token_ids(served, fields, tools.unlisted))
    return json_response(InputTokens(input_tokens=count))


def _as_chat(body: MessagesRequest, tools: OfferedTools, takes_images: bool) -> ChatRequest:
    form = body.output_config.format or body.output_format
    budget = body.thinking.budget_tokens if body.thinking else None
    chat = ChatRequest.model_validate(
        {
            **body.sampling_fields(),
            **_conversation(body, tools, takes_images),
            "max_tokens": body.max_tokens,
            "thinking_token_budget": body.thinking_token_budget if budget is None else budget,
            "stop": body.stop_sequences or body.stop,
            "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
            "response_format": form
            and {"type": "json_schema", "json_schema": {"schema": form.schema_}},
        }
    )
    if form and chat.continue_final_message:
        raise InvalidRequestError(
            "output_config.format covers the whole reply, so the last message cannot be the "
            "assistant's",
            "output_config.format",
        )
    return chat


def _conversation(body: CountTokensRequest, tools: OfferedTools, takes_images: bool) -> FreeObject:
    """Fills `tools`."""
    messages = chat_messages(body, tools, takes_images)
    last = messages[-1] if messages else {}
    choice = body.tool_choice
    return {
        "messages": messages,
        "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
        "tools": tools.for_chat(),
        "tool_choice": (
            {"function": {"name": choice.name}}
            if isinstance(choice, OneTool)
            else _TOOL_MODES[choice.type]
        ),
        "chat_template_kwargs": _template_variables(body),
    }


def _template_variables(body: CountTokensRequest) -> FreeObject:
    """Unlike in a chat, an effort does not turn thinking on: Claude Code sends one either way."""
    variables: FreeObject = {}
    efforts = (message.output_config.effort for message in reversed(body.messages))
    if effort := next(filter(None, efforts), body.output_config.effort):
        variables["reasoning_effort"] = effort
    if body.thinking:
        variables["enable_thinking"] = body.thinking.type in ("enabled", "adaptive")
    elif effort == "none":
        variables["enable_thinking"] = False
    return variables | (body.chat_template_kwargs or {})
