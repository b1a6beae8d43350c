// How B's group scales and zero points reach the math warps. A loading warp gathers them, whatever
// their strides, and leaves them in shared memory in the form in which they are used.
#pragma once

#include <cstdint>

#include "gpu/hopper/mixed/convert.cuh"
#include "gpu/hopper/ring.cuh"
#include "gpu/hopper/scheduler.cuh"
#include "gpu/hopper/values.cuh"

namespace torch_ck::gpu::hopper::mixed {

// A kernel's argument.
struct Groups {
  Scaling scaling;
  uint8_t log2_step_entries;  // a step has 1, 2 or 4 entries for each row
  bool in_words;              // for kPacked: each four scales of 8 bits are an aligned word
  int n;
  int k;
  Window window;
  float gain;  // 2^(shrinkage + window.gain)
  ExpertValues scale;
  ExpertValues zero_point;
};

// What one row of B needs for one group, or for four groups of kPacked. A factor is the 16-bit
// number that the weights are multiplied by. It is valid only if the whole table is within the
// window.
//
//           Within the window                                    Outside of it
//   kPacked four factors                                         the four scales' codes
//   others  x: the scale; y: the zero point's offset, a factor   the same, without the factor
using Entry = uint2;

inline constexpr int kTableEntries = 4;
inline constexpr int kTables = 2;

// A ring of tables for one math warp group's 64 rows, with four entries along K for each row.
struct ScaleTables {
  // The entries of a thread's two rows lie side by side.
  uint4 entries[kTables][kGroupWarps][kTableEntries][8];
  uint64_t full[kTables];
  uint64_t empty[kTables];
  int in_window[kTables];

  __device__ void set_up() {
    for (int table = 0; table < kTables; ++table) {
      ptx::mbarrier_init(&full[table], kWarpSize);
      ptx::mbarrier_init(&empty[table], kGroupThreads);
    }
  }

  // `own` is the address of the thread's first entries in a table.
  __device__ static void read(Entry (&two_rows)[2], uint32_t own, int entry) {
    const uint4 two = ld_shared_v4(own + entry * sizeof(entries[0][0][0]));
    two_rows[0] = {two.x, two.y};
    two_rows[1] = {two.z, two.w};
  }
};

// A lane of the loading warp takes one entry of two rows for each math warp.
inline constexpr int kLaneEntries = 2 * kGroupWarps;
using LaneEntries = Entry[kLaneEntries];

struct LaneRows {
  uint32_t rows[kLaneEntries];  // of the scales, and of the zero points, which are blocked alike
  int expert;

  // The value at `k` in each row, taken as a Code of kWidth values.
  template <typename Code, int kWidth = 1>
  __device__ void read(uint32_t (&codes)[kLaneEntries], const ExpertValues& values, int k) const {
    const uint32_t first = expert * values.expert_stride + index_in(values, 0, k);
    const Code* const column = static_cast<const Code*>(values.data) + first / kWidth;
    const uint32_t stride = static_cast<uint32_t>(values.row_stride) / kWidth;
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) codes[i] = column[rows[i] * stride];
  }
};

__device__ inline uint32_t lesser_half(uint32_t two) { return min(two & 0xFFFF, two >> 16); }
__device__ inline uint32_t greater_half(uint32_t two) { return max(two & 0xFFFF, two >> 16); }

// These two fill a lane's entries for the groups from `k` on, and say whether the table is within
// the window. Groups past the end of K repeat the last ones.

