// Writes KV blocks, and reads them in place as the right sides of strip products.
#pragma once

#include "kernels/rows.h"
#include "kernels/strip_product.h"

namespace shunter {
namespace {

template <class Stored>
struct KvElement {
  using Type = uint32_t;
  static constexpr int kValues = 2, kBytes = 2 * sizeof(Stored);
  static SHUNTER_INLINE Words load_at(const uint8_t* data, int index) {
    data += index * kBytes;
    return pair_column(sizeof(Stored) == 1 ? widen_bytes(data) : load<Words>(data));
  }
};

template <>
struct KvElement<float> {
  using Type = float;
  static constexpr int kValues = 1, kBytes = 4;
  static SHUNTER_INLINE Floats load_at(const uint8_t* data, int index) {
    return load<Floats>(data + index * kBytes);
  }
};

template <class Stored>
constexpr bool kIntegers = KvElement<Stored>::kValues == 2;

// Calls visit.operator()<Stored>().
template <class Visit>
SHUNTER_INLINE auto with_stored(KvType type, Visit visit) {
  if (type == KvType::FLOAT32) return visit.template operator()<float>();
  return type == KvType::INT16 ? visit.template operator()<int16_t>()
                               : visit.template operator()<int8_t>();
}

// Prefetches as much as column c of step k of a walk reads. That is counted in pieces of 16
// elements, from piece `first` on, which kBlocks blocks give in turns.
template <class Stored, int kBlocks, int kColumns>
SHUNTER_INLINE void prefetch_with(KvBlocks blocks, size_t at, size_t first, size_t k, int c) {
  const size_t piece = first + k * (kColumns / kKvBlockSize) + c / kKvBlockSize;
  const size_t element = piece / kBlocks * kKvBlockSize + c % kKvBlockSize;
  // A walk over all 32 columns has few rows and waits for memory, so it asks more than once.
  if (kColumns == kPanelRows || c % kKvBlockSize == 0)
    __builtin_prefetch(blocks[piece % kBlocks] + at + element * KvElement<Stored>::kBytes);
}

// How many first columns of integer keys are a latent, with a scale of their own.
SHUNTER_INLINE int latent_size(const KvLayout& kv) {
  return kv.type == KvType::FLOAT32 ? 0 : min(ceil_div(kv.values_in_keys, 2) * 2, kv.head_size);
}

// The keys of two blocks, as 32 columns. Walking them fetches their share of the values of the
// kBlocks blocks that they are among.
template <class Stored, int kBlocks>
struct KeyPanel {
  using Element = KvElement<Stored>;
  KvBlocks blocks;
  size_t block, keys_at, values_at;
  int depth;

  template <int kColumns, class Visit>
  SHUNTER_INLINE void walk(int first, Visit visit) const {
    constexpr int kRowBytes = kKvBlockSize * Element::kBytes;
    const size_t own = block + first / kKvBlockSize, to_values = values_at;
    const uint8_t* near[2] = {blocks[own] + keys_at, blocks[block + 1] + keys_at};
    const KvBlocks fetched = blocks + block / kBlocks * kBlocks;
    const size_t piece = own % kBlocks * depth;
    for (ptrdiff_t k = 0, end = depth; k < end; ++k) {
      visit(k, [&](int c) SHUNTER_LAMBDA {
        prefetch_with<Stored, kBlocks, kColumns>(fetched, to_values, piece, k, c);
        return Element::load_at(near[c / kKvBlockSize] + k * kRowBytes, c % kKvBlockSize);
      });
    }
  }
};

// 32 columns of the values at a range of elements. Walking them fetches the keys a span further on,
// of kBlocks blocks at a time.
template <class Stored, int kBlocks>
struct ValuePanel {
  using Element = KvElement<Stored>;
  static constexpr size_t kBlockRows = kKvBlockSize / Element::kValues;
  const KvLayout& kv;
  KvBlocks blocks;
  Range depth;
  int column;

