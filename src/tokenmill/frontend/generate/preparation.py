"""Checks a request against the model and the cache, and resolves it into engine sequences."""

import dataclasses
import functools
import hashlib
import itertools
import numbers
import random
import reprlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.config.sections import EngineConfig
from tokenmill.engine.options import hub_access
from tokenmill.errors import ContextLengthError, InvalidRequestError
from tokenmill.frontend.cancellation import check_cancelled
from tokenmill.frontend.chat.image_marks import ImageTokens
from tokenmill.frontend.chat.reader import ReplyReader
from tokenmill.frontend.chat.turn import ChatTurn, TurnPlanner
from tokenmill.frontend.generate.completeness import CompletenessCheck
from tokenmill.frontend.generate.constraints import ConstraintBuilder
from tokenmill.frontend.generate.listing import token_listing
from tokenmill.frontend.generate.recipes import PortableConstraint, Recipe
from tokenmill.frontend.generate.reply_text import ReplyText
from tokenmill.frontend.images.inputs import split_images
from tokenmill.frontend.images.loading import ImageLoader, Kept, Loaded, kept_part, why_no_images
from tokenmill.frontend.runtime.admission import Ticket
from tokenmill.frontend.runtime.group import SequenceGroup
from tokenmill.frontend.runtime.threads import lane_for_params
from tokenmill.frontend.text.detokenizer import Detokenizer
from tokenmill.frontend.text.encoding import EncodedPrompt, PromptEncoder
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.frontend.types.prompts import ChatPrompt, checked_token_ids
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.lora.request import LoRARequest
from tokenmill.lora.store import AdapterStore
from tokenmill.messages.adapter import Adapter
from tokenmill.messages.request import EngineRequest, RequestId, Sampling, TokenListing
from tokenmill.models.registry import describe_model
from tokenmill.models.towers.images import ImageProcessor, ProcessedImage

_SEEDS = 2**64
_MAX_BIAS = 100.0
# Below these, sampling is greedy in all but name, and float32 would underflow.
_MIN_TEMPERATURE = 1e-5
_MIN_TOP_P = 1e-9
_FEW_TOKENS = 2048
_KEYS_OF_IDS = frozenset({"prompt_token_ids", "cache_salt"})


class ChosenAdapter(NamedTuple):
    request: LoRARequest | None
    adapter: Adapter | None


BASE_MODEL = ChosenAdapter(None, None)


