"""Adapters that PEFT wrote, against what PEFT computes with them."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForTokenClassification

from tests.support.families import (
    CONFIGS,
    ENCODER_CONFIGS,
    PROMPT,
    network_logprobs,
    open_llm,
    prompt_logprobs,
    random_network,
    save,
)
from tests.support.packing import write_quantized
from tests.support.rounding import assert_only_rounding_differs, network_scores, our_scores
from tokenmill import LoRARequest, SamplingParams
from tokenmill.errors import InvalidRequestError

pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:The following alpha_pattern"
)

EVERYWHERE = {"target_modules": "all-linear"}
PATTERNS = {
    "target_modules": ["k_proj", "o_proj", "up_proj"],
    "rank_pattern": {r"layers\.1\..*_proj": 3, "k_proj": 16},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 1, "proj": 99, "o_proj": 5},
    "use_rslora": True,
}
ONE_LAYER = {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": 1}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def adapt(network, folder, save_embedding_layers=False, **config):
    torch.manual_seed(0)
    adapted = get_peft_model(network, LoraConfig(r=8, lora_alpha=12, **config)).eval()
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
        if "lora_embedding_A" in name:
            weight.data.normal_(std=0.01)
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return adapted, LoRARequest("a", 1, str(folder))


def ours(model, adapter, ids=PROMPT, **options):
    """With and without the adapter, in one batch."""
    with open_llm(model, enable_lora=True, max_loras=2, **options) as llm:
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        outputs = llm.generate([ids, ids], params, lora_request=[adapter, None])
    return [prompt_logprobs(output) for output in outputs]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", EVERYWHERE),
        ("llama", PATTERNS),
        ("llama-odd", EVERYWHERE),
        ("qwen2", ONE_LAYER),
        ("phi3", EVERYWHERE),
        ("gpt2", EVERYWHERE),
        ("granite", EVERYWHERE),
        ("lfm2", EVERYWHERE),
        ("cohere", EVERYWHERE),
        slow("gemma4", EVERYWHERE),
        slow("gemma4-moe", {"target_modules": r".*(self_attn|mlp)\..*_proj"}),
        slow("qwen2-moe", {"target_modules": ["q_proj", "shared_expert_gate"]}),
        slow("gpt-oss", {"target_modules": r".*self_attn\..*_proj"}),
        slow("olmo3", EVERYWHERE),
        slow("ministral3", EVERYWHERE),
        slow("mistral3", {"target_modules": r".*language_model.*_proj"}),
        ("qwen3.5-multimodal", EVERYWHERE),
        slow(
            "qwen3-next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]}
        ),
        slow("granite4-h", {"target_modules": ["in_proj", "input_linear", "output_linear"]}),
        slow("nemotron-h", {"target_modules": ["in_proj", "v_proj", "up_proj", "down_proj"]}),
        (
            "deepseek-v3",
            {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]},
        ),
        ("gemma3-multimodal", {"target_modules": ["q_proj", "k_proj", "down_proj"]}),
        ("mixtral", {"target_modules": ["q_proj", "v_proj"]}),
    ],
)
def test_logprobs_match_peft(tmp_path, family, config, backend):
    network = random_network(CONFIGS[family])
    model, base = save(network, tmp_path / "model"), network_logprobs(network)
    adapted, adapter = adapt(network, tmp_path / "adapter", **config)
    expected = network_logprobs(adapted)
    assert np.abs(expected - base).mean() > 0.05
    with_adapter, without = ours(model, adapter, backend=backend)
    assert np.abs(with_adapter - expected).mean() < 0.01
    assert np.abs(without - base).mean() < 0.01


@pytest.mark.filterwarnings(
    "ignore:Setting `save_embedding_layers`", "ignore:.*tie_word_embeddings"
)
@pytest.mark.parametrize(
    ("family", "targets", "saving", "backend"),
    [
        ("llama", ["q_proj", "lm_head"], "auto", "cpu"),
        ("llama", ["lm_head"], "auto", "torch"),
        ("qwen3", ["lm_head"], "auto", "cpu"),  # This one and the next two are tied.
        ("qwen3", ["q_proj", "lm_head"], "auto", "torch"),
        ("gpt2", ["c_attn"], True, "cpu"),
        ("llama", ["v_proj"], True, "cpu"),
    ],
)
def test_a_saved_head_is_taken_if_it_is_the_models(tmp_path, family, targets, saving, backend):
    network = random_network(CONFIGS[family])
    model, base = save(network, tmp_path / "model"), network_logprobs(network)
    adapted, adapter = adapt(network, tmp_path / "adapter", saving, target_modules=targets)
    assert any("lora_" not in n for n in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    expected = network_logprobs(adapted)
    assert np.abs(expected - base).mean() > 0.05
    with_adapter, without = ours(model, adapter, backend=backend)
    assert np.abs(with_adapter - expected).mean() < 0.01
    assert np.abs(without - base).mean() < 0.01

    network.lm_head.weight.data[7] *= 1.02
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=saving)
    with pytest.raises(InvalidRequestError, match=r"would replace the model's .* other values"):
        ours(model, adapter, backend=backend)


@pytest.mark.filterwarnings(
    "ignore:Setting `save_embedding_layers`", "ignore:.*tie_word_embeddings"
)
@pytest.mark.parametrize(
    ("family", "config", "backend"),
    [
        slow("llama", {"target_modules": ["embed_tokens"]}, "cpu"),
        ("qwen3", {"target_modules": ["embed_tokens", "q_proj", "lm_head"]}, "torch"),
        slow("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, "cpu"),
        ("gemma2", {"target_modules": ["embed_tokens"]}, "cpu"),  # These two scale the embedding.
        slow("granite", {"target_modules": ["embed_tokens"], "use_rslora": True}, "torch"),
        slow("gpt2", {"target_modules": ["wte"], "rank_pattern": {"wte": 3}}, "cpu"),
    ],
)
def test_an_adapter_on_the_embedding_matches_peft(tmp_path, family, config, backend):
    network = random_network(CONFIGS[family])
    model, base = save(network, tmp_path / "model"), network_logprobs(network)
    adapted, adapter = adapt(network, tmp_path / "adapter", "auto", **config)
    expected = network_logprobs(adapted)
    assert np.abs(expected - base).mean() > 0.05
    with_adapter, without = ours(model, adapter, backend=backend)
    assert np.abs(with_adapter - expected).mean() < 0.01
    assert np.abs(without - base).mean() < 0.01
    if backend == "cpu":
        assert np.array_equal(ours(model, adapter, max_num_batched_tokens=1)[0], with_adapter)


@pytest.mark.parametrize("method", ["act-order", "w8a8"])
def test_quantized_weights_match_peft_on_their_floats(tmp_path, method):
    model = save(random_network(CONFIGS["llama"]), tmp_path / "model")
    packed, twin = write_quantized(model, tmp_path, method)
    network = AutoModelForCausalLM.from_pretrained(twin)
    base = network_scores(network)
    adapted, adapter = adapt(network, tmp_path / "adapter", **EVERYWHERE)
    expected = network_scores(adapted)
    assert np.abs(expected - base).mean() > 0.5
    with open_llm(packed, enable_lora=True, backend="torch") as llm:
        assert np.abs(our_scores(llm, lora_request=adapter) - expected).mean() < 0.01
    with open_llm(packed, enable_lora=True) as llm:
        with_adapter, without = our_scores(llm, lora_request=adapter), our_scores(llm)
    # The integer kernels round activations. An adapter may not add to that error.
    assert np.abs(with_adapter - expected).mean() < 1.5 * np.abs(without - base).mean()
    assert_only_rounding_differs(with_adapter, adapted, method)
    with adapted.disable_adapter():
        assert_only_rounding_differs(without, adapted, method)


def test_an_encoders_embedding_matches_peft(tmp_path):
    network = random_network(ENCODER_CONFIGS["bert"], AutoModel)
    model = save(network, tmp_path / "model")
    targets = ["word_embeddings", "query", "key", "value", "dense"]
    adapted, adapter = adapt(network, tmp_path / "adapter", target_modules=targets)
    with torch.inference_mode():
        expected = adapted(torch.tensor([PROMPT])).last_hidden_state[0].mean(0).numpy()
    with open_llm(model, enable_lora=True) as llm:
        outputs = llm.embed([PROMPT] * 2, lora_request=[adapter, None])
    with_adapter, without = (np.abs(output.outputs.data - expected).mean() for output in outputs)
    assert with_adapter < 0.002 < without / 10


def test_a_token_classifiers_logits_match_peft(tmp_path):
    network = random_network(ENCODER_CONFIGS["modernbert"], AutoModelForTokenClassification)
    model = save(network, tmp_path / "model")
    targets = ["Wqkv", "Wi", "Wo", "dense", "classifier"]
    adapted, adapter = adapt(network, tmp_path / "adapter", target_modules=targets)
    with torch.inference_mode():
        expected = adapted(torch.tensor([PROMPT])).logits[0].softmax(-1).numpy()
    with open_llm(model, enable_lora=True, max_model_len=200) as llm:
        outputs = llm.encode([PROMPT] * 2, lora_request=[None, adapter])
    without, with_adapter = (np.abs(output.outputs.data - expected).mean() for output in outputs)
    assert with_adapter < 0.002 < without / 10


@pytest.mark.slow
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models_match_peft(tmp_path, model):
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted, adapter = adapt(network, tmp_path, **EVERYWHERE)
    reference = PeftModel.from_pretrained(adapted.unload(), tmp_path).eval()
    with_adapter, without = ours(model, adapter, max_model_len=256)
    expected = network_logprobs(reference)
    assert np.abs(without - expected).mean() > 0.05
    assert np.abs(with_adapter - expected).mean() < 0.01
