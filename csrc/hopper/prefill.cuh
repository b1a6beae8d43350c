// The kernel for many tokens. Each math warpgroup takes 64 tokens across the whole tile, in one or
// two parts. While one warpgroup scales a product, the other's keeps the tensor cores busy.
//
// There is no epilogue phase: a warp stores a finished part on its own, with no barrier, while the
// tensor cores work on a later one.
#pragma once

#include <type_traits>

#include "hopper/pipeline.cuh"
#include "hopper/reduce.cuh"

namespace torch_ck::hopper {

// Results leave in boxes of one warp's 16 tokens by 64 channels, a 128-byte row of 16-bit values.
inline constexpr int kBoxTokens = 16;
inline constexpr int kBoxChannels = 64;
inline constexpr int kBoxBytes = kBoxTokens * kBoxChannels * 2;

template <int tokens, int channels>
struct PrefillConfig {
  static constexpr int kTokens = tokens;
  static constexpr int kChannels = channels;
  static constexpr int kScaleSpan = 64;
  static constexpr int kMathGroups = tokens / kWgmmaRows;
  // Sums and one part's product must fit in a thread's registers.
  static constexpr int kParts = channels > 192 ? 2 : 1;
  static constexpr int kPartChannels = channels / kParts;
  static constexpr int kWarpBoxes = kMathGroups == 1 ? 1 : kPartChannels / kBoxChannels;
  static constexpr int kEpilogueBytes = kMathGroups * kGroupWarps * kWarpBoxes * kBoxBytes;
};

// Combines each sum with a value of its channel. The eight lanes that share channels load an eighth
// each and pass them round.
template <int kCount, typename Combine>
__device__ void apply_by_channel(const Arguments& args, const BlockValues& values, int channel,
                                 float (&sums)[kCount], Combine combine) {
  float own[kCount / 16];
  gather(own, values, 0.0F, [&](int i) {
    const int row = channel + i / 2 * kBoxChannels + lane_index() * 2 + i % 2;
    return values.index(min(args.permutation.column_of(row), args.n - 1), 0);
  });
#pragma unroll
  for (int vector = 0; vector < kCount / 4; ++vector) {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const float value =
          __shfl_sync(kAllLanes, own[vector / 8 * 2 + c], vector % 8 * 4 + lane_index() % 4);
      sums[vector * 4 + c] = combine(sums[vector * 4 + c], value);
      sums[vector * 4 + 2 + c] = combine(sums[vector * 4 + 2 + c], value);
    }
  }
}

template <int kCount>
__device__ void finish_sums(const Arguments& args, int channel, bool with_bias,
                            float (&sums)[kCount]) {
  if (args.channel_scale.present()) {
    apply_by_channel(args, args.channel_scale, channel, sums,
                     [](float x, float y) { return x * y; });
  }
  if (args.bias.present() && with_bias) {
    apply_by_channel(args, args.bias, channel, sums, [](float x, float y) { return x + y; });
  }
}

// Stores one vector of accumulators, of the warp whose tokens start at `origin.token`.
__device__ inline void store_vector(const Arguments& args, Origin origin, int vector,
                                    float4 values) {
  const int channel = origin.channel + vector * 8 + lane_index() % 4 * 2;
  const auto store_pair = [&](int token, float first, float second) {
    if (token >= args.m) return;
    const int64_t row = token * args.out.row_stride;
    if (args.store_by_tma && channel + 1 < args.n) {
      static_cast<uint32_t*>(args.out.data)[(row + channel) / 2] =
          pack_pair(args.out.format, first, second);
      return;
    }
    const int column = static_cast<int>(args.permutation.column_of(channel));
    const int next = column + (1 << args.permutation.log2_repeats);
    if (column < args.n) store_one(args.out, row + column, first);
    if (next < args.n) store_one(args.out, row + next, second);
  };
  store_pair(origin.token + lane_index() / 4, values.x, values.y);
  store_pair(origin.token + lane_index() / 4 + 8, values.z, values.w);
}

template <Format kFormat, int kBoxes, int kCount>
__device__ void store_boxes(const Arguments& args, Origin origin, uint8_t* staging,
                            const float (&sums)[kCount]) {
  const int row = lane_index() % 16;
#pragma unroll
  for (int box = 0; box < kCount / 32; ++box) {
    uint8_t* const buffer = staging + box % kBoxes * kBoxBytes;
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<kBoxes - 1>{});
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* eight = &sums[box * 32 + i * 8];
      const int swizzled_chunk = (2 * i + lane_index() / 16) ^ (row % 8);
      stmatrix_x4(shared_address(buffer) + row * 128 + swizzled_chunk * 16,
                  {pack_pair(kFormat, eight[0], eight[1]), pack_pair(kFormat, eight[2], eight[3]),
                   pack_pair(kFormat, eight[4], eight[5]), pack_pair(kFormat, eight[6], eight[7])});
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (elect_sync()) {
      const int32_t coordinates[] = {origin.channel + box * kBoxChannels, origin.token, 0};
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &args.results, coordinates,
                                buffer);
      ptx::cp_async_bulk_commit_group();
    }
  }
}

