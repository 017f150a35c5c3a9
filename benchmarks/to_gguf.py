"""Write a model for llama.cpp: `python -m benchmarks.to_gguf MODEL OUT.gguf KIND`."""

import json
from pathlib import Path
from typing import Literal

import cyclopts
import gguf
import numpy as np
from gguf import GGMLQuantizationType

from tokenmill.backends.batch import Floats
from tokenmill.checkpoints import Checkpoint, open_checkpoint
from tokenmill.errors import CheckpointError

_GGUF_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
_QWEN_KEYS = {
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_QWEN_ROTARY_KEYS = {"mrope_section", "partial_rotary_factor"}
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3_5_text": gguf.MODEL_ARCH.QWEN35}


def convert(model: str, out: Path, kind: Literal["f16", "q8_0", "q4_0"]) -> None:
    """Write a model with a byte-level BPE tokenizer and unscaled rotary positions as GGUF.

    It is a Llama, or a text-only Qwen3.5 with a key head for each value head. With q4_0, the
    embeddings and the output layer are q8_0.
    """
    checkpoint = open_checkpoint(model)
    config = json.loads(json.dumps(checkpoint.config))
    rotary = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = rotary.get("rope_type", rotary.get("type", "default"))
    architecture = _ARCHITECTURES.get(config.get("model_type"))
    is_qwen = architecture == gguf.MODEL_ARCH.QWEN35
    if (
        architecture is None
        or scaling != "default"
        or config.get("linear_num_key_heads") != config.get("linear_num_value_heads")
    ):
        raise CheckpointError(f"{model} is beyond this script; use llama.cpp's own converter")
    missing = (set(_QWEN_KEYS.values()) - set(config)) | (_QWEN_ROTARY_KEYS - set(rotary))
    if is_qwen and missing:
        raise CheckpointError(
            f"{model} leaves out {', '.join(sorted(missing))}; use llama.cpp's own converter"
        )
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    writer = gguf.GGUFWriter(out, prefix := gguf.MODEL_ARCH_NAMES[architecture])
    for key, name in (_GGUF_KEYS | _QWEN_KEYS if is_qwen else _GGUF_KEYS).items():
        writer.add_uint32(f"{prefix}.{key}", config[name])
    if is_qwen:
        writer.add_ssm_inner_size(
            config["linear_num_value_heads"] * config["linear_value_head_dim"]
        )
        writer.add_rope_dimension_sections([*rotary["mrope_section"], 0])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(int(head_size * rotary.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rotary.get("rope_theta", config.get("rope_theta", 10_000.0)))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, checkpoint, config["vocab_size"])

    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for source, tensor in checkpoint.tensors.items():
        known_as = source.replace(".dt_bias", ".dt_proj.bias")
        target = names.get_name(known_as, try_suffixes=(".weight", ".bias"))
        if target is None:
            raise CheckpointError(f"{model} has a tensor that GGUF has no name for: {source}")
        values = tensor.read_float32()
        values = _for_qwen(target, values) if is_qwen else _for_llama(target, values, head_size)
        stored = GGMLQuantizationType[kind.upper()]
        if values.ndim == 1 or ".ssm_conv1d." in target:
            stored = GGMLQuantizationType.F32
        elif kind == "q4_0" and not target.startswith("blk."):
            stored = GGMLQuantizationType.Q8_0
        writer.add_tensor(target, gguf.quantize(values, stored), raw_dtype=stored)
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _for_llama(name: str, values: Floats, head_size: int) -> Floats:
    if ".attn_q." not in name and ".attn_k." not in name:
        return values
    # llama.cpp rotates outputs 2i and 2i + 1 together, where the source has i and i + half.
    rows = np.arange(len(values)).reshape(-1, 2, head_size // 2)
    return values[rows.transpose(0, 2, 1).ravel()]


def _for_qwen(name: str, values: Floats) -> Floats:
    if name.endswith(".ssm_a"):
        return np.negative(np.exp(values))
    if name.endswith("_norm.weight") and ".ssm_norm." not in name:
        return values + np.float32(1)
    return values.squeeze(1) if ".ssm_conv1d." in name else values


def add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Checkpoint, size: int) -> None:
    """The benchmark sends token ids, but loading the vocabulary is part of a launch."""
    tokenizer = checkpoint.text.tokenizer
    spec = json.loads(tokenizer.to_str())
    if spec["model"]["type"] != "BPE" or spec["model"].get("byte_fallback"):
        raise CheckpointError(f"{checkpoint.name} has no byte-level BPE tokenizer")
    special = {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([tokenizer.id_to_token(i) or f"[PAD{i}]" for i in range(size)])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(size)]
    )
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    if template := checkpoint.text.chat_templates.get("default"):
        writer.add_chat_template(template)
    if checkpoint.eos_token_ids:
        writer.add_eos_token_id(min(checkpoint.eos_token_ids))


if __name__ == "__main__":
    try:
        cyclopts.run(convert)
    except CheckpointError as error:
        raise SystemExit(f"error: {error}") from None
