#include "program.h"

#include <chrono>
#include <stdexcept>

#include "adapter.h"

namespace shunter {

namespace {

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

bool all_below(std::span<const int32_t> values, int limit) {
  uint32_t highest = 0;
  for (uint32_t value : values) highest = std::max(highest, value);
  return values.empty() || highest < uint32_t(limit);
}

bool is_cancelled(const Segment& segment) {
  return segment.cancelled && __atomic_load_n(segment.cancelled, __ATOMIC_RELAXED);
}

}  // namespace

Program::Program(std::shared_ptr<Device> device, std::vector<ops::Op> ops, std::optional<Head> head,
                 Shape shape)
    : device_(std::move(device)), ops_(std::move(ops)), head_(std::move(head)), shape_(shape) {}

// The engine has validated every request. This only keeps its bugs from becoming wild accesses.
void Program::check(const Segment& s) {
  const int end = s.position() + s.count;
  require(s.origin >= 0 && s.position() >= 0 && s.count > 0 && end <= shape_.context &&
              s.outputs >= 0 && s.outputs <= s.count,
          "a segment lies outside the context");
  if (shape_.vocabulary) {
    require(size_t(s.start + s.count) <= s.tokens.size() &&
                all_below(s.tokens.subspan(s.start, s.count), shape_.vocabulary),
            "a segment's tokens are missing or unknown");
  }
  for (StateKind kind : {StateKind::FULL, StateKind::WINDOWED}) {
    const auto blocks = s.block_table(kind);
    require(!state(kind).bytes() || (size_t(end) <= blocks.size() * kKvBlockSize &&
                                     all_below(blocks, state(kind).count())),
            "a segment's blocks are missing or unknown");
  }
  const StatePool& slots = state(StateKind::RECURRENT);
  require(!slots.bytes() || (s.slot >= 0 && s.slot < slots.count()), "no such slot");
  for (int before = 0; const auto& [rows, slot] : s.snapshots) {
    require(
        rows > std::exchange(before, rows) && rows <= s.count && slot >= 0 && slot < slots.count(),
        "a snapshot lies outside its segment or has no slot");
  }
  for (const auto& [offset, rows] : s.embeddings) {
    require(offset >= 0 && rows.size() % shape_.input_width == 0 &&
                offset + rows.size() / shape_.input_width <= size_t(s.count),
            "embeddings lie outside their segment");
  }
  require(s.places.empty() || s.places.size() == size_t(s.count), "a segment's places are missing");
  if (const Adapter* adapter = s.adapter) {
    if (adapter->embedding)
      adapter->embedding->require_shape(shape_.input_width, shape_.vocabulary);
    if (adapter->head && head_) {
      adapter->head->require_shape(head_->weight.rows(), head_->weight.columns());
    }
  }
  require(head_ || !s.outputs || (!s.metadata && !s.reads_logits), "this plan has no head");
  if (!s.metadata) {
    const size_t width = s.reads_logits && head_ ? head_->weight.rows() : shape_.hidden.width;
    require(s.readout.size() == s.outputs * width, "the readout has the wrong size");
  }
}

void Program::list_rows(std::span<Segment> segments) {
  rows_.clear();
  outputs_.clear();
  for (int index = 0; index < int(segments.size()); ++index) {
    Segment& segment = segments[index];
    check(segment);
    segment.first_row = rows_.size();
    for (int i = 0, unread = segment.count - segment.outputs; i < segment.count; ++i) {
      const int at = segment.position() + i;
      rows_.push_back({index, shape_.vocabulary ? segment.tokens[segment.start + i] : 0, at,
                       i < unread ? -1 : int(outputs_.size()),
                       segment.places.empty() ? Place{{at, at, at}, 0} : segment.places[i]});
      if (i >= unread) outputs_.push_back({index, i - unread});
    }
  }
  sampled_.resize(std::max(sampled_.size(), outputs_.size()));
  routes_.resize(outputs_.size() * shape_.route_stride);
}

template <class Work>
void Program::timed(size_t index, const Work& work) {
  if (seconds_.empty()) return work();
  const auto start = std::chrono::steady_clock::now();
  work();
  seconds_[index] +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void Program::run(std::span<Segment> segments, const std::function<void()>& before_sampling) {
  list_rows(segments);
  Step step{*device_,       segments,
            rows_,          device_->values.get<float>(rows_.size() * shape_.value_floats),
            rows_.size(),   states_->data(),
            routes_.data(), shape_.route_stride};
  for (size_t index = 0; index < ops_.size() && !rows_.empty(); ++index) {
    if (std::ranges::all_of(segments, is_cancelled)) {
      for (Segment& segment : segments) segment.fault = Fault::CANCELLED;
      return;
    }
    timed(index, [&] { ops_[index](step); });
  }
  // By now the rows are the outputs.
  for (int first = 0; first < step.row_count(); first += Head::kMaxRows) {
    read_out(step, {first, std::min(step.row_count(), first + Head::kMaxRows)},
             first == 0 ? before_sampling : nullptr);
  }
}

SampledToken Program::sample(const SamplingMetadata& metadata, std::span<const int32_t> tokens,
                             std::span<const uint32_t> mask, std::span<const float> logits) {
  require(head_ && logits.size() == size_t(head_->weight.rows()) &&
              tokens.size() >= size_t(metadata.prompt_length),
          "there is nothing to draw");
  float* padded = device_->temporary[0].get<float>(whole_panels(logits.size()));
  std::ranges::copy(logits, padded);
  SampledToken sampled{};
  device_->samplers[0].sample(device_->kernels, metadata, tokens, tokens.size(), mask,
                              {padded, logits.size()}, sampled);
  return sampled;
}

void Program::read_out(Step& step, Range range, const std::function<void()>& before_sampling) {
  const Kernels& kernels = step.kernels();
  const int count = range.end - range.begin;
  const auto outputs = std::span(outputs_).subspan(range.begin, count);
  const Rows hidden{step[shape_.hidden][range.begin], step[shape_.hidden].stride};
  const auto wants_logits = [&](Output output) {
    return step.segments[output.segment].metadata || step.segments[output.segment].reads_logits;
  };

  Rows logits{};
  if (std::ranges::any_of(outputs, wants_logits)) {
    timed(ops_.size(), [&] { logits = head_->logits(step, step[shape_.hidden], range); });
  }
  if (before_sampling) before_sampling();

  timed(ops_.size() + 1, [&] {
    step.device.pool.run(count, [&](int row, int thread) {
      const Segment& segment = step.segments[outputs[row].segment];
      const int index = outputs[row].index;
      if (segment.metadata) {
        const int after = segment.outputs - 1 - index;
        step.device.samplers[thread].sample(
            kernels, *segment.metadata, segment.tokens, segment.start + segment.count - after,
            after == 0 ? segment.mask : std::span<const uint32_t>(),
            {logits[row], size_t(head_->weight.rows())}, sampled_[range.begin + row]);
      } else {
        const size_t size = segment.readout.size() / segment.outputs;
        std::copy_n(segment.reads_logits ? logits[row] : hidden[row], size,
                    &segment.readout[index * size]);
      }
    });
  });
}

}  // namespace shunter
