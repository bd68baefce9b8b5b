// Any processor. Included by vector.h, inside its namespace.
#pragma once

// Slow where the hardware lacks it, but anything else would round differently.
SHUNTER_INLINE Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

SHUNTER_INLINE Floats load_halves(const void* from) {
  const Words half = __builtin_convertvector(load<NarrowShorts>(from), Words);
  const Words magnitude = (half & 0x7fff) << 13;
  // The product moves the exponent's bias from 15 to 127, and normalises small values.
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (half >> 15) << 31);
}

SHUNTER_INLINE void store_halves(void* to, Floats x) {
  const Words bits = Words(abs(x));
  const Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = Words(nearest(abs(x) * 0x1p24f));
  const Words half = (abs(x) < 0x1p-14f ? subnormal : normal) | (Words(x) >> 31) << 15;
  store(to, __builtin_convertvector(half, NarrowShorts));
}

SHUNTER_INLINE void store_bytes(void* to, Ints x) {
  store(to, __builtin_convertvector(x, NarrowBytes));
}

SHUNTER_INLINE Words shuffle_bytes(Words from, Words x) {
  uint8_t table[sizeof from], bytes[sizeof x];
  store(table, from);
  store(bytes, x);
  SHUNTER_ROLLED for (uint8_t& byte : bytes) byte = byte < 128 ? table[byte] : 0;
  return load<Words>(bytes);
}

SHUNTER_INLINE Words widen_bytes(const void* from) {
  typedef int8_t Narrow __attribute__((vector_size(2 * kLanes)));
  return Words(__builtin_convertvector(load<Narrow>(from), Shorts));
}

SHUNTER_INLINE Words pair_column(Words x) { return x; }

SHUNTER_INLINE Words add_pair_products(Words sums, Words a, Words b) {
  return sums + Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16)) +
         Words((Ints(a) >> 16) * (Ints(b) >> 16));
}

template <int kMax>
constexpr int kDotBias = 0;

constexpr int kDotTokens = 1, kDotVectors = 1, kLoneVectors = 1;

template <int kMax, int kWords, int kTokens, int kVectors, class Codes, class X>
SHUNTER_INLINE void add_dots(Cells<Ints, kTokens, kVectors>& sums, Codes codes, X x) {
  // Even and odd bytes, each widened to 16 bits. A Group's bound keeps their sum within 16 bits.
  for (int i = 0; i < kWords; ++i) {
    sums.set([&](int t, int v) SHUNTER_LAMBDA {
      const Words word = codes(v, i), four = x(t)[i] + Words{};
      const Shorts even = Shorts(word & 0x00ff00ff) * (Shorts(four << 8) >> 8);
      const Shorts odd = Shorts(word >> 8 & 0x00ff00ff) * (Shorts(four) >> 8);
      const Words pairs = Words(even + odd);
      return sums.at[t][v] + (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
    });
  }
}
