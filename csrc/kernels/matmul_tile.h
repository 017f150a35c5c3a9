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
INLINE void multiply_slice(const W& decoder, const std::byte* slice, U32* saved,
                           const typename W::Input* codes, U32 (&sums)[Rows][kPanelVectors]) {
  UNROLL
  for (int step = 0; step < W::kDepth / W::kPerStep; ++step) {
    U32 weights[kPanelVectors];
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v, ++saved) {
      weights[v] = From == Operands::kSaved ? *saved : decoder.load(slice, step, v);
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
INLINE void add_group(const Layout<W>& layout, const std::byte* scales, const Half* factors,
                      const InputGroup* inputs, const U32 (&sums)[Rows][kPanelVectors],
                      F32 (*totals)[kPanelVectors]) {
  UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const F32 scale = layout.load_scales(scales, factors, v);
    const F32 offset = Offsets ? layout.load_scales(scales, factors, kPanelVectors + v) : F32{};
    UNROLL
    for (int row = 0; row < Rows; ++row) {
      F32 total = totals[row][v];
      if constexpr (Offsets) total = fma(offset, splat(inputs[row].sum), total);
      if constexpr (W::kInteger) {
        totals[row][v] = fma(to_float(W::finish(sums[row][v])), scale * inputs[row].scale, total);
      } else {
        totals[row][v] = fma(F32(sums[row][v]), scale, total);
      }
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
  const std::byte* scales = layout.scales(panel, 0);
  int group = 0;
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
            layout.decoder, slice, saved, codes);
      } else {
        multiply_slice<W, Rows, From>(layout.decoder, slice, saved, codes, sums);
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
    const Half* factors = layout.factors(panel, group++);
    if constexpr (!W::kScaled) {
      each<Rows, kPanelVectors>([&](int row, int v) { totals[row][v] = F32(sums[row][v]); });
    } else if (W::kInteger && layout.has_offsets) {
      add_group<W, Rows, true>(layout, scales, factors, inputs, sums, totals);
    } else {
      add_group<W, Rows, false>(layout, scales, factors, inputs, sums, totals);
    }
    // As much as one group's scales and offsets, a few groups ahead.
    if constexpr (W::kScaled) prefetch(scales + 512, 2 * kPanelWidth * sizeof(Half));
    if constexpr (W::kCoded && W::kInteger) prefetch(factors + 128, 2 * kPanelWidth * sizeof(Half));
    scales += layout.group_bytes;
    inputs += Rows;
  }
  each<Rows, kPanelVectors>([&](int row, int v) { result[row][v] = totals[row][v]; });
}

}  // namespace tokenmill::TOKENMILL_ISA
