"""A draft head: one layer that guesses the token after next from the model's hidden states.

At a position, it takes the model's state there and the token that follows. To guess further, it
takes its own output and its own guess. Its keys and values lie in the model's blocks, so a prefix
hit brings them along. One worker holds the whole head.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from tokenmill.backends.batch import DRAFT_STATES, Axis, ForwardBatch, Input, Ints
from tokenmill.backends.ops import CachePlace, NormSpec, Ops, Projection, T
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.models.blocks import SequentialBlock
from tokenmill.models.heads import HeadSpec
from tokenmill.models.parts import FeedForward, Mixer, Rotaries, Step

_NEVER = -30_000.0
"""The logit of a token that the head cannot guess. It is finite in float16."""


@dataclass(frozen=True)
class Taps:
    """EAGLE-3's state: a projection of the inputs of several blocks, side by side."""

    blocks: Sequence[int]
    """Ascending. The number of blocks stands for the output of the last."""
    projection: Projection
    norms: Sequence[NormSpec] = ()
    """One for each tap, or none."""
    joint_norm: NormSpec | None = None

    @property
    def names(self) -> Mapping[int, str]:
        return {block: f"input_of_block_{block}" for block in self.blocks}


@dataclass(frozen=True)
class DraftHeadSpec:
    """The mixer's input is the token's embedding and the state, each normalized, side by side."""

    embedding: StoredTensor
    embedding_norm: NormSpec
    state_norm: NormSpec
    mixer: Mixer
    mlp_norm: NormSpec
    mlp: FeedForward
    final_norm: NormSpec
    head: HeadSpec
    fusion: tuple[Projection, NormSpec] | None = None
    """Projects that input onto the residual stream, whose norm the mixer then gets instead."""
    normalizes_residual: bool = False
    """Without `fusion`, the residual stream starts as the state: after its norm, or before."""
    normalizes_output: bool = True
    """Whether the state that it passes on to itself has been through the final norm."""
    taps: Taps | None = None
    """Without any, the model's state is the output of its final norm."""
    token_ids: Ints | None = None
    """The token of each output of `head`, if those are fewer than the vocabulary."""

    @classmethod
    def multi_token(
        cls,
        embedding: StoredTensor,
        input_norms: tuple[NormSpec, NormSpec],
        fusion: Projection,
        block: SequentialBlock,
        final_norm: NormSpec,
        head: HeadSpec,
    ) -> "DraftHeadSpec":
        """A multi-token prediction layer. `input_norms` are the embedding's and the state's."""
        assert (block.mixer_output_norm, block.mlp_output_norm) == (None, None)
        parts = *input_norms, block.mixer, block.mlp_norm, block.mlp
        return cls(embedding, *parts, final_norm, head, (fusion, block.mixer_norm))


@dataclass(frozen=True)
class Tapping:
    """The hidden states that one stage collects for the head, by their names in `Step.carried`."""

    received: Sequence[str]
    own: Mapping[int, str]
    """By the number of the stage's blocks that come before each."""
    passed_on: Sequence[str]
    reads_output: bool
    """Whether the head needs the last block's output for every token."""

    @classmethod
    def of(cls, head: DraftHeadSpec | None, blocks: range, num_blocks: int) -> "Tapping":
        if head is None or head.taps is None:
            return cls((), {}, (), head is not None)
        names, is_last = head.taps.names, blocks.stop == num_blocks
        received = [name for tap, name in names.items() if tap < blocks.start]
        own = {
            t - blocks.start: name
            for t, name in names.items()
            if blocks.start <= t < blocks.stop + is_last
        }
        return cls(
            received, own, () if is_last else [*received, *own.values()], num_blocks in names
        )


class TapLayers(Generic[T]):
    """From the tapped hidden states to the head's state."""

    def __init__(self, ops: Ops[T], spec: Taps) -> None:
        self._names = list(spec.names.values())
        self._norms = [ops.norm(norm) for norm in spec.norms]
        self._joint_norm = ops.norm(spec.joint_norm) if spec.joint_norm else None
        self._concat, self._project = ops.concat(), ops.linear(spec.projection)

    def combine(self, step: Step[T]) -> T:
        tapped, batch = [step.carried[name] for name in self._names], step.batch
        if self._norms:
            tapped = [norm(x) for norm, x in zip(self._norms, tapped, strict=True)]
        x = self._concat(tapped)
        return self._project(
            x if self._joint_norm is None else self._joint_norm(x), batch.lora_slots
        )


class DraftHead(Generic[T]):
    """The program. Without logit rows it only fills its cache."""

    def __init__(
        self, ops: Ops[T], spec: DraftHeadSpec, places: Sequence[CachePlace], vocab_size: int
    ) -> None:
        self._spec, self._gather, self._concat = spec, ops.gather_rows, ops.concat()
        self._embed = ops.embedding(spec.embedding)
        self._embedding_norm, self._state_norm = map(
            ops.norm, (spec.embedding_norm, spec.state_norm)
        )
        self._fusion = spec.fusion and (ops.linear(spec.fusion[0]), ops.norm(spec.fusion[1]))
        self._rotaries = Rotaries(ops)
        self._mixer = spec.mixer.build(ops, places, self._rotaries)
        self._mlp_norm, self._mlp = ops.add_norm(spec.mlp_norm), spec.mlp.build(ops)
        self._final_norm = ops.add_norm(spec.final_norm)
        self._head = ops.head(spec.head.projection, spec.head.scale, spec.head.soft_cap)
        ids = spec.token_ids
        self._spread = None if ids is None else ops.spread(ids, vocab_size, _NEVER)

        states = Input(DRAFT_STATES, "token", spec.state_norm.weight.shape[0])
        self.inputs = [states, *spec.mixer.inputs]
        self.outputs: Mapping[str, Axis] = {"logits": "logit_row", DRAFT_STATES: "logit_row"}

    def forward(self, batch: ForwardBatch[T]) -> Mapping[str, T]:
        state = batch.arrays[DRAFT_STATES]
        normed = self._state_norm(state)
        x = self._concat([self._embedding_norm(self._embed(batch.token_ids)), normed])
        residual = normed if self._spec.normalizes_residual else state
        if self._fusion is not None:
            fuse, mixer_norm = self._fusion
            residual = fuse(x, batch.lora_slots)
            x = mixer_norm(residual)
        x = self._mixer.mix(x, self._rotaries.begin(batch))
        x, residual = (self._gather(rows, batch.logit_rows) for rows in (x, residual))
        x, residual = self._mlp_norm(self._mixer.project(x, batch.logit_slots), residual)
        x, residual = self._final_norm(self._mlp(x, batch.logit_slots), residual)
        logits = self._head(x, batch.logit_slots)
        return {
            "logits": logits if self._spread is None else self._spread(logits),
            DRAFT_STATES: x if self._spec.normalizes_output else residual,
        }
