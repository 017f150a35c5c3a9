// A few queries against one tile of the context. No query's result depends on the others.
#pragma once

#include "attention_softmax.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kQueryRows = min(6, kAccumulators / 2);

// Inner loops take this many steps at once: 16 dimensions of integer keys, or a block of values.
template <class F>
constexpr int kSteps = F::kInteger ? kBlockSize / F::kPerStep : 1;
static_assert(kBlockSize == kRowAlignment);

// Before a window and past the end of a context, the nearest block within repeats.
template <class F>
struct TileBlocks {
  typename F::Code* keys[kTileBlocks];
};

template <class F>
struct ContextTile {
  INLINE const typename F::Code* values(unsigned block) const {
    if constexpr (kIsLatent<F>) return latent_values + block * kBlockSize * cache.dim;
    return cache.values(blocks.keys[block]);
  }

  Cache<F> cache;
  TileBlocks<F> blocks, upcoming;
  int key_steps;                    // Those that cover a key.
  float soft_cap;                   // In the units of the scores; 0 for none.
  typename F::Code* latent_values;  // A thread's own copy of the blocks, laid out as values.
};

// Fetches the upcoming tile at the pace at which this one is read, a line from each block in turn,
// so that memory sees several streams.
template <class F>
class Lookahead {
 public:
  explicit Lookahead(const ContextTile<F>& tile) : blocks_(tile.upcoming) {
    if constexpr (F::kInteger) {
      for (auto* keys : blocks_.keys) __builtin_prefetch(tile.cache.scales(keys), 0, 2);
    }
  }

  template <int Vectors>
  INLINE void advance() {
    constexpr size_t kCodes = kSteps<F> * Vectors * kLanes * F::kPerStep;
    constexpr size_t kBytes = kCodes * sizeof(typename F::Code), kLine = 64;
    constexpr size_t kLines = ceil_div(kBytes, kLine);
    const size_t first = calls_++ * kBytes / kLine;
    UNROLL
    for (size_t i = 0; i < kLines; ++i) {
      const size_t line = first + i;
      const auto* block = reinterpret_cast<const std::byte*>(blocks_.keys[line % kTileBlocks]);
      __builtin_prefetch(block + line / kTileBlocks * kLine, 0, 2);
    }
  }

 private:
  const TileBlocks<F>& blocks_;
  size_t calls_ = 0;
};

// For the later queries of a piece, which find the upcoming tile already fetched.
struct NoLookahead {
  template <class Tile>
  explicit NoLookahead(const Tile&) {}

  template <int Vectors>
  INLINE void advance() {}
};

// The most vectors, a power of two, that each of `rows` queries can accumulate in registers. An
// integer product may need a register more than a float one.
template <class F>
constexpr int vectors_for(int rows) {
  int vectors = 8;
  while (vectors * rows + (F::kInteger && rows < vectors) > kAccumulators) vectors /= 2;
  return vectors;
}

template <class F>
using Sum = std::conditional_t<F::kInteger, U32, F32>;

// One step: `inputs` is a lane's worth for the first row, and `codes(v)` a vector's worth.
template <class F, int Rows, int Vectors, class Codes>
INLINE void add_step(Sum<F> (&sums)[Rows][Vectors], const void* inputs, size_t row_bytes,
                     const Codes& codes) {
  const auto* first = static_cast<const std::byte*>(inputs);
  const auto input = [&](int row) { return load<uint32_t>(first + row * row_bytes); };
  add_outer_product(
      sums, [&](int row) { return Sum<F>(splat_bits(input(row))); },
      [&](int v) { return F::load(codes(v)); },
      [](Sum<F> sum, Sum<F> a, Sum<F> b) {
        if constexpr (F::kInteger) {
          return dot_words(sum, a, b);
        } else {
          return fma(a, b, sum);
        }
      });
}

// The scales of some tokens of a block: from 0 on those of the keys, and then those of the values.
template <class F>
INLINE F32 load_scales(const ContextTile<F>& tile, unsigned token, int offset) {
  const Half* scales = tile.cache.scales(tile.blocks.keys[token / kBlockSize]);
  return F32(load_u16(scales + offset + token % kBlockSize) << 16);
}

// With Rotary, it adds the scores of the second part of integer latents.
template <class F, int Rows, bool Rotary = false, class Ahead>
INLINE void score_keys(const ContextTile<F>& tile, Ahead& ahead, const float* queries, Visible seen,
                       float (*scores)[kContextTile]) {
  constexpr int kVectors = vectors_for<F>(Rows), kPerBlock = kBlockSize / kLanes;
  constexpr int kBlocks = ceil_div(kVectors, kPerBlock);
  const size_t stride = tile.cache.query_stride(), skipped = Rotary ? tile.cache.dim : 0;
  const int steps = Rotary ? tile.cache.rotary / F::kPerStep : tile.key_steps;
  if constexpr (Rotary) queries += query_floats<F>(skipped);
  for (int first = seen.begin & -(kVectors * kLanes); first < seen.end;
       first += kVectors * kLanes) {
    const typename F::Code* keys[kBlocks];
    UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      keys[i] = tile.blocks.keys[first / kBlockSize + i] + skipped * kBlockSize +
                first % kBlockSize * F::kPerStep;
    }
    Sum<F> sums[Rows][kVectors] = {};
    const float* query = queries;
    for (const float* end = queries + steps; query < end;) {
      UNROLL
      for (int step = 0; step < kSteps<F>; ++step, ++query) {
        add_step<F>(sums, query, stride * sizeof(float), [&](int v) {
          return keys[v / kPerBlock] + v % kPerBlock * kLanes * F::kPerStep;
        });
        UNROLL
        for (int i = 0; i < kBlocks; ++i) keys[i] += kBlockSize * F::kPerStep;
      }
      ahead.template advance<kVectors>();
    }
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int token = first + v * kLanes;
      const F32 key_scales = F::kInteger ? load_scales(tile, token, Rotary * kBlockSize) : F32{};
      UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Sum<F> sum = sums[row][v];
        const F32 score =
            F::kInteger ? to_float(I32(sum)) * key_scales * query[row * stride] : F32(sum);
        store(scores[row] + token, Rotary ? load(scores[row] + token) + score : score);
      }
    }
  }
}

