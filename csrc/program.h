#pragma once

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
    bool paged;
  };

  Program(std::shared_ptr<Device> device, std::vector<ops::Op> ops, std::optional<Head> head,
          Shape shape);

  // Reserves state, which takes up memory only once it is used.
  void reserve(int blocks, size_t page_bytes, int slots, size_t slot_bytes);
  void copy_slot(int source, int target);

  // `before_sampling` runs once the hidden states are ready, and may fill in the segments' masks.
  void run(std::span<Segment> segments, const std::function<void()>& before_sampling);

  // One of each for every output row of the last step.
  std::span<const Choice> choices() const { return {choices_.data(), outputs_.size()}; }
  std::span<const int32_t> routes() const { return routes_; }

  // Starts timing. The seconds are for each operation, then the head, then sampling.
  void profile() { seconds_.assign(ops_.size() + 2, 0); }
  const std::vector<double>& seconds() const { return seconds_; }

 private:
  struct Output {
    int segment, index;  // The index counts within the segment's outputs.
  };

  void check(const Segment& segment) const;
  void list_rows(std::span<Segment> segments);
  void read_out(Step& step, Range outputs, const std::function<void()>& before_sampling);
  template <class Work>
  void timed(size_t index, const Work& work);

  std::shared_ptr<Device> device_;
  std::vector<ops::Op> ops_;
  std::optional<Head> head_;
  Shape shape_;

  int blocks_ = 0, slots_ = 0;
  size_t page_stride_ = 0, slot_stride_ = 0;
  std::unique_ptr<Memory> pages_, slot_memory_;

  std::vector<Row> rows_;
  std::vector<Output> outputs_;
  std::vector<Choice> choices_;
  std::vector<int32_t> routes_;
  std::vector<double> seconds_;
};

}  // namespace shunter
