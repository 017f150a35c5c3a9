// Attention over latents: one KV head, whose values are the first part of its keys.
#pragma once

#include "attention.h"

namespace tokenmill::TOKENMILL_ISA {

// As `CacheWriter`. Latent and rotary parts differ greatly in size, so each has its own scale.
template <class F>
class LatentWriter {
 public:
  using Code = typename F::Code;

  LatentWriter(const Attention& layer, const Batch& batch, float* queries, const LatentRows& rows)
      : layer_(layer), batch_(batch), cache_(layer), rows_(rows), queries_(queries) {}

  void run(Pool& pool, float* spare) const {
    const int tokens = batch_.tokens, chunks = pool.chunks_for_balance(tokens);
    pool.run(chunks, [&](int chunk, int thread) {
      const auto first = [&](int64_t index) { return tokens * index / chunks; };
      write_tokens(0, first(chunk), first(chunk + 1), spare + thread * cache_.key_dim());
    });
  }

  void write_tokens(int, int begin, int end, float* spare) const {
    for (int token = begin, span = 0; token < end; ++token) {
      while (batch_.span_offsets[span + 1] <= token) ++span;
      for (int head = 0; head < layer_.heads; ++head) write_query(token, head, spare);
      write_latent(token, block_table(batch_, span), spare);
    }
  }

 private:
  KERNEL void write_query(int token, int head, float* spare) const {
    const int dim = cache_.dim, query_dim = rows_.queries.width / layer_.heads;
    float* query = queries_ + (size_t(token) * layer_.heads + head) * cache_.query_stride();
    gather(token, rows_.absorbed.row(token) + head * layer_.head_dim,
           rows_.queries.row(token) + (head + 1) * query_dim - layer_.rotary_dim,
           layer_.scale * kLog2E, F::kInteger ? spare : query);
    if constexpr (F::kInteger) {
      encode_query<F>(spare, dim, query);
      encode_query<F>(spare + dim, cache_.rotary, query + query_floats<F>(dim));
    }
  }

  KERNEL void write_latent(int token, const int32_t* table, float* spare) const {
    const int dim = cache_.dim, position = batch_.positions[token], slot = position % kBlockSize;
    const float* source = rows_.latents.row(token);
    normalize(layer_.key_norm, source, layer_.head_dim, spare);
    gather(token, spare, source + layer_.head_dim, 1, spare);
    Code* keys = cache_.keys(0, table[position / kBlockSize]);
    Half* scales = cache_.scales(keys);
    encode_key<F>(spare, dim, F::kLargestValue, keys, scales, slot);
    encode_key<F>(spare + dim, cache_.rotary, F::kLargestKey, keys + dim * kBlockSize,
                  scales + kBlockSize, slot);
  }

  // Scales both parts, pads each with zeros, and rotates the second.
  void gather(int token, const float* latent, const float* rotary, float factor,
              float* target) const {
    copy_padded(latent, layer_.head_dim, factor, target, cache_.dim);
    copy_padded(rotary, layer_.rotary_dim, factor, target + cache_.dim, cache_.rotary);
    rotate(target + cache_.dim, rows_.angles.row(token), layer_.rotary_dim / 2);
  }

  const Attention& layer_;
  const Batch& batch_;
  const Cache<F> cache_;
  const LatentRows& rows_;
  float* queries_;
};

inline void attend_latents(Pool& pool, const Attention& layer, const Batch& batch,
                           const LatentRows& rows, Rows out) {
  with_cache_format(layer.format, [&]<class F>() {
    AttentionStep<Latent<F>>(pool, layer, batch, out).template run<LatentWriter>(rows);
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
