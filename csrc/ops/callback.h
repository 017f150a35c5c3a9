// A call into Python between two kernels, which is how ranks sum their outputs.
#pragma once

#include "tape.h"

namespace tokenmill::ops {

inline void callback(Tape& tape, Buffer x, nb::typed<nb::callable, void(int)> visit) {
  tape.record({x}, [=](const Step& step) {
    nb::gil_scoped_acquire locked;
    visit(step.count(x.axis));
  });
}

inline const Binding kCallback([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("callback", callback, "x"_a, "visit"_a,
           "Call `visit` with the number of rows that `x` has in that step.");
});

}  // namespace tokenmill::ops
