#include "head.h"

#include "ops/tiles.h"

namespace shunter {

Rows Head::logits(const Step& step, Rows hidden, int count) const {
  const Kernels& kernels = step.kernels();
  const int groups = weight.quantised() ? weight.columns() / kGroupSize : 0;
  const bool twice = refined && groups;
  // The remainder of row i is row count + i.
  const Tile tile{twice ? 2 * count : count, step.temporary<float>(3, count * hidden.stride),
                  hidden.stride, step.temporary<Group>(0, 2 * count * groups)};
  for (int row = 0; row < count; ++row) {
    if (!groups) ops::interleave(hidden[row], weight.columns(), tile, row);
    kernels.quantise(hidden[row], groups, tile.groups + row, tile.count);
    for (int g = 0; twice && g < groups; ++g) {
      Group* group = tile.groups + g * tile.count + row;
      const auto* codes = reinterpret_cast<const int8_t*>(group->codes);
      float remainder[kGroupSize];
      for (int i = 0; i < kGroupSize; ++i) {
        remainder[i] = hidden[row][g * kGroupSize + i] - codes[i] * group->scale;
      }
      kernels.quantise(remainder, 1, group + count, 0);
    }
  }

  const size_t stride = whole_panels(weight.rows()) | kPanelRows;  // Never a multiple of 4 kB.
  const Rows logits{step.temporary<float>(1, count * stride), stride};
  step.device.pool.run(weight.panels(), [&](int panel, int) {
    float* out = logits.data + panel * kPanelRows;
    if (!twice) return weight.multiply(kernels, panel, tile, out, stride);
    alignas(64) float parts[kTileRows][kPanelRows];
    weight.multiply(kernels, panel, tile, parts[0], kPanelRows);
    for (int row = 0; row < count; ++row, out += stride) {
      for (int i = 0; i < kPanelRows; ++i) out[i] = parts[row][i] + parts[count + row][i];
    }
  });
  return logits;
}

}  // namespace shunter
