#pragma once

#include "matrix.h"
#include "step.h"

namespace shunter {

// The product that turns hidden states into logits.
struct Head {
  static constexpr int kMaxRows = 32;  // Bounds the logits' memory.
  static_assert(2 * kMaxRows <= kTileRows);

  Matrix weight;
  // Also multiplies most of what quantising the input lost. The final norm has outliers, and in an
  // 8-bit model that loss is a fifth of all the error.
  bool refined;
  float softcap = 0;  // None, if zero.

  // Of some of the step's rows. Those of the result have room for whole panels, and last until the
  // next operation.
  Rows logits(const Step& step, Rows hidden, Range rows) const;
};

}  // namespace shunter
