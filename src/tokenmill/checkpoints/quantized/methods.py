"""Reads a `quantization_config`, and refuses what would be misread."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.quantized.compressed import byte_weight, packed_weight
from tokenmill.checkpoints.quantized.fp4 import fp4_weight, mxfp4_stack
from tokenmill.checkpoints.quantized.gptq_awq import awq_weight, gptq_weight
from tokenmill.checkpoints.quantized.layer import Layer
from tokenmill.checkpoints.safetensors import Entry
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import CheckpointError

TensorBuilder: TypeAlias = Callable[[Mapping[str, Entry]], dict[str, StoredTensor]]
_Reader: TypeAlias = Callable[[Layer], StoredTensor]

_BYTE_TYPES = ("I8", "U8", "F8_E4M3", "F8_E5M2")
_WIDTHS = {"int": (8, 4, 2), "float": (8, 4)}
_STACK = re.compile(r"(.*\.experts\.\w+_proj)(|_scale|_scale_inv|_zero_point|_blocks|_scales)")
_COMPRESSED_FORMATS = (
    "dense",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_MODELOPT_ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8"),
    *("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
)


def declared_quantization(config: JsonObject) -> Json:
    """A config's `quantization_config`. Like Transformers, it also looks in `text_config`."""
    text = config.get("text_config")
    inner = text.get("quantization_config") if isinstance(text, dict) else None
    return config.get("quantization_config") or config.get("compression_config") or inner


def quantized_builder(model: str, quantization: Json) -> TensorBuilder:
    """Each quantized module becomes one `<module>.weight`.

    Scales for activations and for the KV cache are not used: the engine computes those at its
    own precision.
    """
    values = _normalized(quantization)
    config = Settings(model, values if isinstance(values, dict) else {}, "its quantization_config")
    try:
        return partial(_build_tensors, config.choice("quant_method", _METHODS)(config))
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. Use the original model with quantization='int8' or 'int4', or a GGUF file "
            "of it."
        ) from None


def _normalized(value: Json) -> Json:
    """Quantizers write names in either case, and "off" as false, null or an empty value."""
    if isinstance(value, dict):
        return {key: _normalized(item) for key, item in value.items() if item}
    return value.lower() if isinstance(value, str) else value


def _sizes(config: Settings, *keys: str) -> set[int]:
    """The positive integers under these keys, alone or in lists. A group size of -1 is a row."""
    values = [config.get(key) for key in keys]
    sizes = [size for value in values for size in (value if type(value) is list else [value])]
    return {size for size in sizes if isinstance(size, int) and 0 < size < 2**31}


def _gptq(config: Settings) -> dict[str, _Reader]:
    key = "checkpoint_format" if "checkpoint_format" in config.values else "format"
    zero_bias = config.choice(key, {"gptq": 1, "gptq_v2": 0}, "gptq")
    config.require("bits", 2, 3, 4, 8)
    for unsupported in ("is_marlin_format", "adapter"):
        config.require(unsupported, None)
    group_sizes = _sizes(config, "group_size")
    return {"qweight": partial(gptq_weight, group_sizes=group_sizes, zero_bias=zero_bias)}


def _awq(config: Settings) -> dict[str, _Reader]:
    for key in ("version", "format"):
        config.require(key, "gemm")
    config.require("bits", 4)
    return {"qweight": partial(awq_weight, group_sizes=_sizes(config, "group_size") or {128})}


def _compressed_tensors(config: Settings) -> dict[str, _Reader]:
    config.require("format", *_COMPRESSED_FORMATS)
    config.section("sparsity_config").require("format", "dense")
    config.require("transform_config", None)
    groups = config.section("config_groups")
    group_sizes: set[int] = set()
    widths: set[int] = set()
    fp8_inputs: set[bool] = set()
    # A group may also be a list of modules under the name of a preset.
    for group in [groups.section(name) for name in groups.values if type(groups.get(name)) is dict]:
        group.require("format", *_COMPRESSED_FORMATS)
        weights = group.section("weights")
        if weights.values:
            weights.require("num_bits", *weights.choice("type", _WIDTHS, "int"))
            if _is_fp8(weights):
                fp8_inputs.add(_is_fp8(group.section("input_activations")))
            if (weights.get("type"), weights.get("num_bits")) == ("float", 4):
                weights.require("group_size", 16, 32)
                weights.require("actorder", None, "static", "weight")  # These move no column.
            else:
                widths.add(weights.count("num_bits", 8))
            group_sizes |= _sizes(weights, "group_size", "block_structure")
    return {
        "weight_packed": partial(packed_weight, group_sizes=group_sizes, widths=widths),
        "weight": partial(byte_weight, group_sizes=group_sizes, rounds_inputs=fp8_inputs == {True}),
    }


def _is_fp8(numbers: Settings) -> bool:
    return numbers.get("type") == "float" and numbers.get("num_bits") in (8, None)


def _fp8(config: Settings) -> dict[str, _Reader]:
    block_sizes = _sizes(config, "weight_block_size") or {128}
    return {"weight": partial(byte_weight, group_sizes=block_sizes, rounds_inputs=True)}


def _modelopt(config: Settings) -> dict[str, _Reader]:
    """Of its algorithms, those that scale or correct a layer's inputs are refused."""
    if config.get("quantization"):  # As hf_quant_config.json has it.
        config = config.section("quantization")
    config.require("quant_algo", *_MODELOPT_ALGORITHMS, "mixed_precision")
    layers = config.section("quantized_layers")
    for settings in (config, *map(layers.section, layers.values)):
        if settings is not config:
            settings.require("quant_algo", *_MODELOPT_ALGORITHMS)
        if "fp4" in str(settings.get("quant_algo")):
            settings.require("group_size", 32 if "mx" in settings.text("quant_algo") else 16)

    def read(layer: Layer) -> StoredTensor:
        if "pre_quant_scale" in layer.parts:
            raise layer.error("has a pre_quant_scale, which is not supported")
        if layer.part("weight").dtype == "U8":
            return fp4_weight(layer, "weight")
        return byte_weight(layer, {32, 128}, rounds_inputs=True)

    return {"weight": read}


_METHODS: Mapping[str, Callable[[Settings], dict[str, _Reader]]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": lambda config: {"weight_blocks": mxfp4_stack},
}


def _build_tensors(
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
