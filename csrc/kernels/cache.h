// The paged cache of one layer, and writing a batch to it.
#pragma once

#include "norm.h"

namespace tokenmill::TOKENMILL_ISA {

struct Cache {
  explicit Cache(const Attention& layer)
      : data(layer.cache), blocks(layer.blocks), dim(round_up(layer.head_dim, kRowAlignment)) {}

  Half* keys(int kv_head, int block) const {
    return data + (kv_head * blocks + block) * 2 * kBlockSize * dim;
  }

  // From a block's keys to its values.
  size_t values_offset() const { return kBlockSize * dim; }

  Half* data;
  size_t blocks, dim;
};

inline const int32_t* block_table(const Batch& batch, int span) {
  return batch.block_tables + size_t(batch.span_tables[span]) * batch.table_width;
}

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

// Norms, rotates and caches the keys, and caches the values, of all tokens. `queries` becomes [KV
// head][token][query head of that KV head][padded dim], scaled so that a score is a power of two.
// `spare` is a padded head for each thread.
inline void write_cache(Pool& pool, const Attention& layer, const Batch& batch, Rows qkv,
                        Rows angles, float* queries, float* spare) {
  constexpr int kTokensPerChunk = 32, kFewTokens = 4;
  const Cache cache(layer);
  const int dim = layer.head_dim, sharing = layer.heads / layer.kv_heads;
  const auto write = [&](int kv_head, int token, const int32_t* table, float* key) {
    const auto head = [&](int index) { return qkv.row(token) + index * dim; };
    const auto prepare = [&](const float* source, const Norm& norm, float scale, float* target) {
      if (norm.gain) {
        normalize(norm, source, dim, target);
        source = target;
      }
      for (int k = 0; k < dim; k += kLanes)
        store(target + k, load_first(source + k, dim - k) * scale);
      rotate(target, angles.row(token), angles.width / 2);
    };
    for (int i = 0; i < sharing; ++i) {
      float* query = queries + ((size_t(kv_head) * batch.tokens + token) * sharing + i) * cache.dim;
      prepare(head(kv_head * sharing + i), layer.query_norm, layer.scale * kLog2E, query);
    }
    prepare(head(layer.heads + kv_head), layer.key_norm, 1, key);
    const float* value = head(layer.heads + layer.kv_heads + kv_head);

    // Values are kept finite, since a query multiplies those that it cannot see by zero.
    const int position = batch.positions[token], slot = position % kBlockSize;
    Half* keys = cache.keys(kv_head, table[position / kBlockSize]);
    Half* values = keys + cache.values_offset() + slot * cache.dim;
    for (int k = 0; k < dim; k += kLanes) {
      Half halves[kLanes];
      store_half(halves, clamp_to_half(load(key + k)));
      for (int i = 0; i < kLanes; ++i) keys[(k + i) * kBlockSize + slot] = halves[i];
      store_half(values + k, clamp_to_half(load_first(value + k, dim - k)));
    }
  };
  const int runs = ceil_div(batch.tokens, kTokensPerChunk);
  const auto write_run = [&](int chunk, int thread) {
    const int begin = chunk % runs * kTokensPerChunk;
    for (int token = begin, span = 0; token < min(begin + kTokensPerChunk, batch.tokens); ++token) {
      while (batch.span_offsets[span + 1] <= token) ++span;
      write(chunk / runs, token, block_table(batch, span), spare + thread * cache.dim);
    }
  };
  if (batch.tokens > kFewTokens) return pool.run(layer.kv_heads * runs, write_run);
  for (int kv_head = 0; kv_head < layer.kv_heads; ++kv_head) write_run(kv_head, 0);
}

}  // namespace tokenmill::TOKENMILL_ISA
