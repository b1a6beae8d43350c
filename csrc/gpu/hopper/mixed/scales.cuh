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
  uint8_t log2_step_entries;  // of each row
  bool in_runs;               // what a lane takes of a row is one aligned vector
  int table_steps;
  int n;
  int k;
  Window window;
  float gain;                 // 2^(window.shrinkage + window.gain)
  uint32_t entry_offsets[8];  // in bytes, from a step's first entry to that of each wgmma
  uint32_t step_bytes;        // from one step's entries to the next one's
  ExpertValues scale;
  ExpertValues zero_point;
};

inline constexpr int kRowPairs = kWgmmaRows / 2;  // a math thread has one
inline constexpr int kTableEntries = 8;
inline constexpr int kPackedEntries = 4;

// Some entries along K for each of a math warp group's 64 rows. A factor is the 16-bit number that
// weights are multiplied by. Unless packed, an entry is one group, and each of its words has a half
// for either row of a pair:
//
//   kFolded    x: the factor; y: in bfloat16, its product with minus the zero point
//   kDithered  x: the factor; y: in bfloat16, the rest of the scale
//   kRescaled  x: the factor; y: bits 8 to 23 of the scale's mantissa as a float
//   kPacked    x and y: four groups' factors for the first row; z and w: for the second
//
// If any scale is outside the window, x and y are the two rows' scales as floats instead, and
// packed entries have the scales' codes.
template <bool kHasOffsets>
struct Table {
  union {
    uint2 entries[kTableEntries][kRowPairs];
    uint4 packed[kPackedEntries][kRowPairs];
  };
  uint32_t offsets[kHasOffsets ? kTableEntries : 1][kRowPairs];  // of INT4's zero points
};

inline constexpr int kTables = 2;

template <bool kHasOffsets>
struct Tables {
  Table<kHasOffsets> ring[kTables];
  uint64_t full[kTables];
  uint64_t empty[kTables];
  int in_window[kTables];

  __device__ void set_up() {
    for (int table = 0; table < kTables; ++table) {
      ptx::mbarrier_init(&full[table], kWarpSize);
      ptx::mbarrier_init(&empty[table], kGroupThreads);
    }
  }
};

// The part of B's scales that a table is for. Groups past the end of K repeat the last ones.
struct Patch {
  int expert;
  int n;
  int k;

  [[nodiscard]] __device__ uint32_t index(const ExpertValues& values, int row, int at_k) const {
    return expert * values.expert_stride + index_in(values, row, at_k);
  }
};

// The next two functions fill a table once `wait` returns, and say whether it is within the window.

// A lane takes one entry of two rows for each math warp.
template <Format kMath, bool kHasOffsets, typename Wait>
__device__ bool fill_packed(Table<kHasOffsets>& table, const Groups& groups, Patch patch,
                            Wait wait) {
  constexpr int kRows = 2 * kGroupWarps;
  const ExpertValues& scale = groups.scale;
  const int group = 1 << scale.k_shift;
  const int k = patch.k + lane_index() / 8 * 4 * group;
  const auto address = [&](int i, int at_k) {
    const int row = min(patch.n + i / 2 * 16 + lane_index() % 8 * 2 + i % 2, groups.n - 1);
    return static_cast<const uint8_t*>(scale.data) + patch.index(scale, row, at_k);
  };
  uint32_t bytes[kRows];
  if (groups.in_runs) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      bytes[i] = *reinterpret_cast<const uint32_t*>(address(i, min(k, groups.k - 1) & -4 * group));
    }
  } else {
    const int last = (groups.k - 1) & -2 * group;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      bytes[i] = *reinterpret_cast<const uint16_t*>(address(i, min(k, last))) |
                 *reinterpret_cast<const uint16_t*>(address(i, min(k + 2 * group, last))) << 16;
    }
  }

  uint32_t halves[2 * kRows];
  bool fits = true;
  if (scale.format == Format::kE4M3) {
    const Pair<kMath> gain = both<kMath>(pack_pair(kMath, groups.gain, 0), 0);
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      halves[i] = multiply_pair<kMath>(convert_e4m3<kMath>(bytes[i / 2] >> i % 2 * 16), gain);
    }
  } else {
    uint32_t least = ~0U;
    uint32_t most = 0;
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      halves[i] = prmt(bytes[i / 2], 0, i % 2 == 0 ? 0x4140 : 0x4342);
      least = __vminu2(least, halves[i]);
      most = __vmaxu2(most, halves[i]);
    }
    const Window& window = groups.window;
    const int lowest = static_cast<int>(min(least & 0xFFFF, least >> 16)) - 127;
    const int highest = static_cast<int>(max(most & 0xFFFF, most >> 16)) - 127;
    fits = __all_sync(kAllLanes, lowest >= window.lowest && highest < window.highest) != 0;
    const int rebias = window.shrinkage + window.gain + exponent_bias(kMath) - 127;
    const uint32_t factor = fits ? 1 << mantissa_bits(kMath) : 1;
    const uint32_t term = fits ? rebias * kBothHalves * factor : 0;
