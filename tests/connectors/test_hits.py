"""Whole engines: a hit changes no bit, only the same arithmetic hits, and no fault shows."""

import os
import shutil
import signal

import numpy as np
import pytest

from tests.support.adapters import llama_modules, write_adapter
from tests.support.connectors import transfer_config
from tests.support.models import TINY_LLAMA, llama_tensors, write_llama
from tokenmill import LLM, LoRARequest, SamplingParams

PROMPT = np.random.default_rng(0).integers(100, 40_000, 200).tolist()
WHOLE = 192
"""The prompt's tokens that lie in full blocks."""
PARAMS = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=2)


def start(model, connector=None, **options):
    options = {"num_threads": 1, "kv_cache_memory_bytes": 2**24} | options
    return LLM(model, kv_transfer_config=connector, **options)


def ask(llm, prompt=PROMPT, salt=None, **request):
    """The tokens that came from a cache, and the reply's bits."""
    prompt = {"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {})
    (output,) = llm.generate(prompt, PARAMS, use_tqdm=False, **request)
    return output.num_cached_tokens, [(list(c.token_ids), c.logprobs) for c in output.outputs]


def run(model, connector=None, **options):
    with start(model, connector, **options) as llm:
        return ask(llm)


@pytest.fixture(scope="module")
def expected(tiny_model):
    return run(tiny_model)[1]


@pytest.fixture
def disk(tmp_path):
    return transfer_config("disk", path=str(tmp_path / "kv"))


@pytest.fixture
def filled(tiny_model, disk, expected):
    assert run(tiny_model, disk) == (0, expected)
    return disk


def test_a_hit_after_a_restart_changes_no_bit(tiny_model, store, expected):
    connector = transfer_config(**store)
    assert run(tiny_model, connector, max_num_batched_tokens=37) == (0, expected)
    with start(tiny_model, connector, num_threads=2) as llm:
        assert ask(llm) == (WHOLE, expected)
        assert llm.stats().num_transferred_tokens == WHOLE


def test_prompts_that_share_a_part_hit_together_in_a_tight_cache(tiny_model, filled):
    prompts = [{"prompt_token_ids": PROMPT[:n] + [7] * 20} for n in (200, 64, 200, 130, 3, 192)]

    def generate(connector, **options):
        with start(tiny_model, connector, **options) as llm:
            outputs = llm.generate(prompts, PARAMS, use_tqdm=False)
            assert (llm.stats().num_transferred_tokens > 0) == bool(connector)
            return [output.outputs[0].logprobs for output in outputs]

    assert generate(filled, kv_cache_memory_bytes=16 * 4096) == generate(None)


def test_a_copy_of_the_model_hits_until_one_weight_is_edited(
    tiny_model, filled, expected, tmp_path
):
    copy = shutil.copytree(tiny_model, tmp_path / "copy", copy_function=shutil.copyfile)
    assert run(copy, filled) == (WHOLE, expected)
    file, tensors = copy / "model.safetensors", llama_tensors(TINY_LLAMA)
    facts = file.stat()
    tensors["model.layers.0.self_attn.v_proj.weight"][5, 5] = 3
    write_llama(copy, tensors)
    os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert file.stat().st_size == facts.st_size
    assert run(copy, filled) == run(copy)


def test_another_config_never_hits(filled, tmp_path):
    assert run(write_llama(tmp_path / "other", rope_theta=500.0), filled)[0] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int8"},
        {"dtype": "float16"},
        {"kv_cache_dtype": "int8"},
        {"backend": "torch"},
    ],
    ids=str,
)
def test_other_arithmetic_hits_only_its_own_entries(tiny_model, filled, options):
    num_cached, bits = run(tiny_model, filled, **options)
    assert num_cached == 0
    num_cached, again = run(tiny_model, filled, **options)
    assert num_cached == WHOLE
    if "backend" in options:  # PyTorch's bits depend on the batch
        assert again[0][0] == bits[0][0]
    else:
        assert again == bits


@pytest.mark.slow
def test_a_compiled_model_does_not_take_an_eager_ones_entries(tiny_model, disk, tmp_path):
    options = {"backend": "torch", "compilation_config": {"mode": 2, "cache_dir": str(tmp_path)}}
    assert run(tiny_model, disk, backend="torch")[0] == 0
    assert run(tiny_model, disk, enforce_eager=True, **options)[0] == WHOLE
    assert run(tiny_model, disk, **options)[0] == 0


