// What the tape knows of the kernels: plain data, and one table of functions per instruction set.
//
// Every kernel computes each output with the same operations in the same order, whatever else is in
// the batch and however many threads there are. Kernels trust their arguments; the tape checks
// them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pool.h"

namespace tokenmill {

using Half = uint16_t;

constexpr int kBlockSize = 16;

// Rows of activations, and the heads in the cache, are padded to a multiple of this many numbers.
constexpr int kRowAlignment = 16;

// A packed matrix pads its inputs with zeros to a multiple of this.
constexpr int kInputAlignment = 32;

constexpr int kMostPlanes = 8;

// The rank of an adapter is padded with zeros to a multiple of this.
constexpr int kRankAlignment = 2;

// kInt8 holds any codes. kBoundedInt8 holds only those of our own quantizer, and is faster on AVX2.
// A lookup format is named by its bits and its group. Its codes index `Matrix::levels`, which are
// within kLargestSmallLevel of zero unless it is wide. The last two are 8-bit floats.
enum class Format {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt16,
  kInt8,
  kBoundedInt8,
  kInt6,
  kInt5,
  kInt4,
  kLookup4x32,
  kLookup4x16,
  kLookup2x16,
  kWideLookup4x32,
  kWideLookup4x16,
  kE4M3,
  kE5M2
};

constexpr int kLargestSmallLevel = 16;

// How a group's scale and offset are held: as a float16; as the exponent of a power of two, in a
// byte; as a signed byte times a float16 that a block of groups shares; or as a float32, which is
// for 8-bit floats alone.
enum class Scaling { kHalves, kPowers, kMultiples, kFloats };

// Packed weights. An integer weight is `(scale * code + offset) * input_scales[input]`, with codes
// centred on zero and a scale, and optionally an offset, for each `group` inputs.
struct Matrix {
  Format format;
  int outputs, inputs;
  int group;
  bool has_offsets;
  bool gated;  // Holds a gate and an up projection, of `outputs` each.
  std::byte* data;
  const float* input_scales;   // Padded with ones.
  const int32_t* input_order;  // Column j multiplies input `input_order[j]`. Null for in order.
  int planes = kMostPlanes;    // A power of two; see kernels/layout.h. No bit depends on it.
  // For the lookup formats.
  Scaling scaling = Scaling::kHalves;
  int block = 0;              // For kMultiples, in inputs: `group` times a power of two.
  int8_t levels[2][16] = {};  // The second are those of a gated matrix's up projection.
};

// A row-major [rows, inputs] source of weights, possibly unaligned.
struct FloatSource {
  Format format;  // One of the three float formats.
  const std::byte* data;
  int rows;
};

// The same, already quantized. See `QuantizedMatrix` in checkpoints/checkpoint.py.
struct CodeSource {
  const uint8_t* codes;
  const float* scales;    // [rows, inputs / group]
  const float* offsets;   // The same, or null.
  int rows, group, bits;  // With 0 bits, codes are not centred: they are those of a `CodedMatrix`.
  // For kMultiples, [rows, inputs / the matrix's group]. The scales and offsets are then the
  // blocks'.
  const int8_t *scale_multiples = nullptr, *offset_multiples = nullptr;
  const float* row_factors = nullptr;  // [rows], which multiply their weights and round no scale.
};

// Where a source goes in a matrix.
struct Placement {
  int first_output;  // A multiple of kRowAlignment.
  bool up;           // The second half of a gated matrix.
};

struct Rows {
  // Always inlined, since every instruction set shares this type.
  __attribute__((always_inline)) float* row(size_t index) const { return data + index * stride; }

  float* data;
  int count, width;
  size_t stride;
};

// Where a step's tokens are in one group's cache. See `ForwardBatch` in backends/batch.py.
struct Batch {
  int tokens, spans, table_width;
  const int32_t *positions, *span_offsets, *span_tables, *block_tables;
};

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kTanh };

// See `ClampedSwiglu` in backends/specs.py.
struct ClampedSwiglu {
  float alpha = 0, limit = 0;  // The latter is 0 for none.
};

// What happens to the sums of a matmul, in this order. A gated matrix activates only its gate,
// and takes no scale or cap.
struct Finish {
  const float* bias = nullptr;  // [outputs], or if gated [2, outputs].
  Activation activation = Activation::kNone;
  float scale = 1;
  float soft_cap = 0;          // 0 for none.
  ClampedSwiglu clamped = {};  // Takes the place of a gated matrix's activation.
};

