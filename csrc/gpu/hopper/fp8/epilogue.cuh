// How the prefill kernel's sums become results. A warp holds 16 tokens across a run of channels.
#pragma once

#include "gpu/hopper/fp8/pipeline.cuh"
#include "gpu/hopper/reduce.cuh"

namespace torch_ck::gpu::hopper {

// Results leave in boxes of one warp's 16 tokens by 64 channels, a 128-byte row of 16-bit values.
inline constexpr int kBoxTokens = 16;
inline constexpr int kBoxChannels = 64;
inline constexpr int kBoxBytes = kBoxTokens * kBoxChannels * 2;

// Combines each sum with a value of its channel. The eight lanes that share channels load an eighth
// each and pass them round.
template <int kCount, typename Combine>
__device__ void apply_by_channel(const Arguments& args, const BlockValues& values, uint32_t first,
                                 int channel, float (&sums)[kCount], Combine combine) {
  float own[2 * ceil_div(2 * kCount, kBoxChannels)];
  gather(own, values, 0.0F, [&](int i) {
    const int row = channel + i / 2 * kBoxChannels + lane_index() * 2 + i % 2;
    return first + index_in(values, min(args.permutation.column_of(row), args.n - 1));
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
__device__ void scale_and_bias(const Arguments& args, int expert, int channel, bool with_bias,
                               float (&sums)[kCount]) {
  if (args.channel_scale.present()) {
    apply_by_channel(args, args.channel_scale, expert * args.experts.scale_stride, channel, sums,
                     [](float x, float y) { return x * y; });
  }
  if (args.bias.present() && with_bias) {
    apply_by_channel(args, args.bias, expert * args.experts.bias_stride, channel, sums,
                     [](float x, float y) { return x + y; });
  }
}

// Stores one vector of accumulators: two adjacent stored rows, for `token` and 8 more.
__device__ inline void store_vector(const Arguments& args, int token, int token_end, int channel,
                                    float4 values) {
  const int column = static_cast<int>(args.permutation.column_of(channel));
  const int next = 1 << args.permutation.log2_repeats;
  with_format(args.out.format, [&](auto format) {
    auto* const first = element_at<decltype(format)::value>(args.out, token, column);
    auto* const second = first + 8 * args.out.row_stride;
    if (token < token_end && column < args.n) first[0] = values.x;
    if (token < token_end && column + next < args.n) first[next] = values.y;
    if (token + 8 < token_end && column < args.n) second[0] = values.z;
    if (token + 8 < token_end && column + next < args.n) second[next] = values.w;
  });
}

// Writes `kChunks` chunks of 16 bytes to each row of a box, under TMA's 128-byte swizzle.
template <Format kFormat, int kChunks>
__device__ void stage_box(uint8_t* box, const float* sums) {
  const int row = lane_index() % kBoxTokens;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    const float* eight = sums + chunk * 4;
    const int swizzled_chunk = (chunk + lane_index() / kBoxTokens) ^ (row % 8);
    stmatrix_x4(shared_address(box) + row * 128 + swizzled_chunk * kChunkBytes,
                {pack_pair(kFormat, eight[0], eight[1]), pack_pair(kFormat, eight[2], eight[3]),
                 pack_pair(kFormat, eight[4], eight[5]), pack_pair(kFormat, eight[6], eight[7])});
  }
}

// For a box that ends short of its size inside the output, where TMA would not clip it.
template <int kChunks>
__device__ void copy_box(const Arguments& args, Origin origin, int first_channel,
                         const uint8_t* box) {
#pragma unroll
  for (int i = 0; i < kChunks * kBoxTokens; i += kWarpSize) {
    const int row = (i + lane_index()) / kChunks;
    const int chunk = (i + lane_index()) % kChunks;
    const int channel = origin.channel + first_channel + chunk * 8;
    const uint4 values = reinterpret_cast<const uint4*>(box)[row * 8 + (chunk ^ row % 8)];
    if (origin.token + row < origin.token_end && channel < args.n) {
      *reinterpret_cast<uint4*>(
          element_at<Format::kBFloat16>(args.out, origin.token + row, channel)) = values;
    }
  }
}

template <Format kFormat, typename Config, int kCount>
__device__ void store_boxes(const Arguments& args, Origin origin, uint8_t* staging,
                            const float (&sums)[kCount]) {
  constexpr int kBoxSums = kBoxChannels / 2;
  constexpr int kWholeBoxes = kCount / kBoxSums;
  constexpr int kBoxes = Config::kWarpBoxes;
  const auto wait_for_staging = [] {
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    __syncwarp();
  };
  if constexpr (constexpr int kChunks = kCount % kBoxSums / 4; kChunks > 0) {
    wait_for_staging();
    stage_box<kFormat, kChunks>(staging, &sums[kWholeBoxes * kBoxSums]);
    __syncwarp();
    copy_box<kChunks>(args, origin, kWholeBoxes * kBoxChannels, staging);
  }
#pragma unroll
  for (int first = 0; first < kWholeBoxes; first += kBoxes) {
    wait_for_staging();
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      stage_box<kFormat, 8>(staging + box * kBoxBytes, &sums[(first + box) * kBoxSums]);
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (Config::kGrouped && origin.token + kBoxTokens > origin.token_end) {
#pragma unroll 1
      for (int box = 0; box < kBoxes; ++box) {
        copy_box<8>(args, origin, (first + box) * kBoxChannels, staging + box * kBoxBytes);
      }
    } else if (elect_sync()) {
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
      for (int i = 0; i < lesser(kRound, kCount / 4 - first); ++i) {
        const float* four = &sums[(first + i) * 4];
        own[i * kWarpSize] = swap_neighbours({four[0], four[1], four[2], four[3]});
      }
    }
    store_vector(args, origin.token + lane_index() / 4, origin.token_end,
                 origin.channel + vector * 8 + lane_index() % 4 * 2,
                 swap_neighbours(own[vector % kRound * kWarpSize]));
  }
}

// Stores one warp's share of one part of a tile. It waits for no other warp.
template <typename Config, int kCount>
__device__ void store_part(const Arguments& args, Pipeline<Config>& pipeline, int warp,
                           Origin origin, int part, float (&sums)[kCount]) {
  origin.token += warp * kBoxTokens;
  if (origin.token >= origin.token_end) return;
  origin.channel += part * Config::kPartChannels;
  uint8_t* const staging = pipeline.epilogue + warp * Config::kWarpBoxes * kBoxBytes;
  if (!args.store_is_plain) {
    scale_and_bias(args, origin.expert, origin.channel, true, sums);
    if (!args.store_by_tma) {
      store_vectors(args, origin, staging, sums);
      return;
    }
    if (args.out.format == Format::kFloat16) {
      store_boxes<Format::kFloat16, Config>(args, origin, staging, sums);
      return;
    }
  }
  store_boxes<Format::kBFloat16, Config>(args, origin, staging, sums);
}

// Adds up the cluster's slices of a tile and stores this block's share. A thread takes what four
// lanes held, which is eight adjacent channels of two tokens.
template <typename Config, int kParts, int kCount>
__device__ void reduce_and_store(const Arguments& args, Pipeline<Config>& pipeline, int rank,
                                 int warp, Origin origin, float (&sums)[kParts][kCount]) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    scale_and_bias(args, origin.expert, origin.channel + part * Config::kPartChannels, rank == 0,
                   sums[part]);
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
      for (int i = 0; i < 4; ++i)
        store_vector(args, token, origin.token_end, channel + 2 * i, totals[i]);
    } else if (channel < args.n) {
      uint32_t rows[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        rows[0][i] = pack_pair(args.out.format, totals[i].x, totals[i].y);
        rows[1][i] = pack_pair(args.out.format, totals[i].z, totals[i].w);
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (token + 8 * r >= origin.token_end) continue;
        *reinterpret_cast<uint4*>(element_at<Format::kBFloat16>(
            args.out, token + 8 * r, channel)) = {rows[r][0], rows[r][1], rows[r][2], rows[r][3]};
      }
    }
  }
}

// The math warps of the whole grid write zeros to the rows that no expert has.
template <typename Config>
__device__ int count_tiles_and_clear_rest(const Arguments& args, int warp) {
  constexpr int kWarps = Pipeline<Config>::kMathWarps;
  GroupedTiles<Config> tiles(args);
  tiles.take_all_experts();
  const int halves = bits_of(args.out.format) / 16;  // of a 32-bit word, to an element
#pragma unroll 1
  for (int64_t row = tiles.rows_so_far() + int64_t{blockIdx.x} * kWarps + warp; row < args.m;
       row += int64_t{gridDim.x} * kWarps) {
    auto* const start = static_cast<uint16_t*>(args.out.data) + row * args.out.row_stride * halves;
    if (args.store_by_tma) {
      for (int i = lane_index(); i < args.n / 8; i += kWarpSize) {
        reinterpret_cast<uint4*>(start)[i] = {};
      }
    } else {
      for (int64_t i = lane_index(); i < int64_t{args.n} * halves; i += kWarpSize) start[i] = 0;
    }
  }
  return tiles.tiles_so_far();
}

}  // namespace torch_ck::gpu::hopper