template <Format kMath>
__device__ bool load_packed_entries(LaneEntries& entries, const Groups& groups,
                                    const LaneRows& rows, int k) {
  const int group = 1 << groups.scale.k_shift;
  const int last_pair = (groups.k - 1) & -2 * group;
  const Pair<kMath> gain = both<kMath>(pack_pair(kMath, groups.gain, 0), 0);
  uint32_t least = ~0U;
  uint32_t most = 0;
  if (groups.scale.format == kMath) {
    uint32_t pairs[2][kLaneEntries];
    rows.read<uint32_t, 2>(pairs[0], groups.scale, min(k, last_pair));
    rows.read<uint32_t, 2>(pairs[1], groups.scale, min(k + 2 * group, last_pair));
#pragma unroll
    for (int i = 0; i < 2 * kLaneEntries; ++i) {
      const uint32_t sizes = pairs[i % 2][i / 2] & 0x7FFF7FFF;
      least = __viaddmin_u16x2(sizes, ~0U, least);  // less one, which takes zeros out
      most = __vmaxu2(most, sizes);
    }
    const auto bits_of_power = [](int exponent) {
      return pack_pair(kMath, detail::power_of_two(exponent), 0);
    };
    const bool fits =
        __all_sync(kAllLanes, lesser_half(least) + 1 >= bits_of_power(groups.window.lowest) &&
                                  greater_half(most) < bits_of_power(groups.window.highest)) != 0;
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      entries[i] = {fits ? multiply_pair<kMath>(pairs[0][i], gain) : pairs[0][i],
                    fits ? multiply_pair<kMath>(pairs[1][i], gain) : pairs[1][i]};
    }
    return fits;
  }

  uint32_t bytes[kLaneEntries];
  if (groups.in_words) {
    rows.read<uint32_t, 4>(bytes, groups.scale, min(k, groups.k - 1) & -4 * group);
  } else {
    uint32_t high[kLaneEntries];
    rows.read<uint16_t, 2>(bytes, groups.scale, min(k, last_pair));
    rows.read<uint16_t, 2>(high, groups.scale, min(k + 2 * group, last_pair));
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) bytes[i] |= high[i] << 16;
  }
  if (groups.scale.format == Format::kE4M3) {
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      entries[i] = {multiply_pair<kMath>(convert_e4m3<kMath>(bytes[i]), gain),
                    multiply_pair<kMath>(convert_e4m3<kMath>(bytes[i] >> 16), gain)};
    }
    return true;
  }
#pragma unroll
  for (int i = 0; i < kLaneEntries; ++i) {
    entries[i] = {prmt(bytes[i], 0, 0x4140), prmt(bytes[i], 0, 0x4342)};
    least = __vimin3_u16x2(least, entries[i].x, entries[i].y);
    most = __vimax3_u16x2(most, entries[i].x, entries[i].y);
  }
  const int lowest = static_cast<int>(lesser_half(least)) - 127;
  const int highest = static_cast<int>(greater_half(most)) - 127;
  const bool fits = lowest >= groups.window.lowest && highest < groups.window.highest;
  if (__all_sync(kAllLanes, fits) == 0) return false;
  const int gain_exponent = (__float_as_int(groups.gain) >> 23) - 127;
  const uint32_t rebias = (gain_exponent + exponent_bias(kMath) - 127) * kBothHalves;
#pragma unroll
  for (Entry& entry : entries) {
    entry.x = (entry.x + rebias) << mantissa_bits(kMath);
    entry.y = (entry.y + rebias) << mantissa_bits(kMath);
  }
  return true;
}

