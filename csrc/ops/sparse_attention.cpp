// Every token attends to entries of its own, so nothing is shared between tokens. The query heads
// of one token share each entry, which is gathered once for them.
#include <bit>
#include <cmath>
#include <numeric>

#include "elementary.h"
#include "ops/sparse.h"

namespace shunter::ops {

namespace {

constexpr int kGathered = 32;  // Entries at a time.

// Hands out the parts of one thread's room, each starting on a cache line.
class Room {
 public:
  explicit Room(float* start = nullptr) : start_(start) {}

  Rows take(int count, int width) {
    const Rows rows{start_ ? start_ + used_ : nullptr, size_t(whole_panels(width))};
    used_ += count * rows.stride;
    return rows;
  }
  size_t used() const { return used_; }

 private:
  float* start_;
  size_t used_ = 0;
};

// What a thread needs to score up to `most` entries against up to `heads` queries.
struct Scorer {
  Scorer(Room& room, int heads, int size, int most)
      : queries(room.take(heads, size)),
        // A stride that is a power of two would keep to a few sets of the cache.
        gathered(room.take(kGathered, size + kPanelRows)),
        scores(room.take(heads, most)) {}

  void set_queries(const float* q, int count, int size, float scale) {
    heads = count;
    for (int head = 0; head < heads; ++head, q += size) {
      float* end = std::transform(q, q + size, queries[head], [=](float x) { return x * scale; });
      std::fill(end, queries[head + 1], 0.0f);
    }
  }

  // Calls visit(first, rows) for each run of the entries.
  template <class Visit>
  void for_runs(const CacheHead& cache, std::span<const int> entries, const Visit& visit) const {
    for (size_t first = 0; first < entries.size(); first += kGathered) {
      const int count = std::min<size_t>(kGathered, entries.size() - first);
      cache.gather(entries.subspan(first, count), gathered);
      visit(first, FloatRows{gathered.data, gathered.stride, count});
    }
  }

  // Writes the scores from `column` on.
  void score(const Step& step, const CacheHead& keys, std::span<const int> entries,
             int column = 0) const {
    for_runs(keys, entries, [&](int first, FloatRows rows) {
      step.kernels().dot_rows({queries.data, queries.stride, heads}, rows, queries.stride,
                              scores.data + column + first, scores.stride);
    });
  }

  Rows queries, gathered, scores;
  int heads = 0;
};

// Runs `count` tasks, each with a Space that is made from its thread's room and the `sizes`.
template <class Space, class Task>
void run_with(const Step& step, int count, const Task& task, auto... sizes) {
  Room measure;
  Space(measure, sizes...);
  float* rooms = step.temporary<float>(0, step.device.pool.size() * measure.used());
  step.device.pool.run(count, [&](int index, int thread) {
    Room room(rooms + thread * measure.used());
    Space space(room, sizes...);
    task(index, space);
  });
}

// Larger for a higher score, and among equals for the earlier entry. Even NaN has a place.
uint64_t rank_of(float score, int entry) {
  const uint32_t bits = std::bit_cast<uint32_t>(score);
  return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(entry);
}

struct Selector {
  static constexpr int kRows = 32;      // At a time, which bounds the room for their ranks.
  static constexpr int kEntries = 256;  // Of one task.

  void operator()(Step& step) const {
    for (int first = 0; first < step.row_count(); first += kRows) {
      const int rows = std::min(kRows, step.row_count() - first);
      size_t most = 0;
      for (int i = 0; i < rows; ++i) most = std::max<size_t>(most, contested(step, first + i));
      uint64_t* ranks = step.temporary<uint64_t>(1, rows * most);
      const auto rank_run = [&](int task, Scorer& scorer) {
        rank(step, first + task % rows, task / rows * kEntries, scorer, ranks + task % rows * most);
      };
      run_with<Scorer>(step, rows * ceil_div(most, kEntries), rank_run, weights.width, k.head_size,
                       kEntries);
      step.for_each(rows, out.width + 16 * most,
                    [&](int i) { choose(step, first + i, ranks + i * most); });
    }
  }

  // The entries that the row sees, or none if it takes them all.
  int contested(const Step& step, int row) const {
    const int count = k.seen(step.rows[row].position).end;
    return count > out.width ? count : 0;
  }

  void rank(const Step& step, int row, int first, Scorer& scorer, uint64_t* ranks) const {
    const int count = std::min(kEntries, contested(step, row) - first);
    if (count <= 0) return;
    int entries[kEntries];
    std::iota(entries, entries + count, first);
    scorer.set_queries(step[q][row], weights.width, k.head_size, 1);
    scorer.score(step, CacheHead(step, k, step.rows[row].segment, 0), {entries, size_t(count)});
    float totals[kEntries] = {};
    for (int head = 0; head < weights.width; ++head) {
      const float weight = step[weights][row][head], *scores = scorer.scores[head];
      for (int i = 0; i < count; ++i) totals[i] += weight * std::max(scores[i], 0.0f);
    }
    for (int i = 0; i < count; ++i) ranks[first + i] = rank_of(totals[i], first + i);
  }

  void choose(const Step& step, int row, uint64_t* ranks) const {
    const int count = contested(step, row);
    if (count) {
      std::nth_element(ranks, ranks + out.width, ranks + count, std::greater());
      std::sort(ranks, ranks + out.width, [](uint32_t a, uint32_t b) { return a > b; });
    }
    for (int i = 0; i < out.width; ++i) {
      step[out][row][i] = std::bit_cast<float>(count ? ~uint32_t(ranks[i]) : uint32_t(i));
    }
  }

