// The low-rank deltas of adapters, within a matmul.
//
// Rows are grouped by slot, and *shrunk* to their adapter's rank. Then each panel of the matmul
// *expands* them to its own few outputs, so no full-width delta is ever stored.
#pragma once

#include "formats.h"
#include "grouping.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kStripVectors = kRowAlignment / kLanes;
constexpr int kDeltaRows = min(6, kAccumulators / max(kStripVectors, kRankAlignment));

// One strip of ranks of a few rows.
template <int Rows>
KERNEL void shrink_strip(const float* const* rows, const Half* strip, int inputs,
                         const float* gains, float* const* targets, int first_rank) {
  const float* x[Rows];
  UNROLL
  for (int row = 0; row < Rows; ++row) x[row] = rows[row];
  F32 sums[Rows][kStripVectors] = {};
  for (size_t k = 0; k < size_t(inputs); ++k, strip += kRowAlignment) {
    __builtin_prefetch(strip + 64 * kRowAlignment);
    add_outer_product(
        sums, [&](int row) { return x[row][k]; },
        [&](int v) { return load_half(strip + v * kLanes); });
  }
  each<Rows, kStripVectors>([&](int row, int v) {
    const int rank = first_rank + v * kLanes;
    store(targets[row] + rank, sums[row][v] * load(gains + rank));
  });
}

// One vector of outputs of a few rows, whose shrunk forms are `stride` apart. Even and odd ranks
// have sums of their own, to hide the latency of the multiply-add.
template <int Rows>
INLINE void expand_vector(const float* shrunk, size_t stride, const Half* up, int rank,
                          const int32_t* rows, F32* targets) {
  F32 sums[Rows][kRankAlignment] = {};
  for (const float* end = shrunk + rank; shrunk < end; shrunk += kRankAlignment) {
    UNROLL
    for (int i = 0; i < kRankAlignment; ++i, up += kRowAlignment) {
      const F32 weights = load_half(up);
      UNROLL
      for (int row = 0; row < Rows; ++row) {
        sums[row][i] = fma(splat(shrunk[row * stride + i]), weights, sums[row][i]);
      }
    }
  }
  static_assert(kRankAlignment == 2);
  UNROLL
  for (int row = 0; row < Rows; ++row) targets[rows[row]] = sums[row][0] + sums[row][1];
}

class Deltas {
 public:
  Deltas(const Adapters& adapters, Rows x)
      : adapters_(adapters), x_(x), groups_(x.count, adapters.slots, kDeltaRows) {}

  size_t bytes() const { return adapters_.count ? shrunk_bytes() + groups_.bytes() : 0; }

  // What a thread needs for `expand`ing one panel.
  size_t spare_bytes() const {
    return adapters_.count ? sizeof(F32) * kPanelVectors * x_.count : 0;
  }

  // Returns the number of tasks for `shrink`.
  int plan(std::byte* memory) {
    if (!adapters_.count) return 0;
    shrunk_ = reinterpret_cast<float*>(memory);
    groups_.sort(adapters_.row_slots, memory + shrunk_bytes());
    return groups_.run_count * adapters_.count;
  }

  void shrink(int task) const {
    const Run& run = groups_.runs[task / adapters_.count];
    const int index = task % adapters_.count;
    const DeltaSlots& part = adapters_.parts[index];
    const float* rows[kDeltaRows];
    float* targets[kDeltaRows];
    for (int i = 0; i < run.count; ++i) {
      rows[i] = x_.row(groups_.order[run.first + i]);
      targets[i] = shrunk(run.first + i, index);
    }
    const size_t slot = size_t(run.key) * adapters_.max_rank;
    for (int first = 0; first < part.ranks[run.key]; first += kRowAlignment) {
      with_constant<kDeltaRows>(run.count, [&]<int Rows>() {
        shrink_strip<Rows>(rows, part.down + (slot + first) * x_.width, x_.width, part.gains + slot,
                           targets, first);
      });
    }
  }

  // Sets `deltas[row]` for the rows from `begin` to `end` that have a delta on this vector of
  // outputs. Returns each slot's rank there, or null if no adapter can change those outputs.
  KERNEL const int32_t* expand(Placement vector, int begin, int end, F32* deltas) const {
    for (int index = 0; index < adapters_.count; ++index) {
      const DeltaSlots& part = adapters_.parts[index];
      const size_t output = vector.first_output - part.placement.first_output;
      if (part.placement.up != vector.up || output >= size_t(part.outputs)) continue;
      const size_t slot_size = size_t(adapters_.max_rank) * round_up(part.outputs, kRowAlignment);
      int fetched = -1;
      for (const Run *run = groups_.runs, *last = run + groups_.run_count; run < last; ++run) {
        const int32_t* rows = groups_.order + run->first;
        const int rank = part.ranks[run->key];
        if (rank == 0 || rows[0] >= end || rows[run->count - 1] < begin) continue;
        const size_t strip_size = rank * kRowAlignment, lane = output % kRowAlignment;
        const Half* strip = part.up + run->key * slot_size + output / kRowAlignment * strip_size;
        if (lane == 0 && fetched != run->key) {
          fetched = run->key;
          for (size_t k = 0; k < strip_size; k += 64 / sizeof(Half)) {
            __builtin_prefetch(strip + kStripsAhead * strip_size + k, 0, 2);
          }
        }
        with_constant<kDeltaRows>(run->count, [&]<int Rows>() {
          expand_vector<Rows>(shrunk(run->first, index), adapters_.max_rank, strip + lane, rank,
                              rows, deltas);
        });
      }
      return part.ranks;
    }
    return nullptr;
  }

  INLINE bool changes(int row, const int32_t* ranks) const {
    const int slot = adapters_.row_slots[row];
    return slot >= 0 && ranks[slot] > 0;
  }

 private:
  static constexpr int kStripsAhead = ceil_div(kPanelWidth, kRowAlignment);

  size_t shrunk_bytes() const {
    return sizeof(float) * x_.count * adapters_.count * adapters_.max_rank;
  }

  // `place` is a row's place in the order of the groups.
  INLINE float* shrunk(int place, size_t part) const {
    return shrunk_ + (part * x_.count + place) * adapters_.max_rank;
  }

  const Adapters adapters_;
  const Rows x_;
  Grouping groups_;
  float* shrunk_ = nullptr;
};

}  // namespace tokenmill::TOKENMILL_ISA
