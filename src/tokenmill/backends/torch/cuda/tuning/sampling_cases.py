"""The cases of the sampling kernels."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.batch import NONE, Penalties, SamplerOutput, SamplingBatch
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


def sampling_call(gpu: Gpu, logits: Tensor, mode: LogprobsMode) -> Call:
    cases = functools.partial(_cases, gpu, logits, mode)
    return Call("sampling", {"logits": logits, "mode": mode}, cases)


def _cases(gpu: Gpu, like: Tensor, mode: LogprobsMode, trial: Trial) -> Iterator[Case]:
    if trial.rows > _MOST_ROWS:
        return
    logits, batch = trial.like(like, 2.0), _settings(trial.rows, like.shape[1])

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
    if trial.rows == 1:
        yield _penalty_case(gpu, logits.float())


def _penalty_case(gpu: Gpu, logits: Tensor) -> Case:
    """Token 0 is in the prompt, 1 twice in the reply, and 2 is pending. The slot has been used."""

    def ints(*values: int) -> np.typing.NDArray[np.int32]:
        return np.array(values, np.int32)

    additions, values = ints(1, 0, 1, 1, 1, 2, 1, 1, 2).reshape(3, 3), np.array([[2, 4, 8]], np.float32)
    penalties = Penalties(ints(1), additions, ints(1), values, ints(0, 1), ints(~1))

    def launch() -> Tensor:
        counts, results = TokenCounts(2), torch.tensor([[0] * 3, [2] * 3]).to(logits.device).int()
        for _ in range(2):
            counts.penalize(work := logits.clone(), Staging(gpu).upload(penalties), results)
        return work

    def expect() -> Tensor:
        work, seen = logits.clone(), logits[:, :3]
        work[:, :3] = torch.where(seen > 0, seen / 2, seen * 2) - seen.new_tensor([0, 20, 12])
        return work

    return Case(launch, expect, tolerance=1e-5, label="penalties", is_captured=False)


def _as_tensors(output: SamplerOutput) -> list[Tensor]:
    tokens, logprobs, *rest = (torch.tensor(field).reshape(len(field), -1) for field in output)
    return [logprobs, tokens, *rest]


def _settings(rows: int, vocabulary: int) -> SamplingBatch:
    """Each row has another of the settings, strong enough to change its token."""

    def ints(*values: int) -> np.typing.NDArray[np.int32]:
        return np.resize(np.array(values, np.int32), rows)

    def floats(*values: float) -> np.typing.NDArray[np.float32]:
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
