// Paged attention for any mix of spans.
//
// Each tile of the context gets a softmax of its own, and a query merges them in order. So the bits
// are the same whether one thread walks the tiles or many threads share them, and whether a query
// passes over a prefix alone or with those of other sequences.
#pragma once

#include "attention_plan.h"
#include "cache_write.h"
#include "latent_values.h"

namespace tokenmill::TOKENMILL_ISA {

// A *task* is one run of queries for one KV head.
template <class F>
class AttentionStep {
 public:
  // Latents have one KV head, so only their tiles can give every thread a share of one token.
  static constexpr size_t kMostSharedBytes = (kIsLatent<F> ? 256 : 16) << 20;

  AttentionStep(Pool& pool, const Attention& layer, const Batch& batch, Rows out)
      : pool_(pool),
        layer_(layer),
        batch_(batch),
        out_(out),
        cache_(layer),
        plan_(layer, batch, pool.threads()),
        tasks_(plan_.run_count * layer.kv_heads),
        stride_(cache_.dim + kRowAlignment) {
    // With too few tasks to keep the threads level, the tiles of each become tasks too.
    const size_t shared = size_t(tasks_) * plan_.most_tiles * plan_.most_rows * stride_;
    share_tiles_ = pool.threads() > 1 && tasks_ < 4 * pool.threads() && plan_.most_tiles > 2 &&
                   shared * sizeof(float) <= kMostSharedBytes;
    const size_t queries =
        round_up(size_t(batch.tokens) * layer.heads * cache_.query_stride(), kRowAlignment);
    const size_t states = share_tiles_ ? shared : own_states() * pool.threads();
    const size_t floats = queries + states + pool.threads() * (cache_.key_dim() + own_values());
    std::byte* scratch = pool.scratch(floats * sizeof(float) + plan_.run_count * sizeof(QueryRun));
    queries_ = reinterpret_cast<float*>(scratch);
    states_ = queries_ + queries;
    spare_ = states_ + states;
    values_ = spare_ + pool.threads() * cache_.key_dim();
    QueryRun* next = runs_ = reinterpret_cast<QueryRun*>(queries_ + floats);
    plan_.for_each_run([&](QueryRun run) { *next++ = run; });
  }

  template <template <class> class Writer, class... Inputs>
  void run(const Inputs&... inputs) const {
    const Writer<F> writer(layer_, batch_, queries_, inputs...);
    if (plan_.run_count == 1 && !share_tiles_) {
      // No other task reads this KV head, so its task can write it.
      return pool_.run(tasks_, [&](int task, int thread) {
        writer.write_tokens(task, 0, batch_.tokens, spare_ + thread * cache_.key_dim());
        run_task(task, thread);
      });
    }
    writer.run(pool_, spare_);
    if (share_tiles_) return run_by_tile();
    pool_.run(tasks_, [&](int task, int thread) { run_task(task, thread); });
  }

 private:
  // A thread's floats: a state for each query of a run, and the partials of one kernel call.
  size_t own_states() const { return (plan_.most_rows + kQueryRows) * stride_; }

  // And those that hold a tile of latents as values.
  size_t own_values() const {
    return kIsLatent<F> * kContextTile * cache_.dim * sizeof(typename F::Code) / sizeof(float);
  }

  void run_task(int task, int thread) const {
    const QueryRun& run = run_of(task);
    float* states = states_ + own_states() * thread;
    float* partials = states + plan_.most_rows * stride_;
    const auto state = [&](int query) { return states + (query - run.first) * stride_; };
    attend(task, thread, run.first_tile, run.end_tile,
           [&](int tile, int first, int rows, const Visible* sights, auto&& kernel) {
             kernel(partials);
             extend(tile, sights, rows, state(first), partials);
           });
    for (int query = run.first; query < run.first + run.count; ++query) {
      finish(task, query, state(query));
    }
  }

