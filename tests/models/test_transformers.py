"""`model_impl="transformers"`, against the same definition's own forward pass."""

import functools
import importlib.util
import json
import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.models.starcoder2 import modeling_starcoder2

from benchmarks.transformers_families import largest_error, tiny_network
from tests.support.families import (
    PROMPT,
    VISION,
    network_logprobs,
    open_llm,
    our_logprobs,
    save,
    write_family,
)
from tokenmill import SamplingParams
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models import fallback
from tokenmill.speculation.costs import StepCosts
from tokenmill.speculation.draft_model import DraftModelProposer

borrowed = functools.partial(open_llm, model_impl="transformers")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def network():
    """A family that tokenmill lacks, with soft caps, and a window of 20 in every other layer."""
    return tiny_network("vaultgemma", {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 2})


@pytest.fixture(scope="module")
def model(network, tmp_path_factory):
    return save(network, tmp_path_factory.mktemp("vaultgemma"))


@pytest.fixture(autouse=True)
def _fresh_probes():
    fallback._examine.cache_clear()


def rewrite_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "model_type",
    [
        "starcoder2",
        "opt",
        "olmoe",
        "minicpm3",
        "granite_swa",
        slow("gpt_neox"),
        slow("gemma4_text"),
        slow("phi"),
    ],
)
def test_families_match_in_batches_and_chunks(tmp_path, model_type):
    network = tiny_network(model_type)
    with borrowed(save(network, tmp_path), max_num_batched_tokens=16) as llm:
        assert "defined by Transformers" in llm.config.arithmetic
        assert largest_error(llm, network) < 1e-4


def test_auto_falls_back_with_a_log_line_and_frees_windows(model, network, caplog):
    with caplog.at_level(logging.WARNING), open_llm(model, max_num_batched_tokens=16) as llm:
        assert set(llm.config.scheduler.rules.windows) == {None, 20}
        assert largest_error(llm, network) < 1e-4
    assert "no family for VaultGemmaForCausalLM" in caplog.text


def test_a_native_family_can_be_borrowed_too_and_has_another_fingerprint(tmp_path):
    model = write_family(tmp_path, "llama3")
    theirs = our_logprobs(model, model_impl="transformers")
    np.testing.assert_allclose(theirs, our_logprobs(model, backend="torch"), atol=1e-4)
    with borrowed(model) as one, open_llm(model, backend="torch") as other:
        assert one.fingerprint != other.fingerprint
        keys = {llm.config.numerics.cache_key("", 0, 0, 1) for llm in (one, other)}
    assert len(keys) == 2


def test_the_text_half_of_a_multimodal_model(tmp_path):
    text = tiny_network("starcoder2").config
    config = transformers.LlavaConfig(text_config=text, vision_config=VISION, image_token_index=319)
    network = transformers.LlavaForConditionalGeneration(config).eval()
    actual = our_logprobs(save(network, tmp_path))
    np.testing.assert_allclose(actual, network_logprobs(network), atol=1e-4)


