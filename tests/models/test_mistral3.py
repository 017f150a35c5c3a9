"""Mistral's checkpoints as they are published: multimodal, and in FP8 with one scale a matrix."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.families import CONFIGS, network_logprobs, our_logprobs, random_network, save
from tests.support.small_models import write_json

FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
FP8 |= {"dequantize": False, "modules_to_not_convert": ["model.vision_tower", "lm_head"]}


def test_ministral_3_in_fp8_beside_its_vision_tower(tmp_path):
    config = CONFIGS["mistral3"] | {"text_config": CONFIGS["ministral3"]}
    config["text_config"] = config["text_config"] | {"tie_word_embeddings": True}
    del config["tie_word_embeddings"]
    network = random_network(config)
    model = save(network, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, weight in network.model.language_model.named_parameters():
        if "_proj" in name:
            module = f"language_model.model.{name.removesuffix('.weight')}"
            scale = (weight.detach().abs().max() / 448).bfloat16()
            codes = (tensors.pop(f"{module}.weight") / scale).clamp(-448, 448)
            tensors[f"{module}.weight"] = codes = codes.to(torch.float8_e4m3fn)
            tensors[f"{module}.weight_scale_inv"] = scale
            tensors[f"{module}.activation_scale"] = 3 * scale
            weight.data = codes.float() * scale.float()
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "consolidated.safetensors").write_bytes(b"Mistral's own layout, which is not read")
    names = {"architectures": ["Mistral3ForConditionalGeneration"], "quantization_config": FP8}
    write_json(tmp_path / "config.json", config | names)

    expected = network_logprobs(network)
    assert abs(our_logprobs(model, backend="torch") - expected).mean() <= 1e-4
    assert abs(our_logprobs(model) - expected).mean() <= 0.01
