// A device, and the matrices that are packed for it.
#pragma once

#include <array>
#include <bit>
#include <memory>

#include "tape.h"

namespace tokenmill {

struct Device {
  const Kernels& kernels;
  Pool pool;
};

inline size_t padded(size_t count, size_t alignment) {
  return (count + alignment - 1) / alignment * alignment;
}

inline FloatSource float_source(const Array<const uint8_t, 2>& rows, Format format, int inputs) {
  const size_t item_bytes = format == Format::kFloat32 ? 4 : 2;
  require(format < Format::kInt16 && rows.shape(1) == inputs * item_bytes, "wrong shape");
  return {format, reinterpret_cast<const std::byte*>(rows.data()), int(rows.shape(0))};
}

// What a lookup format needs besides. `levels` has those of the gate and of the up projection.
struct LookupTables {
  std::array<std::array<int8_t, 16>, 2> levels;
  Scaling scaling;
  int block;
};

// 0 if the format takes groups of several sizes.
inline int fixed_group(Format format) {
  using enum Format;
  if (format == kInt6 || format == kLookup4x16 || format == kWideLookup4x16 ||
      format == kLookup2x16) {
    return 16;
  }
  return format > kInt8 && format < kE4M3 ? 32 : 0;
}

// Copies share their memory, so packing again changes the weights of every tape that has one.
struct PackedMatrix {
  using Allocate = nb::typed<nb::callable, Array<uint8_t>(size_t)>;

  PackedMatrix(Device& device, Format format, int outputs, int inputs, int group, bool has_offsets,
               bool gated, Array<const float> scales, Maybe<int32_t> order, int planes,
               Allocate allocate, const std::optional<LookupTables>& tables)
      : device(&device),
        matrix{format, outputs, inputs,        group,   has_offsets,
               gated,  nullptr, scales.data(), nullptr, planes},
        input_scales(scales) {
    require(outputs > 0 && inputs > 0 && outputs < 1 << 28 && inputs < 1 << 28, "wrong shape");
    const int fixed = fixed_group(format);
    require(format < Format::kInt16 ||
                (fixed ? group == fixed : group > 0 && group <= 512 && group % 16 == 0),
            "this format has no such group size");
    require(!has_offsets || (format > Format::kInt16 && format != Format::kBoundedInt8 &&
                             format < Format::kE4M3),
            "this format has no offsets");
    require(tables.has_value() == (format > Format::kInt4 && format < Format::kE4M3),
            "only the lookup formats have tables");
    if (tables) set_tables(*tables);
    require(planes > 0 && kMostPlanes % planes == 0, "wrong number of planes");
    require(scales.size() == padded(inputs, kInputAlignment), "wrong input scales");
    if (order) {  // Copied, since it is checked only here.
      require(order->size() == size_t(inputs) && within(order->data(), inputs, 0, inputs),
              "wrong input order");
      input_order = std::make_shared<std::vector<int32_t>>(order->data(), order->data() + inputs);
      matrix.input_order = input_order->data();
    }
    const size_t bytes = device.kernels.packed_bytes(matrix);
    memory = nb::cast<Array<uint8_t>>(allocate(bytes), false);
    require(memory.size() >= bytes && uintptr_t(memory.data()) % 64 == 0, "unfit memory");
    matrix.data = reinterpret_cast<std::byte*>(memory.data());
  }

  void set_tables(const LookupTables& tables) {
    const int block = tables.block;
    require(tables.scaling != Scaling::kMultiples ||
                (block >= matrix.group && std::has_single_bit(unsigned(block)) &&
                 matrix.inputs % block == 0),
            "wrong block size");
    require(tables.scaling != Scaling::kPowers || !matrix.has_offsets, "powers have no offsets");
    matrix.scaling = tables.scaling;
    matrix.block = block;
    for (int i = 0; i < 32; ++i) {
      const int level = matrix.levels[i / 16][i % 16] = tables.levels[i / 16][i % 16];
      require(matrix.format >= Format::kWideLookup4x32 || std::abs(level) <= kLargestSmallLevel,
              "a level is too large for this format");
    }
  }

  Placement place(size_t rows, int first_output, bool up) const {
    require(first_output >= 0 && first_output % kRowAlignment == 0 &&
                first_output + rows <= size_t(matrix.outputs) && (matrix.gated || !up),
            "the rows do not fit the matrix");
    return {first_output, up};
  }

  bool pack_floats(Array<const uint8_t, 2> rows, Format format, int first_output, bool up) {
    require(matrix.format <= Format::kInt4, "this format takes only codes");
    const FloatSource source = float_source(rows, format, matrix.inputs);
    const Placement placement = place(source.rows, first_output, up);
    nb::gil_scoped_release unlocked;
    return device->kernels.pack_floats(device->pool, matrix, source, placement);
  }

  void pack_codes(Array<const uint8_t, 2> codes, Array<const float, 2> scales,
                  std::optional<Array<const float, 2>> offsets, int bits, int first_output, bool up,
                  std::optional<Array<const int8_t, 3>> multiples, Maybe<float> row_factors) {
    const size_t rows = codes.shape(0), inputs = matrix.inputs, groups = scales.shape(1);
    require(matrix.format > Format::kInt16 && matrix.format != Format::kBoundedInt8 &&
                codes.shape(1) == inputs && scales.shape(0) == rows && groups > 0 &&
                inputs % groups == 0 && inputs / groups % matrix.group == 0 &&
                bits >= (matrix.format <= Format::kInt4) && bits <= 8,
            "wrong shape");
    require(!offsets || (matrix.has_offsets && offsets->size() == scales.size()), "wrong offsets");
    const Placement placement = place(rows, first_output, up);
    CodeSource source = {codes.data(), scales.data(),        offsets ? offsets->data() : nullptr,
                         int(rows),    int(inputs / groups), bits};
    require(multiples.has_value() == (matrix.scaling == Scaling::kMultiples), "wrong multiples");
    require(!row_factors || row_factors->size() == rows, "wrong row factors");
    source.row_factors = data_of(row_factors);
    if (multiples) {
      const size_t count = rows * (inputs / matrix.group);
      require(source.group == matrix.block && multiples->size() == count << matrix.has_offsets,
              "wrong multiples");
      source.scale_multiples = multiples->data();
      source.offset_multiples = multiples->data() + count;
    }
    nb::gil_scoped_release unlocked;
    device->kernels.pack_codes(device->pool, matrix, source, placement);
  }

  const Matrix& on(const Tape& tape) const {
    require(tape.runs(device->kernels), "packed for other kernels");
    return matrix;
  }

  Device* device;  // Only the Python object keeps it alive, so instructions do not use it.
  Matrix matrix;
  Array<const float> input_scales;
  std::shared_ptr<const std::vector<int32_t>> input_order;
  Array<uint8_t> memory;
};

}  // namespace tokenmill
