// What the mixers remember between steps.
#pragma once

#include <span>

#include "memory.h"

namespace shunter {

// See plan/ops.py.
enum class StateKind { FULL, WINDOWED, RECURRENT };

// The blocks, or the slots, of one kind of state. They take up memory only once they are used.
// Each holds all the layers of its kind, so that a short sequence touches one short stretch.
class StatePool {
 public:
  explicit StatePool(int count = 0, size_t bytes = 0);

  int count() const { return count_; }
  size_t bytes() const { return bytes_; }
  size_t stride() const { return stride_; }
  uint8_t* data() const { return memory_->data(); }

  void read(int index, std::span<uint8_t> saved) const;
  void write(int index, std::span<const uint8_t> saved);
  void copy(int source, int target);

 private:
  uint8_t* at(int index) const;

  int count_;
  size_t bytes_, stride_;
  std::unique_ptr<Memory> memory_;
};

}  // namespace shunter
