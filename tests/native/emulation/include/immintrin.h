// AVX-512 and AVX-VNNI on an AVX2 machine.
// No include guard: SIMDe includes this name too, for the real header.
#include_next <immintrin.h>

#ifndef TOKENMILL_EMULATED_X86
#define TOKENMILL_EMULATED_X86
#ifndef SIMDE_ARM_NEON_H
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 lacks the conversions. Each is the real 256-bit instruction on both halves.
namespace emulated {

union Halves {
  __m512i whole;
  __m256i half[2];
};

inline __m512i join(__m256i low, __m256i high) { return Halves{.half = {low, high}}.whole; }
inline __m256 half(__m512 x, int index) { return __m256(Halves{__m512i(x)}.half[index]); }
inline __m128i half(__m256i x, int index) {
  return index ? _mm256_extracti128_si256(x, 1) : _mm256_castsi256_si128(x);
}

using Lanes = int32_t __attribute__((vector_size(64)));
using Words = int16_t __attribute__((vector_size(32)));
using Bytes = int8_t __attribute__((vector_size(16)));

inline __m512i cvtps_epi32(__m512 x) {
  return join(_mm256_cvtps_epi32(half(x, 0)), _mm256_cvtps_epi32(half(x, 1)));
}

inline __m512i cvtepu16_epi32(__m256i x) {
  return join(_mm256_cvtepu16_epi32(half(x, 0)), _mm256_cvtepu16_epi32(half(x, 1)));
}

inline __m512i cvtepi8_epi32(__m128i x) {
  return join(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)));
}

inline __m512 cvtph_ps(__m256i x) {
  return __m512(join(__m256i(_mm256_cvtph_ps(half(x, 0))), __m256i(_mm256_cvtph_ps(half(x, 1)))));
}

template <int Rounding>
__m256i cvtps_ph(__m512 x) {
  return _mm256_setr_m128i(_mm256_cvtps_ph(half(x, 0), Rounding),
                           _mm256_cvtps_ph(half(x, 1), Rounding));
}

// These two have no 256-bit form before AVX-512. They truncate.
inline __m256i cvtepi32_epi16(__m512i x) {
  return __m256i(__builtin_convertvector(Lanes(x), Words));
}

inline __m128i cvtepi32_epi8(__m512i x) {
  return __m128i(__builtin_convertvector(Lanes(x), Bytes));
}

}  // namespace emulated

#undef _mm512_cvtps_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtps_epi32 emulated::cvtps_epi32
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtepi8_epi32 emulated::cvtepi8_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph(x, rounding) emulated::cvtps_ph<rounding>(x)
#define _mm512_cvtepi32_epi16 emulated::cvtepi32_epi16
#define _mm512_cvtepi32_epi8 emulated::cvtepi32_epi8

// AVX-VNNI is another encoding of AVX-512's instructions.
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#endif
#endif
