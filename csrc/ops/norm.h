// Residual sums and norms.
#pragma once

#include "tape.h"

namespace tokenmill::ops {

struct NormLayer {
  bool fits(size_t width) const { return gain.size() == width && (!bias || bias->size() == width); }
  Norm view() const { return {gain.data(), data_of(bias), eps, centered}; }

  Array<const float> gain;
  Maybe<float> bias;
  float eps;
  bool centered;
};

inline void add(Tape& tape, float scale, Buffer x, Buffer residual, Buffer sum) {
  require(x.is_like(residual) && x.is_like(sum), "add: wrong shape");
  tape.record({x, residual, sum}, [=](const Step& step) {
    const Addition addition = {step.rows(residual), step.rows(sum), scale};
    step.kernels.add_norm(step.pool, {}, step.rows(x), addition, {});
  });
}

inline void norm(Tape& tape, NormLayer layer, Buffer x, Buffer out) {
  require(x.is_like(out) && layer.fits(x.width), "norm: wrong shape");
  tape.record({x, out}, [=](const Step& step) {
    step.kernels.add_norm(step.pool, layer.view(), step.rows(x), {}, step.rows(out));
  });
}

inline void add_norm(Tape& tape, NormLayer layer, float scale, Buffer x, Buffer residual,
                     Buffer out, Buffer sum) {
  require(x.is_like(residual) && x.is_like(out) && x.is_like(sum) && layer.fits(x.width),
          "add_norm: wrong shape");
  tape.record({x, residual, out, sum}, [=](const Step& step) {
    const Addition addition = {step.rows(residual), step.rows(sum), scale};
    step.kernels.add_norm(step.pool, layer.view(), step.rows(x), addition, step.rows(out));
  });
}

inline const Binding kNorm([](nb::module_& module, nb::class_<Tape>& tape) {
  nb::class_<NormLayer>(module, "Norm")
      .def(nb::init<Array<const float>, Maybe<float>, float, bool>(), "gain"_a.noconvert(),
           "bias"_a.noconvert().none(), "eps"_a, "centered"_a);
  tape.def("add", add, "scale"_a, "x"_a, "residual"_a, "sum"_a);
  tape.def("norm", norm, "layer"_a, "x"_a, "out"_a);
  tape.def("add_norm", add_norm, "layer"_a, "scale"_a, "x"_a, "residual"_a, "out"_a, "sum"_a);
});

}  // namespace tokenmill::ops
