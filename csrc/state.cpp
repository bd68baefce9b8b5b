#include "state.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace shunter {

// An odd number of 4 kB between blocks spreads one layer's share over all the sets of L2, and three
// more lines spread a span's values over those of L1.
StatePool::StatePool(int count, size_t bytes)
    : count_(count),
      bytes_(bytes),
      stride_(bytes ? ((bytes + 4095) / 4096 | 1) * 4096 + 192 : 0),
      memory_(std::make_unique<Memory>(count * stride_)) {}

uint8_t* StatePool::at(int index) const {
  if (index < 0 || index >= count_) throw std::invalid_argument("no such block or slot");
  return data() + index * stride_;
}

void StatePool::read(int index, std::span<uint8_t> saved) const {
  if (saved.size() != bytes_) throw std::invalid_argument("the saved state has the wrong size");
  std::copy_n(at(index), bytes_, saved.data());
}

void StatePool::write(int index, std::span<const uint8_t> saved) {
  if (saved.size() != bytes_) throw std::invalid_argument("the saved state has the wrong size");
  std::ranges::copy(saved, at(index));
}

void StatePool::copy(int source, int target) { std::memmove(at(target), at(source), bytes_); }

}  // namespace shunter
