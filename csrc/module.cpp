// The Python module: devices, matrices and the tape. The build generates its stub, _native.pyi.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "all_ops.h"
#include "matrix.h"

namespace tokenmill {
namespace {

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (auto table = available_kernels(); *table; ++table) names.push_back((*table)->name);
  return names;
}

void make_device(Device* self, const std::string& instruction_set, int threads) {
  auto table = available_kernels();
  while (*table && instruction_set != (*table)->name) ++table;
  if (!*table) throw std::invalid_argument("this CPU cannot run " + instruction_set);
  new (self) Device{**table, Pool(std::max(threads, 1))};
}

void add_input_shares(Device& device, Array<const uint8_t, 2> rows, Format format, int inputs,
                      Array<float, 2> shares) {
  const FloatSource source = float_source(rows, format, inputs);
  const size_t stride = shares.shape(1);
  require(stride >= size_t(inputs) && stride % kRowAlignment == 0, "wrong stride");
  nb::gil_scoped_release unlocked;
  device.kernels.add_input_shares(device.pool, source,
                                  {shares.data(), int(shares.shape(0)), inputs, stride});
}

using JobTimes = std::vector<std::tuple<std::string, int, std::vector<double>>>;

JobTimes time_jobs(Device& device, nb::typed<nb::callable, nb::object()> work) {
  std::vector<Pool::Timing> timings;
  const auto stop = [](Pool* pool) { pool->time_jobs(nullptr); };
  const std::unique_ptr<Pool, decltype(stop)> timed(&device.pool);
  timed->time_jobs(&timings);
  work();
  JobTimes jobs;
  for (const auto& [file, line, seconds] : timings) jobs.emplace_back(file, line, seconds);
  return jobs;
}

void make_buffer(Buffer* self, Array<float, 2> memory, int width, Axis axis) {
  const size_t stride = memory.shape(1);
  require(width >= 0 && size_t(width) <= stride && stride % kRowAlignment == 0, "wrong stride");
  new (self) Buffer{memory, width, axis};
}

void forward(const Tape& tape, nb::handle batch, Counts counts) {
  Fields fields(batch);
  const Step step = tape.read(fields, counts);
  nb::gil_scoped_release unlocked;
  tape.forward(step);
}

}  // namespace

