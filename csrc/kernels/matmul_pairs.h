// The 8-bit products of a tile on Arm's i8mm, whose instruction multiplies two rows by two outputs
// over eight inputs. The packed weights are NEON's, and so are the integer sums and every bit.
#pragma once

#include "activations.h"

namespace tokenmill::TOKENMILL_ISA {

// Stands in where a tile does not pair its rows.
template <class W, int Rows>
struct PairedSums {
  static constexpr bool kUsed = false;
  INLINE explicit PairedSums(const InputGroup*) {}
};

#ifdef TOKENMILL_I8MM
// Lanes of the lower or upper halves of two vectors, in turn, `Width` at a time.
template <int Width, bool Upper>
constexpr int zipped(int lane) {
  return lane / Width % 2 * kLanes + Upper * kLanes / 2 + lane / (2 * Width) * Width + lane % Width;
}

template <int Width>
INLINE U32 zip(U32 a, U32 b, bool upper) {
  return upper ? shuffle<zipped<Width, true>>(a, b) : shuffle<zipped<Width, false>>(a, b);
}

// One group's sums. An odd last row is paired with itself. Two rows would gain nothing, since
// interleaving the weights takes as many instructions as pairing saves.
template <class W, int Rows>
  requires(W::kPerStep == 4 && Rows > 2)
class PairedSums<W, Rows> {
 public:
  static constexpr bool kUsed = true;
  static_assert(kTileRows > 4, "tiles that share saved operands must all be paired");

  INLINE explicit PairedSums(const InputGroup* inputs) {
    each<kPairs, kVectors>([&](int pair, int v) {
      sums_[pair][v] = W::kZero ? zip<2>(splat_bits(inputs[2 * pair].start),
                                         splat_bits(inputs[second(pair)].start), false)
                                : U32{};
    });
  }

  // Two steps' operands are interleaved, and that is what is saved for the other tiles.
  template <bool Unpack, bool Save>
  INLINE void multiply_slice(const W& decoder, const std::byte* slice, U32* saved,
                             const int8_t* codes) {
    UNROLL
    for (int step = 0; step < W::kDepth / W::kPerStep; step += 2) {
      U32 x[kPairs];
      UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const int8_t* first = codes + step / 4 * sizeof(U32);
        x[pair] = zip<2>(load<U32>(first + 2 * pair * W::kDepth),
                         load<U32>(first + second(pair) * W::kDepth), step % 4);
      }
      UNROLL
      for (int v = 0; v < kVectors; ++v, ++saved) {
        const U32 weights = Unpack ? zip<1>(decoder.load(slice, step, v / 2),
                                            decoder.load(slice, step + 1, v / 2), v % 2)
                                   : *saved;
        if constexpr (Save) *saved = weights;
        UNROLL
        for (int pair = 0; pair < kPairs; ++pair) {
          sums_[pair][v] = dot_byte_pairs(sums_[pair][v], x[pair], weights);
        }
      }
    }
  }

  INLINE void separate(U32 (&sums)[Rows][kPanelVectors]) const {
    each<Rows, kPanelVectors>([&](int row, int v) {
      sums[row][v] = zip<2>(sums_[row / 2][2 * v], sums_[row / 2][2 * v + 1], row % 2);
    });
  }

 private:
  static constexpr int kPairs = ceil_div(Rows, 2), kVectors = 2 * kPanelVectors;
  static constexpr int second(int pair) { return min(2 * pair + 1, Rows - 1); }

  U32 sums_[kPairs][kVectors];  // Each has two outputs of the first row, then of the second.
};
#endif

}  // namespace tokenmill::TOKENMILL_ISA
