"""The cases of the sampling kernels."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.batch import NONE, Floats, Ints, Penalties, SamplerOutput, SamplingBatch
from tokenmill.backends.torch import sampler as reference
from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.kernels.draws import resolve_ids
from tokenmill.backends.torch.cuda.kernels.penalties import TokenCounts
from tokenmill.backends.torch.cuda.sampler import arrays_to_upload, as_sampler_output, sample
from tokenmill.backends.torch.cuda.staging import Staging
from tokenmill.backends.torch.cuda.tuning.case import Call, Case, Trial
from tokenmill.config.choices import LogprobsMode

_MOST_ROWS = 8
"""The kernels are the same for any count, and the reference sorts each row on the host."""


def sampling_calls(gpu: Gpu, logits: Tensor, mode: LogprobsMode) -> list[Call]:
    return [
        Call("sampling", {"logits": logits, "mode": mode}, partial(_cases, gpu, logits, mode)),
        Call("penalties", {"logits": logits}, partial(_penalty_cases, gpu, logits.shape[1])),
    ]


def _cases(gpu: Gpu, like: Tensor, mode: LogprobsMode, trial: Trial) -> Iterator[Case]:
    if trial.rows > _MOST_ROWS:
        return
    logits, batch = trial.like(like, 2.0), _settings(trial.rows, like.shape[1])
    # Text has the likeliest token here, but the timestamps of the second half win together.
    logits[5:6] = logits[5:6] / 20 - 5
    logits[5:6, 0] = -4

    def launch() -> Sequence[Tensor]:
        uploaded = Staging(gpu).upload(arrays_to_upload(batch, mode))
        results = sample(logits, batch, uploaded, mode)
        pending = ~torch.arange(trial.rows, dtype=torch.int32, device=trial.place)
        resolve_ids(pending, results)
        return [*_as_tensors(as_sampler_output(results.cpu().numpy())), pending[:, None].cpu()]

    def expect() -> Sequence[Tensor]:
        results = _as_tensors(reference.sample(logits.cpu(), batch, mode))
        return [*results, results[1]]

    names = "logprobs", "tokens", "ranks", "likeliest tokens", "likeliest logprobs", "pending ids"
    yield Case(
        launch,
        expect,
        tolerance=2e-3,
        read=lambda results: {f"its {n}": r for n, r in zip(names, results, strict=True)},
        is_captured=False,
    )


def _penalty_cases(gpu: Gpu, vocabulary: int, trial: Trial) -> Iterator[Case]:
    """Rows take turns among two slots and none. The second slot had another request before."""
    if (rows := trial.rows) > _MOST_ROWS:
        return
    logits, random = trial.random(rows, vocabulary), np.random.default_rng(0)
    tokens = random.integers(vocabulary, size=(2, 300))
    # Counts come in twos, and may meet in one entry. A prompt has a token once.
    old, new = ([(i % 2, token, 2) for i, token in enumerate(each)] for each in tokens)
    new += [(1, token, 1) for token in np.unique(tokens[0, :50])]
    slots, (repetition, presence, frequency) = (np.arange(rows) + 2) % 3 - 1, (1.5, 0.5, 0.25)
    draft, pending = vocabulary // 2, vocabulary - 1

    def penalties(cleared: list[int], additions: Sequence[tuple[int, int, int]]) -> Penalties:
        return Penalties(
            np.array(cleared, np.int32),
            np.array(additions, np.int32),
            slots.astype(np.int32),
            np.tile(np.array([repetition, presence, frequency], np.float32), (rows, 1)),
            2 * np.arange(rows + 1, dtype=np.int32),
            np.tile(np.array([draft, ~1], np.int32), rows),
        )

    def launch() -> Tensor:
        counts, staging = TokenCounts(2), Staging(gpu)
        last = torch.tensor([[0] * 3, [pending] * 3], dtype=torch.int32, device=trial.place)
        counts.penalize(logits.clone(), staging.upload(penalties([0, 1], old)), last)
        counts.penalize(work := logits.clone(), staging.upload(penalties([1], new)), last)
        return work

    def expect() -> Tensor:
        table = np.zeros((2, vocabulary), np.int32)
        recent = [(slot, token, 2) for slot in range(2) for token in (draft, pending)]
        for slot, token, amount in [*old[::2], *new, *recent]:
            table[slot, token] += amount
        entries = torch.tensor(table[slots] * (slots[:, None] != NONE), device=trial.place)
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        shifts = (entries > 1) * (presence + entries // 2 * frequency)
        return torch.where(entries > 0, repeated - shifts, logits)

    yield Case(launch, expect, tolerance=1e-4, is_captured=False)


def _as_tensors(output: SamplerOutput) -> list[Tensor]:
    tokens, logprobs, *rest = (torch.tensor(field).reshape(len(field), -1) for field in output)
    return [logprobs, tokens, *rest]


def _settings(rows: int, vocabulary: int) -> SamplingBatch:
    """Each row has another of the settings, strong enough to change its token."""

    def ints(*values: int) -> Ints:
        return np.resize(np.array(values, np.int32), rows)

    def floats(*values: float) -> Floats:
        return np.resize(np.array(values, np.float32), rows)

    random = np.random.default_rng(0)
    masks = np.bitwise_and.reduce(random.integers(2**32, size=(4, 1, -(-vocabulary // 32))))
    last = vocabulary - 1
    return SamplingBatch(
        targets=ints(NONE, NONE, NONE, NONE, NONE, NONE, last),
        num_top=ints(min(3, vocabulary)),
        noise_keys=np.arange(1, rows + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15),
        temperatures=floats(0.8, 0, 4, 4, 4, 0, 1),
        min_ps=floats(0, 0, 0, 0, 0.9, 0, 0),
        top_ks=ints(0, 0, 2, 0, 0, 0, 0),
        top_ps=floats(1, 1, 1, 0.001, 1, 1, 1),
        # The second row's two edits make its last token win.
        edit_offsets=np.minimum(2 * np.maximum(np.arange(rows + 1) - 1, 0), 2).astype(np.int32),
        edit_tokens=np.array([last, last], np.int32),
        edit_values=np.array([[1, 8], [0.25, 8]], np.float32),
        mask_rows=ints(0, NONE, NONE, NONE, NONE, NONE, NONE),
        masks=masks.astype(np.uint32) | 1,
        first_timestamps=ints(0, 0, 0, 0, 0, vocabulary // 2, 0),
    )
