// Attention writes its rows to the KV blocks first and reads everything back from there, so a token
// computes the same whether its past is new or cached.
#include <bit>
#include <cmath>
#include <numeric>

#include "ops/head_blocks.h"
#include "ops/ops.h"

namespace shunter::ops {

namespace {

// The Walsh-Hadamard transform of each run of `side`, a power of two. Applied twice, it multiplies
// by `side`.
void hadamard(const float* x, int n, int side, float* __restrict out) {
  std::copy_n(x, n, out);
  for (int half = 1; half < side; half *= 2) {
    for (int first = 0; first < n; first += 2 * half) {
      for (int i = first; i < first + half; ++i) {
        const float a = out[i], b = out[i + half];
        out[i] = a + b, out[i + half] = a - b;
      }
    }
  }
}

class Attention {
 public:
  struct Shape {
    Value out, q, k, v;
    int head_size, values_in_keys;
    float scale;
    int window;
    bool causal, bidirectional_images;
    KvType type;
    bool stores, outputs_only;
    size_t state_at;
  };

  Attention(Shape shape, Floats sinks, Floats relative_bias)
      : s_(shape),
        sinks_(std::move(sinks)),
        relative_bias_(std::move(relative_bias)),
        kv_heads_(s_.k.width / s_.head_size),
        group_(s_.q.width / s_.k.width),
        value_size_(s_.values_in_keys ? s_.values_in_keys : s_.head_size),
        stride_(partial_stride(value_size_)),
        side_(s_.type == KvType::INT8 ? 1 << std::countr_zero(unsigned(s_.head_size | value_size_))
                                      : 1),
        layout_(kv_layout(s_.type, s_.head_size, s_.values_in_keys)),
        kind_(s_.window > 0 ? StateKind::WINDOWED : StateKind::FULL) {}

  void operator()(Step& step) {
    place_kv(step);
    if (s_.stores) store(step);

    const size_t partial_floats = plan_tasks(step);
    const size_t thread_floats = kMaxQueries * (whole_panels(s_.head_size) + 2 * stride_);
    float* spaces = step.temporary<float>(0, step.device.pool.size() * thread_floats);
    float* partials = step.temporary<float>(1, partial_floats);
    step.device.pool.run(tasks_.size(), [&](int task, int thread) {
      const Task& next = tasks_[std::min(size_t(task) + 1, tasks_.size() - 1)];
      attend(step, tasks_[task], next, partials, spaces + thread * thread_floats);
    });
    // A thread's range of these covers much the same partials as it has just computed.
    const auto merge_spans = [&](int index, int thread) {
      const Task& task = divided_[index];
      float* totals = spaces + thread * thread_floats;
      start_totals(task, totals);
      for (int span = 0; span < task.spans.end - task.spans.begin; ++span) {
        merge(step, task, partials + task.partials_at + span * task.count() * stride_, totals);
      }
      finish(step, task, totals);
    };
    step.device.pool.run(divided_.size(), merge_spans);
  }

 private:
  // Query n of a segment and KV head is head n % group of token n / group. All the query heads
  // that share a KV head are thus neighbours, and its blocks are read once for them.
  struct Task {
    int segment, head;
    Range queries, spans;
    ptrdiff_t partials_at;  // Negative if the task covers all spans and merges them itself.

    int count() const { return queries.end - queries.begin; }
  };

  struct Storage {
    uint8_t* data;
    size_t stride;
    int blocks;
  };

  // Bidirectional attention keeps nothing, so its blocks are temporary.
  void place_kv(const Step& step) {
    if (s_.causal) {
      StatePool& pool = step.state(kind_);
      storage_ = {pool.data(), pool.stride(), pool.count()};
      return;
    }
    first_blocks_.clear();
    int blocks = 0;
    for (const Segment& segment : step.segments) {
      first_blocks_.push_back(blocks);
      blocks += ceil_div(segment.count, kKvBlockSize);
    }
    blocks_.resize(blocks);
    std::iota(blocks_.begin(), blocks_.end(), 0);
    uint8_t* data = step.temporary<uint8_t>(2, blocks * kv_heads_ * layout_.bytes);
    storage_ = {data, layout_.bytes, blocks};
  }

