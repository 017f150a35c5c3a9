// A small matmul for each head. One thread takes a band of one head's rows from start to end.
#pragma once

#include "matmul.h"

namespace tokenmill::TOKENMILL_ISA {

// Head `h` reads the start of the h-th of equal parts of `x`, and fills that part of `out`. All
// matrices have one shape and one format.
template <class W>
void matmul_heads_as(Pool& pool, const Matrix* matrices, const Adapters* adapters, int heads,
                     Rows x, Rows out) {
  const int band = min(24 * kTileRows, x.count), bands = ceil_div(x.count, band);
  const Layout<W> layout(*matrices);
  const Deltas most(*adapters, {nullptr, band});
  const size_t spare_bytes = round_up(Matmul<W>::spare_bytes(layout) + most.spare_bytes(), 64);
  const size_t bytes = round_up(spare_bytes + most.bytes() + Inputs<W>::bytes(layout, band), 64);
  std::byte* scratch = pool.scratch(pool.threads() * bytes);
  pool.run(heads * bands, [&](int chunk, int thread) {
    const int head = chunk / bands, first = chunk % bands * band;
    const auto part = [&](Rows whole, int width) {
      return Rows{whole.row(first) + head * (whole.width / heads), min(band, whole.count - first),
                  width, whole.stride};
    };
    const Rows inputs = part(x, matrices->inputs);
    Adapters own = adapters[head];
    if (own.count) own.row_slots += first;
    std::byte* spare = scratch + thread * bytes;
    Deltas deltas(own, inputs);
    const int shrinks = deltas.plan(spare + spare_bytes);
    const Finish plain;
    const Matmul<W> stages(matrices[head], plain, shrinks ? &deltas : nullptr,
                           spare + spare_bytes + most.bytes(), part(out, matrices->outputs));
    const int tiles = stages.tiles();
    for (int tile = 0; tile < tiles; ++tile) stages.prepare(inputs, nullptr, tile, 0, 1, spare);
    for (int task = 0; task < shrinks; ++task) deltas.shrink(task);
    for (int panel = 0; panel < layout.panels; ++panel) stages.multiply(panel, 0, tiles, spare);
  });
}

inline void matmul_heads(Pool& pool, const Matrix* matrices, const Adapters* adapters, int heads,
                         Rows x, Rows out) {
  if (x.count == 0) return;
  with_format(matrices->format,
              [&]<class W>() { matmul_heads_as<W>(pool, matrices, adapters, heads, x, out); });
}

}  // namespace tokenmill::TOKENMILL_ISA
