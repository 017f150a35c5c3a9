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

#ifndef vreinterpret_u16_u8
#define vreinterpret_u16_u8 simde_vreinterpret_u16_u8
#endif

#ifndef vreinterpret_u8_f16
#define vreinterpret_u8_f16(x) simde_vreinterpret_u8_u16(simde_vreinterpret_u16_f16(x))
#endif
