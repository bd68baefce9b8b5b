// Unpacks each quantised format into one common form, for the shared multiply loop.
#pragma once

#include "folded_codes.h"
#include "kernels/vector.h"

namespace shunter {
namespace {

// Where the slice that holds a row begins.
SHUNTER_INLINE const uint8_t* slice_of(Panel panel, size_t row) {
  return panel.data + row / kSliceRows * panel.slice_stride;
}

// One slice of a packed block, seen from the kLanes rows that start at `row`.
template <Format kOwnFormat>
struct Block {
  static constexpr Format kFormat = kOwnFormat;
  static constexpr BlockLayout kLayout = layout_of(kFormat);
  static constexpr int kBytes = kLayout.bytes() * kSliceRows;
  static constexpr int kGroups = kLayout.values / kGroupSize;

  const uint8_t* data;
  size_t row;
  const Codebook* codebook;

  SHUNTER_INLINE const uint8_t* field(int i) const {
    return data + (i * kSliceRows + row) * kLayout.field_bytes;
  }
  SHUNTER_INLINE Floats half(int i) const { return load_halves(field(i)); }
  SHUNTER_INLINE const uint8_t* words(size_t i) const {
    return data + kLayout.fields * kLayout.field_bytes * kSliceRows + row * 4 + i * 4 * kSliceRows;
  }
  SHUNTER_INLINE Words word(size_t i) const { return load<Words>(words(i)); }
  // The first row's byte `index` of the words. Those of the other rows follow, four bytes apart.
  SHUNTER_INLINE const uint8_t* byte(size_t index) const { return words(index / 4) + index % 4; }
  // The word that holds byte `index`, shifted down to it.
  SHUNTER_INLINE Words from(size_t index) const {
    return word(index / 4) >> uint32_t(index % 4 * 8);
  }
  // `count` bits from bit `shift` of byte `index` of the words.
  SHUNTER_INLINE Words bits(size_t index, int shift, int count) const {
    return from(index) >> shift & ((1u << count) - 1);
  }
};

// Four words whose low nibbles are the first 16 codes and whose high nibbles are the rest.
template <Format kFormat>
SHUNTER_INLINE Words nibbles(const Block<kFormat>& block, int first_word, int i) {
  return byte_bits(block.word(first_word + i % 4), i / 4 * 4, 4);
}

// Word i of the codes whose kBits folded words begin at `first_word`.
template <int kBits, Format kFormat>
SHUNTER_INLINE Words folded(const Block<kFormat>& block, int first_word, int i) {
  return unfold<kBits>([&](int k) SHUNTER_LAMBDA { return block.word(first_word + k); }, i);
}

// Bits 4i to 4i + 3 of each lane, as four bytes of 0 or `one`, which is at most 16.
SHUNTER_INLINE Words bits_as_bytes(Words x, int i, uint8_t one) {
  const Words bits = repeat_byte(i % 2 ? x : x << 4, i / 2) & 0x80402010;
  return Words(min(Bytes(bits), Bytes{} + one));
}

// Every format gives codes(block, g, i): word i of the codes of group g. A group has one scale, or
// one for each half h, and formats state them in one of two ways:
//
//   FloatScaled     weight = scale(block, g, h) * (code - zero) - min(block, g, h)
//   IntegerScaled   weight = step(block) * scale(block, g, h) * (code - zero)
//                            - min_step(block) * min(block, g, h)
//
// Only those without a zero point have mins.
template <Format kFormat, int kMaxValue, int kZeroValue, int kScaleCount>
struct Traits {
  using Source = Block<kFormat>;
  static constexpr int kMaxCode = kMaxValue;
  static constexpr int kZero = kZeroValue;
  static constexpr bool kHasMins = kZeroValue == 0;
  static constexpr int kScales = kScaleCount;
  static constexpr bool kHasCodebook = has_codebook(kFormat);
  // After kPeriod groups the same instructions unpack the codes again, kPeriodWords further on.
  static constexpr int kPeriod = Source::kGroups, kPeriodWords = 0;
};

template <Format kFormat, int kMax, int kZero, int kScales = 1>
struct FloatScaled : Traits<kFormat, kMax, kZero, kScales> {
  static constexpr bool kHasSteps = false;

  static SHUNTER_INLINE Floats scale(Block<kFormat> b, int, int) { return b.half(0); }
  static SHUNTER_INLINE Floats min(Block<kFormat> b, int, int) { return -b.half(1); }
};

template <Format kFormat, int kMax, int kZero, int kScales = 1>
struct IntegerScaled : Traits<kFormat, kMax, kZero, kScales> {
  static constexpr bool kHasSteps = true;