  template <int kColumns, class Visit>
  SHUNTER_INLINE void walk(int first, Visit visit) const {
    constexpr size_t kBytes = Element::kBytes;
    const size_t row_bytes = whole_panels(kv.head_size) * kBytes;
    const size_t values_at = kv.values_at + (column + first) * kBytes;
    constexpr size_t kRows = kBlocks * kBlockRows;
    const size_t keys_at = kv.keys_at, piece = (column + first) / kKvBlockSize * kRows;
    size_t skipped = depth.begin % kBlockRows * row_bytes;
    KvBlocks block = blocks + depth.begin / kBlockRows;
    for (size_t k = depth.begin, end = depth.end; k < end; ++block, skipped = 0) {
      const size_t stop = min(end, (k | (kBlockRows - 1)) + 1);
      const uint8_t* values = *block + values_at + skipped;
      const size_t begin = k / kRows * kRows;
      const KvBlocks later = blocks + begin / kBlockRows + kSpanBlocks;
      do {
        visit(k, [&](int c) SHUNTER_LAMBDA {
          prefetch_with<Stored, kBlocks, kColumns>(later, keys_at, piece, k - begin, c);
          return Element::load_at(values, c);
        });
        values += row_bytes;
      } while (++k < stop);
    }
  }
};

// Turns four columns of four tokens from keys into values.
SHUNTER_INLINE void turn(const float* keys, float* values) {
  typedef float Row __attribute__((vector_size(16)));
  Row rows[4], zipped[4];
  unrolled<4>([&](int i) SHUNTER_LAMBDA { rows[i] = load<Row>(keys + i * kKvBlockSize); });
  // Each round zips the first rows with the last.
  unrolled<2>([&](int) SHUNTER_LAMBDA {
    unrolled<2>([&](int i) SHUNTER_LAMBDA {
      zipped[2 * i] = __builtin_shufflevector(rows[i], rows[2 + i], 0, 4, 1, 5);
      zipped[2 * i + 1] = __builtin_shufflevector(rows[i], rows[2 + i], 2, 6, 3, 7);
    });
    unrolled<4>([&](int i) SHUNTER_LAMBDA { rows[i] = zipped[i]; });
  });
  unrolled<4>([&](int i) SHUNTER_LAMBDA { store(values + i * kPanelRows, rows[i]); });
}

// The same, from pairs of columns to pairs of tokens.
template <class Stored>
SHUNTER_INLINE void turn(const Stored* keys, Stored* values) {
  typedef Stored Row __attribute__((vector_size(8 * sizeof(Stored))));
  const Row a = load<Row>(keys), b = load<Row>(keys + 2 * kKvBlockSize);
  store(values, __builtin_shufflevector(a, b, 0, 2, 1, 3, 8, 10, 9, 11));
  store(values + 2 * kPanelRows, __builtin_shufflevector(a, b, 4, 6, 5, 7, 12, 14, 13, 15));
}

// 32 columns of a span's keys, turned so that they can serve as values. That is done once for all
// the queries, and fetches the keys a span further on.
template <class Stored>
struct TurnedKeys {
  using Element = KvElement<Stored>;
  static constexpr int kValues = Element::kValues;
  alignas(64) Stored values[kSpanTokens * kPanelRows];
  Range depth;

  TurnedKeys(const KvLayout& kv, KvBlocks blocks, Range elements, int column) : depth(elements) {
    const auto keys_of = [&](int block) SHUNTER_LAMBDA {
      return reinterpret_cast<const Stored*>(blocks[block] + kv.keys_at) + column * kKvBlockSize;
    };
    for (int block = depth.begin * kValues / kKvBlockSize;
         block * kKvBlockSize < depth.end * kValues; ++block) {
      const Stored* keys = keys_of(block);
      const Stored* later = keys_of(block + kSpanBlocks);
      for (int c = 0; c < kPanelRows; c += 4) {
        prefetch<4 * kKvBlockSize * sizeof(Stored)>(
            reinterpret_cast<const uint8_t*>(later + c * kKvBlockSize));
        for (int token = 0; token < kKvBlockSize; token += 4) {
          turn(keys + c * kKvBlockSize + token * kValues,
               values + (block * kKvBlockSize + token) * kPanelRows + c * kValues);
        }
      }
    }
  }

