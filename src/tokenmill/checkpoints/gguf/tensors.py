"""GGUF tensors under the names, and in the row order, that Transformers gives them."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import (
    FloatArray,
    QuantizedFormat,
    QuantizedMatrix,
    Reader,
    StoredTensor,
    WeightFormat,
)
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.gguf.header import Entry
from tokenmill.checkpoints.weight_files import check_numbers, read_range
from tokenmill.errors import CheckpointError

_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(\w+)\.(weight|bias)", re.ASCII)


def read_entry(entry: Entry) -> FloatArray | QuantizedMatrix:
    data = read_range(entry.path, entry.offset, entry.nbytes, alignment=4)
    with np.errstate(all="ignore"):
        tensor = entry.type.decode(data.reshape(entry.shape[0] if entry.shape[1:] else 1, -1))
    if isinstance(tensor, QuantizedMatrix):
        if not all(np.isfinite(a).all() for a in (tensor.scales, tensor.offsets) if a is not None):
            raise CheckpointError(f"{entry.path} is damaged: {entry.name} has an invalid scale.")
        if len(entry.shape) == 2:
            return tensor
        tensor = tensor.dequantize()
    check_numbers(entry.path, entry.name, tensor)
    return tensor.reshape(entry.shape)


def _stored(name: str, entry: Entry) -> StoredTensor:
    def narrow(rows: range) -> StoredTensor | None:
        if len(entry.shape) != 2:
            return None
        offset = entry.offset + rows.start * (entry.nbytes // entry.shape[0])
        return _stored(name, replace(entry, shape=(len(rows), entry.shape[1]), offset=offset))

    def format() -> WeightFormat:
        is_quantized = isinstance(entry.type.format, QuantizedFormat)
        return "float32" if is_quantized and len(entry.shape) != 2 else entry.type.format

    reader = Reader(partial(read_entry, entry), format)
    nbytes = 2 * math.prod(entry.shape) if entry.type.expands else entry.nbytes
    return StoredTensor(name, entry.shape, nbytes, reader, narrow)


def _minus_one(name: str, entry: Entry) -> StoredTensor:
    reader = Reader(lambda: np.asarray(read_entry(entry), np.float32) - 1, lambda: "float32")
    return StoredTensor(name, entry.shape, entry.nbytes, reader)


def _deinterleaved(tensor: StoredTensor, heads: int) -> StoredTensor:
    """Moves each head's even rows in front of its odd ones."""
    order = np.arange(tensor.shape[0]).reshape(heads, -1, 2).swapaxes(1, 2)
    return replace(views.permuted_rows(tensor, order.ravel().tolist()), name=tensor.name)


def translate(
    entry: Entry, settings: GgufSettings, architecture: GgufArchitecture
) -> Iterator[StoredTensor]:
    """Yields the tensor, or one for each expert in it."""
    match = _NAME.fullmatch(entry.name)
    layer, role, suffix = match.groups() if match else (None, "", "")
    name = (architecture.block if layer else architecture.outer).get(role)
    if name is None:
        raise CheckpointError(
            f"{entry.path} has a tensor {entry.name}, which {architecture.class_name} does not use."
        )
    name = f"{architecture.layers}.{layer}.{name}.{suffix}" if layer else f"{name}.{suffix}"
    rank = 1 if suffix == "bias" or role.endswith("norm") else 3 if "{}" in name else 2
    heads = {"attn_q": settings.heads, "attn_k": settings.kv_heads}.get(role, 0)
    interleaved_heads = heads if architecture.interleaved_rotary else 0
    if (
        len(entry.shape) != rank
        or (interleaved_heads and entry.shape[0] % (2 * interleaved_heads))
        or (rank == 3 and entry.shape[0] != settings.count("expert_count"))
    ):
        raise CheckpointError(f"{entry.path} has {entry.name} in a wrong shape, {entry.shape}.")
    if rank == 3:
        first = replace(entry, shape=entry.shape[1:])
        for expert in range(entry.shape[0]):
            own = replace(first, offset=first.offset + expert * first.nbytes)
            yield _stored(name.format(expert), own)
    elif architecture.shifted_norms and role.endswith("norm"):
        yield _minus_one(name, entry)
    elif interleaved_heads:
        yield _deinterleaved(_stored(name, entry), interleaved_heads)
    else:
        yield _stored(name, entry)
