#include <cmath>

#include "ops/ops.h"

namespace shunter::ops {

Op table_route(Value out, Integers table, Floats weights) {
  return [out, table = std::move(table), weights = std::move(weights)](Step& step) {
    const size_t top_k = weights.size(), vocabulary = table.size() / top_k;
    step.for_rows(out.width, [&](int row) {
      for (size_t j = 0; j < top_k; ++j) {
        step[out][row][j] = table[j * vocabulary + step.rows[row].token];
        step[out][row][top_k + j] = weights[j];
      }
    });
  };
}

Op learned_route(Value out, Value logits, bool renormalise) {
  return [=](Step& step) {
    const int top_k = out.width / 2;
    step.for_rows(16 * logits.width, [&](int row) {
      const float* scores = step[logits][row];
      float *experts = step[out][row], *weights = experts + top_k;
      // Insertion into a sorted list. Even NaN logits yield top_k different experts.
      for (int expert = 0; expert < logits.width; ++expert) {
        int place = std::min(expert, top_k);
        for (; place > 0 && scores[expert] > weights[place - 1]; --place) {
          if (place == top_k) continue;
          experts[place] = experts[place - 1];
          weights[place] = weights[place - 1];
        }
        if (place == top_k) continue;
        experts[place] = expert;
        weights[place] = scores[expert];
      }
      const auto weight = [best = weights[0]](double logit) { return std::exp(logit - best); };
      double total = 0;
      for (float logit : renormalise ? std::span<const float>(weights, top_k)
                                     : std::span<const float>(scores, logits.width)) {
        total += weight(logit);
      }
      for (int j = 0; j < top_k; ++j) weights[j] = weight(weights[j]) / total;
    });
  };
}

}  // namespace shunter::ops
