"""`cpu_offload_gb`: which layers' experts stay in host memory."""

import bisect
import dataclasses
import itertools
import logging
from collections.abc import Sequence

from tokenmill.backends.backend import DevicePolicy
from tokenmill.backends.ops import MixtureSpec
from tokenmill.checkpoints import StoredTensor
from tokenmill.config.machine import Machine
from tokenmill.config.sections import BackendConfig
from tokenmill.errors import ConfigError
from tokenmill.models.weights import find_all
from tokenmill.worker.memory import in_words, weight_bytes

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Offload:
    routers: frozenset[str] = frozenset()
    """For `BackendConfig.offloaded_routers`."""
    tensors: frozenset[str] = frozenset()
    """The names of all that stay on the host."""
    movable: float = 0
    """The bytes of the experts that are left on the device."""


def plan_offload(
    asked: int, mixtures: Sequence[MixtureSpec], config: BackendConfig, policy: DevicePolicy
) -> Offload:
    """Takes whole layers, from the first on, until `asked` bytes have left the device."""
    layers = [list(find_all(StoredTensor, mixture)) for mixture in mixtures]
    sizes = (weight_bytes(layer, config, policy) for layer in layers)
    totals = list(itertools.accumulate(sizes, initial=0.0))
    count = min(bisect.bisect_left(totals, asked), len(layers))
    size = totals[count]
    if size > (free := Machine().available_memory()):
        raise ConfigError(
            f"cpu_offload_gb would keep {in_words(size)} of experts in host memory, but only "
            f"{in_words(free)} is free; lower it, or use quantization"
        )
    if count:
        logger.info(
            "The experts of %d of %d layers (%s) run on the CPU", count, len(layers), in_words(size)
        )
    return Offload(
        frozenset(mixture.router.weight.name for mixture in mixtures[:count]),
        frozenset(tensor.name for layer in layers[:count] for tensor in layer),
        totals[-1] - size,
    )
