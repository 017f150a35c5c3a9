"""Trained checkpoints against float32 Transformers."""

import functools
import json

import numpy as np
import pytest
import torch
from torch.nn.utils.parametrize import register_parametrization
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests.support.families import network_logprobs, open_llm, our_logprobs
from tests.support.models import SMOL
from tests.support.server import running_server
from tokenmill.checkpoints import open_checkpoint

GPT2 = "distilbert/distilgpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE4 = "ibm-granite/granite-4.0-350m"
TEXT = """A paged cache stores keys and values in small blocks, so that a request needs no \
contiguous memory. When two prompts begin alike, they can point at the same blocks.

def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

Question: A baker sells 48 rolls in the morning and half as many after noon. How many is that?
Answer: 48 / 2 = 24, and 48 + 24 = 72. Übrigens: 今日は良い天気ですね。 The river rose through the \
night, and by dawn the lower meadow, where the horses usually stood, was a sheet of grey water.
"""


class Widened(torch.nn.Module):
    def forward(self, weight):
        return weight.float()


@functools.cache
def reference(model):
    ids = open_checkpoint(model).text.tokenizer.encode(TEXT * (2 if model == SMOL else 1)).ids
    network = AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    # Each weight is widened only while it is in use, so a 3B model needs 6 GB and not 12.
    for module in list(network.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            register_parametrization(module, name, Widened(), unsafe=True)
    return ids, network_logprobs(network, ids)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (SMOL, {}),
        pytest.param(SMOL, {"dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param(SMOL, {"backend": "torch"}, marks=pytest.mark.slow),
        pytest.param(GPT2, {}, marks=pytest.mark.slow),
        pytest.param(GPT2, {"backend": "torch"}, marks=pytest.mark.slow),
        pytest.param(GRANITE, {}, marks=pytest.mark.slow),
        pytest.param(GRANITE, {"backend": "torch"}, marks=pytest.mark.slow),
        pytest.param(OLMO, {}, marks=pytest.mark.slow),
        pytest.param(SMOL3, {}, marks=pytest.mark.slow),
        pytest.param(GRANITE4, {}, marks=pytest.mark.slow),
        pytest.param(GRANITE4, {"backend": "torch"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_logprobs_match_transformers(model, options):
    ids, expected = reference(model)
    ours = our_logprobs(
        model, ids, kv_cache_memory_bytes=2**26, max_model_len=len(ids) + 1, **options
    )
    difference = abs(ours - expected)
    print(f"mean {difference.mean():.6f}, largest {difference.max():.6f}")
    assert difference.mean() <= 0.01
    assert difference.max() <= 0.1


@pytest.mark.slow
@pytest.mark.parametrize("model", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_mean_states_match_transformers(model):
    texts = [TEXT, "A short one."]
    network, tokenizer = AutoModel.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    with open_llm(model) as llm:
        outputs = llm.embed(texts, use_tqdm=False)
    for text, output in zip(texts, outputs, strict=True):
        expected = network(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(output.outputs.embedding, expected.detach(), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("model", [GRANITE, GRANITE4])
def test_granite_calls_a_tool(model):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    request = {
        "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
        "tools": [{"type": "function", "function": weather}],
        "temperature": 0,
        "max_tokens": 60,
    }
    with running_server(model, max_model_len=1024) as server:
        (choice,) = server.post("/v1/chat/completions", **request)["choices"]
        *_, last = server.events("/v1/chat/completions", **request)
    assert choice["finish_reason"] == last["choices"][0]["finish_reason"] == "tool_calls", choice
    (call,) = choice["message"]["tool_calls"]
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
