#include "ops/low_rank.h"
#include "ops/ops.h"
#include "ops/tiles.h"

namespace shunter::ops {

Op linear(Value x, std::vector<Product> products) {
  int panels = 0;
  Forms forms;
  for (const auto& [out, weight, bias] : products) {
    panels += weight.panels();
    forms.add(weight);
  }
  return [=, products = std::move(products)](Step& step) {
    const Operand operand = prepare(step, x, forms);
    LowRank low_rank;
    for (int i = 0; const Product& product : products) {
      low_rank.include(step, i++, std::get<Matrix>(product));
    }
    low_rank.shrink(step, step[x]);
    const Tiling tiling(step.row_count());
    // A tile stays in L2 while the panels stream past it.
    step.device.pool.run(tiling.count() * panels, [&](int task, int) {
      const Range rows = tiling[task / panels];
      int panel = task % panels;
      auto product = products.begin();
      for (; panel >= std::get<Matrix>(*product).panels(); ++product) {
        panel -= std::get<Matrix>(*product).panels();
      }
      const auto& [out, weight, bias] = *product;
      const Rows result{step[out][rows.begin] + panel * kPanelRows, step[out].stride};
      weight.multiply(step.kernels(), panel, operand.tile(rows), result.data, result.stride);
      if (!bias.empty()) add_bias(bias.data(), out.width, panel, result, rows.end - rows.begin);
      low_rank.expand(step.kernels(), product - products.begin(), panel, rows, result);
    });
  };
}

// A task prepares one head of a tile for itself, so the operation needs one barrier.
Op head_linear(Value out, Value x, std::vector<Matrix> weights) {
  return [=](Step& step) {
    const int heads = weights.size(), size = x.width / heads, groups = size / kGroupSize;
    const size_t stride = whole_panels(size), room = step.device.pool.size() * kTileRows;
    Group* codes = step.temporary<Group>(0, room * groups);
    float* floats = step.temporary<float>(3, room * stride);
    const Tiling tiling(step.row_count());
    step.device.pool.run(tiling.count() * heads, [&](int task, int thread) {
      const int head = task % heads, own = thread * kTileRows;
      const Range rows = tiling[task / heads];
      const Matrix& weight = weights[head];
      const Tile tile{rows.end - rows.begin, floats + own * stride, stride, codes + own * groups};
      for (int token = 0; token < tile.count; ++token) {
        const float* input = step[x][rows.begin + token] + head * size;
        if (weight.quantised()) {
          step.kernels().quantise(input, groups, tile.groups + token, tile.count);
        } else {
          interleave(input, size, tile, token);
        }
      }
      for (int panel = 0; panel < weight.panels(); ++panel) {
        const int first = panel * kPanelRows, count = std::min(kPanelRows, weight.rows() - first);
        const Rows result{step[out][rows.begin] + head * weight.rows() + first, step[out].stride};
        if (count == kPanelRows) {
          weight.multiply(step.kernels(), panel, tile, result.data, result.stride);
          continue;
        }
        // The whole panel would reach into the next head.
        float whole[kTileRows][kPanelRows];
        weight.multiply(step.kernels(), panel, tile, whole[0], kPanelRows);
        for (int i = 0; i < tile.count; ++i) std::copy_n(whole[i], count, result[i]);
      }
    });
  };
}

}  // namespace shunter::ops
