"""DeepSeek V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention and grouped experts."""

import math
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tokenmill.backends.ops import LatentAttentionSpec, MlpSpec, Origin, Projection
from tokenmill.checkpoints import views
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block, SequentialBlock, feed_forward
from tokenmill.models.families.nextn import WithNextn, gguf_nextn
from tokenmill.models.feedforward.experts import Experts, read_grouped_experts
from tokenmill.models.feedforward.gguf import GROUPED_NAMES, grouped_config
from tokenmill.models.feedforward.layouts import read_mlp
from tokenmill.models.mixers.latent_attention import LatentAttention, Transposed
from tokenmill.models.rotary import Rotary, read_rotary, rope_section
from tokenmill.models.weights import Weights, permute_outputs

_GGUF_ATTENTION = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    # Newer files have these stacks in its place: a matrix for each head, the keys' transposed.
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
}
_GGUF_BLOCK = {**GGUF_BLOCK, **GROUPED_NAMES, **_GGUF_ATTENTION}


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    settings.require("attention.temperature_scale", None)
    # GLM's files do not name their gating function. DeepSeek V2's do not either, and have no bias.
    if not settings.has_tensor("exp_probs_b.bias"):
        raise settings.error("its routers have no exp_probs_b.bias; DeepSeek V2 is not supported")
    rope = dict(Settings(settings.source, common).section("rope_parameters").values)
    rope.pop("partial_rotary_factor", None)
    if multiplier := settings.optional_number("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    rotated = settings.count("rope.dimension_count")
    key_dim, value_dim = (
        settings.count(f"{key}_mla" if settings.get(f"{key}_mla") else key)
        for key in ("attention.key_length", "attention.value_length")
    )
    return {
        **grouped_config(settings),
        "num_key_value_heads": settings.heads,
        "q_lora_rank": settings.optional_count("attention.q_lora_rank"),
        "kv_lora_rank": settings.count("attention.kv_lora_rank"),
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key_dim - rotated,
        "v_head_dim": value_dim,
        "rope_parameters": rope,
        "latent_norm_eps": common["rms_norm_eps"],
    }


class DeepseekV3(WithNextn):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 129_280,
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    gguf = GgufArchitecture(
        "deepseek2",
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        config=_gguf_config,
        block=_GGUF_BLOCK,
        nextn=gguf_nextn(_GGUF_BLOCK),
        undo=dict.fromkeys(("attn_k_b.weight", "attn_v_b.weight"), lambda stack, _: stack),
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        config = self.config
        config.require("num_key_value_heads", self.heads)
        config.require("moe_layer_freq", 1)
        self.latent_dim, self.value_dim = config.count("kv_lora_rank"), config.count("v_head_dim")
        self.key_dim = config.count("qk_nope_head_dim")
        self.rotary_dim = config.count("qk_rope_head_dim")
        if self.rotary_dim % 2:
            raise config.refuse("qk_rope_head_dim", "an even number")

    def decoder_layer(self, layer: Weights, index: int) -> Block:
        return SequentialBlock(
            self.norm(layer, "input_layernorm", self.width),
            self.latent_attention(layer.under("self_attn")),
            self.norm(layer, "post_attention_layernorm", self.width),
            feed_forward(self.mlp(layer, index)),
        )

    def latent_attention(self, attention: Weights) -> LatentAttention:
        config, width, heads = self.config, self.width, self.heads
        # Transformers does not give these two norms `rms_norm_eps`, and llama.cpp does.
        eps, bias = config.number("latent_norm_eps", 1e-6), config.flag("attention_bias")
        query_dim, narrowing = self.key_dim + self.rotary_dim, None
        if rank := config.optional_count("q_lora_rank"):
            norm = attention.rms_norm("q_a_layernorm", rank, eps)
            narrowing = attention.linear("q_a_proj", rank, width, bias), norm
        queries = attention.linear(
            "q_b_proj" if rank else "q_proj", heads * query_dim, rank or width
        )
        cached = self.latent_dim + self.rotary_dim
        keys, values = self._head_projections(attention)
        norm = attention.rms_norm("kv_a_layernorm", self.latent_dim, eps)
        return LatentAttention(
            narrowing,
            self._in_halves(queries, query_dim),
            self._in_halves(attention.linear("kv_a_proj_with_mqa", cached, width, bias), cached),
            LatentAttentionSpec(keys, values, norm, self.rotary_dim, self._gain() / query_dim**0.5),
            attention.linear("o_proj", width, heads * self.value_dim, bias),
            self.rope.spec,
        )

    @cached_property
    def rope(self) -> Rotary:
        return read_rotary(self.config, self.rotary_dim)

    def mlp(self, layer: Weights, index: int) -> MlpSpec | Experts:
        config, mlp = self.config, layer.under("mlp")
        if self.is_dense(index):
            return read_mlp(mlp, self.width, config.count("intermediate_size"), self.activation())
        return read_grouped_experts(config, mlp, self.activation())

    def is_dense(self, index: int) -> bool:
        return index < self.config.count("first_k_dense_replace", least=0)

    def _gain(self) -> float:
        """By which YaRN sharpens all of a score, and not only its rotary part."""
        rope = rope_section(self.config)
        kind = rope.get("rope_type") or rope.get("type", "default")
        if kind == "default" or not rope.get("mscale_all_dim"):
            return 1.0
        stretch = math.log(max(rope.number("factor"), 1))
        return (1 + 0.1 * rope.number("mscale_all_dim") * stretch) ** 2

    def _in_halves(self, projection: Projection, size: int) -> Projection:
        """Each `size` outputs end in rotary pairs of neighbours, and our kernels pair halves."""
        if not self.config.flag("rope_interleave", True):
            return projection
        plain, starts = size - self.rotary_dim, range(0, projection.weight.shape[0], size)
        order = [*range(plain), *range(plain, size, 2), *range(plain + 1, size, 2)]
        return permute_outputs(projection, [start + row for start in starts for row in order])

    def _head_projections(self, attention: Weights) -> tuple[list[Projection], list[Projection]]:
        """`kv_b_proj` has the rows of a head's key, then those of its value, head after head."""
        heads, dim, size = self.heads, self.latent_dim, self.key_dim + self.value_dim
        key_rows = [range(head * size, head * size + self.key_dim) for head in range(heads)]
        value_rows = [range(rows.stop, rows.start + size) for rows in key_rows]
        if attention.shape_of("k_b_proj.weight"):
            keys, values = (
                [views.item(stack, head) for head in range(heads)]
                for stack in (
                    attention.tensor("k_b_proj.weight", heads, dim, self.key_dim),
                    attention.tensor("v_b_proj.weight", heads, self.value_dim, dim),
                )
            )
        else:
            whole = attention.linear("kv_b_proj", heads * size, dim).weight
            keys = [views.transposed(views.rows(whole, rows)) for rows in key_rows]
            values = [views.rows(whole, rows) for rows in value_rows]
        origin = Origin(f"{attention.module_prefix}kv_b_proj", range(heads * size), range(dim))
        return (
            [
                Transposed(weight, None, replace(origin, rows=rows), "sensitive")
                for weight, rows in zip(keys, key_rows, strict=True)
            ],
            [
                Projection(weight, None, replace(origin, rows=rows), "sensitive")
                for weight, rows in zip(values, value_rows, strict=True)
            ],
        )


class Glm4MoeLite(DeepseekV3):
    """Its GGUF files are DeepSeek's."""

    defaults: ClassVar[JsonObject] = {
        **DeepseekV3.defaults,
        "vocab_size": 154_880,
        "hidden_size": 2048,
        "intermediate_size": 10_240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202_752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }

    def is_dense(self, index: int) -> bool:
        kinds = self.config.get("mlp_layer_types")
        if kinds is None:
            return super().is_dense(index)
        is_complete = isinstance(kinds, list) and len(kinds) == self.num_layers
        if isinstance(kinds, list) and is_complete and all(k in ("dense", "sparse") for k in kinds):
            return index < self.num_layers and kinds[index] == "dense"
        raise self.config.refuse("mlp_layer_types", "dense or sparse for each layer")
