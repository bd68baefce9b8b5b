// Operations that compute each row from the same row of their inputs.
#include <cmath>

#include "ops/ops.h"

namespace shunter::ops {

Op embed(Value out, std::optional<Matrix> table) {
  return [out, table = std::move(table)](Step& step) {
    if (table) {
      step.for_rows(8 * out.width, [&](int row) {
        table->decode_row(step.kernels(), step.rows[row].token, step[out][row]);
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

Op add(Value out, Value x, Value y) {
  return [=](Step& step) {
    step.for_rows(out.width, [&](int row) {
      std::transform(step[x][row], step[x][row] + out.width, step[y][row], step[out][row],
                     std::plus());
    });
  };
}

Op multiply(Value out, Value x, Value y) {
  return [=](Step& step) {
    step.for_rows(out.width, [&](int row) {
      const float *first = step[x][row], *last = first + out.width, *factors = step[y][row];
      if (y.width == 1) {
        std::transform(first, last, step[out][row], [f = *factors](float v) { return v * f; });
      } else {
        std::transform(first, last, factors, step[out][row], std::multiplies());
      }
    });
  };
}

Op scale(Value out, Value x, Floats factors) {
  return [out, x, factors = std::move(factors)](Step& step) {
    step.for_rows(out.width, [&](int row) {
      std::transform(factors.begin(), factors.end(), step[x][row], step[out][row],
                     std::multiplies());
    });
  };
}

Op activate(Value out, Value x, Activation activation) {
  return [=](Step& step) {
    step.for_rows(2 * out.width, [&](int row) {
      step.kernels().activate(activation, step[x][row], nullptr, out.width, step[out][row]);
    });
  };
}

Op norm(Value out, Value x, Floats weight, Floats bias, float epsilon, bool centred) {
  return [=, weight = std::move(weight), bias = std::move(bias)](Step& step) {
    const int size = weight.size();
    step.for_rows(out.width, [&](int row) {
      for (int first = 0; first < out.width; first += size) {
        float* result = step[out][row] + first;
        step.kernels().norm(step[x][row] + first, size, weight.data(), epsilon, centred, result);
        std::transform(bias.begin(), bias.end(), result, result, std::plus());
      }
    });
  };
}

Op angles(Value out, Floats frequencies, float magnitude) {
  return [=, frequencies = std::move(frequencies)](Step& step) {
    const int count = frequencies.size();
    step.for_rows(64 * out.width, [&](int row) {
      for (int i = 0; i < count; ++i) {
        // The angle is rounded as the models' authors round it. Its cosine is taken in double so
        // that no maths library's last bit shows.
        const double angle = float(step.rows[row].position) * frequencies[i];
        step[out][row][i] = float(std::cos(angle)) * magnitude;
        step[out][row][count + i] = float(std::sin(angle)) * magnitude;
      }
    });
  };
}

Op rotate(Value out, Value x, Value angles, int head_size) {
  return [=](Step& step) {
    const int count = angles.width / 2;
    step.for_rows(out.width, [&](int row) {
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
  };
}

}  // namespace shunter::ops
