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
from tokenmill.frontend.types.outputs import RequestOutput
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
    EventStream,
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
        async with aclosing(self._choices()) as stream:
            choices = sorted([choice async for choice in stream], key=lambda c: c["index"])
        return self._reply(choices, with_usage=True)

    async def events(self) -> AsyncGenerator[bytes, None]:
        options = self._body.stream_options
        continuous = options.include_usage and options.continuous_usage_stats
        try:
            async with aclosing(self._choices()) as choices:
                async for choice in choices:
                    has_tokens = choice["logprobs"] or choice["token_ids"] is not None
                    has_update = choice["text"] or choice["finish_reason"] or has_tokens
                    if has_update or choice["prompt_logprobs"]:
                        yield event(self._reply([choice], with_usage=continuous))
            if options.include_usage:
                yield event(self._reply([], with_usage=True))
        except Exception as error:
            yield event(report_in_stream(error).for_openai())
        yield DONE

    def _reply(self, choices: list[CompletionChoice], *, with_usage: bool) -> Completion:
        reply: Completion = {**self._envelope, "object": "text_completion", "choices": choices}
        if with_usage:
            reply["usage"] = self._counts.usage()
        return reply

    async def _choices(self) -> AsyncGenerator[CompletionChoice, None]:
        writers: dict[int, list[ChoiceWriter]] = {}
        async with aclosing(_interleaved(self._llm, self.requests)) as outputs:
            async for number, output in outputs:
                if number not in writers:
                    for choice in output.outputs:
                        finish_reason(choice)  # It raises for one that failed within its prompt.
                    n = self.requests[number].params.n
                    self._counts.cached += output.num_cached_tokens
                    echoes = self._body.echo or self._body.prompt_logprobs is not None
                    prompt = await offload_if_many_tokens(
                        len(output.prompt_token_ids) if echoes else 0,
                        functools.partial(PromptParts, self._llm.tokenizer, self._body, output),
                    )
                    writers[number] = [
                        ChoiceWriter(self._llm.tokenizer, self._body, prompt, number * n + index)
                        for index in range(n)
                    ]
                for choice in output.outputs:
                    self._counts.generated += len(choice.token_ids)
                    write = functools.partial(writers[number][choice.index].write, choice)
                    yield await offload_if_many_tokens(len(choice.logprobs or ()), write)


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
) -> AsyncGenerator[tuple[int, RequestOutput], None]:
    """The outputs of all requests as they come, each with the number of its request."""
    if len(requests) == 1:
        async with aclosing(llm.stream(requests[0])) as outputs:
            async for output in outputs:
                yield 0, output
        return

    # The queue is bounded, so for a slow reader outputs merge in the frontend and do not pile up.
    queue: asyncio.Queue[tuple[int, RequestOutput] | Exception] = asyncio.Queue(len(requests))

    async def forward(number: int) -> None:
        try:
            async with aclosing(llm.stream(requests[number])) as outputs:
                async for output in outputs:
                    await queue.put((number, output))
        except Exception as error:
            await queue.put(error)

    tasks = []
    try:
        for number in range(len(requests)):
            tasks.append(asyncio.create_task(forward(number)))
            if len(tasks) % _STARTS_PER_TURN == 0:
                await asyncio.sleep(0)
        unfinished = len(requests)
        while unfinished:
            item = await queue.get()
            if isinstance(item, Exception):
                raise item
            unfinished -= item[1].finished
            yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
