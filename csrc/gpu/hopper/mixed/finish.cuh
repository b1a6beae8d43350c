// What one more loading warp brings to the math warps: the scales and biases that apply to a
// finished tile, and the group scales of FP8 tokens.
#pragma once

#include <cstdint>

#include "gpu/hopper/mixed/arguments.cuh"
#include "gpu/hopper/mixed/groups.cuh"
#include "gpu/hopper/ring.cuh"
#include "gpu/hopper/values.cuh"

namespace torch_ck::gpu::hopper::mixed {

template <typename Shape>
struct alignas(16) Finish {
  float channel_scales[kChannels];
  float biases[kChannels];
  float token_scales[Shape::kHasTokenScales ? Shape::kTokens : 2];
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

// A scale for each token in each of a page's four batches.
template <int kTokens>
struct alignas(16) TokenPages {
  float scales[kPages][kPageGroups][kTokens + 8];  // padded, so that the batches differ in banks
  uint64_t full[kPages];
  uint64_t empty[kPages];

  __device__ void set_up() {
    for (int page = 0; page < kPages; ++page) {
      ptx::mbarrier_init(&full[page], kWarpSize);
      ptx::mbarrier_init(&empty[page], kMathWarps * kWarpSize);
    }
  }

  __device__ void fill(const Arguments& args, Cursor<kPages> at, int first_token, int first_k) {
    constexpr int kRoundTokens = kTokens > 128 ? kTokens / 2 : kTokens;
    const BlockValues& values = args.token_group_scale;
    const int batch = lane_index() % kPageGroups;
    const int k = min(first_k + batch * kBlockK, args.k - 1);
#pragma unroll 1
    for (int token = lane_index() / kPageGroups; token < kTokens; token += kRoundTokens) {
      float own[kRoundTokens / 8];
      gather(own, values, 1, [&](int i) {
        return index_in(values, min(first_token + token + 8 * i, args.m - 1), k);
      });
      mbarrier_wait(&empty[at.stage], at.phase ^ 1);
#pragma unroll
      for (int i = 0; i < kRoundTokens / 8; ++i) scales[at.stage][batch][token + 8 * i] = own[i];
    }
    ptx::mbarrier_arrive(&full[at.stage]);
  }
};

template <typename Shape, typename OwnTokenPages>
__device__ void fill_finish(const Arguments& args, Finish<Shape>& finish,
                            OwnTokenPages& token_pages) {
  const Work work(args);
  wait_for_set_up(args);
  const int first_channel = origin_of(args, work.first, Shape::kTokens).channel;
  prefetch_row(args.channel_scale, min(first_channel + lane_index() * 4, args.n - 1), 0, 0);
  prefetch_row(args.bias, min(first_channel + lane_index() * 4, args.n - 1), 0, 0);
  cudaGridDependencySynchronize();
  uint32_t phase = 0;
  [[maybe_unused]] Cursor<kPages> at;
  for (int tile = work.first; tile < args.tiles; tile += work.stride, phase ^= 1) {
    const Origin origin = origin_of(args, tile, Shape::kTokens);
    if constexpr (Shape::kMath == Format::kE4M3) {
      const int end = args.token_group_scale.present() ? work.steps.end : 0;
      for (int step = work.steps.begin; step < end; step += kPageGroups / kStepBatches) {
        token_pages.fill(args, at, origin.token, step * Shape::kStepDepth);
        at.advance();
      }
    }
    mbarrier_wait(&finish.empty, phase ^ 1);
    copy_values(finish.channel_scales, args.channel_scale, 1, origin.channel, args.n);
    copy_values(finish.biases, args.bias, 0, origin.channel, args.n);
    if constexpr (Shape::kHasTokenScales) {
      copy_values(finish.token_scales, args.token_scale, 1, origin.token, args.m);
    }
    if (lane_index() == 0) finish.origin = origin;
    ptx::mbarrier_arrive(&finish.full);
  }
}

}  // namespace torch_ck::gpu::hopper::mixed
