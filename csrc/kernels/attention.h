// Paged attention for any mix of spans.
//
// Each tile of the context gets a softmax of its own, and a query merges them in order. So the bits
// are the same whether one thread walks the tiles or many threads share them.
#pragma once

#include "attention_tile.h"

namespace tokenmill::TOKENMILL_ISA {

// Consecutive queries of one span, which read each tile while it is in cache. Queries are numbered
// `token * sharing + i`, where `sharing` query heads have one KV head.
struct QueryRun {
  int span, first, count;
  int first_tile, tiles;  // Those that any of them sees. Tiles are numbered from `first_tile`.
};

class AttentionStep {
 public:
  static constexpr int kRunRows = 8 * kQueryRows;
  static constexpr size_t kMostSharedBytes = 16 << 20;

  AttentionStep(Pool& pool, const Attention& layer, const Batch& batch, Rows out)
      : pool_(pool), layer_(layer), batch_(batch), out_(out), cache_(layer) {
    sharing_ = layer.heads / layer.kv_heads;
    stride_ = cache_.dim + kRowAlignment;
    for_each_run([&](QueryRun run) {
      ++run_count_;
      most_tiles_ = max(most_tiles_, run.tiles);
      most_rows_ = max(most_rows_, run.count);
    });
    tasks_ = run_count_ * layer.kv_heads;
    // With too few tasks to keep the threads level, the tiles of each become tasks too.
    const size_t shared = size_t(tasks_) * most_tiles_ * most_rows_ * stride_;
    share_tiles_ = pool.threads() > 1 && tasks_ < 4 * pool.threads() && most_tiles_ > 2 &&
                   shared * sizeof(float) <= kMostSharedBytes;
    const size_t queries = size_t(batch.tokens) * layer.heads * cache_.dim;
    const size_t states = share_tiles_ ? shared : 2 * kRunRows * stride_ * pool.threads();
    const size_t floats = queries + states + pool.threads() * cache_.dim;
    std::byte* scratch = pool.scratch(floats * sizeof(float) + run_count_ * sizeof(QueryRun));
    queries_ = reinterpret_cast<float*>(scratch);
    states_ = queries_ + queries;
    spare_ = states_ + states;
    QueryRun* next = runs_ = reinterpret_cast<QueryRun*>(queries_ + floats);
    for_each_run([&](QueryRun run) { *next++ = run; });
  }

  void run(Rows qkv, Rows angles) const {
    write_cache(pool_, layer_, batch_, qkv, angles, queries_, spare_);
    if (!share_tiles_) {
      return pool_.run(tasks_, [&](int task, int thread) {
        float* state = states_ + 2 * kRunRows * stride_ * thread;
        float* partials = state + kRunRows * stride_;
        attend(task, 0, state);
        for (int tile = 1; tile < run_of(task).tiles; ++tile) {
          attend(task, tile, partials);
          extend(task, tile, state, partials);
        }
        finish(task, state);
      });
    }
    const auto partials = [&](size_t task, int tile) {
      return states_ + (task * most_tiles_ + tile) * most_rows_ * stride_;
    };
    pool_.run(tasks_ * most_tiles_, [&](int chunk, int) {
      const int task = chunk / most_tiles_, tile = chunk % most_tiles_;
      if (tile < run_of(task).tiles) attend(task, tile, partials(task, tile));
    });
    pool_.run(tasks_, [&](int task, int) {
      for (int tile = 1; tile < run_of(task).tiles; ++tile) {
        extend(task, tile, partials(task, 0), partials(task, tile));
      }
      finish(task, partials(task, 0));
    });
  }

 private:
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    for (int span = 0; span < batch_.spans; ++span) {
      const int end = batch_.span_offsets[span + 1] * sharing_;
      for (int first = batch_.span_offsets[span] * sharing_; first < end; first += kRunRows) {
        const int count = min(kRunRows, end - first);
        const int first_tile = sight(span, first).begin / kContextTile;
        const int end_tile = ceil_div(sight(span, first + count - 1).end, kContextTile);
        visit({span, first, count, first_tile, end_tile - first_tile});
      }
    }
  }

  // Tasks are ordered by KV head, so that requests with a common prefix find it in cache.
  const QueryRun& run_of(int task) const { return runs_[task % run_count_]; }
  int kv_head_of(int task) const { return task / run_count_; }

