"""Every decoder family against float32 Transformers, on both backends."""

import dataclasses

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from tests.support.families import (
    CONFIGS,
    ENCODER_CONFIGS,
    PROMPT,
    SELECTION_BIASES,
    network_logprobs,
    open_llm,
    our_logprobs,
    prompt_logprobs,
    save,
)
from tests.support.small_models import write_json
from tokenmill import SamplingParams
from tokenmill.checkpoints import StoredTensor, open_checkpoint
from tokenmill.config.checkpoint import MediaOptions
from tokenmill.config.sections import Shard
from tokenmill.models.registry import describe_model


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("case", CONFIGS)
def test_logprobs_match_transformers(family, tmp_path, case, backend):
    network, as_version_4 = family(case)
    as_version_5 = save(network, tmp_path, save_original_format=False)
    ours = our_logprobs(as_version_4, backend=backend)
    # In float32 throughout, the torch backend leaves no room for a small mistake.
    limit = 0.01 if backend == "cpu" else 1e-4
    assert abs(ours - network_logprobs(network)).mean() <= limit
    assert (our_logprobs(as_version_5, backend=backend) == ours).all()


@pytest.mark.parametrize(
    "case",
    [
        "mistral",
        "gemma3",
        "phi4-long",
        "gpt2",
        "granite-moe",
        "gpt-oss",
        "lfm2",
        "cohere2",
        "gemma4",
        "qwen3.5",
        "nemotron-h",
        "deepseek-v3",
    ],
)
def test_decoding_matches_transformers(family, case):
    """The reply outlives several windows, and crosses longrope's original length of 64."""
    network, model = family(case)
    params = SamplingParams(max_tokens=60, seed=0, logprobs=0, ignore_eos=True)
    with open_llm(model) as llm:
        reply = llm.generate([PROMPT[:30]], params, use_tqdm=False)[0].outputs[0]
    ids = [*PROMPT[:30], *reply.token_ids]
    ours = [row[token].logprob for token, row in zip(ids[30:], reply.logprobs, strict=True)]
    with torch.inference_mode():
        short, long = (network(torch.tensor([ids[:n]])).logits[0] for n in (64, 89))
    expected = torch.cat([short[29:], long[64:]]).log_softmax(-1)[range(60), ids[30:]]
    assert abs(ours - expected.numpy()).mean() <= 0.01


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("case", CONFIGS)
def test_bits_do_not_depend_on_the_batch(family, case, quantization):
    network, model = family(case)
    params = SamplingParams(max_tokens=6, seed=0, logprobs=2, prompt_logprobs=0, ignore_eos=True)
    with open_llm(model, quantization=quantization) as llm:
        (alone,) = llm.generate([PROMPT], params, use_tqdm=False)
    with open_llm(model, quantization=quantization, max_num_batched_tokens=23) as llm:
        _, mixed, _ = llm.generate([PROMPT[60:], PROMPT, PROMPT[:7]], params, use_tqdm=False)
    assert mixed.prompt_logprobs == alone.prompt_logprobs
    assert mixed.outputs[0].logprobs == alone.outputs[0].logprobs
    closeness = np.corrcoef(prompt_logprobs(alone), network_logprobs(network))[0, 1]
    assert closeness > (0.8 if quantization == "int4" else 0.97)


def plain(spec):
    """A spec as values that can be compared."""
    if isinstance(spec, StoredTensor):
        return spec.name, spec.shape
    if dataclasses.is_dataclass(spec):
        return {field.name: plain(getattr(spec, field.name)) for field in dataclasses.fields(spec)}
    if isinstance(spec, list | tuple):
        return [plain(part) for part in spec[:7]], len(spec)
    return spec.tolist() if isinstance(spec, np.ndarray) else spec


MODEL_TYPES = sorted({config["model_type"] for config in (CONFIGS | ENCODER_CONFIGS).values()})


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_an_empty_config_has_the_defaults_of_transformers(tmp_path, model_type):
    def described():
        checkpoint = open_checkpoint(str(tmp_path), load_format="dummy")
        return plain(describe_model(dataclasses.replace(checkpoint, media=MediaOptions(False))))

    empty = (
        {"text_config": {}} if model_type in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe") else {}
    )
    # GLM's default heads have 42 dimensions, half of which cannot be rotated in pairs.
    needed = {"head_dim": 128} if model_type == "glm4_moe" else {}
    write_json(tmp_path / "config.json", {"model_type": model_type, **empty, **needed})
    ours = described()
    AutoConfig.for_model(model_type, **needed).save_pretrained(tmp_path)
    assert ours == described()


def is_text(name):
    return not any(part in name for part in ("vision", "visual", "modal"))


@pytest.mark.parametrize("case", CONFIGS)
def test_modules_and_weights_are_those_of_transformers(family, case):
    network, model = family(case)
    spec = describe_model(open_checkpoint(model))
    expected = {
        name: tuple(module.weight.shape[:: 1 if isinstance(module, torch.nn.Linear) else -1])
        for name, module in network.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and is_text(name)
        if not name.endswith("router.proj")
    }
    assert spec.linear_modules == expected
    text = [p for n, p in network.named_parameters() if is_text(n)]
    text += [b for n, b in network.named_buffers() if n.endswith(SELECTION_BIASES)]
    text += [b for n, b in network.named_buffers() if n.endswith("layer_scalar")]
    assert sum(np.prod(t.shape) for t in spec.tensors(Shard())) == sum(p.numel() for p in text)
