// Moves rows between axes: from a tower's patches to its output, and from there to tokens.
#pragma once

#include "pooling.h"

namespace tokenmill::ops {

inline void place_rows(Tape& tape, std::optional<Buffer> x, Buffer patches, const Input& indices,
                       Buffer out) {
  require(x.value_or(out).is_like(out) && patches.width == out.width && indices.axis == out.axis,
          "place_rows: wrong shape");
  const int input = tape.use_input(indices, -1, int(patches.memory.shape(0)));
  tape.record({x.value_or(out), patches, out}, [=](const Step& step) {
    const Rows placed = step.rows(out);
    step.pool.for_each(placed.count, out.width, [&](int row) {
      if (const int index = step.inputs[input][row]; index >= 0) {
        std::copy_n(step.rows(patches).row(index), out.width, placed.row(row));
      } else if (x) {
        std::copy_n(step.rows(*x).row(row), out.width, placed.row(row));
      } else {
        std::fill_n(placed.row(row), out.width, 0.f);
      }
    });
  });
}

inline void merge_rows(Tape& tape, int count, bool averages, Buffer x, Buffer out) {
  require(count > 0 && out.width == int64_t(x.width) * (averages ? 1 : count) &&
              x.axis == Axis::kToken && out.axis == Axis::kLogitRow,
          "merge_rows: wrong shape");
  tape.use_spans();
  tape.record({x, out}, [=](const Step& step) {
    const Rows from = step.rows(x), merged = step.rows(out);
    require(within(step.logit_rows, merged.count, count - 1, from.count),
            "merge_rows: too few rows before a logit row");
    step.pool.for_each(merged.count, out.width, [&](int row) {
      const int last = step.logit_rows[row], first = last - count + 1;
      if (averages) return pool_rows(Pooling::kMean, from, first, last, merged.row(row));
      for (int i = 0; i < count; ++i) {
        std::copy_n(from.row(first + i), x.width, merged.row(row) + size_t(i) * x.width);
      }
    });
  });
}

inline const Binding kMedia([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("place_rows", place_rows, "x"_a.none(), "patches"_a, "indices"_a, "out"_a);
  tape.def("merge_rows", merge_rows, "count"_a, "averages"_a, "x"_a, "out"_a);
});

}  // namespace tokenmill::ops
