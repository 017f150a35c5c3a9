"""The Hugging Face Hub, through its shared cache.

Importing `huggingface_hub`'s client takes longer than loading a small model, so this module reads
that cache by its documented layout. Only the client writes to it, and is imported only then. A
commit's file list is kept in tokenmill's own cache: it tells a file that the repository lacks from
one that an interrupted download left out.
"""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.checkpoints.source import (
    SMALLEST_PREVIEWED,
    Source,
    is_inside,
    is_offline,
    open_folder,
)
from tokenmill.config.checkpoint import HubAccess
from tokenmill.config.json import read_object
from tokenmill.errors import CheckpointError
from tokenmill.files import cache_folder, read_text, write_cache

if TYPE_CHECKING:
    from huggingface_hub import HfApi

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository."""

    name: str
    commit: str
    files: frozenset[str]
    access: HubAccess

    def fetch(self, names: Iterable[str]) -> Path:
        folder = self._folder
        # The client links a file into the snapshot only once all of it has arrived.
        for name in [name for name in names if not (folder / name).exists()]:
            with _explained(self.name, self.commit, self.access, name):
                from huggingface_hub import hf_hub_download

                hf_hub_download(
                    self.name,
                    name,
                    revision=self.commit,
                    cache_dir=hub_cache(self.access),
                    endpoint=_endpoint(),
                    token=self.access.token,
                )
        return folder

    def preview(self, name: str, size: int) -> bytes | None:
        if (self._folder / name).exists():
            return None
        # The download that follows reports any failure.
        with suppress(CheckpointError), _explained(self.name, self.commit, self.access, name):
            from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
            from huggingface_hub.utils import build_hf_headers

            url = hf_hub_url(self.name, name, revision=self.commit, endpoint=_endpoint())
            facts = get_hf_file_metadata(url, self.access.token, endpoint=_endpoint())
            if (facts.size or 0) < SMALLEST_PREVIEWED:
                return None
            headers = build_hf_headers(token=self.access.token) | {"Range": f"bytes=0-{size - 1}"}
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as response:
                response.raise_for_status()
                return next(response.iter_bytes(size), b"")  # A mirror may ignore the range.
        return None

    def size(self, name: str) -> int:
        if (path := self._folder / name).exists():
            return path.stat().st_size
        with _explained(self.name, self.commit, self.access, name):
            from huggingface_hub import get_hf_file_metadata, hf_hub_url

            url = hf_hub_url(self.name, name, revision=self.commit, endpoint=_endpoint())
            return get_hf_file_metadata(url, self.access.token, endpoint=_endpoint()).size or 0

    @property
    def _folder(self) -> Path:
        return repo_folder(self.name, self.access) / "snapshots" / self.commit


def open_repository(
    repo: str, revision: str | None, access: HubAccess, *, records: bool = True
) -> Source:
    """Uses the cached commit of `revision` if there is one, without asking for a newer one.

    Whoever may download nothing turns `records` off: a branch that names a commit without files
    hides the older copy from every tool, and makes the client take the repository for damaged.
    """
    revision = revision or "main"
    storage = repo_folder(repo, access)
    commit = _cached_commit(storage, revision)
    if commit and (files := _cached_listing(storage, commit)):
        return Snapshot(repo, commit, files, access)
    try:
        return (_ask_hub if records else latest_snapshot)(repo, revision, access)
    except CheckpointError as error:
        # Other tools fill the cache without a file list.
        if commit and (folder := storage / "snapshots" / commit).is_dir():
            logger.info("Using the cached files of %s. %s", repo, error)
            return open_folder(folder, f"The cached copy of {repo}")
        raise


def _cached_commit(storage: Path, revision: str) -> str | None:
    with suppress(CheckpointError):
        if not _COMMIT.fullmatch(revision):
            revision = read_text(storage / "refs" / revision).strip()
    return revision if _COMMIT.fullmatch(revision) else None


def _cached_listing(storage: Path, commit: str) -> frozenset[str]:
    # `hf download` writes its lists to `trees`, and tokenmill 0.1.0 wrote to `tokenmill`.
    shared = [storage / writer / f"{commit}.json" for writer in ("tokenmill", "trees")]
    for path in (_listing_file(storage, commit), *shared):
        with suppress(CheckpointError):
            files = read_object(path).get("files")
            if isinstance(files, dict | list):
                return frozenset(map(str, files))
    return frozenset()


def latest_snapshot(repo: str, revision: str, access: HubAccess) -> Snapshot:
    """What `revision` means on the hub now. The cache's record of it stays as it is."""
    with _explained(repo, revision, access):
        info = _api(access).model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    commit = info.sha or ""
    if not _COMMIT.fullmatch(commit):
        raise CheckpointError(f"The hub named no commit for {repo}. Check HF_ENDPOINT.")
    files = sorted(file.rfilename for file in info.siblings or () if is_inside(file.rfilename))
    write_cache(_listing_file(repo_folder(repo, access), commit), json.dumps({"files": files}))
    return Snapshot(repo, commit, frozenset(files), access)


def record_revision(repo: str, revision: str, access: HubAccess) -> str:
    """Makes the client record in the cache the commit that `revision` means now, and returns it."""
    with _explained(repo, revision, access):
        found = _api(access).resolve_revision(repo, revision=revision, cache_dir=hub_cache(access))
    return found.resolved


def _ask_hub(repo: str, revision: str, access: HubAccess) -> Snapshot:
    snapshot = latest_snapshot(repo, revision, access)
    recorded = record_revision(repo, revision, access)  # It comes second, as it has no timeout.
    if recorded != snapshot.commit:  # The branch has just moved, and workers follow the record.
        return _ask_hub(repo, recorded, access)
    return snapshot


def _api(access: HubAccess) -> "HfApi":
    from huggingface_hub import HfApi

    return HfApi(_endpoint(), token=access.token)


@contextmanager
def _explained(
    repo: str, revision: str, access: HubAccess, file: str | None = None
) -> Iterator[None]:
    """Guards a request to the hub, and turns its failure into advice."""
    wanted = f"{file} of {repo}" if file else repo
    if is_offline():
        raise CheckpointError(
            f"{wanted} (revision {revision}) is not in the cache at {hub_cache(access)}, and "
            "offline mode is on. Unset HF_HUB_OFFLINE to download it, or give a folder."
        )
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo} is gated. Accept its terms on its hub page, then set HF_TOKEN or run "
            "`hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repo} has no branch, tag or commit {revision!r}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{repo} is neither a local path nor a model on the hub. Check the spelling; for a "
            "private model, set HF_TOKEN or run `hf auth login`."
        ) from error
    # The client lets through the errors of its HTTP library, which differs between versions.
    except Exception as error:
        reason = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
        raise CheckpointError(
            f"Cannot download {wanted}: {reason.rstrip('.')}. Check the name, the network, "
            "HF_ENDPOINT and HF_TOKEN; files that have arrived are kept."
        ) from error


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def hub_cache(access: HubAccess) -> Path:
    if access.cache:
        return Path(access.cache)
    env = os.environ.get
    home = env("HF_HOME") or f"{env('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def _listing_file(storage: Path, commit: str) -> Path:
    return cache_folder("listings") / storage.name / f"{commit}.json"


def repo_folder(repo: str, access: HubAccess) -> Path:
    return hub_cache(access) / f"models--{repo.replace('/', '--')}"
