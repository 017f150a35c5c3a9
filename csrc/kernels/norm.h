// Normalization, and the residual addition before it.
#pragma once

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

// Writes whole vectors.
INLINE void normalize(const Norm& layer, const float* source, int width, float* target) {
  if (layer.centered) {
    F32 sums = {};
    for (int k = 0; k < width; k += kLanes) sums += load_first(source + k, width - k);
    const float mean = sum_of(sums) / width;
    for (int k = 0; k < width; k += kLanes) {
      store(target + k, load_first(source + k, width - k) - mean);
    }
    source = target;
  }
  F32 squares = {};
  for (int k = 0; k < width; k += kLanes) {
    const F32 values = load_first(source + k, width - k);
    squares = fma(values, values, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_of(squares) / width + layer.eps);
  for (int k = 0; k < width; k += kLanes) {
    F32 values = load_first(source + k, width - k) * scale * load_first(layer.gain + k, width - k);
    if (layer.bias) values += load_first(layer.bias + k, width - k);
    store(target + k, values);
  }
}

// Without `sum.data` it only normalizes, and without `out.data` it only adds.
inline void add_norm(Pool& pool, const Norm& layer, Rows x, const Addition& addition, Rows out) {
  const int width = x.width;
  pool.for_each(x.count, width, [&](int row) {
    const float* source = x.row(row);
    if (addition.sum.data) {
      const float* residual = addition.residual.row(row);
      float* sum = addition.sum.row(row);
      const float scale = addition.scale;
      for (int k = 0; k < width; k += kLanes) {
        const F32 scaled = load_first(source + k, width - k) * scale;
        store(sum + k, load_first(residual + k, width - k) + scaled);
      }
      source = sum;
    }
    if (out.data) normalize(layer, source, width, out.row(row));
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
