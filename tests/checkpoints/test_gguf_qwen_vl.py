"""The GGUF and mmproj files of Qwen's families with images, against the networks they came from."""

import logging
import re

import gguf
import numpy as np
import pytest

from tests.support import hybrid_gguf
from tests.support.mmproj import mmproj_tensors, write_mmproj
from tests.support.qwen_vl import distance, network_of, preprocessor, tokenizer_json
from tests.support.small_models import bpe_metadata, gguf_tensors, write_gguf
from tests.support.vision import ImageEngine, picture
from tokenmill.errors import CheckpointError
from tokenmill.models.registry import describe_model, image_processor, open_supported

HEADS = {"attention.key_length": 32, "attention.value_length": 32}
EXPERTS = {"expert_count": 4, "expert_used_count": 4, "expert_feed_forward_length": 64}
FILES = {
    "qwen2-vl": ("qwen2vl", "qwen2vl_merger", {}),
    "qwen2.5-vl": ("qwen2vl", "qwen2.5vl_merger", {}),
    "qwen3-vl": ("qwen3vl", "qwen3vl_merger", HEADS),
    "qwen3-vl-moe": ("qwen3vlmoe", "qwen3vl_merger", HEADS | EXPERTS),
    "qwen3.5": ("qwen35", "qwen3vl_merger", hybrid_gguf.QWEN_KEYS),
}
QWEN3_MERGER = {"norm": "ln_q", "linear_fc1": "mlp.0", "linear_fc2": "mlp.2"}


def tensors_of(module):
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def write_text(folder, case, **metadata):
    network, (architecture, _, keys) = network_of(case), FILES[case]
    config = network.config.text_config.to_dict()
    config |= config["rope_parameters"]
    tensors = {f"model.{name}": t for name, t in tensors_of(network.get_decoder()).items()}
    if not network.config.tie_word_embeddings:
        tensors["lm_head.weight"] = tensors_of(network.lm_head)["weight"]
    for name in [name for name in tensors if ".experts." in name]:
        module, _, kind = name.rpartition(".")
        roles = kind.removesuffix("_proj").split("_")
        parts = zip(roles, np.split(tensors.pop(name), len(roles), axis=1), strict=True)
        tensors |= {f"{module}.{role}_proj.weight": part for role, part in parts}
    if case == "qwen3.5":
        converted = hybrid_gguf.convert(tensors, config, architecture)
    else:
        converted = gguf_tensors(tensors, config, architecture, pair_rotary=False)
    keys = keys | {"rope.dimension_sections": [*config["mrope_section"], 0]} | metadata
    values = {f"{{}}.{key}": value for key, value in keys.items()}
    values |= bpe_metadata(tokenizer_json(), "gpt-2")
    return write_gguf(folder / "model.gguf", converted, values, config, architecture)


def write_tower(folder, case):
    network, tensors, direct = network_of(case), {}, {}
    vision, is_qwen2 = network.config.vision_config, case.startswith("qwen2")
    tapped = getattr(vision, "deepstack_visual_indexes", [])
    for name, tensor in tensors_of(network.model.visual).items():
        module, _, kind = name.rpartition(".")
        if name == "patch_embed.proj.weight":
            direct["v.patch_embd.weight"] = tensor[:, :, 0].copy()
            direct["v.patch_embd.weight.1"] = tensor[:, :, 1].copy()
        elif found := re.fullmatch(r"deepstack_merger_list\.(\d)\.(?:linear_)?(.*)", name):
            direct[f"v.deepstack.{tapped[int(found[1])]}.{found[2]}"] = tensor
        elif is_qwen2 and ".qkv." in name:
            parts = zip("qkv", np.split(tensor, 3), strict=True)
            tensors |= {f"visual.{name.replace('qkv', own)}": part for own, part in parts}
        elif not is_qwen2 and module.startswith("merger."):
            tensors[f"visual.merger.{QWEN3_MERGER[module.split('.')[1]]}.{kind}"] = tensor
        else:
            tensors[f"visual.{name}"] = tensor
    width = getattr(vision, "embed_dim", vision.hidden_size)
    sizes = {
        "patch_size": 4,
        "hidden_size": width,
        "num_attention_heads": 2,
        "num_hidden_layers": 3,
    }
    sizes["intermediate_size"] = getattr(vision, "intermediate_size", vision.hidden_size)
    metadata = {
        f"clip.vision.{key}": preprocessor(case)[key] for key in ("image_mean", "image_std")
    }
    metadata |= {"clip.use_gelu": None if is_qwen2 else True}
    if case == "qwen2.5-vl":  # The converter leaves the window out, since all models have 112.
        metadata |= {"clip.use_silu": True, "clip.vision.n_wa_pattern": 2}
        metadata |= {"clip.vision.window_size": 16}
    elif not is_qwen2:
        metadata["clip.vision.is_deepstack_layers"] = [index in tapped for index in range(3)]
        metadata["clip.vision.image_min_pixels"] = 256
    converted = mmproj_tensors(tensors) | direct
    return write_mmproj(folder / "mmproj.gguf", FILES[case][1], sizes, 128, converted, metadata)


@pytest.mark.parametrize("case", FILES)
def test_converted_files_keep_their_logprobs(tmp_path, case):
    write_tower(tmp_path, case)
    with ImageEngine(write_text(tmp_path, case)) as engine:
        assert distance(case, engine) < 0.01


def test_an_image_has_at_most_the_tokens_that_llama_cpp_gives_it(tmp_path):
    write_tower(tmp_path, "qwen2-vl")
    checkpoint = open_supported(write_text(tmp_path, "qwen2-vl"))
    processor = image_processor(checkpoint, describe_model(checkpoint))
    assert processor.process(picture(600, 600), b"").pieces[0].num_tokens == 4096


@pytest.mark.parametrize(
    ("text", "tower", "cause"),
    [("qwen3-vl", "qwen3.5", "no DeepStack layers"), ("qwen3.5", "qwen3-vl", "v.deepstack")],
)
def test_qwen3_vl_and_qwen3_5_do_not_take_each_others_towers(tmp_path, caplog, text, tower, cause):
    write_tower(tmp_path, tower)
    with caplog.at_level(logging.WARNING, "tokenmill"):
        assert describe_model(open_supported(write_text(tmp_path, text))).tower is None
    assert cause in caplog.text


def test_a_file_that_pools_embeds(tmp_path):
    path = write_text(tmp_path, "qwen3-vl", pooling_type=int(gguf.PoolingType.LAST))
    assert describe_model(open_supported(path)).task == "embed"


def test_a_fourth_section_is_refused(tmp_path):
    path = write_text(tmp_path, "qwen2-vl", **{"rope.dimension_sections": [4, 4, 4, 4]})
    with pytest.raises(CheckpointError, match=r"dimension_sections.* three sections"):
        open_supported(path)
