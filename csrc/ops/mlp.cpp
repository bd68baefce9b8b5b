// MLPs: one for all rows, or one for each expert's rows.
#include <numeric>

#include "ops/low_rank.h"
#include "ops/ops.h"
#include "ops/tiles.h"
#include "streaming/cache.h"

namespace shunter::ops {

namespace {

using streaming::Wave;

struct ExpertTile {
  Wave::Expert expert;
  Range rows;  // One tile, of the input and of the output.
  // A panel is packed once, by a task that then takes all of the expert's tiles. So the first of
  // them stands for all, and the others for none.
  int stands_for = 1;

  bool is_multiplied_unpacked() const {
    return !expert.kept && !expert.load->needs_packing(*expert.slot, rows.end - rows.begin);
  }
};

// The forms that any of some MLPs needs of its input, and of its hidden state.
struct MlpForms {
  Forms input, hidden;

  void add(const Mlp& mlp) {
    if (mlp.gate) input.add(*mlp.gate);
    input.add(mlp.up);
    hidden.add(mlp.down);
  }
};

// The LoRAs on a dense MLP, by Mlp::Part. Experts have none.
struct Adapted {
  LowRank inner, outer;
  Rows hidden{};  // The input of down's, which is not quantised.
};

// An MLP's two halves, each with one barrier for any number of tiles. A panel of gate and up is
// exactly one group of down's input, so the task that computes it also activates and quantises it.
struct Halves {
  Biases biases;
  Activation activation;
  Limit limit;
  MlpForms forms = {};

  void inner(const Step& step, std::span<const ExpertTile> tiles, const Operand& input,
             size_t row_count, const Adapted& adapted = {}) const {
    const Kernels& kernels = step.kernels();
    const Operand hidden = hidden_of(step, *tiles[0].expert.slot, row_count);
    for_panels(step, tiles, Mlp::UP, [&](const ExpertTile& tile, Range panels) {
      const Mlp& mlp = *tile.expert.slot;
      const Tile from = input.tile(tile.rows), to = hidden.tile(tile.rows);
      const int groups = panels.end - panels.begin, count = from.count * groups * kPanelRows;
      const size_t width = groups * kPanelRows;
      alignas(64) float gate[kTileRows * kPanelRows], up[kTileRows * kPanelRows];
      const bool gating = mlp.gate.has_value();
      if (gating) project<Mlp::GATE>(kernels, tile, panels, from, {gate, width}, adapted.inner);
      project<Mlp::UP>(kernels, tile, panels, from, {up, width}, adapted.inner);
      const auto [gate_limit, up_limit] = limit;
      kernels.activate(activation, gating ? gate : up, gating && !up_limit ? up : nullptr, count,
                       gate);
      for (int i = 0; up_limit && i < count; ++i) {  // In these orders NaN stays.
        gate[i] = std::min(gate[i], gate_limit) * std::min(std::max(up[i], -up_limit), up_limit);
      }
      for (int row = 0; row < to.count; ++row) {
        if (adapted.hidden.data) {
          std::copy_n(gate + row * width, width,
                      adapted.hidden[tile.rows.begin + row] + panels.begin * kPanelRows);
        }
        if (mlp.down.quantised()) {
          kernels.quantise(gate + row * width, groups, to.groups + panels.begin * to.count + row,
                           to.count);
        } else {
          interleave(gate + row * width, width, to, row, panels.begin * kPanelRows);
        }
      }
    });
  }

  void outer(const Step& step, std::span<const ExpertTile> tiles, size_t row_count, Rows out,
             const Adapted& adapted = {}) const {
    const Operand hidden = hidden_of(step, *tiles[0].expert.slot, row_count);
    for_panels(step, tiles, Mlp::DOWN, [&](const ExpertTile& tile, Range panels) {
      project<Mlp::DOWN>(step.kernels(), tile, panels, hidden.tile(tile.rows),
                         {out[tile.rows.begin] + panels.begin * kPanelRows, out.stride},
                         adapted.outer);
    });
  }

 private:
  Operand hidden_of(const Step& step, const Mlp& shape, size_t row_count) const {
    const int groups = shape.up.panels();
    const size_t stride = forms.hidden.floats ? groups * kPanelRows : 0;
    return {{step.temporary<float>(1, row_count * stride), stride},
            step.temporary<Group>(2, row_count * groups),
            groups};
  }

