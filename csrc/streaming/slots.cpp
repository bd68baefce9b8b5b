#include "streaming/slots.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace shunter::streaming {

namespace {

// Steps after which a use counts half. On real routes, 4 or 64 lose one or two points of hits.
constexpr float kHalfLife = 16;
constexpr float kStale = 1e-3f;       // A use ten half-lives ago.
constexpr float kForgotten = 1e-30f;  // Well above the subnormal numbers, which are slow.

}  // namespace

SlotPool::SlotPool(std::shared_ptr<Memory> memory, std::vector<Mlp> slots, size_t slot_bytes,
                   int layers, int experts)
    : memory_(std::move(memory)),
      slots_(std::move(slots)),
      slot_bytes_(slot_bytes),
      capacity_(slots_.size() - 1),
      layers_(layers, {std::vector<Entry>(experts)}) {
  for (int slot = capacity_; slot--;) free_.push_back(&slots_[slot]);
}

Mlp* SlotPool::admit(int layer, int expert) {
  Entry& entry = layers_[layer].entries[expert];
  if (!has_room()) {
    // A tie goes to the kept one, or a prompt would evict the later layers before it reached them.
    Layer* other = layer_of_cheapest();
    if (!other || other->cheapest->worth >= entry.worth) return nullptr;
    evict(*other, *other->cheapest);
  }
  entry.slot = free_.back();
  free_.pop_back();
  ++kept_;
  protect(layer, expert);
  return entry.slot;
}

void SlotPool::finish(int layer, int expert, bool filled) {
  Layer& own = layers_[layer];
  own.entries[expert].is_protected = false;
  own.changed = true;
  if (!filled) evict(own, own.entries[expert]);
}

void SlotPool::protect(int layer, int expert) {
  layers_[layer].entries[expert].is_protected = layers_[layer].changed = true;
}

void SlotPool::favour(int layer, std::span<const int> demand) {
  for (size_t expert = 0; expert < demand.size(); ++expert) {
    Entry& entry = layers_[layer].entries[expert];
    if (demand[expert]) entry.worth = std::max(entry.worth, kStale);
  }
}

void SlotPool::record(int layer, std::span<const int> demand, float row_weight) {
  const float decay = std::exp2(-1 / kHalfLife);
  for (size_t expert = 0; expert < demand.size(); ++expert) {
    Entry& entry = layers_[layer].entries[expert];
    entry.worth = entry.worth < kForgotten ? 0 : entry.worth * decay;
    entry.worth += std::min(demand[expert] * row_weight, 1.0f);
    entry.is_protected = false;
  }
  layers_[layer].changed = true;
}

// Memory goes back from the far end. Holes would split huge pages, which the system then mends.
void SlotPool::limit(double share) {
  capacity_ = share * (slots_.size() - 1);
  std::vector<bool> taken(capacity_);
  for (Layer& layer : layers_) {
    for (Entry& entry : layer.entries) {
      if (entry.slot && entry.slot - slots_.data() >= capacity_) evict(layer, entry);
      entry.is_protected = false;
    }
    layer.changed = true;
  }
  for (const Layer& layer : layers_) {
    for (const Entry& entry : layer.entries) {
      if (entry.slot) taken[entry.slot - slots_.data()] = true;
    }
  }
  free_.clear();
  for (int slot = capacity_; slot--;) {
    if (!taken[slot]) free_.push_back(&slots_[slot]);
  }
  memory_->release_from(capacity_ * slot_bytes_);
}

SlotPool::Layer* SlotPool::layer_of_cheapest() {
  Layer* found = nullptr;
  for (Layer& layer : layers_) {
    if (std::exchange(layer.changed, false)) {
      layer.cheapest = nullptr;
      for (Entry& entry : layer.entries) {
        if (!entry.slot || entry.is_protected) continue;
        if (!layer.cheapest || entry.worth < layer.cheapest->worth) layer.cheapest = &entry;
      }
    }
    if (layer.cheapest && (!found || layer.cheapest->worth < found->cheapest->worth))
      found = &layer;
  }
  return found;
}

void SlotPool::evict(Layer& layer, Entry& entry) {
  free_.push_back(std::exchange(entry.slot, nullptr));
  layer.changed = true;
  --kept_;
}

}  // namespace shunter::streaming
