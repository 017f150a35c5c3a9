"""`speculative_config`: where drafts come from, and how long they may be."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tokenmill.config.choices import Quantization
from tokenmill.config.fields import check_section, read_section
from tokenmill.errors import ConfigError

_MOST_TOKENS = 64
_LONGEST_NGRAM = 16


@dataclass(frozen=True)
class NgramConfig:
    max_drafts: int
    sizes: range
    """The lengths of the suffixes that are looked up."""


@dataclass(frozen=True)
class DraftModelConfig:
    max_drafts: int
    model: str
    revision: str | None
    quantization: Quantization | None


@dataclass(frozen=True, kw_only=True)
class _Options:
    """As vLLM spells them."""

    method: Literal["ngram", "draft_model"] | None = None
    num_speculative_tokens: int | None = None
    model: str | None = None
    revision: str | None = None
    quantization: Quantization | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None

    def __post_init__(self) -> None:
        check_section(self, "speculative_config")


def read_speculation(given: Mapping[str, object] | None) -> NgramConfig | DraftModelConfig | None:
    if given is None:
        return None
    options = read_section(_Options, "speculative_config", given)
    model = None if options.model in ("ngram", "[ngram]") else options.model
    method = options.method or (options.model and ("draft_model" if model else "ngram"))
    count = options.num_speculative_tokens
    if not method:
        alone = "num_speculative_tokens alone is not enough; " if count is not None else ""
        raise _refuse(f'{alone}give "method": "ngram", or a draft "model"')
    if count is None:
        raise _refuse(f"the method {method!r} needs num_speculative_tokens, the longest draft")
    if not 1 <= count <= _MOST_TOKENS:
        raise _refuse(f"num_speculative_tokens must be from 1 to {_MOST_TOKENS}, got {count}")

    least, most = options.prompt_lookup_min, options.prompt_lookup_max
    if method == "draft_model":
        _refuse_any(method, prompt_lookup_min=least, prompt_lookup_max=most)
        if not model:
            raise _refuse("the method 'draft_model' needs model, the name of the draft model")
        return DraftModelConfig(count, model, options.revision, options.quantization)
    _refuse_any(method, model=model, revision=options.revision, quantization=options.quantization)
    least = 1 if least is None else least
    most = max(least, 4) if most is None else most
    if not 1 <= least <= most <= _LONGEST_NGRAM:
        raise _refuse(
            f"1 <= prompt_lookup_min <= prompt_lookup_max <= {_LONGEST_NGRAM} must hold, "
            f"got {least} and {most}"
        )
    return NgramConfig(count, range(least, most + 1))


def _refuse_any(method: str, **values: object) -> None:
    for name, value in values.items():
        if value is not None:
            raise _refuse(f"the method {method!r} has no use for {name}")


def _refuse(complaint: str) -> ConfigError:
    return ConfigError(f"speculative_config: {complaint}")
