// Reads a step's arrays out of their Python objects, without copying.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>

#include "tape.h"

namespace tokenmill {

namespace nb = nanobind;

template <class T, size_t Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

// Reads the arrays of a Python object, and keeps them alive.
class Fields {
 public:
  explicit Fields(nb::handle object) : object_(object) {}

  template <class T, size_t Dimensions = 1>
  Array<T, Dimensions> any_length(const char* name) {
    held_.push_back(object_.attr(name));
    return nb::cast<Array<T, Dimensions>>(held_.back(), false);
  }

  template <class T, size_t Dimensions = 1>
  T* get(const char* name, size_t size) {
    const auto array = any_length<T, Dimensions>(name);
    if (array.size() != size) throw std::invalid_argument(std::string(name) + ": wrong length");
    return array.data();
  }

 private:
  nb::handle object_;
  std::vector<nb::object> held_;
};

inline Batch read_batch(Fields& fields) {
  const auto token_ids = fields.any_length<const int32_t>("token_ids");
  const auto span_tables = fields.any_length<const int32_t>("span_tables");
  const auto logit_rows = fields.any_length<const int32_t>("logit_rows");
  const auto block_tables = fields.any_length<const int32_t, 3>("block_tables");
  return {.tokens = int(token_ids.size()),
          .spans = int(span_tables.size()),
          .logit_count = int(logit_rows.size()),
          .table_groups = int(block_tables.shape(0)),
          .table_rows = int(block_tables.shape(1)),
          .table_width = int(block_tables.shape(2)),
          .token_ids = token_ids.data(),
          .positions = fields.get<const int32_t>("positions", token_ids.size()),
          .token_types = fields.get<const int32_t>("token_types", token_ids.size()),
          .token_slots = fields.get<const int32_t>("token_slots", token_ids.size()),
          .span_offsets = fields.get<const int32_t>("span_offsets", span_tables.size() + 1),
          .span_tables = span_tables.data(),
          .block_tables = block_tables.data(),
          .logit_rows = logit_rows.data(),
          .logit_slots = fields.get<const int32_t>("logit_slots", logit_rows.size())};
}

inline Draws read_draws(Fields& fields, size_t rows, Extents& extents) {
  const auto edit_tokens = fields.any_length<const int32_t>("edit_tokens");
  const auto masks = fields.any_length<const uint32_t, 2>("masks");
  extents.edits = edit_tokens.size();
  extents.masks = masks.shape(0);
  extents.mask_words = masks.shape(1);
  return {.targets = fields.get<const int32_t>("targets", rows),
          .num_top = fields.get<const int32_t>("num_top", rows),
          .top_ks = fields.get<const int32_t>("top_ks", rows),
          .edit_offsets = fields.get<const int32_t>("edit_offsets", rows + 1),
          .edit_tokens = edit_tokens.data(),
          .mask_rows = fields.get<const int32_t>("mask_rows", rows),
          .noise_keys = fields.get<const uint64_t>("noise_keys", rows),
          .temperatures = fields.get<const float>("temperatures", rows),
          .min_ps = fields.get<const float>("min_ps", rows),
          .top_ps = fields.get<const float>("top_ps", rows),
          .edit_values = fields.get<const float, 2>("edit_values", 2 * extents.edits),
          .masks = masks.data()};
}

inline Drawn read_drawn(Fields& fields, size_t rows) {
  const size_t width = fields.any_length<int32_t, 2>("top_ids").shape(1);
  return {.token_ids = fields.get<int32_t>("token_ids", rows),
          .ranks = fields.get<int32_t>("ranks", rows),
          .top_ids = fields.get<int32_t, 2>("top_ids", rows * width),
          .logprobs = fields.get<float>("logprobs", rows),
          .top_logprobs = fields.get<float, 2>("top_logprobs", rows * width),
          .top_width = int(width)};
}

}  // namespace tokenmill
