"""A gated convolution over the last few tokens. Its cache is a sliding window of their inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.batch import Input
from tokenmill.backends.ops import CachePlace, Ops, Projection, ShortConvSpec, T
from tokenmill.checkpoints import views
from tokenmill.config.sections import Shard
from tokenmill.models.parts import MixerLayers, PagedCache, Rotaries, Step
from tokenmill.models.weights import count_weights, input_part, output_part, sensitive


@dataclass(frozen=True)
class ShortConv:
    projections: Sequence[Projection]
    """Onto the input gates, the output gates and the values."""
    spec: ShortConvSpec
    output: Projection
    inputs: Sequence[Input] = ()

    @property
    def cache(self) -> PagedCache:
        channels, taps = self.spec.weight.shape
        return PagedCache(channels, window=taps)

    @property
    def num_active_weights(self) -> int:
        return count_weights((self.projections, self.output))

    def indivisible(self, num_ranks: int) -> str | None:
        channels = self.spec.weight.shape[0]
        return f"the {channels} channels in each convolution" if channels % num_ranks else None

    def shard(self, shard: Shard) -> "ShortConv":
        weight, bias = self.spec.weight, self.spec.bias
        count = weight.shape[0] // shard.num_ranks
        channels = range(shard.rank * count, (shard.rank + 1) * count)
        return ShortConv(
            [output_part(projection, channels) for projection in self.projections],
            ShortConvSpec(views.rows(weight, channels), bias and views.rows(bias, channels)),
            input_part(self.output, channels),
        )

    def build(
        self, ops: Ops[T], places: Sequence[CachePlace], rotaries: Rotaries[T]
    ) -> MixerLayers[T]:
        project, convolve = ops.linear(*self.projections), ops.short_conv(self.spec, places)

        def mix(x: T, step: Step[T]) -> T:
            return convolve(project(x, step.batch.lora_slots), step.batch)

        return MixerLayers(mix, ops.linear(sensitive(self.output)))
