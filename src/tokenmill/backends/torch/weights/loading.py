"""Stored tensors as device tensors. Quantized weights stay compressed.

A matrix is read, uploaded, converted and written to its place in runs of rows. So neither the host
nor the device ever holds a second copy of it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.backends.torch.weights import fp8, nibbles
from tokenmill.backends.torch.weights.lookup import LookupMatrix, load_lookup
from tokenmill.backends.torch.weights.matrix import AnyMatrix, keep_grid, quantize
from tokenmill.backends.torch.weights.matrix import Matrix as Matrix  # Public at this path.
from tokenmill.backends.torch.weights.uploads import Uploader
from tokenmill.backends.weights import (
    LoadProgress,
    Role,
    Weight,
    WeightTable,
    kept_format,
    read_coded,
)
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import (
    FloatArray,
    QuantizedFormat,
    QuantizedMatrix,
    StoredTensor,
)
from tokenmill.checkpoints.coded import CodedFormat
from tokenmill.config.choices import Quantization
from tokenmill.errors import CheckpointError

RUN_WEIGHTS = 8 << 20
"""The most weights in a run of rows."""


class Weights:
    """Lays out the weight table on one device. Each weight is read as it is added."""

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        quantization: Quantization | None = None,
        uploader: Uploader | None = None,
        repacks: bool = False,
        multiplies_fp8: bool = False,
    ) -> None:
        """If `repacks`, 4-bit integers get the order of `nibbles`, where they fill its blocks.

        Without `multiplies_fp8`, all FP8 matrices are weight-only.
        """
        self.uploader = uploader or Uploader(device)
        self._reader = _Reader(dtype, self.uploader, quantization, repacks, multiplies_fp8)
        self.table: WeightTable[Tensor] = WeightTable()
        self._progress = LoadProgress()
        self.token_tables: dict[str, AnyMatrix] = {}
        self.widest = 0
        """The longest side of any matrix but a token table: a bound on activations' width."""
        self.quantized = self._reader.quantized
        """The formats of the quantized matrices, such as "int4"."""

    def floats(
        self, tensor: StoredTensor, dtype: torch.dtype | None = None, memory: Tensor | None = None
    ) -> Tensor:
        """Never quantized: a bias, a norm's weight or a router."""
        if memory is None:
            dtype = dtype or self._reader.dtype
            memory = torch.empty(tensor.shape, dtype=dtype, device=self.uploader.device)

        fill = functools.partial(_fill_floats, self.uploader, memory)
        fill([tensor])
        self.table.add(Weight([tensor], "exact", _encoding(Matrix(memory)), [memory], fill))
        return memory

    def adopt(self, name: str, memory: Tensor) -> None:
        """Let updates reach a tensor that another library has loaded."""

        def read() -> FloatArray:
            values: FloatArray = memory.float().cpu().numpy()
            return values

        fill = functools.partial(_fill_floats, self.uploader, memory)
        source = StoredTensor(name, tuple(memory.shape), memory.nbytes, read)
        is_matrix = memory.ndim > 1 and isinstance(memory, torch.nn.Parameter)
        role: Role = "plain" if is_matrix else "exact"
        self.table.add(Weight([source], role, _encoding(Matrix(memory)), [memory], fill))

    def token_table(self, tensor: StoredTensor) -> AnyMatrix:
        """An embedding or a head, which keeps at least 8 bits. One name is loaded once."""
        if tensor.name not in self.token_tables:
            self.token_tables[tensor.name] = self._add([tensor], "table")[0]
        return self.token_tables[tensor.name]

    def side_by_side(
        self, tensors: Sequence[StoredTensor], roles: Sequence[Role] = ()
    ) -> list[AnyMatrix]:
        """One matrix with the rows of all, if their formats allow it; else one each.

        Where others are quantized, the `exact` ones at the end are not, and are joined apart.
        """
        cut = len(tensors)
        exact = len(list(itertools.takewhile(lambda role: role == "exact", reversed(roles))))
        first = tensors[0]
        is_quantized = not isinstance(first.format, str) or (first.coded and not tensors[-1].coded)
        if self._reader.quantization or is_quantized:
            cut -= exact
        runs: dict[Role, Sequence[StoredTensor]] = {"plain": tensors[:cut], "exact": tensors[cut:]}
        return [m for role, run in runs.items() if run for m in self._add(run, role)]

    def stack(self, tensors: Sequence[StoredTensor], *, lookup: bool = True) -> AnyMatrix:
        """Matrices of one shape along a new first axis; as floats if their formats differ.

        Without `lookup`, what would be a `LookupMatrix` is loaded as floats are.
        """
        return self._add(tensors, "plain", is_stack=True, lookup=lookup)[0]

    def _add(
        self,
        tensors: Sequence[StoredTensor],
        role: Role,
        *,
        is_stack: bool = False,
        lookup: bool = True,
    ) -> list[AnyMatrix]:
        if role != "table":
            self.widest = max(self.widest, *(side for tensor in tensors for side in tensor.shape))
        quantization = self._reader.quantization
        coded = [kept_format(tensor, quantization) if lookup else None for tensor in tensors]
        held = _Matrices(self._reader, tensors, role, coded, is_stack)
        encoding = " and ".join(dict.fromkeys(map(_encoding, held.matrices)))
        memory = [field for each in held.matrices for field in each if isinstance(field, Tensor)]
        fill_part = held.fill_part if held.are_floats else None
        weight = Weight(tensors, role, encoding, memory, held.fill, fill_part)
        self.table.add(weight)
        self._progress.advance(weight.num_parameters)
        return held.matrices


