// Products of quantised weights and 8-bit activations.
#pragma once

#include "kernels/unpacking.h"

namespace shunter {
namespace {

using PanelSums = float[kPanelRows];

// Each cell's sum over one group of the token's codes times the weights, in units of any step.
template <class Q, int kTokens, int kVectors, class OfGroup, class Codes>
SHUNTER_INLINE Cells<Floats, kTokens, kVectors> scaled_dots(const OfGroup& scales, Codes codes,
                                                            const Group* x) {
  constexpr int kWords = kGroupWords / Q::kScales;
  constexpr int kZero = Q::kZero - kDotBias<Q::kMaxCode>;
  const auto sum = [&](int t, int h) SHUNTER_LAMBDA {
    return splat(Q::kScales == 1 ? x[t].sum : x[t].half_sums[h]);
  };
  Cells<Floats, kTokens, kVectors> totals{};
  Cells<Ints, kTokens, kVectors> dots{};
  unrolled<Q::kScales>([&](int h) SHUNTER_LAMBDA {
    const auto weights = [&](int v, int i) SHUNTER_LAMBDA { return codes(v, h * kWords + i); };
    const auto tokens = [&](int t) SHUNTER_LAMBDA { return x[t].codes + h * kWords; };
    const auto scale = [&](int v) SHUNTER_LAMBDA { return scales.scale[h][v]; };
    const auto dot = [&](int t, int v) SHUNTER_LAMBDA { return to_floats(dots.at[t][v]); };
    if constexpr (Q::kHasSteps && kWideningMultiplies) {
      // The total is below 2^24, so the floats of the last branch give the same.
      add_multiplied_dots<Q::kMaxCode, kWords>(dots, weights, tokens, scale);
      if (h == Q::kScales - 1) totals.set(dot);
    } else if constexpr (kZero == 128) {
      // Starting at the group's pivot takes off the zero point and converts to float for free. The
      // scales of these formats are short enough for kPivot * scale to be exact.
      dots.set([&](int t, int) SHUNTER_LAMBDA { return x[t].pivot + Ints{}; });
      add_dots<Q::kMaxCode, kWords>(dots, weights, tokens);
      totals.set([&](int t, int v) SHUNTER_LAMBDA {
        return fma(Floats(dots.at[t][v]), scale(v), -kPivot * scale(v));
      });
    } else {
      dots = {};
      add_dots<Q::kMaxCode, kWords>(dots, weights, tokens);
      Cells<Floats, kTokens, kVectors> part;
      part.set(dot);
      if constexpr (kZero != 0 && !Q::kHasSteps) {
        part.set([&](int t, int v)
                     SHUNTER_LAMBDA { return fma(sum(t, h), splat(-kZero), part.at[t][v]); });
      }
      totals.set([&](int t, int v) SHUNTER_LAMBDA {
        return h == 0 ? part.at[t][v] * scale(v) : fma(part.at[t][v], scale(v), totals.at[t][v]);
      });
    }
  });
  unrolled<Scales<Q, kVectors>::kHasOffsets ? Q::kScales : 0>([&](int h) SHUNTER_LAMBDA {
    totals.set([&](int t, int v)
                   SHUNTER_LAMBDA { return fma(scales.offset[h][v], sum(t, h), totals.at[t][v]); });
  });
  return totals;
}

// Prefetches as many bytes as kVectors vectors of rows have in a block: a share for each group, and
// the rest while the scales are read. Lines are asked for in order and evenly among the arithmetic,
// which keeps memory a tenth busier than bursts do.
template <class Source, int kVectors>
struct Prefetcher {
  static constexpr int kStreams = ceil_div(kVectors * kLanes, kSliceRows);  // One for each slice.
  static constexpr int kStreamVectors = kVectors / kStreams;
  static constexpr int kBytes = Source::kLayout.bytes() * kLanes * kStreamVectors;
  static constexpr int kLines = kBytes / Source::kGroups / kLineBytes;  // For each group.
  static constexpr int kRest = kBytes - kLines * kLineBytes * Source::kGroups;

  Panel ahead;

