"""The GGUF files of Qwen's models with images: M-RoPE's sections, and the mmproj files."""

import re
from collections.abc import Mapping
from functools import partial

import numpy as np

from tokenmill.checkpoints.checkpoint import Reader, StoredTensor
from tokenmill.checkpoints.gguf.architecture import GgufSettings
from tokenmill.checkpoints.gguf.projector import GgufProjector, Tensors
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import Json, JsonObject

_MOST_TOKENS = 4096
"""Of an image, where the file states no limit. It is llama.cpp's default."""
_PATCHES = "visual.patch_embed.proj.weight"
_SECOND_FRAME = f"{_PATCHES}.1"
_DEEPSTACK = re.compile(r"(?<=deepstack_merger_list\.)\d+")
_TOKENS = {
    "vision_start_token_id": ["<|vision_start|>"],
    "vision_end_token_id": ["<|vision_end|>"],
    "image_token_id": ["<|image_pad|>"],
}


def mrope_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    """The file has a fourth section, which these models leave empty."""
    key = "rope.dimension_sections"
    if not (sections := settings.integers(key)):
        return {}
    if any(sections[3:]):
        raise settings.refuse(key, "three sections")
    rope = Settings(settings.source, common).section("rope_parameters").values
    return {"rope_parameters": {**rope, "mrope_section": sections[:3]}}


def _names(block: Mapping[str, str], outer: Mapping[str, str]) -> dict[str, str]:
    block = {"ln1": "norm1", "ln2": "norm2", "attn_out": "attn.proj", **block}
    return {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.patch_embd.weight.1": _SECOND_FRAME,
        **{f"v.blk.{{}}.{role}": f"visual.blocks.{{}}.{name}" for role, name in block.items()},
        **{role: f"visual.{name}" for role, name in outer.items()},
    }


def _restore(tensors: Tensors) -> Tensors:
    """The converter cut the convolution into its two frames, and numbered each of DeepStack's
    mergers by the block that it reads."""
    frames = tensors[_PATCHES], tensors[_SECOND_FRAME]
    if frames[0].shape != frames[1].shape or len(frames[0].shape) != 4:
        raise ValueError(f"the two patch embeddings are {frames[0].shape} and {frames[1].shape}")
    read = Reader(lambda: np.stack([f.read_float32() for f in frames], axis=2), lambda: "float32")
    shape = (*frames[0].shape[:2], 2, *frames[0].shape[2:])
    tapped = sorted({int(block) for name in tensors for block in _DEEPSTACK.findall(name)})
    renumbered = {
        _DEEPSTACK.sub(lambda block: str(tapped.index(int(block[0]))), name): tensor
        for name, tensor in tensors.items()
        if name != _SECOND_FRAME
    }
    return {**renumbered, _PATCHES: StoredTensor(_PATCHES, shape, 2 * frames[0].nbytes, read)}


def _sizes(settings: GgufSettings) -> tuple[int, int]:
    return settings.count("vision.patch_size"), settings.count("vision.spatial_merge_size", 2)


def _vision(settings: GgufSettings) -> dict[str, Json]:
    """What all generations have."""
    size, merge = _sizes(settings)
    activation = "gelu_pytorch_tanh" if settings.flag("use_gelu") else "quick_gelu"
    return {
        "depth": settings.count("vision.block_count"),
        "hidden_size": settings.count("vision.embedding_length"),
        "num_heads": settings.count("vision.attention.head_count"),
        "hidden_act": "silu" if settings.flag("use_silu") else activation,
        "patch_size": size,
        "spatial_merge_size": merge,
    }


def _num_rows(settings: GgufSettings, tensors: Tensors, module: str) -> int:
    """Qwen2-VL's files, and early ones of Qwen2.5-VL, have a wrong `feed_forward_length`."""
    if (tensor := tensors.get(f"visual.{module}.weight")) is None:
        raise settings.error(f"it lacks the tensor for visual.{module}")
    return tensor.shape[0]


