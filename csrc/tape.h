// A recorded forward pass. Recording and replaying check every size and index that a kernel will
// use, and throw std::invalid_argument, so no input can make a kernel leave its memory.
#pragma once

#include <functional>
#include <vector>

#include "kernels.h"

namespace tokenmill {

void require(bool condition, const char* complaint);

// Memory for one intermediate value. It has a row per token, or else per row of logits.
struct Buffer {
  float* data;
  int capacity, width;
  size_t stride;
  bool per_token;
};

// The lengths of the arrays that `Batch` and `Draws` only point to.
struct Extents {
  size_t tables, edits, masks, mask_words;
};

class Tape {
 public:
  Tape(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels) {}

  bool runs(const Kernels& kernels) const { return &kernels == &kernels_; }

  void embed(const Matrix& table, Buffer out);
  void rotary(std::vector<float> frequencies, float magnitude, Buffer out);
  void norm(std::vector<float> gain, float eps, Buffer x, Buffer out);
  void add_norm(std::vector<float> gain, float eps, Buffer x, Buffer residual, Buffer out,
                Buffer sum);
  void matmul(const Matrix& matrix, Buffer x, Buffer out, int first_column);
  void attend(const Attention& layer, Buffer qkv, Buffer angles, Buffer out);
  void gather_rows(Buffer x, Buffer out);
  void gather_columns(std::vector<int32_t> order, Buffer x, Buffer out);

  void forward(const Batch& batch, const Extents& extents);
  void sample(Buffer logits, const Batch& batch, const Draws& draws, const Extents& extents,
              const Drawn& drawn);

 private:
  void note(std::initializer_list<Buffer> buffers);
  void check(const Batch& batch, const Extents& extents) const;

  Pool& pool_;
  const Kernels& kernels_;
  std::vector<std::function<void(const Batch&)>> instructions_;
  // The tightest bounds that any instruction puts on a batch.
  int max_tokens_ = INT32_MAX, max_logit_rows_ = INT32_MAX;
  int vocabulary_ = INT32_MAX, blocks_ = INT32_MAX;
};

}  // namespace tokenmill
