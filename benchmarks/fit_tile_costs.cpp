// Refits the tile engine's cost model to the timings of one card. It needs no GPU.
//
//   fit_tile_costs TARGET PROCESSORS < timings
//
// A line of timings is "M N K kernel split_k microseconds", as `torch-ck tune` writes them.
// The constants come out in the order of a row of kCosts, in tile/cost_model.cpp.
#include <exception>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <tuple>

#include "gpu/dispatch.h"
#include "gpu/tile/cost_model.h"
#include "plan_fitting.h"

namespace torch_ck::benchmarks {
namespace {

using namespace gpu::tile;

// The model ranks in cycles, so any clock will do.
constexpr double kCyclesPerMicrosecond = 2000;

using gpu::Math;

gpu::DeviceInfo device;

// The fit starts from today's constants.
struct Model {
  Costs costs = costs_of(device.architecture);
};

struct Timed {
  GemmProblem problem;
  TileKernel kernel;
  double microseconds = 0;
};

// The model looks only at the size of an element.
Format any_format_of(int bits) {
  return bits == 4 ? Format::kInt4 : bits == 8 ? Format::kInt8 : Format::kBFloat16;
}

TileKernel kernel_named(const std::string& name) {
  for (const TileKernel kernel : compiled_kernels(device.architecture)) {
    if (name_of(kernel) == name) return kernel;
  }
  throw std::runtime_error("this target has no kernel named " + name);
}

std::vector<Sample<Model>> read_samples() {
  std::map<std::tuple<int, int, int, Math, int, int, int, bool>, std::vector<Timed>> rivals;
  Timed line;
  GemmProblem& problem = line.problem;
  for (std::string name; std::cin >> problem.m >> problem.n >> problem.k >> name >>
                         problem.split_k >> line.microseconds;) {
    if (std::min({problem.m, problem.n, problem.k, problem.split_k}) < 1 || line.microseconds <= 0)
      break;
    line.kernel = kernel_named(name);
    const RecipeTraits traits = traits_of(line.kernel.recipe);
    problem.a.format = any_format_of(traits.activation_bits);
    problem.b.format = any_format_of(traits.weight_bits);
    rivals[{problem.m, problem.n, problem.k, traits.math, traits.weight_bits,
            traits.activation_bits, traits.group, traits.is_microscaled()}]
        .push_back(line);
  }
  if (!std::cin.eof() || rivals.empty()) {
    throw std::runtime_error("expected lines of 'M N K kernel split_k microseconds'");
  }

  std::vector<Sample<Model>> samples;
  for (const auto& [key, lines] : rivals) {
    Sample<Model>& sample = samples.emplace_back();
    for (size_t i = 0; i < lines.size(); ++i) sample.timings.push_back({i, lines[i].microseconds});
    sample.predict = [lines](const Model& model) {
      std::vector<double> predicted;
      predicted.reserve(lines.size());
      for (const auto& [problem, kernel, microseconds] : lines) {
        const TileShape shape = shape_of(device.architecture, kernel);
        predicted.push_back(estimated_cycles(problem, problem.m, device, kernel.recipe, shape,
                                             problem.split_k, model.costs) /
                            kCyclesPerMicrosecond);
      }
      return predicted;
    };
  }
  return samples;
}

}  // namespace
}  // namespace torch_ck::benchmarks

int main(int argc, char** argv) try {
  using namespace torch_ck;
  const auto card = argc == 3 ? gpu::typical_gpu(argv[1]) : std::nullopt;
  if (!card) {
    throw std::runtime_error("usage: fit_tile_costs TARGET PROCESSORS < timings, for one of " +
                             gpu::known_targets());
  }
  benchmarks::device = {card->info.architecture, std::stoi(argv[2])};
  benchmarks::fit("tile", benchmarks::read_samples());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
