// A block of the mixed kernel: its sizes, its arguments, its shared memory, and how a math warp
// reads the ring of stages.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/hopper/launch.cuh"
#include "gpu/hopper/mixed/kernels.h"
#include "gpu/hopper/mixed/scales.cuh"

namespace torch_ck::gpu::hopper::mixed {

inline constexpr int kStepBlocks = 2;
inline constexpr int kStepWgmmas = kStepBlocks * kBlockWgmmas;

inline constexpr int kBoxM = 64;
inline constexpr int kBoxBytes = kBoxM * kBoxRowBytes;

// Named barriers, one of each for each math warp group. Barrier 0 ends the set-up.
inline constexpr int kBoxBarrier = 1;
inline constexpr int kTurnBarrier = kBoxBarrier + 3;

template <Format math, int b_bits, int tile_m, int tile_n>
struct Config {
  static constexpr Format kMath = math;
  static constexpr int kBBits = b_bits;
  static constexpr int kTileM = tile_m;
  static constexpr int kTileN = tile_n;
  static constexpr int kMathGroups = tile_n / kWgmmaRows;
  static constexpr int kThreads = (kMathGroups + 1) * kGroupThreads;
  static constexpr int kMathWarps = kMathGroups * kGroupWarps;
  static constexpr int kBlocksPerSm = blocks_per_sm(tile_m, tile_n);
  static constexpr int kStepK = step_k(math);
  static constexpr bool kConverts = math != Format::kInt8;
  static constexpr bool kBandsRunDownN = true;  // B is the smaller operand
  __device__ static bool is_grouped(const Schedule& schedule) { return schedule.experts > 0; }
  using Sums = std::conditional_t<kConverts, float, int>[tile_m / 2];

  // A stage is one K block or two. Wide rows of B suit memory, and small stages leave more of them
  // in flight.
  static constexpr int kBlockRowBytes = kBlockBytes * b_bits / bits_of(math);
  static constexpr int kStageBlocks =
      tile_m <= 64 && tile_m * kBlockBytes + 128 * kBlockRowBytes <= 12 * 1024 ? 2 : 1;
  static constexpr int kRowBytes = kStageBlocks * kBlockRowBytes;
  static constexpr int kStageWgmmas = kStageBlocks * kBlockWgmmas;
  static constexpr int kStepStages = kStepBlocks / kStageBlocks;

  // A turn at the tensor cores is a step, where there are registers for that many fragments.
  static constexpr bool kIsLargest = is_largest_tile(tile_m, tile_n);
  static constexpr int kTurnWgmmas = kIsLargest ? kStageWgmmas : kStepWgmmas;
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
  Format b_format;   // as kLoops names it
  int loop;
  Schedule schedule;
  uint32_t chunk_offsets[2][8];  // of a stage's first two rows
  Groups groups;
  Fp8Decoder decoder;
  uint32_t plain_factor;  // 2^shrinkage, in both halves
  float sum_unit;         // what 1 in an accumulator stands for
  BlockValues a_scale;
  Epilogue epilogue;
  TensorMaps maps;
};

// Zero, though the compiler cannot know it.
__device__ inline int hidden_zero(const Arguments& args) { return args.schedule.m >> 31; }

template <typename C>
struct alignas(16) TileTerms {
  ColumnTerms columns[C::kTileN];
  float a_scales[C::kTileM];
  Origin origin;
  uint64_t full;
  uint64_t empty;
};

template <typename C>
struct Storage {
  static constexpr bool kHasBoxes = C::kBlocksPerSm == 1 && C::kTileM >= kBoxM;
  // Of each math warp group. With a box for all of its results, it never waits for TMA. But larger
  // stages leave no room for that.
  static constexpr int kGroupBoxes = C::kBBits == 4 && !C::kIsLargest ? C::kTileM / kBoxM
                                     : C::kMathGroups == 2 && C::kTileM % (2 * kBoxM) == 0 ? 2
                                                                                           : 1;
  // An inbox of its own saves split-K a cluster barrier.
  static constexpr bool kOwnsInbox = C::kTileM <= 32;
  static constexpr int kInboxBytes = inbox_bytes(C::kMathWarps, C::kTileM / 8);
  static constexpr int kEpilogueBytes =
      kHasBoxes ? C::kMathGroups * kGroupBoxes * kBoxBytes : (kOwnsInbox ? kInboxBytes : 16);
  static constexpr int kABytes = C::kStageBlocks * C::kTileM * kBlockBytes;
  static constexpr int kBBytes = C::kTileN * C::kRowBytes;
  using OwnTables = std::conditional_t<C::kConverts, Tables<C::kBBits == 4>, uint64_t>;
  static constexpr int kStages = (shared_bytes_for(C::kBlocksPerSm) - kEpilogueBytes - 48 -
                                  C::kMathGroups * sizeof(OwnTables) - sizeof(TileTerms<C>)) /
                                 (kABytes + kBBytes + 16);
  static_assert(kStages >= 3 && kInboxBytes <= kStages * (kABytes + kBBytes) + kEpilogueBytes);

