// The hot loops. They are compiled once for each instruction set, and one table is chosen at run
// time. Each output has a single sequence of roundings, whichever table computes it and whatever
// else is computed in the same call.
#pragma once

#include "kv_layout.h"

namespace shunter {

enum class Activation { SILU, GELU, GELU_TANH, SIGMOID, CLAMPED_SILU, RELU2 };

// Attention reduces each span of absolute positions alone and merges the spans in order, so
// prompts, decoding and any division among threads all round alike.
constexpr int kSpanBlocks = 8;
constexpr int kSpanTokens = kSpanBlocks * kKvBlockSize;
constexpr int kMaxQueries = 48;  // Per pass over a span. Their scores fill 24 kB of L1.

// The least peak that is not zero among the blocks of a panel, and the greatest.
struct BlockPeaks {
  float least, greatest;
};

// The queries of one pass over a span. Each sees its own range of positions, and ranges never move
// back.
struct Queries {
  int count;
  void* elements;  // Interleaved as in a Tile, with room for the head size in floats.
  float scales[kMaxQueries];
  float latent_scales[kMaxQueries];  // Of the columns that meet values in the keys.
  Range visible[kMaxQueries];
  const float* biases[kMaxQueries];  // Of the scores, by position. All or none are null.
};

// Unnormalised attention: whole_panels(value size) weighted sums, then this.
struct Softmax {
  float max;
  float total;
};
constexpr int partial_stride(int value_size) {
  return whole_panels(value_size) + 16;  // The Softmax has a cache line to itself.
}

struct DeltaToken {
  const float *q, *k, *v;
  float decay, strength;
  const float* decays = nullptr;  // One for each row of the state. `decay` must then be 1.
};

struct ScanToken {
  const float *x, *b, *c;
  float decay, step, skip;
};

struct FloatRows {
  const float* data;
  size_t stride;
  int count;
};

// Floats that are not packed: for each input, the weights of whole panels of outputs.
struct Transposed {
  const uint8_t* data;
  size_t stride;  // In bytes, from one input to the next.
  int inputs, outputs;
};

// A LoRA's factors in F32, F16 or BF16, each of which a thread reads as one stream. Zeros pad the
// rank to a multiple of kShrinkRanks, and the other sides to whole panels.
constexpr int kShrinkRanks = 4, kShrinkColumns = 16;
struct LoraFactors {
  Format format;
  int rank, columns;
  float scale;
  const uint8_t* a;  // [rank / kShrinkRanks][column / kShrinkColumns][kShrinkRanks][kShrinkColumns]
  const uint8_t* b;  // [panel][rank][kPanelRows]
};

constexpr bool can_quantise_to(Format format) {
  using enum Format;
  return format == Q4_K || format == Q5_K || format == Q6_K || format == Q5_0 || format == Q8_0;
}

struct MatrixKernels {
  // out[token][0..32) = tile[token] . panel[row]
  void (*multiply)(Panel panel, int columns, const Tile& tile, float* out, size_t stride);
  void (*decode_row)(Panel panel, int columns, int row, float* out);
  // Quantises the panel times `factor`. Only from floats.
  BlockPeaks (*requantise)(Panel panel, int columns, float factor, Format target, uint8_t* out,
                           size_t slice_stride);
};

struct Kernels {
  const char* name;
  MatrixKernels matrix[kFormatCount];
  // What `multiply` gives once they are packed. For F32, F16 and BF16, and one strip of tokens.
  void (*multiply_transposed)(Format format, Transposed weights, const Tile& tile, float* out,
                              size_t stride);
  void (*quantise)(const float* x, int groups, Group* out, size_t out_stride);
  // out[token][r] = scale * x[token] . A[r], for kShrinkRanks of the ranks. `x` has whole panels.
  void (*shrink)(const LoraFactors& lora, int first_rank, FloatRows x, float* out);
  // out[token][0..32) += shrunk[token] . B[row], for the rows of one panel.
  void (*expand)(const LoraFactors& lora, int panel, FloatRows shrunk, float* out, size_t stride);

  void (*norm)(const float* x, int n, const float* weight, float epsilon, bool centred, float* out);
  // These round n up to a whole panel. `up` may be null.
  void (*activate)(Activation activation, const float* x, const float* up, int n, float* out);
  // x = cap * tanh(x / cap)
  void (*softcap)(float* x, int n, float cap);
  // out = bias + the sum over t < count of taps[t] * rows[t]. Each row of `taps` is whole panels.
  void (*convolve)(const float* const* rows, const float* taps, int count, const float* bias, int n,
                   float* out);
  // The highest of each run of 32 values.
  void (*run_maxima)(const float* x, int runs, float* out);
  // out = exp((x - shift) * scale), and the sum of each run of 32.
  void (*exponentiate)(const float* x, int runs, float shift, float scale, float* out, float* sums);

  // Returns whether both are finite. `key` may be null.
  bool (*store_token)(const KvLayout& kv, uint8_t* block, int token, const float* key,
                      const float* value);
  void (*set_query)(const KvLayout& kv, const float* query, float scale, int index,
                    Queries& queries);
  // `blocks` are the span's, and then as many whose keys are to be fetched meanwhile.
  void (*attend_span)(const KvLayout& kv, int span, KvBlocks blocks, const Queries& queries,
                      float* partials);
  void (*merge_partials)(const float* partials, int count, int value_size, float* totals);
  // out[row] = the sum over positions p < end of weights[row][p] * values[p]
  // The blocks go on for a span past the end.
  void (*mix_values)(const KvLayout& kv, KvBlocks blocks, int end, const float* weights,
                     size_t stride, int count, float* out);
  // One token's step for 32 value columns, whose state is [key size][32].
  void (*delta_step)(float* state, int key_size, const DeltaToken& token, float* out);
  // The same for the selective scan, whose state is [state size][32].
  void (*scan_step)(float* state, int state_size, const ScanToken& token, float* out);

  // Sizes are whole panels in these four. The halves must be in range.
  void (*to_halves)(const float* x, int n, float factor, uint16_t* out);
  void (*from_halves)(const uint16_t* x, int n, float factor, float* out);
  // out[q][r] = queries[q] . rows[r]
  void (*dot_rows)(FloatRows queries, FloatRows rows, int size, float* out, size_t out_stride);
  // out[s] += weights[s][r] * rows[r], for each r in turn. `out` is [s][size].
  void (*add_rows)(FloatRows weights, FloatRows rows, int size, float* out);

  // Bare loops that measure the machine's limits. The last two return their multiply-adds.
  uint32_t (*probe_memory)(const uint8_t* data, size_t bytes);
  double (*probe_int8)(int rounds);
  double (*probe_float)(int rounds);
};

}  // namespace shunter
