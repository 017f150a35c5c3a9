// Gated DeltaNet and Mamba-2, in three jobs: the convolution, the scan, and the gated norm.
//
// In the first two, each number of a span's state belongs to one task, which reads it from the
// source before it writes any target. So a span's source may be one of its targets.
#pragma once

#include "nonlinear.h"
#include "recurrence_scan.h"
#include "simd/subnormals.h"

namespace tokenmill::TOKENMILL_ISA {

class RecurrenceStep {
 public:
  RecurrenceStep(Pool& pool, const Recurrence& layer, const StateSlots& states, const Batch& batch,
                 Rows x, Rows out)
      : layer_(layer), states_(states), batch_(batch), x_(x), out_(out) {
    const size_t queries = size_t(layer.key_heads) * batch.tokens * 2 * key_stride_;
    const size_t decays = batch.tokens * 2 * head_stride_, spare = pool.threads() * strip_size_;
    const size_t zeros = max(strip_size_, size_t(layer.taps - 1) * channels_);
    queries_ =
        reinterpret_cast<float*>(pool.scratch((queries + decays + spare + zeros) * sizeof(float)));
    decays_ = queries_ + queries;
    spare_ = decays_ + decays;
    zeros_ = spare_ + spare;
    bool starts_empty = false;
    for (int span = 0; span < batch.spans; ++span) starts_empty |= states.sources[span] < 0;
    if (starts_empty) std::memset(zeros_, 0, zeros * sizeof(float));
  }

  // A *segment* is the channels of one head's query, key or value.
  int segments() const { return 2 * layer_.key_heads + layer_.heads; }
  int strips() const { return layer_.heads * head_strips_; }

  // Leaves queries and keys in scratch memory, and values in the output.
  KERNEL void convolve(int span, int first_segment, int end_segment) const {
    const int begin = batch_.span_offsets[span], end = batch_.span_offsets[span + 1];
    const int first = first_channel(first_segment), count = first_channel(end_segment) - first;
    const Inputs inputs = {x_, begin, source(span, layer_.matrix_floats()), layer_.taps, channels_};
    for (int token = begin; token < end; ++token) {
      for (int segment = first_segment; segment < end_segment; ++segment) {
        convolve_segment(inputs, token, segment);
      }
    }

    const auto keep = [&](int token) {
      float* kept = slot(states_.targets[token]) + layer_.matrix_floats() + first;
      for (int row = 0; row < layer_.taps - 1; ++row) {
        const float* input = inputs.row(token + row + 2 - layer_.taps) + first;
        std::memcpy(kept + size_t(row) * channels_, input, count * sizeof(float));
      }
    };
    int in_place = -1;  // It goes last, since the other targets may need the source's rows.
    for (int token = begin; token < end; ++token) {
      if (states_.targets[token] < 0) continue;
      if (states_.targets[token] == states_.sources[span]) {
        in_place = token;
      } else {
        keep(token);
      }
    }
    if (in_place >= 0) keep(in_place);
  }

  // Each head's decay, and the gain of its update: beta, or else the step.
  KERNEL void find_decays(int span) const {
    const int heads = layer_.heads;
    for (int token = batch_.span_offsets[span]; token < batch_.span_offsets[span + 1]; ++token) {
      const float* steps = x_.row(token) + channels_ + out_.width;
      float* decays = decays_ + token * 2 * head_stride_;
      for (int head = 0; head < heads; head += kLanes) {
        const auto of = [&](const float* all) { return load_first(all + head, heads - head); };
        const F32 step =
            clamp(softplus(of(steps) + of(layer_.step_bias)), layer_.least_step, layer_.most_step);
        const F32 rate = exp2(min(of(layer_.log_rate) * kLog2E, splat(126)));
        store(decays + head, exp2(rate * step * -kLog2E));
        store(decays + head_stride_ + head,
              layer_.delta ? gated_by(splat(1), of(steps + heads)) : step);
      }
    }
  }

