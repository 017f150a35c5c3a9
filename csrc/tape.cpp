#include "tape.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace tokenmill {
namespace {

Rows rows_of(const Buffer& buffer, const Batch& batch) {
  return {buffer.data, buffer.per_token ? batch.tokens : batch.logit_count, buffer.width,
          buffer.stride};
}

bool alike(const Buffer& a, const Buffer& b) {
  return a.width == b.width && a.per_token == b.per_token;
}

bool within(const int32_t* values, size_t count, int64_t least, int64_t end) {
  return std::all_of(values, values + count, [&](int32_t x) { return least <= x && x < end; });
}

void pool_rows(Pooling pooling, Rows x, int first, int last, float* out) {
  std::copy_n(x.row(pooling == Pooling::kLast ? last : first), x.width, out);
  if (pooling == Pooling::kFirst || pooling == Pooling::kLast) return;
  for (int token = first + 1; token <= last; ++token) {
    std::transform(out, out + x.width, x.row(token), out, [=](float a, float b) {
      return pooling == Pooling::kMax ? std::max(a, b) : a + b;
    });
  }
  for (int k = 0; pooling == Pooling::kMean && k < x.width; ++k) out[k] /= last - first + 1;
}

}  // namespace

bool NormLayer::fits(int width) const {
  return gain.size() == size_t(width) && (bias.empty() || bias.size() == gain.size());
}

Norm NormLayer::view() const {
  return {gain.empty() ? nullptr : gain.data(), bias.empty() ? nullptr : bias.data(), eps,
          centered};
}

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

void Tape::note(std::initializer_list<Buffer> buffers) {
  for (const Buffer& buffer : buffers) {
    int& limit = buffer.per_token ? max_tokens_ : max_logit_rows_;
    limit = std::min(limit, buffer.capacity);
  }
}

void Tape::embed(const Matrix& table, Ids ids, float scale, Buffer out) {
  require(out.per_token && out.width == table.inputs && !table.gated && !table.input_order,
          "embed: wrong shape");
  note({out});
  id_limits_[int(ids)] = std::min(id_limits_[int(ids)], table.outputs);
  instructions_.push_back([=, this](const Batch& batch) {
    const int32_t* arrays[] = {batch.token_ids, batch.positions, batch.token_types};
    kernels_.embed(pool_, table, arrays[int(ids)], scale, rows_of(out, batch));
  });
}

void Tape::rotary(std::vector<float> frequencies, float magnitude, Buffer out) {
  const size_t pairs = out.width / 2;
  const bool by_type = frequencies.size() == 2 * pairs;
  require(out.per_token && out.width % 2 == 0 && (by_type || frequencies.size() == pairs),
          "rotary: wrong shape");
  note({out});
  instructions_.push_back([=, this](const Batch& batch) {
    pool_.run(batch.tokens, [&](int token, int) {
      const float* rates = frequencies.data() + (by_type ? batch.token_types[token] * pairs : 0);
      float* row = out.data + token * out.stride;
      for (size_t i = 0; i < pairs; ++i) {
        const float angle = batch.positions[token] * rates[i];
        row[i] = std::cos(angle) * magnitude;
        row[pairs + i] = std::sin(angle) * magnitude;
      }
    });
  });
}

void Tape::add(float scale, Buffer x, Buffer residual, Buffer sum) {
  require(alike(x, residual) && alike(x, sum), "add: wrong shape");
  note({x, residual, sum});
  instructions_.push_back([=, this](const Batch& batch) {
    const Addition addition = {rows_of(residual, batch), rows_of(sum, batch), scale};
    kernels_.add_norm(pool_, {}, rows_of(x, batch), addition, {});
  });
}

void Tape::norm(NormLayer layer, Buffer x, Buffer out) {
  require(alike(x, out) && layer.fits(x.width), "norm: wrong shape");
  note({x, out});
  instructions_.push_back([=, this](const Batch& batch) {
    kernels_.add_norm(pool_, layer.view(), rows_of(x, batch), {}, rows_of(out, batch));
  });
}

void Tape::add_norm(NormLayer layer, float scale, Buffer x, Buffer residual, Buffer out,
                    Buffer sum) {
  require(alike(x, residual) && alike(x, out) && alike(x, sum) && layer.fits(x.width),
          "add_norm: wrong shape");
  note({x, residual, out, sum});
  instructions_.push_back([=, this](const Batch& batch) {
    const Addition addition = {rows_of(residual, batch), rows_of(sum, batch), scale};
    kernels_.add_norm(pool_, layer.view(), rows_of(x, batch), addition, rows_of(out, batch));
  });
}

