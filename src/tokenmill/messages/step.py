"""Between the scheduler and the workers: one step's plan, and its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.messages.adapter import Adapter
from tokenmill.messages.media import Media, MediaDigest
from tokenmill.messages.request import EngineRequest, RequestId, TokenScore
from tokenmill.messages.transfer import BlockId, KVConnectorOutput, Transfer

TokenMask: TypeAlias = NDArray[np.uint32]
"""[ceil(vocabulary / 32)]. Token `t` is allowed if bit `t % 32` of word `t // 32` is set."""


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

    Workers learn tokens only from plans. If the last position is beyond the tokens that they know,
    its token is the one that the previous plan samples, which has not been committed yet.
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
    spans: tuple[Span, ...] = ()
    masks: Mapping[RequestId, tuple[TokenMask, ...]] | None = None
    """For a constrained request, a mask for each token that its span samples. A mask overrules
    every sampling setting. A span samples no more tokens than it has masks."""
    transfers: tuple[Transfer, ...] = ()
    evictions: tuple[MediaDigest, ...] = ()
    """Embeddings that the workers drop."""
    encodes: tuple[Media, ...] = ()
    """What the tower encodes."""


class SpanResult(NamedTuple):
    token_ids: tuple[int, ...]
    """The accepted draft tokens, and one more token. Empty unless the span samples."""
    scores: tuple[TokenScore, ...]
    """One per token if the request set `logprobs`."""
    prompt_scores: tuple[TokenScore, ...]
    """One per scored position."""
    drafts: tuple[int, ...] = ()
    """Draft tokens for the next step to verify."""
    pooled: NDArray[np.float32] | None = None


class StepResult(NamedTuple):
    spans: tuple[SpanResult, ...]
    """In the order of the plan's spans."""
    kv_connector_output: KVConnectorOutput | None = None


@dataclass(frozen=True)
class IntermediateTensors:
    """What a pipeline stage hands to the next. A plan without spans has no tensors."""

    tensors: Mapping[str, NDArray[np.float32]]
    kv_connector_output: KVConnectorOutput | None = None
    """Of this stage and those before it."""
