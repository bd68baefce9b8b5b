// Products of float rows and a panel of 32 float columns: weights, keys or values.
//
// A panel is anything with `walk(first, visit)`. For each k in rising order it calls
// `visit(k, at)`, where `at(c)` loads the k-th values of columns from `first + c` on. Every output
// is then one chain of fused multiply-adds in k, whatever the tile's shape.
#pragma once

#include "kernels/quantised_product.h"

namespace shunter {
namespace {

constexpr int kMaxFloatRows = 6;

// Of one walk. Twelve sums and their operands are what AVX2's sixteen registers hold.
constexpr int walk_columns(int rows) {
  return rows <= 3 || kLanes == 16 ? kPanelRows : kPanelRows / 2;
}

template <int kRows, class Panel>
void float_tile(const float* x, size_t stride, const Panel& panel, float* out, size_t out_stride) {
  constexpr int kColumns = walk_columns(kRows);
  constexpr int kVectors = kColumns / kLanes;
  for (int first = 0; first < kPanelRows; first += kColumns) {
    Floats sums[kRows][kVectors] = {};
    panel.walk(first, [&](int k, auto at) SHUNTER_LAMBDA {
      if constexpr (kRows < kVectors) {
        SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats column = at(v * kLanes);
          SHUNTER_UNROLL for (int r = 0; r < kRows; ++r) {
            sums[r][v] = fma(splat(x[r * stride + k]), column, sums[r][v]);
          }
        }
      } else {
        Floats columns[kVectors];
        SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = at(v * kLanes);
        SHUNTER_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats value = splat(x[r * stride + k]);
          SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[r][v] = fma(value, columns[v], sums[r][v]);
          }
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

template <class Panel>
SHUNTER_INLINE void float_product(const float* x, size_t stride, int count, const Panel& panel,
                                  float* out, size_t out_stride) {
  static constexpr decltype(&float_tile<1, Panel>) kTiles[kMaxFloatRows] = {
      float_tile<1, Panel>, float_tile<2, Panel>, float_tile<3, Panel>,
      float_tile<4, Panel>, float_tile<5, Panel>, float_tile<6, Panel>};
  for (int row = 0; row < count; row += kMaxFloatRows) {
    kTiles[min(kMaxFloatRows, count - row) - 1](x + row * stride, stride, panel,
                                                out + row * out_stride, out_stride);
  }
}

template <Format kFormat>
struct WeightPanel {
  const uint8_t* data;
  int depth;
  // All the walks of a product together prefetch one panel's worth, at an even pace.
  mutable const uint8_t* ahead = data;
  int pace = 0;

  template <class Visit>
  SHUNTER_INLINE void walk(int first, Visit visit) const {
    constexpr int kPairBytes = 2 * layout_of(kFormat).bytes();  // Of two k for all 32 columns.
    const uint8_t *pair = data, *fetched = ahead;
    const size_t step = pace;
    const auto visit_one = [&](int k, int odd) SHUNTER_LAMBDA {
      visit(k + odd, [&](int c) SHUNTER_LAMBDA {
        if constexpr (kFormat == Format::BF16) {
          const Words both = load<Words>(pair + 4 * (first + c));
          return Floats(odd ? both & 0xffff0000 : both << 16);
        } else if constexpr (kFormat == Format::F16) {
          return load_halves(pair + 2 * (odd * kPanelRows + first + c));
        } else {
          return load<Floats>(pair + 4 * (odd * kPanelRows + first + c));
        }
      });
    };
    int k = 0;
    for (; k + 1 < depth; k += 2, pair += kPairBytes, fetched += step) {
      prefetch<kPairBytes>(fetched);
      visit_one(k, 0);
      visit_one(k, 1);
    }
    if (k < depth) visit_one(k, 0);
    ahead = fetched;
  }
};

template <Format kFormat>
void multiply_floats(const uint8_t* panel, int columns, const Tile& tile, float* out,
                     size_t stride) {
  // One walk fetches just ahead of itself. Several find this panel cached, and fetch the next.
  constexpr int kColumnBytes = layout_of(kFormat).bytes();
  const int rest = tile.count % kMaxFloatRows;
  const int walks = tile.count / kMaxFloatRows * kPanelRows / walk_columns(kMaxFloatRows) +
                    (rest ? kPanelRows / walk_columns(rest) : 0);
  const uint8_t* ahead = panel + (walks == 1 ? kPrefetchBytes : columns * kColumnBytes);
  const WeightPanel<kFormat> weights{panel, columns, ahead, ceil_div(2 * kColumnBytes, walks)};
  float_product(tile.floats, tile.stride, tile.count, weights, out, stride);
}

template <Format kFormat>
void decode_float_row(const uint8_t* panel, int columns, int row, float* out) {
  const int lane = row % kLanes;
  WeightPanel<kFormat>{panel, columns}.walk(
      row - lane, [&](int k, auto at) SHUNTER_LAMBDA { out[k] = at(0)[lane]; });
}

}  // namespace
}  // namespace shunter
