"""From what a user typed as the model to a source and a format."""

import os
import re
from pathlib import Path

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.hub import open_repository
from tokenmill.checkpoints.pretrained import open_pretrained
from tokenmill.checkpoints.source import open_folder
from tokenmill.errors import CheckpointError

_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """Opens a folder or a hub repository, downloading what the cache lacks.

    Headers are checked here, and weights stay on disk. Raises `CheckpointError`.
    """
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    if model and path.is_dir():
        return open_pretrained(open_folder(path, model), model)
    if not _REPOSITORY.fullmatch(model):
        raise CheckpointError(
            f"The model {model!r} is not a file or folder, nor a hub name such as 'owner/model'."
        )
    return open_pretrained(open_repository(model, revision), model)
