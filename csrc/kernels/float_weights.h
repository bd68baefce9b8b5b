// Matrices of F32, F16 and BF16, as panels of a float product.
#pragma once

#include "kernels/float_product.h"

namespace shunter {
namespace {

template <Format kFormat>
struct WeightPanel {
  static constexpr int kColumnBytes = layout_of(kFormat).bytes();  // Of one k, for all 32 rows.

  const uint8_t* data;
  int depth;
  // Every two k prefetch from here, and then move it on by `pace`.
  mutable const uint8_t* ahead = data;
  int pace = 0;

  template <int kColumns, class Visit>
  SHUNTER_INLINE void walk(int first, Visit visit) const {
    const uint8_t *pair = data, *fetched = ahead;
    const size_t step = pace;
    const auto visit_one = [&](ptrdiff_t k, int odd) SHUNTER_LAMBDA {
      // Keeping a BF16 pair in registers for its second half would push two sums out of them.
      asm volatile("" : "+r"(pair));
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
    const ptrdiff_t end = depth;
    ptrdiff_t k = 0;
    for (; k + 1 < end; k += 2, pair += 2 * kColumnBytes, fetched += step) {
      prefetch<2 * kColumnBytes * kColumns / kPanelRows>(fetched);
      visit_one(k, 0);
      visit_one(k, 1);
    }
    if (k < end) visit_one(k, 0);
    ahead = fetched;
  }
};

template <Format kFormat>
void multiply_floats(const uint8_t* panel, int columns, const Tile& tile, float* out,
                     size_t stride) {
  using Panel = WeightPanel<kFormat>;
  // One walk fetches just ahead of itself. Several find this panel cached, and together fetch the
  // next at an even pace.
  const int rest = tile.count % kStripRows;
  const int walks = tile.count / kStripRows * kPanelRows / walk_columns(kStripRows) +
                    (rest ? kPanelRows / walk_columns(rest) : 0);
  const uint8_t* ahead = panel + (walks == 1 ? kPrefetchBytes : columns * Panel::kColumnBytes);
  const Panel weights{panel, columns, ahead, ceil_div(2 * Panel::kColumnBytes, walks)};
  float_product(Strips{tile.floats, tile.stride}, tile.count, weights, out, stride);
}

template <Format kFormat>
void decode_float_row(const uint8_t* panel, int columns, int row, float* out) {
  const int lane = row % kLanes;
  WeightPanel<kFormat>{panel, columns}.template walk<kLanes>(
      row - lane, [&](ptrdiff_t k, auto at) SHUNTER_LAMBDA { out[k] = at(0)[lane]; });
}

}  // namespace
}  // namespace shunter