// Dimensions from `first` on, in runs of Vectors vectors, then of half as many for what is left.
// Integer weights have a scale for each row, and cover whole blocks.
template <class F, int Rows, int Vectors, class Ahead>
INLINE void sum_values(const ContextTile<F>& tile, Ahead& ahead,
                       const typename F::Input (*weights)[kContextTile], const float* scales,
                       Visible seen, size_t first, float* partials, size_t stride) {
  const size_t dim = tile.cache.dim;
  for (; first + Vectors * kLanes <= dim; first += Vectors * kLanes) {
    Sum<F> sums[Rows][Vectors] = {};
    for (int token = seen.begin; token < seen.end;) {
      const unsigned block = token / unsigned(kBlockSize), slot = token % unsigned(kBlockSize);
      const auto* values = tile.values(block) + slot * dim + first * F::kPerStep;
      const int end =
          F::kInteger ? token + kBlockSize : min<int>(seen.end, (block + 1) * kBlockSize);
      while (token < end) {
        UNROLL
        for (int step = 0; step < kSteps<F>; ++step, token += F::kPerStep) {
          add_step<F>(sums, weights[0] + token, sizeof *weights,
                      [&](int v) { return values + v * kLanes * F::kPerStep; });
          values += dim * F::kPerStep;
        }
        if constexpr (!kIsLatent<F>) ahead.template advance<Vectors>();
      }
    }
    each<Rows, Vectors>([&](int row, int v) {
      const Sum<F> sum = sums[row][v];
      store(partials + row * stride + first + v * kLanes,
            F::kInteger ? to_float(I32(sum)) * scales[row] : F32(sum));
    });
  }
  if constexpr (Vectors * kLanes > kRowAlignment) {
    sum_values<F, Rows, Vectors / 2>(tile, ahead, weights, scales, seen, first, partials, stride);
  }
}

// Both ends of `visible` ascend from query to query. No float value is read that none of them sees.
// `biases` is null for a layer without any.
template <class F, int Rows, class Ahead>
KERNEL void attend_tile(const ContextTile<F>& tile, const float* queries, const Visible* visible,
                        const RelativeBias* biases, float* partials, size_t stride) {
  constexpr int kVectors = vectors_for<F>(Rows);
  alignas(64) float scores[Rows][kContextTile];
  const Visible seen = {visible[0].begin, visible[Rows - 1].end};
  const Visible covered = widened(seen, F::kInteger ? kBlockSize : kLanes);
  Ahead ahead(tile);
  score_keys<F, Rows>(tile, ahead, queries, covered, scores);
  if constexpr (kIsLatent<F> && F::kInteger)
    score_keys<F, Rows, true>(tile, ahead, queries, covered, scores);
  for (int row = 0; biases && row < Rows; ++row) add_bias(scores[row], covered, biases[row]);

  // Folding a vector is a long chain of instructions, so the rows' folds come together.
  Normalizer normalizers[Rows];
  F32 highest[Rows];
  for (int row = 0; row < Rows; ++row) {
    highest[row] = mask_scores(scores[row], visible[row], covered, tile.soft_cap);
  }
  UNROLL
  for (int row = 0; row < Rows; ++row) normalizers[row].largest = max_of(highest[row]);
  if constexpr (F::kInteger) {
    alignas(64) float value_scales[kContextTile];
    alignas(64) int16_t codes[Rows][kContextTile];
    for (int token = covered.begin; token < covered.end; token += kLanes) {
      // A slot that holds no token may hold anything.
      store(value_scales + token,
            clamp(load_scales(tile, token, kIsLatent<F> ? 0 : kBlockSize), 0, 65504));
    }
    WeightSums sums[Rows];
    for (int row = 0; row < Rows; ++row) {
      sums[row] = weigh_scaled(scores[row], covered, normalizers[row].largest, value_scales);
    }
    float scales[Rows], inverses[Rows];
    UNROLL
    for (int row = 0; row < Rows; ++row) {  // A row's codes get a norm of kLargestInput.
      const float norm = __builtin_sqrtf(sum_of(sums[row].squares));
      normalizers[row].total = sum_of(sums[row].total);
      scales[row] = norm * (1 / F::kLargestInput);
      inverses[row] = F::kLargestInput / norm;
    }
    for (int row = 0; row < Rows; ++row) {
      round_weights(scores[row], covered, inverses[row], codes[row]);
    }
    sum_values<F, Rows, kVectors>(tile, ahead, codes, scales, covered, 0, partials, stride);
  } else {
    for (int row = 0; row < Rows; ++row) {
      normalizers[row].total = weigh(scores[row], covered, normalizers[row].largest);
    }
    sum_values<F, Rows, kVectors>(tile, ahead, scores, nullptr, seen, 0, partials, stride);
  }
  for (int row = 0; row < Rows; ++row) {
    store(partials + row * stride + tile.cache.dim, normalizers[row]);
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
