// Compiled once for each instruction set, with SHUNTER_TARGET naming it.
#include "kernels/attention.h"
#include "kernels/gathered.h"
#include "kernels/low_rank.h"
#include "kernels/probes.h"
#include "kernels/recurrences.h"
#include "kernels/requantise.h"
#include "kernels/transposed_product.h"

#define SHUNTER_QUOTE(name) #name
#define SHUNTER_NAME(name) SHUNTER_QUOTE(name)
#define SHUNTER_FLOAT_KERNELS(name, ...) \
  {multiply_floats<Format::name>, decode_float_row<Format::name>, requantise<Format::name>},
#define SHUNTER_QUANTISED_KERNELS(name, ...) \
  {multiply_quantised<name>, decode_quantised_row<name>, nullptr},

namespace shunter::tables {

extern const Kernels SHUNTER_TARGET = {
    .name = SHUNTER_NAME(SHUNTER_TARGET),
    .matrix = {SHUNTER_FORMATS(SHUNTER_FLOAT_KERNELS, SHUNTER_QUANTISED_KERNELS)},
    .multiply_transposed = multiply_transposed,
    .quantise = quantise,
    .shrink = shrink,
    .expand = expand,
    .norm = norm,
    .activate = activate,
    .softcap = softcap,
    .convolve = convolve,
    .run_maxima = run_maxima,
    .exponentiate = exponentiate,
    .store_token = store_token,
    .set_query = set_query,
    .attend_span = attend_span,
    .merge_partials = merge_partials,
    .mix_values = mix_values,
    .delta_step = delta_step,
    .scan_step = scan_step,
    .to_halves = to_halves,
    .from_halves = from_halves,
    .dot_rows = dot_rows,
    .add_rows = add_rows,
    .probe_memory = probe_memory,
    .probe_int8 = probe_int8,
    .probe_float = probe_float,
};

}  // namespace shunter::tables
