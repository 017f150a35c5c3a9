"""Anthropic's `/v1/messages`, as a translation onto the chat path."""

import itertools
from collections.abc import Iterator

from fastapi import APIRouter, Response
from pydantic_core import from_json

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.parsers.events import CallStart, Event, Reasoning
from tokenmill.frontend.chat.parsers.tools import unreadable_arguments
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.server.apis.anthropic.schema import (
    Block,
    CountTokensRequest,
    InputTokens,
    Message,
    MessagesRequest,
    MessageUsage,
    OneTool,
    OutputBlock,
    StopReason,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from tokenmill.server.apis.chat.blocks import BlockWriter, WireEvent
from tokenmill.server.apis.chat.job import ChatJob, ChoiceUpdate, prompt_token_ids
from tokenmill.server.apis.chat.schema import ChatRequest, ConversationFields, TextPart, text_of
from tokenmill.server.apis.common.served import Served, TokenCounts
from tokenmill.server.apis.common.wire import FreeObject, new_id
from tokenmill.server.http.errors import AnthropicError, ApiError
from tokenmill.server.http.offload import offload_if_large_body
from tokenmill.server.http.transport import EventStream, JsonRoute, documented, json_response

_TOOL_MODES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}

router = APIRouter(route_class=JsonRoute)


@router.post(
    "/v1/messages",
    responses=documented(Message, AnthropicError, events="from `message_start` to `message_stop`."),
)
async def create_message(body: MessagesRequest, served: Served) -> Response:
    """Reply to a conversation in Anthropic's format."""
    chat = await offload_if_large_body(lambda: _as_chat(body))
    with renamed_fields(stop="stop_sequences", response_format="output_config.format"):
        writer = MessageWriter(await ChatJob.prepare(served, chat))
    return EventStream(writer.events()) if body.stream else json_response(await writer.response())


@router.post("/v1/messages/count_tokens", responses=documented(InputTokens, AnthropicError))
async def count_tokens(body: CountTokensRequest, served: Served) -> Response:
    """The length of the prompt that `/v1/messages` would run."""
    served.check_name(body.model)
    fields = await offload_if_large_body(
        lambda: ConversationFields.model_validate(_conversation(body))
    )
    return json_response(InputTokens(input_tokens=len(await prompt_token_ids(served, fields))))


def _as_chat(body: MessagesRequest) -> ChatRequest:
    form = body.output_config.format or body.output_format
    chat = ChatRequest.model_validate(
        {
            **body.sampling_fields(),
            **_conversation(body),
            "max_tokens": body.max_tokens,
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


def _conversation(body: CountTokensRequest) -> FreeObject:
    messages: list[FreeObject] = []
    if body.system:
        messages.append({"role": "system", "content": text_of(body.system)})
    # The API reads consecutive messages of one role as one turn.
    for role, turn in itertools.groupby(body.messages, lambda message: message.role):
        blocks: list[Block] = []
        for message in turn:
            content = message.content
            blocks += [TextPart(type="text", text=content)] if isinstance(content, str) else content
        messages += _chat_messages(role, blocks)
    last = messages[-1] if messages else {}
    choice, thinking = body.tool_choice, body.thinking
    switch: FreeObject = {"enable_thinking": thinking.type != "disabled"} if thinking else {}
    return {
        "messages": messages,
        "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
        "tools": [
            {
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.input_schema,
                    "strict": tool.strict,
                }
            }
            for tool in body.tools or ()
        ],
        "tool_choice": (
            {"function": {"name": choice.name}}
            if isinstance(choice, OneTool)
            else _TOOL_MODES[choice.type]
        ),
        "reasoning_effort": body.output_config.effort,
        "chat_template_kwargs": switch | (body.chat_template_kwargs or {}),
    }


def _chat_messages(role: str, blocks: list[Block]) -> Iterator[FreeObject]:
    texts = [block for block in blocks if isinstance(block, TextPart)]
    calls = [block for block in blocks if isinstance(block, ToolUseBlock)]
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    if (calls and role != "assistant") or (results and role != "user"):
        raise InvalidRequestError(
            "tool_use belongs in a message of the assistant, and tool_result in one of the user",
            "messages",
        )
    for result in results:
        content = ("Error: " if result.is_error else "") + text_of(result.content)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if role == "assistant":
        thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
        yield {
            "role": role,
            "content": text_of(texts),
            "reasoning": "\n".join(thoughts) or None,
            "tool_calls": [
                {"id": call.id, "function": {"name": call.name, "arguments": call.input}}
                for call in calls
            ],
        }
    elif texts or not results:
        yield {"role": role, "content": text_of(texts)}


class MessageWriter(BlockWriter[Message]):
    def __init__(self, job: ChatJob) -> None:
        message: Message = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": job.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(job.counts),
        }
        super().__init__(job, message)
        self._blocks = message["content"]
        self._started = False

    def _write(self, update: ChoiceUpdate) -> Iterator[WireEvent]:
        if not self._started:  # Only now is it known what the cache supplied.
            self._started, self._reply["usage"] = True, _usage(self._job.counts)
            yield {"type": "message_start", "message": self._reply}
        yield from super()._write(update)

    def _open(self, first: Event) -> Iterator[WireEvent]:
        block: OutputBlock
        if isinstance(first, CallStart):
            block = {"type": "tool_use", "id": first.id, "name": first.name, "input": {}}
        elif isinstance(first, Reasoning):
            block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            block = {"type": "text", "text": ""}
        self._blocks.append(block)
        index = len(self._blocks) - 1
        yield {"type": "content_block_start", "index": index, "content_block": block}

    def _add(self, text: str) -> WireEvent:
        kind, key = _DELTAS[self._blocks[-1]["type"]]
        index = len(self._blocks) - 1
        return {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}}

    def _close(self, text: str, *, cut: bool) -> Iterator[WireEvent]:
        block = self._blocks[-1]
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            block["thinking"] = text
        else:
            block["input"] = _tool_input(text)
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _finish(self, last: ChoiceUpdate) -> Iterator[WireEvent]:
        stop = last.output.stop_reason
        reason: StopReason = "end_turn"
        if last.finish_reason == "length":
            reason = "max_tokens"
        elif any(block["type"] == "tool_use" for block in self._blocks):
            reason = "tool_use"
        elif isinstance(stop, str):
            reason, self._reply["stop_sequence"] = "stop_sequence", stop
        self._reply["stop_reason"], self._reply["usage"] = reason, _usage(self._job.counts)
        delta = {"stop_reason": reason, "stop_sequence": self._reply["stop_sequence"]}
        yield {"type": "message_delta", "delta": delta, "usage": self._reply["usage"]}
        yield {"type": "message_stop"}

    def _fail(self, error: ApiError) -> Iterator[WireEvent]:
        yield dict(error.for_anthropic())


def _tool_input(text: str) -> FreeObject:
    """Of a call that was cut short, what a client would make of its stream."""
    try:
        arguments: FreeObject = from_json(text or "{}", allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return unreadable_arguments(text)
    return arguments


def _usage(counts: TokenCounts) -> MessageUsage:
    return {
        "input_tokens": counts.prompt - counts.cached,
        "cache_read_input_tokens": counts.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": counts.generated,
    }