  // Calls visit(tile, panels) on the pool, for one panel at a time. An unpacked matrix is read in
  // longer runs by taking several, which then have no more results than one has for a full tile.
  template <class Visit>
  static void for_panels(const Step& step, std::span<const ExpertTile> tiles, Mlp::Part part,
                         const Visit& visit) {
    const int panels = (*tiles[0].expert.slot)[part].panels();
    const int even_share = ceil_div(tiles.size() * panels, step.device.pool.size());
    const int share = std::ranges::any_of(tiles, &ExpertTile::is_multiplied_unpacked)
                          ? std::min(even_share, kTileRows / kStripRows)
                          : 1;
    const int shares = ceil_div(panels, share);
    step.device.pool.run(tiles.size() * shares, [&](int task, int) {
      const ExpertTile* first = &tiles[task / shares];
      const int begin = task % shares * share, end = std::min(panels, begin + share);
      if (first->is_multiplied_unpacked()) return visit(*first, Range{begin, end});
      for (int panel = begin; panel < end; ++panel) {
        for (int i = 0; i < first->stands_for; ++i) visit(first[i], Range{panel, panel + 1});
      }
    });
  }

  template <Mlp::Part kPart>
  void project(const Kernels& kernels, const ExpertTile& tile, Range panels, const Tile& x,
               Rows result, const LowRank& low_rank) const {
    const auto& [expert, slot, load, kept] = tile.expert;
    const Matrix& weight = (*slot)[kPart];
    // A panel is packed just before its product, which then finds it in this core's cache.
    if (kept) {
      if (load && tile.stands_for) load->fill(kernels, kPart, panels.begin, *slot);
      weight.multiply(kernels, panels.begin, x, result.data, result.stride);
    } else if (tile.is_multiplied_unpacked()) {
      load->matrix(kPart).multiply(kernels, weight.columns(), panels, x, result.data,
                                   result.stride);
    } else {
      thread_local LonePanel lone;
      if (tile.stands_for) load->fill(kernels, kPart, panels.begin, *slot, &lone);
      lone.multiply(kernels, x, result.data, result.stride);
    }
    low_rank.expand(kernels, kPart, panels.begin, tile.rows, result);
    const Floats& bias = std::get<kPart>(biases);
    for (int panel = panels.begin; !bias.empty() && panel < panels.end; ++panel) {
      add_bias(&bias[expert * weight.rows()], weight.rows(), panel, result, x.count);
      result.data += kPanelRows;
    }
  }
};

// Sorts the step's (row, route) pairs by expert, runs each expert once on its bucket, and adds
// each row's results in route order, so the order in which experts arrive does not matter.
class Buckets {
 public:
  Buckets(Value out, Value x, Value route, int routes_at, int count, Halves halves)
      : out_(out),
        x_(x),
        route_(route),
        routes_at_(routes_at),
        top_k_(route.width / 2),
        halves_(std::move(halves)),
        demand_(count),
        starts_(count) {}

  const std::vector<int>& sort(const Step& step) {
    const auto for_pairs = [&](auto visit) {
      for (int row = 0; row < step.row_count(); ++row) {
        for (int j = 0; j < top_k_; ++j) visit(row, j, int(step[route_][row][j]));
      }
    };
    std::ranges::fill(demand_, 0);
    for_pairs([&](int row, int j, int expert) {
      ++demand_[expert];
      const int output = step.rows[row].output;
      if (output >= 0) step.routes[output * step.route_stride + routes_at_ + j] = expert;
    });
    pairs_ = size_t(step.row_count()) * top_k_;
    place_of_ = step.temporary<int>(3, 2 * pairs_);
    row_at_ = place_of_ + pairs_;
    std::inclusive_scan(demand_.begin(), demand_.end(), starts_.begin());
    for_pairs([&](int row, int j, int expert) {
      row_at_[place_of_[row * top_k_ + j] = --starts_[expert]] = row;
    });
    results_ = {step.temporary<float>(4, pairs_ * out_.stride()), size_t(out_.stride())};
    quantised_ = nullptr;
    return demand_;
  }

  void run(Step& step, const Wave& wave) {
    if (list_tiles(wave.inner)) halves_.inner(step, tiles_, gather(step), pairs_);
    if (list_tiles(wave.outer)) halves_.outer(step, tiles_, pairs_, results_);
    for (int expert : wave.failed) {
      for (int place = starts_[expert]; place < starts_[expert] + demand_[expert]; ++place) {
        step.fail(row_at_[place], Fault::UNREADABLE_EXPERT);
        std::fill_n(results_[place], out_.width, 0.0f);
      }
    }
  }

  void combine(const Step& step) const {
    step.for_rows(top_k_ * out_.width, [&](int row) {
      float* __restrict total = step[out_][row];
      const int width = out_.width;
      std::fill_n(total, width, 0.0f);
      for (int j = 0; j < top_k_; ++j) {
        const float weight = step[route_][row][top_k_ + j];
        const float* result = results_[place_of_[row * top_k_ + j]];
        for (int i = 0; i < width; ++i) total[i] += weight * result[i];
      }
    });
  }

 private:
  bool list_tiles(std::span<const Wave::Expert> experts) {
    tiles_.clear();
    for (const Wave::Expert& expert : experts) {
      const int start = starts_[expert.number];
      const Tiling tiling(demand_[expert.number]);
      for (int tile = 0; tile < tiling.count(); ++tile) {
        tiles_.push_back({expert,
                          {start + tiling[tile].begin, start + tiling[tile].end},
                          !expert.load ? 1
                          : tile == 0  ? tiling.count()
                                       : 0});
      }
    }
    return !tiles_.empty();
  }

