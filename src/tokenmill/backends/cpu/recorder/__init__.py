"""`Ops` that reserve weights when a layer is made, and record instructions when it is called."""

from collections.abc import Sequence
from typing import get_args

from tokenmill.backends.cpu.recorder.mixers import MixerOps
from tokenmill.backends.cpu.recorder.rows import RowOps
from tokenmill.backends.ops import Activation


class Recorder(MixerOps, RowOps):
    activations: Sequence[str] = get_args(Activation)
