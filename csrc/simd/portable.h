// The vector primitives in plain C++, and their definition. Each instruction set has such a file.
#pragma once

#include <cstring>

#include "kernels.h"

namespace tokenmill::portable {

constexpr int kLanes = 4;
constexpr int kPanelVectors = 2;  // Vectors of outputs that a matmul computes at once.
constexpr int kTileRows = 4;      // Rows that it computes at once.
constexpr int kAccumulators = 8;  // Registers that attention may fill with sums.

// How `dot_bytes` reads weights: as unsigned bytes, as signed bytes, or as unsigned bytes of at
// most 6 bits that it sums in the two 16-bit halves of a lane.
enum class ByteDot { kUnsigned, kSigned, kHalves };
constexpr ByteDot kByteDot = ByteDot::kUnsigned;

using F32 = float __attribute__((vector_size(16)));
using I32 = int32_t __attribute__((vector_size(16)));
using U32 = uint32_t __attribute__((vector_size(16)));
using U16 = uint16_t __attribute__((vector_size(8)));

inline F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

// Both return `b` if `a` is NaN.
inline F32 max(F32 a, F32 b) { return a > b ? a : b; }
inline F32 min(F32 a, F32 b) { return a < b ? a : b; }

inline bool any(I32 mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// To the nearest integer, ties to even, for magnitudes below 2^22.
inline I32 round_to_int(F32 x) { return I32(U32(x + 0x1.8p23f) - 0x4B400000); }

// One 16-bit number from memory into each lane, and the low 16 or 8 bits of each lane to memory.
inline U32 load_u16(const void* source) {
  U16 narrow;
  std::memcpy(&narrow, source, sizeof narrow);
  return __builtin_convertvector(narrow, U32);
}

inline void store_narrow(int16_t* target, I32 x) {
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = x[lane];
}

inline void store_narrow(int8_t* target, I32 x) {
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = x[lane];
}

// Two signed bytes from memory into each lane, as 16-bit numbers.
inline U32 load_widened(const int8_t* source) {
  const U32 pair = load_u16(source);
  return (U32(I32(pair << 24) >> 24) & 0xFFFF) | U32(I32(pair << 16) >> 24) << 16;
}

// One signed byte from memory into each lane.
inline I32 load_bytes(const void* source) {
  const int8_t* bytes = static_cast<const int8_t*>(source);
  return I32{bytes[0], bytes[1], bytes[2], bytes[3]};
}

// Sixteen bytes from memory, for `look_up`.
inline U32 load_table(const void* source) {
  U32 table;
  std::memcpy(&table, source, sizeof table);
  return table;
}

// Replaces each byte, which is below 16, by that entry of the table. Inlining its loop into every
// tile would take long to compile.
__attribute__((noinline, const)) inline U32 look_up(U32 table, U32 indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes found = {};
  for (int i = 0; i < 16; ++i) found[i] = Bytes(table)[Bytes(indices)[i]];
  return U32(found);
}

inline F32 load_half(const void* source) {
  const U32 bits = load_u16(source), rest = (bits & 0x7FFF) << 13;
  const U32 magnitude = rest >= 0x0F800000 ? rest | 0x7F800000 : U32(F32(rest) * 0x1p112f);
  return F32(magnitude | (bits & 0x8000) << 16);
}

// For magnitudes up to 65504.
inline void store_half(void* target, F32 x) {
  // Adding a power of two that is 2^13 times larger leaves exactly the bits that a half keeps.
  const F32 magnitude = F32(U32(x) & 0x7FFFFFFF);
  const F32 pivot = max(F32(U32(x) & 0x7F800000), F32{} + 0x1p-14f) * 0x1p13f;
  const U32 rest = U32((magnitude + pivot - pivot) * 0x1p-112f) >> 13;
  const U16 narrow = __builtin_convertvector(rest | (U32(x) >> 16 & 0x8000), U16);
  std::memcpy(target, &narrow, sizeof narrow);
}

// Each lane adds the products of its two signed 16-bit numbers. Sums wrap.
inline U32 dot_words(U32 sum, U32 w, U32 x) {
  const I32 low = (I32(w << 16) >> 16) * (I32(x << 16) >> 16);
  return sum + U32(low) + U32((I32(w) >> 16) * (I32(x) >> 16));
}

// Each lane adds the products of its four weights and its four signed bytes. Sums wrap.
inline U32 dot_bytes(U32 sum, U32 w, U32 x) {
  const U32 even = U32(I32(x << 24) >> 24) & 0xFFFF, odd = U32(I32(x << 16) >> 24) & 0xFFFF;
  sum = dot_words(sum, w & 0x00FF00FF, even | U32(I32(x << 8) >> 24) << 16);
  return dot_words(sum, w >> 8 & 0x00FF00FF, odd | U32(I32(x) >> 24) << 16);
}

// A sum of `dot_bytes` as 32-bit integers.
inline I32 finish_bytes(U32 sum) { return I32(sum); }

}  // namespace tokenmill::portable
