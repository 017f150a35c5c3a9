"""MPNet: RoBERTa without token types, whose attention scores get a bias by relative position."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.families.bert import Roberta
from tokenmill.models.weights import Weights

_BUCKETS = 32
"""Transformers uses this many, whatever the config says of the table's size."""


class MPNet(Roberta):
    defaults: ClassVar[JsonObject] = {"vocab_size": 30_527}
    body_name = "mpnet"
    projections = "attn.q", "attn.k", "attn.v", "attn.o"
    attention_norm_parent = "attention"

    def first_position(self) -> int:
        return 2

    def token_types(self, tables: Weights) -> None:
        return None

    def block(self, layer: Weights) -> BlockSpec:
        return replace(super().block(layer), relative_bias=self._bias)

    @cached_property
    def _bias(self) -> StoredTensor:
        """All layers share it."""
        rows = self.config.count("relative_attention_num_buckets", _BUCKETS)
        if rows < _BUCKETS:
            raise self.config.refuse("relative_attention_num_buckets", f"at least {_BUCKETS}")
        table = self.body.table("encoder.relative_attention_bias", rows, self.heads)
        # Buckets end at a distance of 128, but kernels are fastest within the table.
        reach = self.config.count("max_position_embeddings", 512)
        buckets = list(map(_bucket, range(-reach, reach + 1)))
        return views.transposed(views.permuted_rows(table, buckets))


def _bucket(offset: int) -> int:
    """T5's: for each direction, 8 for the nearest keys, and then 2 for each doubling up to 128."""
    distance = abs(offset)
    bucket = distance if distance < 8 else min(1 + (distance * distance).bit_length(), 15)
    return bucket + _BUCKETS // 2 * (offset > 0)
