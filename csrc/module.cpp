// The Python bindings. backends/cpu/_native.pyi documents them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>

#include "fields.h"

using namespace nanobind::literals;

namespace tokenmill {
namespace {

template <class T>
using Maybe = std::optional<Array<const T>>;

template <class T>
std::vector<T> to_vector(const Maybe<T>& array) {
  return array ? std::vector<T>(array->data(), array->data() + array->size()) : std::vector<T>();
}

FloatSource float_source(const Array<const uint8_t, 2>& rows, Format format, int inputs) {
  const size_t item_bytes = format == Format::kFloat32 ? 4 : 2;
  require(format < Format::kInt16 && rows.shape(1) == inputs * item_bytes, "wrong shape");
  return {format, reinterpret_cast<const std::byte*>(rows.data()), int(rows.shape(0))};
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (auto table = available_kernels(); *table; ++table) names.push_back((*table)->name);
  return names;
}

const Kernels& kernels_named(const std::string& name) {
  for (auto table = available_kernels(); *table; ++table) {
    if (name == (*table)->name) return **table;
  }
  throw std::invalid_argument("this CPU cannot run " + name);
}

struct Device {
  Device(const std::string& instruction_set, int threads)
      : kernels(kernels_named(instruction_set)), pool(threads > 0 ? threads : 1) {}

  void add_input_shares(Array<const uint8_t, 2> rows, Format format, int inputs,
                        Array<float, 2> shares) {
    const FloatSource source = float_source(rows, format, inputs);
    const size_t stride = shares.shape(1);
    require(stride >= size_t(inputs) && stride % kRowAlignment == 0, "wrong stride");
    nb::gil_scoped_release unlocked;
    kernels.add_input_shares(pool, source, {shares.data(), int(shares.shape(0)), inputs, stride});
  }

  const Kernels& kernels;
  Pool pool;
};

// Gets its memory from `allocate(bytes)`, and holds on to it.
struct PackedMatrix {
  PackedMatrix(Device& device, Format format, int outputs, int inputs, int group, bool has_offsets,
               bool gated, Maybe<float> scales, Maybe<int32_t> order, nb::callable allocate)
      : device(device),
        matrix{format, outputs, inputs, group, has_offsets, gated, nullptr, nullptr, nullptr},
        input_scales(to_vector(scales)),
        input_order(to_vector(order)) {
    require(outputs > 0 && inputs > 0 && outputs < 1 << 28 && inputs < 1 << 28, "wrong shape");
    const int fixed = format == Format::kInt6 ? 16 : format > Format::kInt8 ? 32 : 0;
    require(format < Format::kInt16 ||
                (fixed ? group == fixed : group > 0 && group <= 512 && group % 16 == 0),
            "this format has no such group size");
    require(!has_offsets || (format > Format::kInt16 && format != Format::kBoundedInt8),
            "this format has no offsets");
    require(!scales || (format >= Format::kInt16 && scales->size() == size_t(inputs)),
            "wrong input scales");
    const auto is_input = [&](int32_t input) { return input >= 0 && input < inputs; };
    require(
        !order || (order->size() == size_t(inputs) && std::ranges::all_of(input_order, is_input)),
        "wrong input order");
    if (order) matrix.input_order = input_order.data();
    input_scales.resize(inputs + kInputAlignment - 1 - (inputs - 1) % kInputAlignment, 1);
    matrix.input_scales = input_scales.data();
    const size_t bytes = device.kernels.packed_bytes(matrix);
    memory = nb::cast<Array<uint8_t>>(allocate(bytes), false);
    require(memory.size() >= bytes && uintptr_t(memory.data()) % 64 == 0, "unfit memory");
    matrix.data = reinterpret_cast<std::byte*>(memory.data());
  }

  Placement place(size_t rows, int first_output, bool up) const {
    require(first_output >= 0 && first_output % kRowAlignment == 0 &&
                first_output + rows <= size_t(matrix.outputs) && (matrix.gated || !up),
            "the rows do not fit the matrix");
    return {first_output, up};
  }