  void run_by_tile() const {
    const int tiles = plan_.most_tiles, rows = plan_.most_rows;
    const auto partials = [&](size_t task, int tile, int query) {
      const QueryRun& run = run_of(task);
      return states_ +
             ((task * tiles + tile - run.first_tile) * rows + query - run.first) * stride_;
    };
    pool_.run(tasks_ * tiles, [&](int chunk, int thread) {
      const int task = chunk / tiles, tile = run_of(task).first_tile + chunk % tiles;
      attend(task, thread, tile, tile + 1, [&](int, int first, int, const Visible*, auto&& kernel) {
        kernel(partials(task, tile, first));
      });
    });
    pool_.run(tasks_ * rows, [&](int chunk, int) {
      const int task = chunk / rows;
      const QueryRun& run = run_of(task);
      if (chunk % rows >= run.count) return;
      const int query = run.first + chunk % rows;
      float* state = partials(task, run.first_tile, query);
      const Visible sight = plan_.sight(run.span, query);
      for (int tile = run.first_tile + 1; tile < run.end_tile; ++tile) {
        extend(tile, &sight, 1, state, partials(task, tile, query));
      }
      finish(task, query, state);
    });
  }

  // Tasks are ordered by KV head, so that runs with a common prefix find it in cache.
  const QueryRun& run_of(int task) const { return runs_[task % plan_.run_count]; }
  int kv_head_of(int task) const { return task / plan_.run_count; }

  TileBlocks<F> blocks_of(int task, const Piece& piece) const {
    const int32_t* table = block_table(batch_, piece.span);
    const int kv_head = kv_head_of(task), start = piece.tile * kTileBlocks;
    const int first = plan_.sight(piece.span, piece.first).begin / kBlockSize;
    const int last = (plan_.sight(piece.span, piece.first + piece.count - 1).end - 1) / kBlockSize;
    TileBlocks<F> blocks;
    for (int i = 0; i < kTileBlocks; ++i) {
      blocks.keys[i] = cache_.keys(kv_head, table[min(max(start + i, first), last)]);
    }
    return blocks;
  }

  TileBlocks<F> first_blocks_of(int task) const {
    return blocks_of(task, plan_.first_piece(run_of(task), run_of(task).first_tile));
  }

  // Calls `use(tile, first query, queries, their sights, kernel)` for some tiles of a task.
  // `kernel(partials)` writes their softmaxes. A query that cannot see a tile may be left out.
  template <class Use>
  void attend(int task, int thread, int first_tile, int end_tile, const Use& use) const {
    const QueryRun& run = run_of(task);
    Piece piece = plan_.first_piece(run, first_tile);
    if (!piece.count) return;
    Visible sights[AttentionPlan::kMostRunRows];
    for (int row = 0; row < run.count; ++row) sights[row] = plan_.sight(run.span, run.first + row);
    const int key_steps = F::kInteger    ? cache_.dim / F::kPerStep
                          : kIsLatent<F> ? cache_.key_dim()
                                         : layer_.head_dim;
    auto* values = reinterpret_cast<typename F::Code*>(values_ + thread * own_values());
    ContextTile<F> tile = {cache_, {}, blocks_of(task, piece), key_steps, layer_.soft_cap * kLog2E,
                           values};
    while (piece.count && piece.tile < end_tile) {
      const Piece next = plan_.next_piece(run, piece);
      tile.blocks = tile.upcoming;
      tile.upcoming =
          next.count ? blocks_of(task, next) : first_blocks_of(min(task + 1, tasks_ - 1));
      attend_piece(kv_head_of(task), piece, sights + piece.first - run.first, tile, use);
      piece = next;
    }
  }

