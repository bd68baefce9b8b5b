// The thin vector layer: all that the kernels know about instruction sets.
//
// Arithmetic, shifts and comparisons come from the compiler's vector extensions. What is left for
// each target is below, and every version of a function returns the same bits.
//
// Everything in the kernels has internal linkage and none of it uses the standard library's
// templates: the linker must never pick one instruction set's copy of a function for another.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(SHUNTER_AVX512VNNI) || defined(SHUNTER_AVXVNNI) || defined(SHUNTER_AVX2)
#define SHUNTER_X86
#ifdef SHUNTER_EMULATED
#include "kernels/emulated.h"
#else
#include <immintrin.h>
#endif
#elif defined(SHUNTER_NEON) || defined(SHUNTER_I8MM)
#define SHUNTER_ARM
#include <arm_neon.h>
#endif

#define SHUNTER_INLINE inline __attribute__((always_inline))
#define SHUNTER_OUTLINE __attribute__((noinline))
#define SHUNTER_LAMBDA __attribute__((always_inline))
#define SHUNTER_ROLLED _Pragma("GCC unroll 1")
#if defined(SHUNTER_EMULATED) || defined(SHUNTER_PORTABLE)
#define SHUNTER_UNROLL  // Unrolled, these take minutes to compile, and they are slow either way.
#else
#define SHUNTER_UNROLL _Pragma("GCC unroll 32")
#endif

namespace shunter {
namespace {

#if defined(SHUNTER_AVX512VNNI)
constexpr int kLanes = 16;
#elif defined(SHUNTER_X86)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using WordPairs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using NarrowShorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using NarrowBytes = uint8_t __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T>
SHUNTER_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
SHUNTER_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
SHUNTER_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
SHUNTER_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

// Makes the compiler compute a value here and then forget what it knows about it, at no cost.
template <class Vector>
SHUNTER_INLINE void pin(Vector& x) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(x));
#elif defined(__x86_64__) && !defined(SHUNTER_EMULATED)
  asm volatile("" : "+v"(x));
#else
  asm volatile("" : "+m"(x));
#endif
}

template <class Vector>
SHUNTER_INLINE Vector pinned(Vector x) {
  pin(x);
  return x;
}

// Makes the compiler load again whatever it has loaded through this pointer.
template <class T>
SHUNTER_INLINE void forget(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// Hides a loop's counter. A loop of two turns is otherwise unrolled, whatever a pragma says.
SHUNTER_INLINE size_t opaque(size_t counter) {
  asm volatile("" : "+r"(counter));
  return counter;
}

constexpr int kLineBytes = 64;

template <int kBytes>
SHUNTER_INLINE void prefetch(const uint8_t* data) {
  SHUNTER_UNROLL for (int offset = 0; offset < kBytes; offset += kLineBytes) {
    __builtin_prefetch(data + offset);
  }
}

SHUNTER_INLINE Floats splat(float x) { return x - Floats{}; }
SHUNTER_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }
SHUNTER_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
SHUNTER_INLINE Floats to_floats(Words x) { return to_floats(Ints(x)); }

// Around 1.5 * 2^23 floats count in ones, so within ±2^22 of it, adding to the bits adds to the
// value.
constexpr float kPivot = 12582912;
constexpr int32_t kPivotBits = 0x4b400000;

// Ties go to even.
SHUNTER_INLINE Ints nearest(Floats x) { return Ints(Words(x + kPivot) - kPivotBits); }

SHUNTER_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// Combines lane i with lane i + n/2, then halves n, down to one.
template <class Vector, class Combine>
SHUNTER_INLINE auto fold(Vector x, Combine combine) {
#if defined(SHUNTER_AVX512VNNI)
  const auto eight = combine(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7),
                             __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15));
#elif defined(SHUNTER_X86)
  const auto eight = x;
#endif
#ifdef SHUNTER_X86
  auto four = combine(__builtin_shufflevector(eight, eight, 0, 1, 2, 3),
                      __builtin_shufflevector(eight, eight, 4, 5, 6, 7));
#else
  auto four = x;
#endif
  four = combine(four, __builtin_shufflevector(four, four, 2, 3, 2, 3));
  four = combine(four, __builtin_shufflevector(four, four, 1, 1, 1, 1));
  return +four[0];
}

// Magnitudes are in the order of their bits, where NaN comes last. As floats, it would be missed.
SHUNTER_INLINE Ints magnitude_bits(Floats x) { return Ints(abs(x)); }
SHUNTER_INLINE float largest_magnitude(Ints bits) {
  const int32_t largest = fold(bits, [](auto a, auto b) SHUNTER_LAMBDA { return max(a, b); });
  return load<float>(&largest);
}

template <int kCount, class Visit>
SHUNTER_INLINE void unrolled(Visit visit) {
  SHUNTER_UNROLL for (int i = 0; i < kCount; ++i) visit(i);
}

template <int kSize, int kLeast, class Visit>
SHUNTER_INLINE void strips_from(int first, int count, int strips, Visit visit) {
  for (; count - first > (kSize - 1) * strips; first += kSize, --strips)
    visit.template operator()<kSize>(first);
  if constexpr (kSize > kLeast) strips_from<kSize - 1, kLeast>(first, count, strips, visit);
}

// Covers `count` with the fewest strips of at most kMost, of nearly equal size, and calls
// visit.operator()<size>(first) for each. The caller knows that none will be below kLeast.
template <int kMost, int kLeast = 1, class Visit>
SHUNTER_INLINE void for_strips(int count, Visit visit) {
  strips_from<kMost, kLeast>(0, count, (count + kMost - 1) / kMost, visit);
}

