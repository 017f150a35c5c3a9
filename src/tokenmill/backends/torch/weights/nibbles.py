"""The order of 4-bit codes that a GPU's tensor cores want. It takes the same room as pairs.

A row is cut into blocks of 64 columns, of 16 words of 16 bits each. Nibble `i` of word `j` is
column `16 * i + j`. A tensor core takes 16 columns at a time, so the thread that holds a word for
one step needs the same word's other nibbles in the next three, and no code moves between threads.
"""

import torch
from torch import Tensor

BLOCK = 64


def repack(pairs: Tensor) -> Tensor:
    """From uint8 pairs, the even column's in the low half, to int16 words."""
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1)
    blocks = codes.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1] // BLOCK, 2, 2, 16)
    halves = blocks[..., 0, :] | blocks[..., 1, :] << 4
    return halves.transpose(-1, -2).reshape(pairs.shape).view(torch.int16)


def unpack(words: Tensor) -> Tensor:
    """The nibbles, as int16, in the order of the columns."""
    blocks = words.reshape(*words.shape[:-1], words.shape[-1] // 16, 16)
    return torch.cat([blocks >> shift & 15 for shift in (0, 4, 8, 12)], dim=-1).flatten(-2)
