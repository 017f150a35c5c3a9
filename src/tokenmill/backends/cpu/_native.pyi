"""The C++ core. A wrong size or index raises ValueError. A device serves one caller at a time."""

import enum
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Drawn, Draws, Floats, ForwardBatch, Ints

BLOCK_SIZE: int
ROW_ALIGNMENT: int
RANK_ALIGNMENT: int

def instruction_sets() -> list[str]:
    """The kernels that this CPU can run, fastest first."""

class Format(enum.Enum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT16 = 3
    INT8 = 4
    BOUNDED_INT8 = 5
    INT6 = 6
    INT5 = 7
    INT4 = 8

class Activation(enum.Enum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4
    TANH = 5

class Ids(enum.Enum):
    TOKENS = 0
    POSITIONS = 1
    TYPES = 2

class Pooling(enum.Enum):
    FIRST = 0
    LAST = 1
    MEAN = 2
    MAX = 3

class Device:
    """A set of kernels and a thread pool."""

    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def add_input_shares(
        self, rows: NDArray[np.uint8], format: Format, inputs: int, shares: Floats, /
    ) -> None:
        """Add each weight's share of its row's sum of squares to its column of `shares`.

        `shares` is [any number of partial sums, `inputs` padded to ROW_ALIGNMENT].
        """

class Matrix:
    """Packed weights. `allocate` returns zeroed memory that is aligned to 64 bytes.

    `group` is 16 for INT6, 32 for INT4, INT5 and BOUNDED_INT8, else a multiple of 16 up to 512.
    `pack_floats` divides each input's weights by its `input_scales`, and a product undoes that.
    Column j multiplies input `input_order[j]`.
    """

    def __init__(
        self,
        device: Device,
        format: Format,
        outputs: int,
        inputs: int,
        group: int,
        has_offsets: bool,
        gated: bool,
        input_scales: Floats | None,
        input_order: Ints | None,
        allocate: Callable[[int], NDArray[np.uint8]],
    ) -> None: ...
    @property
    def outputs(self) -> int: ...
    @property
    def inputs(self) -> int: ...
    def pack_floats(
        self, rows: NDArray[np.uint8], format: Format, first_output: int, up: bool, /
    ) -> bool:
        """Convert or quantize rows of floats, given as bytes. False if one does not fit."""

    def pack_codes(
        self,
        codes: NDArray[np.uint8],
        scales: Floats,
        offsets: Floats | None,
        bits: int,
        first_output: int,
        up: bool,
    ) -> None:
        """Copy the fields of a `QuantizedMatrix`, whose groups must be multiples of ours."""

class Norm:
    def __init__(self, gain: Floats, bias: Floats | None, eps: float, centered: bool) -> None: ...

class DeltaSlots:
    """Adapter slots for some outputs of a matrix. The caller rewrites the arrays between steps.

    `gains` is [slots, largest rank], and `down` and `up` add an axis of inputs or padded outputs.
    Those are only their sizes; csrc/kernels.h gives the order.
    """

    def __init__(
        self,
        first_output: int,
        is_up: bool,
        outputs: int,
        ranks: Ints,
        gains: Floats,
        down: NDArray[np.uint16],
        up: NDArray[np.uint16],
    ) -> None: ...

class Buffer:
    """Rows of `width` floats; those of `memory` are a multiple of ROW_ALIGNMENT long."""

    def __init__(self, memory: Floats, width: int, per_token: bool) -> None: ...

class Tape:
    """Each method before `forward` appends an instruction. Inputs come before outputs.

    A window or a soft cap of 0 is none.
    """

    def __init__(self, device: Device, /) -> None: ...
    def embed(self, table: Matrix, ids: Ids, scale: float, out: Buffer, /) -> None: ...
    def rotary(self, frequencies: Floats, magnitude: float, out: Buffer, /) -> None: ...
    def add(self, scale: float, x: Buffer, residual: Buffer, sum: Buffer, /) -> None: ...
    def norm(self, norm: Norm, x: Buffer, out: Buffer, /) -> None: ...
    def add_norm(
        self, norm: Norm, scale: float, x: Buffer, residual: Buffer, out: Buffer, sum: Buffer, /
    ) -> None: ...
    def matmul(
        self,
        weights: Matrix,
        deltas: Sequence[DeltaSlots],
        x: Buffer,
        out: Buffer,
        first_column: int,
        bias: Floats | None,
        activation: Activation,
        scale: float,
        soft_cap: float,
    ) -> None: ...
    def experts(
        self,
        gate_up: Sequence[Matrix],
        down: Sequence[Matrix],
        router_logits: Buffer,
        x: Buffer,
        out: Buffer,
        top_k: int,
        renormalize: bool,
        activation: Activation,
        /,
    ) -> None: ...
    def attend(
        self,
        cache: NDArray[np.uint16],
        qkv: Buffer,
        angles: Buffer | None,
        out: Buffer,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        group: int,
        window: int,
        soft_cap: float,
        causal: bool,
        query_norm: Norm | None,
        key_norm: Norm | None,
    ) -> None:
        """`cache` is [KV heads, blocks, 2 * BLOCK_SIZE * head_dim padded to ROW_ALIGNMENT]."""

    def pool(self, pooling: Pooling, x: Buffer, out: Buffer, /) -> None: ...
    def pause(self, x: Buffer, visit: Callable[[int], None], /) -> None:
        """Between two kernels, call `visit` with the number of rows that `x` has in that step."""

    def forward(self, batch: ForwardBatch[Ints], /) -> None:
        """Replay the instructions, without the GIL."""

    def run(self, batch: ForwardBatch[Ints], logits: Buffer, draws: Draws, drawn: Drawn, /) -> None:
        """`forward`, then sampling into `drawn`."""
