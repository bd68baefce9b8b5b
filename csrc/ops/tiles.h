// Prepares rows to meet matrices.
#pragma once

#include "matrix.h"
#include "step.h"

namespace shunter::ops {

// Divides rows into tiles of nearly equal size, and of whole strips but for the last.
class Tiling {
 public:
  explicit Tiling(int rows) : count_(ceil_div(rows, kTileRows)), rows_(rows) {
    size_ = count_ ? ceil_div(rows, count_ * kStripRows) * kStripRows : 1;
  }

  int count() const { return count_; }
  int tile_of(int row) const { return row / size_; }
  Range operator[](int tile) const { return {tile * size_, std::min(rows_, (tile + 1) * size_)}; }

 private:
  int count_, rows_, size_;
};

// Writes `n` of one token's floats into a tile, from column `first` on.
inline void interleave(const float* x, int n, const Tile& tile, int token, int first = 0,
                       float scale = 1) {
  const int place = token % kStripRows, strip = token - place;
  const size_t width = std::min(kStripRows, tile.count - strip);
  float* out = tile.floats + strip * tile.stride + first * width + place;
  for (int i = 0; i < n; ++i) out[i * width] = x[i] * scale;
}

// Which forms of their input some matrices need.
struct Forms {
  bool floats = false, groups = false;

  void add(const Matrix& matrix) { (matrix.quantised() ? groups : floats) = true; }
};

// Rows of activations in both forms. Only the forms that some matrix needs are filled in.
struct Operand {
  Rows floats;
  Group* groups;
  int groups_per_row;

  Tile tile(Range rows) const {
    return {rows.end - rows.begin, floats[rows.begin], floats.stride,
            groups + size_t(rows.begin) * groups_per_row};
  }
};

// The step's rows of `x`, as the tiles of Tiling(step.row_count()).
inline Operand prepare(const Step& step, Value x, Forms forms) {
  const size_t count = step.row_count();
  const int groups = x.width / kGroupSize;
  Operand operand{step[x], step.temporary<Group>(0, count * groups), groups};
  const bool copies = forms.floats && count > 1;
  if (copies) operand.floats.data = step.temporary<float>(3, count * x.stride());
  const Tiling tiling(count);
  step.for_rows(2 * x.width, [&](int row) {
    const Range rows = tiling[tiling.tile_of(row)];
    const Tile tile = operand.tile(rows);
    const int token = row - rows.begin;
    if (copies) interleave(step[x][row], x.width, tile, token);
    if (forms.groups)
      step.kernels().quantise(step[x][row], groups, tile.groups + token, tile.count);
  });
  return operand;
}

// Adds one panel's share of a bias of `width` to the 32 columns of `out`.
inline void add_bias(const float* bias, int width, int panel, Rows out, int rows) {
  const int first = panel * kPanelRows, count = std::min(kPanelRows, width - first);
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < count; ++i) out[row][i] += bias[first + i];
  }
}

}  // namespace shunter::ops
