// A gated causal convolution over the last few tokens, for each channel alone.
#pragma once

#include "cache.h"

namespace tokenmill::TOKENMILL_ISA {

// `gated` is the input gates, the output gates and the values, side by side. Every tap is read back
// from the cache, so a token's bits do not depend on where its span starts.
inline void short_conv(Pool& pool, const ShortConv& layer, const Batch& batch, Rows gated,
                       Rows out) {
  constexpr int kTokensPerChunk = 16, kFewTokens = 4;
  const int width = out.width;

  const auto cached = [&](const int32_t* table, int position, int page) {
    const size_t block = size_t(page) * layer.blocks + table[position / kBlockSize];
    return layer.cache + block * layer.block_stride + position % kBlockSize * layer.page_width;
  };
  // Calls `visit(token, table, page, first channel, channels)` for each token's share of each page.
  const auto for_each_row = [&](const auto& visit) {
    const auto run = [&](int chunk, int) {
      const int begin = chunk * kTokensPerChunk, end = min(begin + kTokensPerChunk, batch.tokens);
      for (int token = begin, span = 0; token < end; ++token) {
        while (batch.span_offsets[span + 1] <= token) ++span;
        for (int page = 0, done = 0; done < layer.channels; ++page, done += layer.page_width) {
          visit(token, block_table(batch, span), page, layer.first_channel + done,
                min(layer.page_width, layer.channels - done));
        }
      }
    };
    if (batch.tokens <= kFewTokens) return run(0, 0);
    pool.run(ceil_div(batch.tokens, kTokensPerChunk), run);
  };

  // The whole batch is written first, since a span may go on from a block that another fills.
  // Attention may get these blocks next, and needs their contents to be finite.
  for_each_row([&](int token, const int32_t* table, int page, int first, int count) {
    const float *gates = gated.row(token) + first, *values = gates + 2 * width;
    Half* row = cached(table, batch.positions[token], page);
    for (int k = 0; k < count; k += kLanes) {
      const F32 input = load_first(gates + k, count - k) * load_first(values + k, count - k);
      store_half(row + k, clamp_to_half(input));
    }
  });

  for_each_row([&](int token, const int32_t* table, int page, int first, int count) {
    const int oldest = batch.positions[token] + 1 - layer.taps;
    const float* gates = gated.row(token) + width + first;
    for (int k = 0; k < count; k += kLanes) {
      F32 sum = layer.bias ? load_first(layer.bias + first + k, count - k) : F32{};
      for (int tap = max(0, -oldest); tap < layer.taps; ++tap) {
        const F32 weight = load_first(layer.weight + size_t(tap) * width + first + k, count - k);
        sum = fma(load_half(cached(table, oldest + tap, page) + k), weight, sum);
      }
      store_first(out.row(token) + first + k, sum * load_first(gates + k, count - k), count - k);
    }
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
