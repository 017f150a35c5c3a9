"""How many of Transformers' causal families run: `python -m benchmarks.transformers_families`.

Each family's default config is shrunk, and Transformers writes a random model from it. tokenmill
then scores two prompts with `model_impl="transformers"`, side by side and in chunks, and replies to
them. A family matches if every logprob is within 0.01 of float32 Transformers' own forward pass.
The script fails if a family starts and does not match.
"""

import argparse
import logging
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Literal

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tokenmill import LLM, SamplingParams
from tokenmill.errors import CheckpointError

Verdict = Literal["matches", "refused", "no tiny model", "WRONG"]

TOLERANCE = 0.01
_LAYERS = 4
_MOST_WEIGHTS = 30_000_000
_SIZES = {
    "vocab_size vocab_size_per_layer_input": 320,
    "hidden_size n_embd d_model word_embed_proj_dim embedding_size": 64,
    "intermediate_size n_inner ffn_dim decoder_ffn_dim ffn_hidden_size dff": 96,
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "expert_ffn_hidden_size q_lora_rank kv_lora_rank hidden_size_per_layer_input": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": _LAYERS,
    "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads": 4,
    "head_dim kv_channels qk_rope_head_dim v_head_dim": 16,
    "qk_nope_head_dim rotary_dim": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_key_value_heads num_experts_per_tok moe_k moe_topk": 2,
    "n_group topk_group first_k_dense_replace n_shared_experts": 1,
    "num_kv_shared_layers": 0,
    "sliding_window": 20,
}
_SMALL = {key: size for keys, size in _SIZES.items() for key in keys.split()}
_NEEDED = {"head_dim", "num_key_value_heads", "num_experts_per_tok"}
_NEEDED |= {"n_routed_experts", "n_shared_experts"}
"""Some default configs leave these unset, and cannot be built so."""


def shrunk(config: PreTrainedConfig) -> dict[str, object]:
    """The keys that make a config tiny. Transformers derives the others again."""
    values, changes = config.to_dict(), dict[str, object]()
    for key, value in values.items():
        if key in config.sub_configs and (section := getattr(config, key)):
            changes[key] = {"model_type": section.model_type, **shrunk(section)}
        elif key in _SMALL and (isinstance(value, int) or (value is None and key in _NEEDED)):
            changes[key] = _SMALL[key]
        elif key.endswith("token_id") and isinstance(value, int | list):
            changes[key] = 1
    if "per_layer_config" in values:
        changes["global_head_dim"] = 32
    if "kv_lora_rank" in values:  # Latent attention has keys for every head.
        changes["num_key_value_heads"] = changes["num_attention_heads"]
    return changes | ({"is_decoder": True} if "is_decoder" in values else {})


def tiny_network(model_type: str, changes: Mapping[str, object] | None = None) -> PreTrainedModel:
    """Its weights are large enough that every part of it matters."""
    configure: Callable[..., PreTrainedConfig] = AutoConfig.for_model
    build: Callable[..., PreTrainedModel] = AutoModelForCausalLM.from_config
    keys = {**shrunk(configure(model_type)), **(changes or {})}
    with torch.device("meta"):
        if (count := build(configure(model_type, **keys)).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    network = build(configure(model_type, **keys), attn_implementation="eager", dtype=torch.float32)
    for weight in network.requires_grad_(False).parameters():
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    network.train(False)
    return network


def logprobs(network: PreTrainedModel, ids: list[int]) -> torch.Tensor:
    """Of each token but the first."""
    logits: torch.Tensor = network(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def largest_error(llm: LLM, network: PreTrainedModel) -> float:
    prompts = [[5 + i * step % 290 for i in range(size)] for step, size in ((37, 45), (11, 9))]
    params = SamplingParams(seed=0, max_tokens=3, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    errors = []
    for output in llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False):
        reply = output.outputs[0]
        ids = [*output.prompt_token_ids, *reply.token_ids]
        rows = [*(output.prompt_logprobs or ())[1:], *(reply.logprobs or ())]
        ours = [row[token].logprob for token, row in zip(ids[1:], rows, strict=True) if row]
        errors.append(torch.tensor(ours) - logprobs(network, ids))
    return float(torch.cat(errors).abs().max())


def survey(model_type: str, folder: str) -> tuple[Verdict, str]:
    try:
        network = tiny_network(model_type)
        if not logprobs(network, list(range(5, 50))).isfinite().all():
            raise ValueError("its logprobs are not finite")
        network.save_pretrained(folder)
    except Exception as error:  # The shrunk config may break any of a family's assumptions.
        return "no tiny model", " ".join(repr(error).split())[:150]
    try:
        llm = LLM(
            folder,
            model_impl="transformers",
            device="cpu",
            skip_tokenizer_init=True,
            num_threads=1,
            max_num_batched_tokens=16,
            kv_cache_memory_bytes=1 << 24,
        )
    except CheckpointError as error:
        return "refused", str(error).partition(": ")[2]
    with llm:
        difference = largest_error(llm, network)
    return "matches" if difference <= TOLERANCE else "WRONG", f"{difference:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="by default, one for each causal class")
    # Several model types may share a class, of which the last is the one without a vision tower.
    by_class = {name: kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}
    model_types = parser.parse_args().model_types or list(by_class.values())
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    silence: Callable[[], None] = transformers.logging.disable_progress_bar
    silence()
    results: dict[Verdict, list[str]] = defaultdict(list)
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = survey(model_type, folder)
        results[verdict].append(model_type)
        print(f"{model_type:28}{verdict:15}{detail}", flush=True)
    counts = ", ".join(f"{verdict}: {len(kinds)}" for verdict, kinds in results.items())
    print(f"Transformers {transformers.__version__}, {len(model_types)} families; {counts}")
    raise SystemExit("WRONG" in results)


if __name__ == "__main__":
    main()
