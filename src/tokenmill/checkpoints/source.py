"""Where a model's files come from."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from tokenmill.config.checkpoint import MediaOptions
from tokenmill.config.json import JsonObject, read_object
from tokenmill.errors import CheckpointError

SMALLEST_PREVIEWED = 1 << 20
"""A smaller file is as quickly downloaded."""


class Source(Protocol):
    @property
    def name(self) -> str:
        """What error messages call it."""

    @property
    def files(self) -> Collection[str]:
        """Relative paths, with forward slashes. They need not be on this machine yet."""

    def fetch(self, names: Iterable[str]) -> Path:
        """Returns a folder that holds these of `files`, whole."""


@runtime_checkable
class Previews(Protocol):
    """A `Source` that can show the start of a file before it downloads the rest."""

    def preview(self, name: str, size: int) -> bytes | None:
        """At most `size` bytes. None if the file is here already or small, or on a failure."""


@runtime_checkable
class KnowsSizes(Protocol):
    """A `Source` that can tell a file's size without downloading it."""

    def size(self, name: str) -> int: ...


@dataclass(frozen=True)
class Folder:
    name: str
    path: Path
    files: frozenset[str]

    def fetch(self, names: Iterable[str]) -> Path:
        return self.path


@dataclass(frozen=True)
class Replacements:
    """What the operator gives in place of parts of a model."""

    tokenizer: Source | None
    config: JsonObject
    """See `overrides.overridden`."""
    skips_tokenizer: bool = False
    media: MediaOptions = field(default_factory=MediaOptions)


def open_folder(path: Path, name: str) -> Folder:
    """Lists a folder and its direct subfolders, which is as deep as any format goes."""
    try:
        top = list(path.iterdir())
    except OSError as error:
        raise CheckpointError(f"Cannot read the folder {path}: {error.strerror}.") from error
    below = (file for entry in top if not entry.name.startswith(".") for file in entry.glob("*"))
    files = frozenset(file.relative_to(path).as_posix() for file in (*top, *below))
    return Folder(name, path.absolute(), files)


def read_optional(source: Source, file: str) -> JsonObject:
    """The object in a JSON file, or an empty one if there is no such file."""
    return read_object(source.fetch([file]) / file) if file in source.files else {}


def is_inside(name: str) -> bool:
    """Whether a relative path that a file or a server gave stays within its folder."""
    return "\0" not in name and not {"", ".", ".."} & set(name.replace("\\", "/").split("/"))


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


def is_offline() -> bool:
    return is_switched_on("HF_HUB_OFFLINE") or is_switched_on("TRANSFORMERS_OFFLINE")
