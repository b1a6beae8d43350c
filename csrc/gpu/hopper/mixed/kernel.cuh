// out = A x B^T for 16-bit A against 8- or 4-bit B with group scales, and for INT8 x INT8. Dense
// and for experts.
//
// Tile    16 to 256 along M by 128 along N. The product is transposed, because only wgmma's left
//         operand may come from registers: B is converted there, and A stays in shared memory.
// Warps   Of the loading warp group, warp 0 drives TMA, warp 1 fetches the epilogue's terms, and
//         warps 2 and 3 the group scales (scales.cuh). Two math warp groups take 64 rows of B each.
//         One converts a step of B (convert.cuh) while the other's wgmmas run.
// Memory  A ring of stages of A and B; a ring of scale tables for each math warp group; one tile's
//         terms; and boxes of results, or an inbox for split-K. Up to M = 64, half of an SM.
//
// A step along K is two K blocks of A, so eight wgmmas. They add straight into the tile's sums.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/hopper/launch.cuh"
#include "gpu/hopper/mixed/plan.h"
#include "gpu/hopper/mixed/scales.cuh"

namespace torch_ck::gpu::hopper::mixed {

inline constexpr int kMathGroups = kTileN / kWgmmaRows;
inline constexpr int kThreads = (kMathGroups + 1) * kGroupThreads;
inline constexpr int kStepBlocks = 2;
inline constexpr int kStepWgmmas = kStepBlocks * kBlockWgmmas;

inline constexpr int kBoxM = 64;
inline constexpr int kBoxBytes = kBoxM * kBoxRowBytes;
inline constexpr int kGroupBoxes = 2;

// Named barriers, one of each for each math warp group. Barrier 0 ends the set-up.
inline constexpr int kBoxBarrier = 1;
inline constexpr int kTurnBarrier = kBoxBarrier + kMathGroups;

template <Format math, int b_bits, int tile_m>
struct Config {
  static constexpr Format kMath = math;
  static constexpr int kBBits = b_bits;
  static constexpr int kTileM = tile_m;
  static constexpr int kTileN = mixed::kTileN;
  static constexpr int kMathWarps = kMathGroups * kGroupWarps;
  static constexpr int kBlocksPerSm = blocks_per_sm(tile_m);
  static constexpr int kStepK = step_k(math);
  static constexpr bool kConverts = math != Format::kInt8;
  static constexpr bool kBandsRunDownN = true;  // B is the smaller operand
  __device__ static bool is_grouped(const Schedule& schedule) { return schedule.experts > 0; }
  using Sums = std::conditional_t<kConverts, float, int>[tile_m / 2];

  // A stage is one K block or two. Wide rows of B suit memory, and small stages leave more of them
  // in flight.
  static constexpr int kBlockRowBytes = kBlockBytes * b_bits / bits_of(math);
  static constexpr int kStageBlocks =
      tile_m <= 64 && tile_m * kBlockBytes + kTileN * kBlockRowBytes <= 12 * 1024 ? 2 : 1;
  static constexpr int kRowBytes = kStageBlocks * kBlockRowBytes;
  static constexpr int kStageWgmmas = kStageBlocks * kBlockWgmmas;
  static constexpr int kStepStages = kStepBlocks / kStageBlocks;
};

// Where a chunk of B lies in its stage. The map is linear over XOR.
CK_HOST_DEVICE constexpr uint32_t chunk_offset(bool preshuffled, uint32_t row_bytes, uint32_t row,
                                               uint32_t chunk) {
  if (preshuffled) {
    return row / kTileRows * kTileRows * row_bytes +
           (chunk * kTileRows + row % kTileRows) * kChunkBytes;
  }
  const uint32_t swizzle = row * row_bytes / 128 % (row_bytes / kChunkBytes);
  return row * row_bytes + (chunk ^ swizzle) * kChunkBytes;
}

struct Arguments {
  bool preshuffled;
  bool store_pairs;  // two adjacent results are an aligned word
  bool takes_turns;
  Format b_format;  // as kLoops names it
  int loop;
  Schedule schedule;
  uint32_t chunk_offsets[2][8];  // of a stage's first two rows
  Groups groups;
  Fp8Decoder decoder;
  float sum_unit;  // what 1 in an accumulator stands for
  BlockValues a_scale;
  Epilogue epilogue;
  TensorMaps maps;
};

// ---- Shared memory ----

template <int kTileM>
struct alignas(16) TileTerms {
  ColumnTerms columns[kTileN];
  float a_scales[kTileM];
  Origin origin;
  uint64_t full;
  uint64_t empty;
};

template <typename C>
struct Storage {
  static constexpr bool kHasBoxes = C::kBlocksPerSm == 1;
  // An inbox of its own saves split-K a cluster barrier.
  static constexpr bool kOwnsInbox = C::kTileM <= 32;
  static constexpr int kInboxBytes = inbox_bytes(C::kMathWarps, C::kTileM / 8);
  static constexpr int kEpilogueBytes =
      kHasBoxes ? kMathGroups * kGroupBoxes * kBoxBytes : (kOwnsInbox ? kInboxBytes : 16);
  static constexpr int kABytes = C::kStageBlocks * C::kTileM * kBlockBytes;
  static constexpr int kBBytes = kTileN * C::kRowBytes;
  using Tables = std::conditional_t<C::kConverts, ScaleTables, uint64_t>;
  static constexpr int kStages = (shared_bytes_for(C::kBlocksPerSm) - kEpilogueBytes - 48 -
                                  kMathGroups * sizeof(Tables) - sizeof(TileTerms<C::kTileM>)) /
                                 (kABytes + kBBytes + 16);
  static_assert(kStages >= 3 && kInboxBytes <= kStages * (kABytes + kBBytes));

