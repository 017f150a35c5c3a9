"""Downloads from ModelScope into its client's cache. A cached model opens without the client."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.checkpoints.source import SMALLEST_PREVIEWED, is_inside, is_offline
from tokenmill.config.json import read_object
from tokenmill.errors import CheckpointError
from tokenmill.files import write_cache

if TYPE_CHECKING:
    from modelscope_hub import HubApi

_LISTING = ".tokenmill.json"


@dataclass(frozen=True)
class Snapshot:
    """A revision as first listed. If its branch moves, checksums refuse the newer files."""

    name: str
    revision: str
    folder: Path
    files: Mapping[str, tuple[int, str]]
    """Size and SHA-256."""

    def fetch(self, names: Iterable[str]) -> Path:
        for name in names:
            (size, digest), path = self.files[name], self.folder / name
            if not path.exists() or (size and path.stat().st_size != size):
                with _client(self.name, self.revision, self.folder) as client:
                    client.download_file(
                        self.name,
                        "model",
                        name,
                        revision=self.revision,
                        local_dir=self.folder,
                        expected_sha256=digest or None,
                        file_size=size or None,
                    )
        return self.folder

    def preview(self, name: str, size: int) -> bytes | None:
        if (self.folder / name).exists() or self.size(name) < SMALLEST_PREVIEWED:
            return None
        # The download that follows reports any failure.
        with suppress(CheckpointError), _client(self.name, self.revision, self.folder) as client:
            wanted = {"Range": f"bytes=0-{size - 1}"}
            stream = client.legacy.download_stream(self.name, "model", name, self.revision, wanted)
            with stream as response:  # The server may ignore the range.
                start: bytes = next(response.iter_content(size), b"")
                return start
        return None

    def size(self, name: str) -> int:
        return self.files[name][0]


def open_modelscope(repo: str, revision: str | None, cache: str | None) -> Snapshot:
    revision = revision or "master"
    root = Path(cache or os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope").expanduser()
    folder = root.absolute() / "models" / repo.replace("/", "--") / "snapshots" / revision
    files: dict[str, tuple[int, str]] = {}
    with suppress(CheckpointError):
        for name, facts in read_object(folder / _LISTING).items():
            match facts:
                case [int(size), str(digest)]:
                    files[name] = size, digest
    if not files:
        with _client(repo, revision, folder) as client:
            listed = client.list_repo_files(repo, "model", revision=revision)
        for file in listed:
            if not file.is_dir and is_inside(file.path):
                files[file.path] = file.size, file.sha256 or ""
        write_cache(folder / _LISTING, json.dumps(files))
    return Snapshot(repo, revision, folder, files)


@contextmanager
def _client(repo: str, revision: str, folder: Path) -> Iterator["HubApi"]:
    """Guards a request to ModelScope, and turns its failure into advice."""
    if is_offline():
        raise CheckpointError(
            f"{repo} is not fully cached in {folder}, and offline mode is on. "
            "Unset HF_HUB_OFFLINE to download it, or give a folder."
        )
    # Left on, the client probes a second address, which the server names, for a cloud region.
    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    try:
        import modelscope_hub as hub
    except ImportError as error:
        raise CheckpointError(
            "TOKENMILL_USE_MODELSCOPE needs its client: pip install 'tokenmill[modelscope]'."
        ) from error
    try:
        yield hub.HubApi(hub.HubConfig())
    except hub.NotExistError as error:
        raise CheckpointError(
            f"{repo} (revision {revision}) is neither a local path nor a model on ModelScope. "
            "Check the spelling; for a private model, set MODELSCOPE_API_TOKEN."
        ) from error
    except (hub.AuthenticationError, hub.PermissionDeniedError) as error:
        raise CheckpointError(
            f"ModelScope refuses access to {repo}. Ask for it on its page, then set "
            "MODELSCOPE_API_TOKEN."
        ) from error
    except hub.FileIntegrityError as error:
        raise CheckpointError(
            f"A file of {repo} arrived damaged, or has changed since the download began. "
            f"Delete {folder} and try again."
        ) from error
    except (hub.HubError, OSError, ValueError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise CheckpointError(f"Cannot download {repo} from ModelScope: {reason}.") from error