  // Copies each tile's rows next to each other. A row is quantised once, however many want it.
  Operand gather(const Step& step) {
    const Forms forms = halves_.forms.input;
    const int groups = x_.width / kGroupSize;
    if (forms.groups && !quantised_) {
      quantised_ = step.temporary<Group>(0, (step.row_count() + pairs_) * groups);
      step.for_rows(2 * x_.width, [&](int row) {
        step.kernels().quantise(step[x_][row], groups, quantised_ + size_t(row) * groups, 1);
      });
    }
    // A tile's results can take the place of its float inputs, which it has finished with by then.
    const Operand input{results_,
                        quantised_ ? quantised_ + size_t(step.row_count()) * groups : nullptr,
                        quantised_ ? groups : 0};
    const int rows_per_tile = ceil_div(pairs_, std::max(top_k_, int(tiles_.size())));
    step.for_each(tiles_.size(), rows_per_tile * x_.width, [&](int index) {
      const Range rows = tiles_[index].rows;
      const Tile tile = input.tile(rows);
      for (int i = 0; i < tile.count; ++i) {
        const size_t row = row_at_[rows.begin + i];
        if (forms.floats) interleave(step[x_][row], x_.width, tile, i);
        for (int g = 0; g < input.groups_per_row; ++g) {
          tile.groups[g * tile.count + i] = quantised_[row * groups + g];
        }
      }
    });
    return input;
  }

  Value out_, x_, route_;
  int routes_at_, top_k_;
  Halves halves_;

  std::vector<int> demand_, starts_;
  std::vector<ExpertTile> tiles_;
  size_t pairs_ = 0;
  int *place_of_ = nullptr, *row_at_ = nullptr;
  Group* quantised_ = nullptr;
  Rows results_{};
};

}  // namespace

Op gated_mlp(Value out, Value x, Mlp mlp, Biases biases, Activation activation, Limit limit) {
  Halves halves{std::move(biases), activation, limit};
  halves.forms.add(mlp);
  return [=, tiles = std::vector<ExpertTile>()](Step& step) mutable {
    const Tiling tiling(step.row_count());
    tiles.clear();
    for (int tile = 0; tile < tiling.count(); ++tile) tiles.push_back({{0, &mlp}, tiling[tile]});
    Adapted adapted;
    if (mlp.gate) adapted.inner.include(step, Mlp::GATE, *mlp.gate);
    adapted.inner.include(step, Mlp::UP, mlp.up);
    adapted.outer.include(step, Mlp::DOWN, mlp.down);
    if (!adapted.outer.empty()) {
      const size_t stride = whole_panels(mlp.down.columns());
      adapted.hidden = {step.temporary<float>(6, step.row_count() * stride), stride};
    }
    const Operand input = prepare(step, x, halves.forms.input);
    adapted.inner.shrink(step, step[x]);
    halves.inner(step, tiles, input, step.row_count(), adapted);
    adapted.outer.shrink(step, adapted.hidden);
    halves.outer(step, tiles, step.row_count(), step[out], adapted);
  };
}

Op experts(Value out, Value x, Value route, int routes_at, std::vector<Mlp> experts, Biases biases,
           Activation activation, Limit limit) {
  Halves halves{std::move(biases), activation, limit};
  for (const Mlp& expert : experts) halves.forms.add(expert);
  Buckets buckets(out, x, route, routes_at, experts.size(), std::move(halves));
  return [buckets, experts = std::move(experts), wave = Wave()](Step& step) mutable {
    const std::vector<int>& demand = buckets.sort(step);
    wave.inner.clear();
    for (int expert = 0; expert < int(demand.size()); ++expert) {
      if (demand[expert]) wave.inner.push_back({expert, &experts[expert]});
    }
    wave.outer = wave.inner;
    buckets.run(step, wave);
    buckets.combine(step);
  };
}

Op streamed_experts(Value out, Value x, Value route, int routes_at,
                    std::shared_ptr<streaming::ExpertCache> cache, int layer, Biases biases,
                    Activation activation, Limit limit) {
  Halves halves{std::move(biases), activation, limit};
  for (const Mlp* shape : cache->shapes(layer)) halves.forms.add(*shape);
  Buckets buckets(out, x, route, routes_at, cache->expert_count(layer), std::move(halves));
  return [buckets, cache, layer](Step& step) mutable {
    // A sequence counts as one token however many it brings, so a prompt cannot flush the cache.
    const float row_weight = float(step.segments.size()) / step.row_count();
    cache->supply(layer, buckets.sort(step), row_weight,
                  [&](const Wave& wave) { buckets.run(step, wave); });
    buckets.combine(step);
  };
}

}  // namespace shunter::ops
