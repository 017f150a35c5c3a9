"""GGUF tensors under the names, and in the row order, that Transformers gives them."""

import math
import re
from collections.abc import Iterator, Mapping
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
from tokenmill.checkpoints.coded import CodedMatrix, CodedReader
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.gguf.coded_blocks import CodedType
from tokenmill.checkpoints.gguf.fields import Bytes
from tokenmill.checkpoints.gguf.header import Entry
from tokenmill.checkpoints.weight_files import check_numbers, read_range
from tokenmill.errors import CheckpointError

_NAME = re.compile(
    r"(?:blk\.(\d{1,4})\.)?((?:nextn\.|shortconv\.|cls\.(?=output|norm))?\w+(?:\.scale)?)(\.weight|\.bias)?",
    re.ASCII,
)
_MAY_BE_ONE_ROW = ("token_types.weight", "cls.output.weight")
"""Older converters stored a matrix of one row as a vector."""
_FUSED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def read_entry(entry: Entry, columns: range | None = None) -> FloatArray | QuantizedMatrix:
    """`columns` of a matrix must be whole blocks. The others are not decoded."""
    if not entry.is_here:
        return np.ones(entry.shape, np.float32)
    if entry.type.coded:
        return (
            _read_coded(entry, entry.type.coded, columns)
            .dequantize()
            .reshape(*entry.shape[:-1], -1)
        )
    data = _read_bytes(entry, columns)
    with np.errstate(all="ignore"):
        tensor = entry.type.decode(data)
    if isinstance(tensor, QuantizedMatrix):
        if not all(np.isfinite(a).all() for a in (tensor.scales, tensor.offsets) if a is not None):
            raise CheckpointError(f"{entry.path} is damaged: {entry.name} has an invalid scale.")
        if len(entry.shape) == 2:
            return tensor
        tensor = tensor.dequantize()
    check_numbers(entry.path, entry.name, tensor)
    return tensor.reshape(*entry.shape[:-1], -1)


