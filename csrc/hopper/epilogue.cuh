// How the prefill kernel's sums become results. A warp holds 16 tokens across a run of channels.
#pragma once

#include "hopper/pipeline.cuh"
#include "hopper/reduce.cuh"

namespace torch_ck::hopper {

// Results leave in boxes of one warp's 16 tokens by 64 channels, a 128-byte row of 16-bit values.
inline constexpr int kBoxTokens = 16;
inline constexpr int kBoxChannels = 64;
inline constexpr int kBoxBytes = kBoxTokens * kBoxChannels * 2;

// Combines each sum with a value of its channel. The eight lanes that share channels load an eighth
// each and pass them round.
template <int kCount, typename Combine>
__device__ void apply_by_channel(const Arguments& args, const BlockValues& values, int channel,
                                 float (&sums)[kCount], Combine combine) {
  float own[kCount / 16];
  gather(own, values, 0.0F, [&](int i) {
    const int row = channel + i / 2 * kBoxChannels + lane_index() * 2 + i % 2;
    return index_in(values, min(args.permutation.column_of(row), args.n - 1));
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
__device__ void scale_and_bias(const Arguments& args, int channel, bool with_bias,
                               float (&sums)[kCount]) {
  if (args.channel_scale.present()) {
    apply_by_channel(args, args.channel_scale, channel, sums,
                     [](float x, float y) { return x * y; });
  }
  if (args.bias.present() && with_bias) {
    apply_by_channel(args, args.bias, channel, sums, [](float x, float y) { return x + y; });
  }
}

// Stores one vector of accumulators: two adjacent stored rows, for `token` and 8 more.
__device__ inline void store_vector(const Arguments& args, int token, int channel, float4 values) {
  const int column = static_cast<int>(args.permutation.column_of(channel));
  const int next = 1 << args.permutation.log2_repeats;
  with_format(args.out.format, [&](auto format) {
    auto* const first = element_at<decltype(format)::value>(args.out, token, column);
    auto* const second = first + 8 * args.out.row_stride;
    if (token < args.m && column < args.n) first[0] = values.x;
    if (token < args.m && column + next < args.n) first[next] = values.y;
    if (token + 8 < args.m && column < args.n) second[0] = values.z;
    if (token + 8 < args.m && column + next < args.n) second[next] = values.w;
  });
}

template <Format kFormat, int kBoxes, int kCount>
__device__ void store_boxes(const Arguments& args, Origin origin, uint8_t* staging,
                            const float (&sums)[kCount]) {
  const int row = lane_index() % 16;
#pragma unroll
  for (int first = 0; first < kCount / 32; first += kBoxes) {
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBoxes * 4; ++i) {
      const float* eight = &sums[first * 32 + i * 8];
      const int swizzled_chunk = (i % 4 * 2 + lane_index() / 16) ^ (row % 8);
      stmatrix_x4(shared_address(staging) + i / 4 * kBoxBytes + row * 128 + swizzled_chunk * 16,
                  {pack_pair(kFormat, eight[0], eight[1]), pack_pair(kFormat, eight[2], eight[3]),
                   pack_pair(kFormat, eight[4], eight[5]), pack_pair(kFormat, eight[6], eight[7])});
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (elect_sync()) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int32_t coordinates[] = {origin.channel + (first + box) * kBoxChannels, origin.token,
                                       0};
        ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &args.results, coordinates,
                                  staging + box * kBoxBytes);
      }
      ptx::cp_async_bulk_commit_group();
    }
  }
}

// For outputs that TMA cannot write. Passing through shared memory lets the loop stay rolled.
template <int kCount>
__device__ void store_vectors(const Arguments& args, Origin origin, uint8_t* staging,
                              const float (&sums)[kCount]) {
  constexpr int kRound = kBoxBytes / (kWarpSize * sizeof(float4));
  float4* const own = reinterpret_cast<float4*>(staging) + lane_index();
#pragma unroll 1
  for (int vector = 0; vector < kCount / 4; ++vector) {
#pragma unroll
    for (int first = 0; first < kCount / 4; first += kRound) {
      if (vector != first) continue;
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        const float* four = &sums[(first + i) * 4];
        own[i * kWarpSize] = swap_neighbours({four[0], four[1], four[2], four[3]});
      }
    }
    store_vector(args, origin.token + lane_index() / 4,
                 origin.channel + vector * 8 + lane_index() % 4 * 2,
                 swap_neighbours(own[vector % kRound * kWarpSize]));
  }
}

// Stores one warp's share of one part of a tile. It waits for no other warp.
template <typename Config, int kCount>
__device__ void store_part(const Arguments& args, Pipeline<Config>& pipeline, int warp,
                           Origin origin, int part, float (&sums)[kCount]) {
  origin.token += warp * kBoxTokens;
  origin.channel += part * Config::kPartChannels;
  uint8_t* const staging = pipeline.epilogue + warp * Config::kWarpBoxes * kBoxBytes;
  scale_and_bias(args, origin.channel, true, sums);
  if (!args.store_by_tma) {
    store_vectors(args, origin, staging, sums);
  } else if (args.out.format == Format::kBFloat16) {
    store_boxes<Format::kBFloat16, Config::kWarpBoxes>(args, origin, staging, sums);
  } else {
    store_boxes<Format::kFloat16, Config::kWarpBoxes>(args, origin, staging, sums);
  }
}

// Adds up the cluster's slices of a tile and stores this block's share. A thread takes what four
// lanes held, which is eight adjacent channels of two tokens.
template <typename Config, int kParts, int kCount>
__device__ void reduce_and_store(const Arguments& args, Pipeline<Config>& pipeline, int rank,
                                 int warp, Origin origin, float (&sums)[kParts][kCount]) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    scale_and_bias(args, origin.channel + part * Config::kPartChannels, rank == 0, sums[part]);
  }
  auto inbox = pipeline.inbox(args, rank);
  constexpr int kVectors = decltype(inbox)::kVectors;
  inbox.exchange(warp, sums);
#pragma unroll 1
  for (int item = warp * kWarpSize + lane_index(); item < inbox.owned_pairs() * kVectors;
       item += Config::kMathGroups * kGroupThreads) {
    const int vector = item % kVectors;
    const int token = origin.token + inbox.row_of(item / kVectors);
    const int channel = origin.channel + vector * 8;
    float4 totals[4];
    inbox.add_up(totals, vector, item / kVectors, 0);
    if (!args.store_by_tma) {
#pragma unroll
      for (int i = 0; i < 4; ++i) store_vector(args, token, channel + 2 * i, totals[i]);
    } else if (channel < args.n) {
      uint32_t rows[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        rows[0][i] = pack_pair(args.out.format, totals[i].x, totals[i].y);
        rows[1][i] = pack_pair(args.out.format, totals[i].z, totals[i].w);
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (token + 8 * r >= args.m) continue;
        *reinterpret_cast<uint4*>(element_at<Format::kBFloat16>(
            args.out, token + 8 * r, channel)) = {rows[r][0], rows[r][1], rows[r][2], rows[r][3]};
      }
    }
  }
}

}  // namespace torch_ck::hopper
