// Sampling and scoring in a few passes over the logits, with no sort.
// backends/torch/sampler.py is the definition.
#pragma once

#include <algorithm>

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr float kLargestLogit = 1e30f;
constexpr float kLargestScaled = 1e38f;  // After the temperature.

struct Winner {
  double score;
  int token;
};

// A stretch of the vocabulary, which starts at a multiple of kRowAlignment.
struct Part {
  template <class Visit>
  INLINE void scan(const Visit& visit) const {
    for (int token = begin; token < end; token += kLanes) visit(token, load(values + token));
  }

  const float* values;
  int begin, end;
};

// One number per token. Those from `size` to the next multiple of kLanes never win anything.
struct Row {
  static constexpr int kMostParts = 32;

  float* values;
  int size;
  Pool* pool;  // If not null, its threads share the passes whose results do not depend on order.

  template <class Visit>
  INLINE void scan(const Visit& visit) const {
    Part{values, 0, size}.scan(visit);
  }

  // Calls `visit(part, index)` for parts that cover the row in order, and returns their number.
  template <class Visit>
  int share(const Visit& visit) const {
    if (!pool) {
      visit(Part{values, 0, size}, 0);
      return 1;
    }
    const int parts = pool->chunks_for_balance(min<int>(size / Pool::kLeastNumbers, kMostParts));
    const int length = round_up(ceil_div(size, parts), kRowAlignment);
    pool->run(parts, [&](int index, int) {
      visit(Part{values, index * length, min((index + 1) * length, size)}, index);
    });
    return parts;
  }

  // Replaces each vector by `change(first token, vector)`.
  template <class Change>
  void transform(const Change& change) const {
    share([&](Part part, int) {
      part.scan(
          [change, target = values](int token, F32 x) { store(target + token, change(token, x)); });
    });
  }

  // The first token with the highest score, where `best_of(part)` gives that of a part.
  template <class BestOf>
  Winner best(const BestOf& best_of) const {
    Winner winners[kMostParts];
    const int parts = share([&](Part part, int index) { winners[index] = best_of(part); });
    Winner winner = winners[0];
    for (int index = 1; index < parts; ++index) {
      if (winners[index].score > winner.score) winner = winners[index];
    }
    return winner;
  }

  // The largest number, and the start of the first part that has it.
  Winner largest() const {
    return best([](Part part) {
      F32 most = splat(-kInfinity);
      part.scan([&](int, F32 x) { most = max(x, most); });
      return Winner{max_of(most), part.begin};
    });
  }

  int first_equal(float value, int token) const {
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
inline Winner race(Part weights, float floor, uint64_t key) {
  double best = 0;
  int winner = 0;
  float bar = 0;
  weights.scan([&](int first, F32 weight) {
    if (!any(weight > floor)) return;
    const U32 counters = U32(lane_indices() + first) + uint32_t(key);
    const I32 bits = I32(mix(mix(counters) ^ uint32_t(key >> 32)) >> 1);
    // The noise exceeds its uniform number, so nearly every token loses without a logarithm.
    const I32 hopeful = (weight > floor) & (weight > to_float(bits) * bar);
    if (!any(hopeful)) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!hopeful[lane] || !(weight[lane] > float(bits[lane]) * bar)) continue;
      const double score = weight[lane] / -__builtin_log1p((bits[lane] + 0.5) * -0x1p-31);
      if (score > best) best = score, winner = first + lane, bar = best * 0x1.FFFp-32;
    }
  });
  return {best, winner};
}

inline int race(Row weights, float floor, uint64_t key) {
  return weights.best([&](Part part) { return race(part, floor, key); }).token;
}

inline float just_below(float x) { return x > 0 ? __builtin_nextafterf(x, 0) : 0; }

// See `first_timestamps` in backends/batch.py.
inline void prefer_timestamps(Row row, int first) {
  const int boundary = first / kRowAlignment * kRowAlignment;
  F32 most = splat(-kInfinity), total = {};
  Part{row.values, 0, first}.scan(
      [&](int token, F32 x) { most = lane_indices() + token < first ? max(x, most) : most; });
  const float best = max(max_of(most), -kLargestLogit);
  Part{row.values, boundary, row.size}.scan([&](int token, F32 x) {
    const F32 weights = exp2(clamp(x - best, -100, 1) * kLog2E);
    total += lane_indices() + token < first ? F32{} : weights;
  });
  if (sum_of(total) > 1) std::fill_n(row.values, first, -kInfinity);
}

inline void edit_and_mask(Row row, const SamplingBatch& draws, int index) {
  for (int edit = draws.edit_offsets[index]; edit < draws.edit_offsets[index + 1]; ++edit) {
    float& x = row.values[draws.edit_tokens[edit]];
    const float penalty = draws.edit_values[2 * edit], shift = draws.edit_values[2 * edit + 1];
    x = min(max((x > 0 ? x / penalty : x * penalty) + shift, -kLargestLogit), kLargestLogit);
  }
  if (draws.mask_rows[index] >= 0) {
    const uint32_t* mask = draws.masks + size_t(draws.mask_rows[index]) * ceil_div(row.size, 32);
    row.transform([=](int token, F32 x) {
      const U32 bits = splat_bits(mask[token / 32] >> token % 32) >> U32(lane_indices());
      return (bits & 1) != 0 ? x : splat(-kInfinity);
    });
  }
  if (draws.first_timestamps && draws.first_timestamps[index]) {
    prefer_timestamps(row, draws.first_timestamps[index]);
  }
}

