from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.support.constraints import builder, random_reply
from tokenmill import LLM, SamplingParams
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.generate import constraints
from tokenmill.frontend.types.structured import StructuredOutputsParams as Form


def test_bad_words_are_built_once_for_all_choices_and_prompts_and_have_a_limit(tiny_model):
    words = [f"word {i}" for i in range(2000)]
    params = SamplingParams(n=16, max_tokens=1, bad_words=words)
    limit = len("".join(words))
    with (
        LLM(tiny_model, kv_cache_memory_bytes=2**22, max_bad_words_chars=limit) as llm,
        mock.patch.object(constraints, "BadWords", wraps=constraints.BadWords) as built,
    ):
        outputs = llm.generate(["a", "b", "c"], params, use_tqdm=False)
        assert [len(output.outputs) for output in outputs] == [16] * 3
        with pytest.raises(InvalidRequestError, match="max_bad_words_chars"):
            llm.generate("a", SamplingParams(bad_words=[*words, "x"]))
        assert built.call_count == 1


def test_max_schema_steps_bounds_formats_and_tools(tiny_model):
    schema = {"properties": {"a": {"not": {"const": 1}}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    with LLM(tiny_model, kv_cache_memory_bytes=2**22, max_schema_steps=5) as llm:
        with pytest.raises(InvalidRequestError, match="max_schema_steps"):
            llm.generate("a", SamplingParams(structured_outputs=Form(json=schema)))
        with pytest.raises(InvalidRequestError, match="max_schema_steps"):
            llm.chat([{"role": "user", "content": "a"}], tools=[tool], tool_choice="required")


def test_a_fork_copies_the_matcher_only_at_its_first_token():
    start = builder().build(Form(regex="a[0-9]"))
    fork = start.fork()
    assert fork.mask() is start.mask()
    assert fork._matcher is start._matcher
    fork.advance(81)
    assert fork._matcher is not start._matcher


def test_forks_run_in_several_threads_as_they_do_alone():
    start = builder().build(Form(regex=r"(\w{1,3} ){5}"), bad_words=["a b"])

    def reply(seed):
        return random_reply(start.fork(), seed)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(reply, range(8)))
    assert together == [reply(seed) for seed in range(8)]
    assert len(set(together)) == 8