  uint8_t b[kStages][kBBytes];
  uint8_t a[kStages][kABytes];
  uint8_t epilogue[kEpilogueBytes];
  Tables tables[kMathGroups];
  TileTerms<C::kTileM> terms;
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t inbox_full;

  __device__ void set_up() {
    constexpr int kMathThreads = C::kMathWarps * kWarpSize;
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(&full[stage], 1);
      ptx::mbarrier_init(&empty[stage], kMathThreads);
    }
    ptx::mbarrier_init(&inbox_full, kMathThreads);
    ptx::mbarrier_init(&terms.full, kWarpSize);
    ptx::mbarrier_init(&terms.empty, kMathThreads);
    if constexpr (C::kConverts) {
#pragma unroll
      for (ScaleTables& own : tables) own.set_up();
    }
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
};

// Every warp calls this once, before it touches a barrier.
__device__ inline void wait_for_set_up(const Schedule& schedule) {
  __syncwarp();
  bar_sync(0, kThreads);
  if (schedule.slices.value > 1) {
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }
}

// ---- The loading warps ----

// One thread's loads for one tile. `depth` counts stages along K.
template <typename C>
__device__ void load_tile(const Arguments& args, Storage<C>& storage, const Work& work,
                          Cursor<Storage<C>::kStages> at, Origin origin, uint64_t policy,
                          bool is_first, bool starts_next) {
  using Ring = Storage<C>;
  constexpr int kOpeningStages =
      lesser(Ring::kStages - 1, ceil_div(48 * 1024, Ring::kABytes + Ring::kBBytes));
  const Schedule& schedule = args.schedule;
  const int begin = work.steps.begin * C::kStepStages;
  const int end = work.steps.end * C::kStepStages;
  const int row = origin.n + origin.expert * schedule.rows_between_experts;
  const auto box_of_b = [&](int depth) {
    return args.preshuffled ? int3{0, depth * (C::kRowBytes / kChunkBytes), row / kTileRows}
                            : int3{depth * C::kRowBytes, row, 0};
  };
  if (is_first && !C::is_grouped(schedule)) {
    // Keeps memory busy while the kernel before this one finishes. That kernel may still be writing
    // B: a prefetch is safe because it stops at L2, where those writes land too.
    const int prefetch_end = min(end, begin + schedule.prefetch_steps * C::kStepStages);
#pragma unroll 1
    for (int depth = begin; depth < prefetch_end; ++depth) {
      cp_async_bulk_prefetch_tensor(args.maps.b, box_of_b(depth));
    }
  }
  const bool is_short = origin.m_end - origin.m <= schedule.short_m;
  const CUtensorMap& a_map = is_short ? args.maps.short_a : args.maps.a;
  const int a_rows = is_short ? schedule.short_m : C::kTileM;
  const int lead = starts_next ? max(begin, end - 1 - kLeadSteps * C::kStepStages) : -1;
  cudaGridDependencySynchronize();
#pragma unroll 1
  for (int depth = begin; depth < end; ++depth, at.advance()) {
    // The first stage, and the scales above all, must not queue behind a whole ring of loads.
    if (is_first && depth == begin + kOpeningStages) mbarrier_wait(storage.full, 0);
    mbarrier_wait(&storage.empty[at.stage], at.phase ^ 1);
    uint64_t* const barrier = &storage.full[at.stage];
    mbarrier_arrive_expect_tx(barrier, C::kStageBlocks * a_rows * kBlockBytes + Ring::kBBytes);
    cp_async_bulk_tensor(storage.b[at.stage], args.maps.b, box_of_b(depth), barrier, policy);
#pragma unroll
    for (int block = 0; block < C::kStageBlocks; ++block) {
      const int byte = (depth * C::kStageBlocks + block) * kBlockBytes;
      cp_async_bulk_tensor(storage.a[at.stage] + block * C::kTileM * kBlockBytes, a_map,
                           {byte, origin.m, 0}, barrier, kEvictNormal);
    }
    if (depth == lead) cudaTriggerProgrammaticLaunchCompletion();
  }
}

template <typename C>
__device__ void load_operands(const Arguments& args, Storage<C>& storage) {
  const Schedule& schedule = args.schedule;
  const Work work(schedule);
  Scheduler<C> scheduler(schedule);
  Origin origin;
  bool more = scheduler.locate(work.first, origin);
  wait_for_set_up(schedule);
  Cursor<Storage<C>::kStages> at;
  for (int tile = work.first; more; more = scheduler.locate(tile += work.stride, origin)) {
    const bool starts_next = !C::is_grouped(schedule) && tile + work.stride >= schedule.tiles;
    if (elect_sync()) {
      load_tile(args, storage, work, at, origin, scheduler.policy_for_b(), tile == work.first,
                starts_next);
    }
    at = at.after((work.steps.end - work.steps.begin) * C::kStepStages);
  }
  if (C::is_grouped(schedule)) cudaTriggerProgrammaticLaunchCompletion();
}

template <typename C>
__device__ void load_tile_terms(const Arguments& args, TileTerms<C::kTileM>& terms) {
  const Epilogue& epilogue = args.epilogue;
  const Work work(args.schedule);
  Scheduler<C> scheduler(args.schedule);
  Origin origin;
  uint32_t phase = 0;
  for (int tile = work.first; scheduler.locate(tile, origin); tile += work.stride, phase ^= 1) {
    const int last_n = epilogue.n - 1;
    prefetch_row(epilogue.scale, origin.expert, min(origin.n + lane_index() * 4, last_n), 0, 0);
    prefetch_row(epilogue.bias, origin.expert, min(origin.n + lane_index() * 4, last_n), 0, 0);
    cudaGridDependencySynchronize();
    ColumnTerms columns[kTileN / kWarpSize];
    load_terms(columns, epilogue, origin.expert, work.slice == 0,
               [&](int i) { return min(origin.n + i * kWarpSize + lane_index(), last_n); });
    float a_scales[ceil_div(C::kTileM, kWarpSize)];
    gather(a_scales, args.a_scale, kNoScale, [&](int i) {
      return index_in(args.a_scale, min(origin.m + i * kWarpSize + lane_index(), origin.m_end - 1));
    });
    mbarrier_wait(&terms.empty, phase ^ 1);
#pragma unroll
    for (int i = 0; i < kTileN; i += kWarpSize) {
      terms.columns[i + lane_index()] = columns[i / kWarpSize];
    }
#pragma unroll
    for (int i = 0; i < C::kTileM; i += kWarpSize) {
      if (lane_index() < C::kTileM) terms.a_scales[i + lane_index()] = a_scales[i / kWarpSize];
    }
    if (lane_index() == 0) terms.origin = origin;
    ptx::mbarrier_arrive(&terms.full);
  }
}

// ---- The main loops ----

// wgmma's rows g and g + 8 are the warp's rows 2g and 2g + 1 of B, so that a thread's results lie
// side by side. For INT8 x INT8 the upper half of a warp has them the other way round, which
// spreads the rows of each ldmatrix over all banks.
CK_HOST_DEVICE constexpr bool has_rows_swapped(uint32_t pair) { return pair % 8 >= 4; }

// The warp groups issue their steps strictly in turn, so that one converts while the other
// multiplies. Where a step waits for its own wgmmas to rescale, they had better interleave.
CK_HOST_DEVICE constexpr bool takes_turns(Scaling scaling, int group) {
  return scaling != Scaling::kRescaled || group == 128;
}

// A math warp's place in the ring of stages, and in the order of turns.
template <typename C>
struct Reader {
  __device__ Reader(const Arguments& args, Storage<C>& storage, int warp)
      : args(args),
        storage(storage),
        first_a(swizzled_rows().placed_at(shared_address(storage.a))),
        group(warp / kGroupWarps) {
    if (group == 1 && args.takes_turns) end_turn();
    int row = lane_index() / 4 * 2;
    int chunk = 0;
    if constexpr (!C::kConverts) {
      const int pair = lane_index() % 8;
      row = 2 * pair + (lane_index() / 8 % 2 ^ (has_rows_swapped(pair) ? 1 : 0));
      chunk = lane_index() / 16;
    }
    own_chunk = pinned(chunk_offset(args.preshuffled, C::kRowBytes, warp * 16 + row, chunk));
  }