// Whether a token of this weight is among the fewest that together weigh `nucleus`.
inline bool in_nucleus(Row weights, float weight, float nucleus) {
  const float likelier = weights.sum_above(weight);
  return likelier == 0 || likelier < nucleus;
}

// Turns logits into weights. Those above the result pass `min_p` and `top_k`.
inline float weigh(Row row, float largest, const SamplingBatch& draws, int index, Candidate* heap) {
  const float slope = kLog2E / draws.temperatures[index];
  row.transform([=](int, F32 x) { return exp2((x - largest) * slope); });
  const float floor = just_below(draws.min_ps[index]);
  const int top_k = draws.top_ks[index];
  if (top_k <= 0 || top_k >= row.size) return floor;
  select_best(row, top_k, heap);
  return max(floor, just_below(heap[0].value));
}

// Overwrites `row`.
inline int draw(Row row, const SamplingBatch& draws, int index, Candidate* heap) {
  edit_and_mask(row, draws, index);
  const Winner top = row.largest();
  if (draws.temperatures[index] == 0 || draws.top_ks[index] == 1) {
    return row.first_equal(top.score, top.token);
  }
  float floor = weigh(row, top.score, draws, index, heap);
  if (draws.top_ps[index] >= 1) return race(row, floor, draws.noise_keys[index]);
  // A winner of all that lies in the nucleus is also the winner of the nucleus. One outside rules
  // out every token that is no likelier, so few rounds are needed.
  const float nucleus = draws.top_ps[index] * row.sum_above(floor);
  while (true) {
    const int token = race(row, floor, draws.noise_keys[index]);
    floor = row.values[token];
    if (in_nucleus(row, floor, nucleus)) return token;
  }
}

// The floor that cuts all outside the nucleus. Positive floats are in the order of their bits.
inline float nucleus_floor(Row weights, float floor, float top_p) {
  const float nucleus = top_p * weights.sum_above(floor);
  uint32_t outside = __builtin_bit_cast(uint32_t, floor),
           inside = __builtin_bit_cast(uint32_t, 2.f);
  while (outside + 1 < inside) {
    const uint32_t middle = (outside + inside) / 2;
    (in_nucleus(weights, __builtin_bit_cast(float, middle), nucleus) ? inside : outside) = middle;
  }
  return __builtin_bit_cast(float, outside);
}

// Makes `row` the logits that `draw` draws from. `weights` is scratch.
inline void process(Row row, Row weights, const SamplingBatch& draws, int index, Candidate* heap) {
  edit_and_mask(row, draws, index);
  const float temperature = draws.temperatures[index];
  if (temperature == 0) return;
  std::memcpy(weights.values, row.values, round_up(row.size, kRowAlignment) * sizeof(float));
  float floor = weigh(weights, row.largest().score, draws, index, heap);
  if (draws.top_ps[index] < 1) floor = nucleus_floor(weights, floor, draws.top_ps[index]);
  if (floor == 0) floor = -1;  // A weight that is too small for a float has not been cut,
  float least = -kInfinity;    // except by `top_k`.
  if (const int top_k = draws.top_ks[index]; top_k > 0 && top_k < row.size) {
    select_best(row, top_k, heap);
    least = heap[0].value;
  }
  row.transform([=](int token, F32 x) {
    const F32 scaled = clamp(x / temperature, -kLargestScaled, kLargestScaled);
    const I32 is_kept = (load(weights.values + token) > floor) & (x > -kInfinity);
    // Two logits can have one weight, and then `draw` keeps both.
    const I32 in_top = floor > 0 ? is_kept : x >= least;
    return is_kept & in_top ? scaled : splat(-kInfinity);
  });
}

inline void score(Row row, const SamplingBatch& draws, int index, const SamplerOutput& drawn,
                  Candidate* heap) {
  const int token = drawn.token_ids[index], num_top = draws.num_top[index];
  const float largest = draws.scores_logits ? 0 : row.largest().score, own = row.values[token];
  F32 total = {};
  I32 ahead = {};
  row.scan([&](int first, F32 x) {
    total += exp2((x - largest) * kLog2E);
    ahead -= (x > own) | ((x == own) & (lane_indices() + first < token));
  });
  const float log_total = draws.scores_logits ? 0 : __builtin_logf(sum_of(total));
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
  const auto sample_row = [&](int index, int thread, Pool* shared) {
    const Row raw = {logits.data + index * logits.stride, logits.width, shared};
    raw.transform([](int, F32 x) { return clamp(x, -kLargestLogit, kLargestLogit); });
    for (size_t token = raw.size; token < padded; ++token) raw.values[token] = -kInfinity;

    float* copy = reinterpret_cast<float*>(scratch + per_thread * thread);
    Candidate* heap = reinterpret_cast<Candidate*>(copy + padded);
    const bool scored = draws.num_top[index] >= 0;
    int token = draws.targets[index];
    if (token < 0) {
      if (scored) std::memcpy(copy, raw.values, padded * sizeof(float));
      const Row work = {copy, raw.size, shared};
      token = draw(scored ? work : raw, draws, index, heap);
      if (scored && draws.scores_processed) process(raw, work, draws, index, heap);
    }
    drawn.token_ids[index] = token;
    if (scored) score(raw, draws, index, drawn, heap);
  };
  if (logits.count == 1) return sample_row(0, 0, &pool);
  pool.run(logits.count, [&](int index, int thread) { sample_row(index, thread, nullptr); });
}

}  // namespace tokenmill::TOKENMILL_ISA
