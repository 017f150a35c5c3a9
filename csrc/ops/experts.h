// A mixture of experts.
#pragma once

#include "matrix.h"

namespace tokenmill::ops {

// The arrays that `Router` points to.
struct RouterArrays {
  RouterArrays(int count, int top_k, bool renormalize, float scale, Maybe<float> expert_scales,
               bool sigmoid, Maybe<float> selection_bias, int groups, int top_groups, float eps)
      : view{count,
             top_k,
             renormalize,
             scale,
             data_of(expert_scales),
             sigmoid,
             data_of(selection_bias),
             groups,
             top_groups,
             eps},
        expert_scales(expert_scales),
        selection_bias(selection_bias) {
    require(count > 0 && top_groups > 0 && top_groups <= groups && count % groups == 0 &&
                (groups == 1 || count / groups > 1) && top_k > 0 &&
                top_k <= count / groups * top_groups,
            "router: wrong counts");
    require(sigmoid || (groups == 1 && !selection_bias),
            "router: groups and a selection bias need sigmoid scores");
    for (const Maybe<float>& vector : {expert_scales, selection_bias}) {
      require(!vector || vector->size() == size_t(count), "router: wrong shape");
    }
  }

  Router view;
  Maybe<float> expert_scales, selection_bias;
};

inline void experts(Tape& tape, RouterArrays router, int first, std::vector<PackedMatrix> up,
                    std::vector<PackedMatrix> down, Maybe<float> up_bias, Maybe<float> down_bias,
                    Activation activation, float swiglu_alpha, float swiglu_limit,
                    Buffer router_logits, Buffer x, Buffer out) {
  const int count = int(up.size());
  require(x.is_like(out) && x.axis == router_logits.axis &&
              router_logits.width == router.view.count && count > 0 && first >= 0 &&
              count <= router.view.count - first && down.size() == up.size(),
          "experts: wrong shape");
  std::vector<Matrix> ups, downs;
  for (int expert = 0; expert < count; ++expert) {
    const Matrix& inward = ups.emplace_back(up[expert].on(tape));
    const Matrix& outward = downs.emplace_back(down[expert].on(tape));
    require(inward.gated == ups[0].gated && !outward.gated && inward.inputs == x.width &&
                outward.outputs == x.width && inward.outputs == outward.inputs &&
                outward.inputs == downs[0].inputs,
            "experts: wrong shape");
  }
  require((!up_bias || up_bias->size() == size_t(count) * ups[0].outputs << ups[0].gated) &&
              (!down_bias || down_bias->size() == size_t(count) * x.width),
          "experts: wrong biases");
  require(swiglu_limit == 0 || ups[0].gated, "experts: SwiGLU needs a gate");
  tape.record({router_logits, x, out}, [=, owners = std::pair(up, down)](const Step& step) {
    const Experts layer = {router.view,
                           first,
                           count,
                           ups.data(),
                           downs.data(),
                           activation,
                           {swiglu_alpha, swiglu_limit},
                           data_of(up_bias),
                           data_of(down_bias)};
    step.kernels.experts(step.pool, layer, step.rows(router_logits), step.rows(x), step.rows(out));
  });
}

inline const Binding kExperts([](nb::module_& module, nb::class_<Tape>& tape) {
  nb::class_<RouterArrays>(module, "Router", "What follows the router's matmul.")
      .def(nb::init<int, int, bool, float, Maybe<float>, bool, Maybe<float>, int, int, float>(),
           "count"_a, "top_k"_a, "renormalize"_a, "scale"_a, "expert_scales"_a.noconvert().none(),
           "sigmoid"_a, "selection_bias"_a.noconvert().none(), "groups"_a, "top_groups"_a, "eps"_a);
  tape.def("experts", experts, "router"_a, "first"_a, "up"_a, "down"_a,
           "up_bias"_a.noconvert().none(), "down_bias"_a.noconvert().none(), "activation"_a,
           "swiglu_alpha"_a, "swiglu_limit"_a, "router_logits"_a, "x"_a, "out"_a,
           "The matrices are those of the experts from `first` on. A limit of 0 is none.");
});

}  // namespace tokenmill::ops
