"""A mixture of experts, and the ways in which checkpoints lay one out."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.backends.ops import Activation, ExpertsSpec, MlpSpec, Ops, Projection, T
from tokenmill.checkpoints import views
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.sections import Shard
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.weights import Weights, count_weights, sensitive, split

_STACKED = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)


@dataclass(frozen=True)
class Experts:
    """Every rank holds a share of every expert."""

    spec: ExpertsSpec

    @property
    def num_active_weights(self) -> int:
        return count_weights(self.spec.experts[: self.spec.top_k])

    def indivisible(self, num_ranks: int) -> str | None:
        return Mlp(self.spec.experts[0]).indivisible(num_ranks)

    def shard(self, shard: Shard) -> "Experts":
        experts = [Mlp(expert).shard(shard).spec for expert in self.spec.experts]
        return Experts(replace(self.spec, experts=experts))

    def build(self, ops: Ops[T]) -> Callable[[T, T], T]:
        experts = [replace(expert, down=sensitive(expert.down)) for expert in self.spec.experts]
        layer = ops.experts(replace(self.spec, experts=experts))
        return lambda x, slots: layer(x)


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
    """Experts are modules of their own, or two stacks of matrices with the gates above the ups."""
    width, top_k = config.count("hidden_size"), config.count("num_experts_per_tok")
    if top_k > count:
        raise config.refuse("num_experts_per_tok", f"at most the {count} experts")
    stacked = next((names for names in _STACKED if names[0] in mixture), None)
    if stacked:
        gate_ups = mixture.tensor(stacked[0], count, 2 * inner, width)
        downs = mixture.tensor(stacked[1], count, width, inner)
        parts = [
            [
                *split(Projection(views.item(gate_ups, i)), inner, inner),
                Projection(views.item(downs, i)),
            ]
            for i in range(count)
        ]
    else:
        names = (
            ("w1", "w3", "w2")
            if "experts.0.w1" in mixture
            else ("gate_proj", "up_proj", "down_proj")
        )
        shapes = dict(zip(names, ((inner, width), (inner, width), (width, inner)), strict=True))
        parts = [
            [
                Projection(mixture.linear(f"experts.{i}.{name}", *shape).weight)
                for name, shape in shapes.items()
            ]
            for i in range(count)
        ]
    experts = [MlpSpec(gate, up, down, activation) for gate, up, down in parts]
    return ExpertsSpec(mixture.linear(router, count, width).weight, experts, top_k, renormalize)
