// How the weights' group scales and zero points reach the math warps. Loading warps gather them,
// whatever their strides, and leave them in shared memory in the form in which they are used.
#pragma once

#include <cstdint>

#include "gpu/hopper/mixed/arguments.cuh"
#include "gpu/hopper/mixed/widen.cuh"
#include "gpu/hopper/ring.cuh"
#include "gpu/hopper/values.cuh"

namespace torch_ck::gpu::hopper::mixed {

// One group of one row, or four groups of MXFP4. A page is folded if the math warps can multiply
// all its scales into the weights.
//
//   Tokens  Weights  In a folded page                         In any other
//   16-bit  MXFP4    four scales of 16 bits                   their E8M0 bytes, in 16 bits each
//   16-bit  others   the scale's two low parts; the zero      the scale in float32; the offset
//                    point's offset and the scale's high part
//   FP8     MXFP4    a float32 scale; four bytes of raises    nothing; the four E8M0 bytes
//   FP8     INT4     the scale in float32
using Entry = uint2;

// e4m3 holds FP4's values, as normal numbers, times 2^(raise - kUnitRaise) for raises up to this.
inline constexpr uint32_t kMostRaise = 11;
inline constexpr uint32_t kUnitRaise = 5;

inline constexpr int kPageGroups = 4;
inline constexpr int kPages = 2;

// The groups of one math warpgroup's 64 rows, in a ring of pages that one warp fills.
struct GroupPages {
  // The entries of a thread's two rows lie side by side.
  uint4 entries[kPages][kGroupWarps][kPageGroups][8];
  uint64_t full[kPages];
  uint64_t empty[kPages];
  int folded[kPages];