#pragma unroll
    for (uint32_t& two : halves) two = two * factor + term;
  }
  wait();
#pragma unroll
  for (int warp = 0; warp < kGroupWarps; ++warp) {
    const uint32_t* const four = &halves[4 * warp];
    table.packed[lane_index() / 8][warp * 8 + lane_index() % 8] = {four[0], four[1], four[2],
                                                                   four[3]};
  }
  return fits;
}

// The codes of a lane's two rows for each entry, in the top bits of a word.
template <typename Code>
__device__ void read_codes(uint32_t (&codes)[2 * kTableEntries], const ExpertValues& values,
                           const Groups& groups, Patch patch) {
  constexpr int kBits = 8 * sizeof(Code);
  struct alignas(lesser<int>(16, kTableEntries * sizeof(Code))) Run {
    uint32_t words[kTableEntries * kBits / 32];
  };
  const auto* const first = static_cast<const Code*>(values.data);
  const int entry_k = 128 >> groups.log2_step_entries;
  const auto row_of = [&](int row) { return min(patch.n + 2 * lane_index() + row, groups.n - 1); };
  if (groups.in_runs) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto* const at =
          reinterpret_cast<const Run*>(first + patch.index(values, row_of(row), patch.k));
      const Run run = *at;
      if (patch.k + kTableEntries * entry_k < groups.k) prefetch_l1(at + 1);
#pragma unroll
      for (int i = 0; i < kTableEntries; ++i) {
        codes[2 * i + row] = run.words[i * kBits / 32] >> i * kBits % 32 << (32 - kBits);
      }
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 2 * kTableEntries; ++i) {
    const int k = min(patch.k + i / 2 * entry_k, groups.k - 1);
    codes[i] = uint32_t{first[patch.index(values, row_of(i % 2), k)]} << (32 - kBits);
  }
}

// The same answer for the whole warp.
__device__ inline bool are_in_window(const float (&scales)[2 * kTableEntries],
                                     const uint32_t (&tops)[kTableEntries], const Window& window) {
  const auto lowest = __float_as_uint(detail::power_of_two(window.lowest));
  const auto highest = __float_as_uint(detail::power_of_two(window.highest));
  uint32_t most = 0;
  uint32_t least = lowest >> 16 | lowest;
#pragma unroll
  for (const uint32_t two : tops) {
    most = max_abs_bf16x2(most, two);
    least = min_abs_bf16x2(least, two);
  }
  bool fits = max(most << 17, most << 1) < highest << 1;
  if (__builtin_expect((least & 0x7FFF7FFF) != (lowest >> 16 | lowest), 0)) {
    // Zeros fit too. Twice the size, less one, takes them out.
#pragma unroll
    for (const float scale : scales) fits &= 2 * __float_as_uint(scale) - 1 >= 2 * lowest - 1;
  }
  return __all_sync(kAllLanes, fits) != 0;
}

