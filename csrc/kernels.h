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

// kInt8 holds any codes. kBoundedInt8 holds only those of our own quantizer, and is faster on AVX2.
enum class Format {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt16,
  kInt8,
  kBoundedInt8,
  kInt6,
  kInt5,
  kInt4
};

// Packed weights. An integer weight is `(scale * code + offset) * input_scales[input]`, with codes
// centred on zero and a scale, and optionally an offset, for each `group` inputs.
struct Matrix {
  Format format;
  int outputs, inputs;
  int group;
  bool has_offsets;
  bool gated;  // Holds a gate and an up projection, of `outputs` each.
  std::byte* data;
  const float* input_scales;  // Padded with ones.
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
  const float* scales;   // [rows, inputs / group]
  const float* offsets;  // The same, or null.
  int rows, group, bits;
};

// Where a source goes in a matrix.
struct Placement {
  int first_output;  // A multiple of kRowAlignment.
  bool up;           // The second half of a gated matrix.
};

struct Rows {
  float* data;
  int count, width;
  size_t stride;
};

struct Batch {
  int tokens, spans, logit_count, table_width;
  const int32_t *token_ids, *positions, *span_offsets, *span_tables, *block_tables, *logit_rows;
};

// The cache is [KV head][block][keys, values], in float16. Keys are [dim][token], so that tokens
// lie in the vector lanes, and values are [token][dim].
struct Attention {
  int heads, kv_heads, head_dim;
  float scale;
  Half* cache;
  int blocks;
};

// See `Draws` and `Drawn` in backends/batch.py.
struct Draws {
  const int32_t *targets, *num_top, *top_ks, *edit_offsets, *edit_tokens, *mask_rows;
  const uint64_t* noise_keys;
  const float *temperatures, *min_ps, *top_ps, *edit_values;
  const uint32_t* masks;
};

struct Drawn {
  int32_t *token_ids, *ranks, *top_ids;
  float *logprobs, *top_logprobs;
  int top_width;
};

struct Kernels {
  const char* name;
  size_t (*packed_bytes)(const Matrix&);
  void (*add_input_shares)(Pool&, const FloatSource&, Rows shares);
  // False if a weight is not finite, or is too large for the format.
  bool (*pack_floats)(Pool&, const Matrix&, const FloatSource&, Placement);
  void (*pack_codes)(Pool&, const Matrix&, const CodeSource&, Placement);
  void (*embed)(Pool&, const Matrix&, const int32_t* token_ids, Rows out);
  void (*matmul)(Pool&, const Matrix&, Rows x, Rows out);
  // With `residual.data` set, norms `sum = x + residual`.
  void (*norm)(Pool&, const float* gain, float eps, Rows x, Rows residual, Rows sum, Rows out);
  void (*attend)(Pool&, const Attention&, const Batch&, Rows qkv, Rows angles, Rows out);
  void (*sample)(Pool&, Rows logits, const Draws&, const Drawn&);
};

// The tables that this CPU can run, fastest first, ending in null.
const Kernels* const* available_kernels();

}  // namespace tokenmill
