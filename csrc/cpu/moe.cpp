// A mixture of experts: sorts the pairs by expert, and runs two grouped products on them.
#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <numbers>
#include <numeric>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/kernels.h"

namespace torch_ck::cpu {
namespace {

constexpr int64_t kScratchBytes = 256 << 20;
// Fewer elements are not worth waking a thread for.
constexpr int64_t kParallelElements = 1 << 16;

// Free of calls and branches, so that loops over them become vector code.
struct Functions {
  // To 2e-7, by Taylor's series around the nearest integer. Past float32's range, 0 or infinity.
  static float exp2(float x) {
    const uint32_t magnitude = std::min(magnitude_bits(x), magnitude_bits(128.0F));
    x = std::copysign(std::bit_cast<float>(magnitude), x);
    const float rounded = x + 0x1.8p23F;
    const int exponent = std::bit_cast<int>(rounded) - std::bit_cast<int>(0x1.8p23F);
    const float y = (x - (rounded - 0x1.8p23F)) * std::numbers::ln2_v<float>;
    const float series =
        1 + y * (1 + y * (0.5F +
                          y * (1.0F / 6 + y * (1.0F / 24 + y * (1.0F / 120 + y * (1.0F / 720))))));
    return series * std::bit_cast<float>(std::max(exponent + 127, 0) << 23);
  }
  static float reciprocal(float x) { return 1 / x; }
};

// Uninitialized.
template <typename T>
auto scratch(int64_t count) {
  return std::make_unique_for_overwrite<T[]>(count);  // NOLINT(modernize-avoid-c-arrays)
}

struct SortedPairs {
  explicit SortedPairs(const Routing& routing)
      : offsets(routing.experts), row_of_pair(routing.pairs(), -1) {
    std::vector<int32_t> next(routing.experts);
    for (int pair = 0; pair < routing.pairs(); ++pair) {
      if (const int expert = routing.expert_of(pair); expert != kNoExpert) ++next[expert];
    }
    std::inclusive_scan(next.begin(), next.end(), offsets.begin());
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    pair_of_row.resize(offsets.back());
    for (int pair = 0; pair < routing.pairs(); ++pair) {
      const int expert = routing.expert_of(pair);
      if (expert != kNoExpert) pair_of_row[row_of_pair[pair] = next[expert]++] = pair;
    }
  }

  std::vector<int32_t> offsets;
  std::vector<int32_t> row_of_pair;
  std::vector<int32_t> pair_of_row;
};

// Calls work(row, values) for each row, with `floats` of the thread's own.
template <typename Work>
void for_each_row(int rows, int64_t floats, const ThreadPool& pool, const Work& work) {
  const int workers = rows * floats < kParallelElements ? 1 : pool.threads;
  const auto memory = scratch<float>(workers * floats);
  const auto task = [&](int64_t begin, int64_t end) {
    for (int64_t row = rows * begin / workers; row < rows * end / workers; ++row) {
      work(static_cast<int>(row), &memory[begin * floats]);
    }
  };
  workers == 1 ? task(0, 1) : pool.parallel_for(workers, task);
}

class Mixture {
 public:
  Mixture(const MoeProblem& problem, const ThreadPool& pool)
      : problem_(problem), pool_(pool), set_(chosen_kernels()), sorted_(problem.routing) {}

  void run() const {
    const Routing& routing = problem_.routing;
    const int hidden = problem_.hidden();
    const std::vector<int32_t>& pairs = sorted_.pair_of_row;
    const auto widen = [&](int token, float* values) {
      set_.widen(problem_.x + token * problem_.x_stride, problem_.x_format, hidden, values);
    };
    std::unique_ptr<float[]> sums;
    if (problem_.pairs_share_input()) {
      std::vector<int32_t> tokens(pairs.size());
      std::ranges::transform(pairs, tokens.begin(),
                             [&](int pair) { return pair / routing.choices; });
      sums = multiply(problem_.first, routing.tokens, tokens.data(), widen);
    } else {
      sums = multiply(problem_.first, rows(), nullptr, [&](int row, float* values) {
        widen(pairs[row] / routing.choices, values);
        const float weight = routing.input_weight(pairs[row]);
        for (int i = 0; i < hidden; ++i) values[i] *= weight;
      });
    }
    const auto outputs = multiply(problem_.second, rows(), nullptr, [&](int row, float* values) {
      activate(&sums[int64_t{row} * problem_.first.n()], values);
    });
    for_each_row(routing.tokens, hidden, pool_,
                 [&](int token, float* total) { combine(token, outputs.get(), total); });
  }

