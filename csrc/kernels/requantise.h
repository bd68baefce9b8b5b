// Quantises float weights at load. Lanes own rows here too, so no search crosses lanes.
#pragma once

#include "kernels/float_weights.h"
#include "kernels/kernels.h"

namespace shunter {
namespace {

using Values = Floats[kGroupSize];

// Stores a field and returns it as the kernels will read it back.
SHUNTER_INLINE Floats store_field(uint8_t* block, int index, int row, Floats x) {
  uint8_t* field = block + 2 * (index * kSliceRows + row);
  store_halves(field, min(max(x, splat(-65504)), splat(65504)));
  return load_halves(field);
}

SHUNTER_INLINE Floats reciprocal(Floats x) { return x != 0 ? 1 / x : Floats{}; }

SHUNTER_INLINE Ints code_within(Floats x, float low, float high) {
  return nearest(min(max(x, splat(low)), splat(high)));
}

SHUNTER_INLINE void to_q8_0(const Values& values, Floats bound, uint8_t* block, int row) {
  const Floats inverse = reciprocal(store_field(block, 0, row, bound / 127));
  for (int word = 0; word < 8; ++word) {
    Words packed{};
    SHUNTER_UNROLL for (int byte = 0; byte < 4; ++byte) {
      packed |= (Words(code_within(values[4 * word + byte] * inverse, -128, 127)) & 255)
                << 8 * byte;
    }
    store(block + 2 * kSliceRows + 4 * (word * kSliceRows + row), packed);
  }
}

// Starts from the range, then alternates between rounding and a least-squares fit of the line.
SHUNTER_INLINE void to_q4_1(const Values& values, uint8_t* block, int row) {
  constexpr int kFits = 3;
  Floats low = values[0], high = values[0], value_sum{};
  for (const Floats& value : values) {
    low = min(low, value);
    high = max(high, value);
    value_sum += value;
  }
  Floats step = (high - low) / 15;
  for (int fit = 0; fit < kFits; ++fit) {
    const Floats inverse = reciprocal(step);
    Floats sum{}, squares{}, products{};
    for (const Floats& value : values) {
      const Floats code = to_floats(code_within((value - low) * inverse, 0, 15));
      sum += code;
      squares = fma(code, code, squares);
      products = fma(code, value, products);
    }
    step = (kGroupSize * products - sum * value_sum) * reciprocal(kGroupSize * squares - sum * sum);
    low = (value_sum - step * sum) / kGroupSize;
  }
  const Floats inverse = reciprocal(store_field(block, 0, row, step));
  low = store_field(block, 1, row, low);
  for (int word = 0; word < 4; ++word) {
    Words packed{};
    SHUNTER_UNROLL for (int nibble = 0; nibble < 8; ++nibble) {
      const Floats value = values[nibble % 2 * 16 + 4 * word + nibble / 2];
      packed |= Words(code_within((value - low) * inverse, 0, 15)) << 4 * nibble;
    }
    store(block + 4 * kSliceRows + 4 * (word * kSliceRows + row), packed);
  }
}

template <Format kFormat>
BlockPeaks requantise(Panel panel, int columns, float factor, Format target, uint8_t* out,
                      size_t slice_stride) {
  Floats least = splat(kInfinity);
  Ints greatest{};
  const int out_bytes = target == Format::Q8_0 ? Q8_0::Source::kBytes : Q4_1::Source::kBytes;
  for (int done = 0; done < columns; done += kGroupSize) {
    for (int row = 0; row < kPanelRows; row += kLanes) {
      Values values;
      WeightPanel<kFormat>{panel, kGroupSize}.template walk<kLanes>(
          row, [&](ptrdiff_t k, auto at) SHUNTER_LAMBDA { values[k] = at(0) * factor; });
      Ints peak{};
      for (const Floats& value : values) peak = max(peak, magnitude_bits(value));
      greatest = max(greatest, peak);
      least = peak == 0 ? least : min(Floats(peak), least);
      uint8_t* block = out + row / kSliceRows * slice_stride;
      const int lane = row % kSliceRows;
      target == Format::Q8_0 ? to_q8_0(values, Floats(peak), block, lane)
                             : to_q4_1(values, block, lane);
    }
    panel.data += Block<kFormat>::kBytes;
    out += out_bytes;
  }
  return {fold(least, [](auto a, auto b) SHUNTER_LAMBDA { return min(a, b); }),
          largest_magnitude(greatest)};
}

}  // namespace
}  // namespace shunter
