// AVX-512 F, BW, DQ, VL and VNNI. portable.h says what each name means.
#pragma once

#include <immintrin.h>

#include "kernels.h"

namespace tokenmill::avx512 {

constexpr int kLanes = 16;
constexpr int kPanelVectors = 2;
constexpr int kTileRows = 8;
constexpr int kAccumulators = 24;

enum class ByteDot { kUnsigned, kSigned, kHalves };
constexpr ByteDot kByteDot = ByteDot::kUnsigned;

using F32 = float __attribute__((vector_size(64)));
using I32 = int32_t __attribute__((vector_size(64)));
using U32 = uint32_t __attribute__((vector_size(64)));

inline F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
inline F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
inline F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
inline bool any(I32 mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }
inline I32 round_to_int(F32 x) { return I32(_mm512_cvtps_epi32(x)); }

inline U32 load_u16(const void* source) {
  return U32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(source))));
}

inline void store_narrow(int16_t* target, I32 x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), _mm512_cvtepi32_epi16(__m512i(x)));
}

inline void store_narrow(int8_t* target, I32 x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), _mm512_cvtepi32_epi8(__m512i(x)));
}

inline U32 load_widened(const int8_t* source) {
  return U32(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(source))));
}

inline I32 load_bytes(const void* source) {
  return I32(_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}

inline U32 load_table(const void* source) {
  return U32(_mm512_broadcast_i32x4(_mm_loadu_si128(static_cast<const __m128i*>(source))));
}

inline U32 look_up(U32 table, U32 indices) {
  return U32(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

inline F32 load_half(const void* source) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(source)));
}

inline void store_half(void* target, F32 x) {
  _mm256_storeu_si256(static_cast<__m256i*>(target), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline U32 dot_words(U32 sum, U32 w, U32 x) {
  return U32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}

inline U32 dot_bytes(U32 sum, U32 w, U32 x) {
  return U32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}

inline I32 finish_bytes(U32 sum) { return I32(sum); }

}  // namespace tokenmill::avx512