  bool pack_floats(Array<const uint8_t, 2> rows, Format format, int first_output, bool up) {
    const FloatSource source = float_source(rows, format, matrix.inputs);
    const Placement placement = place(source.rows, first_output, up);
    nb::gil_scoped_release unlocked;
    return device.kernels.pack_floats(device.pool, matrix, source, placement);
  }

  void pack_codes(Array<const uint8_t, 2> codes, Array<const float, 2> scales,
                  std::optional<Array<const float, 2>> offsets, int bits, int first_output,
                  bool up) {
    const size_t rows = codes.shape(0), inputs = matrix.inputs, groups = scales.shape(1);
    require(matrix.format > Format::kInt16 && matrix.format != Format::kBoundedInt8 &&
                codes.shape(1) == inputs && scales.shape(0) == rows && groups > 0 &&
                inputs % groups == 0 && inputs / groups % matrix.group == 0 && bits >= 1 &&
                bits <= 8,
            "wrong shape");
    require(!offsets || (matrix.has_offsets && offsets->size() == scales.size()), "wrong offsets");
    const Placement placement = place(rows, first_output, up);
    const CodeSource source = {
        codes.data(), scales.data(),        offsets ? offsets->data() : nullptr,
        int(rows),    int(inputs / groups), bits};
    nb::gil_scoped_release unlocked;
    device.kernels.pack_codes(device.pool, matrix, source, placement);
  }

  const Matrix& on(const Tape& tape) const {
    require(tape.runs(device.kernels), "packed for other kernels");
    return matrix;
  }

  Device& device;
  Matrix matrix;
  std::vector<float> input_scales;
  std::vector<int32_t> input_order;
  Array<uint8_t> memory;
};

struct OwnedBuffer : Buffer {
  OwnedBuffer(Array<float, 2> array, int width, bool per_token)
      : Buffer{array.data(), int(array.shape(0)), width, array.shape(1), per_token}, memory(array) {
    require(width >= 0 && size_t(width) <= stride && stride % kRowAlignment == 0, "wrong stride");
  }

