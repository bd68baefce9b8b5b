// Mixers whose state has a fixed size. They advance token by token in every step, so chunking
// cannot change their rounding. A tentative segment leaves its slot as it was.
#include <cmath>

#include "elementary.h"
#include "ops/ops.h"

namespace shunter::ops {

namespace {

float* slot_state(const Step& step, int slot, size_t state_at) {
  const StatePool& slots = step.state(StateKind::RECURRENT);
  return reinterpret_cast<float*>(slots.data() + slot * slots.stride() + state_at);
}

using elementary::softplus;

float fade(double exponent) {
  const float factor = elementary::exp(exponent);
  return factor < 1e-20f ? 0 : factor;  // Subnormal state would be slow.
}

// Calls advance(row, head, state, values, result) for each panel of each head of `x`, row by row.
// The state is [head][panel][depth][32], so that a task's share stays in L1.
template <class Advance>
void recur(const Step& step, Value out, Value x, int heads, int depth, size_t state_at,
           const Advance& advance) {
  const int size = x.width / heads, panels = ceil_div(size, kPanelRows);
  const size_t floats = size_t(depth) * kPanelRows;
  float* copies = step.temporary<float>(1, step.device.pool.size() * floats);
  step.device.pool.run(step.segments.size() * heads * panels, [&](int task, int thread) {
    const Segment& segment = step.segments[task / (heads * panels)];
    const int part = task % (heads * panels), head = part / panels;
    const int first = part % panels * kPanelRows, count = std::min(kPanelRows, size - first);
    float* state = slot_state(step, segment.slot, state_at) + part * floats;
    if (segment.position() == 0) std::fill_n(state, floats, 0.0f);
    if (segment.tentative) state = std::copy_n(state, floats, copies + thread * floats) - floats;
    float values[kPanelRows] = {}, result[kPanelRows];
    std::span snapshots = segment.snapshots;
    for (int row = segment.first_row; row < segment.first_row + segment.count; ++row) {
      // A task's rows lie too far apart for the processor to foresee them.
      const int next = std::min(row + 2, step.row_count() - 1);
      for (int i = 0; i < count; i += 16) {
        __builtin_prefetch(step[x][next] + head * size + first + i);
        __builtin_prefetch(step[out][next] + head * size + first + i, 1);
      }
      std::copy_n(step[x][row] + head * size + first, count, values);
      advance(row, head, state, values, result);
      std::copy_n(result, count, step[out][row] + head * size + first);
      if (!snapshots.empty() && snapshots[0].rows == row + 1 - segment.first_row) {
        std::copy_n(state, floats, slot_state(step, snapshots[0].slot, state_at) + part * floats);
        snapshots = snapshots.subspan(1);
      }
    }
  });
}

}  // namespace

size_t short_conv_slot_bytes(int width, int taps) {
  return size_t(taps - 1) * whole_panels(width) * sizeof(float);
}

// The state is the last inputs, oldest first.
Op short_conv(Value out, Value x, Floats taps, Floats bias, size_t state_at) {
  const int count = taps.size() / x.width, kept = count - 1;
  Floats padded(count * x.stride());
  for (int t = 0; t < count; ++t) std::copy_n(&taps[t * x.width], x.width, &padded[t * x.stride()]);
  bias.resize(x.stride());
  return [=](Step& step) {
    // Each segment's history and then its rows, so that a row's inputs are neighbours here.
    const int segments = step.segments.size();
    float** inputs = step.temporary<float*>(0, step.row_count() + segments * kept);
    float** next = inputs;
    for (const Segment& segment : step.segments) {
      float* history = slot_state(step, segment.slot, state_at);
      if (segment.position() == 0) std::fill_n(history, kept * x.stride(), 0.0f);
      for (int i = 0; i < kept; ++i) *next++ = history + i * x.stride();
      for (int i = 0; i < segment.count; ++i) *next++ = step[x][segment.first_row + i];
    }
    step.for_rows(count * x.width, [&](int row) {
      step.kernels().convolve(inputs + row + step.rows[row].segment * kept, padded.data(), count,
                              bias.data(), x.width, step[out][row]);
    });
    step.for_each(segments, count * x.width, [&](int index) {
      const Segment& segment = step.segments[index];
      float** own = inputs + segment.first_row + index * kept;
      const auto keep = [&](int rows, int slot) {
        float* history = slot_state(step, slot, state_at);
        for (int i = 0; i < kept; ++i)
          std::copy_n(own[rows + i], x.width, history + i * x.stride());
      };
      for (const auto& [rows, slot] : segment.snapshots) keep(rows, slot);
      if (!segment.tentative) keep(segment.count, segment.slot);
    });
  };
}

size_t recurrence_slot_bytes(int heads, int rows, int columns) {
  return size_t(heads) * rows * whole_panels(columns) * sizeof(float);
}

Op delta_rule(Value out, Value q, Value k, Value v, Value decay, Value strength, Floats rate,
              Floats decay_bias, int key_size, Integers key_head_of, size_t state_at) {
  // Dividing by the length is an RMS norm with these weights.
  const Floats key_weights(key_size, 1 / std::sqrt(float(key_size)));
  const Floats query_weights(key_size, 1 / float(key_size));
  return [=](Step& step) {
    const Kernels& kernels = step.kernels();
    const int heads = key_head_of.size();

    // Each row: the normalised q and k, then each head's decay, then each head's strength.
    // Without a rate, the decays of the state's rows follow, and then room for their unused sums.
    const int decays_at = whole_panels(2 * k.width + 2 * heads);
    const int runs = rate.empty() ? decay.stride() / kPanelRows : 0;
    const size_t stride = decays_at + runs * kPanelRows + whole_panels(runs) + kPanelRows / 2;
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
        gates[head] =
            runs ? 1 : fade(rate[head] * softplus(step[decay][row][head] + decay_bias[head]));
        gates[heads + head] = elementary::sigmoid(step[strength][row][head]);
      }
      float* decays = prepared[row] + decays_at;
      if (runs)
        kernels.exponentiate(step[decay][row], runs, 0, 1, decays, decays + runs * kPanelRows);
    });

    recur(step, out, v, heads, key_size, state_at,
          [&](int row, int head, float* state, const float* values, float* result) {
            const float* query = prepared[row] + key_head_of[head] * key_size;
            const float* gates = prepared[row] + 2 * k.width;
            DeltaToken token{query, query + k.width, values, gates[head], gates[heads + head]};
            if (runs) token.decays = prepared[row] + decays_at + head * key_size;
            kernels.delta_step(state, key_size, token, result);
          });
  };
}

Op selective_scan(Value out, Value x, Value b, Value c, Value step_size, Floats rate,
                  Floats step_bias, Floats skip, int state_size, size_t state_at) {
  return [=](Step& step) {
    const int heads = step_size.width, heads_per_group = heads * state_size / b.width;
    // Each row: each head's decay, then each head's step.
    const Rows gates{step.temporary<float>(0, step.row_count() * 2 * heads), size_t(2 * heads)};
    step.for_rows(128 * heads, [&](int row) {
      for (int head = 0; head < heads; ++head) {
        const double size = softplus(step[step_size][row][head] + step_bias[head]);
        gates[row][head] = fade(rate[head] * size);
        gates[row][heads + head] = size;
      }
    });
    recur(step, out, x, heads, state_size, state_at,
          [&](int row, int head, float* state, const float* values, float* result) {
            const int first = head / heads_per_group * state_size;
            const ScanToken token{values,           step[b][row] + first,     step[c][row] + first,
                                  gates[row][head], gates[row][heads + head], skip[head]};
            step.kernels().scan_step(state, state_size, token, result);
          });
  };
}

}  // namespace shunter::ops
