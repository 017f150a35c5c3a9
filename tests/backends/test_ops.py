"""The differential test: every native op against the PyTorch reference, on odd shapes too."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.support.ops import Native, Reference, make_batch, stored
from tokenmill.backends.ops import AttentionSpec
from tokenmill.checkpoints.checkpoint import QuantizedMatrix
from tokenmill.errors import CheckpointError

pytestmark = pytest.mark.usefixtures("instruction_set")

# Bounds on the relative RMS error for Gaussian data. Each is what the format's step size predicts,
# with half as much again to spare; float32 leaves only the order of summation.
WIDTHS = [
    pytest.param({"dtype": "float32"}, 2e-6, id="float32"),
    pytest.param({"dtype": "float16"}, 2e-6, id="float16"),
    pytest.param({"dtype": "bfloat16"}, 2e-6, id="bfloat16"),
    pytest.param({}, 2.2e-4, id="auto"),
    pytest.param({"quantization": "int8"}, 1.2e-2, id="int8"),
    pytest.param({"quantization": "int4"}, 1.1e-1, id="int4"),
]
SHAPES = [(1, 7, 3), (2, 16, 32), (3, 33, 50), (7, 100, 257), (13, 64, 1000), (70, 47, 96)]
"""(rows, outputs, inputs)"""


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def weights(*shape, seed=1):
    """Exact in every float format."""
    return normal(*shape, seed=seed).astype(ml_dtypes.bfloat16).astype(np.float16)


def error(actual, expected):
    assert actual.shape == expected.shape
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compare(build, batch, *inputs, bound, **options):
    native = Native(build, [x.shape[1] for x in inputs], **options)
    expected = Reference(build)(batch, *inputs)
    for actual, wanted in zip(native(batch, *inputs), expected, strict=True):
        assert error(actual, wanted) < bound


def per_token(make_layer):
    def build(ops):
        layer = make_layer(ops)
        return lambda batch, *inputs: layer(*inputs)

    return build


def tokens(count):
    return make_batch((0, 0, count))


@pytest.mark.parametrize(("options", "bound"), WIDTHS)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_linear(rows, outputs, inputs, options, bound):
    build = per_token(lambda ops: ops.linear(stored(weights(outputs, inputs))))
    compare(build, tokens(rows), normal(rows, inputs), bound=bound, **options)


@pytest.mark.parametrize(("options", "bound"), WIDTHS)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES[2:])
def test_gated_linear(rows, outputs, inputs, options, bound):
    gate, up = (stored(weights(outputs, inputs, seed=seed)) for seed in (1, 2))
    build = per_token(lambda ops: ops.gated_linear(gate, up))
    x = normal(rows, inputs) / np.float32(inputs**0.5)
    compare(build, tokens(rows), x, bound=2 * bound, **options)


@pytest.mark.parametrize("outputs", [(32, 16, 5), (10, 6, 6)])
@pytest.mark.parametrize("source", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_parts_of_a_linear_layer_lie_side_by_side(outputs, source):
    parts = [stored(weights(n, 40, seed=seed).astype(source)) for seed, n in enumerate(outputs)]
    build = per_token(lambda ops: ops.linear(*parts))
    compare(build, tokens(4), normal(4, 40), bound=2.2e-4)


def quantized(bits, group, offsets, outputs=37, inputs=384):
    rng = np.random.default_rng(bits)
    scales = (rng.uniform(-1, 1, (outputs, inputs // group)) * 1e-3).astype(np.float32)
    shifts = scales * -rng.uniform(0, 2**bits, scales.shape).astype(np.float32)
    codes = rng.integers(2**bits, size=(outputs, inputs), dtype=np.uint8)
    return QuantizedMatrix(bits, codes, scales, shifts if offsets else None)


def embedding(table):
    def build(ops):
        layer = ops.embedding(table)
        return lambda batch: layer(batch.token_ids)

    return build


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("group", [16, 32, 128, 384])
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_quantized_weights_keep_their_grid(bits, group, offsets):
    matrix = stored(quantized(bits, group, offsets))
    # Only the scales are rounded, to float16; a product also rounds its activations to 8 bits.
    compare(embedding(matrix), make_batch((0, 0, 37), token_ids=range(37)), bound=4e-4)
    compare(per_token(lambda ops: ops.linear(matrix)), tokens(9), normal(9, 384), bound=1e-2)


def test_stored_columns_may_be_in_any_order():
    plain = quantized(4, 128, True, 48)
    a, b = (
        stored(
            replace(plain, column_order=np.random.default_rng(seed).permutation(384).astype("i4"))
        )
        for seed in (0, 1)
    )
    x = normal(5, 384)
    compare(per_token(lambda ops: ops.linear(a, a, b, stored(plain))), tokens(5), x, bound=1e-2)
    compare(per_token(lambda ops: ops.gated_linear(a, a)), tokens(5), x, bound=2e-2)
    compare(per_token(lambda ops: ops.gated_linear(a, b)), tokens(5), x, bound=1e-3)
    compare(embedding(a), make_batch((0, 0, 37), token_ids=range(37)), bound=4e-4)


def test_int4_keeps_the_precision_of_small_weights_on_large_inputs():
    sizes = np.where(np.arange(256) % 16, 1, 1 / 16).astype(np.float32)
    build = per_token(lambda ops: ops.linear(stored(weights(300, 256) * sizes)))
    compare(build, tokens(8), normal(8, 256) / sizes, bound=1.1e-1, quantization="int4")


def test_int8_sums_do_not_overflow_on_parallel_vectors():
    patterns = [np.arange(64) % period < run for period in (2, 4, 8, 32) for run in (1, 2, 8)]
    rows = np.array(patterns + [np.roll(p, 2) for p in patterns], np.float32)
    rows = np.concatenate([rows, -rows])
    build = per_token(lambda ops: ops.linear(stored(rows)))
    compare(build, tokens(len(rows)), rows, bound=1.2e-2, quantization="int8")


@pytest.mark.parametrize(
    ("options", "value"),
    [({}, np.nan), ({"quantization": "int4"}, -np.inf), ({"dtype": "float16"}, 1e5)],
)
def test_a_weight_that_cannot_be_held_is_refused(options, value):
    matrix = normal(37, 70)
    matrix[36, 69] = value
    with pytest.raises(CheckpointError, match=r"'tensor\d+' has a weight that is NaN"):
        Native(per_token(lambda ops: ops.linear(stored(matrix))), [70], **options)


def test_parts_may_differ_in_format():
    gate, up = stored(quantized(4, 32, True, 48)), stored(quantized(6, 16, False, 48))
    x = normal(5, 384)
    compare(per_token(lambda ops: ops.linear(gate, gate, up)), tokens(5), x, bound=1e-2)
    compare(per_token(lambda ops: ops.gated_linear(gate, up)), tokens(5), x, bound=1e-3)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_codes_do_not_overflow(bits, sign):
    codes = np.repeat(np.array([[0], [2**bits - 1]], np.uint8), 512, axis=1)
    matrix = stored(QuantizedMatrix(bits, codes, np.ones((2, 1), np.float32)))
    x = np.full((2, 512), sign, np.float32)
    compare(per_token(lambda ops: ops.linear(matrix)), tokens(2), x, bound=2e-4)


@pytest.mark.parametrize("magnitude", [2.0**-60, 1.0, 2.0**40])
def test_parallel_vectors_of_any_magnitude_do_not_overflow(magnitude):
    rows = np.stack([np.ones(1024), np.eye(1024)[5], -np.ones(1024), np.zeros(1024)])
    rows = (rows * magnitude).astype(np.float32)
    build = per_token(lambda ops: ops.linear(stored(rows.astype(ml_dtypes.bfloat16))))
    compare(build, tokens(4), rows, bound=1e-3)


@pytest.mark.parametrize(("options", "bound"), WIDTHS[:5])
def test_embedding(options, bound):
    batch = make_batch((0, 0, 5), token_ids=[0, 100, 17, 17, 64])
    compare(embedding(stored(weights(101, 70))), batch, bound=bound, **options)


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (5, 64), (19, 577)])
def test_norms(rows, width):
    gain, x = stored(weights(width)), normal(rows, width)
    compare(per_token(lambda ops: ops.norm(gain, 0.01)), tokens(rows), x, bound=1e-6)
    residual = normal(rows, width, seed=5)
    compare(per_token(lambda ops: ops.add_norm(gain, 0.01)), tokens(rows), x, residual, bound=1e-6)


@pytest.mark.parametrize("logit_rows", [[4, 0, 4], [8]])
def test_gather_rows_and_head(logit_rows):
    def build(ops):
        head = ops.head(stored(weights(99, 21)))
        return lambda batch, x: head(ops.gather_rows(x, batch.logit_rows))

    compare(build, make_batch((0, 0, 9), logit_rows=logit_rows), normal(9, 21), bound=2.2e-4)


def attention(spec, pairs):
    def build(ops):
        rotary = ops.rotary(np.geomspace(1, 1e-4, pairs, dtype=np.float32), 1.1)
        layer = ops.attention(spec)
        return lambda batch, qkv: layer(qkv, rotary(batch.positions), batch)

    return build, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim


HEADS = [(1, 1, 2, 1), (4, 2, 16, 8), (15, 5, 64, 32), (7, 1, 40, 10), (2, 2, 128, 64)]
"""(query heads, KV heads, head size, rotary pairs)"""


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "pairs"), HEADS)
def test_attention(heads, kv_heads, dim, pairs):
    spec = AttentionSpec(heads, kv_heads, dim, scale=1.5 * dim**-0.5)
    build, width = attention(spec, pairs)
    native, reference = Native(build, [width], spec), Reference(build, spec)
    for step, spans in enumerate(
        [
            [(0, 0, 1)],
            [(0, 1, 130), (1, 0, 17), (2, 0, 390)],
            [(2, 390, 391)],
            [(1, 17, 18), (3, 0, 16), (0, 130, 257), (2, 391, 394)],
        ]
    ):
        batch = make_batch(*spans)
        qkv = normal(len(batch.positions), width, seed=step)
        # A key on the edge between two float16 numbers may round either way.
        assert error(*native(batch, qkv), *reference(batch, qkv)) < 1e-4


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "pairs"), HEADS[1:])
def test_attention_has_the_same_bits_for_any_chunks_and_threads(heads, kv_heads, dim, pairs):
    spec = AttentionSpec(heads, kv_heads, dim, scale=dim**-0.5)
    build, width = attention(spec, pairs)
    qkv = normal(400, width)
    (whole,) = Native(build, [width], spec, threads=1)(tokens(400), qkv)
    native = Native(build, [width], spec, threads=3)
    ends = [1, 3, 50, 127, 128, 129, 260, 261, 263, 383, 386, 399, 400]
    for start, end in zip([0, *ends], ends, strict=False):
        (chunk,) = native(make_batch((1, start, end)), qkv[start:end])
        assert chunk.tobytes() == whole[start:end].tobytes()


@pytest.mark.parametrize(("options", "bound"), WIDTHS)
def test_a_product_has_the_same_bits_for_any_rows_and_threads(options, bound):
    build = per_token(lambda ops: ops.linear(stored(weights(40, 3000))))
    x = normal(400, 3000)
    (whole,) = Native(build, [3000], threads=3, **options)(tokens(400), x)
    native = Native(build, [3000], threads=1, **options)
    for count in range(1, 15):
        (some,) = native(tokens(count), x[-count:])
        assert some.tobytes() == whole[-count:].tobytes()


@pytest.mark.parametrize(
    ("field", "values", "complaint"),
    [
        ("token_ids", [0, 10], "token id"),
        ("token_ids", [-1, 0], "token id"),
        ("positions", [0, 2], "gap"),
        ("positions", [639, 640], "position"),
        ("span_offsets", [0, 3], "cover"),
        ("span_tables", [4], "table"),
        ("logit_rows", [2], "row"),
        ("block_tables", 160, "block"),
    ],
)
def test_an_index_out_of_range_is_refused(field, values, complaint):
    spec = AttentionSpec(1, 1, 2, scale=1.0)

    def build(ops):
        embed, layer = ops.embedding(stored(weights(10, 6))), attention(spec, 1)[0](ops)
        return lambda batch: layer(batch, embed(batch.token_ids))

    batch = make_batch((0, 0, 2), logit_rows=[1])
    getattr(batch, field)[:] = values
    with pytest.raises(ValueError, match=complaint):
        Native(build, [], spec)(batch)
