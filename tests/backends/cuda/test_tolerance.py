"""The check's bound lies between a right kernel's roundings and the faults that a GPU can have."""

import pytest
import torch
from torch.nn import functional

from tests.support.cuda import exhaustive
from tests.support.models import SMOL
from tokenmill.backends.ops import AttentionSpec
from tokenmill.backends.torch.cuda.ops import TritonKernels
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.backends.torch.cuda.tuning import span_cases
from tokenmill.backends.torch.cuda.tuning.case import Call, Case, Reference, Trial
from tokenmill.backends.torch.cuda.tuning.judge import Judge
from tokenmill.backends.torch.kernels import Attention, Matmul, Norm
from tokenmill.backends.torch.weights.matrix import Matrix
from tokenmill.config.sections import BLOCK_SIZE, StepLimits


def fault(actual, right, tolerance=None):
    judge = Judge(Call("op", {}, None), torch.bfloat16, False)
    return judge.fault(Case(None, None, tolerance), actual, right)


def changed(right, row, column, error):
    actual = right.clone()
    actual[row, column] += error
    return actual


@pytest.fixture
def outliers():
    """The first column dwarfs the others, as some trained neurons do, but not in row 7."""
    right = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0))
    right[:, 0] *= 100
    right[7, 0], right[8, 0] = 0, 200
    return right


def test_an_outlier_column_may_round_by_its_usual_size(outliers):
    assert fault(changed(outliers, 7, 0, 1), outliers) is None
    assert "is off by" in fault(changed(outliers, 7, 0, 100), outliers)


@pytest.mark.parametrize("row", [7, 8])
def test_an_outlier_column_hides_no_fault_in_the_others(outliers, row):
    assert "is off by" in fault(changed(outliers, row, 1, 0.5), outliers)


def test_a_single_row_may_round_where_it_is_near_zero(outliers):
    row = outliers[7:8]
    assert fault(changed(row, 0, 0, 0.02), row) is None
    assert "is off by" in fault(changed(row, 0, 0, 0.2), row)


@pytest.mark.parametrize("block", [0, 40, 80, 124])
def test_one_lost_block_of_a_long_context_shows_among_short_ones(gpu, block):
    class Forgetful(Reference):
        def attention(self, qkv, angles, batch, cache, layer):
            cache[1, batch.block_tables[0, 0, block]] = 0
            return super().attention(qkv, angles, batch, cache, layer)

    place = (gpu or CUDA.open(0)).place
    trial = Trial(31, place, StepLimits(32, 32, 32, max_model_len=4096))
    qkv = torch.empty(1, (9 + 2 * 3) * 64, dtype=torch.bfloat16, device=place)
    layer = Attention(AttentionSpec(9, 3, 64, 64**-0.5), 0, None, None)
    inputs = qkv, None, None, qkv.new_empty(2, 1, BLOCK_SIZE, 3, 64), layer
    case = next(span_cases.attention(trial, Forgetful(), *inputs))
    judge = Judge(Call("attention", {}, None), torch.bfloat16, False)
    assert "is off by" in judge.fault(case, case.launch(), case.reference())


def faulty_outputs(total, norm, weights):
    """What a block's middle gives if its second matmul goes wrong as one on a GPU might."""

    def output(normed, lost=0):
        gates, values = (normed @ weights.float().T - lost).chunk(2, dim=1)
        return (functional.silu(gates) * values).bfloat16()

    normed, inner = Reference().norm(total, norm).float(), len(weights) // 2
    lost, lines = normed.new_zeros(len(total), 2 * inner), [*range(32), *range(inner, inner + 32)]
    lost[:16, lines] = normed[:16, -16:] @ weights[lines, -16:].float().T
    yield "one instruction of one tile is lost", output(normed, lost)
    squares = total.float().square()
    gain = (squares.sum(dim=1) / squares[:, :-64].sum(dim=1)).sqrt()
    yield "one tile's squares are not summed", output(normed * gain[:, None])
    stale = output(normed)
    stale[-1, -32:] = stale[0, -32:]
    yield "the last row's last tile is another row's", stale


@exhaustive
@pytest.mark.parametrize("layer", [2, 11, 28, 29])
def test_with_trained_weights_the_bound_parts_roundings_from_faults(gpu, layer):
    """These layers have the largest outliers. With `-s`, it prints each error."""
    hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors")
    try:
        path = hub.hf_hub_download(SMOL, "model.safetensors")
    except OSError:
        pytest.skip(f"needs {SMOL}")
    place, generator = (gpu or CUDA.open(0)).place, torch.Generator().manual_seed(layer)
    names = "self_attn.o_proj", "post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj"
    with safetensors.safe_open(path, "pt") as file:
        first, gain, *both = (
            file.get_tensor(f"model.layers.{layer}.{name}.weight").to(place) for name in names
        )
    norm, second = Norm(gain.float(), None, 1e-5, False), torch.cat(both)
    x, residual = torch.randn(2, 63, len(first), generator=generator).to(place, torch.bfloat16)
    inputs = x, residual, Matmul(Matrix(first), None), norm, 1.0, Matmul(Matrix(second), None)
    right, total = Reference().product_norm_gated(*inputs, "silu")
    actual, _ = TritonKernels(invariant=False).product_norm_gated(*inputs, "silu")

    print(f"\nlayer {layer}, the kernel: {fault(actual, right, 1e-9)}")
    assert fault(actual, right, 2**-5) is None, "half of the bound should be enough"
    for name, wrong in faulty_outputs(total, norm, second):
        print(f"{name}: {fault(wrong, right)}")
        assert fault(wrong, right), name
