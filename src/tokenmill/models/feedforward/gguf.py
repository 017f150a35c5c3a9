"""The names and the metadata of experts in GGUF files."""

from collections.abc import Mapping

from tokenmill.checkpoints.gguf.architecture import GgufSettings
from tokenmill.config.json import JsonObject

_PARTS = ("gate", "up", "down")
_SIGMOID = 2


def expert_names(mixture: str = "mlp", router: str = "gate") -> Mapping[str, str]:
    """For `GgufArchitecture.block`: the router, and the experts as modules of their own."""
    experts = {f"ffn_{part}_exps": f"{mixture}.experts.{{}}.{part}_proj" for part in _PARTS}
    return {"ffn_gate_inp": f"{mixture}.{router}", **experts}


def shared_expert_names(module: str) -> Mapping[str, str]:
    return {f"ffn_{part}_shexp": f"{module}.{part}_proj" for part in _PARTS}


GROUPED_NAMES: Mapping[str, str] = {
    **expert_names(),
    **shared_expert_names("mlp.shared_experts"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
"""Those that `read_grouped_experts` reads."""


def sigmoid_config(settings: GgufSettings, count_key: str) -> JsonObject:
    """What all mixtures with sigmoid scores have. `count_key` is the config's for the experts."""
    settings.require("expert_gating_func", _SIGMOID)
    return {
        count_key: settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
        "moe_intermediate_size": settings.count("expert_feed_forward_length"),
        "routed_scaling_factor": settings.number("expert_weights_scale", 1.0),
    }


def grouped_config(settings: GgufSettings) -> JsonObject:
    """The keys that `read_grouped_experts` reads, and the number of dense layers."""
    return {
        **sigmoid_config(settings, "n_routed_experts"),
        "n_shared_experts": settings.count("expert_shared_count", 0, least=0),
        "first_k_dense_replace": settings.count("leading_dense_block_count", 0, least=0),
        "n_group": settings.count("expert_group_count", 1),
        "topk_group": settings.count("expert_group_used_count", 1),
        "norm_topk_prob": settings.flag("expert_weights_norm"),
    }
