// out = A x B^T for up to 16 rows of A, in any pairing of formats and with groups of any size.
//
// Tile    8 or 16 along M, by all of K, by as many strips of 16 rows of B as make one block for
//         each SM. So K needs no split between blocks. The product is transposed: a strip is the
//         16 rows of mma.sync.
// Warps   Teams of warps take up to three strips each. A team's warps take the steps of 64 along K
//         in turn, and meet only at the end, to add up their sums. Every warp loads for itself, and
//         widens both operands exactly, in registers.
// Memory  For each warp, two stages of codes and one step's scales (step.cuh), and later its sums.
//         For the block, the epilogue's terms.
//
// Every 16 or 32 of K are summed from zero, and then scaled in fp32, whatever the scales' groups.
#pragma once

#include <cstdint>

#include "gpu/hopper/skinny/step.cuh"

namespace torch_ck::gpu::hopper::skinny {

template <Format a, int b_bits, int tile_m, int group>
struct Config {
  // float16 holds every narrow format, and is quicker to reach.
  static constexpr Math kMath = a == Format::kBFloat16 ? Math::kBFloat16 : Math::kFloat16;
  static constexpr bool kWidensA = a == kNarrow;
  static constexpr int kABits = kWidensA ? 8 : 16;  // at most
  static constexpr int kBBits = b_bits;
  static constexpr int kTileM = tile_m;
  static constexpr int kChain = group / kGroup;  // groups of 16 that share their scales
  static constexpr int kARuns = tile_m / 8;      // of eight rows
};

inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kBRuns = kTeamStrips * kTileRows / 8;
inline constexpr int kSumsPitch = kTileRows + 4;  // spreads a warp's stores over all banks

// Some things, dealt out in runs of which the first `longer` have one more than the rest.
struct Share {
  int length;
  int longer;

  [[nodiscard]] __device__ int first_of(int run) const { return run * length + min(run, longer); }
  [[nodiscard]] __device__ int length_of(int run) const { return length + (run < longer ? 1 : 0); }
};

struct Arguments {
  int m;
  int steps;
  Share strips;  // of B, among the blocks
  Divisor teams;
  Divisor team_warps;
  Source a;
  Source b;
  Format a_format;
  Format b_format;
  GroupSource a_scale;  // scales are used here if they vary along K, and else in the epilogue
  GroupSource b_scale;
  GroupSource b_zero;
  BlockValues a_row_scale;
  Epilogue epilogue;
};

template <typename C>
struct Stage {
  Strip<Side::kB, C::kBBits> b[kTeamStrips];
  alignas(128) Strip<Side::kA, C::kABits> a;
};

template <typename C>
struct WarpStorage {
  union {
    Stage<C> stages[2];
    float sums[kTeamStrips][C::kTileM][kSumsPitch];
  };
  GroupTable<float, C::kARuns> a_scales;
  GroupTable<float, kBRuns> b_scales;
  GroupTable<uint32_t, C::kBBits == 4 ? kBRuns : 1> b_zeros;
};

template <typename C>
struct Storage {
  WarpStorage<C> warps[kWarps];
  ColumnTerms columns[kBlockStrips * kTileRows];
  float a_row_scales[C::kTileM];
};

// The strips and the warps of the calling thread's team.
struct Team {
  __device__ Team(const Arguments& args, int block_strips, int warp) {
    const uint32_t team = args.team_warps.quotient(warp);
    warps = static_cast<int>(args.team_warps.value);
    first_warp = static_cast<int>(team) * warps;
    const int length = static_cast<int>(args.teams.quotient(block_strips));
    const Share share = {length, block_strips - length * static_cast<int>(args.teams.value)};
    first_strip = share.first_of(team);
    strips = team < args.teams.value ? share.length_of(team) : 0;
  }