void Tape::matmul(LinearLayer layer, Buffer x, Buffer out, int first_column) {
  const Matrix& matrix = layer.matrix;
  require(x.width == matrix.inputs && x.per_token == out.per_token && first_column >= 0 &&
              matrix.outputs <= out.width - first_column &&
              (layer.bias.empty() || layer.bias.size() == size_t(matrix.outputs) << matrix.gated),
          "matmul: wrong shape");
  require(!matrix.gated || (layer.finish.scale == 1 && layer.finish.soft_cap == 0),
          "matmul: a gated matrix takes no scale or cap");
  const SizedSlots size = layer.deltas.empty() ? SizedSlots{} : layer.deltas[0];
  for (const SizedSlots& part : layer.deltas) {
    require(part.inputs == x.width && part.slots == size.slots && part.max_rank == size.max_rank,
            "matmul: wrong adapter slots");
    slots_ = std::min(slots_, part.slots);
  }
  const std::vector<DeltaSlots> parts(layer.deltas.begin(), layer.deltas.end());
  note({x, out});
  out.data += first_column;
  out.width = matrix.outputs;
  instructions_.push_back([=, this](const Batch& batch) {
    const Adapters adapters = {parts.data(), has_adapters_ ? int(parts.size()) : 0, size.slots,
                               size.max_rank, x.per_token ? batch.token_slots : batch.logit_slots};
    for (int part = 0; part < adapters.count; ++part) {
      require(within(parts[part].ranks, size.slots, 0, size.max_rank + 1),
              "a rank is out of range");
    }
    Finish finish = layer.finish;
    finish.bias = layer.bias.empty() ? nullptr : layer.bias.data();
    kernels_.matmul(pool_, layer.matrix, finish, adapters, rows_of(x, batch), rows_of(out, batch));
  });
}

void Tape::experts(ExpertsLayer layer, Buffer router_logits, Buffer x, Buffer out) {
  const int count = router_logits.width;
  require(alike(x, out) && x.per_token == router_logits.per_token && layer.top_k > 0 &&
              layer.top_k <= count && layer.gate_up.size() == size_t(count) &&
              layer.down.size() == size_t(count),
          "experts: wrong shape");
  for (int expert = 0; expert < count; ++expert) {
    const Matrix &gate_up = layer.gate_up[expert], &down = layer.down[expert];
    require(gate_up.gated && !down.gated && gate_up.inputs == x.width && down.outputs == x.width &&
                gate_up.outputs == down.inputs && down.inputs == layer.down[0].inputs,
            "experts: wrong shape");
  }
  note({router_logits, x, out});
  instructions_.push_back([=, this](const Batch& batch) {
    const Experts experts = {layer.gate_up.data(), layer.down.data(), count,
                             layer.top_k,          layer.renormalize, layer.activation};
    kernels_.experts(pool_, experts, rows_of(router_logits, batch), rows_of(x, batch),
                     rows_of(out, batch));
  });
}

void Tape::attend(AttentionLayer layer, Buffer qkv, std::optional<Buffer> angles, Buffer out) {
  const Attention& shape = layer.attention;
  const int64_t dim = shape.head_dim;
  require(shape.kv_heads > 0 && shape.heads > 0 && shape.heads % shape.kv_heads == 0 && dim > 0 &&
              qkv.width == (shape.heads + 2 * int64_t(shape.kv_heads)) * dim &&
              out.width == shape.heads * dim && qkv.per_token && out.per_token &&
              (!angles || (angles->width <= dim && angles->per_token)) && shape.window >= 0 &&
              layer.group >= 0 && layer.group < INT32_MAX,
          "attend: wrong shape");
  for (const NormLayer* norm : {&layer.query_norm, &layer.key_norm}) {
    require(norm->gain.empty() || norm->fits(dim), "attend: wrong norm");
  }
  note({qkv, angles.value_or(qkv), out});
  blocks_ = std::min(blocks_, shape.blocks);
  table_groups_ = std::max(table_groups_, layer.group + 1);
  instructions_.push_back([=, this](Batch batch) {
    batch.block_tables += size_t(layer.group) * batch.table_rows * batch.table_width;
    Attention attention = layer.attention;
    attention.query_norm = layer.query_norm.view();
    attention.key_norm = layer.key_norm.view();
    kernels_.attend(pool_, attention, batch, rows_of(qkv, batch),
                    angles ? rows_of(*angles, batch) : Rows{}, rows_of(out, batch));
  });
}

