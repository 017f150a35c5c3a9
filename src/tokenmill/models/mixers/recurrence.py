"""Gated DeltaNet and Mamba-2, whose heads keep a state of a fixed size in place of a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenmill.backends.batch import STATE_SOURCES, STATE_TARGETS, Input
from tokenmill.backends.ops import CachePlace, NormSpec, Ops, Projection, RecurrenceSpec, T
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.sections import Shard
from tokenmill.models.parts import (
    MixerLayers,
    RecurrentState,
    Rotaries,
    Step,
    can_share_heads,
    share_of_heads,
)
from tokenmill.models.weights import Weights, count_weights, input_part, output_part, sensitive


@dataclass(frozen=True)
class Recurrence:
    projections: Sequence[Projection]
    """Onto the queries, keys, values, gates and steps, and under the delta rule the betas."""
    spec: RecurrenceSpec
    output: Projection
    norm_across_ranks: NormSpec | None = None
    """`shard` moves the spec's norm here if its mean is over all ranks' heads."""

    @property
    def cache(self) -> RecurrentState:
        return RecurrentState()

    @property
    def inputs(self) -> Sequence[Input]:
        return STATE_SOURCES, STATE_TARGETS

    @property
    def num_active_weights(self) -> int:
        return count_weights((self.projections, self.output))

    def indivisible(self, num_ranks: int) -> str | None:
        spec = self.spec
        if not can_share_heads(spec.num_heads, spec.num_key_heads, num_ranks):
            return f"the {spec.num_heads} recurrent heads and their {spec.num_key_heads} key heads"
        groups = spec.num_heads * spec.value_dim // spec.norm_group
        if spec.norm and groups % num_ranks and not self._ends_with_one_norm:
            return f"the {groups} groups in which recurrent heads are normalized"
        return None

    def shard(self, shard: Shard) -> "Recurrence":
        spec, norm = self.spec, self.spec.norm
        heads = share_of_heads(spec.num_heads, 1, shard)
        values = share_of_heads(spec.num_heads, spec.value_dim, shard)
        keys = share_of_heads(spec.num_key_heads, spec.key_dim, shard)
        spans = keys, keys, values, values, heads, heads
        if norm and norm.weight.shape != (spec.value_dim,):
            norm = replace(norm, weight=views.rows(norm.weight, values))
        spans_ranks = spec.norm_group > len(values)
        own = replace(
            spec,
            num_heads=len(heads),
            num_key_heads=len(keys) // spec.key_dim,
            conv_weights=list(map(views.rows, spec.conv_weights, spans)),
            conv_biases=list(map(views.rows, spec.conv_biases, spans)),
            log_rate=views.rows(spec.log_rate, heads),
            step_bias=views.rows(spec.step_bias, heads),
            skip=spec.skip and views.rows(spec.skip, heads),
            norm=None if spans_ranks else norm,
            norm_group=min(spec.norm_group, len(values)),
        )
        projections = list(map(output_part, self.projections, spans))
        output = input_part(self.output, values)
        return Recurrence(projections, own, output, norm if spans_ranks else None)

    def build(
        self, ops: Ops[T], places: Sequence[CachePlace], rotaries: Rotaries[T]
    ) -> MixerLayers[T]:
        queries, keys, values, gates, *rates = self.projections
        # These have one output for each head, and an error in a step compounds over a sequence.
        exact = [replace(projection, role="exact") for projection in rates]
        project = ops.linear(queries, keys, sensitive(values), gates, *exact)
        recur = ops.recurrence(self.spec)
        norm = ops.norm_across_ranks(self.norm_across_ranks) if self.norm_across_ranks else None

        def mix(x: T, step: Step[T]) -> T:
            x = recur(project(x, step.batch.lora_slots), step.batch)
            return x if norm is None else norm(x)

        return MixerLayers(mix, ops.linear(sensitive(self.output)))

    @property
    def _ends_with_one_norm(self) -> bool:
        """Whether its last step is a norm over all heads, with a weight for every output."""
        spec, width = self.spec, self.spec.num_heads * self.spec.value_dim
        has_every_weight = spec.norm is not None and spec.norm.weight.shape == (width,)
        return spec.rule == "mamba" and spec.norm_group == width and has_every_weight


def read_taps(mixer: Weights, taps: int, *widths: int) -> list[StoredTensor]:
    """The [channels, taps] weights of the module `conv1d`, cut into runs of channels."""
    weight = mixer.tensor("conv1d.weight", sum(widths), 1, taps)
    return views.split_rows(views.reshaped(weight, sum(widths), taps), *widths)
