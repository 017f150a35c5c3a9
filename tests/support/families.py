"""A tiny random model of each family, written by Transformers, and its answers in float32."""

import json

import numpy as np
import torch
import transformers

from tests.support.small_models import small_tokenizer, write_json
from tokenmill import LLM, SamplingParams

SIZES = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 192, "pad_token_id": 0}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SIZES | {"num_key_value_heads": 2}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
YARN = {"factor": 4.0, ORIGINAL: 64}
MINISTRAL3 = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, ORIGINAL: 16}
MINISTRAL3 |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
LONGROPE = {
    "short_factor": np.linspace(1, 2, 12).tolist(),
    "long_factor": np.linspace(1, 9, 12).tolist(),
}
PHI4 = {"partial_rotary_factor": 0.75, "max_position_embeddings": 512, "tie_word_embeddings": True}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 48, "sliding_window": 20}
GEMMA3 = GEMMA | {"num_hidden_layers": 7, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 20}
GEMMA4_EDGE = GEMMA4 | {"num_hidden_layers": 5, "num_kv_shared_layers": 2}
GEMMA4_EDGE["layer_types"] = [f"{kind}_attention" for kind in ("sliding", "sliding", "full")]
GEMMA4_EDGE["layer_types"] += ["sliding_attention", "full_attention"]
GEMMA4_EDGE |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
GEMMA4_EDGE |= {"use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
GEMMA4_MOE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_MOE |= {"moe_intermediate_size": 64, "hidden_size_per_layer_input": 0}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}
GRANITE |= {"attention_multiplier": 0.125, "logits_scaling": 2.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20}
LFM2 = {"block_ff_dim": 200, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.3}
SMALL_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
SELECTION_BIASES = ("e_score_correction_bias", "expert_bias")
GPT2 = {"vocab_size": 320, "n_embd": 128, "n_layer": 2, "n_head": 4}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_VISION |= {"patch_size": 4, "out_hidden_size": 128, "num_position_embeddings": 4}
QWEN_IMAGE_TOKENS = {"vision_start_token_id": 0, "vision_end_token_id": 1, "image_token_id": 3}
DELTA = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
MROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "rope_theta": 100.0}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN_MOE |= {"shared_expert_intermediate_size": 128}
GRANITE4 = GRANITE | {"mamba_n_heads": 8, "mamba_d_state": 16, "shared_intermediate_size": 128}
NEMOTRON = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 24, "ssm_state_size": 16}
NEMOTRON_MOE = {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128}
NEMOTRON_MOE |= {"routed_scaling_factor": 1.5, "n_groups": 1}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 32, **SMALL_EXPERTS}
LATENT |= {"qk_rope_head_dim": 16, "v_head_dim": 48, "q_lora_rank": 96, "n_routed_experts": 6}


def _decoder(model_type, **keys):
    return {"model_type": model_type, **DECODER, **keys}


