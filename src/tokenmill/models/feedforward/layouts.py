"""The ways in which checkpoints lay out MLPs and experts."""

from dataclasses import replace

from tokenmill.backends.ops import Activation, MlpSpec, Projection
from tokenmill.checkpoints import views
from tokenmill.models.weights import Weights, split

_STACKED = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)


def read_mlp(
    mlp: Weights,
    width: int,
    inner: int,
    activation: Activation,
    *,
    gated: bool = True,
    bias: bool = False,
) -> MlpSpec:
    """From `gate_proj`, `up_proj` and `down_proj`, or from `w1`, `w3` and `w2`."""
    numbered = mlp.shape_of("w1.weight") is not None
    gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    return MlpSpec(
        mlp.linear(gate, inner, width, bias) if gated else None,
        mlp.linear(up, inner, width, bias),
        mlp.linear(down, width, inner, bias),
        activation,
    )


def read_expert_mlps(
    mixture: Weights,
    count: int,
    width: int,
    inner: int,
    activation: Activation,
    *,
    gated: bool = True,
    bias: bool = False,
) -> list[MlpSpec]:
    """Experts are modules of their own, or two stacks of matrices with any gates above the ups.

    Only modules can have biases. The matrices of Qwen3-VL's stacks are transposed.
    """
    stacked = next((names for names in _STACKED if mixture.shape_of(names[0])), None)
    if stacked is None or bias:
        modules = (mixture.under(f"experts.{index}") for index in range(count))
        mlps = (read_mlp(mlp, width, inner, activation, gated=gated, bias=bias) for mlp in modules)
        return [_fixed(mlp) for mlp in mlps]
    shapes = [(2 * inner if gated else inner, width), (width, inner)]
    flipped = [shape[::-1] for shape in shapes]
    found = [mixture.shape_of(name) for name in stacked]
    is_transposed = flipped != shapes and found == [(count, *shape) for shape in flipped]
    pairs = zip(stacked, flipped if is_transposed else shapes, strict=True)
    stacks = [mixture.tensor(name, count, *shape) for name, shape in pairs]

    def expert(index: int) -> MlpSpec:
        matrices = (views.item(stack, index) for stack in stacks)
        up, down = map(Projection, map(views.transposed, matrices) if is_transposed else matrices)
        if not gated:
            return MlpSpec(None, up, down, activation)
        gate, up = split(up, inner, inner)
        return MlpSpec(gate, up, down, activation)

    return [expert(index) for index in range(count)]


def _fixed(mlp: MlpSpec) -> MlpSpec:
    """No adapter can change an expert."""
    up, down = replace(mlp.up, origin=None), replace(mlp.down, origin=None)
    return replace(mlp, gate=mlp.gate and replace(mlp.gate, origin=None), up=up, down=down)
