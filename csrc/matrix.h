#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "kernels/kernels.h"
#include "memory.h"

namespace shunter {

// Packs up to kSliceRows rows, laid out as in a file. Missing rows, and the missing end of a row of
// floats, become zeros.
void pack_slice(Format format, const uint8_t* data, size_t row_bytes, int rows, uint8_t* out);

inline void amplify(float* values, size_t stride, int rows, int columns, float gain) {
  for (int row = 0; gain != 1 && row < rows; ++row) {
    for (int i = 0; i < columns; ++i) values[row * stride + i] *= gain;
  }
}

// Packed weights, [rows, columns], somewhere in a Memory. See layout.h.
class Matrix {
 public:
  static size_t packed_bytes(Format format, int rows, int columns);

  Matrix(Format format, int rows, int columns, std::shared_ptr<Memory> memory, size_t offset,
         std::shared_ptr<const Codebook> codebook = nullptr);

  // Packs whole rows, laid out as in a file, from `first_row`, which must start a panel. Floats
  // are quantised if the matrix is. The weights are the data times `gain`. Different panels may be
  // filled at the same time.
  void fill(const Kernels& kernels, int first_row, Format source, std::span<const uint8_t> data,
            float gain = 1);

  // One panel's rows, however they lie. `pack(first_row, rows, out)` packs a slice, in `format`.
  struct Source {
    Format format;
    float gain;
    std::function<void(int first_row, int rows, uint8_t* out)> pack;
  };
  void fill_panel(const Kernels& kernels, int panel, const Source& source);

  Format format() const { return format_; }
  bool quantised() const { return is_quantised(format_); }
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int panels() const { return ceil_div(rows_, kPanelRows); }
  // Matrices are numbered as they are made, and a copy keeps its number.
  size_t serial() const { return serial_; }

  void multiply(const Kernels& kernels, int panel, const Tile& tile, float* out,
                size_t stride) const {
    kernels.matrix[int(format_)].multiply(at(panel), columns_, tile, out, stride);
    amplify(out, stride, tile.count, kPanelRows, gains_[panel]);
  }

  void decode_row(const Kernels& kernels, int row, float* out) const {
    kernels.matrix[int(format_)].decode_row(at(row / kPanelRows), columns_, row % kPanelRows, out);
    amplify(out, 0, 1, columns_, gains_[row / kPanelRows]);
  }

 private:
  friend class LonePanel;

  // These two return the gain.
  float pack_panel(const Kernels& kernels, int panel, const Source& source, uint8_t* out,
                   size_t slice_stride) const;
  float quantise(const Kernels& kernels, Format source, Panel floats, uint8_t* out,
                 size_t slice_stride) const;
  Panel at(int panel) const {
    return {data_ + panel * slice_bytes_, panels() * slice_bytes_, codebook_.get()};
  }

  size_t serial_;
  Format format_;
  int rows_, columns_;
  std::shared_ptr<Memory> memory_;
  std::shared_ptr<const Codebook> codebook_;
  uint8_t* data_;
  size_t slice_bytes_;
  // A panel's weights are what it holds times its gain. That is 1, unless the file has one, or
  // they were quantised here and the float16 scales of their blocks would have been out of range.
  // Copies share the gains, as they do the weights.
  std::shared_ptr<float[]> gains_;
};

// One panel of a matrix, packed apart from it, in room that stays in one core's cache.
class LonePanel {
 public:
  void fill(const Kernels& kernels, const Matrix& shape, int panel, const Matrix::Source& source);
  // As that panel of the matrix would, had it been filled.
  void multiply(const Kernels& kernels, const Tile& tile, float* out, size_t stride) const;

 private:
  Scratch room_;
  const Matrix* shape_ = nullptr;
  Panel panel_{};
  float gain_ = 1;
};

struct Mlp {
  enum Part { GATE, UP, DOWN };

  std::optional<Matrix> gate;
  Matrix up, down;

  Matrix& operator[](Part part) { return part == GATE ? *gate : part == UP ? up : down; }
};

}  // namespace shunter
