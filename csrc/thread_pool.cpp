#include "thread_pool.h"

#include <algorithm>
#include <chrono>

namespace shunter {

namespace {

using Clock = std::chrono::steady_clock;

// Covers the gaps within a step. Offering the core sooner could lose it for a whole time slice.
constexpr std::chrono::microseconds kBeforeYielding{100};
// Bridges the Python between two steps, so that a busy server never sleeps.
constexpr std::chrono::microseconds kBeforeSleeping{1000};

// False if the condition is taking so long that the thread should sleep.
template <class Condition>
bool spin_until(const Condition& condition) {
  for (Clock::time_point start{};;) {
    for (int spin = 0; spin < 64; ++spin) {
      if (condition()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    const Clock::time_point now = Clock::now();
    if (start == Clock::time_point{}) start = now;
    if (now - start > kBeforeSleeping) return false;
    if (now - start > kBeforeYielding) std::this_thread::yield();
  }
}

// Takes one task from the front or the back. Negative if there is none.
int claim(std::atomic<uint64_t>& bounds, bool front) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (true) {
    const uint32_t next = seen, end = seen >> 32;
    if (next >= end) return -1;
    const uint64_t rest = front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) {
      return front ? next : end - 1;
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : ranges_(threads), active_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_.emplace_back(&ThreadPool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  active_ = size();
  active_.notify_all();
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::share(int count, const void* task, Call call) {
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0, active = follow_limit(); thread < active; ++thread) {
    const uint64_t begin = int64_t{count} * thread / active;
    const uint64_t end = int64_t{count} * (thread + 1) / active;
    ranges_[thread].bounds.store(end << 32 | begin, std::memory_order_release);
  }
  ++generation_;
  if (sleepers_ > 0) generation_.notify_all();
  drain(0);
  // Leaving the core idle lets the system move a displaced worker onto it.
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

int ThreadPool::follow_limit() {
  const int limit = limit_.load(std::memory_order_relaxed);
  const int active = limit > 0 ? std::min(limit, size()) : size();
  if (active != active_.load(std::memory_order_relaxed)) {
    active_ = active;
    active_.notify_all();
  }
  return active;
}

void ThreadPool::drain(int thread) {
  int done = 0;
  for (int distance = 0; distance < size(); ++distance) {
    auto& bounds = ranges_[(thread + distance) % size()].bounds;
    for (int index; (index = claim(bounds, distance == 0)) >= 0; ++done)
      call_(task_, index, thread);
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    if (!spin_until([&] { return generation_.load(std::memory_order_relaxed) != seen; })) {
      ++sleepers_;
      generation_.wait(seen);
      --sleepers_;
    }
    for (int active; (active = active_) <= thread;) active_.wait(active);
    seen = generation_;
    drain(thread);
  }
}

}  // namespace shunter
