"""The matmul's epilogues, its split over the inputs, its tiles, and repacked 4-bit weights."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from triton.runtime import interpreter

from tests.support.cuda import exhaustive
from tests.support.fake_gpu import INTERPRETED, SPECS
from tests.support.ops import projection, quantized, stored, weights
from tokenmill.backends.group import Alone
from tokenmill.backends.ops import NormSpec
from tokenmill.backends.torch.cuda.kernels.matmul.epilogue import AddNorm, arrivals
from tokenmill.backends.torch.cuda.kernels.matmul.product import multiply
from tokenmill.backends.torch.cuda.kernels.matmul.tiles import MOST_SPLIT_TILES, Shape, candidates
from tokenmill.backends.torch.cuda.ops import CudaOps, TritonKernels
from tokenmill.backends.torch.cuda.tuning.tiles import attach, specs_of, split_launch
from tokenmill.backends.torch.kernels import Kernels, Matmul, Norm
from tokenmill.backends.torch.weights import nibbles
from tokenmill.backends.torch.weights.loading import Weights
from tokenmill.backends.torch.weights.matrix import Matrix, quantize
from tokenmill.config.sections import BackendConfig

PLACE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FAST, INVARIANT = TritonKernels(invariant=False), TritonKernels(invariant=True)


def random(*shape, dtype=BF16, size=1.0):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator) * size).to(PLACE, dtype)


def matmul(outputs, inputs, bits=None, dtype=BF16):
    floats = random(outputs, inputs, dtype=dtype, size=inputs**-0.5)
    matrix = quantize(floats, bits) if bits else Matrix(floats)
    if bits == 4:
        matrix = matrix._replace(values=nibbles.repack(matrix.values))
    return Matmul(matrix, random(outputs, dtype=dtype))


def middle(inputs, width, inner, bits=None, dtype=BF16, activation="silu"):
    """The arguments of `product_norm_gated` after the rows."""
    norm = Norm(random(width, dtype=FP32), None, 0.5, False)
    first, second = matmul(width, inputs, bits, dtype), matmul(2 * inner, width, bits, dtype)
    return first, norm, 0.25, second, activation


def in_float32(x, residual, first, norm, scale, second, activation):
    """The reference, without roundings of its own."""
    first, second = (each._replace(bias=each.bias.float()) for each in (first, second))
    rest = first, norm, scale, second, activation
    return Kernels().product_norm_gated(x.float(), residual.float(), *rest)


def assert_near(actual, expected, bound):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ((ours - theirs).float().norm(dim=1) / theirs.float().norm(dim=1)).max() < bound


@pytest.fixture
def force():
    """Makes each matmul take the candidate at an index, and gives the tiles that were taken."""
    specs = specs_of(PLACE)

    def force(index):
        taken = []

        def choose(launch, tiles):
            chosen = index % len(tiles) if launch.startswith("matmul") else 0
            taken.append(tiles[chosen])
            return chosen

        attach(PLACE, specs, choose)
        return taken

    yield force
    attach(PLACE, specs)


def test_nibble_i_of_word_j_is_column_16_i_plus_j():
    codes = torch.randint(16, (3, 2, 128), generator=torch.Generator().manual_seed(0))
    words = nibbles.repack((codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8))
    for block, i, j in itertools.product(range(2), range(4), range(16)):
        found = words[..., 16 * block + j].long() >> 4 * i & 15
        assert torch.equal(found, codes[..., 64 * block + 16 * i + j])
    assert torch.equal(nibbles.unpack(words).long(), codes)


def cuda_ops(group=None, dtype=BF16):
    config = BackendConfig(dtype="auto", quantization=None, num_threads=1)
    return CudaOps(dtype, PLACE, config, group or Alone())


@pytest.mark.parametrize(("inputs", "held"), [(192, torch.int16), (96, torch.uint8)])
def test_only_the_cuda_backend_repacks_and_only_whole_blocks(inputs, held):
    old, new = (quantized(4, 32, True, 5, inputs, seed) for seed in range(2))
    ops, table = cuda_ops(dtype=FP32), stored(old)
    look_up, ids = ops.embedding(table), torch.tensor([4, 0], device=PLACE)
    assert ops.weights.token_table(table).values.dtype == held
    assert ops.weights.quantized == {"int4"}
    assert Weights(FP32, PLACE).token_table(table).values.dtype == torch.uint8
    for data in (old, new):
        ops.weights.table.update({table.name: stored(data)})
        expected = torch.from_numpy(data.dequantize()[[4, 0]])
        torch.testing.assert_close(look_up(ids).cpu(), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("dtype", "scales", "group", "has_offsets", "inputs"),
    [
        (BF16, BF16, 32, True, 320),
        (BF16, FP16, 128, True, 512),
        (FP16, FP16, 128, False, 384),
        (FP16, BF16, 16, True, 64),
        (FP32, FP32, 192, True, 192),
    ],
)
def test_repacked_weights_are_rounded_once(dtype, scales, group, has_offsets, inputs):
    codes = torch.randint(16, (20, inputs), generator=torch.Generator().manual_seed(0)).to(PLACE)
    scale, offset = random(2, 20, inputs // group).to(scales).unbind()
    scale, offset = scale.clone(), offset.clone() * has_offsets
    words = nibbles.repack((codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8))
    matrix = Matrix(words, scale, offset if has_offsets else None)
    exact = (codes.view(20, -1, group) - 8) * scale.double()[..., None] + offset[..., None]
    columns = torch.arange(16, device=PLACE) * 37 % inputs
    picked = FAST.product(torch.eye(inputs, dtype=dtype, device=PLACE)[columns], matrix)
    assert torch.equal(picked.T, exact.flatten(1)[:, columns].to(dtype))


@pytest.mark.parametrize(
    ("rows", "sizes", "bits", "dtype", "activation"),
    [
        (3, (1024, 64, 20), None, BF16, "silu"),
        (18, (40, 201, 43), None, FP32, "gelu_tanh"),
        (1, (64, 1024, 24), 4, BF16, "gelu"),
        pytest.param(130, (64, 192, 72), 8, BF16, "silu", marks=exhaustive),
        pytest.param(513, (64, 64, 16), None, BF16, "silu", marks=exhaustive),
    ],
)
def test_the_fused_middle_of_a_block_is_its_ops_in_turn(rows, sizes, bits, dtype, activation):
    x, residual = (random(rows, size, dtype=dtype) for size in sizes[:2])
    residual *= torch.logspace(-2, 18, rows, base=2, device=PLACE)[:, None]
    arguments = x, residual, *middle(*sizes, bits, dtype, activation)
    expected = in_float32(*arguments)
    assert_near(FAST.product_norm_gated(*arguments), expected, 2e-6 if dtype == FP32 else 1.5e-2)


@pytest.mark.no_gpu
def test_the_parts_of_a_split_tile_may_finish_in_any_order(force, monkeypatch):
    x, (matrix, bias), taken = random(2, 2048, dtype=FP32), matmul(40, 2048, dtype=FP32), force(0)
    in_order = FAST.gated_product(x, Matmul(matrix, bias), "relu")
    assert "parts=4" in taken[-1]
    builder = interpreter.interpreter_builder
    place = builder.set_grid_idx
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: place(x, y, [2, 3, 0, 1][z]))
    assert torch.equal(FAST.gated_product(x, Matmul(matrix, bias), "relu"), in_order)
    assert_near([in_order], [Kernels().gated_product(x, Matmul(matrix, bias), "relu")], 2e-6)
    assert not arrivals(PLACE).any()


@pytest.mark.parametrize("bits", [4, *(pytest.param(b, marks=exhaustive) for b in (None, 8))])
def test_deterministic_bits_are_the_same_with_the_tiles_of_any_count_of_rows(force, bits):
    x, residual, rest = random(65, 320), random(65, 192), middle(320, 192, 24, bits)
    taken = force(0)
    whole = INVARIANT.product_norm_gated(x, residual, *rest)
    for rows in (1, 17):
        some = INVARIANT.product_norm_gated(x[:rows], residual[:rows], *rest)
        assert all(torch.equal(few, all_[:rows]) for few, all_ in zip(some, whole, strict=True))
    assert len(set(taken)) >= 3


def test_a_rows_squares_are_summed_as_one_tree_whatever_the_tile(force):
    x, residual, counts = random(3, 64), random(3, 256) * random(256).exp() ** 2, set()
    total, weighted, matrix = (
        torch.empty_like(residual),
        torch.empty_like(residual),
        matmul(256, 64),
    )
    for index in range(3):
        force(index)
        epilogue = AddNorm(residual, 1.0, random(256, dtype=FP32), weighted)
        squares = multiply(total, x, matrix.matrix, True, epilogue=epilogue)
        tree = total.float().square()
        while tree.shape != squares.shape:
            tree = tree[:, ::2] + tree[:, 1::2]
        assert torch.equal(squares, tree)
        counts.add(squares.shape[1])
    assert counts == {2, 4, 8}


@exhaustive
@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize(("rows", "inputs"), [(2, 1024), (129, 128)])
def test_every_candidate_is_right(force, bits, rows, inputs):
    arguments = random(rows, inputs), random(rows, 128), *middle(inputs, 128, 24, bits)
    expected = in_float32(*arguments)
    for kernels in (FAST, INVARIANT):
        results, tiles = [], set()
        for index in range(5):
            taken = force(index)
            results.append(kernels.product_norm_gated(*arguments))
            assert_near(results[-1], expected, 1.5e-2)
            tiles.update(taken)
        assert len(tiles) >= 3
    if INTERPRETED:  # On a device that is for the tuner to find out.
        assert all(torch.equal(result[0], results[0][0]) for result in results)


@pytest.mark.parametrize("specs", SPECS.values())
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_deterministic_tiles_never_split_and_can_be_one_for_all_rows(specs, bits, monkeypatch):
    for outputs, matrices in itertools.product((64, 4096, 128256), (1, 128)):
        shape = Shape(outputs, 4096, matrices, BF16, bits, False, "")
        lists = [candidates(shape, 2**power, True, specs) for power in range(16)]
        assert {tile.parts for tiles in lists for tile in tiles} == {1}
        assert len({tiles[0] for tiles in lists}) >= 3
        for tile in candidates(shape, 1, False, specs._replace(multiprocessors=2000)):
            assert tile.parts == 1 or outputs / tile.outputs <= MOST_SPLIT_TILES
    monkeypatch.setenv("TOKENMILL_ONE_MATMUL_TILE", "1")
    assert (
        len({tile for rows in (1, 64, 4096) for tile in candidates(shape, rows, True, specs)}) == 1
    )


def test_layers_are_fused_only_with_nothing_between_them():
    def fuse(ops, bias=None, centered=False, wrap=lambda layer: layer):
        norm = ops.add_norm(NormSpec(stored(weights(8)), 1e-6, bias=bias, centered=centered))
        first, gate, up = (projection(weights(8, 8)) for _ in range(3))
        return ops.fuse_into_mlp(wrap(ops.linear(first)), norm, ops.gated_linear(gate, up, "silu"))

    assert fuse(cuda_ops()) is not None
    assert fuse(cuda_ops(SimpleNamespace(size=2, name="two ranks"))) is None
    assert fuse(cuda_ops(), centered=True) is None
    assert fuse(cuda_ops(), bias=stored(weights(8))) is None
    assert fuse(cuda_ops(), wrap=lambda layer: lambda x, slots: layer(x, slots)) is None


def test_the_choice_of_cublas_is_not_shared_with_another_dtype_or_with_no_rows(force):
    asked = []
    attach(PLACE, specs_of(PLACE), lambda launch, tiles: asked.append(launch) or 0)
    for dtype, rows in itertools.product((BF16, FP32), (0, 2)):
        out = FAST.gated_product(random(rows, 64, dtype=dtype), matmul(32, 64, dtype=dtype), "silu")
        assert out.shape == (rows, 16)
    assert [split_launch(launch)[1] for launch in asked if launch.startswith("fusion")] == [2, 2]
