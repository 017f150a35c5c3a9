// A mixture of experts.
#pragma once

#include "matrix.h"

namespace tokenmill::ops {

inline void experts(Tape& tape, std::vector<PackedMatrix> gate_up, std::vector<PackedMatrix> down,
                    int top_k, bool renormalize, Activation activation, Buffer router_logits,
                    Buffer x, Buffer out) {
  const int count = router_logits.width;
  require(x.is_like(out) && x.axis == router_logits.axis && top_k > 0 && top_k <= count &&
              gate_up.size() == size_t(count) && down.size() == size_t(count),
          "experts: wrong shape");
  std::vector<Matrix> firsts, seconds;
  for (int expert = 0; expert < count; ++expert) {
    const Matrix& first = firsts.emplace_back(gate_up[expert].on(tape));
    const Matrix& second = seconds.emplace_back(down[expert].on(tape));
    require(first.gated && !second.gated && first.inputs == x.width && second.outputs == x.width &&
                first.outputs == second.inputs && second.inputs == seconds[0].inputs,
            "experts: wrong shape");
  }
  tape.record({router_logits, x, out}, [=, owners = std::pair(gate_up, down)](const Step& step) {
    const Experts layer = {firsts.data(), seconds.data(), count, top_k, renormalize, activation};
    step.kernels.experts(step.pool, layer, step.rows(router_logits), step.rows(x), step.rows(out));
  });
}

inline const Binding kExperts([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("experts", experts, "gate_up"_a, "down"_a, "top_k"_a, "renormalize"_a, "activation"_a,
           "router_logits"_a, "x"_a, "out"_a);
});

}  // namespace tokenmill::ops
