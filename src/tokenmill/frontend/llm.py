"""`LLM`: a batch of prompts in, their replies, embeddings, labels or scores out."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Self, TypeAlias, overload

from tokenmill.config.args import EngineArgs, keywords_of
from tokenmill.config.choices import PoolingTask
from tokenmill.errors import EngineStoppedError, InvalidRequestError
from tokenmill.executor.children import check_not_forked
from tokenmill.frontend.generate.generation import Generation
from tokenmill.frontend.images.inputs import check_processor_kwargs
from tokenmill.frontend.live.lifecycle import Lifecycle
from tokenmill.frontend.live.verbs import LiveVerbs
from tokenmill.frontend.loaded import LoadedModel
from tokenmill.frontend.pooling.job import PoolingJob
from tokenmill.frontend.pooling.preparation import PoolingOptions, score_pairs
from tokenmill.frontend.runtime.garbage import collector_paused
from tokenmill.frontend.runtime.job import Job
from tokenmill.frontend.runtime.progress import progress_bar
from tokenmill.frontend.runtime.router import Router
from tokenmill.frontend.types.arguments import (
    as_batch,
    check_one_per_prompt,
    indexed_errors,
    per_prompt,
)
from tokenmill.frontend.types.beam_search import (
    BeamSearchOutput,
    BeamSearchParams,
    as_beam_search_output,
    as_sampling_params,
)
from tokenmill.frontend.types.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    EncodedOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from tokenmill.frontend.types.pooling_params import PoolingParams
from tokenmill.frontend.types.prompts import ChatMessage, ChatPrompt, PromptType
from tokenmill.frontend.types.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.frontend.types.transcription import Audio, Transcript, TranscriptionParams
from tokenmill.lora.request import LoRARequest
from tokenmill.messages.control import Control, ResetPrefixCache
from tokenmill.messages.request import EngineStats

LoRARequests: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None


_MOST_UNSEEN_TOKENS = 32
"""Of one reply. Only the progress bar wants them before the end, and fewer outputs cost less."""
_PROMPTS_BETWEEN_COLLECTIONS = 128


class LLM(LoadedModel, LiveVerbs):
    """A model for offline work, which steps its engine in the calling thread. Public.

    The constructor takes the fields of `EngineArgs`. Calls from several threads take turns.
    """

    @keywords_of(EngineArgs)
    def __init__(self, args: EngineArgs) -> None:
        self._start(args)

    def _start(self, args: EngineArgs) -> None:
        self._router = Router(self._load(args))
        self._lock = threading.RLock()
        self._needs_reset = False
        me: LLM = weakref.proxy(self)  # A cycle would keep a dropped model in memory.
        self._lifecycle = Lifecycle(
            args, self.checkpoint, self.config, self._lock, lambda message: me._control(message)
        )
        self._owner = os.getpid()
        self._close_engine = weakref.finalize(self, self._router.engine.close)
        self._close_engine.atexit = False  # A daemon thread may still be in a step then.

    # With a single union in place of these overloads, mypy would read any list as token ids.
    @overload
    def generate(
        self,
        prompts: Iterable[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]: ...

    @overload
    def generate(
        self,
        prompts: PromptType,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]: ...

    @overload
    def generate(
        self,
        prompts: None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        prompt_token_ids: list[int] | list[list[int]],
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]: ...

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One finished output per prompt, in order.

        `sampling_params`, `lora_request` and `priority` are one for all or one per prompt; None
        takes the model's defaults, and no adapter. If any prompt is refused, none is run. After an
        interrupt the next call works as usual. `prompt_token_ids` is older vLLM's way to give ids.
        """
        if prompts is not None and prompt_token_ids is not None:
            raise InvalidRequestError("give prompts or prompt_token_ids, not both", "prompts")
        self._check_open()
        self.check_generates()
        batch = as_batch(prompts if prompt_token_ids is None else prompt_token_ids)
        count, preparer = len(batch), self._preparer
        all_params = per_prompt(sampling_params, count, "sampling_params", self._final_only)
        loras = per_prompt(lora_request, count, "lora_request", preparer.choose_adapter)
        priorities = [priority or 0] * count if isinstance(priority, int | None) else priority
        check_one_per_prompt(priorities, count, "priority")

        def prepare(index: int) -> Generation:
            seed = preparer.seed_for(params := all_params[index])
            with indexed_errors("prompt", index, count):
                request = preparer.prepare(
                    batch[index],
                    params,
                    seed,
                    priority=priorities[index],
                    lora=loras[index],
                    stream_interval=min(count, _MOST_UNSEEN_TOKENS),
                )
            return Generation(request, self.tokenizer)

        generations: list[Generation] = []
        for first in range(0, count, _PROMPTS_BETWEEN_COLLECTIONS):
            with collector_paused():
                generations += map(prepare, range(first, count)[:_PROMPTS_BETWEEN_COLLECTIONS])
        self._run(generations, use_tqdm)
        with collector_paused():
            outputs = [generation.take() for generation in generations]
        return list(map(Generation.parse, generations, outputs))

    def chat(
        self,
        messages: Sequence[ChatMessage] | Sequence[Sequence[ChatMessage]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, object]] | None = None,
        documents: Sequence[Mapping[str, object]] | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        priority: int | Sequence[int] | None = None,
        tool_choice: Literal["none", "auto", "required"] | Mapping[str, object] | None = None,
        parallel_tool_calls: bool | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        chat_template_content_format: Literal["auto", "string", "openai"] = "auto",
        mm_processor_kwargs: Mapping[str, object] | None = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them; see `ChatPrompt` for the options.

        Each reply is also parsed into `content`, `reasoning` and `tool_calls`.
        """
        if chat_template_content_format not in ("auto", "string", "openai"):
            raise InvalidRequestError(
                "chat_template_content_format must be 'auto', 'string' or 'openai'; in each case "
                "a template gets a message's content in the form that it can show",
                "chat_template_content_format",
            )
        if self.takes_images:
            check_processor_kwargs(mm_processor_kwargs, self.args.mm_processor_kwargs)
        prompts = [
            ChatPrompt(
                conversation,
                tools=tools,
                documents=documents,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                tool_call_parser=tool_call_parser,
                reasoning_parser=reasoning_parser,
            )
            for conversation in _as_conversations(messages)
        ]
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
        )

    def beam_search(
        self,
        prompts: Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: LoRARequests = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """`generate` with `use_beam_search`, in vLLM's shapes.

        `concurrency_limit` has no effect, since the scheduler admits only what fits.
        """
        outputs = self.generate(
            prompts,
            as_sampling_params(params),
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
        )
        return [as_beam_search_output(each, params, self.tokenizer.decode) for each in outputs]

    def embed(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """One vector per prompt, in order. A prompt that is too long is refused, and then none
        is run, unless `truncate_prompt_tokens` allows cutting it."""
        options = PoolingOptions(
            pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request
        )
        return self._encode("embed", prompts, options, use_tqdm).embeddings()

    def classify(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """As `embed`, but each prompt gets the probability of each of a classifier's labels."""
        options = PoolingOptions(
            pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request
        )
        return self._encode("classify", prompts, options, use_tqdm).classes()

    def encode(
        self,
        prompts: PromptType | Iterable[PromptType],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
    ) -> list[EncodedOutput]:
        """As `embed`, for any task: `outputs.data` is an array, with a row for each token if the
        task is on tokens. A `pooling_task` that is not the model's is refused."""
        options = PoolingOptions(
            pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request
        )
        return self._encode(pooling_task, prompts, options, use_tqdm).encoded()

    def score(
        self,
        data_1: PromptType | Iterable[PromptType],
        data_2: PromptType | Iterable[PromptType],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, object] | None = None,
    ) -> list[ScoringRequestOutput]:
        """One score per text of `data_2`, against the only text of `data_1` or the one at its
        index. It is a cross-encoder's own score, or the cosine of two embeddings."""
        self._check_open()
        options = PoolingOptions(
            pooling_params, truncate_prompt_tokens, tokenization_kwargs, lora_request
        )
        job = self._pooling_preparer().score(*score_pairs(data_1, data_2), options)
        self._run([job], use_tqdm)
        return job.scores()

    def transcribe(
        self,
        audio: Audio | list[Audio],
        params: TranscriptionParams | Sequence[TranscriptionParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[Transcript]:
        """One transcript per recording, in order. If any is refused, none is run."""
        self._check_open()
        preparer, batch = self._speech_preparer(), audio if isinstance(audio, list) else [audio]
        jobs = []
        for index, each in enumerate(per_prompt(params, len(batch), "params", preparer.check)):
            with indexed_errors("recording", index, len(batch)):
                jobs.append(preparer.prepare(batch[index], each, preparer.seed_for(each)))
        self._run(jobs, use_tqdm)
        return [job.take() for job in jobs]

    def stats(self) -> EngineStats:
        """Counts of cache blocks and preemptions."""
        with self._lock:
            self._recover()
            return self._router.engine.stats()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """As `AsyncLLM.reset_prefix_cache`, though no request is ever running here."""
        self._control(ResetPrefixCache(reset_running_requests))
        return True

    def close(self) -> None:
        """Free the weights, the cache and the threads. Dropping the object does the same."""
        with self._lock:
            self._close_engine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._close_engine.alive:
            raise EngineStoppedError("this LLM was closed")
        if self.args.has_worker_processes or self.args.kv_transfer_config:
            check_not_forked(self._owner, "an LLM with worker processes or a KV connector")

    def _encode(
        self, task: PoolingTask | None, prompts: object, options: PoolingOptions, use_tqdm: bool
    ) -> PoolingJob:
        self._check_open()
        job = self._pooling_preparer().encode(task, as_batch(prompts), options)
        self._run([job], use_tqdm)
        return job

    def _final_only(self, given: object) -> SamplingParams:
        params = self._snapshot(given)
        params.output_kind = RequestOutputKind.FINAL_ONLY
        return params

    def _run(self, jobs: Sequence[Job], show_progress: bool) -> None:
        router, engine = self._router, self._router.engine
        pools = self.model_config.task != "generate"  # Then one job holds all the texts.
        total = sum(len(job.parts) for job in jobs) if pools else len(jobs)
        with self._lock, progress_bar(total, enabled=show_progress) as advance:
            self._check_open()
            self._recover()
            self._lifecycle.check_runs()
            self._needs_reset = True
            with collector_paused():
                for job in jobs:
                    router.add(job)
            while engine.has_work:
                outputs = engine.step()
                finished = router.deliver(outputs)
                tokens = sum([len(output.token_ids) for output in outputs])
                advance(len(outputs if pools else finished), tokens)
            self._needs_reset = False

    def _control(self, message: Control) -> None:
        with self._lock:
            self._check_open()
            self._recover()
            self._needs_reset = True
            self._router.engine.control(message)
            self._needs_reset = False

    def _recover(self) -> None:
        """Ctrl-C can interrupt any line, even of a handler, so the next call resets the engine."""
        if self._needs_reset and self._close_engine.alive:
            self._router.reset()
            self._needs_reset = False


def _as_conversations(
    messages: Sequence[ChatMessage] | Sequence[Sequence[ChatMessage]],
) -> list[Sequence[ChatMessage]]:
    if not isinstance(messages, list | tuple):
        raise InvalidRequestError(
            "messages must be a list of messages, or a list of such lists", "messages"
        )
    items = list(messages)
    return items if all(isinstance(item, list | tuple) for item in items) else [items]
