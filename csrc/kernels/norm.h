// RMS normalization, with the residual addition before it.
#pragma once

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

inline void norm(Pool& pool, const float* gain, float eps, Rows x, Rows residual, Rows sum,
                 Rows out) {
  constexpr int kRowsPerChunk = 8;
  const int width = x.width;
  pool.run(ceil_div(x.count, kRowsPerChunk), [&](int chunk, int) {
    for (int row = chunk * kRowsPerChunk; row < min((chunk + 1) * kRowsPerChunk, x.count); ++row) {
      const float* source = x.data + row * x.stride;
      F32 squares = {};
      for (int k = 0; k < width; k += kLanes) {
        F32 values = load_first(source + k, width - k);
        if (residual.data) {
          values += load_first(residual.data + row * residual.stride + k, width - k);
          store(sum.data + row * sum.stride + k, values);
        }
        squares = fma(values, values, squares);
      }
      if (residual.data) source = sum.data + row * sum.stride;
      const float scale = 1 / __builtin_sqrtf(sum_of(squares) / width + eps);
      for (int k = 0; k < width; k += kLanes) {
        const F32 values = load_first(source + k, width - k) * scale;
        store(out.data + row * out.stride + k, values * load_first(gain + k, width - k));
      }
    }
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