NB_MODULE(_native, module) {
  // An engine that is still alive when the interpreter exits is no leak.
  nb::set_leak_warnings(false);
  module.doc() = "A wrong size or index raises ValueError. A device serves one caller at a time.";
  module.attr("BLOCK_SIZE") = kBlockSize;
  module.attr("ROW_ALIGNMENT") = kRowAlignment;
  module.attr("INPUT_ALIGNMENT") = kInputAlignment;
  module.attr("LARGEST_SMALL_LEVEL") = kLargestSmallLevel;
  module.attr("RANK_ALIGNMENT") = kRankAlignment;
  module.def("instruction_sets", instruction_sets, "Those that this CPU can run, fastest first.");

  nb::enum_<Format>(module, "Format")
      .value("FLOAT32", Format::kFloat32)
      .value("FLOAT16", Format::kFloat16)
      .value("BFLOAT16", Format::kBFloat16)
      .value("INT16", Format::kInt16)
      .value("INT8", Format::kInt8)
      .value("BOUNDED_INT8", Format::kBoundedInt8)
      .value("INT6", Format::kInt6)
      .value("INT5", Format::kInt5)
      .value("INT4", Format::kInt4)
      .value("LOOKUP_4X32", Format::kLookup4x32)
      .value("LOOKUP_4X16", Format::kLookup4x16)
      .value("LOOKUP_2X16", Format::kLookup2x16)
      .value("WIDE_LOOKUP_4X32", Format::kWideLookup4x32)
      .value("WIDE_LOOKUP_4X16", Format::kWideLookup4x16)
      .value("E4M3", Format::kE4M3)
      .value("E5M2", Format::kE5M2);

  nb::enum_<Scaling>(module, "Scaling")
      .value("HALVES", Scaling::kHalves)
      .value("POWERS", Scaling::kPowers)
      .value("MULTIPLES", Scaling::kMultiples);

  nb::class_<LookupTables>(
      module, "LookupTables",
      "`levels` has 16 for the matrix or its gate, and 16 for its up projection.")
      .def(nb::init<decltype(LookupTables::levels), Scaling, int>(), "levels"_a, "scaling"_a,
           "block"_a);

  nb::enum_<Axis>(module, "Axis")
      .value("TOKEN", Axis::kToken)
      .value("SPAN", Axis::kSpan)
      .value("LOGIT_ROW", Axis::kLogitRow)
      .value("PATCH", Axis::kPatch);

  nb::class_<Device>(module, "Device", "A set of kernels and a thread pool.")
      .def("__init__", make_device)
      .def(
          "limit_threads", [](Device& self, int most) { self.pool.limit_threads(most); },
          "From now on use at most this many of the threads. No result changes.")
      .def("time_jobs", time_jobs,
           "Call `work`, and run the pool's jobs on one thread meanwhile. Returns each job's "
           "source\n"
           "file and line, and the seconds of each of its chunks.")
      .def("add_input_shares", add_input_shares,
           "Add each weight's share of its row's sum of squares to its column of `shares`, which\n"
           "is [any number of partial sums, `inputs` padded to ROW_ALIGNMENT].");

  nb::class_<PackedMatrix>(
      module, "Matrix",
      "Packed weights. `allocate` returns zeroed memory that is aligned to 64 bytes.\n\n"
      "`group` is 16 for INT6, 32 for INT4, INT5 and BOUNDED_INT8, as named for a lookup\n"
      "format, else a multiple of 16 up to 512.\n"
      "For an integer format, `pack_floats` divides each input's weights by `input_scales`,\n"
      "which is padded with ones to INPUT_ALIGNMENT, and a matmul undoes that. Column j\n"
      "multiplies input `input_order[j]`. `planes` is 1, 2, 4 or 8, and changes only speed.")
      .def(nb::init<Device&, Format, int, int, int, bool, bool, Array<const float>, Maybe<int32_t>,
                    int, PackedMatrix::Allocate, const std::optional<LookupTables>&>(),
           "device"_a, "format"_a, "outputs"_a, "inputs"_a, "group"_a, "has_offsets"_a, "gated"_a,
           "input_scales"_a.noconvert(), "input_order"_a.none(), "planes"_a, "allocate"_a,
           "tables"_a = nb::none(), nb::keep_alive<1, 2>())
      .def_prop_ro("outputs", [](const PackedMatrix& self) { return self.matrix.outputs; })
      .def_prop_ro("inputs", [](const PackedMatrix& self) { return self.matrix.inputs; })
      .def("pack_floats", &PackedMatrix::pack_floats,
           "Convert or quantize rows of floats, given as bytes. False if a weight is not finite,\n"
           "or is too large for the format.")
      .def("pack_codes", &PackedMatrix::pack_codes, "codes"_a, "scales"_a, "offsets"_a.none(),
           "bits"_a, "first_output"_a, "up"_a, "multiples"_a = nb::none(),
           "row_factors"_a = nb::none(),
           "Copy the fields of a `QuantizedMatrix`, whose groups must be multiples of ours, or "
           "with\n"
           "0 `bits` those of a `CodedMatrix`. Where scales are multiples, `scales` and `offsets` "
           "are\n"
           "the blocks' factors, and `multiples` is [1 or 2, rows, groups].");

  nb::class_<Buffer>(module, "Buffer",
                     "Rows of `width` floats; those of `memory` are a multiple of ROW_ALIGNMENT.")
      .def("__init__", make_buffer, "memory"_a.noconvert(), "width"_a, "axis"_a);

  nb::class_<Input>(module, "Input", "An integer array of the batch.")
      .def(nb::init<std::string, Axis>(), "name"_a, "axis"_a);

  nb::class_<Tape> tape(module, "Tape", "Each op appends an instruction. Outputs come last.");
  tape.def(
      "__init__", [](Tape* self, Device& device) { new (self) Tape(device.pool, device.kernels); },
      nb::keep_alive<1, 2>());
  tape.def("forward", forward, "batch"_a, "counts"_a,
           "Replay the instructions, without the GIL. `counts` has the rows along each `Axis`.");
  for (const Binding::Bind bind : Binding::all()) bind(module, tape);
}

}  // namespace tokenmill
