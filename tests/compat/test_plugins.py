"""The plug-ins in `site/outside/`, which tokenmill finds through their entry points."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.compat.checkpoint import CONFIG, PHI3, PHI3_ORIGINAL_LENGTH, WIDTH, write_checkpoint
from tests.compat.stored import PROMPT, SMALL_ENGINE, STORED_TOKENS
from tests.support.adapters import write_adapter
from tests.support.vision import write_smolvlm
from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.errors import InvalidRequestError

NUM_STEPS = 8
GREEDY = SamplingParams(temperature=0, max_tokens=NUM_STEPS, logprobs=0, ignore_eos=True)
REFERENCE = {"backend": "torch"}
TOLERANCE = 1e-4
"""Between float32 and float64, or two orders of a float32 sum, logprobs differ by about 1e-6."""


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "site")
    calls = importlib.import_module("outside").calls
    calls.clear()
    return calls


def engine(model, **options):
    return LLM(model, **SMALL_ENGINE | options)


def generate(llm, prompts, **options):
    """[prompts, new tokens, the token and its logprob]"""
    replies = [o.outputs[0] for o in llm.generate(prompts, GREEDY, use_tqdm=False, **options)]
    scored = [zip(reply.token_ids, reply.logprobs, strict=True) for reply in replies]
    return np.array([[(id_, top[id_].logprob) for id_, top in reply] for reply in scored])


def run(model, prompts=PROMPT, **options):
    with engine(model, **options) as llm:
        return generate(llm, prompts)


def distance(first, second):
    return np.abs(first - second).max()


@pytest.mark.parametrize(
    ("name", "method", "built_in"),
    [
        (
            "EditedForCausalLM",
            "block",
            {
                "architectures": ["SmolLM3ForCausalLM"],
                "layer_types": ["sliding_attention", "full_attention"],
                "use_sliding_window": True,
                "sliding_window": 8,
                "no_rope_layers": [1, 0],
            },
        ),
        (
            "ScratchForCausalLM",
            "stack",
            {
                "architectures": ["GraniteForCausalLM"],
                "attention_multiplier": 0.125,
                "residual_multiplier": 0.5,
            },
        ),
    ],
)
def test_a_family_has_the_bits_of_its_built_in_twin(calls, llama, tmp_path, name, method, built_in):
    outside = run(write_checkpoint(tmp_path / "outside", architectures=[name]))
    assert calls[method]
    assert distance(outside, run(write_checkpoint(tmp_path / "built-in", **built_in))) == 0
    assert distance(outside, run(llama)) > 0.01


@pytest.mark.parametrize(
    ("connector", "device"),
    [("store", "cpu"), ("bare", "cpu"), ("store", "wrapper"), ("bare", "numpy")],
)
def test_a_connector_carries_a_prompt_to_the_next_engine(calls, llama, tmp_path, connector, device):
    config = {"kv_connector": connector, "kv_connector_extra_config": {"bucket": str(tmp_path)}}
    computed = run(llama, device=device, kv_transfer_config=config)
    assert calls["saved"]
    assert (calls["loaded"], calls["connector closed"]) == (0, 1)
    with engine(llama, device=device, kv_transfer_config=config) as llm:
        loaded = generate(llm, PROMPT)
        assert llm.stats().num_transferred_tokens == STORED_TOKENS
    assert calls["loaded"] == 2
    assert distance(loaded, computed) <= (0 if device == "cpu" else TOLERANCE)


def test_overridden_kernels_do_all_of_their_work(calls, llama):
    assert distance(run(llama, device="kernels"), run(llama, **REFERENCE)) < TOLERANCE
    layers = CONFIG["num_hidden_layers"]
    each_step = {"attend": layers, "norm": 2 * layers + 1, "product": 4 * layers + 1}
    assert calls == {name: count * NUM_STEPS for name, count in each_step.items()}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("adapter"), np.random.default_rng(0)
    module = "model.layers.0.self_attn.o_proj"
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [module]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    down, up = rng.standard_normal((2, 2 * WIDTH), np.float32) / 4
    tensors = {"lora_A": down.reshape(2, WIDTH), "lora_B": up.reshape(WIDTH, 2)}
    tensors = {f"base_model.model.{module}.{name}.weight": value for name, value in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return LoRARequest("adapter", 1, str(folder))


@pytest.mark.parametrize("device", ["wrapper", "numpy"])
class TestAWholeBackend:
    def test_generates(self, calls, llama, device):
        assert distance(run(llama, device=device), run(llama, **REFERENCE)) < TOLERANCE
        assert calls == {"run": NUM_STEPS, "close": 1}

    def test_takes_chunks_adapters_and_a_hit_within_a_block(self, calls, llama, adapter, device):
        def traffic(**options):
            with engine(llama, enable_lora=True, max_num_batched_tokens=19, **options) as llm:
                both = generate(llm, [PROMPT, PROMPT], lora_request=[None, adapter])
                return np.concatenate([both, generate(llm, PROMPT[:24] + "!?")])

        expected = traffic(**REFERENCE)
        assert distance(expected[0], expected[1]) > 0.01
        assert distance(traffic(device=device), expected) < TOLERANCE
        assert (calls["load_adapter"], calls["copy_block"]) == (1, 1)

    def test_never_ignores_an_adapter_on_the_embedding(self, calls, llama, tmp_path, device):
        path = write_adapter(tmp_path, {"model.embed_tokens": (WIDTH, CONFIG["vocab_size"])})
        adapters = [None, LoRARequest("adapter", 1, path)]
        with engine(llama, enable_lora=True, device=device) as llm:
            if device == "numpy":  # Its ops are its own, and older than `EmbeddingDeltas`.
                with pytest.raises(InvalidRequestError, match="this device cannot"):
                    generate(llm, [PROMPT, PROMPT], lora_request=adapters)
            else:
                assert distance(*generate(llm, [PROMPT, PROMPT], lora_request=adapters)) > 0.01

    def test_runs_the_text_model_of_one_that_takes_images(self, calls, tmp_path, device, caplog):
        with LLM(write_smolvlm(tmp_path, bytes_only=True), device=device) as llm:
            (output,) = llm.generate(
                "Hi", SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
            )
        assert len(output.outputs[0].token_ids) == 2
        assert "takes only text here" in caplog.text

    def test_embeds(self, calls, llama, device):
        def embed(**options):
            with engine(llama, runner="pooling", **options) as llm:
                return np.array(llm.embed(PROMPT, use_tqdm=False)[0].outputs.embedding)

        assert distance(embed(device=device), embed(**REFERENCE)) < TOLERANCE
        assert calls["forward"] == 1

    def test_switches_to_longrope_past_the_original_length(self, calls, tmp_path, device):
        # One stays short, one becomes long while it generates, and one starts long.
        prompts = [PROMPT[:5], PROMPT[: PHI3_ORIGINAL_LENGTH - NUM_STEPS // 2], PROMPT]
        phi = write_checkpoint(tmp_path / "phi", **PHI3)
        outside = run(phi, prompts, device=device)
        assert calls["run"] >= NUM_STEPS
        assert distance(outside, run(phi, prompts, **REFERENCE)) < TOLERANCE

        rope = PHI3["rope_scaling"] | {"long_factor": PHI3["rope_scaling"]["short_factor"]}
        never_long = write_checkpoint(tmp_path / "never-long", **PHI3 | {"rope_scaling": rope})
        changes = map(distance, outside, run(never_long, prompts, **REFERENCE))
        assert [change > TOLERANCE for change in changes] == [False, True, True]
