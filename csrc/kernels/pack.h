// Packs weights at load time, quantizing them if need be, and reads single rows back.
//
// A task transposes kLanes rows of the source, after which every operation is lane by lane.
#pragma once

#include "rounding.h"
#include "source.h"

namespace tokenmill::TOKENMILL_ISA {

// One vector of outputs within a packed matrix.
template <class W>
struct Destination {
  Destination(const Matrix& matrix, Placement placement, int first_row) : layout(matrix) {
    const int index =
        ((placement.first_output + first_row) / kLanes << matrix.gated) + placement.up;
    panel = index / kPanelVectors;
    vector = index % kPanelVectors;
  }

  std::byte* slice(int input) const {
    return layout.slice(panel * layout.slices + input / W::kDepth);
  }

  int8_t* scale_bytes(int group) const {
    return reinterpret_cast<int8_t*>(layout.scales(panel, group)) + vector * kLanes;
  }

  // Where scales are multiples, this is the grid of the group's block.
  void store_grid(int group, Grid grid) const {
    if (layout.has(Scaling::kFloats)) {
      return store(layout.scales(panel, group) + vector * sizeof(F32), grid.scale);
    }
    if (layout.has(Scaling::kPowers)) {
      return store_narrow(scale_bytes(group), I32(U32(grid.scale) >> 23) - 127);
    }
    Half* scales = layout.has(Scaling::kMultiples)
                       ? layout.factors(panel, group)
                       : reinterpret_cast<Half*>(layout.scales(panel, group));
    store_half(scales + vector * kLanes, grid.scale);
    if (layout.has_offsets) store_half(scales + kPanelWidth + vector * kLanes, grid.offset);
  }

  Grid load_grid(int group) const {
    const auto part = [&](int at) {
      return layout.load_scales(layout.scales(panel, group), layout.factors(panel, group), at);
    };
    return {part(vector), layout.has_offsets ? part(kPanelVectors + vector) : F32{}};
  }

  // Stores, and returns the inverse of, the power of two that brings `largest` near 2^13.
  F32 store_unit(F32 largest) const {
    const F32 unit = F32(U32(clamp(largest, 0x1p-80f, 0x1p126f)) & 0x7F800000) * 0x1p-13f;
    store(layout.units(panel) + vector * kLanes, unit);
    return 1 / unit;
  }

