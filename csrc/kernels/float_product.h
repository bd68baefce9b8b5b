// Products of float rows and 32 float columns: weights, keys or values.
//
// The right side is anything with `walk<kColumns>(first, visit)`. For each k in rising order it
// calls `visit(k, at)`, where `at(c)` loads the k-th values of columns from `first + c` on. Every
// output is then one chain of fused multiply-adds in k, whatever the tile's shape.
#pragma once

#include "kernels/quantised_product.h"

namespace shunter {
namespace {

// Of one walk. Twelve sums and their operands are what AVX2's sixteen registers hold.
constexpr int walk_columns(int rows) {
  return rows <= 3 || kLanes == 16 ? kPanelRows : kPanelRows / 2;
}

// The rows on the left of a product: one after another, or interleaved as in a Tile.
template <bool kInterleaved>
struct Left {
  const float* data;
  size_t stride;

  Left from(int row) const { return {data + row * stride, stride}; }

  template <int kRows>
  SHUNTER_INLINE Floats at(int row, ptrdiff_t k) const {
    return splat(data[kInterleaved ? k * kRows + row : row * stride + k]);
  }
};
using Plain = Left<false>;
using Strips = Left<true>;

template <int kRows, class X, class Right>
void float_strip(X x, const Right& right, float* out, size_t out_stride) {
  constexpr int kColumns = walk_columns(kRows);
  constexpr int kVectors = kColumns / kLanes;
  for (int first = 0; first < kPanelRows; first += kColumns) {
    Floats sums[kRows][kVectors] = {};
    right.template walk<kColumns>(first, [&](ptrdiff_t k, auto at) SHUNTER_LAMBDA {
      // Left to itself, the compiler loads a column again for every row, or loads several rows
      // ahead and spills sums to make room.
      const auto column_at = [&](int v) SHUNTER_LAMBDA {
        Floats column = at(v * kLanes);
        if constexpr (kRows > 1) pin(column);
        return column;
      };
      const auto add = [&](int r, int v, Floats value, Floats column) SHUNTER_LAMBDA {
        Floats sum = fma(value, column, sums[r][v]);
        pin(sum);
        sums[r][v] = sum;
      };
      // The shorter side stays in registers.
      if constexpr (kRows < kVectors) {
        Floats values[kRows];
        SHUNTER_UNROLL for (int r = 0; r < kRows; ++r) values[r] = x.template at<kRows>(r, k);
        SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats column = column_at(v);
          SHUNTER_UNROLL for (int r = 0; r < kRows; ++r) add(r, v, values[r], column);
        }
      } else {
        Floats columns[kVectors];
        SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = column_at(v);
        SHUNTER_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats value = x.template at<kRows>(r, k);
          SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) add(r, v, value, columns[v]);
        }
      }
    });
    SHUNTER_UNROLL for (int r = 0; r < kRows; ++r) {
      SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out + r * out_stride + first + v * kLanes, sums[r][v]);
      }
    }
  }
}

template <class X, class Right>
SHUNTER_INLINE void float_product(X x, int count, const Right& right, float* out,
                                  size_t out_stride) {
  static constexpr decltype(&float_strip<1, X, Right>) kStrips[kStripRows] = {
      float_strip<1, X, Right>, float_strip<2, X, Right>, float_strip<3, X, Right>,
      float_strip<4, X, Right>, float_strip<5, X, Right>, float_strip<6, X, Right>};
  for (int row = 0; row < count; row += kStripRows) {
    kStrips[min(kStripRows, count - row) - 1](x.from(row), right, out + row * out_stride,
                                              out_stride);
  }
}

}  // namespace
}  // namespace shunter
