// The matrix product, for every format and any number of rows.
#pragma once

#include "activations.h"

namespace tokenmill::TOKENMILL_ISA {

template <class W, int Rows>
INLINE void multiply_slice(const std::byte* slice, const typename W::Input* codes,
                           U32 (&sums)[Rows][kPanelVectors]) {
  UNROLL
  for (int step = 0; step < W::kDepth / W::kPerStep; ++step) {
    U32 weights[kPanelVectors];
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) weights[v] = W::load(slice, step, v);
    UNROLL
    for (int row = 0; row < Rows; ++row) {
      const U32 x = splat_bits(load<uint32_t>(codes + row * W::kDepth + step * W::kPerStep));
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        sums[row][v] = W::multiply_add(sums[row][v], weights[v], x);
      }
    }
  }
}

template <class W, int Rows, bool Offsets>
INLINE void add_group(const Half* scales, const InputGroup* inputs,
                      const U32 (&sums)[Rows][kPanelVectors], F32 (*totals)[kPanelVectors]) {
  UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const F32 scale = load_half(scales + v * kLanes);
    const F32 offset = Offsets ? load_half(scales + kPanelWidth + v * kLanes) : F32{};
    UNROLL
    for (int row = 0; row < Rows; ++row) {
      F32 total = totals[row][v];
      if constexpr (Offsets) total = fma(offset, splat(inputs[row].sum), total);
      totals[row][v] = fma(to_float(W::finish(sums[row][v])), scale * inputs[row].scale, total);
    }
  }
}

// result[row] = one tile of inputs times one panel.
template <class W, int Rows>
KERNEL void multiply_tile(const Layout<W>& shared_layout, size_t panel, const InputTile<W>& tile,
                          F32 (*result)[kPanelVectors]) {
  const Layout<W> layout = shared_layout;
  const typename W::Input* codes = tile.codes;
  const InputGroup* inputs = tile.groups;
  const Half* scales = layout.scales(panel, 0);
  const size_t end = (panel + 1) * layout.slices, group_slices = layout.group / W::kDepth;
  F32 totals[Rows][kPanelVectors] = {};
  for (size_t index = panel * layout.slices; index < end;) {
    U32 sums[Rows][kPanelVectors];
    each<Rows, kPanelVectors>([&](int row, int v) {
      sums[row][v] = W::kInteger ? splat_bits(inputs[row].start) : U32{};
    });
    const auto next_slice = [&] {
      const std::byte* slice = layout.slice(index++);
      UNROLL
      for (size_t line = 0; line < layout.kSliceBytes; line += 64) {
        __builtin_prefetch(slice + layout.kSliceBytes + line);  // This plane's next slice.
      }
      multiply_slice<W, Rows>(slice, codes, sums);
      codes += Rows * W::kDepth;
    };
    if constexpr (W::kFixedGroup) {
      each<1, W::kFixedGroup / W::kDepth>([&](int, int) { next_slice(); });
    } else {
      for (const size_t group_end = min(index + group_slices, end); index < group_end;)
        next_slice();
    }
    if constexpr (!W::kInteger) {
      each<Rows, kPanelVectors>([&](int row, int v) { totals[row][v] = F32(sums[row][v]); });
    } else if (layout.has_offsets) {
      add_group<W, Rows, true>(scales, inputs, sums, totals);
    } else {
      add_group<W, Rows, false>(scales, inputs, sums, totals);
    }
    scales += layout.group_bytes / sizeof(Half);
    inputs += Rows;
  }
  each<Rows, kPanelVectors>([&](int row, int v) { result[row][v] = totals[row][v]; });
}

INLINE F32 silu(F32 x) { return x / (1 + exp2(min(x * -kLog2E, splat(126)))); }

template <class W>
INLINE void store_row(const Matrix& matrix, const Layout<W>& layout, int panel,
                      const F32 (&totals)[kPanelVectors], float* out) {
  const auto value = [&](int v) {
    return W::kInteger ? totals[v] * load(layout.units(panel) + v * kLanes) : totals[v];
  };
  UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    if (matrix.gated && v % 2) continue;
    const int column = (panel * kPanelVectors + v) * kLanes >> matrix.gated;
    if (column >= matrix.outputs) break;
    const F32 result = matrix.gated ? silu(value(v)) * value(v | 1) : value(v);
    store_first(out + column, result, matrix.outputs - column);
  }
}

// Rows are taken in bands of about this size, which stay in cache while the weights pass by.
constexpr size_t kBandBytes = 1 << 20;

template <class W>
void matmul_as(Pool& pool, const Matrix& matrix, Rows x, Rows out) {
  const Layout<W> layout(matrix);
  const Inputs<W> inputs(pool, layout, x.count);
  pool.run(inputs.tiles,
           [&](int tile, int) { prepare_tile(layout, matrix.input_scales, x, inputs[tile]); });

  const size_t input_bytes = x.count * inputs.inputs * sizeof(typename W::Input);
  const int bands = min<size_t>(ceil_div(input_bytes, kBandBytes), ceil_div(inputs.tiles, 8));
  pool.run(bands * layout.panels, [&](int chunk, int) {
    const int band = chunk / layout.panels, panel = chunk % layout.panels;
    const int begin = inputs.tiles * band / bands, end = inputs.tiles * (band + 1) / bands;
    for (int index = begin; index < end; ++index) {
      const InputTile<W> tile = inputs[index];
      F32 totals[kTileRows][kPanelVectors];
      with_constant<kTileRows>(
          tile.rows, [&]<int Rows>() { multiply_tile<W, Rows>(layout, panel, tile, totals); });
      for (int row = 0; row < tile.rows; ++row) {
        store_row(matrix, layout, panel, totals[row],
                  out.data + (tile.first_row + row) * out.stride);
      }
    }
  });
}

inline void matmul(Pool& pool, const Matrix& matrix, Rows x, Rows out) {
  if (x.count == 0) return;
  with_format(matrix.format, [&]<class W>() { matmul_as<W>(pool, matrix, x, out); });
}

}  // namespace tokenmill::TOKENMILL_ISA
