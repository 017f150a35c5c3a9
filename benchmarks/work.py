"""The least work that a workload takes of any model, with every common prefix computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.job import Batch, common_length


@dataclass(frozen=True)
class Work:
    prompt_tokens: int
    requests: int
    """Counting each turn."""
    attended: int
    """Pairs of a query and a key that it sees."""
    steps: Sequence[int]
    """The number of sequences in each decode step."""


def least_work(batches: Sequence[Batch]) -> dict[str, Work]:
    """By batch. Each finds in the cache what it has in common with the one before."""
    works = {}
    for index, batch in enumerate(batches):
        shared = common_length(batch.prompts)
        # Unlike the last token of a prompt that is to run, that of an earlier one is cached.
        earlier = [*batches[index - 1].prompts[0], -1] if index else []
        cached = common_length([earlier, *batch.prompts])
        tokens = sum(batch.lengths) - len(batch.prompts) * (shared + 1) + shared - cached
        # The token at position p sees p + 1 keys, and a sequence's last token is never computed.
        attended = _triangle(shared) - _triangle(cached)
        attended += sum(_triangle(length - 1) - _triangle(shared) for length in batch.lengths)
        turn = [
            sum(n > step for n in batch.output_lens) for step in range(1, max(batch.output_lens))
        ]
        steps = batch.num_turns * turn
        requests = batch.num_turns * len(batch.prompts)
        works[batch.name] = Work(tokens - sum(steps), requests, attended, steps)
    return works


def _triangle(count: int) -> int:
    return count * (count + 1) // 2
