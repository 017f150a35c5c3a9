"""OpenAI's `/v1/responses`, without stored state, as a translation onto the chat path."""

import itertools
import time
from collections.abc import Iterator

from fastapi import APIRouter, Response

from tokenmill.frontend.chat.parsers.events import CallStart, Event, Reasoning
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.server.apis.chat.blocks import BlockWriter, WireEvent
from tokenmill.server.apis.chat.job import ChatJob, ChoiceUpdate
from tokenmill.server.apis.chat.schema import ChatRequest, Function, text_of
from tokenmill.server.apis.common.served import Served
from tokenmill.server.apis.common.wire import FreeObject, new_id
from tokenmill.server.apis.responses.schema import (
    AllowedFunctions,
    CallItem,
    CallOutputItem,
    FunctionTool,
    InputItem,
    MessageItem,
    OutputItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
    ResponseObject,
    ResponsesRequest,
    ResponseUsage,
)
from tokenmill.server.http.errors import ApiError
from tokenmill.server.http.offload import offload_if_large_body
from tokenmill.server.http.transport import EventStream, JsonRoute, documented, json_response

router = APIRouter(route_class=JsonRoute)


@router.post(
    "/v1/responses",
    responses=documented(ResponseObject, events="from `response.created` to `response.completed`."),
)
async def create_response(body: ResponsesRequest, served: Served) -> Response:
    """Reply to a conversation, with text or function calls. Nothing is stored."""
    with renamed_fields(
        messages="input", max_tokens="max_output_tokens", response_format="text.format"
    ):
        job = await ChatJob.prepare(served, await offload_if_large_body(lambda: _as_chat(body)))
    writer = ResponseWriter(body, job)
    return EventStream(writer.events()) if body.stream else json_response(await writer.response())


def _as_chat(body: ResponsesRequest) -> ChatRequest:
    items: list[InputItem] = (
        [MessageItem(role="user", content=body.input)]
        if isinstance(body.input, str)
        else body.input
    )
    if body.instructions:
        items = [MessageItem(role="system", content=body.instructions), *items]
    form, choice = body.text.format.as_json(), body.tool_choice
    if form["type"] == "json_schema":
        form = {"type": "json_schema", "json_schema": {"schema": form["schema"]}}
    tool_choice: object = choice
    if isinstance(choice, FunctionTool):
        tool_choice = _chat_tool(choice)
    elif isinstance(choice, AllowedFunctions):
        allowed = {"mode": choice.mode, "tools": [_chat_tool(tool) for tool in choice.tools]}
        tool_choice = {"type": "allowed_tools", "allowed_tools": allowed}
    return ChatRequest.model_validate(
        {
            **body.sampling_fields(),
            "messages": list(_messages(items)),
            "max_tokens": body.max_output_tokens,
            "tools": [_chat_tool(tool) for tool in body.tools],
            "tool_choice": tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "response_format": form,
            "reasoning_effort": body.reasoning.effort,
            "chat_template_kwargs": body.chat_template_kwargs,
        }
    )


def _chat_tool(tool: FunctionTool) -> FreeObject:
    return {"function": tool.model_dump(include=set(Function.model_fields))}


def _messages(items: list[InputItem]) -> Iterator[FreeObject]:
    """The reasoning, text and calls of one turn of the model are items, but one chat message."""

    def is_models(item: InputItem) -> bool:
        if isinstance(item, MessageItem):
            return item.role == "assistant"
        return not isinstance(item, CallOutputItem)

    for from_model, group in itertools.groupby(items, is_models):
        texts: list[str] = []
        thoughts: list[str] = []
        calls: list[FreeObject] = []
        for item in group:
            match item:
                case MessageItem() if from_model:
                    texts.append(text_of(item.content))
                case MessageItem():
                    yield {"role": item.role, "content": text_of(item.content)}
                case CallOutputItem():
                    output = text_of(item.output)
                    yield {"role": "tool", "tool_call_id": item.call_id, "content": output}
                case CallItem():
                    function = {"name": item.name, "arguments": item.arguments}
                    calls.append({"id": item.call_id, "function": function})
                case ReasoningItem():
                    thoughts += [part.text for part in item.content or item.summary or ()]
        if from_model:
            yield {
                "role": "assistant",
                "content": "\n".join(texts),
                "reasoning": "\n".join(thoughts) or None,
                "tool_calls": calls,
            }


