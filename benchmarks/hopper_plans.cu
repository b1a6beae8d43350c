// Checks and times every plan that the Hopper planner considers, to calibrate its cost model.
//
//   hopper_plans [plain] [untimed] [slack=2] < shapes     # one "M N K" to a line; writes CSV
//
// Plans predicted to take more than `slack` times the best are left out. `untimed` only checks,
// which takes every kernel through compute-sanitizer.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "core/split_k.h"
#include "gpu/hopper/fp8/fp8.h"
#include "sampled_check.cuh"

namespace torch_ck::gpu::hopper {
namespace {

constexpr int64_t kRotatedBytes = int64_t{200} << 20;
constexpr int64_t kPoolBytes = int64_t{1} << 30;
constexpr int kScaleCount = 16 << 20;
constexpr int kSamples = 8192;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::cerr << cudaGetErrorString(status) << '\n';
  std::exit(1);
}

// Roughly Gaussian, as power draw and so the clock depend on the data.
__global__ void fill(uint8_t* codes, float* scales) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const uint64_t bits = scramble(index);
  const uint32_t sum = __dp4a(static_cast<uint32_t>(bits), 0x01010101U, 0U);
  codes[index] = encode(Format::kE4M3, (static_cast<float>(sum) - 510.0F) * 0.9F);
  if (index < kScaleCount) scales[index] = 0x1p-8F + static_cast<float>(bits >> 48) * 0x1p-22F;
}

class Bench {
 public:
  explicit Bench(bool plain) : plain_(plain) {
    check(cudaMalloc(&codes_, kPoolBytes));
    check(cudaMalloc(&scales_, kScaleCount * sizeof(float)));
    check(cudaMalloc(&out_, kPoolBytes));
    check(cudaMallocHost(&errors_, sizeof(int)));
    check(cudaStreamCreate(&stream_));
    check(cudaEventCreate(&start_));
    check(cudaEventCreate(&stop_));
    fill<<<kPoolBytes / 256, 256, 0, stream_>>>(codes_, scales_);
  }

  [[nodiscard]] GemmProblem problem(int m, int n, int k, int copy) const {
    const int steps = k_blocks(k);
    const uint8_t* weights = codes_ + int64_t{m} * k + int64_t{copy} * n * k;
    const float* weight_scales = scales_ + int64_t{m + copy * ceil_div(n, 128)} * steps;
    return {.m = m,
            .n = n,
            .k = k,
            .a = plain_operand(codes_, Format::kE4M3, m, k),
            .b = plain_ ? plain_operand(weights, Format::kE4M3, n, k)
                        : preshuffled_operand(weights, Format::kE4M3, n, k / kChunkBytes),
            .a_scale = {scales_, steps, 1, Format::kFloat32, 0, 7},
            .b_scale = {weight_scales, steps, 1, Format::kFloat32, 7, 7},
            .out = {out_, n, Format::kBFloat16}};
  }

  int errors(const GemmProblem& p, const Plan& plan) {
    *errors_ = 0;
    check(cudaMemsetAsync(out_, 0xFF, int64_t{p.m} * p.n * 2, stream_));
    quant_gemm(p, plan, stream_);
    count_errors<<<kSamples, 32, 0, stream_>>>(p, errors_);
    check(cudaStreamSynchronize(stream_));
    return *errors_;
  }

  // The median of three replays of a graph of calls that rotate through copies of the weights.
  float microseconds(const GemmProblem& p, const Plan& plan) {
    const int copies = static_cast<int>(std::clamp<int64_t>(kRotatedBytes / p.n / p.k + 1, 2, 100));
    const int calls = round_up(plan.microseconds < 100 ? 16 : 4, copies);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < calls; ++i) quant_gemm(problem(p.m, p.n, p.k, i % copies), plan, stream_);
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&replay, graph));
    std::vector<float> times(3);
    for (float& time : times) {
      check(cudaGraphLaunch(replay, stream_));  // hides the launch latency of the timed one
      check(cudaEventRecord(start_, stream_));
      check(cudaGraphLaunch(replay, stream_));
      check(cudaEventRecord(stop_, stream_));
      check(cudaEventSynchronize(stop_));
      check(cudaEventElapsedTime(&time, start_, stop_));
    }
    check(cudaGraphExecDestroy(replay));
    check(cudaGraphDestroy(graph));
    std::sort(times.begin(), times.end());
    return times[1] * 1000 / static_cast<float>(calls);
  }

 private:
  bool plain_;
  uint8_t* codes_ = nullptr;
  float* scales_ = nullptr;
  void* out_ = nullptr;
  int* errors_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
};

bool fits_in_pool(int64_t m, int64_t n, int64_t k) {
  return n % kTileRows == 0 && m * k + std::max(2 * n * k, kRotatedBytes + n * k) <= kPoolBytes &&
         2 * m * n <= kPoolBytes;
}

int sweep(bool plain, bool timed, float slack) {
  const Device& device = prepared_device(0);
  Bench bench(plain);
  int failures = 0;
  std::puts(
      "M,N,K,decode,tokens,channels,span,slices,paired,blocks,prefetch,early,predicted,us,errors");
  for (int m = 0, n = 0, k = 0; std::cin >> m >> n >> k;) {
    const GemmProblem problem = bench.problem(m, n, k, 0);
    const std::optional<Plan> best = best_plan(problem, device);
    if (!best || !fits_in_pool(m, n, k)) {
      std::cerr << "cannot run " << m << " x " << n << " x " << k << '\n';
      return 1;
    }
    for (const Plan& plan : candidate_plans(problem, device)) {
      if (plan.microseconds > best->microseconds * slack) continue;
      const Tile& tile = kTiles[plan.tile];
      const int errors = bench.errors(problem, plan);
      failures += errors != 0 ? 1 : 0;
      std::printf("%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%.2f,%.2f,%d\n", m, n, k, int{tile.decode},
                  tile.tokens, tile.channels, tile.scale_span, plan.slices, int{plan.paired},
                  plan.blocks, plan.prefetch_steps, int{plan.starts_next_early}, plan.microseconds,
                  timed ? bench.microseconds(problem, plan) : 0.0F, errors);
      std::fflush(stdout);
    }
  }
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace torch_ck::gpu::hopper

int main(int argc, char** argv) {
  bool plain = false;
  bool timed = true;
  float slack = 2;
  for (const std::string& word : std::vector<std::string>(argv + 1, argv + argc)) {
    if (word == "plain") plain = true;
    if (word == "untimed") timed = false;
    if (word.starts_with("slack=")) slack = std::stof(word.substr(6));
  }
  return torch_ck::gpu::hopper::sweep(plain, timed, slack);
}
