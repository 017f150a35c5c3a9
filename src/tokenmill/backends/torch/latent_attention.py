"""The definition of `LatentAttentionSpec`, in its absorbed form."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.backends.torch.attention import contexts, rotate
from tokenmill.backends.torch.cache import head_dim_of
from tokenmill.backends.torch.opaque import opaque


class HeadMatrices(NamedTuple):
    """A projection for each head, in the type of the activations."""

    weights: Tensor
    """[heads, outputs, inputs]"""
    down: Tensor | None = None
    """[adapter slots, heads, rank, inputs]"""
    up: Tensor | None = None
    """[adapter slots, heads, rank, outputs]"""


@opaque("multiply_heads", mutates=("out",))
def multiply_heads(
    out: Tensor, x: Tensor, slots: Tensor, weights: Tensor, down: Tensor | None, up: Tensor | None
) -> None:
    """Each head reads the start of its part of a row of `x`."""
    heads, _, inputs = weights.shape
    parts = x.view(x.shape[0], heads, x.shape[1] // heads)[..., :inputs]
    y = torch.einsum("thi,hoi->tho", parts, weights)
    if down is not None and up is not None:
        is_own = torch.arange(len(down), device=x.device) == slots[:, None]
        low = torch.where(is_own[..., None, None], torch.einsum("thi,shri->tshr", parts, down), 0)
        y = y + torch.einsum("tshr,shro->tho", low, up)
    out.copy_(y.flatten(1))


@opaque("attend_latents", mutates=("mixed", "cache"), splits=True)
def attend_latents(
    mixed: Tensor,
    cache: Tensor,
    queries: Tensor,
    latents: Tensor,
    angles: Tensor,
    gain: Tensor,
    eps: float,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    group: int,
    scale: float,
    invariant: bool,
) -> None:
    """Replaces the absorbed queries in `mixed` with each head's weighted sum of latents.

    A token's latent, and then its rotary key, run through the room of its keys and then through
    that of its values. Only a device's own kernel can be `invariant`.
    """
    tokens, dim, rotary_dim, half = len(mixed), len(gain), angles.shape[1], head_dim_of(cache)
    absorbed = mixed.view(tokens, -1, dim)
    rotary = rotate(queries.view(*absorbed.shape[:2], -1)[..., -rotary_dim:], angles)
    whole = torch.cat([absorbed, rotary], dim=-1).float()
    latent, key = latents[:, None].float().tensor_split([dim], dim=-1)
    latent = latent * torch.rsqrt(latent.square().mean(dim=-1, keepdim=True) + eps) * gain
    unused = latent.new_zeros((tokens, 1, 2 * half - dim - rotary_dim))
    first, second = torch.cat([latent, rotate(key, angles), unused], dim=-1).chunk(2, dim=-1)
    tables = block_tables[group][span_tables]
    for span, *halves, visible in contexts(
        cache, first, second, positions, span_offsets, tables, None, True, latent_dim=dim
    ):
        keys = torch.cat(halves, dim=-1)[:, 0, : dim + rotary_dim].float()
        scores = (whole[span] @ keys.T * scale).masked_fill(~visible[:, None], -torch.inf)
        absorbed[span] = scores.softmax(dim=-1) @ keys[:, :dim]
