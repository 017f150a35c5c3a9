"""MXFP4 and NVFP4: two 4-bit floats in a byte, the even column's in the low half."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.coded import DOUBLED_E2M1, CodedFormat, CodedMatrix, Scales
from tokenmill.checkpoints.quantized.layer import EXPONENT_TYPES, Layer, stacked


def fp4_weight(layer: Layer, role: str) -> StoredTensor:
    """`role` holds the codes. `weight_scale` has exponents for MXFP4, and floats for NVFP4."""
    packed = layer.part(role, None, None, dtype="U8")
    rows, columns = packed.shape[0], 2 * packed.shape[1]
    if "weight_zero_point" in layer.parts:
        raise layer.error("cannot have zero points with 4-bit floats")
    if layer.part("weight_scale").dtype in EXPONENT_TYPES:
        format = CodedFormat("mxfp4", DOUBLED_E2M1, 32, "powers")
    else:
        format = CodedFormat("nvfp4", DOUBLED_E2M1, 16, "row_factor")
    if columns % format.group_size:
        raise layer.error(f"has {columns} columns, which are not whole groups of {format.name}")
    scales = layer.part("weight_scale", rows, columns // format.group_size)
    groups = layer.groups("weight_g_idx", columns, scales.shape[1], format.group_size)
    if (groups != np.arange(columns) // format.group_size).any():
        raise layer.error("cannot have reordered columns (weight_g_idx) with 4-bit floats")

    def read(part: slice) -> CodedMatrix:
        pairs = packed.rows(part).read().astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        factors = _row_factors(layer, rows)[part] if format.scaling == "row_factor" else None
        halved = layer.floats(scales.rows(part)) / np.float32(2)
        return CodedMatrix(format, pairs.view(np.uint8), Scales(halved, factors))

    return layer.coded_weight(rows, columns, format, read)


def _row_factors(layer: Layer, rows: int) -> NDArray[np.float64]:
    """compressed-tensors divides by a tensor's own scale, and ModelOpt multiplies."""
    divides = "weight_global_scale" in layer.parts
    if not divides and "weight_scale_2" not in layer.parts:
        raise layer.error("has no weight_global_scale or weight_scale_2")
    entry = layer.part("weight_global_scale" if divides else "weight_scale_2")
    factor = layer.floats(entry).astype(np.float64).reshape(-1, 1)
    if len(factor) != 1 or (divides and not factor.all()):
        raise layer.error("has an invalid scale for the whole tensor")
    return np.repeat(1 / factor if divides else factor, rows, axis=0)


def mxfp4_stack(layer: Layer) -> StoredTensor:
    """gpt-oss's experts: `_blocks` is [experts, outputs, groups, 16], and `_scales` lacks the 16.

    The result has the name and the shape that Transformers gives them as floats: [experts, inputs,
    outputs]. `views.transposed` of one `views.item` has the codes.
    """
    blocks = layer.part("weight_blocks", None, None, None, 16, dtype="U8")
    count, outputs, groups, _ = blocks.shape
    scales = layer.part("weight_scales", count, outputs, groups, dtype="U8")

    def expert(index: int) -> StoredTensor:
        codes = replace(blocks.item(index), shape=(outputs, 16 * groups))
        parts = {"weight": codes, "weight_scale": scales.item(index)}
        return views.transposed(fp4_weight(Layer(layer.name, parts), "weight"))

    return stacked(layer.name, [expert(index) for index in range(count)])
