"""A tiny random model of each of Qwen's families with images, in the layout of the published."""

import functools
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import Qwen2VLImageProcessorPil

from tests.support import hybrid_gguf
from tests.support.families import DECODER, QWEN_MOE, random_network
from tests.support.small_models import small_tokenizer, write_json
from tests.support.vision import picture, reference_logprobs, scores_of
from tokenmill.messages.request import Sampling

START, PAD, END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
TEXT = "Hello, what is in {} and, unlike that, in {}? Say it."
IMAGES = picture(58, 41), picture(25, 70, seed=1)
"""They have 5 by 7 and 9 by 3 tokens, so windows of 2 by 2 are cut at both edges."""

_TOKENS = {"vision_start_token_id": 300, "image_token_id": 301, "vision_end_token_id": 302}
_PATCHES = {"patch_size": 4, "temporal_patch_size": 2}
_TOWER = {"depth": 3, "num_heads": 2, "spatial_merge_size": 2, **_PATCHES}
_TOWER_3 = _TOWER | {"hidden_size": 144, "intermediate_size": 52, "in_channels": 3}
_TOWER_3 |= {"out_hidden_size": 128, "num_position_embeddings": 144}
_TEXT = DECODER | {"rope_theta": 20.0, "rms_norm_eps": 1e-6, "max_position_embeddings": 4096}
_QWEN2 = _TEXT | _TOKENS | {"rope_scaling": {"type": "mrope", "mrope_section": [4, 7, 5]}}
_MROPE = {"rope_type": "default", "mrope_interleaved": True}
_QWEN3 = _TEXT | {"head_dim": 32, "num_hidden_layers": 3}
_QWEN3 |= {"rope_scaling": _MROPE | {"mrope_section": [7, 5, 4]}}
_QWEN35 = hybrid_gguf.QWEN | _TEXT | {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1]}}


def _nested(model_type, text, deepstack, **keys):
    vision = _TOWER_3 | {"model_type": model_type, "deepstack_visual_indexes": deepstack}
    text = text | {"model_type": f"{model_type}_text"}
    return {"model_type": model_type, "text_config": text, "vision_config": vision} | _TOKENS | keys


CONFIGS = {
    "qwen2-vl": _QWEN2
    | {"model_type": "qwen2_vl"}
    | {"vision_config": _TOWER | {"embed_dim": 32, "hidden_size": 128, "in_chans": 3}},
    "qwen2.5-vl": _QWEN2
    | {"model_type": "qwen2_5_vl", "tie_word_embeddings": True}
    | {
        "vision_config": _TOWER
        | {"hidden_size": 160, "intermediate_size": 52, "out_hidden_size": 128, "in_chans": 3}
        | {"window_size": 16, "fullatt_block_indexes": [1]}
    },
    "qwen3-vl": _nested("qwen3_vl", _QWEN3, [0, 1, 2], tie_word_embeddings=True),
    # With this width of experts, their gates and ups together are a square.
    "qwen3-vl-moe": _nested("qwen3_vl_moe", _QWEN3 | QWEN_MOE | {"num_experts_per_tok": 4}, [0, 2]),
    "qwen3.5": _nested("qwen3_5", _QWEN35, []),
    "qwen3.5-moe": _nested("qwen3_5_moe", _QWEN35 | QWEN_MOE | {"num_experts_per_tok": 4}, []),
}
"""Every expert is chosen, since rounding would break a near tie between two."""

_PUBLISHED_3 = {"hidden_size": 1152, "intermediate_size": 4304, "num_position_embeddings": 2304}
_PUBLISHED_TOWERS = {
    "qwen2-vl": {"embed_dim": 1280, "patch_size": 14},
    "qwen2.5-vl": {"hidden_size": 1280, "intermediate_size": 3420, "patch_size": 14}
    | {"window_size": 112},
    "qwen3-vl": _PUBLISHED_3 | {"patch_size": 16, "deepstack_visual_indexes": [0]},
}
WIDE = {
    f"{case}-wide": CONFIGS[case]
    | {"vision_config": CONFIGS[case]["vision_config"] | sizes | {"depth": 2, "num_heads": 16}}
    for case, sizes in _PUBLISHED_TOWERS.items()
}
"""Their towers have two blocks of the published sizes."""
_ALL = CONFIGS | WIDE


