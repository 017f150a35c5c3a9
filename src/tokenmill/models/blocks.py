"""The two halves of a transformer block, which the decoder and the encoder share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import Ops, T
from tokenmill.backends.specs import (
    AttentionSpec,
    CachePlace,
    ExpertsSpec,
    MlpSpec,
    NormSpec,
    Projection,
    RotarySpec,
)


@dataclass(frozen=True)
class BlockSpec:
    """A decoder applies each half's norm to its input, an encoder to its sum with the residual."""

    attention_norm: NormSpec
    qkv: Sequence[Projection]
    """Queries, keys and values."""
    attention: AttentionSpec
    output: Projection
    mlp_norm: NormSpec
    mlp: MlpSpec | ExpertsSpec
    rotary: RotarySpec | None = None
    """Blocks that hold the same object share its angles."""
    attention_output_norm: NormSpec | None = None
    """Applied before the half's output joins the residual."""
    mlp_output_norm: NormSpec | None = None


class Attention(Generic[T]):
    def __init__(self, ops: Ops[T], block: BlockSpec, place: CachePlace) -> None:
        self._qkv = ops.linear(*block.qkv)
        self._attention = ops.attention(block.attention, place)
        self._output = ops.linear(block.output)
        self._finish = _finisher(ops, block.attention_output_norm)

    def attend(self, x: T, angles: T | None, batch: ForwardBatch[T]) -> T:
        """The only part of a block in which tokens see each other."""
        return self._attention(self._qkv(x, batch.token_slots), angles, batch)

    def project(self, heads: T, slots: T) -> T:
        return self._finish(self._output(heads, slots))


def feed_forward(ops: Ops[T], block: BlockSpec) -> Callable[[T, T], T]:
    """(x, adapter slots) to the second half's output."""
    mlp, finish = block.mlp, _finisher(ops, block.mlp_output_norm)
    if isinstance(mlp, ExpertsSpec):
        experts = ops.experts(mlp)
        return lambda x, slots: finish(experts(x))
    if mlp.gate is None:
        up = ops.linear(mlp.up, activation=mlp.activation)
    else:
        up = ops.gated_linear(mlp.gate, mlp.up, mlp.activation)
    down = ops.linear(mlp.down)
    return lambda x, slots: finish(down(up(x, slots), slots))


def _finisher(ops: Ops[T], spec: NormSpec | None) -> Callable[[T], T]:
    if spec is None:
        return ops.all_reduce
    norm = ops.norm(spec)
    return lambda x: norm(ops.all_reduce(x))
