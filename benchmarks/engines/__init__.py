"""One module per engine. Each imports its own library only, and gives it its best settings."""

from typing import Protocol

from benchmarks.job import Batch


class Runner(Protocol):
    version: str
    prompt_tokens: int
    """How many it has computed so far. Those that it found in its cache do not count."""

    def generate(self, batch: Batch) -> list[list[int]]:
        """Each request's tokens, for a batch of one turn."""
