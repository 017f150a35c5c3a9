"""From a data set, or from lengths alone, to the requests of one benchmark run."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from cyclopts import Parameter

from tokenmill.bench.datasets import Format, Sample, read_samples
from tokenmill.bench.files import DataError
from tokenmill.errors import ConfigError

_DEFAULT_INPUT_LEN = 128
_DEFAULT_OUTPUT_LEN = 128

_log = logging.getLogger(__name__)


def require_at_least(least: int, **flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and value < least:
            raise ConfigError(f"--{name.replace('_', '-')} must be at least {least}, got {value}")


class Request(NamedTuple):
    text: str | None
    """None asks for a random prompt."""
    input_len: int
    output_len: int
    arrival: float | None
    """Seconds after the start, if the data set is a trace."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Which requests to send."""

    dataset_path: Path | None = None
    """ShareGPT JSON, MT-Bench JSON Lines or an Azure trace CSV. Without it, prompts are random."""

    dataset_name: Literal["random", Format] | None = None
    """The file's format. By default its content decides."""

    num_prompts: int = 64
    """How many requests: a seeded choice from a data set, or the start of a trace."""

    input_len: Annotated[int | None, Parameter(alias="--random-input-len")] = None
    """Tokens in each random prompt, 128 by default."""

    prefix_len: Annotated[int, Parameter(alias="--random-prefix-len")] = 0
    """Further tokens at the start that all random prompts share."""

    output_len: Annotated[int | None, Parameter(alias="--random-output-len")] = None
    """Tokens in each reply. By default as in the data set, or else 128."""

    def __post_init__(self) -> None:
        require_at_least(
            1, num_prompts=self.num_prompts, input_len=self.input_len, output_len=self.output_len
        )
        require_at_least(0, prefix_len=self.prefix_len)
        if self.dataset_path is None:
            if self.dataset_name not in (None, "random"):
                raise ConfigError(f"--dataset-name {self.dataset_name} needs --dataset-path")
        elif self.dataset_name == "random" or self.input_len or self.prefix_len:
            raise ConfigError(
                "--dataset-name random, --input-len and --prefix-len describe random prompts, "
                "so they do not go with --dataset-path"
            )

    def samples(self, rng: random.Random) -> list[Sample]:
        """Every candidate, in the order in which to take them."""
        if self.dataset_path is None or self.dataset_name == "random":
            length = self.prefix_len + (self.input_len or _DEFAULT_INPUT_LEN)
            return [Sample(length)] * self.num_prompts
        samples = read_samples(self.dataset_path, self.dataset_name)
        if samples[0].arrival is None:
            rng.shuffle(samples)
        return samples

    def choose(
        self, samples: list[Sample], count_tokens: Callable[[str], int], context: int | None
    ) -> list[Request]:
        """The first `num_prompts` that fit. None repeats, as it would hit the prefix cache."""

        def length(text: str | int) -> int:
            return max(count_tokens(text), 1) if isinstance(text, str) else text

        requests: list[Request] = []
        too_long = 0
        for prompt, reply, arrival in samples:
            text = prompt if isinstance(prompt, str) else None
            output_len = self.output_len or length(reply or _DEFAULT_OUTPUT_LEN)
            request = Request(text, length(prompt), output_len, arrival)
            if context is not None and request.input_len + output_len > context:
                too_long += 1
                continue
            requests.append(request)
            if len(requests) == self.num_prompts:
                break
        if not requests:
            raise DataError(f"no request fits the model's context of {context} tokens")
        if too_long:
            _log.warning("Skipped %d requests longer than the context of %d", too_long, context)
        if len(requests) < self.num_prompts:
            _log.warning("%s has only %d usable requests", self.dataset_path, len(requests))
        return requests
