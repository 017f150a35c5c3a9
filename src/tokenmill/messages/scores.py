"""The scores of tokens, which stay packed on their way from the sampler to a reader."""

import functools
import struct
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
    """A row of 32-bit words for each position: the token's rank, then an id and a logprob for the
    token itself and for each of the `num_top` likeliest."""

    __slots__ = ("data", "num_top")

    def __init__(self, data: bytes, num_top: int) -> None:
        self.data, self.num_top = data, num_top

    def __len__(self) -> int:
        return len(self.data) // row_bytes(self.num_top)

    def __iter__(self) -> Iterator[TokenScore]:
        for rank, token_id, logprob, *top in row_format(self.num_top).iter_unpack(self.data):
            yield TokenScore(token_id, logprob, rank, tuple(zip(top[::2], top[1::2], strict=True)))

    @overload
    def __getitem__(self, index: int) -> TokenScore: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[TokenScore]: ...

    def __getitem__(self, index: int | slice) -> TokenScore | Sequence[TokenScore]:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __hash__(self) -> int:
        return hash(tuple(self))


def row_bytes(num_top: int) -> int:
    return 12 + 8 * num_top


@functools.lru_cache(32)
def row_format(num_top: int) -> struct.Struct:
    return struct.Struct("=i" + "if" * (1 + num_top))


def pack_rows(
    token_ids: NDArray[np.int32],
    logprobs: NDArray[np.float32],
    ranks: NDArray[np.int32],
    top_ids: NDArray[np.int32],
    top_logprobs: NDArray[np.float32],
) -> bytes:
    """The start of each row is a row of `PackedScores` with fewer of the likeliest tokens."""
    words = np.empty((len(token_ids), 3 + 2 * top_ids.shape[1]), np.int32)
    floats = words.view(np.float32)
    words[:, 0], words[:, 1], words[:, 3::2] = ranks, token_ids, top_ids
    floats[:, 2], floats[:, 4::2] = logprobs, top_logprobs
    return words.tobytes()
