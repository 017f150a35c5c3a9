"""`AsyncLLM`: requests that come and go at any time, and stream their replies."""

import asyncio
import contextvars
import dataclasses
import functools
import threading
import time
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing, nullcontext

from tokenmill.config.args import EngineArgs, keywords_of
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.asynchronous.pooling import AsyncPooling
from tokenmill.frontend.asynchronous.speech import AsyncSpeech
from tokenmill.frontend.generate.generation import Generation
from tokenmill.frontend.generate.preparation import (
    BASE_MODEL,
    PreparedRequest,
    SharedSettings,
    is_trivial,
)
from tokenmill.frontend.images.loading import Kept, kept_part
from tokenmill.frontend.live.async_verbs import AsyncLiveVerbs
from tokenmill.frontend.runtime.admission import Places, Ticket
from tokenmill.frontend.runtime.observation import Arrival
from tokenmill.frontend.runtime.threads import Lane, lane_for, lane_for_params
from tokenmill.frontend.types.beam_search import BeamSearchParams, as_sampling_params
from tokenmill.frontend.types.outputs import RequestOutput
from tokenmill.frontend.types.prompts import ChatPrompt, PromptType
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.lora.request import LoRARequest
from tokenmill.models.towers.images import ProcessedImage

_MANY_SCORES = 128
"""Building the logprobs of more tokens than this would block the event loop."""

AsyncEngineArgs = EngineArgs
"""vLLM's name for the same options."""


class AsyncLLM(AsyncPooling, AsyncSpeech, AsyncLiveVerbs):
    """An engine in a background thread, for use from any asyncio loop. Public.

    The constructor takes the fields of `EngineArgs`, and blocks until the model is loaded.
    """

    @keywords_of(EngineArgs)
    def __init__(self, args: EngineArgs) -> None:
        self._start(args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`prepare`, then `stream`."""
        aborted = threading.Event()
        with self._aborts.watching(request_id, aborted.set):
            request = await self.prepare(
                prompt, sampling_params, request_id, lora_request=lora_request, priority=priority
            )
        async with aclosing(self._stream(request, aborted=aborted.is_set())) as outputs:
            async for output in outputs:
                yield output

    def beam_search(
        self,
        prompt: PromptType,
        request_id: str | None,
        params: BeamSearchParams,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`generate` with `use_beam_search`. It yields once, with the best beam first."""
        settings = as_sampling_params(params)
        return self.generate(
            prompt, settings, request_id, lora_request=lora_request, priority=priority
        )

    async def prepare(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        add_special_tokens: bool | None = None,
        shown_token_ids: Collection[int] = (),
        places: Places | None = None,
    ) -> PreparedRequest:
        """Render, tokenize, check and compile a request in a worker thread; queue nothing.

        Every `InvalidRequestError` and `OverloadedError` comes from here, before a server has
        sent its status line. The result keeps its place in the queue until it has been streamed
        or is dropped. `add_special_tokens` is by default true for text and false for a chat.
        `shown_token_ids` are special tokens that stay in the text despite `skip_special_tokens`.
        """
        (request,) = await self.prepare_all(
            [prompt],
            sampling_params,
            request_id,
            lora_request=lora_request,
            priority=priority,
            add_special_tokens=add_special_tokens,
            shown_token_ids=shown_token_ids,
            places=places,
        )
        return request

    async def prepare_all(
        self,
        prompts: Sequence[PromptType],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        add_special_tokens: bool | None = None,
        shown_token_ids: Collection[int] = (),
        places: Places | None = None,
        reasoning_parser: str | None = None,
    ) -> list[PreparedRequest]:
        """`prepare` for each prompt of one request, which is accepted whole or not at all.

        `reasoning_parser` is for prompts that are not chats, which name their own.
        """
        self._engine.check()
        self.check_generates()
        arrived_at, context = time.monotonic(), contextvars.copy_context()
        preparer, params = self._preparer, self._snapshot(sampling_params)
        count, requests = len(prompts) * params.n, list[PreparedRequest]()
        with (
            nullcontext(places) if places else self.reserve(count) as reserved,
            self._threads.waiting(count),
        ):
            shares = [reserved.share(params.n) for _ in prompts]
            seeds = [preparer.seed_for(params) for _ in prompts]
            lora, shared, least = BASE_MODEL, SharedSettings(), lane_for_params(params)
            if lora_request is not None:  # A download must not hold up a lane.
                lora = await asyncio.to_thread(preparer.choose_adapter, lora_request)
            # Each prompt queues anew for a thread, so other requests get theirs in between.
            for prompt, seed, share in zip(prompts, seeds, shares, strict=True):
                rest, images = await self._with_images(prompt, kept_part(params))
                prepare = functools.partial(
                    preparer.prepare,
                    rest,
                    params,
                    seed,
                    request_id=request_id,
                    priority=priority,
                    add_special_tokens=add_special_tokens,
                    shown_token_ids=shown_token_ids,
                    lora=lora,
                    group=reserved.group,
                    shared=shared,
                    reasoning_parser=reasoning_parser,
                    images=images,
                )
                lane = max(least, lane_for(rest))
                if count == 1 and lane is Lane.SHORT and not images and is_trivial(rest, params):
                    request = prepare()
                else:
                    request = await self._threads.run(lane, prepare)
                arrival = Arrival(request.request_id, params, context, arrived_at)
                requests.append(dataclasses.replace(request, ticket=Ticket(share, arrival)))
        return requests

    async def _with_images(
        self, prompt: object, kept: Kept
    ) -> tuple[object, Sequence[ProcessedImage] | None]:
        """The prompt without its images, and those; None for a model that takes none."""
        if self._preparer.images is None:
            return prompt, None
        return await self._preparer.images.load_async(prompt, kept, self._threads)

    def stream(self, request: PreparedRequest) -> AsyncGenerator[RequestOutput, None]:
        """Run a prepared request, once, starting at the first iteration.

        The last output is `finished`. Outputs that the reader is too slow for are merged.
        Cancelling the reader or closing the generator aborts the request. If the engine stops,
        this raises `EngineStoppedError`.
        """
        return self._stream(request, aborted=False)

    async def _stream(
        self, request: PreparedRequest, *, aborted: bool
    ) -> AsyncGenerator[RequestOutput, None]:
        ticket = request.ticket
        if ticket is None or ticket.is_used:
            raise InvalidRequestError("a prepared request runs only once; prepare it again")
        ticket.is_used = True
        generation = Generation(request, self.tokenizer)
        with ticket.places, self._running(generation, ticket.arrival, aborted=aborted):
            while output := await self._engine.next_output(generation, generation.take):
                yield generation.parse(output)
            is_large = generation.num_unread_scores > _MANY_SCORES
            last = await asyncio.to_thread(generation.take) if is_large else generation.take()
        # Its place in the queue is free by now, so that a follow-up request fits.
        yield generation.parse(last)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter ahead of its first use. Raises `InvalidRequestError`."""
        await asyncio.to_thread(self._preparer.adapters.get, lora_request)
        return True

    async def tokenize(
        self, prompt: str | ChatPrompt, *, add_special_tokens: bool | None = None
    ) -> list[int]:
        """The ids that `prepare` would make of `prompt`, however many, off the event loop."""
        special = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens

        def encode() -> list[int]:
            if isinstance(prompt, str):
                return self.tokenizer.encode(prompt, special)
            return self._preparer.chat_token_ids(rest, images, special)

        with self._threads.waiting(1):
            rest, images = await self._with_images(prompt, "end")
            return await self._threads.run(lane_for(rest), encode)


AsyncLLMEngine = AsyncLLM
"""vLLM's older name."""
