#include "matrix.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

namespace shunter {

namespace {

// Bit i moves to bit 8 * (i % 4) + i / 4, where a shift and a mask line it up with its byte.
uint32_t spread_high_bits(uint32_t bits) {
  uint32_t spread = 0;
  for (int byte = 0; byte < 4; ++byte) {
    uint32_t x = bits >> byte & 0x11111111;
    x = (x | x >> 3) & 0x03030303;
    x = (x | x >> 6) & 0x000f000f;
    spread |= ((x | x >> 12) & 0xff) << 8 * byte;
  }
  return spread;
}

template <Format kFormat>
void place_block(const uint8_t* block, int row, uint8_t* out) {
  constexpr BlockLayout kLayout = layout_of(kFormat);
  constexpr int kField = kLayout.field_bytes;
  for (int i = 0; i < kLayout.fields; ++i) {
    std::memcpy(out + (i * kPanelRows + row) * kField, block + kLayout.fields_at + i * kField,
                kField);
  }
  out += kLayout.fields * kField * kPanelRows + 4 * row;
  for (int i = 0; i < kLayout.words; ++i) {
    uint32_t word;
    std::memcpy(&word, block + kLayout.words_at + 4 * i, 4);
    if (i == kLayout.high_bits_word) word = spread_high_bits(word);
    std::memcpy(out + 4 * i * kPanelRows, &word, 4);
  }
}

// Missing rows, and the missing end of a row of floats, become zeros.
template <Format kFormat>
void interleave(const uint8_t* data, size_t row_bytes, int rows, uint8_t* out) {
  constexpr size_t kBytes = layout_of(kFormat).bytes();
  for (size_t at = 0; at < row_bytes; at += kBytes, out += kBytes * kPanelRows) {
    for (int row = 0; row < kPanelRows; ++row) {
      if (row < rows && at + kBytes <= row_bytes) {
        place_block<kFormat>(data + row * row_bytes + at, row, out);
      } else {
        uint8_t padded[kBytes] = {};
        if (row < rows) std::memcpy(padded, data + row * row_bytes + at, row_bytes - at);
        place_block<kFormat>(padded, row, out);
      }
    }
  }
}

template <int... kFormats>
auto interleaver(Format format, std::integer_sequence<int, kFormats...>) {
  static constexpr decltype(&interleave<Format::F32>) kAll[] = {interleave<Format(kFormats)>...};
  return kAll[int(format)];
}

}  // namespace

size_t Matrix::panel_bytes(Format format, int columns) {
  const BlockLayout& layout = layout_of(format);
  return size_t(ceil_div(columns, layout.values)) * layout.bytes() * kPanelRows;
}

Matrix::Matrix(Format format, int rows, int columns, std::shared_ptr<Memory> memory, size_t offset,
               size_t panel_stride)
    : format_(format),
      rows_(rows),
      columns_(columns),
      memory_(std::move(memory)),
      data_(memory_->data() + offset),
      stride_(panel_stride) {
  if (rows <= 0 || columns <= 0 || (quantised() && columns % layout_of(format).values)) {
    throw std::invalid_argument("a matrix's rows must be whole blocks of its format");
  }
  if (offset + (panels() - 1) * stride_ + panel_bytes(format, columns) > memory_->size()) {
    throw std::invalid_argument("the matrix does not fit its memory");
  }
}

void Matrix::fill(const Kernels& kernels, int first_row, Format source,
                  std::span<const uint8_t> data) {
  const bool converts = source != format_;
  if (converts && (is_quantised(source) || (format_ != Format::Q8_0 && format_ != Format::Q4_1))) {
    throw std::invalid_argument("only floats can be quantised, and only to Q8_0 or Q4_1");
  }
  const size_t row_bytes = size_t(columns_) * layout_of(source).bytes() / layout_of(source).values;
  const int rows = data.size() / row_bytes;
  if (data.size() % row_bytes || first_row < 0 || first_row % kPanelRows ||
      rows > rows_ - first_row) {
    throw std::invalid_argument("the data is not whole rows of the matrix");
  }
  const auto pack = interleaver(source, std::make_integer_sequence<int, kFormatCount>());
  std::vector<uint8_t> floats(converts ? panel_bytes(source, columns_) : 0);
  for (int row = 0; row < rows; row += kPanelRows) {
    uint8_t* panel = data_ + (first_row + row) / kPanelRows * stride_;
    pack(&data[row * row_bytes], row_bytes, std::min(kPanelRows, rows - row),
         converts ? floats.data() : panel);
    if (converts) kernels.matrix[int(source)].requantise(floats.data(), columns_, format_, panel);
  }
}

}  // namespace shunter