  HeadBlocks blocks_of(const Step& step, int segment, int head) const {
    // In temporary storage, each head's blocks are contiguous.
    const size_t first =
        s_.causal ? s_.state_at + head * layout_.bytes : head * layout_.bytes * storage_.blocks;
    const int32_t* block_table = s_.causal ? step.segments[segment].block_table(kind_).data()
                                           : &blocks_[first_blocks_[segment]];
    return {storage_.data + first, storage_.stride, block_table};
  }

  // In 8 bits, one large column would leave the others few codes. A rotation spreads it over all.
  const float* rotated(const float* x, int n, float* space) const {
    if (side_ == 1) return x;
    hadamard(x, n, side_, space);
    return space;
  }

  void store(const Step& step) const {
    const int width = s_.k.width;
    bool* finite = step.temporary<bool>(0, step.row_count());
    const Rows spaces{step.temporary<float>(1, side_ > 1 ? step.row_count() * 2 * width : 0),
                      size_t(side_ > 1 ? 2 * width : 0)};
    step.for_rows(8 * width, [&](int row) {
      const Row& at = step.rows[row];
      const float* keys = rotated(step[s_.k][row], width, spaces[row]);
      const float* values = s_.values_in_keys
                                ? keys
                                : rotated(step[s_.v][row], width, spaces[row] + spaces.stride / 2);
      finite[row] = true;
      for (int head = 0, first = 0; head < kv_heads_; ++head, first += s_.head_size) {
        finite[row] &= step.kernels().store_token(
            layout_, blocks_of(step, at.segment, head).holding(at.position),
            at.position % kKvBlockSize, keys + first, values + first);
      }
    });
    for (int row = 0; row < step.row_count(); ++row) {
      // It would spoil earlier rows, whose blocks others share.
      if (!finite[row]) step.fail(row, Fault::NOT_FINITE);
    }
  }

  // From one query to the next, neither end moves back.
  Range visible(const Step& step, const Segment& segment, int query) const {
    const Row& row = step.rows[segment.first_row + query / group_];
    const int written = segment.position() + segment.count;
    int reach = s_.window > 0 ? s_.window : written;
    const int begin = std::max(0, row.position - reach + 1);
    if (s_.causal) reach = 1 + (s_.bidirectional_images ? row.place.ahead : 0);
    return {begin, row.position + std::min(reach, written - row.position)};
  }

  // Returns the room that the partial results of divided tasks need.
  size_t plan_tasks(const Step& step) {
    tasks_.clear();
    divided_.clear();
    for (int index = 0; index < int(step.segments.size()); ++index) {
      const Segment& segment = step.segments[index];
      const int queries = segment.count * group_;
      const int unread = s_.outputs_only ? queries - segment.outputs * group_ : 0;
      for (int head = 0; head < kv_heads_; ++head) {
        for (int first = unread; first < queries; first += kMaxQueries) {
          const int end = std::min(queries, first + kMaxQueries);
          const Range spans{visible(step, segment, first).begin / kSpanTokens,
                            ceil_div(visible(step, segment, end - 1).end, kSpanTokens)};
          tasks_.push_back({index, head, {first, end}, spans, -1});
        }
      }
    }
    // Too few tasks to keep the threads evenly busy are divided into their spans.
    const size_t threads = step.device.pool.size();
    const auto long_one = [](const Task& task) { return task.spans.end - task.spans.begin > 1; };
    if (threads == 1 || tasks_.size() >= 4 * threads || std::ranges::none_of(tasks_, long_one))
      return 0;
    divided_.swap(tasks_);
    size_t floats = 0;
    for (Task& whole : divided_) {
      whole.partials_at = floats;
      for (int span = whole.spans.begin; span < whole.spans.end; ++span) {
        tasks_.push_back(
            {whole.segment, whole.head, whole.queries, {span, span + 1}, ptrdiff_t(floats)});
        floats += whole.count() * stride_;
      }
    }
    return floats;
  }

  // Where a query lies in q, and its result in the output.
  float* locate(const Step& step, Value value, int size, const Task& task, int query) const {
    const int row = step.segments[task.segment].first_row + query / group_;
    return step[value][row] + (task.head * group_ + query % group_) * size;
  }

  // From position 0 on. No sequence is longer than half of a head's table.
  const float* biases(const Step& step, const Task& task, int query) const {
    const int row = step.segments[task.segment].first_row + query / group_;
    const size_t offsets = relative_bias_.size() / (kv_heads_ * group_);
    const int head = task.head * group_ + query % group_;
    return &relative_bias_[head * offsets + offsets / 2 - step.rows[row].position];
  }

