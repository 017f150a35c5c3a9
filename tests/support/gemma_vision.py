"""Random Gemma models that take images, as Transformers saves them and as GGUF files."""

import re
from unittest import mock

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from tests.support.families import CONFIGS, DECODER, GEMMA4, GEMMA4_EDGE, GEMMA4_MOE, random_network
from tests.support.mmproj import mmproj_tensors, write_mmproj
from tests.support.small_models import small_tokenizer
from tests.support.vision import reference_logprobs

_TOKENS = {
    "gemma3": {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
    "gemma4": {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>"},
}
_SOUND = {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
_IDS = {"boi_token": 300, "eoi_token": 301, "image_token": 302}
_SIZES = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "patch_size": 4}
_ENCODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 420}
_LARGE = DECODER | GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}


def _gemma3(window):
    return {
        "model_type": "gemma3",
        "text_config": CONFIGS["gemma3-multimodal"]["text_config"] | {"sliding_window": window},
        "vision_config": _SIZES | {"image_size": 48, "vision_use_head": False},
        "mm_tokens_per_image": 36,
        **{f"{name}_index": token for name, token in _IDS.items()},
    }


def _gemma4(text, vision, model_type="gemma4"):
    ids = {f"{name}_id": token for name, token in _IDS.items()}
    return {"model_type": model_type, "text_config": text, "vision_config": vision, **ids}


CASES = {
    "gemma3": _gemma3(window=20),
    "gemma3, with a window longer than an image": _gemma3(window=50),
    "E2B": _gemma4(DECODER | GEMMA4_EDGE, _ENCODER | {"use_clipped_linears": True}),
    "E2B, seeing both ways": _gemma4(
        DECODER | GEMMA4_EDGE | _BOTH_WAYS | {"sliding_window": 90},
        _ENCODER | {"num_key_value_heads": 1, "pooling_kernel_size": 2},
    ),
    "31B": _gemma4(
        _LARGE | _BOTH_WAYS | {"hidden_size_per_layer_input": 0}, _ENCODER | {"standardize": True}
    ),
    "26B, with experts": _gemma4(
        DECODER | GEMMA4_MOE | _BOTH_WAYS, _ENCODER | {"standardize": True}
    ),
    "unified": _gemma4(
        _LARGE,
        {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 140},
        "gemma4_unified",
    ),
}
"""An image is 36 tokens in Gemma 3, and up to 70 in Gemma 4. The usual window is 20."""


def _randomize_tower(network):
    """Beyond `random_network`: bounds that cut, and norms that keep an image's part large."""
    generator = torch.Generator().manual_seed(1)
    for name, values in network.state_dict().items():
        uniform = torch.rand(values.shape, generator=generator)
        if name.endswith(("_min", "_max")):
            values.copy_((0.5 + uniform).bfloat16() * (-1 if name.endswith("_min") else 1))
        elif name.endswith(("std_bias", "std_scale")):
            values.copy_((uniform * (4 if name.endswith("bias") else 0.25) + 0.125).bfloat16())
        elif re.search(r"vision_tower.*(layer_norm.|post_layernorm).weight", name):
            values.copy_((0.5 + uniform).bfloat16())


