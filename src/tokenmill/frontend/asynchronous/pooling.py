"""The methods of `AsyncLLM` that embed, classify and score. Public."""

import asyncio
import contextvars
import dataclasses
import functools
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from tokenmill.config.choices import PoolingTask
from tokenmill.frontend.asynchronous.base import AsyncBase
from tokenmill.frontend.pooling.job import PoolingJob
from tokenmill.frontend.pooling.preparation import PoolingOptions, score_pairs
from tokenmill.frontend.runtime.observation import Arrival
from tokenmill.frontend.runtime.threads import Lane, lane_for
from tokenmill.frontend.types.arguments import as_batch
from tokenmill.frontend.types.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    EncodedOutput,
    ScoringRequestOutput,
)
from tokenmill.frontend.types.pooling_params import PoolingParams
from tokenmill.frontend.types.prompts import PromptType
from tokenmill.lora.request import LoRARequest

_Output = TypeVar("_Output")


class AsyncPooling(AsyncBase):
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