// A lane takes all entries of one pair of rows.
template <Format kMath, bool kHasOffsets, typename Wait>
__device__ bool fill_entries(Table<kHasOffsets>& table, const Groups& groups, Patch patch,
                             Wait wait) {
  uint32_t codes[2 * kTableEntries];
  uint32_t zero_bytes[kTableEntries / 2];
#pragma unroll
  for (uint32_t& four : zero_bytes) four = kInt4DefaultZero * 0x01010101;
  if (kHasOffsets && groups.zero_point.present()) {
    read_codes<uint8_t>(codes, groups.zero_point, groups, patch);
#pragma unroll
    for (int i = 0; i < kTableEntries / 2; ++i) {
      const uint32_t* const four = &codes[4 * i];
      zero_bytes[i] = prmt(prmt(four[0], four[1], 0x73), prmt(four[2], four[3], 0x73), 0x5410);
    }
  }
  const auto zero_points = [&](int i) {
    return prmt(zero_bytes[i / 2], 0, i % 2 == 0 ? 0x4140 : 0x4342);
  };
  float scales[2 * kTableEntries];
  load_scales(scales, groups.scale, [&](auto code, auto& into) {
    read_codes<decltype(code)>(into, groups.scale, groups, patch);
  });

  uint32_t tops[kTableEntries];  // the two rows' scales, cut to bfloat16
#pragma unroll
  for (int i = 0; i < kTableEntries; ++i) {
    tops[i] = prmt(__float_as_uint(scales[2 * i]), __float_as_uint(scales[2 * i + 1]), 0x7632);
  }
  const bool fits = are_in_window(scales, tops, groups.window);

  wait();
  const auto fill = [&](auto entry_of) {
#pragma unroll
    for (int i = 0; i < kTableEntries; ++i) {
      table.entries[i][lane_index()] = entry_of(i, scales[2 * i], scales[2 * i + 1]);
    }
  };
  const auto factors = [&](float first, float second) {
    return pack_pair(kMath, first * groups.gain, second * groups.gain);
  };
  const auto masked = [](float value, uint32_t mask) {
    return __uint_as_float(__float_as_uint(value) & mask);
  };
  constexpr bool kTakesTops = kMath == Format::kBFloat16;
  const Pair<kMath> gain = both<kMath>(__float_as_uint(groups.gain), 1);  // if kTakesTops
  if (!fits) {
    fill([](int, float first, float second) { return bit_cast<uint2>(float2{first, second}); });
  } else if (kHasOffsets && groups.scaling == Scaling::kRescaled) {
    fill([&](int, float first, float second) {
      return uint2{factors(masked(first, 0xFF800000), masked(second, 0xFF800000)),
                   prmt(__float_as_uint(first), __float_as_uint(second), 0x6521) | 0x80008000};
    });
  } else if (kTakesTops && groups.scaling == Scaling::kDithered &&
             (groups.scale.format == Format::kFloat32 || groups.scale.format == Format::kFloat16)) {
    fill([&](int i, float first, float second) {
      const uint32_t rests =
          pack_pair(kMath, first - masked(first, 0xFFFF0000), second - masked(second, 0xFFFF0000));
      return uint2{multiply_pair<kMath>(tops[i], gain), multiply_pair<kMath>(rests, gain)};
    });
  } else {
    const bool has_products = kHasOffsets && scales_bare_nibbles(kMath, groups.scaling);
    fill([&](int i, float first, float second) {
      const uint32_t two =
          kTakesTops ? multiply_pair<kMath>(tops[i], gain) : factors(first, second);
      return uint2{two, has_products
                            ? multiply_pair<kMath>(zero_points(i), -bit_cast<Pair<kMath>>(two))
                            : 0};
    });
  }
  if constexpr (kHasOffsets) {
#pragma unroll
    for (int i = 0; i < kTableEntries; ++i) {
      table.offsets[i][lane_index()] = offsets_for<kMath>(zero_points(i));
    }
  }
  return fits;
}

__device__ inline const uint8_t* address_of(const ExpertValues& values, int expert, int row,
                                            int k) {
  const uint64_t index = expert * values.expert_stride + index_in(values, row, k);
  // bits_of() would branch.
  const bool has_16_bits = values.format == Format::kBFloat16 || values.format == Format::kFloat16;
  const int log2_bytes = values.format == Format::kFloat32 ? 2 : has_16_bits ? 1 : 0;
  return static_cast<const uint8_t*>(values.data) + (index << log2_bytes);
}

inline constexpr int kLineBytes = 128;

// Pulls the part of a row of values between two places along K into L2, if it is contiguous.
__device__ inline void prefetch_row(const ExpertValues& values, int expert, int row, int first_k,
                                    int last_k) {
  if (!values.present() || values.k_stride > 1) return;
  const uint8_t* const last = address_of(values, expert, row, last_k);
#pragma unroll 1
  for (const uint8_t* at = address_of(values, expert, row, first_k); at < last; at += kLineBytes) {
    prefetch_l2(at);
  }
  prefetch_l2(last);
}

