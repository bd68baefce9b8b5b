#include "adapter.h"

#include <algorithm>
#include <stdexcept>

namespace shunter {

Lora::Lora(Format format, int rank, int rows, int columns, float scale,
           std::shared_ptr<Memory> memory, size_t offset)
    : rows_(rows), memory_(std::move(memory)) {
  if (format != Format::F32 && format != Format::F16 && format != Format::BF16) {
    throw std::invalid_argument("a LoRA's factors must be floats");
  }
  const size_t column_bytes = size_t(rank) * layout_of(format).bytes() / kGroupSize;
  const size_t b_at = offset + whole_panels(columns) * column_bytes;
  if (rank <= 0 || rank % kShrinkRanks || rows <= 0 || columns <= 0 ||
      b_at + whole_panels(rows) * column_bytes > memory_->size()) {
    throw std::invalid_argument("the LoRA is not packed as it should be");
  }
  factors_ = {format, rank, columns, scale, memory_->data() + offset, memory_->data() + b_at};
}

void Lora::require_shape(int rows, int columns) const {
  if (rows != rows_ || columns != factors_.columns) {
    throw std::invalid_argument("the LoRA does not have its matrix's shape");
  }
}

void Lora::shrink_one_hot(int column, float* out) const {
  const int within = column % kShrinkColumns;
  const float* first =
      reinterpret_cast<const float*>(factors_.a) + within + size_t(column - within) * kShrinkRanks;
  for (int r = 0; r < factors_.rank; ++r) {
    const size_t block = size_t(r - r % kShrinkRanks) * whole_panels(factors_.columns);
    out[r] = first[block + r % kShrinkRanks * kShrinkColumns] * factors_.scale;
  }
}

Adapter::Adapter(const std::vector<std::pair<Matrix, Lora>>& loras, std::optional<Lora> embedding,
                 std::optional<Lora> head)
    : embedding(std::move(embedding)), head(std::move(head)) {
  if (this->embedding && this->embedding->factors().format != Format::F32) {
    throw std::invalid_argument("an embedding's LoRA must be F32");
  }
  for (const auto& [matrix, lora] : loras) first_serial_ = std::min(first_serial_, matrix.serial());
  for (const auto& [matrix, lora] : loras) {
    lora.require_shape(matrix.rows(), matrix.columns());
    const size_t index = matrix.serial() - first_serial_;
    loras_.resize(std::max(loras_.size(), index + 1));
    loras_[index] = lora;
  }
}

}  // namespace shunter
