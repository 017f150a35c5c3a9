"""Every kernel compiles for the A100 and the H100, and fits them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tokenmill.backends.torch.cuda import kernels

pytestmark = pytest.mark.no_gpu

SHARED_BYTES = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10}
"""The most that a program may take. An A100 allows 163 KiB, but its smaller kin only this."""
SPILLED_BYTES = {80: 64, 89: 64, 90: 0}
"""Per thread. The tile for long spans is chosen for the H100, and is a few registers too large for
older chips."""


def compile_for(capability, group):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.ahead_of_time", str(capability), group],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    for kernel in compiled:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
    return compiled


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_kernel_compiles_for_bfloat16_and_fits_in_registers(capability):
    compiled = compile_for(capability, "essential")
    sources = "".join(file.read_text() for file in Path(kernels.__file__).parent.rglob("*.py"))
    names = {kernel["name"] for kernel in compiled} | (
        {"_round_inputs"} if capability < 89 else set()
    )
    assert names == set(re.findall(r"\b(_\w+)\[\(", sources))
    for kernel in compiled:
        assert kernel["spilled"] <= SPILLED_BYTES[capability], kernel
        assert kernel["tensor_cores"] == ("ROWS" in kernel), kernel
        if kernel["name"] in ("_attention", "_product"):
            assert kernel["wide_copies"], f"loads are not vectorized and pipelined: {kernel}"
        if kernel["name"] == "_product" and kernel["BITS"] == 4:
            assert kernel["multiplies"], kernel
            assert not kernel["shuffles"] + kernel["waiting_loads"], kernel


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_repacked_weights_reach_the_tensor_cores_without_a_shuffle(capability):
    compiled = compile_for(capability, "repacked")
    assert len(compiled) == 8
    for kernel in compiled:
        assert kernel["multiplies"], kernel
        assert not kernel["shuffles"] + kernel["waiting_loads"], kernel


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma"), (90, "wgmma")])
def test_deterministic_tiles_all_multiply_in_the_same_way(capability, instruction):
    """An operand's width decides which inputs one instruction sums."""
    compiled = compile_for(capability, "invariant")
    for bits in (16, 8, 4):
        own = [kernel for kernel in compiled if kernel["BITS"] == bits]
        assert len({kernel["ROWS"] for kernel in own}) >= 4
        assert {op.split(".")[0] for kernel in own for op in kernel["multiplies"]} == {instruction}
        assert len({tuple(kernel["operand_widths"]) for kernel in own}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("group", ["attentions", "products", "others"])
def test_other_types_and_sizes_compile(capability, group):
    assert compile_for(capability, group)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "instruction"), [(89, "mma.sync"), (90, "wgmma")])
def test_fp8_matmuls_use_fp8_tensor_cores(capability, instruction):
    compiled = compile_for(capability, "fp8_products")
    products = [kernel for kernel in compiled if kernel["name"] == "_product"]
    assert {kernel["ROWS"] for kernel in products} == {16, 32, 64, 128}
    for kernel in products:
        assert any(re.match(rf"{instruction}.*f32.e4m3.e4m3", op) for op in kernel["fp8"]), kernel
        assert kernel["wide_copies"], kernel
        assert kernel["spilled"] <= SPILLED_BYTES[capability], kernel
    # A detour through float16 would round twice.
    conversions = {op for kernel in compiled for op in kernel["fp8"] if op.startswith("cvt")}
    assert conversions == {"cvt.rn.satfinite.e4m3x2.f32"}


@pytest.mark.slow
def test_weight_only_fp8_compiles_without_the_type():
    compiled = compile_for(80, "weight_only_fp8")
    assert compiled
    for kernel in compiled:
        assert (kernel["tensor_cores"], kernel["wide_copies"], kernel["fp8"]) == (True, True, [])
        assert kernel["spilled"] <= SPILLED_BYTES[80], kernel
