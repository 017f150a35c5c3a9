"""OpenAI's `/v1/completions`."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from fastapi import APIRouter, Response

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.generate.preparation import PreparedRequest
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.frontend.types.outputs import CompletionOutput, RequestOutput
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.server.apis.common.served import Served, ServedModel, TokenCounts, finish_reason
from tokenmill.server.apis.completions.choices import ChoiceWriter, PromptParts
from tokenmill.server.apis.completions.infill import infill_format
from tokenmill.server.apis.completions.schema import (
    Completion,
    CompletionChoice,
    CompletionRequest,
    as_prompts,
)
from tokenmill.server.http.errors import report_in_stream
from tokenmill.server.http.offload import offload_if_many_tokens
from tokenmill.server.http.transport import (
    DONE,
    MAX_WRITE_BYTES,
    EventStream,
    EventTemplate,
    JsonRoute,
    documented,
    event,
    json_response,
)

MAX_CHOICES = 4096
"""Prompts times `n`."""
_DEFAULT_MAX_TOKENS = 16
_ECHO_CHARS_PER_TOKEN = 8
_STARTS_PER_TURN = 16
"""Starting thousands of prompts in one turn of the event loop would hold up other requests."""

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/completions", responses=documented(Completion, events="chunks, then `[DONE]`."))
async def create_completion(body: CompletionRequest, served: Served) -> Response:
    """Continue one prompt or several. Choice `i * n + j` is reply `j` to prompt `i`."""
    job = await CompletionJob.prepare(served, body)
    return EventStream(job.events()) if body.stream else json_response(await job.response())


class CompletionJob:
    """A checked request. Nothing runs until `response` or `events` is awaited."""

    def __init__(
        self, served: ServedModel, body: CompletionRequest, requests: Sequence[PreparedRequest]
    ) -> None:
        self._llm = served.llm
        self._body = body
        self.requests = requests
        self._numbers = {request.request_id: number for number, request in enumerate(requests)}
        self._envelope = served.envelope("cmpl-", body, requests[0])
        self._counts = TokenCounts(sum(len(request.prompt_token_ids) for request in requests))

    @classmethod
    async def prepare(cls, served: ServedModel, body: CompletionRequest) -> "CompletionJob":
        adapter = served.check_name(body.model)
        params = body.sampling_params(served.llm, body.max_tokens, _DEFAULT_MAX_TOKENS)
        if body.logprobs is not None:
            params.logprobs = int(body.logprobs)
            if body.echo and body.prompt_logprobs != -1:
                params.prompt_logprobs = (
                    -1 if params.logprobs == -1 else max(params.logprobs, body.prompt_logprobs or 0)
                )
        elif body.logprob_token_ids:
            raise InvalidRequestError("logprob_token_ids needs logprobs", "logprob_token_ids")
        given = _infill_prompts(served, body, params) if body.suffix else body.prompt
        count = 1 if isinstance(given, str) or (given and isinstance(given[0], int)) else len(given)
        if count * params.n > MAX_CHOICES:
            raise InvalidRequestError(
                f"{count} prompts times n={params.n} is more than {MAX_CHOICES} choices", "prompt"
            )
        prompts = as_prompts(given, body.cache_salt)
        with renamed_fields(structured_outputs=body.structured_field()):
            requests = await served.llm.prepare_all(
                prompts,
                params,
                lora_request=adapter,
                priority=body.priority,
                add_special_tokens=body.add_special_tokens,
                reasoning_parser=served.options.reasoning_parser,
            )
        if body.echo and params.n > 1:
            _check_echo(served.llm, body, requests)
        return cls(served, body, requests)

    async def response(self) -> Completion:
        choices = []
        async with aclosing(self._outputs()) as outputs:
            async for output in outputs:
                writers = await self._begin(output)
                choices += [await self._write(writers, choice) for choice in output.outputs]
        return self._reply(sorted(choices, key=lambda choice: choice["index"]), with_usage=True)

    async def events(self) -> AsyncGenerator[bytes, None]:
        """What is ready together goes out together, since each write costs a system call."""
        body, options = self._body, self._body.stream_options
        continuous = options.include_usage and options.continuous_usage_stats
        is_only_text = body.logprobs is None and not (body.return_token_ids or continuous)
        started: dict[str, list[ChoiceWriter]] = {}
        templates: dict[ChoiceWriter, EventTemplate] = {}
        data, unfinished = b"", len(self.requests)
        try:
            async with aclosing(self._outputs()) as outputs:
                async for output in outputs:
                    if not (writers := started.get(output.request_id)):
                        writers = started[output.request_id] = await self._begin(output)
                    for piece in output.outputs:
                        template = templates.get(writer := writers[piece.index])
                        if template and piece.finish_reason is None:
                            self._counts.generated += len(piece.token_ids)
                            data += template.fill(piece.text) if piece.text else b""
                        else:
                            data += self._event(await self._write(writers, piece), continuous)
                            if is_only_text and piece.finish_reason is None:
                                templates[writer] = self._template(writer)
                        if len(data) > MAX_WRITE_BYTES:
                            yield data
                            data = b""
                    unfinished -= output.finished
                    if data and unfinished:
                        yield data
                        data = b""
            if options.include_usage:
                data += event(self._reply([], with_usage=True))
        except Exception as error:
            data += event(report_in_stream(error).for_openai())
        yield data + DONE

    def _event(self, choice: CompletionChoice, with_usage: bool) -> bytes:
        has_tokens = choice["logprobs"] or choice["token_ids"] is not None
        if choice["text"] or choice["finish_reason"] or has_tokens or choice["prompt_logprobs"]:
            return event(self._reply([choice], with_usage=with_usage))
        return b""

    def _template(self, writer: ChoiceWriter) -> EventTemplate:
        """For the pieces between a choice's first and its last."""
        return EventTemplate(
            lambda text: self._reply(
                [writer.write(CompletionOutput(0, text, [], None, None))], with_usage=False
            )
        )

    def _reply(self, choices: list[CompletionChoice], *, with_usage: bool) -> Completion:
        reply: Completion = {**self._envelope, "object": "text_completion", "choices": choices}
        if with_usage:
            reply["usage"] = self._counts.usage()
        return reply

    def _outputs(self) -> AsyncGenerator[RequestOutput, None]:
        if len(self.requests) == 1:
            return self._llm.stream(self.requests[0])
        return _interleaved(self._llm, self.requests)

    async def _begin(self, first: RequestOutput) -> list[ChoiceWriter]:
        """The writers of a prompt's choices."""
        for choice in first.outputs:
            finish_reason(choice)  # It raises for one that failed within its prompt.
        body, tokenizer, number = self._body, self._llm.tokenizer, self._numbers[first.request_id]
        self._counts.cached += first.num_cached_tokens
        echoes, n = body.echo or body.prompt_logprobs is not None, self.requests[number].params.n
        prompt = await offload_if_many_tokens(
            len(first.prompt_token_ids) if echoes else 0,
            functools.partial(PromptParts, tokenizer, body, first),
        )
        return [ChoiceWriter(tokenizer, body, prompt, number * n + index) for index in range(n)]

    async def _write(
        self, writers: Sequence[ChoiceWriter], output: CompletionOutput
    ) -> CompletionChoice:
        self._counts.generated += len(output.token_ids)
        write = functools.partial(writers[output.index].write, output)
        return await offload_if_many_tokens(len(output.logprobs or ()), write)


