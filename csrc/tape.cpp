#include "tape.h"

namespace tokenmill {

int Tape::use_input(const Input& input, int least, int end) {
  auto known = std::ranges::find(inputs_, input.name, &Input::name);
  if (known == inputs_.end()) known = inputs_.insert(known, {input, least, end});
  require(known->axis == input.axis, "an input has two axes");
  known->least = std::max(known->least, least);
  known->end = std::min(known->end, end);
  return int(known - inputs_.begin());
}

void Tape::use_cache(int group, int blocks) {
  require(group >= 0 && group < INT32_MAX, "no such group of tables");
  use_spans();
  blocks_ = std::min(blocks_, blocks);
  table_groups_ = std::max(table_groups_, group + 1);
}

void Tape::record(std::initializer_list<Buffer> buffers,
                  std::function<void(const Step&)> instruction) {
  for (const Buffer& buffer : buffers) {
    int& capacity = capacity_[size_t(buffer.axis)];
    capacity = int(std::min(size_t(capacity), buffer.memory.shape(0)));
  }
  instructions_.push_back(std::move(instruction));
}

Step Tape::read(Fields& batch, Counts counts) const {
  Step step = {pool_, kernels_, counts};
  for (size_t axis = 0; axis < counts.size(); ++axis) {
    require(counts[axis] >= 0 && counts[axis] <= capacity_[axis],
            "the batch does not fit the buffers");
  }
  for (const BoundedInput& input : inputs_) {
    const int count = step.count(input.axis);
    step.inputs.push_back(batch.get<const int32_t>(input.name.c_str(), count));
    if (!within(step.inputs.back(), count, input.least, input.end)) {
      throw std::invalid_argument(input.name + ": a value is out of range");
    }
  }
  if (uses_spans_) {
    const int tokens = step.count(Axis::kToken), spans = step.count(Axis::kSpan);
    const auto tables = batch.any_length<const int32_t, 3>("block_tables");
    step.spans = {.tokens = tokens,
                  .spans = spans,
                  .table_width = int(tables.shape(2)),
                  .positions = batch.get<const int32_t>("positions", tokens),
                  .span_offsets = batch.get<const int32_t>("span_offsets", size_t(spans) + 1),
                  .span_tables = batch.get<const int32_t>("span_tables", spans),
                  .block_tables = tables.data()};
    step.logit_rows = batch.get<const int32_t>("logit_rows", step.count(Axis::kLogitRow));
    step.table_groups = int(tables.shape(0));
    step.table_rows = int(tables.shape(1));
    check_spans(step);
  }
  return step;
}

void Tape::check_spans(const Step& step) const {
  const Batch& batch = step.spans;
  require(batch.tokens > 0, "the batch has no token");
  require(step.table_groups >= table_groups_, "a group of tables is missing");
  require(within(step.logit_rows, step.count(Axis::kLogitRow), 0, batch.tokens),
          "logit_rows: a value is out of range");
  require(within(batch.span_tables, batch.spans, 0, step.table_rows),
          "span_tables: a value is out of range");
  require(within(batch.positions, batch.tokens, 0, int64_t(batch.table_width) * kBlockSize),
          "positions: a value is out of range");
  require(batch.span_offsets[0] == 0 && batch.span_offsets[batch.spans] == batch.tokens,
          "the spans do not cover the tokens");
  for (int span = 0; span < batch.spans; ++span) {
    const int begin = batch.span_offsets[span], end = batch.span_offsets[span + 1];
    require(begin < end && end <= batch.tokens, "a span is empty");
    for (int token = begin + 1; token < end; ++token) {
      require(batch.positions[token] - 1 == batch.positions[token - 1], "a span has a gap");
    }
    const size_t row = size_t(batch.span_tables[span]) * batch.table_width;
    const int used = batch.positions[end - 1] / kBlockSize + 1;
    for (int group = 0; group < table_groups_; ++group) {
      require(within(step.batch(group).block_tables + row, used, 0, blocks_),
              "block_tables: a value is out of range");
    }
  }
}

void Tape::forward(const Step& step) const {
  for (const auto& instruction : instructions_) instruction(step);
}

}  // namespace tokenmill
