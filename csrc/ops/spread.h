// From the logits of some tokens to those of the whole vocabulary.
#pragma once

#include "tape.h"

namespace tokenmill::ops {

inline void spread(Tape& tape, Array<const int32_t, 1> given, float fill, Buffer x, Buffer out) {
  const std::vector<int32_t> columns(given.data(), given.data() + given.size());
  require(columns.size() == size_t(x.width) && x.axis == out.axis, "spread: wrong shape");
  require(within(columns.data(), x.width, 0, out.width), "spread: a column is out of range");
  tape.record({x, out}, [=](const Step& step) {
    const Rows narrow = step.rows(x), wide = step.rows(out);
    for (int row = 0; row < narrow.count; ++row) {
      std::fill_n(wide.row(row), wide.width, fill);
      for (int k = 0; k < narrow.width; ++k) wide.row(row)[columns[k]] = narrow.row(row)[k];
    }
  });
}

inline const Binding kSpread([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("spread", spread, "columns"_a.noconvert(), "fill"_a, "x"_a, "out"_a);
});

}  // namespace tokenmill::ops
