// The low-rank deltas of adapters, within a matrix product.
//
// Rows are first *shrunk* to their adapter's rank, grouped by slot. Then each tile of the product
// *expands* them onto its sums while those are at hand, so no full-width delta is ever stored.
#pragma once

#include "formats.h"
#include "grouping.h"

namespace tokenmill::TOKENMILL_ISA {

constexpr int kStripVectors = kRowAlignment / kLanes;
constexpr int kShrinkRows = min(6, kAccumulators / kStripVectors);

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

class Deltas {
 public:
  Deltas(const Adapters& adapters, Rows x)
      : adapters_(adapters), x_(x), groups_(x.count, adapters.slots, kShrinkRows) {}

  size_t bytes() const { return adapters_.count ? shrunk_bytes() + groups_.bytes() : 0; }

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
    const float* rows[kShrinkRows];
    float* targets[kShrinkRows];
    for (int i = 0; i < run.count; ++i) {
      rows[i] = x_.row(groups_.order[run.first + i]);
      targets[i] = shrunk(groups_.order[run.first + i], index);
    }
    const size_t slot = size_t(run.key) * adapters_.max_rank;
    for (int first = 0; first < part.ranks[run.key]; first += kRowAlignment) {
      with_constant<kShrinkRows>(run.count, [&]<int Rows>() {
        shrink_strip<Rows>(rows, part.down + (slot + first) * x_.width, x_.width, part.gains + slot,
                           targets, first);
      });
    }
  }

  // One vector of a projection's outputs.
  struct Columns {
    int part = -1;  // None, if no adapter can change them.
    size_t strip, lane, slot_size;
  };

  Columns columns(Placement vector) const {
    for (int index = 0; index < adapters_.count; ++index) {
      const DeltaSlots& part = adapters_.parts[index];
      const size_t output = vector.first_output - part.placement.first_output;
      if (part.placement.up == vector.up && output < size_t(part.outputs)) {
        return {index, output / kRowAlignment, output % kRowAlignment,
                size_t(adapters_.max_rank) * round_up(part.outputs, kRowAlignment)};
      }
    }
    return {};
  }

  // Call a while before `expand`.
  INLINE void fetch(const Columns& columns, int first_row, int rows) const {
    for (int row = first_row; row < first_row + rows; ++row) {
      const int slot = adapters_.row_slots[row];
      if (slot < 0 || (row > 0 && slot == adapters_.row_slots[row - 1])) continue;
      const int rank = adapters_.parts[columns.part].ranks[slot];
      const Half* up = weights(columns, slot, rank);
      for (int r = 0; r < rank; r += 2) __builtin_prefetch(up + r * kRowAlignment);
    }
  }

  // Adds to `totals[row][vector]`.
  KERNEL void expand(const Columns& columns, int first_row, int rows, F32 (*totals)[kPanelVectors],
                     int vector) const {
    const int32_t* ranks = adapters_.parts[columns.part].ranks;
    for (int row = 0; row < rows; ++row) {
      const int slot = adapters_.row_slots[first_row + row];
      const int rank = slot < 0 ? 0 : ranks[slot];
      if (rank == 0) continue;
      const Half* up = weights(columns, slot, rank);
      const float* x = shrunk(first_row + row, columns.part);
      F32 sums[kRankAlignment] = {};
      for (const float* end = x + rank; x < end; x += kRankAlignment) {
        UNROLL
        for (int i = 0; i < kRankAlignment; ++i, up += kRowAlignment) {
          sums[i] = fma(splat(x[i]), load_half(up), sums[i]);
        }
      }
      static_assert(kRankAlignment == 4);
      totals[row][vector] += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
  }

 private:
  size_t shrunk_bytes() const {
    return sizeof(float) * x_.count * adapters_.count * adapters_.max_rank;
  }

  INLINE float* shrunk(size_t row, int part) const {
    return shrunk_ + (row * adapters_.count + part) * adapters_.max_rank;
  }

  INLINE const Half* weights(const Columns& columns, int slot, int rank) const {
    return adapters_.parts[columns.part].up + slot * columns.slot_size +
           columns.strip * rank * kRowAlignment + columns.lane;
  }

  const Adapters adapters_;
  const Rows x_;
  Grouping groups_;
  float* shrunk_ = nullptr;
};

}  // namespace tokenmill::TOKENMILL_ISA
