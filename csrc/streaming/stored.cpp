#include "streaming/stored.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace shunter::streaming {

namespace {

template <class T>
T item(const uint8_t* items, size_t index) {
  T value;
  std::memcpy(&value, items + index * sizeof value, sizeof value);
  return value;
}

float scale_at(const Kernels& kernels, ScaleType type, const uint8_t* scales, size_t index) {
  if (type == ScaleType::F32) return item<float>(scales, index);
  if (type == ScaleType::F8_E8M0) return std::ldexp(1.0f, scales[index] - 127);
  const uint16_t halves[kPanelRows] = {item<uint16_t>(scales, index)};
  if (type == ScaleType::BF16) return std::bit_cast<float>(uint32_t{halves[0]} << 16);
  float floats[kPanelRows];
  kernels.from_halves(halves, kPanelRows, 1, floats);
  return floats[0];
}

// In the file a byte holds neighbours. In a GGUF block it holds values i and i + 16.
void join_mxfp4(const uint8_t* pairs, const uint8_t* exponents, int blocks, uint8_t* out) {
  using Eight = uint8_t __attribute__((vector_size(8)));
  for (int block = 0; block < blocks; ++block, out += layout_of(Format::MXFP4).bytes()) {
    const Eight low = item<Eight>(pairs, 2 * block), high = item<Eight>(pairs, 2 * block + 1);
    const Eight even = (low & 15) | high << 4, odd = low >> 4 | (high & 0xf0);
    const auto codes =
        __builtin_shufflevector(even, odd, 0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
    out[0] = exponents[block];
    std::memcpy(out + 1, &codes, sizeof codes);
  }
}

// False if a code is NaN, which the kernels would take for a number.
bool join_fp8(const Kernels& kernels, const uint8_t* codes, const StoredScales& grid,
              const uint8_t* scales, int row, int columns, uint8_t* out) {
  const size_t first = size_t(grid.first_row + row) / grid.rows * ceil_div(columns, grid.columns);
  for (int start = 0; start < columns; start += grid.columns) {
    const float scale = scale_at(kernels, grid.type, scales, first + start / grid.columns);
    for (int at = start; at < std::min(columns, start + grid.columns); at += kGroupSize) {
      std::memcpy(out, &scale, sizeof scale);
      std::memcpy(out + sizeof scale, codes + at, kGroupSize);
      out += layout_of(Format::FP8).bytes();
    }
  }
  uint8_t highest = 0;
  for (int at = 0; at < columns; ++at) highest = std::max<uint8_t>(highest, codes[at] | 0x80);
  return highest != 0xff;
}

// Packs a slice of floats from the transposed matrix. A block interleaves its rows in pieces of
// kPiece values, so each piece of the slice is that many of the file's rows, zipped.
template <class Float, int kPiece, class Step>
void pack_columns(const uint8_t* data, size_t stride, Step step, int rows, int columns,
                  uint8_t* out) {
  constexpr int kAhead = 16;  // The processor does not foresee a stride that crosses pages.
  Float piece[kSliceRows][kPiece];
  for (int first = 0; first < whole_panels(columns); first += kPiece, out += sizeof piece) {
    const uint8_t* from = data + first * stride;
    if (rows == kSliceRows && first + kPiece <= columns) {
      Float lines[kPiece][kSliceRows];
      for (int i = 0; i < kPiece; ++i) {
        __builtin_prefetch(from + (kAhead + i) * stride + sizeof lines[0] - 1);
        for (int row = 0; row < kSliceRows; ++row) {
          lines[i][row] = item<Float>(from + i * stride, row * step);
        }
      }
      for (int row = 0; row < kSliceRows; ++row) {
        for (int i = 0; i < kPiece; ++i) piece[row][i] = lines[i][row];
      }
    } else {
      for (int row = 0; row < kSliceRows; ++row) {
        for (int i = 0; i < kPiece; ++i) {
          const bool exists = row < rows && first + i < columns;
          piece[row][i] = exists ? item<Float>(from + i * stride, row * step) : 0;
        }
      }
    }
    std::memcpy(out, piece, sizeof piece);
  }
}

template <class Float, int kPiece>
void pack_transposed(const StoredMatrix& stored, const uint8_t* values, int first, int rows,
                     int columns, uint8_t* out) {
  const auto pack = [&](auto step) {
    pack_columns<Float, kPiece>(values + first * sizeof(Float), stored.extent.size / columns, step,
                                rows, columns, out);
  };
  stored.row_step == 1 ? pack(std::integral_constant<int, 1>()) : pack(stored.row_step);
}

}  // namespace

bool ReadMatrix::pack(const Kernels& kernels, int first, int rows, int columns,
                      uint8_t* out) const {
  const Format format = stored.format;
  const size_t row_bytes = layout_of(format).bytes() * size_t(columns) / layout_of(format).values;
  first = stored.first_row + first * stored.row_step;
  if (stored.transposed) {
    const auto pack_floats = format == Format::BF16  ? pack_transposed<uint16_t, 2>
                             : format == Format::F16 ? pack_transposed<uint16_t, 1>
                                                     : pack_transposed<uint32_t, 1>;
    pack_floats(stored, values, first, rows, columns, out);
    return true;
  }
  if (!stored.scales && stored.row_step == 1) {
    pack_slice(format, values + first * row_bytes, row_bytes, rows, out);
    return true;
  }
  thread_local std::vector<uint8_t> joined;
  joined.resize(std::max(joined.size(), rows * row_bytes));
  bool valid = true;
  for (int i = 0; i < rows; ++i) {
    const size_t row = first + i * stored.row_step, blocks = columns / kGroupSize;
    uint8_t* to = &joined[i * row_bytes];
    if (!stored.scales) {
      std::memcpy(to, values + row * row_bytes, row_bytes);
    } else if (format == Format::MXFP4) {
      join_mxfp4(values + row * columns / 2, scales + row * blocks, blocks, to);
    } else {
      valid &= join_fp8(kernels, values + row * columns, *stored.scales, scales, row, columns, to);
    }
  }
  pack_slice(format, joined.data(), row_bytes, rows, out);
  return valid;
}

void ReadMatrix::multiply(const Kernels& kernels, int columns, Range panels, const Tile& tile,
                          float* out, size_t stride) const {
  const size_t first = stored.first_row + panels.begin * kPanelRows;
  const Transposed weights{values + first * layout_of(stored.format).bytes() / kGroupSize,
                           stored.extent.size / columns, columns,
                           (panels.end - panels.begin) * kPanelRows};
  kernels.multiply_transposed(stored.format, weights, tile, out, stride);
  amplify(out, stride, tile.count, weights.outputs, stored.gain);
}

}  // namespace shunter::streaming