  // Tasks count the strips of one span after another.
  void scan(int task, int thread) const {
    const int span = task / strips(), begin = batch_.span_offsets[span];
    const int head = task % strips() / head_strips_, column = task % head_strips_ * kScanWidth;
    const size_t key_head = head / (layer_.heads / layer_.key_heads);
    const int next = min(task + 1, batch_.spans * strips() - 1);
    const Strip strip = {.tokens = batch_.span_offsets[span + 1] - begin,
                         .key_dim = layer_.key_dim,
                         .columns = min(kScanWidth, layer_.value_dim - column),
                         .queries = queries_ + (key_head * batch_.tokens + begin) * 2 * key_stride_,
                         .key_stride = key_stride_,
                         .decays = decays_ + begin * 2 * head_stride_ + head,
                         .head_stride = head_stride_,
                         .skip = layer_.skip ? layer_.skip[head] : 0,
                         .values = out_.row(begin) + head * layer_.value_dim + column,
                         .value_stride = out_.stride,
                         .source = source(span, strip_offset(task)),
                         .targets = states_.targets + begin,
                         .slots = states_.data + strip_offset(task),
                         .slot_stride = states_.stride,
                         .spare = spare_ + thread * strip_size_,
                         .upcoming = source(next / strips(), strip_offset(next))};
    with_constant<kScanVectors>(ceil_div(strip.columns, kLanes), [&]<int Vectors>() {
      layer_.delta ? scan_strip<true, Vectors>(strip) : scan_strip<false, Vectors>(strip);
    });
  }

  // Gates and normalizes one group of a token's outputs, in the rule's order.
  KERNEL void finish(int token, int group) const {
    const int width = layer_.norm_group, first = group * width;
    float* outputs = out_.row(token) + first;
    const float* gates = x_.row(token) + channels_ + first;
    const auto gated = [&](F32 output, int k) {
      const F32 gate = load_first(gates + k, width - k);
      return output * gated_by(gate, gate);
    };
    const bool gates_first = !layer_.delta || !layer_.gain;
    F32 squares = {};
    for (int k = 0; k < width; k += kLanes) {
      prefetch(gates + k + x_.stride, 1);
      prefetch(outputs + k + out_.stride, 1);
      F32 output = load_first(outputs + k, width - k);
      if (gates_first) store_first(outputs + k, output = gated(output, k), width - k);
      squares = fma(output, output, squares);
    }
    if (!layer_.gain) return;
    const float scale = 1 / __builtin_sqrtf(sum_of(squares) / width + layer_.eps);
    for (int k = 0; k < width; k += kLanes) {
      const F32 output = load_first(outputs + k, width - k) * scale *
                         load_first(layer_.gain + first + k, width - k);
      store_first(outputs + k, gates_first ? output : gated(output, k), width - k);
    }
  }

 private:
  static constexpr int kTogether = 4, kChannelsAhead = 256;

  // The convolution's inputs for one span. Those before its first token come from its source.
  struct Inputs {
    const float* row(int token) const {
      return token >= begin ? x.row(token) : kept + size_t(token - begin + taps - 1) * channels;
    }

    Rows x;
    int begin;
    const float* kept;
    int taps, channels;
  };

  int first_channel(int segment) const {
    const int keys = min(segment, 2 * layer_.key_heads);
    return keys * layer_.key_dim + (segment - keys) * layer_.value_dim;
  }

  float* slot(int index) const { return states_.data + index * states_.stride; }

  const float* source(int span, size_t offset) const {
    return states_.sources[span] < 0 ? zeros_ : slot(states_.sources[span]) + offset;
  }

  size_t strip_offset(int task) const {
    const size_t head = task % strips() / head_strips_;
    return head * layer_.head_floats() + task % head_strips_ * strip_size_;
  }

