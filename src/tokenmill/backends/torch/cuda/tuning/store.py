"""What is known of the kernels on a kind of GPU: their tuned tiles, and the checks they passed."""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import triton

from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.errors import ConfigError
from tokenmill.files import atomic_write, cache_folder


class Store:
    """A folder that is named by all that its contents depend on, so none of them is ever stale."""

    def __init__(self, gpu: Gpu) -> None:
        self._owner = {
            "gpu": f"{gpu.name}, {gpu.specs.multiprocessors} multiprocessors",
            "torch": str(torch.__version__),
            "triton": str(triton.__version__),
            "kernels": _source_digest(),
        }
        name = re.sub(r"\W+", "-", gpu.name.lower())
        self.folder = cache_folder("gpu") / f"{name}-{_digest(repr(self._owner))}"
        self.path = self.folder / "tiles.json"

    def read_tiles(self) -> dict[str, str]:
        """Each tuned launch's tile. Raises `ConfigError` for a file that cannot be used."""
        try:
            document = json.loads(self.path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise ConfigError(f"cannot read {self.path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise self._refusal(f"is not valid JSON ({error})") from error
        tiles = document.get("tiles") if isinstance(document, dict) else None
        if not isinstance(tiles, dict) or not all(isinstance(t, str) for t in tiles.values()):
            raise self._refusal("is not a file of tiles")
        for field, ours in self._owner.items():
            if (theirs := document.get(field)) != ours:
                raise self._refusal(f"is for the {field} {theirs!r:.80}, not {ours!r}")
        return tiles

    def add_tiles(self, tiles: Mapping[str, str]) -> None:
        """Keeps all others, also those that another process is adding. Raises `ConfigError`."""
        try:
            with self._locked():
                merged = dict(sorted({**self.read_tiles(), **tiles}.items()))
                with atomic_write(self.path) as file:
                    file.write(json.dumps({**self._owner, "tiles": merged}, indent=1).encode())
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise ConfigError(
                f"cannot write {self.path}: {error.strerror}. XDG_CACHE_HOME moves the cache"
            ) from error

    def has_passed(self, check: str) -> bool:
        return os.path.exists(self._mark(check))  # noqa: PTH110 (pathlib's raises if forbidden)

    def add_pass(self, check: str) -> None:
        """An empty file for each, so that ranks cannot collide. Raises `OSError`."""
        mark = self._mark(check)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()

    def _mark(self, check: str) -> Path:
        return self.folder / "passed" / _digest(check)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "tiles.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _refusal(self, fault: str) -> ConfigError:
        return ConfigError(f"{self.path} {fault}; move it away, and run `tokenmill tune` again")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@functools.cache
def _source_digest() -> str:
    """Of the kernels, and of the references and layouts around them."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
