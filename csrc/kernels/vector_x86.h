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

SHUNTER_INLINE Words widen_bytes(const void* from) {
  return Words(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

SHUNTER_INLINE Words add_pair_products(Words sums, Words a, Words b) {
  return Words(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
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

SHUNTER_INLINE Words widen_bytes(const void* from) {
  return Words(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

#ifdef SHUNTER_AVXVNNI
SHUNTER_INLINE Words add_pair_products(Words sums, Words a, Words b) {
  return Words(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}

SHUNTER_INLINE Ints add_products(Ints sums, Words codes, uint32_t x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(x + Words{})));
}
#else
SHUNTER_INLINE Words add_pair_products(Words sums, Words a, Words b) {
  return sums + Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

SHUNTER_INLINE Shorts pair_products(Words codes, uint32_t x) {
  return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(x + Words{})));
}
#endif

#endif

SHUNTER_INLINE Words pair_column(Words x) { return x; }

template <int kMax>
constexpr int kDotBias = 0;

// Ten cells leave AVX2 room for its operands. They also keep VNNI busy, whose instruction takes up
// to five cycles and can start twice in each.
constexpr int kDotTokens = 5, kDotVectors = 2, kLoneVectors = 32 / kLanes;

#ifdef SHUNTER_AVX2

// Products are summed in 16 bits for as long as they fit, and then widened by multiplying them by
// both halves of factors(v).
template <int kMax, int kWords, int kTokens, int kVectors, class Codes, class X, class Factors>
SHUNTER_INLINE void add_multiplied_dots(Cells<Ints, kTokens, kVectors>& sums, Codes codes, X x,
                                        Factors factors) {
  constexpr int kFit = 32767 / (kMax * 128);  // A pair of products is at most kMax * 128.
  constexpr int kRun = kFit >= kWords ? kWords : kFit > 1 ? 2 : 1;
  const auto widened = [&](int t, int v, Shorts pairs) SHUNTER_LAMBDA {
    return sums.at[t][v] + Ints(_mm256_madd_epi16(__m256i(pairs), __m256i(factors(v))));
  };
  if constexpr (kRun == kWords) {
    Cells<Shorts, kTokens, kVectors> pairs{};
    unrolled<kWords>([&](int i) SHUNTER_LAMBDA {
      Words column[kVectors];
      unrolled<kVectors>([&](int v) SHUNTER_LAMBDA { column[v] = pinned(codes(v, i)); });
      pairs.set([&](int t, int v)
                    SHUNTER_LAMBDA { return pairs.at[t][v] + pair_products(column[v], x(t)[i]); });
    });
    sums.set([&](int t, int v) SHUNTER_LAMBDA { return widened(t, v, pairs.at[t][v]); });
  } else {
    // No registers are left for a second set of cells.
    SHUNTER_UNROLL for (int first = 0; first < kWords; first += kRun) {
      Cells<Words, kRun, kVectors> columns;
      columns.set([&](int i, int v) SHUNTER_LAMBDA { return codes(v, first + i); });
      sums.set([&](int t, int v) SHUNTER_LAMBDA {
        Shorts pairs{};
        unrolled<kRun>([&](int i) SHUNTER_LAMBDA {
          pairs += pair_products(columns.at[i][v], x(t)[first + i]);
        });
        return widened(t, v, pairs);
      });
    }
  }
}

template <int kMax, int kWords, int kTokens, int kVectors, class Codes, class X>
SHUNTER_INLINE void add_dots(Cells<Ints, kTokens, kVectors>& sums, Codes codes, X x) {
  add_multiplied_dots<kMax, kWords>(sums, codes, x,
                                    [](int) SHUNTER_LAMBDA { return 0x10001 + Words{}; });
}

#else

template <int kMax, int kWords, int kTokens, int kVectors, class Codes, class X>
SHUNTER_INLINE void add_dots(Cells<Ints, kTokens, kVectors>& sums, Codes codes, X x) {
  unrolled<kWords>([&](int i) SHUNTER_LAMBDA {
    Words column[kVectors];
    unrolled<kVectors>([&](int v) SHUNTER_LAMBDA { column[v] = pinned(codes(v, i)); });
    sums.set([&](int t, int v)
                 SHUNTER_LAMBDA { return add_products(sums.at[t][v], column[v], x(t)[i]); });
  });
}

#endif
