// Checks and times the plans for weight-only quantization and INT8, to calibrate their cost model.
//
//   mixed_plans [untimed] [slack=2] < problems     # writes CSV
//
// A problem is a line of "scheme layout M N K", with a name from kSchemes, and "plain" or "tiled".
// Plans predicted to take more than `slack` times the best are left out. `untimed` only checks,
// which takes the kernels through compute-sanitizer.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <exception>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/hopper/fp8/fp8.h"
#include "gpu/hopper/mixed/mixed.h"
#include "gpu/platform/nvidia/check.h"
#include "sampled_check.cuh"

namespace torch_ck::gpu::hopper::mixed {
namespace {

using enum Format;

struct Scheme {
  std::string_view name;
  Format tokens;
  Format weights;
  Format scales;
  uint8_t row_shift;
  uint8_t k_shift;
  bool zero_points = false;
  int scale_exponent = -7;
  uint8_t token_k_shift = kWholeAxis;
};

constexpr auto kSchemes = std::to_array<Scheme>({
    {"int4", kBFloat16, kInt4, kBFloat16, 0, 7},
    {"int4-f16", kFloat16, kInt4, kFloat16, 0, 7, true},
    {"int4-g32", kBFloat16, kInt4, kBFloat16, 0, 5},
    {"int4-g64", kBFloat16, kInt4, kBFloat16, 0, 6},
    {"int4-g32-zeros", kBFloat16, kInt4, kFloat32, 0, 5, true},
    {"int4-huge-f16", kFloat16, kInt4, kFloat16, 0, 6, true, 8},
    {"mxfp4", kBFloat16, kFp4, kE8M0, 0, 5},
    {"mxfp4-f16", kFloat16, kFp4, kE8M0, 0, 5},
    {"mxfp4-huge", kBFloat16, kFp4, kE8M0, 0, 5, false, 20},
    {"fp8", kBFloat16, kE4M3, kFloat32, 0, kWholeAxis},
    {"fp8-f16", kFloat16, kE4M3, kFloat32, 0, kWholeAxis},
    {"fp8-block", kBFloat16, kE4M3, kFloat32, 7, 7},
    {"fp8-block-f16", kFloat16, kE4M3, kFloat16, 7, 7},
    {"int8", kBFloat16, kInt8, kFloat32, 0, kWholeAxis},
    {"int8-block-f16", kFloat16, kInt8, kFloat16, 7, 7},
    {"int8-int8", kInt8, kInt8, kFloat32, 0, kWholeAxis},
    {"int4-fp8", kE4M3, kInt4, kBFloat16, 0, 7, false, -7, 7},
    {"mxfp4-fp8", kE4M3, kFp4, kE8M0, 0, 5},
});

constexpr int64_t kRotatedBytes = int64_t{200} << 20;
constexpr int kSamples = 4096;

void require(cudaError_t status) { check(status, "run the benchmark"); }

// Roughly Gaussian operands, as power draw and so the clock depend on the data.
__global__ void fill_operand(void* data, Format format, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const float deviation = bits_of(format) == 16 ? 1 : largest_value(format) / 3;
  const auto code = [&](uint64_t bits) {
    const auto sum = static_cast<float>(__dp4a(static_cast<uint32_t>(bits), 0x01010101U, 0U));
    return encode(format, (sum - 510) / 148 * deviation);
  };
  const uint64_t bits = scramble(index);
  if (index >= count) return;
  store_code(data, format, index, code(bits) | (bits_of(format) == 4 ? code(bits >> 32) << 4 : 0));
}

// Values from `low` up to twice that.
__global__ void fill_values(void* data, Format format, int64_t count, float low) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const float value = low * (0.75F + static_cast<float>(scramble(index) >> 48) * 0x1p-16F);
  if (index >= count) return;
  store_code(data, format, index,
             format == kUInt8 ? static_cast<uint32_t>(value) : encode(format, value));
}

// One problem's data, with copies of the weights to rotate through if it is timed.
class Bench {
 public:
  Bench(const Scheme& scheme, bool tiled, int m, int n, int k, bool timed) {
    require(cudaStreamCreate(&stream_));
    const int row_bytes = round_up(k * bits_of(scheme.weights) / 8, kChunkBytes);
    const int rows = round_up(n, kTileRows);
    const int groups = ((k - 1) >> scheme.k_shift) + 1;
    const int64_t weight_bytes = int64_t{rows} * row_bytes;
    const int64_t scale_count = int64_t{((n - 1) >> scheme.row_shift) + 1} * groups;
    const int64_t copies = timed ? std::clamp<int64_t>(kRotatedBytes / weight_bytes + 1, 2, 64) : 1;
    const auto values = [&](Format format, int64_t count, float low) {
      void* const data = allocate(count * bits_of(format) / 8);
      fill_values<<<count / 256 + 1, 256, 0, stream_>>>(data, format, count, low);
      return data;
    };
    const auto operand = [&](Format format, int64_t count) {
      void* const data = allocate(count * ceil_div(bits_of(format), 8));
      fill_operand<<<count / 256 + 1, 256, 0, stream_>>>(data, format, count);
      return data;
    };
    GemmProblem p = {.m = m,
                     .n = n,
                     .k = k,
                     .a = plain_operand(operand(scheme.tokens, int64_t{m} * k), scheme.tokens, m,
                                        k * bits_of(scheme.tokens) / 8),
                     .out = {allocate(int64_t{m} * n * 2), n, kBFloat16}};
    if (bits_of(scheme.tokens) == 8) {
      const int64_t count = ((k - 1) >> scheme.token_k_shift) + 1;
      p.a_scale = {values(kFloat32, m * count, 0.01F), count, 1, kFloat32, 0, scheme.token_k_shift};
    }
    for (int64_t copy = 0; copy < copies; ++copy) {
      const void* const weights = operand(scheme.weights, weight_bytes);
      p.b = tiled ? preshuffled_operand(weights, scheme.weights, rows, row_bytes / kChunkBytes)
                  : plain_operand(weights, scheme.weights, n, row_bytes);
      const auto blocked = [&](Format format, float low) {
        return BlockValues{
            values(format, scale_count, low), groups, 1, format, scheme.row_shift, scheme.k_shift};
      };
      p.b_scale = blocked(scheme.scales, ldexpf(1, scheme.scale_exponent));
      if (scheme.zero_points) p.b_zero = blocked(kUInt8, 6);
      problems_.push_back(p);
    }
    errors_ = static_cast<int*>(allocate(sizeof(int)));
  }
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;