  static SHUNTER_INLINE Floats step(Block<kFormat> b) { return b.half(0); }
  static SHUNTER_INLINE Floats min_step(Block<kFormat> b) { return b.half(1); }
  static SHUNTER_INLINE Ints scale(Block<kFormat>, int, int) { return Ints{} + 1; }
};

struct Q8_0 : FloatScaled<Format::Q8_0, 255, 128> {
  static SHUNTER_INLINE Words codes(Source b, int, int i) { return b.word(i) ^ 0x80808080; }
};

struct Q1_0 : IntegerScaled<Format::Q1_0, 2, 1> {
  static SHUNTER_INLINE Words codes(Source b, int g, int i) {
    return bits_as_bytes(b.word(g), i, 2);
  }
};

// A byte holds four neighbours. Each is masked where it lies, and then moved down.
struct Q2_0 : IntegerScaled<Format::Q2_0, 3, 1> {
  static SHUNTER_INLINE Words codes(Source b, int g, int i) {
    const Words apart = repeat_byte(b.word(2 * g + i / 4), i % 4) & 0xc0300c03;
    const Words low = apart | apart >> 4;
    return (low | low >> 2) & 0x03030303;
  }
};

struct Q4_0 : FloatScaled<Format::Q4_0, 15, 8> {
  static SHUNTER_INLINE Words codes(Source b, int, int i) { return nibbles(b, 0, i); }
};

struct Q4_1 : FloatScaled<Format::Q4_1, 15, 0> {
  static SHUNTER_INLINE Words codes(Source b, int, int i) { return nibbles(b, 0, i); }
};

struct Q5_0 : FloatScaled<Format::Q5_0, 31, 16> {
  static SHUNTER_INLINE Words codes(Source b, int, int i) { return folded<5>(b, 0, i); }
};

struct Q5_1 : FloatScaled<Format::Q5_1, 31, 0> {
  static SHUNTER_INLINE Words codes(Source b, int, int i) { return folded<5>(b, 0, i); }
};

// Words: 4 of nibble pairs (scale, min), then 16 of two-bit codes.
struct Q2_K : IntegerScaled<Format::Q2_K, 3, 0, 2> {
  static SHUNTER_INLINE Words codes(Source b, int g, int i) {
    return byte_bits(b.word(4 + g / 4 * 8 + i), g % 4 * 2, 2);
  }
  static SHUNTER_INLINE Ints scale(Source b, int g, int h) { return Ints(b.bits(2 * g + h, 0, 4)); }
  static SHUNTER_INLINE Ints min(Source b, int g, int h) { return Ints(b.bits(2 * g + h, 4, 4)); }
};

// Words: 8 of high bits, 16 of two-bit codes, 2 of the scales' nibbles, 1 of their top bits.
struct Q3_K : IntegerScaled<Format::Q3_K, 7, 4, 2> {
  static SHUNTER_INLINE Words codes(Source b, int g, int i) {
    return byte_bits(b.word(8 + g / 4 * 8 + i), g % 4 * 2, 2) | byte_bits(b.word(i), g, 1, 2);
  }
  static SHUNTER_INLINE Ints scale(Source b, int g, int h) {
    const int s = 2 * g + h;
    const Words low = b.bits(96 + s % 8, s / 8 * 4, 4), high = b.bits(104 + s % 4, s / 4 * 2, 2);
    return Ints(low | high << 4) - 32;
  }
};

// Six-bit scales and mins in three words. The last four of each borrow the first four's top bits.
template <Format kFormat, int kMax>
struct SixBitScaled : IntegerScaled<kFormat, kMax, 0> {
  static SHUNTER_INLINE Ints six_bits(Block<kFormat> b, int g, int which) {
    const Words first = b.word(which);
    const Words four = g < 4 ? byte_bits(first, 0, 6)
                             : byte_bits(b.word(2), 4 * which, 4) | byte_bits(first, 6, 2, 4);
    return Ints(byte_at(four, g % 4));
  }
  static SHUNTER_INLINE Ints scale(Block<kFormat> b, int g, int) { return six_bits(b, g, 0); }
  static SHUNTER_INLINE Ints min(Block<kFormat> b, int g, int) { return six_bits(b, g, 1); }
};

// Words: 3 of scales, then 32 of nibbles.
struct Q4_K : SixBitScaled<Format::Q4_K, 15> {
  static constexpr int kPeriod = 2, kPeriodWords = 8;

