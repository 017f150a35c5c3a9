"""The scores of tokens, which stay packed on their way from the sampler to a reader."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple, overload

import numpy as np
from numpy.typing import NDArray


class ListedToken(NamedTuple):
    token_id: int
    logprob: float
    rank: int


class TokenScore(NamedTuple):
    """The model's own distribution at one position, before any sampling setting applies."""

    token_id: int
    logprob: float
    rank: int
    """1 for the likeliest token; equal logits rank by token id."""
    top: tuple[tuple[int, float], ...]
    """(token id, logprob) of the likeliest tokens, best first."""
    listed: tuple[ListedToken, ...] = ()
    """What the request's `listing` asks for, best first."""


class PackedScores(Sequence[TokenScore]):
    """A row of 32-bit words for each position: an id, a logprob and a rank for the token itself,
    and the same for each of the `num_top` likeliest."""

    __slots__ = ("data", "num_top")

    def __init__(self, data: bytes, num_top: int) -> None:
        self.data, self.num_top = data, num_top

    def __len__(self) -> int:
        return len(self.data) // row_bytes(self.num_top)

    def __iter__(self) -> Iterator[TokenScore]:
        ids, logprobs, ranks = self.columns()
        for at in range(0, len(ids), 1 + self.num_top):
            top = slice(at + 1, at + 1 + self.num_top)
            pairs = tuple(zip(ids[top], logprobs[top], strict=True))
            yield TokenScore(ids[at], logprobs[at], ranks[at], pairs)

    @overload
    def __getitem__(self, index: int) -> TokenScore: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[TokenScore]: ...

    def __getitem__(self, index: int | slice) -> TokenScore | Sequence[TokenScore]:
        rows, size = range(len(self))[index], row_bytes(self.num_top)
        if isinstance(rows, int):
            return next(iter(self[rows : rows + 1]))
        data = b"".join([self.data[row * size : (row + 1) * size] for row in rows])
        return PackedScores(data, self.num_top)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def columns(self) -> tuple[list[int], list[float], list[int]]:
        """The ids, logprobs and ranks of all rows."""
        ints, floats = array("i", self.data), array("f", self.data)
        return ints[::3].tolist(), floats[1::3].tolist(), ints[2::3].tolist()


class ScoreBuffer:
    """Gathers one sequence's scores, which are either all packed or all not."""

    __slots__ = ("_num_top", "_packed", "_unpacked")

    def __init__(self) -> None:
        self._packed, self._num_top = bytearray(), 0
        self._unpacked: list[TokenScore] = []

    def __len__(self) -> int:
        return len(self._packed) // row_bytes(self._num_top) + len(self._unpacked)

    def add(self, scores: Sequence[TokenScore]) -> None:
        if type(scores) is PackedScores:
            self._packed += scores.data
            self._num_top = scores.num_top
        else:
            self._unpacked += scores

    def take(self) -> Sequence[TokenScore]:
        packed, unpacked = bytes(self._packed), tuple(self._unpacked)
        self._packed.clear()
        self._unpacked.clear()
        return PackedScores(packed, self._num_top) if packed else unpacked


def row_bytes(num_top: int) -> int:
    return 12 * (1 + num_top)


def pack_rows(
    token_ids: NDArray[np.int32],
    logprobs: NDArray[np.float32],
    ranks: NDArray[np.int32],
    top_ids: NDArray[np.int32],
    top_logprobs: NDArray[np.float32],
) -> bytes:
    """The start of each row is a row of `PackedScores` with fewer of the likeliest tokens."""
    rows, width = top_ids.shape
    words = np.empty((rows, 1 + width, 3), np.int32)
    floats = words.view(np.float32)
    words[:, 0, 0], floats[:, 0, 1], words[:, 0, 2] = token_ids, logprobs, ranks
    words[:, 1:, 0], floats[:, 1:, 1] = top_ids, top_logprobs
    words[:, 1:, 2] = np.arange(1, 1 + width)
    return words.tobytes()
