"""A child of `fork` has none of an engine's threads, and is told so. Its parent goes on."""

import asyncio
import multiprocessing

import pytest

from tests.support.streams import PROMPT, collect
from tokenmill import LLM, AsyncLLM, SamplingParams, StructuredOutputsParams
from tokenmill.errors import EngineStoppedError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def passes_in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


def test_an_async_llm_names_the_fork(tiny_model):
    def check():
        calls = collect(llm.generate(PROMPT)), llm.tokenize(PROMPT), llm.reset_prefix_cache()
        for call in (*calls, llm.check_health(), collect(llm.stream(prepared))):
            with pytest.raises(EngineStoppedError, match="after fork"):
                asyncio.run(call)
        assert not llm.is_running
        llm.shutdown()

    with AsyncLLM(tiny_model, num_threads=1) as llm:
        prepared = asyncio.run(llm.prepare(PROMPT))
        assert passes_in_a_child(check)
        assert asyncio.run(collect(llm.stream(prepared)))[-1].finished


@pytest.mark.parametrize(
    "option",
    [
        "kv_transfer_config",
        "distributed_executor_backend",
        pytest.param("data_parallel_size", marks=pytest.mark.slow),
    ],
)
def test_an_llm_with_threads_names_the_fork(tiny_model, tmp_path, option):
    def check():
        for call in (lambda: llm.generate(PROMPT), llm.reset_prefix_cache):
            with pytest.raises(EngineStoppedError, match="after fork"):
                call()
        llm.close()

    disk = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(tmp_path)}}
    values = {"kv_transfer_config": disk, "distributed_executor_backend": "mp"}
    with LLM(tiny_model, num_threads=1, **{option: values.get(option, 2)}) as llm:
        assert passes_in_a_child(check)
        assert llm.generate(PROMPT)[0].finished


def test_an_llm_with_its_worker_in_the_process_still_works(llm):
    def reply():
        grammar = StructuredOutputsParams(regex="[a-z ]+")
        (output,) = llm.generate(PROMPT, SamplingParams(seed=1, structured_outputs=grammar))
        return output.outputs[0].text

    def check():
        assert reply() == expected

    expected = reply()
    assert passes_in_a_child(check)
