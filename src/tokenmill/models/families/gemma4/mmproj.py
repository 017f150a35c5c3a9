"""Gemma 4's mmproj files. The converter stores a patch as a convolution does, colour by colour."""

import numpy as np

from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.gguf.architecture import GgufSettings
from tokenmill.checkpoints.gguf.projector import GgufProjector, Tensors, vision_config
from tokenmill.config.json import JsonObject
from tokenmill.models.families.gemma4.vision_block import LIMITS

_TOKENS = {
    "image_token_id": ["<|image|>"],
    "boi_token_id": ["<|image>"],
    "eoi_token_id": ["<image|>"],
}
_PROJECTION = {"mm.input_projection": "model.embed_vision.embedding_projection"}
_LINEARS = {
    **{f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_BLOCK = {
    **{name: f"{module}.linear" for name, module in _LINEARS.items()},
    **{f"{a}.{limit}": f"{b}.{limit}" for a, b in _LINEARS.items() for limit in LIMITS},
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_TOWER, _EMBEDDER = "model.vision_tower", "model.vision_embedder"
_PATCHES = f"{_TOWER}.patch_embedder.input_proj.weight"
_TABLE = f"{_TOWER}.patch_embedder.position_embedding_table"
_UNIFIED_TABLE = f"{_EMBEDDER}.pos_embedding"


def _by_pixel(tensor: StoredTensor) -> StoredTensor:
    """A vector, or a matrix's columns, with each pixel's three colours side by side again."""
    order = np.arange(tensor.shape[-1]).reshape(3, -1).T.ravel().tolist()
    permute = views.permuted_rows if len(tensor.shape) == 1 else views.permuted_columns
    return permute(tensor, order)


def _restore_encoder(tensors: Tensors) -> Tensors:
    width, colours, rows, columns = tensors[_PATCHES].shape
    _, _, _ = tensors[_TABLE].shape
    flat = views.reshaped(tensors[_PATCHES], width, colours * rows * columns)
    return {**tensors, _PATCHES: _by_pixel(flat)}


def _encoder_config(settings: GgufSettings, tensors: Tensors) -> JsonObject:
    vision = vision_config(settings)
    heads = vision["num_attention_heads"]
    return {
        "vision_config": {
            **vision,
            "num_key_value_heads": heads,
            "head_dim": vision["hidden_size"] // heads,
            "rms_norm_eps": vision["layer_norm_eps"],
            "pooling_kernel_size": settings.count("vision.projector.scale_factor", 3),
            "position_embedding_size": tensors[_TABLE].shape[1],
            "use_clipped_linears": any(name.endswith(LIMITS) for name in tensors),
            "standardize": f"{_TOWER}.std_bias" in tensors,
        }
    }


def _restore_unified(tensors: Tensors) -> Tensors:
    axes, size, width = tensors[_UNIFIED_TABLE].shape
    order = np.arange(axes * size).reshape(axes, size).T.ravel().tolist()
    table = views.reshaped(views.permuted_rows(tensors[_UNIFIED_TABLE], order), size, axes, width)
    names = [f"{_EMBEDDER}.patch_{end}" for end in ("dense.weight", "ln1.weight", "ln1.bias")]
    return {**tensors, _UNIFIED_TABLE: table, **{name: _by_pixel(tensors[name]) for name in names}}


def _unified_config(settings: GgufSettings, tensors: Tensors) -> JsonObject:
    return {
        "vision_config": {
            "model_type": "gemma4_unified_vision",
            "patch_size": settings.count("vision.patch_size"),
            "pooling_kernel_size": settings.count("vision.projector.scale_factor", 3),
            "mm_embed_dim": settings.count("vision.embedding_length"),
            "mm_posemb_size": tensors[_UNIFIED_TABLE].shape[0],
            "rms_norm_eps": settings.number("vision.attention.layer_norm_epsilon"),
        }
    }


PROJECTORS = (
    GgufProjector(
        "gemma4v",
        ["gemma4"],
        tokens=_TOKENS,
        names={
            **_PROJECTION,
            "v.patch_embd.weight": _PATCHES,
            "v.position_embd.weight": _TABLE,
            "v.std_bias": f"{_TOWER}.std_bias",
            "v.std_scale": f"{_TOWER}.std_scale",
            **{f"v.blk.{{}}.{a}": f"{_TOWER}.encoder.layers.{{}}.{b}" for a, b in _BLOCK.items()},
        },
        config=_encoder_config,
        restore=_restore_encoder,
    ),
    GgufProjector(
        "gemma4uv",
        ["gemma4"],
        tokens=_TOKENS,
        names={
            **_PROJECTION,
            "v.patch_embd": f"{_EMBEDDER}.patch_dense",
            "v.position_embd.weight": _UNIFIED_TABLE,
            "v.patch_norm.1": f"{_EMBEDDER}.patch_ln1",
            "v.patch_norm.2": f"{_EMBEDDER}.patch_ln2",
            "v.patch_norm.3": f"{_EMBEDDER}.pos_norm",
        },
        config=_unified_config,
        restore=_restore_unified,
    ),
)
