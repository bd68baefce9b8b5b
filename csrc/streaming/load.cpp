#include "streaming/load.h"

#include <algorithm>

namespace shunter::streaming {

namespace {

// Calls visit(extent, matrix) once for each. Gate and up can be cut from the same bytes.
template <class Visit>
void for_extents(const StoredExpert& stored, Visit visit) {
  for (size_t matrix = 0; matrix < stored.size(); ++matrix) {
    const StoredMatrix& own = stored[matrix];
    const StoredMatrix* before = matrix ? &stored[matrix - 1] : nullptr;
    if (!before || before->extent != own.extent) visit(own.extent, matrix);
    if (own.scales && !(before && before->scales && before->scales->extent == own.scales->extent)) {
      visit(own.scales->extent, matrix);
    }
  }
}

}  // namespace

size_t Load::room(const StoredExpert& stored) {
  size_t room = 0;
  for_extents(stored, [&](const Extent& extent, size_t) { room += extent.room(); });
  return room;
}

void Load::begin(const StoredExpert& stored) {
  stored_ = &stored;
  invalid_ = false;
  count_ = 0;
  uint8_t* room = buffer_;
  for_extents(stored, [&](const Extent& extent, size_t matrix) {
    Read* read = listed_[count_] = &reads_[count_];
    read->extent = extent;
    read->room = room;
    room += extent.room();
    ++count_;
    if (matrix + 1 < stored.size()) inner_count_ = count_;
  });
}

bool Load::are_done(size_t count) const {
  return std::ranges::all_of(reads().first(count),
                             [&](Read* read) { return read->state == Read::DONE; });
}

bool Load::settled() const {
  return std::ranges::none_of(reads(), [](Read* read) { return read->state == Read::PENDING; });
}

size_t Load::bytes_read() const {
  size_t bytes = 0;
  for (const Read* read : reads()) bytes += read->state == Read::DONE ? read->extent.size : 0;
  return bytes;
}

std::optional<std::string> Load::failure() const {
  for (const Read* read : reads()) {
    if (read->state == Read::FAILED) return read->failure();
  }
  if (invalid_) return "it holds NaN";
  return {};
}

ReadMatrix Load::matrix(Mlp::Part part) const {
  const auto data = [&](const Extent& extent) {
    return std::ranges::find(reads_, extent, &Read::extent)->data();
  };
  const StoredMatrix& own = stored_->rbegin()[Mlp::DOWN - part];
  return {own, data(own.extent), own.scales ? data(own.scales->extent) : nullptr};
}

bool Load::needs_packing(const Mlp& shape, int tokens) const {
  const auto stored = stored_->rbegin();
  return tokens > kStripRows || streaming::needs_packing(stored[0], shape.down) ||
         streaming::needs_packing(stored[1], shape.up) ||
         (shape.gate && streaming::needs_packing(stored[2], *shape.gate));
}

void Load::fill(const Kernels& kernels, Mlp::Part part, int panel, Mlp& slot, LonePanel* lone) {
  const ReadMatrix read = matrix(part);
  Matrix& own = slot[part];
  const auto pack = [&](int first, int rows, uint8_t* out) {
    if (!read.pack(kernels, first, rows, own.columns(), out)) invalid_ = true;
  };
  const Matrix::Source source{read.stored.format, read.stored.gain, std::cref(pack)};
  lone ? lone->fill(kernels, own, panel, source) : own.fill_panel(kernels, panel, source);
}

}  // namespace shunter::streaming
