"""Checks a call of a pooling model against that model, and resolves it into engine sequences."""

import numbers
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from tokenmill.config.choices import PoolingTask
from tokenmill.config.sections import EngineConfig, PoolingConfig
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.cancellation import check_cancelled
from tokenmill.frontend.generate.preparation import ChosenAdapter, RequestPreparer
from tokenmill.frontend.pooling.encoding import ModelInput, PoolingEncoder, TokenizedText
from tokenmill.frontend.pooling.job import PooledText, PoolingJob
from tokenmill.frontend.pooling.pair_prompt import PairPrompt
from tokenmill.frontend.runtime.group import SequenceGroup
from tokenmill.frontend.text.encoding import PromptEncoder
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.arguments import as_batch, indexed_errors, per_prompt
from tokenmill.frontend.types.pooling_params import PoolingParams
from tokenmill.frontend.types.prompts import ChatPrompt, check_unicode, checked_token_ids
from tokenmill.messages.request import EngineRequest

_DOES: Mapping[PoolingTask, str] = {
    "embed": "gives a vector for each text",
    "classify": "is a cross-encoder or classifier",
    "token_embed": "gives a vector for each token",
    "token_classify": "classifies tokens",
}
_CALLS: Mapping[PoolingTask, str] = {
    "embed": "embed (/v1/embeddings)",
    "classify": "classify (/classify) or score (/v1/score)",
    "token_embed": "encode (/pooling)",
    "token_classify": "encode (/pooling)",
}
_MOST_TOKEN_NUMBERS = 2**23
"""In one reply of `AsyncLLM`: 8,192 tokens of 1,024 numbers, which are about 170 MB of JSON."""


@dataclass(frozen=True)
class PoolingOptions:
    """The keywords that all calls of a pooling model share, as the caller gave them."""

    pooling_params: object
    truncate_prompt_tokens: int | None
    tokenization_kwargs: Mapping[str, object] | None
    lora_request: object
    priority: int = 0
    request_id: str | None = None
    group: SequenceGroup | None = None
    """From `AsyncLLM`, where the call is one request among others."""


class _Input(NamedTuple):
    piece: TokenizedText
    special: bool
    """Whether it needs the tokenizer's special tokens. Token ids and chats have their own."""
    cache_salt: str


class _Settings(NamedTuple):
    params: PoolingParams
    lora: ChosenAdapter


def score_pairs(first: object, second: object) -> tuple[list[object], list[object]]:
    """Both sides as lists: one and any number, or the same number each."""
    queries, documents = as_batch(first), as_batch(second)
    if len(queries) not in (1, len(documents)):
        raise InvalidRequestError(
            f"scoring needs one query, or one for each of the {len(documents)} documents, "
            f"got {len(queries)}"
        )
    return queries, documents


