// The kernel for few tokens. It computes the transposed product: weights take wgmma's fixed 64
// rows, and tokens its flexible side, so hardly any work is padding and the weights set the pace.
#pragma once

#include "hopper/pipeline.cuh"
#include "hopper/reduce.cuh"

namespace torch_ck::hopper {

template <int tokens, int channels, int scale_span>
struct DecodeConfig {
  static constexpr int kTokens = tokens;
  static constexpr int kChannels = channels;
  static constexpr int kScaleSpan = scale_span;
  static constexpr int kMathGroups = 1;
  static constexpr int kParts = channels / kWgmmaRows;
  // An inbox of its own saves split-K a cluster barrier.
  static constexpr int kEpilogueBytes = inbox_bytes(tokens, channels);
};

// Stores one vector of accumulators: two adjacent tokens of the stored rows `channel` and 8 more.
__device__ inline void store_transposed(const Arguments& args, int token, int channel,
                                        float4 values) {
  const auto store_pair = [&](int stored_row, float first, float second) {
    const int column = static_cast<int>(args.permutation.column_of(stored_row));
    const int64_t index = token * args.out.row_stride + column;
    if (column < args.n && token < args.m) store_one(args.out, index, first);
    if (column < args.n && token + 1 < args.m)
      store_one(args.out, index + args.out.row_stride, second);
  };
  store_pair(channel, values.x, values.y);
  store_pair(channel + 8, values.z, values.w);
}

template <typename Config>
__device__ void multiply_decode(const Arguments& args, Pipeline<Config>& pipeline, int warp) {
  constexpr int kParts = Config::kParts;
  constexpr int kCount = Config::kTokens / 2;
  constexpr int kVectors = kCount / 4;
  const Work work(args);
  const OperandLayout tokens = pipeline.token_rows(0);
  const OperandLayout weights = pipeline.weight_rows(args);
  const int lane_channel = lane_index() / 4;
  const int lane_token = lane_index() % 4 * 2;
  // This thread has two channels in each part.
  const auto channel_of = [&](int i) {
    return i / 2 * kWgmmaRows + warp * 16 + i % 2 * 8 + lane_channel;
  };
  cudaGridDependencySynchronize();

  typename Pipeline<Config>::Position at;
  for (int tile = work.first; tile < work.end; tile += work.stride) {
    const Origin origin = origin_of<Config>(args, tile);
    const auto column_of = [&](int i) {
      return min(args.permutation.column_of(origin.channel + channel_of(i)), args.n - 1);
    };
    float channel_scales[2 * kParts];
    float biases[2 * kParts];
    gather(channel_scales, args.channel_scale, 1.0F,
           [&](int i) { return args.channel_scale.index(column_of(i), 0); });
    gather(biases, args.bias, 0.0F, [&](int i) { return args.bias.index(column_of(i), 0); });

    float sums[kParts][kCount] = {};
    for (int step = work.steps.begin; step < work.steps.end; ++step, at.advance()) {
      pipeline.wait_until_full(at);
      float products[kParts][kCount];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const uint32_t offset = pipeline.weight_offset(at) + part * kWgmmaRows * weights.row_offset;
        start_block_product(products[part], weights.advanced(offset),
                            tokens.advanced(pipeline.token_offset(at)));
      }
      float2 token_scales[kVectors];
      float weight_scales[2 * kParts];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        token_scales[v] =
            *reinterpret_cast<const float2*>(&pipeline.token_scales[at.stage][v * 8 + lane_token]);
      }
#pragma unroll
      for (int i = 0; i < 2 * kParts; ++i) {
        weight_scales[i] =
            pipeline.weight_scales[at.stage][Config::kScaleSpan == 1 ? channel_of(i) : i / 2];
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part) wgmma_wait_group<0>(products[part]);
      pipeline.release(args, at.stage);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const float token_scale = i % 2 == 0 ? token_scales[i / 4].x : token_scales[i / 4].y;
          sums[part][i] += products[part][i] * (token_scale * weight_scales[2 * part + i / 2 % 2]);
        }
      }
    }

#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int own = 2 * part + i / 2 % 2;
        sums[part][i] = sums[part][i] * channel_scales[own] + (work.rank == 0 ? biases[own] : 0.0F);
      }
    }
    const auto store = [&](int from_warp, int vector, float4 values) {
      store_transposed(
          args, origin.token + vector % kVectors * 8 + lane_token,
          origin.channel + vector / kVectors * kWgmmaRows + from_warp * 16 + lane_channel, values);
    };
    if (args.slices > 1) {
      reduce_slices(pipeline, args.slices, work.rank, warp, sums, store);
      return;
    }
#pragma unroll
    for (int vector = 0; vector < kParts * kVectors; ++vector) {
      const float* four = &sums[vector / kVectors][vector % kVectors * 4];
      store(warp, vector, {four[0], four[1], four[2], four[3]});
    }
  }
}

template <typename Config>
__global__ void __launch_bounds__(Pipeline<Config>::kThreads, Pipeline<Config>::kBlocksPerSm)
    decode_kernel(const __grid_constant__ Arguments args) {
  auto& pipeline = Pipeline<Config>::start(args);
  const int warp = warp_index();
  if (warp < kGroupWarps) {
    pipeline.load(args, warp);
  } else {
    multiply_decode(args, pipeline, warp - kGroupWarps);
  }
}

}  // namespace torch_ck::hopper
