// The operations of plan/ops.py, each made from its operands and constants.
// An empty table stands for an absent one. `state_at` is a byte offset within a block or a slot.
#pragma once

#include <functional>
#include <optional>
#include <tuple>

#include "matrix.h"
#include "step.h"

namespace shunter::streaming {
class ExpertCache;
}

namespace shunter::ops {

using Op = std::function<void(Step&)>;
using Floats = Table<float>;
using Integers = Table<int32_t>;

// rowwise.cpp
struct RowOp {
  int cost;  // In floats of work, as for Step::for_each.
  std::function<void(const Step&, int row)> compute;
};
RowOp columns(Value out, Value x, int start);
RowOp concatenate(Value out, Value x, Value y, int heads);
RowOp add(Value out, Value x, Value y);
RowOp multiply(Value out, Value x, Value y);
RowOp scale(Value out, Value x, Floats factors);
RowOp clamp(Value out, Value x, float low, float high);
RowOp activate(Value out, Value x, Activation activation);
RowOp norm(Value out, Value x, Floats weight, Floats bias, float epsilon, bool centred);
RowOp angles(Value out, Floats frequencies, Integers axes, float magnitude, int stride);
RowOp rotate(Value out, Value x, Value angles, int head_size);
// Takes each row through all the operations while it is in cache, with one barrier. Values that
// share a place must have the same width.
Op rowwise(std::vector<RowOp> ops);
Op embed(Value out, std::optional<Matrix> table);
// Copies each segment's `lookups[index]`.
Op lookup(Value out, int index);
// Drops the rows that are not outputs, from these values, the segments and the rest of the step.
Op narrow(std::vector<Value> live);

// streams.cpp
RowOp constant(Value out, Floats table);
RowOp mix_streams(Value out, Value x, Value weights, int streams);
RowOp sinkhorn(Value out, Value x, int iterations, float epsilon);
RowOp root_dot(Value out, Value x, Value y);
RowOp rotate_last(Value out, Value x, Value angles, int head_size, bool backwards);

// linear.cpp. Products of the same input share its quantisation and one barrier.
using Product = std::tuple<Value, Matrix, Floats>;  // Result, weight, bias.
Op linear(Value x, std::vector<Product> products);
Op head_linear(Value out, Value x, std::vector<Matrix> weights);

// routing.cpp. A route is top_k expert numbers, as floats, and then their weights.
Op table_route(Value out, Integers table, Floats weights);
Op learned_route(Value out, Value logits, bool renormalise, Floats scales, int groups,
                 int top_groups);
Op sigmoid_route(Value out, Value logits, bool renormalise, Floats scales, Floats bias,
                 float epsilon, int groups, int top_groups, bool softplus, Integers table);

// mlp.cpp. Each bias has one row for each expert.
using Biases = std::tuple<Floats, Floats, Floats>;
using Limit = std::pair<float, float>;  // On the activated gate, and on up. Zeros are none.
Op gated_mlp(Value out, Value x, Mlp mlp, Biases biases, Activation activation, Limit limit);
Op experts(Value out, Value x, Value route, int routes_at, std::vector<Mlp> experts, Biases biases,
           Activation activation, Limit limit);
Op streamed_experts(Value out, Value x, Value route, int routes_at,
                    std::shared_ptr<streaming::ExpertCache> cache, int layer, Biases biases,
                    Activation activation, Limit limit);

// attention.cpp. Unless it `stores`, an earlier one has, and only the widths of k and v count.
// With `outputs_only`, the rows that are not outputs get no result.
// For `values_in_keys`, see KvLayout, and for `relative_bias`, plan/ops.py.
size_t attention_block_bytes(int kv_heads, int head_size, int values_in_keys, KvType type);
Op attention(Value out, Value q, Value k, Value v, int head_size, int values_in_keys, float scale,
             int window, Floats sinks, Floats relative_bias, bool causal, bool bidirectional_images,
             KvType type, bool stores, bool outputs_only, size_t state_at);

// position_mix.cpp
size_t position_mix_block_bytes(int heads, int head_size);
// `matrices` is [head][context][context], zero above the diagonal. `taps` is [tap][column].
Op position_mix(Value out, Value x, int heads, int context, Floats matrices, Floats taps,
                size_t state_at);

// recurrent.cpp
size_t short_conv_slot_bytes(int width, int taps);
Op short_conv(Value out, Value x, Floats taps, Floats bias, size_t state_at);
// For either recurrence, each of whose heads keeps a matrix.
size_t recurrence_slot_bytes(int heads, int rows, int columns);
Op delta_rule(Value out, Value q, Value k, Value v, Value decay, Value strength, Floats rate,
              Floats decay_bias, int key_size, Integers key_head_of, size_t state_at);
Op selective_scan(Value out, Value x, Value b, Value c, Value step_size, Floats rate,
                  Floats step_bias, Floats skip, int state_size, size_t state_at);

}  // namespace shunter::ops