// Pulls into L2 what a block needs of one row's scales, or of its zero points.
template <typename Config>
__device__ void prefetch_groups(const Groups& groups, bool of_scales, Origin origin, int row,
                                BlockRange steps) {
  prefetch_row(of_scales ? groups.scale : groups.zero_point, origin.expert,
               min(origin.n + row, groups.n - 1), steps.begin * Config::kStepK,
               min(steps.end * Config::kStepK, groups.k) - 1);
}

// The math warps do that for a dense call's first tile, as they have nothing else to do yet.
template <typename Config>
__device__ void prefetch_first_groups(const Schedule& schedule, const Groups& groups, int thread) {
  if (Config::is_grouped(schedule)) return;
  const Work work(schedule);
  Origin origin;
  Scheduler<Config>(schedule).locate(work.first, origin);
  if (thread < Config::kTileN) {
    prefetch_groups<Config>(groups, true, origin, thread, work.steps);
  } else {
    prefetch_groups<Config>(groups, false, origin, thread - Config::kTileN, work.steps);
  }
}

// The work of the warp that serves the math warp group whose rows start at `first_row` of a tile.
// Tables start at whole multiples of their length along K, wherever the block's slice starts.
// Every lane arrives on `started` once the first table's scales are here.
template <typename Config, bool kHasOffsets>
__device__ void fill_tables(const Schedule& schedule, const Groups& groups,
                            Tables<kHasOffsets>& tables, uint64_t* started, int first_row) {
  constexpr Format kMath = Config::kMath;
  const Work work(schedule);
  Scheduler<Config> scheduler(schedule);
  const int table_steps = groups.table_steps;
  const int first_step = work.steps.begin & -table_steps;
  Cursor<kTables> at;
  Origin origin;
  for (int tile = work.first; scheduler.locate(tile, origin); tile += work.stride) {
    const bool is_first = tile == work.first;
#pragma unroll 1
    for (int i = is_first && !Config::is_grouped(schedule) ? 4 : 0; i < 4; ++i) {
      prefetch_groups<Config>(groups, i < 2, origin, first_row + i % 2 * kWarpSize + lane_index(),
                              work.steps);
    }
    cudaGridDependencySynchronize();
    const auto fill_all = [&](auto fill) {
#pragma unroll 1
      for (int step = first_step; step < work.steps.end; step += table_steps, at.advance()) {
        const Patch patch = {origin.expert, origin.n + first_row, step * Config::kStepK};
        const bool in_window = fill(tables.ring[at.stage], patch, [&] {
          if (is_first && step == first_step) ptx::mbarrier_arrive(started);
          mbarrier_wait(&tables.empty[at.stage], at.phase ^ 1);
        });
        if (lane_index() == 0) tables.in_window[at.stage] = in_window ? 1 : 0;
        ptx::mbarrier_arrive(&tables.full[at.stage]);
      }
    };
    const auto fill_all_entries = [&](bool in_runs, Format format) {
      Groups known = groups;
      known.in_runs = in_runs;
      known.scale.format = format;
      if (in_runs) __builtin_assume(known.scale.present());
      fill_all([&](auto& table, Patch patch, auto wait) {
        return fill_entries<kMath>(table, known, patch, wait);
      });
    };
    // Short groups take a table for every step or two, which leaves this warp no time for branches.
    // So their usual kinds of scales each have a copy of the loop.
    const Format format = groups.scale.format;
    if (groups.scaling == Scaling::kPacked) {
      fill_all([&](auto& table, Patch patch, auto wait) {
        return fill_packed<kMath>(table, groups, patch, wait);
      });
    } else if (groups.in_runs && format == kMath) {
      fill_all_entries(true, kMath);
    } else if (groups.in_runs && format == Format::kFloat32) {
      fill_all_entries(true, Format::kFloat32);
    } else if (kHasOffsets && groups.in_runs && format == Format::kE4M3) {
      fill_all_entries(true, Format::kE4M3);
    } else {
      fill_all_entries(groups.in_runs, format);
    }
  }
}

}  // namespace torch_ck::gpu::hopper::mixed
