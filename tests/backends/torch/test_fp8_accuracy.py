"""What FP8 costs a trained model, with the reference's rounding in Transformers' network."""

import math
from pydoc_data.topics import topics

import pytest
import torch

from tokenmill.backends.torch.weights.fp8 import round_to_fp8, rounded_inputs
from tokenmill.backends.torch.weights.matrix import quantize


def by_row(x):
    codes, scales = round_to_fp8(x)
    return codes.float() * scales


INPUTS = {"as they are": lambda x: x, "by group": lambda x: rounded_inputs(x, 1), "by row": by_row}


@pytest.mark.slow
@pytest.mark.timeout(900)
@torch.inference_mode()
def test_smollm2_keeps_its_predictions(smol_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(smol_model, dtype=torch.float32)
    tokenize = AutoTokenizer.from_pretrained(smol_model)
    prose = (" ".join(topics[name].split()) for name in ("execmodel", "objects", "try", "import"))
    texts = torch.tensor([tokenize(text).input_ids[:512] for text in prose])

    def logprobs():
        return (network(ids[None]).logits[0, :-1].log_softmax(-1) for ids in texts)

    def perplexity(every):
        chosen = [rows.gather(1, ids[1:, None]) for ids, rows in zip(texts, every, strict=True)]
        return math.exp(-torch.cat(chosen).mean())

    exact, divergences = list(logprobs()), {}
    table = network.get_input_embeddings().weight
    table.copy_(quantize(table, 8).dense(torch.float32))
    layers = [m for m in network.model.layers.modules() if isinstance(m, torch.nn.Linear)]
    for layer in layers:
        layer.weight.copy_(by_row(layer.weight))
    for name, rounded in INPUTS.items():
        for layer in layers:
            layer.forward = lambda x, w=layer.weight, rounded=rounded: (rounded(x[0]) @ w.T)[None]
        found = list(logprobs())
        each = [(p.exp() * (p - q)).sum(-1) for p, q in zip(exact, found, strict=True)]
        divergences[name], ours, theirs = torch.cat(each).mean(), *map(perplexity, (found, exact))
        print(f"inputs {name}: KL {divergences[name]:.4f}, perplexity {ours:.2f} for {theirs:.2f}")
        assert ours < 1.04 * theirs
    assert 0 < divergences["as they are"] < divergences["by group"] < divergences["by row"] < 0.04