def _read_bytes(entry: Entry, columns: range | None) -> Bytes:
    """[rows, bytes]. A stack counts as one tall matrix."""
    data, kind = read_range(entry.path, entry.offset, entry.nbytes, alignment=4), entry.type
    data = data.reshape(math.prod(entry.shape[:-1]), -1)
    if columns is None:
        return data
    start, stop = (at // kind.weights * kind.nbytes for at in (columns.start, columns.stop))
    return data[:, start:stop].copy()


def _rows(entry: Entry, rows: slice) -> Entry:
    if rows == slice(None):
        return entry
    span = range(entry.shape[0])[rows]
    if len(entry.shape) != 2 or not span:
        raise ValueError
    offset = entry.offset + span.start * (entry.nbytes // entry.shape[0])
    return replace(entry, shape=(len(span), entry.shape[1]), offset=offset)


def _read_coded(entry: Entry, kind: CodedType, columns: range | None) -> CodedMatrix:
    data = _read_bytes(entry, columns)
    with np.errstate(all="ignore"):
        matrix = kind.decode(data)
    if entry.factors:
        factors = np.repeat(entry.factors, len(data) // len(entry.factors))[:, None]
        matrix = replace(matrix, scales=matrix.scales._replace(factors=factors))
    if not matrix.is_finite():
        raise CheckpointError(f"{entry.path} is damaged: {entry.name} has an invalid scale.")
    return matrix


def with_factors(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Moves each NVFP4 weight's `.scale` into its entry. Its `.input_scale` is for activations of
    4 bits, and is dropped."""
    joined = dict(entries)
    for name, entry in entries.items():
        if entry.type.name == "NVFP4" and name.endswith(".weight"):
            joined.pop(name.removesuffix("weight") + "input_scale", None)
            if scale := joined.pop(name.removesuffix("weight") + "scale", None):
                if scale.type.name != "F32" or scale.shape != (entry.shape[:-2] or (1,)):
                    raise CheckpointError(
                        f"{entry.path} has {scale.name} as {scale.type.name} of shape "
                        f"{scale.shape}, and not as one F32 for each matrix."
                    )
                joined[name] = replace(entry, factors=tuple(np.asarray(read_entry(scale)).tolist()))
    return joined


def stored_tensor(name: str, entry: Entry) -> StoredTensor:
    def narrow(rows: range) -> StoredTensor | None:
        if len(entry.shape) < 2 or len(entry.factors) > 1:
            return None
        tall = replace(entry, shape=(math.prod(entry.shape[:-1]), entry.shape[-1]))
        return stored_tensor(name, _rows(tall, slice(rows.start, rows.stop)))

    def format() -> WeightFormat:
        is_quantized = isinstance(entry.type.format, QuantizedFormat)
        return "float32" if is_quantized and len(entry.shape) != 2 else entry.type.format

    def columns(span: range) -> Reader | None:
        if span.start % entry.type.weights or span.stop % entry.type.weights:
            return None
        return reader(span)

    def reader(span: range | None) -> Reader:
        if (kind := entry.type.coded) and len(entry.shape) == 2:
            return Reader.of_codes(
                CodedReader(kind.format, partial(_read_coded, entry, kind, span))
            )
        return Reader(partial(read_entry, entry, span), format)

    nbytes = 2 * math.prod(entry.shape) if entry.type.expands else entry.nbytes
    if coded := entry.type.coded:  # Its codes are widened to 2 or 4 bits, beside a byte a group.
        bits = coded.format.bits + 8 / coded.format.group_size
        nbytes = max(nbytes, int(math.prod(entry.shape) * bits / 8))
    return StoredTensor(name, entry.shape, nbytes, replace(reader(None), columns=columns), narrow)


def _deinterleaved(tensor: StoredTensor, heads: int) -> StoredTensor:
    """Moves each head's even rows in front of its odd ones."""
    order = np.arange(tensor.shape[0]).reshape(heads, -1, 2).swapaxes(1, 2)
    return views.permuted_rows(tensor, order.ravel().tolist())


def translate(
    entry: Entry, settings: GgufSettings, architecture: GgufArchitecture
) -> Iterator[StoredTensor]:
    """Yields the tensor, or one for each expert and each fused part in it."""
    match = _NAME.fullmatch(entry.name)
    layer, role, suffix = match.groups("") if match else ("", "", "")
    names, prefix = architecture.outer, ""
    if layer and int(layer) < settings.layers:
        names, prefix = architecture.block, f"{architecture.layers}.{layer}."
    elif layer and int(layer) < settings.count("block_count"):
        names = architecture.nextn
        if int(layer) > settings.layers or not names:
            return
    wrong = CheckpointError(f"{entry.path} has {entry.name} in a wrong shape, {entry.shape}.")
    parts = {role: slice(None)} if role in names else _fused_parts(entry, role, settings)
    for part, rows in parts.items():
        name = names.get(part + suffix) or (names[part] + suffix if part in names else None)
        if name is None:
            raise CheckpointError(
                f"{entry.path} has a tensor {entry.name}, which {architecture.class_name} does not "
                "use."
            )
        try:
            for index, own in enumerate(_experts(entry, settings) if "{}" in name else [entry]):
                tensor = stored_tensor(prefix + name.format(index), _rows(own, rows))
                restored = _restored(tensor, part, suffix, settings, architecture)
                yield tensor if restored is tensor else replace(restored, name=tensor.name)
        except ValueError as error:
            raise error if isinstance(error, CheckpointError) else wrong from None


def _fused_parts(entry: Entry, role: str, settings: GgufSettings) -> Mapping[str, slice]:
    """The tensors that the converter may have joined into this one, each with its rows."""
    if role not in _FUSED or len(entry.shape) < 2:
        return {role: slice(None)}
    rows = entry.shape[-2]
    cut = rows - settings.count("ssm.inner_size") if role == "attn_qkv_gate" else rows // 2
    return dict(zip(_FUSED[role], (slice(cut), slice(cut, None)), strict=True))


def _experts(entry: Entry, settings: GgufSettings) -> list[Entry]:
    if entry.shape[0] != settings.count("expert_count") or len(entry.shape) < 2:
        raise ValueError
    return [entry.item(index) for index in range(entry.shape[0])]


def _restored(
    tensor: StoredTensor,
    role: str,
    suffix: str,
    settings: GgufSettings,
    architecture: GgufArchitecture,
) -> StoredTensor:
    """Raises `ValueError` for a wrong shape."""
    if undo := architecture.undo.get(role + suffix):
        return undo(tensor, settings)
    if role + suffix in _MAY_BE_ONE_ROW and len(tensor.shape) == 1:
        return views.reshaped(tensor, 1, *tensor.shape)
    is_vector = suffix != ".weight" or "norm" in role or role.endswith("scale")
    if len(tensor.shape) != (1 if is_vector else 2):
        raise ValueError
    if architecture.shifted_norms and role.endswith("norm"):
        return views.minus_one(tensor)
    if architecture.interleaved_rotary and role in ("attn_q", "attn_k"):
        return _deinterleaved(tensor, settings.heads if role == "attn_q" else settings.kv_heads)
    return tensor
