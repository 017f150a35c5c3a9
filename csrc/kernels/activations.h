// Brings the input of a matmul into the form and the order in which the kernel reads it.
#pragma once

#include "layout.h"

namespace tokenmill::TOKENMILL_ISA {

// One group of one row. Its values are `scale * code`.
struct InputGroup {
  float scale;
  float sum;       // Of its values, for the weights' offsets.
  uint32_t start;  // The first value of a dot product, which cancels the weights' kZero.
};

// Some consecutive rows, interleaved: codes are [slice][row][kDepth], and groups [group][row].
template <class W>
struct InputTile {
  typename W::Input* codes;
  InputGroup* groups;
  int first_row, rows;
};

// All rows, as tiles of nearly equal size.
template <class W>
struct Inputs {
  static size_t code_bytes(const Layout<W>& layout, size_t rows) {
    return rows * layout.inputs * sizeof(typename W::Input);
  }

  static size_t bytes(const Layout<W>& layout, size_t rows) {
    return code_bytes(layout, rows) + rows * layout.groups * sizeof(InputGroup);
  }

  Inputs(std::byte* memory, const Layout<W>& layout, int rows)
      : tiles(ceil_div(rows, kTileRows)),
        size(rows / tiles),
        larger(rows % tiles),
        inputs(layout.inputs),
        groups(layout.groups),
        codes(reinterpret_cast<typename W::Input*>(memory)),
        group_data(reinterpret_cast<InputGroup*>(memory + code_bytes(layout, rows))) {}

  InputTile<W> operator[](int tile) const {
    const int first = tile * size + min(tile, larger);
    return {codes + first * inputs, group_data + first * groups, first, size + (tile < larger)};
  }

