"""Each family goes from Transformers to GGUF, and must give the same logprobs from there.

With llama.cpp's `llama-debug` on the PATH, that also runs the file, which checks the conversion.
"""

import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.support.draft_heads import Mtp
from tests.support.families import (
    GEMMA4_EDGE,
    GEMMA4_MOE,
    MINISTRAL3,
    SELECTION_BIASES,
    network_logprobs,
    open_llm,
    our_logprobs,
    random_network,
)
from tests.support.small_models import CONFIG, gguf_tensors, write_gguf
from tokenmill.checkpoints import QuantizedMatrix, StoredTensor
from tokenmill.config.checkpoint import CheckpointOptions
from tokenmill.config.sections import Shard
from tokenmill.errors import CheckpointError
from tokenmill.models.registry import describe_model, family_of, open_supported
from tokenmill.models.weights import find_all

PROMPT = "Hello, world! The quick brown fox jumps over the lazy dog."
SIZES = {key: value for key, value in CONFIG.items() if key not in ("architectures", "model_type")}
SIZES |= {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 64, "pad_token_id": 0}
HEAD = {"{}.attention.key_length": 64, "{}.attention.value_length": 64}
GEMMA = {"tie_word_embeddings": True, "head_dim": 64, "query_pre_attn_scalar": 64}
GEMMA |= {"sliding_window": 8, "num_hidden_layers": 6}
GEMMA_KEYS = HEAD | {"{}.attention.sliding_window": 8}
GEMMA4_KEYS = HEAD | {"{}.attention.key_length_swa": 32, "{}.attention.value_length_swa": 32}
GEMMA4_KEYS |= {"{}.rope.dimension_count": 64, "{}.rope.dimension_count_swa": 32}
GEMMA4_KEYS |= {"{}.rope.freq_base": 1e6, "{}.rope.freq_base_swa": 1e4}
GEMMA4_KEYS |= {"{}.attention.sliding_window": 20, "{}.embedding_length_per_layer_input": 0}
EXPERTS = {"{}.expert_count": 4, "{}.expert_used_count": 2}
LINEAR = {"{}.rope.scaling.type": "linear", "{}.rope.scaling.factor": 8.0}
ORIGINAL = "{}.rope.scaling.original_context_length"
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}
GRANITE |= {"attention_multiplier": 0.125, "logits_scaling": 2.0}
GRANITE_KEYS = {"{}.embedding_scale": 3.0, "{}.residual_scale": 0.5}
GRANITE_KEYS |= {"{}.attention.scale": 0.125, "{}.logit_scale": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
YARN_KEYS = {"{}.rope.scaling.type": "yarn", "{}.rope.scaling.factor": 4.0, ORIGINAL: 16}
SIGMOID = EXPERTS | {"{}.expert_feed_forward_length": 64, "{}.expert_gating_func": 2}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LFM2 = {"layer_types": ["conv", "full_attention"], "norm_eps": SIZES["rms_norm_eps"]}
LFM2_KEYS = {"{}.attention.head_count_kv": [0, 2], "{}.shortconv.l_cache": 3}
FACTORS = np.linspace(1, 4, 12).astype(np.float32)

# Transformers' model type and config; the GGUF architecture and metadata.
CASES = {
    "llama": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, "llama", LINEAR),
    "mixtral": ("mixtral", {"num_local_experts": 4}, "llama", EXPERTS),
    "qwen2-yarn": (
        "qwen2",
        {
            "rope_scaling": {
                "type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 512,
                "truncate": False,
            }
        },
        "qwen2",
        # The converter copies a config's attn_factor, which changes nothing in Transformers.
        {"{}.rope.scaling.type": "yarn", "{}.rope.scaling.factor": 4.0, ORIGINAL: 512}
        | {"{}.rope.scaling.yarn_attn_factor": 0.878, "{}.rope.scaling.yarn_truncate": False},
    ),
    "qwen3": ("qwen3", {"head_dim": 64}, "qwen3", HEAD),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"norm_topk_prob": True},
        "qwen3moe",
        EXPERTS | {"{}.expert_feed_forward_length": 64},
    ),
    "gemma2": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0},
        "gemma2",
        GEMMA_KEYS | {"{}.attn_logit_softcapping": 4.0, "{}.final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "gemma3",
        GEMMA_KEYS | LINEAR,
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4_EDGE | {"tie_word_embeddings": True, "vocab_size_per_layer_input": 300},
        "gemma4",
        GEMMA4_KEYS
        | {"{}.attention.sliding_window_pattern": [True, True, False, True, False]}
        | {"{}.attention.shared_kv_layers": 2, "{}.feed_forward_length": [64] * 3 + [128] * 2}
        | {"{}.embedding_length_per_layer_input": 32, "{}.final_logit_softcapping": 3.0},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4_MOE | {"tie_word_embeddings": True},
        "gemma4",
        GEMMA4_KEYS
        | EXPERTS
        | {"{}.attention.sliding_window_pattern": [True, False]}
        | {"{}.attention.head_count_kv": [2, 1], "{}.expert_feed_forward_length": 64},
    ),
    "phi3-longrope": (
        "phi3",
        {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 512}
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": FACTORS.tolist(),
                "long_factor": (2 * FACTORS).tolist(),
            }
        },
        "phi3",
        {"{}.rope.dimension_count": 24, ORIGINAL: 512, "{}.attention.sliding_window": 0}
        | {"{}.rope.scaling.attn_factor": (1 + 2 / 9) ** 0.5},
    ),
    "granite": ("granite", GRANITE, "granite", GRANITE_KEYS),
    "granite-moe": (
        "granitemoe",
        GRANITE | {"num_local_experts": 4},
        "granitemoe",
        GRANITE_KEYS | EXPERTS,
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, "smollm3", {}),
    "olmo2": ("olmo2", {}, "olmo2", {}),
    "olmo3": (
        "olmo3",
        {"num_hidden_layers": 4, "sliding_window": 8, "rope_theta": 5e5, "rope_scaling": YARN}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2},
        "olmo2",
        YARN_KEYS
        | {"{}.attention.sliding_window": 8}
        | {"{}.attention.sliding_window_pattern": [True, False] * 2},
    ),
    "ministral3": (
        "ministral3",
        {"head_dim": 64, "rope_parameters": MINISTRAL3, "rope_theta": 1e3},
        "mistral3",
        HEAD
        | YARN_KEYS
        | {"{}.attention.temperature_scale": 0.3, "{}.rope.scaling.yarn_log_multiplier": 1.0},
    ),
    "lfm2": ("lfm2", LFM2 | {"block_auto_adjust_ff_dim": False}, "lfm2", LFM2_KEYS),
    "lfm2-moe": (
        "lfm2_moe",
        LFM2 | MOE | {"num_experts": 4, "num_dense_layers": 1, "tie_word_embeddings": True},
        "lfm2moe",
        LFM2_KEYS | SIGMOID | {"{}.leading_dense_block_count": 1},
    ),
    "qwen2-moe": (
        "qwen2_moe",
        MOE
        | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
        "qwen2moe",
        EXPERTS,  # As in early files, the two widths follow from the dense one.
    ),
    "glm4-moe": (
        "glm4_moe",
        MOE
        | {"n_routed_experts": 4, "n_group": 2, "routed_scaling_factor": 1.5}
        | {"attention_bias": True, "use_qk_norm": True},
        "glm4moe",
        SIGMOID
        | {"{}.expert_shared_count": 1, "{}.leading_dense_block_count": 1}
        | {"{}.expert_group_count": 2, "{}.expert_group_used_count": 1}
        | {"{}.expert_weights_scale": 1.5, "{}.expert_weights_norm": True}
        | {"{}.rope.dimension_count": 16},
    ),
    "minimax-m2": (
        "minimax_m2",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64, "rotary_dim": 32},
        "minimax-m2",
        HEAD | SIGMOID | {"{}.rope.dimension_count": 32},
    ),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
        | {"rope_scaling": YARN | {"truncate": False}},
        "gpt-oss",
        GEMMA_KEYS | EXPERTS | YARN_KEYS | {"{}.expert_feed_forward_length": 64},
    ),
    "gpt2": (
        "gpt2",
        {"n_inner": 64, "tie_word_embeddings": True},
        "gpt2",
        {"{}.attention.layer_norm_epsilon": 1e-5, "{}.attention.layer_norm_rms_epsilon": None}
        | {"{}.attention.head_count_kv": None, "{}.rope.freq_base": None},
    ),
}


