// Carries some columns of one head's state through a span, a token at a time.
//
// The columns of a state never meet, so a *strip* of them is one task, and is small enough to stay
// in the first-level cache. A head's state is [strip][key_dim][the strip's columns].
#pragma once

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

// Each vector of a strip takes three registers: its update and two sums.
constexpr int kScanVectors = kAccumulators >= 24 ? 4 : 2;
constexpr int kScanWidth = kScanVectors * kLanes;

// One strip and one span. The pointers are to the span's first token.
struct Strip {
  int tokens, key_dim;
  int columns;           // Those that are not padding.
  const float* queries;  // [token][query, key][key_stride]
  size_t key_stride;
  const float* decays;  // [token][decay, gain of the update][head_stride]
  size_t head_stride;
  float skip;
  float* values;  // [token][value_stride]. Each is replaced by its output.
  size_t value_stride;
  const float* source;  // The state before the first token.
  const int32_t* targets;
  float* slots;  // This strip in slot 0.
  size_t slot_stride;
  float* spare;           // Takes the state after a token that has no target.
  const float* upcoming;  // The next task's source, to be fetched.
};

// One pass over the state for each token: it decays, is updated, is multiplied by the query and,
// under the delta rule, by the next token's key. The first token's key takes a pass of its own,
// which sums in the same order, so no bit depends on where a span starts.
template <bool Delta, int Vectors>
KERNEL void scan_strip(const Strip& given) {
  constexpr int kWidth = Vectors * kLanes, kTokensAhead = 4;
  // The first pass and the last share the fetching, so that memory is never idle while decoding.
  constexpr int kFetched = Delta ? kWidth / 2 : kWidth;
  const Strip strip = given;
  const float *from = strip.source, *upcoming = strip.upcoming;
  const auto fetch = [&](int row) __attribute__((always_inline)) {
    prefetch<2>(upcoming + row * kFetched, kFetched * sizeof(float));
  };

  F32 recalled[Vectors] = {};  // key @ state, before the decay
  if constexpr (Delta) {
    const float* key = strip.queries + strip.key_stride;
    for (int row = 0; row < strip.key_dim; ++row) {
      fetch(row);
      each<1, Vectors>([&](int, int v) {
        recalled[v] = fma(splat(key[row]), load(from + row * kWidth + v * kLanes), recalled[v]);
      });
    }
    upcoming += strip.key_dim * kFetched;
  }

  const auto advance = [&]<bool Recalls, bool Fetches>(int token) {
    const float *query = strip.queries + token * 2 * strip.key_stride,
                *key = query + strip.key_stride, *next_key = key + 2 * strip.key_stride;
    const float* decays = strip.decays + token * 2 * strip.head_stride;
    const F32 decay = splat(decays[0]), gain = splat(decays[strip.head_stride]);
    float* values = strip.values + token * strip.value_stride;
    if (token + kTokensAhead < strip.tokens) {
      prefetch(values + kTokensAhead * strip.value_stride, kWidth * sizeof(float));
      prefetch(query + kTokensAhead * 2 * strip.key_stride, 2 * strip.key_stride * sizeof(float));
      prefetch(decays + kTokensAhead * 2 * strip.head_stride, 1);
      prefetch(decays + (kTokensAhead * 2 + 1) * strip.head_stride, 1);
    }
    const int target = strip.targets[token];
    float* to = target < 0 ? strip.spare : strip.slots + target * strip.slot_stride;

    F32 updates[Vectors], outputs[Vectors];
    each<1, Vectors>([&](int, int v) {
      const F32 value = load_first(values + v * kLanes, strip.columns - v * kLanes);
      updates[v] = gain * (Delta ? fma(-decay, recalled[v], value) : value);
      outputs[v] = Delta ? F32{} : value * strip.skip;
      recalled[v] = F32{};
    });
    for (int row = 0; row < strip.key_dim; ++row) {
      if constexpr (Fetches) fetch(row);
      const F32 q = splat(query[row]), k = splat(key[row]);
      const F32 next = Recalls ? splat(next_key[row]) : F32{};
      each<1, Vectors>([&](int, int v) {
        const F32 state = fma(k, updates[v], decay * load(from + row * kWidth + v * kLanes));
        store(to + row * kWidth + v * kLanes, state);
        outputs[v] = fma(q, state, outputs[v]);
        if constexpr (Recalls) recalled[v] = fma(next, state, recalled[v]);
      });
    }
    each<1, Vectors>([&](int, int v) {
      store_first(values + v * kLanes, outputs[v], strip.columns - v * kLanes);
    });
    from = to;
  };
  for (int token = 0; token + 1 < strip.tokens; ++token) {
    advance.template operator()<Delta, false>(token);
  }
  advance.template operator()<false, true>(strip.tokens - 1);
}

}  // namespace tokenmill::TOKENMILL_ISA
