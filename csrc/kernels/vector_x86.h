// AVX2, AVX-VNNI and AVX-512 VNNI. Included by vector.h, inside its namespace.
#pragma once

#ifdef SHUNTER_AVX512VNNI

SHUNTER_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// The unmasked forms of these intrinsics make GCC 12 warn about its own headers.
constexpr uint16_t kAllLanes = 0xffff;

SHUNTER_INLINE Floats load_halves(const void* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(from));
}

SHUNTER_INLINE void store_halves(void* to, Floats x) {
  store(to, _mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

SHUNTER_INLINE void store_bytes(void* to, Ints x) {
  store(to, __builtin_convertvector(x, NarrowBytes));
}

SHUNTER_INLINE Words shuffle_bytes(Words from, Words x) {
  return Words(_mm512_shuffle_epi8(__m512i(from), __m512i(x)));
}

SHUNTER_INLINE Ints add_products(Ints sums, Words codes, uint32_t x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x + Words{})));
}

#else

SHUNTER_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
SHUNTER_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

SHUNTER_INLINE void store_halves(void* to, Floats x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

SHUNTER_INLINE void store_bytes(void* to, Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

SHUNTER_INLINE Words shuffle_bytes(Words from, Words x) {
  return Words(_mm256_shuffle_epi8(__m256i(from), __m256i(x)));
}

#ifdef SHUNTER_AVXVNNI
SHUNTER_INLINE Ints add_products(Ints sums, Words codes, uint32_t x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(x + Words{})));
}
#else
SHUNTER_INLINE Shorts pair_products(Words codes, uint32_t x) {
  return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(x + Words{})));
}
#endif

#endif

template <int kMax>
constexpr int kDotBias = 0;

// Two chains of additions: with one, the products wait for it.
template <int kMax, int kWords>
SHUNTER_INLINE Ints dot(const Words* codes, const uint32_t* x, Ints start) {
#ifdef SHUNTER_AVX2
  // A pair of products is at most kMax * 128. As many as fit 16 bits are widened together.
  constexpr int kFit = 32767 / (kMax * 128);
  const auto widen = [](auto pairs) SHUNTER_LAMBDA {
    return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
  };
  const auto pairs = [&](int i) SHUNTER_LAMBDA { return pair_products(codes[i], x[i]); };
  if constexpr (kFit >= kWords) {
    Shorts sums[2] = {};
    SHUNTER_UNROLL for (int i = 0; i < kWords; ++i) pin(sums[i % 2] += pairs(i));
    return start + widen(sums[0] + sums[1]);
  } else {
    Ints sums[2] = {start};
    constexpr int kRun = kFit > 1 ? 2 : 1;
    SHUNTER_UNROLL for (int i = 0; i < kWords; i += kRun) {
      pin(sums[i / kRun % 2] += widen(kRun == 2 ? pairs(i) + pairs(i + 1) : pairs(i)));
    }
    return sums[0] + sums[1];
  }
#else
  Ints sums[2] = {start};
  SHUNTER_UNROLL for (int i = 0; i < kWords; ++i) {
    sums[i % 2] = add_products(sums[i % 2], codes[i], x[i]);
  }
  return sums[0] + sums[1];
#endif
}
