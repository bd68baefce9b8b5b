// What the mixers remember between steps.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "memory.h"

namespace shunter {

// See plan/ops.py.
enum class StateKind { FULL, WINDOWED, RECURRENT };

// The exponents of each block, for each KV head by its offset within a block. A head has no entry
// until it needs one, so that ordinary models neither hold nor read any.
using HeadExponents = std::map<size_t, std::vector<KvExponents>>;

// The blocks, or the slots, of one kind of state. They take up memory only once they are used.
// Each holds all the layers of its kind, so that a short sequence touches one short stretch.
class StatePool {
 public:
  explicit StatePool(int count = 0, size_t bytes = 0);

  int count() const { return count_; }
  size_t bytes() const { return bytes_; }
  size_t stride() const { return stride_; }
  uint8_t* data() const { return memory_->data(); }
  HeadExponents& exponents() { return exponents_; }

  // The bytes of one block or slot, and then an `ExponentRecord` for each head that has an
  // exponent other than zero there. A complete block thus gives the same bytes in any pool.
  std::vector<uint8_t> read(int index) const;
  void write(int index, std::span<const uint8_t> saved);
  // For slots, which have no exponents.
  void copy(int source, int target);

 private:
  struct ExponentRecord {
    uint64_t head_at;
    KvExponents exponents;
  };

  uint8_t* at(int index) const;

  int count_;
  size_t bytes_, stride_;
  std::unique_ptr<Memory> memory_;
  HeadExponents exponents_;
};

}  // namespace shunter
