"""Compares a loaded network, run in chunks over the paged cache, with its own eager forward pass.

This catches what the probe cannot see, such as embeddings of n-grams, or an eager attention that
does more than the interface was told.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tokenmill.backends.batch import NONE, ForwardBatch
from tokenmill.backends.ops import CacheSpec, Program
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.torch.transformers.definition import DefinitionError

_CUTS = (0, 3, 4, 6)
"""Two texts are computed side by side, in these chunks. Each fits in one block."""
_BOUNDS = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
"""On the median token's relative error, since rounding may send a few tokens to other experts."""


class SelfCheck:
    """Make it while the network has its eager attention."""

    def __init__(self, network: nn.Module, vocab_size: int, device: torch.device) -> None:
        # The two ends of a vocabulary hold its special tokens.
        ids = torch.linspace(0.1 * vocab_size, 0.6 * vocab_size, 2 * _CUTS[-1])
        self._ids = ids.long().view(2, -1).to(device)
        self._expected: Tensor = network(input_ids=self._ids, use_cache=False).logits
        self._expected = self._expected[..., :vocab_size]

    def compare(self, program: Program[Tensor], ops: TorchOps, caches: Sequence[CacheSpec]) -> None:
        ops.allocate_caches(caches, 2 * ops.num_groups)
        chunks = [
            program.forward(self._batch(start, stop, ops))["logits"].view(2, stop - start, -1)
            for start, stop in itertools.pairwise(_CUTS)
        ]
        expected, actual = self._expected.float(), torch.cat(chunks, dim=1).float()
        if not expected.isfinite().all():
            raise DefinitionError(f"its logits are not finite in {ops.dtype}; try another dtype")
        errors = (actual - expected).std(dim=-1) / expected.std(dim=-1).clamp(min=1e-20)
        if not (error := float(errors.median())) <= _BOUNDS[ops.dtype]:
            hint = "" if ops.dtype == torch.float32 else "; dtype='float32' rules out rounding"
            raise DefinitionError(
                f"in chunks over paged attention, its logits differ by {error:.1%} from those of "
                f"its own forward pass{hint}"
            )

    def _batch(self, start: int, stop: int, ops: TorchOps) -> ForwardBatch[Tensor]:
        def ints(*values: int) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=ops.device)

        count = 2 * (stop - start)
        return ForwardBatch(
            token_ids=self._ids[:, start:stop].flatten().int(),
            positions=ints(*range(start, stop)).repeat(2),
            token_types=ints(0).repeat(count),
            lora_slots=ints(NONE).repeat(count),
            span_offsets=ints(0, count // 2, count),
            span_tables=ints(0, 1),
            block_tables=ints(*range(2 * ops.num_groups)).view(-1, 2, 1),
            logit_rows=ints(*range(count)),
            logit_slots=ints(NONE).repeat(count),
        )
