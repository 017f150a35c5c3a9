// Paged attention.
#pragma once

#include "matrix.h"
#include "norm.h"

namespace tokenmill::ops {

// See `Sight` in backends/specs.py.
struct Sight {
  std::optional<Input> begins, ends;
  int ahead;
};

// Whatever the inputs hold, the result is as `Attention::sights` requires.
inline std::vector<Visible> sights_of(const Batch& batch, const int32_t* begins,
                                      const int32_t* ends, int ahead, int window) {
  std::vector<Visible> sights(batch.tokens);
  for (int span = 0; span < batch.spans; ++span) {
    const int stop = batch.span_offsets[span + 1], last = batch.positions[stop - 1];
    Visible seen = {0, 0};
    for (int token = batch.span_offsets[span]; token < stop; ++token) {
      const int own = batch.positions[token];
      seen.begin = std::max(
          {seen.begin, window ? own - window + 1 : 0, begins ? std::min(begins[token], own) : 0});
      seen.end = std::max({seen.end, own + 1 + std::min(ahead, last - own),
                           ends ? std::min(ends[token], last + 1) : 0});
      sights[token] = seen;
    }
  }
  return sights;
}

inline void attend(Tape& tape, Array<uint16_t, 3> cache, CacheFormat format, int group, int heads,
                   int kv_heads, int head_dim, float scale, int window, float soft_cap, bool causal,
                   std::optional<NormLayer> query_norm, std::optional<NormLayer> key_norm,
                   Maybe<float> sinks, std::optional<Array<const float, 2>> bias,
                   const std::optional<Sight>& sight, Buffer qkv, std::optional<Buffer> angles,
                   Buffer out) {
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
  require(!bias || (bias->shape(0) == size_t(heads) && bias->shape(1) % 2 &&
                    bias->shape(1) < 1 << 30 && !soft_cap),
          "attend: wrong bias");
  require(!sight || (causal && sight->ahead >= 0), "attend: wrong sight");
  const auto use = [&](const std::optional<Input>& input) {
    require(!input || input->axis == Axis::kToken, "attend: wrong sight");
    return input ? tape.use_input(*input, 0, INT32_MAX) : -1;
  };
  const int begins = sight ? use(sight->begins) : -1, ends = sight ? use(sight->ends) : -1;
  const int blocks = int(cache.shape(1));
  tape.use_cache(group, blocks);
  tape.record({qkv, angles.value_or(qkv), out}, [=](const Step& step) {
    std::byte* memory = reinterpret_cast<std::byte*>(cache.data());
    Attention layer = {heads,  kv_heads, head_dim, scale,    format,
                       memory, blocks,   window,   soft_cap, causal};
    if (query_norm) layer.query_norm = query_norm->view();
    if (key_norm) layer.key_norm = key_norm->view();
    layer.sinks = data_of(sinks);
    if (bias) layer.bias = bias->data(), layer.reach = int(bias->shape(1) / 2);
    std::vector<Visible> sights;
    if (sight) {
      const auto values = [&](int input) { return input < 0 ? nullptr : step.inputs[input]; };
      sights = sights_of(step.spans, values(begins), values(ends), sight->ahead, window);
      layer.sights = sights.data();
    }
    step.kernels.attend(step.pool, layer, step.batch(group), step.rows(qkv),
                        angles ? step.rows(*angles) : Rows{}, step.rows(out));
  });
}

inline const Binding kAttention([](nb::module_& module, nb::class_<Tape>& tape) {
  nb::enum_<CacheFormat>(module, "CacheFormat")
      .value("FLOAT16", CacheFormat::kFloat16)
      .value("INT16", CacheFormat::kInt16)
      .value("INT8", CacheFormat::kInt8);
  nb::class_<Sight>(module, "Sight")
      .def(nb::init<std::optional<Input>, std::optional<Input>, int>(), "begins"_a.none(),
           "ends"_a.none(), "ahead"_a);
  module.def("block_bytes", block_bytes, "format"_a, "head_dim"_a, "For one KV head.");
  tape.def(
      "attend", attend, "cache"_a.noconvert(), "format"_a, "group"_a, "heads"_a, "kv_heads"_a,
      "head_dim"_a, "scale"_a, "window"_a, "soft_cap"_a, "causal"_a, "query_norm"_a.none(),
      "key_norm"_a.none(), "sinks"_a.noconvert().none(), "bias"_a.noconvert().none(),
      "sight"_a.none(), "qkv"_a, "angles"_a.none(), "out"_a,
      "`cache` is [KV heads, blocks, `block_bytes` / 2]. A window or a soft cap of 0 is none.");
});

}  // namespace tokenmill::ops
