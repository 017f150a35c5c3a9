"""Resolves a model's name or path to its source, and opens it with the reader for its format."""

import os
import re
from pathlib import Path

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.hubs.huggingface import open_repository
from tokenmill.checkpoints.hubs.modelscope import open_modelscope
from tokenmill.checkpoints.pretrained import ConfigCheck, open_dummy, open_pretrained
from tokenmill.checkpoints.source import (
    Replacements,
    Source,
    is_inside,
    is_switched_on,
    open_folder,
)
from tokenmill.config.checkpoint import CheckpointOptions, HubAccess
from tokenmill.config.choices import LoadFormat
from tokenmill.errors import CheckpointError

_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def open_checkpoint(
    model: str,
    revision: str | None = None,
    load_format: LoadFormat = "auto",
    check: ConfigCheck | None = None,
    options: CheckpointOptions | None = None,
) -> Checkpoint:
    """Opens a folder, a GGUF file or a hub repository, downloading what the cache lacks.

    `repository:quant` and `folder:quant` pick one of several GGUF files. Headers are checked
    here, and weights stay on disk. `check` may refuse a config.json before any weights are
    downloaded. Raises `CheckpointError`.
    """
    options = options or CheckpointOptions()
    tokenizer = None if options.skips_tokenizer else _other_tokenizer(model, revision, options)
    given = Replacements(tokenizer, options.overrides, options.skips_tokenizer, options.media)
    path = local_path(model)
    if path and not path.is_dir():
        if path.suffix in (".safetensors", ".json", ".bin"):
            raise CheckpointError(f"{model} is one file of a model. Give its folder instead.")
        _need_real_weights(model, load_format)
        from tokenmill.checkpoints.gguf.model import open_gguf_file

        return open_gguf_file(path, model, given)
    place, quant = split_quant(model)
    source = open_source(place, revision, options.hub, f"The model {model!r}")
    if quant:
        _need_real_weights(model, load_format)
    if quant or (prefers_gguf(source) and load_format != "dummy"):
        from tokenmill.checkpoints.gguf.model import open_gguf_in

        return open_gguf_in(source, quant, model, given)
    if options.media.projector:
        raise CheckpointError(f"mmproj is only for GGUF models, and {model} is not read as one.")
    if load_format == "dummy":
        return open_dummy(source, model, given)
    return open_pretrained(source, model, given, check, takes_pickles=load_format != "safetensors")


def split_quant(model: str) -> tuple[str, str | None]:
    """`owner/model:Q4_K_M` as a place, and the end of a GGUF file's name."""
    place, colon, quant = model.rpartition(":")
    return (place, quant) if colon and not local_path(model) else (model, None)


def prefers_gguf(source: Source) -> bool:
    suffixes = {Path(file).suffix.lower() for file in source.files}
    return ".gguf" in suffixes and not (
        ".safetensors" in suffixes and "config.json" in source.files
    )


def _other_tokenizer(model: str, revision: str | None, options: CheckpointOptions) -> Source | None:
    """None if the model's own files are meant."""
    place, its_revision = options.tokenizer or model, options.tokenizer_revision or revision
    path = local_path(place)
    if place == model and (path or its_revision == revision):
        return None
    if path and not path.is_dir():
        raise CheckpointError(f"The tokenizer {place} is a file. Give its folder instead.")
    return open_source(place, its_revision, options.hub, f"The tokenizer {place!r}")


def _need_real_weights(model: str, load_format: LoadFormat) -> None:
    if load_format == "dummy":
        raise CheckpointError(
            f"load_format='dummy' needs a folder or repository with a config.json, but {model} "
            "names a GGUF file."
        )


def local_path(name: str) -> Path | None:
    # Unlike pathlib's, these do not raise on an unknown user, a long name or a null byte.
    expanded = os.path.expanduser(name) if "\0" not in name else ""  # noqa: PTH111
    return Path(expanded) if os.path.exists(expanded) else None  # noqa: PTH110


def open_source(
    place: str, revision: str | None, hub: HubAccess, what: str, *, records: bool = True
) -> Source:
    """A folder, or a repository on the hub in use. `what` names it in an error.

    For `records`, see `open_repository`.
    """
    if path := local_path(place):
        return open_folder(path, place)
    if not _REPOSITORY.fullmatch(place) or place.endswith(".gguf"):
        raise CheckpointError(
            f"{what} is not a file or folder, nor a hub name such as 'owner/model' "
            "or 'owner/model-GGUF:Q4_K_M'."
        )
    if revision and not is_inside(revision):
        raise CheckpointError(f"{revision!r} is not the name of a branch, tag or commit.")
    if is_switched_on("TOKENMILL_USE_MODELSCOPE"):
        return open_modelscope(place, revision, hub.cache)
    return open_repository(place, revision, hub, records=records)