def gpt_oss_parts(name, tensor):
    if ".experts." not in name:
        return [(name + ".weight" * name.endswith("sinks"), tensor)]
    if name.endswith("_bias"):
        name = name.removesuffix("_bias") + ".bias"
    else:
        name, tensor = name + ".weight", tensor.swapaxes(1, 2)
    if "gate_up" not in name:
        return [(name, tensor.copy())]
    halves = enumerate(("gate", "up"))
    return [(name.replace("gate_up", part), tensor[:, at::2].copy()) for at, part in halves]


def convert_gemma4(tensors, config):
    converted = {"rope_freqs.weight": np.array([1] * 8 + [1e30] * 24, np.float32)}
    scales = {"router.scale": "ffn_gate_inp", "router.per_expert_scale": "ffn_down_exps"}
    for name in list(tensors):
        layer, _, own = name.removeprefix("model.layers.").partition(".")
        if own in scales:
            converted[f"blk.{layer}.{scales[own]}.scale"] = tensors.pop(name)
        elif not name.endswith(".weight"):
            tensors[f"{name}.weight"] = tensors.pop(name)
    return converted | gguf_tensors(tensors, config, "gemma4", pair_rotary=False)


def convert(tensors, config, architecture):
    """What llama.cpp's converter does to the weights."""
    if architecture == "gemma4":
        return convert_gemma4(tensors, config)
    if architecture.startswith("gemma"):
        tensors = {name: t + 1 if "norm" in name else t for name, t in tensors.items()}
    if architecture == "gpt2":
        tensors = {name: t.T.copy() if ".c_" in name else t for name, t in tensors.items()}
    for name in [name for name in tensors if ".experts.0." in name]:
        experts = [tensors.pop(name.replace(".experts.0.", f".experts.{n}.")) for n in range(4)]
        tensors[name.replace(".experts.0.", ".experts.")] = np.stack(experts)
    for name in [name for name in tensors if ".input_linear." in name]:
        for role, half in zip(("w1", "w3"), np.split(tensors.pop(name), 2, axis=1), strict=True):
            tensors[name.replace("input_linear", f"experts.{role}")] = half.copy()
    if architecture == "gpt-oss":
        tensors = dict(part for item in tensors.items() for part in gpt_oss_parts(*item))
    for name in [name for name in tensors if name.endswith("conv.conv.weight")]:
        tensors[name] = tensors[name][:, 0]
    for name in [name for name in tensors if name.endswith(SELECTION_BIASES)]:
        renamed = name.replace("correction_bias", "correction") + ".bias"
        tensors[renamed] = tensors.pop(name)
    if architecture == "lfm2moe":
        tensors = {re.sub(r"^model.(?=.*\.experts)", "", name): t for name, t in tensors.items()}
    paired = architecture in ("llama", "granite", "granitemoe", "smollm3", "mistral3")
    converted = gguf_tensors(tensors, config, architecture, paired)
    if architecture == "phi3":
        converted |= {"rope_factors_short.weight": FACTORS, "rope_factors_long.weight": 2 * FACTORS}
    return converted


