// One block of a few vectors of rows, as a product reads it: its scales, and its codes.
#pragma once

#include "kernels/codebook_formats.h"

namespace shunter {
namespace {

template <class Q>
SHUNTER_INLINE typename Q::Source source_of(Panel block, size_t row) {
  return {slice_of(block, row), row % kSliceRows, block.codebook};
}

SHUNTER_INLINE Floats as_multiplier(Floats scale, Ints) { return scale; }

// A weight is step * (scale * code + offset). Among integer scales, a zero point is an offset too.
template <class Q, int kVectors>
struct Scales {
  static constexpr bool kHasOffsets = Q::kHasMins || Q::kHasSteps;

  struct OfGroup {
    decltype(as_multiplier(Q::scale({}, 0, 0), Ints{})) scale[Q::kScales][kVectors];
    Floats offset[Q::kScales][kVectors];
  };
  OfGroup groups[Q::Source::kGroups];
  Floats steps[kVectors];

  SHUNTER_INLINE void read(typename Q::Source block, size_t v) {
    Floats factor = splat(Q::kHasMins ? -1 : -Q::kZero);
    Ints has_step = ~Ints{};
    if constexpr (Q::kHasSteps) steps[v] = Q::step(block);
    if constexpr (Q::kHasSteps && Q::kHasMins) {
      // Mins have a step of their own. Where the scales' is zero, the scales become zero instead.
      has_step = steps[v] != 0;
      steps[v] = has_step ? steps[v] : splat(1);
      factor = -Q::min_step(block) / steps[v];
    }
    unrolled<Q::Source::kGroups * Q::kScales>([&](int part) SHUNTER_LAMBDA {
      const int g = part / Q::kScales, h = part % Q::kScales;
      const auto scale = Q::scale(block, g, h);
      groups[g].scale[h][v] = as_multiplier(scale, has_step);
      if constexpr (Q::kHasMins) {
        groups[g].offset[h][v] = __builtin_convertvector(Q::min(block, g, h), Floats) * factor;
      } else if constexpr (kHasOffsets) {
        groups[g].offset[h][v] = __builtin_convertvector(scale, Floats) * factor;
      }
    });
  }
};

// Both kinds of codes have `for_groups(visit)`. For each group in order it calls `visit(codes)`,
// where codes(v, i) is word i of vector v. Its loops are rolled as far as they can be: code that
// overflows the processor's cache of decoded instructions loses a quarter of its speed or more.

// Codes that are unpacked in registers, each time that they are needed.
template <class Q, int kVectors>
struct PackedCodes {
  using Source = typename Q::Source;
  Panel block;
  size_t row;

  template <class Visit>
  SHUNTER_INLINE void for_groups(Visit visit) const {
    // Vectors that share a slice share one address.
    constexpr int kSliceVectors = kSliceRows / kLanes;
    const Source first = source_of<Q>(block, row);
    const auto source = [&](const uint8_t* data, int v) SHUNTER_LAMBDA {
      return Source{data + v / kSliceVectors * block.slice_stride,
                    kVectors >= kSliceVectors ? v % kSliceVectors * kLanes : first.row + v * kLanes,
                    block.codebook};
    };
    const uint8_t* data = first.data;
    if constexpr (Q::kHasCodebook) {
      SHUNTER_ROLLED for (size_t g = 0; g < Source::kGroups; ++g) {
        const uint8_t* indices[kVectors];
        unrolled<kVectors>([&](int v) SHUNTER_LAMBDA {
          indices[v] = Q::indices(source(data, v), g);
          forget(indices[v]);  // Or each index's address is worked out from the start.
        });
        visit([&](int v, int i)
                  SHUNTER_LAMBDA { return codebook_codes<Q>(source(data, v), g, indices[v], i); });
      }
    } else {
      SHUNTER_ROLLED for (int g = 0; g < Source::kGroups; g += Q::kPeriod) {
        unrolled<Q::kPeriod>([&](int phase) SHUNTER_LAMBDA {
          forget(data);  // Or words that several groups share are kept, and spilled.
          visit([&](int v, int i) SHUNTER_LAMBDA { return Q::codes(source(data, v), phase, i); });
        });
        data += Q::kPeriodWords * 4 * kSliceRows;
      }
    }
  }
};

// Codes that are unpacked into L1, once for all the tokens of a tile.
template <class Q, int kVectors>
struct UnpackedCodes {
  Unpacked words[Q::Source::kGroups][kVectors][kGroupWords];

  SHUNTER_INLINE void read(Panel block, size_t row, size_t v) {
    auto* to = words;
    PackedCodes<Q, 1>{block, row}.for_groups([&](auto codes) SHUNTER_LAMBDA {
      // The stores come last, as the compiler must assume that each changes the block.
      Words group[kGroupWords];
      unrolled<kGroupWords>([&](int i) SHUNTER_LAMBDA { group[i] = codes(0, i); });
      unrolled<kGroupWords>([&](int i)
                                SHUNTER_LAMBDA { (*to)[v][i] = unpacked<Q::kMaxCode>(group, i); });
      ++to;
    });
  }

  template <class Visit>
  SHUNTER_INLINE void for_groups(Visit visit) const {
    const auto* group = words;
    SHUNTER_ROLLED for (int g = 0; g < Q::Source::kGroups; ++g, ++group) {
      forget(group);
      visit([&](int v, int i) SHUNTER_LAMBDA { return (*group)[v][i]; });
    }
  }
};

template <class Q>
void decode_quantised_row(Panel panel, int columns, int row, float* out) {
  const int lane = row % kLanes;
  for (int done = 0; done < columns; done += Q::Source::kLayout.values) {
    const auto block = source_of<Q>(panel, row - lane);
    Words codes[Q::Source::kGroups][kGroupWords];
    int g = 0;
    PackedCodes<Q, 1>{panel, size_t(row - lane)}.for_groups([&](auto words) SHUNTER_LAMBDA {
      unrolled<kGroupWords>([&](int i) SHUNTER_LAMBDA { codes[g][i] = words(0, i); });
      ++g;
    });
    SHUNTER_ROLLED for (g = 0; g < Q::Source::kGroups; ++g) {
      SHUNTER_ROLLED for (int h = 0; h < Q::kScales; ++h) {
        float scale = Q::scale(block, g, h)[lane], least = 0;
        if constexpr (Q::kHasMins) least = Q::min(block, g, h)[lane];
        if constexpr (Q::kHasSteps) scale *= Q::step(block)[lane];
        if constexpr (Q::kHasSteps && Q::kHasMins) least *= Q::min_step(block)[lane];
        for (int i = h * kGroupSize / Q::kScales; i < (h + 1) * kGroupSize / Q::kScales; ++i) {
          const int code = codes[g][i / 4][lane] >> (i % 4 * 8) & 255;
          *out++ = scale * float(code - Q::kZero) - least;
        }
      }
    }
    panel.data += Q::Source::kBytes;
  }
}

}  // namespace
}  // namespace shunter
