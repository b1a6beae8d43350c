// mhc_pre projects all tokens, and then finishes one token at a time. Everything walks the columns
// in strips that stay in L1. Sums across strips, and the gates, are in float64.
#include "cpu/mhc.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "cpu/kernels.h"

namespace torch_ck::cpu {
namespace {

constexpr int kStripWidth = 1024;
// These share each strip of phi, and stay in the cache from one set of its rows to the next.
constexpr int kGroupTokens = 24;
// Fewer elements of the residual are not worth waking the threads for.
constexpr int64_t kParallelElements = 1 << 14;
constexpr int kElementBytes = Residual::kElementBytes;

void run_tasks(const Residual& residual, const ThreadPool& pool, int64_t count,
               const RangeTask& task) {
  if (int64_t{residual.tokens} * residual.streams * residual.width < kParallelElements) {
    task(0, count);
  } else {
    pool.parallel_for(count, task);
  }
}

// One strip of a token's streams, to which mhc_post adds the layer's output.
class TokenStrip {
 public:
  TokenStrip(const Residual& residual, int64_t token, int column)
      : offset_(int64_t{column} * kElementBytes),
        width_(std::min(residual.width - column, kStripWidth)),
        format_(residual.format) {
    for (int i = 0; i < residual.streams; ++i) append(residual.row(token, i));
  }

  void append(const uint8_t* row) { rows_[count_++] = row + offset_; }

  [[nodiscard]] Strip strip() const {
    return {.rows = rows_.data(), .count = count_, .width = width_, .format = format_};
  }

  void store_sum(const InstructionSet& set, const float* weights, uint8_t* row) const {
    alignas(kCacheLine) std::array<float, kStripWidth> sums;
    set.mhc->mix(strip(), weights, sums.data());
    set.narrow(sums.data(), width_, format_, row + offset_);
  }

 private:
  std::array<const uint8_t*, kMostStreams + 1> rows_{};
  int count_ = 0;
  int64_t offset_;
  int width_;
  Format format_;
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Turns an n by n matrix of logits into comb.
void sinkhorn(double* matrix, int n, double eps, int iterations) {
  const auto normalize = [=](int line_stride, int stride, double added) {
    for (int i = 0; i < n; ++i) {
      double* line = matrix + i * line_stride;
      double sum = added;
      for (int j = 0; j < n; ++j) sum += line[j * stride];
      const double factor = 1 / sum;
      for (int j = 0; j < n; ++j) line[j * stride] *= factor;
    }
  };
  for (double* row = matrix; row < matrix + n * n; row += n) {
    const double largest = *std::max_element(row, row + n);
    for (int j = 0; j < n; ++j) row[j] = std::exp(row[j] - largest);
  }
  normalize(n, 1, 0);
  for (int i = 0; i < n * n; ++i) matrix[i] += eps;
  for (int step = 0; step < iterations; ++step) {
    if (step > 0) normalize(n, 1, eps);
    normalize(1, n, eps);
  }
}

class Pre {
 public:
  explicit Pre(const MhcPreProblem& problem)
      : problem_(problem),
        residual_(problem.residual),
        set_(chosen_kernels()),
        logits_(logit_count(residual_.streams)),
        row_sets_(ceil_div(logits_, kProjectedRows)),
        products_(static_cast<size_t>(residual_.tokens) * logits_) {}

  // Each is a group of tokens by a set of phi's rows, so that even one token has several.
  [[nodiscard]] int64_t projections() const {
    return int64_t{ceil_div(residual_.tokens, kGroupTokens)} * row_sets_;
  }

