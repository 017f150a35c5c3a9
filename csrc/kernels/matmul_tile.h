// A few rows times one panel of weights, with the sums in registers.
#pragma once

#include "matmul_pairs.h"

namespace tokenmill::TOKENMILL_ISA {

// Where a tile gets its weights. When several tiles share a panel that takes work to unpack, the
// first saves the operands for the others.
enum class Operands { kUnpack, kUnpackAndSave, kSaved };

// Whether a tile can be one of several on a panel. Those are nearly equal, so none is small.
template <int Rows>
constexpr bool kMayShare = 2 * Rows >= kTileRows;

template <class W>
constexpr bool kTakesUnpacking = W::kBits * W::kPerStep < 32 || PairedSums<W, kTileRows>::kUsed;

// Where several tiles share a panel, only the first would read from memory, and wait for it. So
// each fetches its part of the next panel into the second-level cache, at an even pace.
class NextPanel {
 public:
  template <class W>
  INLINE NextPanel(const Layout<W>& layout, size_t panel, int tile, int tiles)
      : slice_((panel + 1) * layout.slices + size_t(layout.slices) * tile / tiles),
        tiles_(tiles),
        wait_(tiles > 1 ? 1 : layout.slices + 1) {}  // A lone tile waits past the end.

  // Call once for each slice of this panel.
  template <class W>
  INLINE void advance(const Layout<W>& layout) {
    if (--wait_) return;
    wait_ = tiles_;
    prefetch<2>(layout.slice(slice_++), Layout<W>::kSliceBytes);
  }

 private:
  size_t slice_;
  int tiles_, wait_;
};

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
                          NextPanel next, U32* saved, F32 (*result)[kPanelVectors]) {
  const Layout<W> layout = shared_layout;
  const typename W::Input* codes = tile.codes;
  const InputGroup* inputs = tile.groups;
  const Half* scales = layout.scales(panel, 0);
  const size_t lookahead = layout.lookahead();
  const size_t end = (panel + 1) * layout.slices, group_slices = layout.group / W::kDepth;
  F32 totals[Rows][kPanelVectors] = {};
  for (size_t index = panel * layout.slices; index < end;) {
    U32 sums[Rows][kPanelVectors];
    each<Rows, kPanelVectors>([&](int row, int v) {
      sums[row][v] = W::kInteger ? splat_bits(inputs[row].start) : U32{};
    });
    PairedSums<W, Rows> paired(inputs);
    const auto next_slice = [&](size_t at) __attribute__((always_inline)) {
      const std::byte* slice = layout.slice(at);
      if constexpr (From != Operands::kSaved) prefetch(slice + lookahead, Layout<W>::kSliceBytes);
      if constexpr (kMayShare<Rows>) next.advance(layout);
      if constexpr (PairedSums<W, Rows>::kUsed) {
        paired.template multiply_slice<From != Operands::kSaved, From == Operands::kUnpackAndSave>(
            slice, saved, codes);
      } else {
        multiply_slice<W, Rows, From>(slice, saved, codes, sums);
      }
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
    if constexpr (PairedSums<W, Rows>::kUsed) paired.separate(sums);
    if constexpr (!W::kInteger) {
      each<Rows, kPanelVectors>([&](int row, int v) { totals[row][v] = F32(sums[row][v]); });
    } else if (layout.has_offsets) {
      add_group<W, Rows, true>(scales, inputs, sums, totals);
    } else {
      add_group<W, Rows, false>(scales, inputs, sums, totals);
    }
    // As much as one group's scales and offsets, a few groups ahead.
    if constexpr (W::kInteger) prefetch(scales + 256, 2 * kPanelWidth * sizeof *scales);
    scales += layout.group_bytes / sizeof(Half);
    inputs += Rows;
  }
  each<Rows, kPanelVectors>([&](int row, int v) { result[row][v] = totals[row][v]; });
}

}  // namespace tokenmill::TOKENMILL_ISA