# Spelt as Transformers 4 did, and without the keys that are at their defaults.
CONFIGS = {
    "llama": _decoder("llama", rope_scaling={"type": "linear", "factor": 3.0}),
    "llama3": _decoder("llama", rope_theta=500.0, rope_scaling={"rope_type": "llama3", **LLAMA3}),
    "llama-biases": _decoder("llama", attention_bias=True, mlp_bias=True, hidden_act="gelu"),
    "llama-odd": _decoder("llama", hidden_size=54, intermediate_size=77, num_attention_heads=3)
    | {"head_dim": 10, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "mistral": _decoder("mistral", sliding_window=20, head_dim=16),
    "mixtral": _decoder("mixtral", intermediate_size=64),
    "qwen2": _decoder("qwen2", sliding_window=20, rope_scaling={"type": "yarn", **YARN}),
    "qwen2-window": _decoder("qwen2", num_hidden_layers=3, max_window_layers=1, **QWEN_WINDOW),
    "qwen3": _decoder("qwen3", rope_theta=1e6, tie_word_embeddings=True),
    "qwen3-yarn": _decoder("qwen3", head_dim=32, attention_bias=True, rope_theta=100.0)
    | {
        "rope_scaling": {"rope_type": "yarn", "truncate": False, "beta_fast": 4, **YARN}
        | {"mscale": 3.0, "mscale_all_dim": 0.5}
    },
    "qwen3-moe": _decoder("qwen3_moe", num_experts=12, moe_intermediate_size=64),
    "qwen3-moe-mixed": _decoder("qwen3_moe", num_experts=4, num_experts_per_tok=2, **QWEN_WINDOW)
    | {"moe_intermediate_size": 64, "norm_topk_prob": True, "num_hidden_layers": 4}
    | {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "gemma2": _decoder("gemma2", num_hidden_layers=3, **GEMMA)
    | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0},
    "gemma3": _decoder("gemma3_text", **GEMMA3),
    "gemma3-multimodal": {
        "model_type": "gemma3",
        "text_config": _decoder("gemma3_text", sliding_window_pattern=2, **GEMMA)
        | {"rope_local_base_freq": 100.0},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "gemma4": {"model_type": "gemma4", "text_config": _decoder("gemma4_text", **GEMMA4_EDGE)},
    "gemma4-moe": _decoder("gemma4_text", **GEMMA4_MOE),
    "phi3": _decoder("phi3", sliding_window=20),
    "phi4-short": _decoder("phi3", rope_scaling={"type": "su", **LONGROPE}, **PHI4)
    | {ORIGINAL: 128},
    "phi4-long": _decoder("phi3", rope_scaling={"type": "longrope", **LONGROPE}, **PHI4)
    | {ORIGINAL: 64},
    "granite": _decoder("granite", **GRANITE),
    "granite-moe": _decoder("granitemoe", intermediate_size=64, **GRANITE),
    "smollm3": _decoder("smollm3", num_hidden_layers=4),
    "smollm3-window": _decoder("smollm3", no_rope_layer_interval=2, **QWEN_WINDOW),
    "lfm2": _decoder("lfm2", num_hidden_layers=5, full_attn_idxs=[2, 4], **LFM2),
    "lfm2-biases": _decoder("lfm2", num_hidden_layers=3, conv_bias=True, conv_L_cache=5)
    | {"layer_types": ["full_attention", "conv", "conv"], "num_key_value_heads": 1}
    | {"block_auto_adjust_ff_dim": False, "tie_embedding": False},
    "lfm2-moe": _decoder("lfm2_moe", num_hidden_layers=3, num_dense_layers=1, **SMALL_EXPERTS)
    | {"layer_types": ["conv", "full_attention", "conv"], "num_experts": 6}
    | {"routed_scaling_factor": 1.5},
    "qwen2-moe": _decoder("qwen2_moe", num_experts=4, **SMALL_EXPERTS, **QWEN_WINDOW)
    | {"shared_expert_intermediate_size": 128},
    "glm4-moe": _decoder("glm4_moe", n_routed_experts=9, n_group=3, topk_group=2, **SMALL_EXPERTS)
    | {"n_shared_experts": 2, "routed_scaling_factor": 1.5, "num_experts_per_tok": 3}
    | {"attention_bias": True, "use_qk_norm": True},
    "minimax-m2": _decoder("minimax_m2", num_local_experts=4, num_experts_per_tok=2)
    | {"intermediate_size": 64, "head_dim": 32, "rotary_dim": 16},
    "gpt-oss": _decoder("gpt_oss", num_local_experts=4, num_experts_per_tok=2, sliding_window=20)
    | {"intermediate_size": 64, "head_dim": 32, "swiglu_limit": 1.5},
    "cohere": _decoder("cohere", logit_scale=0.5, attention_bias=True),
    "cohere2": _decoder("cohere2", num_hidden_layers=4, sliding_window=20, logit_scale=1.0),
    "qwen3.5": _decoder("qwen3_5_text", num_hidden_layers=3, **DELTA),
    "qwen3.5-multimodal": {
        "model_type": "qwen3_5",
        "text_config": _decoder("qwen3_5_text", attention_bias=True, **DELTA)
        | {"linear_num_key_heads": 4, "linear_conv_kernel_dim": 3, "tie_word_embeddings": True}
        | {"rope_parameters": {"rope_type": "default", **MROPE}},
        "vision_config": QWEN_VISION,
        "tie_word_embeddings": True,
        **QWEN_IMAGE_TOKENS,
    },
    "qwen3.5-moe": _decoder("qwen3_5_moe_text", **DELTA, **QWEN_MOE),
    "qwen3-next": _decoder("qwen3_next", mlp_only_layers=[1], **DELTA, **QWEN_MOE)
    | {"norm_topk_prob": False, "layer_types": ["full_attention", "linear_attention"]},
    "granite4": _decoder("granitemoehybrid", layer_types=["attention"] * 2, **GRANITE4)
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    "granite4-h": _decoder("granitemoehybrid", layer_types=["mamba", "attention"], **GRANITE4)
    | {"intermediate_size": 64, "num_local_experts": 4, "position_embedding_type": "nope"},
    "nemotron-h": _decoder("nemotron_h", hybrid_override_pattern="M-*M-", n_groups=4, **NEMOTRON)
    | {"num_hidden_layers": 5, "time_step_limit": [0.0, float("inf")]},
    "nemotron-h-latent": _decoder("nemotron_h", moe_latent_size=64, **NEMOTRON, **NEMOTRON_MOE)
    | {"layers_block_type": ["mamba", "moe", "attention", "mamba"], "num_hidden_layers": 4}
    | {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "time_step_limit": [0.3, 1.0]},
    "deepseek-v3": _decoder("deepseek_v3", first_k_dense_replace=1, n_group=3, **LATENT)
    | {"topk_group": 2, "rope_theta": 100.0, "max_position_embeddings": 256}
    | {"rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **YARN}},
    "deepseek-v3-plain": _decoder("deepseek_v3", first_k_dense_replace=2, **LATENT)
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    "glm4-moe-lite": _decoder("glm4_moe_lite", **LATENT),
    "olmo2": _decoder("olmo2", attention_bias=True),
    "olmo3": _decoder("olmo3", num_hidden_layers=4, sliding_window=20, num_key_value_heads=4)
    | {"rope_scaling": {"rope_type": "yarn", **YARN}},
    "ministral3": _decoder("ministral3", head_dim=32, rope_parameters=MINISTRAL3),
    "mistral3": {
        "model_type": "mistral3",
        "text_config": _decoder("mistral", head_dim=16, sliding_window=None),
        "vision_config": VISION | {"model_type": "pixtral"},
        "tie_word_embeddings": False,
        "image_token_index": 3,
    },
    "gpt2": {"model_type": "gpt2", **GPT2},
    "gpt2-scaled": {"model_type": "gpt2", **GPT2, "n_inner": 96, "activation_function": "relu"}
    | {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
}
ENCODER_CONFIGS = {
    "bert": {"model_type": "bert", **SIZES},
    "roberta": {"model_type": "roberta", **SIZES, "pad_token_id": 1, "type_vocab_size": 1},
    "xlm-roberta": {"model_type": "xlm-roberta", **SIZES, "layer_norm_eps": 0.01}
    | {"hidden_act": "gelu_new"},
    "distilbert": {"model_type": "distilbert", "vocab_size": 320, "dim": 128, "hidden_dim": 192}
    | {"n_layers": 2, "n_heads": 4},
    "mpnet": {"model_type": "mpnet", **SIZES, "pad_token_id": 1},
    "modernbert": {"model_type": "modernbert", **SIZES, "local_attention": 20}
    | {"cls_token_id": 1, "sep_token_id": 2},
    "modernbert-biases": {"model_type": "modernbert", **SIZES, "num_hidden_layers": 3}
    | {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 50.0}
    | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
    | {"classifier_pooling": "mean", "hidden_activation": "silu", "norm_eps": 0.01}
    | {"cls_token_id": 1, "sep_token_id": 2},
    "nomic": {"model_type": "nomic_bert", **SIZES},
}

PROMPT = np.random.default_rng(0).integers(4, 300, size=100).tolist()


def random_network(config, auto_class=transformers.AutoModelForCausalLM):
    """Weights are exact in 16 bits, and large enough that every part of the model matters."""
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    if "vision_config" in config and auto_class is transformers.AutoModelForCausalLM:
        auto_class = transformers.AutoModelForImageTextToText
    network = auto_class.from_config(parsed, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if name.endswith(("conv.conv.weight", "conv1d.weight")):
            values *= weight.shape[-1] ** -0.5
        elif name.endswith("A_log"):  # Some heads forget within a token, and some over hundreds.
            values = torch.linspace(-5, 0, len(values)) + values * 0.25
        elif weight.ndim > 1:
            values *= 1.2 / max(weight.shape[-1], 100) ** 0.5
        else:
            is_scale = name.endswith("weight") and "gemma" not in config["model_type"]
            if config["model_type"].startswith(("qwen3_5", "qwen3_next")):
                is_scale = name.endswith("linear_attn.norm.weight")
            values = values * 0.25 + is_scale
            if config["model_type"].startswith("gemma4"):  # Only its norms scale the scores.
                values = (values + 1) * (0.2 if "k_norm" in name else 1)
        weight.data.copy_(values.bfloat16())
    for name, bias in network.named_buffers():
        if name.endswith(SELECTION_BIASES):
            bias.copy_((torch.randn(bias.shape, generator=generator) * 0.2).bfloat16())
    for name, buffer in network.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_((0.5 + torch.rand(1, generator=generator)).bfloat16())
    return network


def save(network, folder, config=None, **options):
    """With the small tokenizer. `config` replaces what Transformers writes."""
    network.save_pretrained(folder, **options)
    (folder / "tokenizer.json").write_text(small_tokenizer(), encoding="utf-8")
    if config:
        write_json(folder / "config.json", {"architectures": [type(network).__name__], **config})
    return str(folder)


def write_family(folder, case):
    return save(random_network(CONFIGS[case]), folder)


def network_logprobs(network, ids=PROMPT):
    with torch.inference_mode():
        logprobs = network(torch.tensor([ids])).logits[0].log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]].numpy()


def open_llm(model, **options):
    small = {"num_threads": 1, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**24}
    return LLM(model, **small | options)


def prompt_logprobs(output):
    rows = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return np.array([row[token].logprob for token, row in rows])


def our_logprobs(model, ids=PROMPT, **options):
    with open_llm(model, **options) as llm:
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        (output,) = llm.generate({"prompt_token_ids": ids}, params, use_tqdm=False)
    return prompt_logprobs(output)