def _qwen2_config(settings: GgufSettings, tensors: Tensors) -> JsonObject:
    width = settings.count("vision.embedding_length")
    ratio = _num_rows(settings, tensors, "blocks.0.mlp.fc1") / width
    return {"vision_config": {**_vision(settings), "embed_dim": width, "mlp_ratio": ratio}}


def _qwen25_config(settings: GgufSettings, tensors: Tensors) -> JsonObject:
    period, depth = settings.count("vision.n_wa_pattern"), settings.count("vision.block_count")
    own: JsonObject = {
        "intermediate_size": _num_rows(settings, tensors, "blocks.0.mlp.up_proj"),
        "window_size": settings.count("vision.window_size", 112),
        "fullatt_block_indexes": [*range(period - 1, min(depth, len(tensors)), period)],
    }
    return {"vision_config": {**_vision(settings), **own}}


def _qwen3_config(settings: GgufSettings, tensors: Tensors, has_deepstack: bool) -> JsonObject:
    """Qwen3-VL and Qwen3.5 share a projector type and several widths, but not DeepStack."""
    flags = settings.items("vision.is_deepstack_layers", bool)
    if has_deepstack and not any(flags):
        raise settings.error("it belongs to another model: it has no DeepStack layers")
    own: JsonObject = {
        "intermediate_size": settings.count("vision.feed_forward_length"),
        "num_position_embeddings": _num_rows(settings, tensors, "pos_embed"),
        "deepstack_visual_indexes": [index for index, is_tapped in enumerate(flags) if is_tapped],
    }
    return {"vision_config": {**_vision(settings), **own}}


def _processor(settings: GgufSettings, least_tokens: int) -> JsonObject:
    """`least_tokens` is that of the published models."""
    size, merge = _sizes(settings)
    area = (size * merge) ** 2
    least = settings.count("vision.image_min_pixels", least_tokens * area)
    most = settings.count("vision.image_max_pixels", _MOST_TOKENS * area)
    return {"size": {"shortest_edge": least, "longest_edge": most}}


_QKV = {f"attn_{part}": f"attn.{part}" for part in "qkv"}
_MERGER = {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"}
_QWEN35_NAMES = _names(
    {"attn_qkv": "attn.qkv", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
    {
        "v.position_embd": "pos_embed",
        "v.post_ln": "merger.norm",
        "mm.0": "merger.linear_fc1",
        "mm.2": "merger.linear_fc2",
    },
)
_DEEPSTACK_NAMES = {
    f"v.deepstack.{{}}.{role}": f"visual.deepstack_merger_list.{{}}.{name}"
    for role, name in {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}.items()
}

_projector = partial(GgufProjector, tokens=_TOKENS, restore=_restore)
QWEN2 = _projector(
    "qwen2vl_merger",
    ["qwen2vl"],
    names=_names({**_QKV, "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}, _MERGER),
    config=_qwen2_config,
    processor=partial(_processor, least_tokens=4),
)
QWEN25 = _projector(
    "qwen2.5vl_merger",
    ["qwen2vl"],
    names=_names(_QKV | {f"ffn_{p}": f"mlp.{p}_proj" for p in ("gate", "up", "down")}, _MERGER),
    config=_qwen25_config,
    processor=QWEN2.processor,
    class_name="Qwen2_5_VLForConditionalGeneration",
)
QWEN3 = _projector(
    "qwen3vl_merger",
    ["qwen3vl", "qwen3vlmoe"],
    names=_QWEN35_NAMES | _DEEPSTACK_NAMES,
    config=partial(_qwen3_config, has_deepstack=True),
    processor=partial(_processor, least_tokens=64),
)
QWEN35 = _projector(
    "qwen3vl_merger",
    ["qwen35", "qwen35moe"],
    names=_QWEN35_NAMES,
    config=partial(_qwen3_config, has_deepstack=False),
    processor=QWEN3.processor,
)
