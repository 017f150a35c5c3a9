"""The weight table: where each weight comes from, how it is held, and how to fill it in place."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Generic, Literal, TypeVar

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.coded import CodedFormat, CodedMatrix
from tokenmill.config.choices import Quantization
from tokenmill.errors import CheckpointError

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5

Memory = TypeVar("Memory")

Role = Literal["plain", "sensitive", "table", "exact"]
"""How much rounding a weight can take. It hurts most in the value, output and down projections,
which are `sensitive`. A `table` is an embedding or an output head. Norms, biases and routers are
`exact`, and are never quantized."""


def kept_format(tensor: StoredTensor, quantization: Quantization | None) -> CodedFormat | None:
    """The coded format that a backend keeps a matrix in. `quantization` replaces 8-bit floats."""
    coded = tensor.coded
    return None if coded is None or (quantization and coded.format.bits == 8) else coded.format


def read_coded(tensor: StoredTensor, format: CodedFormat) -> CodedMatrix:
    """For memory that was laid out for `format`."""
    if tensor.coded is None or tensor.coded.format != format:
        raise _other_format(tensor.name)
    return tensor.coded.read()


@dataclass
class Weight(Generic[Memory]):
    """Some stored tensors that a backend holds as one, such as queries, keys and values."""

    sources: Sequence[StoredTensor]
    role: Role
    encoding: str
    """Such as "int4"."""
    memory: Sequence[Memory]
    """It never moves, since tapes and CUDA graphs hold its addresses."""
    fill: Callable[[Sequence[StoredTensor]], None]
    """Overwrites the memory with tensors of the sources' shapes and formats."""

    def replace_sources(self, sources: Sequence[StoredTensor]) -> None:
        self.fill(sources)
        self.sources = sources

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(source.shape) for source in self.sources)


class LoadProgress:
    """Tells the log how far a long load has come. A short one says nothing."""

    def __init__(self, total: int | None = None) -> None:
        self._total, self._done, self._logged_at = total, 0, monotonic()

    def advance(self, num_parameters: int) -> None:
        self._done += num_parameters
        if monotonic() - self._logged_at >= _SECONDS_BETWEEN_LINES:
            self._logged_at = monotonic()
            share = f" ({self._done / self._total:.0%})" if self._total else ""
            logger.info("Read %s million parameters%s", f"{self._done / 1e6:,.0f}", share)


class WeightTable(Generic[Memory]):
    """Every weight of one backend, which all of its programs share."""

    def __init__(self) -> None:
        self._weights: list[Weight[Memory]] = []

    def __iter__(self) -> Iterator[Weight[Memory]]:
        return iter(self._weights)

    def add(self, weight: Weight[Memory]) -> None:
        self._weights.append(weight)

    def fill(self, tensors: Mapping[str, StoredTensor] | None = None) -> None:
        """Read every weight from its sources, or replace the sources that `tensors` names.

        The names are those of `ModelSpec.tensors`, which are not a checkpoint's where a tensor is
        a slice or a transform of a stored one. An update that fails leaves the old weights, if
        their sources can still be read. No step may be running.
        """
        if tensors is None:
            progress = LoadProgress(sum(weight.num_parameters for weight in self))
            for weight in self:
                weight.fill(weight.sources)
                progress.advance(weight.num_parameters)
            return
        sources = {source.name: source for weight in self for source in weight.sources}
        for name, tensor in tensors.items():
            _check_replacement(name, sources.get(name), tensor)
        with contextlib.ExitStack() as undo:
            for weight in self:
                if any(source.name in tensors for source in weight.sources):
                    undo.callback(weight.replace_sources, weight.sources)
                    # Under their old names, so that they can be replaced again.
                    weight.replace_sources([_renamed(tensors, old) for old in weight.sources])
            undo.pop_all()


def _renamed(tensors: Mapping[str, StoredTensor], source: StoredTensor) -> StoredTensor:
    return replace(tensors[source.name], name=source.name) if source.name in tensors else source


def _check_replacement(name: str, old: StoredTensor | None, new: StoredTensor) -> None:
    if old is None:
        raise CheckpointError(f"the model has no tensor {name!r} in its weight table")
    if new.shape != old.shape:
        raise CheckpointError(f"the tensor {name!r} needs the shape {old.shape}, not {new.shape}")
    are_floats = isinstance(old.format, str) and isinstance(new.format, str)
    if not are_floats and new.format != old.format:
        raise _other_format(name)


def _other_format(name: str) -> CheckpointError:
    return CheckpointError(f"the tensor {name!r} is not quantized as the one that it replaces")