def converted(folder, case):
    """The network, its GGUF tensors, and a function that writes such tensors."""
    model_type, changes, architecture, metadata = CASES[case]
    config = SIZES | changes
    network = random_network({"model_type": model_type, **config})
    network.save_pretrained(folder)

    def write(name, tensors, keys=None):
        return write_gguf(folder / name, tensors, metadata | (keys or {}), config, architecture)

    return network, convert(load_file(folder / "model.safetensors"), config, architecture), write


@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_keeps_its_logprobs(tmp_path, case):
    network, tensors, write = converted(tmp_path, case)
    path, expected = write("m.gguf", tensors), network_logprobs(network)
    checkpoint = open_supported(path)
    assert checkpoint.config["architectures"] == [type(network).__name__]
    assert abs(our_logprobs(path, backend="torch") - expected).mean() <= 1e-4
    assert abs(our_logprobs(path) - expected).mean() <= 0.01

    if shutil.which("llama-debug"):
        options = "--save-logits --logits-output-dir . -t 1 -c 256 -fa off -ctk f32 -ctv f32"
        command = ["llama-debug", "-m", path, "-p", PROMPT, *options.split()]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        theirs = np.fromfile(tmp_path / "llamacpp-m.bin", np.float32)
        ids = torch.tensor([checkpoint.text.tokenizer.encode(PROMPT).ids])
        np.testing.assert_allclose(network(ids).logits[0, -1].detach(), theirs, atol=0.01, rtol=0)


