// Deals one GEMM, a list of them, or a group of experts out to threads.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <memory>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/gemm.h"

namespace torch_ck::cpu {
namespace {

// Reading and decoding a weight takes about as long as multiplying it by this many rows.
constexpr double kRowsPerRead = 8;
// More shares even out the threads' ends, but each packs its activations anew.
constexpr int kSharesPerThread = 4;

// Calls work(begin, end, scratch) on ranges of the workers.
template <typename Work>
void run_workers(int workers, int64_t scratch_bytes, const ThreadPool& pool, const Work& work) {
  struct alignas(kCacheLine) Line {
    std::array<uint8_t, kCacheLine> bytes;
  };
  // All memory is taken here, where a failure can still be thrown.
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): a vector would clear it.
  const auto lines = std::make_unique_for_overwrite<Line[]>(scratch_bytes / kCacheLine * workers);
  auto* const memory = reinterpret_cast<uint8_t*>(lines.get());
  const auto task = [&](int64_t begin, int64_t end) {
    work(begin, end, memory + begin * scratch_bytes);
  };
  if (workers == 1) {
    task(0, 1);
  } else {
    pool.parallel_for(workers, task);
  }
}

double cost_of(const Gemm& problem) {
  return multiplications(problem) * (1 + kRowsPerRead / problem.m);
}

// One worker's share of one problem of a list.
struct Share {
  size_t problem;
  int worker;
  double cost;
};

Gemm rows_of(Gemm problem, int begin, int end) {
  problem.m = end - begin;
  if (problem.a_rows != nullptr) {
    problem.a_rows += begin;
  } else {
    problem.a.data += begin * problem.a.row_stride;
    problem.a.stored_rows = problem.m;
    problem.a_scale = advanced(problem.a_scale, problem.a_scale.index(begin, 0));
  }
  problem.out.data = static_cast<uint8_t*>(problem.out.data) +
                     bytes_of(problem.out.format, begin * problem.out.row_stride);
  return problem;
}

// A problem is cut in proportion to its cost, and threads take the shares longest first.
void run_list(const std::vector<Gemm>& problems, const ThreadPool& pool) {
  double cost = 0;
  double work = 0;
  for (const Gemm& problem : problems) {
    cost += cost_of(problem);
    work += multiplications(problem);
  }
  const int threads = useful_threads(work, pool.threads);
  const double share_cost = cost / (threads * kSharesPerThread);

  std::vector<Plan> plans;
  std::vector<Share> shares;
  int64_t most_scratch = 0;
  for (const Gemm& problem : problems) {
    ThreadPool part = pool;
    part.threads = std::min(static_cast<int>(std::ceil(cost_of(problem) / share_cost)), threads);
    const Plan plan = plan_gemm(problem, chosen_kernels(), part);
    for (int worker = 0; worker < plan.workers; ++worker) {
      shares.push_back({plans.size(), worker, cost_of(problem) / plan.workers});
    }
    most_scratch = std::max(most_scratch, scratch_bytes(problem, plan));
    plans.push_back(plan);
  }
  std::ranges::stable_sort(shares, std::ranges::greater(), &Share::cost);

  std::atomic<size_t> next = 0;
  const auto workers = static_cast<int>(std::min<size_t>(threads, shares.size()));
  run_workers(workers, most_scratch, pool, [&](int64_t, int64_t, uint8_t* scratch) {
    for (size_t i = next++; i < shares.size(); i = next++) {
      const Share& share = shares[i];
      run_shares(problems[share.problem], plans[share.problem], share.worker, share.worker + 1,
                 scratch);
    }
  });
}

}  // namespace

void run(const GemmProblem& problem, const ThreadPool& pool) {
  const Gemm gemm{problem};
  const Plan plan = plan_gemm(gemm, chosen_kernels(), pool);
  run_workers(plan.workers, scratch_bytes(gemm, plan), pool,
              [&](int64_t begin, int64_t end, uint8_t* scratch) {
                run_shares(gemm, plan, begin, end, scratch);
              });
}

void run(std::span<const GemmProblem> problems, const ThreadPool& pool) {
  std::vector<Gemm> list;
  for (const GemmProblem& problem : problems) list.push_back({problem});
  run_list(list, pool);
}

void run(const GroupedProblem& grouped, const ThreadPool& pool) {
  const GemmProblem& first = grouped.first;
  std::vector<Gemm> problems;
  int begin = 0;
  for (int expert = 0; expert < grouped.experts; ++expert) {
    const int end = std::clamp(grouped.offsets[expert], begin, first.m);
    if (end > begin) {
      problems.push_back(rows_of({grouped.with_expert(expert), grouped.a_rows}, begin, end));
    }
    begin = end;
  }
  if (begin < first.m) {
    const GemmProblem empty_sums{
        .n = first.n, .k = 0, .a = first.a, .b = first.b, .out = first.out};
    problems.push_back(rows_of({empty_sums}, begin, first.m));
  }
  run_list(problems, pool);
}

}  // namespace torch_ck::cpu
