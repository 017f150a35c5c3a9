"""A piece's inputs as a function of its one count of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    StatelessSymbolicContext,
    constrain_range,
)

from tokenmill.backends.torch.compilation.graphs import Value
from tokenmill.backends.torch.compilation.tracing import Example
from tokenmill.config.compilation import CompileRange

Count = int | torch.SymInt


class Length(NamedTuple):
    """`per_row * count + fixed`."""

    per_row: int
    fixed: int

    @classmethod
    def of(cls, traced: Count) -> "Length":
        if isinstance(traced, int):
            return cls(0, traced)
        expression = traced.node.expr
        one, two, many = (
            int(expression.subs(dict.fromkeys(expression.free_symbols, count)))
            for count in (1, 2, 101)
        )
        if many != one + 100 * (two - one):
            raise RuntimeError(f"a piece has an input of length {expression}, which is not linear")
        return cls(two - one, 2 * one - two)

    def at(self, count: Count) -> Count:
        return self.per_row * count + self.fixed if self.per_row else self.fixed


class Layout(NamedTuple):
    shape: tuple[Length, ...]
    strides: tuple[Length, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def varies(self) -> bool:
        return any(length.per_row for length in self.shape + self.strides)

    def allocate(self, count: Count) -> Tensor:
        shape, strides = ([n.at(count) for n in lengths] for lengths in (self.shape, self.strides))
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)


class Signature:
    def __init__(self, traced: Sequence[Example]) -> None:
        self.inputs = [_describe(value) for value in traced]
        lengths = [n for v in traced for n in (v.shape if isinstance(v, Tensor) else [v])]
        counts = {
            (n.node.hint - length.fixed) // length.per_row
            for n in lengths
            if isinstance(n, torch.SymInt) and (length := Length.of(n)).per_row
        }
        if len(counts) > 1:
            raise RuntimeError(
                "a piece depends on more than one count; an op that takes the spans, the block "
                "tables or the logit rows must split the graph"
            )
        self.traced_count = min(counts, default=None)
        """It tells the tokens from the logit rows. None if no input varies."""
        self.varying = [
            index
            for index, kind in enumerate(self.inputs)
            if isinstance(kind, Layout) and kind.varies
        ]
        self._counted = next(
            (
                (index, axis, length)
                for index, kind in enumerate(self.inputs)
                for axis, length in enumerate(kind.shape if isinstance(kind, Layout) else [kind])
                if length.per_row
            ),
            None,
        )

    def count(self, args: Sequence[Value]) -> int:
        if self._counted is None:
            return 1
        index, axis, (per_row, fixed) = self._counted
        value = args[index]
        return ((value if isinstance(value, int) else value.shape[axis]) - fixed) // per_row

    def examples(self, counts: CompileRange, args: Sequence[Value]) -> list[Example]:
        """For one size, real inputs, with the weights in `args`. For more, fake ones."""
        if counts.is_single_size:
            return [
                arg if isinstance(kind, Layout) and not kind.varies else _make(kind, counts.end)
                for kind, arg in zip(self.inputs, args, strict=True)
            ]
        mode = FakeTensorMode(shape_env=ShapeEnv())
        # The largest count is the hint, so that the compiler picks index types that hold all.
        count: Count = mode.from_tensor(
            torch.empty(counts.end, device="meta"),
            symbolic_context=StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC]),
        ).shape[0]
        assert isinstance(count, torch.SymInt)
        constrain_range(count, min=counts.start, max=counts.end)
        with mode:
            return [_make(kind, count) for kind in self.inputs]


def _describe(value: Example) -> Layout | Length:
    if not isinstance(value, Tensor):
        return Length.of(value)
    shape, strides = (tuple(map(Length.of, lengths)) for lengths in (value.shape, value.stride()))
    return Layout(shape, strides, value.dtype, value.device)


def _make(kind: Layout | Length, count: Count) -> Example:
    return kind.allocate(count) if isinstance(kind, Layout) else kind.at(count)
