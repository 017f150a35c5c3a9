"""Writes the samples in this folder, each packed by its format's own library.

A sample holds the tensors of one module, `layer`, and `expected`: the weight that went into the
library, or came back out of it. Its metadata holds the `quantization_config`.

    pip install --no-deps -t /tmp/packers accelerate auto-gptq autoawq compressed-tensors loguru
    pip install --no-deps -t /tmp/packers nvidia-modelopt
    PYTHONPATH=/tmp/packers python tests/checkpoints/packed/generate.py
"""

import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

ROWS, COLUMNS = 32, 96


def save(name, parts, expected, config):
    tensors = {f"layer.{role}": tensor.contiguous().clone() for role, tensor in parts.items()}
    tensors["expected"] = expected.float().contiguous()
    metadata = {"quantization_config": json.dumps(config)}
    save_file(tensors, Path(__file__).with_name(f"{name}.safetensors"), metadata)


def import_alone(module):
    """Skips the packages' own __init__ files, which need an older Transformers."""
    names = module.split(".")
    folder = Path(importlib.util.find_spec(names[0]).origin).parent.parent
    for depth in range(1, len(names)):
        package = types.ModuleType(".".join(names[:depth]))
        package.__path__ = [str(folder.joinpath(*names[:depth]))]
        sys.modules[package.__name__] = package
    imported = importlib.import_module(module)
    del sys.modules[names[0]]
    return imported


def linear_on_grid(bits, groups, symmetric=False):
    """A layer whose weights are exactly `scale * (code - zero)`."""
    shape = ROWS, int(groups.max()) + 1
    scales = (torch.rand(shape) / 50 + 0.001).half().float()
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, shape)
    codes = torch.randint(2**bits, (ROWS, COLUMNS))
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = scales[:, groups] * (codes - zeros[:, groups])
    return linear, scales, zeros.float()


def gptq():
    library = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    for name, bits, size, symmetric, shuffled in [
        ("4", 4, 32, True, False),
        ("4-act-order", 4, 32, False, True),
        ("4-short-last-group", 4, 64, False, True),
        ("8-per-row", 8, -1, True, False),
        ("3", 3, 32, False, False),
        ("2", 2, 16, False, False),
    ]:
        groups = torch.arange(COLUMNS) // (size if size > 0 else COLUMNS)
        groups = groups[torch.randperm(COLUMNS)] if shuffled else groups
        linear, scales, zeros = linear_on_grid(bits, groups, symmetric)
        packed = library.QuantLinear(bits, size, COLUMNS, ROWS, bias=True)
        packed.pack(linear, scales, zeros, groups.int())
        packed.scales = packed.scales.half()
        config = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": shuffled}
        save(f"gptq-{name}", packed.state_dict(), linear.weight.data, config)


def awq():
    library = import_alone("awq.modules.linear.gemm")
    linear, scales, zeros = linear_on_grid(4, torch.arange(COLUMNS) // 32)
    packed = library.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    save("awq", packed.state_dict(), linear.weight.data, config)


def compressed():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    grouped = {"num_bits": 4, "strategy": "group", "group_size": 32}
    floats = {"type": "float"}
    for name, layout, shape, settings in [
        ("w4a16", "pack", (ROWS, 3), grouped),
        ("w4a16-asymmetric", "pack", (ROWS, 3), grouped | {"symmetric": False}),
        ("w8a16", "pack", (ROWS, 1), {"strategy": "channel"}),
        ("w8a8", "int", (ROWS, 1), {"strategy": "channel"}),
        ("w8a8-asymmetric", "int", (ROWS, 1), {"strategy": "channel", "symmetric": False}),
        ("w8a8-per-tensor", "int", (1,), {"strategy": "tensor"}),
        ("fp8", "float", (ROWS, 1), floats | {"strategy": "channel"}),
        (
            "fp8-blocks",
            "float",
            (2, 3),
            floats | {"strategy": "block", "block_structure": [16, 32]},
        ),
    ]:
        args = QuantizationArgs(**settings)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        scales = ((torch.rand(shape) + 1) / 2**args.num_bits).half().float()
        state = {"weight": torch.randn(ROWS, COLUMNS) / 4, "weight_scale": scales}
        if not args.symmetric:
            state["weight_zero_point"] = torch.randint(-8, 8, shape, dtype=torch.int8)
        library = BaseCompressor.get_value_from_registry(f"{layout}-quantized")
        parts = library.compress(state, scheme)
        config = {
            "quant_method": "compressed-tensors",
            "format": f"{layout}-quantized",
            "config_groups": {"group_0": scheme.model_dump(mode="json")},
        }
        save(name, parts, library.decompress(parts, scheme)["weight"], config)


def microscaled():
    """The library rounds what it decompresses to bfloat16, so its last step is taken again."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    for name, layout in [
        ("nvfp4", "pack-quantized"),
        ("mxfp4", "pack-quantized"),
        ("mxfp8", "quantized"),
    ]:
        scheme, layout = preset_name_to_scheme(name.upper(), ["Linear"]), f"{name}-{layout}"
        exponents = torch.rand(ROWS, COLUMNS // scheme.weights.group_size) * 3
        state = {"weight": torch.randn(ROWS, COLUMNS), "weight_scale": 2 ** -exponents.round()}
        if name == "nvfp4":
            state["weight_scale"] = (50 * 2**exponents).to(torch.float8_e4m3fn).float()
            state["weight_global_scale"] = torch.tensor([371.3])
        library = BaseCompressor.get_value_from_registry(layout)
        parts = library.compress(state, scheme)
        expected = library.decompress(parts, scheme)["weight"]
        if name == "nvfp4":
            values = unpack_fp4_from_uint8(parts["weight_packed"], ROWS, COLUMNS, torch.float32)
            scales = {"scale": state["weight_scale"], "global_scale": state["weight_global_scale"]}
            exact = dequantize(values, args=scheme.weights, **scales)
            assert torch.equal(exact.bfloat16(), expected)
            expected = exact
        groups = {"group_0": scheme.model_dump(mode="json")}
        config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
        save(name, parts, expected, config)


def modelopt():
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    weight = torch.randn(ROWS, COLUMNS)
    packed, scale, second = NVFP4QTensor.quantize(weight, 16)
    expected = packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    save("nvfp4-modelopt", parts | {"input_scale": second}, expected, config)
    packed, scale = MXFP4QTensor.quantize(weight, 32)
    expected = packed.dequantize(scale=scale, block_sizes={-1: 32})
    parts = {"weight": packed._quantized_data, "weight_scale": scale.reshape(ROWS, -1)}
    save("mxfp4-modelopt", parts, expected, config | {"quant_algo": "W4A8_MXFP4_FP8"})


def fp8():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(16, 32))
    library = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    packed = library.convert({"layer.weight": torch.randn(ROWS, COLUMNS)})
    parts = {name.removeprefix("layer."): tensor for name, tensor in packed.items()}
    expected = parts["weight"].float() * torch.kron(parts["weight_scale_inv"], torch.ones(16, 32))
    save("fp8-transformers", parts, expected, config.to_dict())


if __name__ == "__main__":
    torch.manual_seed(0)
    for write in (compressed, fp8, gptq, awq, microscaled, modelopt):
        write()
