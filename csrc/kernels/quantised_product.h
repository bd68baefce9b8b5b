// Products of quantised weights and 8-bit activations.
#pragma once

#include "kernels/codebook_formats.h"

namespace shunter {
namespace {

template <class Q>
SHUNTER_INLINE Unpacked unpack(typename Q::Source block, size_t group) {
  Unpacked out{};
  if constexpr (Q::kHasCodebook) {
    unpack_vectors<Q>(block, group, out);
  } else {
    SHUNTER_UNROLL for (int i = 0; i < kGroupSize / 4; ++i) out.codes[i] =
        Q::codes(block, group, i);
  }
  Q::scales(block, group, out);
  return out;
}

template <int kBytes>
SHUNTER_INLINE void prefetch(const uint8_t* data) {
  SHUNTER_UNROLL for (int offset = 0; offset < kBytes; offset += 64) {
    __builtin_prefetch(data + offset);
  }
}

// A group's integer products, one for each of the format's scales.
template <class Q>
struct Products {
  static constexpr int kWords = kGroupSize / 4 / Q::kScales;
  static constexpr int kZero = Q::kZero - kDotBias<Q::kMaxCode>;
  // Starting the sum at the group's pivot takes off the zero point and converts to float for free.
  // The scales of these formats are short enough for kPivot * scale to be exact.
  static constexpr bool kPivoted = kZero == 128;

  Ints parts[Q::kScales];

  SHUNTER_INLINE Products(const Unpacked& weights, const Group& x) {
    SHUNTER_UNROLL for (int h = 0; h < Q::kScales; ++h) {
      parts[h] = dot<Q::kMaxCode, kWords>(weights.codes + h * kWords, x.codes + h * kWords,
                                          Ints{} + (kPivoted ? x.pivot : 0));
    }
  }

  SHUNTER_INLINE void add_to(float* sums, const Unpacked& weights, const Group& x) const {
    Floats total{};
    SHUNTER_UNROLL for (int h = 0; h < Q::kScales; ++h) {
      const Floats scale = weights.scale[h], sum = splat(Q::kScales == 1 ? x.sum : x.half_sums[h]);
      if constexpr (kPivoted) {
        total = fma(Floats(parts[h]), scale, -kPivot * scale);
      } else {
        Floats product = to_floats(parts[h]);
        // Exact: all of these are integers below 2^24.
        if constexpr (kZero != 0) product = fma(sum, splat(-kZero), product);
        total = h == 0 ? product * scale : fma(product, scale, total);
        if constexpr (Q::kHasOffset) total = fma(sum, -weights.offset[h], total);
      }
    }
    store(sums, fma(total, splat(x.scale), load<Floats>(sums)));
  }
};

// Where both scales are small multiples of one step, the group's sum can stay an integer.
template <class Q>
  requires(Q::kHasMultiples)
struct Products<Q> {
  Ints total;

  SHUNTER_INLINE Products(const Unpacked& weights, const Group& x) {
    const Words zeros = Words(Shorts(weights.multiples) * int16_t(-Q::kZero));
    total = multiply_pairs(zeros, load<uint32_t>(x.short_sums) + Words{}) +
            scaled_dot<Q::kMaxCode>(weights.codes, x.codes, weights.multiples);
  }

