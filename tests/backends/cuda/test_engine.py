"""The whole engine on the CUDA backend, against the same engine on a CPU."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.adapters import write_adapter
from tests.support.cuda import exhaustive, write_model
from tests.support.fake_graphs import FakeGraphPool
from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.backends.torch.cuda.runner import CudaRunner
from tokenmill.speculation.costs import StepCosts
from tokenmill.speculation.proposer import graded
from tokenmill.worker import draft_head

HAS_NATIVE = importlib.util.find_spec("tokenmill.backends.cpu._native") is not None
PROMPTS = [[5, 6, 7, 8] * 4 + [5, 6], [9], [200, 31, 77]]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=0),
    SamplingParams(seed=1, top_k=20, top_p=0.9, max_tokens=4, logprobs=0),
    SamplingParams(seed=2, repetition_penalty=1.5, max_tokens=2, logprobs=0),
]
RARE_BLOCKS = ["cohere", "olmo3", "ministral3", "gemma4", "gemma4-moe"]
SIZES = {"cudagraph_capture_sizes": [1, 4, 8]}
PADDED = {"disable_padding_cpu": False, "padding_stride_threshold": 0}
PADDED |= {"padding_alignment_bytes": 1024}
"""Inductor pads the rows of its buffers, as by default it does only to wide ones on a GPU."""
COMMON = {"dtype": "float32", "num_threads": 1, "max_num_seqs": 4, "max_num_batched_tokens": 12}
COMMON |= {"kv_cache_memory_bytes": 1 << 20}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def on_cpu(model, **options):
    return LLM(model, device="cpu", backend="cpu" if HAS_NATIVE else "torch", **COMMON | options)


def on_gpu(model, **options):
    return LLM(model, device="cuda", **COMMON | {"compilation_config": SIZES} | options)


def answers(llm, prompts=PROMPTS, params=PARAMS, **options):
    """The tokens, and every logprob."""
    with llm:
        prompts = [{"prompt_token_ids": ids} for ids in prompts]
        outputs = llm.generate(prompts, params, use_tqdm=False, **options)
    rows = [
        row for o in outputs for row in [*(o.prompt_logprobs or ())[1:], *o.outputs[0].logprobs]
    ]
    logprobs = [row[token].logprob for row in rows for token in sorted(row)]
    return [list(output.outputs[0].token_ids) for output in outputs], logprobs


def assert_agree(actual, expected):
    """The native cache is in float16."""
    assert actual[0] == expected[0]
    np.testing.assert_allclose(actual[1], expected[1], atol=0.01)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="default"),
        pytest.param({"async_scheduling": False}, id="one deep", marks=exhaustive),
        pytest.param(
            {"enforce_eager": True, "compilation_config": None}, id="eager", marks=exhaustive
        ),
    ],
)
def test_replies_match(model, gpu, options):
    assert_agree(answers(on_gpu(model, **options)), answers(on_cpu(model)))
    assert gpu is None or (gpu.pool.replays > 0) == ("enforce_eager" not in options)


@pytest.mark.usefixtures("no_warm_up")
def test_adapters_and_drafts_run_in_graphs(model, gpu, tmp_path):
    def run(open_llm, **options):
        llm = open_llm(model, enable_lora=True, max_loras=2, max_lora_rank=4, **options)
        modules = llm.model_config.linear_modules
        embedding = {"model.embed_tokens": modules["lm_head"][::-1]}
        path = write_adapter(tmp_path, modules | embedding)
        # The bias makes the reply continue the prompt's pattern, so that there are drafts.
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, logit_bias={5: 50})
        adapters = [LoRARequest("a", 1, path), None]
        return answers(llm, [[5, 5, 5], [5, 5]], params, lora_request=adapters)

    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    sizes = {"cudagraph_capture_sizes": [6]}
    assert_agree(run(on_gpu, speculative_config=speculation, compilation_config=sizes), run(on_cpu))
    assert gpu is None or 0 < gpu.pool.replays < 4  # fewer steps than tokens


@exhaustive
def test_a_draft_model_shares_the_device(model):
    speculation = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    assert_agree(answers(on_gpu(model, speculative_config=speculation)), answers(on_cpu(model)))


@exhaustive
@pytest.mark.parametrize(
    "config",
    [
        pytest.param({"mode": 3}, id="pieces"),
        pytest.param({"mode": 3, "cudagraph_mode": "FULL"}, id="full"),
        pytest.param({"compile_sizes": [4], "inductor_compile_config": PADDED}, id="padded"),
        pytest.param({"mode": 2}, id="mode 2"),
        pytest.param({"mode": 1}, id="mode 1"),
    ],
)
def test_compiled_replies_match_on_another_thread(model, gpu, tmp_path, config):
    if gpu:
        gpu.pool = FakeGraphPool()  # Inductor's C++ kernels cannot be recorded
    llm = on_gpu(model, compilation_config=config | SIZES | {"cache_dir": str(tmp_path)})
    with torch.compiler.set_stance("fail_on_recompile"), ThreadPoolExecutor(1) as thread:
        actual = thread.submit(answers, llm).result()
    assert_agree(actual, answers(on_cpu(model)))


@exhaustive
@pytest.mark.parametrize("quantization", [None, "int4", "fp8"])
def test_a_deterministic_reply_has_the_same_bits_alone_and_in_a_crowd(model, quantization):
    options = {"deterministic": True, "dtype": "bfloat16", "quantization": quantization}
    (tokens, *_), logprobs = answers(on_gpu(model, **options))
    alone = on_gpu(model, max_num_batched_tokens=7, **options)
    (same_tokens,), same_logprobs = answers(alone, PROMPTS[:1], PARAMS[:1])
    assert (same_tokens, same_logprobs) == (tokens, logprobs[: len(same_logprobs)])


@exhaustive
@pytest.mark.usefixtures("no_warm_up")
@pytest.mark.parametrize(
    "case",
    ["gemma2", "qwen3-moe-mixed", "gpt2", "llama-odd", "glm4-moe", "gpt-oss", "glm4-moe-lite"],
)
def test_other_families_match(tmp_path, case):
    pytest.importorskip("gguf")
    from tests.support.families import write_family

    folder = write_family(tmp_path, case)
    prompts, params = [list(range(10, 50))], PARAMS[:1]
    actual = answers(
        on_gpu(folder, compilation_config={"cudagraph_capture_sizes": [1, 12]}), prompts, params
    )
    assert_agree(actual, answers(on_cpu(folder), prompts, params))


@exhaustive
def test_embeddings_match(model):
    def embed(llm):
        with llm:
            return [output.outputs.embedding for output in llm.embed(["abc", "d"], use_tqdm=False)]

    actual, expected = (embed(make(model, runner="pooling")) for make in (on_gpu, on_cpu))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@exhaustive
@pytest.mark.parametrize("case", ["distilbert", "mpnet", "modernbert", "nomic"])
def test_an_encoders_token_labels_match_the_cpu(tmp_path, no_warm_up, case):
    kind = pytest.importorskip("transformers").AutoModelForTokenClassification
    from tests.support.families import ENCODER_CONFIGS, PROMPT, random_network, save

    def classify(make):
        with make(model) as llm:
            outputs = llm.encode([PROMPT[:25], PROMPT[25:28]], use_tqdm=False)
        return np.vstack([output.outputs.data for output in outputs])

    model = save(random_network(ENCODER_CONFIGS[case], kind), tmp_path)
    np.testing.assert_allclose(classify(on_gpu), classify(on_cpu), atol=2e-3)


@pytest.mark.parametrize(
    "case", ["lfm2-biases", *(pytest.param(c, marks=exhaustive) for c in RARE_BLOCKS)]
)
def test_other_blocks_match_the_cpu(tmp_path, no_warm_up, case):
    pytest.importorskip("transformers")
    from tests.support.families import write_family

    model = write_family(tmp_path, case)
    assert_agree(answers(on_gpu(model)), answers(on_cpu(model)))


@pytest.mark.parametrize(
    "config",
    [
        pytest.param({"cudagraph_capture_sizes": [1, 8]}, id="graphs"),
        pytest.param({"mode": 3} | SIZES, id="pieces", marks=exhaustive),
    ],
)
@pytest.mark.parametrize("method", ["eagle3", pytest.param("mtp", marks=exhaustive)])
def test_a_head_drafts_several_tokens_before_the_host_reads_one(
    tmp_path, no_warm_up, monkeypatch, gpu, method, config
):
    transformers = pytest.importorskip("transformers")
    from tests.support.draft_heads import Eagle3, Mtp
    from tests.support.families import CONFIGS, random_network, save

    speculation = {"method": method, "num_speculative_tokens": 3}
    if method == "mtp":
        network = random_network(CONFIGS["qwen3.5"])
        model = Mtp(network).randomize().add_to(save(network, tmp_path))
    else:
        model = write_model(tmp_path)
        network = SimpleNamespace(config=transformers.AutoConfig.from_pretrained(model))
        head = Eagle3(network, range(0, 320, 2), eagle_aux_hidden_state_layer_ids=[0, 1, 2])
        speculation["model"] = head.randomize().save(tmp_path / "head")
    if gpu and "mode" in config:
        monkeypatch.setattr(gpu, "graph_pool", FakeGraphPool)  # One for each program, as on a GPU.
        config = config | {"cache_dir": str(tmp_path / "cache")}
    events, guesses, launch = [], [], CudaRunner.launch

    def noting_launch(self, program, batch, sampling=None):
        events.append(program)
        read = launch(self, program, batch, sampling)
        return lambda: (events.append("read"), read())[1]

    def noting_guess(*pair):
        guesses.append(pair)
        return graded(*pair)

    monkeypatch.setattr(CudaRunner, "launch", noting_launch)
    monkeypatch.setattr(draft_head, "graded", noting_guess)
    monkeypatch.setattr(StepCosts, "__call__", lambda self, num_tokens: 1.0)
    monkeypatch.setattr(StepCosts, "is_untried", lambda self, num_tokens: False)
    monkeypatch.setattr(draft_head.HeadProposer, "round_cost", lambda self, count: 0.0)
    monkeypatch.setattr("tokenmill.speculation.speculator._MIN_PRICE", -1.0)
    request = PROMPTS[2:], SamplingParams(temperature=0, max_tokens=5, logprobs=0)
    expected = answers(on_cpu(model, speculative_config=speculation), *request)
    expected_guesses, guesses[:] = guesses[:3], []
    llm = on_gpu(model, speculative_config=speculation, compilation_config=config)
    assert_agree(answers(llm, *request), expected)
    assert events[:9] == ["text", "draft", "read", *["draft"] * 3, *["read"] * 3]
    np.testing.assert_allclose(guesses[:3], expected_guesses, atol=0.01)