// A register tile: a vector of sums for each of some tokens and some vectors of outputs.
template <class Vector, int kTokens, int kVectors>
struct Cells {
  Vector at[kTokens][kVectors];

  // Sets each to value(token, vector), in order. Left to itself, the compiler would finish one
  // cell's chain of dependent instructions before it began the next.
  template <class Value>
  SHUNTER_INLINE void set(Value value) {
    SHUNTER_UNROLL for (int t = 0; t < kTokens; ++t) {
      SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v) at[t][v] = pinned(value(t, v));
    }
  }

  template <class Element>
  SHUNTER_INLINE void store_to(Element* rows, size_t stride) const {
    SHUNTER_UNROLL for (int t = 0; t < kTokens; ++t) {
      SHUNTER_UNROLL for (int v = 0; v < kVectors; ++v)
          store(rows + t * stride + v * kLanes, at[t][v]);
    }
  }
};

// What a target provides:
//   fma(a, b, c)
//       a * b + c, rounded once
//   load_halves(from), store_halves(to, x)
//       between floats and IEEE halves; stored values must be in range
//   store_bytes(to, x), widen_bytes(from)
//       from lanes that fit a signed byte, and from signed bytes to pairs of 16 bits
//   shuffle_bytes(from, x)
//       for each byte b < 16 of x, byte b of the same 16 bytes of `from`, and zero for b >= 128
//   add_pair_products(sums, pair_column(a), b)
//       adds to each lane the products of the signed halves of a and b; b's lanes are all the same
//   add_dots<kMax, kWords>(sums, codes, x)
//       adds to each lane of cell (t, v) the sum of (code - kDotBias<kMax>) * x, over its bytes in
//       codes(v, i) for i < kWords and the bytes at x(t), which are bounded as in a Group
//   Unpacked, unpacked<kMax>(group, i)
//       the form in which add_dots best takes word i of a group's codes, if it is used many times
//   kDotTokens, kDotVectors
//       the largest cells that its registers hold
//   kLoneVectors
//       the vectors for a single token

#if defined(SHUNTER_X86)
#include "kernels/vector_x86.h"
#elif defined(SHUNTER_ARM)
#include "kernels/vector_neon.h"
#else
#include "kernels/vector_portable.h"
#endif

#ifndef SHUNTER_ARM
using Unpacked = Words;
template <int kMax>
SHUNTER_INLINE Unpacked unpacked(const Words* group, int i) {
  return group[i];
}
#endif

// Where dots are widened by multiplying, add_multiplied_dots scales them by small integers for
// free. Elsewhere floats multiply faster. Lanes that are not `kept` multiply by zero.
#ifdef SHUNTER_AVX2
constexpr bool kWideningMultiplies = true;
SHUNTER_INLINE Words as_multiplier(Ints n, Ints kept) {
  return shuffle_bytes(Words(n), Words(((lane_numbers() & 3) * 0x04040404 + 0x01000100) | ~kept));
}
#else
constexpr bool kWideningMultiplies = false;
SHUNTER_INLINE Floats as_multiplier(Ints n, Ints kept) { return to_floats(n & kept); }
template <int kMax, int kWords>
void add_multiplied_dots(auto&...) = delete;
#endif

// table[b] for each byte b < 16 of x.
SHUNTER_INLINE Words look_up(const uint8_t (&table)[16], Words x) {
  Words copies;
  SHUNTER_UNROLL for (int i = 0; i < kLanes; ++i) copies[i] = load<uint32_t>(table + i % 4 * 4);
  return shuffle_bytes(copies, x);
}

// Each lane's byte `index`, four times.
SHUNTER_INLINE Words repeat_byte(Words x, int index) {
  return shuffle_bytes(x, Words((lane_numbers() & 3) * 4 + index) * 0x01010101u);
}

// Each lane's byte `index`, alone.
SHUNTER_INLINE Words byte_at(Words x, int index) {
  return shuffle_bytes(x, Words((lane_numbers() & 3) * 4 + index) | 0x80808000);
}

// For each lane, one half of table[indices[4 * lane]]. Calls for both halves share their loads.
// Gather instructions are microcode on many processors, and slower than this.
SHUNTER_INLINE Words gather(const uint64_t* table, const uint8_t* indices, int half) {
  const auto at = [&](int lane) SHUNTER_LAMBDA { return table + indices[4 * lane]; };
#ifdef SHUNTER_X86
  const auto two = [&](int lane) SHUNTER_LAMBDA {
    const __m128i first = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(at(lane)));
    return _mm_loadh_pi(__m128(first), reinterpret_cast<const __m64*>(at(lane + 1)));
  };
  const auto eight = [&](int lane) SHUNTER_LAMBDA {
    const __m256 a = _mm256_set_m128(two(lane + 4), two(lane));
    const __m256 b = _mm256_set_m128(two(lane + 6), two(lane + 2));
    return half ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_shuffle_ps(a, b, 0x88);
  };
#endif
#if defined(SHUNTER_AVX512VNNI)
  return Words(__builtin_shufflevector(eight(0), eight(8), 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,
                                       13, 14, 15));
#elif defined(SHUNTER_X86)
  return Words(eight(0));
#else
  const Words a = Words(WordPairs{*at(0), *at(1)}), b = Words(WordPairs{*at(2), *at(3)});
  return half ? __builtin_shufflevector(a, b, 1, 3, 5, 7)
              : __builtin_shufflevector(a, b, 0, 2, 4, 6);
#endif
}

}  // namespace
}  // namespace shunter
