// The vector type that kernels are written over. TOKENMILL_ISA names the instruction set.
//
// Everything compiled for one set lives in that set's namespace, so the linker can never hand one
// set's copy of an inline function to a CPU that lacks it. Kernels avoid templates of the standard
// library on shared types for the same reason.
#pragma once

#include <cstring>
#include <utility>

#define TOKENMILL_STRING_(text) #text
#define TOKENMILL_STRING(text) TOKENMILL_STRING_(text)
#include TOKENMILL_STRING(TOKENMILL_ISA.h)

#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define INLINE inline __attribute__((always_inline))
// A hot loop with the registers to itself, and everything that it calls inlined.
#define KERNEL __attribute__((noinline, flatten))

namespace tokenmill::TOKENMILL_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.442695041f;

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
constexpr T ceil_div(T a, int b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, int b) {
  return ceil_div(a, b) * b;
}

// Calls `f.operator()<n>()`, for n from 1 to Most.
template <int Most, class F>
INLINE void with_constant(int n, const F& f) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, f);
  }
  f.template operator()<Most>();
}

// Visits a block of registers, unrolled.
template <int Rows, int Columns, class Visit>
INLINE void each(const Visit& visit) {
  UNROLL
  for (int i = 0; i < Rows * Columns; ++i) visit(i / Columns, i % Columns);
}

