// How each weight format lies in memory, and how it is multiplied.
//
// Outputs lie in the vector lanes, so each sums over its inputs in one fixed order, with no
// horizontal step. A *panel* is kPanelVectors vectors of outputs. A *slice* is kDepth inputs of one
// panel, about four vectors' worth of bytes for each vector of outputs. A *step* multiplies one
// 32-bit lane's worth of activations: one float, two words or four bytes.
//
// A format has `load(slice, step, vector)`, which unpacks one step's operand, and its inverse
// `store(slice, vector, values)`. Integer codes are stored with kZero added.
#pragma once

#include <type_traits>

#include "coded_formats.h"

namespace tokenmill::TOKENMILL_ISA {

struct Float32 : FloatProducts {
  static constexpr int kBits = 32, kDepth = 4;
  static INLINE U32 load(const std::byte* slice, int step, int vector) {
    return load_word(slice, step, vector);
  }
  static INLINE void store(std::byte* slice, int vector, const F32* values) {
    for (int k = 0; k < kDepth; ++k)
      TOKENMILL_ISA::store(slice + word_offset(k, vector), values[k]);
  }
};

struct Float16 : FloatProducts {
  static constexpr int kBits = 16, kDepth = 8;
  static INLINE U32 load(const std::byte* slice, int step, int vector) {
    return U32(load_half(slice + word_offset(step, vector) / 2));
  }
  static INLINE void store(std::byte* slice, int vector, const F32* values) {
    for (int k = 0; k < kDepth; ++k) {
      store_half(slice + word_offset(k, vector) / 2, clamp_to_half(values[k]));
    }
  }
};

struct BFloat16 : FloatProducts {
  static constexpr int kBits = 16, kDepth = 8;
  static INLINE U32 load(const std::byte* slice, int step, int vector) {
    const U32 pair = load_word(slice, step / 2, vector);
    return step % 2 ? pair & 0xFFFF0000 : pair << 16;
  }
  static INLINE void store(std::byte* slice, int vector, const F32* values) {
    const auto rounded = [](F32 x) { return (U32(x) + 0x7FFF + (U32(x) >> 16 & 1)) >> 16; };
    for (int k = 0; k < kDepth; k += 2) {
      const U32 pair = rounded(values[k]) | rounded(values[k + 1]) << 16;
      TOKENMILL_ISA::store(slice + word_offset(k / 2, vector), pair);
    }
  }
};

// Codes that are as wide as their activations.
template <class Products, int Zero>
struct Whole : Products {
  static constexpr int kBits = 32 / Products::kPerStep, kDepth = 4 * Products::kPerStep;
  static constexpr int kZero = Zero;
  static INLINE U32 load(const std::byte* slice, int step, int vector) {
    return load_word(slice, step, vector);
  }
  static INLINE void store(std::byte* slice, int vector, const I32* codes) {
    for (int step = 0; step < 4; ++step) {
      TOKENMILL_ISA::store(slice + word_offset(step, vector), join_step<Whole>(codes, step));
    }
  }
};

// Bytes at the speed of nibbles, where the byte dot product saturates pairs and sums in 16 bits.
// Scales are chosen so that neither can go wrong. Two adjacent activations sum to at most 128, so a
// pair of products stays below 2^15. And the half of a group that one 16-bit sum covers has bounded
// norms, whose product, with 2 added to each for rounding, is below 2^15 too. This costs Gaussian
// data 0.4 bits, and a group with an outlier nothing.
struct BoundedBytes : Whole<ByteProducts, 128> {
  static constexpr int kFixedGroup = 32;
  static constexpr float kWeightNorm = 179, kInputNorm = 32767 / (kWeightNorm + 2.1f) - 2.1f;
};

// For any other codes on such a CPU, widening the weights takes no more instructions than keeping
// the byte products from saturating, and it leaves the activations 16 bits.
struct WidenedBytes : WordProducts {
  static constexpr int kBits = 8, kDepth = 16, kZero = 128;
  static INLINE U32 load(const std::byte* slice, int step, int vector) {
    using Words = uint16_t __attribute__((vector_size(sizeof(U32))));
    const Words pair = Words(load_word(slice, step / 2, vector));
    return U32(step % 2 ? pair >> 8 : pair & 0xFF);
  }
  static INLINE void store(std::byte* slice, int vector, const I32* codes) {
    for (int word = 0; word < 4; ++word) {
      const U32 even = join_step<WidenedBytes>(codes, 2 * word);
      const U32 odd = join_step<WidenedBytes>(codes, 2 * word + 1);
      TOKENMILL_ISA::store(slice + word_offset(word, vector), even | odd << 8);
    }
  }
};

// The low four bits of two steps share a word, and the higher bits of all steps share the last.
// A group is one slice, short enough that half of its centred products fit 16 bits.
template <int Bits>
struct Nibbles : ByteProducts {
  static constexpr int kBits = Bits, kDepth = Bits == 6 ? 16 : 32, kFixedGroup = kDepth;
  static constexpr int kZero = 1 << (Bits - 1);
  static constexpr int kSteps = kDepth / 4, kHighBits = Bits - 4;
  static constexpr uint32_t kLow = 0x0F0F0F0F, kHigh = ((1 << kHighBits) - 1) * 0x10101010;
  static_assert(kDepth / 2 * kZero * 127 < 1 << 15);

