// Mixers whose state has a fixed size. They advance token by token in every step, so chunking
// cannot change their rounding.
#include <cmath>

#include "ops/ops.h"

namespace shunter::ops {

namespace {

float* slot_state(const Step& step, const Segment& segment, size_t state_at) {
  const StatePool& slots = step.state(StateKind::RECURRENT);
  return reinterpret_cast<float*>(slots.data() + segment.slot * slots.stride() + state_at);
}

}  // namespace

size_t short_conv_slot_bytes(int width, int taps) {
  return size_t(taps - 1) * whole_panels(width) * sizeof(float);
}

// The state is the last inputs, oldest first.
Op short_conv(Value out, Value x, Floats taps, size_t state_at) {
  return [=, taps = std::move(taps)](Step& step) {
    const int width = x.width, kept = taps.size() / width - 1;
    const auto history = [&](const Segment& segment) {
      return Rows{slot_state(step, segment, state_at), size_t(x.stride())};
    };
    // Row `index` of a segment, counting back into its history.
    const auto input = [&](const Segment& segment, int index) {
      return index < 0 ? history(segment)[kept + index] : step[x][segment.first_row + index];
    };
    for (const Segment& segment : step.segments) {
      if (segment.position() == 0) std::fill_n(history(segment).data, kept * x.stride(), 0.0f);
    }
    step.for_rows((kept + 1) * width, [&](int row) {
      const Segment& segment = step.segments[step.rows[row].segment];
      float* __restrict result = step[out][row];
      std::fill_n(result, width, 0.0f);
      for (int tap = 0; tap <= kept; ++tap) {
        const float* past = input(segment, row - segment.first_row - kept + tap);
        const float* weights = &taps[tap * width];
        for (int c = 0; c < width; ++c) result[c] += weights[c] * past[c];
      }
    });
    for (const Segment& segment : step.segments) {
      for (int i = 0; i < kept; ++i) {
        std::copy_n(input(segment, segment.count - kept + i), width, history(segment)[i]);
      }
    }
  };
}

size_t delta_rule_slot_bytes(int heads, int key_size, int value_size) {
  return size_t(heads) * key_size * whole_panels(value_size) * sizeof(float);
}

// The state is [head][panel of value columns][key size][32], so that a task's share stays in L1.
Op delta_rule(Value out, Value q, Value k, Value v, Value decay, Value strength, Floats rate,
              Floats decay_bias, int key_size, Integers key_head_of, size_t state_at) {
  // Dividing by the length is an RMS norm with these weights.
  const Floats key_weights(key_size, 1 / std::sqrt(float(key_size)));
  const Floats query_weights(key_size, 1 / float(key_size));
  return [=](Step& step) {
    const Kernels& kernels = step.kernels();
    const int heads = key_head_of.size(), value_size = v.width / heads;
    const int panels = ceil_div(value_size, kPanelRows);

    // Each row: the normalised q and k, then each head's decay, then each head's strength.
    const size_t stride = whole_panels(2 * k.width + 2 * heads) + kPanelRows / 2;
    const Rows prepared{step.temporary<float>(0, step.row_count() * stride), stride};
    step.for_rows(2 * k.width + 128 * heads, [&](int row) {
      const float epsilon = 1e-6f / key_size;
      for (int first = 0; first < k.width; first += key_size) {
        kernels.norm(step[q][row] + first, key_size, query_weights.data(), epsilon, false,
                     prepared[row] + first);
        kernels.norm(step[k][row] + first, key_size, key_weights.data(), epsilon, false,
                     prepared[row] + k.width + first);
      }
      float* gates = prepared[row] + 2 * k.width;
      for (int head = 0; head < heads; ++head) {
        const double z = step[decay][row][head] + decay_bias[head];
        const float fade = std::exp(rate[head] * (z > 30 ? z : std::log1p(std::exp(z))));
        gates[head] = fade < 1e-20f ? 0 : fade;  // Subnormal state would be slow.
        gates[heads + head] = 1 / (1 + std::exp(-double(step[strength][row][head])));
      }
    });

    step.device.pool.run(step.segments.size() * heads * panels, [&](int task, int) {
      const Segment& segment = step.segments[task / (heads * panels)];
      const int part = task % (heads * panels), head = part / panels;
      const int first = part % panels * kPanelRows,
                count = std::min(kPanelRows, value_size - first);
      float* state = slot_state(step, segment, state_at) + size_t(part) * key_size * kPanelRows;
      if (segment.position() == 0) std::fill_n(state, key_size * kPanelRows, 0.0f);
      float values[kPanelRows] = {}, result[kPanelRows];
      for (int row = segment.first_row; row < segment.first_row + segment.count; ++row) {
        const float* query = prepared[row] + key_head_of[head] * key_size;
        const float* gates = prepared[row] + 2 * k.width;
        std::copy_n(step[v][row] + head * value_size + first, count, values);
        kernels.delta_step(state, key_size,
                           {query, query + k.width, values, gates[head], gates[heads + head]},
                           result);
        std::copy_n(result, count, step[out][row] + head * value_size + first);
      }
    });
  };
}

}  // namespace shunter::ops