void Tape::pool(Pooling pooling, Buffer x, Buffer out) {
  require(x.width == out.width && x.per_token && !out.per_token, "pool: wrong shape");
  note({x, out});
  instructions_.push_back([=](const Batch& batch) {
    const int32_t* offsets = batch.span_offsets;
    for (int row = 0; row < batch.logit_count; ++row) {
      const int last = batch.logit_rows[row];
      const int first = std::upper_bound(offsets, offsets + batch.spans, last)[-1];
      pool_rows(pooling, rows_of(x, batch), first, last, out.data + row * out.stride);
    }
  });
}

void Tape::pause(Buffer x, std::function<void(int)> visit) {
  note({x});
  instructions_.push_back([=](const Batch& batch) { visit(rows_of(x, batch).count); });
}

void Tape::check(const Batch& batch) const {
  const auto [vocabulary, positions, types] = id_limits_;
  require(batch.tokens > 0 && batch.tokens <= max_tokens_ && batch.logit_count <= max_logit_rows_,
          "the batch does not fit the buffers");
  require(within(batch.token_ids, batch.tokens, 0, vocabulary), "a token id is out of range");
  require(within(batch.token_types, batch.tokens, 0, types), "a token type is out of range");
  require(within(batch.token_slots, batch.tokens, -1, slots_) &&
              within(batch.logit_slots, batch.logit_count, -1, slots_),
          "an adapter slot is out of range");
  require(batch.table_groups >= table_groups_, "a group of tables is missing");
  require(within(batch.logit_rows, batch.logit_count, 0, batch.tokens), "a row is out of range");
  require(within(batch.span_tables, batch.spans, 0, batch.table_rows), "a table is out of range");
  require(within(batch.positions, batch.tokens, 0,
                 std::min<int64_t>(positions, int64_t(batch.table_width) * kBlockSize)),
          "a position is out of range");
  require(batch.span_offsets[0] == 0 && batch.span_offsets[batch.spans] == batch.tokens,
          "the spans do not cover the tokens");
  for (int span = 0; span < batch.spans; ++span) {
    const int begin = batch.span_offsets[span], end = batch.span_offsets[span + 1];
    require(begin < end && end <= batch.tokens, "a span is empty");
    for (int token = begin + 1; token < end; ++token) {
      require(batch.positions[token] - 1 == batch.positions[token - 1], "a span has a gap");
    }
    for (size_t group = 0; group < size_t(table_groups_); ++group) {
      const size_t row = group * batch.table_rows + batch.span_tables[span];
      require(within(batch.block_tables + row * batch.table_width,
                     batch.positions[end - 1] / kBlockSize + 1, 0, blocks_),
              "a block is out of range");
    }
  }
}

void Tape::forward(const Batch& batch) {
  check(batch);
  has_adapters_ = !within(batch.token_slots, batch.tokens, -1, 0) ||
                  !within(batch.logit_slots, batch.logit_count, -1, 0);
  for (const auto& instruction : instructions_) instruction(batch);
}

void Tape::sample(Buffer logits, const Batch& batch, const Draws& draws, const Extents& extents,
                  const Drawn& drawn) {
  const int rows = batch.logit_count, vocabulary = logits.width;
  require(!logits.per_token && rows <= logits.capacity, "the draws do not fit the logits");
  require(within(draws.targets, rows, -1, vocabulary), "a target is out of range");
  require(within(draws.num_top, rows, -1, std::min(drawn.top_width, vocabulary) + 1),
          "num_top is out of range");
  require(within(draws.edit_offsets, rows + 1, 0, extents.edits + 1) &&
              within(draws.edit_tokens, extents.edits, 0, vocabulary),
          "an edit is out of range");
  require(within(draws.mask_rows, rows, -1, extents.masks) &&
              (extents.masks == 0 || extents.mask_words == size_t(vocabulary + 31) / 32),
          "a mask is out of range");
  kernels_.sample(pool_, rows_of(logits, batch), draws, drawn);
}

}  // namespace tokenmill
