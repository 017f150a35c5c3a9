"""What the scheduler knows about one request."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.messages.request import EngineOutput, EngineRequest, FinishReason, TokenScore
from tokenmill.messages.step import Span, SpanResult
from tokenmill.messages.transfer import BlockHash, BlockId
from tokenmill.scheduler.blocks import child_hash, root_hash


class QueueKey(NamedTuple):
    """A request's place in line, lowest first. No two are equal."""

    priority: int
    arrival: int


@dataclass(slots=True, eq=False)
class Table:
    """The blocks of one group of layers, by position."""

    blocks: list[BlockId]
    first: int = 0
    """Blocks before this index have left the window, and are no longer held."""
    num_sent: int = 0
    """How many the workers know of."""


@dataclass(slots=True, eq=False)
class Run:
    """A request's stay in the batch, from an admission to its end or its preemption."""

    tables: list[Table]
    cursor: int
    """Positions before it are in the cache, or will be once the plans in flight have run."""
    num_sent: int
    """How many tokens the workers know of."""
    num_published: int
    """How many leading blocks the prefix cache has been offered."""
    unscored: range
    """Positions whose logits score a prompt token, and that no plan has covered yet."""
    room: int = 0
    """Positions before it have a block in every table."""
    num_awaited: int = 0
    """Spans in flight that sample."""
    drafts: tuple[int, ...] = ()
    publishes: bool = True
    """False once the prefix cache has been reset, since its later blocks build on older ones."""


@dataclass(slots=True, eq=False)
class RequestState:
    request: EngineRequest
    queue_key: QueueKey
    tokens: list[int]
    """The prompt, then the reply so far."""
    is_steered: bool = False
    """Whether sampling needs the previous token on the host, for a penalty or a grammar."""
    uses_long_rope: bool = False
    was_looked_up: bool = False
    """Whether the connector has been asked for its prompt."""
    num_cached_tokens: int = 0
    scheduled_at: float | None = None
    _prompt_scores: list[TokenScore] = field(default_factory=list)
    _hashes: list[BlockHash] = field(default_factory=list)

    @property
    def unscored(self) -> range:
        """Positions whose logits have yet to score a prompt token."""
        request = self.request
        if request.prompt_logprobs is None or len(self.tokens) > len(request.prompt):
            return range(0)
        return range(len(self._prompt_scores), len(request.prompt) - 1)

    def switch_to_long_rope(self) -> None:
        """Every position now has other keys, so none of its blocks can be reused."""
        self.uses_long_rope = True
        self._hashes.clear()

    def block_hashes(self, first: int, stop: int, block_size: int) -> Iterator[BlockHash]:
        """The hashes of the full blocks `first <= b < stop`. Each is computed once, on demand."""
        hashes = self._hashes
        for index in range(first, stop):
            while len(hashes) <= index:
                parent = hashes[-1] if hashes else self.parent_hash(0, block_size)
                start = len(hashes) * block_size
                hashes.append(child_hash(parent, self.tokens[start : start + block_size]))
            yield hashes[index]

    def parent_hash(self, index: int, block_size: int) -> BlockHash:
        """Names everything before block `index`."""
        if index:
            return next(self.block_hashes(index - 1, index, block_size))
        adapter = self.request.adapter
        return root_hash(
            self.request.cache_salt, adapter.digest if adapter else b"", self.uses_long_rope
        )

    def record(self, span: Span, result: SpanResult) -> EngineOutput | None:
        """Take in the result of a span. None if it yields nothing yet."""
        request, tokens = self.request, self.tokens
        token_ids, scores = result.token_ids, result.scores
        self._prompt_scores += result.prompt_scores
        if span.end < len(tokens):
            return None

        finish_reason: FinishReason | None = None if request.max_tokens else "length"
        for count, token in enumerate(token_ids, 1):
            tokens.append(token)
            if token in request.stop_token_ids:
                finish_reason = "stop"
            elif len(tokens) - len(request.prompt) == request.max_tokens:
                finish_reason = "length"
            if finish_reason:
                token_ids, scores = token_ids[:count], scores[:count]
                break

        prompt_scores = tuple(self._prompt_scores)
        self._prompt_scores.clear()
        return EngineOutput(
            request.id,
            token_ids,
            scores,
            prompt_scores,
            self.num_cached_tokens,
            finish_reason,
            None,
            result.pooled,
            self.scheduled_at or 0.0,
        )
