// NEON with the dot-product extension. Included by vector.h, inside its namespace.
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

// The instruction takes signed bytes on both sides.
template <int kMax>
constexpr int kDotBias = kMax > 127 ? 128 : 0;

constexpr int kDotTokens = 4, kDotVectors = 4, kLoneVectors = 4;

template <int kMax, int kWords, int kTokens, int kVectors, class Codes, class X>
SHUNTER_INLINE void add_dots(Cells<Ints, kTokens, kVectors>& sums, Codes codes, X x) {
  SHUNTER_UNROLL for (int first = 0; first < kWords; first += 4) {
    int8x16_t fours[kTokens];
    unrolled<kTokens>([&](int t) SHUNTER_LAMBDA { fours[t] = load<int8x16_t>(x(t) + first); });
    const auto add_word = [&]<int kLane>() SHUNTER_LAMBDA {
      int8x16_t column[kVectors];
      unrolled<kVectors>([&](int v) SHUNTER_LAMBDA {
        column[v] = int8x16_t(pinned(codes(v, first + kLane) ^ (kDotBias<kMax> * 0x01010101u)));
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