@pytest.mark.parametrize("case", ["gpt2", "phi3-longrope", "granite-moe", "gemma3", "gemma4"])
def test_derived_weights_stay_quantized(tmp_path, case):
    _, floats, write = converted(tmp_path, case)
    kind = gguf.GGMLQuantizationType.Q4_0
    names = [name for name, tensor in floats.items() if tensor.ndim > 1]
    packed = {name: (gguf.quantize(floats[name], kind), kind) for name in names}
    path = write("packed.gguf", floats | packed)
    twin = write("twin.gguf", floats | {name: gguf.dequantize(*packed[name]) for name in names})
    for shard in (Shard(), Shard(rank=1, num_ranks=2)):
        ours, theirs = (describe_model(open_supported(m)).tensors(shard) for m in (path, twin))
        for tensor, floating in zip(ours, theirs, strict=True):
            assert isinstance(tensor.read(), QuantizedMatrix) == (len(tensor.shape) == 2)
            assert np.array_equal(tensor.read_float32(), floating.read_float32())
    expected = our_logprobs(twin, backend="torch")
    assert abs(our_logprobs(path, backend="torch") - expected).mean() <= 0.01
    # The integer kernels round activations to 8 bits.
    assert abs(our_logprobs(path) - expected).mean() <= 0.05


def test_a_file_that_asks_for_pooling_embeds(tmp_path):
    network, tensors, write = converted(tmp_path, "qwen3")
    ids = list(range(10, 40))
    with open_llm(write("last.gguf", tensors, {"{}.pooling_type": 3})) as llm:
        (output,) = llm.embed([ids], use_tqdm=False)
    last = network.model(torch.tensor([ids])).last_hidden_state[0, -1].detach()
    np.testing.assert_allclose(output.outputs.embedding, last / last.norm(), atol=1e-3)
    with pytest.raises(CheckpointError, match="pooling_type is 4"):
        open_supported(write("rank.gguf", tensors, {"{}.pooling_type": 4}))


def test_a_nextn_block_is_the_draft_head(tmp_path):
    network, _, write = converted(tmp_path, "glm4-moe")
    Mtp(network).randomize().add_to(tmp_path)
    stored, count = load_file(tmp_path / "model.safetensors"), SIZES["num_hidden_layers"]
    own = {
        f"blk.{count}.nextn.{role.replace('.', '_')}.weight": stored.pop(
            f"model.layers.{count}.{role}.weight"
        )
        for role in ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    }
    config = SIZES | CASES["glm4-moe"][1] | {"num_hidden_layers": count + 1}
    keys = {"{}.block_count": count + 1, "{}.nextn_predict_layers": 1}
    path = write("m.gguf", convert(stored, config, "glm4moe") | own, keys)
    options = CheckpointOptions(skips_tokenizer=True)
    heads = []
    for checkpoint in (open_supported(path), open_supported(str(tmp_path), options=options)):
        spec = describe_model(checkpoint)
        head = family_of(checkpoint).mtp_head(spec.stack.embedding.tokens, spec.head)
        heads.append([tensor.read_float32() for tensor in find_all(StoredTensor, head)])
    assert len(heads[0]) > 20
    assert all(np.array_equal(*pair) for pair in zip(*heads, strict=True))


def test_olmo_3_as_published_names_the_magnitude_of_its_yarn(tmp_path):
    network, tensors, write = converted(tmp_path, "olmo3")
    key = "{}.rope.scaling.attn_factor"
    path = write("m.gguf", tensors, {key: 1 + 0.1 * float(np.log(YARN["factor"]))})
    assert abs(our_logprobs(path, backend="torch") - network_logprobs(network)).mean() <= 1e-4
    with pytest.raises(CheckpointError, match="attn_factor"):
        open_supported(write("other.gguf", tensors, {key: 1.5}))
