"""GGUF metadata as the config.json and generation_config.json of Transformers."""

import math
from collections.abc import Mapping

import numpy as np

from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.gguf.header import Entry
from tokenmill.checkpoints.gguf.pooling import task_config
from tokenmill.checkpoints.gguf.tensors import read_entry
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import Json, JsonObject

ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""Stored as tensors, but part of the config."""

_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def model_config(
    metadata: Settings,
    settings: GgufSettings,
    architecture: GgufArchitecture,
    entries: Mapping[str, Entry],
) -> JsonObject:
    if "token_embd.weight" not in entries:
        raise settings.error("it has no token_embd.weight")
    if not any(name.startswith(f"blk.{settings.layers - 1}.") for name in entries):
        raise settings.error(f"it lacks the last of its {settings.layers} blocks")
    if metadata.get("prism.hadamard.version") is not None:
        raise settings.error(
            "its weights are folded with a Hadamard transform, which is not supported"
        )
    value_dim = settings.count("attention.value_length", settings.head_dim)
    if value_dim != settings.head_dim and "attn_kv_a_mqa" not in architecture.block:
        raise settings.error("its keys and values differ in size, which is not supported")
    common: dict[str, Json] = {
        **task_config(settings, architecture, entries),
        "model_type": architecture.model_type,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": settings.count("embedding_length"),
        "intermediate_size": max(settings.per_layer("feed_forward_length", 0)) or None,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.kv_heads,
        "head_dim": settings.head_dim,
        "max_position_embeddings": settings.count("context_length"),
        "tie_word_embeddings": "output.weight" not in entries,
        "bos_token_id": metadata.optional("tokenizer.ggml.bos_token_id", int),
        "eos_token_id": metadata.optional("tokenizer.ggml.eos_token_id", int),
        "pad_token_id": metadata.optional("tokenizer.ggml.padding_token_id", int),
    }
    if architecture.is_encoder:
        # The converter takes a config's `norm_eps`, as ModernBERT has it, for an RMS norm's.
        eps = settings.optional_number("attention.layer_norm_rms_epsilon")
        common["layer_norm_eps"] = eps or settings.number("attention.layer_norm_epsilon")
        common["type_vocab_size"] = metadata.optional("tokenizer.ggml.token_type_count", int)
    if "position_embd" not in architecture.outer:
        eps = settings.optional_number("attention.layer_norm_epsilon")
        common |= {
            "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon", eps),
            "hidden_act": "silu",
            "rope_parameters": _rotary(settings, entries),
            "attention_bias": settings.has_tensor("attn_output.bias"),
            "mlp_bias": settings.has_tensor("ffn_down.bias"),
        }
    return {**common, **architecture.config(settings, common)}


def generation_config(metadata: Settings) -> JsonObject:
    config: dict[str, Json] = {"top_k": metadata.optional("general.sampling.top_k", int)}
    for key, name in _SAMPLING.items():
        value = metadata.optional(f"general.sampling.{key}", float)
        # The shortest decimal of a float32 is what its author typed: 0.7, not 0.699999988.
        config[name] = None if value is None else float(str(np.float32(value)))
    return {name: value for name, value in config.items() if value is not None}


def _rotary(settings: GgufSettings, entries: Mapping[str, Entry]) -> JsonObject:
    rotated = settings.count("rope.dimension_count", settings.head_dim)
    rope: dict[str, Json] = {"rope_theta": settings.number("rope.freq_base", 1e4)}
    if rotated != settings.head_dim:
        rope["partial_rotary_factor"] = rotated / settings.head_dim

    def factors(name: str) -> list[float]:
        if name not in entries or entries[name].shape != (rotated // 2,):
            raise settings.error(f"{name} must hold {rotated // 2} factors")
        return [float(factor) for factor in np.asarray(read_entry(entries[name]), np.float32)]

    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    kind = settings.optional("rope.scaling.type", str) or "linear"
    scaled = factor != 1 and kind != "none"
    original = settings.count(
        "rope.scaling.original_context_length", settings.count("context_length")
    )
    every, short, long = ROTARY_TENSORS
    if short in entries or long in entries:
        rope |= {"short_factor": factors(short), "long_factor": factors(long)}
        if attention_factor := settings.optional_number("rope.scaling.attn_factor"):
            rope["attention_factor"] = attention_factor
        return rope | {"rope_type": "longrope", "original_max_position_embeddings": original}
    # OLMo 3's files spell out the magnitude that YaRN gives anyway.
    implied = 1 + 0.1 * math.log(factor) if kind == "yarn" else 1
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)
    if magnitude != 1 and not math.isclose(magnitude, implied, rel_tol=1e-6):
        raise settings.error(
            "its rope.scaling.attn_factor is supported only with longrope, or as YaRN's default"
        )
    if every in entries and not scaled:
        return rope | {"rope_type": "factors", "factors": factors(every)}
    if not scaled:
        return rope | {"rope_type": "default"}
    if every in entries or kind not in ("linear", "yarn"):
        raise settings.error(f"its rotary scaling {kind!r} is not supported")
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original
        # Like llama.cpp, this leaves yarn_attn_factor unread. The converter also fills it from a
        # config's `attn_factor`, which Transformers ignores and which is no rotary magnitude.
        for name in ("beta_fast", "beta_slow"):
            if value := settings.optional_number(f"rope.scaling.yarn_{name}"):
                rope[name] = value
        if not settings.flag("rope.scaling.yarn_truncate", True):
            rope["truncate"] = False
    return rope | {"rope_type": kind, "factor": factor}
