// Checks and times every plan that the planners consider, and fits their cost models to that.
//
//   plans time [SLACK] < problems > timings
//   plans check < problems                     runs every plan once, for compute-sanitizer
//   plans fit < timings                        needs no GPU
//
// A problem is a line of "scheme layout experts M N K": a name from kSchemes, "plain" or "tiled",
// and 0 experts for a dense GEMM. Plans predicted to take over SLACK (2) times the best are
// skipped.
#include <array>
#include <cstdio>
#include <exception>
#include <iostream>
#include <limits>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "gpu/hopper/hopper.h"
#include "plan_fitting.h"
#include "plan_timing.cuh"

namespace torch_ck::benchmarks {
namespace {

namespace hopper = gpu::hopper;
using enum Format;

constexpr auto kSchemes = std::to_array<Scheme>({
    {"fp8-block", kE4M3, kE4M3, kFloat32, 7, 7, false, -7, 7},
    {"fp8-groups", kE4M3, kE4M3, kFloat32, 0, 7, false, -7, 7},
    {"int8-row", kInt8, kInt8, kFloat32, 0, kWholeAxis},
    // One for each main loop of the mixed kernel.
    {"int4", kBFloat16, kInt4, kBFloat16, 0, 7},
    {"int4-zeros", kBFloat16, kInt4, kBFloat16, 0, 7, true},
    {"int4-32", kBFloat16, kInt4, kBFloat16, 0, 5},
    {"int4-32-zeros", kBFloat16, kInt4, kBFloat16, 0, 5, true},
    {"mxfp4", kBFloat16, kFp4, kE8M0, 0, 5},
    {"nvfp4", kBFloat16, kFp4, kE4M3, 0, 4, false, 5},
    {"fp4-32", kBFloat16, kFp4, kFloat32, 0, 5},
    {"int8-row-a16", kBFloat16, kInt8, kFloat32, 0, kWholeAxis},
    {"int8-block-a16", kBFloat16, kInt8, kFloat32, 7, 7},
    {"int8-16-a16", kBFloat16, kInt8, kBFloat16, 0, 4},
    {"fp8-row-a16", kBFloat16, kE4M3, kFloat32, 0, kWholeAxis},
    {"mxfp8-a16", kBFloat16, kE4M3, kE8M0, 0, 5},
    {"fp8-block-a16", kBFloat16, kE4M3, kFloat32, 7, 7},
    {"e5m2-64-a16", kBFloat16, kE5M2, kFloat32, 6, 6},
    {"fnuz-row-a16", kBFloat16, kE5M2Fnuz, kFloat32, 0, kWholeAxis},
    {"fnuz-32-a16", kBFloat16, kE4M3Fnuz, kE8M0, 0, 5},
    // Short groups keep the scale warps busier.
    {"int4-16", kBFloat16, kInt4, kBFloat16, 0, 4},
    {"fp4-16", kBFloat16, kFp4, kFloat32, 0, 4},
    {"fp8-16-a16", kBFloat16, kE4M3, kBFloat16, 0, 4},
    {"fp8-32-a16", kBFloat16, kE4M3, kFloat32, 0, 5},
    // float16, and scales outside the window.
    {"int4-zeros-fp16", kFloat16, kInt4, kFloat16, 0, 7, true},
    {"int8-block-fp16", kFloat16, kInt8, kFloat16, 7, 7},
    {"mxfp4-huge", kBFloat16, kFp4, kE8M0, 0, 5, false, 20},
});

// A family of kernels joins with its cost model, its candidate plans, and a way to run one. A plan
// has its prediction in `microseconds`.
struct Fp8 {
  static constexpr const char* kName = "fp8";
  using Model = hopper::fp8::CostModel;
  static constexpr auto kPlans = hopper::fp8::candidate_plans;
  static constexpr auto kRun = hopper::fp8::launch;
};

struct Mixed {
  static constexpr const char* kName = "mixed";
  using Model = hopper::mixed::CostModel;
  static constexpr auto kPlans = hopper::mixed::candidate_plans;
  static constexpr auto kRun = hopper::mixed::launch;
};

constexpr std::tuple<Fp8, Mixed> kFamilies;

std::optional<Shape> read_shape() {
  std::string name;
  std::string layout;
  Shape shape{};
  if (!(std::cin >> name)) return std::nullopt;
  std::cin >> layout >> shape.experts >> shape.m >> shape.n >> shape.k;
  shape.scheme =
      std::ranges::find_if(kSchemes, [&](const Scheme& known) { return name == known.name; });
  shape.tiled = layout == "tiled";
  if (!std::cin || shape.scheme == kSchemes.end() || (!shape.tiled && layout != "plain") ||
      std::min({shape.m, shape.n, shape.k, shape.experts + 1}) < 1) {
    throw std::runtime_error("cannot read the problem that starts with " + name);
  }
  return shape;
}

// Prints a line for each plan, and returns how many gave a wrong result.
template <typename Family>
int time_plans(Family /*family*/, Bench& bench, const Shape& shape, const hopper::Device& device,
               std::optional<double> slack) {
  const auto plans = Family::kPlans(bench.problem(), device, {});
  double limit = std::numeric_limits<double>::infinity();
  for (const auto& plan : plans) limit = std::min(limit, plan.microseconds * slack.value_or(1e9));
  int failures = 0;
  for (size_t index = 0; index < plans.size(); ++index) {
    const auto& plan = plans[index];
    if (plan.microseconds > limit) continue;
    const Bench::Run run = [&](const GroupedProblem& problem, cudaStream_t stream) {
      Family::kRun(problem, plan, stream);
    };
    const int errors = bench.errors(run);
    failures += errors != 0 ? 1 : 0;
    std::printf(
        "%s %s %d %d %d %d %s %zu %.2f  predicted %.2f, %s, %d slices, %d blocks, %d wrong\n",
        shape.scheme->name, shape.tiled ? "tiled" : "plain", shape.experts, shape.m, shape.n,
        shape.k, Family::kName, index, slack ? bench.microseconds(run, plan.microseconds) : 0,
        plan.microseconds, name_of(hopper::Plan{.kernel = plan}).c_str(), plan.grid.slices,
        plan.grid.blocks, errors);
    std::fflush(stdout);
  }
  return failures;
}

// The first line of the timings describes the GPU.
int time_all(std::optional<double> slack) {
  const hopper::Device& device = hopper::prepared_device(0);
  for (const int count : device.clusters) std::printf("%d ", count);
  std::puts("");
  Bench bench;
  int failures = 0;
  while (const std::optional<Shape> shape = read_shape()) {
    bench.load(*shape);
    std::apply(
        [&](auto... each) { ((failures += time_plans(each, bench, *shape, device, slack)), ...); },
        kFamilies);
  }
  return failures == 0 ? 0 : 1;
}

struct Line {
  Shape shape;
  std::string family;
  size_t plan;
  double microseconds;
};

template <typename Family>
void fit_family(Family /*family*/, const std::vector<Line>& lines, const hopper::Device& device) {
  using Model = typename Family::Model;
  // The planners look at addresses, never through them.
  alignas(kChunkBytes) static uint8_t nothing = 0;
  const Pools pools = {&nothing, &nothing, &nothing, &nothing, &nothing, &nothing, &nothing};
  std::vector<Sample<Model>> samples;
  std::optional<Shape> last;
  for (const Line& line : lines) {
    if (line.family != Family::kName) continue;
    if (line.shape != last) {
      samples.push_back({[&, problem = problem_of(line.shape, pools)](const Model& model) {
        std::vector<double> predicted;
        for (const auto& plan : Family::kPlans(problem, device, model)) {
          predicted.push_back(plan.microseconds);
        }
        return predicted;
      }});
    }
    last = line.shape;
    if (line.plan >= samples.back().predict({}).size() || line.microseconds <= 0) {
      throw std::runtime_error("these are not timings of this planner's plans");
    }
    samples.back().timings.push_back({line.plan, line.microseconds});
  }
  fit(Family::kName, samples);
}

int fit_all() {
  hopper::Device device;
  for (int& count : device.clusters) std::cin >> count;
  std::vector<Line> lines;
  while (const std::optional<Shape> shape = read_shape()) {
    Line& line = lines.emplace_back(Line{.shape = *shape});
    std::string rest;
    std::getline(std::cin >> line.family >> line.plan >> line.microseconds, rest);
  }
  if (lines.empty()) throw std::runtime_error("found no timings");
  std::apply([&](auto... each) { (fit_family(each, lines, device), ...); }, kFamilies);
  return 0;
}

}  // namespace
}  // namespace torch_ck::benchmarks

int main(int argc, char** argv) {
  using namespace torch_ck::benchmarks;
  try {
    const std::string command = argc > 1 ? argv[1] : "";
    if (command == "time") return time_all(argc > 2 ? std::stod(argv[2]) : 2);
    if (command == "check") return time_all(std::nullopt);
    if (command == "fit") return fit_all();
    std::cerr << "usage: plans time [SLACK] | check | fit\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
