"""Reads a Mamba-2 layer, which all families name alike, from Transformers' files and from GGUF."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.backends.ops import RecurrenceSpec
from tokenmill.checkpoints import views
from tokenmill.checkpoints.gguf import ssm
from tokenmill.checkpoints.gguf.architecture import Undo
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import Json
from tokenmill.models.mixers.recurrence import Recurrence, read_taps
from tokenmill.models.weights import Weights, split

GGUF_UNDO: Mapping[str, Undo] = {
    "ssm_conv1d.weight": ssm.conv_weight,
    "ssm_a": ssm.log_rate,
    "ssm_d": ssm.flattened,
    "ssm_norm.weight": ssm.flattened,
}


def gguf_block(module: str) -> Mapping[str, str]:
    """The names of a Mamba-2 layer that a block calls `module`."""
    return {**ssm.names(module), "ssm_in": f"{module}.in_proj", "ssm_d": f"{module}.D"}


@dataclass(frozen=True, kw_only=True)
class Mamba:
    """What a config says of its Mamba-2 layers."""

    width: int
    heads: int
    head_dim: int
    groups: int
    """Heads of one group share their B and C, and their norm's mean."""
    state_size: int
    taps: int
    has_conv_bias: bool
    has_linear_biases: bool
    eps: float
    step_range: tuple[float, float]

    def read(self, mixer: Weights) -> Recurrence:
        inner, keys, heads = self.heads * self.head_dim, self.groups * self.state_size, self.heads
        channels = inner, keys, keys  # x, B and C, which are the values, the keys and the queries
        bias, outputs = self.has_linear_biases, inner + sum(channels) + heads
        gates, *convolved, steps = split(
            mixer.linear("in_proj", outputs, self.width, bias), inner, *channels, heads
        )
        conv_bias = mixer.bias("conv1d", sum(channels), self.has_conv_bias)
        spec = RecurrenceSpec(
            "mamba",
            heads,
            self.groups,
            self.state_size,
            self.head_dim,
            conv_weights=read_taps(mixer, self.taps, *channels)[::-1],
            conv_biases=views.split_rows(conv_bias, *channels)[::-1] if conv_bias else (),
            log_rate=mixer.tensor("A_log", heads),
            step_bias=mixer.tensor("dt_bias", heads),
            norm=mixer.rms_norm("norm", inner, self.eps),
            norm_group=inner // self.groups,
            skip=mixer.tensor("D", heads),
            step_range=self.step_range,
        )
        output = mixer.linear("out_proj", self.width, inner, bias)
        return Recurrence([*convolved[::-1], gates, steps], spec, output)


def read_step_range(config: Settings, key: str = "time_step_limit") -> tuple[float, float]:
    def bound(value: Json) -> float:
        # JSON has no infinity. Transformers 5 writes this object, and other tools a null.
        if value is None or value == {"__float__": "Infinity"}:
            return math.inf
        if isinstance(value, float):
            return value
        return float(value) if type(value) is int and value < 2**63 else math.nan

    match config.get(key, [0.0, None]):
        case [low, high] if 0 <= bound(low) < bound(high):
            return bound(low), bound(high)
    raise config.refuse(key, "a least step of 0 or more, and then a larger one")
