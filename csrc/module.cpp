// The Python bindings. backends/cpu/_native.pyi documents them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>

#include "tape.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tokenmill {
namespace {

template <class T, size_t Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

std::vector<float> to_vector(Array<const float> array) {
  return {array.data(), array.data() + array.size()};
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
               bool gated, std::optional<Array<const float>> scales, nb::callable allocate)
      : device(device),
        matrix{format, outputs, inputs, group, has_offsets, gated, nullptr, nullptr} {
    require(outputs > 0 && inputs > 0 && outputs < 1 << 28 && inputs < 1 << 28, "wrong shape");
    const int fixed = format == Format::kInt6 ? 16 : format > Format::kInt8 ? 32 : 0;
    require(format < Format::kInt16 ||
                (fixed ? group == fixed : group > 0 && group <= 512 && group % 16 == 0),
            "this format has no such group size");
    require(!has_offsets || (format > Format::kInt16 && format != Format::kBoundedInt8),
            "this format has no offsets");
    require(!scales || (format >= Format::kInt16 && scales->size() == size_t(inputs)),
            "wrong input scales");
    if (scales) input_scales = to_vector(*scales);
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

  Device& device;
  Matrix matrix;
  std::vector<float> input_scales;
  Array<uint8_t> memory;
};

struct OwnedBuffer : Buffer {
  OwnedBuffer(Array<float, 2> array, int width, bool per_token)
      : Buffer{array.data(), int(array.shape(0)), width, array.shape(1), per_token}, memory(array) {
    require(width >= 0 && size_t(width) <= stride && stride % kRowAlignment == 0, "wrong stride");
  }

  Array<float, 2> memory;
};

// Reads the arrays of a Python object, and keeps them alive.
class Fields {
 public:
  explicit Fields(nb::handle object) : object_(object) {}

  template <class T, size_t Dimensions = 1>
  Array<T, Dimensions> any_length(const char* name) {
    held_.push_back(object_.attr(name));
    return nb::cast<Array<T, Dimensions>>(held_.back(), false);
  }

  template <class T, size_t Dimensions = 1>
  T* get(const char* name, size_t size) {
    const auto array = any_length<T, Dimensions>(name);
    if (array.size() != size) throw std::invalid_argument(std::string(name) + ": wrong length");
    return array.data();
  }

 private:
  nb::handle object_;
  std::vector<nb::object> held_;
};

Batch read_batch(Fields& fields, Extents& extents) {
  const auto token_ids = fields.any_length<const int32_t>("token_ids");
  const auto span_tables = fields.any_length<const int32_t>("span_tables");
  const auto logit_rows = fields.any_length<const int32_t>("logit_rows");
  const auto block_tables = fields.any_length<const int32_t, 2>("block_tables");
  extents.tables = block_tables.shape(0);
  return {.tokens = int(token_ids.size()),
          .spans = int(span_tables.size()),
          .logit_count = int(logit_rows.size()),
          .table_width = int(block_tables.shape(1)),
          .token_ids = token_ids.data(),
          .positions = fields.get<const int32_t>("positions", token_ids.size()),
          .span_offsets = fields.get<const int32_t>("span_offsets", span_tables.size() + 1),
          .span_tables = span_tables.data(),
          .block_tables = block_tables.data(),
          .logit_rows = logit_rows.data()};
}

Draws read_draws(Fields& fields, size_t rows, Extents& extents) {
  const auto edit_tokens = fields.any_length<const int32_t>("edit_tokens");
  const auto masks = fields.any_length<const uint32_t, 2>("masks");
  extents.edits = edit_tokens.size();
  extents.masks = masks.shape(0);
  extents.mask_words = masks.shape(1);
  return {.targets = fields.get<const int32_t>("targets", rows),
          .num_top = fields.get<const int32_t>("num_top", rows),
          .top_ks = fields.get<const int32_t>("top_ks", rows),
          .edit_offsets = fields.get<const int32_t>("edit_offsets", rows + 1),
          .edit_tokens = edit_tokens.data(),
          .mask_rows = fields.get<const int32_t>("mask_rows", rows),
          .noise_keys = fields.get<const uint64_t>("noise_keys", rows),
          .temperatures = fields.get<const float>("temperatures", rows),
          .min_ps = fields.get<const float>("min_ps", rows),
          .top_ps = fields.get<const float>("top_ps", rows),
          .edit_values = fields.get<const float, 2>("edit_values", 2 * extents.edits),
          .masks = masks.data()};
}

Drawn read_drawn(Fields& fields, size_t rows) {
  const size_t width = fields.any_length<int32_t, 2>("top_ids").shape(1);
  return {.token_ids = fields.get<int32_t>("token_ids", rows),
          .ranks = fields.get<int32_t>("ranks", rows),
          .top_ids = fields.get<int32_t, 2>("top_ids", rows * width),
          .logprobs = fields.get<float>("logprobs", rows),
          .top_logprobs = fields.get<float, 2>("top_logprobs", rows * width),
          .top_width = int(width)};
}

void run(Tape& tape, nb::handle batch_object, const Buffer& logits, nb::handle draws_object,
         nb::handle drawn_object) {
  Fields batch_fields(batch_object), draws_fields(draws_object), drawn_fields(drawn_object);
  Extents extents = {};
  const Batch batch = read_batch(batch_fields, extents);
  const Draws draws = read_draws(draws_fields, batch.logit_count, extents);
  const Drawn drawn = read_drawn(drawn_fields, batch.logit_count);
  nb::gil_scoped_release unlocked;
  tape.forward(batch, extents);
  tape.sample(logits, batch, draws, extents, drawn);
}

void forward(Tape& tape, nb::handle batch_object) {
  Fields fields(batch_object);
  Extents extents = {};
  const Batch batch = read_batch(fields, extents);
  nb::gil_scoped_release unlocked;
  tape.forward(batch, extents);
}

void attend(Tape& tape, int heads, int kv_heads, int head_dim, float scale, Array<Half, 3> cache,
            const Buffer& qkv, const Buffer& angles, const Buffer& out) {
  const size_t padded = (size_t(head_dim) + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
  require(cache.shape(0) == size_t(kv_heads) && cache.shape(2) == 2 * kBlockSize * padded,
          "attend: wrong cache shape");
  tape.attend({heads, kv_heads, head_dim, scale, cache.data(), int(cache.shape(1))}, qkv, angles,
              out);
}

}  // namespace

// An instruction keeps its operands alive: argument 1 is the tape.
template <size_t... Arguments>
struct Holding {
  template <class Function>
  static void def(nb::class_<Tape>& type, const char* name, Function function) {
    type.def(name, function, nb::keep_alive<1, Arguments>()...);
  }
};

NB_MODULE(_native, module) {
  // An engine that is still alive when the interpreter exits is no leak.
  nb::set_leak_warnings(false);
  module.attr("BLOCK_SIZE") = kBlockSize;
  module.attr("ROW_ALIGNMENT") = kRowAlignment;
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

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>())
      .def("add_input_shares", &Device::add_input_shares);