class Gemma:
    """Writes a model with its tokenizer and its processor, and is the reference for it."""

    def __init__(self, case, folder):
        self.config, self.path = CASES[case], folder
        self.kind = self.config["model_type"][:6]
        self.network = random_network(self.config)
        _randomize_tower(self.network)
        self.network.save_pretrained(folder)
        names = _TOKENS[self.kind] | _SOUND
        self.tokenizer = Tokenizer.from_str(small_tokenizer())
        self.tokenizer.add_special_tokens(list(names.values()))
        wrapped = transformers.PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer,
            pad_token="<unk>",
            extra_special_tokens={f"{name}_token": token for name, token in names.items()},
        )
        wrapped.save_pretrained(folder)
        self.marker = names["boi" if self.kind == "gemma3" else "image"]
        self.processor = self._processor(wrapped)

    def _processor(self, tokenizer):
        if self.kind == "gemma3":
            images = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
            processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)
            processor.save_pretrained(self.path)
            return processor
        merge = self.config["vision_config"].get("pooling_kernel_size", 3)
        images = transformers.Gemma4ImageProcessorPil(
            patch_size=4, pooling_kernel_size=merge, max_soft_tokens=70
        )
        images.save_pretrained(self.path)
        if self.config["model_type"] == "gemma4_unified":
            # Its own processor needs torchvision. It joins the patches of each token into one.
            images.patch_size, images.pooling_kernel_size = 4 * merge, 1
        with mock.patch.object(transformers.Gemma4Processor, "check_argument_for_proper_class"):
            return transformers.Gemma4Processor(None, images, tokenizer, None)

    def inputs(self, text, *images, **kwargs):
        prompt = text.format(*[self.marker] * len(images))
        return dict(self.processor(text=prompt, images=[images], return_tensors="pt", **kwargs))

    def logprobs(self, inputs, reply):
        return reference_logprobs(self._forward, inputs, reply)

    def _forward(self, **inputs):
        """With the masks of `generate`. Unified's `forward` makes others, unlike every peer."""
        if self.config["model_type"] == "gemma4_unified":
            embeddings = self.network.get_input_embeddings()(inputs["input_ids"])
            inputs["attention_mask"] = self.network.create_masks_for_generate(
                self.network.config, embeddings, None, None, None, inputs["mm_token_type_ids"]
            )
        return self.network(**inputs)

    def write_mmproj(self, path):
        """As llama.cpp's converter does."""
        state = {name: values.numpy() for name, values in self.network.state_dict().items()}
        own = {name: t for name, t in state.items() if re.search("vision|multi_modal", name)}
        vision, width = self.config["vision_config"], self.config["text_config"]["hidden_size"]
        if self.kind == "gemma3":
            tensors = mmproj_tensors(dict(_gemma3_tensor(*item) for item in own.items()))
            metadata = {"clip.vision.projector.scale_factor": 2}
            return write_mmproj(path, "gemma3", vision, width, tensors, metadata)
        if self.config["model_type"] == "gemma4":
            kind = "gemma4v"
            tensors = mmproj_tensors(dict(_gemma4_tensor(*item) for item in own.items()))
        else:
            kind, tensors = "gemma4uv", dict(_unified_tensor(*item) for item in own.items())
            vision = dict.fromkeys(_SIZES, 0) | {"patch_size": 4, "hidden_size": 64}
        metadata = {"clip.vision.projector_type": kind}
        metadata |= {"clip.vision.image_mean": [0.0] * 3, "clip.vision.image_std": [1.0] * 3}
        return write_mmproj(path, None, vision, width, tensors, metadata)


def _gemma3_tensor(name, tensor):
    name = name.removeprefix("model.").replace("vision_tower", "vision_tower.vision_model")
    return name.replace("_weight", ".weight"), tensor + ("soft_emb_norm" in name)


def _by_colour(tensor):
    return tensor.reshape(*tensor.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(tensor.shape)


def _gemma4_tensor(name, tensor):
    if "input_proj" in name:
        tensor = _by_colour(tensor).reshape(-1, 3, 4, 4)
    name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
    name = name.replace(".linear.", ".") + ".weight" * name.endswith("table")
    return name, np.atleast_1d(tensor)


def _unified_tensor(name, tensor):
    """Its name is GGUF's already, since the gguf package does not know these yet."""
    if name.endswith("pos_embedding"):
        return "v.position_embd.weight", tensor.swapaxes(0, 1).copy()
    *_, module, suffix = name.split(".")
    modules = {"patch_ln1": "v.patch_norm.1", "patch_ln2": "v.patch_norm.2"}
    modules |= {"pos_norm": "v.patch_norm.3", "patch_dense": "v.patch_embd"}
    modules |= {"embedding_projection": "mm.input_projection"}
    tensor = _by_colour(tensor) if re.search("dense.weight|ln1", name) else tensor
    return f"{modules[module]}.{suffix}", tensor
