// A block's shared memory, and the thread that fills its ring of tokens and weights.
#pragma once

#include <cstdint>

#include "gpu/hopper/mixed/arguments.cuh"
#include "gpu/hopper/mixed/finish.cuh"
#include "gpu/hopper/mixed/groups.cuh"
#include "gpu/hopper/reduce.cuh"
#include "gpu/hopper/ring.cuh"

namespace torch_ck::gpu::hopper::mixed {

// Results of tall tiles leave in boxes of 64 tokens by one warpgroup's 64 channels.
inline constexpr int kBoxTokens = 64;
inline constexpr int kBoxBytes = kBoxTokens * kWgmmaRows * 2;
inline constexpr int kGroupBoxes = 2;

struct NoPages {
  __device__ void set_up() {}
};

template <typename Shape>
struct Pipeline {
  static constexpr int kTokens = Shape::kTokens;
  static constexpr bool kHasBoxes = Shape::kBlocksPerSm == 1;
  // An inbox of its own saves split-K a cluster barrier.
  static constexpr bool kOwnsInbox = kTokens <= 32;
  static constexpr int kInboxBytes = inbox_bytes(kMathWarps, kTokens / 8);
  static constexpr int kEpilogueBytes = kHasBoxes    ? kMathGroups * kGroupBoxes * kBoxBytes
                                        : kOwnsInbox ? kInboxBytes
                                                     : 16;

  static constexpr int kTokenBytes = Shape::kStageBatches * kTokens * kBatchBytes;
  static constexpr int kWeightBytes = kChannels * Shape::kRowBytes;
  using Pages = std::conditional_t<Shape::kHasGroups, GroupPages, NoPages>;
  using OwnTokenPages =
      std::conditional_t<Shape::kMath == Format::kE4M3, TokenPages<kTokens>, NoPages>;
  // An SM has 228 KB, of which the system takes 1 KB for each block.
  static constexpr int kBudget = (228 / Shape::kBlocksPerSm - 1) * 1024 - kEpilogueBytes -
                                 kMathGroups * sizeof(Pages) - sizeof(OwnTokenPages) -
                                 sizeof(Finish<Shape>) - 48;
  static constexpr int kStages = kBudget / (kTokenBytes + kWeightBytes + 16);
  static_assert(kStages >= 3 && kInboxBytes <= kStages * (kTokenBytes + kWeightBytes));
  static constexpr int kOpeningStages =
      lesser(kStages - 1, ceil_div(48 * 1024, kTokenBytes + kWeightBytes));
  using Position = Cursor<kStages>;

  uint8_t weights[kStages][kWeightBytes];
  uint8_t tokens[kStages][kTokenBytes];
  uint8_t epilogue[kEpilogueBytes];
  Pages pages[kMathGroups];
  OwnTokenPages token_pages;
  Finish<Shape> finish;
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t inbox_full;

  __device__ static Pipeline& of_this_block() {
    extern __shared__ __align__(1024) uint8_t shared_memory[];
    return *reinterpret_cast<Pipeline*>(shared_memory);
  }

  // The math warps do this, while the loading warps work out their first addresses.
  __device__ void set_up(const Arguments& args, int math_warp) {
    if (math_warp == 0 && elect_sync()) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        ptx::mbarrier_init(&full[stage], 1);
        ptx::mbarrier_init(&empty[stage], kMathWarps * kWarpSize);
      }
      ptx::mbarrier_init(&inbox_full, kMathWarps * kWarpSize);
      finish.set_up();
      token_pages.set_up();
#pragma unroll
      for (Pages& own : pages) own.set_up();
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    } else if (math_warp == 1 && elect_sync()) {
      prefetch_tensormap(args.weights);
      prefetch_tensormap(args.m >= kTokens ? args.tokens : args.last_tokens);
      if (args.store_by_tma) prefetch_tensormap(args.results);
    }
    wait_for_set_up(args);
  }

  // The work of the first loading warp.
  __device__ void fill_stages(const Arguments& args) {
    const Work work(args);
    Origin origin = origin_of(args, work.first, kTokens);
    wait_for_set_up(args);
    if (!elect_sync()) return;
    const int begin = work.steps.begin * Shape::kStepStages;
    const int end = work.steps.end * Shape::kStepStages;
    // Keeps memory busy while the kernel before this one finishes. That kernel may still be writing
    // the weights: a prefetch is safe because it stops at L2, where those writes land too.
    const int prefetch_end = min(end, begin + args.prefetch_steps * Shape::kStepStages);
    for (int depth = begin; depth < prefetch_end; ++depth) {
      cp_async_bulk_prefetch_tensor(args.weights, weight_box(args, origin, depth));
    }
    cudaGridDependencySynchronize();

    Position at;
    for (int tile = work.first; tile < args.tiles; tile += work.stride) {
      const bool last_tile = tile + work.stride >= args.tiles;
      for (int depth = begin; depth < end; ++depth, at.advance()) {
        // The first stage, and the scales above all, must not queue behind a whole ring of loads.
        if (tile == work.first && depth == begin + kOpeningStages) mbarrier_wait(full, 0);
        mbarrier_wait(&empty[at.stage], at.phase ^ 1);
        load_stage(args, at.stage, origin, depth);
        if (last_tile && depth == max(begin, end - 1 - args.lead_steps * Shape::kStepStages)) {
          cudaTriggerProgrammaticLaunchCompletion();
        }
      }
      if (!last_tile) origin = origin_of(args, tile + work.stride, kTokens);
    }
  }

 private:
  // `depth` counts stages along K.
  __device__ static int3 weight_box(const Arguments& args, Origin origin, int depth) {
    if (args.preshuffled) {
      return {0, depth * (Shape::kRowBytes / kChunkBytes), origin.channel / kTileRows};
    }
    return {depth * Shape::kRowBytes, origin.channel, 0};
  }

  __device__ void load_stage(const Arguments& args, int stage, Origin origin, int depth) {
    const int rows = min(kTokens, args.m - origin.token);
    uint64_t* const barrier = &full[stage];
    mbarrier_arrive_expect_tx(barrier, Shape::kStageBatches * rows * kBatchBytes + kWeightBytes);
    // Weights that only one tile reads must not push the tokens out of L2.
    cp_async_bulk_tensor(weights[stage], args.weights, weight_box(args, origin, depth), barrier,
                         args.weights_are_read_once ? kEvictFirst : kEvictNormal);
#pragma unroll
    for (int batch = 0; batch < Shape::kStageBatches; ++batch) {
      const int byte = (depth * Shape::kStageBatches + batch) * kBatchBytes;
      cp_async_bulk_tensor(tokens[stage] + batch * kTokens * kBatchBytes,
                           rows == kTokens ? args.tokens : args.last_tokens,
                           {byte, origin.token, 0}, barrier, kEvictNormal);
    }
  }
};

}  // namespace torch_ck::gpu::hopper::mixed
