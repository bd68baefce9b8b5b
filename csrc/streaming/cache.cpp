#include "streaming/cache.h"

#include <algorithm>
#include <utility>

namespace shunter::streaming {

namespace {

// Cached experts in one wave, while others wait for buffers that only a later wave can free.
constexpr size_t kHitsPerWave = 8;
// A step with more rows for each sequence is a prompt, which will want the later layers' too.
constexpr float kDecodingWeight = 1.0f / 8;
// A step that comes in the middle of warming waits for this much, or for one expert.
constexpr size_t kWarmedBytes = 16 << 20;

void fill_whole(const Kernels& kernels, const Wave::Expert& expert, Mlp::Part part) {
  for (int panel = 0; expert.kept && panel < (*expert.slot)[part].panels(); ++panel) {
    expert.load->fill(kernels, part, panel, *expert.slot);
  }
}

}  // namespace

ExpertCache::ExpertCache(std::vector<std::shared_ptr<SlotPool>> pools,
                         std::vector<StoredLayer> layers, int buffers, int threads)
    : pools_(std::move(pools)), reader_(threads) {
  size_t room = 0;
  for (auto& [indices, experts] : layers) {
    for (const StoredExpert& expert : experts) room = std::max(room, Load::room(expert));
    Layer& layer = layers_.emplace_back(Layer{int(layers_.size()), std::move(experts)});
    for (int index : indices) {
      SlotPool* pool = layer.pool_of.emplace_back(pools_.at(index).get());
      if (!std::ranges::count(layer.pools, pool)) layer.pools.push_back(pool);
    }
  }
  buffers_ = std::make_unique<Memory>(buffers * room);
  while (buffers--) free_.push_back(&loads_.emplace_back(buffers_->data() + buffers * room));
  note_sizes();
}

std::vector<const Mlp*> ExpertCache::shapes(int index) const {
  std::vector<const Mlp*> shapes;
  for (SlotPool* pool : layers_[index].pools) shapes.push_back(&pool->shape());
  return shapes;
}

std::vector<bool> ExpertCache::cached(int index) {
  const std::lock_guard lock(mutex_);
  std::vector<bool> cached(expert_count(index));
  for (size_t expert = 0; expert < cached.size(); ++expert)
    cached[expert] = layers_[index].find(expert);
  return cached;
}

void ExpertCache::expect(int index, std::span<const int> experts) {
  const std::lock_guard lock(mutex_);
  Layer& layer = layers_[index];
  for (int expert : experts) layer.hold_or_queue(expert);
  start_reads();
}

int ExpertCache::request(int index, Demand demand) {
  const std::lock_guard lock(mutex_);
  Layer& layer = layers_[index];
  for (const Wave::Expert& each : layer.loading) counters_.reads_ahead += demand[each.number] > 0;
  want(layer, demand);
  return layer.waiting.size() + layer.loading.size();
}

void ExpertCache::want(Layer& layer, Demand demand) {
  std::vector<bool> loading(demand.size());
  std::erase_if(layer.loading, [&](const Wave::Expert& each) {
    loading[each.number] = demand[each.number];
    demand[each.number] ? reader_->hasten(each.load->reads()) : drop_reads(each.load);
    return !demand[each.number];
  });
  layer.waiting.clear();
  for (int expert = 0; expert < int(demand.size()); ++expert) {
    if (demand[expert] && !loading[expert]) layer.hold_or_queue(expert);
  }
  layer.requested = true;
  start_reads();
}

void ExpertCache::drop_reads(Load* load) {
  reader_->withdraw(load->reads());
  abandoned_.push_back(load);
}

void ExpertCache::abandon() {
  const std::lock_guard lock(mutex_);
  for (Layer& layer : layers_) {
    for (const Wave::Expert& each : layer.loading) drop_reads(each.load);
    layer.loading.clear(), layer.waiting.clear();
    layer.requested = false;
  }
}

void ExpertCache::supply(int index, Demand demand, float row_weight, const Compute& compute) {
  const std::lock_guard lock(mutex_);
  Layer& layer = layers_[index];
  want(layer, demand);  // Again, since `limit` may have evicted some after they were requested.
  std::vector<int> hits;
  for (int expert = 0; expert < int(demand.size()); ++expert) {
    if (demand[expert] && layer.find(expert)) hits.push_back(expert);
  }
  counters_.hits += hits.size();
  counters_.misses += layer.waiting.size() + layer.loading.size();

  if (row_weight >= kDecodingWeight) {
    for (SlotPool* pool : layer.pools) pool->favour(layer.number, demand);
  }
  const Cost cost = run_waves(layer, hits, compute);
  counters_.needed_bytes += cost.bytes;
  counters_.stall_nanoseconds += cost.stall.count();
  // Last, or this step's use would lift newcomers above later layers that have yet to run.
  for (SlotPool* pool : layer.pools) pool->record(layer.number, demand, row_weight);
}

ExpertCache::Cost ExpertCache::run_waves(Layer& layer, std::span<const int> hits,
                                         const Compute& compute) {
  Cost cost;
  for (Wave wave; !hits.empty() || !layer.waiting.empty() || !layer.loading.empty();) {
    const uint64_t progress = reader_->progress();
    add_arrivals(layer, wave);
    size_t count = layer.waiting.empty() ? hits.size() : wave.outer.empty() ? kHitsPerWave : 0;
    for (; count-- && !hits.empty(); hits = hits.subspan(1)) {
      wave.inner.push_back({hits[0], layer.find(hits[0])});
      wave.outer.push_back(wave.inner.back());
    }
    if (wave.inner.empty() && wave.outer.empty() && wave.failed.empty()) {
      const auto began = std::chrono::steady_clock::now();
      reader_->wait_beyond(progress);
      cost.stall += std::chrono::steady_clock::now() - began;
    } else {
      compute(wave);
      cost.bytes += retire(layer, wave);
    }
  }
  layer.requested = false;
  note_sizes();
  return cost;
}

void ExpertCache::start_reads() {
  std::erase_if(abandoned_, [&](Load* load) {
    if (!load->settled()) return false;
    counters_.wasted_bytes += load->bytes_read();
    free_.push_back(load);
    return true;
  });
  for (Layer& layer : layers_) {
    if (layer.requested) start_reads(layer, Reader::NEEDED, 0);
  }
  // Some buffers are left to the running layer, which can thus always move on.
  for (Layer& layer : layers_) start_reads(layer, Reader::AHEAD, loads_.size() / 8 + 1);
}

void ExpertCache::start_reads(Layer& layer, Reader::Priority priority, size_t spared_buffers) {
  std::vector<Read*> reads;
  for (; !layer.waiting.empty() && free_.size() > spared_buffers; layer.waiting.pop_front()) {
    Load* load = free_.back();
    free_.pop_back();
    load->begin(layer.stored[layer.waiting.front()]);
    layer.loading.push_back({layer.waiting.front(), nullptr, load});
    reads.insert(reads.end(), load->reads().begin(), load->reads().end());
  }
  reader_->submit(reads, priority);
}

void ExpertCache::add_arrivals(Layer& layer, Wave& wave) {
  if (!abandoned_.empty()) start_reads();
  // A wave frees its buffers only at its end, so it leaves most to the reads that go on meanwhile.
  const size_t most = ceil_div(loads_.size(), 4);
  std::erase_if(layer.loading, [&](Wave::Expert& each) {
    Load* load = each.load;
    if (!load->settled() || !load->failure()) {
      if (!each.slot && load->inner_arrived() && wave.inner.size() < most) {
        SlotPool& pool = *layer.pool_of[each.number];
        Mlp* slot = pool.admit(layer.number, each.number);
        wave.inner.push_back(each = {each.number, slot ? slot : &pool.shape(), load, bool(slot)});
      }
      if (!each.slot || !load->arrived()) return false;
      wave.outer.push_back(each);
      return true;
    }
    layer.finish(each, false);
    failures_.emplace_back(layer.number, each.number, *load->failure());
    wave.failed.push_back(each.number);
    ++counters_.errors;
    free_.push_back(load);
    return true;
  });
}

// Empties a wave that has been computed, and returns the bytes that were read for it.
size_t ExpertCache::retire(Layer& layer, Wave& wave) {
  size_t bytes = 0;
  for (const Wave::Expert& each : wave.outer) {
    if (!each.load) continue;
    if (each.load->failure()) {  // It showed only as it was packed, and fails in the next wave.
      layer.loading.push_back(each);
      continue;
    }
    bytes += each.load->bytes_read();
    layer.finish(each, true);
    free_.push_back(each.load);
  }
  wave.inner.clear(), wave.outer.clear(), wave.failed.clear();
  start_reads();
  return bytes;
}

ExpertCache::Layer* ExpertCache::emptiest_with_room() {
  Layer* emptiest = nullptr;
  int fewest = 0;
  for (Layer& layer : layers_) {
    int kept = 0, fitting = 0;
    for (int expert = 0; expert < int(layer.stored.size()); ++expert) {
      kept += bool(layer.find(expert)), fitting += layer.has_room_for(expert);
    }
    if (fitting && (!emptiest || kept < fewest)) emptiest = &layer, fewest = kept;
  }
  return emptiest;
}

bool ExpertCache::warm(const Kernels& kernels) {
  const std::lock_guard lock(mutex_);
  const auto in_step = [](const Layer& layer) { return layer.requested || !layer.loading.empty(); };
  if (!warms_ || std::ranges::any_of(layers_, in_step)) return false;
  Layer* emptiest = emptiest_with_room();
  if (!emptiest) return false;

  Layer& layer = *emptiest;
  std::vector<int> demand(layer.stored.size());
  for (size_t expert = 0, bytes = 0; expert < demand.size() && bytes < kWarmedBytes; ++expert) {
    if ((demand[expert] = layer.has_room_for(expert))) bytes += Load::room(layer.stored[expert]);
  }
  want(layer, demand);
  run_waves(layer, {}, [&](const Wave& wave) {
    for (const Wave::Expert& expert : wave.inner) {
      if (expert.slot->gate) fill_whole(kernels, expert, Mlp::GATE);
      fill_whole(kernels, expert, Mlp::UP);
    }
    for (const Wave::Expert& expert : wave.outer) fill_whole(kernels, expert, Mlp::DOWN);
    warms_ &= wave.failed.empty();  // Or it would try that one for ever.
  });
  return true;
}

void ExpertCache::limit(double share) {
  const std::lock_guard lock(mutex_);
  for (const auto& pool : pools_) pool->limit(std::clamp(share, 0.0, 1.0));
  note_sizes();
}

std::vector<ExpertCache::Failure> ExpertCache::take_failures() {
  const std::lock_guard lock(mutex_);
  return std::exchange(failures_, {});
}

void ExpertCache::close() {
  const std::lock_guard lock(mutex_);
  reader_.reset();
  layers_.clear();
  pools_.clear();
  buffers_.reset();
  note_sizes();
}

void ExpertCache::note_sizes() {
  size_t bytes = 0, capacity = 0;
  for (const auto& pool : pools_) bytes += pool->kept_bytes(), capacity += pool->capacity_bytes();
  counters_.bytes = bytes;
  counters_.capacity_bytes = capacity;
}

}  // namespace shunter::streaming
