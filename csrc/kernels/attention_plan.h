// Cuts a batch's queries into runs, and a run's work into pieces. No bit depends on the cuts.
//
// Queries are numbered `token * sharing + i`, where `sharing` query heads have one KV head.
#pragma once

#include "attention_tile.h"

namespace tokenmill::TOKENMILL_ISA {

// Consecutive queries, which read each tile while it is in cache. They are part of one span, or
// they are several spans with a common prefix.
struct QueryRun {
  int span, first, count;    // The span is the first query's.
  int first_tile, end_tile;  // Those that any of them sees.
};

// Those queries of a run for which one tile is the same blocks.
struct Piece {
  int tile, span, first, count;
  int next_span;  // That of the query after them.
};

class AttentionPlan {
 public:
  static constexpr int kMostRunRows = 16 * kQueryRows;

  AttentionPlan(const Attention& layer, const Batch& batch, int threads)
      : sharing(layer.heads / layer.kv_heads), layer_(layer), batch_(batch) {
    // Shorter runs read the context more often, but keep more threads busy.
    const int64_t share = int64_t(batch.tokens) * layer.heads / (4 * threads);
    const int least = layer.rotary_dim ? 4 : 2;  // A run also transposes the latents that it reads.
    run_rows_ = min<int64_t>(max<int64_t>(share / kQueryRows, least) * kQueryRows, kMostRunRows);
    for_each_run([&](QueryRun run) {
      ++run_count;
      most_tiles = max(most_tiles, run.end_tile - run.first_tile);
      most_rows = max(most_rows, run.count);
    });
  }

  template <class Visit>
  void for_each_run(const Visit& visit) const {
    for (int span = 0, next; span < batch_.spans; span = next) {
      const int begin = first_query(span);
      int last_position = sight(span, first_query(span + 1) - 1).end;
      for (next = span + 1; next < batch_.spans && first_query(next + 1) - begin <= run_rows_ &&
                            shares_with_previous(next, 0);
           ++next) {
        last_position = max(last_position, sight(next, first_query(next + 1) - 1).end);
      }
      for (int first = begin, end = first_query(next); first < end; first += run_rows_) {
        const int count = min(run_rows_, end - first);
        const int seen = next > span + 1 ? last_position : sight(span, first + count - 1).end;
        visit({span, first, count, sight(span, first).begin / kContextTile,
               ceil_div(seen, kContextTile)});
      }
    }
  }

  // Pieces are ordered by tile and then by query. After the last comes one without queries.
  Piece first_piece(const QueryRun& run, int tile) const {
    return next_piece(run, {tile, run.span, run.first, 0, run.span});
  }

  Piece next_piece(const QueryRun& run, Piece piece) const {
    const int end = run.first + run.count;
    while (true) {
      int tile = piece.tile, span = piece.next_span, first = piece.first + piece.count;
      if (first == end) ++tile, span = run.span, first = run.first;
      if (tile >= run.end_tile) return {tile, span, first, 0, span};
      int next = span + 1;
      while (first_query(next) < end && shares_with_previous(next, tile)) ++next;
      piece = {tile, span, first, min(first_query(next), end) - first, next};
      if (sight(span, first + piece.count - 1).end > tile * kContextTile) return piece;
    }
  }

  // The positions that a query sees. `span` matters only if attention is not causal.
  Visible sight(int span, int query) const {
    if (layer_.sights) return layer_.sights[query / sharing];
    const int position = batch_.positions[query / sharing];
    const int last = layer_.causal ? position : batch_.positions[batch_.span_offsets[span + 1] - 1];
    return {layer_.window ? max(position - layer_.window + 1, 0) : 0, last + 1};
  }

  const int sharing;
  int run_count = 0, most_tiles = 0, most_rows = 0;

 private:
  int first_query(int span) const { return batch_.span_offsets[span] * sharing; }

  // Whether all queries of this span and the one before see the whole tile, in the same blocks.
  bool shares_with_previous(int span, int tile) const {
    const auto sees_all = [&](int index) {
      return batch_.positions[batch_.span_offsets[index]] / kContextTile > tile &&
             !sight(index, first_query(index + 1) - 1).begin;
    };
    if (!layer_.causal || layer_.window || !sees_all(span - 1) || !sees_all(span)) return false;
    const int32_t *ours = block_table(batch_, span), *theirs = block_table(batch_, span - 1);
    const int start = tile * kTileBlocks;
    return !std::memcmp(ours + start, theirs + start, kTileBlocks * sizeof *ours);
  }

  const Attention& layer_;
  const Batch& batch_;
  int run_rows_;
};

}  // namespace tokenmill::TOKENMILL_ISA
