"""A LoRA adapter, read and checked against its base model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TOKEN_EMBEDDING = "embed_tokens"
"""The key of the token embedding's delta, in any family. Its input is a token's one-hot vector."""


class Delta(NamedTuple):
    """Adds `x @ down.T @ up.T` to a linear layer."""

    down: NDArray[np.float32]
    """[rank, inputs]"""
    up: NDArray[np.float32]
    """[outputs, rank], with the adapter's scaling already in it."""


@dataclass(frozen=True)
class Adapter:
    digest: bytes
    """A hash of the deltas. It, not a name or path, identifies the adapter in slots and caches."""
    deltas: Mapping[str, Delta] = field(compare=False, repr=False)
    """Keyed like `ModelConfig.linear_modules`, or by `TOKEN_EMBEDDING`."""