  static INLINE U32 load(const std::byte* slice, int step, int vector) {
    const U32 low = load_word(slice, step / 2, vector) >> step % 2 * 4 & kLow;
    if constexpr (kHighBits == 0) return low;
    const U32 high = load_word(slice, kSteps / 2, vector);
    const int shift = step * kHighBits - 4;
    return low | ((shift < 0 ? high << -shift : high >> shift) & kHigh);
  }
  static INLINE void store(std::byte* slice, int vector, const I32* codes) {
    U32 words[kSteps / 2 + 1] = {};
    UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const U32 joined = join_step<Nibbles>(codes, step);
      words[step / 2] |= (joined & kLow) << step % 2 * 4;
      words[kSteps / 2] |= (joined & kHigh) >> 4 << step * kHighBits;
    }
    for (int word = 0; word < kSteps / 2 + (kHighBits > 0); ++word) {
      TOKENMILL_ISA::store(slice + word_offset(word, vector), words[word]);
    }
  }
};

// What `load` is called on. Only a coded format has any state.
template <class W>
INLINE W decoder_of(const Matrix& matrix) {
  if constexpr (W::kCoded) {
    return W(matrix);
  } else {
    return {};
  }
}

// Calls `f.operator()<W>()` with the format's type.
template <class F>
INLINE auto with_format(Format format, const F& f) {
  switch (format) {
    case Format::kFloat32:
      return f.template operator()<Float32>();
    case Format::kFloat16:
      return f.template operator()<Float16>();
    case Format::kBFloat16:
      return f.template operator()<BFloat16>();
    case Format::kInt16:
      return f.template operator()<Whole<WordProducts, 0>>();
    case Format::kBoundedInt8:
      if constexpr (kByteDot == ByteDot::kHalves) return f.template operator()<BoundedBytes>();
      [[fallthrough]];
    case Format::kInt8:
      if constexpr (kByteDot == ByteDot::kHalves) {
        return f.template operator()<WidenedBytes>();
      } else {
        return f.template operator()<Whole<ByteProducts, kByteDot == ByteDot::kSigned ? 0 : 128>>();
      }
    case Format::kInt6:
      return f.template operator()<Nibbles<6>>();
    case Format::kInt5:
      return f.template operator()<Nibbles<5>>();
    case Format::kInt4:
      return f.template operator()<Nibbles<4>>();
    case Format::kWideLookup4x32:
      if constexpr (kByteDot == ByteDot::kHalves) return f.template operator()<WordLookup>();
      [[fallthrough]];
    case Format::kLookup4x32:
      return f.template operator()<ByteLookup<4, 32>>();
    case Format::kWideLookup4x16:
      if constexpr (kByteDot == ByteDot::kHalves) return f.template operator()<WordLookup>();
      [[fallthrough]];
    case Format::kLookup4x16:
      return f.template operator()<ByteLookup<4, 16>>();
    case Format::kLookup2x16:
      return f.template operator()<ByteLookup<2, 16>>();
    case Format::kE4M3:
    case Format::kE5M2:
      return f.template operator()<Float8>();
  }
  __builtin_unreachable();
}

}  // namespace tokenmill::TOKENMILL_ISA
