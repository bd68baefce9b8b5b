// Keeps what is stored in float16 within its range, by powers of two, which round nothing.
#pragma once

#include <algorithm>
#include <cmath>

namespace shunter {

// Whether halves serve values whose largest magnitude is `peak`. Their smallest step is 2^-24, so
// from 2^-12 on it costs the small values less than rounding costs the largest.
inline bool suits_halves(float peak) { return peak == 0 || (peak >= 0x1p-12f && peak <= 65504); }

// The e for which peak / 2^e lies in [2^14, 2^15), near the top of the range, as far as 2^e and
// 2^-e are normal floats. The peak must be finite and above zero.
inline int half_exponent(float peak) { return std::max(std::ilogb(peak) - 14, -126); }

}  // namespace shunter