  __device__ void begin_turn() const { bar_sync(kTurnBarrier + group, 2 * kGroupThreads); }
  __device__ void end_turn() const { bar_arrive(kTurnBarrier + 1 - group, 2 * kGroupThreads); }

  __device__ void wait_until_full() const { mbarrier_wait(&storage.full[at.stage], at.phase); }
  [[nodiscard]] __device__ bool is_full() const {
    return ptx::mbarrier_test_wait_parity(&storage.full[at.stage], at.phase);
  }
  // Every lane arrives, for its own reads of B.
  __device__ void release(int stage) const { ptx::mbarrier_arrive(&storage.empty[stage]); }

  // A chunk of the thread's first or second row of B, in the current stage.
  [[nodiscard]] __device__ uint32_t b_address(int row, int chunk) const {
    const uint32_t own = own_chunk + at.stage * sizeof(storage.b[0]);
    return shared_address(storage.b) + (own ^ args.chunk_offsets[row][chunk]);
  }

  // B's codes for wgmma `i` of a step and the next one.
  [[nodiscard]] __device__ Codes<C::kBBits> read_codes(int i) const {
    Codes<C::kBBits> codes;
    const int first = i % C::kStageWgmmas / 2 * codes.kChunks;
#pragma unroll
    for (int j = 0; j < 2 * codes.kChunks; ++j) {
      codes.rows[j % 2][j / 2] = ld_shared_v4(b_address(j % 2, first + j / 2));
    }
    return codes;
  }

