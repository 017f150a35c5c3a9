"""One value for all that decides the bits of an output, apart from the weights and the request."""

import hashlib
from dataclasses import dataclass

from tokenmill.config.choices import Dtype, LoadFormat, Quantization

REVISION = "0.1.0"
"""The release in which a model's bits last changed, by a kernel, a weight encoding, a cache
layout, a family or a checkpoint reader.

Stored KV entries outlive every release that leaves this alone, and none that changes it.
"""


@dataclass(frozen=True)
class Numerics:
    """The fingerprint takes its description, and stored data its `cache_key`."""

    load_format: LoadFormat = "auto"
    dtype: Dtype = "auto"
    """As the user spelt it, since stored keys do."""
    quantization: Quantization | None = None
    deterministic: bool = False
    compilation_mode: int = 0
    num_ranks: int = 1
    kernels: tuple[str, ...] = ()
    """`Backend.arithmetic` of each worker, by stage and then rank. Empty until they have loaded."""
    library: str = ""
    """What defines the model's layers, with its version, unless tokenmill does."""
    whole_experts: bool = False

    def __str__(self) -> str:
        parts = list(dict.fromkeys(self.kernels))
        if self.library:
            parts.append(f"defined by {self.library}")
        if self.num_ranks > 1:
            parts.append(f"summed over {self.num_ranks} ranks")
        if self.whole_experts:
            parts.append("each with whole experts")
        if self.compilation_mode:
            parts.append(f"compiled in mode {self.compilation_mode}")
        return "; ".join(parts)

    def cache_key(self, weights: str, stage: int, rank: int, block_bytes: int) -> bytes:
        """Names what one worker of a replica computes from the weights with this digest.

        The hashed text is part of the format of KV entries: any change to it makes them all miss.
        """
        options = self.load_format, self.dtype, self.quantization, self.deterministic
        stages, ranks = len(self.kernels) // self.num_ranks, self.num_ranks
        shard = f"Shard(stage={stage}, num_stages={stages}, rank={rank}, num_ranks={ranks})"
        if self.whole_experts:
            shard += " with whole experts"
        # These two instruction sets have the same bits, so they share their entries.
        kernels = tuple(name.replace("i8mm kernels", "neon kernels") for name in self.kernels)
        text = (
            f"({REVISION!r}, {weights!r}, {options!r}, {block_bytes}, {self.compilation_mode}, "
            f"({shard}, {kernels!r})){self.library}"
        )
        return hashlib.sha256(text.encode()).digest()
