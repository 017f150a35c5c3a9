"""GGUF metadata as the config.json and generation_config.json of Transformers."""

from collections.abc import Mapping

import numpy as np

from tokenmill.checkpoints.gguf.families import Family, Settings
from tokenmill.checkpoints.gguf.header import Entry, Metadata
from tokenmill.checkpoints.gguf.tensors import read_entry
from tokenmill.config.json import Json, JsonObject

ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""Stored as tensors, but part of the config."""

_POOL_LAST = 3
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def model_config(settings: Settings, family: Family, entries: Mapping[str, Entry]) -> JsonObject:
    metadata = settings.metadata
    if "token_embd.weight" not in entries:
        raise metadata.error("it has no token_embd.weight")
    if f"blk.{settings.layers - 1}.attn_norm.weight" not in entries:
        raise metadata.error(f"it lacks the last of its {settings.layers} blocks")
    if not settings.head_size:
        raise metadata.error(f"its width is too small for {settings.heads} heads")
    if settings.size("attention.value_length", settings.head_size) != settings.head_size:
        raise metadata.error("its keys and values differ in size, which is not supported")
    common: dict[str, Json] = {
        "architectures": [_class_name(settings, family)],
        "model_type": family.model_type,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": settings.size("embedding_length"),
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.kv_heads,
        "head_dim": settings.head_size,
        "max_position_embeddings": settings.size("context_length"),
        "tie_word_embeddings": "output.weight" not in entries,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id", int),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id", int),
        "pad_token_id": metadata.get("tokenizer.ggml.padding_token_id", int),
    }
    if "position_embd" not in family.outer:
        common |= {
            "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
            "hidden_act": "silu",
            "rope_parameters": _rotary(settings, entries),
            "attention_bias": "blk.0.attn_output.bias" in entries,
            "mlp_bias": "blk.0.ffn_down.bias" in entries,
        }
    return {**common, **family.config(settings, common)}


def generation_config(metadata: Metadata) -> JsonObject:
    config: dict[str, Json] = {"top_k": metadata.get("general.sampling.top_k", int)}
    for key, name in _SAMPLING.items():
        value = metadata.get(f"general.sampling.{key}", float)
        # The shortest decimal of a float32 is what its author typed: 0.7, not 0.699999988.
        config[name] = None if value is None else float(str(np.float32(value)))
    return {name: value for name, value in config.items() if value is not None}


def _class_name(settings: Settings, family: Family) -> str:
    """A file that asks for pooling holds a model that embeds."""
    if settings.metadata.get(f"{settings.architecture}.attention.causal", bool) is False:
        raise settings.metadata.error("its attention is not causal, which is not supported")
    pooling = settings.size("pooling_type", 0)
    if pooling not in (0, _POOL_LAST):
        raise settings.metadata.error(f"its pooling_type is {pooling}, not that of the last token")
    return family.class_name.replace("ForCausalLM", "Model") if pooling else family.class_name


def _rotary(settings: Settings, entries: Mapping[str, Entry]) -> JsonObject:
    metadata = settings.metadata
    rotated = settings.size("rope.dimension_count", settings.head_size)
    rope: dict[str, Json] = {"rope_theta": settings.number("rope.freq_base", 1e4)}
    if rotated != settings.head_size:
        rope["partial_rotary_factor"] = rotated / settings.head_size

    def factors(name: str) -> list[float]:
        if name not in entries or entries[name].shape != (rotated // 2,):
            raise metadata.error(f"{name} must hold {rotated // 2} factors")
        return [float(factor) for factor in np.asarray(read_entry(entries[name]), np.float32)]

    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    kind = metadata.get(f"{settings.architecture}.rope.scaling.type", str) or "linear"
    scaled = factor != 1 and kind != "none"
    original = settings.size(
        "rope.scaling.original_context_length", settings.size("context_length")
    )
    every, short, long = ROTARY_TENSORS
    if short in entries or long in entries:
        rope |= {"short_factor": factors(short), "long_factor": factors(long)}
        if attention_factor := settings.number("rope.scaling.attn_factor", 0.0):
            rope["attention_factor"] = attention_factor
        return rope | {"rope_type": "longrope", "original_max_position_embeddings": original}
    if settings.number("rope.scaling.attn_factor", 1.0) != 1:
        raise metadata.error("its rope.scaling.attn_factor is supported only with longrope")
    if every in entries and not scaled:
        return rope | {"rope_type": "factors", "factors": factors(every)}
    if not scaled:
        return rope | {"rope_type": "default"}
    if every in entries or kind not in ("linear", "yarn"):
        raise metadata.error(f"its rotary scaling {kind!r} is not supported")
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original
        for key, name in (
            ("yarn_beta_fast", "beta_fast"),
            ("yarn_beta_slow", "beta_slow"),
            ("yarn_attn_factor", "attention_factor"),
        ):
            if value := settings.number(f"rope.scaling.{key}", 0.0):
                rope[name] = value
    return rope | {"rope_type": kind, "factor": factor}
