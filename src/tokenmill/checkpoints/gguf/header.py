"""The start of a GGUF file: typed metadata, then a table of tensors.

The `gguf` package's reader makes arrays for every vocabulary entry, which takes seconds.
"""

import math
import mmap
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from tokenmill.checkpoints.gguf.blocks import BlockType, block_type
from tokenmill.checkpoints.settings import Settings
from tokenmill.checkpoints.source import Previews, Source
from tokenmill.checkpoints.weight_files import truncated
from tokenmill.errors import CheckpointError
from tokenmill.files import open_file

Value: TypeAlias = int | float | str | list[int] | list[float] | list[str]
_Tensor: TypeAlias = tuple[str, BlockType, tuple[int, ...], int]
"""A name, a type, a shape, and an offset from the first tensor."""

_PREVIEW_SIZES = (1 << 16, 1 << 24, 1 << 27)
"""Enough for a header without a vocabulary, with a usual one, and with the largest."""
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MOST_ITEMS = 1 << 24
_LONGEST_STRING = 1 << 27


@dataclass(frozen=True)
class Entry:
    """One tensor's place in a file, checked against the file's size."""

    path: Path
    name: str
    type: BlockType
    shape: tuple[int, ...]
    """Outermost dimension first, as in numpy."""
    offset: int
    factors: tuple[float, ...] = ()
    """For NVFP4, one for the matrix or for each of a stack. The file has them as another tensor."""
    is_here: bool = True
    """If not, it reads as ones. That does for the few factors that describing a model needs."""

    def item(self, index: int) -> "Entry":
        """One matrix of a stack."""
        offset = self.offset + index * (self.nbytes // self.shape[0])
        return replace(
            self, shape=self.shape[1:], offset=offset, factors=self.factors[index : index + 1]
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.type.weights * self.type.nbytes


class _DamagedError(CheckpointError):
    """Also what a header gives if only its start has been read."""


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self.path = path
        self.data = data
        self.position = 4

    def damaged(self, reason: str) -> CheckpointError:
        return _DamagedError(f"{self.path} is truncated or damaged: {reason}.")

    def count(self, item_size: int) -> int:
        """Reads a length that the rest of the file is large enough to hold."""
        count = self.integer(8)
        if count > min(_MOST_ITEMS, (len(self.data) - self.position) // item_size):
            raise self.damaged(f"it announces {count:,} items at byte {self.position - 8:,}")
        return count

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if size > _LONGEST_STRING or self.position > len(self.data):
            raise self.damaged(f"its header wants {size:,} bytes at byte {start:,}")
        return self.data[start : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """`string` unrolled, as vocabularies pass through here."""
        data, position, unpack = self.data, self.position, struct.Struct("<Q").unpack_from
        last = min(len(data), position + _LONGEST_STRING)
        strings: list[str] = []
        with suppress(struct.error):
            for _ in range(count):
                start = position + 8
                position = start + unpack(data, position)[0]
                if position > last:
                    break
                strings.append(data[start:position].decode("utf-8", "replace"))
        if len(strings) < count:
            raise self.damaged(f"the array at byte {self.position:,} has no end")
        self.position = position
        return strings

    def numbers(self, kind: int, count: int) -> list[int] | list[float]:
        if kind not in _NUMBERS:
            raise self.damaged(f"it has a value of unknown type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack(self.take(layout.size)))

    def value(self) -> Value:
        kind = self.integer(4)
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(kind, 1)[0]
        kind = self.integer(4)
        return self.strings(self.count(8)) if kind == _STRING else self.numbers(kind, self.count(1))

    def tensor(self) -> _Tensor:
        name, rank = self.string(), self.integer(4)
        if not 1 <= rank <= 4:
            raise self.damaged(f"it has a tensor of {rank} dimensions")
        shape = tuple(self.integer(8) for _ in range(rank))[::-1]
        code = self.integer(4)
        if (kind := block_type(code)) is None:
            raise CheckpointError(
                f"{self.path} stores {name} in GGML type {code}, which cannot be decoded. "
                "Use another quantization, such as Q4_K_M or Q8_0."
            )
        if 0 in shape or shape[-1] % kind.weights:
            raise self.damaged(f"{name} cannot have the shape {shape} as {kind.name}")
        return name, kind, shape, self.integer(8)


def read_header(path: Path) -> tuple[Settings, list[Entry]]:
    with open_file(path) as file:
        if os.pread(file.fileno(), 4, 0) != b"GGUF":
            raise CheckpointError(f"{path} is not a GGUF file.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(_Cursor(path, data))


def preview_header(
    path: Path, read_start: Callable[[int], bytes | None]
) -> tuple[Settings, list[Entry]] | None:
    """The header of a file that is elsewhere, if its first bytes tell. It refuses a version or a
    tensor type as `read_header` does."""
    for size in _PREVIEW_SIZES:
        data = read_start(size)
        if data is None or not data.startswith(b"GGUF"):
            break
        with suppress(_DamagedError):
            metadata, table = _parse_tables(_Cursor(path, data))
            return metadata, [Entry(path, *tensor, is_here=False) for tensor in table]
        if len(data) < size:
            break
    return None


def peek_header(source: Source, file: str) -> tuple[Settings, list[Entry]]:
    """A file that gives no preview is here already or small, or its source has no previews."""
    if isinstance(source, Previews) and (
        header := preview_header(Path(source.name, file), partial(source.preview, file))
    ):
        return header
    return read_header(source.fetch([file]) / file)


def _parse_tables(cursor: _Cursor) -> tuple[Settings, list[_Tensor]]:
    path, version = cursor.path, cursor.integer(4)
    if version not in (2, 3):
        found = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise CheckpointError(f"{path} is {found}; little-endian versions 2 and 3 are supported.")
    tensor_count, value_count = cursor.count(32), cursor.count(13)
    values = {cursor.string(): cursor.value() for _ in range(value_count)}
    table = [cursor.tensor() for _ in range(tensor_count)]
    return Settings(str(path), values, "its metadata"), table


def _parse(cursor: _Cursor) -> tuple[Settings, list[Entry]]:
    path, (metadata, table) = cursor.path, _parse_tables(cursor)
    alignment = metadata.optional("general.alignment", int) or 32
    if alignment < 0 or alignment & (alignment - 1):
        raise cursor.damaged(f"its alignment is {alignment}")
    end = cursor.position
    start = end + -end % alignment
    entries = [Entry(path, name, kind, shape, start + at) for name, kind, shape, at in table]
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if entry.offset != end + -end % alignment:
            raise cursor.damaged(f"{entry.name} is not where it should be")
        end = entry.offset + entry.nbytes
    if end > len(cursor.data):
        raise truncated(path, len(cursor.data), end)
    return metadata, entries