  Layout<W> layout;
  size_t panel;
  int vector;
};

template <class W>
KERNEL void quantize_columns(const Destination<W>& to, const float* input_scales, F32* columns) {
  const Layout<W>& layout = to.layout;
  F32 largest[4] = {};
  for (int k = 0; k < layout.inputs; k += kLanes) {
    float inverses[kLanes];
    store(inverses, 1 / load(input_scales + k));
    UNROLL
    for (int i = 0; i < kLanes; ++i) {
      columns[k + i] *= inverses[i];
      largest[i % 4] = max(abs(columns[k + i]), largest[i % 4]);
    }
  }
  const F32 per_unit = to.store_unit(max(max(largest[0], largest[1]), max(largest[2], largest[3])));
  for (int group = 0; group < layout.groups; ++group) {
    const int first = group * layout.group, count = min(layout.group, layout.inputs - first);
    const F32 scale = choose_weight_scale<W>(columns + first, count, per_unit);
    to.store_grid(group, {scale, F32{}});
    const F32 per_step = scale != 0 ? per_unit / scale : F32{};
    for (int k = first; k < first + count; k += W::kDepth) {
      I32 codes[W::kDepth];
      UNROLL
      for (int i = 0; i < W::kDepth; ++i) codes[i] = nearest_code<W>(columns[k + i] * per_step);
      W::store(to.slice(k), to.vector, codes);
    }
  }
}

// Calls `pack(first row, scratch columns)` for each vector of rows.
template <class Pack>
void for_each_vector(Pool& pool, const Matrix& matrix, int rows, const Pack& pack) {
  const size_t inputs = round_up(matrix.inputs, kInputAlignment);
  F32* scratch = reinterpret_cast<F32*>(pool.scratch(pool.threads() * inputs * sizeof(F32)));
  pool.run(ceil_div(rows, kLanes),
           [&](int chunk, int thread) { pack(chunk * kLanes, scratch + thread * inputs); });
}

inline bool pack_floats(Pool& pool, const Matrix& matrix, const FloatSource& source,
                        Placement placement) {
  const float limit = matrix.format == Format::kFloat16 ? 65504 : 0x1p120f;
  bool fits = true;
  with_format(matrix.format, [&]<class W>() {
    for_each_vector(pool, matrix, source.rows, [&](int first, F32* columns) {
      with_items(source.format, [&]<class Item>() {
        gather_columns<Item>(source.data, source.rows, matrix.inputs, first, columns);
      });
      I32 unfit = {};
      for (int k = 0; k < matrix.inputs; ++k) unfit |= ~(abs(columns[k]) <= limit);
      if (any(unfit)) __atomic_store_n(&fits, false, __ATOMIC_RELAXED);
      const Destination<W> to(matrix, placement, first);
      if constexpr (W::kCoded) {
        __builtin_unreachable();
      } else if constexpr (W::kInteger) {
        quantize_columns(to, matrix.input_scales, columns);
      } else {
        for (int k = 0; k < to.layout.inputs; k += W::kDepth) {
          W::store(to.slice(k), to.vector, columns + k);
        }
      }
    });
  });
  return fits;
}

// Copies `count` bytes from each of `rows` rows, into one vector for each `stride` bytes.
inline void spread_bytes(const int8_t* source, int rows, int count, int8_t* target, size_t stride) {
  for (int row = 0; row < rows; ++row) {
    for (int k = 0; k < count; ++k) target[k * stride + row] = source[size_t(row) * count + k];
  }
}

template <class W>
void copy_codes(const Matrix& matrix, const Destination<W>& to, const CodeSource& source, int first,
                F32* columns) {
  const Layout<W>& layout = to.layout;
  const int inputs = matrix.inputs;
  const int source_groups = inputs / source.group, rows = min(kLanes, source.rows - first);
  const int middle = (1 << source.bits) / 2;
  const auto grid_of = [&](int group) {
    Grid grid = {};
    for (int row = 0; row < rows && group < source_groups; ++row) {
      const size_t index = size_t(first + row) * source_groups + group;
      grid.scale[row] = source.scales[index];
      if (source.offsets) grid.offset[row] = source.offsets[index];
    }
    if (matrix.format == Format::kE4M3) grid.scale *= 256;  // See `Float8`.
    if (source.offsets) grid.offset += grid.scale * float(middle);
    return grid;
  };
  F32 largest = {};
  for (int group = 0; group < source_groups; ++group) {
    const Grid grid = grid_of(group);
    largest = max(abs(grid.scale), max(abs(grid.offset), largest));
  }
  const F32 per_unit = to.store_unit(largest);
  for (int row = 0; row < rows && source.row_factors; ++row) {
    layout.units(to.panel)[to.vector * kLanes + row] *= source.row_factors[first + row];
  }
  for (int group = 0; group < layout.groups; group += 1 << layout.block_shift) {
    const Grid grid = grid_of(group * layout.group / source.group);
    to.store_grid(group,
                  {clamp_to_half(grid.scale * per_unit), clamp_to_half(grid.offset * per_unit)});
  }
  if (layout.has(Scaling::kMultiples)) {
    const int count = inputs / layout.group;
    for (int part = 0; part <= layout.has_offsets; ++part) {
      const int8_t* multiples = part ? source.offset_multiples : source.scale_multiples;
      spread_bytes(multiples + size_t(first) * count, rows, count,
                   to.scale_bytes(0) + part * kPanelWidth, layout.group_bytes);
    }
  }
  // A table's index is stored as it is.
  const int zero = W::kCoded ? 0 : middle, mask = W::kCoded ? (1 << W::kBits) - 1 : 0xFF;
  // Four codes travel through the transposition as one lane.
  gather_columns<Items<Format::kFloat32>>(reinterpret_cast<const std::byte*>(source.codes),
                                          source.rows, inputs / 4, first, columns);
  for (int k = 0; k < layout.inputs; k += W::kDepth) {
    I32 codes[W::kDepth];
    UNROLL
    for (int i = 0; i < W::kDepth; ++i) {
      codes[i] = I32(U32(columns[(k + i) / 4]) >> i % 4 * 8 & mask) - zero;
    }
    W::store(to.slice(k), to.vector, codes);
  }
}

inline void pack_codes(Pool& pool, const Matrix& matrix, const CodeSource& source,
                       Placement placement) {
  with_format(matrix.format, [&]<class W>() {
    if constexpr (W::kBits <= 8) {
      for_each_vector(pool, matrix, source.rows, [&](int first, F32* columns) {
        copy_codes(matrix, Destination<W>(matrix, placement, first), source, first, columns);
      });
    }
  });
}

template <class W>
void unpack_row(const Matrix& matrix, int row, float factor, float* out) {
  const Destination<W> from(matrix, {}, row);
  const Layout<W>& layout = from.layout;
  const int lane = row % kLanes;
  for (int first = 0; first < matrix.inputs; first += W::kDepth) {
    float values[W::kDepth];
    UNROLL
    for (int k = 0; k < W::kDepth; ++k) {
      const U32 operand = layout.decoder.load(from.slice(first), k / W::kPerStep, from.vector);
      if constexpr (W::kInteger) {
        using Input = typename W::Input;
        values[k] = Input((operand[lane] >> k % W::kPerStep * 8 * sizeof(Input)) - W::kZero);
      } else {
        values[k] = F32(operand)[lane];
      }
    }
    if constexpr (W::kScaled) {
      const Grid grid = from.load_grid(first / layout.group);
      const float unit = layout.units(from.panel)[from.vector * kLanes + lane];
      const float scale = grid.scale[lane], offset = grid.offset[lane];
      for (int k = 0; k < W::kDepth; ++k) {
        values[k] = (values[k] * scale + offset) * unit * matrix.input_scales[first + k];
      }
    }
    for (float& value : values) value *= factor;
    std::memcpy(out + first, values, min(W::kDepth, matrix.inputs - first) * sizeof(float));
  }
}

inline void embed(Pool& pool, const Matrix& matrix, const int32_t* ids, float scale, Rows out) {
  with_format(matrix.format, [&]<class W>() {
    pool.run(out.count,
             [&](int row, int) { unpack_row<W>(matrix, ids[row], scale, out.row(row)); });
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
