"""Tiny random checkpoints, written without PyTorch so that they cost no start-up time."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def llama_tensors(config, seed=0):
    rng = np.random.default_rng(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = (config[f"num_{kind}_heads"] * head_dim for kind in ("attention", "key_value"))

    def matrix(rows, columns, gain=1.0):
        return rng.standard_normal((rows, columns), np.float32) * gain / columns**0.5

    def norm():
        return rng.uniform(0.5, 1.5, hidden)

    tensors = {"model.embed_tokens": matrix(config["vocab_size"], hidden, 2), "model.norm": norm()}
    if not config.get("tie_word_embeddings"):
        tensors["lm_head"] = matrix(config["vocab_size"], hidden, 2)
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(queries, hidden, 1.5),
            "self_attn.k_proj": matrix(keys, hidden, 1.5),
            "self_attn.v_proj": matrix(keys, hidden),
            "self_attn.o_proj": matrix(hidden, queries),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(inner, hidden),
            "mlp.up_proj": matrix(inner, hidden),
            "mlp.down_proj": matrix(hidden, inner),
        }
        tensors |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    return {f"{name}.weight": value.astype(ml_dtypes.bfloat16) for name, value in tensors.items()}


def write_llama(folder: Path, tensors=None, **changes) -> str:
    """A random Llama with SmolLM2's tokenizer and chat template; `changes` edit its config."""
    config = TINY_LLAMA | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors or llama_tensors(config), folder / "model.safetensors", {"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(_smol_file(name), folder / name)
    return str(folder)


def _smol_file(name):
    try:
        return hf_hub_download(SMOL, name, local_files_only=True)
    except OSError:
        return hf_hub_download(SMOL, name)
