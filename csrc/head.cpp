#include "head.h"

#include "ops/low_rank.h"
#include "ops/tiles.h"

namespace shunter {

namespace {

// Quantises what a token's coarser groups lost, as token `spare`. Coarser than the token's average
// are typically a sixth of its groups, with six sevenths of its squared error.
void add_remainders(const Kernels& kernels, const float* x, int groups, const Tile& tile, int token,
                    int spare, uint8_t* counts) {
  const auto at = [&](int g, int index) -> Group& { return tile.groups[g * tile.count + index]; };
  float total = 0;
  for (int g = 0; g < groups; ++g) total += at(g, token).scale * at(g, token).scale;
  for (int g = 0; g < groups; ++g, x += kGroupSize) {
    const Group& group = at(g, token);
    float remainder[kGroupSize] = {};
    if (group.scale * group.scale * groups >= total) {
      const auto* codes = reinterpret_cast<const int8_t*>(group.codes);
      for (int i = 0; i < kGroupSize; ++i) remainder[i] = x[i] - codes[i] * group.scale;
      counts[g] = spare + 1;
    }
    kernels.quantise(remainder, 1, &at(g, spare), 0);
  }
}

}  // namespace

Rows Head::logits(const Step& step, Rows hidden, Range rows) const {
  const Kernels& kernels = step.kernels();
  const int count = rows.end - rows.begin;
  const int groups = weight.quantised() ? weight.columns() / kGroupSize : 0;
  const bool twice = refined && groups;
  uint8_t* counts = step.temporary<uint8_t>(2, groups);
  std::fill_n(counts, groups, count);
  // The remainder of row i is row count + i.
  const Tile tile{twice ? 2 * count : count, step.temporary<float>(3, count * hidden.stride),
                  hidden.stride, step.temporary<Group>(0, 2 * count * groups), counts};
  for (int row = 0; row < count; ++row) {
    const float* x = hidden[rows.begin + row];
    if (!groups) ops::interleave(x, weight.columns(), tile, row);
    kernels.quantise(x, groups, tile.groups + row, tile.count);
    if (twice) add_remainders(kernels, x, groups, tile, row, count + row, counts);
  }
  ops::LowRank low_rank;
  low_rank.include(step, rows, 0,
                   [](const Adapter& adapter) { return adapter.head ? &*adapter.head : nullptr; });
  low_rank.shrink(step, hidden);

  const size_t stride = whole_panels(weight.rows()) | kPanelRows;  // Never a multiple of 4 kB.
  const Rows logits{step.temporary<float>(1, count * stride), stride};
  step.device.pool.run(weight.panels(), [&](int panel, int) {
    float* out = logits.data + panel * kPanelRows;
    if (twice) {
      alignas(64) float parts[kTileRows][kPanelRows];
      weight.multiply(kernels, panel, tile, parts[0], kPanelRows);
      for (int row = 0; row < count; ++row) {
        float* sum = out + row * stride;
        for (int i = 0; i < kPanelRows; ++i) sum[i] = parts[row][i] + parts[count + row][i];
      }
    } else {
      weight.multiply(kernels, panel, tile, out, stride);
    }
    low_rank.expand(kernels, 0, panel, rows, {out, stride});
    for (int row = 0; softcap && row < count; ++row) {
      kernels.softcap(out + row * stride, kPanelRows, softcap);
    }
  });
  return logits;
}

}  // namespace shunter
