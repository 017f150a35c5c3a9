"""Between the scheduler and the workers: one step's plan, and its result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.messages.adapter import Adapter
from tokenmill.messages.media import Media, MediaDigest
from tokenmill.messages.request import EngineRequest, RequestId
from tokenmill.messages.scores import TokenScore
from tokenmill.messages.transfer import BlockId, KVConnectorOutput, Transfer

TokenMask: TypeAlias = NDArray[np.uint32]
"""[ceil(vocabulary / 32)]. Token `t` is allowed if bit `t % 32` of word `t // 32` is set."""

Masks: TypeAlias = Mapping[RequestId, tuple[TokenMask, ...]]
"""For a constrained request, a mask for each token that its span samples. A mask overrules every
sampling setting. A span gives no more tokens than it has masks, so with none it gives nothing."""


class Admission(NamedTuple):
    """A request that the worker does not hold yet, or no longer."""

    request: EngineRequest
    """Without its adapter, which is in `slot`, and without the data of its media."""
    output: tuple[int, ...]
    """Tokens that it generated before a preemption."""
    slot: int | None = None
    uses_long_rope: bool = False
    """See `CacheRules.long_after`."""


StateSlot = NewType("StateSlot", int)


class StateMoves(NamedTuple):
    """Where a span's recurrent state comes from, and where it goes."""

    source: StateSlot | None
    """None at position 0."""
    targets: tuple[tuple[int, StateSlot], ...]
    """Each slot gets the state after that many positions of the sequence."""


class Span(NamedTuple):
    """The positions `start <= p < end` of one request, to be computed in this step.

    Workers learn tokens only from plans. If the last position before any drafts is beyond the
    tokens that they know, its token is the one that the previous plan samples.
    """

    request_id: RequestId
    start: int
    end: int
    new_blocks: tuple[tuple[BlockId, ...], ...]
    """Extends each group's block table, which is empty on admission. Empty if none grows."""
    scored: range
    """Positions within the span whose logits score the prompt token that follows them."""
    samples: bool
    """Whether the last position's logits are sampled, or its hidden state is pooled."""
    new_tokens: tuple[int, ...] = ()
    """The reply's tokens since the request's last span."""
    drafts: tuple[int, ...] = ()
    """Draft tokens in the last positions. Each is accepted if the position before samples it."""
    state: StateMoves | None = None
    """For a model with recurrent state."""


@dataclass(slots=True)
class Spans:
    """A step's spans. Most are plain decodes, which come first and lie in columns: each has one
    position, samples it, and brings one new token."""

    others: list[Span] = field(default_factory=list)
    request_ids: list[RequestId] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    new_tokens: list[int] = field(default_factory=list)
    new_blocks: dict[int, tuple[tuple[BlockId, ...], ...]] = field(default_factory=dict)
    """By index, for the few whose tables grow."""

    def __len__(self) -> int:
        return len(self.request_ids) + len(self.others)

    def __iter__(self) -> Iterator[Span]:
        yield from map(self.decode, range(len(self.request_ids)))
        yield from self.others

    @property
    def num_tokens(self) -> int:
        return len(self.request_ids) + sum(span.end - span.start for span in self.others)

    def decode(self, index: int) -> Span:
        """One row of the columns, in the general form."""
        start, tokens = self.positions[index], (self.new_tokens[index],)
        blocks = self.new_blocks.get(index, ())
        return Span(self.request_ids[index], start, start + 1, blocks, range(0), True, tokens)


class BlockCopy(NamedTuple):
    """For a partial hit: copies a cached block that begins as the request's does."""

    source: BlockId
    target: BlockId


class StepPlan(NamedTuple):
    """The work of one step. Each worker applies it in the order of the fields, but media first.

    A span may read blocks that another span of the same plan writes, because each layer writes
    the keys and values of the whole batch before it attends.
    """

    releases: tuple[RequestId, ...] = ()
    adapters: tuple[tuple[int, Adapter], ...] = ()
    """LoRA adapters to load, each with its slot."""
    admissions: tuple[Admission, ...] = ()
    copies: tuple[BlockCopy, ...] = ()
    spans: Spans = Spans()
    awaits_masks: bool = False
    """Whether `Masks` follow, before the next plan. The forward pass need not wait for them."""
    transfers: tuple[Transfer, ...] = ()
    evictions: tuple[MediaDigest, ...] = ()
    """Embeddings that the workers drop."""
    encodes: tuple[Media, ...] = ()
    """What the tower encodes."""


@dataclass(slots=True)
class StepResult:
    token_ids: list[tuple[int, ...]] = field(default_factory=list)
    """For each span in order: the accepted drafts and one more token, or none unless it samples."""
    scores: dict[RequestId, Sequence[TokenScore]] = field(default_factory=dict)
    """One per token, for the requests that set `logprobs`."""
    prompt_scores: dict[RequestId, Sequence[TokenScore]] = field(default_factory=dict)
    """One per scored position."""
    pooled: dict[RequestId, NDArray[np.float32]] = field(default_factory=dict)
    drafts: dict[RequestId, tuple[int, ...]] = field(default_factory=dict)
    """Guesses at the tokens that follow `token_ids`."""
    holds_plans: bool = False
    """Whether fresh drafts gain more than planning ahead, so each plan should wait for the last."""
    kv_connector_output: KVConnectorOutput | None = None


@dataclass(frozen=True)
class IntermediateTensors:
    """What a pipeline stage hands to the next. A plan without spans has no tensors."""

    tensors: Mapping[str, NDArray[np.float32]]
    kv_connector_output: KVConnectorOutput | None = None
    """Of this stage and those before it."""
