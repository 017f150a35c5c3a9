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
// Memory has the planes; then [panel][group] the float16 scales, each followed by any offsets; then
// a float32 power of two for each output, which keeps its scales within the range of a float16.
template <class W>
struct Layout {
  static constexpr size_t kSliceBytes = W::kDepth * kPanelWidth * W::kBits / 8;

  explicit Layout(const Matrix& matrix)
      : data(matrix.data),
        inputs(round_up(matrix.inputs, kInputAlignment)),
        panels(count_panels(matrix)),
        slices(inputs / W::kDepth),
        group(W::kInteger ? matrix.group : inputs),
        groups(ceil_div(inputs, group)),
        has_offsets(matrix.has_offsets),
        plane_mask(matrix.planes - 1),
        plane_shift(__builtin_ctz(matrix.planes)) {
    // The extra lines spread the planes evenly over the sets of the first-level cache.
    const size_t least = ceil_div(size_t(panels) * slices, kMostPlanes) * kSliceBytes;
    scales_offset = kMostPlanes * round_up(least, 4096) + 4096;
    plane_bytes = scales_offset >> plane_shift;
    group_bytes = W::kInteger ? kPanelWidth * sizeof(Half) << has_offsets : 0;
    units_offset = round_up(scales_offset + group_bytes * groups * panels, 64);
  }

  size_t bytes() const { return units_offset + sizeof(float) * panels * kPanelWidth; }

  // `index` is `panel * slices + slice`.
  INLINE std::byte* slice(size_t index) const {
    return data + (index & plane_mask) * plane_bytes + (index >> plane_shift) * kSliceBytes;
  }

  // From a slice to the one that is kMostPlanes later, which lies in the same plane.
  size_t lookahead() const { return kMostPlanes * kSliceBytes >> plane_shift; }

  INLINE Half* scales(size_t panel, int group_index) const {
    const size_t offset = scales_offset + (panel * groups + group_index) * group_bytes;
    return reinterpret_cast<Half*>(data + offset);
  }

  INLINE float* units(size_t panel) const {
    return reinterpret_cast<float*>(data + units_offset) + panel * kPanelWidth;
  }

  std::byte* data;
  int inputs, panels, slices, group, groups;
  bool has_offsets;
  size_t plane_mask, plane_shift, plane_bytes, scales_offset, group_bytes, units_offset;
};

inline size_t packed_bytes(const Matrix& matrix) {
  return with_format(matrix.format, [&]<class W>() { return Layout<W>(matrix).bytes(); });
}

}  // namespace tokenmill::TOKENMILL_ISA