  void list_blocks(const Step& step, const Task& task, int span, const uint8_t** out) const {
    const int end = visible(step, step.segments[task.segment], task.queries.end - 1).end;
    blocks_of(step, task.segment, task.head).list({span * kSpanTokens, end}, {out, kSpanBlocks});
  }

  // Its last span fetches the first keys of `next`, which this thread will probably do next.
  void attend(const Step& step, const Task& task, const Task& next, float* partials,
              float* space) const {
    float *totals = space, *partial = totals + kMaxQueries * stride_;
    Queries queries{.count = task.count(),
                    .elements = partial + kMaxQueries * stride_,
                    .scales = {},
                    .latent_scales = {},
                    .visible = {},
                    .biases = {}};
    // The queries lie far apart, and scattering one keeps the processor from reaching the next.
    for (int query = task.queries.begin; query < task.queries.end; ++query) {
      const float* values = locate(step, s_.q, s_.head_size, task, query);
      for (int i = 0; i < s_.head_size; i += 16) __builtin_prefetch(values + i);
    }
    for (int i = 0; i < task.count(); ++i) {
      const float* query = locate(step, s_.q, s_.head_size, task, task.queries.begin + i);
      step.kernels().set_query(layout_, rotated(query, s_.head_size, totals), s_.scale / side_, i,
                               queries);
      queries.visible[i] = visible(step, step.segments[task.segment], task.queries.begin + i);
      if (!relative_bias_.empty()) queries.biases[i] = biases(step, task, task.queries.begin + i);
    }
    const auto attend_span = [&](int span, float* result) {
      const bool last = span + 1 == task.spans.end;
      const uint8_t* blocks[2 * kSpanBlocks];
      list_blocks(step, task, span, blocks);
      list_blocks(step, last ? next : task, last ? next.spans.begin : span + 1,
                  blocks + kSpanBlocks);
      step.kernels().attend_span(layout_, span, blocks, queries, result);
    };
    if (task.partials_at >= 0) return attend_span(task.spans.begin, partials + task.partials_at);
    start_totals(task, totals);
    for (int span = task.spans.begin; span < task.spans.end; ++span) {
      attend_span(span, partial);
      merge(step, task, partial, totals);
    }
    finish(step, task, totals);
  }

  void start_totals(const Task& task, float* totals) const {
    std::fill_n(totals, task.count() * stride_, 0.0f);
    for (int i = 0; i < task.count(); ++i) {
      const int head = task.head * group_ + (task.queries.begin + i) % group_;
      softmax_of(totals + i * stride_) =
          sinks_.empty() ? Softmax{-INFINITY, 0} : Softmax{sinks_[head], 1};
    }
  }

  void merge(const Step& step, const Task& task, const float* partial, float* totals) const {
    step.kernels().merge_partials(partial, task.count(), value_size_, totals);
  }

  void finish(const Step& step, const Task& task, float* totals) const {
    for (int i = 0; i < task.count(); ++i, totals += stride_) {
      float* out = locate(step, s_.out, value_size_, task, task.queries.begin + i);
      const float* sums = rotated(totals, value_size_, out);
      std::transform(
          sums, sums + value_size_, out,
          [share = 1 / softmax_of(totals).total / side_](float sum) { return sum * share; });
    }
  }

  Softmax& softmax_of(float* partial) const {
    return *reinterpret_cast<Softmax*>(partial + whole_panels(value_size_));
  }

  Shape s_;
  Floats sinks_, relative_bias_;
  int kv_heads_, group_, value_size_, stride_;
  int side_;  // Of the rotation, or 1 without one.
  KvLayout layout_;
  StateKind kind_;

  Storage storage_{};
  std::vector<int32_t> blocks_, first_blocks_;
  std::vector<Task> tasks_, divided_;
};

}  // namespace

size_t attention_block_bytes(int kv_heads, int head_size, int values_in_keys, KvType type) {
  return kv_heads * kv_layout(type, head_size, values_in_keys).bytes;
}

Op attention(Value out, Value q, Value k, Value v, int head_size, int values_in_keys, float scale,
             int window, Floats sinks, Floats relative_bias, bool causal, bool bidirectional_images,
             KvType type, bool stores, bool outputs_only, size_t state_at) {
  return Attention({out, q, k, v, head_size, values_in_keys, scale, window, causal,
                    bidirectional_images, type, stores, outputs_only, state_at},
                   std::move(sinks), std::move(relative_bias));
}

}  // namespace shunter::ops