  int first_warp;
  int warps;
  int first_strip;  // within the block
  int strips;
};

// ---- Loading ----

// A warp's scales and zero points. They pass through registers, one step ahead.
template <typename C>
class Groups {
 public:
  __device__ Groups(const Arguments& args, WarpStorage<C>& own, int first_row, int strips)
      : args_(args), own_(own) {
#pragma unroll
    for (int run = 0; run < C::kARuns; ++run) {
      a_rows_[run] = min(8 * run + lane_index() / 4, args.m - 1);
      own.a_scales.own(run) = kNoScale;
    }
#pragma unroll
    for (int run = 0; run < kBRuns; ++run) {
      b_runs_[run] = min(first_row + 8 * min(run, 2 * strips - 1), args.epilogue.n - 8);
      own.b_scales.own(run) = kNoScale;
    }
  }

  // With a branch between two fetches, the second would wait for the first one's loads.
  __device__ void fetch(int step) {
    if (has_zeros()) {
      b_zeros_.fetch(args_.b_zero, lane_index() / 4, b_runs_, step);
      fetch_scales(step);
    } else if (has_a_scales() || args_.b_scale.is_used) {
      fetch_scales(step);
    }
  }

  __device__ void commit() const {
    if (has_a_scales()) a_scales_.commit(own_.a_scales, args_.a_scale);
    if (args_.b_scale.is_used) b_scales_.commit(own_.b_scales, args_.b_scale);
    if constexpr (C::kBBits == 4) {
      if (has_zeros()) b_zeros_.commit(own_.b_zeros);
    }
  }

 private:
  [[nodiscard]] __device__ bool has_a_scales() const {
    return C::kWidensA && args_.a_scale.is_used;
  }
  [[nodiscard]] __device__ bool has_zeros() const { return C::kBBits == 4 && args_.b_zero.is_used; }

  __device__ void fetch_scales(int step) {
    if (C::kWidensA) a_scales_.fetch(args_.a_scale, 0, a_rows_, step);
    b_scales_.fetch(args_.b_scale, lane_index() / 4, b_runs_, step);
  }