  void convolve_segment(const Inputs& inputs, int token, int segment) const {
    const int key_heads = layer_.key_heads, first = first_channel(segment);
    const bool is_value = segment >= 2 * key_heads, is_key = segment >= key_heads;
    const int width = is_value ? layer_.value_dim : layer_.key_dim;
    const size_t row = size_t(segment - is_key * key_heads) * batch_.tokens + token;
    float* results = is_value ? out_.row(token) + (segment - 2 * key_heads) * width
                              : queries_ + (2 * row + is_key) * key_stride_;
    F32 squares = {};
    // SiLU is a long chain of instructions, so whole vectors go several at a time.
    const auto mix = [&]<int Vectors>(int k, int lanes) {
      const auto of = [&](const float* all, int v) {
        return load_first(all + first + k + v * kLanes, lanes);
      };
      prefetch(x_.row(token + 1) + first + k, sizeof(F32[Vectors]));
      prefetch(results + k + (is_value ? out_.stride : 2 * key_stride_), sizeof(F32[Vectors]));
      F32 sums[Vectors] = {};
      if (layer_.conv_bias)
        each<1, Vectors>([&](int, int v) { sums[v] = of(layer_.conv_bias, v); });
      for (int tap = 0; tap < inputs.taps; ++tap) {
        const float* weights = layer_.conv_weight + size_t(tap) * channels_;
        const float* row = inputs.row(token + tap + 1 - inputs.taps);
        if (token == inputs.begin) {  // Only then do they come from memory.
          prefetch(row + first + k + kChannelsAhead, sizeof(F32[Vectors]));
          prefetch(weights + first + k + kChannelsAhead, sizeof(F32[Vectors]));
        }
        each<1, Vectors>([&](int, int v) { sums[v] = fma(of(row, v), of(weights, v), sums[v]); });
      }
      each<1, Vectors>([&](int, int v) {
        const F32 result = gated_by(sums[v], sums[v]);
        squares = fma(result, result, squares);
        store_first(results + k + v * kLanes, result, lanes);
      });
    };
    int done = 0;
    for (; done + kTogether * kLanes <= width; done += kTogether * kLanes) {
      mix.template operator()<kTogether>(done, kLanes);
    }
    for (; done < width; done += kLanes) mix.template operator()<1>(done, width - done);
    if (is_value || !layer_.delta) return;
    const float scale = 1 / __builtin_sqrtf((sum_of(squares) + 1e-6f) * (is_key ? 1 : width));
    for (int k = 0; k < width; k += kLanes) {
      store(results + k, load_first(results + k, width - k) * scale);
    }
  }

  const Recurrence layer_;
  const StateSlots states_;
  const Batch batch_;
  const Rows x_, out_;
  const int channels_ = layer_.channels();
  const int head_strips_ = ceil_div(layer_.value_dim, kScanWidth);
  const size_t strip_size_ = size_t(layer_.key_dim) * kScanWidth;
  const size_t key_stride_ = round_up(layer_.key_dim, kRowAlignment);
  const size_t head_stride_ = round_up(layer_.heads, kRowAlignment);
  float* queries_;  // [key head][token][query, key][key_stride_]
  float* decays_;   // [token][decay, gain][head_stride_]
  float* spare_;    // [thread][strip_size_]
  float* zeros_;    // Stands in for any part of a missing source.
};

inline void recurrence(Pool& pool, const Recurrence& layer, const StateSlots& states,
                       const Batch& batch, Rows x, Rows out) {
  constexpr int kLeastChannels = 256;
  const RecurrenceStep step(pool, layer, states, batch, x, out);
  const int segments = step.segments(), groups = out.width / layer.norm_group;
  const int parts = pool.chunks_for_balance(min(segments, layer.channels() / kLeastChannels));
  pool.run(batch.spans * parts, [&](int task, int) {
    const FlushSubnormals flushing;
    const int span = task / parts, part = task % parts;
    step.convolve(span, segments * part / parts, segments * (part + 1) / parts);
    if (part == parts - 1) step.find_decays(span);
  });
  pool.run(batch.spans * step.strips(), [&](int task, int thread) {
    const FlushSubnormals flushing;
    step.scan(task, thread);
  });
  pool.for_each(batch.tokens, out.width, [&](int token) {
    const FlushSubnormals flushing;
    for (int group = 0; group < groups; ++group) step.finish(token, group);
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
