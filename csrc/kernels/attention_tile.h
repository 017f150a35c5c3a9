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

struct ContextTile {
  // Past the end of the context, the last block repeats. The second half is the next tile.
  const Half* keys[2 * kTileBlocks];
  size_t dim, values_offset;
};

// The most vectors, a power of two, that each of `rows` queries can accumulate in registers.
constexpr int vectors_for(int rows) {
  int vectors = 8;
  while (vectors * rows > kAccumulators) vectors /= 2;
  return vectors;
}

template <int Rows>
INLINE void score_keys(const ContextTile& tile, const float* queries, int head_dim, int count,
                       float (*scores)[kContextTile]) {
  constexpr int kVectors = vectors_for(Rows);
  for (int first = 0; first < count; first += kVectors * kLanes) {
    const Half* keys[kVectors];
    UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int token = first + v * kLanes;
      keys[v] =
          kVectors * kLanes >= kBlockSize
              ? tile.keys[first / kBlockSize + v * kLanes / kBlockSize] + v * kLanes % kBlockSize
              : tile.keys[token / kBlockSize] + token % kBlockSize;
    }
    F32 sums[Rows][kVectors] = {};
    for (size_t k = 0; k < size_t(head_dim); k += 2) {
      UNROLL
      for (int v = 0; v < kVectors; v += kBlockSize / kLanes) {
        __builtin_prefetch(keys[v] + tile.values_offset + k * kBlockSize, 0, 2);
      }
      UNROLL
      for (int i = 0; i < 2 * kVectors; ++i) {
        const int v = i % kVectors;
        const F32 key = load_half(keys[v] + (k + i / kVectors) * kBlockSize);
        UNROLL
        for (int row = 0; row < Rows; ++row) {
          sums[row][v] = fma(key, splat(queries[row * tile.dim + k + i / kVectors]), sums[row][v]);
        }
      }
    }
    UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) {
      store(scores[i / kVectors] + first + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
    }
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
template <int Rows, int Vectors>
INLINE void sum_values(const ContextTile& tile, const float (*weights)[kContextTile], int count,
                       size_t first, float* partials, size_t stride) {
  for (; first + Vectors * kLanes <= tile.dim; first += Vectors * kLanes) {
    F32 sums[Rows][Vectors] = {};
    for (int block = 0; block * kBlockSize < count; ++block) {
      const Half* values = tile.keys[block] + tile.values_offset + first;
      const Half* next_keys = tile.keys[block + kTileBlocks] + first;
      const int end = min(count, (block + 1) * kBlockSize);
      for (int token = block * kBlockSize; token < end; ++token) {
        UNROLL
        for (int v = 0; v < Vectors; ++v) {
          if (v * kLanes % 32 == 0) __builtin_prefetch(next_keys + v * kLanes, 0, 2);
          const F32 value = load_half(values + v * kLanes);
          UNROLL
          for (int row = 0; row < Rows; ++row) {
            sums[row][v] = fma(value, splat(weights[row][token]), sums[row][v]);
          }
        }
        values += tile.dim;
        next_keys += tile.dim;
      }
    }
    UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int row = i / Vectors, v = i % Vectors;
      store(partials + row * stride + first + v * kLanes, sums[row][v]);
    }
  }
  if constexpr (Vectors * kLanes > kRowAlignment) {
    sum_values<Rows, Vectors / 2>(tile, weights, count, first, partials, stride);
  }
}

// Query `row` sees the first `visible[row]` tokens of the tile; the last query sees the most.
template <int Rows>
__attribute__((noinline)) void attend_tile(const ContextTile& tile, const float* queries,
                                           int head_dim, const int* visible, float* partials,
                                           size_t stride) {
  alignas(64) float scores[Rows][kContextTile];
  const int count = visible[Rows - 1];
  score_keys<Rows>(tile, queries, head_dim, count, scores);
  for (int row = 0; row < Rows; ++row) {
    store(partials + row * stride + tile.dim, weigh(scores[row], visible[row], count));
  }
  sum_values<Rows, vectors_for(Rows)>(tile, scores, count, 0, partials, stride);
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
