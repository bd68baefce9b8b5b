// Experts as their files hold them.
#pragma once

#include <vector>

#include "matrix.h"
#include "streaming/reader.h"

namespace shunter::streaming {

enum class ScaleType { F32, F16, BF16, F8_E8M0 };

// See `Scales` in plan/arrangement.py.
struct StoredScales {
  Extent extent;
  ScaleType type;
  int rows, columns, first_row;
};

// See `Arrangement` in plan/arrangement.py.
struct StoredMatrix {
  Format format;
  float gain;
  Extent extent;
  bool transposed = false;
  int first_row = 0, row_step = 1;
  std::optional<StoredScales> scales = {};
};

// Gate, if there is one, up and down.
using StoredExpert = std::vector<StoredMatrix>;

// A stored matrix whose bytes have been read.
struct ReadMatrix {
  const StoredMatrix& stored;
  const uint8_t *values, *scales;

  // Packs a slice of rows. False if they are no valid weights.
  bool pack(const Kernels& kernels, int first, int rows, int columns, uint8_t* out) const;
  // What those panels would give, once packed. The matrix must need no packing.
  void multiply(const Kernels& kernels, int columns, Range panels, const Tile& tile, float* out,
                size_t stride) const;
};

// For a product with one strip of tokens, as a matrix like `shape`.
inline bool needs_packing(const StoredMatrix& stored, const Matrix& shape) {
  return !stored.transposed || stored.row_step != 1 || stored.format != shape.format() ||
         shape.rows() % kPanelRows;
}

}  // namespace shunter::streaming
