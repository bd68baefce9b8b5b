#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "elementary.h"

namespace shunter {

namespace {

constexpr float kNever = -INFINITY;
constexpr double kUnitMass = 0x1p40;  // The best token's. Sums over 2^23 tokens fit 64 bits.

double uniform_for(uint64_t key, int index) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  uint64_t x = key + (index + uint64_t{1}) * kGolden;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return ((x ^ x >> 31) >> 11) * 0x1p-53;
}

constexpr auto by_logit = [](const auto& candidate) {
  return std::pair(-candidate.logit, candidate.token);
};

void apply_mask(std::span<const uint32_t> mask, float* logits, int runs) {
  for (int run = 0; run < runs; ++run, logits += kPanelRows) {
    const uint32_t allowed = size_t(run) < mask.size() ? mask[run] : 0;
    if (allowed == 0) {
      std::fill_n(logits, kPanelRows, kNever);
    } else {
      for (uint32_t rest = ~allowed; rest; rest &= rest - 1) logits[__builtin_ctz(rest)] = kNever;
    }
  }
}

}  // namespace

void Sampler::sample(const Kernels& kernels, const SamplingMetadata& metadata,
                     std::span<const int32_t> tokens, int index, std::span<const uint32_t> mask,
                     std::span<float> logits, SampledToken& sampled) {
  const Sampling& sampling = metadata.sampling;
  kernels_ = &kernels;
  logits_ = logits;
  runs_ = ceil_div(logits.size(), kPanelRows);
  std::fill(logits.data() + logits.size(), logits.data() + runs_ * kPanelRows, kNever);

  float best = 0;
  double log_total = 0;
  const auto logprob = [&](float logit) { return float(double(logit) - best - log_total); };
  sampled.top.clear();
  if (sampling.logprobs) {
    raw_.assign(logits.begin(), logits.end());
    best = find_maxima();
    weigh(best, 1);
    log_total = elementary::log(total_weight());
    if (*sampling.logprobs > 0) {
      keep_top(*sampling.logprobs);
      std::ranges::sort(kept_, {}, by_logit);
      for (int i = 0; i < std::min<int>(*sampling.logprobs, kept_.size()); ++i) {
        sampled.top.emplace_back(kept_[i].token, logprob(kept_[i].logit));
      }
    }
  }

  if (index < metadata.prompt_length) {
    sampled.token = tokens[index];
  } else {
    penalise(sampling, tokens.first(index), metadata.prompt_length);
    for (const auto& [token, bias] : sampling.logit_bias) logits[token] += bias;
    if (index < metadata.banned_until) {
      for (int token : metadata.banned) logits[token] = kNever;
    }
    if (!mask.empty()) apply_mask(mask, logits.data(), runs_);
    sampled.token = draw_token(sampling, uniform_for(metadata.key, index));
  }
  if (sampling.logprobs && sampled.token >= 0) sampled.logprob = logprob(raw_[sampled.token]);
}

void Sampler::penalise(const Sampling& sampling, std::span<const int32_t> history,
                       int prompt_length) {
  if (sampling.repetition_penalty == 1 && sampling.frequency_penalty == 0 &&
      sampling.presence_penalty == 0) {
    return;
  }
  // Each entry is 1 if the token occurs at all, plus 2 for each time that it was generated.
  counts_.resize(std::max(counts_.size(), logits_.size()));
  for (int token : history) counts_[token] = 1;
  for (int token : history.subspan(prompt_length)) counts_[token] += 2;
  for (int token : history) {
    if (counts_[token] == 0) continue;
    const int generated = std::exchange(counts_[token], 0) / 2;
    double logit = logits_[token];
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    if (generated) logit -= generated * sampling.frequency_penalty + sampling.presence_penalty;
    logits_[token] = std::clamp<double>(logit, -FLT_MAX, FLT_MAX);
  }
}

