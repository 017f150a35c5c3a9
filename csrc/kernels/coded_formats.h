// The formats whose codes are not evenly spaced integers. Only `pack_codes` fills them. Each is
// made from its `Matrix`, and otherwise has the interface that formats.h describes.
#pragma once

#include "products.h"

namespace tokenmill::TOKENMILL_ISA {

// Codes of `Bits` index a table of bytes, which holds the matrix's levels with kZero added.
template <class Products, int Bits, int FixedGroup, int Zero>
class Lookup : public Products {
 public:
  static constexpr bool kCoded = true;
  static constexpr int kBits = Bits, kFixedGroup = FixedGroup, kZero = Zero;
  static constexpr int kDepth = FixedGroup ? FixedGroup : 16;

  INLINE explicit Lookup(const Matrix& matrix) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(U32))));
    for (int up = 0; up < 2; ++up) {
      tables_[up] = U32(Bytes(load_table(matrix.levels[up && matrix.gated])) + uint8_t(kZero));
    }
  }

  INLINE U32 load(const std::byte* slice, int step, int vector) const {
    const U32 codes = load_word(slice, step / kPerWord, vector) >> step % kPerWord * Bits;
    return look_up(tables_[vector % 2], codes & kOnes * ((1 << Bits) - 1)) & kOnes * 0xFF;
  }

  static INLINE void store(std::byte* slice, int vector, const I32* codes) {
    U32 words[kSteps / kPerWord] = {};
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      words[step / kPerWord] |= join_step<Lookup, 0>(codes, step) << step % kPerWord * Bits;
    }
    for (int word = 0; word < kSteps / kPerWord; ++word) {
      TOKENMILL_ISA::store(slice + word_offset(word, vector), words[word]);
    }
  }

 private:
  static constexpr int kSteps = kDepth / Products::kPerStep;
  static constexpr int kPerWord = 32 / Products::kPerStep / Bits;  // Steps that share a word.
  static constexpr uint32_t kOnes = Products::kPerStep == 4 ? 0x01010101 : 0x00010001;

  U32 tables_[2];  // For even and odd vectors, which in a gated panel are the gate and up.
};

// Where a lane sums in two halves of 16 bits, this holds only levels within kLargestSmallLevel.
template <int Bits, int Group>
using ByteLookup = Lookup<ByteProducts, Bits, Group,
                          kByteDot == ByteDot::kSigned   ? 0
                          : kByteDot == ByteDot::kHalves ? kLargestSmallLevel
                                                         : 128>;
static_assert(32 / 2 * kLargestSmallLevel * 127 < 1 << 15);

// For larger levels on such a CPU. See `WidenedBytes`.
using WordLookup = Lookup<WordProducts, 4, 0, 128>;

// 8-bit floats, which span too many powers of two for 16-bit integers. Moved into the fields of a
// float16, an E5M2 has its own value, and an E4M3 a 256th of it, subnormals included.
class Float8 : public FloatProducts {
 public:
  static constexpr bool kCoded = true, kScaled = true;
  static constexpr int kBits = 8, kDepth = 8;

  INLINE explicit Float8(const Matrix& matrix)
      : shift_(splat_bits(matrix.format == Format::kE4M3 ? 7 : 8)),
        mask_(splat_bits(matrix.format == Format::kE4M3 ? 0xBF80BF80 : 0xFF00FF00)) {}

  INLINE U32 load(const std::byte* slice, int step, int vector) const {
    const auto* pair = reinterpret_cast<const int8_t*>(slice + offset(step / 2 * 2, vector));
    const U32 halves = load_widened(pair) << shift_ & mask_;
    return U32(load_half(reinterpret_cast<const Half*>(&halves) + step % 2 * kLanes));
  }

  static INLINE void store(std::byte* slice, int vector, const I32* codes) {
    for (int step = 0; step < kDepth; ++step) {
      const I32 bytes = I32(U32(codes[step]) << 24) >> 24;
      store_narrow(reinterpret_cast<int8_t*>(slice + offset(step, vector)), bytes);
    }
  }

 private:
  static INLINE size_t offset(int step, int vector) {
    return word_offset(step / 2, vector) / 2 + step % 2 * kLanes;
  }

  U32 shift_, mask_;
};

}  // namespace tokenmill::TOKENMILL_ISA