  // A's descriptor for wgmma `i` of a step, from `first_row` of the tile on.
  [[nodiscard]] __device__ uint64_t a_descriptor(int stage, int i, int first_row = 0) const {
    const int block = stage * C::kStageBlocks + i % C::kStageWgmmas / kBlockWgmmas;
    const int row = block * C::kTileM + first_row;
    return first_a.advanced(row * first_a.row_offset).descriptor(i % kBlockWgmmas);
  }

  const Arguments& args;
  Storage<C>& storage;
  OperandLayout first_a;
  int group;
  uint32_t own_chunk;  // the offset in a stage of this lane's first read
  Cursor<Storage<C>::kStages> at;
};

// Runs the steps of one table of scales, or without scales all of them. `units` is what 1 stands
// for in the sums of each of the thread's two rows of B.
//
// A warp converts a whole step and then multiplies it. Overlapping the two measures slower.
template <Format kB, Scaling kScaling, int kGroup, typename C>
__device__ __forceinline__ void run_steps(Reader<C>& reader, typename C::Sums& sums,
                                          float (&units)[2], uint32_t table, int steps) {
  constexpr Format kMath = C::kMath;
  constexpr bool kPacked = kScaling == Scaling::kPacked;
  constexpr bool kRescales = kScaling == Scaling::kRescaled;
  constexpr bool kTakesTurns = C::kConverts && takes_turns(kScaling, kGroup);
  constexpr int kGroupWgmmas = kGroup / 16;
  constexpr int kEntryWgmmas = kPacked ? 4 * kGroupWgmmas : kGroupWgmmas;  // at least
  const Arguments& args = reader.args;
  const int log2_step_entries =
      kEntryWgmmas == 2 ? args.groups.log2_step_entries : (kEntryWgmmas == 4 ? 1 : 0);
  const uint32_t selector = pinned(lane_selector<kB>());
  uint32_t wgmmas_done = 0;
  bool known_full = false;
  fence_registers(sums);
#pragma unroll 1
  do {
    Fragment fragments[kStepWgmmas];
    int stages[C::kStepStages];
    Entry entries[2] = {};
    float ratios[kStepWgmmas][2];
#pragma unroll
    for (int i = 0; i < kStepWgmmas; i += 2) {
      if (i % C::kStageWgmmas == 0) {
        if (i > 0 || !known_full) reader.wait_until_full();
        stages[i / C::kStageWgmmas] = reader.at.stage;
      }
      if constexpr (C::kConverts) {
        if (kScaling != Scaling::kNone && i % kEntryWgmmas == 0) {
          ScaleTables::read(entries, table, ((wgmmas_done + i) << log2_step_entries) / kStepWgmmas);
        }
        const auto codes = reader.read_codes(i);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const Entry entry = entries[row];
#pragma unroll
          for (int j = i; j < i + 2; ++j) {
            convert_row<kMath, kB>(fragments[j], codes, j % 2, row, selector,
                                   both<kMath>(kPacked ? kDefaultOffset<kMath> : entry.y, 0),
                                   args.decoder);
            const int half = kPacked ? j / kGroupWgmmas % 4 : 3;  // of the entry, with the factor
            if (kScaling == Scaling::kNone) continue;
            multiply_row<kMath>(fragments[j], row,
                                both<kMath>(half < 2 ? entry.x : entry.y, half % 2));
          }
          if (kRescales && i % kGroupWgmmas == 0) {
            const float mantissa = __uint_as_float(lop3_and_xor(entry.x, 0x007FFFFF, 0x3F800000));
            pin(ratios[i][row] = units[row] * rcp_approx(mantissa));
            units[row] = mantissa;
          }
        }
      } else {
#pragma unroll
        for (int j = i; j < i + 2; ++j) {
          ldmatrix_x4(fragments[j].words, reader.b_address(0, j % kBlockWgmmas * 2));
        }
      }
      if ((i + 2) % C::kStageWgmmas == 0) reader.at.advance();
    }
#pragma unroll
    for (Fragment& fragment : fragments) fence_registers(fragment.words);

#pragma unroll
    for (int i = 0; i < kStepWgmmas; ++i) {
      const bool may_rescale = kRescales && i % kGroupWgmmas == 0;
      if constexpr (kRescales) {
        if (may_rescale && (i << log2_step_entries) % kStepWgmmas == 0) {
          if (i > 0) wgmma_wait_group<0>(sums);
#pragma unroll
          for (int j = 0; j < C::kTileM / 2; ++j) sums[j] *= ratios[i][j / 2 % 2];
          fence_registers(sums);
        }
      }
      if (kTakesTurns && i == 0) reader.begin_turn();
      if (may_rescale || i == 0) wgmma_fence();
      if (kTakesTurns && i == kStepWgmmas - 2) reader.end_turn();  // early, to leave no gap
      wgmma<kMath>(sums, fragments[i], reader.a_descriptor(stages[i / C::kStageWgmmas], i));
      const bool ends_group = kRescales && (i + 1) % kGroupWgmmas == 0;
      if (ends_group || (i + 1) % C::kStageWgmmas == 0) wgmma_commit_group();
    }
    // Asking while the tensor cores are busy hides the answer's latency.
    known_full = reader.is_full();
    if constexpr (C::kStepStages == 2) {
      wgmma_wait_group<1>();
      reader.release(stages[0]);
    }
    wgmma_wait_group<0>();
    if constexpr (kRescales) fence_registers(sums);
    reader.release(stages[C::kStepStages - 1]);
    wgmmas_done += kStepWgmmas;
  } while (--steps > 0);
  fence_registers(sums);
}

