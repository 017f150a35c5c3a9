"""`SamplingParams`: what a request asks for, checked as far as is possible without a model."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from tokenmill.config.fields import mistyped_fields, simplify_fields
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.field_rules import SAMPLING_RULES, screens_keywords
from tokenmill.frontend.types.prompts import check_unicode
from tokenmill.frontend.types.structured import StructuredOutputsParams

MAX_CHOICES = 1024
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096

_COLLECTIONS = list, tuple, Mapping
_MAX_ITEMS = {
    "stop": MAX_STOP_STRINGS,
    "bad_words": 2**14,
    # Above the size of any vocabulary.
    **dict.fromkeys(
        ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias"), 2**19
    ),
}

# Temperature and repetition penalty are bounded so that a logit scaled by them stays finite.
_RANGES: Mapping[str, tuple[float, float | None]] = {
    "n": (1, MAX_CHOICES),
    "temperature": (0, 10**6),
    "top_k": (-1, None),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 10**6),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "min_tokens": (0, None),
    "max_tokens": (0, None),
    "logprobs": (-1, None),
    "prompt_logprobs": (-1, None),
    "thinking_token_budget": (-1, None),
    "length_penalty": (-32, 32),  # Any length to this power is a finite, positive float.
}

_NOT_FOR_BEAMS = "frequency_penalty", "presence_penalty", "logit_bias", "logprob_token_ids", "stop"


class RequestOutputKind(enum.Enum):
    """What each output of `AsyncLLM.generate` holds. Public."""

    CUMULATIVE = 0
    """The whole reply so far."""
    DELTA = 1
    """What is new since the previous output."""
    FINAL_ONLY = 2
    """The whole reply, once, at its end."""


def check_truncation(count: int | None) -> None:
    if count is not None and count < 1 and count != -1:
        raise InvalidRequestError(
            f"truncate_prompt_tokens must be positive, or -1, got {count}", "truncate_prompt_tokens"
        )


@screens_keywords(SAMPLING_RULES)
@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to continue a prompt, under vLLM's names. Public.

    Fields may be changed after construction. A request takes a checked copy when it is submitted.
    """

    n: int = 1
    """How many replies to generate."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 or -1 keeps all tokens."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    """Added to the logits of these token ids, after clamping to [-100, 100]."""
    seed: int | None = None
    """Any integer, taken modulo 2**64."""

    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    min_tokens: int = 0
    """Nothing stops the reply within its first `min_tokens` tokens."""
    max_tokens: int | None = 16
    """An upper bound. None runs to the end of the context; 0 only reads the prompt."""
    ignore_eos: bool = False

    logprobs: int | None = None
    """Return each generated token's logprob, and those of this many top tokens; -1 means all."""
    prompt_logprobs: int | None = None
    """The same for each token of the prompt."""
    logprob_token_ids: Sequence[int] | None = None
    """At each generated position, return the logprobs of these tokens in place of the top ones."""

    use_beam_search: bool = False
    """Return the `n` best sequences of a beam search of that width, in place of `n` samples."""
    length_penalty: float = 1.0
    """Finished beams are ranked by their logprob, divided by their length to this power."""

    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    """The model's reasoning is ended after this many tokens; -1 sets no limit."""

    truncate_prompt_tokens: int | None = None
    """Keep only this many tokens of the prompt; -1 keeps as many as leave room for the reply."""
    truncation_side: Literal["left", "right"] | None = None
    """The side of the prompt that loses tokens. By default the left, so its end is kept."""
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        for name, count in _MAX_ITEMS.items():  # First, since the other checks read every item.
            items = getattr(self, name)
            if items is not None and isinstance(items, _COLLECTIONS) and len(items) > count:
                raise InvalidRequestError(
                    f"{name} takes at most {count} items, got {len(items)}", name
                )
        simplify_fields(self)
        for name, complaint in mistyped_fields(self):
            raise InvalidRequestError(complaint, name)
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and (value < least or (most is not None and value > most)):
                bounds = f"at least {least}" if most is None else f"from {least} to {most}"
                raise InvalidRequestError(f"{name} must be {bounds}, got {value}", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})",
                "min_tokens",
            )
        check_truncation(self.truncate_prompt_tokens)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise InvalidRequestError("allowed_token_ids must not be empty", "allowed_token_ids")
        self._check_texts()
        self._check_beam_search()

        # Own every container, and make the lists that vLLM programs append to.
        self.stop = list(self.stop_strings)
        self.stop_token_ids = list(self.stop_token_ids or ())
        self.bad_words = list(self.bad_words or ())
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = list(self.allowed_token_ids)
        if self.logprob_token_ids is not None:
            self.logprob_token_ids = list(self.logprob_token_ids)
        if self.logit_bias is not None:
            self.logit_bias = dict(self.logit_bias)

    @classmethod
    def from_optional(cls, **keywords: object) -> Self:
        """None stands for a field's default, except for `max_tokens`."""
        construct: Callable[..., Self] = cls
        return construct(
            **{k: v for k, v in keywords.items() if v is not None or k == "max_tokens"}
        )

    @property
    def guided_decoding(self) -> StructuredOutputsParams | None:
        """The older name of `structured_outputs`."""
        return self.structured_outputs

    @guided_decoding.setter
    def guided_decoding(self, value: StructuredOutputsParams | None) -> None:
        self.structured_outputs = value

    @property
    def returns_logprobs(self) -> bool:
        return self.logprobs is not None or bool(self.logprob_token_ids)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def clone(self) -> Self:
        """An independent copy, checked anew."""
        return dataclasses.replace(self)

    def _check_beam_search(self) -> None:
        if not self.use_beam_search:
            if self.length_penalty != 1:
                raise InvalidRequestError("length_penalty needs use_beam_search", "length_penalty")
            return
        if self.max_tokens == 0:
            raise InvalidRequestError(
                "max_tokens must be at least 1 in a beam search", "max_tokens"
            )
        names = [name for name in _NOT_FOR_BEAMS if getattr(self, name)]
        if self.repetition_penalty != 1:
            names.append("repetition_penalty")
        if names:
            raise InvalidRequestError(
                f"{', '.join(names)} cannot be used in a beam search, which ranks by the model's "
                "own logprobs; it takes stop_token_ids, allowed_token_ids, bad_words and "
                "structured_outputs",
                names[0],
            )

    def _check_texts(self) -> None:
        stops = self.stop_strings
        if stops and not self.detokenize:
            raise InvalidRequestError("stop strings need detokenize=True", "stop")
        for name, texts in (("stop", stops), ("bad_words", self.bad_words or ())):
            for text in texts:
                if not text:
                    raise InvalidRequestError(f"{name} must not hold an empty string", name)
                if len(text) > MAX_STOP_LENGTH:
                    raise InvalidRequestError(
                        f"{name} takes strings of at most {MAX_STOP_LENGTH} characters", name
                    )
                check_unicode(text, name)
