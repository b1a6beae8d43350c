#include "gpu/tile/cost_model.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/split_k.h"

namespace torch_ck::gpu::tile {
namespace {

// In the order of Architecture. Only sm_90's are fitted to timings. Those of gfx942 and gfx950 come
// from the counts of their machine code, and the rest from data sheets.
// clang-format off
constexpr auto kCosts = std::to_array<Costs>({
    // memory  double-buffered                      pipelined
    {10.5, {64,  770, 60,  900, 4000, 5000}, {40, 1024, 128,  64,  2, 450, 2500, 4, 5000}},  // sm_80
    { 3.0, {64,  400, 60,  900, 4000, 8000}, {32,  450, 128, 128,  2, 450, 3000, 4, 8000}},  // sm_89
    {13.0, {140, 770, 120, 900, 4000, 3150}, {82, 4450, 930,  68, 19, 470, 1300, 3, 4200}},  // sm_90
    { 7.4, {64,  512, 40, 1100, 4000, 4500}, {29,  512,  30, 150,  1, 400, 4000, 6, 4500}},  // gfx90a
    { 6.7, {64, 1024, 50, 1100, 4000, 5200}, {29, 1100,  40, 150,  1, 400, 4200, 6, 5200}},  // gfx942
    {10.4, {64, 2048, 24, 1300, 4500, 6000}, {25, 2200,  25, 140,  1, 450, 4800, 5, 6000}},  // gfx950
    { 7.0, {64,  512, 20, 1200, 5000, 7500}, {32,  512,  20, 128,  2, 500, 5000, 6, 7500}},  // gfx11
    { 6.5, {64, 1024, 40, 1200, 5000, 7500}, {32, 1024,  40, 128,  2, 500, 5000, 6, 7500}},  // gfx12
    {26.0, {128, 4096, 40, 1300, 4500, 6000}, {64, 4096, 40, 128,  2, 450, 4800, 8, 6000}},  // gfx1250
});
// clang-format on

// The time of one product, against that of 16-bit elements.
double relative_cost(Math math, Architecture architecture) {
  const bool slow_int8 =
      architecture == Architecture::kGfx90a || architecture == Architecture::kGfx11;
  const bool widens_fp8 = architecture == Architecture::kSm90;
  return (math == Math::kInt8 ? slow_int8 : widens_fp8) ? 1 : bits_of(math) / 16.0;
}

// What the fullest processor has to do.
struct Load {
  double blocks;
  double rounds;  // of resident blocks
  double stages;  // of a block
  double stage_bytes;
  double stage_products;
  double stage_widened;
};

// Nothing overlaps within a block, but resident blocks wait for memory together.
double cycles_of(const Load& load, const Costs::DoubleBuffered& costs) {
  const double stage = load.stage_bytes / costs.cache_bytes + load.stage_products / costs.products +
                       load.stage_widened / costs.widened_weights;
  return load.rounds * (costs.block_cycles + load.stages * costs.stage_cycles) +
         load.blocks * load.stages * stage;
}

// Loads, arithmetic and latency overlap, but never perfectly.
double cycles_of(const Load& load, const Costs::Pipelined& costs, const TileShape& shape,
                 Scaling scaling) {
  const double together = load.blocks / load.rounds;
  const double outputs = shape.m * shape.n();
  const bool scales_sums =
      scaling != Scaling::kNone && scaling != Scaling::kHardware && scaling != Scaling::kFolded;
  const double arithmetic =
      (load.stage_products / costs.products + load.stage_widened / costs.widened_weights +
       (scales_sums ? outputs / costs.scaled_sums : 0)) *
      (together + costs.half_speed_waves / shape.waves());
  const double stage =
      std::hypot(arithmetic, together * load.stage_bytes / costs.cache_bytes, costs.stage_cycles);
  return load.rounds * (costs.block_cycles + load.stages * stage) +
         load.blocks * outputs / costs.outputs;
}

}  // namespace

const Costs& costs_of(Architecture architecture) {
  return kCosts.at(static_cast<size_t>(architecture));
}

double estimated_cycles(const GemmProblem& problem, int m, const DeviceInfo& device, Recipe recipe,
                        const TileShape& shape, int slices, const Costs& costs) {
  const RecipeTraits traits = traits_of(recipe);
  const double weight_bytes = bits_of(problem.b.format) / 8.0;
  const double activation_bytes = bits_of(problem.a.format) / 8.0;
  const double processors = std::max(1, device.processors);
  const double n = shape.n();
  const double k = shape.k();

  const double blocks =
      std::ceil(std::ceil(problem.n / n) * ceil_div(m, shape.m) * slices / processors);
  // NVIDIA's double-buffered constants were fitted with FP8 at its nominal rate.
  const double product = shape.is_pipelined() || !is_nvidia(device.architecture)
                             ? relative_cost(traits.math, device.architecture)
                             : bits_of(traits.math) / 16.0;
  const Load load{
      .blocks = blocks,
      .rounds = std::ceil(blocks / shape.resident),
      .stages = std::ceil(ceil_div(max_split_k(problem.k), slices) * double{kBlockK} / k),
      .stage_bytes = (n * weight_bytes + shape.m * activation_bytes) * k,
      .stage_products = shape.m * n * k * product,
      .stage_widened = bits_of(traits.math) == 16 ? n * k : 0};
  double processing = shape.is_pipelined() ? cycles_of(load, costs.pipelined, shape, traits.scaling)
                                           : cycles_of(load, costs.double_buffered);
  // The constants are those of the multistage loop, which widens FP8 in every warp.
  if (widens_once(device.architecture, recipe, shape)) processing *= 0.85;

  const double bandwidth = costs.memory_bytes * processors;
  const double memory = weight_bytes * problem.n * problem.k / bandwidth;
  const double launch = shape.is_pipelined() ? costs.pipelined.reduction_cycles
                                             : costs.double_buffered.reduction_cycles;
  // NVIDIA's reductions were seen to take a stage's wait for each batch of eight slices.
  const bool waits = is_nvidia(device.architecture) && !shape.is_pipelined();
  const double batches = waits ? costs.double_buffered.stage_cycles * slices / 8 : 0;
  const double partial_bytes = double{sizeof(float)} * slices * m * problem.n;
  return std::hypot(processing, memory) +
         (slices == 1 ? 0 : launch + batches + partial_bytes / bandwidth);
}

}  // namespace torch_ck::gpu::tile