  Value out, q, weights;
  Cache k;
};

struct SparseAttention {
  struct Space : Scorer {
    Space(Room& room, int heads, int size, int most)
        : Scorer(room, heads, size, most),
          sums(room.take(heads, size)),
          shares(room.take(1, heads).data),
          runs(room.take(1, ceil_div(most, kPanelRows)).data),
          entries(reinterpret_cast<int*>(room.take(1, most).data)) {}

    Rows sums;
    float *shares, *runs;
    int* entries;
  };

  void operator()(Step& step) const {
    int most = 0;
    for (const Row& row : step.rows) most = std::max(most, count_entries(row.position));
    // No head's result depends on the others in its task, so a few rows can still use all threads.
    const int group = q.width / k.head_size / k.heads, wholes = step.row_count() * k.heads;
    const int share =
        std::max(std::min(group, 6), group / ceil_div(step.device.pool.size(), wholes));
    const int parts = ceil_div(group, share);
    const auto attend_part = [&](int task, Space& space) {
      const int whole = task / parts, head = whole / step.row_count(), first = task % parts * share;
      const Range heads{head * group + first, head * group + std::min(group, first + share)};
      attend(step, whole % step.row_count(), head, heads, space);
    };
    run_with<Space>(step, wholes * parts, attend_part, share, k.head_size, most);
  }

  // How many entries of k make a group that was chosen or rejected as one.
  int group_size() const { return chosen->second.stride / k.stride; }

  int count_entries(int position) const {
    const auto size = [](Range range) { return range.end - range.begin; };
    const int rejected = chosen ? chosen->second.seen(position).end - chosen->first.width : 0;
    return size(k.seen(position)) - (rejected > 0 ? rejected * group_size() : 0) +
           (recent ? size(recent->seen(position)) : 0);
  }

  // Returns the end of the list.
  int* list_entries(const Step& step, int row, int* next) const {
    const int position = step.rows[row].position;
    Range rest = k.seen(position);
    if (chosen) {
      const int groups = chosen->second.seen(position).end, size = group_size();
      for (int i = 0; i < std::min(groups, chosen->first.width); ++i, next += size) {
        std::iota(next, next + size, std::bit_cast<int>(step[chosen->first][row][i]) * size);
      }
      rest.begin = groups * size;
    }
    for (int entry = rest.begin; entry < rest.end; ++entry) *next++ = entry;
    return next;
  }

  void attend(const Step& step, int row, int head, Range heads, Space& space) const {
    const int segment = step.rows[row].segment, position = step.rows[row].position;
    const int size = k.head_size, count = count_entries(position);
    const std::span<int> own(space.entries, list_entries(step, row, space.entries));
    const std::span<int> others(own.end(), count - own.size());
    if (recent) std::iota(others.begin(), others.end(), recent->seen(position).begin);

    space.set_queries(step[q][row] + heads.begin * size, heads.end - heads.begin, size, scale);
    space.score(step, CacheHead(step, k, segment, head), own);
    if (recent) space.score(step, CacheHead(step, *recent, segment, head), others, own.size());
    for (int i = 0; i < space.heads; ++i) {
      const float sink = sinks.empty() ? -INFINITY : sinks[heads.begin + i];
      space.shares[i] = 1 / weigh(step.kernels(), space.scores[i], count, sink, space.runs);
    }

    std::fill(space.sums[0], space.sums[space.heads], 0.0f);
    const auto add = [&](const Cache& values, std::span<const int> entries, int column) {
      space.for_runs(CacheHead(step, values, segment, head), entries, [&](int at, FloatRows rows) {
        const FloatRows weights{space.scores.data + column + at, space.scores.stride, space.heads};
        step.kernels().add_rows(weights, rows, space.sums.stride, space.sums.data);
      });
    };
    add(v, own, 0);
    if (recent) add(*recent, others, own.size());
    for (int i = 0; i < space.heads; ++i) {
      std::transform(space.sums[i], space.sums[i] + size, step[out][row] + (heads.begin + i) * size,
                     [share = space.shares[i]](float sum) { return sum * share; });
    }
  }

  // Turns scores into weights, and returns their sum with the sink's.
  static float weigh(const Kernels& kernels, float* scores, int count, float sink, float* space) {
    const int runs = ceil_div(count, kPanelRows);
    std::fill(scores + count, scores + runs * kPanelRows, -INFINITY);
    kernels.run_maxima(scores, runs, space);
    const float shift = std::max(sink, *std::max_element(space, space + runs));
    kernels.exponentiate(scores, runs, shift, 1, scores, space);
    return std::accumulate(space, space + runs, float(elementary::exp(sink - shift)));
  }

  Value out, q;
  Cache k, v;
  float scale;
  std::optional<Selection> chosen;
  std::optional<Cache> recent;
  Floats sinks;
};

}  // namespace

Op select_entries(Value out, Value q, Value weights, Cache k) {
  return Selector{out, q, weights, k};
}

Op sparse_attention(Value out, Value q, Cache k, Cache v, float scale,
                    std::optional<Selection> chosen, std::optional<Cache> recent, Floats sinks) {
  return SparseAttention{out, q, k, v, scale, chosen, recent, std::move(sinks)};
}

}  // namespace shunter::ops
