// The matmul, for every format and any number of rows.
#pragma once

#include "deltas.h"
#include "matmul_tile.h"
#include "nonlinear.h"

namespace tokenmill::TOKENMILL_ISA {

// Turns the sums of one panel into outputs.
class PanelWriter {
 public:
  // `units` is null for float weights.
  INLINE PanelWriter(const Matrix& matrix, const Finish& finish, const float* units, int panel,
                     const Rows& out)
      : matrix_(matrix),
        finish_(finish),
        units_(units),
        out_(out),
        first_output_(panel * kPanelWidth >> matrix.gated) {}

  // Has `write` add the adapters' deltas to the rows from `begin` to `end`.
  void expand(const Deltas& deltas, int begin, int end, F32* spare) {
    deltas_ = &deltas;
    expanded_ = spare;
    for (int v = 0; v < kPanelVectors; ++v) {
      ranks_[v] = deltas.expand(placement(v), begin, end, spare + v * out_.count);
    }
  }

  // Call a while before `write`.
  INLINE void fetch(int first_row, int rows) const {
    for (int row = first_row; row < first_row + rows; ++row) {
      __builtin_prefetch(out_.row(row) + first_output_, 1);
    }
  }

  KERNEL void write(F32 (*totals)[kPanelVectors], int first_row, int rows) const {
    F32 units[kPanelVectors];
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      units[v] = units_ ? load(units_ + v * kLanes) : splat(1);
      if (finish_.bias || ranks_[v]) {
        add_terms(totals, v, units[v], first_row, rows);
        units[v] = splat(1);
      }
    }
    const auto store_vector = [&](int vector, const auto& result) {
      const int output = first_output_ + vector * kLanes, count = matrix_.outputs - output;
      const size_t stride = out_.stride;
      float* target = out_.row(first_row) + output;
      for (int row = 0; row < rows; ++row) store_first(target + row * stride, result(row), count);
    };
    if (const ClampedSwiglu form = finish_.clamped; form.limit) {
      for (int v = 0; v < kPanelVectors; v += 2) {
        store_vector(v / 2, [&, gate = units[v], up = units[v + 1]](int row) {
          return swiglu(form, totals[row][v] * gate, totals[row][v + 1] * up);
        });
      }
      return;
    }
    const float scale = finish_.scale, cap = finish_.soft_cap;
    with_activation(finish_.activation, [&](const auto& activate) {
      if (matrix_.gated) {
        for (int v = 0; v < kPanelVectors; v += 2) {
          store_vector(v / 2, [&, gate = units[v], up = units[v + 1]](int row) {
            return activate(totals[row][v] * gate) * (totals[row][v + 1] * up);
          });
        }
        return;
      }
      for (int v = 0; v < kPanelVectors; ++v) {
        store_vector(v, [&, unit = units[v]](int row) {
          const F32 value = activate(totals[row][v] * unit) * scale;
          return cap ? soft_cap(value, cap) : value;
        });
      }
    });
  }

 private:
  // Brings one vector of sums to their true size, and adds the bias and the deltas.
  void add_terms(F32 (*totals)[kPanelVectors], int v, F32 unit, int first_row, int rows) const {
    const auto [output, up] = placement(v);
    const int count = matrix_.outputs - output;
    F32 bias = splat(-0.f);  // Adding this changes no bit.
    if (finish_.bias && count > 0) {
      bias = load_first(finish_.bias + up * matrix_.outputs + output, count);
    }
    for (int row = 0; row < rows; ++row) totals[row][v] = totals[row][v] * unit + bias;
    if (const int32_t* ranks = ranks_[v]) {
      const F32* expanded = expanded_ + v * out_.count + first_row;
      for (int row = 0; row < rows; ++row) {
        if (deltas_->changes(first_row + row, ranks)) totals[row][v] += expanded[row];
      }
    }
  }

  // In a gated panel, each vector of the gate is followed by that of the up projection.
  INLINE Placement placement(int vector) const {
    return {first_output_ + (vector >> matrix_.gated) * kLanes, matrix_.gated && vector % 2};
  }

  const Matrix& matrix_;
  const Finish& finish_;
  const float* units_;
  const Rows& out_;
  const int first_output_;
  const Deltas* deltas_ = nullptr;
  const F32* expanded_ = nullptr;  // [vector][row]
  const int32_t* ranks_[kPanelVectors] = {};
};

// The two stages of a matmul, in pieces for a pool to share out. `spare` is a thread's own
// memory: `spare_bytes`, and then that of the deltas, which are null if no row has an adapter.
template <class W>
class Matmul {
 public:
  static size_t spare_bytes(const Layout<W>& layout) {
    return layout.inputs / W::kPerStep * kPanelVectors * sizeof(U32);
  }

