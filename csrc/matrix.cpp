#include "matrix.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#include "folded_codes.h"
#include "halves.h"

namespace shunter {

namespace {

std::atomic<size_t> serials;

using Four = uint32_t __attribute__((vector_size(16)));

// Four words of each of four rows become four rows' worth of each word.
void transpose_words(const uint8_t* from, size_t row_bytes, uint8_t* to) {
  Four rows[4];
  for (int row = 0; row < 4; ++row) std::memcpy(&rows[row], from + row * row_bytes, sizeof(Four));
  for (int round = 0; round < 2; ++round) {
    const Four zipped[4] = {__builtin_shufflevector(rows[0], rows[2], 0, 4, 1, 5),
                            __builtin_shufflevector(rows[0], rows[2], 2, 6, 3, 7),
                            __builtin_shufflevector(rows[1], rows[3], 0, 4, 1, 5),
                            __builtin_shufflevector(rows[1], rows[3], 2, 6, 3, 7)};
    std::ranges::copy(zipped, rows);
  }
  for (int word = 0; word < 4; ++word)
    std::memcpy(to + 4 * word * kSliceRows, &rows[word], sizeof(Four));
}

template <Format kFormat>
void fold_words(uint8_t* words) {
  constexpr int kWords = layout_of(kFormat).words;
  for (int row = 0; row < kSliceRows; row += 4) {
    Four file[kWords], folded[kWords];
    const auto at = [&](int i) { return words + 4 * (i * kSliceRows + row); };
    for (int i = 0; i < kWords; ++i) std::memcpy(&file[i], at(i), sizeof(Four));
    fold_block<kFormat>(file, folded);
    for (int i = 0; i < kWords; ++i) std::memcpy(at(i), &folded[i], sizeof(Four));
  }
}

// One block of each of a slice's rows. They are read side by side, a pattern that the processor
// does not foresee, so as many bytes are fetched from `ahead` on, a line at a time.
template <Format kFormat>
void place_blocks(const uint8_t* blocks, size_t row_bytes, const uint8_t* ahead, uint8_t* out) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  constexpr int kField = kLayout.field_bytes;
  const auto fetch = [&, begin = out](const uint8_t* to) {
    __builtin_prefetch(ahead + (to - begin), 0, 2);
  };
  for (int i = 0; i < kLayout.fields; ++i) {
    fetch(out);
    for (int row = 0; row < kSliceRows; ++row, out += kField) {
      std::memcpy(out, blocks + row * row_bytes + kLayout.fields_at + i * kField, kField);
    }
  }
  for (int i = 0; i < kLayout.words; i += 4) {
    const int first = std::min(i, kLayout.words - 4);  // The last four may overlap those before.
    for (int row = 0; row < kSliceRows; row += 4) {
      fetch(out + 4 * first * kSliceRows + 16 * row);
      transpose_words(blocks + row * row_bytes + kLayout.words_at + 4 * first, row_bytes,
                      out + 4 * (first * kSliceRows + row));
    }
  }
  if constexpr (is_folded(kFormat)) fold_words<kFormat>(out);
}

template <Format kFormat>
void interleave(const uint8_t* data, size_t row_bytes, int rows, uint8_t* out) {
  constexpr size_t kBytes = layout_of(kFormat).bytes();
  for (size_t at = 0; at < row_bytes; at += kBytes, out += kBytes * kSliceRows) {
    const uint8_t* next_slice = data + (row_bytes + at) * kSliceRows;
    if (rows == kSliceRows && at + kBytes <= row_bytes) {
      place_blocks<kFormat>(data + at, row_bytes, next_slice, out);
      continue;
    }
    uint8_t padded[kSliceRows][kBytes] = {};
    for (int row = 0; row < rows; ++row) {
      std::memcpy(padded[row], data + row * row_bytes + at, std::min(kBytes, row_bytes - at));
    }
    place_blocks<kFormat>(reinterpret_cast<const uint8_t*>(padded), kBytes, next_slice, out);
  }
}

template <int... kFormats>
auto interleaver(Format format, std::integer_sequence<int, kFormats...>) {
  static constexpr decltype(&interleave<Format::F32>) kAll[] = {interleave<Format(kFormats)>...};
  return kAll[int(format)];
}

size_t slice_bytes(Format format, int columns) {
  const BlockLayout& layout = layout_of(format);
  return size_t(ceil_div(columns, layout.values)) * layout.bytes() * kSliceRows;
}

}  // namespace

void pack_slice(Format format, const uint8_t* data, size_t row_bytes, int rows, uint8_t* out) {
  interleaver(format, std::make_integer_sequence<int, kFormatCount>())(data, row_bytes, rows, out);
}

