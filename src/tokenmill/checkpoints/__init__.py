"""Hubs and file formats, to backend-neutral weights."""

from tokenmill.checkpoints.checkpoint import Checkpoint, QuantizedMatrix, StoredTensor, TextAssets
from tokenmill.checkpoints.locate import open_checkpoint

__all__ = ["Checkpoint", "QuantizedMatrix", "StoredTensor", "TextAssets", "open_checkpoint"]
