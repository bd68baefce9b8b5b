// The row-wise operations of plan/rowwise.py.
#include <cmath>
#include <numeric>

#include "elementary.h"
#include "ops/ops.h"

namespace shunter::ops {

RowOp constant(Value out, Floats table) {
  return {out.width, [out, table = std::move(table)](const Step& step, int row) {
            const size_t first = size_t(step.rows[row].position) * out.width % table.size();
            std::copy_n(&table[first], out.width, step[out][row]);
          }};
}

RowOp mix_streams(Value out, Value x, Value weights, int streams) {
  const auto compute = [=](const Step& step, int row) {
    const int size = x.width / streams;
    std::fill_n(step[out][row], out.width, 0.0f);
    step.kernels().add_rows({step[weights][row], size_t(streams), out.width / size},
                            {step[x][row], size_t(size), streams}, size, step[out][row]);
  };
  return {out.width + x.width, compute};
}

RowOp sinkhorn(Value out, Value x, int iterations, float epsilon) {
  const int n = std::lround(std::sqrt(x.width));
  const auto compute = [=](const Step& step, int row) {
    float* matrix = step[out][row];
    // Divides each line, whose first values are `apart`, and whose own are `along`.
    const auto normalise = [&](int apart, int along, float floor) {
      for (float* line = matrix; line < matrix + n * apart; line += apart) {
        float total = 0;
        for (int i = 0; i < n; ++i) total += line[i * along];
        for (int i = 0; i < n; ++i) line[i * along] /= total + floor;
      }
    };
    for (int i = 0; i < n; ++i) {
      const float* logits = step[x][row] + i * n;
      const double shift = *std::max_element(logits, logits + n);
      for (int j = 0; j < n; ++j) matrix[j * n + i] = elementary::exp(logits[j] - shift);
    }
    normalise(1, n, 0);
    for (int i = 0; i < n * n; ++i) matrix[i] += epsilon;
    for (int done = 0; done < iterations; ++done) {
      if (done) normalise(1, n, epsilon);
      normalise(n, 1, epsilon);
    }
  };
  return {16 * iterations * out.width, compute};
}

RowOp root_dot(Value out, Value x, Value y) {
  const auto compute = [=](const Step& step, int row) {
    const int size = x.width / out.width;
    for (int head = 0; head < out.width; ++head) {
      const float *left = step[x][row] + head * size, *right = step[y][row] + head * size;
      const double dot = std::inner_product(left, left + size, right, 0.0) / std::sqrt(size);
      step[out][row][head] = dot ? std::copysign(std::sqrt(std::max(std::abs(dot), 1e-6)), dot) : 0;
    }
  };
  return {8 * x.width, compute};
}

RowOp rotate_last(Value out, Value x, Value angles, int head_size, bool backwards) {
  const auto compute = [=](const Step& step, int row) {
    const int count = angles.width / 2;
    const float *cosines = step[angles][row], *sines = cosines + count, sign = backwards ? -1 : 1;
    std::copy_n(step[x][row], out.width, step[out][row]);
    for (int end = head_size; end <= out.width; end += head_size) {
      const float* pairs = step[x][row] + end - 2 * count;
      float* __restrict result = step[out][row] + end - 2 * count;
      for (int i = 0; i < count; ++i) {
        const float first = pairs[2 * i], second = pairs[2 * i + 1], sine = sign * sines[i];
        result[2 * i] = first * cosines[i] - second * sine;
        result[2 * i + 1] = second * cosines[i] + first * sine;
      }
    }
  };
  return {out.width, compute};
}

}  // namespace shunter::ops