def _infill_prompts(
    served: ServedModel, body: CompletionRequest, params: SamplingParams
) -> list[str]:
    """The prompts around `suffix`. It also adds the tokens that end a middle to `params`."""
    infill = infill_format(served.llm.tokenizer)
    given = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    texts = [prompt for prompt in given if isinstance(prompt, str)]
    if body.echo or body.truncate_prompt_tokens is not None or len(texts) < len(given):
        message = "suffix needs a prompt of text, and neither echo nor truncate_prompt_tokens"
        raise InvalidRequestError(message, "suffix")
    if len(texts) * len(body.suffix) > (most := served.options.max_body_bytes):
        message = f"suffix, once for each prompt, has over {most} characters (--max-body-bytes)"
        raise InvalidRequestError(message, "suffix")
    if not params.ignore_eos:
        params.stop_token_ids = [*(params.stop_token_ids or ()), *infill.stop_token_ids]
    return [infill.prompt(text, body.suffix) for text in texts]


def _check_echo(
    llm: AsyncLLM, body: CompletionRequest, requests: Sequence[PreparedRequest]
) -> None:
    """One token can stand for a hundred spaces, so a bound on tokens does not bound the text."""

    def size(request: PreparedRequest) -> int:
        if request.prompt is not None and body.truncate_prompt_tokens is None:
            return len(request.prompt)
        return sum(map(len, map(llm.tokenizer.bytes_by_id.__getitem__, request.prompt_token_ids)))

    total = requests[0].params.n * sum(map(size, requests))
    if total > _ECHO_CHARS_PER_TOKEN * llm.args.max_request_tokens:
        raise InvalidRequestError(
            f"echo would repeat {total} characters over all choices, which is more than "
            f"{_ECHO_CHARS_PER_TOKEN} times max_request_tokens ({llm.args.max_request_tokens})",
            "echo",
        )


async def _interleaved(
    llm: AsyncLLM, requests: Sequence[PreparedRequest]
) -> AsyncGenerator[RequestOutput, None]:
    """The outputs of all requests as they come."""
    # The queue is bounded, so for a slow reader outputs merge in the frontend and do not pile up.
    queue: asyncio.Queue[RequestOutput | Exception] = asyncio.Queue(len(requests))

    async def forward(request: PreparedRequest) -> None:
        try:
            async with aclosing(llm.stream(request)) as outputs:
                async for output in outputs:
                    await queue.put(output)
        except Exception as error:
            await queue.put(error)

    tasks = []
    try:
        for request in requests:
            tasks.append(asyncio.create_task(forward(request)))
            if len(tasks) % _STARTS_PER_TURN == 0:
                await asyncio.sleep(0)
        unfinished = len(requests)
        while unfinished:
            item = await queue.get()
            if isinstance(item, Exception):
                raise item
            unfinished -= item.finished
            yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
