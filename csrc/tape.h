// A recorded forward pass. Recording and replaying check every size and index that a kernel will
// use, and throw std::invalid_argument, so no input can make a kernel leave its memory.
//
// The tape knows no op. Each header in ops/ checks its arguments and records an instruction, which
// captures them by value and so keeps their memory alive.
#pragma once

#include <array>
#include <functional>

#include "arrays.h"
#include "kernels.h"

namespace tokenmill {

// What a row stands for. See `Axis` in backends/batch.py.
enum class Axis { kToken, kSpan, kLogitRow, kPatch };

// A step's rows along each axis.
using Counts = std::array<int, 4>;

// Memory for one intermediate value.
struct Buffer {
  bool is_like(const Buffer& other) const { return width == other.width && axis == other.axis; }

  Array<float, 2> memory;
  int width;
  Axis axis;
};

// One of the batch's arrays, with an integer for each row of its axis.
struct Input {
  std::string name;
  Axis axis;
};

// What an instruction is replayed with.
struct Step {
  int count(Axis axis) const { return counts[size_t(axis)]; }

  Rows rows(const Buffer& buffer) const {
    return {buffer.memory.data(), count(buffer.axis), buffer.width, buffer.memory.shape(1)};
  }

  // For a group that `Tape::use_cache` was told of.
  Batch batch(int group) const {
    Batch one = spans;
    one.block_tables += size_t(group) * table_rows * spans.table_width;
    return one;
  }

  Pool& pool;
  const Kernels& kernels;
  Counts counts;
  std::vector<const int32_t*> inputs = {};  // By the index that `Tape::use_input` returned.
  // The rest is set only after `Tape::use_spans`.
  Batch spans = {};
  const int32_t* logit_rows = nullptr;
  int table_groups = 0, table_rows = 0;
};

class Tape {
 public:
  Tape(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels) {}

  bool runs(const Kernels& kernels) const { return &kernels == &kernels_; }

  // Every step must bring this input, with `least <= value < end`. Returns its place in `inputs`.
  int use_input(const Input& input, int least, int end);
  // Every step must bring well-formed spans, block tables and logit rows.
  void use_spans() { uses_spans_ = true; }
  // The same, and a table in this group for each span, whose blocks are below `blocks`.
  void use_cache(int group, int blocks);
  void record(std::initializer_list<Buffer> buffers, std::function<void(const Step&)> instruction);

  // The step points into `batch`. Only this needs the GIL.
  Step read(Fields& batch, Counts counts) const;
  void forward(const Step& step) const;

 private:
  struct BoundedInput : Input {
    int least, end;
  };

  void check_spans(const Step& step) const;

  Pool& pool_;
  const Kernels& kernels_;
  std::vector<std::function<void(const Step&)>> instructions_;
  // The tightest bounds that any instruction puts on a step.
  std::vector<BoundedInput> inputs_;
  Counts capacity_ = {INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX};
  bool uses_spans_ = false;
  int blocks_ = INT32_MAX, table_groups_ = 0;
};

// A header in ops/ defines one of these, which adds its ops to the Python class `Tape`.
struct Binding {
  using Bind = void (*)(nb::module_& module, nb::class_<Tape>& tape);

  explicit Binding(Bind bind) { all().push_back(bind); }

  static std::vector<Bind>& all() {
    static std::vector<Bind> bindings;
    return bindings;
  }
};

}  // namespace tokenmill