def preprocessor(case):
    settings = {key: _ALL[case]["vision_config"][key] for key in _PATCHES}
    settings |= {"merge_size": 2, "image_processor_type": "Qwen2VLImageProcessor"}
    if case.startswith("qwen2"):
        settings |= {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
        return settings | {"min_pixels": 256, "max_pixels": 12_845_056}
    settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return settings | {"size": {"shortest_edge": 256, "longest_edge": 16_777_216}}


@functools.cache
def network_of(case):
    network = random_network(_ALL[case])
    for name, weight in network.model.visual.named_parameters():
        if case.startswith("qwen3.5") and weight.ndim == 1 and name.endswith("weight"):
            weight.data.copy_((weight + 1).bfloat16())  # Only the text model's norms add the 1.
        if name == "pos_embed.weight":
            weight.data *= 8
    return network


def published_tensors(case):
    tensors, network = {}, network_of(case)
    for name, tensor in network.state_dict().items():
        if case.startswith("qwen2"):
            name = name.removeprefix("model.").replace("language_model", "model")
        if case == "qwen3-vl-moe" and ".experts." in name:
            tensor = tensor.transpose(1, 2)
        if name != "lm_head.weight" or not network.config.tie_word_embeddings:
            tensors[name] = tensor.bfloat16().contiguous()
    return tensors


@functools.cache
def tokenizer_json():
    tokenizer = Tokenizer.from_str(small_tokenizer())
    tokenizer.add_special_tokens([START, PAD, END, "<|im_start|>"])
    assert tokenizer.token_to_id(START) == _TOKENS["vision_start_token_id"]
    return tokenizer.to_str()


def _merged(values, changes):
    nested = {k: _merged(values.get(k, {}), v) for k, v in changes.items() if isinstance(v, dict)}
    return values | changes | nested


def write_qwen(folder, case, tensors=None, **changes):
    """`changes` edit the config, at any depth."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    named = {"architectures": [type(network_of(case)).__name__]}
    write_json(folder / "config.json", _merged(_ALL[case] | named, changes))
    write_json(folder / "preprocessor_config.json", preprocessor(case))
    (folder / "tokenizer.json").write_text(tokenizer_json(), encoding="utf-8")
    save_file(tensors or published_tensors(case), folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def reference_inputs(case, text, *images, **kwargs):
    """Transformers' whole processor needs torchvision, for videos. This is its part for images."""
    processor = Qwen2VLImageProcessorPil(**preprocessor(case))
    inputs = dict(processor(list(images), return_tensors="pt", **kwargs))
    runs = [START + PAD * int(grid.prod() // 4) + END for grid in inputs["image_grid_thw"]]
    ids = torch.tensor([Tokenizer.from_str(tokenizer_json()).encode(text.format(*runs)).ids])
    is_image = (ids == _TOKENS["image_token_id"]).long()
    return inputs | {"input_ids": ids, "mm_token_type_ids": is_image}


def distance(*args, **kwargs):
    """The largest of `errors`."""
    return np.abs(errors(*args, **kwargs)).max()


def errors(case, engine, text=TEXT, images=IMAGES, network=None, **fields):
    """Of each logprob, over the prompt and the reply."""
    inputs = reference_inputs(case, text, *images)
    # Transformers would take a placeholder in the reply for part of an image.
    sampling = Sampling(temperature=0, logit_bias=((_TOKENS["image_token_id"], -100.0),))
    request = engine.request(text, *images, prompt_logprobs=0, sampling=sampling, **fields)
    assert list(request.prompt) == inputs["input_ids"][0].tolist()
    tokens, logprobs = zip(*scores_of(*engine.run(request)), strict=True)
    reply = tokens[len(request.prompt) - 1 :]
    return logprobs - reference_logprobs(network or network_of(case), inputs, reply)