  Matmul(const Matrix& matrix, const Finish& finish, const Deltas* deltas, std::byte* inputs,
         Rows out)
      : matrix_(matrix),
        finish_(finish),
        deltas_(deltas),
        layout_(matrix),
        inputs_(inputs, layout_, out.count),
        out_(out) {}

  int tiles() const { return inputs_.tiles; }

  void prepare(Rows x, const int32_t* sources, int tile, int part, int parts,
               std::byte* spare) const {
    prepare_tile(matrix_, layout_, x, sources, inputs_[tile], part, parts,
                 reinterpret_cast<float*>(spare));
  }

  // Tiles `begin` to `end` times one panel.
  __attribute__((noinline)) void multiply(int panel, int begin, int end, std::byte* spare) const {
    const float* units = W::kScaled ? layout_.units(panel) : nullptr;
    if constexpr (W::kScaled) prefetch(units, kPanelWidth * sizeof *units);
    PanelWriter writer(matrix_, finish_, units, panel, out_);
    if (deltas_) {
      writer.expand(*deltas_, inputs_[begin].first_row, inputs_[end].first_row,
                    reinterpret_cast<F32*>(spare + spare_bytes(layout_)));
    }
    for (int index = begin; index < end; ++index) {
      const InputTile<W> tile = inputs_[index];
      writer.fetch(tile.first_row, tile.rows);
      F32 totals[kTileRows][kPanelVectors];
      with_constant<kTileRows>(tile.rows, [&]<int Rows>() {
        auto kernel = multiply_tile<W, Rows, Operands::kUnpack>;
        if constexpr (kTakesUnpacking<W> && kMayShare<Rows>) {
          if (end - begin > 1) {
            kernel = index == begin ? multiply_tile<W, Rows, Operands::kUnpackAndSave>
                                    : multiply_tile<W, Rows, Operands::kSaved>;
          }
        }
        const NextPanel next(layout_, panel, index - begin, end - begin);
        kernel(layout_, panel, tile, next, reinterpret_cast<U32*>(spare), totals);
      });
      writer.write(totals, tile.first_row, tile.rows);
    }
  }

 private:
  const Matrix& matrix_;
  const Finish& finish_;
  const Deltas* deltas_;
  const Layout<W> layout_;
  const Inputs<W> inputs_;
  const Rows out_;
};

// Rows are taken in bands of about this size, which stay in cache while the weights pass by.
constexpr size_t kBandBytes = 1 << 20;

// Each band reads the weights again, so a band is short only if threads would otherwise be idle.
inline int count_bands(const Pool& pool, int tiles, int panels, size_t input_bytes) {
  const int for_cache = ceil_div(input_bytes, kBandBytes);
  const int for_balance = ceil_div(pool.chunks_for_balance(size_t(tiles) * panels), panels);
  const int long_bands = min(max(for_cache, for_balance), ceil_div(tiles, 12));
  return max(long_bands, min(pool.threads() / panels, tiles));
}

template <class W>
void matmul_as(Pool& pool, const Matrix& matrix, const Finish& finish, const Adapters& adapters,
               Rows x, Rows out) {
  const Layout<W> layout(matrix);
  Deltas deltas(adapters, x);
  const size_t spare_bytes = round_up(Matmul<W>::spare_bytes(layout) + deltas.spare_bytes(), 64);
  const size_t spares = pool.threads() * spare_bytes;
  const size_t input_bytes = Inputs<W>::bytes(layout, x.count);
  std::byte* scratch = pool.scratch(spares + deltas.bytes() + input_bytes);
  const int shrinks = deltas.plan(scratch + spares);
  const Matmul<W> stages(matrix, finish, shrinks ? &deltas : nullptr,
                         scratch + spares + deltas.bytes(), out);
  const int tiles = stages.tiles(), parts = count_parts(pool, tiles, x.count, x.width);
  pool.run(tiles * parts, [&](int chunk, int thread) {
    stages.prepare(x, nullptr, chunk / parts, chunk % parts, parts, scratch + thread * spare_bytes);
  });
  pool.run(shrinks, [&](int task, int) { deltas.shrink(task); });

  const int bands = count_bands(pool, tiles, layout.panels, input_bytes);
  pool.run(bands * layout.panels, [&](int chunk, int thread) {
    const int band = chunk / layout.panels, panel = chunk % layout.panels;
    stages.multiply(panel, tiles * band / bands, tiles * (band + 1) / bands,
                    scratch + thread * spare_bytes);
  });
}

inline void matmul(Pool& pool, const Matrix& matrix, const Finish& finish, const Adapters& adapters,
                   Rows x, Rows out) {
  if (x.count == 0) return;
  with_format(matrix.format,
              [&]<class W>() { matmul_as<W>(pool, matrix, finish, adapters, x, out); });
}

}  // namespace tokenmill::TOKENMILL_ISA
