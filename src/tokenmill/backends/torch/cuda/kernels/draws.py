"""Drawing and scoring tokens.

A row of `results` is 32-bit words: the token, its logprob and its rank, then pairs of the same
for the likeliest tokens, without the rank.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two
from tokenmill.backends.torch.cuda.kernels.logits import chunk_size, load_logits


def draw(
    results: Tensor,
    work: Tensor,
    targets: Tensor,
    noise_keys: Tensor,
    temperatures: Tensor,
    floors: Tensor,
) -> None:
    """The Gumbel maximum of the logits from each row's floor up, unless it has a target."""
    rows, vocabulary = work.shape
    chunk = chunk_size(vocabulary)
    chunks = ceil_div(vocabulary, chunk)
    winners = work.new_empty(rows, chunks, 3)
    _draw_in_chunk[(rows, chunks)](
        winners, work, noise_keys, temperatures, floors, vocabulary, CHUNK=chunk, num_warps=8
    )
    _pick[(rows,)](
        *(results, winners, targets, temperatures, results.shape[1], chunks),
        CHUNKS=power_of_two(chunks),
        num_warps=1,
    )


def score(
    results: Tensor, logits: Tensor, num_top: Tensor, is_processed: bool, *, normalizes: bool
) -> None:
    """Processed logits are taken as they are, so that a cut token has minus infinity."""
    rows, vocabulary = logits.shape
    chunk = chunk_size(vocabulary)
    _score[(rows,)](
        *(results, results.view(torch.float32), logits, num_top, results.shape[1], vocabulary),
        CHUNK=chunk,
        CHUNKS=power_of_two(ceil_div(vocabulary, chunk)),
        PROCESSED=is_processed,
        NORMALIZE=normalizes,
        num_warps=8,
    )


def resolve_ids(token_ids: Tensor, results: Tensor) -> None:
    """Replace each `~row` by the token of that row."""
    count = token_ids.shape[0]
    _resolve_ids[(ceil_div(count, 256),)](token_ids, results, count, results.shape[1], BLOCK=256)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _exponential_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """`-log1p(-u)` for the `u` of `noise.uniforms`, to the precision of float32 at both ends."""
    low, high = (
        tl.load(key).to(tl.uint32, bitcast=True),
        tl.load(key + 1).to(tl.uint32, bitcast=True),
    )
    bits = (_mix(_mix(tokens.to(tl.uint32) + low) ^ high) >> 1).to(tl.int32)
    u = (bits.to(tl.float32) + 0.5) * (1 / 2147483648)
    rest = ((2147483647 - bits).to(tl.float32) + 0.5) * (1 / 2147483648)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 1 / 32, series, -tl.log(rest))


@triton.jit
def _draw_in_chunk(
    winners: tl.tensor,
    work: tl.tensor,
    noise_keys: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    vocabulary: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """A winner is the chunk's highest logit, its best score relative to that, and that token."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(work + row * vocabulary + tokens, tokens < vocabulary, -float("inf"))
    peak, temperature = tl.maximum(tl.max(x, 0), -2e30), tl.load(temperatures + row)
    scores = x
    if temperature > 0:
        scores = (x - peak) / temperature - tl.log(_exponential_noise(noise_keys + 2 * row, tokens))
        scores = tl.where(x >= tl.load(floors + row), scores, -float("inf"))
    best = tl.max(scores, 0)
    token = tl.min(tl.where(scores == best, tokens, vocabulary - 1), 0)
    winner = winners + (row * tl.num_programs(1) + chunk) * 3
    tl.store(winner, peak)
    tl.store(winner + 1, best)
    tl.store(winner + 2, token.to(tl.float32))


@triton.jit(do_not_specialize=["stride"])
def _pick(
    results: tl.tensor,
    winners: tl.tensor,
    targets: tl.tensor,
    temperatures: tl.tensor,
    stride: tl.tensor,
    num_chunks: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    places = winners + (row * num_chunks + tl.minimum(chunks, num_chunks - 1)) * 3
    peaks, scores, tokens = tl.load(places), tl.load(places + 1), tl.load(places + 2).to(tl.int32)
    temperature, target = tl.load(temperatures + row), tl.load(targets + row)
    if temperature > 0:
        scores += (peaks - tl.max(peaks, 0)) / temperature
    token = tl.min(tl.where(scores < tl.max(scores, 0), 2147483647, tokens), 0)
    tl.store(results + row * stride, tl.where(target < 0, token, target))


@triton.jit
def _ranking(x: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Integers that order tokens by logit, and equal ones by the lower id. None is the lowest."""
    bits = x.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered.to(tl.int64) << 32) + (0x7FFFFFFF - tokens)