size_t Matrix::packed_bytes(Format format, int rows, int columns) {
  return ceil_div(rows, kPanelRows) * kSlices * slice_bytes(format, columns);
}

Matrix::Matrix(Format format, int rows, int columns, std::shared_ptr<Memory> memory, size_t offset,
               std::shared_ptr<const Codebook> codebook)
    : serial_(serials++),
      format_(format),
      rows_(rows),
      columns_(columns),
      memory_(std::move(memory)),
      codebook_(std::move(codebook)),
      data_(memory_->data() + offset),
      slice_bytes_(slice_bytes(format, columns)) {
  if (rows <= 0 || columns <= 0 ||
      ((quantised() || format == Format::FP8) && columns % layout_of(format).values)) {
    throw std::invalid_argument("a matrix's rows must be whole blocks of its format");
  }
  if (offset + packed_bytes(format, rows, columns) > memory_->size()) {
    throw std::invalid_argument("the matrix does not fit its memory");
  }
  if (has_codebook(format) && !codebook_)
    throw std::invalid_argument("the format needs a codebook");
  gains_.reset(new float[panels()]);
  std::fill_n(gains_.get(), panels(), 1.0f);
}

float Matrix::quantise(const Kernels& kernels, Format source, Panel floats, uint8_t* out,
                       size_t slice_stride) const {
  const auto times = [&](float factor) {
    return kernels.matrix[int(source)].requantise(floats, columns_, factor, format_, out,
                                                  slice_stride);
  };
  const auto [least, greatest] = times(1);
  if (!std::isfinite(greatest)) return greatest;  // Codes would hide it from the results.
  if (greatest == 0 || (suits_halves(least) && suits_halves(greatest))) return 1;
  const int exponent = half_exponent(greatest);
  times(std::ldexp(1.0f, -exponent));
  return std::ldexp(1.0f, exponent);
}

void Matrix::fill(const Kernels& kernels, int first_row, Format source,
                  std::span<const uint8_t> data, float gain) {
  if (source != format_ && (is_quantised(source) || !can_quantise_to(format_))) {
    throw std::invalid_argument("only floats can be quantised, and not to every format");
  }
  const size_t row_bytes = size_t(columns_) * layout_of(source).bytes() / layout_of(source).values;
  const int rows = data.size() / row_bytes;
  if (data.size() % row_bytes || first_row < 0 || first_row % kPanelRows ||
      rows > rows_ - first_row) {
    throw std::invalid_argument("the data is not whole rows of the matrix");
  }
  const Source packer{source, gain, [&](int first, int count, uint8_t* out) {
                        const int row = std::min(rows, first - first_row);
                        pack_slice(source, data.data() + row * row_bytes, row_bytes,
                                   std::min(count, rows - row), out);
                      }};
  for (int done = 0; done < rows; done += kPanelRows) {
    fill_panel(kernels, (first_row + done) / kPanelRows, packer);
  }
}

void Matrix::fill_panel(const Kernels& kernels, int panel, const Source& source) {
  gains_[panel] =
      pack_panel(kernels, panel, source, data_ + panel * slice_bytes_, at(0).slice_stride);
}

float Matrix::pack_panel(const Kernels& kernels, int panel, const Source& source, uint8_t* out,
                         size_t slice_stride) const {
  const bool converts = source.format != format_;
  std::vector<uint8_t> floats(converts ? packed_bytes(source.format, kPanelRows, columns_) : 0);
  const size_t stride = converts ? floats.size() / kSlices : slice_stride;
  for (int slice = 0; slice < kSlices; ++slice) {
    const int first = std::min(rows_, panel * kPanelRows + slice * kSliceRows);
    source.pack(first, std::min(kSliceRows, rows_ - first),
                (converts ? floats.data() : out) + slice * stride);
  }
  if (!converts) return source.gain;
  return source.gain * quantise(kernels, source.format, {floats.data(), stride}, out, slice_stride);
}

void LonePanel::fill(const Kernels& kernels, const Matrix& shape, int panel,
                     const Matrix::Source& source) {
  uint8_t* out = room_.get<uint8_t>(kSlices * shape.slice_bytes_);
  shape_ = &shape;
  panel_ = {out, shape.slice_bytes_, shape.codebook_.get()};
  gain_ = shape.pack_panel(kernels, panel, source, out, panel_.slice_stride);
}

void LonePanel::multiply(const Kernels& kernels, const Tile& tile, float* out,
                         size_t stride) const {
  kernels.matrix[int(shape_->format())].multiply(panel_, shape_->columns(), tile, out, stride);
  amplify(out, stride, tile.count, kPanelRows, gain_);
}

}  // namespace shunter
