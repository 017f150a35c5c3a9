"""What the scheduler knows about one request."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.messages.request import EngineOutput, EngineRequest, FinishReason, TokenScore
from tokenmill.messages.step import BlockId, SpanResult
from tokenmill.scheduler.blocks import BlockHash, child_hash, root_hash


class Rank(NamedTuple):
    """A request's place in line, lowest first. No two are equal."""

    priority: int
    arrival: int


@dataclass(slots=True, eq=False)
class RequestState:
    request: EngineRequest
    rank: Rank
    tokens: list[int]
    """The prompt, then the reply so far."""
    unscored: range
    """Positions whose logits have yet to score a prompt token."""
    cursor: int = 0
    """Positions before it are in the cache, or will be once the plan in flight has run."""
    blocks: list[BlockId] = field(default_factory=list)
    """Empty exactly while the request waits."""
    num_cached_tokens: int | None = None
    """None until the first admission."""
    _prompt_scores: list[TokenScore] = field(default_factory=list)
    _hashes: list[BlockHash] = field(default_factory=list)

    def block_hashes(self, first: int, stop: int, block_size: int) -> Iterator[BlockHash]:
        """The hashes of the full blocks `first <= b < stop`. Each is computed once, on demand."""
        hashes = self._hashes
        for index in range(first, stop):
            while len(hashes) <= index:
                parent = hashes[-1] if hashes else root_hash(self.request.cache_salt)
                start = len(hashes) * block_size
                hashes.append(child_hash(parent, self.tokens[start : start + block_size]))
            yield hashes[index]

    def parent_hash(self, index: int, block_size: int) -> BlockHash:
        """Names everything before block `index`."""
        if index == 0:
            return root_hash(self.request.cache_salt)
        return next(self.block_hashes(index - 1, index, block_size))

    def record(self, result: SpanResult) -> EngineOutput | None:
        """Take in the result of the span that ends at the cursor. None if it yields nothing yet."""
        request, tokens = self.request, self.tokens
        token_ids, scores, prompt_scores = result
        if prompt_scores:
            self._prompt_scores += prompt_scores
            self.unscored = self.unscored[len(prompt_scores) :]
        if self.cursor < len(tokens):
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
        cached = self.num_cached_tokens or 0
        return EngineOutput(request.id, token_ids, scores, prompt_scores, cached, finish_reason)
