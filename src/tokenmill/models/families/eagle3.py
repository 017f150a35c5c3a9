"""EAGLE-3 draft heads, as their authors, SpecForge and Speculators save them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenmill.backends.batch import Ints
from tokenmill.backends.ops import Projection
from tokenmill.checkpoints.checkpoint import Checkpoint, StoredTensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.errors import CheckpointError
from tokenmill.models.blocks import feed_forward
from tokenmill.models.draft_head import DraftHeadSpec, Taps
from tokenmill.models.families.llama import Llama
from tokenmill.models.heads import HeadSpec
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.weights import Weights

_PREFIX = "eagle3."
"""Keeps the names of the head's tensors apart from the model's."""
_NESTED = "transformer_layer_config"
_TAPS = "eagle_aux_hidden_state_layer_ids"


def read_eagle3(checkpoint: Checkpoint, target: DecoderSpec, head: HeadSpec) -> DraftHeadSpec:
    """What the checkpoint lacks of an embedding and an output head, it takes from the model."""
    config = Settings(checkpoint.name, checkpoint.config)
    config.require("speculators_model_type", "eagle3")
    if _NESTED in config.values:
        outer = {"norm_before_residual": True, **config.values}
        config = config.section(_NESTED).with_values(
            {
                key: value
                for key, value in outer.items()
                if key != "model_type" and value is not None
            }
        )
    config = _with_eagle_config(config)
    tensors = {_PREFIX + n: replace(t, name=_PREFIX + n) for n, t in checkpoint.tensors.items()}
    weights = Weights(replace(checkpoint, tensors=tensors), _PREFIX, _PREFIX)
    if "fc" not in weights and not checkpoint.invent:
        raise CheckpointError(f"{checkpoint.name} is not an EAGLE-3 head: it has no 'fc.weight'")
    return _Eagle3(config, weights).draft_head(target, head)


def _with_eagle_config(config: Settings) -> Settings:
    """Moves that section's keys to the top, and makes its taps count the inputs of layers.

    There, SpecForge and ModelOpt count the outputs, and other trainers the inputs. No key says
    which, but both tap the second layer's output first. SGLang tells them apart in the same way.
    """
    section = config.section("eagle_config")
    taps = section.integers(_TAPS)
    if min(taps, default=0) == 1:
        section = section.with_values({_TAPS: [tap + 1 for tap in taps]})
    return config.with_values(section.values)


class _Eagle3(Llama):
    def draft_head(self, target: DecoderSpec, head: HeadSpec) -> DraftHeadSpec:
        config, weights, width = self.config, self.weights, self.width
        config.require("num_hidden_layers", 1)
        config.require("use_aux_hidden_state", True)
        vocabulary, target_width = target.embedding.tokens.shape
        if config.count("vocab_size") != vocabulary:
            raise config.refuse("vocab_size", f"the model's {vocabulary}")
        if (stated := config.count("target_hidden_size", width)) != target_width:
            raise config.error(
                f"it is for hidden states of {stated}, but the model's are {target_width}"
            )
        layer = weights.under("layers.0" if "layers.0" in weights else "midlayer")
        self.has_head_norms = "self_attn.q_norm" in layer
        count = config.count("draft_vocab_size", (weights.shape_of("d2t") or [vocabulary])[0])
        if "lm_head" in weights or (count, width) != (vocabulary, target_width):
            projection = Projection(weights.table("lm_head", count, width))
            head = HeadSpec(projection, config.number("logit_scale", 1.0))
        return DraftHeadSpec(
            embedding=self._embedding(target.embedding.tokens),
            embedding_norm=self.norm(layer, "input_layernorm", width),
            state_norm=self.norm(layer, "hidden_norm", width),
            mixer=self.self_attention(layer.under("self_attn"), 0),
            mlp_norm=self.norm(layer, "post_attention_layernorm", width),
            mlp=feed_forward(self.mlp(layer, 0)),
            final_norm=self.norm(weights, "norm", width),
            head=head,
            normalizes_residual=config.flag("norm_before_residual"),
            normalizes_output=config.flag("norm_output"),
            taps=self._taps(len(target.blocks), target_width),
            token_ids=self._token_ids(count, vocabulary) if count != vocabulary else None,
        )

    def qkv(self, attention: Weights) -> Sequence[Projection]:
        heads = {"q_proj": self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        bias, inputs = self.config.flag("attention_bias"), 2 * self.width
        return [attention.linear(m, n * self.head_dim, inputs, bias) for m, n in heads.items()]

    def _embedding(self, shared: StoredTensor) -> StoredTensor:
        if "embed_tokens" in self.weights or shared.shape[1] != self.width:
            return self.weights.table("embed_tokens", shared.shape[0], self.width)
        return shared

    def _taps(self, num_blocks: int, width: int) -> Taps:
        config, weights = self.config, self.weights
        blocks = (
            config.integers(_TAPS) if config.get(_TAPS) else [2, num_blocks // 2, num_blocks - 3]
        )
        if len(set(blocks)) < len(blocks) or not all(0 <= index <= num_blocks for index in blocks):
            raise config.error(
                f"it reads the inputs of the layers {blocks}, but the model has {num_blocks}"
            )
        joint = len(blocks) * width
        each = range(len(blocks) if config.flag("fc_norm") else 0)
        return Taps(
            sorted(blocks),
            weights.linear("fc", self.width, joint),
            [self.norm(weights, f"fc_norm.{index}", width) for index in each],
            self.norm(weights, "input_norm", joint) if config.flag("norm_before_fc") else None,
        )

    def _token_ids(self, count: int, vocabulary: int) -> Ints:
        """`d2t` holds what to add to each index."""
        ids = np.arange(count)
        if not self.weights.checkpoint.invent:
            read = self.weights.tensor("d2t", count).read_integers
            ids = ids + read() if read else np.array([-1])
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise CheckpointError(
                f"{self.weights.checkpoint.name}: 'd2t' must hold integers that lead to tokens "
                f"below {vocabulary}"
            )
        return ids.astype(np.int32)
