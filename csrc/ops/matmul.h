// Linear layers, with their adapters.
#pragma once

#include "matrix.h"

namespace tokenmill::ops {

// The arrays that `DeltaSlots` points to.
struct DeltaArrays {
  DeltaArrays(int first_output, bool is_up, int outputs, Array<const int32_t> ranks,
              Array<const float, 2> gains, Array<const Half, 3> down, Array<const Half, 3> up)
      : view{{first_output, is_up}, outputs, ranks.data(), gains.data(), down.data(), up.data()},
        ranks(ranks),
        gains(gains),
        down(down),
        up(up) {
    require(first_output >= 0 && first_output % kRowAlignment == 0 && outputs > 0 &&
                max_rank() % kRowAlignment == 0 && ranks.size() == size_t(slots()) &&
                down.size() == gains.size() * inputs() &&
                up.size() == gains.size() * padded(outputs, kRowAlignment),
            "wrong shape");
  }

  int slots() const { return int(gains.shape(0)); }
  int max_rank() const { return int(gains.shape(1)); }
  int inputs() const { return int(down.shape(2)); }

  DeltaSlots view;
  Array<const int32_t> ranks;
  Array<const float, 2> gains;
  Array<const Half, 3> down, up;
};

// For one step. The slots of `parts` are like those of `like`, and `input` names each row's.
inline Adapters adapters_of(const Step& step, int input, Axis axis, const DeltaArrays& like,
                            const DeltaSlots* parts, int count) {
  if (within(step.inputs[input], step.count(axis), -1, 0)) return {};
  for (int i = 0; i < count; ++i) {
    require(within(parts[i].ranks, like.slots(), 0, like.max_rank() + 1), "a rank is out of range");
  }
  return {parts, count, like.slots(), like.max_rank(), step.inputs[input]};
}

inline void matmul(Tape& tape, PackedMatrix weights, std::vector<DeltaArrays> deltas,
                   const std::optional<Input>& lora_slots, Buffer x, Buffer out, int first_column,
                   Maybe<float> bias, Activation activation, float scale, float soft_cap) {
  const Matrix& shape = weights.on(tape);
  require(x.width == shape.inputs && x.axis == out.axis && first_column >= 0 &&
              shape.outputs <= out.width - first_column &&
              (!bias || bias->size() == size_t(shape.outputs) << shape.gated),
          "matmul: wrong shape");
  require(!shape.gated || (scale == 1 && soft_cap == 0),
          "matmul: a gated matrix takes no scale or cap");
  std::vector<DeltaSlots> parts;
  for (const DeltaArrays& part : deltas) {
    require(part.inputs() == x.width && part.slots() == deltas[0].slots() &&
                part.max_rank() == deltas[0].max_rank() && lora_slots && lora_slots->axis == x.axis,
            "matmul: wrong adapter slots");
    parts.push_back(part.view);
  }
  const int input = parts.empty() ? -1 : tape.use_input(*lora_slots, -1, deltas[0].slots());
  tape.record({x, out}, [=](const Step& step) {
    Rows columns = step.rows(out);
    columns.data += first_column;
    columns.width = weights.matrix.outputs;
    Adapters adapters = {};
    if (input >= 0)
      adapters = adapters_of(step, input, x.axis, deltas[0], parts.data(), parts.size());
    const Finish finish = {data_of(bias), activation, scale, soft_cap};
    step.kernels.matmul(step.pool, weights.matrix, finish, adapters, step.rows(x), columns);
  });
}

inline const Binding kMatmul([](nb::module_& module, nb::class_<Tape>& tape) {
  nb::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::kNone)
      .value("SILU", Activation::kSilu)
      .value("GELU", Activation::kGelu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("RELU", Activation::kRelu)
      .value("RELU2", Activation::kRelu2)
      .value("TANH", Activation::kTanh);
  nb::class_<DeltaArrays>(
      module, "DeltaSlots",
      "Adapter slots for some outputs of a matrix. The caller rewrites the arrays between\n"
      "steps. `gains` is [slots, largest rank], and `down` and `up` add an axis of inputs or of\n"
      "padded outputs. Those are only their sizes; csrc/kernels.h gives the order.")
      .def(nb::init<int, bool, int, Array<const int32_t>, Array<const float, 2>,
                    Array<const Half, 3>, Array<const Half, 3>>(),
           "first_output"_a, "is_up"_a, "outputs"_a, "ranks"_a.noconvert(), "gains"_a.noconvert(),
           "down"_a.noconvert(), "up"_a.noconvert());
  tape.def("matmul", matmul, "weights"_a, "deltas"_a, "lora_slots"_a.none(), "x"_a, "out"_a,
           "first_column"_a, "bias"_a.noconvert().none(), "activation"_a, "scale"_a, "soft_cap"_a,
           "Fills the columns of `out` from `first_column` on. A soft cap of 0 is none.");
});

}  // namespace tokenmill::ops
