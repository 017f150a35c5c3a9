"""The definition of sampling, written for reading: one row at a time, with a full sort."""

import torch
from torch import Tensor

from tokenmill.backends.batch import NONE, SamplerOutput, SamplingBatch
from tokenmill.backends.noise import uniforms
from tokenmill.config.choices import LogprobsMode

_LARGEST = 1e30
"""Logits are held within this, so that no setting turns one into an infinity or a NaN."""


def sample(
    logits: Tensor, sampling: SamplingBatch, mode: LogprobsMode = "raw_logprobs"
) -> SamplerOutput:
    sampled = SamplerOutput.blank(sampling)
    for row, raw in enumerate(finite(logits)):
        token, scored = int(sampling.targets[row]), raw
        if token == NONE:
            edited = _edited(raw, sampling, row)
            token = _draw(edited, sampling, row)
            if "processed" in mode:
                scored = _processed(edited, sampling, row)
        sampled.token_ids[row] = token
        if (count := sampling.num_top[row]) != NONE:
            logprobs = scored if "logits" in mode else scored.log_softmax(dim=0)
            order = scored.argsort(descending=True, stable=True)
            sampled.logprobs[row] = logprobs[token]
            sampled.ranks[row] = int((order == token).nonzero()) + 1
            sampled.top_ids[row, :count] = order[:count].numpy()
            sampled.top_logprobs[row, :count] = logprobs[order[:count]].numpy()
    return sampled


def finite(logits: Tensor) -> Tensor:
    return logits.float().nan_to_num(-_LARGEST).clamp(-_LARGEST, _LARGEST)


def _edited(raw: Tensor, sampling: SamplingBatch, row: int) -> Tensor:
    logits = raw.clone()
    for edit in range(sampling.edit_offsets[row], sampling.edit_offsets[row + 1]):
        token, (penalty, shift) = (
            int(sampling.edit_tokens[edit]),
            sampling.edit_values[edit].tolist(),
        )
        x = logits[token]
        logits[token] = ((x / penalty if x > 0 else x * penalty) + shift).clamp(-_LARGEST, _LARGEST)
    if sampling.mask_rows[row] != NONE:
        words = torch.tensor(sampling.masks[sampling.mask_rows[row]].astype("int64"))
        tokens = torch.arange(len(logits))
        logits[(words[tokens // 32] >> tokens % 32) & 1 == 0] = -torch.inf
    first = int(sampling.first_timestamps[row]) if len(sampling.first_timestamps) else 0
    if first and logits[first:].logsumexp(dim=0) > logits[:first].max():
        logits[:first] = -torch.inf
    return logits


def _weights(logits: Tensor, sampling: SamplingBatch, row: int) -> Tensor:
    return ((logits - logits.max()).double() / float(sampling.temperatures[row])).exp()


def _cut(logits: Tensor, sampling: SamplingBatch, row: int) -> Tensor:
    """With minus infinity for the tokens that `min_p`, `top_k` and `top_p` leave out."""
    weights = _weights(logits, sampling, row)
    is_cut = weights < float(sampling.min_ps[row])
    # Both cuts keep every token that ties with the last one kept.
    if 0 < (top_k := int(sampling.top_ks[row])) < len(logits):
        is_cut |= logits < logits.topk(top_k).values[-1]
    if (top_p := float(sampling.top_ps[row])) < 1:
        ranked = weights.masked_fill(is_cut, 0).sort(descending=True).values
        needed = int((ranked.cumsum(dim=0) < top_p * ranked.sum()).sum())
        is_cut |= weights < ranked[needed]
    return logits.masked_fill(is_cut, -torch.inf)


def _processed(logits: Tensor, sampling: SamplingBatch, row: int) -> Tensor:
    """The logits that `_draw` draws from. A greedy row is neither scaled nor cut."""
    if (temperature := float(sampling.temperatures[row])) == 0:
        return logits
    return scale(_cut(logits, sampling, row), temperature)


def scale(logits: Tensor, temperature: Tensor | float) -> Tensor:
    """Finite logits stay finite."""
    return torch.where(logits.isfinite(), (logits / temperature).clamp(-1e38, 1e38), logits)


def _draw(logits: Tensor, sampling: SamplingBatch, row: int) -> int:
    if sampling.temperatures[row] == 0 or sampling.top_ks[row] == 1:
        return int(logits.argmax())
    weights = _weights(_cut(logits, sampling, row), sampling, row)
    noise = -torch.log1p(-torch.from_numpy(uniforms(int(sampling.noise_keys[row]), len(weights))))
    return int((weights / noise).argmax())
