"""Tensor parallelism over gloo."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import gguf
import numpy as np
import pytest

from tests.support.models import llama_tensors
from tests.support.parallel import ENDLESS, FEATURES, prompt_scores
from tests.support.processes import assert_all_end, assert_only_loopback, spawned
from tests.support.small_models import CONFIG, gguf_tensors, write_gguf
from tokenmill import LLM
from tokenmill.backends.cpu._native import instruction_sets
from tokenmill.errors import ConfigError, EngineStoppedError

TOKENS = {"prompt_token_ids": np.random.default_rng(1).integers(100, 40_000, 200).tolist()}
TEXT = (
    "The mill stood where the river narrowed, and for two hundred years it ground the wheat of "
    "the whole valley. When the railway came, flour could be bought more cheaply from the city, "
    "and the wheel was stopped. Today the building is a museum, open from April to October. "
    "Visitors climb a steep ladder to the loft, where sacks were once hauled up by a chain, and "
    "follow the grain down through the hopper to the stones. A volunteer explains how the miller "
    "judged the flour by rubbing it between finger and thumb, and why he feared nothing so much as "
    "a spark. On Sundays the sluice is opened, and the whole house trembles as the gears engage."
)


def scores(model, prompt, **options):
    with LLM(model, num_threads=1, **options) as llm:
        return prompt_scores(llm, prompt)


def distance(model, prompt, options, **parallel):
    whole = scores(model, prompt, **options)
    return np.abs(scores(model, prompt, **options, **parallel) - whole).mean()


def test_two_ranks_agree_with_one_process_until_one_is_killed(traffic, expected, tmp_path):
    disk = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path)}}
    adapter = traffic.requests[3][2]
    with LLM(traffic.model, num_threads=1, enable_lora=True) as llm:
        whole = prompt_scores(llm, TOKENS, lora_request=adapter)
    with spawned() as workers:
        llm = LLM(traffic.model, tensor_parallel_size=2, kv_transfer_config=disk, **FEATURES)
    with llm:
        assert_only_loopback(workers)
        assert np.abs(prompt_scores(llm, TOKENS, lora_request=adapter) - whole).mean() < 0.01
        bits = traffic.bits(llm)
        assert [[ids for ids, _ in choices] for _, choices in bits] == [
            [ids for ids, _ in choices] for _, choices in expected
        ]
        assert llm.stats().num_accepted_tokens > 0

        # Alone, and from the disk, where each rank has put its own heads.
        llm.reset_prefix_cache()
        assert traffic.bits(llm, slice(-1, None)) == bits[-1:]
        assert llm.stats().num_transferred_tokens == 128

        threading.Timer(0.1, workers[1].kill).start()
        with pytest.raises(EngineStoppedError, match=r"rank 1 .* SIGKILL"):
            llm.generate(["a"] * 16, ENDLESS)
        assert_all_end(workers)


def test_a_size_that_does_not_divide_is_refused_before_any_process_starts(tiny_model):
    with spawned() as left, pytest.raises(ConfigError, match="the sizes that work are 1, 2, 4"):
        LLM(tiny_model, tensor_parallel_size=3)
    assert left == []


@pytest.mark.parametrize("size", [2, 3, 4])
def test_host_arrays_are_summed_in_the_order_of_the_ranks(size, monkeypatch):
    import torch.distributed as dist

    from tokenmill.backends.torch.collectives import TorchGroup

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, rng = dist.HashStore(), np.random.default_rng(0)
    shapes = [(1, 1), (3, 64), (0, 64), (1001, 257), (2, 64)]
    cases = [rng.standard_normal((size, *shape), np.float32) for shape in shapes]
    sums = [sum(terms[1:], start=terms[0]) for terms in cases]
    done = threading.Barrier(size)

    def run(rank):
        gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=60))
        group = TorchGroup("", gloo)
        for terms in cases:
            group.all_reduce(terms[rank])
        done.wait(60)

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(run, range(size)))
    for terms, total in zip(cases, sums, strict=True):
        assert all(np.array_equal(each, total) for each in terms)


@pytest.mark.slow
def test_a_real_model_splits_three_ways(smol_model):
    assert distance(smol_model, TEXT, {}, tensor_parallel_size=3) < 0.01


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in instruction_sets(), reason="needs 16-bit activations")
def test_a_quantized_checkpoint_is_split_on_its_own_grid(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CPU_ISA", "avx2")
    config = CONFIG | {"hidden_size": 256, "intermediate_size": 512}
    kind = gguf.GGMLQuantizationType.Q8_0
    tensors = {
        name: (gguf.quantize(tensor, kind), kind) if tensor.ndim == 2 else tensor
        for name, tensor in gguf_tensors(llama_tensors(config), config).items()
    }
    model = write_gguf(tmp_path / "q8.gguf", tensors, config=config)
    prompt = {"prompt_token_ids": list(range(5, 205))}
    assert distance(model, prompt, {}, tensor_parallel_size=2) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_ranks_lose_no_more_to_quantization_than_one_process(smol_model, quantization):
    """8-bit activations turn any change in a last bit into other roundings, about 0.05 apart on
    this model. So ranks cannot be within 0.01 of one process, only as near the unquantized one."""
    exact = scores(smol_model, TEXT)
    one, three = (
        np.abs(scores(smol_model, TEXT, quantization=quantization, tensor_parallel_size=n) - exact)
        for n in (1, 3)
    )
    assert three.mean() < 1.25 * one.mean()


@pytest.mark.slow
def test_four_ranks_share_two_kv_heads(tiny_model):
    assert distance(tiny_model, TOKENS, {}, tensor_parallel_size=4) < 0.01


@pytest.mark.slow
def test_experts_are_split():
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    assert distance(model, TEXT, {}, tensor_parallel_size=2) < 0.01


@pytest.mark.slow
def test_the_torch_backend_sums_in_the_same_group(tiny_model):
    options = {"backend": "torch", "dtype": "float32"}
    assert distance(tiny_model, TOKENS, options, tensor_parallel_size=2) < 0.01


@pytest.mark.slow
def test_stages_and_replicas_change_no_bit_of_what_ranks_give(traffic, tmp_path):
    with LLM(traffic.model, tensor_parallel_size=2, num_threads=1, enable_lora=True) as llm:
        ranks_alone = traffic.bits(llm)
    disk = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path)}}
    sizes = {f"{kind}_parallel_size": 2 for kind in ("tensor", "pipeline", "data")}
    with LLM(traffic.model, kv_transfer_config=disk, **sizes, **FEATURES) as llm:
        assert traffic.bits(llm) == ranks_alone
        llm.reset_prefix_cache()
        assert traffic.bits(llm) == ranks_alone
        assert llm.stats().num_transferred_tokens >= 128
