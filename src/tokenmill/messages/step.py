"""Between the scheduler and the workers: one step's plan, and its result."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.messages.request import EngineRequest, RequestId, TokenScore

BlockId = NewType("BlockId", int)

TokenMask: TypeAlias = NDArray[np.uint32]
"""[ceil(vocabulary / 32)]. Token `t` may be drawn if bit `t % 32` of word `t // 32` is set."""


class Admission(NamedTuple):
    """A request that the worker does not hold yet, or no longer."""

    request: EngineRequest
    output: tuple[int, ...]
    """Tokens that it drew before a preemption."""


class Span(NamedTuple):
    """The positions `start <= p < end` of one request, to be computed in this step."""

    request_id: RequestId
    start: int
    end: int
    new_blocks: tuple[BlockId, ...]
    """Extends the request's block table, which is empty on admission."""
    scored: range
    """Positions within the span whose logits score the prompt token that follows them."""
    samples: bool
    """Whether the last position's logits draw a token."""


class BlockCopy(NamedTuple):
    """Starts a request's own block from a cached one that begins with the same tokens."""

    source: BlockId
    target: BlockId


class StepPlan(NamedTuple):
    """A change to the worker's state: releases, admissions, copies in order, and then spans.

    A span may read blocks that another span of the same plan writes, because each layer writes
    the keys and values of the whole batch before it attends.
    """

    releases: tuple[RequestId, ...]
    admissions: tuple[Admission, ...]
    spans: tuple[Span, ...]
    copies: tuple[BlockCopy, ...] = ()
    masks: Mapping[RequestId, TokenMask] = MappingProxyType({})
    """For the spans that sample under a constraint. A mask overrules every sampling setting."""


class SpanResult(NamedTuple):
    token_ids: tuple[int, ...]
    """Empty unless the span samples."""
    scores: tuple[TokenScore, ...]
    """One per token if the request set `logprobs`."""
    prompt_scores: tuple[TokenScore, ...]
    """One per scored position."""


class StepResult(NamedTuple):
    spans: tuple[SpanResult, ...]
    """In the order of the plan's spans."""
