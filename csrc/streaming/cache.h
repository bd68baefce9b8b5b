#pragma once

#include <chrono>
#include <functional>
#include <tuple>

#include "streaming/load.h"
#include "streaming/slots.h"

namespace shunter::streaming {

// Experts that can be computed now. Each comes once as `inner`, for its gate and up, and then, in
// the same wave or a later one, as `outer`, for its down. At any point it may come as `failed`
// instead, which voids what was computed from it.
struct Wave {
  struct Expert {
    int number;
    Mlp* slot;
    Load* load = nullptr;  // If there is one, the weights are there and not in the slot.
    bool kept = true;      // Whether the slot is then to be filled. If not, it is only a shape.
  };
  std::vector<Expert> inner, outer;
  std::vector<int> failed;
};

// Gives the expert layers of one program their weights in mid-step. Any thread may call it: calls
// take turns, and the reader's threads see nothing but reads.
class ExpertCache {
 public:
  struct StoredLayer {
    std::vector<int> pools;  // Of each expert.
    std::vector<StoredExpert> experts;
  };
  struct Counters {
    std::atomic<uint64_t> hits{0}, misses{0}, reads_ahead{0}, errors{0};
    std::atomic<uint64_t> needed_bytes{0}, wasted_bytes{0}, stall_nanoseconds{0};
    std::atomic<uint64_t> bytes{0}, capacity_bytes{0};
  };
  using Demand = std::span<const int>;  // How many rows want each expert.
  using Compute = std::function<void(const Wave&)>;
  using Failure = std::tuple<int, int, std::string>;  // A layer, an expert and the reason.

  // At most `buffers` experts are on their way at a time.
  ExpertCache(std::vector<std::shared_ptr<SlotPool>> pools, std::vector<StoredLayer> layers,
              int buffers, int threads);

  int expert_count(int layer) const { return layers_[layer].stored.size(); }
  // One for each of the formats that the layer's experts have.
  std::vector<const Mlp*> shapes(int layer) const;
  std::vector<bool> cached(int layer);
  const Counters& counters() const { return counters_; }

  // Reads these ahead of their layer, in order and behind every needed read, or holds on to them.
  // At most once in a step, and the layer must then run, or the step be abandoned.
  void expect(int layer, std::span<const int> experts);
  // Replaces what was expected of the layer with what it wants, and sets the reads going. Returns
  // the number of misses.
  int request(int layer, Demand demand);
  // Calls `compute` until every expert that is wanted has been in a wave.
  void supply(int layer, Demand demand, float row_weight, const Compute& compute);
  // Drops all that has been expected or requested.
  void abandon();

  // Reads a few more experts into free slots. False if there is none to read, or a step has begun.
  bool warm(const Kernels& kernels);
  // See SlotPool::limit.
  void limit(double share);
  std::vector<Failure> take_failures();
  // Ends the reader's threads, after which the files may be closed. Only the counters remain.
  void close();

 private:
  struct Layer {
    int number;
    std::vector<StoredExpert> stored;
    std::vector<SlotPool*> pool_of = {}, pools = {};  // By expert, and each once.
    std::deque<int> waiting = {};                     // For a buffer.
    std::vector<Wave::Expert> loading = {};  // Each has a slot from the wave of its gate and up.
    bool requested = false;

    Mlp* find(int expert) const { return pool_of[expert]->find(number, expert); }
    bool has_room_for(int expert) const { return !find(expert) && pool_of[expert]->has_room(); }
    void hold_or_queue(int expert) {
      find(expert) ? pool_of[expert]->protect(number, expert) : waiting.push_back(expert);
    }
    void finish(const Wave::Expert& expert, bool filled) const {
      if (expert.slot && expert.kept) pool_of[expert.number]->finish(number, expert.number, filled);
    }
  };
  struct Cost {
    size_t bytes = 0;
    std::chrono::nanoseconds stall{0};
  };

  void want(Layer& layer, Demand demand);
  void drop_reads(Load* load);
  Layer* emptiest_with_room();
  Cost run_waves(Layer& layer, std::span<const int> hits, const Compute& compute);
  void start_reads();
  void start_reads(Layer& layer, Reader::Priority priority, size_t spared_buffers);
  void add_arrivals(Layer& layer, Wave& wave);
  size_t retire(Layer& layer, Wave& wave);
  void note_sizes();

  std::mutex mutex_;
  std::vector<std::shared_ptr<SlotPool>> pools_;
  std::vector<Layer> layers_;
  std::unique_ptr<Memory> buffers_;
  std::deque<Load> loads_;
  std::vector<Load*> free_, abandoned_;  // The latter were guessed wrongly, and may be in flight.
  std::vector<Failure> failures_;
  bool warms_ = true;
  Counters counters_;
  std::optional<Reader> reader_;  // Last, so that its threads end before their buffers go.
};

}  // namespace shunter::streaming
