"""The block of Gemma 4's vision encoder. In E2B and E4B, each matmul has learned bounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.backends.batch import Input
from tokenmill.backends.ops import (
    Activation,
    AttentionSpec,
    CachePlace,
    MlpSpec,
    MultiAxisRotarySpec,
    NormSpec,
    Ops,
    T,
)
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.models.blocks import SequentialBlock
from tokenmill.models.family import ACTIVATIONS
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.parts import MixerLayers, Rotaries, Step
from tokenmill.models.weights import Weights, permute_outputs

COLUMNS, ROWS = Input("patch_columns", "token"), Input("patch_rows", "token")
LIMITS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class _Bounds:
    """Of a matmul's inputs and of its outputs."""

    limits: Sequence[StoredTensor]
    """In the order of `LIMITS`, or none."""

    def around(
        self, ops: Ops[T], linear: Callable[[T, T], T], activation: Activation | None = None
    ) -> Callable[[T, T], T]:
        if not self.limits:
            assert activation is None
            return linear
        input_min, input_max, output_min, output_max = self.limits
        before = ops.clamp(input_min, input_max, None)
        after = ops.clamp(output_min, output_max, activation)
        return lambda x, slots: after(linear(before(x), slots))


@dataclass(frozen=True, kw_only=True)
class _Attention(Attention):
    value_eps: float
    bounds: Sequence[_Bounds]
    """For queries, keys, values and the output."""

    def build(
        self, ops: Ops[T], places: Sequence[CachePlace], rotaries: Rotaries[T]
    ) -> MixerLayers[T]:
        mix, project = super().build(ops, places, rotaries)
        return MixerLayers(mix, self.bounds[3].around(ops, project))

    def build_qkv(self, ops: Ops[T]) -> Callable[[T, Step[T]], T]:
        parts = zip(self.qkv, self.bounds, strict=False)
        linears = [bounds.around(ops, ops.linear(projection)) for projection, bounds in parts]
        value_norm, concat = ops.head_norm(self.spec.head_dim, self.value_eps), ops.concat()

        def layer(x: T, step: Step[T]) -> T:
            queries, keys, values = (linear(x, step.batch.lora_slots) for linear in linears)
            return concat([queries, keys, value_norm(values)])

        return layer


@dataclass(frozen=True)
class _BoundedMlp(Mlp):
    bounds: Sequence[_Bounds]
    """For the gate, up and down."""

    def build(self, ops: Ops[T]) -> Callable[[T, T], T]:
        spec, multiply = self.spec, ops.multiply()
        assert spec.gate is not None
        gate = self.bounds[0].around(ops, ops.linear(spec.gate), spec.activation)
        up = self.bounds[1].around(ops, ops.linear(spec.up))
        down = self.bounds[2].around(ops, ops.linear(spec.down))
        return lambda x, slots: down(multiply(gate(x, slots), up(x, slots)), slots)


class BlockReader:
    """`config` is a `vision_config` with its defaults."""

    def __init__(self, config: Settings) -> None:
        self._config, self._eps = config, config.number("rms_norm_eps")
        self._width, self._is_bounded = (
            config.count("hidden_size"),
            config.flag("use_clipped_linears"),
        )
        self._heads = config.count("num_attention_heads")
        self._kv_heads, self._dim = config.count("num_key_value_heads"), config.count("head_dim")
        if self._heads % self._kv_heads:
            raise config.refuse("num_key_value_heads", f"a divisor of {self._heads}")
        if self._dim % 4:
            raise config.refuse("head_dim", "a multiple of 4")
        rope, pairs = config.section("rope_parameters"), self._dim // 4
        rope.require("rope_type", "axial", "default")
        frequencies = rope.number("rope_theta", 100.0) ** -(np.arange(pairs) / pairs)
        self._rotary = MultiAxisRotarySpec(
            np.tile(frequencies, (1, 2)).astype(np.float32),
            positions=[COLUMNS, ROWS],
            axes=[0] * pairs + [1] * pairs,
        )

    def block(self, layer: Weights) -> SequentialBlock:
        def norm(module: str) -> NormSpec:
            return layer.rms_norm(f"{module}_layernorm", self._width, self._eps)

        return SequentialBlock(
            norm("input"),
            self._attention(layer.under("self_attn")),
            norm("pre_feedforward"),
            self._mlp(layer.under("mlp")),
            norm("post_attention"),
            norm("post_feedforward"),
        )

    def _attention(self, own: Weights) -> Attention:
        heads, kv_heads, dim, width = self._heads, self._kv_heads, self._dim, self._width

        def order(count: int) -> list[int]:
            """Transformers rotates within each half of a head, and the op across the halves."""
            quarters = np.arange(count * dim).reshape(count, 2, 2, -1)
            rows: list[int] = quarters.swapaxes(1, 2).ravel().tolist()
            return rows

        def norm(module: str) -> NormSpec:
            spec = own.rms_norm(module, dim, self._eps)
            return replace(spec, weight=views.permuted_rows(spec.weight, order(1)))

        qkv = [
            permute_outputs(own.linear("q_proj.linear", heads * dim, width), order(heads)),
            permute_outputs(own.linear("k_proj.linear", kv_heads * dim, width), order(kv_heads)),
            own.linear("v_proj.linear", kv_heads * dim, width),
        ]
        spec = AttentionSpec(
            heads,
            kv_heads,
            dim,
            1.0,
            causal=False,
            query_norm=norm("q_norm"),
            key_norm=norm("k_norm"),
        )
        output = own.linear("o_proj.linear", width, heads * dim)
        bounds = [self._bounds(own.under(f"{name}_proj")) for name in "qkvo"]
        return _Attention(qkv, spec, output, self._rotary, value_eps=self._eps, bounds=bounds)

    def _mlp(self, own: Weights) -> Mlp:
        config, width = self._config, self._width
        inner = config.count("intermediate_size")
        spec = MlpSpec(
            own.linear("gate_proj.linear", inner, width),
            own.linear("up_proj.linear", inner, width),
            own.linear("down_proj.linear", width, inner),
            config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        )
        bounds = [self._bounds(own.under(f"{name}_proj")) for name in ("gate", "up", "down")]
        return _BoundedMlp(spec, bounds) if self._is_bounded else Mlp(spec)

    def _bounds(self, module: Weights) -> _Bounds:
        shape = (1,) if module.shape_of(LIMITS[0]) else ()  # GGUF's tensors have a dimension.
        names = LIMITS if self._is_bounded else ()
        return _Bounds([views.reshaped(module.tensor(name, *shape), 1) for name in names])
