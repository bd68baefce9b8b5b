// Turns a row of logits into a token. backends/step.py defines the rules.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace shunter {

struct Sampling {
  double temperature;
  int top_k;
  double top_p, min_p, typical_p;
  double repetition_penalty, frequency_penalty, presence_penalty;
  std::map<int, float> logit_bias;
  std::optional<int> logprobs;

  // Python's `Sampling` fills these by name, and must have exactly the same names.
  template <class Visit>
  void for_each_option(const Visit& visit) {
    visit("temperature", temperature);
    visit("top_k", top_k);
    visit("top_p", top_p);
    visit("min_p", min_p);
    visit("typical_p", typical_p);
    visit("repetition_penalty", repetition_penalty);
    visit("frequency_penalty", frequency_penalty);
    visit("presence_penalty", presence_penalty);
    visit("logit_bias", logit_bias);
    visit("logprobs", logprobs);
  }
};

struct SamplingMetadata {
  Sampling sampling;
  uint64_t key;
  int prompt_length;
  std::vector<int> banned;
  int banned_until;
};

struct SampledToken {
  int token;  // Negative if no token has a usable logit.
  float logprob;
  std::vector<std::pair<int, float>> top;
};

// One thread's working space.
class Sampler {
 public:
  // Chooses `tokens[index]`, or scores it if it is part of the prompt. The logits must have room
  // for whole panels, and are overwritten. An empty mask allows everything.
  void sample(const Kernels& kernels, const SamplingMetadata& metadata,
              std::span<const int32_t> tokens, int index, std::span<const uint32_t> mask,
              std::span<float> logits, SampledToken& sampled);

 private:
  struct Candidate {
    int token;
    float logit;
    uint64_t mass;  // Fixed point, so that sums do not depend on their order.
  };

  int draw_token(const Sampling& sampling, double uniform);
  void penalise(const Sampling& sampling, std::span<const int32_t> history, int prompt_length);
  float find_maxima();
  void weigh(float best, float scale);
  double total_weight() const;
  void keep_top(int count);
  template <class Rank>
  void keep_mass(double share, double total, Rank rank);
  double kept_mass() const;
  int draw_unfiltered(double uniform) const;

  const Kernels* kernels_;
  std::span<float> logits_;
  int runs_;
  std::vector<float> raw_, weights_, run_maxima_, run_sums_, ranked_maxima_;
  std::vector<int> counts_;               // All zero between calls.
  std::vector<Candidate> kept_, ranked_;  // `kept_` is in token order.
};

}  // namespace shunter
