// A latent cache holds each number once, in the layout of keys. This gives it that of values too.
#pragma once

#include "cache.h"

namespace tokenmill::TOKENMILL_ISA {

// Transposes squares of 16-byte lines, which every instruction set shuffles well. A square's *cell*
// is kPerStep tokens of kPerStep dimensions.
template <class F>
class LatentValues {
 public:
  using Code = typename F::Code;

  // The first `dim` dimensions of one block.
  static KERNEL void transpose(const Code* keys, size_t dim, Code* values) {
    for (size_t k = 0; k < dim; k += kSide) {
      UNROLL
      for (int token = 0; token < kBlockSize; token += kSide) {
        Line lines[kLines];
        UNROLL
        for (int i = 0; i < kLines; ++i) {
          lines[i] = load<Line>(keys + (k + i * kPerStep) * kBlockSize + token * kPerStep);
        }
        transpose_cells(lines);
        UNROLL
        for (int i = 0; i < kLines; ++i) {
          const Line line = pick<within_cell>(lines[i], lines[i]);
          store(values + (token + i * kPerStep) * dim + k * kPerStep, line);
        }
      }
    }
  }

 private:
  typedef Code Line __attribute__((vector_size(16)));
  static constexpr int kPerStep = F::kPerStep, kCodes = 16 / sizeof(Code);
  static constexpr int kCell = kPerStep * kPerStep, kLines = kCodes / kCell;
  static constexpr int kSide = kLines * kPerStep;

  // Cells from two lines in turn, from their first or their second halves.
  template <int Half>
  static constexpr int zipped(int i) {
    const int cell = i / kCell;
    return cell % 2 * kCodes + (Half * kLines + cell) / 2 * kCell + i % kCell;
  }

  static constexpr int within_cell(int i) {
    return i / kCell * kCell + i % kPerStep * kPerStep + i % kCell / kPerStep;
  }

  template <auto Pick>
  static INLINE Line pick(Line a, Line b) {
    return [&]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
      return __builtin_shufflevector(a, b, Pick(I)...);
#else
      return __builtin_shuffle(a, b, Line{Pick(I)...});
#endif
    }(std::make_integer_sequence<int, kCodes>());
  }

  static INLINE void transpose_cells(Line (&lines)[kLines]) {
    UNROLL
    for (int round = 0; round < __builtin_ctz(kLines); ++round) {
      Line next[kLines];
      UNROLL
      for (int i = 0; i < kLines / 2; ++i) {
        next[2 * i] = pick<zipped<0>>(lines[i], lines[i + kLines / 2]);
        next[2 * i + 1] = pick<zipped<1>>(lines[i], lines[i + kLines / 2]);
      }
      UNROLL
      for (int i = 0; i < kLines; ++i) lines[i] = next[i];
    }
  }
};

}  // namespace tokenmill::TOKENMILL_ISA