// Device code cannot call std::array's functions.
inline constexpr int kLoopCount = kLoops.size();
template <int kIndex>
inline constexpr Loop kLoopAt = kLoops[kIndex];

// Runs the row of kLoops that the call has.
template <int kIndex = 0, typename C>
__device__ __forceinline__ void run_loop(Reader<C>& reader, typename C::Sums& sums,
                                         float (&units)[2], uint32_t table, int steps) {
  if constexpr (kIndex < kLoopCount) {
    constexpr Loop kLoop = kLoopAt<kIndex>;
    if constexpr (bits_of(kLoop.b) == C::kBBits) {
      if (reader.args.loop == kIndex) {
        run_steps<kLoop.b, kLoop.scaling, kLoop.group>(reader, sums, units, table, steps);
        return;
      }
    }
    run_loop<kIndex + 1>(reader, sums, units, table, steps);
  } else {
    __builtin_unreachable();
  }
}

// Two fragments of B's plain values.
template <Format kMath, Format kB, int kBits>
__device__ void convert_unscaled(Fragment (&fragments)[2], const Codes<kBits>& codes,
                                 const uint32_t (&offsets)[2], const Fp8Decoder& decoder) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    convert_row<kMath, kB>(fragments[i / 2], codes, i / 2, i % 2, lane_selector<kB>(),
                           both<kMath>(offsets[i % 2], 0), decoder);
    multiply_row<kMath>(fragments[i / 2], i % 2,
                        both<kMath>(power_bits(kMath, shrinkage(kMath, kB)), 0));
  }
}

