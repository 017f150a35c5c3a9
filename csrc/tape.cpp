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

}  // namespace

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

void Tape::note(std::initializer_list<Buffer> buffers) {
  for (const Buffer& buffer : buffers) {
    int& limit = buffer.per_token ? max_tokens_ : max_logit_rows_;
    limit = std::min(limit, buffer.capacity);
  }
}

void Tape::embed(const Matrix& table, Buffer out) {
  require(out.per_token && out.width == table.inputs && !table.gated, "embed: wrong shape");
  note({out});
  vocabulary_ = std::min(vocabulary_, table.outputs);
  instructions_.push_back([=, this](const Batch& batch) {
    kernels_.embed(pool_, table, batch.token_ids, rows_of(out, batch));
  });
}

void Tape::rotary(std::vector<float> frequencies, float magnitude, Buffer out) {
  const size_t pairs = frequencies.size();
  require(out.per_token && size_t(out.width) == 2 * pairs, "rotary: wrong shape");
  note({out});
  instructions_.push_back([=, this](const Batch& batch) {
    pool_.run(batch.tokens, [&](int token, int) {
      float* row = out.data + token * out.stride;
      for (size_t i = 0; i < pairs; ++i) {
        const float angle = batch.positions[token] * frequencies[i];
        row[i] = std::cos(angle) * magnitude;
        row[pairs + i] = std::sin(angle) * magnitude;
      }
    });
  });
}

void Tape::norm(std::vector<float> gain, float eps, Buffer x, Buffer out) {
  require(alike(x, out) && size_t(x.width) == gain.size(), "norm: wrong shape");
  note({x, out});
  instructions_.push_back([=, this](const Batch& batch) {
    kernels_.norm(pool_, gain.data(), eps, rows_of(x, batch), {}, {}, rows_of(out, batch));
  });
}

void Tape::add_norm(std::vector<float> gain, float eps, Buffer x, Buffer residual, Buffer out,
                    Buffer sum) {
  require(alike(x, residual) && alike(x, out) && alike(x, sum) && size_t(x.width) == gain.size(),
          "add_norm: wrong shape");
  note({x, residual, out, sum});
  instructions_.push_back([=, this](const Batch& batch) {
    kernels_.norm(pool_, gain.data(), eps, rows_of(x, batch), rows_of(residual, batch),
                  rows_of(sum, batch), rows_of(out, batch));
  });
}

void Tape::matmul(const Matrix& matrix, Buffer x, Buffer out, int first_column) {
  require(x.width == matrix.inputs && x.per_token == out.per_token && first_column >= 0 &&
              matrix.outputs <= out.width - first_column,
          "matmul: wrong shape");
  note({x, out});
  out.data += first_column;
  out.width = matrix.outputs;
  instructions_.push_back([=, this](const Batch& batch) {
    kernels_.matmul(pool_, matrix, rows_of(x, batch), rows_of(out, batch));
  });
}

void Tape::attend(const Attention& layer, Buffer qkv, Buffer angles, Buffer out) {
  const int64_t dim = layer.head_dim;
  require(layer.kv_heads > 0 && layer.heads > 0 && layer.heads % layer.kv_heads == 0 &&
              dim % 2 == 0 && qkv.width == (layer.heads + 2 * int64_t(layer.kv_heads)) * dim &&
              out.width == layer.heads * dim && angles.width <= dim && qkv.per_token &&
              angles.per_token && out.per_token,
          "attend: wrong shape");
  note({qkv, angles, out});
  blocks_ = std::min(blocks_, layer.blocks);
  instructions_.push_back([=, this](const Batch& batch) {
    kernels_.attend(pool_, layer, batch, rows_of(qkv, batch), rows_of(angles, batch),
                    rows_of(out, batch));
  });
}

void Tape::gather_rows(Buffer x, Buffer out) {
  require(x.width == out.width && x.per_token && !out.per_token, "gather_rows: wrong shape");
  note({x, out});
  instructions_.push_back([=](const Batch& batch) {
    for (int row = 0; row < batch.logit_count; ++row) {
      std::copy_n(x.data + batch.logit_rows[row] * x.stride, x.width, out.data + row * out.stride);
    }
  });
}

void Tape::gather_columns(std::vector<int32_t> order, Buffer x, Buffer out) {
  require(
      alike(x, out) && order.size() == size_t(x.width) && within(order.data(), x.width, 0, x.width),
      "gather_columns: wrong shape");
  note({x, out});
  instructions_.push_back([=, this](const Batch& batch) {
    pool_.run(rows_of(x, batch).count, [&](int row, int) {
      for (int k = 0; k < x.width; ++k)
        out.data[row * out.stride + k] = x.data[row * x.stride + order[k]];
    });
  });
}

void Tape::check(const Batch& batch, const Extents& extents) const {
  require(batch.tokens > 0 && batch.tokens <= max_tokens_ && batch.logit_count <= max_logit_rows_,
          "the batch does not fit the buffers");
  require(within(batch.token_ids, batch.tokens, 0, vocabulary_), "a token id is out of range");
  require(within(batch.logit_rows, batch.logit_count, 0, batch.tokens), "a row is out of range");
  require(within(batch.span_tables, batch.spans, 0, extents.tables), "a table is out of range");
  require(within(batch.positions, batch.tokens, 0, int64_t(batch.table_width) * kBlockSize),
          "a position is out of range");
  require(batch.span_offsets[0] == 0 && batch.span_offsets[batch.spans] == batch.tokens,
          "the spans do not cover the tokens");
  for (int span = 0; span < batch.spans; ++span) {
    const int begin = batch.span_offsets[span], end = batch.span_offsets[span + 1];
    require(begin < end && end <= batch.tokens, "a span is empty");
    for (int token = begin + 1; token < end; ++token) {
      require(batch.positions[token] - 1 == batch.positions[token - 1], "a span has a gap");
    }
    const int32_t* table = batch.block_tables + size_t(batch.span_tables[span]) * batch.table_width;
    require(within(table, batch.positions[end - 1] / kBlockSize + 1, 0, blocks_),
            "a block is out of range");
  }
}

void Tape::forward(const Batch& batch, const Extents& extents) {
  check(batch, extents);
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
