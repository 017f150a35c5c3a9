// Writes a batch's keys and values to the cache, and prepares its queries.
#pragma once

#include "cache.h"
#include "norm.h"

namespace tokenmill::TOKENMILL_ISA {

// `angles` is `pairs` cosines, then as many sines.
INLINE void rotate(float* head, const float* angles, int pairs) {
  for (int i = 0; i < pairs; i += kLanes) {
    const int count = pairs - i;
    const F32 cos = load_first(angles + i, count), sin = load_first(angles + pairs + i, count);
    const F32 a = load_first(head + i, count), b = load_first(head + pairs + i, count);
    store_first(head + i, a * cos - b * sin, count);
    store_first(head + pairs + i, b * cos + a * sin, count);
  }
}

template <int Distance = 1>
INLINE F32 hadamard_of_lanes(F32 x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    const F32 other = shuffle<partner<Distance>>(x, x);
    return hadamard_of_lanes<2 * Distance>((lane_indices() & Distance) != 0 ? other - x
                                                                            : other + x);
  }
}

// A Hadamard transform of each run of `size` numbers, which multiplies dot products by `size`.
// Trained keys have a few large dimensions, which would otherwise take up the range of their codes.
INLINE void spread_outliers(float* head, int dim, int size) {
  for (int k = 0; k < dim; k += kLanes) store(head + k, hadamard_of_lanes(load(head + k)));
  for (int distance = kLanes; distance < size; distance *= 2) {
    for (int k = 0; k < dim; k += kLanes) {
      if (k & distance) continue;
      const F32 a = load(head + k), b = load(head + k + distance);
      store(head + k, a + b);
      store(head + k + distance, a - b);
    }
  }
}

// The finest bfloat16 scale at which no code exceeds `largest`, nor their norm kLargestNorm.
template <bool BoundsNorm>
INLINE float choose_head_scale(const float* head, int dim, float largest) {
  F32 highest = splat(0x1p-30f), squares = {};
  for (int k = 0; k < dim; k += kLanes) {
    const F32 x = load(head + k);
    highest = max(abs(x), highest);
    squares = fma(x, x, squares);
  }
  float scale = max_of(highest) * (1 / largest);
  if constexpr (BoundsNorm) {
    scale = max(__builtin_sqrtf(sum_of(squares)) * (1 / WordProducts::kLargestNorm), scale);
  }
  const uint32_t rounded_up = (load<uint32_t>(&scale) + 0xFFFF) & 0xFFFF0000;
  return load<float>(&rounded_up);
}

// Converts a head, and calls `put(first dimension, codes)` for each vector of it.
template <class Code, class Put>
INLINE void encode_head(const float* head, int dim, float scale, const Put& put) {
  const float inverse = 1 / scale;
  for (int k = 0; k < dim; k += kLanes) {
    Code codes[kLanes];
    if constexpr (std::is_same_v<Code, Half>) {
      store_half(codes, load(head + k));
    } else {
      store_narrow(codes, round_to_int(load(head + k) * inverse));
    }
    put(k, codes);
  }
}

INLINE void copy_padded(const float* source, int used, float factor, float* target, int dim) {
  for (int k = 0; k < dim; k += kLanes) {
    store(target + k, k < used ? load_first(source + k, used - k) * factor : F32{});
  }
}

// If the format has 8 bits, spreads a head's outliers. Twice, that multiplies it by the result.
template <class F>
INLINE int spread_for(float* head, int dim) {
  if constexpr (sizeof(typename F::Code) > 1) return 1;
  const int size = dim & -dim;
  spread_outliers(head, dim, size);
  return size;
}

// Makes a query or a key fit for rounding. Returns the factor by which their product grows.
template <class F>
INLINE int condition(float* head, int dim) {
  for (int k = 0; k < dim; k += kLanes) store(head + k, clamp_to_half(load(head + k)));
  return spread_for<F>(head, dim);
}

// For an integer format. This and `encode_key` overwrite `head`.
template <class F>
INLINE void encode_query(float* head, int dim, float* query) {
  const int gain = condition<F>(head, dim);
  const float scale = choose_head_scale<true>(head, dim, F::kLargestInput);
  encode_head<int16_t>(head, dim, scale, [&](int k, const int16_t* codes) {
    std::memcpy(query + k / 2, codes, kLanes * sizeof *codes);
  });
  query[dim / 2] = scale / gain;
}

template <class F, class Code = typename F::Code>
INLINE void encode_key(float* head, int dim, float largest, Code* keys, Half* scales, int slot) {
  condition<F>(head, dim);
  float scale = 1;
  if constexpr (F::kInteger) {
    scale = choose_head_scale<true>(head, dim, largest);
    scales[slot] = load<uint32_t>(&scale) >> 16;
  }
  encode_head<Code>(head, dim, scale, [&](int k, const Code* codes) {
    UNROLL
    for (int i = 0; i < kLanes; i += F::kPerStep) {
      Code* target = keys + (k + i) * kBlockSize + slot * F::kPerStep;
      std::memcpy(target, codes + i, F::kPerStep * sizeof(Code));
    }
  });
}

template <class F>
class CacheWriter {
 public:
  using Code = typename F::Code;

  // `queries` becomes [KV head][token][query head of that KV head][Cache::query_stride], scaled so
  // that a score is the base-2 logarithm of a weight.
  CacheWriter(const Attention& layer, const Batch& batch, float* queries, Rows qkv, Rows angles)
      : layer_(layer),
        batch_(batch),
        cache_(layer),
        qkv_(qkv),
        angles_(angles),
        queries_(queries) {}

