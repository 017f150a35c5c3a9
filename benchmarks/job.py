"""What the comparison asks of one engine process, and what it gets back.

The peers' Python imports this, and has no tokenmill.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal, Self, TypeAlias

Engine: TypeAlias = Literal[
    "tokenmill",
    "llama.cpp-split",
    "llama.cpp-unified",
    "ik_llama.cpp-split",
    "ik_llama.cpp-unified",
    "openvino",
]
"""With `split` each sequence has a KV cache of its own, and with `unified` they share one."""
Product: TypeAlias = Literal["tokenmill", "llama.cpp", "ik_llama.cpp", "openvino"]
Width: TypeAlias = Literal["16-bit", "int8", "int4"]
Weights: TypeAlias = Width | Literal["GGUF"]
"""`GGUF` is one file that every engine reads."""


def product_of(engine: Engine) -> str:
    return engine.partition("-")[0]


def common_length(prompts: Sequence[Sequence[int]]) -> int:
    """The length of the common prefix, short of any prompt's last token."""
    limit = max(min(map(len, prompts)) - 1, 0)
    return next((i for i in range(limit) if len({prompt[i] for prompt in prompts}) > 1), limit)


@dataclass(frozen=True)
class Batch:
    """Requests that are submitted at once and decoded greedily, with end-of-sequence ignored."""

    name: str
    prompts: list[list[int]]
    output_lens: list[int]
    follow_ups: list[list[list[int]]] = field(default_factory=list)
    """For each later turn, what each request adds to its prompt and reply of the turn before."""

    @property
    def num_turns(self) -> int:
        return 1 + len(self.follow_ups)

    @property
    def counted_tokens(self) -> int:
        """What the rate counts: the output, or the prompts where each gets a single token."""
        if max(self.output_lens) == 1:
            return sum(map(len, self.prompts))
        return self.num_turns * sum(self.output_lens)

    @property
    def lengths(self) -> list[int]:
        """Of each sequence at the end."""
        parts = zip(self.output_lens, self.prompts, *self.follow_ups, strict=True)
        return [self.num_turns * count + sum(map(len, given)) for count, *given in parts]

    def play(self, generate: Callable[["Batch"], list[list[int]]]) -> None:
        """Hand `generate` one turn after the other. A turn's prompts hold the earlier replies."""
        history: list[list[int]] = [[] for _ in self.prompts]
        for additions in (self.prompts, *self.follow_ups):
            prompts = [old + new for old, new in zip(history, additions, strict=True)]
            replies = generate(Batch(self.name, prompts, self.output_lens))
            if list(map(len, replies)) != self.output_lens:
                raise RuntimeError(f"{self.name}: the replies do not have the requested lengths")
            history = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]


@dataclass(frozen=True)
class Job:
    engine: Engine
    model: str
    threads: int
    batches: list[Batch]
    """Timed one after the other. A later one may reuse the prefix of an earlier one."""
    options: str = "{}"
    """Further keywords of tokenmill's `LLM`, as JSON."""
    library: str = ""
    """For ik_llama.cpp, the compiled `engines/ik_bridge.cpp`."""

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
    prompt_tokens: dict[str, int]
    """Those that the engine computed, and did not find in its cache, by batch."""