  SHUNTER_INLINE void add_to(float* sums, const Unpacked& weights, const Group& x) const {
    store(sums, fma(to_floats(total) * weights.step, splat(x.scale), load<Floats>(sums)));
  }
};

// Unpacks group `g` of a block's rows from `row` on, and prefetches an even share of what follows
// in their slice. Slices lie in the order in which they are used, so running past the end of one
// fetches the start of the next.
template <class Q>
SHUNTER_INLINE Unpacked fetch(Panel block, size_t row, size_t g, size_t share) {
  using Source = typename Q::Source;
  constexpr int kShareBytes = Source::kBytes / Source::kGroups / (kSliceRows / kLanes);
  // A block is not read in order, so all of it must be fetched first. Going much further overtakes
  // the processor's own prefetcher, which can have more lines on their way than these requests can.
  constexpr int kLead = Source::kBytes + (Source::kGroups > 1 ? 256 : 448);
  const uint8_t* slice = slice_of(block, row);
  prefetch<kShareBytes>(slice + kLead + share * kShareBytes);
  return unpack<Q>({slice, row % kSliceRows, block.codebook}, g);
}

// Unrolled, the groups of a block share what they can. Those of a codebook format would then not
// fit the processor's cache of decoded instructions, which costs a quarter of their speed.
template <class Q, class Visit>
SHUNTER_INLINE void for_groups(Visit visit) {
  if constexpr (Q::kHasCodebook) {
    SHUNTER_ROLLED for (size_t g = 0; g < Q::Source::kGroups; ++g) visit(g);
  } else {
    SHUNTER_UNROLL for (size_t g = 0; g < Q::Source::kGroups; ++g) visit(g);
  }
}

// The unpacked weights stay in registers while the tokens stream past them, so unpacking is paid
// for once per tile.
template <class Q>
SHUNTER_INLINE void accumulate_groups(Panel panel, int columns, const Tile& tile,
                                      float (*sums)[kPanelRows]) {
  using Source = typename Q::Source;
  const Group* groups = tile.groups;
  const uint8_t* counts = tile.counts;
  for (int done = 0; done < columns; done += Source::kLayout.values, panel.data += Source::kBytes) {
    for_groups<Q>([&](size_t g) SHUNTER_LAMBDA {
      const int count = counts ? *counts++ : tile.count;
      SHUNTER_ROLLED for (size_t row = 0; row < kPanelRows; row += kLanes) {
        forget(groups);  // Or the first token's codes are broadcast once and spilled.
        const Unpacked weights =
            fetch<Q>(panel, row, g, (g * kSliceRows + row % kSliceRows) / kLanes);
        // Each token is scaled during the next one's products, which hides the wait for its own.
        Products<Q> pending(weights, groups[0]);
        const auto advance = [&](int token) SHUNTER_LAMBDA {
          const Products<Q> next(weights, groups[token]);
          pending.add_to(sums[token - 1] + row, weights, groups[token - 1]);
          pending = next;
        };
        if constexpr (Q::kHasCodebook) {  // Only their rolled groups leave room to unroll this.
          _Pragma("GCC unroll 2") for (int token = 1; token < count; ++token) advance(token);
        } else {
          for (int token = 1; token < count; ++token) advance(token);
        }
        pending.add_to(sums[count - 1] + row, weights, groups[count - 1]);
      }
      groups += tile.count;
    });
  }
}

// The same sums for one token, a whole block at a time: what its groups share is unpacked once.
template <class Q>
SHUNTER_INLINE void accumulate_blocks(Panel panel, int columns, const Group* groups, float* sums) {
  using Source = typename Q::Source;
  for (int done = 0; done < columns; done += Source::kLayout.values) {
    SHUNTER_ROLLED for (size_t turn = 0; turn < kPanelRows / kLanes; ++turn) {
      // The slices take turns, so that all of them stay on the move.
      const size_t pass = turn / kSlices, row = turn % kSlices * kSliceRows + pass * kLanes;
      Floats sum = load<Floats>(sums + row);
      for_groups<Q>([&](size_t g) SHUNTER_LAMBDA {
        const Unpacked weights = fetch<Q>(panel, row, g, pass * Source::kGroups + g);
        Products<Q>(weights, groups[g]).add_to(reinterpret_cast<float*>(&sum), weights, groups[g]);
      });
      store(sums + row, sum);
    }
    panel.data += Source::kBytes;
    groups += Source::kGroups;
  }
}

template <class Q>
void multiply_quantised(Panel panel, int columns, const Tile& tile, float* out, size_t stride) {
  alignas(64) float sums[kTileRows][kPanelRows];
  std::memset(sums, 0, tile.count * sizeof sums[0]);
  if (tile.count == 1) {
    accumulate_blocks<Q>(panel, columns, tile.groups, sums[0]);
  } else {
    accumulate_groups<Q>(panel, columns, tile, sums);
  }
  for (int token = 0; token < tile.count; ++token) {
    std::memcpy(out + token * stride, sums[token], sizeof sums[0]);
  }
}

template <class Q>
void decode_quantised_row(Panel panel, int columns, int row, float* out) {
  using Source = typename Q::Source;
  const int lane = row % kLanes;
  for (int group = 0; group < columns / kGroupSize; ++group) {
    const Source block{slice_of(panel, row) + group / Source::kGroups * Source::kBytes,
                       size_t(row - lane) % kSliceRows, panel.codebook};
    const Unpacked weights = unpack<Q>(block, group % Source::kGroups);
    for (int i = 0; i < kGroupSize; ++i) {
      const int code = weights.codes[i / 4][lane] >> (i % 4 * 8) & 255;
      const int h = i * Q::kScales / kGroupSize;
      *out++ = weights.scale[h][lane] * float(code - Q::kZero) - weights.offset[h][lane];
    }
  }
}

void quantise(const float* x, int groups, Group* out, size_t out_stride) {
  constexpr int kVectors = kGroupSize / kLanes;
  for (; groups--; x += kGroupSize, out += out_stride) {
    Floats values[kVectors], bounds{};
    SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) {
      values[v] = load<Floats>(x + v * kLanes);
      const Floats partners = Floats(WordPairs(values[v]) << 32 | WordPairs(values[v]) >> 32);
      bounds = max(bounds, max(abs(values[v]), abs(values[v] + partners)));
    }
    const float bound = fold(bounds, [](auto a, auto b) SHUNTER_LAMBDA { return max(a, b); });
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
    out->short_sums[0] = first;
    out->short_sums[1] = second;
    out->pivot = kPivotBits - 128 * (first + second);
  }
}

}  // namespace
}  // namespace shunter