// For outputs that TMA cannot write. Passing through shared memory lets the loop stay rolled.
template <int kCount>
__device__ void store_vectors(const Arguments& args, Origin origin, uint8_t* staging,
                              const float (&sums)[kCount]) {
  constexpr int kRound = kBoxBytes / kUnitBytes;
  float4* const own = reinterpret_cast<float4*>(staging) + lane_index();
#pragma unroll 1
  for (int vector = 0; vector < kCount / 4; ++vector) {
#pragma unroll
    for (int first = 0; first < kCount / 4; first += kRound) {
      if (vector != first) continue;
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        const float* four = &sums[(first + i) * 4];
        own[i * kWarpSize] = {four[0], four[1], four[2], four[3]};
      }
    }
    store_vector(args, origin, vector, own[vector % kRound * kWarpSize]);
  }
}

// Stores one warp's share of a part.
template <typename Config, int kCount>
__device__ void store_part(const Arguments& args, Pipeline<Config>& pipeline, int warp, int tile,
                           int part, float (&sums)[kCount]) {
  Origin origin = origin_of<Config>(args, tile);
  origin.token += warp * kBoxTokens;
  origin.channel += part * Config::kPartChannels;
  uint8_t* const staging = pipeline.epilogue + warp * Config::kWarpBoxes * kBoxBytes;
  finish_sums(args, origin.channel, true, sums);
  if (!args.store_by_tma) {
    store_vectors(args, origin, staging, sums);
  } else if (args.out.format == Format::kBFloat16) {
    store_boxes<Format::kBFloat16, Config::kWarpBoxes>(args, origin, staging, sums);
  } else {
    store_boxes<Format::kFloat16, Config::kWarpBoxes>(args, origin, staging, sums);
  }
}

template <typename Config>
__device__ void multiply_prefill(const Arguments& args, Pipeline<Config>& pipeline, int warp) {
  constexpr int kParts = Config::kParts;
  constexpr int kCount = Config::kPartChannels / 2;
  constexpr int kSpans = Config::kPartChannels / Config::kScaleSpan;
  const Work work(args);
  const int token = warp * kBoxTokens + lane_index() / 4;
  const OperandLayout tokens = pipeline.token_rows(warp / kGroupWarps * kWgmmaRows);
  const OperandLayout weights = pipeline.weight_rows(args);
  float sums[kParts][kCount];
  typename Pipeline<Config>::Position at;
  int tile = work.first;

  // A tile's first step stores the tile before it, part by part, and then overwrites the sums.
  const auto take_step = [&](auto is_first) {
    pipeline.wait_until_full(at);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float product[kCount];
      const uint32_t offset =
          pipeline.weight_offset(at) + part * Config::kPartChannels * weights.row_offset;
      start_block_product(product, tokens.advanced(pipeline.token_offset(at)),
                          weights.advanced(offset));
      if (is_first.value && tile != work.first) {
        store_part(args, pipeline, warp, tile - work.stride, part, sums[part]);
      }
      float scales[kSpans][2];
#pragma unroll
      for (int i = 0; i < kSpans * 2; ++i) {
        scales[i / 2][i % 2] = pipeline.weight_scales[at.stage][part * kSpans + i / 2] *
                               pipeline.token_scales[at.stage][token + i % 2 * 8];
      }
      wgmma_wait_group<0>(product);
      if (part == kParts - 1) pipeline.release(args, at.stage);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[part][i] =
            fmaf(product[i], scales[i / 32][i / 2 % 2], is_first.value ? 0.0F : sums[part][i]);
      }
    }
    at.advance();
  };

  cudaGridDependencySynchronize();
  do {
    take_step(std::true_type{});
#pragma unroll 1
    for (int step = work.steps.begin + 1; step < work.steps.end; ++step)
      take_step(std::false_type{});
    tile += work.stride;
  } while (tile < work.end);

  if (args.slices == 1) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      store_part(args, pipeline, warp, tile - work.stride, part, sums[part]);
    }
    // Shared memory must outlive the copies that read it.
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    return;
  }
  const Origin origin = origin_of<Config>(args, work.first);
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    finish_sums(args, origin.channel + part * Config::kPartChannels, work.rank == 0, sums[part]);
  }
  reduce_slices(
      pipeline, args.slices, work.rank, warp, sums, [&](int from_warp, int vector, float4 values) {
        store_vector(args, {origin.token + from_warp * kBoxTokens, origin.channel}, vector, values);
      });
}

template <typename Config>
__global__ void __launch_bounds__(Pipeline<Config>::kThreads, Pipeline<Config>::kBlocksPerSm)
    prefill_kernel(const __grid_constant__ Arguments args) {
  auto& pipeline = Pipeline<Config>::start(args);
  const int warp = warp_index();
  if (warp < kGroupWarps) {
    setmaxnreg_dec<Pipeline<Config>::kLoadRegisters>();
    pipeline.load(args, warp);
  } else {
    setmaxnreg_inc<Pipeline<Config>::kMathRegisters>();
    multiply_prefill(args, pipeline, warp - kGroupWarps);
  }
}

}  // namespace torch_ck::hopper
