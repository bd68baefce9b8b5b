// exp, log, sine and cosine in double precision, within a few units in the last place.
// The C library's differ between releases and processors. These use only operations that IEEE 754
// rounds in one way, so they give the same bits everywhere.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace shunter::elementary {

namespace detail {

// Adding this rounds a number to an integer, which then stands in the low bits of the sum.
constexpr double kRounder = 0x1.8p52;

// The coefficients sign^i / (first + stride * i)! of a Taylor series.
template <int kTerms>
constexpr std::array<double, kTerms> taylor(int first, int stride, int sign) {
  std::array<double, kTerms> terms{};
  double factorial = 1;
  for (int i = 0, n = 1; i < kTerms; ++i) {
    for (; n <= first + stride * i; ++n) factorial *= n;
    terms[i] = (i % 2 ? sign : 1) / factorial;
  }
  return terms;
}

template <size_t kTerms>
double polynomial(const std::array<double, kTerms>& terms, double x) {
  double sum = terms.back();
  for (size_t i = kTerms - 1; i-- > 0;) sum = sum * x + terms[i];
  return sum;
}

}  // namespace detail

// Zero where the result would be subnormal.
inline double exp(double x) {
  using namespace detail;
  if (x < -708) return 0;
  if (!(x <= 709)) return x + INFINITY;
  const double rounded = x * std::numbers::log2e + kRounder, k = rounded - kRounder;
  // ln 2 is in two parts, so that the first product is exact.
  const double r = (x - k * 0x1.62e42feep-1) - k * 0x1.a39ef35793c76p-33;
  constexpr auto even = taylor<7>(0, 2, 1), odd = taylor<7>(1, 2, 1);
  const double power = std::bit_cast<double>((std::bit_cast<uint64_t>(rounded) + 1023) << 52);
  return (polynomial(even, r * r) + r * polynomial(odd, r * r)) * power;
}

// Of a positive number, by ln m = 2 atanh((m - 1) / (m + 1)).
inline double log(double x) {
  constexpr std::array terms{2.0,      2.0 / 3,  2.0 / 5,  2.0 / 7,  2.0 / 9,
                             2.0 / 11, 2.0 / 13, 2.0 / 15, 2.0 / 17, 2.0 / 19};
  int exponent;
  double m = std::frexp(x, &exponent);
  if (m < std::numbers::sqrt2 / 2) m *= 2, --exponent;
  const double s = (m - 1) / (m + 1);
  return exponent * std::numbers::ln2 + s * detail::polynomial(terms, s * s);
}

inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// ln(1 + e^x). The quotient makes up for what rounding the sum has lost.
inline double softplus(double x) {
  const double small = exp(-std::abs(x)), sum = 1 + small;
  return (x > 0 ? x : 0) + (sum == 1 ? small : log(sum) * (small / (sum - 1)));
}

struct Turn {
  double cos, sin;
};

inline Turn turn(double angle) {
  using namespace detail;
  // No model turns this far. Losing accuracy there is better than leaving the unit circle.
  if (std::abs(angle) > 0x1p31) angle = std::fmod(angle, 2 * std::numbers::pi);
  const double rounded = angle * (2 * std::numbers::inv_pi) + kRounder, k = rounded - kRounder;
  // The parts of pi / 2 have 22 bits, so that their products with k are exact.
  for (double part : {0x1.921fbp0, 0x1.5110bp-22, 0x1.184698p-44, 0x1.3198a2e037073p-69}) {
    angle -= k * part;
  }
  constexpr auto even = taylor<9>(0, 2, -1), odd = taylor<9>(1, 2, -1);
  const double cos = polynomial(even, angle * angle), sin = angle * polynomial(odd, angle * angle);
  const double cosines[] = {cos, -sin, -cos, sin};  // After each quarter turn.
  const uint64_t quarters = std::bit_cast<uint64_t>(rounded);
  return {cosines[quarters % 4], cosines[(quarters + 3) % 4]};
}

}  // namespace shunter::elementary
