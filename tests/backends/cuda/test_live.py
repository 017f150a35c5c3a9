"""Updates and sleep on the CUDA backend, whose graphs hold the addresses of weights and caches."""

import pytest

from tests.support.cuda import exhaustive
from tests.support.families import CONFIGS, random_network, save
from tests.support.live import Pair, open_llm, run
from tokenmill import SamplingParams
from tokenmill.backends.torch.cuda.backend import CudaBackend

pytestmark = pytest.mark.usefixtures("no_warm_up")

OPTIONS = {"device": "cuda", "dtype": "float32", "max_num_batched_tokens": 8, "max_num_seqs": 1}
OPTIONS |= {"enable_sleep_mode": True, "compilation_config": {"cudagraph_capture_sizes": [1]}}


def bits(llm):
    params = SamplingParams(max_tokens=2, logprobs=1, temperature=0)
    return run(llm, {"prompt_token_ids": [5, 6, 7]}, params).outputs[0]


@pytest.mark.parametrize(
    "quantization", ["int8", *(pytest.param(q, marks=exhaustive) for q in (None, "fp8"))]
)
def test_graphs_see_new_weights_and_are_captured_again_after_sleep(
    tmp_path, gpu, monkeypatch, quantization
):
    pair, backends, start = Pair(tmp_path, num_hidden_layers=1), [], CudaBackend.start
    monkeypatch.setattr(
        CudaBackend, "start", lambda b, *args: backends.append(b) or start(b, *args)
    )
    with open_llm(pair.new, quantization=quantization, **OPTIONS) as llm:
        expected = bits(llm)
    with open_llm(pair.old, quantization=quantization, **OPTIONS) as llm:
        ops, first = backends[-1].ops, bits(llm)
        large = [m for w in ops.weights.table if w.role != "exact" for m in w.memory]
        counts = gpu and (gpu.pool.captures, gpu.pool.replays)
        llm.update_weights(pair.new_tensors)
        assert bits(llm) == expected != first
        assert not gpu or (gpu.pool.captures == counts[0] and gpu.pool.replays > counts[1])
        for level, after in (1, expected), (2, first):
            llm.sleep(level)
            assert not any(t.untyped_storage().nbytes() for t in (*large, *ops.cache.pools))
            llm.wake_up()
            if level == 2:
                llm.update_weights(pair.old)
            assert bits(llm) == after
        assert not gpu or gpu.pool.captures == counts[0] + 2


def test_experts_on_the_host(tmp_path):
    pytest.importorskip("tokenmill.backends.cpu._native")
    network = random_network(CONFIGS["mixtral"] | {"num_hidden_layers": 1})
    old = save(network, tmp_path / "old")
    experts = {name: -p for name, p in network.named_parameters() if "experts" in name}
    options = OPTIONS | {"cpu_offload_gb": 1, "compilation_config": None, "enforce_eager": True}
    with open_llm(old, **options) as llm:
        first = bits(llm)
        llm.update_weights(experts)
        updated = bits(llm)
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(network.named_parameters())
        assert bits(llm) == first != updated
    network.load_state_dict(experts, strict=False)
    with open_llm(save(network, tmp_path / "new"), **options) as llm:
        assert bits(llm) == updated
