"""What rounding activations to 8 bits must cost, worked out in PyTorch without the kernels.

A change in a last bit tips some roundings the other way, and those tip more in the next layer. So
instruction sets make different errors, and only the size of the errors can be held to a model.
"""

import math
import os
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from tests.support.families import prompt_logprobs
from tests.support.packing import is_packed
from tokenmill import SamplingParams
from tokenmill.backends.cpu._native import instruction_sets

PROMPTS = np.random.default_rng(1).integers(4, 300, size=(8, 100)).tolist()
MARGIN = 1.25
"""How many times the modelled error the kernels may make on `PROMPTS`. Over other prompts the ratio
of the two is 0.9 to 1.0, with a standard deviation of up to 0.05."""


def rounding_activations(group, weights=None):
    """In this block, matmuls round their inputs to 8 bits: those with `weights`, or else all."""
    linear = functional.linear
    # By storage, since an expert's matrix is a view of the stack.
    chosen = weights and {weight.untyped_storage().data_ptr() for weight in weights}

    def rounded_linear(x, weight, bias=None):
        if chosen is None or weight.untyped_storage().data_ptr() in chosen:
            groups = x.unflatten(-1, (-1, math.gcd(x.shape[-1], group)))
            steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            x = ((groups / steps).round() * steps).flatten(-2)
        return linear(x, weight, bias)

    return mock.patch.object(functional, "linear", rounded_linear)


def network_scores(network):
    """The logprobs of `PROMPTS`, by Transformers."""
    ids = torch.tensor(PROMPTS)
    with torch.inference_mode():
        logprobs = network(ids).logits[:, :-1].log_softmax(-1)
    return logprobs.gather(-1, ids[:, 1:, None])[..., 0].numpy()


def our_scores(llm, **options):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    outputs = llm.generate(PROMPTS, params, use_tqdm=False, **options)
    return np.array([prompt_logprobs(output) for output in outputs])


def assert_only_rounding_differs(ours, network, method):
    """`ours` are the kernels' scores for a checkpoint that `write_quantized` wrote with `method`.

    `network` has the same weights as floats. Returns the mean error that rounding alone makes.
    """
    expected = network_scores(network)
    errors = abs(ours - expected)
    instruction_set = os.environ.get("TOKENMILL_CPU_ISA") or instruction_sets()[0]
    if method == "fp8" or (method, instruction_set) == ("w8a8", "avx2"):  # 16 bits or more
        assert errors.mean() < 0.01
        return 0.0
    quantized = [
        weight
        for name, weight in network.named_parameters()
        if is_packed(name, weight) and "lora_" not in name
    ]
    with rounding_activations(128 if method == "w8a8" else 32, quantized):
        modelled = abs(network_scores(network) - expected)
    # Rounding sends a few tokens to another expert, and those few would decide a mean.
    has_experts = any(weight.ndim == 3 for weight in quantized)
    average = np.median if has_experts else np.mean
    assert average(errors) < MARGIN * average(modelled)
    return modelled.mean()
