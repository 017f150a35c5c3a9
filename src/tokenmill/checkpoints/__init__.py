"""Finds and downloads models and adapters, and reads their files as backend-neutral tensors."""

from tokenmill.checkpoints.adapter import AdapterFiles, open_adapter
from tokenmill.checkpoints.checkpoint import (
    Checkpoint,
    FloatFormat,
    QuantizedFormat,
    QuantizedMatrix,
    StoredTensor,
    TextAssets,
)
from tokenmill.checkpoints.locate import open_checkpoint

__all__ = [
    "AdapterFiles",
    "Checkpoint",
    "FloatFormat",
    "QuantizedFormat",
    "QuantizedMatrix",
    "StoredTensor",
    "TextAssets",
    "open_adapter",
    "open_checkpoint",
]
