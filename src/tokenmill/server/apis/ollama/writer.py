"""Writes the replies of `/api/chat` and `/api/generate`, whole or as lines of JSON."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from fastapi import Response
from pydantic_core import from_json
from starlette.types import Send

from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.chat.parsers.events import Content, Reasoning
from tokenmill.frontend.generate.preparation import PreparedRequest
from tokenmill.frontend.types.outputs import CompletionOutput
from tokenmill.server.apis.chat.schema import TokenLogprob
from tokenmill.server.apis.chat.translation import read_arguments
from tokenmill.server.apis.common.logprobs import LogprobWriter
from tokenmill.server.apis.common.served import finish_reason
from tokenmill.server.apis.ollama.schema import (
    Call,
    GenerateRequest,
    OllamaReply,
    ReplyRequest,
    Timings,
)
from tokenmill.server.http.errors import report_in_stream
from tokenmill.server.http.reply import encode
from tokenmill.server.http.transport import EventStream, json_response


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


@dataclass
class Stopwatch:
    """Of one request, in nanoseconds."""

    started: int = field(default_factory=time.monotonic_ns)
    loaded: int = 0

    def timings(self, prompt_tokens: int) -> Timings:
        return {
            "total_duration": time.monotonic_ns() - self.started,
            "load_duration": self.loaded - self.started,
            "prompt_eval_count": prompt_tokens,
        }


@dataclass
class Unsent:
    """What the model has written since the last line."""

    text: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)


def reply_with(body: ReplyRequest, unsent: Unsent) -> OllamaReply:
    reply: OllamaReply = {"model": body.model, "created_at": timestamp(time.time()), "done": False}
    text, thinking = "".join(unsent.text), "".join(unsent.thinking)
    if isinstance(body, GenerateRequest):
        reply["response"] = text
        if thinking:
            reply["thinking"] = thinking
    else:
        reply["message"] = {"role": "assistant", "content": text}
        if thinking:
            reply["message"]["thinking"] = thinking
        if unsent.calls:
            reply["message"]["tool_calls"] = unsent.calls
    if unsent.logprobs:
        reply["logprobs"] = unsent.logprobs
    return reply


class _JsonLines(EventStream):
    media_type = "application/x-ndjson"

    async def _keep_alive(self, send: Send, interval: float) -> None:
        """The format has no comments."""


@dataclass(frozen=True)
class ReplyWriter:
    llm: AsyncLLM
    body: ReplyRequest
    request: PreparedRequest
    """It streams, and has one choice."""
    stopwatch: Stopwatch
    gives_context: bool = False

    async def respond(self) -> Response:
        if self.body.stream:
            return _JsonLines(self._lines())
        async with aclosing(self._replies()) as replies:
            (whole,) = [reply async for reply in replies]
        return json_response(whole)

    async def _lines(self) -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(self._replies()) as replies:
                async for reply in replies:
                    yield encode(reply) + b"\n"
        except Exception as error:
            yield encode(report_in_stream(error).for_ollama()) + b"\n"

    async def _replies(self) -> AsyncGenerator[OllamaReply, None]:
        unsent, generated, reason = Unsent(), list[int](), None
        submitted, first_token = time.monotonic_ns(), 0
        async with aclosing(self.llm.stream(self.request)) as outputs:
            async for output in outputs:
                first_token = first_token or time.monotonic_ns()
                for choice in output.outputs:
                    reason = finish_reason(choice)
                    generated += choice.token_ids
                    self._read(choice, unsent)
                if self.body.stream and any(vars(unsent).values()):
                    yield reply_with(self.body, unsent)
                    unsent = Unsent()
        last, prompt = reply_with(self.body, unsent), self.request.prompt_token_ids
        last["done"], last["done_reason"] = True, reason or "stop"
        if self.gives_context:
            last["context"] = [*prompt, *generated]
        yield {
            **last,
            **self.stopwatch.timings(len(prompt)),
            "prompt_eval_duration": first_token - submitted,
            "eval_count": len(generated),
            "eval_duration": time.monotonic_ns() - first_token,
        }

    def _read(self, choice: CompletionOutput, unsent: Unsent) -> None:
        if reader := self.request.choices[0].reader:
            unsent.text += [each.text for each in reader.events if isinstance(each, Content)]
            unsent.thinking += [each.text for each in reader.events if isinstance(each, Reasoning)]
        elif choice.text:
            unsent.text.append(choice.text)
        for index, call in enumerate(choice.tool_calls):
            name, text = call.function.name, call.function.arguments
            with suppress(ValueError):
                if choice.finish_reason == "length":
                    from_json(text)  # A call that was cut short is left out: a client would run it.
                arguments = read_arguments(text, cut=False)
                unsent.calls.append(
                    Call(
                        id=call.id, function={"index": index, "name": name, "arguments": arguments}
                    )
                )
        if choice.logprobs:
            writer = LogprobWriter(self.llm.tokenizer, self.body.top_logprobs)
            unsent.logprobs += writer.for_chat(choice.token_ids, choice.logprobs)["content"]
