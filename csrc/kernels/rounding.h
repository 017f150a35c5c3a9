// Chooses the integer grid for a group of weights. Each lane is a group of its own.
#pragma once

#include "formats.h"

namespace tokenmill::TOKENMILL_ISA {

// A weight is `scale * code + offset`.
struct Grid {
  F32 scale, offset;
};

// At least `scale`, and coarse enough that weights with this sum of squares have at most this norm.
INLINE F32 bounded_scale(F32 scale, F32 squares, float norm) {
  F32 root = {};
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(squares[lane]);
  // A subnormal float16 could round down far enough to break the bound.
  return max(max(root / norm, scale), splat(0x1p-14f));
}

// The finest scale that the format allows, as float16 stores it. `count` is a multiple of 4.
template <class W>
INLINE F32 choose_weight_scale(const F32* weights, int count, F32 per_unit) {
  F32 lows[2] = {}, highs[2] = {}, squares[4] = {};
  for (int k = 0; k < count; k += 4) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const F32 weight = weights[k + i] * per_unit;
      lows[i % 2] = min(weight, lows[i % 2]);
      highs[i % 2] = max(weight, highs[i % 2]);
      squares[i] = fma(weight, weight, squares[i]);
    }
  }
  const F32 low = min(lows[0], lows[1]), high = max(highs[0], highs[1]);
  const F32 first_half = squares[0] + squares[1], second_half = squares[2] + squares[3];
  F32 scale;
  if constexpr (W::kBits == 16) {
    scale = bounded_scale(max(high, -low) / W::kLargestInput, first_half + second_half,
                          W::kLargestNorm);
  } else if constexpr (std::is_same_v<W, BoundedBytes>) {
    scale =
        bounded_scale(max(high / 127, low / -128), max(first_half, second_half), W::kWeightNorm);
  } else {
    // The range of codes reaches one further below zero, so the extreme weight goes there.
    scale = (high > -low ? high : low) / float(-(1 << (W::kBits - 1)));
  }
  Half stored[kLanes];
  store_half(stored, clamp_to_half(scale));
  return load_half(stored);
}

template <class W>
INLINE I32 nearest_code(F32 steps) {
  constexpr float kCodes = 1 << (W::kBits - 1);
  return round_to_int(clamp(steps, -kCodes, kCodes - 1));
}

}  // namespace tokenmill::TOKENMILL_ISA
