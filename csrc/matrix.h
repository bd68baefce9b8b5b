#pragma once

#include <memory>
#include <span>

#include "kernels/kernels.h"
#include "memory.h"

namespace shunter {

// Packed weights, [rows, columns], somewhere in a Memory. See layout.h.
class Matrix {
 public:
  static size_t panel_bytes(Format format, int columns);

  // A `panel_stride` above the panel's size leaves room for another matrix's panels in between.
  Matrix(Format format, int rows, int columns, std::shared_ptr<Memory> memory, size_t offset,
         size_t panel_stride);

  // Packs whole rows, laid out as in a file, from `first_row`, which must start a panel. Floats
  // are quantised if the matrix is. Different panels may be filled at the same time.
  void fill(const Kernels& kernels, int first_row, Format source, std::span<const uint8_t> data);

  Format format() const { return format_; }
  bool quantised() const { return is_quantised(format_); }
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int panels() const { return ceil_div(rows_, kPanelRows); }

  void multiply(const Kernels& kernels, int panel, const Tile& tile, float* out,
                size_t stride) const {
    kernels.matrix[int(format_)].multiply(data_ + panel * stride_, columns_, tile, out, stride);
  }

  void decode_row(const Kernels& kernels, int row, float* out) const {
    const uint8_t* panel = data_ + row / kPanelRows * stride_;
    kernels.matrix[int(format_)].decode_row(panel, columns_, row % kPanelRows, out);
  }

 private:
  Format format_;
  int rows_, columns_;
  std::shared_ptr<Memory> memory_;
  uint8_t* data_;
  size_t stride_;
};

struct Mlp {
  Matrix gate, up, down;
};

}  // namespace shunter
