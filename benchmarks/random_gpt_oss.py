"""Random weights in the shape of gpt-oss-20b: `python -m benchmarks.random_gpt_oss OUT.gguf`."""

import math
from collections.abc import Iterator
from pathlib import Path

import cyclopts
import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from benchmarks.to_gguf import add_vocabulary, finish
from tokenmill.bench.workload import require_at_least
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import ConfigError, TokenmillError

SIZES = {
    "vocab_size": 201_088,
    "context_length": 131_072,
    "embedding_length": 2880,
    "feed_forward_length": 2880,
    "expert_feed_forward_length": 2880,
    "expert_count": 32,
    "expert_used_count": 4,
    "attention.head_count": 64,
    "attention.head_count_kv": 8,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.sliding_window": 128,
    "rope.scaling.original_context_length": 4096,
}
"""Those of the published config, under GGUF's names."""
_F32, _Q8_0, _MXFP4 = (GGMLQuantizationType[name] for name in ("F32", "Q8_0", "MXFP4"))


def write(
    out: Path, *, layers: int = 6, tokenizer: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
) -> None:
    """Write a GGUF file whose experts are MXFP4, and whose other matrices are Q8_0.

    Args:
        out: It takes 1.2 GB, and 0.45 GB for each layer.
        layers: The model itself has 24.
        tokenizer: The model whose byte-level BPE tokenizer and chat template are used.
    """
    require_at_least(1, layers=layers)
    source = open_checkpoint(tokenizer, load_format="dummy")
    if source.text.tokenizer.get_vocab_size() > SIZES["vocab_size"]:
        raise ConfigError(f"{tokenizer} has more than {SIZES['vocab_size']} tokens")
    writer, random = gguf.GGUFWriter(out, "gpt-oss"), np.random.default_rng(0)
    for key, size in (SIZES | {"block_count": layers}).items():
        writer.add_uint32(f"gpt-oss.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(150_000)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(32)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_MXFP4_MOE)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, source, SIZES["vocab_size"])
    for name, kind, shape in _tensors(layers):
        writer.add_tensor(name, _draw(random, name, kind, shape), raw_dtype=kind)
    finish(writer)


def _tensors(layers: int) -> Iterator[tuple[str, GGMLQuantizationType, tuple[int, ...]]]:
    width, inner = SIZES["embedding_length"], SIZES["expert_feed_forward_length"]
    heads, count = SIZES["attention.head_count"], SIZES["expert_count"]
    queries, keys = (
        n * SIZES["attention.key_length"] for n in (heads, SIZES["attention.head_count_kv"])
    )
    modules = {
        "attn_q": (_Q8_0, (queries, width)),
        "attn_k": (_Q8_0, (keys, width)),
        "attn_v": (_Q8_0, (keys, width)),
        "attn_output": (_Q8_0, (width, queries)),
        "ffn_gate_inp": (_F32, (count, width)),
        "ffn_gate_exps": (_MXFP4, (count, inner, width)),
        "ffn_up_exps": (_MXFP4, (count, inner, width)),
        "ffn_down_exps": (_MXFP4, (count, width, inner)),
    }
    for name in ("token_embd", "output"):
        yield f"{name}.weight", _Q8_0, (SIZES["vocab_size"], width)
    yield "output_norm.weight", _F32, (width,)
    for layer in range(layers):
        for name, size in (
            ("attn_norm", width),
            ("post_attention_norm", width),
            ("attn_sinks", heads),
        ):
            yield f"blk.{layer}.{name}.weight", _F32, (size,)
        for name, (kind, shape) in modules.items():
            yield f"blk.{layer}.{name}.weight", kind, shape
            yield f"blk.{layer}.{name}.bias", _F32, shape[:-1]


def _draw(
    random: np.random.Generator, name: str, kind: GGMLQuantizationType, shape: tuple[int, ...]
) -> NDArray[np.float32] | NDArray[np.uint8]:
    """Random codes, under scales that give weights a deviation of about 0.01.

    Embeddings have 1, so that tokens stay apart and choose different experts.
    """
    if kind == _F32:
        return random.standard_normal(shape, np.float32) / np.float32(100) + np.float32(
            "norm" in name
        )
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(math.prod(shape) // weights, size), dtype=np.uint8)
    if kind == _MXFP4:
        blocks[:, 0] = 118 + blocks[:, 0] % 2
    else:
        np.maximum(
            blocks.view(np.int8), -127, out=blocks.view(np.int8)
        )  # As its quantizer leaves them.
        deviation = 1 if name == "token_embd.weight" else 0.01
        blocks[:, :2] = np.array([deviation / 74], np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


if __name__ == "__main__":
    try:
        cyclopts.run(write)
    except TokenmillError as error:
        raise SystemExit(f"error: {error}") from None
