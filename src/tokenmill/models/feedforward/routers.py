"""Reads the routers that several families share."""

from dataclasses import replace

from tokenmill.backends.ops import RouterSpec, SigmoidScores
from tokenmill.checkpoints.settings import Settings
from tokenmill.models.weights import Weights


def read_router(
    config: Settings,
    mixture: Weights,
    module: str,
    count: int,
    *,
    renormalize: bool,
    bias: bool = False,
    top_k_key: str = "num_experts_per_tok",
) -> RouterSpec:
    """A softmax over `count` experts."""
    if (top_k := config.count(top_k_key)) > count:
        raise config.refuse(top_k_key, f"at most the {count} experts")
    linear = mixture.linear(module, count, config.count("hidden_size"), bias)
    return RouterSpec(linear.weight, top_k, renormalize, linear.bias)


def read_grouped_router(config: Settings, mixture: Weights, count: int) -> RouterSpec:
    """DeepSeek V3's: sigmoid scores, a selection bias, groups of experts and a scale."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    router = read_router(config, mixture, "gate", count, renormalize=config.flag("norm_topk_prob"))
    groups, top_groups = config.count("n_group", 1), config.count("topk_group", 1)
    if count % groups or (groups > 1 and groups == count):
        raise config.refuse("n_group", f"a divisor of the {count} experts that leaves two in each")
    if top_groups > groups:
        raise config.refuse("topk_group", f"at most the {groups} groups")
    if router.top_k > (candidates := count // groups * top_groups):
        raise config.refuse("num_experts_per_tok", f"at most the {candidates} in the top groups")
    bias = mixture.tensor("gate.e_score_correction_bias", count)
    return replace(
        router,
        sigmoid=SigmoidScores(bias, groups, top_groups),
        scale=config.number("routed_scaling_factor", 1.0),
    )