  const Arguments& args_;
  WarpStorage<C>& own_;
  uint32_t a_rows_[C::kARuns];
  uint32_t b_runs_[kBRuns];
  GroupWords<C::kARuns> a_scales_;
  GroupWords<kBRuns> b_scales_;
  GroupWords<kBRuns> b_zeros_;
};

// ---- Multiplying ----

// A lane's elements of a step of A, and the scales of the rows whose results it holds.
template <typename C>
struct Tokens {
  Words<2> fragments[C::kARuns][kStepGroups];
  float scales[C::kARuns][2][kStepGroups];
};

template <typename C>
using Sums = float[C::kARuns][4];

template <typename C>
__device__ __forceinline__ Tokens<C> read_tokens(Format format, const Stage<C>& stage,
                                                 const WarpStorage<C>& own) {
  Tokens<C> tokens;
  const auto for_each = [](int groups, auto use) {
#pragma unroll
    for (int i = 0; i < C::kARuns * groups; ++i) use(i % C::kARuns, i / C::kARuns);
  };
  if constexpr (!C::kWidensA) {
    for_each(kStepGroups,
             [&](int run, int i) { tokens.fragments[run][i] = stage.a.halves(i, run); });
  } else {
    uint32_t bytes[C::kARuns][kStepGroups];
    if (bits_of(format) == 4) {
      const Words<4> table = fp8_codes_of(format);
      for_each(kStepGroups / 2, [&](int run, int pair) {
        const Words<2> two = look_up_nibbles(stage.a.nibbles(pair, run, kGroupsInOrder), table);
        bytes[run][2 * pair] = two[0];
        bytes[run][2 * pair + 1] = two[1];
      });
      format = Format::kE4M3;
    } else {
      for_each(kStepGroups, [&](int run, int i) { bytes[run][i] = stage.a.bytes(i, run); });
    }
    with_computing_widener<C::kMath>(format, [&](auto widen) {
      for_each(kStepGroups,
               [&](int run, int i) { tokens.fragments[run][i] = widen(bytes[run][i]); });
    });
    for_each(2 * kStepGroups, [&](int run, int i) {
      tokens.scales[run][i % 2][i / 2] =
          own.a_scales.values[run][lane_index() % 4 * 2 + i % 2][i / 2];
    });
  }
  if constexpr (C::kBBits == 4) {  // four nibbles widen in the order 0 2 1 3
    for_each(kStepGroups, [&](int run, int i) {
      Words<2>& four = tokens.fragments[run][i];
      four = {prmt(four[0], four[1], 0x5410), prmt(four[0], four[1], 0x7632)};
    });
  }
  return tokens;
}

// Calls `use` with a function that gives the lane's weights in one group of a strip.
template <typename C, typename Use>
__device__ __forceinline__ void with_weights(const Arguments& args, const WarpStorage<C>& own,
                                             Use use) {
  constexpr Math kMath = C::kMath;
  const auto of_nibbles = [&](auto widen) {
    use([&](const auto& codes, int strip, int group, int half) {
      const uint32_t word = codes.nibbles(group / 2, half, kGroupsInTurn);
      const uint32_t& zero = own.b_zeros.values[2 * strip + half][lane_index() / 4][group];
      return widen(word, zero).template part<2>(group % 2);
    });
  };
  if constexpr (C::kBBits == 8) {
    with_computing_widener<kMath>(args.b_format, [&](auto widen) {
      use([&](const auto& codes, int /*strip*/, int group, int half) {
        return widen(codes.bytes(group, half));
      });
    });
  } else if (args.b_format == Format::kFp4) {
    of_nibbles([](uint32_t word, const uint32_t&) { return widen_fp4<kMath>(word); });
  } else if (!args.b_zero.is_used) {
    of_nibbles(
        [](uint32_t word, const uint32_t&) { return widen_int4<kMath>(word, kInt4DefaultZero); });
  } else {
    of_nibbles([](uint32_t word, const uint32_t& zero) { return widen_int4<kMath>(word, zero); });
  }
}

template <typename C, typename Weights>
__device__ __forceinline__ void multiply_strip(Sums<C>& sums, const Stage<C>& stage,
                                               const WarpStorage<C>& own, int strip,
                                               const Tokens<C>& tokens, Weights weights_of) {
#pragma unroll
  for (int first = 0; first < kStepGroups; first += C::kChain) {
    Sums<C> products = {};
#pragma unroll
    for (int group = first; group < first + C::kChain; ++group) {
      const Words<2> weights[] = {weights_of(stage.b[strip], strip, group, 0),
                                  weights_of(stage.b[strip], strip, group, 1)};
#pragma unroll
      for (int run = 0; run < C::kARuns; ++run) {
        Atom<C::kMath>::multiply(weights, tokens.fragments[run][group], products[run]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * C::kARuns; ++i) {
      float scale = own.b_scales.values[2 * strip + i / 2 % 2][lane_index() / 4][first];
      if constexpr (C::kWidensA) scale *= tokens.scales[i / 4][i % 2][first];
      sums[i / 4][i % 4] = fmaf(products[i / 4][i % 4], scale, sums[i / 4][i % 4]);
    }
  }
}

// ---- The epilogue ----

template <typename C>
__device__ void load_block_terms(const Arguments& args, Storage<C>& storage, int first_row,
                                 int rows) {
  const auto row = static_cast<int>(threadIdx.x);
  if (row >= rows) return;
  ColumnTerms terms[1];
  float scale[1];
  load_terms(terms, args.epilogue, 0, true,
             [&](int) { return min(first_row + row, args.epilogue.n - 1); });
  gather(scale, args.a_row_scale, kNoScale,
         [&](int) { return index_in(args.a_row_scale, min(row, args.m - 1)); });
  storage.columns[row] = terms[0];
  if (row < C::kTileM) storage.a_row_scales[row] = scale[0];
}

// Adds up the team's warps in their order, and stores the results.
template <typename C>
__device__ void reduce_and_store(const Arguments& args, const Storage<C>& storage, const Team& team,
                                 int first_row) {
  constexpr float kUnit = C::kBBits == 4 ? kNibbleDivisor<C::kMath> : 1;
  const Epilogue& epilogue = args.epilogue;
  const int thread = static_cast<int>(threadIdx.x) - team.first_warp * kWarpSize;
  const int strip = thread % kWarpSize / 8;
  const int within = thread % 8 * 2;
  const int row = (team.first_strip + strip) * kTileRows + within;
  if (strip >= team.strips) return;
  // A warp takes a row of A, and a lane two columns.
#pragma unroll 1
  for (int m = thread / kWarpSize; m < args.m; m += team.warps) {
    float2 sum = {};
#pragma unroll 4
    for (int warp = 0; warp < team.warps; ++warp) {
      const auto part = reinterpret_cast<const float2&>(
          storage.warps[team.first_warp + warp].sums[strip][m][within]);
      sum = {sum.x + part.x, sum.y + part.y};
    }
    const float a_scale = storage.a_row_scales[m];
    const float4 results = {finish(sum.x * kUnit, storage.columns[row], a_scale),
                            finish(sum.y * kUnit, storage.columns[row + 1], a_scale)};
    with_format(epilogue.out.format, [&](auto format) {
      store_2x2<decltype(format)::value>(epilogue, {m, 1}, m + 1, {first_row + row, 1}, results);
    });
  }
}

// ---- The kernel ----

template <typename C>
__global__ void __launch_bounds__(kThreads, 1)
    skinny_kernel(const __grid_constant__ Arguments args) {
  auto& storage = shared_storage<Storage<C>>();
  const int warp = warp_index();
  WarpStorage<C>& own = storage.warps[warp];
  const int first_strip = args.strips.first_of(blockIdx.x);
  const int first_row = first_strip * kTileRows;
  const int block_strips = args.strips.length_of(blockIdx.x);
  const Team team(args, block_strips, warp);
  const int team_strip = first_strip + team.first_strip;
  const int steps = team.strips > 0 ? args.steps : 0;
  int step = warp - team.first_warp;

  // The kernel before this one may still be writing B. A prefetch is safe because it stops at L2,
  // where those writes land too.
  Copier<Side::kB, C::kBBits> b(args.b, team_strip, team.strips, step);
  if (step < steps) b.prefetch();
  Copier<Side::kA, C::kABits> a(args.a, 0, 1, step);
  Groups<C> groups(args, own, team_strip * kTileRows, team.strips);
  const auto copy_codes = [&](Stage<C>& stage, int at_step) {
    if (at_step < steps) {
      b.copy(stage.b);
      a.copy(&stage.a);
    }
    cp_async_commit_group();
  };

  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  if (step < steps) groups.fetch(step);
  copy_codes(own.stages[0], step);
  copy_codes(own.stages[1], step + team.warps);
  load_block_terms(args, storage, first_row, block_strips * kTileRows);

  Sums<C> sums[kTeamStrips] = {};
#pragma unroll 1
  for (int parity = 0; step < steps; step += team.warps, parity ^= 1) {
    groups.commit();
    if (step + team.warps < steps) groups.fetch(step + team.warps);
    cp_async_wait_group<1>();
    __syncwarp();

    Stage<C>& stage = own.stages[parity];
    const Tokens<C> tokens = read_tokens(args.a_format, stage, own);
    with_weights(args, own, [&](auto weights_of) {
#pragma unroll
      for (int strip = 0; strip < kTeamStrips; ++strip) {
        if (strip > 0 && strip >= team.strips) break;
        multiply_strip(sums[strip], stage, own, strip, tokens, weights_of);
      }
    });
    __syncwarp();
    copy_codes(stage, step + 2 * team.warps);
  }

#pragma unroll
  for (int strip = 0; strip < kTeamStrips; ++strip) {
#pragma unroll
    for (int i = 0; i < 4 * C::kARuns; ++i) {
      const int m = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      own.sums[strip][m][i / 2 % 2 * 8 + lane_index() / 4] = sums[strip][i / 4][i % 4];
    }
  }
  __syncthreads();
  reduce_and_store(args, storage, team, first_row);
}

}  // namespace torch_ck::gpu::hopper::skinny
