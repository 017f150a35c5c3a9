"""Builds a message, and the events of its stream, from a chat's updates."""

from collections.abc import Iterator

from tokenmill.frontend.chat.parsers.events import CallStart, Event, Reasoning
from tokenmill.server.apis.anthropic.schema import Message, MessageUsage, OutputBlock, StopReason
from tokenmill.server.apis.anthropic.signature import write_signature
from tokenmill.server.apis.chat.blocks import BlockWriter, WireEvent
from tokenmill.server.apis.chat.job import ChatJob, ChoiceUpdate
from tokenmill.server.apis.chat.translation import read_arguments
from tokenmill.server.apis.common.served import TokenCounts
from tokenmill.server.apis.common.wire import new_id
from tokenmill.server.http.errors import ApiError

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter[Message]):
    def __init__(self, job: ChatJob, *, shows_thinking: bool) -> None:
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
        self._shows_thinking = shows_thinking
        self._started = False

    def _heartbeat(self) -> Iterator[WireEvent]:
        yield {"type": "ping"}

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

    def _add(self, text: str) -> Iterator[WireEvent]:
        kind = self._blocks[-1]["type"]
        if kind != "thinking" or self._shows_thinking:
            yield self._delta(*_DELTAS[kind], text)

    def _delta(self, kind: str, key: str, text: str) -> WireEvent:
        index = len(self._blocks) - 1
        return {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}}

    def _close(self, text: str, *, cut: bool) -> Iterator[WireEvent]:
        block = self._blocks[-1]
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            shown, hidden = (text, "") if self._shows_thinking else ("", text)
            block["thinking"], block["signature"] = shown, write_signature(hidden)
            yield self._delta("signature_delta", "signature", block["signature"])
        else:
            block["input"] = read_arguments(text, cut=cut)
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


def _usage(counts: TokenCounts) -> MessageUsage:
    return {
        "input_tokens": counts.prompt - counts.cached,
        "cache_read_input_tokens": counts.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": counts.generated,
    }
