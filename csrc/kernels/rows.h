// Functions of one row: norms, activations and the pieces of a softmax.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace shunter {
namespace {

// A sum in 16 lanes, however wide the vectors are, so that every target adds in the same order.
class Sum {
 public:
  static constexpr int kWidth = 16;

  // `offset` is that of the vector's first value within its row.
  SHUNTER_INLINE void add(int offset, Floats x) { parts_[offset % kWidth / kLanes] += x; }

  SHUNTER_INLINE float total() {
    SHUNTER_UNROLL for (int half = kWidth / kLanes / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) parts_[i] += parts_[i + half];
    }
    return fold(parts_[0], [](auto a, auto b) SHUNTER_LAMBDA { return a + b; });
  }

 private:
  Floats parts_[kWidth / kLanes] = {};
};

SHUNTER_INLINE float highest(Floats x) {
  return fold(x, [](auto a, auto b) SHUNTER_LAMBDA { return max(a, b); });
}

// Within two units in the last place. Zero below -80, which keeps subnormals out of later sums,
// and for NaN.
SHUNTER_INLINE Floats exp(Floats x) {
  const Floats clamped = min(max(x, splat(-81)), splat(88));
  const Ints power = nearest(clamped * 1.44269504f);
  // ln 2 in two parts, the first so short that its product is exact.
  Floats rest = fma(to_floats(power), splat(-0.693359375f), clamped);
  rest = fma(to_floats(power), splat(2.12194440e-4f), rest);
  // A least-squares fit over |rest| <= ln(2) / 2.
  Floats series = splat(0.00137513889f);
  constexpr float kTerms[] = {0.00836892721f, 0.0416695345f, 0.166665184f, 0.499999886f, 1, 1};
  SHUNTER_UNROLL for (float term : kTerms) series = fma(series, rest, splat(term));
  return x > -80 ? Floats(Words(series) + (Words(power) << 23)) : Floats{};
}

SHUNTER_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// The normal distribution function, by Abramowitz and Stegun's 7.1.26: within 1e-7.
SHUNTER_INLINE Floats normal_cdf(Floats x) {
  const Floats z = abs(x) * 0.70710678f;
  const Floats t = 1 / fma(z, splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  SHUNTER_UNROLL for (float term : kTerms) series = fma(series, t, splat(term));
  const Floats tail = 0.5f * t * series * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

void activate(Activation activation, const float* x, const float* up, int n, float* out) {
  for (int i = 0; i < whole_panels(n); i += kLanes) {
    Floats value = load<Floats>(x + i);
    Floats factor = up ? load<Floats>(up + i) : splat(1);
    switch (activation) {
      case Activation::SILU:
        value /= 1 + exp(-value);
        break;
      case Activation::GELU:
        value *= normal_cdf(value);
        break;
      case Activation::GELU_TANH:
        value *= sigmoid(1.59576912f * fma(0.044715f * value * value, value, value));
        break;
      case Activation::SIGMOID:
        value = sigmoid(value);
        break;
      case Activation::CLAMPED_SILU:
        value = min(value, splat(7));
        value *= sigmoid(1.702f * value);
        factor = min(max(factor, splat(-7)), splat(7)) + 1;
        break;
    }
    store(out + i, value * factor);
  }
}

// The sum of term(x[i]) over i < n.
template <class Term>
SHUNTER_INLINE float sum_of(const float* x, int n, Term term) {
  Sum sum;
  int done = 0;
  for (; done + Sum::kWidth <= n; done += Sum::kWidth) {
    SHUNTER_UNROLL for (int i = 0; i < Sum::kWidth; i += kLanes) {
      sum.add(i, term(load<Floats>(x + done + i)));
    }
  }
  if (done < n) {
    float tail[Sum::kWidth] = {};
    std::memcpy(tail, x + done, (n - done) * sizeof(float));
    SHUNTER_UNROLL for (int i = 0; i < Sum::kWidth; i += kLanes) {
      sum.add(i, lane_numbers() + i < n - done ? term(load<Floats>(tail + i)) : Floats{});
    }
  }
  return sum.total();
}

void norm(const float* x, int n, const float* weight, float epsilon, bool centred, float* out) {
  const float mean = centred ? sum_of(x, n, [](Floats v) SHUNTER_LAMBDA { return v; }) / n : 0;
  const float squares =
      sum_of(x, n, [&](Floats v) SHUNTER_LAMBDA { return (v - mean) * (v - mean); });
  const float scale = 1 / __builtin_sqrtf(squares / n + epsilon);
  for (int i = 0; i < n; ++i) out[i] = (x[i] - mean) * scale * weight[i];
}

void run_maxima(const float* x, int runs, float* out) {
  for (int run = 0; run < runs; ++run, x += kPanelRows) {
    Floats best = splat(-kInfinity);
    SHUNTER_UNROLL for (int i = 0; i < kPanelRows; i += kLanes) {
      best = max(load<Floats>(x + i), best);  // In this order, NaN never wins.
    }
    out[run] = highest(best);
  }
}

void exponentiate(const float* x, int runs, float shift, float scale, float* out, float* sums) {
  for (int run = 0; run < runs; ++run, x += kPanelRows, out += kPanelRows) {
    Sum sum;
    SHUNTER_UNROLL for (int i = 0; i < kPanelRows; i += kLanes) {
      const Floats weight = exp((load<Floats>(x + i) - shift) * scale);
      store(out + i, weight);
      sum.add(i, weight);
    }
    sums[run] = sum.total();
  }
}

}  // namespace
}  // namespace shunter
