// AVX2 with FMA and F16C. portable.h says what each name means. avxvnni.h shares all but the
// dot products.
#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;
constexpr int kTileRows = 6;
constexpr int kAccumulators = 12;

enum class ByteDot { kUnsigned, kSigned, kHalves };

using F32 = float __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(32)));
using U32 = uint32_t __attribute__((vector_size(32)));

inline F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
inline F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
inline F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
inline bool any(I32 mask) { return _mm256_movemask_ps(__m256(mask)); }
inline I32 round_to_int(F32 x) { return I32(_mm256_cvtps_epi32(x)); }

inline U32 load_u16(const void* source) {
  return U32(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}

inline __m128i to_words(I32 x) {
  const __m256i wide = __m256i(x);
  return _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

inline void store_narrow(int16_t* target, I32 x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), to_words(x));
}

inline void store_narrow(int8_t* target, I32 x) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(target), _mm_packs_epi16(to_words(x), to_words(x)));
}

inline U32 load_widened(const int8_t* source) {
  return U32(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
}

inline I32 load_bytes(const void* source) {
  return I32(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(source))));
}

inline U32 load_table(const void* source) {
  return U32(_mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}

inline U32 look_up(U32 table, U32 indices) {
  return U32(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

inline F32 load_half(const void* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source)));
}

inline void store_half(void* target, F32 x) {
  _mm_storeu_si128(static_cast<__m128i*>(target), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Integer addition is associative, so a compiler would regroup a long sum and run out of registers.
inline U32 pinned(U32 sum) {
  asm("" : "+x"(sum));
  return sum;
}

#ifndef TOKENMILL_VNNI
constexpr ByteDot kByteDot = ByteDot::kHalves;

inline U32 dot_words(U32 sum, U32 w, U32 x) {
  return pinned(sum + U32(_mm256_madd_epi16(__m256i(w), __m256i(x))));
}

inline U32 dot_bytes(U32 sum, U32 w, U32 x) {
  return pinned(U32(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(w), __m256i(x)))));
}

inline I32 finish_bytes(U32 sum) {
  return I32(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
}
#endif

}  // namespace tokenmill::TOKENMILL_ISA
