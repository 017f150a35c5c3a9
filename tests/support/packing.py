"""Turns a whole model into a quantized checkpoint. `tests/checkpoints/packed` pins the formats."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.small_models import small_tokenizer, write_json


def _words(codes, order=range(8)):
    """Packs 4-bit codes along the last axis."""
    nibbles = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, 8)[..., list(order)]
    return (nibbles << 4 * np.arange(8, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)


def _round(weight, groups, zeros):
    """4-bit codes, scales, and the floats that they stand for."""
    peaks = np.stack([abs(weight[:, groups == g]).max(1) for g in range(zeros.shape[1])], axis=1)
    scales = (peaks / 7).astype(np.float16)
    steps = scales[:, groups].astype(np.float32)
    codes = np.clip(np.rint(weight / steps) + zeros[:, groups], 0, 15)
    return codes, scales, (codes - zeros[:, groups]) * steps


def _gptq(weight, rng, act_order=False):
    rows, columns = weight.shape
    groups = (rng.permutation(columns) if act_order else np.arange(columns)) // 64
    zeros = rng.integers(7, 10, (rows, columns // 64))
    codes, scales, floats = _round(weight, groups, zeros)
    parts = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "scales": scales.T}
    return parts | {"g_idx": groups.astype(np.int32)}, floats


def _awq(weight, rng):
    zeros = rng.integers(7, 10, (len(weight), weight.shape[1] // 64))
    codes, scales, floats = _round(weight, np.arange(weight.shape[1]) // 64, zeros)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    parts = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
    return parts | {"scales": scales.T}, floats


def _w4a16(weight, rng):
    zeros = np.full((len(weight), weight.shape[1] // 64), 8)
    codes, scales, floats = _round(weight, np.arange(weight.shape[1]) // 64, zeros)
    parts = {"weight_packed": _words(codes), "weight_scale": scales}
    return parts | {"weight_shape": np.array(weight.shape)}, floats


def _w8a8(weight, rng):
    scales = (abs(weight).max(-1, keepdims=True) / 127).astype(np.float16)
    codes = np.clip(np.rint(weight / scales), -127, 127).astype(np.int8)
    return {"weight": codes, "weight_scale": scales}, codes * scales.astype(np.float32)


def _fp8(weight, rng):
    *stack, rows, columns = weight.shape
    scales = rng.uniform(0.01, 0.02, (*stack, -(-rows // 64), columns // 64)).astype(np.float32)
    steps = scales.repeat(64, -1).repeat(64, -2)[..., :rows, :]
    codes = (weight / steps).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.astype(np.float32) * steps


def _e2m1(values):
    """Two codes in each byte, and the floats that they stand for."""
    rounded = values.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    codes = rounded.view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, rounded.astype(np.float32)


def _nvfp4(weight, rng):
    factor = abs(weight).max() / np.float32(6 * 448)
    peaks = abs(weight).reshape(len(weight), -1, 16).max(-1)
    scales = (peaks / 6 / factor).astype(ml_dtypes.float8_e4m3fn)
    steps = (scales.astype(np.float32) * factor).repeat(16, -1)
    codes, floats = _e2m1(weight / steps)
    parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": np.array(factor)}
    return parts, floats * steps


def _compressed(layout, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
METHODS = {
    "gptq": (_gptq, GPTQ),
    "act-order": (lambda weight, rng: _gptq(weight, rng, True), GPTQ | {"desc_act": True}),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 64}),
    "w4a16": (_w4a16, _compressed("pack-quantized", num_bits=4, group_size=64)),
    "w8a8": (_w8a8, _compressed("int-quantized", num_bits=8)),
    "fp8": (_fp8, {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    "nvfp4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def is_packed(name, weight):
    """Quantizers leave out routers, convolutions, and layers with an output for each head."""
    is_matrix = weight.ndim > 1 and weight.shape[-2] % 8 == 0 and weight.shape[-1] % 64 == 0
    return is_matrix and ".layers." in name and ".gate." not in name and "router" not in name


def write_quantized(model, folder, method):
    """Returns two folders: the quantized model, and its twin with the same weights as floats."""
    pack, quantization = METHODS[method]
    rng, twin = np.random.default_rng(0), load_file(Path(model) / "model.safetensors")
    packed = dict(twin)
    for name, weight in twin.items():
        if is_packed(name, weight):
            parts, twin[name] = pack(packed.pop(name), rng)
            twin[name] = twin[name].astype(np.float32)
            for role, part in parts.items():
                is_module = name.endswith(".weight")
                packed[name.replace("weight", role) if is_module else name + role[6:]] = part
    config = json.loads((Path(model) / "config.json").read_text())
    for place, tensors, keys in (
        (folder / "packed", packed, {"quantization_config": quantization}),
        (folder / "twin", twin, {}),
    ):
        place.mkdir()
        write_json(place / "config.json", config | keys)
        (place / "tokenizer.json").write_text(small_tokenizer(), encoding="utf-8")
        save_file(
            {k: np.ascontiguousarray(t) for k, t in tensors.items()}, place / "model.safetensors"
        )
    return str(folder / "packed"), str(folder / "twin")