  static SHUNTER_INLINE Words codes(Source b, int g, int i) {
    return byte_bits(b.word(3 + g / 2 * 8 + i), g % 2 * 4, 4);
  }
};

// Words: 3 of scales, then 5 for each group.
struct Q5_K : SixBitScaled<Format::Q5_K, 31> {
  static constexpr int kPeriod = 1, kPeriodWords = 5;

  static SHUNTER_INLINE Words codes(Source b, int g, int i) { return folded<5>(b, 3 + 5 * g, i); }
};

// Words: 4 of signed scales, then 6 for each group.
struct Q6_K : IntegerScaled<Format::Q6_K, 63, 32, 2> {
  static constexpr int kPeriod = 1, kPeriodWords = 6;

  static SHUNTER_INLINE Words codes(Source b, int g, int i) { return folded<6>(b, 4 + 6 * g, i); }
  static SHUNTER_INLINE Ints scale(Source b, int g, int h) {
    const int s = 2 * g + h;
    return Ints(b.word(s / 4) << (24 - s % 4 * 8)) >> 24;
  }
};

// A byte is a fraction with five ternary digits. The first 8 words give 5 groups, the next 4 give 5
// half groups, and the last, with four digits, gives the last half group.
struct TQ1_0 : IntegerScaled<Format::TQ1_0, 2, 1> {
  static SHUNTER_INLINE Words codes(Source b, int g, int i) {
    constexpr uint8_t kPowers[] = {1, 3, 9, 27, 81};
    const int half = 2 * (g - 5) + i / 4;
    const int word = g < 5 ? i : half < 5 ? 8 + i % 4 : 12;
    const Bytes rest = Bytes(b.word(word)) * kPowers[g < 5 ? g : half < 5 ? half : i % 4];
    return Words(-(rest > 85) - (rest > 170));
  }
};

struct TQ2_0 : IntegerScaled<Format::TQ2_0, 3, 1> {
  static SHUNTER_INLINE Words codes(Source b, int g, int i) {
    return byte_bits(b.word(g / 4 * 8 + i), g % 4 * 2, 2);
  }
};

// The non-linear levels, plus 128.
constexpr uint8_t kIq4Levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                    129, 141, 153, 166, 181, 197, 217, 241};

struct IQ4_NL : FloatScaled<Format::IQ4_NL, 255, 128> {
  static SHUNTER_INLINE Words codes(Source b, int, int i) {
    return look_up(kIq4Levels, nibbles(b, 0, i));
  }
};

// The second field has the scales' top bits. Words: 1 of their nibbles, then 32 of codes.
struct IQ4_XS : FloatScaled<Format::IQ4_XS, 255, 128> {
  static constexpr int kPeriod = 1, kPeriodWords = 4;

  static SHUNTER_INLINE Words codes(Source b, int g, int i) {
    return look_up(kIq4Levels, nibbles(b, 1 + 4 * g, i));
  }
  static SHUNTER_INLINE Floats scale(Source b, int g, int) {
    const Words top = __builtin_convertvector(load<NarrowShorts>(b.field(1)), Words) >> 2 * g & 3;
    return b.half(0) * to_floats((b.bits(g / 2, g % 2 * 4, 4) | top << 4) - 32);
  }
};

// Twice the E2M1 values, plus 12.
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct MXFP4 : FloatScaled<Format::MXFP4, 24, 12> {
  static SHUNTER_INLINE Words codes(Source b, int, int i) {
    return look_up(kFp4Levels, nibbles(b, 0, i));
  }
  // 2^(exponent - 128), of which the two smallest are subnormal.
  static SHUNTER_INLINE Floats scale(Source b, int, int) {
    const Words exponent = __builtin_convertvector(load<NarrowBytes>(b.field(0)), Words);
    return Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

// Words: 1 of scales, then 2 of nibbles for each 16 weights.
struct NVFP4 : FloatScaled<Format::NVFP4, 24, 12, 2> {
  static SHUNTER_INLINE Words codes(Source b, int g, int i) {
    return look_up(kFp4Levels, byte_bits(b.word(1 + 4 * g + i / 4 * 2 + i % 2), i / 2 % 2 * 4, 4));
  }
  // Half an unsigned E4M3 value, whose NaN reads as zero.
  static SHUNTER_INLINE Floats scale(Source b, int g, int h) {
    const Words byte = b.bits(2 * g + h, 0, 8), bits = byte & 0x7f;
    const Floats value =
        Ints(bits) < 8 ? to_floats(bits) * 0x1p-10f : Floats((bits << 20) + (119 << 23));
    return byte == 0x7f ? Floats{} : value;
  }
};

}  // namespace
}  // namespace shunter
