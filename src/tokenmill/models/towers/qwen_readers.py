"""Reads the three generations of Qwen's tower from a checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from tokenmill.backends.batch import MEDIA_EMBEDDINGS
from tokenmill.backends.ops import Activation, AttentionSpec, MlpSpec, NormSpec, Projection, Sight
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import Reader, StoredTensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import SequentialBlock
from tokenmill.models.family import ACTIVATIONS
from tokenmill.models.feedforward.layouts import read_mlp
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.rotary import axial_rotary
from tokenmill.models.towers.qwen import PATCH_PLACES, WITHIN_WINDOW, Merger, QwenTower, TappedBlock
from tokenmill.models.towers.smart_resize import SmartResizer
from tokenmill.models.weights import Weights, split

_EPS = 1e-6
_QUICK_GELU = 1.702
"""That activation is `silu(a * x) / a`, so the matrices around it can hold this `a`."""


class Qwen2TowerReader:
    defaults: ClassVar[JsonObject] = {
        "depth": 32,
        "embed_dim": 1280,
        "hidden_act": "quick_gelu",
        "patch_size": 14,
    }
    """For the `vision_config`."""
    processor_defaults: ClassVar[JsonObject] = {
        "resample": 3,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "size": {"shortest_edge": 56**2, "longest_edge": 1280 * 28**2},
    }
    width_key = "embed_dim"
    has_patch_bias = False

    def __init__(self, whole_config: Settings, visual: Weights, text_width: int) -> None:
        self.config = config = whole_config.section("vision_config").with_defaults(self.defaults)
        self.visual, self.text_width = visual, text_width
        for key in ("in_channels", "in_chans"):
            config.require(key, 3)
        self.width, heads = config.count(self.width_key), config.count("num_heads", 16)
        if self.width % (4 * heads):
            raise config.refuse("num_heads", f"heads that cut {self.width} into multiples of 4")
        dim, rope = self.width // heads, config.section("rope_parameters")
        rope.require("rope_type", "axial", "default")
        self._attention = AttentionSpec(heads, heads, dim, dim**-0.5, causal=False)
        self._rotary = axial_rotary(rope.number("rope_theta", 10_000.0), dim, PATCH_PLACES)
        sizes = config.count("patch_size"), config.count("spatial_merge_size", 2)
        self.resizer = SmartResizer.read(
            visual.checkpoint, whole_config, self.processor_defaults, *sizes
        )
        self.merged_width = self.width * self.resizer.merge**2

    def tower(self) -> QwenTower:
        resizer, layers = self.resizer, range(self.config.count("depth"))
        final_norm, mergers = self.mergers()
        return QwenTower(
            [self.block(self.visual.under(f"blocks.{index}"), index) for index in layers],
            final_norm,
            max_patches=resizer.max_tokens * resizer.merge**2,
            max_tokens=resizer.max_tokens,
            images=resizer,
            resizer=resizer,
            patches=self._patches(),
            positions=self.positions(),
            window=self.window(),
            mergers=mergers,
        )

    def block(self, layer: Weights, index: int) -> SequentialBlock:
        own, width, sight = layer.under("attn"), self.width, self.sight(index)
        if own.shape_of("q.weight"):  # GGUF holds them apart.
            qkv = [own.linear(name, width, width, bias=True) for name in "qkv"]
        else:
            qkv = split(own.linear("qkv", 3 * width, width, bias=True), width, width, width)
        spec = replace(self._attention, causal=sight is not None)
        output = own.linear("proj", width, width, bias=True)
        attention = Attention(qkv, spec, output, self._rotary, sight=sight)
        norms = self.norm(layer, "norm1"), self.norm(layer, "norm2")
        return SequentialBlock(norms[0], attention, norms[1], Mlp(self.mlp(layer.under("mlp"))))

    def norm(self, parent: Weights, module: str) -> NormSpec:
        return parent.layer_norm(module, self.width, _EPS)

    def mlp(self, mlp: Weights) -> MlpSpec:
        sizes = self.width, int(self.width * self.config.number("mlp_ratio", 4)), self.width
        if self.config.get("hidden_act") != "quick_gelu":
            return _two_layers(mlp, ("fc1", "fc2"), sizes, self.activation())
        spec = _two_layers(mlp, ("fc1", "fc2"), sizes, "silu")
        up, down = spec.up, spec.down
        bias = up.bias and views.scaled(up.bias, _QUICK_GELU)
        up = Projection(views.scaled(up.weight, _QUICK_GELU), bias)
        down = Projection(views.scaled(down.weight, 1 / _QUICK_GELU), down.bias)
        return replace(spec, up=up, down=down)

    def activation(self) -> Activation:
        return self.config.choice("hidden_act", ACTIVATIONS)

    def mergers(self) -> tuple[NormSpec, Sequence[Merger]]:
        """The norm after the last block, and the mergers."""
        own = self.visual.under("merger")
        mlp = self.merger_mlp(own, ("mlp.0", "mlp.2"))
        return self.norm(own, "ln_q"), [Merger(MEDIA_EMBEDDINGS, None, mlp)]

    def merger_mlp(self, merger: Weights, modules: tuple[str, str]) -> MlpSpec:
        sizes = self.merged_width, self.merged_width, self.text_width
        return _two_layers(merger, modules, sizes, "gelu")

    def positions(self) -> Projection | None:
        return None

    def window(self) -> int | None:
        return None

    def sight(self, index: int) -> Sight | None:
        return None

    def _patches(self) -> Projection:
        """The convolution spans several frames of a video. An image fills them all alike."""
        own, size = self.visual.under("patch_embed"), self.resizer.patch_size
        frames, shape = self.config.count("temporal_patch_size", 2), (self.width, 3 * size**2)
        weight = own.tensor("proj.weight", self.width, 3, frames, size, size)
        read = Reader(lambda: weight.read_float32().sum(axis=2).reshape(shape), lambda: "float32")
        summed = StoredTensor(f"{weight.name}.sum(2)", shape, 4 * math.prod(shape), read)
        return Projection(summed, own.bias("proj", self.width, self.has_patch_bias))


class Qwen25TowerReader(Qwen2TowerReader):
    """It has the norms and the MLP of a Llama, and most blocks attend within windows."""

    defaults: ClassVar[JsonObject] = {
        "depth": 32,
        "hidden_size": 3584,
        "hidden_act": "silu",
        "intermediate_size": 3420,
        "patch_size": 14,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }
    width_key = "hidden_size"

    def norm(self, parent: Weights, module: str) -> NormSpec:
        return parent.rms_norm(module, self.width, _EPS)

    def mlp(self, mlp: Weights) -> MlpSpec:
        inner = self.config.count("intermediate_size")
        return read_mlp(mlp, self.width, inner, self.activation(), bias=True)

    def window(self) -> int:
        unit = self.resizer.patch_size * self.resizer.merge
        if not (side := self.config.count("window_size") // unit):
            raise self.config.refuse("window_size", f"at least {unit}")
        return side

    def sight(self, index: int) -> Sight | None:
        return None if index in self.config.integers("fullatt_block_indexes") else WITHIN_WINDOW


class Qwen35TowerReader(Qwen2TowerReader):
    """It learns a square of positions, and stretches that over each image."""

    defaults: ClassVar[JsonObject] = {
        "depth": 27,
        "hidden_size": 1152,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 4304,
        "patch_size": 16,
        "num_position_embeddings": 2304,
    }
    processor_defaults: ClassVar[JsonObject] = {
        "resample": 3,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    }
    width_key = "hidden_size"
    has_patch_bias = True
    linear_modules = "linear_fc1", "linear_fc2"

    def mlp(self, mlp: Weights) -> MlpSpec:
        sizes = self.width, self.config.count("intermediate_size"), self.width
        return _two_layers(mlp, self.linear_modules, sizes, self.activation())

    def mergers(self) -> tuple[NormSpec, Sequence[Merger]]:
        own = self.visual.under("merger")
        mlp = self.merger_mlp(own, self.linear_modules)
        return self.norm(own, "norm"), [Merger(MEDIA_EMBEDDINGS, None, mlp)]

    def positions(self) -> Projection:
        count = self.config.count("num_position_embeddings")
        if math.isqrt(count) ** 2 != count:
            raise self.config.refuse("num_position_embeddings", "a square number")
        table = self.visual.table("pos_embed", count, self.width)
        return Projection(views.transposed(table), role="exact")


class Qwen3TowerReader(Qwen35TowerReader):
    """It adds DeepStack: the outputs of a few blocks go to the text model's first ones."""

    defaults: ClassVar[JsonObject] = {
        **Qwen35TowerReader.defaults,
        "deepstack_visual_indexes": [8, 16, 24],
    }

    def block(self, layer: Weights, index: int) -> SequentialBlock:
        block = super().block(layer, index)
        if index not in self._tapped():
            return block
        return TappedBlock(**vars(block), name=f"deepstack_{self._tapped().index(index)}")

    def mergers(self) -> tuple[NormSpec, Sequence[Merger]]:
        def merger(number: int) -> Merger:
            own = self.visual.under(f"deepstack_merger_list.{number}")
            norm = own.layer_norm("norm", self.merged_width, _EPS)
            return Merger(f"deepstack_{number}", norm, self.merger_mlp(own, self.linear_modules))

        final_norm, last = super().mergers()
        return final_norm, [*last, *map(merger, range(len(self._tapped())))]

    def _tapped(self) -> list[int]:
        key, depth = "deepstack_visual_indexes", self.config.count("depth")
        indices = self.config.integers(key)
        if indices != sorted({index for index in indices if 0 <= index < depth}):
            raise self.config.refuse(key, f"ascending indices below {depth}")
        return indices


def _two_layers(
    parent: Weights, modules: tuple[str, str], sizes: tuple[int, int, int], activation: Activation
) -> MlpSpec:
    inputs, inner, outputs = sizes
    up = parent.linear(modules[0], inner, inputs, bias=True)
    return MlpSpec(None, up, parent.linear(modules[1], outputs, inner, bias=True), activation)