  __device__ void set_up() {
    for (int page = 0; page < kPages; ++page) {
      ptx::mbarrier_init(&full[page], kWarpSize);
      ptx::mbarrier_init(&empty[page], kGroupThreads);
    }
  }
};

// A lane of the loading warp takes one entry of two rows for each math warp.
inline constexpr int kLaneEntries = 2 * kGroupWarps;
using LaneEntries = Entry[kLaneEntries];
using LaneRows =
    uint32_t[kLaneEntries];  // of the scales, and of zero points, which are blocked alike

// Calls `use` with the value at `k` in each of the lane's rows, taken as a Code of `width` values.
template <typename Code, typename Use>
__device__ void read_column(const BlockValues& values, const LaneRows& rows, int k, int width,
                            Use use) {
  const Code* const column = static_cast<const Code*>(values.data) + index_in(values, 0, k) / width;
  const uint32_t stride = static_cast<uint32_t>(values.row_stride) / width;
#pragma unroll
  for (int i = 0; i < kLaneEntries; ++i) use(i, column[rows[i] * stride]);
}

// Leaves the four E8M0 bytes in 16 bits each.
__device__ inline void read_mxfp4_groups(LaneEntries& entries, const Arguments& args,
                                         const LaneRows& rows, int k) {
  if (args.scales_in_words) {
    read_column<uint32_t>(
        args.group_scale, rows, min(k, args.k - 1) & -4 * kSlabDepth, 4,
        [&](int i, uint32_t four) { entries[i] = {prmt(four, 0, 0x4140), prmt(four, 0, 0x4342)}; });
    return;
  }
  const int last = (args.k - 1) & -2 * kSlabDepth;
  read_column<uint16_t>(args.group_scale, rows, min(k, last), 2,
                        [&](int i, uint16_t two) { entries[i].x = prmt(two, 0, 0x4140); });
  read_column<uint16_t>(args.group_scale, rows, min(k + 2 * kSlabDepth, last), 2,
                        [&](int i, uint16_t two) { entries[i].y = prmt(two, 0, 0x4140); });
}

// Leaves the scale in float32, and the zero point.
__device__ inline void read_groups(LaneEntries& entries, const Arguments& args,
                                   const LaneRows& rows, int k) {
  const BlockValues& scale = args.group_scale;
  k = min(k, args.k - 1);
#pragma unroll
  for (Entry& entry : entries) entry = {__float_as_uint(1), kInt4DefaultZero};
  if (args.zero_point.present()) {
    read_column<uint8_t>(args.zero_point, rows, k, 1,
                         [&](int i, uint8_t zero_point) { entries[i].y = zero_point; });
  }
  if (!scale.present()) return;
  with_format(scale.format, [&](auto format) {
    read_column<Element<decltype(format)::value>>(
        scale, rows, k, 1, [&](int i, float value) { entries[i].x = __float_as_uint(value); });
  });
}

__device__ inline int lesser_half(uint32_t two) {
  return static_cast<int>(min(two & 0xFFFF, two >> 16));
}
__device__ inline int greater_half(uint32_t two) {
  return static_cast<int>(max(two & 0xFFFF, two >> 16));
}

// These three turn what was read into the entries of a page, and say whether it is folded.

template <Format kMath>
__device__ bool fold_mxfp4_groups(LaneEntries& entries, Window window) {
  uint32_t least = ~0U;
  uint32_t most = 0;
#pragma unroll
  for (const Entry& entry : entries) {
    least = __vimin3_u16x2(least, entry.x, entry.y);
    most = __vimax3_u16x2(most, entry.x, entry.y);
  }
  const bool fits =
      lesser_half(least) - 127 >= window.lowest && greater_half(most) - 127 < window.highest;
  if (__all_sync(kAllLanes, fits) == 0) return false;
  const uint32_t rebias =
      (shrinkage(kMath, Format::kFp4) + window.gain + exponent_bias(kMath) - 127) * kBothHalves;
#pragma unroll
  for (Entry& entry : entries) {
    entry = {(entry.x + rebias) << mantissa_bits(kMath), (entry.y + rebias)
                                                             << mantissa_bits(kMath)};
  }
  return true;
}

// The largest of an entry's four scales applies in fp32, and the others' ratios to it are folded.
__device__ inline bool fold_mxfp4_ratios(LaneEntries& entries) {
  bool fits = true;
#pragma unroll
  for (Entry& entry : entries) {
    const int most = greater_half(__vmaxu2(entry.x, entry.y));
    fits &= most - lesser_half(__vminu2(entry.x, entry.y)) <= kMostRaise;
    entry = {static_cast<uint32_t>(most), prmt(entry.x, entry.y, 0x6420)};
  }
  if (__all_sync(kAllLanes, fits) == 0) return false;
#pragma unroll
  for (Entry& entry : entries) {
    const float scale = decode(Format::kE8M0, entry.x) / (1 << (kMostRaise - kUnitRaise));
    entry = {__float_as_uint(scale), entry.y + (kMostRaise - entry.x) * 0x01010101};
  }
  return true;
}

template <Format kMath>
__device__ bool fold_groups(LaneEntries& entries, const Arguments& args) {
  const Window window = args.window;
  const float lowest = detail::power_of_two(window.lowest);
  const float highest = detail::power_of_two(window.highest);
  bool fits = true;
#pragma unroll
  for (Entry& entry : entries) {
    const float size = fabsf(__uint_as_float(entry.x));
    fits &= size < highest && (size >= lowest || size == 0);
    entry.y = offset_for<kMath>(entry.y);
  }
  if (__all_sync(kAllLanes, fits) == 0) return false;
  const float gain = detail::power_of_two(shrinkage(kMath, args.weight_format) + window.gain);
  if (args.folding == Folding::kWhole) {
#pragma unroll
    for (Entry& entry : entries) {
      entry.y = prmt(entry.y, pack_pair(kMath, __uint_as_float(entry.x) * gain, 0), 0x5410);
    }
    return true;
  }
#pragma unroll
  for (Entry& entry : entries) {
    const float value = __uint_as_float(entry.x) * gain;
    const Element<kMath> high = value;
    const float low = value - static_cast<float>(high);
    entry = {pack_pair(kMath, low + value * nudge(kMath), low - value * nudge(kMath)),
             prmt(entry.y, bit_cast<uint16_t>(high), 0x5410)};
  }
  return true;
}

template <typename Shape>
__device__ bool make_entries(LaneEntries& entries, const Arguments& args, const LaneRows& rows,
                             int k) {
  const bool is_mxfp4 = Shape::kWeightBits == 4 && args.weight_format == Format::kFp4;
  if (is_mxfp4) {
    read_mxfp4_groups(entries, args, rows, k);
  } else {
    read_groups(entries, args, rows, k);
  }
  if constexpr (Shape::kMath == Format::kE4M3) {
    return !is_mxfp4 || fold_mxfp4_ratios(entries);
  } else {
    return is_mxfp4 ? fold_mxfp4_groups<Shape::kMath>(entries, args.window)
                    : fold_groups<Shape::kMath>(entries, args);
  }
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
  constexpr int kDepth = Shape::kStepDepth;
  const Work work(args);
  const auto first_row = [&](int tile) {
    return origin_of(args, tile, Shape::kTokens).channel + group * kWgmmaRows;
  };
  const auto prefetch = [&](int tile) {
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      prefetch_row(i < 2 ? args.group_scale : args.zero_point,
                   min(first_row(tile) + i % 2 * kWarpSize + lane_index(), args.n - 1),
                   work.steps.begin * kDepth, min(work.steps.end * kDepth, args.k) - 1);
    }
  };
  wait_for_set_up(args);
  if (args.folding == Folding::kNone) return;
  prefetch(work.first);
  cudaGridDependencySynchronize();

  const int lane_group = lane_index() / 8;
  const int page_steps = kPageGroups >> args.log2_step_groups;
  const int row_shift = (args.zero_point.present() ? args.zero_point : args.group_scale).row_shift;
  Cursor<kPages> at;
  for (int tile = work.first; tile < args.tiles; tile += work.stride) {
    const int lane_row = first_row(tile) + lane_index() % 8 * 2;
    LaneRows rows;
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      rows[i] = min(lane_row + i / 2 * 16 + i % 2, args.n - 1) >> row_shift;
    }
    for (int step = work.steps.begin; step < work.steps.end; step += page_steps, at.advance()) {
      LaneEntries entries;
      const int k = step * kDepth + lane_group * (kDepth >> args.log2_step_groups);
      const bool folded = make_entries<Shape>(entries, args, rows, k);
      mbarrier_wait(&pages.empty[at.stage], at.phase ^ 1);
#pragma unroll
      for (int warp = 0; warp < kGroupWarps; ++warp) {
        const Entry* const two = &entries[2 * warp];
        pages.entries[at.stage][warp][lane_group][lane_index() % 8] = {two[0].x, two[0].y, two[1].x,
                                                                       two[1].y};
      }
      if (lane_index() == 0) pages.folded[at.stage] = folded ? 1 : 0;
      ptx::mbarrier_arrive(&pages.full[at.stage]);
    }
    if (tile + work.stride < args.tiles) prefetch(tile + work.stride);
  }
}

}  // namespace torch_ck::gpu::hopper::mixed
