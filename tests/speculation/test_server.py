"""Speculation over HTTP, against a server without it."""

import pytest

from tests.support.adapters import llama_modules, write_adapter
from tests.support.models import TINY_LLAMA
from tests.support.server import running_server
from tests.support.tools import CHAT_TOOLS
from tests.support.traffic import FEW
from tokenmill.speculation.speculator import Acceptance

pytestmark = pytest.mark.usefixtures("free_drafts")

PATH = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "Weather in Oslo?"}], "seed": 1, "max_tokens": 60}
BODIES = [
    {"tools": CHAT_TOOLS, "tool_choice": "required", "n": 2},
    {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
    {"tools": CHAT_TOOLS, "logit_bias": FEW, "logprobs": True, "top_logprobs": 2},
    {"logit_bias": FEW, "stop": [" to to", " is is"], "n": 3, "logprobs": True},
    {"logit_bias": FEW, "structured_outputs": {"regex": "( the| to){9,}"}, "stop": [" to to"]},
]


def streamed(server, body):
    """What a client has once it has joined the chunks, and the tokens that it pays for."""
    *chunks, last = server.events(PATH, **ASK, **body, stream_options={"include_usage": True})
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        joined = choices.setdefault(choice["index"], {"text": "", "calls": "", "logprobs": []})
        joined["text"] += choice["delta"].get("content") or ""
        for call in choice["delta"].get("tool_calls", []):
            joined["calls"] += call["function"].get("name", "") + call["function"]["arguments"]
        joined["logprobs"] += (choice.get("logprobs") or {}).get("content", [])
        joined["finish_reason"] = choice["finish_reason"]
    return choices, last["usage"]["completion_tokens"]


@pytest.fixture(scope="module")
def serve(tiny_model, tmp_path_factory):
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), llama_modules(TINY_LLAMA))

    def replies(**options):
        served = {"lora_modules": (f"tuned={adapter}",)}
        with running_server(tiny_model, served, enable_lora=True, **options) as server:
            for body in BODIES:
                for model in ("tiny", "tuned"):
                    yield streamed(server, body | {"model": model}), server.metrics()

    return replies


@pytest.mark.parametrize("method", ["ngram", pytest.param("draft_model", marks=pytest.mark.slow)])
def test_streams_with_tools_and_adapters_do_not_change(serve, tiny_model, monkeypatch, method):
    # A random model's guesses are never in a grammar, which would soon end the drafting.
    monkeypatch.setattr(Acceptance, "record", lambda *_: None)
    config = {"method": method, "num_speculative_tokens": 5}
    if method == "draft_model":
        config["model"] = tiny_model
    drafted = 0
    pairs = zip(serve(speculative_config=config), serve(), strict=True)
    for (reply, metrics), (expected, plain) in pairs:
        assert reply == expected
        assert metrics["generation_tokens_total"] == plain["generation_tokens_total"]
        assert metrics["spec_decode_num_draft_tokens_total"] > drafted
        drafted = metrics["spec_decode_num_draft_tokens_total"]
    assert 0 < metrics["spec_decode_num_accepted_tokens_total"] < drafted
