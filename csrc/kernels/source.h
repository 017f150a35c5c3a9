// Reads weights as a checkpoint stores them: row by row, in one of the float formats.
#pragma once

#include "layout.h"

namespace tokenmill::TOKENMILL_ISA {

template <Format Type>
struct Items {
  static constexpr size_t kBytes = Type == Format::kFloat32 ? 4 : 2;

  static INLINE F32 read(const std::byte* items) {
    if constexpr (Type == Format::kFloat32) return load(items);
    return Type == Format::kFloat16 ? load_half(items) : F32(load_u16(items) << 16);
  }

  // Lanes from `count` on are zero.
  static INLINE F32 read_first(const std::byte* items, int count) {
    if (count >= kLanes) return read(items);
    std::byte edge[kLanes * kBytes] = {};
    std::memcpy(edge, items, count * kBytes);
    return read(edge);
  }
};

// Calls `f.operator()<Items<format>>()`.
template <class F>
INLINE void with_items(Format format, const F& f) {
  if (format == Format::kFloat32) return f.template operator()<Items<Format::kFloat32>>();
  if (format == Format::kFloat16) return f.template operator()<Items<Format::kFloat16>>();
  f.template operator()<Items<Format::kBFloat16>>();
}

// columns[k] = input k of the kLanes rows from `first`. What lies past the source is zero.
template <class Item>
KERNEL void gather_columns(const std::byte* data, int rows, int inputs, int first, F32* columns) {
  const size_t row_bytes = inputs * Item::kBytes;
  const int whole = first + kLanes <= rows ? inputs / kLanes * kLanes : 0;
  data += first * row_bytes;
  const auto emit = [&](int k, const auto& read) {
    F32 square[kLanes];
    UNROLL
    for (int row = 0; row < kLanes; ++row)
      square[row] = read(row, row * row_bytes + k * Item::kBytes);
    transpose(square);
    UNROLL
    for (int lane = 0; lane < kLanes; ++lane) columns[k + lane] = square[lane];
  };
  for (int k = 0; k < whole; k += kLanes) {
    emit(k, [&](int, size_t offset) { return Item::read(data + offset); });
  }
  for (int k = whole; k < round_up(inputs, kInputAlignment); k += kLanes) {
    emit(k, [&](int row, size_t offset) {
      return first + row < rows && k < inputs ? Item::read_first(data + offset, inputs - k) : F32{};
    });
  }
}

// Adds each weight's share of its row's sum of squares to that input's column of `shares`. Each row
// of `shares` takes a fixed part of the source, so the sums do not depend on the threads.
inline void add_input_shares(Pool& pool, const FloatSource& source, Rows shares) {
  const int inputs = shares.width;
  with_items(source.format, [&]<class Item>() {
    pool.run(shares.count, [&](int part, int) {
      float* sums = shares.data + part * shares.stride;
      const size_t rows = source.rows, end = rows * (part + 1) / shares.count;
      for (size_t row = rows * part / shares.count; row < end; ++row) {
        const auto square = [&](int k) {
          const F32 x =
              Item::read_first(source.data + (row * inputs + k) * Item::kBytes, inputs - k);
          return x * x;
        };
        F32 squares = {};
        for (int k = 0; k < inputs; k += kLanes) squares += square(k);
        const float total = sum_of(squares);
        if (!(total > 1e-30f && total < kInfinity)) continue;
        const F32 inverse = splat(1 / total);
        for (int k = 0; k < inputs; k += kLanes)
          store(sums + k, fma(square(k), inverse, load(sums + k)));
      }
    });
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