  nb::class_<PackedMatrix>(module, "Matrix")
      .def(nb::init<Device&, Format, int, int, int, bool, bool, std::optional<Array<const float>>,
                    nb::callable>(),
           "device"_a, "format"_a, "outputs"_a, "inputs"_a, "group"_a, "has_offsets"_a, "gated"_a,
           "input_scales"_a.none(), "allocate"_a, nb::keep_alive<1, 2>())
      .def_prop_ro("outputs", [](const PackedMatrix& self) { return self.matrix.outputs; })
      .def_prop_ro("inputs", [](const PackedMatrix& self) { return self.matrix.inputs; })
      .def("pack_floats", &PackedMatrix::pack_floats)
      .def("pack_codes", &PackedMatrix::pack_codes, "codes"_a, "scales"_a, "offsets"_a.none(),
           "bits"_a, "first_output"_a, "up"_a);

  using In = const OwnedBuffer&;
  nb::class_<OwnedBuffer>(module, "Buffer")
      .def(nb::init<Array<float, 2>, int, bool>(), "memory"_a.noconvert(), "width"_a,
           "per_token"_a);

  nb::class_<Tape> tape(module, "Tape");
  tape.def(
      "__init__", [](Tape* self, Device& device) { new (self) Tape(device.pool, device.kernels); },
      nb::keep_alive<1, 2>());
  Holding<2, 3>::def(tape, "embed", [](Tape& self, const PackedMatrix& table, In out) {
    require(self.runs(table.device.kernels), "packed for other kernels");
    self.embed(table.matrix, out);
  });
  Holding<4>::def(tape, "rotary", [](Tape& self, Array<const float> rates, float size, In out) {
    self.rotary(to_vector(rates), size, out);
  });
  Holding<4, 5>::def(tape, "norm",
                     [](Tape& self, Array<const float> gain, float eps, In x, In out) {
                       self.norm(to_vector(gain), eps, x, out);
                     });
  Holding<4, 5, 6, 7>::def(
      tape, "add_norm",
      [](Tape& self, Array<const float> gain, float eps, In x, In residual, In out, In sum) {
        self.add_norm(to_vector(gain), eps, x, residual, out, sum);
      });
  Holding<2, 4, 5>::def(
      tape, "matmul", [](Tape& self, const PackedMatrix& weights, int first_column, In x, In out) {
        require(self.runs(weights.device.kernels), "packed for other kernels");
        self.matmul(weights.matrix, x, out, first_column);
      });
  Holding<6, 7, 8, 9>::def(tape, "attend",
                           [](Tape& self, int heads, int kv_heads, int head_dim, float scale,
                              nb::handle cache, In qkv, In angles, In out) {
                             const auto memory = nb::cast<Array<Half, 3>>(cache, false);
                             attend(self, heads, kv_heads, head_dim, scale, memory, qkv, angles,
                                    out);
                           });
  Holding<2, 3>::def(tape, "gather_rows",
                     [](Tape& self, In x, In out) { self.gather_rows(x, out); });
  Holding<3, 4>::def(tape, "gather_columns",
                     [](Tape& self, Array<const int32_t> order, In x, In out) {
                       self.gather_columns({order.data(), order.data() + order.size()}, x, out);
                     });
  tape.def("forward", forward);
  tape.def("run", [](Tape& self, nb::handle batch, In logits, nb::handle draws, nb::handle drawn) {
    run(self, batch, logits, draws, drawn);
  });
}

}  // namespace tokenmill
