// Paged attention.
#pragma once

#include "matrix.h"
#include "norm.h"

namespace tokenmill::ops {

inline void attend(Tape& tape, Array<uint16_t, 3> cache, CacheFormat format, int group, int heads,
                   int kv_heads, int head_dim, float scale, int window, float soft_cap, bool causal,
                   std::optional<NormLayer> query_norm, std::optional<NormLayer> key_norm,
                   Maybe<float> sinks, Buffer qkv, std::optional<Buffer> angles, Buffer out) {
  const int64_t dim = head_dim;
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && dim > 0 && window >= 0 &&
              qkv.width == (heads + 2 * int64_t(kv_heads)) * dim && out.width == heads * dim &&
              qkv.axis == Axis::kToken && out.axis == Axis::kToken &&
              (!angles || (angles->width <= dim && angles->axis == Axis::kToken)),
          "attend: wrong shape");
  require(cache.shape(0) == size_t(kv_heads) &&
              cache.shape(2) * sizeof(uint16_t) == block_bytes(format, dim),
          "attend: wrong cache shape");
  require((!query_norm || query_norm->fits(dim)) && (!key_norm || key_norm->fits(dim)),
          "attend: wrong norm");
  require(!sinks || sinks->size() == size_t(heads), "attend: wrong sinks");
  const int blocks = int(cache.shape(1));
  tape.use_cache(group, blocks);
  tape.record({qkv, angles.value_or(qkv), out}, [=](const Step& step) {
    std::byte* memory = reinterpret_cast<std::byte*>(cache.data());
    Attention layer = {heads,  kv_heads, head_dim, scale,    format,
                       memory, blocks,   window,   soft_cap, causal};
    if (query_norm) layer.query_norm = query_norm->view();
    if (key_norm) layer.key_norm = key_norm->view();
    layer.sinks = data_of(sinks);
    step.kernels.attend(step.pool, layer, step.batch(group), step.rows(qkv),
                        angles ? step.rows(*angles) : Rows{}, step.rows(out));
  });
}

inline const Binding kAttention([](nb::module_& module, nb::class_<Tape>& tape) {
  nb::enum_<CacheFormat>(module, "CacheFormat")
      .value("FLOAT16", CacheFormat::kFloat16)
      .value("INT16", CacheFormat::kInt16)
      .value("INT8", CacheFormat::kInt8);
  module.def("block_bytes", block_bytes, "format"_a, "head_dim"_a, "For one KV head.");
  tape.def(
      "attend", attend, "cache"_a.noconvert(), "format"_a, "group"_a, "heads"_a, "kv_heads"_a,
      "head_dim"_a, "scale"_a, "window"_a, "soft_cap"_a, "causal"_a, "query_norm"_a.none(),
      "key_norm"_a.none(), "sinks"_a.noconvert().none(), "qkv"_a, "angles"_a.none(), "out"_a,
      "`cache` is [KV heads, blocks, `block_bytes` / 2]. A window or a soft cap of 0 is none.");
});

}  // namespace tokenmill::ops
