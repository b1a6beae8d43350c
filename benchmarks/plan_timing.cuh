// Builds a problem from its description, checks a kernel's result on it, and times the kernel.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "core/grouped.h"
#include "gpu/platform/nvidia/check.h"

namespace torch_ck::benchmarks {

struct Scheme {
  const char* name;
  Format a;
  Format b;
  Format scales;
  uint8_t row_shift;
  uint8_t k_shift;
  bool zero_points = false;
  int scale_exponent = -7;
  uint8_t a_k_shift = kWholeAxis;
};

struct Shape {
  const Scheme* scheme;
  bool tiled;
  int m;
  int n;
  int k;
  int experts;  // 0 for a dense problem

  bool operator==(const Shape&) const = default;
};

// Each of the pools has this size.
inline constexpr int64_t kPoolBytes = int64_t{1} << 30;

struct Pools {
  uint8_t* a;
  uint8_t* b;
  uint8_t* a_scale;
  uint8_t* b_scale;
  uint8_t* b_zero;
  uint8_t* out;
  uint8_t* offsets;
};

// The problem on one of the copies of the weights that lie in the pools.
inline GroupedProblem problem_of(const Shape& shape, const Pools& pools, int64_t copy = 0) {
  const auto [scheme, tiled, m, n, k, experts] = shape;
  const int row_bytes = round_up(k * bits_of(scheme->b) / 8, kChunkBytes);
  const int rows = round_up(n, kTileRows);
  const int groups = ((k - 1) >> scheme->k_shift) + 1;
  const int64_t scales = int64_t{((n - 1) >> scheme->row_shift) + 1} * groups;
  GroupedProblem problem = {
      .first = {.m = m,
                .n = n,
                .k = k,
                .a = plain_operand(pools.a, scheme->a, m, k * bits_of(scheme->a) / 8),
                .b = tiled ? preshuffled_operand(pools.b, scheme->b, rows, row_bytes / kChunkBytes)
                           : plain_operand(pools.b, scheme->b, n, row_bytes),
                .b_scale = {pools.b_scale, groups, 1, scheme->scales, scheme->row_shift,
                            scheme->k_shift},
                .out = {pools.out, n, Format::kBFloat16}},
      .offsets = reinterpret_cast<const int32_t*>(pools.offsets),
      .experts = experts,
      .strides = {.b = int64_t{rows} * row_bytes, .b_scale = scales, .b_zero = scales}};
  GemmProblem& p = problem.first;
  if (bits_of(scheme->a) == 8) {
    const int a_groups = ((k - 1) >> scheme->a_k_shift) + 1;
    p.a_scale = {pools.a_scale, a_groups, 1, Format::kFloat32, 0, scheme->a_k_shift};
  }
  if (scheme->zero_points) {
    p.b_zero = {pools.b_zero, groups, 1, Format::kUInt8, scheme->row_shift, scheme->k_shift};
  }
  p = problem.with_expert(static_cast<int>(copy) * std::max(experts, 1));
  return problem;
}

__device__ inline uint64_t scramble(uint64_t x) {
  x = (x + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  return x ^ x >> 31;
}

// Roughly Gaussian, as power draw and so the clock depend on the data.
static __global__ void fill_operand(void* data, Format format) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const float deviation = bits_of(format) == 16 ? 1 : largest_value(format) / 3;
  const auto code = [&](uint64_t bits) {
    const auto sum = static_cast<float>(__dp4a(static_cast<uint32_t>(bits), 0x01010101U, 0U));
    return encode(format, (sum - 510) / 148 * deviation);
  };
  const uint64_t bits = scramble(index);
  store_code(data, format, index, code(bits) | (bits_of(format) == 4 ? code(bits >> 32) << 4 : 0));
}

static __global__ void fill_values(void* data, Format format, float typical) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const float value = typical * (0.75F + static_cast<float>(scramble(index) >> 48) * 0x1p-16F);
  store_code(data, format, index,
             format == Format::kUInt8 ? static_cast<uint32_t>(value) : encode(format, value));
}

__device__ inline double element(const Operand& operand, int row, int k) {
  const int bits = bits_of(operand.format);
  const uint8_t* const chunk = operand.chunk(row, k * bits / 128);
  const int within = k % (128 / bits);
  return decode(operand.format, bits == 4 ? chunk[within / 2] >> within % 2 * 4 & 15
                                          : load_code(chunk, operand.format, within));
}