@triton.jit
def _load_scores(
    row: tl.tensor, tokens: tl.tensor, vocabulary: tl.tensor, PROCESSED: tl.constexpr
) -> tl.tensor:
    if PROCESSED:
        x = tl.load(row + tokens, tokens < vocabulary, -float("inf"))
    else:
        x = load_logits(row, tokens, vocabulary)
    return x


@triton.jit(do_not_specialize=["stride"])
def _score(
    results: tl.tensor,
    floats: tl.tensor,
    logits: tl.tensor,
    num_top: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PROCESSED: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    count = tl.load(num_top + index)
    if count < 0:
        return
    row, result = logits + index * vocabulary, index * stride
    token = tl.load(results + result)
    logit = _load_scores(row, token, vocabulary, PROCESSED)
    own, lowest = _ranking(logit, token), tl.full([], -(1 << 63), tl.int64)
    chunks, lanes = tl.arange(0, CHUNKS), tl.arange(0, CHUNK)
    leaders = tl.full([CHUNKS], 0, tl.int64) + lowest  # each chunk's best that is not reported yet
    peak, totals = tl.full([], -2e38, tl.float32), tl.full([CHUNK], 0, tl.float32)
    ahead = tl.full([CHUNK], 0, tl.int32)
    for chunk in range(tl.cdiv(vocabulary, CHUNK)):
        tokens = chunk * CHUNK + lanes
        x = _load_scores(row, tokens, vocabulary, PROCESSED)
        higher, ranking = tl.maximum(peak, tl.max(x, 0)), _ranking(x, tokens)
        peak, totals = higher, totals * tl.exp(peak - higher) + tl.exp(x - higher)
        ahead += (ranking > own).to(tl.int32)
        leaders = tl.where(chunks == chunk, tl.max(ranking, 0), leaders)
    normalizer = tl.log(tl.sum(totals, 0))
    if not NORMALIZE:
        peak, normalizer = tl.full([], 0, tl.float32), tl.full([], 0, tl.float32)
    tl.store(floats + result + 1, logit - peak - normalizer)
    tl.store(results + result + 2, tl.sum(ahead, 0) + 1)
    for place in range(tl.minimum(count, vocabulary)):
        best = tl.max(leaders, 0)
        leader = 0x7FFFFFFF - (best & 0x7FFFFFFF).to(tl.int32)
        logprob = _load_scores(row, leader, vocabulary, PROCESSED) - peak - normalizer
        tl.store(results + result + 3 + 2 * place, leader)
        tl.store(floats + result + 4 + 2 * place, logprob)
        tokens = leader // CHUNK * CHUNK + lanes
        ranking = _ranking(_load_scores(row, tokens, vocabulary, PROCESSED), tokens)
        successor = tl.max(tl.where(ranking < best, ranking, lowest), 0)
        leaders = tl.where(chunks == leader // CHUNK, successor, leaders)


@triton.jit(do_not_specialize=["count", "stride"])
def _resolve_ids(
    token_ids: tl.tensor,
    results: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(token_ids + at, at < count, 0)
    tl.store(token_ids + at, tl.load(results + (-1 - ids).to(tl.int64) * stride, ids < 0), ids < 0)