// For a table with a scale outside the window. Each 32 of K is multiplied unscaled, a few rows of A
// at a time, and its product is scaled in fp32.
template <typename C>
__device__ __forceinline__ void run_steps_in_fp32(Reader<C>& reader, typename C::Sums& sums,
                                                  const float (&units)[2], uint32_t table,
                                                  int steps) {
  constexpr Format kMath = C::kMath;
  constexpr int kPartM = C::kBlocksPerSm == 1 ? 32 : 16;
  const Arguments& args = reader.args;
  const Groups& groups = args.groups;
  const float gain = detail::power_of_two(groups.window.gain);
  // If ptxas saw that each part starts afresh, it would hold all their products at once.
  const int hidden_zero = args.schedule.m >> 31;
#pragma unroll 1
  for (int i = 0; i < steps * kStepWgmmas; i += 2) {
    // The other warp group may be in the fast loop, and counts on its turns.
    if (args.takes_turns && i % kStepWgmmas == 0) {
      reader.begin_turn();
      reader.end_turn();
    }
    if (i % C::kStageWgmmas == 0) reader.wait_until_full();
    Entry entries[2];
    ScaleTables::read(entries, table, (i << groups.log2_step_entries) / kStepWgmmas);
    float scales[2];
    uint32_t offsets[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Entry entry = entries[row];
      const bool is_packed = groups.scaling == Scaling::kPacked;
      const uint32_t half = prmt(entry.x, entry.y, i % 8 * 0x11 + 0x10) & 0xFFFF;
      const float scale = !is_packed                     ? __uint_as_float(entry.x)
                          : groups.scale.format == kMath ? decode(kMath, half)
                                                         : decode(Format::kE8M0, half);
      scales[row] = scale * (gain * rcp_approx(units[row]));
      offsets[row] = is_packed ? kDefaultOffset<kMath> : entry.y;
    }
    const auto codes = reader.read_codes(i);
    Fragment fragments[2];
    constexpr Format kInteger = C::kBBits == 4 ? Format::kInt4 : Format::kInt8;
    constexpr Format kFloat = C::kBBits == 4 ? Format::kFp4 : Format::kE4M3;
    if (args.b_format == kInteger) {
      convert_unscaled<kMath, kInteger>(fragments, codes, offsets, args.decoder);
    } else if (C::kBBits == 4 || args.b_format == kFloat) {
      convert_unscaled<kMath, kFloat>(fragments, codes, offsets, args.decoder);
    } else {
      convert_unscaled<kMath, kOtherFp8>(fragments, codes, offsets, args.decoder);
    }

    float product[kPartM / 2] = {};
    fence_registers(product);
#pragma unroll
    for (int first_row = 0; first_row < C::kTileM; first_row += kPartM) {
      wgmma_fence();
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        wgmma<kMath>(product, fragments[j], reader.a_descriptor(reader.at.stage, i + j, first_row),
                     j | hidden_zero);
      }
      wgmma_commit_group();
      wgmma_wait_group<0>(product);
#pragma unroll
      for (int j = 0; j < kPartM / 2; ++j)
        sums[first_row / 2 + j] += product[j] * scales[j / 2 % 2];
    }
    if ((i + 2) % C::kStageWgmmas == 0) {
      reader.release(reader.at.stage);
      reader.at.advance();
    }
  }
}

// ---- The epilogue ----
//
// `thread` counts the math threads. It holds the tile's columns 2(thread / 4) and the next. Its
// vector v has them for the rows 8v + 2(thread % 4) and the next: x and y are the first column's.

template <typename C>
__device__ __forceinline__ void finish_sums(const Arguments& args,
                                            const TileTerms<C::kTileM>& terms, uint32_t thread,
                                            const typename C::Sums& sums, const float (&units)[2],
                                            float (&results)[C::kTileM / 2]) {
  const bool swapped = !C::kConverts && has_rows_swapped(thread / 4);
  ColumnTerms columns[2];
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    columns[c] = terms.columns[thread / 4 * 2 + c];
    columns[c].scale *= args.sum_unit * units[c];
  }
  const auto sum = [&](int i) { return static_cast<float>(swapped ? sums[i ^ 2] : sums[i]); };
  if (C::kConverts && !args.a_scale.present()) {
#pragma unroll
    for (int i = 0; i < C::kTileM / 2; ++i) results[i] = finish(sum(i), columns[i / 2 % 2]);
    return;
  }
#pragma unroll
  for (int i = 0; i < C::kTileM / 2; ++i) {
    const float a_scale = terms.a_scales[i / 4 * 8 + thread % 4 * 2 + i % 2];
    results[i] = finish(sum(i), columns[i / 2 % 2], a_scale);
  }
}

