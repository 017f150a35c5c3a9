"""Looks tensors up by name and checks their shapes, and derives projections from others."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from tokenmill.backends.ops import NormSpec, Origin, Projection
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import Checkpoint, StoredTensor
from tokenmill.errors import CheckpointError

_Kind = TypeVar("_Kind")

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


@dataclass(frozen=True)
class Weights:
    """The tensors of a checkpoint, from one module down."""

    checkpoint: Checkpoint
    prefix: str = ""
    """In the file."""
    module_prefix: str = ""
    """In a loaded Transformers model, which is how adapters name it."""
    headless: bool = False
    """Whether Transformers would load only the body, as it does to embed."""

    def under(self, module: str) -> "Weights":
        prefix, module_prefix = f"{self.prefix}{module}.", f"{self.module_prefix}{module}."
        return replace(self, prefix=prefix, module_prefix=module_prefix)

    def body(self, module: str, *other_names: str) -> "Weights":
        """The model without its head. Saved on its own, it has no prefix."""
        stored = next((name for name in (module, *other_names) if name in self), None)
        if stored or self.checkpoint.invent:
            return replace(self.under(module), prefix=f"{self.prefix}{stored or module}.")
        return self if self.headless else replace(self.under(module), prefix=self.prefix)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        found = self._find(name)
        return found.shape if found else None

    def __contains__(self, name: str) -> bool:
        """Whether the file has this tensor or module."""
        name, tensors = self.prefix + name, self.checkpoint.tensors
        if name in tensors or f"{name}.weight" in tensors:
            return True
        inside = f"{name}."
        return any(tensor.startswith(inside) for tensor in tensors)

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        if self.checkpoint.invent:
            return self.checkpoint.invent(self.prefix + name, shape)
        source, found = self.checkpoint.name, self._find(name)
        if found is None:
            raise CheckpointError(
                f"{source}: the tensor {self.prefix + name!r} is missing, though the config "
                "calls for it. Check that the config and the weights are of the same model."
            )
        if found.shape != shape:
            raise CheckpointError(
                f"{source}: the tensor {found.name!r} has shape {found.shape}, but the config "
                f"implies {shape}. Check that the config and the weights are of the same model."
            )
        return found

    def table(self, module: str, rows: int, width: int) -> StoredTensor:
        return self.tensor(f"{module}.weight", rows, width)

    def linear(self, module: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        return self.projection(module, self.table(module, outputs, inputs), bias)

    def projection(self, module: str, weight: StoredTensor, bias: bool = False) -> Projection:
        """A linear module whose [outputs, inputs] weight is already found."""
        outputs, inputs = weight.shape
        origin = Origin(self.module_prefix + module, range(outputs), range(inputs))
        return Projection(weight, self.bias(module, outputs, bias), origin)

    def as_parts_of(
        self, module: str, parts: Sequence[Projection], order: Sequence[int] | None = None
    ) -> list[Projection]:
        """Lets adapters reach projections that the file holds apart, and Transformers fused.

        `order` is the fused module's row for each of their outputs, if they are not side by side.
        """
        joined, rows = [], range(0)
        for part in parts:
            outputs, inputs = part.weight.shape
            rows = range(rows.stop, rows.stop + outputs)
            own = None if order is None else tuple(order[rows.start : rows.stop])
            origin = Origin(self.module_prefix + module, rows, range(inputs), own)
            joined.append(replace(part, origin=origin))
        return joined

    def rms_norm(self, module: str, width: int, eps: float) -> NormSpec:
        return NormSpec(
            self.tensor(f"{module}.weight", width), eps, self.bias(module, width, False)
        )

    def layer_norm(self, module: str, width: int, eps: float) -> NormSpec:
        weight = self.tensor(f"{module}.weight", width)
        return NormSpec(weight, eps, self.bias(module, width, True), centered=True)

    def bias(self, module: str, width: int, expected: bool) -> StoredTensor | None:
        """One that is not expected is refused."""
        if expected:
            return self.tensor(f"{module}.bias", width)
        # AutoGPTQ wrote a bias of zeros for every layer that has none.
        if (stray := self._find(f"{module}.bias")) and stray.read_float32().any():
            raise CheckpointError(
                f"{self.checkpoint.name}: this architecture and config have no place for "
                f"{stray.name!r}"
            )
        return None

    def _find(self, name: str) -> StoredTensor | None:
        name, tensors = self.prefix + name, self.checkpoint.tensors
        for new, old in _OLD_NAMES.items():
            if name.endswith(new) and name not in tensors:
                name = name.removesuffix(new) + old
        return tensors.get(name)


def output_part(projection: Projection, span: range) -> Projection:
    """Some of a projection's outputs."""
    weight, bias, origin = projection.weight, projection.bias, projection.origin
    if origin is not None:
        order = origin.row_order and origin.row_order[span.start : span.stop]
        origin = replace(origin, rows=origin.rows[span.start : span.stop], row_order=order)
    bias = bias and views.rows(bias, span)
    return replace(projection, weight=views.rows(weight, span), bias=bias, origin=origin)


