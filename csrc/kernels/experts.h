// A mixture of experts. A *choice* is one of a token's experts, numbered `token * top_k + i`.
//
// Choices are sorted by expert, so that each expert that is used is read once, and no other is.
// All experts share each job of the pool, however few tokens there are.
#pragma once

#include "matmul.h"
#include "routing.h"

namespace tokenmill::TOKENMILL_ISA {

// Multiplies each run of rows by its expert's matrix. Experts may differ in format.
class RunMatmuls {
 public:
  static constexpr int kLongestRun = 24 * kTileRows, kMostPanelsPerChunk = 4;

  RunMatmuls(Pool& pool, const Matrix* matrices, int rows)
      : pool_(pool), matrices_(matrices), rows_(rows) {
    // Enough for any format: a float for each input, or less and a share of an InputGroup.
    const size_t inputs = round_up(matrices->inputs, kInputAlignment);
    row_bytes_ = round_up(5 * inputs, 64);
    spare_bytes_ = inputs * kPanelVectors * sizeof(U32);
  }

  size_t bytes() const { return rows_ * row_bytes_ + pool_.threads() * spare_bytes_; }

  // Row `i` of `out` comes from row `sources[i]` of `x`, or without `sources` from row `i`.
  // The biases of all experts lie one after another.
  void run(const Grouping& groups, const Finish& finish, Rows x, const int32_t* sources, Rows out,
           std::byte* memory) const {
    if (groups.run_count == 0) return;
    const auto with_matmul = [&](const Run& run, const auto& use) {
      const Matrix& matrix = matrices_[run.key];
      Finish own = finish;
      if (own.bias) own.bias += size_t(run.key) * matrix.outputs << matrix.gated;
      with_format(matrix.format, [&]<class W>() {
        const Rows rows = {out.row(run.first), run.count, out.width, out.stride};
        use(Matmul<W>(matrix, own, nullptr, memory + run.first * row_bytes_, rows));
      });
    };
    const auto spare = [&](int thread) {
      return memory + rows_ * row_bytes_ + thread * spare_bytes_;
    };
    const int parts = count_parts(pool_, groups.run_count, rows_, x.width);
    pool_.run(groups.run_count * parts, [&](int chunk, int thread) {
      const Run& run = groups.runs[chunk / parts];
      Rows rows = x;
      if (!sources) rows.data = x.row(run.first);
      with_matmul(run, [&](const auto& stages) {
        for (int tile = 0; tile < stages.tiles(); ++tile) {
          stages.prepare(rows, sources ? sources + run.first : nullptr, tile, chunk % parts, parts,
                         spare(thread));
        }
      });
    });
    const int panels = count_panels(*matrices_), all_panels = groups.run_count * panels;
    const int size = min(all_panels / pool_.chunks_for_balance(all_panels), kMostPanelsPerChunk);
    const int chunks = ceil_div(panels, size);
    pool_.run(groups.run_count * chunks, [&](int chunk, int thread) {
      const int first = chunk % chunks * size;
      with_matmul(groups.runs[chunk / chunks], [&](const auto& stages) {
        for (int panel = first; panel < min(first + size, panels); ++panel) {
          stages.multiply(panel, 0, stages.tiles(), spare(thread));
        }
      });
    });
  }

 private:
  Pool& pool_;
  const Matrix* matrices_;
  size_t rows_, row_bytes_, spare_bytes_;
};

inline void experts(Pool& pool, const Experts& layer, Rows logits, Rows x, Rows out) {
  if (x.count == 0) return;
  const Router& router = layer.router;
  const int top_k = router.top_k, choices = x.count * top_k;
  const auto sorted_rows = [&](int width) {
    return Rows{nullptr, choices, width,
                size_t(ceil_div(width, kRowAlignment) | 1) * kRowAlignment};
  };
  Rows hidden = sorted_rows(layer.up->outputs), results = sorted_rows(out.width);
  Grouping groups(choices, layer.count, RunMatmuls::kLongestRun);
  const RunMatmuls up(pool, layer.up, choices), down(pool, layer.down, choices);

  const size_t list = round_up(choices, kRowAlignment);
  const size_t keys = round_up(router.count + router.groups, kRowAlignment);
  const size_t floats = choices * (hidden.stride + results.stride) + 3 * list + x.count * keys;
  std::byte* scratch =
      pool.scratch(sizeof(float) * floats + groups.bytes() + max(up.bytes(), down.bytes()));
  hidden.data = reinterpret_cast<float*>(scratch);
  results.data = hidden.row(choices);
  float *spare = results.row(choices), *weights = spare + x.count * keys;
  int32_t *chosen = reinterpret_cast<int32_t*>(weights + list), *places = chosen + list;
  scratch += sizeof(float) * floats;

  // Weighing one expert takes about as long as a pass over 32 numbers.
  pool.for_each(x.count, 32 * router.count, [&](int token) {
    route(router, logits.row(token), spare + token * keys, chosen + token * top_k,
          weights + token * top_k);
  });
  int held = 0;
  for (int choice = 0; choice < choices; ++choice) {
    const int own = chosen[choice] - layer.first;
    chosen[choice] = own < layer.count ? own : -1;  // Negative if another rank holds it.
    held += chosen[choice] >= 0;
  }
  groups.sort(chosen, scratch);
  scratch += groups.bytes();
  int32_t* tokens = groups.order;
  for (int place = 0; place < held; ++place) {
    places[groups.order[place]] = place;
    tokens[place] = groups.order[place] / top_k;
  }
  const Finish activate = {
      .bias = layer.up_bias, .activation = layer.activation, .clamped = layer.clamped};
  up.run(groups, activate, x, tokens, hidden, scratch);
  down.run(groups, {.bias = layer.down_bias}, hidden, nullptr, results, scratch);
  pool.for_each(x.count, size_t(top_k) * out.width, [&](int token) {
    float* sum = out.row(token);
    for (int k = 0; k < out.width; k += kLanes) store(sum + k, F32{});
    for (int choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
      if (chosen[choice] < 0) continue;
      const float* result = results.row(places[choice]);
      const F32 weight = splat(weights[choice]);
      for (int k = 0; k < out.width; k += kLanes) {
        store(sum + k, fma(load_first(result + k, out.width - k), weight, load(sum + k)));
      }
    }
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
