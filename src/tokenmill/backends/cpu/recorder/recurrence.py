"""The weights of a recurrent layer, laid out for its kernel."""

from collections.abc import Sequence

import numpy as np

from tokenmill.backends.batch import Floats
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.packing import Packer
from tokenmill.backends.ops import RecurrenceSpec
from tokenmill.checkpoints.checkpoint import StoredTensor


def reserve_recurrence(packer: Packer, spec: RecurrenceSpec) -> _native.Recurrence:
    def joined(parts: Sequence[StoredTensor]) -> Floats:
        """With the parts' channels side by side in the last axis, which lies in the lanes."""
        ends = np.cumsum([part.shape[0] for part in parts])
        memory = np.zeros((*parts[0].shape[1:], ends[-1]), np.float32)
        for part, share in zip(parts, np.split(memory.T, ends[:-1]), strict=True):
            packer.floats(part, share)
        return memory

    gain = None
    if spec.norm:
        gain = np.zeros(spec.num_heads * spec.value_dim, np.float32)
        packer.floats(spec.norm.weight, gain.reshape(-1, *spec.norm.weight.shape))
    return _native.Recurrence(
        delta=spec.rule == "delta",
        heads=spec.num_heads,
        key_heads=spec.num_key_heads,
        key_dim=spec.key_dim,
        value_dim=spec.value_dim,
        conv_weight=joined(spec.conv_weights),
        conv_bias=joined(spec.conv_biases) if spec.conv_biases else None,
        log_rate=packer.floats(spec.log_rate),
        step_bias=packer.floats(spec.step_bias),
        least_step=spec.step_range[0],
        most_step=spec.step_range[1],
        skip=packer.floats(spec.skip) if spec.skip else None,
        gain=gain,
        eps=spec.norm.eps if spec.norm else 0.0,
        norm_group=spec.norm_group if spec.norm else spec.value_dim,
    )
