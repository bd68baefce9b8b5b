#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace shunter {

// Persistent threads that share out the tasks of one job at a time. The caller is thread 0.
//
// Each thread starts with a contiguous range of tasks, which keeps its reads sequential, and then
// takes from the far end of the others' ranges. A job ends when its tasks are done, not when every
// thread has reported, so a thread that has lost its core holds up one task at most.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(ranges_.size()); }

  // From their next jobs on, all of the process's pools use at most so many threads. The others
  // sleep, which leaves their cores to other processes. Zero lifts the limit.
  static void limit(int threads) { limit_.store(threads, std::memory_order_relaxed); }

  // Calls task(index, thread) for each index below `count`. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1 || size() == 1) {
      for (int index = 0; index < count; ++index) task(index, 0);
    } else if (count > 0) {
      share(count, &task, [](const void* erased, int index, int thread) {
        (*static_cast<const Task*>(erased))(index, thread);
      });
    }
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);
  static constexpr int kLine = 128;

  // The next task in the low half and the end in the high half, so that both ends change at once.
  struct alignas(kLine) Range {
    std::atomic<uint64_t> bounds{0};
  };

  void share(int count, const void* task, Call call);
  int follow_limit();
  void drain(int thread);
  void work(int thread);
  void stop();

  static inline std::atomic<int> limit_{0};

  std::vector<Range> ranges_;
  std::vector<std::thread> workers_;
  // A thread reads these two only while it holds a task, and then the job cannot change.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(kLine) std::atomic<int> unfinished_{0};
  alignas(kLine) std::atomic<uint32_t> generation_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<int> active_;  // The threads from this one on are asleep, or about to be.
  std::atomic<bool> stopping_{false};
};

}  // namespace shunter