template <class V = F32>
INLINE V load(const void* source) {
  V vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class V>
INLINE void store(void* target, V vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// Asks for the cache lines of a range. `Locality` is 3 for the first level, and 2 for the second.
// GCC drops the call of a function that only prefetches, so such a function must be INLINE.
template <int Locality = 3>
INLINE void prefetch(const void* first, size_t bytes) {
  UNROLL
  for (size_t line = 0; line < bytes; line += 64) {
    __builtin_prefetch(static_cast<const std::byte*>(first) + line, 0, Locality);
  }
}

// Lanes from `count` on are zero, or are left alone in memory.
INLINE F32 load_first(const float* source, int count) {
  if (count >= kLanes) return load(source);
  F32 vector = {};
  for (int lane = 0; lane < count; ++lane) vector[lane] = source[lane];
  return vector;
}

INLINE void store_first(float* target, F32 vector, int count) {
  if (count >= kLanes) return store(target, vector);
  for (int lane = 0; lane < count; ++lane) target[lane] = vector[lane];
}

INLINE F32 splat(float x) { return x - F32{}; }
INLINE U32 splat_bits(uint32_t x) { return x + U32{}; }
INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
INLINE F32 abs(F32 x) { return F32(U32(x) & 0x7FFFFFFF); }

INLINE F32 sqrt(F32 x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// sums[row][v] += scalar(row) * vector(v), where `scalar` fills a vector, and `multiply_add(sum, a,
// b)` is symmetric in its factors. The shorter side is held in registers.
template <class V, int Rows, int Vectors, class Scalar, class Vector, class MultiplyAdd>
INLINE void add_outer_product(V (&sums)[Rows][Vectors], const Scalar& scalar, const Vector& vector,
                              const MultiplyAdd& multiply_add) {
  constexpr bool kHoldRows = Rows < Vectors;
  constexpr int kHeld = min(Rows, Vectors), kPassing = max(Rows, Vectors);
  V held[kHeld];
  UNROLL
  for (int i = 0; i < kHeld; ++i) held[i] = kHoldRows ? scalar(i) : vector(i);
  UNROLL
  for (int j = 0; j < kPassing; ++j) {
    const V passing = kHoldRows ? vector(j) : scalar(j);
    UNROLL
    for (int i = 0; i < kHeld; ++i) {
      V& sum = kHoldRows ? sums[i][j] : sums[j][i];
      sum = multiply_add(sum, held[i], passing);
    }
  }
}

// The same for floats, where `scalar` gives one.
template <int Rows, int Vectors, class Scalar, class Vector>
INLINE void add_outer_product(F32 (&sums)[Rows][Vectors], const Scalar& scalar,
                              const Vector& vector) {
  add_outer_product(
      sums, [&](int row) { return splat(scalar(row)); }, vector,
      [](F32 sum, F32 a, F32 b) { return fma(a, b, sum); });
}

// A NaN becomes `low`.
INLINE F32 clamp(F32 x, float low, float high) { return min(max(x, splat(low)), splat(high)); }

INLINE F32 clamp_to_half(F32 x) { return clamp(x, -65504, 65504); }

INLINE I32 lane_indices() {
  I32 indices = {};
  UNROLL
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// Lane `i` of the result is lane `Pick(i)` of `a` followed by `b`.
template <auto Pick, class V>
INLINE V shuffle(V a, V b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick(Lane)...);
#else
    return __builtin_shuffle(a, b, I32{Pick(Lane)...});
#endif
  }(std::make_integer_sequence<int, kLanes>());
}

template <int Distance>
constexpr int partner(int lane) {
  return lane ^ Distance;
}

// Combines the lanes whose indices agree modulo Keep; each lane ends up with its class's result.
template <int Keep = 1, int Distance = kLanes / 2, class V, class Combine>
INLINE V fold(V x, const Combine& combine) {
  if constexpr (Distance < Keep) {
    return x;
  } else {
    return fold<Keep, Distance / 2>(combine(x, shuffle<partner<Distance>>(x, x)), combine);
  }
}

template <class V>
INLINE auto sum_of(V x) {
  return fold(x, [](V a, V b) { return a + b; })[0];
}

INLINE float max_of(F32 x) {
  return fold(x, [](F32 a, F32 b) { return max(a, b); })[0];
}

template <int Distance, bool Upper>
constexpr int exchanged(int lane) {
  return (lane & Distance ? kLanes + lane - Distance : lane) + (Upper ? Distance : 0);
}

template <int Distance = kLanes / 2>
INLINE void transpose(F32 (&rows)[kLanes]) {
  UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (row & Distance) continue;
    const F32 a = rows[row], b = rows[row + Distance];
    rows[row] = shuffle<exchanged<Distance, false>>(a, b);
    rows[row + Distance] = shuffle<exchanged<Distance, true>>(a, b);
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(rows);
}

constexpr int with_bits_reversed(int lane) {
  int reversed = 0;
  for (int bit = 1; bit < kLanes; bit *= 2) reversed = 2 * reversed + !!(lane & bit);
  return reversed;
}

// Folds 1 to kLanes rows, which it overwrites. Lane `i` gets the bits of `fold(rows[i])[0]`, in a
// fraction of the instructions. Lanes from `count` on repeat some of those.
template <int Distance = kLanes / 2, class V, class Combine>
INLINE V fold_each(V* rows, int count, const Combine& combine) {
  const int pairs = ceil_div(count, 2);
  UNROLL
  for (int i = 0; i < Distance; ++i) {
    if (i >= pairs) break;
    const V a = rows[2 * i], b = rows[min(2 * i + 1, count - 1)];
    rows[i] = combine(shuffle<exchanged<Distance, false>>(a, b),
                      shuffle<exchanged<Distance, true>>(a, b));
  }
  if constexpr (Distance > 1) return fold_each<Distance / 2>(rows, pairs, combine);
  return shuffle<with_bits_reversed>(rows[0], rows[0]);
}

template <class V>
INLINE V sum_of_each(V* rows, int count) {
  return fold_each(rows, count, [](V a, V b) { return a + b; });
}

INLINE F32 max_of_each(F32* rows, int count) {
  return fold_each(rows, count, [](F32 a, F32 b) { return max(a, b); });
}

// Within 2e-7 of 2^x, for x up to 126. Below -80 it is 0, so that no product becomes subnormal.
INLINE F32 exp2(F32 x) {
  const F32 bounded = max(x, splat(-81));
  const I32 whole = round_to_int(bounded);
  const F32 fraction = bounded - to_float(whole);
  constexpr float kSeries[] = {1.5403530e-4f,
                               1.3333558e-3f,
                               9.6181291e-3f,
                               5.5504109e-2f,
                               2.4022651e-1f,
                               6.9314718e-1f,
                               1};  // ln(2)^n / n!
  F32 power = splat(kSeries[0]);
  UNROLL
  for (int n = 1; n < 7; ++n) power = fma(power, fraction, splat(kSeries[n]));
  return F32((U32(power) + (U32(whole) << 23)) & U32(bounded > -80));
}

}  // namespace tokenmill::TOKENMILL_ISA
