"""The disk cache: one archive for each compiled piece, written whole or not at all."""

import logging
import os
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from tokenmill.errors import ConfigError
from tokenmill.files import atomic_write, cache_folder

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class Store:
    def __init__(self, cache_dir: str | None) -> None:
        self.folder = Path(cache_dir).expanduser() if cache_dir else cache_folder("compiled")
        if cache_dir and self.folder.exists() and not self.folder.is_dir():
            raise ConfigError(f"compilation_config: cache_dir {cache_dir!r} is not a folder")
        self._has_warned = False

    def load(self, key: str, into: Path, read: Callable[[], _T]) -> _T | None:
        """Unpack an entry and `read` it. None if it is missing or damaged."""
        path = self._path(key)
        if not os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises without permission)
            return None
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.comment != key.encode():
                    raise ValueError("it belongs to another key")
                archive.extractall(into)  # checks each file's CRC
            return read()
        except Exception as error:  # whatever is wrong with it, compiling again mends it
            logger.warning("Rebuilding the damaged cache entry %s: %s", path, error)
            return None

    def save(self, key: str, root: Path, files: Iterable[Path]) -> None:
        """A cache that cannot be written costs only time, so that is a warning."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (
                atomic_write(self._path(key)) as entry,
                zipfile.ZipFile(entry, "w", zipfile.ZIP_DEFLATED) as archive,
            ):
                archive.comment = key.encode()
                for file in files:
                    archive.write(file, file.relative_to(root))
        except OSError as error:
            if not self._has_warned:
                logger.warning("Compiled code cannot be kept in %s: %s", self.folder, error)
            self._has_warned = True

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.zip"
