// The softmax of a few queries over one tile of the context, and the merging of tiles.
#pragma once

#include "cache.h"
#include "nonlinear.h"

namespace tokenmill::TOKENMILL_ISA {

// A softmax over part of the context is `dim` weighted sums of values, followed by this.
struct Normalizer {
  float largest;  // The highest score; weights are 2^(score - largest).
  float total;    // Of the weights.
};

// To multiples of a power of two.
INLINE Visible widened(Visible seen, int multiple) {
  return {seen.begin & -multiple, round_up(seen.end, multiple)};
}

// One query's terms by relative position, which are natural logarithms.
struct RelativeBias {
  const float* middle;  // The term of its own position. There are `reach` on each side.
  int reach;
  int own;  // Its position, counted from the tile's first.
};

INLINE void add_bias(float* scores, Visible covered, RelativeBias bias) {
  for (int token = covered.begin; token < covered.end; token += kLanes) {
    const int offset = token - bias.own;
    F32 terms = {};
    if (offset >= -bias.reach && offset <= bias.reach + 1 - kLanes) {
      terms = load(bias.middle + offset);
    } else {
      for (int lane = 0; lane < kLanes; ++lane) {
        terms[lane] = bias.middle[min(max(offset + lane, -bias.reach), bias.reach)];
      }
    }
    store(scores + token, fma(terms, splat(kLog2E), load(scores + token)));
  }
}

// Caps the `covered` scores, hides those that are not `visible`, and returns each lane's highest.
INLINE F32 mask_scores(float* scores, Visible visible, Visible covered, float cap) {
  const auto [begin, end] = covered;
  for (int token = begin; cap && token < end; token += kLanes) {
    store(scores + token, soft_cap(load(scores + token), cap));
  }
  for (int token = begin; token < visible.begin; ++token) scores[token] = -kInfinity;
  for (int token = visible.end; token < end; ++token) scores[token] = -kInfinity;
  F32 highest = splat(-kInfinity);
  for (int token = begin; token < end; token += kLanes) {
    highest = max(load(scores + token), highest);
  }
  return highest;
}

// Turns masked scores into weights, and returns their total.
INLINE float weigh(float* scores, Visible covered, float largest) {
  F32 total = {};
  for (int token = covered.begin; token < covered.end; token += kLanes) {
    const F32 weights = exp2(load(scores + token) - largest);
    store(scores + token, weights);
    total += weights;
  }
  return sum_of(total);
}

// Within 4e-6 of 2^x, for x up to 0, which is enough for weights that get 16 bits. It is 0 from -40
// down and for a NaN, so that no product becomes subnormal.
INLINE F32 rough_exp2(F32 x) {
  const F32 shifted = x + 0x1.8p23f;  // Its low bits are the nearest integer.
  const F32 fraction = x - (shifted - 0x1.8p23f);
  constexpr float kSeries[] = {9.5700967e-3f, 5.5917860e-2f, 2.4024745e-1f, 6.9312181e-1f,
                               9.9999926e-1f};  // A minimax fit.
  F32 power = splat(kSeries[0]);
  UNROLL
  for (int n = 1; n < 5; ++n) power = fma(power, fraction, splat(kSeries[n]));
  return F32((U32(power) + (U32(shifted) << 23)) & U32(x > -40));
}

// For each lane.
struct WeightSums {
  F32 total;    // Of the weights.
  F32 squares;  // Of the weights times the values' scales.
};

// Turns masked scores into weights times the values' scales, which are finite.
INLINE WeightSums weigh_scaled(float* scores, Visible covered, float largest, const float* scales) {
  F32 total = {}, squares = splat(0x1p-110f);
  for (int token = covered.begin; token < covered.end; token += kLanes) {
    const F32 weights = rough_exp2(load(scores + token) - largest);
    const F32 scaled = weights * load(scales + token);
    store(scores + token, scaled);
    total += weights;
    squares = fma(scaled, scaled, squares);
  }
  return {total, squares};
}

INLINE void round_weights(const float* weights, Visible covered, float per_step, int16_t* codes) {
  for (int token = covered.begin; token < covered.end; token += kLanes) {
    store_narrow(codes + token, round_to_int(load(weights + token) * per_step));
  }
}

// One over the total weight, with that of a sink whose score is a natural logarithm.
INLINE float inverse_total(Normalizer sum, float sink) {
  const F32 own = splat(sum.largest), other = splat(sink * kLog2E), largest = max(own, other);
  const F32 keep = exp2(own - largest);
  return (keep / fma(keep, splat(sum.total), exp2(other - largest)))[0];
}

// Takes the softmaxes over one more tile into the states of up to kLanes consecutive queries.
INLINE void merge_tile(float* states, const float* partials, int count, size_t dim, size_t stride) {
  F32 old = {}, added = {};
  for (int i = 0; i < count; ++i) {
    const I32 lane = lane_indices() == i;
    old = lane ? splat(load<Normalizer>(states + i * stride + dim).largest) : old;
    added = lane ? splat(load<Normalizer>(partials + i * stride + dim).largest) : added;
  }
  const F32 largest = max(old, added), keep = exp2(old - largest), take = exp2(added - largest);
  for (int i = 0; i < count; ++i, states += stride, partials += stride) {
    const float kept = keep[i], taken = take[i];
    const float total = load<Normalizer>(states + dim).total * kept +
                        load<Normalizer>(partials + dim).total * taken;
    store(states + dim, Normalizer{largest[i], total});
    for (size_t k = 0; k < dim; k += kLanes) {
      store(states + k, fma(load(states + k), splat(kept), load(partials + k) * taken));
    }
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
