"""OpenAI's `/v1/chat/completions`."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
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
from tokenmill.server.apis.common.openai import weight_versions
from tokenmill.server.apis.common.served import Served, ServedModel
from tokenmill.server.http.errors import report_in_stream
from tokenmill.server.http.offload import offload_if_many_tokens
from tokenmill.server.http.transport import (
    DONE,
    EventStream,
    EventTemplate,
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
        self._scores = self._writer(body.top_logprobs, body.logprob_token_ids)
        self._templates: dict[tuple[int, int | type[Event]], EventTemplate] = {}
        """By the choice, and by the call or the kind of text."""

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
        """What is ready together goes out together, since each write costs a system call."""
        body, options = self._body, self._body.stream_options
        continuous = options.include_usage and options.continuous_usage_stats
        is_only_text = not (body.logprobs or body.return_token_ids or continuous)
        started: set[int] = set()
        data, unfinished = b"", self._job.request.params.n
        try:
            async with aclosing(self._job.updates()) as updates:
                async for update in updates:
                    if (index := update.output.index) not in started:
                        data += self._openings(index, started, with_usage=continuous)
                    if is_only_text and update.finish_reason is None:
                        for piece in update.events:
                            data += self._text_event(index, piece)
                    else:
                        for choice in self._chunk_choices(update):
                            data += event(self._chunk([choice], with_usage=continuous))
                        unfinished -= update.finish_reason is not None
                    if data and unfinished:
                        yield data
                        data = b""
            if options.include_usage:
                data += event(self._chunk([], with_usage=True))
        except Exception as error:
            data += event(report_in_stream(error).for_openai())
        yield data + DONE

    def _text_event(self, index: int, piece: Event) -> bytes:
        """For a request that wants nothing on the tokens themselves."""
        if isinstance(piece, CallStart):
            return event(self._text_chunk(index, piece))
        if isinstance(piece, Reasoning) and not self._body.include_reasoning:
            return b""
        key = index, piece.index if isinstance(piece, Arguments) else type(piece)
        if (template := self._templates.get(key)) is None:
            template = EventTemplate(
                lambda text: self._text_chunk(index, replace(piece, text=text))
            )
            self._templates[key] = template
        return template.fill(piece.text)

    def _text_chunk(self, index: int, piece: Event) -> ChatChunk:
        return self._chunk([self._chunk_choice(index, _delta(piece))], with_usage=False)

    def _openings(self, index: int, started: set[int], *, with_usage: bool) -> bytes:
        """The chunks with the role, which come before any token is counted. Adds to `started`."""
        params, data = self._job.request.params, b""
        # A beam search may end with fewer than `n` choices.
        for each in [index] if params.use_beam_search else range(params.n):
            opening = self._chunk_choice(each, {"role": "assistant", "content": ""})
            chunk = self._chunk([opening], with_usage=False, first=not started)
            if with_usage:
                chunk["usage"] = replace(self._job.counts, generated=0).usage()
            data += event(chunk)
            started.add(each)
        return data

    def _choice(self, final: ChoiceUpdate) -> ChatChoice:
        reply = final.output
        reasoning = reply.reasoning if self._body.include_reasoning else None
        message: ReplyMessage = {
            "role": "assistant",
            "content": reply.content,
            "refusal": None,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }
        if reply.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.function.name, "arguments": call.function.arguments},
                }
                for call in reply.tool_calls
            ]
        return {
            "index": final.output.index,
            "message": message,
            "logprobs": self._logprobs(final.output),
            "finish_reason": final.finish_reason,
            "stop_reason": final.output.stop_reason,
            "token_ids": reply.token_ids if self._body.return_token_ids else None,
            **weight_versions(self._body, reply),
        }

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
            self._chunk_choice(output.index, _delta(each))
            for each in update.events
            if body.include_reasoning or not isinstance(each, Reasoning)
        ]
        if output.token_ids and (body.logprobs or body.return_token_ids):
            choices = choices or [self._chunk_choice(output.index, {})]
            choices[0]["logprobs"] = self._logprobs(output)
            if body.return_token_ids:
                choices[0]["token_ids"] = output.token_ids
        yield from choices
        if update.finish_reason is not None:
            last = self._chunk_choice(output.index, {})
            last["finish_reason"], last["stop_reason"] = update.finish_reason, output.stop_reason
            yield {**last, **weight_versions(body, output)}

    def _chunk_choice(self, index: int, delta: MessageDelta) -> ChunkChoice:
        """Fields that OpenAI lacks are never absent, or its client's objects would lack them."""
        return {
            "index": index,
            "delta": {"reasoning": None, "reasoning_content": None, **delta},
            "logprobs": None,
            "finish_reason": None,
            "stop_reason": None,
            "token_ids": [] if self._body.return_token_ids else None,
        }

    def _logprobs(self, output: CompletionOutput) -> ChatLogprobs | None:
        if output.logprobs is None:
            return None
        return self._scores.for_chat(output.token_ids, output.logprobs)

    def _prompt_fields(self) -> PromptFields:
        body, request, scores = self._body, self._job.request, None
        if body.prompt_logprobs is not None:
            writer = self._writer(body.prompt_logprobs)
            scores = writer.for_prompt(request.prompt_token_ids, self._job.prompt_logprobs)
        return {
            "prompt_text": request.prompt if body.return_prompt_text else None,
            "prompt_token_ids": request.prompt_token_ids if body.return_token_ids else None,
            "prompt_logprobs": scores,
        }

    def _writer(self, count: int, listed: Sequence[int] | None = None) -> LogprobWriter:
        as_ids = self._body.return_tokens_as_token_ids
        return LogprobWriter(self._tokenizer, count, as_ids, frozenset(listed or ()))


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