def input_part(projection: Projection, span: range) -> Projection:
    """One term of a projection's sum over its inputs. The first term has the bias."""
    weight, bias, origin = projection.weight, projection.bias, projection.origin
    return replace(
        projection,
        weight=views.columns(weight, span),
        bias=None if span.start else bias,
        origin=origin and replace(origin, columns=origin.columns[span.start : span.stop]),
    )


def permute_outputs(projection: Projection, order: Sequence[int]) -> Projection:
    """Output `i` of the result is output `order[i]`, for adapters too."""
    weight, bias, origin = projection.weight, projection.bias, projection.origin
    if origin is not None:
        rows = origin.row_order or origin.rows
        origin = replace(origin, row_order=tuple(rows[index] for index in order))
    bias = bias and views.permuted_rows(bias, order)
    return replace(projection, weight=views.permuted_rows(weight, order), bias=bias, origin=origin)


def sensitive(projection: Projection) -> Projection:
    """Marks a projection that should keep more bits than others when it is quantized."""
    return replace(projection, role="sensitive")


def split(fused: Projection, *widths: int) -> list[Projection]:
    """The projections that one module holds side by side."""
    starts = [sum(widths[:index]) for index in range(len(widths))]
    return [output_part(fused, range(at, at + n)) for at, n in zip(starts, widths, strict=True)]


def split_interleaved(fused: Projection, *widths: int) -> list[Projection]:
    """Likewise, where the module holds `widths` outputs of each for one head after another."""
    outputs = fused.weight.shape[0]
    ordered = permute_outputs(fused, interleaved_order(outputs, *widths))
    return split(ordered, *(outputs // sum(widths) * width for width in widths))


def interleaved_order(outputs: int, *widths: int) -> list[int]:
    """The rows of such a module: those of its first projection, then of its second, and so on."""
    heads = np.arange(outputs).reshape(-1, sum(widths))
    parts = np.split(heads, np.cumsum(widths[:-1]), axis=1)
    order: list[int] = np.concatenate(parts, axis=None).tolist()
    return order


def find_all(kind: type[_Kind], spec: object) -> Iterator[_Kind]:
    """Every `kind` within nested specs."""
    if isinstance(spec, kind):
        yield spec
    elif dataclasses.is_dataclass(spec) and not isinstance(spec, Origin):
        for field in dataclasses.fields(spec):
            yield from find_all(kind, getattr(spec, field.name))
    elif isinstance(spec, Sequence) and not isinstance(spec, str | range):
        for part in spec:
            yield from find_all(kind, part)


def count_weights(spec: object) -> int:
    return sum(math.prod(tensor.shape) for tensor in find_all(StoredTensor, spec))
