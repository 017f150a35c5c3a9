"""What the comparison asks of one engine process, and what it gets back.

The peers' Python imports this, and has no tokenmill.
"""

import json
from dataclasses import asdict, dataclass
from typing import Literal, Self, TypeAlias

Engine: TypeAlias = Literal["tokenmill", "llama.cpp", "llama.cpp-unified", "openvino"]
Width: TypeAlias = Literal["16-bit", "int8", "int4"]


@dataclass(frozen=True)
class Batch:
    """Requests that are submitted at once and decoded greedily, with end-of-sequence ignored."""

    name: str
    prompts: list[list[int]]
    output_lens: list[int]

    @property
    def counted_tokens(self) -> int:
        """What the rate counts: the output, or the prompts where each gets a single token."""
        if max(self.output_lens) == 1:
            return sum(map(len, self.prompts))
        return sum(self.output_lens)

    @property
    def lengths(self) -> list[int]:
        return [len(p) + n for p, n in zip(self.prompts, self.output_lens, strict=True)]


@dataclass(frozen=True)
class Job:
    engine: Engine
    model: str
    threads: int
    batches: list[Batch]
    """Timed one after the other. A later one may reuse the prefix of an earlier one."""
    options: str = "{}"
    """Further keywords of tokenmill's `LLM`, as JSON."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"batches": [Batch(**batch) for batch in fields["batches"]]})


@dataclass(frozen=True)
class Result:
    version: str
    first_token_at: float
    """On the monotonic clock, which all processes of a machine share."""
    peak_bytes: int
    rates: dict[str, float]
    """Tokens per second, by batch."""