  int tiles, size, larger;  // The first `larger` tiles have a row more than `size`.
  size_t inputs, groups;
  typename W::Input* codes;
  InputGroup* group_data;
};

// Writes inputs k to k + kLanes of a row whose first slice is at `row`.
template <class W>
INLINE void store_inputs(typename W::Input* row, int tile_rows, int k,
                         const typename W::Input* values) {
  constexpr int kPiece = min(kLanes, W::kDepth);
  UNROLL
  for (int i = 0; i < kLanes; i += kPiece) {
    const size_t input = k + i, offset = input / W::kDepth * tile_rows * W::kDepth;
    std::memcpy(row + offset + input % W::kDepth, values + i, kPiece * sizeof *values);
  }
}

// The finest scales that the format allows for up to kLanes groups, one in each lane.
// `scan(i, visit)` calls `visit(first input, values)` for each vector of group `i`.
template <class W, class Scan>
INLINE F32 choose_scales(int count, const Scan& scan) {
  constexpr bool kBounded = std::is_same_v<W, BoundedBytes>;
  const auto with_neighbour = [](F32 x) { return x + shuffle<partner<1>>(x, x); };
  F32 largest[kLanes], squares[kLanes];
  for (int i = 0; i < count; ++i) {
    F32 highest = splat(1e-28f), sum = {};
    scan(i, [&](int, F32 values) {
      highest = max(abs(values), highest);
      if constexpr (kBounded) highest = max(abs(with_neighbour(values)), highest);
      sum = fma(values, values, sum);
    });
    if constexpr (kBounded) sum = with_neighbour(fold<4>(sum, [](F32 a, F32 b) { return a + b; }));
    largest[i] = highest;
    squares[i] = sum;
  }
  const F32 scales = max_of_each(largest, count) * (1 / W::kLargestInput);
  if constexpr (kBounded) {
    return max(sqrt(max_of_each(squares, count)) * (1 / W::kInputNorm), scales);
  } else if constexpr (W::kPerStep == 2) {
    return max(sqrt(sum_of_each(squares, count)) * (1 / W::kLargestNorm), scales);
  }
  return scales;
}

// Rounds up to kLanes groups of one row of a tile.
template <class W, class Scan>
INLINE void quantize_groups(int count, const Scan& scan, typename W::Input* row, int tile_rows,
                            InputGroup* groups) {
  // Of every four inputs, the first two are then summed in a lane's low half, the others in its
  // high half.
  constexpr bool kHalves = W::kPerStep == 4 && kByteDot == ByteDot::kHalves;
  const F32 scales = choose_scales<W>(count, scan);
  float inverses[kLanes];
  store(inverses, 1 / scales);
  U32 sums[kLanes], high_sums[kLanes];
  for (int i = 0; i < count; ++i) {
    U32 sum = {};
    scan(i, [&, inverse = inverses[i]](int k, F32 values) {
      const I32 codes = round_to_int(values * inverse);
      typename W::Input narrow[kLanes];
      store_narrow(narrow, codes);
      store_inputs<W>(row, tile_rows, k, narrow);
      sum += U32(codes);
    });
    sums[i] = sum;
    high_sums[i] = sum & U32((lane_indices() & 2) != 0);
  }
  const U32 totals = sum_of_each(sums, count);
  U32 starts = totals * -W::kZero;
  if constexpr (kHalves) {
    const U32 high = sum_of_each(high_sums, count) * -W::kZero;
    starts = ((starts - high) & 0xFFFF) | high << 16;
  }
  const F32 values = scales * to_float(I32(totals));
  for (int i = 0; i < count; ++i) groups[i * tile_rows] = {scales[i], values[i], starts[i]};
}

// Into how many parts to cut each of `blocks` blocks of rows, to prepare `rows` rows in all.
inline int count_parts(const Pool& pool, int blocks, size_t rows, int inputs) {
  const size_t most = rows * inputs / Pool::kLeastNumbers;
  return most < 4 ? 1 : ceil_div(pool.chunks_for_balance(most), blocks);  // Fewer save no time.
}

// Prepares one of `parts` stretches of a tile's inputs, which end where groups do. Row `i` is row
// `sources[i]` of `x`, or without `sources` row `i`. `spare` has room for one.
template <class W>
KERNEL void prepare_tile(const Matrix& matrix, const Layout<W>& layout, Rows x,
                         const int32_t* sources, InputTile<W> tile, int part, int parts,
                         float* spare) {
  const int size = W::kFixedGroup ? W::kFixedGroup : layout.group, inputs = layout.inputs;
  const int unit = W::kInteger ? size : kInputAlignment;
  const int64_t units = ceil_div(inputs, unit);
  const int first = units * part / parts * unit;
  const int last = min<int>(units * (part + 1) / parts * unit, inputs);
  const float* input_scales = matrix.input_scales;
  for (int row = 0; row < tile.rows; ++row) {
    const float* source = x.row(sources ? sources[tile.first_row + row] : tile.first_row + row);
    if (matrix.input_order) {
      for (int k = first; k < min(last, x.width); ++k) spare[k] = source[matrix.input_order[k]];
      source = spare;
    }
    const auto whole = [&](int k) {
      // Usually the next row. A prompt's rows outgrow the second-level cache.
      __builtin_prefetch(source + k + x.stride, 0, 2);
      return load(source + k) * load(input_scales + k);
    };
    const auto padded = [&](int k) {
      return k < x.width ? load_first(source + k, x.width - k) * load(input_scales + k) : F32{};
    };
    typename W::Input* codes = tile.codes + row * W::kDepth;
    if constexpr (W::kInteger) {
      for (int start = first; start < last; start += kLanes * size) {
        const auto scan = [&](int i, const auto& visit) {
          const int begin = start + i * size;
          const int end = W::kFixedGroup ? begin + size : min(begin + size, inputs);
          if (end <= x.width) {
            for (int k = begin; k < end; k += kLanes) visit(k, whole(k));
          } else {
            for (int k = begin; k < end; k += kLanes) visit(k, padded(k));
          }
        };
        quantize_groups<W>(min(ceil_div(last - start, size), kLanes), scan, codes, tile.rows,
                           tile.groups + start / size * tile.rows + row);
      }
    } else {
      for (int k = first; k < last; k += kLanes) {
        float values[kLanes];
        store(values, padded(k));
        store_inputs<W>(codes, tile.rows, k, values);
      }
    }
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
