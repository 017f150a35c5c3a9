import asyncio
import threading

import pytest

from tests.support.adapters import llama_modules, write_adapter
from tests.support.models import TINY_LLAMA
from tokenmill import LLM, AsyncLLM, LoRARequest, SamplingParams
from tokenmill.errors import InvalidRequestError
from tokenmill.lora import store

MODULES = llama_modules(TINY_LLAMA)
PROMPT = "The mill stood by the river, and its wheel turned all night. " * 3
PARAMS = SamplingParams(seed=1, max_tokens=6, logprobs=1, ignore_eos=True)
OPTIONS = {"enable_lora": True, "max_loras": 2, "max_model_len": 128, "num_threads": 1}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    kinds = [{}, {"rank": 16}, {"rank": 1}, {"targets": ["v_proj"]}, {"targets": ["down_proj"]}]
    return [
        LoRARequest(
            f"a{i}", i + 1, write_adapter(tmp_path_factory.mktemp("a"), MODULES, seed=i, **k)
        )
        for i, k in enumerate(kinds)
    ]


@pytest.fixture(scope="module")
def adaptable(tiny_model):
    with LLM(tiny_model, **OPTIONS) as llm:
        yield llm


def alone(llm, adapter):
    llm.reset_prefix_cache()
    return llm.generate(PROMPT, PARAMS, lora_request=adapter)[0].outputs


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_bits_do_not_depend_on_neighbours_or_slots(tiny_model, adapters, quantization):
    with LLM(tiny_model, quantization=quantization, max_num_batched_tokens=50, **OPTIONS) as llm:
        expected = [alone(llm, adapter) for adapter in (None, *adapters)]
        assert len({outputs[0].cumulative_logprob for outputs in expected}) == 6
        batch = llm.generate([PROMPT] * 12, PARAMS, lora_request=[None, *adapters] * 2)
    assert [output.outputs for output in batch] == expected * 2
    assert [output.lora_request for output in batch] == [None, *adapters] * 2


def test_enabling_adapters_changes_no_bit_of_the_base_model(adaptable, llm):
    assert alone(adaptable, None) == alone(llm, None)


def test_the_prefix_cache_goes_by_content(adaptable, adapters, tmp_path):
    expected = alone(adaptable, adapters[1])
    adaptable.reset_prefix_cache()

    def run(adapter):
        return adaptable.generate(PROMPT, PARAMS, lora_request=adapter)[0]

    request = LoRARequest("a0", 1, write_adapter(tmp_path, MODULES))
    assert [run(each).num_cached_tokens for each in (None, adapters[0])] == [0, 0]
    assert run(request).num_cached_tokens > 0
    write_adapter(tmp_path, MODULES, seed=1, rank=16)
    output = run(request)
    assert (output.num_cached_tokens, output.outputs) == (0, expected)


def test_chat_takes_an_adapter(adaptable, adapters):
    (output,) = adaptable.chat([{"role": "user", "content": "Hi"}], PARAMS, False, adapters[0])
    (same,) = adaptable.generate(output.prompt_token_ids, PARAMS, lora_request=adapters[0])
    (base,) = adaptable.generate(output.prompt_token_ids, PARAMS)
    assert output.outputs == same.outputs != base.outputs


def test_misuse_is_refused(llm, adaptable, adapters):
    with pytest.raises(InvalidRequestError, match="enable_lora"):
        llm.generate(PROMPT, lora_request=adapters[0])
    with pytest.raises(InvalidRequestError, match="lora_request must be a list with one item"):
        adaptable.generate([PROMPT] * 2, lora_request=adapters)


def test_reading_an_adapter_pauses_no_other_request(tiny_model, adaptable, adapters, monkeypatch):
    expected = [alone(adaptable, adapter) for adapter in adapters[:2]]
    release, open_adapter = threading.Event(), store.open_adapter

    def slow_open(place, hub):
        assert place != adapters[0].path or release.wait(60)
        return open_adapter(place)

    async def reply(llm, adapter):
        return [each async for each in llm.generate(PROMPT, PARAMS, lora_request=adapter)][-1]

    async def main():
        async with AsyncLLM(tiny_model, **OPTIONS) as llm:
            slow = asyncio.create_task(reply(llm, adapters[0]))
            await asyncio.sleep(0)
            quick = await reply(llm, adapters[1])
            assert not slow.done()
            release.set()
            return [(await slow).outputs, quick.outputs]

    monkeypatch.setattr(store, "open_adapter", slow_open)
    assert asyncio.run(main()) == expected


def test_a_pooling_model_takes_adapters(tiny_model, adapters):
    with LLM(tiny_model, runner="pooling", **OPTIONS) as llm:
        chosen = [None, *adapters]
        expected = [llm.embed(PROMPT, lora_request=each)[0].outputs for each in chosen]
        llm.reset_prefix_cache()
        assert [each.outputs for each in llm.embed([PROMPT] * 6, lora_request=chosen)] == expected
        assert len({each.embedding[0] for each in expected}) == 6
        scores = llm.score(PROMPT, [PROMPT] * 6, lora_request=chosen)
        assert [each.outputs.score for each in scores] == pytest.approx([1] * 6)
