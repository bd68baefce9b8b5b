// LoRA adapters. See plan/adapter.py.
#pragma once

#include <vector>

#include "matrix.h"

namespace shunter {

// One matrix's factors, A and then B, somewhere in a Memory.
class Lora {
 public:
  Lora(Format format, int rank, int rows, int columns, float scale, std::shared_ptr<Memory> memory,
       size_t offset);

  const LoraFactors& factors() const { return factors_; }
  void require_shape(int rows, int columns) const;
  // What shrinking gives for an input that is 1 in this column and 0 in the others. Only for F32.
  void shrink_one_hot(int column, float* out) const;

 private:
  LoraFactors factors_;
  int rows_;
  std::shared_ptr<Memory> memory_;
};

class Adapter {
 public:
  Adapter(const std::vector<std::pair<Matrix, Lora>>& loras, std::optional<Lora> embedding,
          std::optional<Lora> head);

  // Null for a matrix that it leaves alone.
  const Lora* of(const Matrix& matrix) const {
    const size_t index = matrix.serial() - first_serial_;
    return index < loras_.size() && loras_[index] ? &*loras_[index] : nullptr;
  }

  // A tied embedding and head are one matrix, but each has a LoRA of its own or none.
  const std::optional<Lora> embedding, head;

 private:
  // By serial. A step evicts these from the cache, and a hash table's misses cost 1% of a token.
  size_t first_serial_ = SIZE_MAX;
  std::vector<std::optional<Lora>> loras_;
};

}  // namespace shunter
