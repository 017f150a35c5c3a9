"""The definition of sampling, written for reading: one row at a time, with a full sort."""

import torch
from torch import Tensor

from tokenmill.backends.batch import NONE, SamplerOutput, SamplingBatch
from tokenmill.backends.noise import uniforms

_LARGEST = 1e30
"""Logits are held within this, so that no setting turns one into an infinity or a NaN."""


def sample(logits: Tensor, sampling: SamplingBatch) -> SamplerOutput:
    sampled = SamplerOutput.blank(sampling)
    for row, raw in enumerate(logits.float().nan_to_num(-_LARGEST).clamp(-_LARGEST, _LARGEST)):
        token = int(sampling.targets[row])
        if token == NONE:
            token = _draw(_edited(raw, sampling, row), sampling, row)
        sampled.token_ids[row] = token
        if (count := sampling.num_top[row]) != NONE:
            logprobs = raw.log_softmax(dim=0)
            order = raw.argsort(descending=True, stable=True)
            sampled.logprobs[row] = logprobs[token]
            sampled.ranks[row] = int((order == token).nonzero()) + 1
            sampled.top_ids[row, :count] = order[:count].numpy()
            sampled.top_logprobs[row, :count] = logprobs[order[:count]].numpy()
    return sampled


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
    return logits


def _draw(logits: Tensor, sampling: SamplingBatch, row: int) -> int:
    temperature, top_k = float(sampling.temperatures[row]), int(sampling.top_ks[row])
    if temperature == 0 or top_k == 1:
        return int(logits.argmax())
    weights = ((logits - logits.max()).double() / temperature).exp()
    weights[weights < float(sampling.min_ps[row])] = 0
    # Both cuts keep every token that ties with the last one kept.
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if (top_p := float(sampling.top_ps[row])) < 1:
        ranked = weights.sort(descending=True).values
        needed = int((ranked.cumsum(dim=0) < top_p * ranked.sum()).sum())
        weights[weights < ranked[needed]] = 0
    noise = -torch.log1p(-torch.from_numpy(uniforms(int(sampling.noise_keys[row]), len(weights))))
    return int((weights / noise).argmax())