def test_a_salt_hits_only_its_own_entries(tiny_model, filled, expected):
    with start(tiny_model, filled) as llm:
        assert ask(llm, salt="one") == (0, expected)
    with start(tiny_model, filled) as llm:
        assert ask(llm, salt="two") == (0, expected)
        assert ask(llm, salt="one") == (WHOLE, expected)


def test_damage_is_recomputed_and_mended(tiny_model, filled, expected, tmp_path):
    for file in sorted(tmp_path.rglob("*.kv"))[::3]:
        entry = bytearray(file.read_bytes())
        entry[2000] ^= 64
        file.write_bytes(entry)
    num_cached, bits = run(tiny_model, filled)
    assert (num_cached < WHOLE, bits) == (True, expected)
    assert run(tiny_model, filled) == (WHOLE, expected)


@pytest.mark.parametrize("role", ["kv_both", "kv_producer"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hanging"])
def test_a_failed_server_fails_no_request(tiny_model, redis_server, expected, role, fault):
    redis_server.process.send_signal(fault)
    connector = transfer_config("redis", role, url=redis_server.url, timeout=0.2)
    with start(tiny_model, connector) as llm:
        assert ask(llm) == ask(llm, salt="again") == (0, expected)


def test_a_consumer_finds_the_blocks_as_soon_as_the_producer_answers(tiny_model, store, expected):
    with (
        start(tiny_model, transfer_config(role="kv_producer", **store)) as producer,
        start(tiny_model, transfer_config(role="kv_consumer", **store)) as consumer,
    ):
        producer.generate({"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=1))
        assert ask(consumer) == (WHOLE, expected)
        ask(consumer, salt="its own")
        consumer.reset_prefix_cache()
        assert ask(consumer, salt="its own") == (0, expected)


def test_an_adapter_hits_by_its_contents_and_not_by_its_name(tiny_model, filled, tmp_path):
    def answer(connector, folder, seed):
        path = write_adapter(tmp_path / folder, llama_modules(TINY_LLAMA), seed=seed)
        with start(tiny_model, connector, enable_lora=True) as llm:
            return ask(llm, lora_request=LoRARequest("one name", 1, path))

    _, bits = answer(None, "a", seed=0)
    assert answer(filled, "a", seed=0) == (0, bits)
    assert answer(filled, "b", seed=0) == (WHOLE, bits)
    assert answer(filled, "a", seed=1) == answer(None, "a", seed=1)


@pytest.mark.parametrize("case", ["mistral", "gemma3", "phi4-long"])
def test_windows_and_long_rotaries_change_no_bit(disk, tmp_path, case):
    from tests.support.families import write_family

    model = write_family(tmp_path / "model", case)
    prompt = [token % 290 + 5 for token in PROMPT]
    prompts = [prompt, prompt[:120], prompt[:40]]

    def answers(connector, **options):
        with start(model, connector, **options) as llm:
            return [(ask(llm, each), llm.reset_prefix_cache())[0] for each in prompts]

    bits = [each for _, each in answers(None)]
    assert [each for _, each in answers(disk, max_num_batched_tokens=50)] == bits
    assert answers(disk) == list(zip((WHOLE, 112, 32), bits, strict=True))


def test_speculation_changes_no_bit_after_a_hit(tiny_model, filled, expected):
    drafts = {"model": tiny_model, "num_speculative_tokens": 3}
    assert run(tiny_model, filled, speculative_config=drafts) == (WHOLE, expected)


@pytest.mark.parametrize(
    "split",
    ["pipeline_parallel_size", pytest.param("tensor_parallel_size", marks=pytest.mark.slow)],
)
def test_shards_hit_only_their_own_entries_and_only_together(tiny_model, filled, tmp_path, split):
    unsplit = set(tmp_path.rglob("*.kv"))
    with start(tiny_model, filled, **{split: 2}) as llm:
        num_cached, bits = ask(llm)
    assert num_cached == 0
    assert split == "tensor_parallel_size" or bits == run(tiny_model)[1]
    with start(tiny_model, filled, **{split: 2}) as llm:
        assert ask(llm) == (WHOLE, bits)
        llm.reset_prefix_cache()
        min(set(tmp_path.rglob("*.kv")) - unsplit).unlink()  # one worker's share of one block
        num_cached, again = ask(llm)
    assert (num_cached < WHOLE, again) == (True, bits)


def test_other_kernels_never_hit(tiny_model, filled, monkeypatch):
    from tokenmill.backends.cpu import _native

    if _native.instruction_sets() == ["portable"]:
        pytest.skip("this CPU runs only one set of kernels")
    monkeypatch.setenv("TOKENMILL_CPU_ISA", "portable")
    assert run(tiny_model, filled)[0] == 0
