#include "state.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace shunter {

// An odd number of 4 kB between blocks spreads one layer's share over all the sets of the caches.
StatePool::StatePool(int count, size_t bytes)
    : count_(count),
      bytes_(bytes),
      stride_(bytes ? ((bytes + 4095) / 4096 | 1) * 4096 : 0),
      memory_(std::make_unique<Memory>(count * stride_)) {}

uint8_t* StatePool::at(int index) const {
  if (index < 0 || index >= count_) throw std::invalid_argument("no such block or slot");
  return data() + index * stride_;
}

std::vector<uint8_t> StatePool::read(int index) const {
  const uint8_t* state = at(index);
  std::vector<uint8_t> saved(state, state + bytes_);
  for (const auto& [head_at, blocks] : exponents_) {
    if (blocks[index] == KvExponents{}) continue;
    const ExponentRecord record{head_at, blocks[index]};
    saved.resize(saved.size() + sizeof record);
    std::memcpy(&saved[saved.size() - sizeof record], &record, sizeof record);
  }
  return saved;
}

void StatePool::write(int index, std::span<const uint8_t> saved) {
  if (saved.size() < bytes_ || (saved.size() - bytes_) % sizeof(ExponentRecord)) {
    throw std::invalid_argument("the saved state has the wrong size");
  }
  std::copy_n(saved.data(), bytes_, at(index));
  for (auto& [head_at, blocks] : exponents_) blocks[index] = {};
  for (size_t next = bytes_; next < saved.size(); next += sizeof(ExponentRecord)) {
    ExponentRecord record;
    std::memcpy(&record, &saved[next], sizeof record);
    exponents_.try_emplace(record.head_at, count_).first->second[index] = record.exponents;
  }
}

void StatePool::copy(int source, int target) { std::memmove(at(target), at(source), bytes_); }

}  // namespace shunter
