"""A LoRA adapter, read and checked against its base model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Delta(NamedTuple):
    """Adds `x @ down.T @ up.T` to a linear layer."""

    down: NDArray[np.float32]
    """[rank, inputs]"""
    up: NDArray[np.float32]
    """[outputs, rank], with the adapter's scaling already in it."""


@dataclass(frozen=True)
class Adapter:
    digest: bytes
    """Of the deltas. Slots and cached blocks go by it, never by a name or a path."""
    deltas: Mapping[str, Delta] = field(compare=False, repr=False)
    """By the keys of `ModelConfig.linear_modules`."""
