"""How a family describes its GGUF files: what llama.cpp's converter did to it, in reverse."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Self, TypeAlias

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import Json, JsonObject

GGUF_BLOCK: Mapping[str, str] = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
"""Transformers' usual module for each of GGUF's standard names in a block."""

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}


@dataclass(frozen=True)
class GgufSettings(Settings):
    """The metadata under an architecture's name, by keys without that name."""

    tensor_names: Collection[str] = ()

    @classmethod
    def of(cls, metadata: Settings, tensor_names: Collection[str] = ()) -> Self:
        prefix = metadata.text("general.architecture") + "."
        keys = [key for key in metadata.values if key.startswith(prefix)]
        values = {key.removeprefix(prefix): metadata.values[key] for key in keys}
        return cls(metadata.source, values, metadata.file, prefix, tensor_names)

    def get(self, key: str, default: Json = None) -> Json:
        """GGUF has no null, and converters write a zero in its place."""
        value = super().get(key, default)
        return default if value == 0 and value is not False else value

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """A key that holds one count, or one for each block. A zero marks a layer without it."""
        if not isinstance(self.get(key), list):
            return [self.count(key, default, least=0)] * self.layers
        return self.integers(key, self.count("block_count"))[: self.layers]

    def has_tensor(self, name: str) -> bool:
        """Whether any block has it, such as "attn_output.bias"."""
        return any(f"blk.{layer}.{name}" in self.tensor_names for layer in range(self.layers))

    @property
    def architecture(self) -> str:
        return self.prefix.removesuffix(".")

    @property
    def layers(self) -> int:
        """Without the `nextn` blocks of a draft head, which come last."""
        blocks, key = self.count("block_count"), "nextn_predict_layers"
        if (drafting := self.count(key, 0, least=0)) >= blocks:
            raise self.refuse(key, f"fewer than the {blocks} blocks")
        return blocks - drafting

    @property
    def heads(self) -> int:
        return self.count("attention.head_count")

    @property
    def kv_heads(self) -> int:
        return max(self.per_layer("attention.head_count_kv", 0)) or self.heads

    @property
    def head_dim(self) -> int:
        return self.count("attention.key_length", self.count("embedding_length") // self.heads)

    def layer_types(self, period: int) -> list[str]:
        """Each layer's kind of attention. By default, the last of each `period` is a full one."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.get(key), list):
            slides = [bool(flag) for flag in self.integers(key, self.layers)]
        else:
            slides = [(layer + 1) % self.count(key, period) > 0 for layer in range(self.layers)]
        return ["sliding_attention" if flag else "full_attention" for flag in slides]


Undo: TypeAlias = Callable[[StoredTensor, GgufSettings], StoredTensor]
"""Gives a view of a tensor as Transformers has it. It raises `ValueError` for a wrong shape."""


@dataclass(frozen=True)
class GgufArchitecture:
    """Translates a GGUF file to Transformers' config keys, tensor names and row order."""

    name: str
    """The file's `general.architecture`."""
    model_type: str
    class_name: str
    """The Transformers class that generates."""
    _: KW_ONLY
    aliases: Collection[str] = ()
    """Other architectures that are read in the same way."""
    config: Callable[[GgufSettings, JsonObject], JsonObject] = lambda settings, common: {}
    """Takes the config keys that all architectures get, and returns more keys or new values."""
    block: Mapping[str, str] = field(default_factory=lambda: GGUF_BLOCK)
    """The module of each tensor in a block. `{}` stands for an expert's number.

    A tensor's whole name, such as "ssm_dt.bias" or "ssm_a", maps to a whole name instead."""
    outer: Mapping[str, str] = field(default_factory=lambda: _OUTER)
    """The module of each tensor outside the blocks."""
    layers: str = "model.layers"
    """The module that lists the blocks."""
    interleaved_rotary: bool = False
    """The converter reordered query and key rows so that rotary pairs are neighbours."""
    shifted_norms: bool = False
    """The converter added 1 to the norm weights."""
    undo: Mapping[str, Undo] = field(default_factory=dict)
    """For the tensors that the converter changed otherwise, by their whole names in a block."""
    nextn: Mapping[str, str] = field(default_factory=dict)
    """Like `block`, for a draft head's first block, and with names from the model's root.

    Any other `nextn` block is left out."""
    only_with: str | None = None
    """Where two families share `name`: the key or the tensor that only this one's files have."""
    is_encoder: bool = False
    """Then `class_name` is that of the model without a head."""

    def matches(self, settings: GgufSettings) -> bool:
        key = self.only_with
        has_key = key is None or settings.get(key) is not None or key in settings.tensor_names
        return has_key and settings.architecture in (self.name, *self.aliases)
