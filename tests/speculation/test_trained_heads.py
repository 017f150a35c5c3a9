"""A tiny hybrid and its heads, trained on a toy task, so that drafts are really accepted.

Each token is a fixed function of the two before it. A head is given the later of those, and can
learn the earlier only from the model's hidden state.
"""

import copy

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.support.draft_heads import Eagle3, Mtp
from tests.support.families import CONFIGS, open_llm, save
from tests.support.traffic import bits
from tokenmill import SamplingParams

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("free_drafts")]

FIRST, COUNT = 10, 7
TOKENS = list(range(FIRST, FIRST + COUNT))


def sequences(count, length):
    ids = torch.randint(COUNT, (count, 2))
    while ids.shape[1] < length:
        ids = torch.cat([ids, (ids[:, -1:] + 3 * ids[:, -2:-1] + 1) % COUNT], dim=1)
    return ids + FIRST


def fit(module, loss_of, steps):
    optimizer = torch.optim.AdamW(module.parameters(), 3e-3)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 2 - 2 * step / steps)
        optimizer.zero_grad()
        loss_of(sequences(16, 24)).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
    return module.eval().requires_grad_(False)


def fit_head(head, network):
    """On the model's states and then on its own, as it drafts."""

    def loss_of(ids):
        states, loss = head.states(network, ids[:, :-4]), 0
        for depth in range(1, 4):
            logits, states = head(network, states, ids[:, depth : depth - 4])
            wanted = ids[:, depth + 1 :][:, : logits.shape[1]]
            loss += cross_entropy(logits.flatten(0, 1), wanted.flatten())
        return loss

    return fit(head.requires_grad_(True), loss_of, 250)


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS["qwen3.5"] | {"hidden_size": 64})
    network = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    def loss_of(ids):
        logits = network(ids, use_cache=False).logits
        return cross_entropy(logits[:, 1:-1].flatten(0, 1), ids[:, 2:].flatten())

    return fit(network, loss_of, 200)


def acceptance(model, config):
    """The share of the replies' tokens that were drafted, at most 3 in 4."""
    params = SamplingParams(temperature=0, max_tokens=13, logprobs=1)
    requests = [({"prompt_token_ids": ids}, params) for ids in sequences(12, 6).tolist()]
    with open_llm(model) as llm:
        expected = bits(llm, requests)
    with open_llm(model, speculative_config=config | {"num_speculative_tokens": 3}) as llm:
        assert bits(llm, requests) == expected
        return llm.stats().num_accepted_tokens / (12 * 12)


def swap_halves(*linears):
    for linear in linears:
        linear.weight.data = linear.weight.roll(linear.in_features // 2, dims=1)


def test_a_trained_mtp_head_is_accepted_and_a_miswired_one_is_not(network, tmp_path):
    head = fit_head(Mtp(network), network)
    assert acceptance(head.add_to(save(network, tmp_path / "right")), {"method": "mtp"}) > 0.7
    swap_halves(head.fc)
    assert acceptance(head.add_to(save(network, tmp_path / "wrong")), {"method": "mtp"}) < 0.35


def test_a_trained_eagle3_head_is_accepted_and_a_miswired_one_is_not(network, tmp_path):
    model = save(network, tmp_path / "model")
    head = fit_head(Eagle3(network, TOKENS, eagle_aux_hidden_state_layer_ids=[0, 1, 2]), network)
    assert acceptance(model, {"method": "eagle3", "model": head.save(tmp_path / "right")}) > 0.7
    wrong = copy.deepcopy(head)
    swap_halves(*(getattr(wrong.midlayer.self_attn, f"{name}_proj") for name in "qkv"))
    assert acceptance(model, {"method": "eagle3", "model": wrong.save(tmp_path / "wrong")}) < 0.35
