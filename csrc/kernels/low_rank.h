// The two products of a LoRA, on the layouts that `LoraFactors` describes.
#pragma once

#include "kernels/rows.h"
#include "kernels/transposed_product.h"

namespace shunter {
namespace {

// A rank of 16 would leave half a panel empty, and one task for all the threads. So lanes share a
// sum here, in the 16 lanes of every target.
template <Format kFormat>
void shrink(const LoraFactors& lora, int first_rank, FloatRows x, float* out) {
  static_assert(kShrinkColumns == Sum::kWidth);
  constexpr int kValueBytes = layout_of(kFormat).bytes() / kGroupSize;
  constexpr int kPieceBytes = kShrinkRanks * kShrinkColumns * kValueBytes;
  constexpr int kVectors = kShrinkColumns / kLanes, kAhead = 1024;
  const int columns = lora.columns, whole = columns / kShrinkColumns * kShrinkColumns;
  for (int token = 0; token < x.count; ++token, out += lora.rank) {
    const float* input = x.data + token * x.stride;
    const uint8_t* piece = lora.a + size_t(first_rank) * whole_panels(columns) * kValueBytes;
    Cells<Floats, kShrinkRanks, kVectors> sums = {};
    const auto add_piece = [&](auto input_at) SHUNTER_LAMBDA {
      prefetch<kPieceBytes>(piece + kAhead);
      sums.set([&](int r, int v) SHUNTER_LAMBDA {
        const uint8_t* weights = piece + (r * kShrinkColumns + v * kLanes) * kValueBytes;
        return fma(input_at(v * kLanes), load_floats<kFormat>(weights), sums.at[r][v]);
      });
      piece += kPieceBytes;
    };
    for (int done = 0; done < whole; done += kShrinkColumns) {
      Floats inputs[kVectors];
      unrolled<kVectors>(
          [&](int v) SHUNTER_LAMBDA { inputs[v] = load<Floats>(input + done + v * kLanes); });
      add_piece([&](int i) SHUNTER_LAMBDA { return inputs[i / kLanes]; });
    }
    if (whole < columns) {  // A row's padding can hold anything.
      add_piece([&](int i) SHUNTER_LAMBDA {
        return lane_numbers() + i < columns - whole ? load<Floats>(input + whole + i) : Floats{};
      });
    }
    unrolled<kShrinkRanks>([&](int r) SHUNTER_LAMBDA {
      Sum sum;
      unrolled<kVectors>([&](int v) SHUNTER_LAMBDA { sum.add(v * kLanes, sums.at[r][v]); });
      out[first_rank + r] = sum.total() * lora.scale;
    });
  }
}

template <Format kFormat>
void expand(const LoraFactors& lora, int panel, FloatRows shrunk, float* out, size_t stride) {
  constexpr int kValueBytes = layout_of(kFormat).bytes() / kGroupSize;
  constexpr int kRankBytes = kPanelRows * kValueBytes;
  const ptrdiff_t rank = lora.rank;
  for_strips<3>(shrunk.count, [&]<int kTokens>(int first) {
    const float* x = shrunk.data + first * shrunk.stride;
    const uint8_t* weights = lora.b + panel * rank * kRankBytes;
    float* to = out + first * stride;
    Cells<Floats, kTokens, kPanelRows / kLanes> sums;
    sums.set([&](int t, int v)
                 SHUNTER_LAMBDA { return load<Floats>(to + t * stride + v * kLanes); });
    for (ptrdiff_t r = 0; r < rank; ++r, weights += kRankBytes) {
      // The next panel's arrive while the matrix itself is multiplied.
      prefetch<kRankBytes>(weights + rank * kRankBytes);
      sums.set([&](int t, int v) SHUNTER_LAMBDA {
        const Floats column = load_floats<kFormat>(weights + v * kLanes * kValueBytes);
        return fma(splat(x[t * shrunk.stride + r]), column, sums.at[t][v]);
      });
    }
    sums.store_to(to, stride);
  });
}

void shrink(const LoraFactors& lora, int first_rank, FloatRows x, float* out) {
  if (lora.format == Format::F32) return shrink<Format::F32>(lora, first_rank, x, out);
  if (lora.format == Format::F16) return shrink<Format::F16>(lora, first_rank, x, out);
  shrink<Format::BF16>(lora, first_rank, x, out);
}

void expand(const LoraFactors& lora, int panel, FloatRows shrunk, float* out, size_t stride) {
  if (lora.format == Format::F32) return expand<Format::F32>(lora, panel, shrunk, out, stride);
  if (lora.format == Format::F16) return expand<Format::F16>(lora, panel, shrunk, out, stride);
  expand<Format::BF16>(lora, panel, shrunk, out, stride);
}

}  // namespace
}  // namespace shunter
