"""Qwen's vision transformer, which takes an image of any size. A square of patches is a token."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tokenmill.backends.batch import (
    HIDDEN_STATES,
    MEDIA_EMBEDDINGS,
    Array,
    Floats,
    ForwardBatch,
    Input,
    Ints,
)
from tokenmill.backends.ops import MlpSpec, NormSpec, Ops, Projection, Sight, T
from tokenmill.messages.media import Media
from tokenmill.models.blocks import BlockBuilder, Layer, SequentialBlock, Stream
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.parts import Step
from tokenmill.models.towers.pixels import patch_places
from tokenmill.models.towers.smart_resize import SmartResizer
from tokenmill.models.towers.tower import Tower, TowerInputs, TowerLayers

PATCH_PLACES = Input("patch_rows", "token"), Input("patch_columns", "token")
_WINDOWS = Input("window_begins", "token"), Input("window_ends", "token")
WITHIN_WINDOW = Sight(*_WINDOWS)

_PIXELS = "pixels"
_POSITION_SHARES = "position_shares"


@dataclass(frozen=True)
class TappedBlock(SequentialBlock):
    """A block of the tower whose output a merger reads too."""

    name: str = ""

    @property
    def writes(self) -> Collection[str]:
        return (self.name,)

    def build(self, builder: BlockBuilder[T]) -> Layer[T]:
        block = super().build(builder)

        def layer(stream: Stream[T], step: Step[T]) -> Stream[T]:
            stream = block(stream, step)
            assert stream.update is not None
            step.carried[self.name] = builder.ops.add(stream.update, stream.residual)
            return stream

        return layer


@dataclass(frozen=True)
class DeepStackBlock(SequentialBlock):
    """A block of the text model that adds one of the tower's further outputs to its own."""

    name: str = ""

    @property
    def reads(self) -> Mapping[str, int]:
        return {self.name: self.mixer_norm.weight.shape[0]}

    def build(self, builder: BlockBuilder[T]) -> Layer[T]:
        block = super().build(builder)

        def layer(stream: Stream[T], step: Step[T]) -> Stream[T]:
            stream, features = block(stream, step), step.carried[self.name]
            if builder.select is not None:
                features = builder.select(features, step.batch)
            return Stream(builder.ops.add(features, stream.residual), stream.update)

        return layer


@dataclass(frozen=True)
class Merger:
    """From a token's patches, side by side, to one of the tower's outputs."""

    name: str
    """Of that output and, unless that is `MEDIA_EMBEDDINGS`, of the `TappedBlock` that it reads."""
    norm: NormSpec | None
    mlp: MlpSpec

    def build(self, ops: Ops[T], count: int) -> Callable[[Mapping[str, T], ForwardBatch[T]], T]:
        source = HIDDEN_STATES if self.name == MEDIA_EMBEDDINGS else self.name
        norm, mlp = ops.norm(self.norm) if self.norm else None, Mlp(self.mlp).build(ops)

        def layer(states: Mapping[str, T], batch: ForwardBatch[T]) -> T:
            x = ops.merge_rows(states[source], batch.logit_rows, count, "concat")
            return mlp(x if norm is None else norm(x), batch.logit_slots)

        return layer


@dataclass(frozen=True)
class QwenTower(Tower):
    resizer: SmartResizer
    patches: Projection
    positions: Projection | None
    """A square table of learned positions, transposed. Each patch takes a weighted sum of them."""
    window: int | None
    """The side of the squares that most blocks attend within, in tokens."""
    mergers: Sequence[Merger]

    overflows_float16: ClassVar[bool] = True

    @property
    def inputs(self) -> Sequence[Input]:
        return [Input(name, "token", part.weight.shape[1]) for name, part in self._embeddings]

    @property
    def widths(self) -> Mapping[str, int]:
        return {merger.name: merger.mlp.down.weight.shape[0] for merger in self.mergers}

    def inputs_for(self, media: Media) -> TowerInputs:
        size, merge = self.resizer.patch_size, self.resizer.merge
        height, width = (tokens * merge for tokens in media.grid)
        rows, columns = patch_places(height, width, merge)
        arrays: dict[str, Array] = {PATCH_PLACES[0].name: rows, PATCH_PLACES[1].name: columns}
        arrays[_PIXELS] = self.resizer.pixels.patches(media.data, size, merge)
        if self.positions:
            side = round(self.positions.weight.shape[1] ** 0.5)
            down, across = _shares(height, side)[rows], _shares(width, side)[columns]
            arrays[_POSITION_SHARES] = (down[:, :, None] * across[:, None]).reshape(len(rows), -1)
        if self.window is None:
            return TowerInputs(arrays)
        side = self.window * merge
        return _by_window(arrays, rows // side * width + columns // side, merge**2)

    def build_ends(self, ops: Ops[T]) -> TowerLayers[T]:
        embeddings = [(name, ops.linear(part)) for name, part in self._embeddings]
        mergers = {each.name: each.build(ops, self.resizer.merge**2) for each in self.mergers}

        def embed(batch: ForwardBatch[T]) -> T:
            x, *rest = (layer(batch.arrays[name], batch.lora_slots) for name, layer in embeddings)
            return ops.add(rest[0], x) if rest else x

        def finish(states: Mapping[str, T], batch: ForwardBatch[T]) -> Mapping[str, T]:
            return {name: merge(states, batch) for name, merge in mergers.items()}

        return TowerLayers(embed, finish)

    @property
    def _embeddings(self) -> list[tuple[str, Projection]]:
        """The first block's input is the sum of these projections, each of its own input."""
        both = (_PIXELS, self.patches), (_POSITION_SHARES, self.positions)
        return [(name, part) for name, part in both if part]


def _shares(count: int, side: int) -> Floats:
    """[count, side]. Interpolates linearly between `side` points, from the first to the last."""
    distances = np.linspace(0, side - 1, count)[:, None] - np.arange(side)
    return np.asarray(np.maximum(1 - np.abs(distances), 0), np.float32)


def _by_window(arrays: Mapping[str, Array], windows: Ints, per_token: int) -> TowerInputs:
    """Sorts the patches by the number of their window, which makes each window a range."""
    order = np.argsort(windows, kind="stable")
    arranged, numbers = {name: array[order] for name, array in arrays.items()}, windows[order]
    begins, ends = np.searchsorted(numbers, numbers), np.searchsorted(numbers, numbers, "right")
    for given, bounds in zip(_WINDOWS, (begins, ends), strict=True):
        arranged[given.name] = bounds.astype(np.int32)
    return TowerInputs(arranged, np.argsort(order[::per_token]).astype(np.int32))