template <Format kMath>
__device__ bool load_entries(LaneEntries& entries, const Groups& groups, const LaneRows& rows,
                             int k) {
  k = min(k, groups.k - 1);
  uint32_t zero_points[kLaneEntries];
#pragma unroll
  for (uint32_t& zero_point : zero_points) zero_point = kInt4DefaultZero;
  if (groups.zero_point.present()) rows.read<uint8_t>(zero_points, groups.zero_point, k);
  const ExpertValues& values = groups.scale;
  const auto stride = static_cast<uint32_t>(values.row_stride);
  float scales[kLaneEntries];
  gather(
      scales, values, 1.0F, [&](int i) { return rows.rows[i] * stride; },
      rows.expert * values.expert_stride + index_in(values, 0, k));

  // A subnormal scale has no power of two in its exponent bits.
  const float lowest = detail::power_of_two(max(groups.window.lowest, -126));
  const float highest = detail::power_of_two(groups.window.highest);
  const uint32_t folded_bits = groups.scaling == Scaling::kFolded ? ~0U : 0xFF800000;
  bool fits = true;
#pragma unroll
  for (int i = 0; i < kLaneEntries; ++i) {
    const float size = fabsf(scales[i]);
    fits &= size < highest && (size >= lowest || size == 0);
    const uint32_t bits = __float_as_uint(scales[i]);
    const uint32_t factor = pack_pair(kMath, __uint_as_float(bits & folded_bits) * groups.gain, 0);
    entries[i] = {bits, prmt(offset_for<kMath>(zero_points[i]), factor, 0x5410)};
  }
  return __all_sync(kAllLanes, fits) != 0;
}

// Pulls the part of a row of values between two places along K into L2, if it is contiguous.
__device__ inline void prefetch_row(const ExpertValues& values, int expert, int row, int first_k,
                                    int last_k) {
  if (!values.present() || values.k_stride > 1) return;
  const auto address = [&](int k) {
    const uint64_t index = expert * values.expert_stride + index_in(values, row, k);
    return static_cast<const uint8_t*>(values.data) + index * (bits_of(values.format) / 8);
  };
  const uint8_t* const last = address(last_k);
#pragma unroll 1
  for (const uint8_t* sector = address(first_k); sector < last; sector += 32) prefetch_l2(sector);
  prefetch_l2(last);
}

// The work of the warp that serves the math warp group whose rows start at `first_row` of a tile.
template <typename Config>
__device__ void fill_tables(const Schedule& schedule, const Groups& groups, ScaleTables& tables,
                            int first_row) {
  constexpr int kStepK = Config::kStepK;
  const Work work(schedule);
  Scheduler<Config> scheduler(schedule);
  const int lane_entry = lane_index() / 8;
  const int table_steps = kTableEntries >> groups.log2_step_entries;
  const int row_shift = (groups.zero_point.present() ? groups.zero_point : groups.scale).row_shift;
  Cursor<kTables> at;
  Origin origin;
  for (int tile = work.first; scheduler.locate(tile, origin); tile += work.stride) {
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      prefetch_row(i < 2 ? groups.scale : groups.zero_point, origin.expert,
                   min(origin.n + first_row + i % 2 * kWarpSize + lane_index(), groups.n - 1),
                   work.steps.begin * kStepK, min(work.steps.end * kStepK, groups.k) - 1);
    }
    cudaGridDependencySynchronize();
    LaneRows rows = {.expert = origin.expert};
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      const int row = origin.n + first_row + i / 2 * 16 + lane_index() % 8 * 2 + i % 2;
      rows.rows[i] = min(row, groups.n - 1) >> row_shift;
    }
    for (int step = work.steps.begin; step < work.steps.end; step += table_steps, at.advance()) {
      const int k = step * kStepK + lane_entry * (kStepK >> groups.log2_step_entries);
      LaneEntries entries;
      const bool in_window = groups.scaling == Scaling::kPacked
                                 ? load_packed_entries<Config::kMath>(entries, groups, rows, k)
                                 : load_entries<Config::kMath>(entries, groups, rows, k);
      mbarrier_wait(&tables.empty[at.stage], at.phase ^ 1);
#pragma unroll
      for (int warp = 0; warp < kGroupWarps; ++warp) {
        const Entry* const two = &entries[2 * warp];
        tables.entries[at.stage][warp][lane_entry][lane_index() % 8] = {two[0].x, two[0].y,
                                                                        two[1].x, two[1].y};
      }
      if (lane_index() == 0) tables.in_window[at.stage] = in_window ? 1 : 0;
      ptx::mbarrier_arrive(&tables.full[at.stage]);
    }
  }
}

}  // namespace torch_ck::gpu::hopper::mixed