class PreparedChoice(NamedTuple):
    sequence: EngineRequest
    constraint: TokenConstraint | None
    text: ReplyText | None
    """None if `detokenize` is off."""
    reader: ReplyReader | None = None
    """For a chat that has text."""


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    """A request that the engine is sure to accept. The first four fields are public."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    choices: Sequence[PreparedChoice]
    eos_token_ids: frozenset[int]
    lora_request: LoRARequest | None
    ticket: Ticket | None = None
    """From `AsyncLLM.prepare`."""


_Constraints: TypeAlias = tuple[TokenConstraint | None, Callable[[], CompletenessCheck] | None]


@dataclass
class SharedSettings:
    """What prompts with the same params have in common, resolved with the first of them.

    Each of these can be megabytes, and a request can have thousands of prompts.
    """

    params: SamplingParams | None = None
    sampling: Sampling | None = None
    stop_token_ids: frozenset[int] | None = None
    listing: TokenListing | None = None
    constraints: dict[str, _Constraints] = dataclasses.field(default_factory=dict)
    """By the stage of reasoning at which a prompt ends."""


def is_trivial(prompt: object, params: SamplingParams) -> bool:
    """Whether it takes less time to prepare than to hand to a thread: a few ids, and no grammar."""
    if isinstance(prompt, dict) and prompt.keys() <= _KEYS_OF_IDS:
        prompt = prompt.get("prompt_token_ids")
    return (
        isinstance(prompt, list)
        and len(prompt) <= _FEW_TOKENS
        and params.structured_outputs is None
        and params.thinking_token_budget is None
        and not (params.logit_bias or params.allowed_token_ids or params.bad_words)
    )


class RequestPreparer:
    """Safe to use from several threads."""

    def __init__(
        self,
        args: EngineArgs,
        config: EngineConfig,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        processor: ImageProcessor | None = None,
    ) -> None:
        self.adapters = AdapterStore(
            config.model,
            config.adapters,
            lambda: describe_model(checkpoint, args.runner).token_tables,
            hub_access(args),
        )
        self._vocab_size = config.model.vocab_size
        self._max_model_len = config.model.max_model_len
        self._speech = speech = config.model.speech
        self._max_request_len = config.scheduler.max_request_len - (
            speech.text_start if speech else 0
        )
        self._logprobs_mode = args.logprobs_mode
        self._max_logprobs = self._vocab_size if args.max_logprobs == -1 else args.max_logprobs
        self._has_priorities = config.scheduler.policy == "priority"
        self._eos_token_ids = frozenset(
            id_ for id_ in checkpoint.eos_token_ids if 0 <= id_ < self._vocab_size
        )
        self._tokenizer = tokenizer
        self.turns = TurnPlanner(checkpoint, args)
        self.images = ImageLoader(args, processor, self._max_model_len) if processor else None
        self._no_images = why_no_images(args)
        if processor and processor.marker:  # A stand-in tokenizer may have no text for it.
            placeholder = tokenizer.convert_ids_to_tokens(processor.placeholder_id)
            tokenizer.image_tokens = ImageTokens(processor.marker, placeholder or processor.marker)
        self._encoder = PromptEncoder(tokenizer, config.model, processor)
        self._constraints = ConstraintBuilder(
            checkpoint, self._vocab_size, args.max_bad_words_chars, args.max_schema_steps
        )
        self._seeds = (
            random.SystemRandom() if args.seed is None else random.Random(args.seed % _SEEDS)
        )
        self.makes_portable_constraints = False
        """Whether constraints must reach an engine in another process."""
        self._request_numbers = itertools.count()
        self._sequence_numbers = itertools.count()

    def request_id(self, given: str | None) -> str:
        return str(next(self._request_numbers)) if given is None else given

    def sequence_id(self) -> RequestId:
        return RequestId(next(self._sequence_numbers))

    def choose_adapter(self, lora_request: object) -> ChosenAdapter:
        """It may read or download files."""
        adapter = self.adapters.get(lora_request)
        return ChosenAdapter(
            lora_request if isinstance(lora_request, LoRARequest) else None, adapter
        )

    def seed_for(self, params: SamplingParams) -> int:
        """Call this in order of arrival, so that the engine's `seed` reproduces a run."""
        if params.seed is None or params.seed == -1:  # vLLM's other spelling of no seed
            return self._seeds.getrandbits(64)
        return params.seed % _SEEDS

    def prepare(
        self,
        prompt: object,
        params: SamplingParams,
        seed: int,
        *,
        request_id: str | None = None,
        priority: int = 0,
        add_special_tokens: bool | None = None,
        shown_token_ids: Collection[int] = (),
        lora: ChosenAdapter = BASE_MODEL,
        group: SequenceGroup | None = None,
        reasoning_parser: str | None = None,
        shared: SharedSettings | None = None,
        images: Sequence[ProcessedImage] | None = None,
        stream_interval: int = 1,
    ) -> PreparedRequest:
        """`params` must be a private copy. Raises `InvalidRequestError`, and queues nothing.

        `images` are for a prompt that the image loader has already taken them from.
        """
        window = None
        if self._speech:
            from tokenmill.frontend.audio.prompts import split_window

            prompt, window = split_window(
                prompt, params, self._speech, self._vocab_size, self._encoder, self._tokenizer
            )
        if images is None:
            prompt, images = self._load_images(prompt, kept_part(params))
        shared = shared or SharedSettings()
        if self._tokenizer.is_skipped:
            params = shared.params = self._without_text(prompt, shared.params or params)
        turn, grammar_field = None, "structured_outputs" if params.structured_outputs else "tools"
        if isinstance(prompt, ChatPrompt):
            if params.truncate_prompt_tokens is None:
                self._encoder.check_message_count(prompt)
            turn = self.turns.plan(prompt, params.structured_outputs)
            prompt, shown_token_ids = turn.prompt, turn.shown_token_ids.union(shown_token_ids)
            reasoning_parser = turn.plan.reasoning_parser
            if turn.structured_outputs is not params.structured_outputs:
                params = dataclasses.replace(params, structured_outputs=turn.structured_outputs)
        encoded = self._encoder.encode(
            prompt,
            add_special_tokens=add_special_tokens,
            keep=self._tokens_to_keep(params),
            keep_start=params.truncation_side == "right",
            images=images,
        )
        max_tokens = self._max_tokens(encoded, params)
        eos_token_ids = frozenset() if params.ignore_eos else self._eos_token_ids
        if shared.stop_token_ids is None:
            asked = self._ids(params.stop_token_ids, "stop_token_ids")
            shared.stop_token_ids = eos_token_ids.union(asked)
        sampling = shared.sampling = shared.sampling or self.sampling(params, seed)
        if sampling.seed != seed:
            sampling = dataclasses.replace(sampling, seed=seed)
        if params.use_beam_search and self._logprobs_mode != "raw_logprobs":
            raise InvalidRequestError(
                f"a beam search needs raw logprobs, but logprobs_mode is {self._logprobs_mode!r}",
                "use_beam_search",
            )
        listing = shared.listing = shared.listing or token_listing(
            params, shared.stop_token_ids, self._vocab_size, self._max_logprobs
        )
        logprobs = self._num_logprobs(params.logprobs, "logprobs")
        if params.logprob_token_ids or (listing and logprobs is None):
            logprobs = 0
        first = EngineRequest(
            id=self.sequence_id(),
            prompt=tuple(encoded.token_ids),
            max_tokens=max_tokens,
            sampling=sampling,
            stop_token_ids=shared.stop_token_ids,
            min_tokens=min(params.min_tokens, max_tokens),
            logprobs=logprobs,
            listing=listing,
            prompt_logprobs=self._num_logprobs(params.prompt_logprobs, "prompt_logprobs"),
            priority=self.priority(priority),
            cache_salt=encoded.cache_salt,
            adapter=lora.adapter,
            media=encoded.media,
            stream_interval=1 if params.stop else stream_interval,  # The engine knows no text.
        )
        if self._speech and window:
            from tokenmill.frontend.audio.prompts import after_window

            first = after_window(first, window, self._speech)
        if group is not None:
            first = group.add(first, params.n, open_ended=params.max_tokens is None)
        sequences = [first, *(self._child_request(first, index) for index in range(1, params.n))]
        # The text that the reply continues. SentencePiece drops a space at the start of a text.
        preceding: Sequence[int] | None = first.prompt
        if grammar_field == "structured_outputs":
            preceding = None  # The form covers even a leading space.
        elif turn is not None and not turn.prompt.continue_final_message:
            preceding = ()
        with renamed_fields(structured_outputs=grammar_field):
            # A chat's grammar comes from its own tools.
            known = shared.constraints if turn is None else {}
            start, check = self._constraints_of(first, params, reasoning_parser, known)
        new_detokenizer = functools.partial(
            self._tokenizer.detokenizer,
            preceding,
            skip_special_tokens=params.skip_special_tokens,
            shown=shown_token_ids,
        )
        choices = [
            self._choice(each, params, new_detokenizer(), turn, start and start.fork(), check)
            for each in sequences
        ]
        return PreparedRequest(
            self.request_id(request_id),
            encoded.text,
            encoded.token_ids,
            params,
            choices,
            eos_token_ids,
            lora.request,
        )

    def chat_token_ids(
        self, chat: object, images: Sequence[ProcessedImage] | None, special: bool
    ) -> list[int]:
        """The ids that `prepare` would make of a chat, however many."""
        if images is None:
            chat, images = self._load_images(chat, "end")
        if not isinstance(chat, ChatPrompt):
            raise InvalidRequestError("only a string or a ChatPrompt can be tokenized", "prompt")
        return self._encoder.whole_chat(self.turns.plan(chat, None).prompt, images, special)

    def _load_images(self, prompt: object, kept: Kept) -> Loaded:
        if self.images is None:
            return split_images(prompt, 0, self._no_images)[0], ()
        return self.images.load(prompt, kept)

    def _without_text(self, prompt: object, params: SamplingParams) -> SamplingParams:
        if isinstance(prompt, ChatPrompt):
            self._tokenizer.require("messages")
        for name in ("stop", "structured_outputs", "bad_words", "thinking_token_budget"):
            if getattr(params, name) not in (None, "", [], ()):
                self._tokenizer.require(name)
        return dataclasses.replace(params, detokenize=False) if params.detokenize else params

    def _constraints_of(
        self,
        sequence: EngineRequest,
        params: SamplingParams,
        reasoning_parser: str | None,
        known: dict[str, _Constraints],
    ) -> _Constraints:
        stage = self._constraints.stage(
            params.structured_outputs, sequence.prompt, reasoning_parser
        )
        # A thinking budget counts the tokens of reasoning that its own prompt has.
        if stage not in known or params.thinking_token_budget is not None:
            known[stage] = (
                self._constraint(sequence, params, reasoning_parser),
                self._completeness(sequence, params, reasoning_parser),
            )
        return known[stage]

    def _constraint(
        self, sequence: EngineRequest, params: SamplingParams, reasoning_parser: str | None
    ) -> TokenConstraint | None:
        recipe = Recipe(
            params.structured_outputs,
            self._ids(params.allowed_token_ids, "allowed_token_ids") or None,
            params.bad_words,
            sequence.stop_token_ids,
            sequence.prompt,
            params.thinking_token_budget,
            reasoning_parser,
        )
        start = self._constraints.build(*recipe)
        if start is not None and self.makes_portable_constraints:
            return PortableConstraint.of(start, recipe, lane_for_params(params))
        return start

    def _completeness(
        self, sequence: EngineRequest, params: SamplingParams, reasoning_parser: str | None
    ) -> Callable[[], CompletenessCheck] | None:
        """Makes each choice's check of whether a stop string may end its structured reply."""
        if params.structured_outputs is None or not params.stop:
            return None
        # The check asks if the grammar allows EOS. Without an EOS token, use the last id.
        end = min(self._eos_token_ids, default=self._vocab_size - 1)
        start = self._constraints.build(
            params.structured_outputs, None, None, [end], sequence.prompt, None, reasoning_parser
        )
        if start is None:
            return None
        return functools.partial(CompletenessCheck, start, self._tokenizer.bytes_by_id, end)

    def _choice(
        self,
        sequence: EngineRequest,
        params: SamplingParams,
        detokenizer: Detokenizer,
        turn: ChatTurn | None,
        constraint: TokenConstraint | None,
        new_check: Callable[[], CompletenessCheck] | None,
    ) -> PreparedChoice:
        check_cancelled()
        prompt = sequence.prompt
        if not params.detokenize:
            return PreparedChoice(sequence, constraint, None)
        check = new_check() if new_check else None
        reader = None
        if turn is not None:
            hidden = turn.plan.marker_token_ids & detokenizer.hidden
            markers = {i: self._tokenizer.token_text(i) for i in hidden}
            reader = ReplyReader(functools.partial(turn.plan.parser, prompt), markers)
        return PreparedChoice(sequence, constraint, ReplyText(detokenizer, params, check), reader)

    def _tokens_to_keep(self, params: SamplingParams) -> int | None:
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        limit = min(self._max_model_len, self._max_request_len)
        reply = params.max_tokens
        if reply == 0:
            return min(self._max_model_len, self._max_request_len - 1)
        return limit - (reply if reply is not None and reply < limit else 1)

    def _max_tokens(self, prompt: EncodedPrompt, params: SamplingParams) -> int:
        """`max_tokens`, capped by the end of the context."""
        length, asked = len(prompt.token_ids), params.max_tokens
        if not length:
            raise InvalidRequestError("the prompt is empty", prompt.param)
        room = self._max_model_len - length
        if room < 0 or (room == 0 and asked != 0):
            excess = f"the prompt has {length} tokens"
            excess += "" if room else ", which leaves no room for a reply"
            raise ContextLengthError.of(self._max_model_len, excess, prompt.param)
        cache_room = self._max_request_len - length
        if cache_room <= 0:
            raise ContextLengthError.of(
                self._max_request_len,
                f"the prompt has {length} tokens and its reply needs one more. The KV cache holds "
                "no longer request; shorten it, or raise kv_cache_memory_bytes",
                prompt.param,
            )
        reply = min(room, cache_room if asked is None else asked)
        if reply > cache_room:
            raise InvalidRequestError(
                f"the KV cache holds a request of at most {self._max_request_len} tokens, but this "
                f"one has {length} in its prompt and needs {reply} more for its reply; "
                "shorten it, or raise kv_cache_memory_bytes",
                "max_tokens",
            )
        return reply

    def sampling(self, params: SamplingParams, seed: int) -> Sampling:
        bias = params.logit_bias or {}
        amounts = (max(-_MAX_BIAS, min(float(amount), _MAX_BIAS)) for amount in bias.values())
        greedy = params.temperature < _MIN_TEMPERATURE or params.top_p < _MIN_TOP_P
        return Sampling(
            seed=seed,
            temperature=0.0 if greedy else float(params.temperature),
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=1.0 if greedy else float(params.top_p),
            min_p=float(params.min_p),
            repetition_penalty=float(params.repetition_penalty),
            frequency_penalty=float(params.frequency_penalty),
            presence_penalty=float(params.presence_penalty),
            logit_bias=tuple(zip(self._ids(list(bias), "logit_bias"), amounts, strict=True)),
        )

    def _child_request(self, first: EngineRequest, index: int) -> EngineRequest:
        """Another of the `n` choices. Its seed is hashed, so seeds 7 and 8 share no choice."""
        digest = hashlib.blake2b(f"{first.sampling.seed}/{index}".encode(), digest_size=8).digest()
        return dataclasses.replace(
            first,
            id=self.sequence_id(),
            sampling=dataclasses.replace(first.sampling, seed=int.from_bytes(digest, "little")),
            prompt_logprobs=None,
        )

    def _ids(self, values: Sequence[int] | None, param: str) -> list[int]:
        return checked_token_ids(values, self._vocab_size, param) if values else []

    def _num_logprobs(self, asked: int | None, param: str) -> int | None:
        if asked is None:
            return None
        count = self._vocab_size if asked == -1 else min(asked, self._vocab_size)
        if count > self._max_logprobs:
            raise InvalidRequestError(
                f"{param} is {asked}, but max_logprobs allows at most {self._max_logprobs}", param
            )
        return count

    def priority(self, priority: object) -> int:
        if not isinstance(priority, (int, numbers.Integral)):
            raise InvalidRequestError(
                f"priority must be an integer, got {reprlib.repr(priority)}", "priority"
            )
        if priority and not self._has_priorities:
            raise InvalidRequestError("priority needs scheduling_policy='priority'", "priority")
        return int(priority)
