"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tokenmill.backends.ops import ExpertsSpec, MlpSpec, NormSpec, Projection, RecurrenceSpec
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import SequentialBlock, feed_forward
from tokenmill.models.draft_head import DraftHeadSpec
from tokenmill.models.families import qwen3_5_gguf, qwen_vl_gguf
from tokenmill.models.families.qwen_vl import QwenWithImages
from tokenmill.models.feedforward.experts import Experts, read_experts, with_gated_shared_expert
from tokenmill.models.heads import HeadSpec
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.mixers.recurrence import Recurrence, read_taps
from tokenmill.models.parts import FeedForward, Mixer
from tokenmill.models.rotary import Rotary, read_rotary
from tokenmill.models.towers.qwen_readers import Qwen35TowerReader
from tokenmill.models.weights import Weights, interleaved_order, split, split_interleaved

_ATTENDS = {"linear_attention": False, "full_attention": True}


class Qwen35(QwenWithImages):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 248_320,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
    }
    gguf = qwen3_5_gguf.DENSE
    has_head_norms = True
    projectors = (qwen_vl_gguf.QWEN35,)
    tower_reader = Qwen35TowerReader
    image_tokens: ClassVar[JsonObject] = {
        "vision_start_token_id": 248_053,
        "vision_end_token_id": 248_054,
        "image_token_id": 248_056,
    }
    mrope_section, interleaves_mrope = (11, 11, 10), True

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        config = self.config
        config.require("attn_output_gate", True)
        for key in ("hidden_act", "output_gate_type"):
            config.require(key, "silu", "swish")
        self.key_heads = config.count("linear_num_key_heads", 16)
        self.value_heads = config.count("linear_num_value_heads", 32)
        self.key_dim = config.count("linear_key_head_dim", 128)
        self.value_dim = config.count("linear_value_head_dim", 128)
        if self.value_heads % self.key_heads:
            raise config.refuse("linear_num_key_heads", f"a divisor of {self.value_heads}")

    def decoder_layer(self, layer: Weights, index: int) -> SequentialBlock:
        by_default = (index + 1) % self.config.count("full_attention_interval", 4) == 0
        if self.layer_type(index, _ATTENDS, by_default):
            return self.attention_layer(layer, index)
        return self._block(layer, index, self._delta_net(layer.under("linear_attn")))

    def attention_layer(self, layer: Weights, index: int) -> SequentialBlock:
        """A block with attention, whatever `layer_types` says. A draft head has one too."""
        return self._block(layer, index, self.self_attention(layer.under("self_attn"), index))

    def mtp_head(self, embedding: StoredTensor, head: HeadSpec) -> DraftHeadSpec:
        mtp, width = self.mtp_weights("mtp", "fc.weight"), self.width
        self.config.require("mtp_use_dedicated_embeddings", False)
        return DraftHeadSpec.multi_token(
            embedding,
            (
                self.norm(mtp, "pre_fc_norm_embedding", width),
                self.norm(mtp, "pre_fc_norm_hidden", width),
            ),
            mtp.linear("fc", width, 2 * width),
            self.attention_layer(mtp.under("layers.0"), self.num_layers),
            self.norm(mtp, "norm", width),
            head,
        )

    def self_attention(self, attention: Weights, index: int) -> Attention:
        size, bias = self.head_dim, self.config.flag("attention_bias")
        fused = attention.linear("q_proj", 2 * self.heads * size, self.width, bias)
        queries, gate = split_interleaved(fused, size, size)
        keys, values = (
            attention.linear(module, self.kv_heads * size, self.width, bias)
            for module in ("k_proj", "v_proj")
        )
        spec, output = self.attention(attention, index), self.output(attention)
        return Attention([queries, keys, values], spec, output, self.rotary(index), gate=gate)

    def delta_projections(self, mixer: Weights) -> Sequence[Projection]:
        """In the order that `Recurrence` takes."""
        steps, betas = (mixer.linear(f"in_proj_{m}", self.value_heads, self.width) for m in "ab")
        return [*self.wide_projections(mixer), steps, betas]

    def wide_projections(self, mixer: Weights) -> Sequence[Projection]:
        """Onto the queries, keys, values and gates."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        qkv = mixer.linear("in_proj_qkv", 2 * keys + values, self.width)
        return [*split(qkv, keys, keys, values), mixer.linear("in_proj_z", values, self.width)]

    def norm(self, parent: Weights, module: str, width: int) -> NormSpec:
        norm = super().norm(parent, module, width)
        return replace(norm, weight=views.plus_one(norm.weight))

    def window(self, index: int) -> None:
        return None

    @cached_property
    def rope(self) -> Rotary:
        return read_rotary(self.config, self.head_dim, partial=True)

    def _block(self, layer: Weights, index: int, mixer: Mixer) -> SequentialBlock:
        return SequentialBlock(
            self.norm(layer, "input_layernorm", self.width),
            mixer,
            self.norm(layer, "post_attention_layernorm", self.width),
            feed_forward(self.mlp(layer, index)),
        )

    def _delta_net(self, mixer: Weights) -> Recurrence:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        taps = self.config.count("linear_conv_kernel_dim", 4)
        spec = RecurrenceSpec(
            "delta",
            self.value_heads,
            self.key_heads,
            self.key_dim,
            self.value_dim,
            conv_weights=read_taps(mixer, taps, keys, keys, values),
            conv_biases=(),
            log_rate=mixer.tensor("A_log", self.value_heads),
            step_bias=mixer.tensor("dt_bias", self.value_heads),
            norm=super().norm(mixer, "norm", self.value_dim),  # The one norm without the added 1
            norm_group=self.value_dim,
        )
        output = mixer.linear("out_proj", self.width, values)
        return Recurrence(self.delta_projections(mixer), spec, output)


class Qwen35Moe(Qwen35):
    defaults: ClassVar[JsonObject] = {
        **Qwen35.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    gguf = qwen3_5_gguf.MOE

    def mlp(self, layer: Weights, index: int) -> MlpSpec | ExpertsSpec | FeedForward:
        self.config.require("norm_topk_prob", True)
        self.config.require("mlp_only_layers", [])
        return self.experts(layer.under("mlp"))

    def experts(self, mixture: Weights) -> Experts:
        config = self.config
        routed = read_experts(
            config,
            mixture,
            router="gate",
            count=config.count("num_experts"),
            inner=config.count("moe_intermediate_size"),
            activation=self.activation(),
            renormalize=config.flag("norm_topk_prob", True),
        )
        return with_gated_shared_expert(config, mixture, routed)


class Qwen3Next(Qwen35Moe):
    """It has two fused projections where Qwen3.5 has four, in the order of the key heads."""

    defaults: ClassVar[JsonObject] = {
        **Qwen35Moe.defaults,
        "vocab_size": 151_936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
    }
    gguf = qwen3_5_gguf.NEXT

    def delta_projections(self, mixer: Weights) -> Sequence[Projection]:
        share = self.value_heads // self.key_heads
        widths = self.key_dim, self.key_dim, share * self.value_dim, share * self.value_dim
        outputs = self.key_heads * sum(widths)
        if mixer.shape_of("in_proj_qkv.weight"):  # GGUF has Qwen3.5's layout of these.
            order = interleaved_order(outputs, *widths)
            wide = mixer.as_parts_of("in_proj_qkvz", self.wide_projections(mixer), order)
        else:
            wide = split_interleaved(mixer.linear("in_proj_qkvz", outputs, self.width), *widths)
        rates = mixer.linear("in_proj_ba", 2 * self.value_heads, self.width)
        betas, steps = split_interleaved(rates, share, share)
        return [*wide, steps, betas]

    def mlp(self, layer: Weights, index: int) -> MlpSpec | ExpertsSpec | FeedForward:
        config = self.config
        skipped = (index + 1) % config.count("decoder_sparse_step", 1)
        is_dense = skipped or index in config.integers("mlp_only_layers")
        if is_dense or not config.count("num_experts", least=0):
            return Qwen35.mlp(self, layer, index)
        return self.experts(layer.under("mlp"))
