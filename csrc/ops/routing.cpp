#include <cmath>

#include "elementary.h"
#include "ops/ops.h"

namespace shunter::ops {

namespace {

// Insertion into a sorted list. Even NaN scores yield top_k different indices.
void choose_best(const float* scores, int count, int top_k, float* indices, float* best) {
  for (int index = 0; index < count; ++index) {
    int place = std::min(index, top_k);
    for (; place > 0 && scores[index] > best[place - 1]; --place) {
      if (place == top_k) continue;
      indices[place] = indices[place - 1];
      best[place] = best[place - 1];
    }
    if (place == top_k) continue;
    indices[place] = index;
    best[place] = scores[index];
  }
}

// Rules out the experts of all but the best groups, each of which is as good as the sum of its one
// or two `leaders`. `space` is three floats for each group.
void drop_groups(float* merits, int size, int groups, int top_groups, int leaders, float* space) {
  float *totals = space, *ranked = totals + groups;
  for (int group = 0; group < groups; ++group) {
    float indices[2], best[2] = {};
    choose_best(merits + group * size, size, leaders, indices, best);
    totals[group] = best[0] + best[1];
  }
  choose_best(totals, groups, groups, ranked, ranked + groups);
  for (int rank = top_groups; rank < groups; ++rank) {
    std::fill_n(merits + int(ranked[rank]) * size, size, -INFINITY);
  }
}

float scale_of(const Floats& scales, int expert) { return scales.empty() ? 1 : scales[expert]; }

}  // namespace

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

Op learned_route(Value out, Value logits, bool renormalise, Floats scales, int groups,
                 int top_groups) {
  return [=](Step& step) {
    const int top_k = out.width / 2, count = logits.width;
    const size_t stride = top_groups < groups ? count + 3 * groups : 0;
    const Rows space{step.temporary<float>(0, step.row_count() * stride), stride};
    step.for_rows(16 * logits.width, [&](int row) {
      const float* scores = step[logits][row];
      float *experts = step[out][row], *weights = experts + top_k;
      if (stride) {
        std::copy_n(scores, count, space[row]);
        drop_groups(space[row], count / groups, groups, top_groups, 1, space[row] + count);
      }
      choose_best(stride ? space[row] : scores, count, top_k, experts, weights);
      const auto weight = [best = weights[0]](double logit) {
        return elementary::exp(logit - best);
      };
      double total = 0;
      for (float logit : renormalise ? std::span<const float>(weights, top_k)
                                     : std::span<const float>(scores, logits.width)) {
        total += weight(logit);
      }
      for (int j = 0; j < top_k; ++j) {
        weights[j] = weight(weights[j]) / total * scale_of(scales, experts[j]);
      }
    });
  };
}

Op sigmoid_route(Value out, Value logits, bool renormalise, Floats scales, Floats bias,
                 float epsilon, int groups, int top_groups, bool softplus, Integers table) {
  bias.resize(logits.width);
  return [=](Step& step) {
    const int top_k = out.width / 2, count = logits.width;
    const size_t stride = 2 * count + 3 * groups;
    const Rows space{step.temporary<float>(0, step.row_count() * stride), stride};
    step.for_rows(32 * count, [&](int row) {
      float *scores = space[row], *merits = scores + count;
      for (int expert = 0; expert < count; ++expert) {
        const double z = step[logits][row][expert];
        scores[expert] = softplus ? std::sqrt(elementary::softplus(z)) : elementary::sigmoid(z);
        merits[expert] = scores[expert] + bias[expert];
      }
      if (top_groups < groups)
        drop_groups(merits, count / groups, groups, top_groups, 2, merits + count);
      float *experts = step[out][row], *weights = experts + top_k;
      if (table.empty()) {
        choose_best(merits, count, top_k, experts, weights);
      } else {
        const size_t vocabulary = table.size() / top_k;
        for (int j = 0; j < top_k; ++j) experts[j] = table[j * vocabulary + step.rows[row].token];
      }
      double total = epsilon;
      for (int j = 0; j < top_k; ++j) total += scores[int(experts[j])];
      for (int j = 0; j < top_k; ++j) {
        weights[j] =
            scores[int(experts[j])] / (renormalise ? total : 1) * scale_of(scales, experts[j]);
      }
    });
  };
}

}  // namespace shunter::ops