  SHUNTER_INLINE void with_scales(size_t v) const {
    constexpr int kShare = kRest / kStreamVectors;
    prefetch<kShare>(slice_of(ahead, v * kLanes) + v % kStreamVectors * kShare);
  }
  SHUNTER_INLINE void with_codes(int v, int i) const {
    static_assert(kLines <= kGroupWords);
    const int line = ceil_div(i * kLines, kGroupWords);
    if (v % kStreamVectors == 0 && line < ceil_div((i + 1) * kLines, kGroupWords))
      __builtin_prefetch(slice_of(ahead, v * kLanes) + kRest + line * kLineBytes);
  }
  SHUNTER_INLINE void next_group() { ahead.data += kLines * kLineBytes; }
};

// Adds a block's products to `sums`, which begin at the cells' first row.
template <class Q, int kTokens, int kVectors, class Codes>
SHUNTER_INLINE void add_block(const Scales<Q, kVectors>& scales, const Codes& codes, const Group* x,
                              size_t stride, Prefetcher<typename Q::Source, kVectors> prefetcher,
                              float* sums) {
  using Source = typename Q::Source;
  constexpr int kRows = kVectors * kLanes;
  Cells<Floats, kTokens, kVectors> cells;

  // A format with steps sums a block apart, in units of them.
  constexpr int kPartStride = Q::kHasSteps ? kRows : kPanelRows;
  alignas(64) float in_steps[kTokens * kRows];
  float* parts = Q::kHasSteps ? in_steps : sums;
  const auto part = [&](int t, int v) SHUNTER_LAMBDA {
    return load<Floats>(parts + t * kPartStride + v * kLanes);
  };
  if constexpr (Q::kHasSteps) {
    cells.set([](int, int) SHUNTER_LAMBDA { return Floats{}; });
    cells.store_to(parts, kPartStride);
  }

  const auto* group = scales.groups;
  codes.for_groups([&](auto words) SHUNTER_LAMBDA {
    forget(x), forget(prefetcher.ahead.data);
    if constexpr (Source::kGroups > 1) forget(group);
    // Many cells leave no registers for their parts.
    if constexpr (Q::kHasSteps && kTokens * kVectors > 4) forget(parts);
    const auto fetching = [&](int v, int i) SHUNTER_LAMBDA {
      prefetcher.with_codes(v, i);
      return words(v, i);
    };
    cells = scaled_dots<Q, kTokens, kVectors>(*group, fetching, x);
    cells.set([&](int t, int v)
                  SHUNTER_LAMBDA { return fma(cells.at[t][v], splat(x[t].scale), part(t, v)); });
    cells.store_to(parts, kPartStride);
    ++group, x += stride, prefetcher.next_group();
  });

  if constexpr (Q::kHasSteps) {
    cells.set([&](int t, int v) SHUNTER_LAMBDA {
      return fma(cells.at[t][v], scales.steps[v], load<Floats>(sums + t * kPanelRows + v * kLanes));
    });
    cells.store_to(sums, kPanelRows);
  }
}

// Calls visit(block, row, groups, prefetcher) for each block of each kVectors vectors of a panel's
// rows.
template <class Q, int kVectors, class Visit>
SHUNTER_INLINE void for_blocks(Panel panel, int columns, const Group* groups, size_t stride,
                               Visit visit) {
  using Source = typename Q::Source;
  constexpr size_t kRows = kVectors * kLanes;
  // Not every block is read in order, so all of it is fetched first. Going much further overtakes
  // the processor's own prefetcher, which can have more lines on their way than these requests can.
  // Slices lie in the order in which they are used, so past the end of one, the next begins.
  constexpr int kLead = Source::kBytes + (Source::kGroups > 1 ? 256 : 448);
  for (int done = 0; done < columns; done += Source::kLayout.values) {
    for (size_t turn = 0; turn < kPanelRows / kRows; turn = opaque(turn + 1)) {
      // The slices take turns, so that all of them stay on the move.
      const size_t before = kRows < kSliceRows ? turn / kSlices * kRows : 0;
      const size_t row = turn % kSlices * kSliceRows + before;
      const Panel ahead{slice_of(panel, row) + kLead + before * Source::kLayout.bytes(),
                        panel.slice_stride};
      visit(panel, row, groups, Prefetcher<Source, kVectors>{ahead});
    }
    panel.data += Source::kBytes;
    groups += Source::kGroups * stride;
  }
}

// For tokens that fill one set of cells, unpacking in registers is cheaper than a trip through L1.
template <class Q, int kTokens>
SHUNTER_OUTLINE void accumulate_packed(Panel panel, int columns, const Group* groups,
                                       PanelSums* sums) {
  // A lone token shares its loads among more rows, unless unpacking them needs the registers.
  constexpr int kAlone = Q::kPeriod <= 2 ? kLoneVectors : ceil_div(kDotVectors, 2);
  constexpr int kVectors = kTokens == 1 ? kAlone : kDotVectors;
  const auto add = [&](Panel block, size_t row, const Group* x, auto prefetcher) SHUNTER_LAMBDA {
    Scales<Q, kVectors> scales;
    unrolled<kVectors>([&](int v) SHUNTER_LAMBDA {
      prefetcher.with_scales(v);
      scales.read(source_of<Q>(block, row + v * kLanes), v);
    });
    add_block<Q, kTokens>(scales, PackedCodes<Q, kVectors>{block, row}, x, kTokens, prefetcher,
                          sums[0] + row);
  };
  for_blocks<Q, kVectors>(panel, columns, groups, kTokens, add);
}

// For kFewest tokens or more.
template <class Q, int kFewest>
SHUNTER_OUTLINE void accumulate_unpacked(Panel panel, int columns, const Tile& tile,
                                         PanelSums* sums) {
  // Widening each product of 8-bit codes takes more registers.
  constexpr int kMost = kWideningMultiplies && Q::kMaxCode > 127 ? kDotTokens - 1 : kDotTokens;
  constexpr int kLeast = kFewest < kMost ? kFewest : ceil_div(kMost, 2);
  const int stride = tile.count;
  const uint8_t* counts = Q::Source::kGroups == 1 ? tile.counts : nullptr;
  const auto add = [&](Panel block, size_t row, const Group* x, auto prefetcher) SHUNTER_LAMBDA {
    Scales<Q, kDotVectors> scales;
    UnpackedCodes<Q, kDotVectors> codes;
    const auto read = [&](size_t v) SHUNTER_LAMBDA {
      prefetcher.with_scales(v);
      scales.read(source_of<Q>(block, row + v * kLanes), v);
      codes.read(block, row + v * kLanes, v);
    };
    if constexpr (Q::Source::kGroups == 1) {
      unrolled<kDotVectors>(read);
    } else {
      for (size_t v = 0; v < kDotVectors; v = opaque(v + 1)) read(v);
    }
    const int count = counts ? counts[(block.data - panel.data) / Q::Source::kBytes] : stride;
    for_strips<kMost, kLeast>(count, [&]<int kTokens>(size_t first) SHUNTER_LAMBDA {
      float* strip = sums[first] + row;
      forget(strip);
      add_block<Q, kTokens>(scales, codes, x + first, stride, prefetcher, strip);
    });
  };
  for_blocks<Q, kDotVectors>(panel, columns, tile.groups, stride, add);
}

template <class Q, int kTokens = 1>
SHUNTER_INLINE void accumulate(Panel panel, int columns, const Tile& tile, PanelSums* sums) {
  // With a longer period, the code for several tokens would be too long.
  constexpr int kMostPacked = Q::kPeriod <= 2 ? kDotTokens : 1;
  if constexpr (kTokens > kMostPacked) {
    accumulate_unpacked<Q, kTokens>(panel, columns, tile, sums);
  } else if (tile.count == kTokens) {
    accumulate_packed<Q, kTokens>(panel, columns, tile.groups, sums);
  } else {
    accumulate<Q, kTokens + 1>(panel, columns, tile, sums);
  }
}

template <class Q>
void multiply_quantised(Panel panel, int columns, const Tile& tile, float* out, size_t stride) {
  alignas(64) PanelSums sums[kTileRows];
  std::memset(sums, 0, tile.count * sizeof sums[0]);
  accumulate<Q>(panel, columns, tile, sums);
  for (int token = 0; token < tile.count; ++token) {
    std::memcpy(out + token * stride, sums[token], sizeof sums[0]);
  }
}

void quantise(const float* x, int groups, Group* out, size_t out_stride) {
  constexpr int kVectors = kGroupSize / kLanes;
  for (; groups--; x += kGroupSize, out += out_stride) {
    Floats values[kVectors];
    Ints bounds{};
    SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) {
      values[v] = load<Floats>(x + v * kLanes);
      const Floats partners = Floats(WordPairs(values[v]) << 32 | WordPairs(values[v]) >> 32);
      bounds = max(bounds, max(magnitude_bits(values[v]), magnitude_bits(values[v] + partners)));
    }
    const float bound = largest_magnitude(bounds);  // The scale passes a NaN on.
    const float inverse = bound > 1e-30f ? 127 / bound : 0;
    Words halves[2] = {};
    SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints codes = nearest(values[v] * inverse);
      store_bytes(out->codes + v * kLanes / 4, codes);
      halves[2 * v / kVectors] += Words(codes);
    }
    // Both sums fit 16 bits, so they can be folded together.
    const uint32_t both =
        fold(halves[0] + (halves[1] << 16), [](auto a, auto b) SHUNTER_LAMBDA { return a + b; });
    const int first = int16_t(both), second = int16_t((both - first) >> 16);
    out->scale = bound / 127;
    out->sum = float(first + second);
    out->half_sums[0] = float(first);
    out->half_sums[1] = float(second);
    out->pivot = kPivotBits - 128 * (first + second);
  }
}

}  // namespace
}  // namespace shunter