class PoolingPreparer:
    """Safe to use from several threads. It raises `InvalidRequestError`, and queues nothing."""

    def __init__(
        self,
        config: EngineConfig,
        pooling: PoolingConfig,
        tokenizer: Tokenizer,
        requests: RequestPreparer,
        pair_prompt: PairPrompt | None,
    ) -> None:
        self._pair_prompt = pair_prompt
        self._model = config.model
        self._pooling = pooling
        self._requests = requests
        self._prompts = PromptEncoder(tokenizer, config.model)
        limit = min(config.model.max_model_len, config.scheduler.max_request_len)
        self._encoder = PoolingEncoder(tokenizer, limit, lower_case=pooling.lower_case)

    def count(self, queries: Sequence[object], documents: Sequence[object]) -> int:
        """The sequences that `score` will make."""
        return len(documents) + (len(queries) if self._model.task == "embed" else 0)

    def encode(
        self, task: object, prompts: Sequence[object], options: PoolingOptions
    ) -> PoolingJob:
        """For single texts. A `task` that is not the model's is refused."""
        if task is not None:
            self._check_task(task)
        settings = self._settings(options, len(prompts))
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if any(getattr(each.params, name) for each in settings):
                message = f"{name} applies only to scores; use truncate_prompt_tokens"
                raise InvalidRequestError(message, name)
        parts = self._texts(prompts, settings, options)
        if self._pooling.per_token and options.group is not None:
            _check_reply_size(parts, self._pooling.width)
        return PoolingJob(self._pooling, parts)

    def _check_task(self, task: object) -> None:
        name, own = self._model.name, self._pooling.task
        if task == own:
            return
        if task not in get_args(PoolingTask):
            raise InvalidRequestError(
                f"task must be one of {', '.join(get_args(PoolingTask))}, got {reprlib.repr(task)}",
                "task",
            )
        if self._pooling.labels is None and task in ("classify", "token_classify"):
            raise InvalidRequestError(f"{name} embeds texts, and has no labels", "model")
        cure = f"pooler_config={{'task': {task!r}}} (--pooler-config.task {task})"
        raise InvalidRequestError(
            f"{name} {_DOES[own]}: call {_CALLS[own]}. For {task}, load it with {cure}", "model"
        )

    def score(
        self, queries: Sequence[object], documents: Sequence[object], options: PoolingOptions
    ) -> PoolingJob:
        """The two are as `score_pairs` gives them."""
        self._check_task("embed" if self._pooling.labels is None else "classify")
        settings = self._settings(options, len(documents))
        if not documents:
            return PoolingJob(self._pooling, [])
        if self._model.task == "score":
            return PoolingJob(self._pooling, self._pairs(queries, documents, settings, options))
        if len(queries) == 1 and any(each != settings[0] for each in settings):
            queries = [*queries] * len(documents)
        parts = self._texts(queries, settings[: len(queries)], options, "query")
        parts += self._texts(documents, settings, options, "document")
        return PoolingJob(
            self._pooling,
            parts,
            [(i % len(queries), len(queries) + i) for i in range(len(documents))],
        )

    def _texts(
        self,
        prompts: Sequence[object],
        settings: Sequence[_Settings],
        options: PoolingOptions,
        noun: str = "input",
    ) -> list[PooledText]:
        special = _tokenization(options).get("add_special_tokens") is not False
        labels, parts = self._pooling.labels, []
        usual = labels.use_activation if labels else self._pooling.normalize
        for index, text in enumerate(self._inputs(prompts, self._pooling.prompt, noun)):
            with indexed_errors(noun, index, len(prompts)):
                params, piece, framed = settings[index].params, text.piece, special and text.special
                if noun == "query":
                    piece = piece.head(params.max_tokens_per_query)
                elif noun == "document":
                    room = self._encoder.room_beside(None, special=framed)
                    piece = _cut_document(piece, params, room)
                joined = self._encoder.single(piece, params.truncate_prompt_tokens, special=framed)
                parts.append(self._part(joined, text.cache_salt, settings[index], options, usual))
        return parts

    def _pairs(
        self,
        queries: Sequence[object],
        documents: Sequence[object],
        settings: Sequence[_Settings],
        options: PoolingOptions,
    ) -> list[PooledText]:
        if self._pooling.width != 1:
            raise InvalidRequestError(
                f"{self._model.name} has {self._pooling.width} labels, and a score needs one; "
                "call classify (/classify)",
                "model",
            )
        if _tokenization(options).get("add_special_tokens") is False:
            raise InvalidRequestError("a pair needs its special tokens", "add_special_tokens")
        firsts = self._inputs(queries, "" if self._pair_prompt else self._pooling.prompt, "query")
        first, parts = next(firsts), []
        for index, second in enumerate(self._inputs(documents, "", "document")):
            with indexed_errors("document", index, len(documents)):
                joined = self._pair(first.piece, second.piece, settings[index].params)
                salt = first.cache_salt or second.cache_salt
                parts.append(
                    self._part(joined, salt, settings[index], options, self._pooling.sigmoid)
                )
            first = next(firsts, first)
        return parts

    def _pair(
        self, query: TokenizedText, document: TokenizedText, params: PoolingParams
    ) -> ModelInput:
        query, keep = query.head(params.max_tokens_per_query), params.truncate_prompt_tokens
        document = _cut_document(document, params, self._encoder.room_beside(query))
        if self._pair_prompt is None:
            return self._encoder.pair(query, document, keep)
        if keep is None and params.max_tokens_per_doc:  # The template takes some of that room.
            keep = -1
        return self._encoder.prompted_pair(self._pair_prompt, query, document, keep)

    def _inputs(self, prompts: Sequence[object], prefix: str, noun: str) -> Iterator[_Input]:
        given: list[tuple[TokenizedText | None, bool, str]] = []
        texts = []
        for index, prompt in enumerate(prompts):
            check_cancelled()
            with indexed_errors(noun, index, len(prompts)):
                text, ids, salt = self._prompts.unpack(prompt)
                if ids is None and text is not None:
                    check_unicode(text, noun)
                    is_plain = not isinstance(prompt, ChatPrompt)
                    texts.append(prefix + text if is_plain else text)
                    given.append((None, is_plain, salt))
                else:
                    piece = TokenizedText(checked_token_ids(ids, self._model.vocab_size, noun))
                    given.append((piece, False, salt))
        pieces = self._encoder.pieces(texts)
        return (_Input(piece or next(pieces), special, salt) for piece, special, salt in given)

    def _part(
        self,
        joined: ModelInput,
        salt: str,
        settings: _Settings,
        options: PoolingOptions,
        usual: bool,
    ) -> PooledText:
        """`usual`: whether it gets its activation, if the request does not say."""
        check_cancelled()
        if not joined.ids:
            raise InvalidRequestError("the input is empty", "prompt")
        params, pooling = settings.params, self._pooling
        sequence = EngineRequest(
            self._requests.sequence_id(),
            # A tokenizer can have more tokens than its model.
            tuple(checked_token_ids(joined.ids, self._model.vocab_size, "prompt")),
            max_tokens=0,
            priority=self._requests.priority(options.priority),
            cache_salt=salt,
            adapter=settings.lora.adapter,
            second_text=joined.second_text if pooling.has_token_types else None,
        )
        if options.group is not None:
            sequence = options.group.add(sequence)
        asked = params.use_activation if params.normalize is None else params.normalize
        return PooledText(
            self._requests.request_id(options.request_id),
            sequence,
            params.dimensions or pooling.dimensions,
            usual if asked is None else asked,
            settings.lora.request,
        )

    def _settings(self, options: PoolingOptions, count: int) -> list[_Settings]:
        keep = _truncation(options)
        params = per_prompt(
            options.pooling_params, count, "pooling_params", lambda it: self._params(it, keep)
        )
        adapters = per_prompt(
            options.lora_request, count, "lora_request", self._requests.choose_adapter
        )
        return list(map(_Settings, params, adapters))

    def _params(self, given: object, keep: int | None) -> PoolingParams:
        if not isinstance(given, PoolingParams | None):
            raise InvalidRequestError(
                f"pooling_params must be a PoolingParams, got {reprlib.repr(given)}",
                "pooling_params",
            )
        if given is None:
            return PoolingParams(truncate_prompt_tokens=keep)
        params = given.clone() if keep is None else replace(given, truncate_prompt_tokens=keep)
        if params.task not in (None, "score"):
            self._check_task(params.task)
        if self._model.task == "score":
            for name in ("dimensions", "normalize"):
                if getattr(params, name) is not None:
                    raise InvalidRequestError(f"{name} does not apply to a classifier", name)
        if (params.dimensions or 0) > self._pooling.width:
            raise InvalidRequestError(
                f"dimensions is {params.dimensions}, but the model has {self._pooling.width}",
                "dimensions",
            )
        return params


