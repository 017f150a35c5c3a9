"""A batch as the device takes it: of a fixed shape, and with only the block tables in use."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.batch import ROW_INPUTS, Array, ForwardBatch, Input, Ints, Shape
from tokenmill.config.sections import BLOCK_SIZE, StepLimits


def decoding_shape(tokens: int, limits: StepLimits) -> Shape:
    """Holds any step of up to this many spans of one token."""
    return Shape(tokens, tokens, min(tokens, limits.max_logit_rows))


def mixed_shape(tokens: int, limits: StepLimits) -> Shape:
    """Holds any other step of up to this many tokens.

    It has fewer spans than tokens, which is how the attention kernel tells the two kinds apart.
    """
    spans = max(min(tokens - 1, limits.max_num_seqs), 1)
    return Shape(tokens, spans, min(tokens, limits.max_logit_rows))


class Packing:
    """Turns a program's batch into a few arrays, and those back into a batch on the device.

    The first array has a row for each integer input, token ids first, and a last row for the span
    offsets. The second has a block table for each span. The float inputs follow.
    """

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._ints = [given for given in (*ROW_INPUTS, *inputs) if not given.width]
        self.floats = [given for given in inputs if given.width]

    def blank_ints(self, shape: Shape) -> Ints:
        """All padding: tokens in no span, which reach neither the cache nor an adapter."""
        paddings = np.array([*(given.padding for given in self._ints), 0], np.int32)
        return paddings[:, None].repeat(max(shape) // 4 * 4 + 4, axis=1)  # rows align to 16 bytes

    def pack(self, batch: ForwardBatch[Array], shape: Shape) -> list[Array]:
        ints, spans = self.blank_ints(shape), len(batch.span_tables)
        arrays = {**batch.arrays, "span_tables": np.arange(spans, dtype=np.int32)}
        for row, given in zip(ints, self._ints, strict=False):
            row[: len(arrays[given.name])] = arrays[given.name]
        ints[-1, :spans] = batch.span_offsets[:-1]
        ints[-1, spans:] = len(batch.token_ids)
        columns = int(batch.positions.max(initial=0)) // BLOCK_SIZE + 1
        tables = batch.block_tables[:, np.asarray(batch.span_tables, np.int32), :columns]
        return [ints, tables, *(arrays[given.name] for given in self.floats)]

    def view(self, tensors: Sequence[Tensor], shape: Shape) -> ForwardBatch[Tensor]:
        ints, tables, *floats = tensors
        *rows, offsets = ints.unbind()
        pairs = zip((*self._ints, *self.floats), (*rows, *floats), strict=True)
        arrays = {given.name: tensor[: shape.along(given.axis)] for given, tensor in pairs}
        return ForwardBatch(span_offsets=offsets[: shape.spans + 1], block_tables=tables, **arrays)


class FixedInputs:
    """A program's inputs at addresses that never change. They start as padding."""

    def __init__(
        self, inputs: Sequence[Input], shapes: Sequence[Shape], limits: StepLimits, like: Tensor
    ) -> None:
        """`like` has the type and the device of the float inputs."""
        self._packing = packing = Packing(inputs)
        most = Shape(*map(max, zip(*shapes, strict=True)))
        ints = torch.from_numpy(packing.blank_ints(most)).to(like.device)
        tables = ints.new_zeros(limits.num_groups, limits.max_num_seqs, limits.table_width)
        floats = [like.new_zeros(most.along(given.axis), given.width) for given in packing.floats]
        self._tensors = [ints, tables, *floats]

    def view(self, shape: Shape) -> ForwardBatch[Tensor]:
        return self._packing.view(self._tensors, shape)

    def fill(self, tensors: Sequence[Tensor]) -> None:
        """`tensors` are what `Packing.pack` made."""
        for fixed, tensor in zip(self._tensors, tensors, strict=True):
            fixed[tuple(map(slice, tensor.shape))].copy_(tensor)
