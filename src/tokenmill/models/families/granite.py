"""Granite is Llama with four multipliers, and GraniteMoE adds experts."""

from dataclasses import replace

from tokenmill.backends.specs import AttentionSpec, ExpertsSpec
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.models.decoder import DecoderSpec
from tokenmill.models.endings import HeadSpec
from tokenmill.models.experts import read_experts
from tokenmill.models.families.llama import Llama
from tokenmill.models.weights import Weights


class Granite(Llama):
    def stack(self) -> DecoderSpec:
        stack, number = super().stack(), self.config.number
        embedding = replace(stack.embedding, scale=number("embedding_multiplier", 1.0))
        return replace(
            stack, embedding=embedding, residual_scale=number("residual_multiplier", 1.0)
        )

    def attention(self, attention: Weights, index: int) -> AttentionSpec:
        scale = self.config.number("attention_multiplier", 1.0)
        return replace(super().attention(attention, index), scale=scale)

    def head(self, embedding: StoredTensor) -> HeadSpec:
        return replace(super().head(embedding), scale=1 / self.config.number("logits_scaling", 1.0))


class GraniteMoe(Granite):
    def mlp(self, layer: Weights, index: int) -> ExpertsSpec:
        mixture = layer.under("block_sparse_moe")
        return read_experts(
            self.config.with_defaults({"num_experts_per_tok": 2}),
            mixture,
            router="router" if "router.weight" in mixture else "router.layer",
            count=self.config.count("num_local_experts", 8),
            inner=self.config.count("intermediate_size"),
            activation=self.activation(),
            renormalize=True,
        )
