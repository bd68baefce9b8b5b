#pragma once

#include <array>
#include <string>

#include "streaming/stored.h"

namespace shunter::streaming {

// One expert on its way from disk. Its bytes arrive in a buffer just as the file has them.
class Load {
 public:
  // What a buffer needs for this expert.
  static size_t room(const StoredExpert& stored);

  explicit Load(uint8_t* buffer) : buffer_(buffer) {}
  // Makes the reads, which are then to be submitted.
  void begin(const StoredExpert& stored);

  Reader::Reads reads() const { return {listed_.data(), count_}; }
  // Whether the bytes of all matrices but the last are there.
  bool inner_arrived() const { return are_done(inner_count_); }
  bool arrived() const { return are_done(count_); }
  // Whether the reader has finished with the buffer, one way or another.
  bool settled() const;
  size_t bytes_read() const;
  // Why a settled load is of no use, or nothing.
  std::optional<std::string> failure() const;

  // Whether any matrix does, for so many tokens, as those of `shape`.
  bool needs_packing(const Mlp& shape, int tokens) const;
  ReadMatrix matrix(Mlp::Part part) const;
  // Packs one panel of `slot`'s, into it or else into `lone`. Different panels may be filled at the
  // same time.
  void fill(const Kernels& kernels, Mlp::Part part, int panel, Mlp& slot,
            LonePanel* lone = nullptr);

 private:
  static constexpr size_t kMostReads = 6;

  bool are_done(size_t count) const;

  uint8_t* buffer_;
  const StoredExpert* stored_ = nullptr;
  std::array<Read, kMostReads> reads_;
  std::array<Read*, kMostReads> listed_{};
  size_t count_ = 0, inner_count_ = 0;
  std::atomic<bool> invalid_{false};
};

}  // namespace shunter::streaming