// Every slot's delta for one projection: `(x @ down.T * gains) @ up.T`. Both matrices are float16,
// in strips of kRowAlignment outputs. A slot has room for `max_rank`, and fills it from the start.
struct DeltaSlots {
  Placement placement;
  int outputs;
  const int32_t* ranks;  // [slots], 0 for no delta.
  const float* gains;    // [slots][max_rank]
  const Half* down;      // [slots][strip of ranks][input][kRowAlignment]
  const Half* up;        // [slots][strip of outputs][rank][kRowAlignment]
};

// The projections of a matrix that adapters can change.
struct Adapters {
  const DeltaSlots* parts;
  int count;            // 0 if no row has an adapter.
  int slots, max_rank;  // The latter is a multiple of kRowAlignment.
  const int32_t* row_slots;
};

// See `RouterSpec` and `SigmoidScores` in backends/specs.py. The router's matmul is not part of it.
struct Router {
  int count, top_k;
  bool renormalize;
  float scale = 1;
  const float* expert_scales = nullptr;
  bool sigmoid = false;
  const float* selection_bias = nullptr;
  int groups = 1, top_groups = 1;
  float eps = 0;
};

// See `MixtureSpec` there. It holds the router's experts from `first` to `first + count - 1`.
struct Experts {
  Router router;
  int first, count;
  const Matrix *up, *down;  // The former may be gated.
  Activation activation;
  ClampedSwiglu clamped = {};
  const float *up_bias = nullptr, *down_bias = nullptr;  // A `Finish::bias` for each expert.
};

// See `NormSpec` there.
struct Norm {
  const float *gain, *bias;
  float eps;
  bool centered;
};

// sum = residual + x * scale
struct Addition {
  Rows residual, sum;
  float scale;
};

// How keys and values are held. kernels/cache.h has the layouts.
enum class CacheFormat { kFloat16, kInt16, kInt8 };

