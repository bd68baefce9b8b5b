// Attention over KV blocks in place, a span at a time.
#pragma once

#include "kernels/kv.h"

namespace shunter {
namespace {

// The queries' elements for a range of columns.
template <class Element>
SHUNTER_INLINE Strips<Element> strips_of(const Queries& queries, Range columns) {
  return {static_cast<Element*>(queries.elements) + kMaxQueries * columns.begin,
          size_t(columns.end - columns.begin)};
}

void set_query(const KvLayout& kv, const float* query, float scale, int index, Queries& queries) {
  const int place = index % kStripRows, strip = index - place, latent = latent_size(kv);
  const size_t width = min(kStripRows, queries.count - strip);
  const auto set = [&](Range columns) SHUNTER_LAMBDA {
    const float* x = query + columns.begin;
    const int n = columns.end - columns.begin;
    void* first = const_cast<float*>(strips_of<float>(queries, columns).row(strip)) + place;
    if (kv.type == KvType::FLOAT32) return scatter<float>(x, n, 1, first, width), scale;
    const float own = scale_for(x, n, peak_of(x, n), kMostKey<int16_t>);
    scatter<int16_t>(x, n, own, first, width);
    return scale * own;
  };
  if (latent) queries.latent_scales[index] = set({0, latent});
  queries.scales[index] = set({latent, kv.head_size});
}

// The scales of a span's keys and values, side by side. Positions that are not `seen` have zeros.
struct SpanScales {
  alignas(64) float keys[kSpanTokens], values[kSpanTokens];

