"""mmproj files as llama.cpp's converter writes them, with the names of the gguf package."""

import gguf
import numpy as np

from tests.support.small_models import write_raw_gguf


def mmproj_tensors(tensors):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
    suffixes = ".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"
    return {names.get_name(n, suffixes): np.asarray(t, np.float32) for n, t in tensors.items()}


def write_mmproj(path, kind, vision, text_width, tensors, metadata=None):
    """`vision` is a `vision_config`, and `tensors` have GGUF's names."""
    values = {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": kind,
        "clip.use_gelu": True,
        "clip.vision.projection_dim": text_width,
        "clip.vision.image_size": vision.get("image_size", 224),
        "clip.vision.patch_size": vision["patch_size"],
        "clip.vision.embedding_length": vision["hidden_size"],
        "clip.vision.feed_forward_length": vision["intermediate_size"],
        "clip.vision.block_count": vision["num_hidden_layers"],
        "clip.vision.attention.head_count": vision["num_attention_heads"],
        "clip.vision.attention.layer_norm_epsilon": 1e-6,
        "clip.vision.image_mean": [0.5] * 3,
        "clip.vision.image_std": [0.5] * 3,
    }
    return write_raw_gguf(path, "clip", values | (metadata or {}), tensors)
