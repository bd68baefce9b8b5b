#pragma once

#include <memory>
#include <vector>

#include "matrix.h"

namespace shunter::streaming {

// The slots of the experts that agree in shapes and formats, and which experts are in them.
//
// The experts with the highest decayed count of uses are kept. Recency alone would not do: layers
// run in a cycle, so in a cache smaller than one token's experts the least recently used is the
// very one that is needed next.
class SlotPool {
 public:
  // The slots lie in `memory` in order, `slot_bytes` apart. The last is never filled, and so takes
  // up no memory: it is the `shape`, which even a cache of nothing has.
  SlotPool(std::shared_ptr<Memory> memory, std::vector<Mlp> slots, size_t slot_bytes, int layers,
           int experts);

  Mlp& shape() { return slots_.back(); }
  Mlp* find(int layer, int expert) const { return layers_[layer].entries[expert].slot; }
  // A slot to fill with this expert, if there is room or it is worth more than another. Or null.
  Mlp* admit(int layer, int expert);
  // Ends the filling, during which the expert cannot be evicted. One that failed is forgotten.
  void finish(int layer, int expert, bool filled);

  // Spares a kept expert until its layer is next recorded.
  void protect(int layer, int expert);
  // Makes these worth more than the experts that have never been used, or not for long.
  void favour(int layer, std::span<const int> demand);
  // Notes how many rows wanted each expert. However many they are, it is at most one use.
  void record(int layer, std::span<const int> demand, float row_weight);

  // Keeps to this share of the full capacity, and returns the rest to the system. Not while
  // filling.
  void limit(double share);
  bool has_room() const { return kept_ < capacity_; }
  size_t kept_bytes() const { return kept_ * slot_bytes_; }
  size_t capacity_bytes() const { return capacity_ * slot_bytes_; }

 private:
  struct Entry {
    Mlp* slot = nullptr;
    float worth = 0;
    bool is_protected = false;
  };
  struct Layer {
    std::vector<Entry> entries;
    Entry* cheapest = nullptr;  // Of those that may be evicted.
    bool changed = false;       // Since `cheapest` was found.
  };

  Layer* layer_of_cheapest();
  void evict(Layer& layer, Entry& entry);

  std::shared_ptr<Memory> memory_;
  std::vector<Mlp> slots_;
  size_t slot_bytes_;
  int capacity_, kept_ = 0;
  std::vector<Layer> layers_;
  // A stack, so that untouched slots, which take up no memory yet, are used last.
  std::vector<Mlp*> free_;
};

}  // namespace shunter::streaming
