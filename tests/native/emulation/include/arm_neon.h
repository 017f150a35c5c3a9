// NEON on an AVX2 machine.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon.h>

// What SIMDe 0.7 lacks.
#ifndef vcvtnq_s32_f32
inline int32x4_t vcvtnq_s32_f32(float32x4_t x) {
  // Arm saturates and makes a NaN zero, where x86 gives the lowest integer.
  const __m128 number = _mm_and_ps(__m128(x), _mm_cmpord_ps(__m128(x), __m128(x)));
  const __m128 too_large = _mm_cmpge_ps(number, _mm_set1_ps(0x1p31f));
  return int32x4_t(_mm_cvtps_epi32(number) ^ __m128i(too_large));
}
#endif

#ifndef vmmlaq_s32
inline int32x4_t vmmlaq_s32(int32x4_t sum, int8x16_t a, int8x16_t b) {
  const auto dot = [&](int i, int j) {
    const auto row = [](int8x16_t x, int index) {
      return _mm_cvtepi8_epi16(index ? _mm_srli_si128(__m128i(x), 8) : __m128i(x));
    };
    return _mm_madd_epi16(row(a, i), row(b, j));
  };
  const __m128i first = _mm_hadd_epi32(dot(0, 0), dot(0, 1));
  const __m128i second = _mm_hadd_epi32(dot(1, 0), dot(1, 1));
  return int32x4_t(_mm_add_epi32(__m128i(sum), _mm_hadd_epi32(first, second)));
}
#endif

#ifndef vreinterpret_u16_u8
#define vreinterpret_u16_u8 simde_vreinterpret_u16_u8
#endif

#ifndef vreinterpret_u8_f16
#define vreinterpret_u8_f16(x) simde_vreinterpret_u8_u16(simde_vreinterpret_u16_f16(x))
#endif