  ~Bench() {
    for (void* const block : blocks_) cudaFreeAsync(block, stream_);
    cudaStreamDestroy(stream_);
  }

  [[nodiscard]] const GemmProblem& problem() const { return problems_[0]; }

  int errors(const Plan& plan) {
    const GemmProblem& p = problem();
    require(cudaMemsetAsync(errors_, 0, sizeof(int), stream_));
    require(cudaMemsetAsync(p.out.data, 0xFF, int64_t{p.m} * p.n * 2, stream_));
    quant_gemm(p, plan, 0, stream_);
    count_errors<<<std::min<int64_t>(kSamples, p.m * int64_t{p.n}), 32, 0, stream_>>>(p, errors_);
    int count = 0;
    require(cudaMemcpyAsync(&count, errors_, sizeof(int), cudaMemcpyDeviceToHost, stream_));
    require(cudaStreamSynchronize(stream_));
    return count;
  }

  // The median of three replays of a graph of calls that rotate through the copies.
  float microseconds(const Plan& plan) {
    const int copies = static_cast<int>(problems_.size());
    const int calls = plan.microseconds < 150 ? round_up(12, copies) : 4;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    require(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < calls; ++i) quant_gemm(problems_[i % copies], plan, 0, stream_);
    require(cudaStreamEndCapture(stream_, &graph));
    require(cudaGraphInstantiate(&replay, graph));
    std::array<cudaEvent_t, 4> ends{};
    for (cudaEvent_t& end : ends) {
      require(cudaEventCreate(&end));
      require(cudaGraphLaunch(replay, stream_));
      require(cudaEventRecord(end, stream_));
    }
    require(cudaStreamSynchronize(stream_));
    std::array<float, 3> times{};
    for (int i = 0; i < 3; ++i) require(cudaEventElapsedTime(&times[i], ends[i], ends[i + 1]));
    for (cudaEvent_t end : ends) require(cudaEventDestroy(end));
    require(cudaGraphExecDestroy(replay));
    require(cudaGraphDestroy(graph));
    std::ranges::sort(times);
    return times[1] * 1000 / static_cast<float>(calls);
  }

 private:
  void* allocate(int64_t bytes) {
    require(cudaMallocAsync(&blocks_.emplace_back(), bytes, stream_));
    return blocks_.back();
  }

  cudaStream_t stream_ = nullptr;
  std::vector<void*> blocks_;
  std::vector<GemmProblem> problems_;
  int* errors_ = nullptr;
};

// Without this, each problem would give its memory back to the driver.
void keep_freed_memory() {
  cudaMemPool_t pool = nullptr;
  uint64_t everything = ~uint64_t{0};
  require(cudaDeviceGetDefaultMemPool(&pool, 0));
  require(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &everything));
}

int sweep(bool timed, float slack) {
  const Device& device = prepared_device(0);
  keep_freed_memory();
  int failures = 0;
  std::puts("scheme,layout,M,N,K,tokens,slices,blocks,prefetch,lead,predicted,us,errors");
  std::string name;
  std::string layout;
  for (int m = 0, n = 0, k = 0; std::cin >> name >> layout >> m >> n >> k;) {
    const auto* const scheme = std::ranges::find(kSchemes, name, &Scheme::name);
    if (scheme == kSchemes.end() || (layout != "plain" && layout != "tiled")) {
      std::cerr << "unknown scheme or layout: " << name << ' ' << layout << '\n';
      return 1;
    }
    Bench bench(*scheme, layout == "tiled", m, n, k, timed);
    const std::vector<Plan> plans = mixed::candidate_plans(bench.problem(), device);
    const auto best = std::ranges::min_element(plans, {}, &Plan::microseconds);
    if (plans.empty()) {
      std::cerr << "no plan for " << name << ' ' << m << " x " << n << " x " << k << '\n';
      return 1;
    }
    for (const Plan& plan : plans) {
      if (plan.microseconds > best->microseconds * slack) continue;
      const int errors = bench.errors(plan);
      failures += errors != 0 ? 1 : 0;
      std::printf("%s,%s,%d,%d,%d,%d,%d,%d,%d,%d,%.2f,%.2f,%d\n", name.c_str(), layout.c_str(), m,
                  n, k, plan.tokens(), plan.slices, plan.blocks, plan.prefetch_steps,
                  plan.lead_steps, plan.microseconds, timed ? bench.microseconds(plan) : 0.0F,
                  errors);
      std::fflush(stdout);
    }
  }
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace torch_ck::gpu::hopper::mixed

int main(int argc, char** argv) {
  bool timed = true;
  float slack = 2;
  for (const std::string& word : std::vector<std::string>(argv + 1, argv + argc)) {
    if (word == "untimed") timed = false;
    if (word.starts_with("slack=")) slack = std::stof(word.substr(6));
  }
  try {
    return torch_ck::gpu::hopper::mixed::sweep(timed, slack);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
