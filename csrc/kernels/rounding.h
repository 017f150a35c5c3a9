// Chooses the integer grid for a group of weights. Each lane is a group of its own.
#pragma once

#include "formats.h"

namespace tokenmill::TOKENMILL_ISA {

// A weight is `scale * code + offset`.
struct Grid {
  F32 scale, offset;
};

INLINE F32 inverse_or_zero(F32 x) { return x != 0 ? 1 / x : F32{}; }

// The nearest code of a grid.
template <int Bits>
struct Rounder {
  static constexpr float kLowest = -(1 << (Bits - 1)), kHighest = -kLowest - 1;

  explicit Rounder(Grid grid)
      : slope(inverse_or_zero(grid.scale)), intercept(-grid.offset * slope) {}

  INLINE I32 operator()(F32 weight) const {
    return round_to_int(clamp(fma(weight, slope, intercept), kLowest, kHighest));
  }

  F32 slope, intercept;
};

INLINE F32 as_stored(F32 x) {
  Half stored[kLanes];
  store_half(stored, clamp_to_half(x));
  return load_half(stored);
}

// The least-squares grid for the codes that `grid` gives. It clips a few extremes to serve the
// rest.
template <int Bits>
Grid refit(Grid grid, const F32* weights, int count, F32 mean) {
  const Rounder<Bits> round(grid);
  F32 codes[2] = {}, squares[2] = {}, products[2] = {};
  for (int k = 0; k < count; k += 2) {
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const F32 code = to_float(round(weights[k + i]));
      codes[i] += code;
      squares[i] = fma(code, code, squares[i]);
      products[i] = fma(code, weights[k + i], products[i]);
    }
  }
  const F32 total = codes[0] + codes[1], mean_code = total / float(count);
  const F32 variance = squares[0] + squares[1] - total * mean_code;
  const F32 scale = (products[0] + products[1] - total * mean) * inverse_or_zero(variance);
  return {scale, mean - scale * mean_code};
}

// At least `scale`, and coarse enough that weights with this sum of squares have at most this norm.
INLINE Grid bounded_grid(F32 scale, F32 squares, float norm) {
  F32 root = {};
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(squares[lane]);
  // A subnormal float16 could round down far enough to break the bound.
  return {as_stored(max(max(root / norm, scale), splat(0x1p-14f))), F32{}};
}

// `weights` are at most 2^14 in magnitude, and `count` is a multiple of 4.
template <class W>
Grid choose_grid(const F32* weights, int count, bool with_offset) {
  using Round = Rounder<W::kBits>;
  constexpr bool kBounded = std::is_same_v<W, BoundedBytes>;
  F32 lows[2] = {weights[0], weights[1]}, highs[2] = {weights[0], weights[1]}, sums[4] = {};
  for (int k = 0; k < count; k += 4) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const F32 weight = weights[k + i];
      lows[i % 2] = min(weight, lows[i % 2]);
      highs[i % 2] = max(weight, highs[i % 2]);
      sums[i] = W::kBits == 16 || kBounded ? fma(weight, weight, sums[i]) : sums[i] + weight;
    }
  }
  const F32 low = min(lows[0], lows[1]), high = max(highs[0], highs[1]);
  const F32 sum = sums[0] + sums[1] + (sums[2] + sums[3]);
  if constexpr (W::kBits == 16) {
    return bounded_grid(max(high, -low) / W::kLargestInput, sum, W::kLargestNorm);
  } else if constexpr (kBounded) {
    const F32 squares = max(sums[0] + sums[1], sums[2] + sums[3]);
    return bounded_grid(max(high / 127, low / -128), squares, W::kWeightNorm);
  }
  // The range of codes reaches one further below zero, so the extreme weight goes there.
  if (!with_offset) return {as_stored((high > -low ? high : low) / Round::kLowest), F32{}};
  const F32 scale = (high - low) / (Round::kHighest - Round::kLowest);
  Grid grid = {scale, low - scale * Round::kLowest};
  for (int pass = 0; pass < 2; ++pass) {
    grid = refit<W::kBits>(grid, weights, count, sum / float(count));
  }
  return {as_stored(grid.scale), as_stored(grid.offset)};
}

}  // namespace tokenmill::TOKENMILL_ISA
