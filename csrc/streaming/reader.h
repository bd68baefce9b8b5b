#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

namespace shunter::streaming {

// Direct reads must start, end and land on a multiple of the disk's block. This suits all disks.
constexpr size_t kAlignment = 4096;

// A run of bytes in an open file.
struct Extent {
  int descriptor = -1;
  uint64_t offset = 0, size = 0;

  bool operator==(const Extent&) const = default;
  size_t lead() const { return offset % kAlignment; }
  // What a read takes, once it has been widened to whole blocks.
  size_t room() const { return (lead() + size + kAlignment - 1) / kAlignment * kAlignment; }
};

struct Read {
  enum State { PENDING, DONE, FAILED, WITHDRAWN };

  Extent extent;
  uint8_t* room = nullptr;  // Aligned, and the reader's for as long as the read is pending.
  std::atomic<State> state{WITHDRAWN};
  int error = 0;  // Of a failed read: errno, or 0 if the file ended first.

  const uint8_t* data() const { return room + extent.lead(); }
  std::string failure() const;
};

// Does a read on this thread, and returns what its state is to be.
Read::State read_alone(Read& read);

// Threads that do nothing but read, each one run at a time. A run is a read, joined with the queued
// ones that continue it in the file.
class Reader {
 public:
  // No read ahead begins while a needed one is queued.
  enum Priority { NEEDED, AHEAD };
  using Reads = std::span<Read* const>;

  explicit Reader(int threads);
  ~Reader();

  void submit(Reads reads, Priority priority);
  // These two leave alone the reads that have begun.
  void hasten(Reads reads);
  void withdraw(Reads reads);

  // Grows whenever reads have finished. Note it, look at their states, and only then wait.
  uint64_t progress() const { return progress_; }
  void wait_beyond(uint64_t progress);

 private:
  bool unqueue(Read* read);
  void take_run(std::vector<Read*>& run);
  void work();
  void stop();

  std::mutex mutex_;
  std::condition_variable submitted_, finished_;
  std::deque<Read*> queues_[2];
  std::atomic<uint64_t> progress_{0};
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shunter::streaming
