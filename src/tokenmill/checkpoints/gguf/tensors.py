"""GGUF tensors under the names, and in the row order, that Transformers gives them."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tokenmill.checkpoints.checkpoint import FloatArray, QuantizedMatrix, StoredTensor
from tokenmill.checkpoints.files import check_numbers, read_range
from tokenmill.checkpoints.gguf.families import Family, Settings
from tokenmill.checkpoints.gguf.header import Entry
from tokenmill.errors import CheckpointError

_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(\w+)\.(weight|bias)", re.ASCII)


def read_entry(entry: Entry, paired_heads: int = 0) -> FloatArray | QuantizedMatrix:
    """With `paired_heads`, each head's even rows are moved in front of its odd ones."""
    data = read_range(entry.path, entry.offset, entry.nbytes, alignment=4)
    if paired_heads:
        pairs = entry.shape[0] // paired_heads // 2
        data = np.ascontiguousarray(data.reshape(paired_heads, pairs, 2, -1).swapaxes(1, 2))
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


def _read_shifted_norm(entry: Entry) -> FloatArray:
    return np.asarray(read_entry(entry), np.float32) - np.float32(1)


def _stored(name: str, entry: Entry, paired_heads: int = 0) -> StoredTensor:
    def narrow(rows: range) -> StoredTensor | None:
        unit = entry.shape[0] // paired_heads if paired_heads else 1
        if len(entry.shape) != 2 or rows.start % unit or rows.stop % unit:
            return None
        offset = entry.offset + rows.start * (entry.nbytes // entry.shape[0])
        part = replace(entry, shape=(len(rows), entry.shape[1]), offset=offset)
        return _stored(name, part, paired_heads and len(rows) // unit)

    read = partial(read_entry, entry, paired_heads)
    nbytes = 2 * math.prod(entry.shape) if entry.type.expands else entry.nbytes
    return StoredTensor(name, entry.shape, nbytes, read, narrow)


def present(entry: Entry, settings: Settings, family: Family) -> Iterator[StoredTensor]:
    """Yields the tensor, or one for each expert in it."""
    match = _NAME.fullmatch(entry.name)
    layer, role, suffix = match.groups() if match else (None, "", "")
    name = (family.block if layer else family.outer).get(role)
    if name is None:
        raise CheckpointError(
            f"{entry.path} has a tensor {entry.name}, which {family.class_name} does not use."
        )
    name = f"{family.layers}.{layer}.{name}.{suffix}" if layer else f"{name}.{suffix}"
    rank = 1 if suffix == "bias" or role.endswith("norm") else 3 if "{}" in name else 2
    heads = {"attn_q": settings.heads, "attn_k": settings.kv_heads}.get(role, 0)
    paired_heads = heads if family.paired_rotary else 0
    if (
        len(entry.shape) != rank
        or (paired_heads and entry.shape[0] % (2 * paired_heads))
        or (rank == 3 and entry.shape[0] != settings.size("expert_count"))
    ):
        raise CheckpointError(f"{entry.path} has {entry.name} in a wrong shape, {entry.shape}.")
    if rank == 3:
        first = replace(entry, shape=entry.shape[1:])
        for expert in range(entry.shape[0]):
            own = replace(first, offset=first.offset + expert * first.nbytes)
            yield _stored(name.format(expert), own)
    elif family.shifted_norms and role.endswith("norm"):
        yield StoredTensor(name, entry.shape, entry.nbytes, partial(_read_shifted_norm, entry))
    else:
        yield _stored(name, entry, paired_heads)
