// Applies the adapters of a step's rows. Rows without one are not touched.
#pragma once

#include "adapter.h"
#include "step.h"

namespace shunter::ops {

// The LoRAs on some matrices that have one input. Shrinking that input takes one barrier. Each
// panel is then expanded by the task that has just multiplied it, with no barrier of its own.
class LowRank {
 public:
  // Notes which of the step's `rows` have a LoRA for a matrix, which goes by `index` from now on.
  // `find(adapter)` gives that LoRA, or null.
  template <class Find>
  void include(const Step& step, Range rows, int index, const Find& find) {
    for (int row = rows.begin, end; step.adapted && row < rows.end; row = end) {
      const Adapter* adapter = step.adapter_of(row);
      const int last = std::min(rows.end, row + kTileRows);
      for (end = row + 1; end < last && step.adapter_of(end) == adapter;) ++end;
      if (const Lora* lora = adapter ? find(*adapter) : nullptr) {
        runs_.push_back({&lora->factors(), index, {row, end}});
      }
    }
  }

  void include(const Step& step, int index, const Matrix& matrix) {
    include(step, {0, step.row_count()}, index,
            [&](const Adapter& adapter) { return adapter.of(matrix); });
  }

  bool empty() const { return runs_.empty(); }

  // `x` has all of the step's rows. The result lasts until the next call on any LowRank.
  void shrink(const Step& step, Rows x);
  // Adds to one panel of a matrix's product. `out` starts at that panel of the first of `rows`.
  void expand(const Kernels& kernels, int index, int panel, Range rows, Rows out) const;

 private:
  struct Run {
    const LoraFactors* lora;
    int index;
    Range rows;
    float* shrunk = nullptr;  // [row][rank]
  };

  std::vector<Run> runs_;
};

// Adds to a row that has been copied from a table of embeddings.
void adapt_embedding(const Step& step, int row, const Matrix& table, float* out);

}  // namespace shunter::ops
