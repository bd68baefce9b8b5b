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

// The instruction takes signed bytes on both sides.
template <int kMax>
constexpr int kDotBias = kMax > 127 ? 128 : 0;

template <int kMax, int kWords>
SHUNTER_INLINE Ints dot(const Words* codes, const uint32_t* x, Ints start) {
  const auto code = [&](int i) SHUNTER_LAMBDA {
    return int8x16_t(codes[i] ^ (kDotBias<kMax> * 0x01010101u));
  };
  int32x4_t sums = start;
  SHUNTER_UNROLL for (int i = 0; i < kWords; i += 4) {
    const auto four = load<int8x16_t>(x + i);
    sums = vdotq_laneq_s32(sums, code(i), four, 0);
    sums = vdotq_laneq_s32(sums, code(i + 1), four, 1);
    sums = vdotq_laneq_s32(sums, code(i + 2), four, 2);
    sums = vdotq_laneq_s32(sums, code(i + 3), four, 3);
  }
  return sums;
}