int Sampler::draw_token(const Sampling& sampling, double uniform) {
  const float best = find_maxima();
  if (!std::isfinite(best)) return -1;
  if (sampling.temperature == 0) {
    const int run = std::ranges::find(run_maxima_, best) - run_maxima_.begin();
    return std::find(logits_.begin() + run * kPanelRows, logits_.end(), best) - logits_.begin();
  }

  const float scale = std::clamp(1 / sampling.temperature, 1e-30, 1e30);
  double total = 0;  // Of the survivors, including any too light to be worth listing.
  if (sampling.top_k > 0 && size_t(sampling.top_k) < logits_.size()) {
    keep_top(sampling.top_k);
    weights_.assign(whole_panels(kept_.size()), kNever);
    std::ranges::transform(kept_, weights_.begin(), &Candidate::logit);
    run_sums_.resize(runs_);
    kernels_->exponentiate(weights_.data(), weights_.size() / kPanelRows, best, scale,
                           weights_.data(), run_sums_.data());
    for (size_t i = 0; i < kept_.size(); ++i) kept_[i].mass = weights_[i] * kUnitMass;
    std::erase_if(kept_, [&](Candidate c) { return c.mass < sampling.min_p * kUnitMass; });
  } else {
    weigh(best, scale);
    if (sampling.min_p == 0 && sampling.typical_p == 1 && sampling.top_p == 1)
      return draw_unfiltered(uniform);
    double floor = std::max(sampling.min_p, 1 / kUnitMass);
    if (sampling.min_p == 0 && sampling.typical_p == 1) {
      // All lighter tokens together weigh less than top_p cuts off.
      total = total_weight() * kUnitMass;
      floor = std::max(floor, (1 - sampling.top_p) * total_weight() / (2 * logits_.size()));
    }
    kept_.clear();
    for (int token = 0; token < int(logits_.size()); ++token) {
      if (run_sums_[token / kPanelRows] < floor) {
        token += kPanelRows - 1;
      } else if (weights_[token] >= floor) {
        kept_.push_back({token, logits_[token], uint64_t(weights_[token] * kUnitMass)});
      }
    }
  }

  if (sampling.typical_p < 1) {
    // A token's distance from the entropy is its logit's distance from the mean logit.
    double mean = 0;
    for (Candidate c : kept_) mean += double(c.mass) * c.logit;
    mean /= kept_mass();
    keep_mass(sampling.typical_p, kept_mass(),
              [mean](Candidate c) { return std::pair(std::abs(c.logit - mean), c.token); });
  }
  if (sampling.top_p < 1) keep_mass(sampling.top_p, total > 0 ? total : kept_mass(), by_logit);

  uint64_t rest = uniform * kept_mass();
  for (Candidate c : kept_) {
    if (rest < c.mass) return c.token;
    rest -= c.mass;
  }
  return kept_.back().token;
}

int Sampler::draw_unfiltered(double uniform) const {
  // Rounding can leave a little over at either level. The last token with any weight takes it.
  double rest = uniform * total_weight();
  const auto pick = [&](const float* weights, int count) {
    int picked = 0;
    for (int i = 0; i < count; ++i) {
      if (weights[i] == 0) continue;
      picked = i;
      if (rest < weights[i]) break;
      rest -= weights[i];
    }
    return picked;
  };
  const int first = pick(run_sums_.data(), runs_) * kPanelRows;
  return first + pick(&weights_[first], kPanelRows);
}

float Sampler::find_maxima() {
  run_maxima_.resize(runs_);
  kernels_->run_maxima(logits_.data(), runs_, run_maxima_.data());
  return std::ranges::max(run_maxima_);
}

void Sampler::weigh(float best, float scale) {
  weights_.resize(runs_ * kPanelRows);
  run_sums_.resize(runs_);
  kernels_->exponentiate(logits_.data(), runs_, best, scale, weights_.data(), run_sums_.data());
}

double Sampler::total_weight() const {
  return std::accumulate(run_sums_.begin(), run_sums_.end(), 0.0);
}

double Sampler::kept_mass() const {
  uint64_t mass = 0;
  for (Candidate c : kept_) mass += c.mass;
  return mass;
}

// The `count` highest logits, and their ties.
void Sampler::keep_top(int count) {
  // No run whose best is below the count-th best run's can contribute, which rules out nearly all.
  float floor = -FLT_MAX;
  if (count <= runs_) {
    ranked_maxima_ = run_maxima_;
    std::ranges::nth_element(ranked_maxima_, ranked_maxima_.begin() + count - 1, std::greater());
    floor = std::max(floor, ranked_maxima_[count - 1]);
  }
  kept_.clear();
  for (int run = 0; run < runs_; ++run) {
    if (run_maxima_[run] < floor) continue;
    for (int token = run * kPanelRows; token < (run + 1) * kPanelRows; ++token) {
      const float logit = logits_.data()[token];
      if (logit >= floor) kept_.push_back({token, logit, 0});
    }
  }
  if (kept_.size() <= size_t(count)) return;
  ranked_ = kept_;
  std::ranges::nth_element(ranked_, ranked_.begin() + count - 1, {}, by_logit);
  std::erase_if(kept_, [&](Candidate c) { return c.logit < ranked_[count - 1].logit; });
}

// Keeps the first candidates by `rank` that make up `share` of `total`. Finding the last of them
// by halving takes linear time, where sorting a flat distribution would take milliseconds.
template <class Rank>
void Sampler::keep_mass(double share, double total, Rank rank) {
  ranked_ = kept_;
  auto low = ranked_.begin(), high = ranked_.end();
  for (uint64_t before = 0; high - low > 1;) {
    const auto middle = low + (high - low) / 2;
    std::ranges::nth_element(low, middle, high, {}, rank);
    uint64_t through = before;
    for (auto c = low; c != middle; ++c) through += c->mass;
    if (through < share * total) {
      low = middle;
      before = through;
    } else {
      high = middle;
    }
  }
  std::erase_if(kept_, [&, last = rank(*low)](Candidate c) { return rank(c) > last; });
}

}  // namespace shunter
