"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: the text models of those names, with M-RoPE and a tower."""

from functools import cached_property
from typing import ClassVar

from tokenmill.backends.ops import RotarySpec
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block, BlockSpec
from tokenmill.models.families import qwen, qwen_vl_gguf
from tokenmill.models.families.qwen_vl_gguf import mrope_config
from tokenmill.models.families.text_half import TextHalf
from tokenmill.models.feedforward.gguf import expert_names
from tokenmill.models.rotary import Rotary, read_rotary, rope_section, with_mrope
from tokenmill.models.towers.qwen import DeepStackBlock, QwenTower
from tokenmill.models.towers.qwen_readers import (
    Qwen2TowerReader,
    Qwen3TowerReader,
    Qwen25TowerReader,
)
from tokenmill.models.weights import Weights

_TOWER_MODULES = ("model.visual", "visual", "model.language_model.visual")
"""Fine-tunes that repeat `language_model` in their names have the last."""


class QwenWithImages(TextHalf):
    """Text has one position on all three axes of M-RoPE. So without a tower, that is left out."""

    tower_reader: ClassVar[type[Qwen2TowerReader]]
    image_tokens: ClassVar[JsonObject] = {
        "vision_start_token_id": 151_652,
        "vision_end_token_id": 151_653,
        "image_token_id": 151_655,
    }
    mrope_section: ClassVar[tuple[int, int, int]]
    """By default, how many rotary pairs follow the time, the row and the column."""
    interleaves_mrope: ClassVar[bool]

    def ties_head(self, config: Settings) -> bool:
        """The multimodal class reads the outer key, and the text-only class the inner one."""
        return any(c.flag("tie_word_embeddings") for c in (config, config.section("text_config")))

    def tower(self) -> QwenTower | None:
        return self._tower

    def rotary(self, index: int) -> RotarySpec:
        return self._mrope if self._tower else self.rope.spec

    @cached_property
    def _mrope(self) -> RotarySpec:
        rope = rope_section(self.config).with_defaults({"mrope_section": [*self.mrope_section]})
        return with_mrope(self.rope.spec, rope, self.interleaves_mrope)

    @cached_property
    def _tower(self) -> QwenTower | None:
        return self.optional_tower(self._read_tower)

    def _read_tower(
        self, checkpoint: Checkpoint, config: Settings, text: Settings
    ) -> QwenTower | None:
        root = Weights(checkpoint)
        module = next((name for name in _TOWER_MODULES if checkpoint.invent or name in root), None)
        if module is None:
            return None
        _ = self._mrope  # Only images need its settings, so a fault in them is the tower's.
        config = config.with_defaults(self.image_tokens)
        return self.tower_reader(config, root.under(module), self.width).tower()


class Qwen2Vl(QwenWithImages, qwen.Qwen2):
    defaults: ClassVar[JsonObject] = {
        **qwen.Qwen2.defaults,
        "vocab_size": 152_064,
        "hidden_size": 8192,
        "intermediate_size": 29_568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    gguf = GgufArchitecture(
        "qwen2vl", "qwen2_vl", "Qwen2VLForConditionalGeneration", config=mrope_config
    )
    projectors = (qwen_vl_gguf.QWEN2,)
    tower_reader = Qwen2TowerReader
    mrope_section, interleaves_mrope = (16, 24, 24), False

    @cached_property
    def rope(self) -> Rotary:
        rope = rope_section(self.config)
        if rope.get("rope_type", rope.get("type")) == "mrope":
            rope = rope.with_values({"rope_type": "default"})
        return read_rotary(self.config, self.head_dim, rope)


class Qwen25Vl(Qwen2Vl):
    """Its GGUF files differ from Qwen2-VL's only in the tower."""

    projectors = (qwen_vl_gguf.QWEN25,)
    tower_reader = Qwen25TowerReader


_QWEN3: JsonObject = {"max_position_embeddings": 128_000, "rope_theta": 5e5}


class Qwen3Vl(QwenWithImages, qwen.Qwen3):
    defaults: ClassVar[JsonObject] = {**qwen.Qwen3.defaults, **_QWEN3}
    gguf = GgufArchitecture(
        "qwen3vl", "qwen3_vl", "Qwen3VLForConditionalGeneration", config=mrope_config
    )
    projectors = (qwen_vl_gguf.QWEN3,)
    tower_reader = Qwen3TowerReader
    mrope_section, interleaves_mrope = (24, 20, 20), True

    def ties_head(self, config: Settings) -> bool:
        """Only the outer key counts, since that of the experts' text model is true by default."""
        return config.flag("tie_word_embeddings")

    def decoder_layer(self, layer: Weights, index: int) -> BlockSpec | Block:
        block, tower = self.block(layer, index), self.tower()
        if tower is None or index + 1 >= len(tower.mergers):
            return block
        return DeepStackBlock(**vars(block.as_block()), name=tower.mergers[index + 1].name)

    def window(self, index: int) -> None:
        return None


class Qwen3VlMoe(Qwen3Vl, qwen.Qwen3Moe):
    defaults: ClassVar[JsonObject] = {
        **qwen.Qwen3Moe.defaults,
        **_QWEN3,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "norm_topk_prob": True,
    }
    gguf = GgufArchitecture(
        "qwen3vlmoe",
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        config=lambda *given: {**qwen.gguf_qwen3_moe_config(*given), **mrope_config(*given)},
        block={**GGUF_BLOCK, **expert_names()},
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        self.config.require("norm_topk_prob", True)
