// From a row for each token to the logit rows.
#pragma once

#include "tape.h"

namespace tokenmill::ops {

enum class Pooling { kFirst, kLast, kMean, kMax };

inline void pool_rows(Pooling pooling, Rows x, int first, int last, float* out) {
  std::copy_n(x.row(pooling == Pooling::kLast ? last : first), x.width, out);
  if (pooling == Pooling::kFirst || pooling == Pooling::kLast) return;
  for (int token = first + 1; token <= last; ++token) {
    std::transform(out, out + x.width, x.row(token), out, [=](float a, float b) {
      return pooling == Pooling::kMax ? std::max(a, b) : a + b;
    });
  }
  for (int k = 0; pooling == Pooling::kMean && k < x.width; ++k) out[k] /= last - first + 1;
}

inline void pool(Tape& tape, Pooling pooling, Buffer x, Buffer out) {
  require(x.width == out.width && x.axis == Axis::kToken && out.axis == Axis::kLogitRow,
          "pool: wrong shape");
  tape.use_spans();
  tape.record({x, out}, [=](const Step& step) {
    const int32_t* offsets = step.spans.span_offsets;
    const Rows pooled = step.rows(out);
    for (int row = 0; row < pooled.count; ++row) {
      const int last = step.logit_rows[row];
      const int first = std::upper_bound(offsets, offsets + step.spans.spans, last)[-1];
      pool_rows(pooling, step.rows(x), first, last, pooled.row(row));
    }
  });
}

inline const Binding kPooling([](nb::module_& module, nb::class_<Tape>& tape) {
  nb::enum_<Pooling>(module, "Pooling")
      .value("FIRST", Pooling::kFirst)
      .value("LAST", Pooling::kLast)
      .value("MEAN", Pooling::kMean)
      .value("MAX", Pooling::kMax);
  tape.def("pool", pool, "pooling"_a, "x"_a, "out"_a);
});

}  // namespace tokenmill::ops
