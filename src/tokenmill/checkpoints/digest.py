"""Two hashes of a model: a cheap one of its files' metadata, and one of their contents."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Protocol

from tokenmill.config.json import JsonObject
from tokenmill.errors import CheckpointError
from tokenmill.files import cache_folder, open_file, read_text, write_cache

logger = logging.getLogger(__name__)

_SETTLED_NS = 2 * 10**9
"""File times are coarse: a file that changed more recently could change again unnoticed."""


class Digest(Protocol):
    def __call__(self, folder: Path | None = None, /) -> str:
        """`folder` keeps each file's hash for later calls, in place of tokenmill's own cache."""


def fingerprint(paths: Iterable[Path], config: JsonObject) -> str:
    """A digest of a config and of its weight files' paths, sizes and modification times."""
    stats = [(str(path.resolve()), path.stat()) for path in paths]
    facts = [(place, stat.st_size, stat.st_mtime_ns) for place, stat in stats]
    return hashlib.sha256(json.dumps([facts, config], sort_keys=True).encode()).hexdigest()


def watching(paths: Iterable[Path]) -> Callable[[], bool]:
    """Returns a function that tells whether the files are still as they are now."""
    paths = list(paths)
    opened = fingerprint(paths, {})

    def is_unchanged() -> bool:
        try:
            return fingerprint(paths, {}) == opened
        except OSError:
            return False

    return is_unchanged


def lazy_digest(paths: Iterable[Path], config: JsonObject) -> Digest:
    """Returns a function that hashes the files' contents, which is the same for every copy.

    Call it after reading the weights: it fails if the files have changed since this call.
    """
    opened = {path: path.stat() for path in paths}

    def digest(folder: Path | None = None) -> str:
        folders = repeat(folder or cache_folder("digests"))
        with ThreadPoolExecutor(4) as pool:
            files = list(pool.map(_file_digest, opened, opened.values(), folders))
        return hashlib.sha256(json.dumps([files, config], sort_keys=True).encode()).hexdigest()

    return digest


def _file_digest(path: Path, opened: os.stat_result, folder: Path) -> str:
    """The result is cached under the file's metadata, with the ctime, which no tool can set."""
    with open_file(path) as file:
        facts = os.fstat(file.fileno())
        is_settled = time.time_ns() - facts.st_ctime_ns > _SETTLED_NS
        cached = folder / _cache_name(path, facts)
        digest = ""
        with suppress(CheckpointError):
            digest = read_text(cached)
        is_new = not re.fullmatch("[0-9a-f]{64}", digest)
        if is_new:
            if facts.st_size > 2**30:
                logger.info("Reading %s once, to name it in a cache's keys", path)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if _version(os.fstat(file.fileno())) != _version(opened):
            raise CheckpointError(f"{path} changed while the model was loading.")
    if is_new and is_settled:
        write_cache(cached, digest)
    return digest


def _version(facts: os.stat_result) -> tuple[int, ...]:
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns


def _cache_name(path: Path, facts: os.stat_result) -> str:
    stamp = json.dumps([str(path.resolve()), *_version(facts), facts.st_ctime_ns])
    return hashlib.sha256(stamp.encode()).hexdigest()
