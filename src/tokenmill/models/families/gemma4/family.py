"""Gemma 4's text model in all sizes, from its config and tensor names."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tokenmill.backends.batch import MEDIA_ENDS
from tokenmill.backends.ops import Activation, AttentionSpec, MixtureSpec, RotarySpec, Sight
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.families.gemma4.block import ExpertNorms, Gemma4Block, LayerEmbedding
from tokenmill.models.families.gemma4.gguf import FOLDED_SCALES, GEMMA4_GGUF
from tokenmill.models.families.gemma4.mmproj import PROJECTORS
from tokenmill.models.families.gemma4.vision import read_tower
from tokenmill.models.families.text_half import TextHalf
from tokenmill.models.family import ACTIVATIONS
from tokenmill.models.feedforward.experts import Experts
from tokenmill.models.feedforward.layouts import read_expert_mlps, read_mlp
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.feedforward.routers import read_router
from tokenmill.models.heads import HeadSpec
from tokenmill.models.mixers.shared_attention import SharedAttention
from tokenmill.models.rotary import Rotary, read_rotary
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.towers.tower import Tower
from tokenmill.models.weights import Weights, output_part

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ROPE: JsonObject = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_HEAD_KEYS = ("num_key_value_heads", "head_dim")


class Gemma4(TextHalf):
    """Full and sliding layers differ in their heads' number and size, and in their rotation."""

    defaults: ClassVar[JsonObject] = {
        "vocab_size": 262_144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
    }
    gguf = GEMMA4_GGUF
    projectors = PROJECTORS

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        config, last = self.config, self.num_layers - 1
        config.require("use_bidirectional_attention", None, "vision")
        names = {_FULL: _FULL, _SLIDING: _SLIDING}
        self.kinds = [
            self.layer_type(index, names, _SLIDING if (index + 1) % 6 else _FULL)
            for index in range(self.num_layers)
        ]
        self.kinds[last] = _FULL  # Transformers overrules the config here.
        self.first_shared = self.num_layers - config.count("num_kv_shared_layers", 0, least=0)
        if self.first_shared < 1 or {*self.kinds[: self.first_shared]} != {*self.kinds}:
            raise config.refuse("num_kv_shared_layers", "an unshared layer of each kind")
        self.kv_shapes = self._read_kv_shapes()
        self.config = config.with_values({"per_layer_config": {}})  # It has been applied.

    def stack(self) -> DecoderSpec:
        stack = super().stack()
        return replace(stack, embedding=replace(stack.embedding, scale=self.width**0.5))

    def decoder_layer(self, layer: Weights, index: int) -> Gemma4Block:
        config, width = self.config, self.width
        is_double = config.flag("use_double_wide_mlp") and index >= self.first_shared
        inner = config.count("intermediate_size") * (2 if is_double else 1)
        block = Gemma4Block(
            self.norm(layer, "input_layernorm", width),
            self.self_attention(layer.under("self_attn"), index),
            self.norm(layer, "post_attention_layernorm", width),
            self.norm(layer, "pre_feedforward_layernorm", width),
            Mlp(read_mlp(layer.under("mlp"), width, inner, self.activation())),
            self.norm(layer, "post_feedforward_layernorm", width),
            layer.tensor("layer_scalar", 1),
            embedding=self._layer_embedding(layer, index),
            is_first=index == 0,
        )
        return self._with_experts(block, layer) if config.flag("enable_moe_block") else block

    def self_attention(self, attention: Weights, index: int) -> SharedAttention:
        config, kind = self.config, self.kinds[index]
        (kv_heads, size), bias = self.kv_shapes[kind], config.flag("attention_bias")
        # Shared layers use the keys and values of the last unshared layer of their kind.
        source = max(at for at in range(self.first_shared) if self.kinds[at] == kind)
        heads, key_module = {"q_proj": self.heads}, attention
        if index >= self.first_shared:
            key_module = self._body.under(f"layers.{source}.self_attn")
        elif kind == _FULL and config.flag("attention_k_eq_v"):
            heads |= {"k_proj": kv_heads}
        else:
            heads |= {"k_proj": kv_heads, "v_proj": kv_heads}
        spec = AttentionSpec(
            self.heads,
            kv_heads,
            size,
            scale=1.0,
            window=config.count("sliding_window") if kind == _SLIDING else None,
            query_norm=self.norm(attention, "q_norm", size),
            key_norm=self.norm(key_module, "k_norm", size),
        )
        is_shared = index >= source and kind in self.kinds[self.first_shared :]
        return SharedAttention(
            [attention.linear(name, n * size, self.width, bias) for name, n in heads.items()],
            spec,
            attention.linear("o_proj", self.width, self.heads * size, bias),
            self.rotary(index),
            sight=Sight(ends=MEDIA_ENDS) if kind == _SLIDING and self._sees_both_ways else None,
            value_eps=config.number("rms_norm_eps", 1e-6),
            shared_name=f"{kind}_kv" if is_shared else None,
        )

    def tower(self) -> Tower | None:
        return self._tower

    @cached_property
    def _tower(self) -> Tower | None:
        return self.optional_tower(read_tower)

    @cached_property
    def _sees_both_ways(self) -> bool:
        """Whether an image's tokens see each other in the sliding layers. In full ones none do."""
        config, default = self.config, None
        # GGUF does not record it. It holds for the models without per-layer embeddings.
        if self.weights.checkpoint.projector and not config.get("hidden_size_per_layer_input"):
            default = "vision"
        return bool(self._tower and config.values.get("use_bidirectional_attention", default))

    @cached_property
    def rope(self) -> Rotary:
        return self._rotaries[_FULL]

    def rotary(self, index: int) -> RotarySpec:
        return self._rotaries[self.kinds[index]].spec

    def activation(self) -> Activation:
        return self.config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")

    def head(self, embedding: StoredTensor) -> HeadSpec:
        soft_cap = self.config.optional_number("final_logit_softcapping")
        return replace(super().head(embedding), soft_cap=soft_cap)

    @cached_property
    def _body(self) -> Weights:
        return self.body()

    @cached_property
    def _rotaries(self) -> Mapping[str, Rotary]:
        config = self.config
        config.require("rope_scaling", None)
        by_kind = config.with_values({"rope_parameters": config.get("rope_parameters", _ROPE)})
        sections = {kind: by_kind.section("rope_parameters").section(kind) for kind in self.kinds}
        if not all(section.values for section in sections.values()):
            raise config.refuse("rope_parameters", "a section for each kind of layer")
        return {
            kind: read_rotary(config, self.kv_shapes[kind][1], section)
            for kind, section in sections.items()
        }

    def _read_kv_shapes(self) -> Mapping[str, tuple[int, int]]:
        """The number and the size of the KV heads in each kind of layer."""
        config, key = self.config, "per_layer_config"
        if key in config.values:
            listed = config.section(key)
            by_layer = {name.lstrip("0") or "0": listed.section(name) for name in listed.values}
            layers = [
                by_layer.pop(str(i), replace(config, values={})) for i in range(self.num_layers)
            ]
            if by_layer or any(layer.values.keys() - {*_HEAD_KEYS} for layer in layers):
                raise config.refuse(key, f"only {' and '.join(_HEAD_KEYS)}, by a layer's number")
            shapes = [
                (layer.count(_HEAD_KEYS[0], self.kv_heads), layer.count("head_dim", self.head_dim))
                for layer in layers
            ]
            by_kind = dict(zip(self.kinds, shapes, strict=True))
            if shapes != [by_kind[kind] for kind in self.kinds]:
                raise config.refuse(key, "the same heads in all layers of one kind")
        else:
            key, kv_heads = "num_global_key_value_heads", self.kv_heads
            if config.flag("attention_k_eq_v"):
                kv_heads = config.count(key, kv_heads)
            full = kv_heads, config.count("global_head_dim", 512)
            by_kind = {_SLIDING: (self.kv_heads, self.head_dim), _FULL: full}
        if any(self.heads % kv_heads for kv_heads, _ in by_kind.values()):
            raise config.refuse(key, f"a number of KV heads that divides {self.heads}")
        return by_kind

    def _layer_embedding(self, layer: Weights, index: int) -> LayerEmbedding | None:
        """Each layer has a table of its own, so a pipeline stage loads only its layers' columns."""
        config, body, width = self.config, self._body, self.width
        if not (size := config.count("hidden_size_per_layer_input", 0, least=0)):
            return None
        rows = config.count("vocab_size_per_layer_input")
        if rows < config.count("vocab_size"):
            raise config.refuse("vocab_size_per_layer_input", "a row for every token")
        total, own = self.num_layers * size, range(index * size, (index + 1) * size)
        norm = self.norm(body, "per_layer_projection_norm", size)
        return LayerEmbedding(
            views.columns(body.table("embed_tokens_per_layer", rows, total), own),
            output_part(body.linear("per_layer_model_projection", total, width), own),
            # The same as dividing the projection by the root of the width before the norm.
            replace(norm, eps=norm.eps * width),
            layer.linear("per_layer_input_gate", size, width),
            self.activation(),
            layer.linear("per_layer_projection", width, size),
            self.norm(layer, "post_per_layer_input_norm", width),
        )

    def _with_experts(self, block: Gemma4Block, layer: Weights) -> Gemma4Block:
        config, width = self.config, self.width
        count, inner = config.count("num_experts"), config.count("moe_intermediate_size")
        router = read_router(
            config, layer, "router.proj", count, renormalize=True, top_k_key="top_k_experts"
        )
        if not config.flag(FOLDED_SCALES):
            router = replace(router, expert_scales=layer.tensor("router.per_expert_scale", count))
        experts = read_expert_mlps(layer, count, width, inner, self.activation())
        gains = views.scaled(layer.tensor("router.scale", width), width**-0.5)
        norms = ExpertNorms(
            replace(block.mlp_norm, weight=gains),
            self.norm(layer, "pre_feedforward_layernorm_2", width),
            self.norm(layer, "post_feedforward_layernorm_2", width),
            self.norm(layer, "post_feedforward_layernorm_1", width),
        )
        return replace(block, experts=Experts(MixtureSpec(router, experts)), expert_norms=norms)


class Gemma4Unified(Gemma4):
    """Its text model has neither per-layer embeddings nor experts."""

    defaults: ClassVar[JsonObject] = {
        **Gemma4.defaults,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
    }
