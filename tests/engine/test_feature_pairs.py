"""Every pair of engine features, turned on together, changes no bit. A new feature adds a row."""

import itertools

import pytest

from tests.support.adapters import llama_modules, write_adapter
from tests.support.models import TINY_LLAMA
from tests.support.traffic import bits, mixed_requests
from tokenmill import LLM
from tokenmill.lora.request import LoRARequest
from tokenmill.speculation.costs import StepCosts
from tokenmill.speculation.draft_model import DraftModelProposer

FEATURES = {
    "chunks": lambda model, folder: {"max_num_batched_tokens": 19},
    "threads": lambda model, folder: {"num_threads": 2},
    "no prefix cache": lambda model, folder: {"enable_prefix_caching": False},
    "preemption": lambda model, folder: {"kv_cache_memory_bytes": 20 * 4096},
    "one adapter slot": lambda model, folder: {"max_loras": 1},
    "two plans": lambda model, folder: {"async_scheduling": True},
    "ngram": lambda model, folder: {
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 4}
    },
    "draft model": lambda model, folder: {
        "speculative_config": {"model": model, "quantization": "int8", "num_speculative_tokens": 3}
    },
    "connector": lambda model, folder: {
        "kv_transfer_config": {
            "kv_connector": "disk",
            "kv_connector_extra_config": {"path": folder},
        }
    },
    "stages": lambda model, folder: {"pipeline_parallel_size": 2},
    "replicas": lambda model, folder: {"data_parallel_size": 2},
}
EXCLUSIVE = [{"ngram", "draft model"}, {"no prefix cache", "connector"}]
PAIRS = [pair for pair in itertools.combinations(FEATURES, 2) if set(pair) not in EXCLUSIVE]
BASE = {"num_threads": 1, "enable_lora": True}


@pytest.fixture(scope="module")
def traffic(tiny_model, tmp_path_factory):
    """Requests, their adapters, and what each gets alone."""
    folder, modules = tmp_path_factory.mktemp("adapters"), llama_modules(TINY_LLAMA)
    adapters = [
        LoRARequest(f"a{n}", n, str(write_adapter(folder / str(n), modules, seed=n)))
        for n in (1, 2)
    ]
    requests = mixed_requests(max_tokens=20)
    chosen = [[None, *adapters][index % 3] for index in range(len(requests))]
    with LLM(tiny_model, enable_prefix_caching=False, **BASE) as llm:
        alone = [bits(llm, [r], lora_request=a)[0] for r, a in zip(requests, chosen, strict=True)]
    return requests, chosen, alone


@pytest.mark.parametrize("pair", PAIRS, ids=" + ".join)
def test_no_bit_changes(tiny_model, traffic, tmp_path, monkeypatch, pair):
    requests, adapters, expected = traffic
    # In this process, drafts seem cheap however loaded the machine is.
    monkeypatch.setattr(StepCosts, "__call__", lambda self, num_tokens: 1e-3)
    monkeypatch.setattr(DraftModelProposer, "round_cost", lambda self, count: 0.0)
    first, second = (FEATURES[name](tiny_model, str(tmp_path)) for name in pair)
    with LLM(tiny_model, **BASE | first | second) as llm:
        assert bits(llm, requests, lora_request=adapters) == expected
        if "connector" in pair:
            llm.reset_prefix_cache()
            assert bits(llm, requests, lora_request=adapters) == expected
        stats = llm.stats()
    assert stats.num_free_blocks == stats.num_blocks
    assert stats.num_transferred_tokens or "connector" not in pair
    assert stats.num_accepted_tokens or not {"ngram", "draft model"} & set(pair) or in_workers(pair)


def in_workers(pair):
    return bool({"stages", "replicas"} & set(pair))
