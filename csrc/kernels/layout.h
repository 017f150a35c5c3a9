// Where the parts of a packed matrix are.
#pragma once

#include "formats.h"

namespace tokenmill::TOKENMILL_ISA {

INLINE int count_panels(const Matrix& matrix) {
  return ceil_div(ceil_div(matrix.outputs, kLanes) << matrix.gated, kPanelVectors);
}

// Slices are dealt in turn into a few planes, so that reading one panel runs as many hardware
// prefetch streams. Many CPUs draw far more bandwidth from several streams than from one.
//
// Memory has the planes; then for each panel its blocks' factors, if any, and its groups' scales,
// each followed by any offsets; then a float32 power of two for each output, which keeps its scales
// within the range of a float16.
template <class W>
struct Layout {
  static constexpr size_t kSliceBytes = W::kDepth * kPanelWidth * W::kBits / 8;

  explicit Layout(const Matrix& matrix)
      : decoder(decoder_of<W>(matrix)),
        data(matrix.data),
        inputs(round_up(matrix.inputs, kInputAlignment)),
        panels(count_panels(matrix)),
        slices(inputs / W::kDepth),
        group(W::kScaled ? matrix.group : inputs),
        groups(ceil_div(inputs, group)),
        has_offsets(matrix.has_offsets),
        scaling(matrix.scaling),
        plane_mask(matrix.planes - 1),
        plane_shift(__builtin_ctz(matrix.planes)) {
    // The extra lines spread the planes evenly over the sets of the first-level cache.
    const size_t least = ceil_div(size_t(panels) * slices, kMostPlanes) * kSliceBytes;
    scales_offset = kMostPlanes * round_up(least, 4096) + 4096;
    plane_bytes = scales_offset >> plane_shift;
    const size_t scale_bytes = has(Scaling::kFloats) ? 4 : has(Scaling::kHalves) ? 2 : 1;
    group_bytes = W::kScaled ? kPanelWidth * scale_bytes << has_offsets : 0;
    if (has(Scaling::kMultiples)) {
      block_shift = __builtin_ctz(matrix.block) - __builtin_ctz(group);
      factor_bytes = ceil_div(inputs, matrix.block) * group_bytes * sizeof(Half);
    }
    panel_bytes = factor_bytes + groups * group_bytes;
    units_offset = round_up(scales_offset + panel_bytes * panels, 64);
  }

  size_t bytes() const { return units_offset + sizeof(float) * panels * kPanelWidth; }

  // `index` is `panel * slices + slice`.
  INLINE std::byte* slice(size_t index) const {
    return data + (index & plane_mask) * plane_bytes + (index >> plane_shift) * kSliceBytes;
  }

  // From a slice to the one that is kMostPlanes later, which lies in the same plane.
  size_t lookahead() const { return kMostPlanes * kSliceBytes >> plane_shift; }

  INLINE bool has(Scaling kind) const {
    return kind == (!W::kCoded ? Scaling::kHalves : W::kInteger ? scaling : Scaling::kFloats);
  }

  // Those of the block that holds this group.
  INLINE Half* factors(size_t panel, int group_index) const {
    Half* first = reinterpret_cast<Half*>(data + scales_offset + panel * panel_bytes);
    return first + (group_index >> block_shift) * group_bytes;
  }

  INLINE std::byte* scales(size_t panel, int group_index) const {
    return data + scales_offset + panel * panel_bytes + factor_bytes + group_index * group_bytes;
  }

  // One vector of a group's scales. Its offsets come kPanelVectors later.
  INLINE F32 load_scales(const std::byte* scales, const Half* factors, int vector) const {
    if (has(Scaling::kHalves)) return load_half(scales + vector * kLanes * sizeof(Half));
    if (!W::kInteger) return load(scales + vector * sizeof(F32));
    const I32 bytes = load_bytes(scales + vector * kLanes);
    if (has(Scaling::kPowers)) return F32(U32(bytes + 127) << 23);
    return to_float(bytes) * load_half(factors + vector * kLanes);
  }

  INLINE float* units(size_t panel) const {
    return reinterpret_cast<float*>(data + units_offset) + panel * kPanelWidth;
  }

  W decoder;
  std::byte* data;
  int inputs, panels, slices, group, groups;
  bool has_offsets;
  Scaling scaling;
  size_t plane_mask, plane_shift, plane_bytes, scales_offset, units_offset;
  size_t group_bytes, panel_bytes, factor_bytes = 0, block_shift = 0;
};

inline size_t packed_bytes(const Matrix& matrix) {
  return with_format(matrix.format, [&]<class W>() { return Layout<W>(matrix).bytes(); });
}

}  // namespace tokenmill::TOKENMILL_ISA
