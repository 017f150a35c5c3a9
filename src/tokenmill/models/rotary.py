"""Rotary frequencies, from the config spellings of Transformers 4 and 5."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import MROPE_POSITIONS, Floats, Input
from tokenmill.backends.ops import MultiAxisRotarySpec, RotarySpec
from tokenmill.checkpoints.settings import Settings

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rotary:
    spec: RotarySpec
    context_length: int
    long_after: int | None = None


def rope_section(config: Settings) -> Settings:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rotary(
    config: Settings, head_dim: int, rope: Settings | None = None, partial: bool = False
) -> Rotary:
    """`partial` tells whether the family can leave some dimensions of a head unrotated."""
    rope = rope or rope_section(config)
    context = config.count("max_position_embeddings")
    inherited = ("rope_theta", "partial_rotary_factor")
    rope = rope.with_defaults(
        {key: config.values[key] for key in inherited if key in config.values}
    )
    if rope.get("rope_type") == "proportional":
        return _proportional(rope, head_dim, context)
    if not partial:
        rope.require("partial_rotary_factor", 1.0)
    rotated = int(head_dim * rope.number("partial_rotary_factor", 1.0))
    if rotated % 2 or not 0 < rotated <= head_dim:
        if rotated == head_dim:
            raise config.refuse("head_dim", "an even number")
        raise rope.refuse("partial_rotary_factor", f"an even part of a head of {head_dim}")
    theta = rope.number("rope_theta", 10_000.0)
    plain = _frequencies(theta, rotated)
    # Phi-3 keeps this at the top of its config, where it wins.
    original = config.count(_ORIGINAL, rope.count(_ORIGINAL, context))
    if nested := [key for key, value in rope.values.items() if isinstance(value, dict)]:
        raise rope.refuse(nested[0], "one set of rotary settings for all layers of this family")
    key = "rope_type" if rope.get("rope_type") else "type"
    scaled: NDArray[np.floating]
    match rope.get(key, "default"):
        case "default":
            scaled = plain
        case "linear":
            scaled = plain / rope.number("factor")
        case "factors":  # GGUF stores the outcome of a scaling rule, not the rule
            scaled = plain / np.array(rope.numbers("factors", len(plain)))
        case "llama3":
            band = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = original * plain / (2 * np.pi)
            scaled = plain * np.interp(turns, band, (1 / rope.number("factor"), 1))
        case "yarn":
            return _yarn(rope, plain, theta, original, context)
        case "longrope":
            return _longrope(rope, plain, original, context)
        case _:
            raise rope.refuse(
                key, "'default', 'linear', 'llama3', 'proportional', 'yarn' or 'longrope'"
            )
    return Rotary(RotarySpec(np.array([scaled], np.float32)), context)


def with_mrope(spec: RotarySpec, rope: Settings, interleaved: bool) -> MultiAxisRotarySpec:
    """Deals the pairs out to a token's time, row and column: in three runs, or in turns."""
    rope.require("mrope_interleaved", interleaved)
    sections, (rows, pairs) = rope.integers("mrope_section", 3), spec.frequencies.shape
    if rows > 1:
        raise rope.error("M-RoPE cannot be combined with longrope")
    if min(sections) < 0 or not (interleaved or sum(sections) == pairs):
        raise rope.refuse("mrope_section", f"whole numbers that sum to {pairs}")
    if interleaved:  # The time gets the turns that the others have no more use for.
        axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)]
    else:
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    return MultiAxisRotarySpec(
        spec.frequencies, spec.magnitude, positions=MROPE_POSITIONS, axes=axes
    )


def axial_rotary(theta: float, head_dim: int, positions: Sequence[Input]) -> MultiAxisRotarySpec:
    """Each of `positions` turns an equal run of the pairs, and every run has the same rates."""
    rates = _frequencies(theta, head_dim // len(positions))
    axes = [axis for axis in range(len(positions)) for _ in rates]
    return MultiAxisRotarySpec(np.tile(rates, (1, len(positions))), positions=positions, axes=axes)


def _frequencies(theta: float, rotated: int) -> Floats:
    exponents = np.arange(0, rotated, 2, dtype=np.float32) / np.float32(rotated)
    return (1 / np.float32(theta) ** exponents).astype(np.float32)


def _proportional(rope: Settings, head_dim: int, context: int) -> Rotary:
    """Pairs span the whole head, but only the fastest of them turn."""
    if head_dim % 2:
        raise rope.refuse("rope_type", f"an even head size for it, not {head_dim}")
    if (share := rope.number("partial_rotary_factor", 1.0)) > 1:
        raise rope.refuse("partial_rotary_factor", "at most 1")
    scaled = _frequencies(rope.number("rope_theta", 10_000.0), head_dim) / rope.number("factor", 1)
    scaled[int(share * head_dim // 2) :] = 0
    return Rotary(RotarySpec(np.array([scaled], np.float32)), context)


def _yarn(rope: Settings, plain: Floats, theta: float, original: int, context: int) -> Rotary:
    """Pairs that turn often within the original context stay, and slow ones are stretched."""
    factor = rope.number("factor", context / original)

    def pair_with(turns: float) -> float:
        return len(plain) * math.log(original / (2 * math.pi * turns)) / math.log(theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if theta == 1:
        raise rope.refuse("rope_theta", "a number other than 1")
    fast, slow = pair_with(rope.number("beta_fast", 32)), pair_with(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(plain) - 1)
    stretched = np.clip((np.arange(len(plain)) - fast) / (slow - fast or 1e-3), 0, 1)
    scaled = plain * (1 - stretched + stretched / factor)
    magnitude = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    spec = RotarySpec(np.array([scaled], np.float32), rope.number("attention_factor", magnitude))
    # Model cards tell users to add yarn to a config, and to leave its length as it is.
    return Rotary(spec, max(context, int(original * factor)))


def _longrope(rope: Settings, plain: Floats, original: int, context: int) -> Rotary:
    for key in ("short_mscale", "long_mscale"):
        rope.require(key, None)
    factors = [rope.numbers(key, len(plain)) for key in ("short_factor", "long_factor")]
    factor = max(rope.number("factor", context / original), 1)
    magnitude = math.sqrt(1 + math.log(factor) / math.log(max(original, 2)))
    frequencies = (plain / np.array(factors)).astype(np.float32)
    spec = RotarySpec(frequencies, rope.number("attention_factor", magnitude))
    return Rotary(spec, context, long_after=original)
