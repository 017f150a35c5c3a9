// Paged attention.
#pragma once

#include "matrix.h"
#include "norm.h"

namespace tokenmill::ops {

inline void attend(Tape& tape, Array<Half, 3> cache, int group, int heads, int kv_heads,
                   int head_dim, float scale, int window, float soft_cap, bool causal,
                   std::optional<NormLayer> query_norm, std::optional<NormLayer> key_norm,
                   Buffer qkv, std::optional<Buffer> angles, Buffer out) {
  const int64_t dim = head_dim;
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0 && dim > 0 && window >= 0 &&
              qkv.width == (heads + 2 * int64_t(kv_heads)) * dim && out.width == heads * dim &&
              qkv.axis == Axis::kToken && out.axis == Axis::kToken &&
              (!angles || (angles->width <= dim && angles->axis == Axis::kToken)),
          "attend: wrong shape");
  require(cache.shape(0) == size_t(kv_heads) &&
              cache.shape(2) == 2 * kBlockSize * padded(dim, kRowAlignment),
          "attend: wrong cache shape");
  require((!query_norm || query_norm->fits(dim)) && (!key_norm || key_norm->fits(dim)),
          "attend: wrong norm");
  const int blocks = int(cache.shape(1));
  tape.use_cache(group, blocks);
  tape.record({qkv, angles.value_or(qkv), out}, [=](const Step& step) {
    Attention layer = {heads,  kv_heads, head_dim, scale, cache.data(),
                       blocks, window,   soft_cap, causal};
    if (query_norm) layer.query_norm = query_norm->view();
    if (key_norm) layer.key_norm = key_norm->view();
    step.kernels.attend(step.pool, layer, step.batch(group), step.rows(qkv),
                        angles ? step.rows(*angles) : Rows{}, step.rows(out));
  });
}

inline const Binding kAttention([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("attend", attend, "cache"_a.noconvert(), "group"_a, "heads"_a, "kv_heads"_a,
           "head_dim"_a, "scale"_a, "window"_a, "soft_cap"_a, "causal"_a, "query_norm"_a.none(),
           "key_norm"_a.none(), "qkv"_a, "angles"_a.none(), "out"_a,
           "`cache` is [KV heads, blocks, 2 * BLOCK_SIZE * head_dim padded to ROW_ALIGNMENT]. A\n"
           "window or a soft cap of 0 is none.");
});

}  // namespace tokenmill::ops
