"""`AsyncLLM`: requests that come and go at any time, and stream their replies."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Collection, Iterable
from contextlib import aclosing
from typing import Self

from tokenmill.config.args import EngineArgs, keywords_of
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.engine_thread import EngineThread
from tokenmill.frontend.generation import Generation
from tokenmill.frontend.loaded import LoadedModel
from tokenmill.frontend.outputs import RequestOutput
from tokenmill.frontend.params import SamplingParams
from tokenmill.frontend.preparation import PreparedRequest
from tokenmill.frontend.prompts import ChatPrompt, PromptType
from tokenmill.messages.request import EngineStats

AsyncEngineArgs = EngineArgs
"""vLLM's name for the same options."""


class AsyncLLM(LoadedModel):
    """An engine in a background thread, for use from any asyncio loop. Public.

    The constructor takes the fields of `EngineArgs`, and blocks until the model is loaded.
    """

    @keywords_of(EngineArgs)
    def __init__(self, args: EngineArgs) -> None:
        self._start(args)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        llm = cls.__new__(cls)
        llm._start(engine_args)
        return llm

    def _start(self, args: EngineArgs) -> None:
        self._thread = EngineThread(self._load(args))
        self._streamed: weakref.WeakSet[PreparedRequest] = weakref.WeakSet()
        self._preparing: dict[object, str | None] = {}
        """Request ids of the `generate` calls that the engine has not heard of yet."""
        weakref.finalize(self, self._thread.stop)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`prepare`, then `stream`."""
        ticket = object()
        self._preparing[ticket] = request_id
        try:
            request = await self.prepare(prompt, sampling_params, request_id, priority=priority)
            aborted = ticket not in self._preparing
        finally:
            self._preparing.pop(ticket, None)
        if aborted:
            generation = Generation(request, self.tokenizer)
            generation.abort()
            yield generation.take()
            return
        async with aclosing(self.stream(request)) as outputs:
            async for output in outputs:
                yield output

    async def prepare(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        add_special_tokens: bool | None = None,
        shown_token_ids: Collection[int] = (),
    ) -> PreparedRequest:
        """Render, tokenize, check and compile a request in a worker thread; queue nothing.

        Every `InvalidRequestError` comes from here, before a server has sent its status line.
        The result holds no resource, so it can be dropped. `add_special_tokens` is by default
        true for text and false for a chat. `shown_token_ids` are special tokens that stay in the
        text despite `skip_special_tokens`, such as the markers that a parser looks for.
        """
        self._thread.check()
        params = self._snapshot(sampling_params)
        return await asyncio.to_thread(
            self._preparer.prepare,
            prompt,
            params,
            self._preparer.seed_for(params),
            request_id=request_id,
            priority=priority,
            add_special_tokens=add_special_tokens,
            shown_token_ids=shown_token_ids,
        )

    async def stream(self, request: PreparedRequest) -> AsyncGenerator[RequestOutput, None]:
        """Run a prepared request, once, starting at the first iteration.

        The last output is `finished`. Outputs that the reader is too slow for are merged.
        Cancelling the reader or closing the generator aborts the request. If the engine stops,
        this raises `EngineStoppedError`.
        """
        if request in self._streamed:
            raise InvalidRequestError("a prepared request runs only once; prepare it again")
        self._streamed.add(request)
        generation = Generation(request, self.tokenizer)
        self._thread.submit(generation)
        try:
            finished = False
            while not finished:
                output = await self._thread.next_output(generation)
                finished = output.finished
                yield output
        finally:
            self._thread.release(generation)

    async def tokenize(
        self, prompt: str | ChatPrompt, *, add_special_tokens: bool | None = None
    ) -> list[int]:
        """The ids that `prepare` would make of `prompt`, however many, off the event loop."""

        def encode() -> list[int]:
            if isinstance(prompt, str):
                return self.tokenizer.encode(prompt, add_special_tokens is not False)
            return self.tokenizer.encode(
                self.tokenizer.render_chat(prompt), bool(add_special_tokens)
            )

        return await asyncio.to_thread(encode)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the running requests with these ids; their last outputs say `abort`."""
        request_ids = {request_id} if isinstance(request_id, str) else set(request_id)
        for ticket, preparing_id in self._preparing.copy().items():
            if preparing_id in request_ids:
                self._preparing.pop(ticket, None)
        self._thread.abort(request_ids)

    def stats(self) -> EngineStats:
        """The queue and the cache as of the latest step. Never blocks."""
        return self._thread.stats

    @property
    def is_running(self) -> bool:
        return not self._thread.stopped

    @property
    def errored(self) -> bool:
        """Whether the step loop has failed. It does not recover."""
        return self._thread.failure is not None

    async def check_health(self) -> None:
        """Raise `EngineStoppedError` if the engine has failed or was shut down."""
        self._thread.check()

    def shutdown(self) -> None:
        """Fail all pending requests and free the model. Blocks for at most one step."""
        self._thread.stop()

    close = shutdown

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.shutdown)


AsyncLLMEngine = AsyncLLM
"""vLLM's older name."""
