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

template <class W>
INLINE uint32_t cancel_zero(U32 code_sums) {
  if constexpr (W::kPerStep == 4 && kByteDot == ByteDot::kHalves) {
    // Of every four inputs, the first two are summed in the low half, the others in the high half.
    const U32 sums = fold<4>(code_sums, [](U32 a, U32 b) { return a + b; }) * -W::kZero;
    return ((sums[0] + sums[1]) & 0xFFFF) | (sums[2] + sums[3]) << 16;
  }
  return sum_of(code_sums) * -W::kZero;
}

// The finest scale that the format allows for inputs `begin` to `end`.
template <class W, class Read>
INLINE float choose_scale(int begin, int end, const Read& read) {
  constexpr bool kBounded = std::is_same_v<W, BoundedBytes>;
  const auto with_neighbour = [](F32 x) { return x + shuffle<partner<1>>(x, x); };
  F32 largest = splat(1e-28f), squares = {};
  for (int k = begin; k < end; k += kLanes) {
    const F32 values = read(k);
    largest = max(abs(values), largest);
    if constexpr (kBounded) largest = max(abs(with_neighbour(values)), largest);
    squares = fma(values, values, squares);
  }
  const float scale = max_of(largest) * (1 / W::kLargestInput);
  if constexpr (kBounded) {
    const F32 halves = with_neighbour(fold<4>(squares, [](F32 a, F32 b) { return a + b; }));
    return max(__builtin_sqrtf(max(halves[0], halves[2])) * (1 / W::kInputNorm), scale);
  } else if constexpr (W::kPerStep == 2) {
    return max(__builtin_sqrtf(sum_of(squares)) * (1 / W::kLargestNorm), scale);
  }
  return scale;
}

// `read(k)` gives the inputs from k on.
template <class W, class Read>
INLINE InputGroup quantize_group(const Read& read, int begin, int end, typename W::Input* row,
                                 int tile_rows) {
  const float scale = choose_scale<W>(begin, end, read);
  const float inverse = 1 / scale;
  U32 sums = {};
  for (int k = begin; k < end; k += kLanes) {
    const I32 codes = round_to_int(read(k) * inverse);
    typename W::Input narrow[kLanes];
    store_narrow(narrow, codes);
    store_inputs<W>(row, tile_rows, k, narrow);
    sums += U32(codes);
  }
  return {scale, scale * int32_t(sum_of(sums)), cancel_zero<W>(sums)};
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
    const auto whole = [&](int k) { return load(source + k) * load(input_scales + k); };
    const auto padded = [&](int k) {
      return k < x.width ? load_first(source + k, x.width - k) * load(input_scales + k) : F32{};
    };
    typename W::Input* codes = tile.codes + row * W::kDepth;
    if constexpr (W::kInteger) {
      InputGroup* group = tile.groups + first / size * tile.rows + row;
      for (int begin = first; begin < last; begin += size, group += tile.rows) {
        const int end = W::kFixedGroup ? begin + size : min(begin + size, inputs);
        *group = end <= x.width ? quantize_group<W>(whole, begin, end, codes, tile.rows)
                                : quantize_group<W>(padded, begin, end, codes, tile.rows);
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
