// NEON with the dot product extension. portable.h says what each name means. i8mm.h adds to it.
#pragma once

#include <arm_neon.h>

#include <cstring>

#include "kernels.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kLanes = 4;
constexpr int kPanelVectors = 4;
#ifdef TOKENMILL_I8MM
constexpr int kTileRows = 6;  // Rows go in pairs.
#else
constexpr int kTileRows = 5;
#endif
constexpr int kAccumulators = 24;

enum class ByteDot { kUnsigned, kSigned, kHalves };
constexpr ByteDot kByteDot = ByteDot::kSigned;

using F32 = float __attribute__((vector_size(16)));
using I32 = int32_t __attribute__((vector_size(16)));
using U32 = uint32_t __attribute__((vector_size(16)));

inline F32 fma(F32 a, F32 b, F32 c) {
  return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
inline F32 max(F32 a, F32 b) { return a > b ? a : b; }
inline F32 min(F32 a, F32 b) { return a < b ? a : b; }
inline bool any(I32 mask) { return vmaxvq_u32(uint32x4_t(mask)); }
inline I32 round_to_int(F32 x) { return I32(vcvtnq_s32_f32(float32x4_t(x))); }

inline uint16x4_t load_four(const void* source) {
  return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(source)));
}

inline U32 load_u16(const void* source) { return U32(vmovl_u16(load_four(source))); }

inline void store_narrow(int16_t* target, I32 x) { vst1_s16(target, vmovn_s32(int32x4_t(x))); }

inline void store_narrow(int8_t* target, I32 x) {
  const int16x4_t words = vmovn_s32(int32x4_t(x));
  const int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
  std::memcpy(target, &bytes, kLanes);
}

inline U32 load_widened(const int8_t* source) { return U32(vmovl_s8(vld1_s8(source))); }

inline I32 load_bytes(const void* source) {
  int8x8_t bytes = {};
  std::memcpy(&bytes, source, kLanes);
  return I32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

inline U32 load_table(const void* source) {
  return U32(vld1q_u8(static_cast<const uint8_t*>(source)));
}

inline U32 look_up(U32 table, U32 indices) {
  return U32(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

inline F32 load_half(const void* source) {
  return F32(vcvt_f32_f16(vreinterpret_f16_u16(load_four(source))));
}

inline void store_half(void* target, F32 x) {
  vst1_u8(static_cast<uint8_t*>(target), vreinterpret_u8_f16(vcvt_f16_f32(float32x4_t(x))));
}

inline U32 dot_words(U32 sum, U32 w, U32 x) {
  const int16x8_t a = int16x8_t(w), b = int16x8_t(x);
  return sum + U32(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
}

inline U32 dot_bytes(U32 sum, U32 w, U32 x) {
  return U32(vdotq_s32(int32x4_t(sum), int8x16_t(w), int8x16_t(x)));
}

inline I32 finish_bytes(U32 sum) { return I32(sum); }

}  // namespace tokenmill::TOKENMILL_ISA