class ResponseWriter(BlockWriter[ResponseObject]):
    def __init__(self, body: ResponsesRequest, job: ChatJob) -> None:
        choice = body.tool_choice
        response: ResponseObject = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": job.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "temperature": job.request.params.temperature,
            "top_p": job.request.params.top_p,
            "tool_choice": choice if isinstance(choice, str) else choice.as_json(),
            "tools": [tool.model_dump() for tool in body.tools],
        }
        super().__init__(job, response)
        self._items = response["output"]
        self._token_ids: list[int] = []
        self._numbers = itertools.count()

    def _encode(self, event: WireEvent) -> bytes:
        return super()._encode({**event, "sequence_number": next(self._numbers)})

    def _begin(self) -> Iterator[WireEvent]:
        yield {"type": "response.created", "response": self._reply}
        yield {"type": "response.in_progress", "response": self._reply}

    def _write(self, update: ChoiceUpdate) -> Iterator[WireEvent]:
        self._token_ids += update.output.token_ids
        return super()._write(update)

    def _finish(self, last: ChoiceUpdate) -> Iterator[WireEvent]:
        response = self._reply
        response["status"], response["usage"] = "completed", self._usage()
        if last.finish_reason == "length":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {"type": f"response.{response['status']}", "response": response}

    def _fail(self, error: ApiError) -> Iterator[WireEvent]:
        # The API's document has the details at the top; its client raises only on a nested copy.
        body = error.for_openai()
        yield {**body["error"], **body, "type": "error"}
        self._reply["status"] = "failed"
        self._reply["error"] = {
            "code": "invalid_prompt" if error.status < 500 else "server_error",
            "message": error.message,
        }
        yield {"type": "response.failed", "response": self._reply}

    def _open(self, first: Event) -> Iterator[WireEvent]:
        item = _new_item(first)
        self._items.append(item)
        yield self._item_event("added")
        if item["type"] == "message":
            item["content"].append(
                OutputText(type="output_text", text="", annotations=[], logprobs=[])
            )
        elif item["type"] == "reasoning":
            item["content"].append(ReasoningText(type="reasoning_text", text=""))
        else:
            return
        yield self._part_event("content_part.added", part=item["content"][0])

    def _add(self, text: str) -> WireEvent:
        match self._items[-1]["type"]:
            case "message":
                return self._part_event("output_text.delta", delta=text, logprobs=[])
            case "reasoning":
                return self._part_event("reasoning_text.delta", delta=text)
            case "function_call":
                return self._part_event("function_call_arguments.delta", delta=text)

    def _close(self, text: str, *, cut: bool) -> Iterator[WireEvent]:
        item = self._items[-1]
        item["status"] = "incomplete" if cut else "completed"
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._part_event(
                "function_call_arguments.done", name=item["name"], arguments=text
            )
        else:
            item["content"][0]["text"] = text
            if item["type"] == "message":
                yield self._part_event("output_text.done", text=text, logprobs=[])
            else:
                yield self._part_event("reasoning_text.done", text=text)
            yield self._part_event("content_part.done", part=item["content"][0])
        yield self._item_event("done")

    def _item_event(self, name: str) -> WireEvent:
        return {
            "type": f"response.output_item.{name}",
            "output_index": len(self._items) - 1,
            "item": self._items[-1],
        }

    def _part_event(self, kind: str, **fields: object) -> WireEvent:
        item = self._items[-1]
        if item["type"] != "function_call":
            fields["content_index"] = 0
        where = {"item_id": item["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{kind}", **where, **fields}

    def _usage(self) -> ResponseUsage:
        counts, reasoning = self._job.counts, self._job.count_reasoning(self._token_ids)
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.generated,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": counts.prompt + counts.generated,
        }


def _new_item(first: Event) -> OutputItem:
    if isinstance(first, CallStart):
        return {
            "type": "function_call",
            "id": new_id("fc_"),
            "status": "in_progress",
            "call_id": first.id,
            "name": first.name,
            "arguments": "",
        }
    if isinstance(first, Reasoning):
        return {
            "type": "reasoning",
            "id": new_id("rs_"),
            "status": "in_progress",
            "summary": [],
            "content": [],
        }
    return {
        "type": "message",
        "id": new_id("msg_"),
        "status": "in_progress",
        "role": "assistant",
        "content": [],
    }
