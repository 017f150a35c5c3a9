// Bounds, and an activation after them.
#pragma once

#include "tape.h"

namespace tokenmill::ops {

inline void clamp(Tape& tape, Array<const float> low, Array<const float> high,
                  Activation activation, Buffer x, Buffer out) {
  require(low.size() == 1 && high.size() == 1 && x.is_like(out), "clamp: wrong shape");
  tape.record({x, out}, [=](const Step& step) {
    step.kernels.clamp(step.pool, *low.data(), *high.data(), activation, step.rows(x),
                       step.rows(out));
  });
}

inline const Binding kClamp([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("clamp", clamp, "low"_a.noconvert(), "high"_a.noconvert(), "activation"_a, "x"_a,
           "out"_a);
});

}  // namespace tokenmill::ops
