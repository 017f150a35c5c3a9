// The matrix product, for every format and any number of rows.
#pragma once

#include "activations.h"

namespace tokenmill::TOKENMILL_ISA {

// Where a tile gets its weights. When several tiles share a panel that takes work to unpack, the
// first saves the operands for the others.
enum class Operands { kUnpack, kUnpackAndSave, kSaved };

template <class W>
constexpr bool kTakesUnpacking = W::kBits * W::kPerStep < 32;

template <class W, int Rows, Operands From>
INLINE void multiply_slice(const std::byte* slice, U32* saved, const typename W::Input* codes,
                           U32 (&sums)[Rows][kPanelVectors]) {
  UNROLL
  for (int step = 0; step < W::kDepth / W::kPerStep; ++step) {
    U32 weights[kPanelVectors];
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v, ++saved) {
      weights[v] = From == Operands::kSaved ? *saved : W::load(slice, step, v);
      if constexpr (From == Operands::kUnpackAndSave) *saved = weights[v];
    }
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
template <class W, int Rows, Operands From>
KERNEL void multiply_tile(const Layout<W>& shared_layout, size_t panel, const InputTile<W>& tile,
                          U32* saved, F32 (*result)[kPanelVectors]) {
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
    const auto next_slice = [&](size_t at) __attribute__((always_inline)) {
      const std::byte* slice = layout.slice(at);
      constexpr size_t kFetched = From == Operands::kSaved ? 0 : Layout<W>::kSliceBytes;
      UNROLL
      for (size_t line = 0; line < kFetched; line += 64) {
        __builtin_prefetch(slice + layout.kSliceBytes + line);  // This plane's next slice.
      }
      multiply_slice<W, Rows, From>(slice, saved, codes, sums);
      saved += W::kDepth / W::kPerStep * kPanelVectors;
      codes += Rows * W::kDepth;
    };
    if constexpr (W::kFixedGroup) {
      UNROLL
      for (int k = 0; k < W::kFixedGroup; k += W::kDepth) next_slice(index++);
    } else {
      for (const size_t group_end = min(index + group_slices, end); index < group_end; ++index) {
        next_slice(index);
      }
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

// Writes `rows` rows of one panel's results, from `out` on.
template <class W>
KERNEL void store_tile(const Matrix& matrix, const float* units, int first_output,
                       const F32 (*totals)[kPanelVectors], int rows, float* out, size_t stride) {
  const auto value = [&](int row, int v) {
    return W::kInteger ? totals[row][v] * load(units + v * kLanes) : totals[row][v];
  };
  const auto write = [&](int vector, const auto& result) {
    const int column = first_output + vector * kLanes, count = matrix.outputs - column;
    for (int row = 0; row < rows; ++row)
      store_first(out + row * stride + column, result(row), count);
  };
  if (matrix.gated) {
    for (int v = 0; v < kPanelVectors; v += 2) {
      write(v / 2, [&](int row) { return silu(value(row, v)) * value(row, v + 1); });
    }
  } else {
    for (int v = 0; v < kPanelVectors; ++v) write(v, [&](int row) { return value(row, v); });
  }
}

// Rows are taken in bands of about this size, which stay in cache while the weights pass by.
constexpr size_t kBandBytes = 1 << 20;

template <class W>
void matmul_as(Pool& pool, const Matrix& matrix, Rows x, Rows out) {
  const Layout<W> layout(matrix);
  const size_t panel_operands = layout.inputs / W::kPerStep * kPanelVectors;
  const size_t saved_bytes = pool.threads() * panel_operands * sizeof(U32);
  std::byte* scratch = pool.scratch(saved_bytes + Inputs<W>::bytes(layout, x.count));
  const Inputs<W> inputs(scratch + saved_bytes, layout, x.count);
  pool.run(inputs.tiles,
           [&](int tile, int) { prepare_tile(layout, matrix.input_scales, x, inputs[tile]); });

  const size_t input_bytes = Inputs<W>::bytes(layout, x.count);
  const int bands = min<size_t>(ceil_div(input_bytes, kBandBytes), ceil_div(inputs.tiles, 12));
  pool.run(bands * layout.panels, [&](int chunk, int thread) {
    const int band = chunk / layout.panels, panel = chunk % layout.panels;
    const int begin = inputs.tiles * band / bands, end = inputs.tiles * (band + 1) / bands;
    const int first_output = panel * kPanelWidth >> matrix.gated;
    U32* saved = reinterpret_cast<U32*>(scratch) + thread * panel_operands;
    for (int index = begin; index < end; ++index) {
      const InputTile<W> tile = inputs[index];
      float* rows = out.data + tile.first_row * out.stride;
      for (int row = 0; row < tile.rows; ++row) {
        __builtin_prefetch(rows + row * out.stride + first_output, 1);
      }
      F32 totals[kTileRows][kPanelVectors];
      with_constant<kTileRows>(tile.rows, [&]<int Rows>() {
        auto kernel = multiply_tile<W, Rows, Operands::kUnpack>;
        // Tiles are nearly equal, so there are no small ones when there are several.
        if constexpr (kTakesUnpacking<W> && 2 * Rows >= kTileRows) {
          if (end - begin > 1) {
            kernel = index == begin ? multiply_tile<W, Rows, Operands::kUnpackAndSave>
                                    : multiply_tile<W, Rows, Operands::kSaved>;
          }
        }
        kernel(layout, panel, tile, saved, totals);
      });
      store_tile<W>(matrix, layout.units(panel), first_output, totals, tile.rows, rows, out.stride);
    }
  });
}

inline void matmul(Pool& pool, const Matrix& matrix, Rows x, Rows out) {
  if (x.count == 0) return;
  with_format(matrix.format, [&]<class W>() { matmul_as<W>(pool, matrix, x, out); });
}

}  // namespace tokenmill::TOKENMILL_ISA
