"""Sampling on the device. `backends/torch/sampler.py` is its definition."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.batch import Ints, SamplerOutput, SamplingBatch
from tokenmill.backends.torch.cuda.kernels.draws import draw, score
from tokenmill.backends.torch.cuda.kernels.logits import (
    copy_masked,
    edit,
    find_floors,
    prefer_timestamps,
)
from tokenmill.backends.torch.sampler import finite, scale
from tokenmill.config.choices import LogprobsMode


def arrays_to_upload(
    sampling: SamplingBatch, mode: LogprobsMode = "raw_logprobs"
) -> list[NDArray[np.generic]]:
    """The fields of `sampling`, then a floor for each row that cuts nothing.

    `top_k=1` is drawn as greedy, so processed scores get the temperatures again, as they are.
    """
    temperatures = np.where(sampling.top_ks == 1, np.float32(0), sampling.temperatures)
    floors = np.full(len(temperatures), -np.inf, np.float32)
    scaling = [sampling.temperatures] if "processed" in mode else []
    return [*sampling._replace(temperatures=temperatures), floors, *scaling]


def sample(
    logits: Tensor,
    sampling: SamplingBatch,
    uploaded: Sequence[Tensor],
    mode: LogprobsMode = "raw_logprobs",
    penalize: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """Start the kernels that some row needs. `as_sampler_output` reads the result."""
    targets, num_top, noise_keys, temperatures, min_ps, top_ks, top_ps = uploaded[:7]
    edit_offsets, edit_tokens, edit_values, mask_rows, masks = uploaded[7:12]
    first_timestamps, floors = uploaded[12:14]
    most_top = int(sampling.num_top.max(initial=-1))
    results = logits.new_zeros(len(logits), 3 + 2 * max(most_top, 0), dtype=torch.int32)
    work = logits.new_empty(logits.shape, dtype=torch.float32)
    copy_masked(work, logits, mask_rows, masks)
    if len(sampling.edit_tokens):
        edit(work, edit_offsets, edit_tokens, edit_values)
    if penalize:
        penalize(work)
    if len(sampling.first_timestamps):
        prefer_timestamps(work, first_timestamps)
    if (
        (sampling.temperatures > 0)
        & ((sampling.min_ps > 0) | (sampling.top_ks > 1) | (sampling.top_ps < 1))
    ).any():
        find_floors(floors, work, temperatures, min_ps, top_ks, top_ps)
    draw(results, work, targets, noise_keys, temperatures, floors)
    if most_top < 0:
        return results
    if is_processed := "processed" in mode:
        scaling = torch.where(targets < 0, uploaded[14], 0)
        if (sampling.top_ks == 1).any():
            find_floors(floors, work, scaling, min_ps, top_ks, top_ps)
        cut = work.masked_fill_(work < floors[:, None], -torch.inf)
        processed = scale(cut, torch.where(scaling > 0, scaling, 1)[:, None])
        logits = torch.where(targets[:, None] < 0, processed, finite(logits))
    score(results, logits, num_top, is_processed, normalizes="logprobs" in mode)
    return results


def as_sampler_output(results: Ints) -> SamplerOutput:
    floats = results.view(np.float32)
    return SamplerOutput(
        results[:, 0], floats[:, 1], results[:, 2], results[:, 3::2], floats[:, 4::2]
    )


def demanding_batch(rows: int) -> SamplingBatch:
    """A batch that launches every kernel."""

    def ints(value: int) -> Ints:
        return np.full(rows, value, np.int32)

    halves = np.full(rows, 0.5, np.float32)
    return SamplingBatch(
        targets=ints(-1),
        num_top=ints(1),
        noise_keys=np.zeros(rows, np.uint64),
        temperatures=halves,
        min_ps=halves,
        top_ks=ints(0),
        top_ps=halves,
        edit_offsets=np.arange(rows + 1, dtype=np.int32),
        edit_tokens=ints(0),
        edit_values=np.ones((rows, 2), np.float32),
        mask_rows=ints(-1),
        masks=np.zeros((0, 0), np.uint32),
        first_timestamps=ints(0),
    )
