"""What PEFT's `adapter_config.json` says, with every key either honoured, harmless or refused."""

import math
import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.errors import CheckpointError

_HONOURED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("base_model_name_or_path", "init_lora_weights"),
}
_HARMLESS = {
    # The tensors in the file show what these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("ensure_weight_tying", "fan_in_fan_out"),
    # These matter only in training, or together with a key that is refused.
    *("lora_dropout", "inference_mode", "task_type", "auto_mapping", "revision", "peft_version"),
    *("megatron_config", "megatron_core", "runtime_config", "qalora_group_size", "merge_weights"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_OPTIONAL = ("use_rslora", "rank_pattern", "alpha_pattern")
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "lora_bias": "a bias in the adapter",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "changing token embeddings",
    "target_parameters": "adapting parameters, such as those of experts",
    "layer_replication": "repeating layers",
    "alora_invocation_tokens": "activated LoRA",
}
# The others subtract the adapter's first values from the base weights.
_INITS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

_Pattern = Sequence[tuple[re.Pattern[str], float]]


@dataclass(frozen=True)
class LoraSettings:
    base_model: str
    """Empty if the file does not say."""
    everywhere: Sequence[str]
    """Suffixes of the modules adapted in every layer. Empty if the file selects in another way."""
    _rank: float
    _alpha: float
    _rank_stabilized: bool
    _rank_pattern: _Pattern
    _alpha_pattern: _Pattern

    def rank(self, module: str) -> float:
        return _look_up(self._rank_pattern, module, self._rank)

    def scaling(self, module: str) -> float:
        rank, alpha = self.rank(module), _look_up(self._alpha_pattern, module, self._alpha)
        return alpha / (math.sqrt(rank) if self._rank_stabilized else rank)


def read_settings(config: JsonObject) -> LoraSettings:
    """Raises `CheckpointError`, with a message that names the key."""
    _refuse_unsupported(config)
    # PEFT only tests these for truth, so any empty value is "off".
    off: JsonObject = {key: None for key in _OPTIONAL if not config.get(key)}
    settings = Settings("", {"r": 8, "lora_alpha": 8, **config, **off}, "its adapter_config.json")
    base = config.get("base_model_name_or_path")
    targets = config.get("target_modules")
    if config.get("exclude_modules") or config.get("layers_to_transform") not in (None, []):
        targets = None
    return LoraSettings(
        base if isinstance(base, str) else "",
        [str(target) for target in targets] if isinstance(targets, list) else [],
        settings.count("r", least=0),
        settings.scalar("lora_alpha", float),
        settings.flag("use_rslora"),
        _pattern(settings, "rank_pattern"),
        _pattern(settings, "alpha_pattern"),
    )


def _refuse_unsupported(config: JsonObject) -> None:
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise CheckpointError(f"Its peft_type is {reprlib.repr(kind)}; only 'LORA' is supported.")
    for key, value in config.items():
        if value and key not in _HONOURED and key not in _HARMLESS:
            feature = _UNSUPPORTED.get(key, "an unknown key; remove it if it changes no result")
            raise CheckpointError(
                f"It sets {key} ({feature}), which is not supported. PEFT's merge_and_unload can "
                "make a model of the adapter, to be served as such."
            )
    init = config.get("init_lora_weights")
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
        raise CheckpointError(
            f"Its init_lora_weights is {reprlib.repr(init)}, which changes the base weights too. "
            "Save it with PEFT's path_initial_model_for_weight_conversion, or merge it."
        )


def _pattern(settings: Settings, key: str) -> _Pattern:
    """A key of the pattern is a regular expression for the end of a module's name."""
    pattern = replace(settings.section(key), prefix=f"{key}.")
    try:
        return [
            (re.compile(rf"(.*\.)?({end})"), pattern.scalar(end, float)) for end in pattern.values
        ]
    except (re.error, OverflowError, RecursionError) as error:
        raise CheckpointError(f"{key} has a key that is no regular expression: {error}.") from None


def _look_up(pattern: _Pattern, module: str, default: float) -> float:
    return next((value for end, value in pattern if end.fullmatch(module)), default)
