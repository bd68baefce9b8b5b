// Products with floats that lie as a file has them, [input][output]. A vector of neighbours is then
// a vector of outputs already, so nothing needs packing, and each output is the same chain of fused
// multiply-adds as in strip_product.h.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace shunter {
namespace {

template <Format kFormat>
SHUNTER_INLINE Floats load_floats(const uint8_t* from) {
  if constexpr (kFormat == Format::F16) return load_halves(from);
  if constexpr (kFormat == Format::F32) return load<Floats>(from);
  return Floats(__builtin_convertvector(load<NarrowShorts>(from), Words) << 16);
}

// Adds kInputs inputs from `k` on. Meanwhile it fetches the next as many: the processor does not
// foresee runs that are a whole row apart.
template <Format kFormat, int kInputs>
SHUNTER_INLINE void add_inputs(const Transposed& weights, int k, const Tile& tile, float* out,
                               size_t out_stride) {
  constexpr int kValueBytes = layout_of(kFormat).bytes() / kGroupSize;
  const size_t stride = weights.stride;
  for (int token = 0, count = tile.count, end = weights.outputs; token < count; ++token) {
    Floats x[kInputs];
    unrolled<kInputs>([&](int i)
                          SHUNTER_LAMBDA { x[i] = splat(tile.floats[(k + i) * count + token]); });
    const uint8_t* from = weights.data + k * stride;
    float* to = out + token * out_stride;
    for (int done = 0; done < end; done += kPanelRows, from += kPanelRows * kValueBytes) {
      Cells<Floats, 1, kPanelRows / kLanes> sums;
      sums.set([&](int, int v) SHUNTER_LAMBDA { return load<Floats>(to + done + v * kLanes); });
      unrolled<kInputs>([&](int i) SHUNTER_LAMBDA {
        const uint8_t* row = from + i * stride;
        prefetch<kPanelRows * kValueBytes>(row + kInputs * stride);
        sums.set([&](int, int v) SHUNTER_LAMBDA {
          return fma(x[i], load_floats<kFormat>(row + v * kLanes * kValueBytes), sums.at[0][v]);
        });
      });
      sums.store_to(to + done, 0);
    }
  }
}

template <Format kFormat>
void multiply_transposed(Transposed weights, const Tile& tile, float* out, size_t stride) {
  constexpr int kInputs = 4;  // More rows, a power of two apart, would evict each other from L1.
  for (int token = 0; token < tile.count; ++token) {
    std::memset(out + token * stride, 0, weights.outputs * sizeof(float));
  }
  int k = 0;
  for (; k + kInputs <= weights.inputs; k += kInputs) {
    add_inputs<kFormat, kInputs>(weights, k, tile, out, stride);
  }
  for (; k < weights.inputs; ++k) add_inputs<kFormat, 1>(weights, k, tile, out, stride);
}

void multiply_transposed(Format format, Transposed weights, const Tile& tile, float* out,
                         size_t stride) {
  if (format == Format::F32) return multiply_transposed<Format::F32>(weights, tile, out, stride);
  if (format == Format::F16) return multiply_transposed<Format::F16>(weights, tile, out, stride);
  multiply_transposed<Format::BF16>(weights, tile, out, stride);
}

}  // namespace
}  // namespace shunter
