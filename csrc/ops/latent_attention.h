// Attention over latents, and the matmuls of each head before and after it.
#pragma once

#include "matmul.h"
#include "norm.h"

namespace tokenmill::ops {

inline void matmul_heads(Tape& tape, std::vector<PackedMatrix> weights,
                         std::vector<DeltaArrays> deltas, const Input& lora_slots, Buffer x,
                         Buffer out) {
  const int64_t heads = weights.size();
  require(heads > 0 && x.axis == out.axis && x.width % heads == 0, "matmul_heads: wrong shape");
  std::vector<Matrix> matrices;
  for (const PackedMatrix& each : weights) {
    const Matrix &matrix = each.on(tape), &first = weights[0].matrix;
    require(!matrix.gated && matrix.inputs == first.inputs && matrix.inputs * heads <= x.width &&
                matrix.outputs * heads == out.width,
            "matmul_heads: wrong shape");
    require(matrix.format == first.format && matrix.group == first.group,
            "matmul_heads: the heads differ in format");
    matrices.push_back(matrix);
  }
  for (const DeltaArrays& part : deltas) {
    require(deltas.size() == weights.size() && part.inputs() == matrices[0].inputs &&
                part.slots() == deltas[0].slots() && part.max_rank() == deltas[0].max_rank() &&
                lora_slots.axis == x.axis,
            "matmul_heads: wrong adapter slots");
  }
  const int input = deltas.empty() ? -1 : tape.use_input(lora_slots, -1, deltas[0].slots());
  tape.record({x, out}, [=](const Step& step) {
    std::vector<Adapters> adapters(weights.size());
    for (size_t head = 0; head < deltas.size(); ++head) {
      adapters[head] = adapters_of(step, input, x.axis, deltas[head], &deltas[head].view, 1);
    }
    step.kernels.matmul_heads(step.pool, matrices.data(), adapters.data(), heads, step.rows(x),
                              step.rows(out));
  });
}

inline void attend_latents(Tape& tape, Array<uint16_t, 3> cache, CacheFormat format, int group,
                           int heads, float scale, NormLayer norm, Buffer absorbed, Buffer queries,
                           Buffer latents, Buffer angles, Buffer out) {
  const int rotary = angles.width, dim = latents.width - rotary;
  require(heads > 0 && dim > 0 && rotary > 0 && rotary % 2 == 0 && out.is_like(absorbed) &&
              out.width == int64_t(heads) * dim && queries.width % heads == 0 &&
              queries.width / heads >= rotary && norm.fits(dim),
          "attend_latents: wrong shape");
  for (const Buffer& buffer : {queries, latents, angles, out}) {
    require(buffer.axis == Axis::kToken, "attend_latents: wrong axis");
  }
  require(cache.shape(0) == 1 &&
              cache.shape(2) * sizeof(uint16_t) == latent_block_bytes(format, dim, rotary),
          "attend_latents: wrong cache shape");
  const int blocks = int(cache.shape(1));
  tape.use_cache(group, blocks);
  tape.record({absorbed, queries, latents, angles, out}, [=](const Step& step) {
    std::byte* memory = reinterpret_cast<std::byte*>(cache.data());
    Attention layer = {heads, 1, dim, scale, format, memory, blocks};
    layer.key_norm = norm.view();
    layer.rotary_dim = rotary;
    const LatentRows rows = {step.rows(absorbed), step.rows(queries), step.rows(latents),
                             step.rows(angles)};
    step.kernels.attend_latents(step.pool, layer, step.batch(group), rows, step.rows(out));
  });
}

inline const Binding kLatentAttention([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def("matmul_heads", matmul_heads, "weights"_a, "deltas"_a, "lora_slots"_a, "x"_a, "out"_a,
           "Each head's matrix reads the start of its part of `x`. `deltas` may be empty.");
  tape.def("attend_latents", attend_latents, "cache"_a.noconvert(), "format"_a, "group"_a,
           "heads"_a, "scale"_a, "norm"_a, "absorbed"_a, "queries"_a, "latents"_a, "angles"_a,
           "out"_a, "See `LatentRows` in csrc/kernels.h.");
});

}  // namespace tokenmill::ops
