// How weights and activations lie in memory.
//
// A matrix is cut into panels of 32 rows, and each panel into slices. Within a slice, the rows'
// GGUF blocks are interleaved piece by piece: first each 16-bit field of all its rows, then each
// 32-bit word of all its rows. A vector load thus gives each lane the same piece of a different
// row, so a lane owns one output and no sum ever crosses lanes. The values and the size stay those
// of the file, and so do the bits, but for the formats of folded_codes.h.
//
// All the panels' first slices lie together, then all their second ones. Reading a matrix is thus
// following several streams, which the processor fetches faster than it does one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shunter {

constexpr int kPanelRows = 32;
constexpr int kSliceRows = 16;
constexpr int kSlices = kPanelRows / kSliceRows;
constexpr int kGroupSize = 32;  // Activations that share a scale. One panel's output is one group.
constexpr int kTileRows = 96;   // Tokens per pass over a panel. Their sums fill 12 kB of L1.
constexpr int kStripRows = 6;   // Tokens whose float sums stay in registers together.
constexpr int kKvBlockSize = 16;  // Tokens.

// Every format, by its GGUF name, with the other fields of its `BlockLayout`. Floats have no blocks
// of their own, so they borrow the group size. GGUF lacks FP8, whose block here is a float32 scale
// and 32 E4M3 values. kernels/formats.h and kernels/codebook_formats.h unpack the quantised ones.
// clang-format off
#define SHUNTER_FORMATS(FLOAT, QUANTISED)       \
  FLOAT(F32,          32,   0,  0, 2, 0, 32)    \
  FLOAT(F16,          32,   0, 32, 2, 0,  0)    \
  FLOAT(BF16,         32,   0,  0, 2, 0, 16)    \
  FLOAT(FP8,          32,   0, 18, 2, 0,  0)    \
  QUANTISED(Q8_0,     32,   0,  1, 2, 2,  8)    \
  QUANTISED(Q1_0,    128,   0,  1, 2, 2,  4)    \
  QUANTISED(Q2_0,     64,   0,  1, 2, 2,  4)    \
  QUANTISED(Q4_0,     32,   0,  1, 2, 2,  4)    \
  QUANTISED(Q4_1,     32,   0,  2, 2, 4,  4)    \
  QUANTISED(Q5_0,     32,   0,  1, 2, 2,  5)    \
  QUANTISED(Q5_1,     32,   0,  2, 2, 4,  5)    \
  QUANTISED(Q2_K,    256,  80,  2, 2, 0, 20)    \
  QUANTISED(Q3_K,    256, 108,  1, 2, 0, 27)    \
  QUANTISED(Q4_K,    256,   0,  2, 2, 4, 35)    \
  QUANTISED(Q5_K,    256,   0,  2, 2, 4, 43)    \
  QUANTISED(Q6_K,    256, 208,  1, 2, 0, 52)    \
  QUANTISED(TQ1_0,   256,  52,  1, 2, 0, 13)    \
  QUANTISED(TQ2_0,   256,  64,  1, 2, 0, 16)    \
  QUANTISED(IQ1_S,   256,   0,  1, 2, 2, 12)    \
  QUANTISED(IQ1_M,   256,   0,  0, 2, 0, 14)    \
  QUANTISED(IQ2_XXS, 256,   0,  1, 2, 2, 16)    \
  QUANTISED(IQ2_XS,  256,   0,  1, 2, 2, 18)    \
  QUANTISED(IQ2_S,   256,   0,  1, 2, 2, 20)    \
  QUANTISED(IQ3_XXS, 256,   0,  1, 2, 2, 24)    \
  QUANTISED(IQ3_S,   256,   0,  1, 2, 2, 27)    \
  QUANTISED(IQ4_NL,   32,   0,  1, 2, 2,  4)    \
  QUANTISED(IQ4_XS,  256,   0,  2, 2, 4, 33)    \
  QUANTISED(MXFP4,    32,   0,  1, 1, 1,  4)    \
  QUANTISED(NVFP4,    64,   0,  0, 2, 0,  9)
// clang-format on

#define SHUNTER_ENUMERATOR(name, ...) name,
enum class Format { SHUNTER_FORMATS(SHUNTER_ENUMERATOR, SHUNTER_ENUMERATOR) };

// One row's block, as the file has it.
struct BlockLayout {
  bool quantised;
  const char* name;
  int values;
  int fields_at, fields, field_bytes;
  int words_at, words;

  constexpr int bytes() const { return fields * field_bytes + 4 * words; }
};

#define SHUNTER_FLOAT_LAYOUT(name, ...) {false, #name, __VA_ARGS__},
#define SHUNTER_QUANTISED_LAYOUT(name, ...) {true, #name, __VA_ARGS__},
constexpr BlockLayout kLayouts[] = {
    SHUNTER_FORMATS(SHUNTER_FLOAT_LAYOUT, SHUNTER_QUANTISED_LAYOUT)};
constexpr int kFormatCount = sizeof kLayouts / sizeof(BlockLayout);

constexpr const BlockLayout& layout_of(Format format) { return kLayouts[static_cast<int>(format)]; }
constexpr bool is_quantised(Format format) { return layout_of(format).quantised; }
constexpr bool has_codebook(Format format) {
  return format >= Format::IQ1_S && format <= Format::IQ3_S;
}

constexpr int ceil_div(int n, int divisor) { return (n + divisor - 1) / divisor; }
constexpr int whole_panels(int n) { return ceil_div(n, kPanelRows) * kPanelRows; }

// The vectors of four or eight weights that the blocks of IQ1, IQ2 and IQ3 choose among.
//
// An index is a byte, which a scalar load can fetch as it is, and up to three high bits that lie
// elsewhere. So the byte alone finds an entry, which has the vectors for all the high bits, and a
// vector shift picks one. Byte i of an entry has the level of weight i in each vector: in 2 bits if
// there are eight weights, else in 4. A third high bit picks the table.
struct Codebook {
  uint64_t entries[2][256];
};

struct Panel {
  const uint8_t* data;
  size_t slice_stride;
  const Codebook* codebook = nullptr;
};

struct Range {
  int begin, end;
};

// 32 activations of one token.
//
// The scale keeps each code within ±127 and also the sum of each adjacent pair within ±128. AVX2
// multiplies unsigned by signed bytes into saturating 16-bit sums of pairs; under this bound
// even weights of 255 cannot saturate them, so every format takes the fast unsigned path exactly.
// It raises SmolLM2's KL divergence at 8 bits by about 4%.
struct Group {
  uint32_t codes[kGroupSize / 4];
  float scale;
  float sum, half_sums[2];  // Of the codes. They are integers, and so exact.
  int32_t pivot;            // kPivotBits - 128 * sum
};

// Up to kTileRows tokens, ready to meet a matrix: as floats, or as groups for a quantised one.
//
// The floats are in strips of kStripRows tokens, or fewer in the last, each [column][token]. A
// product then reads one stream instead of six, and a lone token is just its row.
struct Tile {
  int count;
  float* floats;
  size_t stride;  // The room for each token's floats.
  Group* groups;  // [group][token]
  // Optionally, for each group, the number of leading tokens past which it is all zeros.
  // That is at least half of them.
  const uint8_t* counts = nullptr;
};

}  // namespace shunter
