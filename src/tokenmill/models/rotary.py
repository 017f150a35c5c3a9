"""Rotary frequencies, from the config spellings of Transformers 4 and 5."""

from dataclasses import dataclass

import numpy as np

from tokenmill.backends.batch import Floats
from tokenmill.models.settings import Settings


@dataclass(frozen=True)
class Rotary:
    frequencies: Floats
    """Radians per position, for each pair of dimensions."""
    magnitude: float = 1.0


def read_rotary(config: Settings, head_dim: int) -> Rotary:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for settings in (config, rope):
        settings.require("partial_rotary_factor", 1.0)
    if head_dim % 2:
        raise config.refuse("head_dim", "an even number")
    theta = np.float32(rope.number("rope_theta", config.number("rope_theta", 10_000.0)))
    plain = 1 / theta ** (np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim))
    key = "rope_type" if rope.get("rope_type") else "type"
    match rope.get(key, "default"):
        case "default":
            scaled = plain
        case "linear":
            scaled = plain / rope.number("factor")
        case "factors":  # GGUF stores the outcome of a scaling rule, not the rule
            scaled = plain / np.array(rope.numbers("factors", len(plain)))
        case "llama3":
            turns = rope.count("original_max_position_embeddings") * plain / (2 * np.pi)
            band = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            scaled = plain * np.interp(turns, band, (1 / rope.number("factor"), 1))
        case _:
            raise rope.refuse(key, "'default', 'linear' or 'llama3'")
    return Rotary(scaled.astype(np.float32))
