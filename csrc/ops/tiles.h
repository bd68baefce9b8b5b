// Prepares rows to meet matrices.
#pragma once

#include "step.h"

namespace shunter::ops {

// Divides rows into tiles of nearly equal size.
class Tiling {
 public:
  explicit Tiling(int rows) : count_(ceil_div(rows, kTileRows)), rows_(rows) {
    size_ = count_ ? ceil_div(rows, count_) : 1;
  }

  int count() const { return count_; }
  int tile_of(int row) const { return row / size_; }
  Range operator[](int tile) const { return {tile * size_, std::min(rows_, (tile + 1) * size_)}; }

 private:
  int count_, rows_, size_;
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
inline Operand prepare(const Step& step, Value x, bool quantised) {
  const int groups = x.width / kGroupSize;
  const Operand operand{step[x], step.temporary<Group>(0, size_t(step.row_count()) * groups),
                        groups};
  if (quantised) {
    const Tiling tiling(step.row_count());
    step.for_rows(2 * x.width, [&](int row) {
      const Range rows = tiling[tiling.tile_of(row)];
      const Tile tile = operand.tile(rows);
      step.kernels().quantise(step[x][row], groups, tile.groups + row - rows.begin, tile.count);
    });
  }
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