  template <int kColumns, class Visit>
  SHUNTER_INLINE void walk(int first, Visit visit) const {
    for (ptrdiff_t k = depth.begin, end = depth.end; k < end; ++k) {
      const auto* row =
          reinterpret_cast<const uint8_t*>(values + (k * kPanelRows + first) * kValues);
      visit(k, [&](int c) SHUNTER_LAMBDA { return Element::load_at(row, c); });
    }
  }
};

// Calls visit(first, values) for the vectors of a row, of which the last ends in zeros.
template <class Visit>
SHUNTER_INLINE void for_vectors(const float* x, int n, Visit visit) {
  int first = 0;
  for (; first + kLanes <= n; first += kLanes) visit(first, load<Floats>(x + first));
  if (first == n) return;
  Floats tail{};
  std::memcpy(&tail, x + first, (n - first) * sizeof(float));
  visit(first, tail);
}

// NaN counts as larger than any number.
SHUNTER_INLINE float peak_of(const float* x, int n) {
  Ints peak{};
  for_vectors(x, n,
              [&](int, Floats values) SHUNTER_LAMBDA { peak = max(peak, magnitude_bits(values)); });
  return largest_magnitude(peak);
}

// The scale at which a row's codes are at most `most`, and their Euclidean length is below 2^15.5.
// The dot product of any two such rows fits 32 bits.
SHUNTER_INLINE float scale_for(const float* x, int n, float peak, int most) {
  if (peak < 1e-30f) return 0;
  const float inverse = 1 / peak;
  const float length = __builtin_sqrtf(
      sum_of(x, n, [=](Floats v) SHUNTER_LAMBDA { return (v * inverse) * (v * inverse); }));
  return peak * max(1.0f / most, length / 46000);
}

// Calls put(first, codes, count) for the vectors of a row. Integer codes are x / scale.
template <class Stored, class Put>
SHUNTER_INLINE void for_codes(const float* x, int n, float scale, Put put) {
  const float inverse = scale > 0 ? 1 / scale : 0;
  for_vectors(x, n, [&](int first, Floats values) SHUNTER_LAMBDA {
    Stored codes[kLanes];
    if constexpr (sizeof(Stored) == 4) {
      store(codes, values);
    } else if constexpr (sizeof(Stored) == 2) {
      store(codes, __builtin_convertvector(nearest(values * inverse), NarrowShorts));
    } else {
      store_bytes(codes, nearest(values * inverse));
    }
    put(first, codes, min(kLanes, n - first));
  });
}

// The greatest codes. A bit that values go without is worth more to the weights that meet them.
template <class Stored>
constexpr int kMostKey = sizeof(Stored) == 1 ? 127 : 32767;
template <class Stored>
constexpr int kMostValue = sizeof(Stored) == 1 ? 127 : 16383;

// Writes a row's elements `stride` elements apart.
template <class Stored>
SHUNTER_INLINE void scatter(const float* x, int n, float scale, void* to, size_t stride) {
  using Element = KvElement<Stored>;
  for_codes<Stored>(x, n, scale, [&](int first, const Stored* codes, int count) SHUNTER_LAMBDA {
    for (int i = 0; i < count; i += Element::kValues) {
      std::memcpy(static_cast<Stored*>(to) + (first + i) * stride, codes + i, Element::kBytes);
    }
  });
}

bool store_token(const KvLayout& kv, uint8_t* block, int token, const float* key,
                 const float* value) {
  return with_stored(kv.type, [&]<class Stored>() SHUNTER_LAMBDA {
    constexpr int kValues = KvElement<Stored>::kValues;
    const int size = kv.head_size;
    bool finite = true;
    const auto scale_of = [&](const float* x, int n, bool of_key) SHUNTER_LAMBDA {
      const float peak = peak_of(x, n);
      finite &= peak < kInfinity;
      if constexpr (!kIntegers<Stored>) return 1.0f;
      auto* scales = reinterpret_cast<KvScales*>(block);
      return (of_key ? scales->keys : scales->values)[token] =
                 scale_for(x, n, peak, of_key ? kMostKey<Stored> : kMostValue<Stored>);
    };
    if (key) {
      Stored* keys = reinterpret_cast<Stored*>(block + kv.keys_at) + token * kValues;
      const int latent = latent_size(kv), rest = size - latent;
      if (latent) scatter<Stored>(key, latent, scale_of(key, latent, false), keys, kKvBlockSize);
      scatter<Stored>(key + latent, rest, scale_of(key + latent, rest, true),
                      keys + latent * kKvBlockSize, kKvBlockSize);
    }
    if (kv.values_in_keys) return finite;
    Stored* values = reinterpret_cast<Stored*>(block + kv.values_at) +
                     token / kValues * kValues * whole_panels(size) + token % kValues;
    for_codes<Stored>(value, size, scale_of(value, size, false),
                      [&](int first, const Stored* codes, int count) SHUNTER_LAMBDA {
                        for (int i = 0; i < count; ++i) values[(first + i) * kValues] = codes[i];
                      });
    return finite;
  });
}

}  // namespace
}  // namespace shunter
