// Small ops on each row alone. They move or scale a few numbers, so plain loops suffice.
#pragma once

#include <cmath>

#include "tape.h"

namespace tokenmill::ops {

inline void scale_into(const float* x, int count, float factor, float* out) {
  for (int k = 0; k < count; ++k) out[k] = x[k] * factor;
}

// Records `visit(step, index, the row of x, the row of out)` for each row.
template <class Visit>
void record_rows(Tape& tape, std::initializer_list<Buffer> buffers, Buffer x, Buffer out,
                 Visit visit) {
  tape.record(buffers, [=](const Step& step) {
    const Rows from = step.rows(x), to = step.rows(out);
    step.pool.for_each(from.count, from.width,
                       [&](int row) { visit(step, row, from.row(row), to.row(row)); });
  });
}

inline void copy_columns(Tape& tape, Buffer x, Buffer out, int first) {
  require(x.axis == out.axis && first >= 0 && first <= out.width - x.width,
          "copy_columns: wrong shape");
  record_rows(tape, {x, out}, x, out, [=](const Step&, int, const float* from, float* to) {
    std::copy_n(from, x.width, to + first);
  });
}

inline void multiply(Tape& tape, Buffer x, Buffer y, Buffer out) {
  require(x.is_like(y) && x.is_like(out), "multiply: wrong shape");
  record_rows(tape, {x, y, out}, x, out,
              [=](const Step& step, int row, const float* from, float* to) {
                const float* factors = step.rows(y).row(row);
                for (int k = 0; k < x.width; ++k) to[k] = from[k] * factors[k];
              });
}

inline void scale(Tape& tape, Array<const float> factor, Buffer x, Buffer out) {
  require(factor.size() == 1 && x.is_like(out), "scale: wrong shape");
  record_rows(tape, {x, out}, x, out, [=](const Step&, int, const float* from, float* to) {
    scale_into(from, x.width, *factor.data(), to);
  });
}

inline void standardize(Tape& tape, Array<const float> shift, Array<const float> scale, Buffer x,
                        Buffer out) {
  require(shift.size() == size_t(x.width) && scale.size() == shift.size() && x.is_like(out),
          "standardize: wrong shape");
  record_rows(tape, {x, out}, x, out, [=](const Step&, int, const float* from, float* to) {
    for (int k = 0; k < x.width; ++k) to[k] = (from[k] - shift.data()[k]) * scale.data()[k];
  });
}

inline void position_scale(Tape& tape, float beta, int period, const Input& positions, Buffer x,
                           Buffer out) {
  require(period > 0 && x.axis == positions.axis && x.is_like(out), "position_scale: wrong shape");
  const int input = tape.use_input(positions, 0, INT32_MAX);
  record_rows(tape, {x, out}, x, out, [=](const Step& step, int row, const float* from, float* to) {
    const int periods = step.inputs[input][row] / period;
    scale_into(from, x.width, 1 + beta * std::log1p(float(periods)), to);
  });
}

inline void head_norm(Tape& tape, int head_dim, float eps, Buffer x, Buffer out) {
  require(head_dim > 0 && x.width % head_dim == 0 && x.is_like(out), "head_norm: wrong shape");
  record_rows(tape, {x, out}, x, out, [=](const Step&, int, const float* from, float* to) {
    for (int first = 0; first < x.width; first += head_dim) {
      double squares = 0;
      for (int k = first; k < first + head_dim; ++k) squares += double(from[k]) * from[k];
      scale_into(from + first, head_dim, 1 / std::sqrt(squares / head_dim + eps), to + first);
    }
  });
}

inline const Binding kRows([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("copy_columns", copy_columns, "x"_a, "out"_a, "first"_a,
           "Copies `x` into the columns of `out` from `first` on.");
  tape.def("multiply", multiply, "x"_a, "y"_a, "out"_a);
  tape.def("scale", scale, "factor"_a.noconvert(), "x"_a, "out"_a);
  tape.def("standardize", standardize, "shift"_a.noconvert(), "scale"_a.noconvert(), "x"_a,
           "out"_a);
  tape.def("position_scale", position_scale, "beta"_a, "period"_a, "positions"_a, "x"_a, "out"_a);
  tape.def("head_norm", head_norm, "head_dim"_a, "eps"_a, "x"_a, "out"_a);
});

}  // namespace tokenmill::ops
