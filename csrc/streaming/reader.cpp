#include "streaming/reader.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace shunter::streaming {

namespace {

// Longer runs are no faster, and keep the reads that they begin with from the step for longer.
constexpr size_t kRunBytes = 4 << 20;
constexpr size_t kRunReads = 64;

uint64_t first_block(const Extent& extent) { return extent.offset - extent.lead(); }

// One call for all. A block that two extents share lands in the later one's room, and is copied.
bool read_together(std::span<Read* const> run) {
  iovec pieces[kRunReads];
  const size_t last = run.size() - 1;
  for (size_t i = 0; i < last; ++i) {
    pieces[i] = {run[i]->room, first_block(run[i + 1]->extent) - first_block(run[i]->extent)};
  }
  const Extent &front = run[0]->extent, &back = run[last]->extent;
  pieces[last] = {run[last]->room, back.room()};
  const ssize_t count = preadv(front.descriptor, pieces, run.size(), first_block(front));
  if (count < ssize_t(back.offset + back.size - first_block(front))) return false;
  for (size_t i = last; i--;) {
    std::memcpy(run[i]->room + pieces[i].iov_len, run[i + 1]->room, run[i + 1]->extent.lead());
  }
  return true;
}

}  // namespace

std::string Read::failure() const {
  if (error) return std::generic_category().message(error);
  return "the file ends before byte " + std::to_string(extent.offset + extent.size);
}

Read::State read_alone(Read& read) {
  const Extent& extent = read.extent;
  for (size_t done = 0; done < extent.lead() + extent.size;) {
    const ssize_t count = pread(extent.descriptor, read.room + done, extent.room() - done,
                                first_block(extent) + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      read.error = count ? errno : 0;
      return Read::FAILED;
    }
    done += count;
  }
  return Read::DONE;
}

Reader::Reader(int threads) {
  try {
    while (threads--) threads_.emplace_back(&Reader::work, this);
  } catch (...) {
    stop();
    throw;
  }
}

Reader::~Reader() { stop(); }

void Reader::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  submitted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Reader::submit(Reads reads, Priority priority) {
  if (reads.empty()) return;
  for (Read* read : reads) read->state = Read::PENDING;
  {
    const std::lock_guard lock(mutex_);
    queues_[priority].insert(queues_[priority].end(), reads.begin(), reads.end());
  }
  submitted_.notify_all();
}

void Reader::hasten(Reads reads) {
  const std::lock_guard lock(mutex_);
  for (Read* read : reads) {
    if (unqueue(read)) queues_[NEEDED].push_back(read);
  }
}

void Reader::withdraw(Reads reads) {
  const std::lock_guard lock(mutex_);
  for (Read* read : reads) {
    if (unqueue(read)) read->state = Read::WITHDRAWN;
  }
}

bool Reader::unqueue(Read* read) { return std::erase(queues_[AHEAD], read); }

void Reader::wait_beyond(uint64_t progress) {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return progress_ != progress; });
}

void Reader::take_run(std::vector<Read*>& run) {
  std::deque<Read*>& queue = queues_[queues_[NEEDED].empty() ? AHEAD : NEEDED];
  run.clear();
  size_t bytes = 0;
  for (auto next = queue.begin(); next != queue.end();) {
    const Extent last = (*next)->extent;
    run.push_back(*next);
    queue.erase(next);
    if ((bytes += last.size) >= kRunBytes || run.size() == kRunReads) return;
    next = std::ranges::find_if(queue, [&](const Read* read) {
      const Extent& extent = read->extent;
      return extent.descriptor == last.descriptor && extent.offset == last.offset + last.size;
    });
  }
}

void Reader::work() {
  std::vector<Read*> run;
  std::unique_lock lock(mutex_);
  while (true) {
    submitted_.wait(lock,
                    [&] { return stopping_ || queues_[NEEDED].size() + queues_[AHEAD].size(); });
    if (stopping_) return;
    take_run(run);
    lock.unlock();
    // If a run falls short, reading its parts alone shows which of them are at fault.
    const bool whole = run.size() > 1 && read_together(run);
    for (Read* read : run) read->state = whole ? Read::DONE : read_alone(*read);
    lock.lock();
    ++progress_;
    finished_.notify_all();
  }
}

}  // namespace shunter::streaming