// Counts sampled results that are outside the error bound, one warp to each, against float64.
static __global__ void count_errors(GroupedProblem problem, int* errors) {
  const uint64_t bits = scramble(blockIdx.x);
  const int m = static_cast<int>((bits >> 32) % problem.first.m);
  const int n = static_cast<int>(bits % problem.first.n);
  int expert = 0;
  while (expert < problem.experts && problem.offsets[expert] <= m) ++expert;
  const GemmProblem p = problem.with_expert(expert);
  double sum = 0;
  double squares = 0;
  for (int k = static_cast<int>(threadIdx.x); k < p.k; k += 32) {
    const double weight =
        element(p.b, n, k) + kInt4DefaultZero - p.b_zero.at(n, k, kInt4DefaultZero);
    const double term = element(p.a, m, k) * weight * p.a_scale.at(m, k, 1) * p.b_scale.at(n, k, 1);
    sum += term;
    squares += term * term;
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    sum += __shfl_xor_sync(~0U, sum, lanes);
    squares += __shfl_xor_sync(~0U, squares, lanes);
  }
  const double got =
      decode(p.out.format, load_code(p.out.data, p.out.format, m * p.out.row_stride + n));
  const bool close = fabs(got - sum) <= (0x1p-8 + 0x1p-9) * fabs(sum) + 0x1p-6 * sqrt(squares);
  if (!close && threadIdx.x == 0) atomicAdd(errors, 1);
}

// Holds its memory until the program ends.
class Bench {
 public:
  using Run = std::function<void(const GroupedProblem&, cudaStream_t)>;

  Bench() {
    for (uint8_t** pool : {&pools_.a, &pools_.b, &pools_.a_scale, &pools_.b_scale, &pools_.b_zero,
                           &pools_.out, &pools_.offsets}) {
      require(cudaMalloc(pool, kPoolBytes));
    }
    require(cudaMallocHost(&errors_, sizeof(int)));
    require(cudaStreamCreate(&stream_));
    for (cudaEvent_t& end : ends_) require(cudaEventCreate(&end));
  }

  [[nodiscard]] GroupedProblem problem() const { return problem_of(shape_, pools_); }

  void load(const Shape& shape) {
    const Scheme& scheme = *shape.scheme;
    if (shape.scheme != shape_.scheme) {
      const auto blocks = [](Format format) {
        return kPoolBytes / ceil_div(bits_of(format), 8) / 256;
      };
      const auto fill = [&](void* pool, Format format, float typical) {
        fill_values<<<blocks(format), 256, 0, stream_>>>(pool, format, typical);
      };
      fill_operand<<<blocks(scheme.a), 256, 0, stream_>>>(pools_.a, scheme.a);
      fill_operand<<<blocks(scheme.b), 256, 0, stream_>>>(pools_.b, scheme.b);
      fill(pools_.a_scale, Format::kFloat32, 0.01F);
      fill(pools_.b_scale, scheme.scales, ldexpf(1, scheme.scale_exponent));
      fill(pools_.b_zero, Format::kUInt8, 6);
    }
    shape_ = shape;
    constexpr int64_t kRotatedBytes = int64_t{200} << 20;
    const int64_t bytes = problem().strides.b * std::max(shape.experts, 1);
    copies_ = static_cast<int>(std::min<int64_t>(kRotatedBytes / bytes + 1, 64));
    if (std::max(bytes * copies_, int64_t{2} * shape.m * std::max(shape.n, shape.k)) > kPoolBytes) {
      throw std::runtime_error("a problem is too large for the benchmark's memory");
    }
    // Each row chooses an expert at random.
    std::vector<int32_t> ends(shape.experts);
    std::minstd_rand random(shape.m);
    for (int row = 0; row < shape.m && shape.experts > 0; ++row) ++ends[random() % ends.size()];
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    require(cudaMemcpy(pools_.offsets, ends.data(), ends.size() * 4, cudaMemcpyHostToDevice));
  }

  int errors(const Run& run) {
    constexpr int kSamples = 2048;
    *errors_ = 0;
    require(cudaMemsetAsync(pools_.out, 0xFF, int64_t{2} * shape_.m * shape_.n, stream_));
    run(problem(), stream_);
    count_errors<<<kSamples, 32, 0, stream_>>>(problem(), errors_);
    require(cudaStreamSynchronize(stream_));
    return *errors_;
  }

  // The median of three replays of a graph of calls that rotate through the copies.
  double microseconds(const Run& run, double predicted) {
    const int calls = predicted < 100 ? round_up(8, copies_) : 3;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    require(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < calls; ++i) run(problem_of(shape_, pools_, i % copies_), stream_);
    require(cudaStreamEndCapture(stream_, &graph));
    require(cudaGraphInstantiate(&replay, graph));
    for (cudaEvent_t end : ends_) {
      require(cudaGraphLaunch(replay, stream_));
      require(cudaEventRecord(end, stream_));
    }
    require(cudaStreamSynchronize(stream_));
    std::array<float, 3> times{};
    for (int i = 0; i < 3; ++i) require(cudaEventElapsedTime(&times[i], ends_[i], ends_[i + 1]));
    require(cudaGraphExecDestroy(replay));
    require(cudaGraphDestroy(graph));
    std::ranges::sort(times);
    return 1000.0 * times[1] / calls;
  }

 private:
  static void require(cudaError_t status) { gpu::check(status, "run the benchmark"); }

  Pools pools_{};
  Shape shape_{};
  int copies_ = 1;
  int* errors_ = nullptr;
  cudaStream_t stream_ = nullptr;
  std::array<cudaEvent_t, 4> ends_{};
};

}  // namespace torch_ck::benchmarks
