"""Each family goes from Transformers to GGUF and back, and must give the same logits.

With llama.cpp's `llama-debug` on the PATH, that also runs the file, which checks the conversion.
"""

import shutil
import subprocess

import numpy as np
import pytest

from tests.support.small_models import CONFIG, gguf_tensors, write_gguf, write_json
from tokenmill.checkpoints import open_checkpoint

pytestmark = pytest.mark.slow

PROMPT = "Hello, world! The quick brown fox jumps over the lazy dog."
SIZES = {key: value for key, value in CONFIG.items() if key not in ("architectures", "model_type")}
SIZES |= {"vocab_size": 300, "hidden_size": 128, "num_hidden_layers": 6, "pad_token_id": 0}
HEAD = {"{}.attention.key_length": 64, "{}.attention.value_length": 64}
GEMMA = {"tie_word_embeddings": True, "head_dim": 64, "query_pre_attn_scalar": 64}
GEMMA |= {"sliding_window": 8}
GEMMA_KEYS = HEAD | {"{}.attention.sliding_window": 8}
EXPERTS = {"{}.expert_count": 4, "{}.expert_used_count": 2}
LINEAR = {"{}.rope.scaling.type": "linear", "{}.rope.scaling.factor": 8.0}
ORIGINAL = "{}.rope.scaling.original_context_length"
FACTORS = np.linspace(1, 4, 12).astype(np.float32)

# Transformers' model type and config; the GGUF architecture and metadata.
CASES = {
    "llama": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, "llama", LINEAR),
    "mixtral": ("mixtral", {"num_local_experts": 4}, "llama", EXPERTS),
    "qwen2-yarn": (
        "qwen2",
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
        "qwen2",
        {"{}.rope.scaling.type": "yarn", "{}.rope.scaling.factor": 4.0, ORIGINAL: 512},
    ),
    "qwen3": ("qwen3", {"head_dim": 64}, "qwen3", HEAD),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"norm_topk_prob": True},
        "qwen3moe",
        EXPERTS | {"{}.expert_feed_forward_length": 64},
    ),
    "gemma2": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0},
        "gemma2",
        GEMMA_KEYS | {"{}.attn_logit_softcapping": 4.0, "{}.final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "gemma3",
        GEMMA_KEYS | LINEAR,
    ),
    "phi3-longrope": (
        "phi3",
        {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 512}
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": FACTORS.tolist(),
                "long_factor": (2 * FACTORS).tolist(),
            }
        },
        "phi3",
        {"{}.rope.dimension_count": 24, ORIGINAL: 512, "{}.attention.sliding_window": 0}
        | {"{}.rope.scaling.attn_factor": (1 + 2 / 9) ** 0.5},
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}
        | {"attention_multiplier": 0.125, "logits_scaling": 2.0},
        "granite",
        {"{}.embedding_scale": 3.0, "{}.residual_scale": 0.5}
        | {"{}.attention.scale": 0.125, "{}.logit_scale": 2.0},
    ),
    "smollm3": ("smollm3", {}, "smollm3", {}),
}


def convert(tensors, config, architecture):
    """What llama.cpp's converter does to the weights."""
    if architecture.startswith("gemma"):
        tensors = {name: t + 1 if "norm" in name else t for name, t in tensors.items()}
    for name in [name for name in tensors if ".experts.0." in name]:
        experts = [tensors.pop(name.replace(".experts.0.", f".experts.{n}.")) for n in range(4)]
        tensors[name.replace(".experts.0.", ".experts.")] = np.stack(experts)
    paired = architecture in ("llama", "granite", "smollm3")
    converted = gguf_tensors(tensors, config, architecture, paired)
    if architecture == "phi3":
        converted |= {"rope_factors_short.weight": FACTORS, "rope_factors_long.weight": 2 * FACTORS}
    return converted


@pytest.mark.parametrize("case", CASES)
def test_round_trip_keeps_the_logits(tmp_path, case):
    import torch
    from safetensors.numpy import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, changes, architecture, metadata = CASES[case]
    config = SIZES | changes
    torch.manual_seed(0)
    original = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **config), attn_implementation="eager"
    ).eval()
    for name, weight in original.named_parameters():
        mean = float("norm" in name and "gemma" not in case)
        torch.nn.init.normal_(weight, mean, 0.1)
    original.save_pretrained(tmp_path / "original")
    tensors = convert(load_file(tmp_path / "original/model.safetensors"), config, architecture)
    path = write_gguf(tmp_path / "m.gguf", tensors, metadata, config, architecture)

    checkpoint = open_checkpoint(path)
    write_json(tmp_path / "config.json", checkpoint.config)
    weights = {name: tensor.read_float32() for name, tensor in checkpoint.tensors.items()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    restored = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert checkpoint.config["architectures"] == [type(original).__name__]
    ids = torch.tensor([checkpoint.text.tokenizer.encode(PROMPT).ids])
    with torch.no_grad():
        logits = restored(ids).logits
        torch.testing.assert_close(logits, original(ids).logits, atol=1e-4, rtol=0)

    if shutil.which("llama-debug"):
        options = "--save-logits --logits-output-dir . -t 1 -c 256 -fa off -ctk f32 -ctv f32"
        command = ["llama-debug", "-m", path, "-p", PROMPT, *options.split()]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        theirs = np.fromfile(tmp_path / "llamacpp-m.bin", np.float32)
        np.testing.assert_allclose(logits[0, -1], theirs, atol=0.01, rtol=0)
