// Holds the fastest kernels that the CPU has against the portable ones. It needs no Python, so it
// runs cross-compiled under an emulator. Usage: compare_kernels SET, the set that must be chosen.
// i8mm is also held against NEON, whose bits it must have.
// Not for AVX2, which rounds the inputs of its 8-bit products in another way.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <limits>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "kernels.h"

namespace tokenmill {
namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

Floats normal(size_t count, int seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> distribution;
  Floats values(count);
  for (float& value : values) value = distribution(random);
  return values;
}

int padded(int width) { return (width + kRowAlignment - 1) / kRowAlignment * kRowAlignment; }

// Gaussian until it is written.
struct Table {
  Table(int count, int width, int seed = 0)
      : memory(normal(count * padded(width), seed)),
        rows{memory.data(), count, width, size_t(padded(width))} {}

  void append_to(Floats& values) const {
    for (int row = 0; row < rows.count; ++row) {
      const float* first = rows.data + row * rows.stride;
      values.insert(values.end(), first, first + rows.width);
    }
  }

  Floats memory;
  Rows rows;
};

// Gaussian weights. `bits` packs codes in place of floats.
struct Packed {
  Packed(const Kernels& kernels, Pool& pool, Matrix shape, int bits = 0, int seed = 0)
      : memory(kernels.packed_bytes(shape) / sizeof(Line) + 1),
        input_scales(shape.inputs + kInputAlignment, 1),
        matrix(shape) {
    const int outputs = matrix.outputs, inputs = matrix.inputs;
    if (matrix.format >= Format::kInt16) {
      for (int k = 0; k < inputs; ++k) input_scales[k] = 1 + k % 5 / 4.f;
    }
    matrix.data = memory[0].bytes;
    matrix.input_scales = input_scales.data();
    for (int up = 0; up <= matrix.gated; ++up) {
      const Floats weights = normal(outputs * inputs, 1 + up + 2 * seed);
      if (bits) {
        std::mt19937 random(up);
        std::vector<uint8_t> codes(weights.size());
        for (uint8_t& code : codes) code = random() % (1 << bits);
        const float* offsets = matrix.has_offsets ? &weights[weights.size() / 2] : nullptr;
        CodeSource source = {codes.data(), weights.data(), offsets, outputs, matrix.group, bits};
        Floats powers(weights.size());
        if (matrix.format > Format::kInt4) source.bits = 0;
        if (matrix.format == Format::kE5M2) {
          for (uint8_t& code : codes) code &= 0xBF;  // Finite.
        } else if (matrix.scaling == Scaling::kPowers) {
          for (float& power : powers) power = 1.f / (1 << random() % 6);
          source.scales = powers.data();
        } else if (matrix.scaling == Scaling::kMultiples) {
          source.group = matrix.block;
          source.scale_multiples = reinterpret_cast<const int8_t*>(weights.data());
          source.offset_multiples = source.scale_multiples + 1;
        }
        kernels.pack_codes(pool, matrix, source, {0, bool(up)});
      } else {
        const auto* bytes = reinterpret_cast<const std::byte*>(weights.data());
        kernels.pack_floats(pool, matrix, {Format::kFloat32, bytes, outputs}, {0, bool(up)});
      }
    }
  }

  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> memory;
  Floats input_scales;
  Matrix matrix;
};

// Products for every height of a tile, and rows read back.
Floats multiply(const Kernels& kernels, Pool& pool, Matrix shape, int bits) {
  const Packed packed(kernels, pool, shape, bits);
  const Finish finish = {.activation = shape.gated ? Activation::kSilu : Activation::kNone};
  Floats results;
  for (int rows = 1; rows <= 13; ++rows) {
    const Table x(rows, shape.inputs, 3), out(rows, shape.outputs);
    kernels.matmul(pool, packed.matrix, finish, {}, x.rows, out.rows);
    out.append_to(results);
  }
  if (!shape.gated) {
    const Ints tokens = {0, shape.outputs - 1, 17};
    const Table out(tokens.size(), shape.inputs);
    kernels.embed(pool, packed.matrix, tokens.data(), 1.5, out.rows);
    out.append_to(results);
  }
  return results;
}

// A gated product with biases, and with adapters on its up projection.
Floats finish(const Kernels& kernels, Pool& pool, Activation activation) {
  constexpr int kOutputs = 37, kInputs = 5, kMaxRank = 32;
  const Packed packed(kernels, pool, {Format::kFloat32, kOutputs, kInputs, 0, false, true});
  const Floats bias = normal(2 * kOutputs, 4), gains = normal(2 * kMaxRank, 5);
  std::mt19937 random(6);
  std::vector<Half> halves(2 * kMaxRank * padded(kOutputs));
  for (Half& half : halves) half = (random() & 0x87FF) | 0x3000;  // An eighth to a half, signed.
  const Ints ranks = {20, 4}, slots = {0, 0, 1, -1, 0, 1, 0, 0, 0, 0, 0};
  const DeltaSlots part = {{0, true},    kOutputs,      ranks.data(),
                           gains.data(), halves.data(), halves.data()};
  const Table x(slots.size(), kInputs, 3), out(slots.size(), kOutputs);
  kernels.matmul(pool, packed.matrix, {bias.data(), activation, 0.5, 3},
                 {&part, 1, 2, kMaxRank, slots.data()}, x.rows, out.rows);
  Floats results;
  out.append_to(results);
  return results;
}

Floats mix_experts(const Kernels& kernels, Pool& pool) {
  constexpr int kExperts = 5, kWidth = 37, kInner = 21, kTokens = 11;
  std::deque<Packed> packed;
  std::vector<Matrix> gate_up, down;
  for (int expert = 0; expert < kExperts; ++expert) {
    const Matrix first = {Format::kBFloat16, kInner, kWidth, 0, false, true};
    const Matrix second = {Format::kFloat16, kWidth, kInner};
    gate_up.push_back(packed.emplace_back(kernels, pool, first, 0, expert).matrix);
    down.push_back(packed.emplace_back(kernels, pool, second, 0, expert).matrix);
  }
  const Table logits(kTokens, kExperts, 1), x(kTokens, kWidth, 2), out(kTokens, kWidth);
  const Floats biases = normal(kExperts * 2 * kInner, 3), selection = normal(6, 4);
  const Table more_logits(kTokens, 6, 5);
  const Router grouped = {6, 3, true, 2.5, selection.data(), true, selection.data(), 3, 2};
  Floats results;
  Experts layer = {{kExperts, 2, false}, 0,           kExperts,
                   gate_up.data(),       down.data(), Activation::kSilu};
  kernels.experts(pool, layer, logits.rows, x.rows, out.rows);
  out.append_to(results);
  layer = {grouped, 1, kExperts, layer.up, layer.down, {}, {1.7, 2}, biases.data(), biases.data()};
  kernels.experts(pool, layer, more_logits.rows, x.rows, out.rows);
  out.append_to(results);
  return results;
}

Floats add_shares(const Kernels& kernels, Pool& pool) {
  const Floats weights = normal(37 * 301, 1);
  const Table shares(4, 301);
  const auto* bytes = reinterpret_cast<const std::byte*>(weights.data());
  kernels.add_input_shares(pool, {Format::kFloat32, bytes, 37}, shares.rows);
  Floats results;
  shares.append_to(results);
  return results;
}

Floats normalize(const Kernels& kernels, Pool& pool, bool centered) {
  const Table x(19, 577, 1), residual(19, 577, 2), sum(19, 577), out(19, 577);
  const Floats gain = normal(577, 3), bias = normal(577, 4);
  const Norm layer = {gain.data(), centered ? bias.data() : nullptr, 0.01, centered};
  kernels.add_norm(pool, layer, x.rows, {residual.rows, sum.rows, 0.7}, out.rows);
  Floats results;
  sum.append_to(results);
  out.append_to(results);
  return results;
}

// A prompt, then steps of one and two tokens over several tiles of context.
Floats attend(const Kernels& kernels, Pool& pool, CacheFormat format, int heads, int kv_heads,
              int dim, int window) {
  constexpr int kBlocks = 20;
  std::vector<std::byte> cache(kv_heads * kBlocks * block_bytes(format, dim), std::byte{0xFF});
  Attention layer = {heads,  kv_heads,     dim,     1 / std::sqrt(float(dim)),
                     format, cache.data(), kBlocks, window};
  const Floats gain = normal(dim, 2), sinks = normal(heads, 3);
  if (window) {
    layer.sinks = sinks.data();
    layer.soft_cap = 4;
    layer.query_norm = {gain.data(), nullptr, 0.01};
  }
  const Floats bias = normal(heads * 41, 1);
  if (heads == 6) layer.bias = bias.data(), layer.reach = 20;
  Ints blocks(kBlocks);
  std::iota(blocks.rbegin(), blocks.rend(), 0);
  Floats results;
  int start = 0;
  for (const int tokens : {270, 1, 2}) {
    Ints positions(tokens);
    std::iota(positions.begin(), positions.end(), start);
    const Ints offsets = {0, tokens}, tables = {0};
    const Batch batch = {.tokens = tokens,
                         .spans = 1,
                         .table_width = kBlocks,
                         .positions = positions.data(),
                         .span_offsets = offsets.data(),
                         .span_tables = tables.data(),
                         .block_tables = blocks.data()};
    const Table qkv(tokens, (heads + 2 * kv_heads) * dim, start), angles(tokens, dim / 2, 1);
    const Table out(tokens, heads * dim);
    kernels.attend(pool, layer, batch, qkv.rows, angles.rows, out.rows);
    out.append_to(results);
    start += tokens;
  }
  return results;
}

// As in Whisper: a window's keys and values in two chunks, unwritten positions up to the next
// block, and then text that attends both to itself and to the window.
Floats cross_attend(const Kernels& kernels, Pool& pool, CacheFormat format, int dim) {
  constexpr int kBlocks = 20, kHeads = 3, kWindow = 275, kTextStart = 288;
  std::vector<std::byte> cache(kHeads * kBlocks * block_bytes(format, dim), std::byte{0xFF});
  const Attention shape = {kHeads, kHeads,       dim,    1 / std::sqrt(float(dim)),
                           format, cache.data(), kBlocks};
  Ints blocks(kBlocks), positions(kBlocks * kBlockSize), offsets = {0, 0}, tables = {0};
  std::iota(blocks.rbegin(), blocks.rend(), 0);
  std::iota(positions.begin(), positions.end(), 0);
  const auto span = [&](int start, int tokens) {
    offsets[1] = tokens;
    return Batch{tokens,       1, kBlocks, &positions[start], offsets.data(), tables.data(),
                 blocks.data()};
  };
  Attention writer = shape;
  writer.heads = 0;
  for (const auto [start, end] : {Visible{0, 37}, Visible{37, kWindow}}) {
    const Table kv(end - start, 2 * kHeads * dim, start);
    kernels.write_cache(pool, writer, span(start, end - start), kv.rows);
  }
  Floats results;
  int start = kTextStart;
  for (const int tokens : {21, 1, 2}) {
    for (const bool crosses : {false, true}) {
      std::vector<Visible> sights;
      for (int end = start + 1; end <= start + tokens; ++end) {
        sights.push_back(crosses ? Visible{0, kWindow} : Visible{kTextStart, end});
      }
      Attention layer = shape;
      layer.sights = sights.data();
      layer.only_reads = crosses;
      const Table x(tokens, (crosses ? 1 : 3) * kHeads * dim, start), out(tokens, kHeads * dim);
      kernels.attend(pool, layer, span(start, tokens), x.rows, {}, out.rows);
      out.append_to(results);
    }
    start += tokens;
  }
  return results;
}

// Three heads over latents of 40 and rotary keys of 8, and then each head's own matmul.
Floats attend_latents(const Kernels& kernels, Pool& pool, CacheFormat format) {
  constexpr int kBlocks = 10, kTokens = 150, kHeads = 3, kDim = 40, kRotary = 8, kOutputs = 21;
  std::vector<std::byte> cache(kBlocks * latent_block_bytes(format, kDim, kRotary),
                               std::byte{0xFF});
  const Floats gain = normal(kDim, 2);
  Attention layer = {kHeads, 1, kDim, 0.15, format, cache.data(), kBlocks};
  layer.key_norm = {gain.data(), nullptr, 0.01};
  layer.rotary_dim = kRotary;
  Ints blocks(kBlocks), positions(kTokens);
  std::iota(blocks.rbegin(), blocks.rend(), 0);
  std::iota(positions.begin(), positions.end(), 0);
  const Ints offsets = {0, kTokens}, tables = {0};
  const Batch batch = {kTokens,      1, kBlocks, positions.data(), offsets.data(), tables.data(),
                       blocks.data()};
  const Table absorbed(kTokens, kHeads * kDim, 1), queries(kTokens, kHeads * (5 + kRotary), 2);
  const Table latents(kTokens, kDim + kRotary, 3), angles(kTokens, kRotary, 4);
  const Table mixed(kTokens, kHeads * kDim), out(kTokens, kHeads * kOutputs);
  kernels.attend_latents(pool, layer, batch,
                         {absorbed.rows, queries.rows, latents.rows, angles.rows}, mixed.rows);
  const Packed packed(kernels, pool, {Format::kFloat32, kOutputs, kDim});
  const Matrix matrices[] = {packed.matrix, packed.matrix, packed.matrix};
  const Adapters none[kHeads] = {};
  kernels.matmul_heads(pool, matrices, none, kHeads, mixed.rows, out.rows);
  Floats results;
  out.append_to(results);
  return results;
}

// 77 of 90 channels, over pages of 32, across a block's end.
Floats convolve(const Kernels& kernels, Pool& pool) {
  constexpr int kTokens = 21, kWidth = 90, kTaps = 3;
  std::vector<Half> cache(3 * 2 * kBlockSize * 32, 0x7E00);
  const Floats weight = normal(kTaps * kWidth, 1), bias = normal(kWidth, 2);
  Ints positions(kTokens);
  std::iota(positions.begin(), positions.end(), 0);
  const Ints offsets = {0, kTokens}, tables = {0}, blocks = {1, 0};
  const Batch batch = {kTokens,      1, 2, positions.data(), offsets.data(), tables.data(),
                       blocks.data()};
  const Table gated(kTokens, 3 * kWidth, 3), out(kTokens, kWidth);
  kernels.short_conv(
      pool, {13, 77, kTaps, weight.data(), bias.data(), cache.data(), 2, 32, kBlockSize * 32},
      batch, gated.rows, out.rows);
  Floats results;
  out.append_to(results);
  return results;
}

// A prompt, and then two spans from its snapshots, of which one overwrites its source midway.
Floats recur(const Kernels& kernels, Pool& pool, bool delta, int key_dim, int value_dim, int taps) {
  constexpr int kHeads = 6;
  const int width = kHeads * value_dim;
  const Floats scalars = normal(3 * kHeads, 1), gain = normal(width, 2);
  Recurrence layer = {.delta = delta,
                      .heads = kHeads,
                      .key_heads = 2,
                      .key_dim = key_dim,
                      .value_dim = value_dim,
                      .taps = taps,
                      .log_rate = &scalars[0],
                      .step_bias = &scalars[kHeads],
                      .skip = delta ? nullptr : &scalars[2 * kHeads],
                      .least_step = 0.01,
                      .most_step = 2,
                      .gain = gain.data(),
                      .eps = 0.01,
                      .norm_group = delta ? value_dim : width / 2};
  const int channels = layer.channels();
  const Floats weight = normal(taps * channels, 3), bias = normal(channels, 4);
  layer.conv_weight = weight.data();
  layer.conv_bias = delta ? nullptr : bias.data();
  const size_t stride = layer.matrix_floats() + (taps - 1) * channels;
  Floats slots(3 * stride, NAN), results;
  const auto step = [&](const Ints& offsets, const Ints& sources, const Ints& targets) {
    const int tokens = targets.size();
    const Batch batch = {
        .tokens = tokens, .spans = int(sources.size()), .span_offsets = offsets.data()};
    const Table x(tokens, channels + width + (1 + delta) * kHeads, tokens), out(tokens, width);
    kernels.recurrence(pool, layer, {slots.data(), stride, sources.data(), targets.data()}, batch,
                       x.rows, out.rows);
    out.append_to(results);
  };
  step({0, 9}, {-1}, {-1, 0, -1, -1, -1, -1, -1, -1, 1});
  step({0, 3, 4}, {0, 1}, {0, 2, -1, 1});
  step({0, 1, 2, 3}, {0, 1, 2}, {-1, -1, -1});
  return results;
}

Floats bounded(const Kernels& kernels, Pool& pool, Activation activation) {
  const Table x(19, 577, 1), out(19, 577);
  kernels.clamp(pool, -0.5f, 0.25f, activation, x.rows, out.rows);
  Floats results;
  out.append_to(results);
  return results;
}

Floats gate(const Kernels& kernels, Pool& pool, int gate_width) {
  const Table x(19, 577, 1), gates(19, gate_width, 2), out(19, 577);
  kernels.sigmoid_gate(pool, x.rows, gates.rows, out.rows);
  Floats results;
  out.append_to(results);
  return results;
}

// Each of the settings in and out of force. Ids count for more than the bound, so they must match.
Floats sample(const Kernels& kernels, Pool& pool, bool timestamps) {
  constexpr int kRows = 32, kVocabulary = 333, kTop = 3;
  const Table logits(kRows, kVocabulary);
  Ints none(kRows, -1), num_top(kRows, kTop), no_edits(kRows + 1), top_ks, mask_rows, firsts;
  Floats temperatures, min_ps, top_ps;
  std::vector<uint64_t> keys;
  for (int row = 0; row < kRows; ++row) {
    temperatures.push_back(row & 1 ? 0.8 : 0);
    top_ks.push_back(row & 2 ? 20 : 0);
    top_ps.push_back(row & 4 ? 0.6 : 1);
    min_ps.push_back(row & 8 ? 0.1 : 0);
    mask_rows.push_back(row & 16 ? 0 : -1);
    // The rule is off, and then wins in all but the last few rows.
    firsts.push_back(row ? kVocabulary - 2 * (kRows - row) : 0);
    keys.push_back(row * 0x9E3779B97F4A7C15);
  }
  const std::vector<uint32_t> mask(kVocabulary / 32 + 1, 0x5A3C96E1);
  Ints tokens(kRows), ranks(kRows), top_ids(kRows * kTop);
  Floats results(kRows + kRows * kTop);
  const SamplingBatch draws = {.targets = none.data(),
                               .num_top = num_top.data(),
                               .top_ks = top_ks.data(),
                               .edit_offsets = no_edits.data(),
                               .mask_rows = mask_rows.data(),
                               .noise_keys = keys.data(),
                               .temperatures = temperatures.data(),
                               .min_ps = min_ps.data(),
                               .top_ps = top_ps.data(),
                               .masks = mask.data(),
                               .first_timestamps = timestamps ? firsts.data() : nullptr};
  kernels.sample(pool, logits.rows, draws,
                 {tokens.data(), ranks.data(), top_ids.data(), &results[0], &results[kRows], kTop});
  for (const Ints& ids : {tokens, ranks, top_ids}) {
    for (const int id : ids) results.push_back(id % 16), results.push_back(id / 16);
  }
  return results;
}

double relative_error(const Floats& actual, const Floats& expected) {
  double difference = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(double(actual[i]) - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(difference / size);
}

int compare(const Kernels& fast, const Kernels& other, bool exactly) {
  Pool pool(3);
  int passed = 0, failed = 0;
  const auto check = [&](const std::string& name, double bound, const auto& op, auto... arguments) {
    const double error =
        relative_error(op(fast, pool, arguments...), op(other, pool, arguments...));
    if (exactly) bound = std::numeric_limits<double>::min();
    ++(error < bound ? passed : failed);
    if (!(error < bound)) std::printf("%s: error %.1e, bound %.1e\n", name.c_str(), error, bound);
  };
  const struct {
    const char* name;
    Format format;
    int group, bits;
  } formats[] = {{"float32", Format::kFloat32},   {"float16", Format::kFloat16},
                 {"bfloat16", Format::kBFloat16}, {"int16", Format::kInt16, 256},
                 {"int8", Format::kInt8, 64, 8},  {"int6", Format::kInt6, 16, 6},
                 {"int5", Format::kInt5, 32, 5},  {"int4", Format::kInt4, 32, 4}};
  for (const auto& [name, format, group, bits] : formats) {
    for (const bool gated : {false, true}) {
      for (int offsets = 0; offsets <= (bits > 0); ++offsets) {
        const std::string title =
            std::string(name) + (gated ? ", gated" : "") + (offsets ? ", offsets" : "");
        // A sum of squares that differs in its last bit can move 16-bit codes by one.
        const double bound = format == Format::kInt16 ? 1e-4 : 1e-5;
        check(title, bound, multiply, Matrix{format, 37, 301, group, bool(offsets), gated}, 0);
        if (!bits) continue;
        const Matrix matrix = {format, 37, 320, group, bool(offsets), gated};
        check(title + ", from codes", bound, multiply, matrix, bits);
      }
    }
  }
  const struct {
    const char* name;
    Format format;
    int group, bits, step;  // The levels are `step` apart.
    Scaling scaling;
  } coded[] = {{"lookup, powers", Format::kLookup4x32, 32, 4, 2, Scaling::kPowers},
               {"lookup in 16s", Format::kLookup4x16, 16, 4, 2, Scaling::kHalves},
               {"2-bit lookup", Format::kLookup2x16, 16, 2, 1, Scaling::kMultiples},
               {"wide lookup", Format::kWideLookup4x32, 32, 4, 15, Scaling::kMultiples},
               {"wide lookup in 16s", Format::kWideLookup4x16, 16, 4, 15, Scaling::kHalves},
               {"e4m3", Format::kE4M3, 64, 8},
               {"e5m2", Format::kE5M2, 16, 8}};
  for (const auto& [name, format, group, bits, step, scaling] : coded) {
    for (const bool gated : {false, true}) {
      Matrix matrix = {format, 37, 320, group, bits == 2, gated};
      matrix.scaling = scaling;
      matrix.block = 64;
      for (int i = 0; i < 32; ++i)
        matrix.levels[i / 16][i % 16] = ((i * 7 + i / 16) % 16 - 8) * step;
      check(std::string(name) + (gated ? ", gated" : ""), 1e-5, multiply, matrix, bits);
    }
  }
  check("input shares", 1e-6, add_shares);
  for (int activation = 0; activation <= int(Activation::kTanh); ++activation) {
    check("activation " + std::to_string(activation), 1e-5, finish, Activation(activation));
  }
  check("experts", 1e-5, mix_experts);
  check("norm", 1e-6, normalize, false);
  check("centered norm", 1e-6, normalize, true);
  constexpr CacheFormat kHalves = CacheFormat::kFloat16;
  check("attention, 4 heads of 16", 1e-5, attend, kHalves, 4, 2, 16, 0);
  check("attention, 3 heads of 64", 1e-5, attend, kHalves, 3, 1, 64, 0);
  check("attention, 5 heads of 40", 1e-5, attend, kHalves, 5, 1, 40, 0);
  // A weight's code may round either way, which is a 2,900th of its size when all are equal.
  check("attention on words", 1e-4, attend, CacheFormat::kInt16, 3, 1, 64, 0);
  check("attention on words in a window", 1e-4, attend, CacheFormat::kInt16, 2, 1, 40, 75);
  check("attention with a relative bias", 1e-5, attend, kHalves, 6, 3, 16, 0);
  check("attention on bytes", 1e-4, attend, CacheFormat::kInt8, 3, 1, 64, 0);
  check("cross-attention", 1e-5, cross_attend, kHalves, 64);
  check("cross-attention on words", 1e-4, cross_attend, CacheFormat::kInt16, 64);
  check("cross-attention on bytes", 1e-4, cross_attend, CacheFormat::kInt8, 40);
  check("latent attention", 1e-4, attend_latents, kHalves);
  check("latent attention on words", 1e-4, attend_latents, CacheFormat::kInt16);
  check("latent attention on bytes", 1e-3, attend_latents, CacheFormat::kInt8);
  check("attention in a window", 1e-5, attend, kHalves, 2, 1, 40, 75);
  check("short convolution", 1e-6, convolve);
  check("delta rule, heads of 128", 1e-5, recur, true, 128, 128, 4);
  check("delta rule, odd heads", 1e-5, recur, true, 9, 83, 1);
  check("Mamba's rule", 1e-5, recur, false, 21, 5, 6);
  check("bounds before an activation", 1e-6, bounded, Activation::kGeluTanh);
  check("a gate for each number", 1e-6, gate, 577);
  check("a gate for each row", 1e-6, gate, 1);
  check("sampling", 1e-6, sample, false);
  check("sampling with the timestamp rule", 1e-6, sample, true);
  std::printf("%s against %s: %d passed, %d failed\n", fast.name, other.name, passed, failed);
  return failed > 0;
}

}  // namespace
}  // namespace tokenmill

int main(int count, char** arguments) {
  const auto* tables = tokenmill::available_kernels();
  if (count != 2 || std::strcmp(arguments[1], tables[0]->name) != 0) {
    std::fprintf(stderr, "this CPU chooses %s; give that name as the argument\n", tables[0]->name);
    return 2;
  }
  const auto* last = tables;
  while (last[1]) ++last;
  if (std::strcmp(tables[0]->name, "i8mm") == 0 && tokenmill::compare(*tables[0], *tables[1], true))
    return 1;
  return tokenmill::compare(**tables, **last, false);
}