  uint8_t b[kStages][kBBytes];
  uint8_t a[kStages][kABytes];
  uint8_t epilogue[kEpilogueBytes];
  OwnTables tables[C::kMathGroups];
  TileTerms<C> terms;
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t inbox_full;
  uint64_t tables_started;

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
      ptx::mbarrier_init(&tables_started, C::kMathGroups * kWarpSize);
#pragma unroll
      for (OwnTables& own : tables) own.set_up();
    }
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
};

// Every warp calls this once, before it touches a barrier.
template <typename C>
__device__ void wait_for_set_up(const Schedule& schedule) {
  __syncwarp();
  if (schedule.slices.value > 1) ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  bar_sync(0, C::kThreads);
}

// And this, before it touches another block's barriers or exits.
__device__ inline void wait_for_cluster(const Schedule& schedule) {
  __syncwarp();
  if (schedule.slices.value > 1) ptx::barrier_cluster_wait();
}

// wgmma's rows g and g + 8 are the warp's rows 2g and 2g + 1 of B, so that a thread's results lie
// side by side. For INT8 x INT8 the upper half of a warp has them the other way round, which
// spreads the rows of each ldmatrix over all banks.
CK_HOST_DEVICE constexpr bool has_rows_swapped(uint32_t pair) { return pair % 8 >= 4; }

// A math warp's place in the ring of stages, and in the order of turns.
template <typename C>
struct Reader {
  static constexpr int kRowChunks = C::kRowBytes / kChunkBytes;
  // Offsets stay in registers, if there are any to spare.
  static constexpr bool kKeepsChunks =
      C::kBlocksPerSm == 1 ? !C::kIsLargest : C::kTileM / 2 + 2 * kRowChunks <= 24;

  __device__ Reader(const Arguments& args, Storage<C>& storage, int warp)
      : args(args),
        storage(storage),
        first_a(swizzled_rows().placed_at(shared_address(storage.a))),
        group(warp / kGroupWarps) {
    if (C::kConverts && group == C::kMathGroups - 1) end_turn();
    int row = lane_index() / 4 * 2;
    int chunk = 0;
    if constexpr (!C::kConverts) {
      const int pair = lane_index() % 8;
      row = 2 * pair + (lane_index() / 8 % 2 ^ (has_rows_swapped(pair) ? 1 : 0));
      chunk = lane_index() / 16;
    }
    const uint32_t own = chunk_offset(args.preshuffled, C::kRowBytes, warp * 16 + row, chunk);
#pragma unroll
    for (int i = 0; i < 2 * kRowChunks; ++i) {
      chunks[i % 2][i / 2] = own ^ args.chunk_offsets[i % 2][i / 2];
      if (i == 0 || (kKeepsChunks && (C::kConverts || i % 4 == 0)))
        chunks[i % 2][i / 2] = pinned(chunks[i % 2][i / 2]);
    }
  }

  // The warp groups issue their steps strictly in turn, so that one multiplies while others
  // convert.
  __device__ void begin_turn() const { bar_sync(kTurnBarrier + group, 2 * kGroupThreads); }
  __device__ void end_turn() const {
    bar_arrive(kTurnBarrier + (group == C::kMathGroups - 1 ? 0 : group + 1), 2 * kGroupThreads);
  }

  __device__ void wait_until_full() const { mbarrier_wait(&storage.full[at.stage], at.phase); }
  [[nodiscard]] __device__ bool is_full() const {
    return ptx::mbarrier_test_wait_parity(&storage.full[at.stage], at.phase);
  }
  // Every lane arrives, for its own reads of B.
  __device__ void release(int stage) const { ptx::mbarrier_arrive(&storage.empty[stage]); }

  // The address of a chunk in the current stage.
  [[nodiscard]] __device__ uint32_t b_address(uint32_t offset) const {
    return shared_address(storage.b[at.stage]) + offset;
  }

  // B's codes for wgmma `i` of a step and its neighbour. A rolled loop cannot index registers.
  template <bool kIsKept = kKeepsChunks>
  [[nodiscard]] __device__ Codes<C::kBBits> read_codes(int i) const {
    Codes<C::kBBits> codes;
#pragma unroll
    for (int j = 0; j < 2 * codes.kChunks; ++j) {
      const int chunk = i % C::kStageWgmmas / 2 * codes.kChunks + j / 2;
      codes.rows[j % 2][j / 2] = ld_shared_v4(b_address(
          kIsKept ? chunks[j % 2][chunk] : chunks[0][0] ^ args.chunk_offsets[j % 2][chunk]));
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
  uint32_t chunks[2][kRowChunks];  // the offsets in a stage of what this lane reads
  Cursor<Storage<C>::kStages> at;
};

}  // namespace torch_ck::gpu::hopper::mixed
