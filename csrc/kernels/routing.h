// Chooses one token's experts from its router logits, and weighs them.
#pragma once

#include "nonlinear.h"

namespace tokenmill::TOKENMILL_ISA {

// The indices of the `top_k` largest keys, largest first. They differ even if keys are NaN.
inline void find_largest(const float* keys, int count, int top_k, int32_t* chosen) {
  int found = 0;
  for (int index = 0; index < count; ++index) {
    int place = found;
    for (; place > 0 && keys[index] > keys[chosen[place - 1]]; --place) {
      if (place < top_k) chosen[place] = chosen[place - 1];
    }
    if (place < top_k) chosen[place] = index;
    found = min(found + 1, top_k);
  }
}

// Sets the keys of all but the best groups to minus infinity.
inline void keep_best_groups(const Router& router, float* keys, float* group_keys) {
  const int size = router.count / router.groups;
  for (int group = 0; group < router.groups; ++group) {
    const float* own = keys + group * size;
    int32_t best[2];
    find_largest(own, size, 2, best);
    group_keys[group] = own[best[0]] + own[best[1]];
  }
  for (int group = 0; group < router.groups; ++group) {
    int better = 0;
    for (int other = 0; other < router.groups; ++other) {
      better += group_keys[other] > group_keys[group] ||
                (group_keys[other] == group_keys[group] && other < group);
    }
    if (better < router.top_groups) continue;
    for (int i = 0; i < size; ++i) keys[group * size + i] = -kInfinity;
  }
}

// `spare` has room for a float for each expert and for each group.
inline void route(const Router& router, const float* logits, float* spare, int32_t* chosen,
                  float* weights) {
  const int count = router.count, top_k = router.top_k;
  const float* keys = logits;
  if (router.selection_bias || router.groups > 1) {
    for (int k = 0; k < count; k += kLanes) {
      F32 key = gated_by(splat(1), load_first(logits + k, count - k));
      if (router.selection_bias) key += load_first(router.selection_bias + k, count - k);
      store_first(spare + k, key, count - k);
    }
    if (router.groups > 1) keep_best_groups(router, spare, spare + count);
    keys = spare;
  }
  find_largest(keys, count, top_k, chosen);

  const auto weight = [&](int expert) {
    if (router.sigmoid) return gated_by(splat(1), splat(logits[expert]))[0];
    return exp2(splat((logits[expert] - logits[chosen[0]]) * kLog2E))[0];
  };
  float total = 0;
  for (int i = 0; i < top_k; ++i) total += weights[i] = weight(chosen[i]);
  if (router.sigmoid) {
    total = router.renormalize ? total + router.eps : 1;
  } else if (!router.renormalize) {
    total = 0;
    for (int expert = 0; expert < count; ++expert) total += weight(expert);
  }
  for (int i = 0; i < top_k; ++i) {
    weights[i] = weights[i] / total * router.scale;
    if (router.expert_scales) weights[i] *= router.expert_scales[chosen[i]];
  }
}

}  // namespace tokenmill::TOKENMILL_ISA