__device__ inline void store_vector(const Arguments& args, int m, int m_end, int n, float4 values) {
  const Output& out = args.epilogue.out;
  if (m >= m_end || n >= args.epilogue.n) return;
  if (args.store_pairs) {
    auto* const first = reinterpret_cast<uint32_t*>(element_at<Format::kBFloat16>(out, m, n));
    *first = pack_pair(out.format, values.x, values.z);
    if (m + 1 < m_end) first[out.row_stride >> 1] = pack_pair(out.format, values.y, values.w);
    return;
  }
  with_format(out.format, [&](auto format) {
    store_2x2<decltype(format)::value>(args.epilogue, {m, 1}, m_end, {n, 1}, transposed(values));
  });
}

// Straight from the registers, which move down after each round so that the loop can stay rolled.
template <int kCount>
__device__ __forceinline__ void store_vectors(const Arguments& args, Origin origin, uint32_t thread,
                                              float (&results)[1][kCount]) {
  constexpr int kRound = lesser(kCount, 16);
#pragma unroll 1
  for (int row = 0; row < 2 * kCount; row += 2 * kRound) {
#pragma unroll
    for (int v = 0; v < kRound / 4; ++v) {
      store_vector(args, origin.m + row + v * 8 + thread % 4 * 2, origin.m_end,
                   origin.n + thread / 4 * 2, vector_of(results, v));
    }
#pragma unroll
    for (int i = kRound; i < kCount; ++i) results[0][i - kRound] = results[0][i];
  }
}

// Through shared memory and TMA, so that the last boxes leave while the next tile is under way.
template <Format kFormat, int kCount>
__device__ __forceinline__ void store_boxes(const Arguments& args, Origin origin, uint32_t thread,
                                            uint8_t* boxes, const float (&results)[kCount]) {
  const int group = uniform(thread / kGroupThreads);
  const bool is_sender = thread % kGroupThreads == 0;
  const int n = origin.n + group * kBoxN;
  const int row = thread % 4 * 2;
  const int byte = thread % kGroupThreads / 4 * 4;
#pragma unroll
  for (int box = 0; box < 2 * kCount / kBoxM; ++box) {
    const int m = origin.m + box * kBoxM;
    if (m >= origin.m_end) return;
    uint8_t* const staged = boxes + (group * kGroupBoxes + box % kGroupBoxes) * kBoxBytes;
    if (is_sender && box == 0) tma_store_wait<0>();
    if (is_sender && box >= kGroupBoxes) tma_store_wait<kGroupBoxes - 1>();
    bar_sync(kBoxBarrier + group, kGroupThreads);
#pragma unroll
    for (int v = 0; v < kBoxM / 8; ++v) {
      const float* const four = &results[box * kBoxM / 2 + v * 4];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int swizzled = byte ^ (row + r) * kChunkBytes;
        *reinterpret_cast<uint32_t*>(staged + (v * 8 + row + r) * kBoxRowBytes + swizzled) =
            pack_pair(kFormat, four[r], four[2 + r]);
      }
    }
    ptx::fence_proxy_async(ptx::space_shared);
    bar_sync(kBoxBarrier + group, kGroupThreads);
    if (args.schedule.experts > 0 && m + kBoxM > origin.m_end) {
      copy_box<kBoxM, 8, kGroupThreads>(args.epilogue, m, origin.m_end, n, staged,
                                        thread % kGroupThreads);
    } else if (is_sender) {
      tma_store(args.maps.out, n, m, staged);
      ptx::cp_async_bulk_commit_group();
    }
  }
}

// Adds up the cluster's slices of a tile, and stores this block's share.
template <typename C, int kCount>
__device__ __forceinline__ void reduce_and_store(const Arguments& args, Storage<C>& storage,
                                                 Origin origin, int warp,
                                                 const float (&results)[1][kCount]) {
  constexpr int kVectors = kCount / 4;
  constexpr bool kOwnsInbox = Storage<C>::kOwnsInbox;
  const Divisor& run = args.epilogue.run;
  const auto slice = static_cast<int>(ptx::get_sreg_cluster_ctarank());
  Inbox<C::kMathWarps, kVectors, !kOwnsInbox> inbox(kOwnsInbox ? storage.epilogue : storage.b[0],
                                                    &storage.inbox_full, args.schedule.slices.value,
                                                    run, slice);
  inbox.exchange(warp, results);
  // A warp takes one vector of eight pairs of columns at a time.
#pragma unroll 1
  for (uint32_t unit = warp;; unit += C::kMathWarps) {
    const int pair = unit / kVectors * kWarpPairs + lane_index() / 4;
    if (pair >= inbox.owned_pairs()) return;
    float4 total[1];
    inbox.add_up(total, unit % kVectors, pair, lane_index() % 4);
    store_vector(args, origin.m + unit % kVectors * 8 + lane_index() % 4 * 2, origin.m_end,
                 origin.n + (slice * run.value + pair) * 2, total[0]);
  }
}

