// What the weight formats are built from. formats.h explains the terms.
#pragma once

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kPanelWidth = kPanelVectors * kLanes;

INLINE size_t word_offset(int word, int vector) {
  return (word * kPanelVectors + vector) * sizeof(U32);
}

INLINE U32 load_word(const std::byte* slice, int word, int vector) {
  return load<U32>(slice + word_offset(word, vector));
}

// The three kinds of arithmetic. A format is `kScaled` if its groups have scales, and `kCoded` if
// it is one of coded_formats.h.

struct FloatProducts {
  using Input = float;
  static constexpr bool kInteger = false, kScaled = false, kCoded = false;
  static constexpr int kPerStep = 1, kFixedGroup = 0;
  static INLINE U32 multiply_add(U32 sum, U32 w, U32 x) {
    return U32(fma(F32(w), F32(x), F32(sum)));
  }
};

// Twice the multiplications of a float instruction, at about the precision of float16. A group of
// activations, and one of weights, is scaled to a Euclidean norm of at most kLargestNorm, so by the
// Cauchy-Schwarz inequality their product fits 32 bits.
struct WordProducts {
  using Input = int16_t;
  static constexpr bool kInteger = true, kScaled = true, kCoded = false;
  static constexpr int kPerStep = 2, kFixedGroup = 0;
  static constexpr float kLargestInput = 32700, kLargestNorm = 46000;
  static INLINE U32 multiply_add(U32 sum, U32 w, U32 x) { return dot_words(sum, w, x); }
  static INLINE I32 finish(U32 sum) { return I32(sum); }
};

struct ByteProducts {
  using Input = int8_t;
  static constexpr bool kInteger = true, kScaled = true, kCoded = false;
  static constexpr int kPerStep = 4, kFixedGroup = 0;
  static constexpr float kLargestInput = 127;
  static INLINE U32 multiply_add(U32 sum, U32 w, U32 x) { return dot_bytes(sum, w, x); }
  static INLINE I32 finish(U32 sum) { return finish_bytes(sum); }
};

// One step's codes, side by side in a lane.
template <class W, int Zero = W::kZero>
INLINE U32 join_step(const I32* codes, int step) {
  constexpr int kWidth = 32 / W::kPerStep;
  U32 joined = {};
  UNROLL
  for (int k = 0; k < W::kPerStep; ++k) {
    joined |= (U32(codes[step * W::kPerStep + k] + Zero) & ((1 << kWidth) - 1)) << kWidth * k;
  }
  return joined;
}

}  // namespace tokenmill::TOKENMILL_ISA
