// A recorded forward pass. Recording and replaying check every size and index that a kernel will
// use, and throw std::invalid_argument, so no input can make a kernel leave its memory.
#pragma once

#include <array>
#include <functional>
#include <optional>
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
  size_t edits, masks, mask_words;
};

// An array of the batch that an embedding can look up.
enum class Ids { kTokens, kPositions, kTypes };

enum class Pooling { kFirst, kLast, kMean, kMax };

struct NormLayer {
  bool fits(int width) const;
  Norm view() const;

  std::vector<float> gain, bias;  // Either may be empty.
  float eps;
  bool centered;
};

// The sizes of the arrays that `DeltaSlots` only points to.
struct SizedSlots : DeltaSlots {
  int inputs, slots, max_rank;
};

struct LinearLayer {
  Matrix matrix;
  std::vector<float> bias;  // Or empty.
  Finish finish;
  std::vector<SizedSlots> deltas;
};

struct AttentionLayer {
  Attention attention;
  NormLayer query_norm, key_norm;
  int group;
};

struct ExpertsLayer {
  std::vector<Matrix> gate_up, down;
  int top_k;
  bool renormalize;
  Activation activation;
};

class Tape {
 public:
  Tape(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels) {}

  bool runs(const Kernels& kernels) const { return &kernels == &kernels_; }

  void embed(const Matrix& table, Ids ids, float scale, Buffer out);
  // `frequencies` is one row of `out.width / 2`, or one for each token type.
  void rotary(std::vector<float> frequencies, float magnitude, Buffer out);
  void add(float scale, Buffer x, Buffer residual, Buffer sum);
  void norm(NormLayer layer, Buffer x, Buffer out);
  void add_norm(NormLayer layer, float scale, Buffer x, Buffer residual, Buffer out, Buffer sum);
  void matmul(LinearLayer layer, Buffer x, Buffer out, int first_column);
  void experts(ExpertsLayer layer, Buffer router_logits, Buffer x, Buffer out);
  void attend(AttentionLayer layer, Buffer qkv, std::optional<Buffer> angles, Buffer out);
  void pool(Pooling pooling, Buffer x, Buffer out);
  // A break between kernels, in which `visit` gets the number of rows that `x` has.
  void pause(Buffer x, std::function<void(int)> visit);

  void forward(const Batch& batch);
  void sample(Buffer logits, const Batch& batch, const Draws& draws, const Extents& extents,
              const Drawn& drawn);

 private:
  void note(std::initializer_list<Buffer> buffers);
  void check(const Batch& batch) const;

  Pool& pool_;
  const Kernels& kernels_;
  std::vector<std::function<void(const Batch&)>> instructions_;
  // The tightest bounds that any instruction puts on a batch.
  int max_tokens_ = INT32_MAX, max_logit_rows_ = INT32_MAX;
  int blocks_ = INT32_MAX, slots_ = INT32_MAX, table_groups_ = 0;
  std::array<int, 3> id_limits_ = {INT32_MAX, INT32_MAX, 2};  // By `Ids`.
  bool has_adapters_ = false;  // Whether any token of the running batch has one.
};

}  // namespace tokenmill