  Array<float, 2> memory;
};

struct OwnedSlots : SizedSlots {
  OwnedSlots(int first_output, bool is_up, int output_count, Array<const int32_t> rank_array,
             Array<const float, 2> gain_array, Array<const Half, 3> down_array,
             Array<const Half, 3> up_array)
      : SizedSlots{{{first_output, is_up},
                    output_count,
                    rank_array.data(),
                    gain_array.data(),
                    down_array.data(),
                    up_array.data()},
                   int(down_array.shape(2)),
                   int(gain_array.shape(0)),
                   int(gain_array.shape(1))},
        memory(rank_array, gain_array, down_array, up_array) {
    const size_t padded = (size_t(outputs) + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
    require(first_output >= 0 && first_output % kRowAlignment == 0 && outputs > 0 &&
                max_rank % kRowAlignment == 0 && rank_array.size() == size_t(slots) &&
                down_array.size() == gain_array.size() * inputs &&
                up_array.size() == gain_array.size() * padded,
            "wrong shape");
  }

  std::tuple<Array<const int32_t>, Array<const float, 2>, Array<const Half, 3>,
             Array<const Half, 3>>
      memory;
};

using In = const OwnedBuffer&;

void run(Tape& tape, nb::handle batch_object, In logits, nb::handle draws_object,
         nb::handle drawn_object) {
  Fields batch_fields(batch_object), draws_fields(draws_object), drawn_fields(drawn_object);
  Extents extents = {};
  const Batch batch = read_batch(batch_fields);
  const Draws draws = read_draws(draws_fields, batch.logit_count, extents);
  const Drawn drawn = read_drawn(drawn_fields, batch.logit_count);
  nb::gil_scoped_release unlocked;
  tape.forward(batch);
  tape.sample(logits, batch, draws, extents, drawn);
}

void forward(Tape& tape, nb::handle batch_object) {
  Fields fields(batch_object);
  const Batch batch = read_batch(fields);
  nb::gil_scoped_release unlocked;
  tape.forward(batch);
}

void matmul(Tape& tape, const PackedMatrix& weights, const std::vector<OwnedSlots*>& deltas, In x,
            In out, int first_column, Maybe<float> bias, Activation activation, float scale,
            float soft_cap) {
  LinearLayer layer = {weights.on(tape), to_vector(bias), {nullptr, activation, scale, soft_cap}};
  for (const OwnedSlots* part : deltas) {
    require(part, "a delta is None");
    layer.deltas.push_back(*part);
  }
  tape.matmul(layer, x, out, first_column);
}

void experts(Tape& tape, const std::vector<PackedMatrix*>& gate_up,
             const std::vector<PackedMatrix*>& down, In router_logits, In x, In out, int top_k,
             bool renormalize, Activation activation) {
  const auto matrices = [&](const std::vector<PackedMatrix*>& packed) {
    std::vector<Matrix> found;
    for (const PackedMatrix* weights : packed) {
      require(weights, "an expert is None");
      found.push_back(weights->on(tape));
    }
    return found;
  };
  tape.experts({matrices(gate_up), matrices(down), top_k, renormalize, activation}, router_logits,
               x, out);
}

void attend(Tape& tape, nb::handle cache_object, In qkv, const OwnedBuffer* angles, In out,
            int heads, int kv_heads, int head_dim, float scale, int group, int window,
            float soft_cap, bool causal, const NormLayer* query_norm, const NormLayer* key_norm) {
  const auto cache = nb::cast<Array<Half, 3>>(cache_object, false);
  const size_t padded = (size_t(head_dim) + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
  require(cache.shape(0) == size_t(kv_heads) && cache.shape(2) == 2 * kBlockSize * padded,
          "attend: wrong cache shape");
  const Attention attention = {heads,  kv_heads, head_dim, scale, cache.data(), int(cache.shape(1)),
                               window, soft_cap, causal};
  tape.attend({attention, query_norm ? *query_norm : NormLayer{},
               key_norm ? *key_norm : NormLayer{}, group},
              qkv, angles ? std::optional<Buffer>(*angles) : std::nullopt, out);
}

void pause_for(Tape& tape, In x, nb::callable visit) {
  tape.pause(x, [visit](int rows) {
    nb::gil_scoped_acquire locked;
    visit(rows);
  });
}

}  // namespace

// An instruction keeps its operands alive: argument 1 is the tape.
template <size_t... Arguments>
struct Holding {
  template <class Function, class... Names>
  static void def(nb::class_<Tape>& type, const char* name, Function function, Names... names) {
    type.def(name, function, names..., nb::keep_alive<1, Arguments>()...);
  }
};

NB_MODULE(_native, module) {
  // An engine that is still alive when the interpreter exits is no leak.
  nb::set_leak_warnings(false);
  module.attr("BLOCK_SIZE") = kBlockSize;
  module.attr("ROW_ALIGNMENT") = kRowAlignment;
  module.attr("RANK_ALIGNMENT") = kRankAlignment;
  module.def("instruction_sets", instruction_sets);

  nb::enum_<Format>(module, "Format")
      .value("FLOAT32", Format::kFloat32)
      .value("FLOAT16", Format::kFloat16)
      .value("BFLOAT16", Format::kBFloat16)
      .value("INT16", Format::kInt16)
      .value("INT8", Format::kInt8)
      .value("BOUNDED_INT8", Format::kBoundedInt8)
      .value("INT6", Format::kInt6)
      .value("INT5", Format::kInt5)
      .value("INT4", Format::kInt4);

  nb::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::kNone)
      .value("SILU", Activation::kSilu)
      .value("GELU", Activation::kGelu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("RELU", Activation::kRelu)
      .value("TANH", Activation::kTanh);

  nb::enum_<Ids>(module, "Ids")
      .value("TOKENS", Ids::kTokens)
      .value("POSITIONS", Ids::kPositions)
      .value("TYPES", Ids::kTypes);

  nb::enum_<Pooling>(module, "Pooling")
      .value("FIRST", Pooling::kFirst)
      .value("LAST", Pooling::kLast)
      .value("MEAN", Pooling::kMean)
      .value("MAX", Pooling::kMax);

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>())
      .def("add_input_shares", &Device::add_input_shares);

