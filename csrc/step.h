// What an operation sees while a program runs.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"
#include "sampler.h"
#include "state.h"
#include "thread_pool.h"

namespace shunter {

class Adapter;

// The threads and working space that programs share. One program runs at a time.
struct Device {
  Device(const Kernels& kernels, int threads)
      : kernels(kernels), pool(threads), samplers(threads) {}

  const Kernels& kernels;
  ThreadPool pool;
  std::vector<Sampler> samplers;
  Scratch values;
  Scratch temporary[7];  // For use within one operation.
};

// An operation's result. Rows are padded to whole panels, so kernels have no remainders to write.
// Values lie one after another, and `start` is the sum of the strides of those before this one.
struct Value {
  int start, width;
  int stride() const { return whole_panels(width); }
};

struct Rows {
  float* data;
  size_t stride;
  float* operator[](size_t row) const { return data + row * stride; }
};

// Constants that an operation owns.
template <class T>
struct Table : std::vector<T> {
  using std::vector<T>::vector;
};

enum class Fault { UNREADABLE_EXPERT, NOT_FINITE, CANCELLED };

// Where a row stands, given its sequence's images. See `Segment.places` in backends/step.py.
struct Place {
  int32_t coordinates[3];
  int32_t ahead;
};

// See backends/step.py.
struct Segment {
  struct Embeddings {
    int offset;
    std::span<const float> rows;
  };
  struct Snapshot {
    int rows, slot;
  };

  std::span<const int32_t> tokens, blocks, window_blocks;
  int start, count, outputs, origin, slot;
  std::vector<Embeddings> embeddings;
  // The output rows are either sampled by `metadata`, or written to `readout`.
  const SamplingMetadata* metadata = nullptr;
  std::span<const uint32_t> mask;
  std::span<float> readout;
  bool reads_logits = false;
  // For each of the plan's look-ups, the segment's rows of its table.
  std::vector<std::span<const float>> lookups = {};
  std::span<const Place> places = {};  // One for each row, or none in a sequence without images.
  bool tentative = false;
  std::vector<Snapshot> snapshots = {};
  const int32_t* cancelled = nullptr;  // Another thread may set it during the step.
  const Adapter* adapter = nullptr;

  int first_row = 0;
  std::optional<Fault> fault = {};

  int position() const { return start - origin; }
  std::span<const int32_t> block_table(StateKind kind) const {
    return kind == StateKind::WINDOWED ? window_blocks : blocks;
  }
};

struct Row {
  int segment, token, position;
  int output;  // Its index among the step's output rows, or -1.
  Place place;
};

struct Step {
  Device& device;
  std::span<Segment> segments;
  std::vector<Row>& rows;
  float* values;
  size_t value_rows;  // How many rows each value has room for.
  StatePool* states;  // One for each StateKind.
  int32_t* routes;    // [output row][route_stride]
  int route_stride;
  bool adapted = std::ranges::any_of(segments, &Segment::adapter);

  const Kernels& kernels() const { return device.kernels; }
  StatePool& state(StateKind kind) const { return states[int(kind)]; }
  int row_count() const { return rows.size(); }
  const Adapter* adapter_of(int row) const { return segments[rows[row].segment].adapter; }
  Rows operator[](Value value) const {
    return {values + value.start * value_rows, size_t(value.stride())};
  }

  // Fails the row's segment, and no other. Not for the pool's tasks.
  void fail(int row, Fault fault) const { segments[rows[row].segment].fault = fault; }

  template <class T>
  T* temporary(int which, size_t count) const {
    return device.temporary[which].get<T>(count);
  }

  // Calls visit(i) for i < count, each costing about `width` floats of work. Little work stays on
  // this thread, where it takes less time than handing it over would.
  template <class Visit>
  void for_each(int count, int width, const Visit& visit) const {
    constexpr int kTaskWidth = 16384;
    const int share = std::max(1, kTaskWidth / width);
    device.pool.run(ceil_div(count, share), [&](int task, int) {
      for (int i = task * share; i < std::min(count, (task + 1) * share); ++i) visit(i);
    });
  }

  template <class Visit>
  void for_rows(int width, const Visit& visit) const {
    for_each(row_count(), width, visit);
  }
};

}  // namespace shunter
