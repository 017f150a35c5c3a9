"""Each way to spread a model over real devices, against one CPU process: `make test-devices`.

Too few devices is a failure and not a skip, so that a broken runner cannot pass.
"""

import os

import numpy as np
import pytest

from tests.support.connectors import transfer_config
from tests.support.models import write_llama
from tests.support.parallel import prompt_scores
from tokenmill import LLM, SamplingParams

DEVICE = os.environ.get("TOKENMILL_TEST_DEVICE")
COUNT = int(os.environ.get("TOKENMILL_TEST_DEVICES", "1"))
SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 64}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 4}
SMALL = {"dtype": "float16", "num_threads": 1, "max_num_seqs": 8, "max_num_batched_tokens": 128}
SMALL |= {"kv_cache_memory_bytes": 2**26}
PROMPTS = [np.random.default_rng(n).integers(100, 40_000, n).tolist() for n in (1, 17, 70, 200)]
GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
BOUND = 0.01
"""On the mean difference of logprobs."""

pytestmark = pytest.mark.skipif(not DEVICE, reason="needs devices: make test-devices")


def layouts():
    """(ranks, stages, replicas, executor), each of which takes all devices."""
    if COUNT == 1:
        return [(1, 1, 1, None), (1, 1, 1, "mp"), (1, 1, 1, "ray")]
    stages = min(COUNT, 4)
    return [
        (COUNT, 1, 1, "mp"),
        (COUNT // stages, stages, 1, "mp"),
        (COUNT // 2, 1, 2, "mp"),
        (COUNT // 2, 2, 1, "ray"),
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("wide"), **SHAPE)


@pytest.fixture(scope="module")
def reference(model):
    with LLM(model, device="cpu", **SMALL) as llm:
        yield llm


def distance(reference, outputs):
    """The reference scores the tokens that were drawn, so a near tie cannot part the two."""
    differences = []
    for output in outputs:
        (reply,) = output.outputs
        ours = [at[id_].logprob for id_, at in zip(reply.token_ids, reply.logprobs, strict=True)]
        whole = {"prompt_token_ids": [*output.prompt_token_ids, *reply.token_ids]}
        differences += list(prompt_scores(reference, whole)[-GREEDY.max_tokens :] - ours)
    return np.abs(differences).mean()


@pytest.mark.parametrize(("ranks", "stages", "replicas", "executor"), layouts())
def test_a_layout_agrees_with_the_cpu_and_loads_what_it_saved(
    model, reference, tmp_path, ranks, stages, replicas, executor
):
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    with LLM(
        model,
        device=DEVICE,
        tensor_parallel_size=ranks,
        pipeline_parallel_size=stages,
        data_parallel_size=replicas,
        distributed_executor_backend=executor,
        kv_transfer_config=transfer_config("disk", path=str(tmp_path)),
        **SMALL,
    ) as llm:
        assert distance(reference, llm.generate(prompts, GREEDY, use_tqdm=False)) < BOUND
        llm.reset_prefix_cache()
        loaded = llm.generate(prompts, GREEDY, use_tqdm=False)
    assert [output.num_cached_tokens for output in loaded] == [0, 16, 64, 192]
    assert distance(reference, loaded) < BOUND