  // The positions that a query sees.
  Visible sight(int span, int query) const {
    const int position = batch_.positions[query / sharing_];
    const int last = layer_.causal ? position : batch_.positions[batch_.span_offsets[span + 1] - 1];
    return {layer_.window ? max(position - layer_.window + 1, 0) : 0, last + 1};
  }

  TileBlocks blocks_of(int task, int tile) const {
    const QueryRun& run = run_of(task);
    const int32_t* table = block_table(batch_, run.span);
    const int kv_head = kv_head_of(task), start = (run.first_tile + tile) * kTileBlocks;
    const int first = sight(run.span, run.first).begin / kBlockSize;
    const int last = (sight(run.span, run.first + run.count - 1).end - 1) / kBlockSize;
    TileBlocks blocks;
    for (int i = 0; i < kTileBlocks; ++i) {
      blocks.keys[i] = cache_.keys(kv_head, table[min(max(start + i, first), last)]);
    }
    return blocks;
  }

  // The softmax of each query of a task over one tile. A query that cannot see it may get none.
  void attend(int task, int tile_index, float* partials) const {
    const QueryRun& run = run_of(task);
    const int kv_head = kv_head_of(task), start = (run.first_tile + tile_index) * kContextTile;
    const bool last = tile_index + 1 == run.tiles;
    const ContextTile tile = {
        blocks_of(task, tile_index),
        last ? blocks_of(min(task + 1, tasks_ - 1), 0) : blocks_of(task, tile_index + 1),
        cache_.dim, cache_.values_offset(), layer_.soft_cap * kLog2E};
    const size_t first_query = size_t(kv_head) * batch_.tokens * sharing_ + run.first;
    const int height = ceil_div(run.count, ceil_div(run.count, kQueryRows));
    for (int first = 0; first < run.count; first += height) {
      const int rows = min(height, run.count - first);
      const auto within = [&](int position) { return min(max(position - start, 0), kContextTile); };
      Visible visible[kQueryRows] = {};
      for (int row = 0; row < rows; ++row) {
        const auto [begin, end] = sight(run.span, run.first + first + row);
        visible[row] = {within(begin), within(end)};
      }
      if (visible[0].begin >= visible[rows - 1].end) continue;
      const float* queries = queries_ + (first_query + first) * cache_.dim;
      with_constant<kQueryRows>(rows, [&]<int Rows>() {
        const auto kernel =
            first == 0 ? attend_tile<Rows, Lookahead> : attend_tile<Rows, NoLookahead>;
        kernel(tile, queries, layer_.head_dim, visible, partials + first * stride_, stride_);
      });
    }
  }

  void extend(int task, int tile, float* state, const float* partials) const {
    const QueryRun& run = run_of(task);
    const int start = (run.first_tile + tile) * kContextTile;
    for (int row = 0; row < run.count; ++row, state += stride_, partials += stride_) {
      const auto [begin, end] = sight(run.span, run.first + row);
      if (end <= start || begin >= start + kContextTile) continue;
      if (begin < start) {
        merge(state, partials, cache_.dim);
      } else {
        std::memcpy(state, partials, sizeof(float) * cache_.dim + sizeof(Normalizer));
      }
    }
  }

  void finish(int task, const float* state) const {
    const QueryRun& run = run_of(task);
    const int dim = layer_.head_dim;
    for (int query = run.first; query < run.first + run.count; ++query, state += stride_) {
      const int head = kv_head_of(task) * sharing_ + query % sharing_;
      float* out = out_.data + query / sharing_ * out_.stride + head * dim;
      const float scale = 1 / load<Normalizer>(state + cache_.dim).total;
      for (int k = 0; k < dim; k += kLanes) store_first(out + k, load(state + k) * scale, dim - k);
    }
  }

  Pool& pool_;
  const Attention& layer_;
  const Batch& batch_;
  const Rows out_;
  const Cache cache_;
  int sharing_, tasks_, run_count_ = 0, most_tiles_ = 0, most_rows_ = 0;
  bool share_tiles_;
  size_t stride_;
  float *queries_, *states_, *spare_;
  QueryRun* runs_;
};

inline void attend(Pool& pool, const Attention& layer, const Batch& batch, Rows qkv, Rows angles,
                   Rows out) {
  AttentionStep(pool, layer, batch, out).run(qkv, angles);
}

}  // namespace tokenmill::TOKENMILL_ISA
