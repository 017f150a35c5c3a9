"""Learns what a definition asks of attention, by running it once on weights that are all zero.

Serving puts the tokens of many requests side by side. That is right only if tokens meet nowhere
but in the attention interface, and take their positions from `position_ids`. The probe checks both.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from tokenmill.backends.ops import AttentionSpec
from tokenmill.backends.torch.transformers.definition import (
    Definition,
    DefinitionError,
    blaming_transformers,
    named_tensors,
    updatable_tensors,
)
from tokenmill.backends.torch.transformers.interface import Call, attention, forward

_PROBE = "tokenmill_probe"
_TOKENS = 13
"""Unlike any count of heads or experts, so that a range of this length is one of positions."""
_DEFAULT_CONTEXT = 2048
_LONGEST_MASK = 1 << 20
_LAYER_TYPES = {"full_attention", "sliding_attention", "moe", "mlp"}
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal", "position_ids"}
"""The mask decides what a token sees, as it does in Transformers' eager attention."""

_MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""(batch, head, query position, key position) to whether the query sees the key."""


@dataclass(frozen=True)
class Outline:
    attention: Sequence[AttentionSpec]
    """For each call of the interface, in order. Heads are as wide as the wider of key and value."""
    sinks: Sequence[str | None]
    """For each of those calls, the name of the parameter that holds its attention sinks."""
    vocab_size: int
    context_length: int
    parameters: Mapping[str, tuple[int, ...]]
    """Their shapes. A tied one has one name."""
    updatable: Mapping[str, tuple[int, ...]]
    """The same, and the buffers that a checkpoint holds."""
    aliases: Mapping[str, str]
    """From the other names of tied parameters."""


def probe(definition: Definition) -> Outline:
    """Raises `DefinitionError` for a model that paged attention cannot serve."""
    # These two come first, since some other kinds of layer download kernels when they are built.
    with blaming_transformers("reading its config"):
        if not definition.kind._can_set_attn_implementation():
            raise DefinitionError("it does not use Transformers' attention interface")
        config = definition.config().get_text_config(decoder=True)
        if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
            raise DefinitionError(f"it has layers of the type {min(others)!r}")
        context_length = _context_length(config)
    network = definition.skeleton(_PROBE)
    parameters = {name: tuple(tensor.shape) for name, tensor in network.named_parameters()}
    updatable = {name: tuple(tensor.shape) for name, tensor in updatable_tensors(network).items()}
    firsts = {id(tensor): name for name, tensor in network.named_parameters()}
    every = network.named_parameters(remove_duplicate=False)
    aliases = {name: firsts[id(tensor)] for name, tensor in every if name not in parameters}
    with blaming_transformers("a trial step"), torch.inference_mode():
        _fill_with_zeros(network)
        embedding = network.get_input_embeddings()
        calls, logits = _trace(network)
        specs = [_describe(call, context_length) for call in calls]
        sinks = [_find_sinks(call, network) for call in calls]
        if logits.isfinite().all():  # Otherwise, only the check after loading can tell.
            _check_tokens_apart(network, embedding)
    rows = getattr(embedding, "num_embeddings", logits.shape[1])
    vocab_size = min(logits.shape[1], rows)
    return Outline(specs, sinks, vocab_size, context_length, parameters, updatable, aliases)


def _context_length(config: PreTrainedConfig) -> int:
    """Beyond the original length, LongRoPE's angles would depend on the longest of a batch."""
    keys = "max_position_embeddings", "max_seq_len", "max_target_positions"
    length = next(filter(None, (getattr(config, key, None) for key in keys)), _DEFAULT_CONTEXT)
    rope = getattr(config, "rope_parameters", None) or {}
    for section in (rope, *rope.values()):
        if isinstance(section, dict) and (
            section.get("rope_type") == "longrope" or section.get("long_mscale")
        ):
            length = min(length, section["original_max_position_embeddings"])
    return int(length)


def _fill_with_zeros(network: nn.Module) -> None:
    """All parameters share pages that are never written, and so take no memory."""
    zeros = torch.from_numpy(np.zeros(max(p.numel() for p in network.parameters()), np.float32))
    for module in network.modules():
        for name, old in named_tensors(module):
            if isinstance(old, nn.Parameter):
                new = zeros[: old.numel()].view(old.shape).to(old.dtype)
                setattr(module, name, nn.Parameter(new, requires_grad=False))
            else:
                value = float(old.is_floating_point())  # It may be a divisor, or else an index.
                setattr(module, name, torch.full_like(old, value, device="cpu"))


