// A few queries against one tile of the context. No query's result depends on the others.
#pragma once

#include "cache.h"
#include "nonlinear.h"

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

// Tokens of a tile.
struct Visible {
  int begin, end;
};

// Before a window and past the end of a context, the nearest block within repeats.
struct TileBlocks {
  const Half* keys[kTileBlocks];
};

struct ContextTile {
  TileBlocks blocks, upcoming;
  size_t dim, values_offset;
  float soft_cap;  // In the units of the scores; 0 for none.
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

template <int Rows, class Ahead>
INLINE void score_keys(const ContextTile& tile, Ahead& ahead, const float* queries, int head_dim,
                       Visible seen, float (*scores)[kContextTile]) {
  constexpr int kVectors = vectors_for(Rows), kPerBlock = kBlockSize / kLanes;
  constexpr int kBlocks = ceil_div(kVectors, kPerBlock);
  const size_t dim = tile.dim;
  for (int first = seen.begin & -(kVectors * kLanes); first < seen.end;
       first += kVectors * kLanes) {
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

// Turns the `seen` scores into weights, which are zero for the tokens that are not `visible`.
INLINE Normalizer weigh(float* scores, Visible visible, Visible seen, float cap) {
  const int begin = seen.begin & -kLanes, end = round_up(seen.end, kLanes);
  for (int token = begin; cap && token < end; token += kLanes) {
    store(scores + token, soft_cap(load(scores + token), cap));
  }
  for (int token = begin; token < visible.begin; ++token) scores[token] = -kInfinity;
  for (int token = visible.end; token < end; ++token) scores[token] = -kInfinity;
  F32 highest = splat(-kInfinity), total = {};
  for (int token = begin; token < end; token += kLanes)
    highest = max(load(scores + token), highest);
  const float largest = max_of(highest);
  for (int token = begin; token < end; token += kLanes) {
    const F32 weights = exp2(load(scores + token) - largest);
    store(scores + token, weights);
    total += weights;
  }
  return {largest, sum_of(total)};
}

// Dimensions from `first` on, in runs of Vectors vectors, then of half as many for what is left.
template <int Rows, int Vectors, class Ahead>
INLINE void sum_values(const ContextTile& tile, Ahead& ahead, const float (*weights)[kContextTile],
                       Visible seen, size_t first, float* partials, size_t stride) {
  for (; first + Vectors * kLanes <= tile.dim; first += Vectors * kLanes) {
    F32 sums[Rows][Vectors] = {};
    for (int token = seen.begin; token < seen.end;) {
      const unsigned block = token / unsigned(kBlockSize), slot = token % unsigned(kBlockSize);
      const Half* values = tile.blocks.keys[block] + tile.values_offset + slot * tile.dim + first;
      for (const int end = min<int>(seen.end, (block + 1) * kBlockSize); token < end; ++token) {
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
    sum_values<Rows, Vectors / 2>(tile, ahead, weights, seen, first, partials, stride);
  }
}

// Both ends of `visible` ascend from query to query. No value is read that none of them sees.
template <int Rows, class Ahead>
KERNEL void attend_tile(const ContextTile& tile, const float* queries, int head_dim,
                        const Visible* visible, float* partials, size_t stride) {
  alignas(64) float scores[Rows][kContextTile];
  const Visible seen = {visible[0].begin, visible[Rows - 1].end};
  Ahead ahead(tile);
  score_keys<Rows>(tile, ahead, queries, head_dim, seen, scores);
  for (int row = 0; row < Rows; ++row) {
    store(partials + row * stride + tile.dim,
          weigh(scores[row], visible[row], seen, tile.soft_cap));
  }
  sum_values<Rows, vectors_for(Rows)>(tile, ahead, scores, seen, 0, partials, stride);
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
