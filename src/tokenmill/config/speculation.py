"""`speculative_config`: where drafts come from, and how long they may be."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal, TypeAlias, get_args

from tokenmill.config.choices import Quantization
from tokenmill.config.fields import check_section, read_section
from tokenmill.errors import ConfigError

_MOST_TOKENS = 64
_LONGEST_NGRAM = 16
_MTP_TOKENS = 4
"""The default, since vLLM needs no number for a model's own head."""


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


@dataclass(frozen=True)
class DraftHeadConfig:
    max_drafts: int
    method: Literal["mtp", "eagle3"]
    model: str | None
    revision: str | None


Speculation: TypeAlias = NgramConfig | DraftModelConfig | DraftHeadConfig

_MtpName = Literal[
    "mtp", "qwen3_5_mtp", "qwen3_next_mtp", "deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp"
]


@dataclass(frozen=True, kw_only=True)
class _Options:
    """As vLLM spells them."""

    method: Literal["ngram", "draft_model", "eagle3", _MtpName] | None = None
    num_speculative_tokens: int | None = None
    model: str | None = None
    revision: str | None = None
    quantization: Quantization | None = None
    draft_tensor_parallel_size: Literal[1] | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None

    def __post_init__(self) -> None:
        check_section(self, "speculative_config")


def read_speculation(given: Mapping[str, object] | None) -> Speculation | None:
    if given is None:
        return None
    options = read_section(_Options, "speculative_config", given)
    model = None if options.model in ("ngram", "[ngram]") else options.model
    method = options.method or (options.model and _implied_method(model))
    count = options.num_speculative_tokens
    if method in get_args(_MtpName):
        method, count = "mtp", _MTP_TOKENS if count is None else count
    if not method:
        alone = "num_speculative_tokens alone is not enough; " if count is not None else ""
        raise _refuse(f'{alone}give "method": "ngram" or "mtp", or a draft "model"')
    if count is None:
        raise _refuse(f"the method {method!r} needs num_speculative_tokens, the longest draft")
    if not 1 <= count <= _MOST_TOKENS:
        raise _refuse(f"num_speculative_tokens must be from 1 to {_MOST_TOKENS}, got {count}")

    least, most = options.prompt_lookup_min, options.prompt_lookup_max
    if method != "ngram":
        _refuse_any(method, prompt_lookup_min=least, prompt_lookup_max=most)
        if method == "mtp":
            _refuse_any(method, revision=options.revision, quantization=options.quantization)
            return DraftHeadConfig(count, "mtp", model, None)
        if not model:
            raise _refuse(f"the method {method!r} needs model, the name of the draft model")
        if method == "draft_model":
            return DraftModelConfig(count, model, options.revision, options.quantization)
        _refuse_any(method, quantization=options.quantization)
        return DraftHeadConfig(count, "eagle3", model, options.revision)
    _refuse_any(method, model=model, revision=options.revision, quantization=options.quantization)
    least = 1 if least is None else least
    most = max(least, 4) if most is None else most
    if not 1 <= least <= most <= _LONGEST_NGRAM:
        raise _refuse(
            f"1 <= prompt_lookup_min <= prompt_lookup_max <= {_LONGEST_NGRAM} must hold, "
            f"got {least} and {most}"
        )
    return NgramConfig(count, range(least, most + 1))


def _implied_method(model: str | None) -> str:
    if model is None:
        return "ngram"
    return "eagle3" if "eagle3" in PurePath(model).name.lower() else "draft_model"


def _refuse_any(method: str, **values: object) -> None:
    for name, value in values.items():
        if value is not None:
            raise _refuse(f"the method {method!r} has no use for {name}")


def _refuse(complaint: str) -> ConfigError:
    return ConfigError(f"speculative_config: {complaint}")