class _Checks:
    """Conditions that the device computes. Reading them waits for it, so they are read together."""

    def __init__(self) -> None:
        self._conditions: list[Tensor] = []
        self._failures: list[str] = []

    def require(self, holds: Tensor, failure: str) -> None:
        self._conditions.append(holds.all())
        self._failures.append(failure)

    def verify(self) -> None:
        results = torch.stack(self._conditions).tolist() if self._conditions else []
        if not all(results):
            raise CheckpointError(self._failures[results.index(False)])


@dataclass(frozen=True)
class _Reader:
    dtype: torch.dtype
    uploader: Uploader
    quantization: Quantization | None
    repacks: bool
    multiplies_fp8: bool
    quantized: set[str] = dataclasses.field(default_factory=set)

    def read(
        self,
        run: StoredTensor,
        whole: StoredTensor,
        role: Role,
        coded: CodedFormat | None,
        checks: _Checks,
    ) -> AnyMatrix:
        """Some rows of `whole`, as the device holds them. Nothing here may wait for the device.

        A field of two dimensions has a row for each. One of one dimension is the whole matrix's.
        """
        if coded:
            lookup = load_lookup(read_coded(run, coded), self.uploader)
            if role != "table" and fp8.suits_tensor_cores(coded, run.shape[1]):
                return self._as_fp8(lookup.values.view(fp8.FP8), lookup.scales)
            self.quantized.add(coded.name)
            return lookup
        data = run.read()
        if isinstance(data, QuantizedMatrix) and isinstance(whole.format, QuantizedFormat):
            matrix = keep_grid(data, whole.format.has_offsets, self.uploader)
        elif self.quantization and role != "exact":
            floats = self.uploader.upload(_as_floats(data))
            failure = f"the tensor {whole.name!r} has a weight that is NaN or infinite"
            checks.require(floats.isfinite(), failure)
            if self.quantization == "fp8" and role != "table":
                return self._as_fp8(*fp8.round_to_fp8(floats))
            matrix = quantize(floats, 4 if self.quantization == "int4" and role != "table" else 8)
        else:
            return Matrix(self.uploader.upload(_as_floats(data)).to(self.dtype))
        if self.repacks and matrix.values.dtype == torch.uint8 and not run.shape[1] % nibbles.BLOCK:
            matrix = matrix._replace(values=nibbles.repack(matrix.values))
        self.quantized.add(_encoding(matrix))
        return matrix

    def _as_fp8(self, codes: Tensor, scales: Tensor) -> AnyMatrix:
        self.quantized.add(fp8.WITH_INPUTS if self.multiplies_fp8 else fp8.WEIGHT_ONLY)
        return (
            Matrix(codes, scales.float()) if self.multiplies_fp8 else fp8.as_lookup(codes, scales)
        )


