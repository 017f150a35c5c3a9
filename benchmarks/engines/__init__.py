"""One module per engine. Each imports its own library only, and gives it its best settings."""

from collections.abc import Sequence
from typing import Protocol

from benchmarks.job import Batch


class Runner(Protocol):
    version: str

    def generate(self, batch: Batch) -> list[list[int]]:
        """Each request's tokens."""


def common_length(prompts: Sequence[Sequence[int]]) -> int:
    """The length of the common prefix, short of any prompt's last token."""
    limit = max(min(map(len, prompts)) - 1, 0)
    return next((i for i in range(limit) if len({prompt[i] for prompt in prompts}) > 1), limit)