  // `spare` is a padded head for each thread.
  void run(Pool& pool, float* spare) const {
    constexpr int kFewTokens = 4;
    const int tokens = batch_.tokens, kv_heads = layer_.kv_heads;
    const int size = min(max(tokens * kv_heads / (2 * pool.threads()), 2), 2 * kBlockSize);
    const int runs = ceil_div(tokens, size);
    const auto write_run = [&](int chunk, int thread) {
      const int begin = chunk % runs * size;
      write_tokens(chunk / runs, begin, min(begin + size, tokens), spare + thread * cache_.dim);
    };
    if (tokens > kFewTokens) return pool.run(kv_heads * runs, write_run);
    for (int chunk = 0; chunk < kv_heads * runs; ++chunk) write_run(chunk, 0);
  }

  void write_tokens(int kv_head, int begin, int end, float* spare) const {
    for (int token = begin, span = 0; token < end; ++token) {
      while (batch_.span_offsets[span + 1] <= token) ++span;
      if (token + 1 < end && !layer_.only_reads) fetch(kv_head, token + 1, span);
      write(kv_head, token, block_table(batch_, span), spare);
    }
  }

 private:
  static constexpr int kPerStep = F::kPerStep;

  // Prefetches a token's heads and any new block, which lie far from those of the token before.
  // That one is in `span`, and no span is empty.
  INLINE void fetch(int kv_head, int token, int span) const {
    const int sharing = layer_.heads / layer_.kv_heads, dim = layer_.head_dim;
    const float* row = qkv_.row(token);
    prefetch(row + kv_head * sharing * dim, sharing * dim * sizeof(float));
    prefetch(row + (layer_.heads + kv_head) * dim, dim * sizeof(float));
    prefetch(row + (layer_.heads + layer_.kv_heads + kv_head) * dim, dim * sizeof(float));
    const bool starts_span = batch_.span_offsets[span + 1] == token;
    const int position = batch_.positions[token];
    if (starts_span || position % kBlockSize == 0) {
      const int block = block_table(batch_, span + starts_span)[position / kBlockSize];
      prefetch(cache_.keys(kv_head, block), cache_.bytes);
    }
  }

  KERNEL void write(int kv_head, int token, const int32_t* table, float* head) const {
    const int sharing = layer_.heads / layer_.kv_heads;
    for (int i = 0; i < sharing; ++i) {
      const size_t index = (size_t(kv_head) * batch_.tokens + token) * sharing + i;
      write_query(token, kv_head * sharing + i, queries_ + index * cache_.query_stride(), head);
    }
    if (layer_.only_reads) return;
    const int position = batch_.positions[token];
    Code* keys = cache_.keys(kv_head, table[position / kBlockSize]);
    write_key(token, layer_.heads + kv_head, keys, position % kBlockSize, head);
    write_value(token, layer_.heads + layer_.kv_heads + kv_head, keys, position % kBlockSize, head);
  }

  void write_query(int token, int index, float* query, float* head) const {
    const float factor = layer_.scale * kLog2E;
    if constexpr (F::kInteger) {
      read_rotated(token, index, layer_.query_norm, factor, head);
      encode_query<F>(head, cache_.dim, query);
    } else {
      read_rotated(token, index, layer_.query_norm, factor, query);
    }
  }

  void write_key(int token, int index, Code* keys, int slot, float* head) const {
    read_rotated(token, index, layer_.key_norm, 1, head);
    encode_key<F>(head, cache_.dim, F::kLargestKey, keys, cache_.scales(keys), slot);
  }

  // Values are kept finite, since a query multiplies those that it cannot see by zero.
  void write_value(int token, int index, Code* keys, int slot, float* head) const {
    const int dim = cache_.dim, used = layer_.head_dim;
    const float* source = qkv_.row(token) + index * used;
    for (int k = 0; k < dim; k += kLanes) {
      store(head + k, k < used ? clamp_to_half(load_first(source + k, used - k)) : F32{});
    }
    float scale = 1;
    if constexpr (F::kInteger) {
      scale = choose_head_scale<false>(head, dim, F::kLargestValue);
      cache_.scales(keys)[kBlockSize + slot] = load<uint32_t>(&scale) >> 16;
    }
    Code* values = cache_.values(keys) + slot / kPerStep * kPerStep * dim + slot % kPerStep;
    encode_head<Code>(head, dim, scale, [&](int k, const Code* codes) {
      UNROLL
      for (int i = 0; i < kLanes; ++i) values[(k + i) * kPerStep] = codes[i];
    });
  }

  // Norms, scales and rotates one of the token's heads, and pads it with zeros.
  void read_rotated(int token, int index, const Norm& norm, float factor, float* target) const {
    const int used = layer_.head_dim;
    const float* source = qkv_.row(token) + index * used;
    if (norm.gain) {
      normalize(norm, source, used, target);
      source = target;
    }
    copy_padded(source, used, factor, target, cache_.dim);
    rotate(target, angles_.row(token), angles_.width / 2);
  }

  const Attention& layer_;
  const Batch& batch_;
  const Cache<F> cache_;
  const Rows qkv_, angles_;
  float* queries_;
};

// For a layer without query heads.
inline void write_cache(Pool& pool, const Attention& layer, const Batch& batch, Rows kv) {
  with_cache_format(layer.format, [&]<class F>() {
    std::byte* spare = pool.scratch(pool.threads() * Cache<F>(layer).dim * sizeof(float));
    CacheWriter<F>(layer, batch, nullptr, kv, {}).run(pool, reinterpret_cast<float*>(spare));
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
