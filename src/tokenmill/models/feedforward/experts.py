"""A mixture of experts, beside any shared expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.backends.ops import Activation, ExpertsSpec, MixtureSpec, MlpSpec, Ops, Projection, T
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.sections import Shard
from tokenmill.models.feedforward.layouts import read_expert_mlps, read_mlp
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.feedforward.routers import read_grouped_router, read_router
from tokenmill.models.weights import Weights, count_weights, sensitive


@dataclass(frozen=True)
class Experts:
    """A rank holds a slice of every expert, or under expert parallelism some whole ones."""

    spec: ExpertsSpec | MixtureSpec
    """The former needs only the op that every device has."""
    shared: Mlp | None = None
    """Every token passes through it."""
    shared_gate: Projection | None = None
    """Has one output, whose sigmoid multiplies the shared expert's."""

    @property
    def num_active_weights(self) -> int:
        top_k = self._mixture.router.top_k
        return top_k * count_weights(self.spec.experts[0]) + count_weights(self.shared)

    def indivisible(self, num_ranks: int) -> str | None:
        shared = self.shared.indivisible(num_ranks) if self.shared else None
        return Mlp(self.spec.experts[0]).indivisible(num_ranks) or shared

    def shard(self, shard: Shard) -> "Experts":
        experts, shared = self.spec.experts, self.shared and self.shared.shard(shard)
        if not shard.whole_experts:
            slices = [Mlp(expert).shard(shard).spec for expert in experts]
            return replace(self, spec=replace(self.spec, experts=slices), shared=shared)
        first, end = (len(experts) * r // shard.num_ranks for r in (shard.rank, shard.rank + 1))
        held = replace(self._mixture, experts=experts[first:end], first_expert=first)
        return replace(self, spec=held, shared=shared)

    def build(self, ops: Ops[T]) -> Callable[[T, T], T]:
        if isinstance(self.spec, ExpertsSpec):
            plain = ops.experts(replace(self.spec, experts=self._prepared(ops)))
            return self._with_shared(ops, plain)
        routed = self.build_routed(ops)
        return self._with_shared(ops, lambda x: routed(x, x))

    def build_routed(self, ops: Ops[T]) -> Callable[[T, T], T]:
        """Without the shared expert: (the experts' input, the router's) to this rank's term."""
        return ops.mixture(replace(self._mixture, experts=self._prepared(ops)))

    @property
    def _mixture(self) -> MixtureSpec:
        return self.spec.as_mixture() if isinstance(self.spec, ExpertsSpec) else self.spec

    def _prepared(self, ops: Ops[T]) -> list[MlpSpec]:
        Mlp(self.spec.experts[0]).check_activation(ops)
        return [replace(expert, down=sensitive(expert.down)) for expert in self.spec.experts]

    def _with_shared(self, ops: Ops[T], routed: Callable[[T], T]) -> Callable[[T, T], T]:
        if self.shared is None:
            return lambda x, slots: routed(x)
        shared, add = self.shared.build(ops), ops.add
        if self.shared_gate is None:
            return lambda x, slots: add(shared(x, slots), routed(x))
        gate, gated = ops.linear(replace(self.shared_gate, role="exact")), ops.sigmoid_gate()
        return lambda x, slots: add(gated(shared(x, slots), gate(x, slots)), routed(x))


def read_experts(
    config: Settings,
    mixture: Weights,
    *,
    router: str,
    count: int,
    inner: int,
    activation: Activation,
    renormalize: bool,
) -> ExpertsSpec:
    """Gated experts behind a softmax, in any layout that `read_expert_mlps` knows."""
    routing = read_router(config, mixture, router, count, renormalize=renormalize)
    experts = read_expert_mlps(mixture, count, config.count("hidden_size"), inner, activation)
    return ExpertsSpec(routing.weight, experts, routing.top_k, renormalize)


def with_gated_shared_expert(config: Settings, mixture: Weights, spec: ExpertsSpec) -> Experts:
    """Adds the `shared_expert` and the `shared_expert_gate` of Qwen's mixtures."""
    width, inner = config.count("hidden_size"), config.count("shared_expert_intermediate_size")
    shared = read_mlp(mixture.under("shared_expert"), width, inner, spec.experts[0].activation)
    return Experts(spec, Mlp(shared), mixture.linear("shared_expert_gate", 1, width))


def read_grouped_experts(config: Settings, mixture: Weights, activation: Activation) -> Experts:
    """The mixture of DeepSeek V3 and GLM-4.5, whose shared experts are stored as one MLP."""
    width, inner = config.count("hidden_size"), config.count("moe_intermediate_size")
    count = config.count("num_local_experts", config.count("n_routed_experts"))
    spec = MixtureSpec(
        read_grouped_router(config, mixture, count),
        read_expert_mlps(mixture, count, width, inner, activation),
    )
    if not (shared := config.count("n_shared_experts", 0, least=0) * inner):
        return Experts(spec)
    return Experts(spec, Mlp(read_mlp(mixture.under("shared_experts"), width, shared, activation)))
