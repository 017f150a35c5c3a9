// Multiplies by the sigmoid of a gate, which is given for each number or for each row.
#pragma once

#include "nonlinear.h"

namespace tokenmill::TOKENMILL_ISA {

inline void sigmoid_gate(Pool& pool, Rows x, Rows gates, Rows out) {
  const int width = x.width;
  pool.for_each(x.count, width, [&](int row) {
    const float *values = x.row(row), *own = gates.row(row);
    for (int k = 0; k < width; k += kLanes) {
      const F32 gate = gates.width == 1 ? splat(*own) : load_first(own + k, width - k);
      store(out.row(row) + k, gated_by(load_first(values + k, width - k), gate));
    }
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
