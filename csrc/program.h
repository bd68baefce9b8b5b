#pragma once

#include <array>

#include "head.h"
#include "ops/ops.h"

namespace shunter {

// A plan in native form, with its state.
class Program {
 public:
  struct Shape {
    Value hidden;
    int value_floats;  // Per row, over all values.
    int input_width, vocabulary, context;
    int route_stride;
  };

  Program(std::shared_ptr<Device> device, std::vector<ops::Op> ops, std::optional<Head> head,
          Shape shape);

  // Each kind's pool is empty until it is replaced.
  StatePool& state(StateKind kind) { return (*states_)[int(kind)]; }
  // From now on it works in the other's pools.
  void share_state(const Program& other) { states_ = other.states_; }

  // `before_sampling` runs once the hidden states are ready, and may fill in the segments' masks.
  // It stops between two operations if all the segments have been cancelled.
  void run(std::span<Segment> segments, const std::function<void()>& before_sampling);

  // Draws the token after `tokens` from logits that a step has read out, as that step would have.
  SampledToken sample(const SamplingMetadata& metadata, std::span<const int32_t> tokens,
                      std::span<const uint32_t> mask, std::span<const float> logits);

  // One of each for every output row of the last step.
  std::span<const SampledToken> sampled() const { return {sampled_.data(), outputs_.size()}; }
  std::span<const int32_t> routes() const { return routes_; }

  // Starts timing. The seconds are for each operation, then the head, then sampling.
  void profile() { seconds_.assign(ops_.size() + 2, 0); }
  const std::vector<double>& seconds() const { return seconds_; }

 private:
  struct Output {
    int segment, index;  // The index counts within the segment's outputs.
  };

  void check(const Segment& segment);
  void list_rows(std::span<Segment> segments);
  void read_out(Step& step, Range outputs, const std::function<void()>& before_sampling);
  template <class Work>
  void timed(size_t index, const Work& work);

  std::shared_ptr<Device> device_;
  std::vector<ops::Op> ops_;
  std::optional<Head> head_;
  Shape shape_;

  std::shared_ptr<std::array<StatePool, 3>> states_ = std::make_shared<std::array<StatePool, 3>>();

  std::vector<Row> rows_;
  std::vector<Output> outputs_;
  std::vector<SampledToken> sampled_;
  std::vector<int32_t> routes_;
  std::vector<double> seconds_;
};

}  // namespace shunter