def greedy(llm, network, prompts, max_tokens):
    """Generates, and checks each token and its logprob."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
    for ids, output in zip(prompts, outputs, strict=True):
        reply = output.outputs[0]
        actual = [row[t].logprob for t, row in zip(reply.token_ids, reply.logprobs, strict=True)]
        expected = network_logprobs(network, [*ids, *reply.token_ids])[-max_tokens:]
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    return outputs


def test_prefix_hits_and_preemption(model, network):
    with borrowed(model, kv_cache_memory_bytes=18 * 8192, max_num_batched_tokens=32) as llm:
        greedy(llm, network, [PROMPT[:40]], 2)
        assert greedy(llm, network, [PROMPT[:50]], 2)[0].num_cached_tokens >= 32
        greedy(llm, network, [PROMPT[i : i + 14] for i in range(50, 54)], 40)
        assert llm.stats().num_preemptions > 0


def test_a_borrowed_model_drafts_for_itself(model, network, monkeypatch):
    monkeypatch.setattr(StepCosts, "__call__", lambda self, num_tokens: 1.0)
    monkeypatch.setattr(DraftModelProposer, "round_cost", lambda self, count: 0.0)
    config = {"model": model, "num_speculative_tokens": 3}
    with borrowed(model, speculative_config=config) as llm:
        greedy(llm, network, [PROMPT[:30], PROMPT[30:35]], 12)
        assert llm.stats().num_accepted_tokens == llm.stats().num_draft_tokens > 0


def test_sixteen_bits(model, network):
    errors = our_logprobs(model, dtype="bfloat16") - network_logprobs(network)
    assert 1e-4 < np.abs(errors).mean() < 0.05


def test_dummy_weights(model):
    assert np.isfinite(our_logprobs(model, load_format="dummy")).all()


@pytest.mark.slow
def test_a_worker_process_borrows_too(model, network):
    actual = our_logprobs(model, distributed_executor_backend="mp")
    np.testing.assert_allclose(actual, network_logprobs(network), atol=1e-4)


def test_longrope_ends_at_the_original_length(tmp_path):
    with borrowed(write_family(tmp_path, "phi4-long")) as llm:
        assert llm.model_config.max_model_len == 64


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("bloom", {}, "does not use Transformers' attention interface"),
        ("lfm2", {"full_attn_idxs": [1]}, "layers of the type 'conv'"),
        ("doge", {}, "DogeAttention has an attention mask of its own"),
        ("starcoder2", {"is_causal": False}, "neither causal nor a sliding window"),
        ("bart", {}, "counts positions itself"),
        ("roberta", {}, r"its logits differ by [\d.]+% from those of its own forward pass"),
    ],
)
def test_what_paged_attention_cannot_serve_is_refused(tmp_path, model_type, changes, cause):
    model = save(tiny_network(model_type, changes), tmp_path)
    with pytest.raises(CheckpointError, match=f"cannot run through Transformers: .*{cause}"):
        borrowed(model)


def test_the_faintest_mixing_outside_attention_is_found(tmp_path, monkeypatch):
    model, mlp = save(tiny_network("starcoder2"), tmp_path), modeling_starcoder2.Starcoder2MLP
    plain = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: plain(self, x + 1e-9 * x.roll(1, dims=1)))
    with pytest.raises(CheckpointError, match=r"layers.0.mlp \(Starcoder2MLP\) mixes tokens"):
        borrowed(model)


def test_an_unknown_attention_argument_is_refused(tmp_path, monkeypatch):
    model, layer = (
        save(tiny_network("starcoder2"), tmp_path),
        modeling_starcoder2.Starcoder2Attention,
    )
    forward = functools.partialmethod(layer.forward, position_bias=torch.ones(1))
    monkeypatch.setattr(layer, "forward", forward)
    with pytest.raises(CheckpointError, match="Starcoder2Attention passes position_bias"):
        borrowed(model)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tensor_parallel_size": 2}, "tensor_parallel_size is 2, but .* through Transformers"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size is 2, but"),
        ({"quantization": "int8"}, "quantization='int8' needs one of tokenmill's own families"),
        ({"enable_lora": True}, "enable_lora=True needs"),
        ({"deterministic": True}, "deterministic=True needs"),
        ({"backend": "cpu"}, "backend='cpu' needs"),
        ({"runner": "pooling"}, "only generation is served"),
        ({"model_impl": "terratorch"}, "model_impl must be .*'transformers'"),
        ({"model_impl": "vllm"}, "is not supported.*try .* model_impl='transformers'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_options_that_cannot_be_honoured_are_named(model, options, complaint):
    with pytest.raises((ConfigError, CheckpointError), match=complaint):
        open_llm(model, **options)


def test_tensors_that_do_not_fit_the_config_are_named(tmp_path):
    model = save(tiny_network("starcoder2"), tmp_path)
    with pytest.raises(CheckpointError, match=r"c_fc.bias' has shape \(96,\), .* implies \(32,\)"):
        borrowed(model, hf_overrides={"intermediate_size": 32})
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"'model.norm.bias' is missing"):
        borrowed(model)


def test_no_code_from_a_repository_runs(tmp_path, monkeypatch):
    network = tiny_network("olmoe")
    model = save(network, tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    loaded = []
    for name in ("lazy_import_flash_attention", "kernelize"):
        monkeypatch.setattr(f"transformers.modeling_utils.{name}", lambda *a, **_: loaded.append(a))
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    kernels = {"attn_implementation": "some/kernel", "_attn_implementation": "some/kernel"}
    rewrite_config(tmp_path, auto_map=classes, **kernels)
    actual = our_logprobs(model, model_impl="transformers", trust_remote_code=True)
    np.testing.assert_allclose(actual, network_logprobs(network), atol=1e-4)
    rewrite_config(tmp_path, architectures=["CustomForCausalLM"])
    with pytest.raises(CheckpointError, match=r"no decoder named .* own code never runs"):
        open_llm(model, trust_remote_code=True)
    assert not loaded
    assert not (tmp_path / "ran").exists()


def test_without_transformers_the_error_names_the_extra(model, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: n != "transformers" and find(n))
    with pytest.raises(CheckpointError, match=r"model_impl='transformers'.*\[transformers\]"):
        open_llm(model)


def test_a_native_family_imports_neither_library(tiny_model):
    code = f"import sys, tokenmill; tokenmill.LLM({str(tiny_model)!r}, num_threads=1).close()"
    code += "; sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
