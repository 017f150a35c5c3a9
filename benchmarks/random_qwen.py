"""Random weights in the shape of Qwen3.5-0.8B: `python -m benchmarks.random_qwen FOLDER`."""

import json
from collections.abc import Mapping
from pathlib import Path

import cyclopts
import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from benchmarks import to_gguf
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import ConfigError, TokenmillError

SIZES = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262_144,
}
"""Those of the published `text_config`."""
_SETTINGS = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}


def write(folder: Path, *, tokenizer: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    """Write the text model as safetensors, and as q8_0.gguf for both llama.cpps.

    Args:
        folder: A new or empty one. It takes 2.3 GB.
        tokenizer: The model whose byte-level BPE tokenizer and chat template are used.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is not an empty folder")
    text = open_checkpoint(tokenizer, load_format="dummy").text
    if text.tokenizer.get_vocab_size() > SIZES["vocab_size"]:
        raise ConfigError(f"{tokenizer} has more than {SIZES['vocab_size']} tokens")
    folder.mkdir(parents=True, exist_ok=True)
    text.tokenizer.save(str(folder / "tokenizer.json"))
    chat = {**text.special_tokens, "chat_template": text.chat_templates.get("default")}
    (folder / "tokenizer_config.json").write_text(json.dumps(chat, indent=2))
    (folder / "config.json").write_text(json.dumps(_SETTINGS | SIZES, indent=2))
    random = np.random.default_rng(0)
    tensors = {
        name: _draw(random, name, shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes(SIZES).items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    to_gguf.convert(str(folder), folder / "q8_0.gguf", "q8_0")


def shapes(sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    width, inner, dim = sizes["hidden_size"], sizes["intermediate_size"], sizes["head_dim"]
    heads, value_dim = sizes["linear_num_value_heads"], sizes["linear_value_head_dim"]
    channels = 2 * sizes["linear_num_key_heads"] * sizes["linear_key_head_dim"] + heads * value_dim
    queries, keys = sizes["num_attention_heads"] * dim, sizes["num_key_value_heads"] * dim
    attention = {
        "self_attn.q_proj.weight": (2 * queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
        "self_attn.q_norm.weight": (dim,),
        "self_attn.k_norm.weight": (dim,),
    }
    delta_net = {
        "linear_attn.in_proj_qkv.weight": (channels, width),
        "linear_attn.in_proj_z.weight": (heads * value_dim, width),
        "linear_attn.in_proj_a.weight": (heads, width),
        "linear_attn.in_proj_b.weight": (heads, width),
        "linear_attn.conv1d.weight": (channels, 1, sizes["linear_conv_kernel_dim"]),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm.weight": (value_dim,),
        "linear_attn.out_proj.weight": (width, heads * value_dim),
    }
    rest = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "mlp.gate_proj.weight": (inner, width),
        "mlp.up_proj.weight": (inner, width),
        "mlp.down_proj.weight": (width, inner),
    }
    found: dict[str, tuple[int, ...]] = {
        "model.embed_tokens.weight": (sizes["vocab_size"], width),
        "model.norm.weight": (width,),
    }
    for index in range(sizes["num_hidden_layers"]):
        mixer = delta_net if (index + 1) % sizes["full_attention_interval"] else attention
        found |= {f"model.layers.{index}.{name}": shape for name, shape in (mixer | rest).items()}
    return found


def _draw(random: np.random.Generator, name: str, shape: tuple[int, ...]) -> NDArray[np.floating]:
    """Heads forget over one to a thousand tokens, as Mamba-2 initializes them."""
    if name.endswith("A_log"):
        return np.log(random.uniform(1, 16, shape))
    if name.endswith("dt_bias"):
        return random.uniform(np.log(0.001), np.log(0.1), shape)
    noise = random.standard_normal(shape, np.float32) * (0.5 if "conv1d" in name else 0.02)
    return noise + name.endswith("linear_attn.norm.weight")  # The other norms add their own 1.


if __name__ == "__main__":
    try:
        cyclopts.run(write)
    except TokenmillError as error:
        raise SystemExit(f"error: {error}") from None
