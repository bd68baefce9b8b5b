// Compiled once for each instruction set, with SHUNTER_TARGET naming it.
#include "kernels/probes.h"
#include "kernels/requantise.h"
#include "kernels/sequences.h"

#define SHUNTER_QUOTE(name) #name
#define SHUNTER_NAME(name) SHUNTER_QUOTE(name)

namespace shunter {
namespace {

template <Format kFormat>
constexpr MatrixKernels kFloat = {multiply_floats<kFormat>, decode_float_row<kFormat>,
                                  requantise<kFormat>};

template <class Q>
constexpr MatrixKernels kQuantised = {multiply_quantised<Q>, decode_quantised_row<Q>, nullptr};

}  // namespace

namespace tables {

extern const Kernels SHUNTER_TARGET = {
    .name = SHUNTER_NAME(SHUNTER_TARGET),
    .matrix = {kFloat<Format::F32>, kFloat<Format::F16>, kFloat<Format::BF16>, kQuantised<Q8_0>,
               kQuantised<Q4_0>, kQuantised<Q4_1>, kQuantised<Q5_0>, kQuantised<Q5_1>,
               kQuantised<Q2_K>, kQuantised<Q3_K>, kQuantised<Q4_K>, kQuantised<Q5_K>,
               kQuantised<Q6_K>, kQuantised<IQ4_NL>, kQuantised<IQ4_XS>, kQuantised<MXFP4>},
    .quantise = quantise,
    .norm = norm,
    .activate = activate,
    .run_maxima = run_maxima,
    .exponentiate = exponentiate,
    .store_token = store_token,
    .attend_span = attend_span,
    .merge_partial = merge_partial,
    .mix_values = mix_values,
    .delta_step = delta_step,
    .probe_memory = probe_memory,
    .probe_int8 = probe_int8,
    .probe_float = probe_float,
};

}  // namespace tables
}  // namespace shunter
