// How sums become results. A thread holds two adjacent channels, and its vector v of four sums has
// them for the tokens 8v + 2(lane % 4) and the next: x and y are the first channel's.
#pragma once

#include "gpu/hopper/mixed/consumer.cuh"
#include "gpu/hopper/reduce.cuh"
#include "gpu/hopper/values.cuh"

namespace torch_ck::gpu::hopper::mixed {

__device__ inline void store_vector(const Arguments& args, int token, int channel, float4 values) {
  if (token >= args.m || channel >= args.n) return;
  const bool has_second_token = token + 1 < args.m;
  if (args.store_pairs) {
    auto* const first =
        reinterpret_cast<uint32_t*>(element_at<Format::kBFloat16>(args.out, token, channel));
    *first = pack_pair(args.out.format, values.x, values.z);
    if (has_second_token) {
      first[args.out.row_stride >> 1] = pack_pair(args.out.format, values.y, values.w);
    }
    return;
  }
  with_format(args.out.format, [&](auto format) {
    auto* const first = element_at<decltype(format)::value>(args.out, token, channel);
    auto* const second = first + args.out.row_stride;
    first[0] = values.x;
    if (channel + 1 < args.n) first[1] = values.z;
    if (has_second_token) second[0] = values.y;
    if (has_second_token && channel + 1 < args.n) second[1] = values.w;
  });
}

// Straight from the registers, which move down after each round so that the loop can stay rolled.
template <int kCount>
__device__ void store_vectors(const Arguments& args, Origin origin, uint32_t thread,
                              float (&sums)[1][kCount]) {
  constexpr int kRound = lesser(kCount, 16);
  const int channel = origin.channel + thread / 4 * 2;
#pragma unroll 1
  for (int token = 0; token < 2 * kCount; token += 2 * kRound) {
#pragma unroll
    for (int v = 0; v < kRound / 4; ++v) {
      store_vector(args, origin.token + token + v * 8 + thread % 4 * 2, channel,
                   vector_of(sums, v));
    }
#pragma unroll
    for (int i = kRound; i < kCount; ++i) sums[0][i - kRound] = sums[0][i];
  }
}

// Through shared memory and TMA, so that the last boxes leave while the next tile is under way.
template <Format kFormat, int kCount>
__device__ void store_boxes(const Arguments& args, Origin origin, uint32_t thread, uint8_t* boxes,
                            const float (&sums)[kCount]) {
  constexpr int kBoxes = 2 * kCount / kBoxTokens;
  const int group = uniform(thread / kGroupThreads);
  const bool is_sender = thread % kGroupThreads == 0;
  const int row = thread % 4 * 2;
  const int byte = thread % kGroupThreads / 4 * 4;
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    uint8_t* const staged = boxes + (group * kGroupBoxes + box % kGroupBoxes) * kBoxBytes;
    if (box == 0 && kBoxes % kGroupBoxes != 0) {
      // The last tile's last box may have the same place.
      if (is_sender) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    } else if (is_sender) {
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<kGroupBoxes - 1>{});
    }
    bar_sync(1 + group, kGroupThreads);
#pragma unroll
    for (int v = 0; v < kBoxTokens / 8; ++v) {
      const float* const four = &sums[box * kBoxTokens / 2 + v * 4];
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const int swizzled = byte ^ (row + c) * kChunkBytes;
        *reinterpret_cast<uint32_t*>(staged + (v * 8 + row + c) * 128 + swizzled) =
            pack_pair(kFormat, four[c], four[2 + c]);
      }
    }
    ptx::fence_proxy_async(ptx::space_shared);
    bar_sync(1 + group, kGroupThreads);
    if (is_sender) {
      const int32_t coordinates[] = {origin.channel + group * kWgmmaRows,
                                     origin.token + box * kBoxTokens, 0};
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &args.results, coordinates,
                                staged);
      ptx::cp_async_bulk_commit_group();
    }
  }
}

// Adds up the cluster's slices of a tile, and stores this block's share.
template <typename Shape, int kCount>
__device__ void reduce_and_store(const Arguments& args, Pipeline<Shape>& pipeline, int slice,
                                 Origin origin, int warp, const float (&sums)[1][kCount]) {
  constexpr int kVectors = kCount / 4;
  constexpr bool kOwnsInbox = Pipeline<Shape>::kOwnsInbox;
  Inbox<kMathWarps, kVectors, !kOwnsInbox> inbox(
      kOwnsInbox ? pipeline.epilogue : pipeline.weights[0], &pipeline.inbox_full, args.slices,
      args.run, slice);
  inbox.exchange(warp, sums);
  // A warp takes one vector of eight pairs of channels at a time.
#pragma unroll 1
  for (uint32_t unit = warp;; unit += kMathWarps) {
    const int pair = unit / kVectors * kWarpPairs + lane_index() / 4;
    if (pair >= inbox.owned_pairs()) return;
    float4 total[1];
    inbox.add_up(total, unit % kVectors, pair, lane_index() % 4);
    store_vector(args, origin.token + unit % kVectors * 8 + lane_index() % 4 * 2,
                 origin.channel + (slice * args.run.value + pair) * 2, total[0]);
  }
}

// Applies the scales and the bias, and says which tile this is. `phase` counts tiles, modulo 2.
template <typename Shape, int kCount>
__device__ Origin finish_sums(const Arguments& args, Finish<Shape>& finish, uint32_t phase,
                              bool with_bias, uint32_t thread,
                              const typename Shape::Sum (&sums)[kCount], float (&results)[kCount]) {
  mbarrier_wait(&finish.full, phase);
  const Origin origin = finish.origin;
  const uint32_t pair = thread / 4;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float scale = finish.channel_scales[2 * pair + r] * args.sum_unit;
    const float bias = with_bias ? finish.biases[2 * pair + r] : 0.0F;
#pragma unroll
    for (int column = 0; column < kCount / 2; ++column) {
      const int i = column / 2 * 4 + 2 * r + column % 2;
      const bool swapped = Shape::kMath == Format::kInt8 && has_channels_swapped(pair);
      auto sum = static_cast<float>(swapped ? sums[i ^ 2] : sums[i]);
      if constexpr (Shape::kHasTokenScales) {
        sum *= finish.token_scales[column / 2 * 8 + thread % 4 * 2 + column % 2];
      }
      results[i] = sum * scale + bias;
    }
  }
  ptx::mbarrier_arrive(&finish.empty);
  return origin;
}

template <typename Shape, int kCount>
__device__ void store_tile(const Arguments& args, Pipeline<Shape>& pipeline, Origin origin,
                           uint32_t thread, float (&results)[1][kCount]) {
  if (!Pipeline<Shape>::kHasBoxes || !args.store_by_tma) {
    store_vectors(args, origin, thread, results);
  } else if (args.out.format == Format::kBFloat16) {
    store_boxes<Format::kBFloat16>(args, origin, thread, pipeline.epilogue, results[0]);
  } else {
    store_boxes<Format::kFloat16>(args, origin, thread, pipeline.epilogue, results[0]);
  }
}

}  // namespace torch_ck::gpu::hopper::mixed