class _Matrices:
    """The memory of one `Weight`: a stack, one matrix with all its sources' rows, or one each."""

    def __init__(
        self,
        reader: _Reader,
        tensors: Sequence[StoredTensor],
        role: Role,
        coded: Sequence[CodedFormat | None],
        is_stack: bool,
    ) -> None:
        self._reader, self._role, self._coded, self._is_stack = reader, role, coded, is_stack
        self._heights = [tensor.shape[0] for tensor in tensors]
        layouts = {_layout(*source, is_stack) for source in zip(tensors, coded, strict=True)}
        self._are_alike = len(layouts) == 1
        self.are_floats = layouts == {"floats"}
        """Whether all are stored as floats. Those join into one matrix, each with its own rows."""
        self.matrices: list[AnyMatrix] = []
        self.fill(tensors)
        if not self.are_floats:  # Scales that are made here must have room for any update's.
            self.matrices = [_with_narrow_scales(matrix) for matrix in self.matrices]

    def fill(self, sources: Sequence[StoredTensor]) -> None:
        checks = _Checks()
        for index, source in enumerate(sources):
            self._stream(index, source, checks)
        checks.verify()

    def fill_part(self, index: int, source: StoredTensor) -> None:
        checks = _Checks()
        self._stream(index, source, checks)
        checks.verify()

    def _stream(self, index: int, source: StoredTensor, checks: _Checks) -> None:
        for rows, part in views.in_runs(source, RUN_WEIGHTS):
            run = self._reader.read(part, source, self._role, self._coded[index], checks)
            if self._is_stack and not self._are_alike:
                run = Matrix(run.dense(self._reader.dtype))
            matrix, first = self._place(index, run)
            for old, new in zip(matrix, run, strict=True):
                if not isinstance(old, Tensor):
                    continue
                assert isinstance(new, Tensor)
                held = old if new.ndim == 1 else old[first + rows.start : first + rows.stop]
                held.copy_(new)
                if held.dtype != new.dtype:
                    failure = (
                        f"the scales of {source.name!r} need more bits than those they replace"
                    )
                    checks.require(held == new, failure)

    def _place(self, index: int, run: AnyMatrix) -> tuple[AnyMatrix, int]:
        """A source's matrix, and its first row there. A matrix's first run shows its layout."""
        heights = self._heights
        if self._is_stack:
            if not self.matrices:
                self.matrices.append(_room_for(run, len(heights), heights[0]))
            return self.matrices[0].select(index), 0
        if self._are_alike:
            if not self.matrices:
                self.matrices.append(_room_for(run, sum(heights)))
            return self.matrices[0], sum(heights[:index])
        if len(self.matrices) == index:
            self.matrices.append(_room_for(run, heights[index]))
        return self.matrices[index], 0


def _layout(tensor: StoredTensor, coded: CodedFormat | None, is_stack: bool) -> Hashable:
    """Equal for tensors that one matrix can hold. In a stack, each has its own column order."""
    if coded:
        return dataclasses.replace(coded, name="")
    if not isinstance(format := tensor.format, QuantizedFormat):
        return "floats"
    order = None if format.column_order is None else is_stack or format.column_order.tobytes()
    return format.bits <= 4, format.group_size, format.has_offsets, order


def _room_for(run: AnyMatrix, *leading: int) -> AnyMatrix:
    """An empty matrix like `run`, with the axes `leading` in the place of its rows."""

    def room(name: str, field: Tensor) -> Tensor:
        if name == "levels":
            return torch.empty_like(field)
        return field.new_empty((*(leading[:-1] if field.ndim == 1 else leading), field.shape[-1]))

    fields = run._asdict()
    fields |= {name: room(name, f) for name, f in fields.items() if isinstance(f, Tensor)}
    return run._replace(**fields)


def _with_narrow_scales(matrix: AnyMatrix) -> AnyMatrix:
    """A checkpoint's scales and offsets are held as float16, where that loses nothing."""

    def narrowed(values: Tensor) -> Tensor:
        if values.dtype != torch.float32:
            return values
        narrow = values.half()
        return narrow if bool((narrow == values).all()) else values

    if matrix.scales is None or matrix.values.dtype == fp8.FP8:  # cuBLAS takes only float32.
        return matrix
    offsets = None if matrix.offsets is None else narrowed(matrix.offsets)
    return matrix._replace(scales=narrowed(matrix.scales), offsets=offsets)


def _fill_floats(uploader: Uploader, memory: Tensor, sources: Sequence[StoredTensor]) -> None:
    if memory.ndim < 2 or not memory.is_contiguous():
        memory.copy_(uploader.upload(_as_floats(sources[0].read())))
        return
    tall = memory.flatten(0, -2)
    for rows, part in views.in_runs(sources[0], RUN_WEIGHTS):
        held = tall[rows.start : rows.stop]
        held.copy_(uploader.upload(_as_floats(part.read())).view(held.shape))


def _as_floats(data: FloatArray | QuantizedMatrix) -> FloatArray:
    return data.dequantize() if isinstance(data, QuantizedMatrix) else data


def _encoding(matrix: AnyMatrix) -> str:
    if isinstance(matrix, LookupMatrix):
        return f"lookup{matrix.bits}"
    dtype = matrix.values.dtype
    return "int4" if dtype in (torch.uint8, torch.int16) else str(dtype).removeprefix("torch.")