def _check_reply_size(parts: Sequence[PooledText], width: int) -> None:
    count = width * sum(len(part.sequence.prompt) for part in parts)
    if count > _MOST_TOKEN_NUMBERS:
        raise InvalidRequestError(
            f"the reply would hold {count} numbers, {width} for each token, but at most "
            f"{_MOST_TOKEN_NUMBERS} are allowed; send fewer inputs at a time",
            "prompt",
        )


def _cut_document(piece: TokenizedText, params: PoolingParams, room: int) -> TokenizedText:
    """To `max_tokens_per_doc`, and then to `room` unless the query has left none."""
    if (most := params.max_tokens_per_doc) is None:
        return piece
    return piece.head(min(most, room) if room > 0 else most)


_TOKENIZATION_KEYS = ("add_special_tokens", "truncation", "max_length", "truncate_prompt_tokens")


def _tokenization(options: PoolingOptions) -> Mapping[str, object]:
    given = options.tokenization_kwargs or {}
    if not isinstance(given, Mapping) or not set(given) <= set(_TOKENIZATION_KEYS):
        raise InvalidRequestError(
            f"tokenization_kwargs takes only {', '.join(_TOKENIZATION_KEYS)}, "
            f"got {reprlib.repr(given)}",
            "tokenization_kwargs",
        )
    return given


def _truncation(options: PoolingOptions) -> int | None:
    """vLLM's releases spell it in three ways, besides the field of `PoolingParams`."""
    given = _tokenization(options)
    keep = given.get("truncate_prompt_tokens", options.truncate_prompt_tokens)
    truncation = given.get("truncation", "max_length" in given)
    if truncation not in (None, False, True, "longest_first"):
        raise InvalidRequestError(f"truncation={truncation!r} is not supported", "truncation")
    if truncation:
        keep = given.get("max_length") or -1
    if keep is None or isinstance(keep, numbers.Integral):
        return None if keep is None else int(keep)
    raise InvalidRequestError(
        f"truncate_prompt_tokens must be an integer, got {reprlib.repr(keep)}",
        "truncate_prompt_tokens",
    )
