"""The weight table: where each weight comes from, how it is held, and how to fill it in place."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Generic, Literal, TypeVar

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.coded import CodedFormat, CodedMatrix
from tokenmill.checkpoints.views import copied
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
    """The coded format that a backend keeps a matrix in. Integers replace 8-bit floats."""
    coded, to_integers = tensor.coded, quantization not in (None, "fp8")
    return None if coded is None or (to_integers and coded.format.bits == 8) else coded.format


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
    fill_part: Callable[[int, StoredTensor], None] | None = None
    """Overwrites one source's share, where no share depends on another."""
    check_part: Callable[[int, StoredTensor], None] | None = None
    """Raises `CheckpointError` if a fresh start would round that tensor to other values."""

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
        self._latest: dict[str, StoredTensor | None] = {}
        """What has replaced the sources that can only be filled together."""
        self._copies: set[str] = set()
        """Those of them that lie in memory, and not in a checkpoint's files."""

    def __iter__(self) -> Iterator[Weight[Memory]]:
        return iter(self._weights)

    def add(self, weight: Weight[Memory]) -> None:
        self._weights.append(weight)

    def fill(self) -> None:
        """Read every weight from its sources."""
        progress = LoadProgress(sum(weight.num_parameters for weight in self))
        for weight in self:
            weight.fill(weight.sources)
            progress.advance(weight.num_parameters)

    def check(self, tensors: Mapping[str, StoredTensor]) -> None:
        """Raise `CheckpointError` if `update` would not give the bits of a fresh start."""
        for weight in self:
            for index, source in enumerate(weight.sources):
                if weight.check_part and source.name in tensors:
                    weight.check_part(index, tensors[source.name])

    def update(
        self,
        tensors: Mapping[str, StoredTensor],
        are_borrowed: bool = False,
        has_files: bool = True,
    ) -> None:
        """Overwrite the sources that `tensors` names. It may name other tables' too.

        The names are those of `ModelSpec.tensors`, and each tensor passes `check_replacement`.
        Borrowed ones can be read only during the call. If it fails, the named weights are garbage.
        `has_files`: whether the checkpoint that the others came from can still be read.
        """
        self.check(tensors)
        for weight in self:
            named = [(i, s.name) for i, s in enumerate(weight.sources) if s.name in tensors]
            if not named:
                continue
            if weight.fill_part:
                for index, name in named:
                    weight.fill_part(index, tensors[name])
            elif len(weight.sources) == 1:
                weight.fill([tensors[named[0][1]]])
            else:
                for _, name in named:
                    self._latest[name] = copied(tensors[name]) if are_borrowed else tensors[name]
                    (self._copies.add if are_borrowed else self._copies.discard)(name)
                latest = [self._latest.get(source.name, source) for source in weight.sources]
                if len(known := list(filter(None, latest))) < len(latest):
                    continue
                absent = {source.name for source in weight.sources} - self._copies
                if absent and not has_files:
                    raise CheckpointError(
                        f"{named[0][1]!r} is rounded together with {min(absent)!r}, whose "
                        "checkpoint has changed or is gone, so both must come in one update"
                    )
                weight.fill(known)

    def forget(self) -> None:
        """The matrices' memory is lost. One that needs all its sources waits until it has them."""
        self._latest = {source.name: None for weight in self for source in weight.sources}


def check_replacement(
    name: str, old: StoredTensor, new: StoredTensor, quantization: Quantization | None
) -> None:
    """Whether `new` fits the memory that was laid out for `old`, apart from its float type."""
    if new.shape != old.shape:
        raise CheckpointError(f"the tensor {name!r} needs the shape {old.shape}, not {new.shape}")
    held, given = (
        kept_format(tensor, quantization) or (not isinstance(tensor.format, str) and tensor.format)
        for tensor in (old, new)
    )
    if held != given:
        raise _other_format(name)


def _other_format(name: str) -> CheckpointError:
    return CheckpointError(
        f"the tensor {name!r} is not quantized as the one that it replaces. A quantized checkpoint "
        "can only be updated from another in the same format; to update with floats, start from "
        "the 16-bit model with quantization='int8', 'int4' or, on a GPU, 'fp8'"
    )
