// Like attention, it reads its inputs back from blocks. It has values alone, and fixed weights.
#include <cmath>

#include "ops/ops.h"

namespace shunter::ops {

namespace {

constexpr int kTaskRows = 8 * kStripRows;

class PositionMix {
 public:
  PositionMix(Value out, Value x, int heads, int context, Floats matrices, Floats taps,
              size_t state_at)
      : out_(out),
        x_(x),
        heads_(heads),
        context_(context),
        size_(x.width / heads),
        padded_(whole_panels(size_)),
        reach_(taps.size() / x.width),
        matrices_(std::move(matrices)),
        taps_(std::move(taps)),
        state_at_(state_at) {}

  void operator()(Step& step) {
    store(step);
    tasks_.clear();
    for (int segment = 0; segment < int(step.segments.size()); ++segment) {
      const int count = step.segments[segment].count;
      for (int head = 0; head < heads_; ++head) {
        for (int row = 0; row < count; row += kTaskRows) {
          tasks_.push_back({segment, head, {row, std::min(count, row + kTaskRows)}});
        }
      }
    }
    float* spaces = step.temporary<float>(0, step.device.pool.size() * kStripRows * padded_);
    step.device.pool.run(tasks_.size(), [&](int task, int thread) {
      mix(step, tasks_[task], spaces + thread * kStripRows * padded_);
    });
  }

 private:
  struct Task {
    int segment, head;
    Range rows;
  };

  HeadKv kv_of(const Step& step, int segment, int head) const {
    const StatePool& pool = step.state(StateKind::FULL);
    return {pool.data() + state_at_ + position_mix_block_bytes(head, size_),
            pool.stride(),
            step.segments[segment].blocks.data(),
            size_,
            0,
            false};
  }

  void store(const Step& step) const {
    TokenPeaks* peaks = step.temporary<TokenPeaks>(0, step.row_count() * heads_);
    step.for_rows(2 * x_.width, [&](int row) {
      const Row& at = step.rows[row];
      for (int head = 0; head < heads_; ++head) {
        peaks[row * heads_ + head] = step.kernels().store_token(
            kv_of(step, at.segment, head), at.position, nullptr, step[x_][row] + head * size_);
      }
    });
    for (int i = 0; i < step.row_count() * heads_; ++i) {
      if (!std::isfinite(peaks[i].value)) step.fail(i / heads_, Fault::NOT_FINITE);
    }
  }

  const float* weights_of(int head, int position) const {
    return &matrices_[(size_t(head) * context_ + position) * context_];
  }

  void mix(const Step& step, const Task& task, float* mixed) const {
    const Segment& segment = step.segments[task.segment];
    const HeadKv kv = kv_of(step, task.segment, task.head);
    for (int row = task.rows.begin; row < task.rows.end; row += kStripRows) {
      const int first = segment.position() + row, count = std::min(kStripRows, task.rows.end - row);
      // The rows of a triangle are too short for the processor to see them coming.
      for (int next = first + count; next < std::min(context_, first + 2 * count); ++next) {
        for (int s = 0; s <= next; s += 16) __builtin_prefetch(weights_of(task.head, next) + s);
      }
      step.kernels().mix_values(kv, first + count, weights_of(task.head, first), context_, count,
                                mixed);
      for (int i = 0; i < count; ++i) {
        convolve(kv, task.head, first + i, mixed + i * padded_);
        std::copy_n(mixed + i * padded_, size_,
                    step[out_][segment.first_row + row + i] + task.head * size_);
      }
    }
  }

  void convolve(const HeadKv& kv, int head, int position, float* __restrict sums) const {
    for (int tap = std::max(0, reach_ - 1 - position); tap < reach_; ++tap) {
      const unsigned source = position - (reach_ - 1) + tap;
      const uint8_t* block = kv.base + kv.block_table[source / kKvBlockSize] * kv.block_stride;
      const float* past = reinterpret_cast<const float*>(block) + source % kKvBlockSize * padded_;
      const float* weights = &taps_[tap * x_.width + head * size_];
      for (int c = 0; c < size_; ++c) sums[c] += weights[c] * past[c];
    }
  }

  Value out_, x_;
  int heads_, context_, size_, padded_, reach_;
  Floats matrices_, taps_;
  size_t state_at_;
  std::vector<Task> tasks_;
};

}  // namespace

size_t position_mix_block_bytes(int heads, int head_size) {
  return size_t(heads) * kKvBlockSize * whole_panels(head_size) * sizeof(float);
}

Op position_mix(Value out, Value x, int heads, int context, Floats matrices, Floats taps,
                size_t state_at) {
  return PositionMix(out, x, heads, context, std::move(matrices), std::move(taps), state_at);
}

}  // namespace shunter::ops
