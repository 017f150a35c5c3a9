// AVX2 with AVX-VNNI. portable.h says what each name means.
//
// The tile is AVX2's. Its 12 sums, two vectors of weights and one of inputs fit the 16 registers,
// and two units with a latency of five cycles need ten sums to stay busy.
#pragma once

#define TOKENMILL_VNNI
#include "avx2.h"

namespace tokenmill::avxvnni {

constexpr ByteDot kByteDot = ByteDot::kUnsigned;

inline U32 dot_words(U32 sum, U32 w, U32 x) {
  return pinned(U32(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x))));
}

inline U32 dot_bytes(U32 sum, U32 w, U32 x) {
  return pinned(U32(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x))));
}

inline I32 finish_bytes(U32 sum) { return I32(sum); }

}  // namespace tokenmill::avxvnni
