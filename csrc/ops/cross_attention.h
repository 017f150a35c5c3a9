// The two halves of attention apart: caching keys and values, and attending to cached ones.
#pragma once

#include "tape.h"

namespace tokenmill::ops {

inline Attention over_cache(Tape& tape, const Array<uint16_t, 3>& cache, CacheFormat format,
                            int group, int heads, int head_dim, float scale) {
  const int kv_heads = int(cache.shape(0)), blocks = int(cache.shape(1));
  require(kv_heads > 0 && heads % kv_heads == 0 && head_dim > 0 &&
              cache.shape(2) * sizeof(uint16_t) == block_bytes(format, head_dim),
          "cross-attention: wrong cache shape");
  tape.use_cache(group, blocks);
  std::byte* memory = reinterpret_cast<std::byte*>(cache.data());
  return {heads, kv_heads, head_dim, scale, format, memory, blocks};
}

inline void write_cache(Tape& tape, Array<uint16_t, 3> cache, CacheFormat format, int group,
                        int head_dim, Buffer kv) {
  const Attention layer = over_cache(tape, cache, format, group, 0, head_dim, 1);
  require(kv.width == 2 * int64_t(layer.kv_heads) * head_dim && kv.axis == Axis::kToken,
          "write_cache: wrong shape");
  tape.record({kv}, [=, kept = cache](const Step& step) {
    step.kernels.write_cache(step.pool, layer, step.batch(group), step.rows(kv));
  });
}

inline void cross_attend(Tape& tape, Array<uint16_t, 3> cache, CacheFormat format, int group,
                         int heads, int head_dim, float scale, int length, Buffer queries,
                         Buffer out) {
  const Attention shape = over_cache(tape, cache, format, group, heads, head_dim, scale);
  require(heads > 0 && length > 0 && queries.width == int64_t(heads) * head_dim &&
              queries.axis == Axis::kToken && queries.is_like(out),
          "cross_attend: wrong shape");
  tape.record({queries, out}, [=, kept = cache](const Step& step) {
    const Batch batch = step.batch(group);
    // The tape has checked each block table up to its span's positions.
    require(within(batch.positions, batch.tokens, length, INT32_MAX),
            "cross_attend: a token lies among the positions that it attends to");
    const std::vector<Visible> sights(batch.tokens, {0, length});
    Attention layer = shape;
    layer.sights = sights.data();
    layer.only_reads = true;
    step.kernels.attend(step.pool, layer, batch, step.rows(queries), {}, step.rows(out));
  });
}

inline const Binding kCrossAttention([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("write_cache", write_cache, "cache"_a.noconvert(), "format"_a, "group"_a, "head_dim"_a,
           "kv"_a);
  tape.def("cross_attend", cross_attend, "cache"_a.noconvert(), "format"_a, "group"_a, "heads"_a,
           "head_dim"_a, "scale"_a, "length"_a, "queries"_a, "out"_a);
});

}  // namespace tokenmill::ops
