// Quantises float weights at load, into the blocks that kernels/formats.h unpacks.
#pragma once

#include "kernels/fitting.h"
#include "kernels/float_weights.h"
#include "kernels/kernels.h"

namespace shunter {
namespace {

// Takes a block's bits where a file has them, and writes what a Block reads.
template <class Q>
struct BlockWriter {
  static constexpr BlockLayout kLayout = Q::Source::kLayout;

  uint8_t* data;
  int row;
  Words words[kLayout.words] = {};

  // Returns the field as the kernels will read it back.
  Floats half(int index, Floats x) {
    uint8_t* field = data + 2 * (index * kSliceRows + row);
    store_halves(field, min(max(x, splat(-65504)), splat(65504)));
    return load_halves(field);
  }
  // A field of which `most` steps reach `peak`, even where halves are coarse.
  Floats step(int index, Floats peak, int most) {
    return half(index, peak / float(most) * (1 + 0x1p-10f) + 0x1p-25f);
  }
  SHUNTER_INLINE void bits(int byte, int shift, Words x) {
    words[byte / 4] |= x << (byte % 4 * 8 + shift);
  }
  void finish() const {
    uint8_t* first = data + 2 * kLayout.fields * kSliceRows + 4 * row;
    constexpr Format kFormat = Q::Source::kFormat;
    Words folded[kLayout.words];
    if constexpr (is_folded(kFormat)) fold_block<kFormat>(words, folded);
    for (int i = 0; i < kLayout.words; ++i)
      store(first + 4 * i * kSliceRows, is_folded(kFormat) ? folded[i] : words[i]);
  }
};

// At eight bits, a search gains too little to be worth its time.
void encode(const Floats* values, BlockWriter<Q8_0>& out) {
  Floats peak{};
  for (int i = 0; i < kGroupSize; ++i) peak = max(peak, abs(values[i]));
  const Floats inverse = reciprocal(out.half(0, peak / 127));
  SHUNTER_UNROLL for (int i = 0; i < kGroupSize; ++i) {
    out.bits(i, 0, Words(code_within(values[i] * inverse, -128, 127)) & 255);
  }
}

void encode(const Floats* values, BlockWriter<Q5_0>& out) {
  const Run<Q5_0> run(values);
  run.round({out.half(0, run.fit().scale), Floats{}}, [&](int i, Words code) SHUNTER_LAMBDA {
    out.bits(4 + i % 16, i / 16 * 4, code & 15);
    out.bits(i / 8, i % 8, code >> 4);
  });
}

// A K-quant's scales and offsets are small multiples of its two fields. For each run, this tries
// the multiples on either side of its own line, and calls scales(run, scale, offset) with the
// best, and then codes(group, place in the group, code) for each weight.
template <class Q, class Scales, class Codes>
SHUNTER_INLINE void encode_runs(const Floats* values, BlockWriter<Q>& out, int most, Scales scales,
                                Codes codes) {
  constexpr int kCount = Run<Q>::kCount, kRuns = Q::Source::kLayout.values / kCount;
  Line lines[kRuns], peak{};
  for (int r = 0; r < kRuns; ++r) {
    lines[r] = Run<Q>(values + r * kCount).fit();
    peak = {max(peak.scale, abs(lines[r].scale)), max(peak.offset, lines[r].offset)};
  }
  const Line unit{out.step(0, peak.scale, most),
                  Q::kHasMins ? out.step(1, peak.offset, most) : Floats{}};
  for (int r = 0; r < kRuns; ++r) {
    const auto beside = [&](Floats x, Floats step, int side) SHUNTER_LAMBDA {
      return to_floats(
          code_within(x * reciprocal(step) + (side - 0.5f), Q::kHasMins ? 0 : -most, most));
    };
    const auto times_unit = [&](Line n) SHUNTER_LAMBDA {
      return Line{n.scale * unit.scale, n.offset * unit.offset};
    };
    const Run<Q> run(values + r * kCount);
    Best best;
    for (int sides = 0; sides < (Q::kHasMins ? 4 : 2); ++sides) {
      const Line multiples{beside(lines[r].scale, unit.scale, sides % 2),
                           beside(lines[r].offset, unit.offset, sides / 2)};
      best.offer(multiples, run.error(times_unit(multiples)));
    }
    scales(r, Words(nearest(best.line.scale)), Words(nearest(best.line.offset)));
    run.round(times_unit(best.line), [&](int i, Words code) SHUNTER_LAMBDA {
      codes((r * kCount + i) / kGroupSize, (r * kCount + i) % kGroupSize, code);
    });
  }
}

// Q4_K and Q5_K.
template <class Q>
void encode(const Floats* values, BlockWriter<Q>& out) {
  constexpr bool kFifthBit = Q::kMaxCode > 15;
  const auto six_bits = [&](int g, int which, Words x) SHUNTER_LAMBDA {
    if (g < 4) return out.bits(4 * which + g, 0, x);
    out.bits(4 + g, 4 * which, x & 15);
    out.bits(4 * which + g - 4, 6, x >> 4);
  };
  const auto scales = [&](int g, Words scale, Words offset) SHUNTER_LAMBDA {
    six_bits(g, 0, scale);
    six_bits(g, 1, offset);
  };
  encode_runs(values, out, 63, scales, [&](int g, int i, Words code) SHUNTER_LAMBDA {
    out.bits((kFifthBit ? 44 : 12) + g / 2 * 32 + i, g % 2 * 4, code & 15);
    if (kFifthBit) out.bits(12 + i, g, code >> 4);
  });
}

void encode(const Floats* values, BlockWriter<Q6_K>& out) {
  const auto scales = [&](int r, Words scale, Words)
                          SHUNTER_LAMBDA { out.bits(192 + r, 0, scale & 255); };
  encode_runs(values, out, 127, scales, [&](int g, int i, Words code) SHUNTER_LAMBDA {
    out.bits(g / 4 * 64 + g % 2 * 32 + i, g % 4 / 2 * 4, code & 15);
    out.bits(128 + g / 4 * 32 + i, g % 4 * 2, code >> 4);
  });
}

template <class Q>
void write_block(const Floats* values, uint8_t* block, int row) {
  BlockWriter<Q> out{block, row};
  encode(values, out);
  out.finish();
}

// For the formats that `can_quantise_to` accepts.
auto block_writer(Format target) {
  switch (target) {
    case Format::Q4_K:
      return write_block<Q4_K>;
    case Format::Q5_K:
      return write_block<Q5_K>;
    case Format::Q6_K:
      return write_block<Q6_K>;
    case Format::Q5_0:
      return write_block<Q5_0>;
    default:
      return write_block<Q8_0>;
  }
}

template <Format kFormat>
BlockPeaks requantise(Panel panel, int columns, float factor, Format target, uint8_t* out,
                      size_t slice_stride) {
  const auto write = block_writer(target);
  const int count = layout_of(target).values;
  Floats least = splat(kInfinity);
  Ints greatest{};
  for (int done = 0; done < columns; done += count) {
    for (int row = 0; row < kPanelRows; row += kLanes) {
      Floats values[256];
      Ints peak{};
      WeightPanel<kFormat>{panel, count}.template walk<kLanes>(
          row, [&](ptrdiff_t k, auto at) SHUNTER_LAMBDA {
            values[k] = at(0) * factor;
            peak = max(peak, magnitude_bits(values[k]));
          });
      greatest = max(greatest, peak);
      least = peak == 0 ? least : min(Floats(peak), least);
      write(values, out + row / kSliceRows * slice_stride, row % kSliceRows);
    }
    panel.data += count / kGroupSize * Block<kFormat>::kBytes;
    out += layout_of(target).bytes() * kSliceRows;
  }
  return {fold(least, [](auto a, auto b) SHUNTER_LAMBDA { return min(a, b); }),
          largest_magnitude(greatest)};
}

}  // namespace
}  // namespace shunter