 private:
  [[nodiscard]] int rows() const { return sorted_.offsets.back(); }

  // fill(i, values) gives each of `inputs` rows in fp32. They are the sorted rows themselves,
  // unless `sources` says which of them each takes.
  template <typename Fill>
  std::unique_ptr<float[]> multiply(const MoeProduct& product, int inputs, const int32_t* sources,
                                    const Fill& fill) const {
    const auto data = scratch<uint8_t>(inputs * product.row_stride());
    const auto scales = scratch<uint8_t>(inputs * product.row_scale_bytes());
    const InputRows input = product.rows_at(data.get(), scales.get(), inputs);
    for_each_row(inputs, product.k(), pool_, [&](int row, float* values) {
      fill(row, values);
      store_row(product, input, row, values);
    });
    auto sums = scratch<float>(int64_t{rows()} * product.n());
    GroupedProblem grouped = product.on(input, rows(), sorted_.offsets.data(),
                                        {sums.get(), product.n(), Format::kFloat32});
    grouped.a_rows = sources;
    if (rows() > 0) cpu::run(grouped, pool_);
    return sums;
  }

  void store_row(const MoeProduct& product, const InputRows& input, int row,
                 const float* values) const {
    const int k = product.k();
    uint8_t* const target = input.data + row * input.stride;
    if (!product.input.is_quantized()) return set_.narrow(values, k, product.input.format, target);
    QuantizeProblem problem = product.input.as_quantize();
    problem.rows = 1;
    problem.k = k;
    problem.k_shift = product.input.k_shift;
    problem.x = values;
    problem.x_format = Format::kFloat32;
    problem.q = target;
    problem.scale = input.scales + row * product.row_scale_bytes();
    if (const int64_t stride = product.input.static_stride; stride != 0) {
      const int expert = problem_.routing.expert_of(sorted_.pair_of_row[row]);
      problem.given_scale = product.input.static_scales + expert * stride;
    }
    cpu::run(problem, {1, [](int64_t count, const RangeTask& task) { task(0, count); }});
  }

  void activate(const float* sums, float* values) const {
    constexpr int kBatch = 64;
    const Activation activation = problem_.activation;
    const int channels = problem_.channels();
    float gates[kBatch] = {};
    float ups[kBatch] = {};
    for (int first = 0; first < channels; first += kBatch) {
      const int count = std::min(channels - first, kBatch);
      for (int i = 0; i < count; ++i) {
        gates[i] = sums[activation.gate_row(first + i)];
        ups[i] = sums[activation.up_row(first + i, channels)];
      }
      activation.apply<Functions>(gates, ups);
      std::copy_n(gates, count, values + first);
    }
  }

  void combine(int token, const float* outputs, float* total) const {
    const Routing& routing = problem_.routing;
    const int hidden = problem_.hidden();
    std::fill_n(total, hidden, 0.0F);
    for (int pair = token * routing.choices; pair < (token + 1) * routing.choices; ++pair) {
      const int64_t row = sorted_.row_of_pair[pair];
      if (row < 0) continue;
      const float weight = routing.output_weight(pair);
      for (int i = 0; i < hidden; ++i) total[i] += weight * outputs[row * hidden + i];
    }
    const Output& out = problem_.result;
    set_.narrow(total, hidden, out.format,
                static_cast<uint8_t*>(out.data) + bytes_of(out.format, token * out.row_stride));
  }

  const MoeProblem& problem_;
  const ThreadPool& pool_;
  const InstructionSet& set_;
  SortedPairs sorted_;
};

}  // namespace

void run(const MoeProblem& problem, const ThreadPool& pool) {
  int64_t pair_bytes = 0;
  for (const MoeProduct* product : {&problem.first, &problem.second}) {
    pair_bytes += product->row_stride() + product->row_scale_bytes() + int64_t{4} * product->n();
  }
  problem.in_chunks(kScratchBytes, pair_bytes * problem.routing.choices,
                    [&](const MoeProblem& chunk) { Mixture(chunk, pool).run(); });
}

}  // namespace torch_ck::cpu