  SHUNTER_INLINE void read(KvBlocks blocks, Range seen) {
    for (int first = 0; first < kSpanTokens; first += kKvBlockSize) {
      prefetch<sizeof(KvScales)>(blocks[first / kKvBlockSize + kSpanBlocks]);
      const auto* own = reinterpret_cast<const KvScales*>(blocks[first / kKvBlockSize]);
      SHUNTER_UNROLL for (int i = 0; i < kKvBlockSize; i += kLanes) {
        const Ints position = lane_numbers() + first + i,
                   is_seen = (position >= seen.begin) & (position < seen.end);
        store(keys + first + i, load<Ints>(own->keys + i) & is_seen);
        store(values + first + i, load<Ints>(own->values + i) & is_seen);
      }
    }
  }
};

// The scores of two blocks' positions. They lack the queries' scales, unless there is a latent.
template <class Stored, int kBlocks>
SHUNTER_INLINE void score(const KvLayout& kv, KvBlocks blocks, size_t block, const Queries& queries,
                          const float* key_scales, const float* value_scales, float* out) {
  using Element = KvElement<Stored>;
  constexpr int kAmong = kBlocks > 2 ? kBlocks : 2;
  const auto multiply = [&](Range columns, const float* scales, float* to,
                            size_t stride) SHUNTER_LAMBDA {
    const size_t at = kv.keys_at + columns.begin * kKvBlockSize * sizeof(Stored);
    const KeyPanel<Stored, kAmong> keys{blocks, block, at, kv.values_at,
                                        ceil_div(columns.end - columns.begin, Element::kValues)};
    strip_product(strips_of<typename Element::Type>(queries, columns), queries.count, keys,
                  {.data = to, .stride = stride, .column_scales = scales});
  };
  const int latent = latent_size(kv);
  multiply({latent, kv.head_size}, key_scales, out, kSpanTokens);
  if (!latent) return;
  alignas(64) float more[kMaxQueries][kPanelRows];
  multiply({0, latent}, value_scales, more[0], kPanelRows);
  for (int q = 0; q < queries.count; ++q, out += kSpanTokens) {
    for (int i = 0; i < kPanelRows; ++i)
      out[i] = out[i] * queries.scales[q] + more[q][i] * queries.latent_scales[q];
  }
}

// The scores take on their query's scale first, which the bias does not have.
[[gnu::noinline]] void add_biases(const Queries& queries, bool scaled, int origin,
                                  float (*scores)[kSpanTokens]) {
  for (int q = 0; q < queries.count; ++q) {
    const float scale = scaled ? 1 : queries.scales[q], *biases = queries.biases[q] + origin;
    const int end = min(queries.visible[q].end - origin, kSpanTokens);
    for (int i = max(queries.visible[q].begin - origin, 0); i < end; ++i)
      scores[q][i] = scores[q][i] * scale + biases[i];
  }
}

// The highest of the visible scores. The others of `window` become -infinity.
SHUNTER_INLINE float mask(float* scores, Range window, Range visible) {
  for (int i = window.begin; i < min(visible.begin, window.end); ++i) scores[i] = -kInfinity;
  for (int i = max(visible.end, window.begin); i < window.end; ++i) scores[i] = -kInfinity;
  return highest(scores + window.begin, window.end - window.begin);
}

// Turns scores into weights, and returns their sum.
SHUNTER_INLINE float weigh(float* scores, Range window, float shift, float scale) {
  Sum sum;
  for (int run = window.begin; run < window.end; run += kPanelRows) {
    exponentiate_run(scores + run, shift, scale, scores + run, sum);
  }
  return sum.total();
}

// The same, but each weight then takes on its value's scale. `code_scale` becomes the least at
// which each fits 16 bits and their sum is at most `most`.
SHUNTER_INLINE float weigh(float* scores, Range window, float shift, float scale,
                           const float* value_scales, float most, float& code_scale) {
  Sum sum, scaled_sum;
  Floats peak{};
  for (int run = window.begin; run < window.end; run += kPanelRows) {
    with_exp(
        scores + run, [=](Floats score) SHUNTER_LAMBDA { return (score - shift) * scale; },
        [&](int i, Floats, Floats weight) SHUNTER_LAMBDA {
          const Floats scaled = weight * load<Floats>(value_scales + run + i);
          store(scores + run + i, scaled);
          sum.add(i, weight);
          scaled_sum.add(i, scaled);
          peak = max(scaled, peak);
        });
  }
  code_scale = max(largest_magnitude(Ints(peak)) * (1.0f / 32767), scaled_sum.total() * (1 / most));
  return sum.total();
}

// The codes take the place of the first half of the weights.
SHUNTER_INLINE void round_weights(float* weights, Range window, float code_scale) {
  const float inverse = code_scale > 1e-38f ? 1 / code_scale : 0;
  for (int i = window.begin; i < window.end; i += kLanes) {
    const Floats pivoted = fma(load<Floats>(weights + i), splat(inverse), splat(kPivot));
    store(weights + i / 2, __builtin_convertvector(Words(pivoted), NarrowShorts));
  }
}

// A query's neighbours widen the range that is computed, but only by terms that are exactly zero.
// Each stage takes all the queries in turn, so that one's last sums overlap the next one's first.
// kBlocks blocks are prefetched side by side.
template <class Stored, int kBlocks>
void attend(const KvLayout& kv, int span, KvBlocks blocks, const Queries& queries,
            float* partials) {
  using Element = KvElement<Stored>;
  const int origin = span * kSpanTokens, count = queries.count;
  const int value_size = kv.values_in_keys ? kv.values_in_keys : kv.head_size;
  const int stride = partial_stride(value_size), end = queries.visible[count - 1].end;
  const Range seen = {max(queries.visible[0].begin - origin, 0), min(end - origin, kSpanTokens)};
  const Range window = {seen.begin / kPanelRows * kPanelRows, whole_panels(seen.end)};
  SpanScales scales;
  if constexpr (kIntegers<Stored>) scales.read(blocks, seen);

  // The first of a pair of blocks may lie behind the window and be another sequence's by now. Its
  // scores are overwritten, and its values are not read.
  alignas(64) float scores[kMaxQueries][kSpanTokens];
  for (int first = window.begin; first < window.end; first += kPanelRows) {
    score<Stored, kBlocks>(kv, blocks, first / kKvBlockSize, queries, scales.keys + first,
                           scales.values + first, scores[0] + first);
  }

  if (queries.biases[0]) add_biases(queries, latent_size(kv), origin, scores);
  const bool scaled = latent_size(kv) || queries.biases[0];

  float shifts[kMaxQueries], code_scales[kMaxQueries];
  for (int q = 0; q < count; ++q) {
    shifts[q] = mask(scores[q], window,
                     {queries.visible[q].begin - origin, queries.visible[q].end - origin});
  }
  // Times the greatest value the weights' sum fits 32 bits, even if each is rounded up.
  const float most = 0x7fffffff / kMostValue<Stored> - kSpanTokens;
  for (int q = 0; q < count; ++q) {
    const float scale = scaled ? 1 : queries.scales[q];
    const float total = kIntegers<Stored> ? weigh(scores[q], window, shifts[q], scale,
                                                  scales.values, most, code_scales[q])
                                          : weigh(scores[q], window, shifts[q], scale);
    store(partials + q * stride + whole_panels(value_size), Softmax{shifts[q] * scale, total});
  }
  for (int q = 0; kIntegers<Stored> && q < count; ++q)
    round_weights(scores[q], window, code_scales[q]);

  const Range depth = {seen.begin / Element::kValues, ceil_div(seen.end, Element::kValues)};
  for (int column = 0; column < value_size; column += kPanelRows) {
    const auto mix = [&](const auto& values) SHUNTER_LAMBDA {
      strip_product(
          Plain<typename Element::Type>{scores[0], kSpanTokens}, count, values,
          {.data = partials + column, .stride = size_t(stride), .row_scales = code_scales});
    };
    if (kv.values_in_keys) {
      mix(TurnedKeys<Stored>(kv, blocks, depth, column));
    } else {
      mix(ValuePanel<Stored, kBlocks>{kv, blocks, depth, column});
    }
  }
}

void attend_span(const KvLayout& kv, int span, KvBlocks blocks, const Queries& queries,
                 float* partials) {
  // Few queries wait for memory, which serves eight streams half as fast again as it does one. But
  // a walk over part of a span would leave each of its blocks fetched in part.
  const int origin = span * kSpanTokens;
  const bool abreast = queries.count <= 2 * kStripRows && queries.visible[0].begin <= origin &&
                       queries.visible[queries.count - 1].end >= origin + kSpanTokens;
  with_stored(kv.type, [&]<class Stored>() {
    (abreast ? attend<Stored, kSpanBlocks> : attend<Stored, 1>)(kv, span, blocks, queries,
                                                                partials);
  });
}

void merge_partials(const float* partials, int count, int value_size, float* totals) {
  const int width = whole_panels(value_size), stride = partial_stride(value_size);
  const auto softmax = [&](const float* rows, int q)
                           SHUNTER_LAMBDA { return load<Softmax>(rows + q * stride + width); };
  float fades[kMaxQueries] = {};
  for (int q = 0; q < count; ++q)
    fades[q] = -__builtin_fabsf(softmax(totals, q).max - softmax(partials, q).max);
  for (int q = 0; q < count; q += kLanes) store(fades + q, exp(load<Floats>(fades + q)));
  for (int q = 0; q < count; ++q) {
    const Softmax added = softmax(partials, q), before = softmax(totals, q);
    if (added.total == 0) continue;
    // Selected without a branch, which would be a guess.
    const Ints rises = splat(before.max) < added.max;
    const Floats keep = rises ? splat(fades[q]) : splat(1),
                 take = rises ? splat(1) : splat(fades[q]);
    float* total = totals + q * stride;
    for (int i = 0; i < width; i += kLanes) {
      store(total + i,
            fma(load<Floats>(total + i), keep, load<Floats>(partials + q * stride + i) * take));
    }
    store(total + width,
          Softmax{max(before.max, added.max), before.total * keep[0] + added.total * take[0]});
  }
}

void mix_values(const KvLayout& kv, KvBlocks blocks, int end, const float* weights, size_t stride,
                int count, float* out) {
  for (int column = 0; column < kv.head_size; column += kPanelRows) {
    const ValuePanel<float, 1> values{kv, blocks, {0, end}, column};
    strip_product(Plain<float>{weights, stride}, count, values,
                  {out + column, size_t(whole_panels(kv.head_size))});
  }
}

}  // namespace
}  // namespace shunter
