// Keeps numbers within bounds, and then applies an activation.
#pragma once

#include "nonlinear.h"

namespace tokenmill::TOKENMILL_ISA {

inline void clamp(Pool& pool, float low, float high, Activation activation, Rows x, Rows out) {
  const int width = x.width;
  pool.for_each(x.count, width, [&](int row) {
    with_activation(activation, [&](const auto& activate) {
      for (int k = 0; k < width; k += kLanes) {
        const F32 values = load_first(x.row(row) + k, width - k);
        store(out.row(row) + k, activate(min(splat(high), max(splat(low), values))));
      }
    });
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