  template <class Use>
  void attend_piece(size_t kv_head, const Piece& piece, const Visible* sights,
                    const ContextTile<F>& tile, const Use& use) const {
    const int start = piece.tile * kContextTile, end = piece.first + piece.count;
    const auto within = [&](int position) { return min(max(position - start, 0), kContextTile); };
    if constexpr (kIsLatent<F>) {
      for (int token = 0; token < within(sights[piece.count - 1].end); token += kBlockSize) {
        LatentValues<F>::transpose(tile.blocks.keys[token / kBlockSize], cache_.dim,
                                   tile.latent_values + token * cache_.dim);
      }
    }
    const int height = ceil_div(piece.count, ceil_div(piece.count, kQueryRows));
    for (int first = piece.first; first < end; first += height, sights += height) {
      const int rows = min(height, end - first);
      Visible visible[kQueryRows] = {};
      for (int row = 0; row < rows; ++row) {
        visible[row] = {within(sights[row].begin), within(sights[row].end)};
      }
      if (visible[0].begin >= visible[rows - 1].end) continue;
      const size_t query = kv_head * batch_.tokens * plan_.sharing + first;
      RelativeBias biases[kQueryRows];
      for (int row = 0; layer_.bias && row < rows; ++row) {
        biases[row] = bias_of(kv_head, first + row, start);
      }
      use(piece.tile, first, rows, sights, [&](float* partials) {
        with_constant<kQueryRows>(rows, [&]<int Rows>() {
          const auto kernel = first == piece.first ? attend_tile<F, Rows, Lookahead<F>>
                                                   : attend_tile<F, Rows, NoLookahead>;
          kernel(tile, queries_ + query * cache_.query_stride(), visible,
                 layer_.bias ? biases : nullptr, partials, stride_);
        });
      });
    }
  }

  RelativeBias bias_of(size_t kv_head, int query, int tile_start) const {
    const int reach = layer_.reach, sharing = plan_.sharing;
    const size_t head = kv_head * sharing + query % sharing;
    return {layer_.bias + head * (2 * reach + 1) + reach, reach,
            batch_.positions[query / sharing] - tile_start};
  }

  // Takes a tile's softmaxes into the states of those of a few queries that see any of it.
  INLINE void extend(int tile, const Visible* sights, int rows, float* states,
                     const float* partials) const {
    const size_t dim = cache_.dim, stride = stride_;
    const int start = tile * kContextTile;
    const auto goes_on = [&](int row) {
      return sights[row].begin < start && start < sights[row].end;
    };
    for (int row = 0, count; row < rows; row += max(count, 1)) {
      for (count = 0; count < min(rows - row, kLanes) && goes_on(row + count);) ++count;
      if (count) {
        merge_tile(states + row * stride, partials + row * stride, count, dim, stride);
      } else if (sights[row].begin / kContextTile == tile) {
        std::memcpy(states + row * stride, partials + row * stride,
                    sizeof(float) * dim + sizeof(Normalizer));
      }
    }
  }

  void finish(int task, int query, float* state) const {
    const int dim = layer_.head_dim, sharing = plan_.sharing;
    const int head = kv_head_of(task) * sharing + query % sharing;
    float* out = out_.row(query / sharing) + head * dim;
    const Normalizer sum = load<Normalizer>(state + cache_.dim);
    float scale = layer_.sinks ? inverse_total(sum, layer_.sinks[head]) : 1 / sum.total;
    if constexpr (kIsLatent<F>)
      scale /= spread_for<F>(state, cache_.dim);  // As keys, they were spread.
    for (int k = 0; k < dim; k += kLanes) store_first(out + k, load(state + k) * scale, dim - k);
  }

  Pool& pool_;
  const Attention& layer_;
  const Batch& batch_;
  const Rows out_;
  const Cache<F> cache_;
  const AttentionPlan plan_;
  const int tasks_;
  const size_t stride_;
  bool share_tiles_;
  float *queries_, *states_, *spare_, *values_;
  QueryRun* runs_;
};

inline void attend(Pool& pool, const Attention& layer, const Batch& batch, Rows qkv, Rows angles,
                   Rows out) {
  with_cache_format(layer.format, [&]<class F>() {
    AttentionStep<F>(pool, layer, batch, out).template run<CacheWriter>(qkv, angles);
  });
}

}  // namespace tokenmill::TOKENMILL_ISA
