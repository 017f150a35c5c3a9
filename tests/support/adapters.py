"""Random LoRA adapters in PEFT's format, written without PyTorch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def write_adapter(folder, modules, *, seed=0, rank=4, targets=None, gain=0.3, **config) -> str:
    """`modules` is `llm.model_config.linear_modules`, and `targets` picks ends of their names.

    A layer's output changes by about `gain` times its input. `config` goes into the adapter's.
    """
    rng, tensors, folder = np.random.default_rng(seed), {}, Path(folder)
    names = [name for name in modules if targets is None or name.endswith(tuple(targets))]
    for name in names:
        outputs, inputs = modules[name]
        down = rng.standard_normal((rank, inputs), np.float32) / inputs**0.5
        up = rng.standard_normal((outputs, rank), np.float32) * (gain / 2 / rank**0.5)
        factor = "lora_embedding_{}" if name.endswith(("embed_tokens", "wpe")) else "lora_{}.weight"
        tensors[f"base_model.model.{name}.{factor.format('A')}"] = down
        tensors[f"base_model.model.{name}.{factor.format('B')}"] = up
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": names}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings | config))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return str(folder)


def llama_modules(config):
    """`linear_modules` of a Llama with this config, for use before any model is loaded."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = (config[f"num_{kind}_heads"] * head_dim for kind in ("attention", "key_value"))
    layer = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    return {
        f"model.layers.{index}.{name}": shape
        for index in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }
