// How scales, zero points and biases reach the math warps. Loading warps gather them, whatever
// their strides, and leave them in shared memory in the form in which they are used.
#pragma once

#include <cstdint>

#include "hopper/mixed/arguments.cuh"
#include "hopper/mixed/widen.cuh"
#include "hopper/ring.cuh"
#include "hopper/values.cuh"

namespace torch_ck::hopper::mixed {

// One group of one row:
//
//                  in a folded page                     in any other
//   MXFP4          four scales, in 16 bits each         their E8M0 bytes, in 16 bits each
//   other formats  the scale's two low parts, the       the scale in float32, then the offset
//                  zero point's offset, the high part
using Entry = uint2;

inline constexpr int kPageGroups = 4;
inline constexpr int kPages = 2;

// The groups of one math warpgroup's 64 rows, in a ring of pages that one warp fills.
struct GroupPages {
  using Position = Cursor<kPages>;

  // The entries of a thread's two rows lie side by side.
  uint4 entries[kPages][kGroupWarps][kPageGroups][8];
  uint64_t full[kPages];
  uint64_t empty[kPages];
  int folded[kPages];  // all of the page's scales are in the window

  __device__ void set_up() {
    for (int page = 0; page < kPages; ++page) {
      ptx::mbarrier_init(&full[page], kWarpSize);
      ptx::mbarrier_init(&empty[page], kGroupThreads);
    }
  }
};

// A lane of the loading warp takes one group of two rows for each math warp.
inline constexpr int kLaneEntries = 2 * kGroupWarps;

struct LaneEntries {
  Entry entries[kLaneEntries];
  bool folded;
};

// The rows of scales that a lane reads, and of zero points, which are blocked alike.
using LaneRows = uint32_t[kLaneEntries];

// Calls `use` with the value at `k` in each of the lane's rows, taken as a Code of `width` values.
template <typename Code, typename Use>
__device__ void read_column(const BlockValues& values, const LaneRows& rows, int k, int width,
                            Use use) {
  const Code* const column = static_cast<const Code*>(values.data) + index_in(values, 0, k) / width;
  const uint32_t stride = static_cast<uint32_t>(values.row_stride) / width;
#pragma unroll
  for (int i = 0; i < kLaneEntries; ++i) use(i, column[rows[i] * stride]);
}

template <Format kMath>
__device__ LaneEntries read_mxfp4_groups(const Arguments& args, const LaneRows& rows, int k) {
  const int last = (args.k - 1) & -2 * kSlabDepth;
  LaneEntries lane;
  read_column<uint16_t>(args.group_scale, rows, min(k, last), 2,
                        [&](int i, uint16_t two) { lane.entries[i].x = two; });
  read_column<uint16_t>(args.group_scale, rows, min(k + 2 * kSlabDepth, last), 2,
                        [&](int i, uint16_t two) { lane.entries[i].y = two; });
  uint32_t least = ~0U;
  uint32_t most = 0;
#pragma unroll
  for (Entry& entry : lane.entries) {
    entry = {prmt(entry.x, 0, 0x4140), prmt(entry.y, 0, 0x4140)};
    least = __vimin3_u16x2(least, entry.x, entry.y);
    most = __vimax3_u16x2(most, entry.x, entry.y);
  }
  const int lowest = static_cast<int>(min(least & 0xFFFF, least >> 16)) - 127;
  const int highest = static_cast<int>(max(most & 0xFFFF, most >> 16)) - 127;
  lane.folded =
      __all_sync(kAllLanes, lowest >= args.window.lowest && highest < args.window.highest) != 0;
  if (lane.folded) {
    const uint32_t rebias =
        (shrinkage(kMath, Format::kFp4) + args.window.gain + exponent_bias(kMath) - 127) *
        kBothHalves;
#pragma unroll
    for (Entry& entry : lane.entries) {
      entry = {(entry.x + rebias) << mantissa_bits(kMath), (entry.y + rebias)
                                                               << mantissa_bits(kMath)};
    }
  }
  return lane;
}

template <Format kMath>
__device__ LaneEntries read_groups(const Arguments& args, const LaneRows& rows, int k) {
  const BlockValues& scale = args.group_scale;
  k = min(k, args.k - 1);
  LaneEntries lane;
#pragma unroll
  for (Entry& entry : lane.entries) entry = {__float_as_uint(1), kInt4DefaultZero};
  if (args.zero_point.present()) {
    read_column<uint8_t>(args.zero_point, rows, k, 1,
                         [&](int i, uint8_t zero_point) { lane.entries[i].y = zero_point; });
  }
  if (scale.present()) {
    with_format(scale.format, [&](auto format) {
      read_column<Element<decltype(format)::value>>(scale, rows, k, 1, [&](int i, float value) {
        lane.entries[i].x = __float_as_uint(value);
      });
    });
  }

  const float lowest = detail::power_of_two(args.window.lowest);
  const float highest = detail::power_of_two(args.window.highest);
  bool fits = true;
#pragma unroll
  for (Entry& entry : lane.entries) {
    const float size = fabsf(__uint_as_float(entry.x));
    fits &= size < highest && (size >= lowest || size == 0);
    entry.y = offset_for<kMath>(entry.y);
  }
  lane.folded = __all_sync(kAllLanes, fits) != 0;
  if (lane.folded) {
    // Equal weights under equal scales round the same way, and in bfloat16 that bias can pass the
    // error bound. So even and odd weights are nudged apart, by too little to move an exact
    // product.
    constexpr float kNudge = kMath == Format::kBFloat16 ? 0x1p-10F : 0;
    const float gain =
        detail::power_of_two(shrinkage(kMath, args.weight_format) + args.window.gain);
#pragma unroll
    for (Entry& entry : lane.entries) {
      const float value = __uint_as_float(entry.x) * gain;
      const Element<kMath> high = value;
      const float low = value - static_cast<float>(high);
      entry = {pack_pair(kMath, low + value * kNudge, low - value * kNudge),
               prmt(entry.y, bit_cast<uint16_t>(high), 0x5410)};
    }
  }
  return lane;
}

// Pulls the part of a row of values that these steps need into L2, if it is contiguous.
__device__ inline void prefetch_row(const BlockValues& values, int row, int first_k, int last_k) {
  if (!values.present() || values.k_stride > 1) return;
  const auto address = [&](int k) {
    return static_cast<const uint8_t*>(values.data) +
           uint64_t{index_in(values, row, k)} * (bits_of(values.format) / 8);
  };
  const uint8_t* const last = address(last_k);
#pragma unroll 1
  for (const uint8_t* sector = address(first_k); sector < last; sector += 32) prefetch_l2(sector);
  prefetch_l2(last);
}

// The work of the warp that serves math warpgroup `group`.
template <typename Shape>
__device__ void fill_pages(const Arguments& args, GroupPages& pages, int group) {
  const Work work(args);
  const auto first_row = [&](int tile) {
    return origin_of(args, tile, Shape::kTokens).channel + group * kWgmmaRows;
  };
  const auto prefetch = [&](int tile) {
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      prefetch_row(i < 2 ? args.group_scale : args.zero_point,
                   min(first_row(tile) + i % 2 * kWarpSize + lane_index(), args.n - 1),
                   work.steps.begin * kBlockK, min(work.steps.end * kBlockK, args.k) - 1);
    }
  };
  wait_for_set_up(args);
  if (args.folding == Folding::kNone) return;
  prefetch(work.first);
  cudaGridDependencySynchronize();

  const int lane_group = lane_index() / 8;
  const int page_steps = kPageGroups >> args.log2_step_groups;
  GroupPages::Position at;
  for (int tile = work.first; tile < args.tiles; tile += work.stride) {
    const int lane_row = first_row(tile) + lane_index() % 8 * 2;
    const int shift = (args.zero_point.present() ? args.zero_point : args.group_scale).row_shift;
    LaneRows rows;
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      rows[i] = min(lane_row + i / 2 * 16 + i % 2, args.n - 1) >> shift;
    }
    for (int step = work.steps.begin; step < work.steps.end; step += page_steps, at.advance()) {
      const int k = step * kBlockK + lane_group * (kBlockK >> args.log2_step_groups);
      const LaneEntries lane = Shape::kWeightBits == 4 && args.weight_format == Format::kFp4
                                   ? read_mxfp4_groups<Shape::kMath>(args, rows, k)
                                   : read_groups<Shape::kMath>(args, rows, k);
      mbarrier_wait(&pages.empty[at.stage], at.phase ^ 1);
#pragma unroll
      for (int warp = 0; warp < kGroupWarps; ++warp) {
        const Entry* const two = &lane.entries[2 * warp];
        pages.entries[at.stage][warp][lane_group][lane_index() % 8] = {two[0].x, two[0].y, two[1].x,
                                                                       two[1].y};
      }
      if (lane_index() == 0) pages.folded[at.stage] = lane.folded ? 1 : 0;
      ptx::mbarrier_arrive(&pages.full[at.stage]);
    }
    if (tile + work.stride < args.tiles) prefetch(tile + work.stride);
  }
}

// What is applied once, to a finished tile.
template <typename Shape>
struct alignas(16) Finish {
  float channel_scales[kChannels];
  float biases[kChannels];
  float token_scales[Shape::kWidens ? 2 : Shape::kTokens];
  Origin origin;
  uint64_t full;
  uint64_t empty;

  __device__ void set_up() {
    ptx::mbarrier_init(&full, kWarpSize);
    ptx::mbarrier_init(&empty, kMathWarps * kWarpSize);
  }
};

// Copies the values of kCount rows from `first` on. There are `rows` in all.
template <int kCount>
__device__ void copy_values(float (&target)[kCount], const BlockValues& values, float if_absent,
                            int first, int rows) {
  float own[ceil_div(kCount, kWarpSize)];
  gather(own, values, if_absent, [&](int i) {
    return index_in(values, min(first + i * kWarpSize + lane_index(), rows - 1));
  });
#pragma unroll
  for (int i = 0; i < ceil_div(kCount, kWarpSize); ++i) {
    if (lane_index() < kCount) target[i * kWarpSize + lane_index()] = own[i];
  }
}

template <typename Shape>
__device__ void fill_finish(const Arguments& args, Finish<Shape>& finish) {
  const Work work(args);
  wait_for_set_up(args);
  const int first_channel = origin_of(args, work.first, Shape::kTokens).channel;
  prefetch_row(args.channel_scale, min(first_channel + lane_index() * 4, args.n - 1), 0, 0);
  prefetch_row(args.bias, min(first_channel + lane_index() * 4, args.n - 1), 0, 0);
  cudaGridDependencySynchronize();
  uint32_t phase = 0;
  for (int tile = work.first; tile < args.tiles; tile += work.stride, phase ^= 1) {
    const Origin origin = origin_of(args, tile, Shape::kTokens);
    mbarrier_wait(&finish.empty, phase ^ 1);
    copy_values(finish.channel_scales, args.channel_scale, 1, origin.channel, args.n);
    copy_values(finish.biases, args.bias, 0, origin.channel, args.n);
    if constexpr (!Shape::kWidens) {
      copy_values(finish.token_scales, args.token_scale, 1, origin.token, args.m);
    }
    if (lane_index() == 0) finish.origin = origin;
    ptx::mbarrier_arrive(&finish.full);
  }
}

}  // namespace torch_ck::hopper::mixed
