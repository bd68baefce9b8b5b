// Operations that compute each row from the same row of their inputs.
#include <cmath>
#include <stdexcept>

#include "elementary.h"
#include "ops/low_rank.h"
#include "ops/ops.h"

namespace shunter::ops {

RowOp columns(Value out, Value x, int start) {
  return {out.width, [=](const Step& step, int row) {
            std::copy_n(step[x][row] + start, out.width, step[out][row]);
          }};
}

RowOp concatenate(Value out, Value x, Value y, int heads) {
  return {out.width, [=](const Step& step, int row) {
            const int first = x.width / heads, second = y.width / heads;
            float* next = step[out][row];
            for (int head = 0; head < heads; ++head) {
              next = std::copy_n(step[x][row] + head * first, first, next);
              next = std::copy_n(step[y][row] + head * second, second, next);
            }
          }};
}

RowOp add(Value out, Value x, Value y) {
  return {out.width, [=](const Step& step, int row) {
            std::transform(step[x][row], step[x][row] + out.width, step[y][row], step[out][row],
                           std::plus());
          }};
}

RowOp multiply(Value out, Value x, Value y) {
  return {out.width, [=](const Step& step, int row) {
            const float *first = step[x][row], *last = first + out.width, *factors = step[y][row];
            if (y.width < out.width) {
              for (int size = out.width / y.width, at = 0; at < out.width; at += size) {
                std::transform(first + at, first + at + size, step[out][row] + at,
                               [f = *factors++](float v) { return v * f; });
              }
            } else {
              std::transform(first, last, factors, step[out][row], std::multiplies());
            }
          }};
}

RowOp scale(Value out, Value x, Floats factors) {
  return {out.width, [out, x, factors = std::move(factors)](const Step& step, int row) {
            std::transform(factors.begin(), factors.end(), step[x][row], step[out][row],
                           std::multiplies());
          }};
}

RowOp clamp(Value out, Value x, float low, float high) {
  return {out.width, [=](const Step& step, int row) {
            std::transform(step[x][row], step[x][row] + out.width, step[out][row],
                           [=](float v) { return std::min(std::max(v, low), high); });
          }};
}

RowOp activate(Value out, Value x, Activation activation) {
  return {2 * out.width, [=](const Step& step, int row) {
            step.kernels().activate(activation, step[x][row], nullptr, out.width, step[out][row]);
          }};
}

RowOp norm(Value out, Value x, Floats weight, Floats bias, float epsilon, bool centred) {
  const auto compute = [=](const Step& step, int row) {
    const int size = weight.size();
    for (int first = 0; first < out.width; first += size) {
      float* result = step[out][row] + first;
      step.kernels().norm(step[x][row] + first, size, weight.data(), epsilon, centred, result);
      std::transform(bias.begin(), bias.end(), result, result, std::plus());
    }
  };
  return {out.width, compute};
}

RowOp angles(Value out, Floats frequencies, Integers axes, float magnitude, int stride) {
  const auto compute = [=](const Step& step, int row) {
    const int count = frequencies.size();
    const Row& at = step.rows[row];
    for (int i = 0; i < count; ++i) {
      const int position =
          axes.empty() ? at.position / stride * stride : at.place.coordinates[axes[i]];
      // The angle is rounded as the models' authors round it.
      const auto [cos, sin] = elementary::turn(float(position) * frequencies[i]);
      step[out][row][i] = float(cos) * magnitude;
      step[out][row][count + i] = float(sin) * magnitude;
    }
  };
  return {64 * out.width, compute};
}

RowOp rotate(Value out, Value x, Value angles, int head_size) {
  const auto compute = [=](const Step& step, int row) {
    const int count = angles.width / 2;
    const float *cosines = step[angles][row], *sines = cosines + count;
    for (int first = 0; first < out.width; first += head_size) {
      const float* head = step[x][row] + first;
      float* __restrict result = step[out][row] + first;
      for (int i = 0; i < count; ++i) {
        result[i] = head[i] * cosines[i] - head[count + i] * sines[i];
      }
      for (int i = 0; i < count; ++i) {
        result[count + i] = head[count + i] * cosines[i] + head[i] * sines[i];
      }
      std::copy(head + 2 * count, head + head_size, result + 2 * count);
    }
  };
  return {out.width, compute};
}

Op rowwise(std::vector<RowOp> ops) {
  int cost = 0;
  for (const RowOp& op : ops) cost += op.cost;
  return [cost, ops = std::move(ops)](Step& step) {
    step.for_rows(cost, [&](int row) {
      for (const RowOp& op : ops) op.compute(step, row);
    });
  };
}

Op embed(Value out, std::optional<Matrix> table) {
  return [out, table = std::move(table)](Step& step) {
    if (table) {
      step.for_rows(8 * out.width, [&](int row) {
        table->decode_row(step.kernels(), step.rows[row].token, step[out][row]);
        adapt_embedding(step, row, *table, step[out][row]);
      });
    }
    for (const Segment& segment : step.segments) {
      for (const auto& [offset, rows] : segment.embeddings) {
        for (size_t i = 0; i < rows.size() / out.width; ++i) {
          std::copy_n(&rows[i * out.width], out.width, step[out][segment.first_row + offset + i]);
        }
      }
    }
  };
}

Op lookup(Value out, int index) {
  return [=](Step& step) {
    for (const Segment& segment : step.segments) {
      if (segment.lookups.at(index).size() < size_t(segment.count) * out.width) {
        throw std::invalid_argument("a segment's table rows are missing");
      }
    }
    step.for_rows(out.width, [&](int row) {
      // Counted from the end, since the segment may have been narrowed.
      const Segment& segment = step.segments[step.rows[row].segment];
      const size_t remaining = segment.first_row + segment.count - row;
      const auto rows = segment.lookups[index].last(remaining * out.width);
      std::copy_n(rows.begin(), out.width, step[out][row]);
    });
  };
}

Op narrow(std::vector<Value> live) {
  return [live = std::move(live)](Step& step) {
    for (int row = 0; row < step.row_count(); ++row) {
      const int output = step.rows[row].output;
      if (output < 0 || output == row) continue;
      for (Value value : live) std::copy_n(step[value][row], value.width, step[value][output]);
    }
    std::erase_if(step.rows, [](const Row& row) { return row.output < 0; });
    int first_row = 0;
    for (Segment& segment : step.segments) {
      segment.start += segment.count - segment.outputs;
      segment.count = segment.outputs;
      segment.first_row = std::exchange(first_row, first_row + segment.outputs);
    }
  };
}

}  // namespace shunter::ops
