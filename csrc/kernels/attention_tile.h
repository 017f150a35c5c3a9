// A few queries against one tile of the context. No query's result depends on the others.
#pragma once

#include "cache.h"

namespace tokenmill::TOKENMILL_ISA {

// Tiles start at multiples of this position.
constexpr int kContextTile = 128;
constexpr int kTileBlocks = kContextTile / kBlockSize;
constexpr int kQueryRows = min(6, kAccumulators / 2);

// A softmax over part of the context is `dim` weighted sums of values, followed by this.
struct Normalizer {
  float largest;  // The highest score; weights are 2^(score - largest).
  float total;    // Of the weights.
};

// Past the end of a context, its last block repeats.
struct TileBlocks {
  const Half* keys[kTileBlocks];
};

struct ContextTile {
  TileBlocks blocks, upcoming;
  size_t dim, values_offset;
};

// Fetches the upcoming tile at the pace at which this one is read, a line from each block in turn,
// so that memory sees several streams.
class Lookahead {
 public:
  explicit Lookahead(const ContextTile& tile) : blocks_(tile.upcoming) {}

  template <int Vectors>
  INLINE void advance() {
    constexpr size_t kBytes = Vectors * kLanes * sizeof(Half), kLine = 64;
    UNROLL
    for (size_t i = 0; i < kBytes; i += kLine) {
      const size_t line = (bytes_ + i) / kLine;
      const Half* block = blocks_.keys[line % kTileBlocks];
      __builtin_prefetch(block + line / kTileBlocks * (kLine / sizeof(Half)), 0, 2);
    }
    bytes_ += kBytes;
  }

 private:
  const TileBlocks& blocks_;
  size_t bytes_ = 0;
};

// For the later queries of a run, which find the upcoming tile already fetched.
struct NoLookahead {
  explicit NoLookahead(const ContextTile&) {}

  template <int Vectors>
  INLINE void advance() {}
};

// The most vectors, a power of two, that each of `rows` queries can accumulate in registers.
constexpr int vectors_for(int rows) {
  int vectors = 8;
  while (vectors * rows > kAccumulators) vectors /= 2;
  return vectors;
}

// sums[row][v] += scalar(row) * vector(v). The shorter side is held in registers.
template <int Rows, int Vectors, class Scalar, class Vector>
INLINE void add_outer_product(F32 (&sums)[Rows][Vectors], const Scalar& scalar,
                              const Vector& vector) {
  constexpr bool kHoldRows = Rows < Vectors;
  constexpr int kHeld = min(Rows, Vectors), kPassing = max(Rows, Vectors);
  F32 held[kHeld];
  UNROLL
  for (int i = 0; i < kHeld; ++i) held[i] = kHoldRows ? splat(scalar(i)) : vector(i);
  UNROLL
  for (int j = 0; j < kPassing; ++j) {
    const F32 passing = kHoldRows ? vector(j) : splat(scalar(j));
    UNROLL
    for (int i = 0; i < kHeld; ++i) {
      F32& sum = kHoldRows ? sums[i][j] : sums[j][i];
      sum = fma(held[i], passing, sum);
    }
  }
}

template <int Rows, class Ahead>
INLINE void score_keys(const ContextTile& tile, Ahead& ahead, const float* queries, int head_dim,
                       int count, float (*scores)[kContextTile]) {
  constexpr int kVectors = vectors_for(Rows), kPerBlock = kBlockSize / kLanes;
  constexpr int kBlocks = ceil_div(kVectors, kPerBlock);
  const size_t dim = tile.dim;
  for (int first = 0; first < count; first += kVectors * kLanes) {
    const Half* keys[kBlocks];
    UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      keys[i] = tile.blocks.keys[first / kBlockSize + i] + first % kBlockSize;
    }
    F32 sums[Rows][kVectors] = {};
    for (const float *query = queries, *end = queries + head_dim; query < end; ++query) {
      add_outer_product(
          sums, [&](int row) { return query[row * dim]; },
          [&](int v) { return load_half(keys[v / kPerBlock] + v % kPerBlock * kLanes); });
      UNROLL
      for (int i = 0; i < kBlocks; ++i) keys[i] += kBlockSize;
      ahead.template advance<kVectors>();
    }
    each<Rows, kVectors>(
        [&](int row, int v) { store(scores[row] + first + v * kLanes, sums[row][v]); });
  }
}

// Turns the first `count` scores into weights, of which those from `visible` on are zero.
INLINE Normalizer weigh(float* scores, int visible, int count) {
  for (int token = max(visible, 0); token < round_up(count, kLanes); ++token) {
    scores[token] = -kInfinity;
  }
  F32 highest = splat(-kInfinity), total = {};
  for (int token = 0; token < count; token += kLanes) highest = max(load(scores + token), highest);
  const float largest = max_of(highest);
  for (int token = 0; token < count; token += kLanes) {
    const F32 weights = exp2(load(scores + token) - largest);
    store(scores + token, weights);
    total += weights;
  }
  return {largest, sum_of(total)};
}

// Dimensions from `first` on, in runs of Vectors vectors, then of half as many for what is left.
template <int Rows, int Vectors, class Ahead>
INLINE void sum_values(const ContextTile& tile, Ahead& ahead, const float (*weights)[kContextTile],
                       int count, size_t first, float* partials, size_t stride) {
  for (; first + Vectors * kLanes <= tile.dim; first += Vectors * kLanes) {
    F32 sums[Rows][Vectors] = {};
    for (int block = 0; block * kBlockSize < count; ++block) {
      const Half* values = tile.blocks.keys[block] + tile.values_offset + first;
      const int end = min(count, (block + 1) * kBlockSize);
      for (int token = block * kBlockSize; token < end; ++token) {
        add_outer_product(
            sums, [&](int row) { return weights[row][token]; },
            [&](int v) { return load_half(values + v * kLanes); });
        ahead.template advance<Vectors>();
        values += tile.dim;
      }
    }
    each<Rows, Vectors>(
        [&](int row, int v) { store(partials + row * stride + first + v * kLanes, sums[row][v]); });
  }
  if constexpr (Vectors * kLanes > kRowAlignment) {
    sum_values<Rows, Vectors / 2>(tile, ahead, weights, count, first, partials, stride);
  }
}

// Query `row` sees the first `visible[row]` tokens of the tile; the last query sees the most.
template <int Rows, class Ahead>
KERNEL void attend_tile(const ContextTile& tile, const float* queries, int head_dim,
                        const int* visible, float* partials, size_t stride) {
  alignas(64) float scores[Rows][kContextTile];
  const int count = visible[Rows - 1];
  Ahead ahead(tile);
  score_keys<Rows>(tile, ahead, queries, head_dim, count, scores);
  for (int row = 0; row < Rows; ++row) {
    store(partials + row * stride + tile.dim, weigh(scores[row], visible[row], count));
  }
  sum_values<Rows, vectors_for(Rows)>(tile, ahead, scores, count, 0, partials, stride);
}

// Extends the softmax in `state` by the next tile's.
INLINE void merge(float* state, const float* partial, size_t dim) {
  const auto old = load<Normalizer>(state + dim), added = load<Normalizer>(partial + dim);
  const float largest = max(old.largest, added.largest);
  const F32 keep = exp2(splat(old.largest - largest)), take = exp2(splat(added.largest - largest));
  for (size_t k = 0; k < dim; k += kLanes) {
    store(state + k, fma(load(state + k), keep, load(partial + k) * take));
  }
  store(state + dim, Normalizer{largest, old.total * keep[0] + added.total * take[0]});
}

}  // namespace tokenmill::TOKENMILL_ISA
