// Rows of a table, and rotary angles: the ops that start from a step's integers.
#pragma once

#include <cmath>

#include "matrix.h"

namespace tokenmill::ops {

inline void embed(Tape& tape, PackedMatrix table, const Input& ids, float scale, Buffer out) {
  const Matrix& shape = table.on(tape);
  require(out.axis == ids.axis && out.width == shape.inputs && !shape.gated && !shape.input_order,
          "embed: wrong shape");
  const int input = tape.use_input(ids, 0, shape.outputs);
  tape.record({out}, [=](const Step& step) {
    step.kernels.embed(step.pool, table.matrix, step.inputs[input], scale, step.rows(out));
  });
}

template <class Angle>
void write_angles(const Step& step, const Buffer& out, float magnitude, const Angle& angle_of) {
  const Rows angles = step.rows(out);
  const size_t pairs = out.width / 2;
  step.pool.run(angles.count, [&](int token, int) {
    float* row = angles.row(token);
    for (size_t i = 0; i < pairs; ++i) {
      const float angle = angle_of(token, i);
      row[i] = std::cos(angle) * magnitude;
      row[pairs + i] = std::sin(angle) * magnitude;
    }
  });
}

inline void rotary(Tape& tape, Array<const float, 2> frequencies, float magnitude,
                   const Input& positions, const std::optional<Input>& choices, Buffer out) {
  const size_t pairs = frequencies.shape(1);
  require(size_t(out.width) == 2 * pairs && frequencies.shape(0) > 0 &&
              out.axis == positions.axis && out.axis == choices.value_or(positions).axis,
          "rotary: wrong shape");
  const int position = tape.use_input(positions, 0, INT32_MAX);
  const int choice = choices ? tape.use_input(*choices, 0, int(frequencies.shape(0))) : -1;
  tape.record({out}, [=](const Step& step) {
    write_angles(step, out, magnitude, [&](int token, size_t pair) {
      const size_t first = choice < 0 ? 0 : step.inputs[choice][token] * pairs;
      return step.inputs[position][token] * frequencies.data()[first + pair];
    });
  });
}

inline void multi_axis_rotary(Tape& tape, Array<const float> frequencies, float magnitude,
                              const std::vector<Input>& positions, Buffer out) {
  const size_t pairs = frequencies.size();
  require(size_t(out.width) == 2 * pairs && positions.size() == pairs,
          "multi_axis_rotary: wrong shape");
  std::vector<int> inputs;
  for (const Input& input : positions) {
    require(input.axis == out.axis, "multi_axis_rotary: wrong shape");
    inputs.push_back(tape.use_input(input, 0, INT32_MAX));
  }
  tape.record({out}, [=](const Step& step) {
    write_angles(step, out, magnitude, [&](int token, size_t pair) {
      return step.inputs[inputs[pair]][token] * frequencies.data()[pair];
    });
  });
}

inline const Binding kEmbed([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("embed", embed, "table"_a, "ids"_a, "scale"_a, "out"_a);
  tape.def("rotary", rotary, "frequencies"_a, "magnitude"_a, "positions"_a, "choices"_a.none(),
           "out"_a, "`choices` picks each token's row of `frequencies`; without it, the first.");
  tape.def("multi_axis_rotary", multi_axis_rotary, "frequencies"_a, "magnitude"_a, "positions"_a,
           "out"_a, "`positions` has an input for each pair.");
});

}  // namespace tokenmill::ops
