// Plans for the FP8 x FP8 kernels. Pure functions of the problem and the device.
#pragma once

#include <array>
#include <vector>

#include "gpu/hopper/planning.h"

namespace torch_ck::gpu::hopper::fp8 {

enum class Kernel : uint8_t { kDecode, kPrefill };

struct Tile {
  Kernel kernel;
  int m;
  int n;
  int scale_span;     // columns that must share a scale of B that varies along K
  int blocks_per_sm;  // 2 leaves half of the SM free for the next kernel to start in
  bool also_grouped = false;

  [[nodiscard]] constexpr int math_groups() const { return kernel == Kernel::kDecode ? 1 : m / 64; }

  // Sums and a product together may take 192 registers, so the widest tiles go in two parts.
  [[nodiscard]] constexpr int parts() const { return n > 192 ? 2 : 1; }

  // Ways to split K. The widest tiles have no registers to spare for either, and few rows never
  // have tiles enough to do without a cluster.
  [[nodiscard]] constexpr bool may_cluster() const { return n < 192; }
  [[nodiscard]] constexpr bool may_be_serial() const { return m >= 64 && parts() == 1; }
  [[nodiscard]] constexpr bool has_registers_for_totals() const { return n <= 96; }

  // Sharing B by multicast pays on wide tiles, and slows the main loop of narrow ones.
  [[nodiscard]] constexpr bool may_pair() const { return m == 128 && n >= 192; }
};

// The odd widths fill the last wave.
inline constexpr auto kTiles = std::to_array<Tile>({
    {Kernel::kDecode, 8, 64, 64, 2},
    {Kernel::kDecode, 16, 64, 64, 2},
    {Kernel::kDecode, 32, 64, 64, 2},
    {Kernel::kDecode, 64, 64, 1, 2},
    {Kernel::kPrefill, 64, 32, 32, 2},
    {Kernel::kPrefill, 64, 48, 16, 2},
    {Kernel::kPrefill, 64, 64, 64, 2, true},
    {Kernel::kPrefill, 64, 80, 16, 1},
    {Kernel::kPrefill, 64, 128, 128, 1, true},
    {Kernel::kPrefill, 128, 64, 64, 1},
    {Kernel::kPrefill, 128, 80, 16, 1},
    {Kernel::kPrefill, 128, 96, 32, 1},
    {Kernel::kPrefill, 128, 128, 128, 1, true},
    {Kernel::kPrefill, 128, 144, 16, 1},
    {Kernel::kPrefill, 128, 160, 32, 1},
    {Kernel::kPrefill, 128, 192, 64, 1},
    {Kernel::kPrefill, 128, 224, 32, 1},
    {Kernel::kPrefill, 128, 256, 128, 1, true},
});

// Fitted by benchmarks/plans.cu on an H100 SXM, and adjusted by hand for the wide tiles and serial
// slices. Times are in microseconds.
struct CostModel {
  // One K block of each tile, with the SM to itself.
  std::array<double, kTiles.size()> step = {0.133, 0.114, 0.144, 0.3,   0.101, 0.113,
                                            0.129, 0.159, 0.268, 0.174, 0.199, 0.236,
                                            0.256, 0.3,   0.315, 0.381, 0.457, 0.508};
  double shared_intake = 0.0025;
  double clock_sag = 0.016;
  double scatter = 0.48;
  double scatter_hidden = 0.279;
  double tile_change = 0.0857;
  double slice_change = 0.16;
  double totals_in_memory = 0.8;
  double paired = 0.972;
  double output_bytes = 1.31;
  double bytes_per_microsecond = 4.19e6;
  double uneven_memory = 0.179;
  double shallow_memory = 0.352;
  double start = 1.05;
  double start_without_room = 0.275;
  double late_start = 1.85;
  double store = 0.334;
  double exchange = 0.517;
  double exchange_area = 0.265;
  double exchange_traffic = 2.3;
};

struct Plan {
  int tile = 0;  // index into kTiles
  Grid grid;
  int serial_slices = 1;          // of K, which one block takes in turn; needs one slice
  bool paired = false;            // two blocks share each tile of B by multicast; needs one slice
  bool alone = false;             // a block that could share its SM asks for all of it
  bool starts_next_early = true;  // lets the next kernel start before this one ends
  int band_height = 16;           // tiles along M that the grid runs down before it moves along N
  double microseconds = 0;        // predicted
};

// Every plan that can run the problem.
std::vector<Plan> candidate_plans(const Problem& problem, const Device& device,
                                  const CostModel& model = {});

}  // namespace torch_ck::gpu::hopper::fp8
