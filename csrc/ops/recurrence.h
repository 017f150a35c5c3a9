// Gated DeltaNet and Mamba-2.
#pragma once

#include "tape.h"

namespace tokenmill::ops {

class RecurrenceLayer {
 public:
  RecurrenceLayer(bool delta, int heads, int key_heads, int key_dim, int value_dim,
                  Array<const float, 2> conv_weight, Maybe<float> conv_bias,
                  Array<const float> log_rate, Array<const float> step_bias, float least_step,
                  float most_step, Maybe<float> skip, Maybe<float> gain, float eps, int norm_group)
      : view{.delta = delta,
             .heads = heads,
             .key_heads = key_heads,
             .key_dim = key_dim,
             .value_dim = value_dim,
             .taps = int(conv_weight.shape(0)),
             .conv_weight = conv_weight.data(),
             .conv_bias = data_of(conv_bias),
             .log_rate = log_rate.data(),
             .step_bias = step_bias.data(),
             .skip = data_of(skip),
             .least_step = least_step,
             .most_step = most_step,
             .gain = data_of(gain),
             .eps = eps,
             .norm_group = norm_group},
        conv_weight_(conv_weight),
        vectors_{conv_bias, log_rate, step_bias, skip, gain} {
    require(key_heads > 0 && heads > 0 && heads % key_heads == 0 && key_dim > 0 &&
                key_dim <= UINT16_MAX && value_dim > 0,
            "recurrence: wrong heads");
    const size_t outputs = size_t(heads) * value_dim;
    const size_t channels = 2 * size_t(key_heads) * key_dim + outputs;
    require(channels <= INT32_MAX / 4 && conv_weight.shape(1) == channels && view.taps > 0 &&
                (!conv_bias || conv_bias->size() == channels),
            "recurrence: wrong convolution");
    require(log_rate.size() == size_t(heads) && step_bias.size() == size_t(heads) &&
                (!skip || (!delta && skip->size() == size_t(heads))),
            "recurrence: wrong rates, biases or skips");
    require(0 <= least_step && least_step <= most_step, "recurrence: wrong range of steps");
    require(norm_group > 0 && outputs % norm_group == 0 && (!gain || gain->size() == outputs),
            "recurrence: wrong norm");
  }

  size_t state_width() const {
    return view.matrix_floats() + size_t(view.taps - 1) * view.channels();
  }

  Recurrence view;

 private:
  // The memory that `view` points to.
  Array<const float, 2> conv_weight_;
  std::vector<Maybe<float>> vectors_;
};

inline void recurrence(Tape& tape, RecurrenceLayer layer, Array<float, 2> slots, size_t offset,
                       Input sources, Input targets, Buffer x, Buffer out) {
  const Recurrence& shape = layer.view;
  require(out.width == shape.heads * shape.value_dim &&
              x.width == shape.channels() + out.width + (1 + shape.delta) * shape.heads &&
              x.axis == Axis::kToken && out.axis == Axis::kToken && sources.axis == Axis::kSpan &&
              targets.axis == Axis::kToken,
          "recurrence: wrong shape");
  require(offset <= slots.shape(1) && layer.state_width() <= slots.shape(1) - offset,
          "recurrence: the state does not fit its slots");
  const int count = int(std::min<size_t>(slots.shape(0), INT32_MAX));
  const int source = tape.use_input(sources, -1, count),
            target = tape.use_input(targets, -1, count);
  tape.use_spans();
  tape.record({x, out}, [=](const Step& step) {
    const StateSlots states = {slots.data() + offset, slots.shape(1), step.inputs[source],
                               step.inputs[target]};
    step.kernels.recurrence(step.pool, layer.view, states, step.spans, step.rows(x),
                            step.rows(out));
  });
}

inline const Binding kRecurrence([](nb::module_& module, nb::class_<Tape>& tape) {
  nb::class_<RecurrenceLayer>(module, "Recurrence",
                              "`conv_weight` is [taps, channels], and `gain` covers all heads.")
      .def(nb::init<bool, int, int, int, int, Array<const float, 2>, Maybe<float>,
                    Array<const float>, Array<const float>, float, float, Maybe<float>,
                    Maybe<float>, float, int>(),
           "delta"_a, "heads"_a, "key_heads"_a, "key_dim"_a, "value_dim"_a,
           "conv_weight"_a.noconvert(), "conv_bias"_a.noconvert().none(), "log_rate"_a.noconvert(),
           "step_bias"_a.noconvert(), "least_step"_a, "most_step"_a, "skip"_a.noconvert().none(),
           "gain"_a.noconvert().none(), "eps"_a, "norm_group"_a)
      .def_prop_ro("state_width", &RecurrenceLayer::state_width, "Its floats in each slot.");
  tape.def("recurrence", recurrence, "layer"_a, "slots"_a.noconvert(), "offset"_a, "sources"_a,
           "targets"_a, "x"_a, "out"_a, "The layer's state starts at `offset` in each slot.");
});

}  // namespace tokenmill::ops