// ---- The kernel ----

template <typename C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerSm)
    mixed_kernel(const __grid_constant__ Arguments args) {
  const Schedule& schedule = args.schedule;
  auto& storage = shared_storage<Storage<C>>();
  const int warp = warp_index() - kGroupWarps;
  if (warp < 0) {
    const int loader = warp + kGroupWarps;
    setmaxnreg_dec<C::kBlocksPerSm == 1 ? 56 : 48>();
    if (loader == 0) {
      load_operands(args, storage);
      return;
    }
    wait_for_set_up(schedule);
    if (loader == 1) {
      load_tile_terms<C>(args, storage.terms);
    } else if constexpr (C::kConverts) {
      if (args.groups.scaling == Scaling::kNone) return;
      fill_tables<C>(schedule, args.groups, storage.tables[loader - 2], (loader - 2) * kWgmmaRows);
    }
    return;
  }

  // The math warps set up, while the loading warps work out their first addresses.
  if (warp == 0 && elect_sync()) {
    storage.set_up();
  } else if (warp == 1 && elect_sync()) {
    prefetch_tensormap(args.maps.b);
    args.maps.prefetch(schedule, args.epilogue);
  }
  wait_for_set_up(schedule);
  setmaxnreg_inc<C::kBlocksPerSm == 1 ? 224 : 96>();

  const Work work(schedule);
  const int tiles = count_tiles_and_clear_rest<C>(schedule, args.epilogue, warp);
  const int steps = work.steps.end - work.steps.begin;
  Reader<C> reader(args, storage, warp);
  [[maybe_unused]] Cursor<kTables> table_at;
  uint32_t phase = 0;
  for (int tile = work.first; tile < tiles; tile += work.stride, phase ^= 1) {
    typename C::Sums sums = {};
    float units[2] = {1, 1};
    if constexpr (C::kConverts) {
      ScaleTables& tables = storage.tables[warp / kGroupWarps];
      const bool has_tables = C::kBBits == 4 || args.groups.scaling != Scaling::kNone;
      const int table_steps = has_tables ? kTableEntries >> args.groups.log2_step_entries : steps;
      for (int left = steps; left > 0; left -= table_steps, table_at.advance()) {
        const int at = table_at.stage;
        if (has_tables) mbarrier_wait(&tables.full[at], table_at.phase);
        const uint32_t table =
            shared_address(&tables.entries[at][warp % kGroupWarps][0][lane_index() / 4]);
        if (__builtin_expect(!has_tables || uniform(tables.in_window[at]) != 0, 1)) {
          run_loop(reader, sums, units, table, min(left, table_steps));
        } else {
          run_steps_in_fp32(reader, sums, units, table, min(left, table_steps));
        }
        if (has_tables) ptx::mbarrier_arrive(&tables.empty[at]);
      }
    } else {
      run_steps<Format::kInt8, Scaling::kNone, 128>(reader, sums, units, 0, steps);
    }

    // Unless pinned here, the addresses of the stores would take registers from the main loop.
    const uint32_t thread = pinned(threadIdx.x - kGroupThreads);
    float results[1][C::kTileM / 2];
    mbarrier_wait(&storage.terms.full, phase);
    const Origin origin = storage.terms.origin;
    finish_sums<C>(args, storage.terms, thread, sums, units, results[0]);
    ptx::mbarrier_arrive(&storage.terms.empty);

    if (schedule.slices.value > 1) {
      reduce_and_store(args, storage, origin, thread / kWarpSize, results);
      return;
    }
    if (!Storage<C>::kHasBoxes || !args.epilogue.store_by_tma) {
      store_vectors(args, origin, thread, results);
    } else if (args.epilogue.out.format == Format::kBFloat16) {
      store_boxes<Format::kBFloat16>(args, origin, thread, storage.epilogue, results[0]);
    } else {
      store_boxes<Format::kFloat16>(args, origin, thread, storage.epilogue, results[0]);
    }
  }
  // Shared memory must outlive the copies that read it.
  if constexpr (Storage<C>::kHasBoxes) tma_store_wait<0>();
}

}  // namespace torch_ck::gpu::hopper::mixed
