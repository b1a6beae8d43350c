// Fits the constants of a planner's cost model to timings. It knows no kernel family.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <functional>
#include <vector>

namespace torch_ck::benchmarks {

// One problem. `Model` is a struct of positive doubles.
template <typename Model>
struct Sample {
  struct Timing {
    size_t plan;  // index into the predictions
    double microseconds;
  };

  std::function<std::vector<double>(const Model&)> predict;  // for each candidate plan
  std::vector<Timing> timings;
};

// Logarithms of ratios of times, as means over the problems.
struct Score {
  double squared_error = 0;
  double regret = 0;       // of the plan that the model chooses, against the fastest
  double soft_regret = 0;  // the same with near ties shared, which a search can follow

  // Choosing well matters more than predicting well.
  [[nodiscard]] double loss() const { return squared_error + 2 * soft_regret; }
};

template <typename Model>
Score score(const Model& model, const std::vector<Sample<Model>>& samples) {
  constexpr double kTie = 0.02;
  const double share = 1.0 / static_cast<double>(samples.size());
  Score total;
  for (const auto& [predict, timings] : samples) {
    const std::vector<double> predicted = predict(model);
    const auto chosen = std::ranges::min(timings, {}, [&](auto t) { return predicted[t.plan]; });
    const auto fastest = std::ranges::min(timings, {}, [](auto t) { return t.microseconds; });
    double weights = 0;
    double regrets = 0;
    for (const auto& [plan, microseconds] : timings) {
      const double error = std::log(predicted[plan] / microseconds);
      const double weight = std::pow(predicted[chosen.plan] / predicted[plan], 1 / kTie);
      total.squared_error += share * error * error / static_cast<double>(timings.size());
      weights += weight;
      regrets += weight * std::log(microseconds / fastest.microseconds);
    }
    total.regret += share * std::log(chosen.microseconds / fastest.microseconds);
    total.soft_regret += share * regrets / weights;
  }
  return total;
}

// Starts from the model's defaults, moves one constant at a time by ever smaller factors, and
// prints them in the order of their declaration. Those that no timing bears on stay as they are.
template <typename Model>
void fit(const char* name, const std::vector<Sample<Model>>& samples) {
  if (samples.empty()) return;
  auto constants = std::bit_cast<std::array<double, sizeof(Model) / sizeof(double)>>(Model{});
  const Score before = score(Model{}, samples);
  Score best = before;
  for (double factor = 1.25; factor > 1.005;) {
    const double loss_at_start = best.loss();
    for (double& constant : constants) {
      for (const double change : {factor, 1 / factor}) {
        const double kept = constant;
        constant *= change;
        const Score tried = score(std::bit_cast<Model>(constants), samples);
        if (tried.loss() < best.loss()) {
          best = tried;
          break;
        }
        constant = kept;
      }
    }
    if (best.loss() > 0.995 * loss_at_start) factor = std::sqrt(factor);
  }
  std::printf("%s, %zu problems: error %.1f%% -> %.1f%%, time lost by choices %.1f%% -> %.1f%%\n",
              name, samples.size(), 100 * std::sqrt(before.squared_error),
              100 * std::sqrt(best.squared_error), 100 * before.regret, 100 * best.regret);
  for (const double constant : constants) std::printf("%.3g ", constant);
  std::puts("");
}

}  // namespace torch_ck::benchmarks
