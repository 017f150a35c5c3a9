"""Divides blocks among pipeline stages, and each block among the ranks of a stage."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.backends.specs import ExpertsSpec, MlpSpec
from tokenmill.config.sections import Shard
from tokenmill.errors import ConfigError
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.weights import input_part, output_part

_CUT = 32
"""Feed-forward layers are cut at multiples of this, which keeps quantized groups usable."""


def check_split(name: str, blocks: Sequence[BlockSpec], num_stages: int, num_ranks: int) -> None:
    if num_stages > len(blocks):
        raise ConfigError(
            f"pipeline_parallel_size is {num_stages}, but {name} has {len(blocks)} layers; "
            f"the sizes that work are 1 to {len(blocks)}"
        )
    heads, kv_heads = blocks[0].attention.num_heads, blocks[0].attention.num_kv_heads
    sizes = [size for size in range(1, heads + 1) if all(_divides(b, size) for b in blocks)]
    if num_ranks not in sizes:
        raise ConfigError(
            f"tensor_parallel_size is {num_ranks}, which does not divide the {heads} heads and "
            f"{kv_heads} KV heads of {name}; the sizes that work are {', '.join(map(str, sizes))}"
        )


def stage_layers(num_layers: int, ending_cost: float, shard: Shard) -> range:
    """Stages take equal work, and a layer at least. `ending_cost` is in layers."""

    def start(stage: int) -> int:
        even = round(stage * (num_layers + ending_cost) / shard.num_stages)
        return min(even, num_layers - (shard.num_stages - stage))

    return range(start(shard.stage), start(shard.stage + 1))


def rank_block(block: BlockSpec, shard: Shard) -> BlockSpec:
    """One rank's heads and feed-forward columns. The ranks' outputs sum to the block's."""
    if shard.num_ranks == 1:
        return block
    attention = block.attention

    def dimensions(heads: int) -> range:
        """With fewer heads than ranks, neighbouring ranks hold the same one."""
        first, count = shard.rank * heads // shard.num_ranks, max(heads // shard.num_ranks, 1)
        return range(first * attention.head_dim, (first + count) * attention.head_dim)

    queries, keys = dimensions(attention.num_heads), dimensions(attention.num_kv_heads)
    heads, kv_heads = len(queries) // attention.head_dim, len(keys) // attention.head_dim
    mlp = block.mlp
    return replace(
        block,
        qkv=[output_part(*part) for part in zip(block.qkv, (queries, keys, keys), strict=True)],
        attention=replace(attention, num_heads=heads, num_kv_heads=kv_heads),
        output=input_part(block.output, queries),
        mlp=(
            replace(mlp, experts=[_rank_mlp(expert, shard) for expert in mlp.experts])
            if isinstance(mlp, ExpertsSpec)
            else _rank_mlp(mlp, shard)
        ),
    )


def _divides(block: BlockSpec, num_ranks: int) -> bool:
    heads, kv_heads = block.attention.num_heads, block.attention.num_kv_heads
    mlp = block.mlp.experts[0] if isinstance(block.mlp, ExpertsSpec) else block.mlp
    shared = kv_heads % num_ranks == 0 or num_ranks % kv_heads == 0
    return heads % num_ranks == 0 and shared and mlp.up.weight.shape[0] >= num_ranks


def _rank_mlp(mlp: MlpSpec, shard: Shard) -> MlpSpec:
    inner = mlp.up.weight.shape[0]
    unit = math.gcd(inner, _CUT)
    while inner // unit < shard.num_ranks:
        unit //= 2
    start, stop = (
        inner // unit * r // shard.num_ranks * unit for r in (shard.rank, shard.rank + 1)
    )
    span = range(start, stop)
    gate = mlp.gate and output_part(mlp.gate, span)
    return MlpSpec(gate, output_part(mlp.up, span), input_part(mlp.down, span), mlp.activation)
