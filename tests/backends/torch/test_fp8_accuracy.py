"""What FP8 costs a trained model, with the reference's rounding in Transformers' network."""

from pydoc_data.topics import topics

import pytest
import torch

from tokenmill.backends.torch.fp8 import round_to_fp8
from tokenmill.backends.torch.weights import Matrix, quantize


def by_row(matrix, x):
    codes, scales = round_to_fp8(x)
    return codes.float() * scales @ matrix.dense(x.dtype).T


SCHEMES = {
    "weight-only": lambda matrix, x: x @ matrix.dense(x.dtype).T,
    "inputs by group": Matrix.multiply,
    "inputs by row": by_row,
}


@pytest.mark.slow
@torch.inference_mode()
def test_smollm2_keeps_its_predictions(smol_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(smol_model, dtype=torch.float32)
    tokenize = AutoTokenizer.from_pretrained(smol_model)
    names = "execmodel", "objects", "naming", "customization", "try", "formatstrings"
    texts = [torch.tensor([tokenize(" ".join(topics[n].split())).input_ids[:512]]) for n in names]

    def logprobs():
        return (network(ids).logits[0, :-1].log_softmax(-1) for ids in texts)

    def loss_of(ids, rows):
        return -rows.gather(1, ids[0, 1:, None]).mean()

    exact = list(logprobs())
    base = torch.stack(list(map(loss_of, texts, exact))).mean().exp().item()
    table = network.get_input_embeddings().weight
    table.copy_(quantize(table, 8).dense(torch.float32))
    layers = [m for m in network.model.layers.modules() if isinstance(m, torch.nn.Linear)]
    matrices, divergences = [Matrix(*round_to_fp8(layer.weight)) for layer in layers], {}
    for name, multiply in SCHEMES.items():
        for layer, matrix in zip(layers, matrices, strict=True):
            layer.forward = lambda x, m=matrix, multiply=multiply: multiply(m, x[0])[None]
        each = [
            ((p.exp() * (p - q)).sum(-1).mean(), loss_of(ids, q))
            for ids, p, q in zip(texts, exact, logprobs(), strict=True)
        ]
        divergences[name], loss = torch.tensor(each).mean(0).tolist()
        found = torch.tensor(loss).exp().item()
        print(f"{name}: KL {divergences[name]:.4f}, perplexity {found:.2f} against {base:.2f}")
        assert found < 1.04 * base
    assert 0 < divergences["weight-only"] < divergences["inputs by group"]
    assert divergences["inputs by group"] < divergences["inputs by row"] < 0.04
