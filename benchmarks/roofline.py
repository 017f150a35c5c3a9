"""The highest rate that a CPU allows a workload, from a model's shape and `limits.cpp`'s output."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from benchmarks.job import Batch, Weights
from benchmarks.work import least_work
from tokenmill.backends.ops import AttentionSpec, ExpertsSpec, MixtureSpec
from tokenmill.bench.files import DataError, read_text
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.errors import ConfigError
from tokenmill.models.spec import ModelSpec
from tokenmill.models.transformer import Transformer
from tokenmill.models.weights import count_weights, find_all

_TYPE_BITS = {"float32": 32, "bfloat16": 16, "int16": 16, "int8": 8}


class _Reads(BaseModel):
    best: PositiveFloat


class _MultiplyAdds(BaseModel):
    set: str
    type: Literal["float32", "bfloat16", "int16", "int8"]
    best: PositiveFloat


class Limits(BaseModel):
    """What `limits.cpp` printed. Its rates are in billions a second."""

    threads: int
    reads: list[_Reads] = Field(min_length=1)
    multiply_adds: list[_MultiplyAdds] = Field(min_length=1)

    @classmethod
    def read(cls, path: Path, threads: int) -> Self:
        try:
            limits = cls.model_validate_json(read_text(path))
        except ValidationError as error:
            raise DataError(f"{path} is not the output of limits.cpp: {error}") from None
        if limits.threads != threads:
            raise DataError(f"{path} is for {limits.threads} threads, but this run has {threads}")
        return limits

    @property
    def bandwidth(self) -> float:
        """Bytes a second."""
        return 1e9 * max(each.best for each in self.reads)

    def peak(self, bits: int) -> float:
        """Multiply-adds a second, of the fastest instruction that is at least this precise."""
        return 1e9 * max(each.best for each in self.multiply_adds if _TYPE_BITS[each.type] >= bits)


@dataclass(frozen=True)
class Part:
    """Some of a model's matrices."""

    weights: int
    nbytes: float


@dataclass(frozen=True)
class Shape:
    dense: Part
    """What every token uses in the blocks."""
    experts: Part
    active_share: float
    """The share of the experts that one token uses."""
    head: Part
    attention: int
    """Multiply-adds for a query and one key, over all layers."""

    @classmethod
    def of(cls, model: ModelSpec, weights: Weights, limits: Limits) -> Self:
        if not isinstance(model, Transformer) or "head" not in model.token_tables:
            raise ConfigError("--limits needs a model that generates")
        blocks, head = model.stack.blocks, model.token_tables["head"]
        layers = list(find_all(AttentionSpec, blocks))
        if any(layer.window for layer in layers):
            raise ConfigError("--limits has no method for a model with a sliding window")
        # Bits for each weight of the blocks and of the head, with scales; see docs/kernels.md.
        eight = 8.5 if {each.set for each in limits.multiply_adds} == {"avx2"} else 8.25
        packed = {"16-bit": (16.06, 16.06), "int8": (eight, eight), "int4": (4.9, eight)}

        def part(tensors: Iterable[StoredTensor], is_head: bool = False) -> Part:
            matrices = [tensor for tensor in tensors if len(tensor.shape) == 2]
            count = sum(math.prod(matrix.shape) for matrix in matrices)
            if weights == "GGUF":
                return Part(count, sum(matrix.nbytes for matrix in matrices))
            return Part(count, count * packed[weights][is_head] / 8)

        mixtures = [plain.as_mixture() for plain in find_all(ExpertsSpec, blocks)]
        mixtures += find_all(MixtureSpec, blocks)
        whole = part(find_all(StoredTensor, blocks))
        experts = part(find_all(StoredTensor, [mixture.experts for mixture in mixtures]))
        active = sum(count_weights(each.experts[: each.router.top_k]) for each in mixtures)
        return cls(
            Part(whole.weights - experts.weights, whole.nbytes - experts.nbytes),
            experts,
            active / experts.weights if mixtures else 0,
            part([head], is_head=True),
            sum(2 * layer.num_heads * layer.head_dim for layer in layers),
        )

    @property
    def multiplied_bits(self) -> int:
        """Integer codes of any width are multiplied as bytes."""
        nbytes = self.dense.nbytes + self.experts.nbytes
        return 16 if nbytes >= 2 * (self.dense.weights + self.experts.weights) else 8

    def step_bytes(self, sequences: int) -> float:
        """The weights that a decode step reads, if its tokens choose their experts at random."""
        unused = (1 - self.active_share) ** sequences
        return self.dense.nbytes + (1 - unused) * self.experts.nbytes + self.head.nbytes


@dataclass(frozen=True)
class Bound:
    """In tokens a second, as the batch counts them."""

    limit: float
    bandwidth_limit: float | None
    """For one stream that decodes, the rate at which reading its weights takes all bandwidth."""


def bounds(batches: Sequence[Batch], shape: Shape, limits: Limits) -> dict[str, Bound]:
    """By batch. The method is that of docs/benchmarking.md."""
    per_token = shape.dense.weights + shape.active_share * shape.experts.weights
    peak, found = limits.peak(shape.multiplied_bits), {}
    for batch, work in zip(batches, least_work(batches).values(), strict=True):
        prompts = (work.prompt_tokens * per_token + work.requests * shape.head.weights) / peak
        attention = work.attended * shape.attention / limits.peak(16)
        decoding = sum(work.steps) * (per_token + shape.head.weights) / peak
        reading = sum(map(shape.step_bytes, work.steps)) / limits.bandwidth
        limit = batch.counted_tokens / (prompts + attention + max(decoding, reading))
        one_stream = None
        if len(batch.prompts) == 1 and work.steps:  # The prompt's step reads them too.
            reading += work.requests * shape.step_bytes(1) / limits.bandwidth
            one_stream = batch.counted_tokens / reading
        found[batch.name] = Bound(limit, one_stream)
    return found
