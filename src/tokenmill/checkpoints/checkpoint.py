"""A model as the rest of the engine sees it, whatever file format it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tokenmill.checkpoints.coded import KERNEL_GROUP, CodedReader
from tokenmill.checkpoints.digest import Digest
from tokenmill.checkpoints.source import Source
from tokenmill.config.checkpoint import MediaOptions
from tokenmill.config.json import JsonObject

FloatFormat: TypeAlias = Literal["float32", "float16", "bfloat16"]


@dataclass(frozen=True, eq=False)
class QuantizedFormat:
    """All that describes a `QuantizedMatrix` apart from its shape and its values."""

    bits: int
    group_size: int
    has_offsets: bool = False
    column_order: NDArray[np.int32] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizedFormat) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[int, int, bool, bytes | None]:
        order = None if self.column_order is None else self.column_order.tobytes()
        return self.bits, self.group_size, self.has_offsets, order

    def or_floats(self) -> "WeightFormat":
        """This format if kernels take its groups. Otherwise a reader has to dequantize."""
        return "float32" if self.group_size % KERNEL_GROUP else self


WeightFormat: TypeAlias = FloatFormat | QuantizedFormat


@dataclass(frozen=True)
class QuantizedMatrix:
    """Integer weights in groups along each row, with a scale per group.

    Without `offsets` a weight is `scale * (code - 2**(bits - 1))`; with them it is
    `scale * code + offset`.
    """

    bits: int
    codes: NDArray[np.uint8]
    """[rows, columns], one code per byte."""
    scales: NDArray[np.float32]
    """[rows, columns / group size]."""
    offsets: NDArray[np.float32] | None = None
    column_order: NDArray[np.int32] | None = None
    """Stored column j multiplies input `column_order[j]`. GPTQ's act-order groups need this."""

    @property
    def group_size(self) -> int:
        return int(self.codes.shape[1] // self.scales.shape[1])

    @property
    def format(self) -> QuantizedFormat:
        has_offsets = self.offsets is not None
        return QuantizedFormat(self.bits, self.group_size, has_offsets, self.column_order)

    def dequantize(self) -> NDArray[np.float32]:
        """The weights, with their columns in the order of the inputs."""
        groups = self.codes.reshape(*self.scales.shape, -1).astype(np.float32)
        if self.offsets is None:
            groups = (groups - np.float32(2 ** (self.bits - 1))) * self.scales[..., None]
        else:
            groups = groups * self.scales[..., None] + self.offsets[..., None]
        stored = groups.reshape(self.codes.shape)
        if self.column_order is None:
            return stored
        return stored.take(np.argsort(self.column_order), axis=1)


FloatArray = NDArray[np.generic]
"""A C-contiguous array of float32, float16 or `ml_dtypes.bfloat16`. It may be read-only."""

_HALF_FORMATS: Mapping[str, FloatFormat] = {"float16": "float16", "bfloat16": "bfloat16"}


def float_format(dtype: np.dtype[np.generic]) -> FloatFormat:
    return _HALF_FORMATS.get(dtype.name, "float32")


@dataclass(frozen=True)
class Reader:
    """A `StoredTensor.read` that can tell the format of its result without reading the weights.

    The format belongs to the function, so a tensor that is given another `read` cannot keep it.
    """

    read: Callable[[], FloatArray | QuantizedMatrix]
    format: Callable[[], WeightFormat]
    columns: Callable[[range], "Reader | None"] = lambda span: None
    """Reads some columns of a matrix, if it can without decoding the others."""
    coded: CodedReader | None = None
    """Reads the same values on the file's own grid, where `read` has to give floats."""
    transpose: Callable[[], "StoredTensor"] | None = None
    """Gives the transposed matrix, if that can keep its codes."""

    @classmethod
    def of_codes(cls, coded: CodedReader) -> "Reader":
        kept = None if coded.format.group_size % KERNEL_GROUP else coded
        return cls(lambda: coded.read().dequantize(), lambda: "float32", coded=kept)

    def __call__(self) -> FloatArray | QuantizedMatrix:
        return self.read()


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that stays on disk until a backend asks for it."""

    name: str
    shape: tuple[int, ...]
    nbytes: int
    """In the file, or about that in memory if it is more: some formats are widened."""
    read: Callable[[], FloatArray | QuantizedMatrix]
    """The memory behind the result, mapped pages included, is released when it is dropped."""
    narrow: Callable[[range], "StoredTensor | None"] = lambda rows: None
    """Some rows, if the format can read them alone. A stack counts as one tall matrix."""
    read_integers: Callable[[], NDArray[np.int64]] | None = field(default=None, kw_only=True)
    """In place of `read`, for a tensor that holds indices."""
    _made_with: tuple[object, object] = field(default=(None, None), repr=False, compare=False)
    """`read` and `narrow`, so that a copy by `dataclasses.replace` can tell what has changed."""

    def __post_init__(self) -> None:
        read, narrow = self._made_with
        if self.read is not read and self.narrow is narrow:  # It would give the old values.
            object.__setattr__(self, "narrow", lambda rows: None)
        object.__setattr__(self, "_made_with", (self.read, self.narrow))

    @cached_property
    def format(self) -> WeightFormat:
        """What `read` returns. Unless `read` is a `Reader`, the tensor is read to find out."""
        if isinstance(self.read, Reader):
            return self.read.format()
        data = self.read()
        return data.format if isinstance(data, QuantizedMatrix) else float_format(data.dtype)

    @property
    def coded(self) -> CodedReader | None:
        """For a backend that can keep a `CodedMatrix`. Any other gets floats from `read`."""
        return self.read.coded if isinstance(self.read, Reader) else None

    def read_float32(self) -> NDArray[np.float32]:
        data = self.read()
        return data.dequantize() if isinstance(data, QuantizedMatrix) else data.astype(np.float32)


@dataclass(frozen=True)
class TextAssets:
    tokenizer: Tokenizer
    """Neither pads nor truncates. Its post-processor adds what the model expects, such as BOS."""
    special_tokens: Mapping[str, str]
    """`bos_token`, `eos_token` and their kin, as chat templates name them."""
    chat_templates: Mapping[str, str]
    """Jinja sources by name: `default`, and sometimes `tool_use`. Empty for a base model."""


class DeferredText(TextAssets):
    """It is read when one of its fields is first used."""

    def __init__(self, read: Callable[[], TextAssets]) -> None:
        vars(self)["_read"] = cache(read)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_read"](), name)


@dataclass(frozen=True)
class Projector:
    """The mmproj file of a GGUF model. Its tensors and config are among the checkpoint's."""

    processor_settings: JsonObject
    digest: Digest
    """`Checkpoint.digest` leaves this file out, since nothing that text gives depends on it."""


@dataclass(frozen=True)
class Checkpoint:
    """Config keys and tensor names are in Transformers' spelling for every format."""

    name: str
    config: JsonObject
    generation_config: JsonObject
    eos_token_ids: frozenset[int]
    """Every token that ends a reply."""
    text: TextAssets
    tensors: Mapping[str, StoredTensor]
    identity: str
    """A digest that changes when the weights may have; cheap, as it does not read them."""
    digest: Digest
    """Hashes the files' contents, so it is equal on every machine. It is cached on disk."""
    source: Source | None = None
    """The files beside the config, if the format has any."""
    invent: Callable[[str, tuple[int, ...]], StoredTensor] | None = None
    """For dummy weights: makes the tensor of a name and a shape, as `tensors` is empty."""
    media: MediaOptions = field(default_factory=MediaOptions)
    is_unchanged: Callable[[], bool] = field(default=lambda: True, kw_only=True)
    """Whether the weights' files are as they were when it was opened."""
    projector: Projector | None = None
