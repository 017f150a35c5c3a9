// NEON with the 8-bit matrix multiplication extension, for kernels/matmul_pairs.h.
#pragma once

#define TOKENMILL_I8MM
#include "neon.h"

namespace tokenmill::i8mm {

// `a` and `b` each hold two rows of eight signed bytes. Lane `2 * i + j` adds the dot product of
// row `i` of `a` and row `j` of `b`. Sums wrap.
inline U32 dot_byte_pairs(U32 sum, U32 a, U32 b) {
  return U32(vmmlaq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
}

}  // namespace tokenmill::i8mm
