"""SmolLM3 is Llama in which some layers have no rotary positions."""

from typing import ClassVar

from tokenmill.backends.ops import RotarySpec
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.config.json import JsonObject
from tokenmill.models.families.llama import Llama


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    return {"no_rope_layers": [int(layer % 4 != 3) for layer in range(settings.layers)]}


class SmolLM3(Llama):
    defaults: ClassVar[JsonObject] = {
        **Llama.defaults,
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
    }
    gguf = GgufArchitecture(
        "smollm3", "smollm3", "SmolLM3ForCausalLM", config=_gguf_config, interleaved_rotary=True
    )

    def rotary(self, index: int) -> RotarySpec | None:
        if self.config.get("no_rope_layers") is None:
            rotates = (index + 1) % self.config.count("no_rope_layer_interval", 4)
        else:  # Despite its name, this list has a 1 for each layer that rotates.
            rotates = self.config.integers("no_rope_layers", self.num_layers)[index]
        return self.rope.spec if rotates else None

    def window(self, index: int) -> int | None:
        local = self.config.flag("use_sliding_window") and self.rotary(index) is None
        return self.sliding_window(index, local)
