"""`LLM`: a batch of prompts in, their replies out."""

import numbers
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Self, overload

from tokenmill.config.args import EngineArgs, keywords_of
from tokenmill.errors import EngineStoppedError, InvalidRequestError
from tokenmill.frontend.generation import Generation
from tokenmill.frontend.loaded import LoadedModel
from tokenmill.frontend.outputs import RequestOutput
from tokenmill.frontend.params import RequestOutputKind, SamplingParams
from tokenmill.frontend.progress import progress_bar
from tokenmill.frontend.prompts import ChatMessage, ChatPrompt, PromptType
from tokenmill.frontend.router import Router
from tokenmill.messages.request import EngineStats


class LLM(LoadedModel):
    """A model for offline work, which steps its engine in the calling thread. Public.

    The constructor takes the fields of `EngineArgs`. Calls from several threads take turns.
    """

    @keywords_of(EngineArgs)
    def __init__(self, args: EngineArgs) -> None:
        self._router = Router(self._load(args))
        self._turn = threading.RLock()
        self._needs_reset = False
        self._close_engine = weakref.finalize(self, self._router.engine.close)
        self._close_engine.atexit = False  # A daemon thread may still be in a step then.

    # Against one union, mypy would take any list for a list of token ids.
    @overload
    def generate(
        self,
        prompts: Iterable[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]: ...

    @overload
    def generate(
        self,
        prompts: PromptType,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]: ...

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One finished output per prompt, in order.

        `sampling_params` is one for all or one per prompt; None takes the model's defaults. If any
        prompt is refused, none is run. After an interrupt the next call works as usual.
        """
        self._check_open()
        batch = _as_batch(prompts)
        all_params = self._params_per_prompt(sampling_params, len(batch))
        priorities = [0] * len(batch) if priority is None else priority
        _check_one_per_prompt(priorities, len(batch), "priority")
        generations = []
        for index, (prompt, params) in enumerate(zip(batch, all_params, strict=True)):
            seed = self._preparer.seed_for(params)
            try:
                request = self._preparer.prepare(prompt, params, seed, priority=priorities[index])
            except InvalidRequestError as error:
                if len(batch) == 1:
                    raise
                raise InvalidRequestError(f"prompt {index}: {error}", error.param) from None
            generations.append(Generation(request, self.tokenizer))
        with self._turn:
            self._run(generations, use_tqdm)
        return [generation.take() for generation in generations]

    def chat(
        self,
        messages: Sequence[ChatMessage] | Sequence[Sequence[ChatMessage]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, object]] | None = None,
        documents: Sequence[Mapping[str, object]] | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the chat template."""
        prompts = [
            ChatPrompt(
                conversation,
                tools=tools,
                documents=documents,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
            )
            for conversation in _as_conversations(messages)
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, priority=priority)

    def stats(self) -> EngineStats:
        """Counts of cache blocks and preemptions."""
        with self._turn:
            return self._router.engine.stats()

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix, as a benchmark does between runs."""
        with self._turn:
            self._check_open()
            self._router.reset()
        return True

    def close(self) -> None:
        """Free the weights, the cache and the threads. Dropping the object does the same."""
        with self._turn:
            self._close_engine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._close_engine.alive:
            raise EngineStoppedError("this LLM was closed")

    def _params_per_prompt(self, given: object, count: int) -> list[SamplingParams]:
        if isinstance(given, list | tuple):
            _check_one_per_prompt(given, count, "sampling_params")
            return [self._final_only(params) for params in given]
        return [self._final_only(given)] * count

    def _final_only(self, given: object) -> SamplingParams:
        params = self._snapshot(given)
        params.output_kind = RequestOutputKind.FINAL_ONLY
        return params

    def _run(self, generations: Sequence[Generation], show_progress: bool) -> None:
        self._check_open()
        router, engine = self._router, self._router.engine
        # An interrupt can land anywhere, even in a handler, so the next call does the cleaning.
        if self._needs_reset:
            router.reset()
        self._needs_reset = True
        with progress_bar(len(generations), enabled=show_progress) as advance:
            for generation in generations:
                router.add(generation)
            while engine.has_work:
                outputs = engine.step()
                finished = router.deliver(outputs)
                advance(len(finished), sum([len(output.token_ids) for output in outputs]))
        self._needs_reset = False


def _as_batch(prompts: object) -> list[object]:
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], numbers.Integral):
        return [prompts]
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        return list(prompts)
    return [prompts]


def _as_conversations(
    messages: Sequence[ChatMessage] | Sequence[Sequence[ChatMessage]],
) -> list[Sequence[ChatMessage]]:
    if not isinstance(messages, list | tuple):
        raise InvalidRequestError(
            "messages must be a list of messages, or a list of such lists", "messages"
        )
    items = list(messages)
    return items if all(isinstance(item, list | tuple) for item in items) else [items]


def _check_one_per_prompt(values: object, count: int, param: str) -> None:
    if not isinstance(values, list | tuple) or len(values) != count:
        raise InvalidRequestError(
            f"{param} must be a list with one item per prompt ({count})", param
        )