// The size of one KV head's part of a block: its keys, its values, and any scales.
__attribute__((always_inline)) constexpr size_t block_bytes(CacheFormat format, size_t head_dim) {
  const size_t codes = (head_dim + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
  const size_t scale_bytes = format == CacheFormat::kFloat16 ? 0 : 2;
  return 2 * kBlockSize * (codes * (format == CacheFormat::kInt8 ? 1 : 2) + scale_bytes);
}

// The same for a block of latents. See `LatentAttentionSpec.cache` in backends/specs.py.
__attribute__((always_inline)) constexpr size_t latent_block_bytes(CacheFormat format, size_t dim,
                                                                   size_t rotary_dim) {
  const size_t runs =
      (dim + kRowAlignment - 1) / kRowAlignment + (rotary_dim + kRowAlignment - 1) / kRowAlignment;
  return block_bytes(format, runs * kRowAlignment / 2);
}

// Positions, or tokens of a tile.
struct Visible {
  int begin, end;
};

struct Attention {
  int heads, kv_heads, head_dim;
  float scale;
  CacheFormat format;
  std::byte* cache;  // [KV head][block][block_bytes]
  int blocks;
  int window = 0;      // 0 for none.
  float soft_cap = 0;  // 0 for none.
  bool causal = true;
  Norm query_norm = {}, key_norm = {};  // Without a gain for none.
  const float* sinks = nullptr;  // [heads]: a score that joins each softmax, without a value.
  int rotary_dim = 0;  // Only over latents, which have `head_dim` numbers and pass `key_norm`.
  // [tokens], in place of `causal` and `window`. Each holds its token's position and ends within
  // the span, where both ends ascend.
  const Visible* sights = nullptr;
  // [heads][2 * reach + 1]: a term of each score, by how far the key lies after the query.
  const float* bias = nullptr;
  int reach = 0;
  bool only_reads = false;  // Its input is queries alone, whose `sights` lie before their spans.
};

// The inputs of attention over latents. Its output is like `absorbed`.
struct LatentRows {
  Rows absorbed;  // For each head, its query of the latent.
  Rows queries;   // Each head's part ends in its rotary query.
  Rows latents;   // The latent, then the rotary key.
  Rows angles;
};

// Some channels of a `ShortConvSpec` (backends/specs.py). It keeps its inputs in an attention
// cache's memory, which is [page][block][block_stride]. A block starts with float16
// [token][page_width], and the channels run across the pages.
struct ShortConv {
  int first_channel, channels, taps;
  const float *weight, *bias;  // [taps][all channels], and [all channels] or null.
  Half* cache;
  int blocks, page_width;  // The latter is a multiple of kRowAlignment.
  size_t block_stride;
};

// See `RecurrenceSpec` in backends/specs.py. Its state is each head's matrix, and then the
// convolution's latest inputs as [taps - 1][channels].
struct Recurrence {
  __attribute__((always_inline)) int channels() const {
    return 2 * key_heads * key_dim + heads * value_dim;
  }
  __attribute__((always_inline)) size_t head_floats() const {
    return size_t(key_dim) * ((value_dim + kRowAlignment - 1) / kRowAlignment * kRowAlignment);
  }
  __attribute__((always_inline)) size_t matrix_floats() const { return heads * head_floats(); }

  bool delta;  // Or else Mamba's rule.
  int heads, key_heads, key_dim, value_dim, taps;
  const float *conv_weight, *conv_bias;      // [taps][channels], and [channels] or null.
  const float *log_rate, *step_bias, *skip;  // [heads]. The last may be null.
  float least_step, most_step;
  const float* gain;  // The norm's, [heads * value_dim], or null for no norm.
  float eps;
  int norm_group;
};

// One layer's part of the slots. See `STATE_SOURCES` and `STATE_TARGETS` in backends/batch.py.
struct StateSlots {
  float* data;
  size_t stride;
  const int32_t *sources, *targets;
};

// See `SamplingBatch` and `SamplerOutput` in backends/batch.py.
struct SamplingBatch {
  const int32_t *targets, *num_top, *top_ks, *edit_offsets, *edit_tokens, *mask_rows;
  const uint64_t* noise_keys;
  const float *temperatures, *min_ps, *top_ps, *edit_values;
  const uint32_t* masks;
  bool scores_processed = false;  // Score a sampled row as it is drawn from.
  bool scores_logits = false;     // Do not normalize the scores.
  const int32_t* first_timestamps = nullptr;
};

struct SamplerOutput {
  int32_t *token_ids, *ranks, *top_ids;
  float *logprobs, *top_logprobs;
  int top_width;
};

// Every kernel, as X(result, name, parameters...). Each is defined by a header in kernels/.
#define TOKENMILL_KERNELS(X)                                                                       \
  X(size_t, packed_bytes, const Matrix&)                                                           \
  X(void, add_input_shares, Pool&, const FloatSource&, Rows shares)                                \
  X(bool, pack_floats, Pool&, const Matrix&, const FloatSource&, Placement)                        \
  X(void, pack_codes, Pool&, const Matrix&, const CodeSource&, Placement)                          \
  X(void, embed, Pool&, const Matrix&, const int32_t* ids, float scale, Rows out)                  \
  X(void, matmul, Pool&, const Matrix&, const Finish&, const Adapters&, Rows x, Rows out)          \
  X(void, experts, Pool&, const Experts&, Rows router_logits, Rows x, Rows out)                    \
  X(void, add_norm, Pool&, const Norm&, Rows x, const Addition&, Rows out)                         \
  X(void, attend, Pool&, const Attention&, const Batch&, Rows qkv, Rows angles, Rows out)          \
  X(void, write_cache, Pool&, const Attention&, const Batch&, Rows kv)                             \
  X(void, attend_latents, Pool&, const Attention&, const Batch&, const LatentRows&, Rows out)      \
  X(void, matmul_heads, Pool&, const Matrix*, const Adapters*, int heads, Rows x, Rows out)        \
  X(void, short_conv, Pool&, const ShortConv&, const Batch&, Rows gated, Rows out)                 \
  X(void, recurrence, Pool&, const Recurrence&, const StateSlots&, const Batch&, Rows x, Rows out) \
  X(void, clamp, Pool&, float low, float high, Activation, Rows x, Rows out)                       \
  X(void, sigmoid_gate, Pool&, Rows x, Rows gates, Rows out)                                       \
  X(void, sample, Pool&, Rows logits, const SamplingBatch&, const SamplerOutput&)

struct Kernels {
  const char* name;
#define TOKENMILL_MEMBER(result, kernel, ...) result (*kernel)(__VA_ARGS__);
  TOKENMILL_KERNELS(TOKENMILL_MEMBER)
};

// The tables that this CPU can run, fastest first, ending in null.
const Kernels* const* available_kernels();

}  // namespace tokenmill
