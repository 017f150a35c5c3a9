// Sampling, which follows a forward pass in the same call, so that a step takes the GIL once.
#pragma once

#include "tape.h"

namespace tokenmill::ops {

inline SamplingBatch read_sampling(Fields& fields, size_t rows, int vocabulary, int top_width) {
  const auto edit_tokens = fields.any_length<const int32_t>("edit_tokens");
  const auto masks = fields.any_length<const uint32_t, 2>("masks");
  const auto timestamps = fields.any_length<const int32_t>("first_timestamps");
  const size_t edits = edit_tokens.size();
  const SamplingBatch batch = {.targets = fields.get<const int32_t>("targets", rows),
                               .num_top = fields.get<const int32_t>("num_top", rows),
                               .top_ks = fields.get<const int32_t>("top_ks", rows),
                               .edit_offsets = fields.get<const int32_t>("edit_offsets", rows + 1),
                               .edit_tokens = edit_tokens.data(),
                               .mask_rows = fields.get<const int32_t>("mask_rows", rows),
                               .noise_keys = fields.get<const uint64_t>("noise_keys", rows),
                               .temperatures = fields.get<const float>("temperatures", rows),
                               .min_ps = fields.get<const float>("min_ps", rows),
                               .top_ps = fields.get<const float>("top_ps", rows),
                               .edit_values = fields.get<const float, 2>("edit_values", 2 * edits),
                               .masks = masks.data(),
                               .first_timestamps = timestamps.size() ? timestamps.data() : nullptr};
  require(within(batch.targets, rows, -1, vocabulary), "a target is out of range");
  require(within(batch.num_top, rows, -1, std::min(top_width, vocabulary) + 1),
          "num_top is out of range");
  require(within(batch.edit_offsets, rows + 1, 0, edits + 1) &&
              within(batch.edit_tokens, edits, 0, vocabulary),
          "an edit is out of range");
  require(within(batch.mask_rows, rows, -1, masks.shape(0)) &&
              (masks.shape(0) == 0 || masks.shape(1) == size_t(vocabulary + 31) / 32),
          "a mask is out of range");
  require(!timestamps.size() ||
              (timestamps.size() == rows && within(timestamps.data(), rows, 0, vocabulary)),
          "a first timestamp is out of range");
  return batch;
}

inline SamplerOutput read_sampler_output(Fields& fields, size_t rows) {
  const size_t width = fields.any_length<int32_t, 2>("top_ids").shape(1);
  return {.token_ids = fields.get<int32_t>("token_ids", rows),
          .ranks = fields.get<int32_t>("ranks", rows),
          .top_ids = fields.get<int32_t, 2>("top_ids", rows * width),
          .logprobs = fields.get<float>("logprobs", rows),
          .top_logprobs = fields.get<float, 2>("top_logprobs", rows * width),
          .top_width = int(width)};
}

inline void forward_and_sample(const Tape& tape, nb::handle batch, Counts counts,
                               const Buffer& logits, nb::handle sampling, nb::handle sampled,
                               bool scores_processed, bool scores_logits) {
  Fields batch_fields(batch), sampling_fields(sampling), sampled_fields(sampled);
  const Step step = tape.read(batch_fields, counts);
  const Rows rows = step.rows(logits);
  require(logits.axis == Axis::kLogitRow && size_t(rows.count) <= logits.memory.shape(0),
          "the sampling batch does not fit the logits");
  const SamplerOutput output = read_sampler_output(sampled_fields, rows.count);
  SamplingBatch settings = read_sampling(sampling_fields, rows.count, rows.width, output.top_width);
  settings.scores_processed = scores_processed;
  settings.scores_logits = scores_logits;
  nb::gil_scoped_release unlocked;
  tape.forward(step);
  step.kernels.sample(step.pool, rows, settings, output);
}

inline const Binding kSample([](nb::module_&, nb::class_<Tape>& tape) {
  tape.def(
      "forward_and_sample", forward_and_sample, "batch"_a, "counts"_a, "logits"_a, "sampling"_a,
      "sampled"_a, "scores_processed"_a, "scores_logits"_a,
      "`forward`, and then a `SamplingBatch` on `logits`, into the `SamplerOutput` `sampled`.");
});

}  // namespace tokenmill::ops