  nb::class_<PackedMatrix>(module, "Matrix")
      .def(nb::init<Device&, Format, int, int, int, bool, bool, Maybe<float>, Maybe<int32_t>,
                    nb::callable>(),
           "device"_a, "format"_a, "outputs"_a, "inputs"_a, "group"_a, "has_offsets"_a, "gated"_a,
           "input_scales"_a.none(), "input_order"_a.none(), "allocate"_a, nb::keep_alive<1, 2>())
      .def_prop_ro("outputs", [](const PackedMatrix& self) { return self.matrix.outputs; })
      .def_prop_ro("inputs", [](const PackedMatrix& self) { return self.matrix.inputs; })
      .def("pack_floats", &PackedMatrix::pack_floats)
      .def("pack_codes", &PackedMatrix::pack_codes, "codes"_a, "scales"_a, "offsets"_a.none(),
           "bits"_a, "first_output"_a, "up"_a);

  nb::class_<NormLayer>(module, "Norm")
      .def(
          "__init__",
          [](NormLayer* self, Maybe<float> gain, Maybe<float> bias, float eps, bool centered) {
            new (self) NormLayer{to_vector(gain), to_vector(bias), eps, centered};
          },
          "gain"_a, "bias"_a.none(), "eps"_a, "centered"_a);

  nb::class_<OwnedSlots>(module, "DeltaSlots")
      .def(nb::init<int, bool, int, Array<const int32_t>, Array<const float, 2>,
                    Array<const Half, 3>, Array<const Half, 3>>(),
           "first_output"_a, "is_up"_a, "outputs"_a, "ranks"_a.noconvert(), "gains"_a.noconvert(),
           "down"_a.noconvert(), "up"_a.noconvert());

  nb::class_<OwnedBuffer>(module, "Buffer")
      .def(nb::init<Array<float, 2>, int, bool>(), "memory"_a.noconvert(), "width"_a,
           "per_token"_a);

  nb::class_<Tape> tape(module, "Tape");
  tape.def(
      "__init__", [](Tape* self, Device& device) { new (self) Tape(device.pool, device.kernels); },
      nb::keep_alive<1, 2>());
  Holding<2, 5>::def(tape, "embed",
                     [](Tape& self, const PackedMatrix& table, Ids ids, float scale, In out) {
                       self.embed(table.on(self), ids, scale, out);
                     });
  Holding<4>::def(tape, "rotary", [](Tape& self, Maybe<float> rates, float size, In out) {
    self.rotary(to_vector(rates), size, out);
  });
  Holding<3, 4, 5>::def(tape, "add", [](Tape& self, float scale, In x, In residual, In sum) {
    self.add(scale, x, residual, sum);
  });
  Holding<3, 4>::def(tape, "norm", [](Tape& self, const NormLayer& layer, In x, In out) {
    self.norm(layer, x, out);
  });
  Holding<4, 5, 6, 7>::def(
      tape, "add_norm",
      [](Tape& self, const NormLayer& layer, float scale, In x, In residual, In out, In sum) {
        self.add_norm(layer, scale, x, residual, out, sum);
      });
  Holding<2, 3, 4, 5>::def(tape, "matmul", matmul, "weights"_a, "deltas"_a, "x"_a, "out"_a,
                           "first_column"_a, "bias"_a.none(), "activation"_a, "scale"_a,
                           "soft_cap"_a);
  Holding<2, 3, 4, 5, 6>::def(tape, "experts", experts);
  Holding<2, 3, 4, 5>::def(tape, "attend", attend, "cache"_a, "qkv"_a, "angles"_a.none(), "out"_a,
                           "heads"_a, "kv_heads"_a, "head_dim"_a, "scale"_a, "group"_a, "window"_a,
                           "soft_cap"_a, "causal"_a, "query_norm"_a.none(), "key_norm"_a.none());
  Holding<3, 4>::def(tape, "pool",
                     [](Tape& self, Pooling pooling, In x, In out) { self.pool(pooling, x, out); });
  Holding<2>::def(tape, "pause", pause_for);
  tape.def("forward", forward);
  tape.def("run", run);
}

}  // namespace tokenmill
