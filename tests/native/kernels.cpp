// The kernels without Python, so that they can run under sanitizers and emulators.
//
// Products are checked against plain double-precision sums. A model that uses every operation and
// format must then give the same bits on every instruction set, thread count and chunking. The
// digest of those bits is printed, to be compared between processors.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "adapter.h"
#include "elementary.h"
#include "kernels/dispatch.h"
#include "ops/sparse.h"
#include "ops/tiles.h"
#include "program.h"

using namespace shunter;

namespace {

void expect(bool holds, const char* what, const Kernels& kernels) {
  if (holds) return;
  std::printf("FAILED on %s: %s\n", kernels.name, what);
  std::exit(1);
}

// The standard library's distributions differ between implementations.
struct Random {
  uint64_t state = 1;
  uint32_t bits() { return (state = state * 6364136223846793005 + 1442695040888963407) >> 32; }
  ops::Floats floats(size_t count, float low, float high) {
    ops::Floats values(count);
    for (float& value : values) value = low + (high - low) * (bits() >> 8) * 0x1p-24f;
    return values;
  }
};

// Byte `at` of a block, changed if need be so that the block's weights stay well below 1.
uint8_t tamed(Format format, int at, uint8_t byte) {
  const BlockLayout& layout = layout_of(format);
  const int in_fields = at - layout.fields_at;
  switch (format) {
    case Format::F32:
      return at % 4 == 3 ? (byte & 0x80) | 0x3d : byte;
    case Format::F16:
      return at % 2 ? (byte & 0x83) | 0x28 : byte;
    case Format::BF16:
      return at % 2 ? (byte & 0x80) | 0x3d : byte;
    case Format::FP8:
      return at == 3 ? 0x39 : byte;
    case Format::MXFP4:
      return at == 0 ? 120 : byte;
    case Format::NVFP4:
      return at < 4 ? byte & 0x0f : byte;
    case Format::IQ1_M:
      return at == 55 ? (byte & 0x0f) | 0x10 : byte;
    default:
      if (in_fields < 0 || in_fields >= 2 * layout.fields || in_fields % 2 == 0) return byte;
      return (byte & 0x83) | (layout.values > 32 ? 0 : 0x10);
  }
}

// Any levels will do, as long as they exist: three of them for eight weights, or eight for four.
std::shared_ptr<Codebook> random_codebook(Random& random, Format format) {
  const bool four_weights = format == Format::IQ3_XXS || format == Format::IQ3_S;
  const bool one_vector = format == Format::IQ3_XXS || format == Format::IQ2_XXS;
  const int bits = four_weights ? 4 : 2;
  auto codebook = std::make_shared<Codebook>();
  for (auto& table : codebook->entries) {
    for (uint64_t& entry : table) {
      for (int at = 0; at < 64; at += one_vector ? 8 : bits) {
        entry |= uint64_t(random.bits() % (four_weights ? 8 : 3)) << at;
      }
    }
  }
  return codebook;
}

// Random codes, of which the first rows' are extreme.
Matrix random_matrix(const Kernels& kernels, Random& random, Format source, int rows, int columns,
                     const std::optional<Format>& target = {}) {
  const BlockLayout& layout = layout_of(source);
  const size_t row_bytes = size_t(columns) * layout.bytes() / layout.values;
  std::vector<uint8_t> data(rows * row_bytes);
  for (size_t i = 0; i < data.size(); ++i) {
    const int row = i / row_bytes;
    data[i] = tamed(source, i % row_bytes % layout.bytes(),
                    row < 3 ? 0xff80'7f >> 8 * row : random.bits());
  }
  const Format format = target.value_or(source);
  const auto memory = std::make_shared<Memory>(Matrix::packed_bytes(format, rows, columns));
  Matrix matrix(format, rows, columns, memory, 0,
                has_codebook(format) ? random_codebook(random, format) : nullptr);
  matrix.fill(kernels, 0, source, data);
  return matrix;
}

void check_products(const Kernels& kernels) {
  constexpr int kColumns = 512, kGroups = kColumns / kGroupSize;
  Random random;
  for (int format = 0; format < kFormatCount; ++format) {
    const Matrix matrix = random_matrix(kernels, random, Format(format), kPanelRows, kColumns);
    for (int count : {1, 2, 3, 4, 5, 6, 9, 40}) {
      ops::Floats x = random.floats(count * kColumns, -1, 1), out(count * kPanelRows), w(kColumns);
      std::fill_n(x.begin(), kColumns / 2, 1.0f);  // Every pair at the bound.
      std::vector<Group> groups(count * kGroups);
      ops::Floats strips(x.size());
      const Tile tile{count, strips.data(), kColumns, groups.data()};
      for (int t = 0; t < count; ++t) {
        kernels.quantise(&x[t * kColumns], kGroups, &groups[t], count);
        ops::interleave(&x[t * kColumns], kColumns, tile, t);
      }
      matrix.multiply(kernels, 0, tile, out.data(), kPanelRows);
      for (int row = 0; row < kPanelRows; ++row) {
        matrix.decode_row(kernels, row, w.data());
        for (int t = 0; t < count; ++t) {
          double sum = 0, size = 0;
          for (int k = 0; k < kColumns; ++k) {
            const Group& group = groups[k / kGroupSize * count + t];
            const int code = reinterpret_cast<const int8_t*>(group.codes)[k % kGroupSize];
            const double value = matrix.quantised() ? code * group.scale : x[t * kColumns + k];
            expect(std::abs(value - x[t * kColumns + k]) <= 0.51 * group.scale, "quantise",
                   kernels);
            sum += value * w[k];
            size += std::abs(value * w[k]);
          }
          expect(std::abs(out[t * kPanelRows + row] - sum) <= 1e-5 * size, kLayouts[format].name,
                 kernels);
        }
      }
    }
  }
}

// Its padding is random too, which must reach no result.
Lora random_lora(Random& random, Format format, int rank, int rows, int columns) {
  const int bytes = layout_of(format).bytes();
  const auto memory = std::make_shared<Memory>(
      size_t(rank) * (whole_panels(rows) + whole_panels(columns)) / kGroupSize * bytes);
  for (size_t i = 0; i < memory->size(); ++i) {
    memory->data()[i] = tamed(format, i % bytes, random.bits());
  }
  return Lora(format, rank, rows, columns, 1.5f, memory, 0);
}

constexpr int kLookupWidth = 30, kHead = 40;
constexpr int kWidth = 256, kVocabulary = 75, kLength = 150, kBlocks = ceil_div(kLength, 16);

class ModelBuilder {
 public:
  ModelBuilder(const Kernels& kernels, bool causal) : kernels_(kernels), x_(value()) {
    ops_.push_back(ops::embed(x_, matrix(Format::Q6_K, kVocabulary)));
    for (int format = 0; format < kFormatCount; format += 3) mlp(format);
    for (Format target : {Format::Q4_K, Format::Q5_K, Format::Q6_K}) {
      residual(linear(x_, kWidth, Format::FP8, target));
    }
    for (KvType type : {KvType::FLOAT32, KvType::INT16, KvType::INT8}) {
      attention(type, causal, 1);
      latent_attention(type, causal, type == KvType::FLOAT32 ? 1 : 0x1p17f);
    }
    attention(KvType::INT16, causal, 0x1p16f);
    if (causal) mixers();
    if (causal) sparse_attention(false, 1);
    if (causal) sparse_attention(true, 0x1p17f);
    streams();
    experts();
    ops_.push_back(ops::narrow({x_}));
    if (causal) borrow();
    const Value found = add(kLookupWidth, ops::lookup, 0);
    residual(add(20, ops::columns, found, 7));
  }

  Program build(int threads, Format head_format) {
    const Head head{matrix(Format::BF16, kVocabulary, kWidth, head_format), true, 30};
    Program program(std::make_shared<Device>(kernels_, threads), ops_, head,
                    {x_, floats_, kWidth, kVocabulary, kLength, 6});
    for (auto [kind, bytes] : state_bytes_) {
      program.state(kind) = StatePool(kind == StateKind::RECURRENT ? 1 : kBlocks, bytes);
    }
    return program;
  }

  // Of the embedding, the head, and every matrix of a product or a dense MLP.
  Adapter adapter() {
    constexpr Format kFloats[] = {Format::F32, Format::F16, Format::BF16};
    std::vector<std::pair<Matrix, Lora>> loras;
    for (int i = 0; const Matrix& each : dense_) {
      loras.emplace_back(
          each, random_lora(random_, kFloats[i % 3], 4 + i % 2 * 8, each.rows(), each.columns()));
      ++i;
    }
    const Lora embedding = random_lora(random_, Format::F32, 8, kWidth, kVocabulary);
    return Adapter(loras, embedding, random_lora(random_, Format::F16, 4, kVocabulary, kWidth));
  }

 private:
  Value value(int width = kWidth) {
    return {std::exchange(floats_, floats_ + whole_panels(width)), width};
  }

  Matrix matrix(Format format, int rows = kWidth, int columns = kWidth,
                const std::optional<Format>& target = {}) {
    return random_matrix(kernels_, random_, format, rows, columns, target);
  }

  template <class Make, class... Arguments>
  Value add(int width, Make make, Arguments... arguments) {
    const Value out = value(width);
    push(make(out, arguments...));
    return out;
  }

  void push(ops::Op op) { ops_.push_back(op); }
  void push(ops::RowOp op) { push(ops::rowwise({op})); }

  Value linear(Value x, int width, Format format = Format::F16,
               const std::optional<Format>& target = {}) {
    const Value out = value(width);
    dense_.push_back(matrix(format, width, x.width, target));
    ops_.push_back(ops::linear(x, {{out, dense_.back(), random_.floats(width, -1, 1)}}));
    return out;
  }

  void residual(Value y) {
    const Value sum = add(kWidth, ops::add, x_, y.width == kWidth ? y : linear(y, kWidth));
    x_ = add(kWidth, ops::norm, sum, random_.floats(kWidth, 0.5, 1), ops::Floats(), 1e-5f,
             floats_ % 3 == 0);
  }

  void mlp(int first) {
    const auto next = [&](int i) {
      return dense_.emplace_back(matrix(Format((first + i) % kFormatCount)));
    };
    residual(add(kWidth, ops::gated_mlp, x_, Mlp{next(0), next(1), next(2)}, ops::Biases(),
                 Activation(first / 3 % 6), first == 18 ? ops::Limit{0.2f, 0.1f} : ops::Limit()));
  }

  Value scaled(Value x, float by) { return add(x.width, ops::scale, x, ops::Floats(x.width, by)); }

  ops::Floats relative_bias(int heads) { return random_.floats(heads * (2 * kLength - 1), -2, 2); }

  // The gain changes nothing but the range of the keys and values.
  void attention(KvType type, bool causal, float gain) {
    const Value angles = add(16, ops::angles, random_.floats(8, 0, 1),
                             ops::Integers{0, 1, 2, 0, 1, 2, 0, 1}, 1.0f, 1);
    const Value q = add(6 * kHead, ops::rotate, linear(x_, 6 * kHead, Format::Q4_K), angles, kHead);
    const Value k =
        scaled(add(2 * kHead, ops::clamp, linear(x_, 2 * kHead), -2.0f, 3.0f), 1 / gain);
    const Value v = scaled(linear(x_, 2 * kHead), gain);
    const bool windowed = type != KvType::INT16;
    const size_t state = place(windowed ? StateKind::WINDOWED : StateKind::FULL,
                               ops::attention_block_bytes(2, kHead, 0, type));
    residual(scaled(
        add(q.width, ops::attention, q, k, v, kHead, 0, 0.2f * gain, windowed ? 21 : 0,
            random_.floats(windowed ? 6 : 0, -1, 1), causal ? ops::Floats() : relative_bias(6),
            causal, true, type, true, false, state),
        1 / gain));
  }

  // Three heads, whose latent is a panel and a part.
  void latent_attention(KvType type, bool causal, float gain) {
    constexpr int kLatent = 44, kKey = kLatent + 6;
    const auto by_head = [&](Value x, Format format, int rows) {
      std::vector<Matrix> weights;
      for (int head = 0; head < 3; ++head) weights.push_back(matrix(format, rows, x.width / 3));
      return add(3 * rows, ops::head_linear, x, weights);
    };
    const Value absorbed = by_head(linear(x_, 3 * 32), Format::Q5_0, kLatent);
    const Value q = add(3 * kKey, ops::concatenate, absorbed, linear(x_, 3 * 6), 3);
    const Value latent = linear(x_, kLatent);
    const Value k = scaled(add(kKey, ops::concatenate, latent, linear(x_, 6), 1), gain);
    const size_t state = place(StateKind::FULL, ops::attention_block_bytes(1, kKey, kLatent, type));
    const Value mixed = add(3 * kLatent, ops::attention, q, k, k, kKey, kLatent, 0.2f / gain, 0,
                            ops::Floats(), ops::Floats(), causal, false, type, true, false, state);
    residual(by_head(scaled(mixed, 1 / gain), Format::BF16, 20));
  }

  // Reads the first attention's keys and values.
  void borrow() {
    const Value q = linear(x_, 4 * kHead), unread{0, 2 * kHead};
    residual(add(q.width, ops::attention, q, unread, unread, kHead, 0, 0.2f, 21, ops::Floats(),
                 ops::Floats(), true, false, KvType::FLOAT32, false, true, 0));
  }

  void mixers() {
    ops::Floats matrices = random_.floats(2 * kLength * kLength, -0.1, 0.1);
    for (int i = 0; i < 2 * kLength * kLength; ++i)
      matrices[i] *= i % kLength <= i / kLength % kLength;
    const Value narrow = linear(x_, 20);
    const size_t inputs = place(StateKind::FULL, ops::position_mix_block_bytes(2, 10));
    residual(add(20, ops::position_mix, narrow, 2, kLength, matrices, random_.floats(60, -1, 1),
                 inputs));

    const Value wide = linear(x_, 80);
    const size_t history = place(StateKind::RECURRENT, ops::short_conv_slot_bytes(80, 4));
    const ops::Floats taps = random_.floats(320, -1, 1);
    const Value v = add(80, ops::short_conv, wide, taps, random_.floats(80, -1, 1), history);
    const Value q = linear(x_, 24), k = linear(x_, 24), decay = linear(x_, 2),
                strength = linear(x_, 2);
    const size_t state = place(StateKind::RECURRENT, ops::recurrence_slot_bytes(2, 24, 40));
    const Value mixed = add(80, ops::delta_rule, q, k, v, decay, strength, ops::Floats{-1, -0.01f},
                            ops::Floats{0, 1}, 24, ops::Integers{0, 0}, state);
    residual(add(80, ops::multiply, mixed, add(80, ops::activate, v, Activation::SIGMOID)));

    const Value by_row = scaled(add(48, ops::activate, linear(x_, 48), Activation::SIGMOID), -5);
    const size_t fading = place(StateKind::RECURRENT, ops::recurrence_slot_bytes(2, 24, 40));
    const Value faded = add(80, ops::delta_rule, q, k, v, by_row, strength, ops::Floats(),
                            ops::Floats(), 24, ops::Integers{0, 0}, fading);
    residual(add(80, ops::multiply, faded, strength));

    const size_t scanned = place(StateKind::RECURRENT, ops::recurrence_slot_bytes(2, 12, 40));
    residual(add(80, ops::selective_scan, v, q, k, decay, ops::Floats{-2, -0.1f}, ops::Floats{0, 1},
                 ops::Floats{1, -1}, 12, scanned));
  }

  ops::Cache cache(Value x, int heads, int stride, int window, bool half) {
    ops::Cache cache{heads, x.width / heads, stride, window, half, 0};
    cache.state_at = place(window ? StateKind::WINDOWED : StateKind::FULL, cache.block_bytes());
    push(ops::store_rows(x, cache));
    return cache;
  }

  void sparse_attention(bool half, float gain) {
    const auto rows = [&](int heads) { return scaled(linear(x_, heads * kHead), gain); };
    const auto pooled = [&](int groups, int ratio) {
      const ops::Cache values = cache(rows(groups), groups, 1, groups * ratio, false);
      const ops::Cache gates = cache(linear(x_, groups * kHead), groups, 1, groups * ratio, false);
      return cache(add(kHead, ops::pool, values, gates), 1, ratio, 0, half);
    };
    const ops::Cache index = pooled(2, 4), few = pooled(1, 32),
                     recent = cache(rows(1), 1, 1, 21, half);
    const Value indexing = linear(x_, 7 * kHead);
    const Value chosen = add(9, ops::select_entries, indexing, linear(x_, 7), index);
    const ops::Cache k = cache(rows(2), 2, 1, 0, half), v = cache(rows(2), 2, 1, 0, half);
    const Value q = linear(x_, 26 * kHead);
    const Value mixed = add(q.width, ops::sparse_attention, q, k, v, 0.2f / gain,
                            ops::Selection{chosen, index}, std::nullopt, ops::Floats());
    residual(scaled(add(q.width, ops::sparse_attention, scaled(mixed, 1 / gain), few, few,
                        0.2f / gain, std::nullopt, recent, random_.floats(26, -1, 1)),
                    1 / gain));
  }

  void streams() {
    // Compilers evaluate arguments in different orders, so only one of a call's may draw numbers.
    const Value projected = linear(x_, 16);
    const Value logits =
        add(16, ops::add, projected, add(16, ops::constant, random_.floats(48, -1, 1)));
    const Value mixed =
        add(kWidth, ops::mix_streams, x_, add(16, ops::sinkhorn, logits, 3, 1e-6f), 4);
    const Value angles = add(16, ops::angles, random_.floats(8, 0, 1), ops::Integers(), 1.0f, 4);
    const Value turned = add(kWidth, ops::rotate_last, mixed, angles, 64, true);
    residual(add(kWidth, ops::multiply, turned, add(4, ops::root_dot, turned, x_)));
  }

  void experts() {
    ops::Integers table(2 * kVocabulary);
    for (int32_t& expert : table) expert = random_.bits() % 3;
    for (int layer : {0, 1}) {
      const Value route =
          layer ? add(4, ops::table_route, table, ops::Floats{0.7f, 0.3f})
                : add(4, ops::learned_route, linear(x_, 3), false, ops::Floats{1, 2, 0.5f}, 3, 2);
      const auto target = layer ? std::optional(Format::Q5_0) : std::nullopt;
      std::vector<Mlp> mlps;
      for (int i = 0; i < 3; ++i) {
        mlps.push_back({matrix(Format::F32, 32, kWidth, target),
                        matrix(Format::F16, 32, kWidth, target), matrix(Format::Q5_0, kWidth, 32)});
      }
      residual(add(kWidth, ops::experts, x_, route, 2 * layer, mlps, ops::Biases(),
                   Activation::SILU, ops::Limit{0.2f * layer, 0.2f * layer}));
    }
    const Value logits = linear(x_, 6);
    const Value route = add(4, ops::sigmoid_route, logits, true, ops::Floats(),
                            random_.floats(6, -0.1, 0.1), 1e-6f, 3, 2, false, ops::Integers());
    std::vector<Mlp> ungated;
    for (int i = 0; i < 6; ++i) {
      ungated.push_back({{}, matrix(Format::Q8_0, 32), matrix(Format::F16, kWidth, 32)});
    }
    residual(add(kWidth, ops::experts, x_, route, 4, ungated, ops::Biases(), Activation::RELU2,
                 ops::Limit()));
  }

  size_t place(StateKind kind, size_t bytes) { return (state_bytes_[kind] += bytes) - bytes; }

  const Kernels& kernels_;
  Random random_;
  std::vector<ops::Op> ops_;
  std::vector<Matrix> dense_;
  int floats_ = 0;
  std::map<StateKind, size_t> state_bytes_;
  Value x_;
};

void check_elementary_functions(const Kernels& kernels) {
  const auto near = [&](double ours, double theirs, double scale, const char* what) {
    expect(std::abs(ours - theirs) <= 2e-15 * scale, what, kernels);
  };
  for (double x : Random().floats(20000, -1, 1)) {
    for (double z : {x * 1e-9, x, x * 40, x * 700}) {
      const double power = std::exp(z);
      near(elementary::exp(z), power, power, "exp");
      near(elementary::log(power), std::log(power), std::abs(z), "log");
      near(elementary::softplus(z), std::log1p(power), std::log1p(power), "softplus");
      near(elementary::turn(z * 3e6).cos, std::cos(z * 3e6), 1, "cosine");
      near(elementary::turn(z * 3e6).sin, std::sin(z * 3e6), 1, "sine");
    }
  }
  expect(elementary::sigmoid(-INFINITY) == 0 && elementary::sigmoid(1e30) == 1, "limits", kernels);
  expect(std::isnan(elementary::softplus(NAN)), "NaN", kernels);
}

// Of the token drawn at every position, and of its log-probability.
uint64_t digest(const Kernels& kernels, bool causal, int threads, int chunk) {
  ModelBuilder builder(kernels, causal);
  Program program = builder.build(threads, causal ? Format::Q8_0 : Format::BF16);
  const Adapter adapter = builder.adapter();
  std::vector<int32_t> tokens(kLength), blocks(kBlocks);
  std::ranges::generate(tokens,
                        [random = Random()]() mutable { return random.bits() % kVocabulary; });
  std::iota(blocks.rbegin(), blocks.rend(), 0);
  const Sampling sampling{1.5, causal ? 40 : 0, 0.9, 0.01, 0.95, 1.1, 0.1, 0.1, {{3, 1.0f}}, 2};
  const SamplingMetadata metadata{sampling, 7, 1, {4}, 9};
  const ops::Floats table = Random().floats(kLength * kLookupWidth, -1, 1);
  uint64_t digest = 0;
  for (int start = 0; start < kLength; start += chunk) {
    const int count = std::min(chunk, kLength - start);
    Segment segment{tokens, blocks, blocks, start, count, count, 0, 0, {}, &metadata, {}, {}};
    segment.lookups = {std::span(table).subspan(start * kLookupWidth, count * kLookupWidth)};
    segment.adapter = causal ? &adapter : nullptr;
    program.run({&segment, 1}, nullptr);
    for (const SampledToken& sampled : program.sampled()) {
      expect(sampled.token >= 0 && std::isfinite(sampled.logprob), "finite logits", kernels);
      uint32_t bits;
      std::memcpy(&bits, &sampled.logprob, sizeof bits);
      digest = (digest ^ bits ^ uint64_t(sampled.token) << 32) * 0x100000001b3;
    }
  }
  return digest;
}

}  // namespace

int main() {
  check_elementary_functions(*supported_kernels().front());
  std::optional<uint64_t> first;
  for (const Kernels* kernels : supported_kernels()) {
    check_products(*kernels);
    const uint64_t whole = digest(*kernels, true, 1, kLength);
    expect(whole == digest(*kernels, true, 2, 1), "one token at a time", *kernels);
    expect(whole == digest(*kernels, true, 3, 37), "in chunks", *kernels);
    const uint64_t both = whole ^ digest(*kernels, false, 2, kLength);
    expect(both == first.value_or(both), "equal to the other instruction sets", *kernels);
    first = both;
    std::printf("%016llx %s\n", static_cast<unsigned long long>(both), kernels->name);
  }
}
