// A sigmoid gate.
#pragma once

#include "tape.h"

namespace tokenmill::ops {

inline void sigmoid_gate(Tape& tape, Buffer x, Buffer gates, Buffer out) {
  require(x.is_like(out) && gates.axis == x.axis && (gates.width == x.width || gates.width == 1),
          "sigmoid_gate: wrong shape");
  tape.record({x, gates, out}, [=](const Step& step) {
    step.kernels.sigmoid_gate(step.pool, step.rows(x), step.rows(gates), step.rows(out));
  });
}

inline const Binding kSigmoidGate([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("sigmoid_gate", sigmoid_gate, "x"_a, "gates"_a, "out"_a,
           "`gates` is as wide as `x`, or has one number for each row.");
});

}  // namespace tokenmill::ops
