// Sampling and scoring in a few passes over the logits, with no sort.
// backends/torch/sampler.py is the definition.
#pragma once

#include <algorithm>

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr float kLargestLogit = 1e30f;

// One number per token. Those from `size` to the next multiple of kLanes never win anything.
struct Row {
  float* values;
  int size;

  template <class Visit>
  INLINE void scan(const Visit& visit) const {
    for (int token = 0; token < size; token += kLanes) visit(token, load(values + token));
  }

  float largest() const {
    F32 best = splat(-kInfinity);
    scan([&](int, F32 x) { best = max(x, best); });
    return max_of(best);
  }

  int first_equal(float value) const {
    int token = 0;
    while (token + kLanes < size && !any(load(values + token) == value)) token += kLanes;
    while (token + 1 < size && values[token] != value) ++token;
    return token;
  }

  float sum_above(float floor) const {
    F32 sum = {};
    scan([&](int, F32 x) { sum += x > floor ? x : F32{}; });
    return sum_of(sum);
  }
};

struct Candidate {
  float value;
  int token;

  // "Less" is better, so the top of a heap is the worst that it holds.
  bool operator<(const Candidate& other) const {
    return value > other.value || (value == other.value && token < other.token);
  }
};

// Leaves the best `count` tokens in `heap`.
inline void select_best(Row row, int count, Candidate* heap) {
  for (int token = 0; token < count; ++token) heap[token] = {row.values[token], token};
  std::make_heap(heap, heap + count);
  row.scan([&](int first, F32 x) {
    if (!any(x > heap[0].value)) return;
    for (int token = max(first, count); token < min(first + kLanes, row.size); ++token) {
      if (row.values[token] <= heap[0].value) continue;
      std::pop_heap(heap, heap + count);
      heap[count - 1] = {row.values[token], token};
      std::push_heap(heap, heap + count);
    }
  });
}

INLINE U32 mix(U32 x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// The token with the highest weight / noise, among those whose weight is above `floor`.
inline int race(Row weights, float floor, uint64_t key) {
  double best = 0;
  int winner = 0;
  F32 bar = {};
  weights.scan([&](int first, F32 weight) {
    if (!any(weight > floor)) return;
    const U32 counters = U32(lane_indices() + first) + uint32_t(key);
    const I32 bits = I32(mix(mix(counters) ^ uint32_t(key >> 32)) >> 1);
    // The noise exceeds its uniform number, so nearly every token loses without a logarithm.
    const I32 hopeful = (weight > floor) & (weight > to_float(bits) * bar);
    if (!any(hopeful)) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!hopeful[lane]) continue;
      const double score = weight[lane] / -__builtin_log1p((bits[lane] + 0.5) * -0x1p-31);
      if (score > best) best = score, winner = first + lane;
    }
    bar = splat(best * 0x1.FFFp-32);
  });
  return winner;
}

inline float just_below(float x) { return x > 0 ? __builtin_nextafterf(x, 0) : 0; }

// Overwrites `row`.
inline int draw(Row row, const SamplingBatch& draws, int index, Candidate* heap) {
  for (int edit = draws.edit_offsets[index]; edit < draws.edit_offsets[index + 1]; ++edit) {
    float& x = row.values[draws.edit_tokens[edit]];
    const float penalty = draws.edit_values[2 * edit], shift = draws.edit_values[2 * edit + 1];
    x = min(max((x > 0 ? x / penalty : x * penalty) + shift, -kLargestLogit), kLargestLogit);
  }
  if (draws.mask_rows[index] >= 0) {
    const uint32_t* mask = draws.masks + size_t(draws.mask_rows[index]) * ceil_div(row.size, 32);
    row.scan([&](int token, F32 x) {
      const U32 bits = splat_bits(mask[token / 32] >> token % 32) >> U32(lane_indices());
      store(row.values + token, (bits & 1) != 0 ? x : splat(-kInfinity));
    });
  }
  const float largest = row.largest(), temperature = draws.temperatures[index];
  const int top_k = draws.top_ks[index];
  if (temperature == 0 || top_k == 1) return row.first_equal(largest);

  const float slope = kLog2E / temperature;
  row.scan([&](int token, F32 x) { store(row.values + token, exp2((x - largest) * slope)); });
  float floor = just_below(draws.min_ps[index]);
  if (top_k > 0 && top_k < row.size) {
    select_best(row, top_k, heap);
    floor = max(floor, just_below(heap[0].value));
  }
  if (draws.top_ps[index] >= 1) return race(row, floor, draws.noise_keys[index]);
  // A winner of all that lies in the nucleus is also the winner of the nucleus. One outside rules
  // out every token that is no likelier, so few rounds are needed.
  const float nucleus = draws.top_ps[index] * row.sum_above(floor);
  while (true) {
    const int token = race(row, floor, draws.noise_keys[index]);
    floor = row.values[token];
    const float likelier = row.sum_above(floor);
    if (likelier == 0 || likelier < nucleus) return token;
  }
}

inline void score(Row row, int index, int num_top, const SamplerOutput& drawn, Candidate* heap) {
  const int token = drawn.token_ids[index];
  const float largest = row.largest(), own = row.values[token];
  F32 total = {};
  I32 ahead = {};
  row.scan([&](int first, F32 x) {
    total += exp2((x - largest) * kLog2E);
    ahead -= (x > own) | ((x == own) & (lane_indices() + first < token));
  });
  const float log_total = __builtin_logf(sum_of(total));
  drawn.logprobs[index] = own - largest - log_total;
  drawn.ranks[index] = sum_of(ahead) + 1;
  if (num_top == 0) return;
  select_best(row, num_top, heap);
  std::sort_heap(heap, heap + num_top);
  for (size_t i = 0, first = size_t(index) * drawn.top_width; i < size_t(num_top); ++i) {
    drawn.top_ids[first + i] = heap[i].token;
    drawn.top_logprobs[first + i] = heap[i].value - largest - log_total;
  }
}

inline void sample(Pool& pool, Rows logits, const SamplingBatch& draws,
                   const SamplerOutput& drawn) {
  const size_t padded = round_up(logits.width, kRowAlignment);
  const size_t per_thread = padded * (sizeof(float) + sizeof(Candidate));
  std::byte* scratch = pool.scratch(per_thread * pool.threads());
  pool.run(logits.count, [&](int index, int thread) {
    const Row raw = {logits.data + index * logits.stride, logits.width};
    raw.scan([&](int token, F32 x) {
      store(raw.values + token, clamp(x, -kLargestLogit, kLargestLogit));
    });
    for (size_t token = raw.size; token < padded; ++token) raw.values[token] = -kInfinity;

    float* copy = reinterpret_cast<float*>(scratch + per_thread * thread);
    Candidate* heap = reinterpret_cast<Candidate*>(copy + padded);
    const bool scored = draws.num_top[index] >= 0;
    int token = draws.targets[index];
    if (token < 0) {
      if (scored) std::memcpy(copy, raw.values, padded * sizeof(float));
      token = draw(scored ? Row{copy, raw.size} : raw, draws, index, heap);
    }
    drawn.token_ids[index] = token;
    if (scored) score(raw, index, draws.num_top[index], drawn, heap);
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
