"""A tiny checkpoint whose files have the same bytes on every machine.

A stored KV entry is keyed by those bytes, so no library has a say in them: the weights come from
SHAKE-128, and each is a small multiple of a power of two, which bfloat16 holds exactly.
"""

import hashlib
import json
import math
import struct

import numpy as np

VOCAB_SIZE, WIDTH, INNER, HEAD_DIM = 96, 64, 128, 16
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    # Every rotary frequency is then a power of two, which leaves `pow` nothing to round.
    "rope_theta": 65536.0,
    "tie_word_embeddings": False,
}
PHI3_ORIGINAL_LENGTH = 32
PHI3 = {
    "architectures": ["Phi3ForCausalLM"],
    "model_type": "phi3",
    "original_max_position_embeddings": PHI3_ORIGINAL_LENGTH,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}
_LLAMA_INPUTS = {
    "self_attn.q_proj": WIDTH,
    "self_attn.k_proj": 2 * HEAD_DIM,
    "self_attn.v_proj": 2 * HEAD_DIM,
    "mlp.gate_proj": INNER,
    "mlp.up_proj": INNER,
}
_PHI3_INPUTS = {"self_attn.qkv_proj": WIDTH + 4 * HEAD_DIM, "mlp.gate_up_proj": 2 * INNER}


def write_checkpoint(folder, **changes):
    """`changes` edit the config. A token is one printable ASCII character."""
    config = CONFIG | changes
    vocabulary = {chr(32 + id_): id_ for id_ in range(VOCAB_SIZE - 1)} | {"</s>": VOCAB_SIZE - 1}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": template},
    }.items():
        (folder / name).write_text(json.dumps(value))
    (folder / "model.safetensors").write_bytes(_safetensors(_shapes(config)))
    return str(folder)


def _shapes(config):
    inputs = _PHI3_INPUTS if config["model_type"] == "phi3" else _LLAMA_INPUTS
    layer = {name: (outputs, WIDTH) for name, outputs in inputs.items()} | {
        "self_attn.o_proj": (WIDTH, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
    }
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCAB_SIZE, WIDTH))
    shapes["model.norm"] = (WIDTH,)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _safetensors(shapes):
    header, data = {}, b""
    for name, shape in shapes.items():
        codes = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8)
        values = codes / 512 if len(shape) == 2 else 1 + (codes >> 2) / 128
        halves = (values.astype(np.float32).view(np.uint32) >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(halves)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += halves
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + data
