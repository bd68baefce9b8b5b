// NEON with the dot-product extension, and with i8mm too. Included by vector.h, inside its
// namespace.
#pragma once

SHUNTER_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
SHUNTER_INLINE Floats load_halves(const void* from) {
  return vcvt_f32_f16(load<float16x4_t>(from));
}
SHUNTER_INLINE void store_halves(void* to, Floats x) { store(to, vcvt_f16_f32(x)); }

SHUNTER_INLINE void store_bytes(void* to, Ints x) {
  store(to, __builtin_convertvector(x, NarrowBytes));
}

SHUNTER_INLINE Words shuffle_bytes(Words from, Words x) {
  return Words(vqtbl1q_u8(uint8x16_t(from), uint8x16_t(x)));
}

SHUNTER_INLINE Words widen_bytes(const void* from) { return Words(vmovl_s8(load<int8x8_t>(from))); }

// The pairs' first halves, and then their second ones.
SHUNTER_INLINE Words pair_column(Words x) {
  return Words(__builtin_shufflevector(Shorts(x), Shorts(x), 0, 2, 4, 6, 1, 3, 5, 7));
}

SHUNTER_INLINE Words add_pair_products(Words sums, Words a, Words b) {
  const int32x4_t first =
      vmlal_laneq_s16(int32x4_t(sums), vget_low_s16(int16x8_t(a)), int16x8_t(b), 0);
  return Words(vmlal_high_laneq_s16(first, int16x8_t(a), int16x8_t(b), 1));
}

// The instructions take signed bytes on both sides.
template <int kMax>
constexpr int kDotBias = kMax > 127 ? 128 : 0;

// Sixteen cells and their operands take 24 registers. In llvm-mca no larger tile is faster overall.
constexpr int kDotTokens = 4, kDotVectors = 4, kLoneVectors = 4;

// Without their bias. For i8mm, each two words become eight codes of rows 0 and 1, then of 2 and 3.
using Unpacked = int8x16_t;

template <int kMax>
SHUNTER_INLINE int8x16_t unbiased(Words codes) {
  return int8x16_t(codes ^ (kDotBias<kMax> * 0x01010101u));
}

template <int kMax>
SHUNTER_INLINE int8x16_t unbiased(Unpacked codes) {
  return codes;
}

template <int kMax>
SHUNTER_INLINE Unpacked unpacked(const Words* group, int i) {
#ifdef SHUNTER_I8MM
  return unbiased<kMax>(
      Words(i % 2 ? vzip2q_u32(group[i - 1], group[i]) : vzip1q_u32(group[i], group[i + 1])));
#else
  return unbiased<kMax>(group[i]);
#endif
}

#ifdef SHUNTER_I8MM
// One instruction multiplies two tokens by two rows, which is twice the work of a dot product.
// Codes that are used once would lose that gain in being rearranged.
template <int kWords, int kTokens, int kVectors, class Codes, class X>
SHUNTER_INLINE void add_squares(Cells<Ints, kTokens, kVectors>& sums, Codes codes, X x) {
  constexpr int kPairs = (kTokens + 1) / 2;          // An odd token is its own partner.
  Cells<int32x4_t, 2 * kPairs, kVectors> squares{};  // For each pair, rows 0 and 1, then 2 and 3.
  SHUNTER_UNROLL for (int first = 0; first < kWords; first += 2) {
    int8x16_t pairs[kPairs];
    unrolled<kPairs>([&](int p) SHUNTER_LAMBDA {
      pairs[p] = pinned(vcombine_s8(load<int8x8_t>(x(2 * p) + first),
                                    load<int8x8_t>(x(min(2 * p + 1, kTokens - 1)) + first)));
    });
    unrolled<2 * kVectors>([&](int n) SHUNTER_LAMBDA {
      const int8x16_t rows = pinned(codes(n / 2, first + n % 2));
      unrolled<kPairs>([&](int p) SHUNTER_LAMBDA {
        int32x4_t& square = squares.at[2 * p + n % 2][n / 2];
        square = pinned(vmmlaq_s32(square, pairs[p], rows));
      });
    });
  }
  sums.set([&](int t, int v) SHUNTER_LAMBDA {
    const auto low = int64x2_t(squares.at[t / 2 * 2][v]),
               high = int64x2_t(squares.at[t / 2 * 2 + 1][v]);
    return sums.at[t][v] + Ints(t % 2 ? vzip2q_s64(low, high) : vzip1q_s64(low, high));
  });
}
#endif

template <int kMax, int kWords, int kTokens, int kVectors, class Codes, class X>
SHUNTER_INLINE void add_dots(Cells<Ints, kTokens, kVectors>& sums, Codes codes, X x) {
#ifdef SHUNTER_I8MM
  if constexpr (__is_same(decltype(codes(0, 0)), Unpacked))
    return add_squares<kWords>(sums, codes, x);
#endif
  SHUNTER_UNROLL for (int first = 0; first < kWords; first += 4) {
    int8x16_t fours[kTokens];
    unrolled<kTokens>([&](int t) SHUNTER_LAMBDA { fours[t] = load<int8x16_t>(x(t) + first); });
    const auto add_word = [&]<int kLane>() SHUNTER_LAMBDA {
      int8x16_t column[kVectors];
      unrolled<kVectors>([&](int v) SHUNTER_LAMBDA {
        column[v] = pinned(unbiased<kMax>(codes(v, first + kLane)));
      });
      sums.set([&](int t, int v) SHUNTER_LAMBDA {
        return Ints(vdotq_laneq_s32(sums.at[t][v], column[v], fours[t], kLane));
      });
    };
    add_word.template operator()<0>();
    add_word.template operator()<1>();
    add_word.template operator()<2>();
    add_word.template operator()<3>();
  }
}