  void project(int64_t index) {
    const int64_t first_token = index / row_sets_ * kGroupTokens;
    const int first_row = static_cast<int>(index % row_sets_) * kProjectedRows;
    const int count =
        static_cast<int>(lesser<int64_t>(residual_.tokens - first_token, kGroupTokens));
    std::array<double, size_t{kGroupTokens} * kProjectedRows> sums{};
    std::array<const uint8_t*, kGroupTokens> tokens{};
    alignas(kCacheLine) std::array<float, size_t{kProjectedRows} * kStripWidth> phi;
    for (int stream = 0; stream < residual_.streams; ++stream) {
      for (int column = 0; column < residual_.width; column += kStripWidth) {
        const int width = std::min(residual_.width - column, kStripWidth);
        const int64_t offset = bytes_of(problem_.phi_format, stream * residual_.width + column);
        for (int r = 0; r < kProjectedRows; ++r) {
          const int row = std::min(first_row + r, logits_ - 1);
          set_.widen(problem_.phi + row * problem_.phi_stride + offset, problem_.phi_format, width,
                     &phi[r * width]);
        }
        for (int t = 0; t < count; ++t) {
          tokens[t] = residual_.row(first_token + t, stream) + int64_t{column} * kElementBytes;
        }
        set_.mhc->project(
            {.rows = tokens.data(), .count = count, .width = width, .format = residual_.format},
            phi.data(), sums.data());
      }
    }
    for (int t = 0; t < count; ++t) {
      std::copy_n(&sums[t * kProjectedRows], std::min(logits_ - first_row, kProjectedRows),
                  &products_[(first_token + t) * logits_ + first_row]);
    }
  }

  void finish(int64_t token) {
    const int n = residual_.streams;
    double* z = &products_[token * logits_];
    const double factor = inverse_rms(token);
    for (int i = 0; i < logits_; ++i) {
      z[i] = z[i] * factor * problem_.alpha_of(i) + problem_.bias[i];
    }
    std::array<float, kMostStreams> gates{};
    for (int i = 0; i < n; ++i) {
      gates[i] = static_cast<float>(sigmoid(z[i]) + problem_.pre_eps);
      problem_.post[token * n + i] = static_cast<float>(problem_.post_mult * sigmoid(z[n + i]));
    }
    sinkhorn(z + 2 * n, n, problem_.sinkhorn_eps, problem_.sinkhorn_iters);
    std::copy_n(z + 2 * n, n * n, problem_.comb + token * n * n);
    for (int column = 0; column < residual_.width; column += kStripWidth) {
      TokenStrip(residual_, token, column)
          .store_sum(set_, gates.data(),
                     problem_.layer_input + token * residual_.width * kElementBytes);
    }
  }

 private:
  [[nodiscard]] double inverse_rms(int64_t token) const {
    double squares = 0;
    for (int column = 0; column < residual_.width; column += kStripWidth) {
      squares += set_.mhc->sum_of_squares(TokenStrip(residual_, token, column).strip());
    }
    const int count = std::max(residual_.streams * residual_.width, 1);
    return 1 / std::sqrt(squares / count + problem_.rms_eps);
  }

  const MhcPreProblem& problem_;
  const Residual& residual_;
  const InstructionSet& set_;
  int logits_;
  int row_sets_;
  std::vector<double> products_;
};

void post_strip(const MhcPostProblem& problem, const InstructionSet& set, int64_t token,
                int column) {
  const Residual& residual = problem.residual;
  const int n = residual.streams;
  TokenStrip terms(residual, token, column);
  terms.append(problem.layer_output + token * problem.layer_output_stride);
  for (int j = 0; j < n; ++j) {
    std::array<float, kMostStreams + 1> weights{};
    for (int i = 0; i < n; ++i) weights[i] = problem.comb[(token * n + i) * n + j];
    weights[n] = problem.post[token * n + j];
    terms.store_sum(set, weights.data(),
                    problem.out + (token * n + j) * residual.width * kElementBytes);
  }
}

}  // namespace

void run(const MhcPreProblem& problem, const ThreadPool& pool) {
  Pre pre(problem);
  run_tasks(problem.residual, pool, pre.projections(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) pre.project(i);
  });
  run_tasks(problem.residual, pool, problem.residual.tokens, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) pre.finish(token);
  });
}

void run(const MhcPostProblem& problem, const ThreadPool& pool) {
  const InstructionSet& set = chosen_kernels();
  const Residual& residual = problem.residual;
  const int64_t strips = ceil_div(residual.width, kStripWidth);
  run_tasks(residual, pool, residual.tokens * strips, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      post_strip(problem, set, i / strips, static_cast<int>(i % strips) * kStripWidth);
    }
  });
}

}  // namespace torch_ck::cpu
