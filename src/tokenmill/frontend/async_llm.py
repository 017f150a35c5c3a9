"""`AsyncLLM`: requests that come and go at any time, and stream their replies."""

import asyncio
import contextvars
import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager, contextmanager, nullcontext
from typing import Self, TypeVar

from tokenmill.config.args import EngineArgs, keywords_of
from tokenmill.config.choices import PoolingTask
from tokenmill.config.faults import STEP_TIMEOUT_VARIABLE, read_step_timeout
from tokenmill.errors import EngineStoppedError, InvalidRequestError
from tokenmill.frontend.generate.generation import Generation
from tokenmill.frontend.generate.preparation import BASE_MODEL, PreparedRequest, SharedSettings
from tokenmill.frontend.images.loading import Kept, kept_part
from tokenmill.frontend.live.async_verbs import AsyncLiveVerbs
from tokenmill.frontend.live.lifecycle import Lifecycle
from tokenmill.frontend.loaded import LoadedModel
from tokenmill.frontend.pooling.job import PoolingJob
from tokenmill.frontend.pooling.preparation import PoolingOptions, score_pairs
from tokenmill.frontend.runtime.aborts import AbortIndex
from tokenmill.frontend.runtime.admission import Capacity, Places, Ticket
from tokenmill.frontend.runtime.background import BackgroundEngine
from tokenmill.frontend.runtime.group import SequenceGroup
from tokenmill.frontend.runtime.job import Job
from tokenmill.frontend.runtime.observation import Activity, Arrival
from tokenmill.frontend.runtime.threads import (
    Lane,
    PreparationThreads,
    lane_for,
    lane_for_audio,
    lane_for_params,
)
from tokenmill.frontend.speech.job import Transcription
from tokenmill.frontend.types.arguments import as_batch
from tokenmill.frontend.types.beam_search import BeamSearchParams, as_sampling_params
from tokenmill.frontend.types.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    EncodedOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from tokenmill.frontend.types.pooling_params import PoolingParams
from tokenmill.frontend.types.prompts import ChatPrompt, PromptType
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.frontend.types.transcription import Audio, Transcript, TranscriptionParams
from tokenmill.lora.request import LoRARequest
from tokenmill.messages.control import ResetPrefixCache
from tokenmill.messages.request import EngineStats
from tokenmill.models.towers.images import ProcessedImage

_Output = TypeVar("_Output")

_IDLE_POLL_SECONDS = 0.02
_MANY_SCORES = 128
"""Building the logprobs of more tokens than this would block the event loop."""

AsyncEngineArgs = EngineArgs
"""vLLM's name for the same options."""


