// A packed form of 5- and 6-bit codes that has the file's size, and half its cost to unpack.
//
// A file keeps a code's nibble and its high bits apart, and joining them takes over four operations
// for each word of codes. Here most words of a group's codes lie whole in the low bits of its
// stored words, and the others are folded into the spare bits. Each of those is the XOR of a few
// stored words, shifted down. The shifts bring other codes' bits along, which the spare bits were
// chosen to cancel, so one mask is enough.
//
// `Vector` has a word of each of some rows. See kernels/vector.h for why the linkage is internal.
#pragma once

#include "layout.h"

namespace shunter {
namespace {

constexpr int kGroupWords = kGroupSize / 4;

struct Fold {
  int word, shift;
  uint8_t gives = 0;  // The bits of the code for which this word has spare ones.
};

// How one word of a group's codes is stored. One that lies whole has a single unshifted term.
struct Folds {
  Fold terms[3];

  constexpr bool whole() const { return terms[0].shift == 0; }
};

constexpr Folds kFiveBitFolds[kGroupWords] = {{{{0, 0, 31}}}, {{{1, 0, 31}}},
                                              {{{3, 0, 31}}}, {{{0, 5, 7}, {3, 2, 24}}},
                                              {{{4, 0, 31}}}, {{{1, 5, 7}, {4, 2, 24}}},
                                              {{{2, 0, 31}}}, {{{2, 5, 7}, {3, 4, 8}, {4, 3, 16}}}};

constexpr Folds kSixBitFolds[kGroupWords] = {
    {{{0, 0, 63}}}, {{{1, 0, 63}}}, {{{2, 0, 63}}}, {{{0, 6, 3}, {1, 4, 12}, {2, 2, 48}}},
    {{{3, 0, 63}}}, {{{4, 0, 63}}}, {{{5, 0, 63}}}, {{{3, 6, 3}, {4, 4, 12}, {5, 2, 48}}}};

constexpr uint32_t in_each_byte(uint32_t bits) { return bits * 0x01010101u; }

// Word i of a group's codes. `stored(k)` is the k-th of the group's kBits words.
template <int kBits, class Stored>
inline __attribute__((always_inline)) auto unfold(Stored stored, int i) {
  const auto [first, second, third] = (kBits == 5 ? kFiveBitFolds : kSixBitFolds)[i].terms;
  auto codes = stored(first.word) >> first.shift;
  if (second.gives) codes ^= stored(second.word) >> second.shift;
  if (third.gives) codes ^= stored(third.word) >> third.shift;
  return codes & in_each_byte((1 << kBits) - 1);
}

// Stores a group's codes in kBits words. A term brings along only bits that are set before it.
template <int kBits, class Vector, class Codes>
inline __attribute__((always_inline)) void fold_group(Codes codes, Vector* out) {
  Vector stored[kBits] = {};
  _Pragma("GCC unroll 8") for (int i = 0; i < kGroupWords; ++i) {
    const Folds& folds = (kBits == 5 ? kFiveBitFolds : kSixBitFolds)[i];
    if (folds.whole()) {
      stored[folds.terms[0].word] = codes(i);
      continue;
    }
    const Vector missing = codes(i) ^ unfold<kBits>([&](int k) { return stored[k]; }, i);
    _Pragma("GCC unroll 3") for (const auto& [word, shift, gives] : folds.terms) {
      stored[word] |= (missing & in_each_byte(gives)) << shift;
    }
  }
  _Pragma("GCC unroll 6") for (int k = 0; k < kBits; ++k) out[k] = stored[k];
}

// From every byte, `count` bits from bit `from`, moved to bit `to`.
template <class Vector>
inline __attribute__((always_inline)) Vector byte_bits(Vector x, int from, int count, int to = 0) {
  const Vector moved = from >= to ? x >> (from - to) : x << (to - from);
  return moved & in_each_byte(((1u << count) - 1) << to);
}

constexpr bool is_folded(Format format) {
  using enum Format;
  return format == Q5_0 || format == Q5_1 || format == Q5_K || format == Q6_K;
}

// Turns a block's words from the file's order into any scales, and then each group's codes.
template <Format kFormat, class Vector>
inline __attribute__((always_inline)) void fold_block(const Vector* file, Vector* out) {
  if constexpr (kFormat == Format::Q6_K) {
    // 32 words of nibbles, 16 of top bit pairs, 4 of scales.
    for (int i = 0; i < 4; ++i) out[i] = file[48 + i];
    _Pragma("GCC unroll 8") for (int g = 0; g < 8; ++g) {
      const auto codes = [&](int i) {
        return byte_bits(file[g / 4 * 16 + g % 2 * 8 + i], g % 4 / 2 * 4, 4) |
               byte_bits(file[32 + g / 4 * 8 + i], g % 4 * 2, 2, 4);
      };
      fold_group<6>(codes, out + 4 + 6 * g);
    }
  } else if constexpr (kFormat == Format::Q5_K) {
    // 3 words of scales, 8 of high bits, 32 of nibbles.
    for (int i = 0; i < 3; ++i) out[i] = file[i];
    _Pragma("GCC unroll 8") for (int g = 0; g < 8; ++g) {
      const auto codes = [&](int i) {
        return byte_bits(file[11 + g / 2 * 8 + i], g % 2 * 4, 4) | byte_bits(file[3 + i], g, 1, 4);
      };
      fold_group<5>(codes, out + 3 + 5 * g);
    }
  } else {
    // A word whose bit i is the high bit of code i, then 4 of nibbles.
    const auto codes = [&](int i) {
      const Vector four = file[0] >> 4 * i & 15, two = four | four << 7;
      return byte_bits(file[1 + i % 4], i / 4 * 4, 4) | byte_bits(two | two << 14, 0, 1, 4);
    };
    fold_group<5>(codes, out);
  }
}

}  // namespace
}  // namespace shunter
