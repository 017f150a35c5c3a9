"""Builds a response, and the events of its stream, from a chat's updates."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping

from tokenmill.frontend.chat.parsers.events import CallStart, Event, Reasoning
from tokenmill.server.apis.chat.blocks import BlockWriter, WireEvent
from tokenmill.server.apis.chat.job import ChatJob, ChoiceUpdate
from tokenmill.server.apis.chat.translation import HostedTool, read_arguments
from tokenmill.server.apis.common.wire import new_id
from tokenmill.server.apis.responses.schema import (
    OutputCall,
    OutputCustomCall,
    OutputItem,
    OutputMessage,
    OutputReasoning,
    OutputText,
    ReasoningText,
    ResponseObject,
    ResponsesRequest,
    ResponseUsage,
    SummaryText,
)
from tokenmill.server.apis.responses.store import item_key
from tokenmill.server.apis.responses.tools import Callee, custom_input
from tokenmill.server.http.errors import ApiError


class ResponseWriter(BlockWriter[ResponseObject]):
    def __init__(
        self,
        body: ResponsesRequest,
        job: ChatJob,
        callees: Mapping[str, Callee],
        on_finish: Callable[[ResponseObject], None],
    ) -> None:
        """`on_finish` is called before the client hears of the end, but not after a failure."""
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
            "previous_response_id": body.previous_response_id,
            "temperature": job.request.params.temperature,
            "top_p": job.request.params.top_p,
            "tool_choice": choice if isinstance(choice, str) else choice.as_json(),
            "tools": [tool.as_json() for tool in body.tools if not isinstance(tool, HostedTool)],
        }
        super().__init__(job, response)
        self._callees, self._on_finish = callees, on_finish
        self._shows_reasoning = body.include_reasoning
        self._summarizes = bool(body.reasoning.summary or body.reasoning.generate_summary)
        self._items = response["output"]
        self._token_ids: list[int] = []
        self._numbers = itertools.count()

    def _encode(self, event: WireEvent) -> bytes:
        return super()._encode({**event, "sequence_number": next(self._numbers)})

    def _begin(self) -> Iterator[WireEvent]:
        yield {"type": "response.created", "response": self._reply}
        yield from self._heartbeat()

    def _heartbeat(self) -> Iterator[WireEvent]:
        if self._reply["status"] == "in_progress":
            yield {"type": "response.in_progress", "response": self._reply}

    def _write(self, update: ChoiceUpdate) -> Iterator[WireEvent]:
        self._token_ids += update.output.token_ids
        if not self._shows_reasoning:
            update.events = [event for event in update.events if not isinstance(event, Reasoning)]
        return super()._write(update)

    def _finish(self, last: ChoiceUpdate) -> Iterator[WireEvent]:
        response = self._reply
        response["status"], response["usage"] = "completed", self._usage()
        if last.finish_reason == "length":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._on_finish(response)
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
        item = self._new_item(first)
        self._items.append(item)
        yield self._item_event("added")
        if item["type"] == "message":
            item["content"].append(
                OutputText(type="output_text", text="", annotations=[], logprobs=[])
            )
            yield self._content_event("content_part.added", part=item["content"][0])
        elif item["type"] == "reasoning":
            item["content"].append(ReasoningText(type="reasoning_text", text=""))
            yield self._content_event("content_part.added", part=item["content"][0])
            if self._summarizes:
                item["summary"].append(SummaryText(type="summary_text", text=""))
                yield self._summary_event("part.added", part=item["summary"][0])

    def _add(self, text: str) -> Iterator[WireEvent]:
        """The other kinds of call can be read only from their whole arguments."""
        kind = self._items[-1]["type"]
        if kind == "message":
            yield self._content_event("output_text.delta", delta=text, logprobs=[])
        elif kind == "reasoning":
            yield self._content_event("reasoning_text.delta", delta=text)
            if self._summarizes:
                yield self._summary_event("text.delta", delta=text)
        elif kind == "function_call":
            yield self._event("function_call_arguments.delta", delta=text)

    def _close(self, text: str, *, cut: bool) -> Iterator[WireEvent]:
        item = self._items[-1]
        item["status"] = "incomplete" if cut else "completed"
        if item["type"] == "message":
            item["content"][0]["text"] = text
            yield self._content_event("output_text.done", text=text, logprobs=[])
            yield self._content_event("content_part.done", part=item["content"][0])
        elif item["type"] == "reasoning":
            item["content"][0]["text"] = text
            yield self._content_event("reasoning_text.done", text=text)
            yield self._content_event("content_part.done", part=item["content"][0])
            for part in item["summary"]:
                part["text"] = text
                yield self._summary_event("text.done", text=text)
                yield self._summary_event("part.done", part=part)
        elif item["type"] == "function_call":
            item["arguments"] = text
            yield self._event("function_call_arguments.done", name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            item["input"] = custom_input(text, cut=cut)
            yield self._event("custom_tool_call_input.delta", delta=item["input"])
            yield self._event("custom_tool_call_input.done", input=item["input"])
        else:
            item["arguments"] = read_arguments(text, cut=cut)
        yield self._item_event("done")

    def _new_item(self, first: Event) -> OutputItem:
        key = item_key(self._reply["id"], len(self._items))
        if isinstance(first, CallStart):
            return _new_call(self._callees[first.name], key, first.id)
        if isinstance(first, Reasoning):
            return OutputReasoning(
                type="reasoning", id=f"rs_{key}", status="in_progress", summary=[], content=[]
            )
        return OutputMessage(
            type="message", id=f"msg_{key}", status="in_progress", role="assistant", content=[]
        )

    def _item_event(self, name: str) -> WireEvent:
        return {
            "type": f"response.output_item.{name}",
            "output_index": len(self._items) - 1,
            "item": self._items[-1],
        }

    def _event(self, kind: str, **fields: object) -> WireEvent:
        where = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{kind}", **where, **fields}

    def _content_event(self, kind: str, **fields: object) -> WireEvent:
        return self._event(kind, **fields, content_index=0)

    def _summary_event(self, kind: str, **fields: object) -> WireEvent:
        return self._event(f"reasoning_summary_{kind}", **fields, summary_index=0)

    def _usage(self) -> ResponseUsage:
        counts, reasoning = self._job.counts, self._job.count_reasoning(self._token_ids)
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.generated,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": counts.prompt + counts.generated,
        }


def _new_call(callee: Callee, key: str, call_id: str) -> OutputItem:
    if callee.kind == "tool_search":
        return {
            "type": "tool_search_call",
            "id": f"tsc_{key}",
            "status": "in_progress",
            "call_id": call_id,
            "execution": "client",
            "arguments": {},
        }
    call: OutputCall | OutputCustomCall
    if callee.kind == "custom":
        call = {
            "type": "custom_tool_call",
            "id": f"ctc_{key}",
            "status": "in_progress",
            "call_id": call_id,
            "name": callee.name,
            "input": "",
        }
    else:
        call = {
            "type": "function_call",
            "id": f"fc_{key}",
            "status": "in_progress",
            "call_id": call_id,
            "name": callee.name,
            "arguments": "",
        }
    if callee.namespace:
        call["namespace"] = callee.namespace
    return call
