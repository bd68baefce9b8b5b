// Every task of every job runs exactly once, and sees what earlier jobs wrote.
#include "thread_pool.h"

#include <chrono>
#include <cstdio>
#include <vector>

int main() {
  constexpr int kJobs = 5000, kMostTasks = 37;
  for (int threads : {1, 2, 5}) {
    shunter::ThreadPool pool(threads);
    // Plain memory, so that ThreadSanitizer reports any access that the pool fails to order.
    std::vector<long> runs(kMostTasks), expected(kMostTasks), by_thread(threads);
    long total = 0;
    for (int job = 0; job < kJobs; ++job) {
      const int count = job * 7 % (kMostTasks + 1);
      // It rises, falls and is lifted. The last pool is destroyed with threads asleep under it.
      shunter::ThreadPool::limit((job / 100 * 3 + 2) % 7);
      pool.run(count, [&](int task, int thread) {
        ++runs[task];
        ++by_thread[thread];
        // A thread that loses its core in mid-task.
        if (job % 499 == 0 && task == 1) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      });
      for (int task = 0; task < count; ++task) ++expected[task];
      total += count;
      if (runs != expected) return std::printf("FAILED: job %d with %d threads\n", job, threads), 1;
      // Long enough for the workers to fall asleep.
      if (job % 250 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    for (long count : by_thread) total -= count;
    if (total != 0) return std::printf("FAILED: two threads shared a number\n"), 1;
  }
  std::printf("pool: every task ran once\n");
}
