"""The definition of sampling, written for reading: one row at a time, with a full sort."""

import torch
from torch import Tensor

from tokenmill.backends.batch import NONE, Drawn, Draws
from tokenmill.backends.noise import uniforms

_LARGEST = 1e30
"""Logits are held within this, so that no setting turns one into an infinity or a NaN."""


def sample(logits: Tensor, draws: Draws) -> Drawn:
    drawn = Drawn.blank(draws)
    for row, raw in enumerate(logits.float().nan_to_num(-_LARGEST).clamp(-_LARGEST, _LARGEST)):
        token = int(draws.targets[row])
        if token == NONE:
            token = _draw(_edited(raw, draws, row), draws, row)
        drawn.token_ids[row] = token
        if (count := draws.num_top[row]) != NONE:
            logprobs = raw.log_softmax(dim=0)
            order = raw.argsort(descending=True, stable=True)
            drawn.logprobs[row] = logprobs[token]
            drawn.ranks[row] = int((order == token).nonzero()) + 1
            drawn.top_ids[row, :count] = order[:count].numpy()
            drawn.top_logprobs[row, :count] = logprobs[order[:count]].numpy()
    return drawn


def _edited(raw: Tensor, draws: Draws, row: int) -> Tensor:
    logits = raw.clone()
    for edit in range(draws.edit_offsets[row], draws.edit_offsets[row + 1]):
        token, (penalty, shift) = int(draws.edit_tokens[edit]), draws.edit_values[edit].tolist()
        x = logits[token]
        logits[token] = ((x / penalty if x > 0 else x * penalty) + shift).clamp(-_LARGEST, _LARGEST)
    if draws.mask_rows[row] != NONE:
        words = torch.tensor(draws.masks[draws.mask_rows[row]].astype("int64"))
        tokens = torch.arange(len(logits))
        logits[(words[tokens // 32] >> tokens % 32) & 1 == 0] = -torch.inf
    return logits


def _draw(logits: Tensor, draws: Draws, row: int) -> int:
    temperature, top_k = float(draws.temperatures[row]), int(draws.top_ks[row])
    if temperature == 0 or top_k == 1:
        return int(logits.argmax())
    weights = ((logits - logits.max()).double() / temperature).exp()
    weights[weights < float(draws.min_ps[row])] = 0
    # Both cuts keep every token that ties with the last one kept.
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if (top_p := float(draws.top_ps[row])) < 1:
        ranked = weights.sort(descending=True).values
        needed = int((ranked.cumsum(dim=0) < top_p * ranked.sum()).sum())
        weights[weights < ranked[needed]] = 0
    noise = -torch.log1p(-torch.from_numpy(uniforms(int(draws.noise_keys[row]), len(weights))))
    return int((weights / noise).argmax())
