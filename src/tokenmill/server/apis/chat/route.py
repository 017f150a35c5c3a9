"""OpenAI's `/v1/chat/completions`."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import assert_never

from fastapi import APIRouter, Response

from tokenmill.frontend.chat.parsers.events import Arguments, CallStart, Content, Event, Reasoning
from tokenmill.frontend.types.outputs import CompletionOutput
from tokenmill.server.apis.chat.job import ChatJob, ChoiceUpdate
from tokenmill.server.apis.chat.schema import (
    ChatChoice,
    ChatChunk,
    ChatCompletion,
    ChatLogprobs,
    ChatRequest,
    ChunkChoice,
    MessageDelta,
    PromptFields,
    ReplyMessage,
)
from tokenmill.server.apis.common.logprobs import LogprobWriter
from tokenmill.server.apis.common.served import Served, ServedModel
from tokenmill.server.http.errors import report_in_stream
from tokenmill.server.http.offload import offload_if_many_tokens
from tokenmill.server.http.transport import (
    DONE,
    EventStream,
    JsonRoute,
    documented,
    event,
    json_response,
)

router = APIRouter(route_class=JsonRoute)


@router.post(
    "/v1/chat/completions",
    responses=documented(ChatCompletion, events="chunks, then `[DONE]`."),
)
async def create_chat_completion(body: ChatRequest, served: Served) -> Response:
    """Reply to a conversation, with text or tool calls."""
    writer = ChatWriter(served, body, await ChatJob.prepare(served, body))
    return EventStream(writer.events()) if body.stream else json_response(await writer.response())


class ChatWriter:
    def __init__(self, served: ServedModel, body: ChatRequest, job: ChatJob) -> None:
        self._body = body
        self._job = job
        self._tokenizer = served.llm.tokenizer
        self._envelope = served.envelope("chatcmpl-", body, job.request)

    async def response(self) -> ChatCompletion:
        async with aclosing(self._job.updates()) as updates:
            finals = [final async for final in updates]
        scored = len(self._job.prompt_logprobs)
        scored += sum(len(final.output.logprobs or ()) for final in finals)
        return await offload_if_many_tokens(scored, lambda: self._completion(finals))

    def _completion(self, finals: list[ChoiceUpdate]) -> ChatCompletion:
        return {
            **self._envelope,
            "object": "chat.completion",
            "choices": [self._choice(final) for final in finals],
            "usage": self._job.counts.usage(),
            **self._prompt_fields(),
        }

    async def events(self) -> AsyncGenerator[bytes, None]:
        options = self._body.stream_options
        continuous = options.include_usage and options.continuous_usage_stats
        started: set[int] = set()
        try:
            async with aclosing(self._job.updates()) as updates:
                async for update in updates:
                    data, index = b"", update.output.index
                    if index not in started:
                        opening = _chunk_choice(index, {"role": "assistant", "content": ""})
                        chunk = self._chunk([opening], with_usage=continuous, first=not started)
                        data = event(chunk)
                        started.add(index)
                    for choice in self._chunk_choices(update):
                        data += event(self._chunk([choice], with_usage=continuous))
                    if data:
                        yield data
            if options.include_usage:
                yield event(self._chunk([], with_usage=True))
        except Exception as error:
            yield event(report_in_stream(error).for_openai())
        yield DONE

    def _choice(self, final: ChoiceUpdate) -> ChatChoice:
        reply = final.output
        message: ReplyMessage = {"role": "assistant", "content": reply.content, "refusal": None}
        if reply.reasoning and self._body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.function.name, "arguments": call.function.arguments},
                }
                for call in reply.tool_calls
            ]
        choice: ChatChoice = {
            "index": final.output.index,
            "message": message,
            "logprobs": self._logprobs(final.output),
            "finish_reason": final.finish_reason,
            "stop_reason": final.output.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = final.output.token_ids
        return choice

    def _chunk(
        self, choices: list[ChunkChoice], *, with_usage: bool, first: bool = False
    ) -> ChatChunk:
        chunk: ChatChunk = {
            **self._envelope,
            "object": "chat.completion.chunk",
            "choices": choices,
            **(self._prompt_fields() if first else PromptFields()),
        }
        if with_usage:
            chunk["usage"] = self._job.counts.usage()
        return chunk

    def _chunk_choices(self, update: ChoiceUpdate) -> Iterator[ChunkChoice]:
        """One per event, as OpenAI sends them. The tokens' own data goes with the first."""
        body, output = self._body, update.output
        choices = [
            _chunk_choice(output.index, _delta(each))
            for each in update.events
            if body.include_reasoning or not isinstance(each, Reasoning)
        ]
        if output.token_ids and (body.logprobs or body.return_token_ids):
            choices = choices or [_chunk_choice(output.index, {})]
            choices[0]["logprobs"] = self._logprobs(output)
            if body.return_token_ids:
                choices[0]["token_ids"] = output.token_ids
        yield from choices
        if update.finish_reason is not None:
            last = _chunk_choice(output.index, {})
            last["finish_reason"], last["stop_reason"] = update.finish_reason, output.stop_reason
            yield last

    def _logprobs(self, output: CompletionOutput) -> ChatLogprobs | None:
        if output.logprobs is None:
            return None
        return self._writer(self._body.top_logprobs).for_chat(output.token_ids, output.logprobs)

    def _prompt_fields(self) -> PromptFields:
        fields: PromptFields = {}
        token_ids = self._job.request.prompt_token_ids
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = token_ids
        if (count := self._body.prompt_logprobs) is not None:
            scores = self._job.prompt_logprobs
            fields["prompt_logprobs"] = self._writer(count).for_prompt(token_ids, scores)
        return fields

    def _writer(self, count: int) -> LogprobWriter:
        return LogprobWriter(self._tokenizer, count, self._body.return_tokens_as_token_ids)


def _chunk_choice(index: int, delta: MessageDelta) -> ChunkChoice:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _delta(piece: Event) -> MessageDelta:
    match piece:
        case Content():
            return {"content": piece.text}
        case Reasoning():
            return {"reasoning": piece.text, "reasoning_content": piece.text}
        case CallStart():
            return {
                "tool_calls": [
                    {
                        "index": piece.index,
                        "id": piece.id,
                        "type": "function",
                        "function": {"name": piece.name, "arguments": ""},
                    }
                ]
            }
        case Arguments():
            return {"tool_calls": [{"index": piece.index, "function": {"arguments": piece.text}}]}
        case _:
            assert_never(piece)
