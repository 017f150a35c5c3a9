"""The C++ core. A wrong size or index raises ValueError. A device serves one caller at a time."""

import enum
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Drawn, Draws, Floats, ForwardBatch, Ints

BLOCK_SIZE: int
ROW_ALIGNMENT: int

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

class Buffer:
    """Rows of `width` floats; those of `memory` are a multiple of ROW_ALIGNMENT long."""

    def __init__(self, memory: Floats, width: int, per_token: bool) -> None: ...

class Tape:
    """Each method before `forward` appends an instruction. Inputs come before outputs."""

    def __init__(self, device: Device, /) -> None: ...
    def embed(self, table: Matrix, out: Buffer, /) -> None: ...
    def rotary(self, frequencies: Floats, magnitude: float, out: Buffer, /) -> None: ...
    def norm(self, gain: Floats, eps: float, x: Buffer, out: Buffer, /) -> None: ...
    def add_norm(
        self, gain: Floats, eps: float, x: Buffer, residual: Buffer, out: Buffer, sum: Buffer, /
    ) -> None: ...
    def matmul(self, weights: Matrix, first_column: int, x: Buffer, out: Buffer, /) -> None: ...
    def attend(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        cache: NDArray[np.uint16],
        qkv: Buffer,
        angles: Buffer,
        out: Buffer,
        /,
    ) -> None:
        """`cache` is [KV heads, blocks, 2 * BLOCK_SIZE * head_dim padded to ROW_ALIGNMENT]."""

    def gather_rows(self, x: Buffer, out: Buffer, /) -> None: ...
    def gather_columns(self, order: Ints, x: Buffer, out: Buffer, /) -> None: ...
    def forward(self, batch: ForwardBatch[Ints], /) -> None:
        """Replay the instructions, without the GIL."""

    def run(self, batch: ForwardBatch[Ints], logits: Buffer, draws: Draws, drawn: Drawn, /) -> None:
        """`forward`, then sampling into `drawn`."""
