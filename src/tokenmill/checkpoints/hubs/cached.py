"""Lists and removes the models in the Hugging Face cache, through `huggingface_hub`."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import (
    CachedFileInfo,
    CachedRepoInfo,
    DeleteCacheStrategy,
    HFCacheInfo,
    scan_cache_dir,
)

from tokenmill.checkpoints.gguf.mmproj import find_projectors
from tokenmill.checkpoints.gguf.model import choose_parts, find_models
from tokenmill.checkpoints.hubs.huggingface import hub_cache, repo_folder
from tokenmill.checkpoints.locate import prefers_gguf
from tokenmill.checkpoints.shards import find_shards
from tokenmill.checkpoints.source import Folder
from tokenmill.config.checkpoint import HubAccess
from tokenmill.errors import CheckpointError

_Files = list[tuple[str, CachedFileInfo]]
"""With their paths in a snapshot. Several revisions may have the same path."""


@dataclass(frozen=True)
class CachedModel:
    name: str
    """As a command takes it: a repository, with a quantization if it is one of its GGUF models."""
    size: int
    last_used: str
    note: str = ""
    """Why it cannot be served as it is."""


def list_cached(access: HubAccess) -> list[CachedModel]:
    if not hub_cache(access).exists():
        return []
    scanned = {repo.repo_path.name: repo for repo in scan_cache_dir(hub_cache(access)).repos}
    models = list[CachedModel]()
    for folder in hub_cache(access).glob("models--*"):
        if repo := scanned.get(folder.name):
            models += _models(repo)
        elif size := _size_of_blobs(folder):  # The scan passes over what it finds damaged.
            name = folder.name.removeprefix("models--").replace("--", "/")
            models.append(CachedModel(name, size, "", "damaged"))
    return sorted(models, key=lambda model: model.name.lower())


def plan_removal(
    models: Sequence[str], revision: str | None, access: HubAccess
) -> DeleteCacheStrategy:
    """Removes a repository, one revision of it, or with `:quant` some of its GGUF models.

    All of `models` are of one repository, since they may share files.
    """
    name = models[0].partition(":")[0]
    quants = [model.partition(":")[2] for model in models if ":" in model]
    # `a--b` is no repository's name, but its folder would be that of `a/b`.
    if "--" in name or not (folder := repo_folder(name, access)).is_dir():
        raise CheckpointError(
            f"{name} is not in the cache at {hub_cache(access)}. `tokenmill models list` shows "
            "what is. A model in a folder of your own is never removed."
        )
    cache = scan_cache_dir(hub_cache(access))
    repo = next((repo for repo in cache.repos if repo.repo_path.name == folder.name), None)
    if name in models and revision is None:
        size = repo.size_on_disk if repo else _size_of_blobs(folder)
        return replace(
            cache.delete_revisions(), repos=frozenset([folder]), expected_freed_size=size
        )
    if repo is None:
        raise CheckpointError(f"The cached copy of {name} is damaged. Remove all of it.")
    chosen = [each for each in repo.revisions if revision in (None, each.commit_hash, *each.refs)]
    if not chosen:
        raise CheckpointError(f"The cache has no revision {revision!r} of {name}.")
    if name in models:
        # A copy of a repository has its commits too, and the client would take either's.
        plan = replace(cache, repos=frozenset([repo])).delete_revisions(chosen[0].commit_hash)
        return _within(repo, plan)
    files = _files(replace(repo, revisions=frozenset(chosen)))
    source = _folder(f"The cached copy of {name}", files)
    parts = {part for quant in quants for part in choose_parts(source, quant or ":")}
    if not find_models(source.files - parts):
        parts.update(find_projectors(source.files))
    unwanted = {file for path, file in files if path in parts}
    return _within(repo, _without_files(cache, repo, unwanted))


def _within(repo: CachedRepoInfo, plan: DeleteCacheStrategy) -> DeleteCacheStrategy:
    """A snapshot may link to a file in the user's own folder, which the client takes for a blob."""
    outside = {path for path in plan.blobs if not path.is_relative_to(repo.repo_path)}
    size = plan.expected_freed_size - sum(path.stat().st_size for path in outside)
    return replace(plan, blobs=plan.blobs - outside, expected_freed_size=size)


def _size_of_blobs(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("blobs/*") if path.is_file())


def _without_files(
    cache: HFCacheInfo, repo: CachedRepoInfo, files: Collection[CachedFileInfo]
) -> DeleteCacheStrategy:
    """A blob stays while another file links to it."""
    kept = {file.blob_path for _, file in _files(repo) if file not in files}
    blobs = {file.blob_path: file.size_on_disk for file in files if file.blob_path not in kept}
    paths = frozenset([*blobs, *(file.file_path for file in files)])
    return replace(cache.delete_revisions(), blobs=paths, expected_freed_size=sum(blobs.values()))


def _models(repo: CachedRepoInfo) -> Iterator[CachedModel]:
    files = _files(repo)
    source, counted = _folder(repo.repo_id, files), dict[Path, int]()
    ggufs, projectors = find_models(source.files), find_projectors(source.files)
    for stem, parts in ggufs.items():
        own = [file for path, file in files if path in parts or path in projectors]
        counted |= (sizes := {file.blob_path: file.size_on_disk for file in own})
        quant = re.split(r"[-./]", stem)[-1]
        is_unique = sum(other.lower().endswith(quant.lower()) for other in ggufs) == 1
        yield CachedModel(
            f"{repo.repo_id}:{quant if is_unique else stem}",
            sum(sizes.values()),
            max(own, key=lambda file: file.blob_last_accessed).blob_last_accessed_str,
            "" if source.files.issuperset(parts) else "incomplete",
        )
    if not (ggufs and prefers_gguf(source)):  # An mmproj file may be all that is left.
        rest = repo.size_on_disk - sum(counted.values())
        yield CachedModel(repo.repo_id, rest, repo.last_accessed_str, _note(repo))


def _note(repo: CachedRepoInfo) -> str:
    for revision in [repo.refs["main"]] if "main" in repo.refs else repo.revisions:
        files = _files(replace(repo, revisions=frozenset([revision])))
        source = _folder(repo.repo_id, files, revision.snapshot_path)
        if "adapter_config.json" in source.files:
            return "an adapter"
        try:
            find_shards(source, takes_pickles=True)
        except CheckpointError:
            continue
        return ""
    return "no weights that can be loaded"


def _files(repo: CachedRepoInfo) -> _Files:
    return [
        (file.file_path.relative_to(revision.snapshot_path).as_posix(), file)
        for revision in repo.revisions
        for file in revision.files
    ]


def _folder(name: str, files: _Files, path: Path = Path()) -> Folder:
    return Folder(name, path, frozenset(path for path, _ in files))
