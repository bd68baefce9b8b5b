#include "ops/low_rank.h"

namespace shunter::ops {

void LowRank::shrink(const Step& step, Rows x) {
  if (empty()) return;
  const auto floats_of = [](const Run& run) {
    return size_t(run.rows.end - run.rows.begin) * run.lora->rank;
  };
  size_t floats = 0;
  for (const Run& run : runs_) floats += floats_of(run);
  float* room = step.temporary<float>(5, floats);
  std::vector<std::pair<const Run*, int>> tasks;
  for (Run& run : runs_) {
    run.shrunk = std::exchange(room, room + floats_of(run));
    for (int r = 0; r < run.lora->rank; r += kShrinkRanks) tasks.emplace_back(&run, r);
  }
  step.device.pool.run(tasks.size(), [&](int task, int) {
    const auto [run, first_rank] = tasks[task];
    const FloatRows input{x[run->rows.begin], x.stride, run->rows.end - run->rows.begin};
    step.kernels().shrink(*run->lora, first_rank, input, run->shrunk);
  });
}

void LowRank::expand(const Kernels& kernels, int index, int panel, Range rows, Rows out) const {
  for (const Run& run : runs_) {
    const int begin = std::max(rows.begin, run.rows.begin), end = std::min(rows.end, run.rows.end);
    if (run.index != index || begin >= end) continue;
    const size_t rank = run.lora->rank;
    const FloatRows shrunk{run.shrunk + (begin - run.rows.begin) * rank, rank, end - begin};
    kernels.expand(*run.lora, panel, shrunk, out[begin - rows.begin], out.stride);
  }
}

void adapt_embedding(const Step& step, int row, const Matrix& table, float* out) {
  const Adapter* adapter = step.adapter_of(row);
  if (!adapter || !adapter->embedding) return;
  const LoraFactors& lora = adapter->embedding->factors();
  std::vector<float> shrunk(lora.rank);
  adapter->embedding->shrink_one_hot(step.rows[row].token, shrunk.data());
  for (int panel = 0; panel * kPanelRows < table.columns(); ++panel) {
    step.kernels().expand(lora, panel, {shrunk.data(), 0, 1}, out + panel * kPanelRows, 0);
  }
}

}  // namespace shunter::ops
