#include "ops/ops.h"
#include "ops/tiles.h"

namespace shunter::ops {

Op linear(Value x, std::vector<Product> products) {
  int panels = 0;
  Forms forms;
  for (const auto& [out, weight, bias] : products) {
    panels += weight.panels();
    forms.add(weight);
  }
  return [=, products = std::move(products)](Step& step) {
    const Operand operand = prepare(step, x, forms);
    const Tiling tiling(step.row_count());
    // A tile stays in L2 while the panels stream past it.
    step.device.pool.run(tiling.count() * panels, [&](int task, int) {
      const Range rows = tiling[task / panels];
      int panel = task % panels;
      auto product = products.begin();
      for (; panel >= std::get<Matrix>(*product).panels(); ++product) {
        panel -= std::get<Matrix>(*product).panels();
      }
      const auto& [out, weight, bias] = *product;
      const Rows result{step[out][rows.begin] + panel * kPanelRows, step[out].stride};
      weight.multiply(step.kernels(), panel, operand.tile(rows), result.data, result.stride);
      if (!bias.empty()) add_bias(bias.data(), out.width, panel, result, rows.end - rows.begin);
    });
  };
}

}  // namespace shunter::ops
