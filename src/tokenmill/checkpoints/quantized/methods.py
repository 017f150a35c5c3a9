"""Reads a `quantization_config`, and refuses what would be misread."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.quantized.compressed import byte_weight, packed_weight
from tokenmill.checkpoints.quantized.gptq_awq import awq_weight, gptq_weight
from tokenmill.checkpoints.quantized.layer import Layer
from tokenmill.checkpoints.safetensors import Entry
from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import CheckpointError

Presenter: TypeAlias = Callable[[Mapping[str, Entry]], dict[str, StoredTensor]]
_Reader: TypeAlias = Callable[[Layer], StoredTensor]

_BYTE_TYPES = ("I8", "F8_E4M3", "F8_E5M2")
_STACK = re.compile(r"(.*\.experts\.\w+_proj)(|_scale|_scale_inv|_zero_point)")
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)


@dataclass(frozen=True)
class _Section:
    model: str
    values: JsonObject

    def choice(self, key: str, *supported: Json, default: Json = None) -> Json:
        """The value, which must be among `supported`. An empty one reads as `default`."""
        value = self.values.get(key) or default
        value = value.lower() if isinstance(value, str) else value
        if value not in supported:
            raise CheckpointError(
                f"{self.model} has {key}={value!r:.60} in its quantization_config; supported: "
                f"{', '.join(map(repr, supported))}. Use the original model with "
                "quantization='int8' or 'int4', or a GGUF file of it."
            )
        return value

    def section(self, key: str) -> "_Section":
        value = self.values.get(key)
        return _Section(self.model, value if isinstance(value, dict) else {})

    def spans(self, *keys: str) -> set[int]:
        """The group and block sizes under these keys."""
        values = [self.values.get(key) for key in keys]
        sizes = [size for value in values for size in (value if type(value) is list else [value])]
        return {size for size in sizes if isinstance(size, int) and 0 < size < 2**31}


def quantized_presenter(model: str, quantization: Json) -> Presenter:
    """Each quantized module becomes one `<module>.weight`.

    Scales for activations and for the KV cache are not used: the engine computes those at its
    own precision.
    """
    config = _Section(model, quantization if isinstance(quantization, dict) else {})
    method = config.choice("quant_method", *_METHODS)
    return partial(_present, _METHODS[str(method)](config))


def _gptq(config: _Section) -> dict[str, _Reader]:
    key = "checkpoint_format" if "checkpoint_format" in config.values else "format"
    layout = config.choice(key, "gptq", "gptq_v2", default="gptq")
    config.choice("bits", 2, 3, 4, 8)
    for unsupported in ("is_marlin_format", "adapter"):
        config.choice(unsupported, None)
    spans = config.spans("group_size")
    return {"qweight": partial(gptq_weight, spans=spans, zero_bias=int(layout == "gptq"))}


def _awq(config: _Section) -> dict[str, _Reader]:
    for key in ("version", "format"):
        config.choice(key, "gemm", default="gemm")
    config.choice("bits", 4, default=4)
    return {"qweight": partial(awq_weight, spans=config.spans("group_size") or {128})}


def _compressed_tensors(config: _Section) -> dict[str, _Reader]:
    config.choice("format", *_COMPRESSED_FORMATS, default="dense")
    config.section("sparsity_config").choice("format", "dense", default="dense")
    config.choice("transform_config", None)
    groups = config.section("config_groups")
    spans: set[int] = set()
    widths: set[int] = set()
    for group in map(groups.section, groups.values):
        group.choice("format", *_COMPRESSED_FORMATS, default="dense")
        weights = group.section("weights")
        if weights.values:
            integers = weights.choice("type", "int", "float", default="int") == "int"
            weights.choice("num_bits", *((2, 4, 8) if integers else (8,)), default=8)
            widths |= weights.spans("num_bits") or {8}
            spans |= weights.spans("group_size", "block_structure")
    return {
        "weight_packed": partial(packed_weight, spans=spans, widths=widths),
        "weight": partial(byte_weight, spans=spans),
    }


def _fp8(config: _Section) -> dict[str, _Reader]:
    return {"weight": partial(byte_weight, spans=config.spans("weight_block_size") or {128})}


_METHODS: Mapping[str, Callable[[_Section], dict[str, _Reader]]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
}


def _present(
    readers: Mapping[str, _Reader], entries: Mapping[str, Entry]
) -> dict[str, StoredTensor]:
    """`readers` are keyed by the part that holds a module's codes."""
    layers: dict[str, Layer] = {}
    for name, entry in entries.items():
        # Stacked experts are parameters, not modules: `down_proj` and `down_proj_scale_inv`.
        stack = _STACK.fullmatch(name)
        module, role = (stack[1], f"weight{stack[2]}") if stack else name.rpartition(".")[::2]
        layers.setdefault(module, Layer(module, {})).parts[role] = entry
    tensors: list[StoredTensor] = []
    for layer in layers.values():
        coded = [
            role
            for role, entry in layer.parts.items()
            if role in readers and (role != "weight" or entry.dtype in _BYTE_TYPES)
        ]
        if not coded:
            tensors += [entry.stored() for entry in layer.parts.values()]
            continue
        tensors.append(readers[coded[0]](layer))
        if bias := layer.parts.get("bias"):
            tensors.append(bias.stored())
    return {tensor.name: tensor for tensor in tensors}
