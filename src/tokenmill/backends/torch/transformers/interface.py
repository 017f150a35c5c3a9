"""Our entry in Transformers' attention interface, and the forward pass that reaches it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION = "tokenmill"
"""The implementation's name. No mask function has it, so Transformers makes no masks."""


class Call(NamedTuple):
    """What a layer hands to the interface. Tensors are [1, heads, tokens, dim]."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: object
    options: Mapping[str, object]


Attend = Callable[[Call], Tensor]
"""Returns [1, tokens, heads, the values' dim]."""

_attend: ContextVar[Attend] = ContextVar("attend")
"""Not every definition passes keyword arguments down to its attention layers."""


def forward(
    network: nn.Module, attend: Attend, token_ids: Tensor, positions: Tensor, logit_rows: Tensor
) -> Tensor:
    """All tokens go in as one sequence without a cache. Only `attend` knows the spans."""
    previous = _attend.set(attend)
    try:
        logits: Tensor = network(
            input_ids=token_ids.long()[None],
            position_ids=positions.long()[None],
            logits_to_keep=logit_rows.long(),
            use_cache=False,
        ).logits[0]
    finally:
        _attend.reset(previous)
    return logits


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    **options: object,
) -> tuple[Tensor, None]:
    return _attend.get()(Call(module, query, key, value, attention_mask, options)), None


AttentionInterface.register(ATTENTION, attention)
