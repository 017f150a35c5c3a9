"""The copies of the base model's head and embedding that PEFT saves with some adapters."""

import re
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

import numpy as np

from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import QuantizedMatrix, StoredTensor
from tokenmill.errors import CheckpointError

TokenTables: TypeAlias = Callable[[], Mapping[Literal["embedding", "head"], StoredTensor]]
"""Returns the served model's embedding and head. It is lazy, as most adapters need neither."""

EMBEDDING_NAMES = ("embed_tokens", "wte", "word_embeddings", "embeddings")
"""What Transformers calls the module of the token embedding."""

_COPY = re.compile(
    rf"(.*\.)?((?P<head>lm_head)|{'|'.join(EMBEDDING_NAMES)})(\.base_layer)?\.weight"
)
_ROWS_AT_ONCE = 4096
_BFLOAT16_ROUNDING = 2.0**-8


def is_copy(name: str) -> bool:
    return _COPY.fullmatch(name) is not None


def check_copies(tensors: Mapping[str, StoredTensor], tables: TokenTables) -> None:
    """PEFT would load a copy over the model's own, so one that differs is a `CheckpointError`."""
    for name, tensor in tensors.items():
        if (match := _COPY.fullmatch(name)) is None:
            continue
        role: Literal["embedding", "head"] = "head" if match["head"] else "embedding"
        own = tables().get(role)
        if own is None:
            continue
        if tensor.shape != own.shape:
            how = f"has the shape {tensor.shape}, not {own.shape}"
        elif not _agree(tensor, own):
            how = "has other values"
        else:
            continue
        raise CheckpointError(
            f"It holds {name}, which would replace the model's {role} and {how}. It is for another "
            f"base model, or its {role} was trained or resized: then serve what PEFT's "
            "merge_and_unload makes of it."
        )


def _agree(copy: StoredTensor, own: StoredTensor) -> bool:
    """Row by row, up to the rounding of the 16-bit or quantized form that either was held in."""
    every = range(own.shape[0])
    for start in every[::_ROWS_AT_ONCE]:
        theirs, ours = (views.rows(t, every[start : start + _ROWS_AT_ONCE]) for t in (copy, own))
        data, rounding = ours.read(), _BFLOAT16_ROUNDING
        if isinstance(data, QuantizedMatrix):
            rounding = 2.0 ** (2 - data.bits)
            data = data.dequantize()
        floats = data.astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            error = np.linalg.norm(theirs.read_float32() - floats, axis=1)
        # The absolute term allows for float16 subnormals.
        if not (error <= rounding * np.linalg.norm(floats, axis=1) + 1e-5).all():
            return False
    return True
