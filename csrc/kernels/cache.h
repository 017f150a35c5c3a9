// The paged cache of one layer: its formats, and how they lie in memory.
//
// A *step* multiplies kPerStep numbers that lie side by side in a lane, as in formats.h. One KV
// head's part of a block is:
//   keys    [dim / kPerStep][token][kPerStep], so that tokens lie in the lanes
//   values  [token / kPerStep][dim][kPerStep], so that dimensions do
//   scales  [keys, values][token] in bfloat16, if the format is an integer one
//
// A block of latents has only keys, whose dimensions are the latent's and then the rotary ones. Its
// scales are those of these two parts.
#pragma once

#include "formats.h"

namespace tokenmill::TOKENMILL_ISA {

// Attention takes the context in tiles, which start at multiples of this position.
constexpr int kContextTile = 128;
constexpr int kTileBlocks = kContextTile / kBlockSize;

struct HalfCache : FloatProducts {
  using Code = Half;
  static constexpr float kLargestKey = 65504, kLargestValue = 65504;
  static INLINE F32 load(const Code* codes) { return load_half(codes); }
};

// About as precise as float16. No sum can overflow, by the Cauchy-Schwarz inequality. Queries and
// keys have norms of at most kLargestNorm. A tile's weights have a norm of at most kLargestInput,
// plus 6 from rounding, and one dimension of its values at most sqrt(128) * kLargestValue.
struct WordCache : WordProducts {
  using Code = int16_t;
  static constexpr float kLargestKey = kLargestInput, kLargestValue = 5800;
  static_assert(kContextTile == 128 && (kLargestInput + 6) * 11.314 * kLargestValue < 0x1p31);
  static INLINE U32 load(const Code* codes) { return TOKENMILL_ISA::load<U32>(codes); }
};

// Queries and weights keep 16 bits. Only what is stored has 8.
struct ByteCache : WordProducts {
  using Code = int8_t;
  static constexpr float kLargestKey = 127, kLargestValue = 127;
  static INLINE U32 load(const Code* codes) { return load_widened(codes); }
};

template <class F>
struct Latent : F {};

template <class F>
constexpr bool kIsLatent = false;
template <class F>
constexpr bool kIsLatent<Latent<F>> = true;

// A query is `dim` inputs, followed by their scale if they are integers.
template <class F>
constexpr size_t query_floats(size_t dim) {
  return F::kInteger ? dim / 2 + kRowAlignment / 2 : dim;
}

// Calls `f.operator()<F>()` with the format's type.
template <class Function>
INLINE void with_cache_format(CacheFormat format, const Function& f) {
  switch (format) {
    case CacheFormat::kFloat16:
      return f.template operator()<HalfCache>();
    case CacheFormat::kInt16:
      return f.template operator()<WordCache>();
    case CacheFormat::kInt8:
      return f.template operator()<ByteCache>();
  }
}

template <class F>
struct Cache {
  using Code = typename F::Code;

  explicit Cache(const Attention& layer)
      : data(layer.cache),
        blocks(layer.blocks),
        bytes(kIsLatent<F> ? latent_block_bytes(layer.format, layer.head_dim, layer.rotary_dim)
                           : block_bytes(layer.format, layer.head_dim)),
        dim(round_up(layer.head_dim, kRowAlignment)),
        rotary(round_up(layer.rotary_dim, kRowAlignment)) {}

  Code* keys(int kv_head, int block) const {
    return reinterpret_cast<Code*>(data + (kv_head * blocks + block) * bytes);
  }

  Code* values(Code* keys) const { return keys + kBlockSize * dim; }

  Half* scales(Code* keys) const {
    return reinterpret_cast<Half*>(keys + kBlockSize * (kIsLatent<F> ? key_dim() : 2 * dim));
  }

  size_t key_dim() const { return kIsLatent<F> ? dim + rotary : dim; }

  // In floats. A query of latents is two queries, one for each part.
  size_t query_stride() const {
    return query_floats<F>(dim) + (kIsLatent<F> ? query_floats<F>(rotary) : 0);
  }

  std::byte* data;
  size_t blocks, bytes, dim, rotary;
};

inline const int32_t* block_table(const Batch& batch, int span) {
  return batch.block_tables + size_t(batch.span_tables[span]) * batch.table_width;
}

}  // namespace tokenmill::TOKENMILL_ISA
