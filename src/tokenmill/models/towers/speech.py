"""Whisper's encoder: two convolutions over a window of mel frames, and then a transformer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokenmill.backends.batch import HIDDEN_STATES, MEDIA_EMBEDDINGS, Array, ForwardBatch, Input
from tokenmill.backends.ops import Ops, Projection, T
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.sections import SpeechConfig
from tokenmill.messages.media import Media
from tokenmill.models.towers.tower import Tower, TowerInputs, TowerLayers
from tokenmill.models.weights import Weights

_TAPS = ("frames_before", "frames_at", "frames_after")
"""For each tap of the second convolution, the three frames that the first one reads there."""
_HAS_BEFORE = Input("has_before", "token", 1)
"""A gate, which is shut where the first tap lies in the second convolution's padding."""
_WIDE_OPEN = 1e4


def convolution(parent: Weights, module: str, outputs: int, inputs: int) -> Projection:
    """As a matmul over the inputs of its three taps, side by side."""
    flat = views.reshaped(
        parent.tensor(f"{module}.weight", outputs, inputs, 3), outputs, 3 * inputs
    )
    order = [3 * channel + tap for tap in range(3) for channel in range(inputs)]
    return Projection(views.permuted_columns(flat, order), parent.bias(module, outputs, True))


@dataclass(frozen=True)
class SpeechTower(Tower):
    """`Media.data` is [frames, mels]. The second convolution's stride makes a row of two frames."""

    speech: SpeechConfig
    first: Projection
    second: Projection
    positions: StoredTensor

    @property
    def inputs(self) -> Sequence[Input]:
        return [*(Input(name, "token", 3 * self.speech.num_mels) for name in _TAPS), _HAS_BEFORE]

    @property
    def widths(self) -> Mapping[str, int]:
        return {MEDIA_EMBEDDINGS: self.positions.shape[1]}

    def inputs_for(self, media: Media) -> TowerInputs:
        rows, mels = self.speech.num_rows, self.speech.num_mels
        padded = np.zeros((2 + self.speech.num_frames + 1, mels), np.float32)
        padded[2 : 2 + len(media.data)] = media.data
        triples = sliding_window_view(padded.ravel(), 3 * mels)[::mels]
        arrays: dict[str, Array] = {
            name: np.ascontiguousarray(triples[tap::2][:rows]) for tap, name in enumerate(_TAPS)
        }
        gates = np.full((rows, 1), _WIDE_OPEN, np.float32)
        gates[0] = -_WIDE_OPEN
        return TowerInputs({**arrays, _HAS_BEFORE.name: gates})

    def build_ends(self, ops: Ops[T]) -> TowerLayers[T]:
        first, second = (ops.linear(each, activation="gelu") for each in (self.first, self.second))
        positions, gate, concat = ops.embedding(self.positions), ops.sigmoid_gate(), ops.concat()

        def embed(batch: ForwardBatch[T]) -> T:
            before, *others = (first(batch.arrays[name], batch.lora_slots) for name in _TAPS)
            taps = concat([gate(before, batch.arrays[_HAS_BEFORE.name]), *others])
            return ops.add(positions(batch.positions), second(taps, batch.lora_slots))

        def finish(states: Mapping[str, T], batch: ForwardBatch[T]) -> Mapping[str, T]:
            return {MEDIA_EMBEDDINGS: ops.gather_rows(states[HIDDEN_STATES], batch.logit_rows)}

        return TowerLayers(embed, finish)