def _trace(network: nn.Module) -> tuple[list[Call], Tensor]:
    """A step in which attention gives each token its own value. It omits the first logit row."""
    calls: list[Call] = []

    def attend(call: Call) -> Tensor:
        if {call.query.shape[0], call.key.shape[0]} != {1} or call.key.shape[2] != _TOKENS:
            raise DefinitionError("its attention is not over one key for each token")
        calls.append(call)
        repeats = call.query.shape[1] // call.value.shape[1]
        return call.value.repeat_interleave(repeats, dim=1).transpose(1, 2).contiguous()

    positions, counting = torch.arange(_TOKENS), _NoticesCounting()
    with counting:
        logits = forward(network, attend, positions, positions, positions[1:])
    if not calls:
        raise DefinitionError("none of its layers uses Transformers' attention interface")
    if counting.has_counted:
        raise DefinitionError("it counts positions itself, rather than read position_ids")
    if len(logits) != _TOKENS - 1:
        raise DefinitionError("it does not take logits_to_keep")
    return calls, logits


class _NoticesCounting(TorchFunctionMode):
    has_counted = False

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        if function is torch.arange and isinstance(result, Tensor) and len(result) == _TOKENS:
            self.has_counted = True
        return result


def _check_tokens_apart(network: nn.Module, embedding: nn.Module) -> None:
    """The first and last tokens get NaN, which survives zero weights. No other may catch it."""

    def poison(module: nn.Module, inputs: object, rows: Tensor) -> Tensor:
        return rows.index_fill(-2, torch.tensor([0, _TOKENS - 1]), torch.nan)

    def inspect(name: str, module: nn.Module, inputs: object, output: object) -> None:
        for rows in _token_rows(output):
            if rows[1:-1].isnan().any():
                raise DefinitionError(
                    f"{name or 'it'} ({type(module).__name__}) mixes tokens outside the attention "
                    "interface, as recurrent and convolutional layers do"
                )

    embedding.register_forward_hook(poison)
    for name, module in network.named_modules():
        if any(module.children()):
            module.register_forward_hook(functools.partial(inspect, name))
    _trace(network)


def _token_rows(output: object) -> Iterator[Tensor]:
    if isinstance(output, Tensor) and output.shape[:2] == (1, _TOKENS):
        yield output[0]
    elif isinstance(output, tuple | Mapping):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _token_rows(part)


def _describe(call: Call, context_length: int) -> AttentionSpec:
    layer, options = type(call.module).__name__, call.options
    for name, value in options.items():
        is_off = value is None or (isinstance(value, int | float) and not value)
        if name not in _UNDERSTOOD and not is_off:
            raise DefinitionError(f"{layer} passes {name}, which paged attention does not take")
    _, heads, _, dim = call.query.shape
    scale, cap = options.get("scaling"), options.get("softcap")
    if not isinstance(scale, int | float | None) or not isinstance(cap, int | float | None):
        raise DefinitionError(f"{layer} scales its scores by a tensor")
    return AttentionSpec(
        heads,
        call.key.shape[1],
        max(dim, call.value.shape[3]),
        float(dim**-0.5 if scale is None else scale),
        _window(layer, call.mask, context_length),
        float(cap) if cap else None,
    )


def _find_sinks(call: Call, network: nn.Module) -> str | None:
    if (sinks := call.options.get("s_aux")) is None:
        return None
    for name, parameter in network.named_parameters():
        if parameter is sinks and parameter.shape == call.query.shape[1:2]:
            return name
    raise DefinitionError(f"the sinks of {type(call.module).__name__} are not one weight a head")


class _Mask(Tensor):
    """Remembers its rule. Whatever is computed from it is a tensor that does not."""

    rule: _MaskFunction
    window: int | None


def _make_mask(
    mask_function: _MaskFunction, local_size: int | None = None, **others: object
) -> _Mask:
    mask = torch.zeros(1, 1, _TOKENS, _TOKENS).as_subclass(_Mask)
    mask.rule, mask.window = mask_function, local_size
    return mask


def _window(layer: str, mask: object, context_length: int) -> int | None:
    if not isinstance(mask, _Mask) or not hasattr(mask, "rule") or mask.any():
        raise DefinitionError(f"{layer} has an attention mask of its own, or none")
    try:
        is_ours = _follows_our_rule(mask, min(context_length, _LONGEST_MASK))
    except IndexError:  # A multimodal rule looks up which of the probe's tokens are an image's.
        is_ours = _follows_our_rule(mask, _TOKENS)
    if not is_ours:
        raise DefinitionError(f"the mask of {layer} is neither causal nor a sliding window")
    return mask.window


def _follows_our_rule(mask: _Mask, length: int) -> bool:
    """For queries at the start, around the window's edge and at the end."""
    reach = min(mask.window or length, length)
    edges = torch.tensor([0, 1, reach - 1, reach, reach + 1, 2 * reach, length - 1])
    queries, keys, zero = edges.clamp(max=length - 1)[:, None], torch.arange(length), edges[0]
    ours = (keys <= queries) & (keys > queries - reach)
    return bool((mask.rule(zero, zero, queries, keys[None]) == ours).all())


AttentionInterface.register(_PROBE, attention)
AttentionMaskInterface.register(_PROBE, _make_mask)