class AsyncLLM(LoadedModel, AsyncLiveVerbs):
    """An engine in a background thread, for use from any asyncio loop. Public.

    The constructor takes the fields of `EngineArgs`, and blocks until the model is loaded.
    """

    @keywords_of(EngineArgs)
    def __init__(self, args: EngineArgs) -> None:
        self._start(args)

    def _start(self, args: EngineArgs) -> None:
        step_timeout = read_step_timeout()
        self._engine = BackgroundEngine(self._load(args), step_timeout)
        verbs = threading.RLock(), self._engine.control_and_wait, self._engine.end_jobs
        self._lifecycle = Lifecycle(args, self.checkpoint, self.config, *verbs)
        self._capacity = Capacity(args.max_num_queued_reqs)
        self._threads = PreparationThreads(self._engine.check)
        self._aborts = AbortIndex()
        weakref.finalize(self, self._engine.stop)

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

    def reserve(self, count: int) -> Places:
        """Room for all `count` sequences of a request that needs several calls of `prepare`.

        Use it in a `with` block, and pass it to each call. They then count as one request, in the
        queue and in the batch. Raises `OverloadedError` if the queue is too full now, and
        `InvalidRequestError` if it could never hold so many.
        """
        self._engine.check()
        self._lifecycle.check_admits()
        limits = self.args.max_request_tokens, self.args.max_request_logprobs
        group = SequenceGroup(self._preparer.sequence_id(), count, *limits)
        return Places(self._capacity, group, count)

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
                request = await self._threads.run(max(least, lane_for(rest)), prepare)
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

    @contextmanager
    def _running(self, job: Job, arrival: Arrival, *, aborted: bool) -> Iterator[None]:
        self._engine.submit(job, arrival, aborted=aborted)
        try:
            with self._aborts.watching(arrival.request_id, lambda: self._engine.abort(job)):
                yield
        finally:
            self._engine.release(job)

    async def embed(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
        request_id: str | None = None,
        priority: int = 0,
    ) -> list[EmbeddingRequestOutput]:
        """As `LLM.embed`. If `abort` ends it, it raises `EngineStoppedError`."""
        options = PoolingOptions(
            pooling_params,
            truncate_prompt_tokens,
            tokenization_kwargs,
            lora_request,
            priority,
            request_id,
        )
        return await self._encode("embed", prompts, options, PoolingJob.embeddings)

    async def classify(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
        request_id: str | None = None,
        priority: int = 0,
    ) -> list[ClassificationRequestOutput]:
        """As `LLM.classify`. If `abort` ends it, it raises `EngineStoppedError`."""
        given = pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request
        options = PoolingOptions(*given, priority, request_id)
        return await self._encode("classify", prompts, options, PoolingJob.classes)

    async def encode_all(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
        request_id: str | None = None,
        priority: int = 0,
    ) -> list[EncodedOutput]:
        """As `LLM.encode`. If `abort` ends it, it raises `EngineStoppedError`."""
        given = pooling_params, None, tokenization_kwargs, lora_request
        options = PoolingOptions(*given, priority, request_id)
        return await self._encode(None, prompts, options, PoolingJob.encoded)

    async def score(
        self,
        data_1: PromptType | Iterable[PromptType],
        data_2: PromptType | Iterable[PromptType],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
        request_id: str | None = None,
        priority: int = 0,
    ) -> list[ScoringRequestOutput]:
        """As `LLM.score`. If `abort` ends it, it raises `EngineStoppedError`."""
        preparer, sides = self._pooling_preparer(), score_pairs(data_1, data_2)
        options = PoolingOptions(
            pooling_params,
            truncate_prompt_tokens,
            tokenization_kwargs,
            lora_request,
            priority,
            request_id,
        )
        prepare = functools.partial(preparer.score, *sides)
        job = await self._pool(preparer.count(*sides), lane_for(sides), options, prepare)
        return job.scores()

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[EncodedOutput, None]:
        """vLLM's form of `encode_all` for one prompt. It yields once."""
        (output,) = await self.encode_all(
            [prompt],
            pooling_params=pooling_params,
            lora_request=lora_request,
            request_id=request_id,
            priority=priority,
        )
        yield output

    async def _encode(
        self,
        task: PoolingTask | None,
        prompts: object,
        options: PoolingOptions,
        read: Callable[[PoolingJob], list[_Output]],
    ) -> list[_Output]:
        preparer, batch = self._pooling_preparer(), as_batch(prompts)
        prepare = functools.partial(preparer.encode, task, batch)
        job = await self._pool(len(batch), lane_for(batch), options, prepare)
        return await asyncio.to_thread(read, job) if job.is_large else read(job)

    async def _pool(
        self,
        count: int,
        lane: Lane,
        options: PoolingOptions,
        prepare: Callable[[PoolingOptions], PoolingJob],
    ) -> PoolingJob:
        arrived_at, aborted = time.monotonic(), threading.Event()
        with self.reserve(count) as places:
            options = dataclasses.replace(options, group=places.group)
            with (
                self._aborts.watching(options.request_id, aborted.set),
                self._threads.waiting(count),
            ):
                job = await self._threads.run(lane, lambda: prepare(options))
            name = job.parts[0].request_id if job.parts else ""
            arrival = Arrival(name, None, contextvars.copy_context(), arrived_at)
            with self._running(job, arrival, aborted=aborted.is_set()):
                while await self._engine.next_output(job, lambda: True):
                    pass
        return job

    async def transcribe(
        self,
        audio: Audio,
        params: TranscriptionParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> Transcript:
        """As `LLM.transcribe`, for one recording. After `abort` it raises `EngineStoppedError`."""
        async with self._transcribing(audio, params, request_id, priority) as job:
            while await self._engine.next_output(job, lambda: True):
                pass
        return job.take()

    async def transcribe_stream(
        self,
        audio: Audio,
        params: TranscriptionParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[Transcript, None]:
        """The transcript as it grows. The first is empty, and comes once the request is accepted.

        The last is `finished`. Cancelling the reader or closing the generator aborts the request.
        """
        async with self._transcribing(audio, params, request_id, priority) as job:
            job.streams = True
            yield job.blank
            while transcript := await self._engine.next_output(job, job.take):
                yield transcript
        yield job.take()

    @asynccontextmanager
    async def _transcribing(
        self, audio: Audio, params: object, request_id: str | None, priority: int
    ) -> AsyncIterator[Transcription]:
        preparer, arrived_at, aborted = self._speech_preparer(), time.monotonic(), threading.Event()
        params = preparer.check(params)
        arguments = audio, params, preparer.seed_for(params), request_id, priority
        with self.reserve(1):
            with self._aborts.watching(request_id, aborted.set), self._threads.waiting(1):
                job = await self._threads.run(
                    lane_for_audio(audio), lambda: preparer.prepare(*arguments)
                )
            arrival = Arrival(job.blank.request_id, None, contextvars.copy_context(), arrived_at)
            with (
                preparer.holding(job.blank.duration),
                self._running(job, arrival, aborted=aborted.is_set()),
            ):
                yield job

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

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the running requests with these ids; their last outputs say `abort`."""
        for id_ in [request_id] if isinstance(request_id, str) else request_id:
            self._aborts.abort(id_)

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forget every cached prefix, on every replica. A KV connector keeps its entries.

        Running requests go on, and no later request reuses their blocks. With
        `reset_running_requests` they are computed again too, which changes no reply.
        """
        await self._engine.control(ResetPrefixCache(reset_running_requests))
        return True

    def observe(self, observer: Callable[[Activity], None]) -> None:
        """Report on later requests to `observer`, after each step and before any stream gets its
        outputs. It runs in the engine's thread, so it must be quick."""
        self._engine.observers.append(observer)

    @property
    def num_unfinished(self) -> int:
        """Sequences that are being prepared, wait, run, or have an unread last output."""
        return self._capacity.held

    async def wait_until_idle(self) -> None:
        """Return when no request is unfinished, or the engine has stopped."""
        while self._capacity.held and not self._engine.stopped:
            await asyncio.sleep(_IDLE_POLL_SECONDS)

    def stats(self) -> EngineStats:
        """The queue and the cache as of the latest step. Never blocks.

        Sequences that are being prepared count as waiting.
        """
        stats = self._engine.stats
        return dataclasses.replace(stats, num_waiting=stats.num_waiting + self._threads.num_waiting)

    @property
    def is_running(self) -> bool:
        return not self._engine.stopped

    @property
    def errored(self) -> bool:
        """Whether the step loop has failed. It does not recover."""
        return self._engine.failure is not None

    async def check_health(self) -> None:
        """Raise `EngineStoppedError` if the engine has failed, is stuck or was shut down."""
        self._check_health()

    def _check_health(self) -> None:
        self._engine.check()
        if self._engine.stuck:
            raise EngineStoppedError(
                f"the engine is stuck: one step has taken over {self.step_timeout:g} seconds; "
                f"if steps are that slow here, raise {STEP_TIMEOUT_VARIABLE}"
            )

    @property
    def step_timeout(self) -> float:
        """The seconds after which a step counts as stuck, until it ends."""
        return self._engine.step_timeout

    @step_timeout.setter
    def step_timeout(self, seconds: float) -> None:
        self._engine.step_timeout = seconds

    def shutdown(self) -> None:
        """Fail all pending requests and free the model. Blocks for at most one step, and not for a
        stuck one."""
        self._engine.stop()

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
