// The kernel for few tokens. It computes the transposed product: weights take wgmma's fixed 64
// rows, and tokens its flexible side, so hardly any work is padding and the weights set the pace.
#pragma once

#include "gpu/hopper/fp8/pipeline.cuh"
#include "gpu/hopper/reduce.cuh"

namespace torch_ck::gpu::hopper {

template <int tokens, int channels, int scale_span>
struct DecodeConfig {
  static constexpr int kTokens = tokens;
  static constexpr int kChannels = channels;
  static constexpr int kScaleSpan = scale_span;
  static constexpr bool kDecode = true;
  static constexpr bool kGrouped = false;
  static constexpr int kMathGroups = 1;
  static constexpr int kParts = channels / kWgmmaRows;
  static constexpr int kBlocksPerSm = 2;
  __device__ static int token_in_slot(int slot) { return slot; }

  // An inbox of its own saves split-K a cluster barrier.
  static constexpr int kEpilogueBytes = inbox_bytes(kGroupWarps, kParts* tokens / 8);
};

// Stores one vector of accumulators: two adjacent tokens of the stored rows `channel` and 8 more.
template <Format kFormat>
__device__ void store_transposed(const Arguments& args, int token, int channel, float4 values) {
  const int column = static_cast<int>(args.permutation.column_of(channel));
  const int far = 8 << args.permutation.log2_repeats;
  Element<kFormat>* const first = element_at<kFormat>(args.out, token, column);
  Element<kFormat>* const second = first + args.out.row_stride;
  if (token < args.m && column < args.n) first[0] = values.x;
  if (token + 1 < args.m && column < args.n) second[0] = values.y;
  if (token < args.m && column + far < args.n) first[far] = values.z;
  if (token + 1 < args.m && column + far < args.n) second[far] = values.w;
}

// Stores the thread's own sums or, under split-K, its share of the inbox's totals.
template <Format kFormat, typename Inbox, int kParts, int kCount>
__device__ void store_tile(const Arguments& args, const Inbox& inbox, Origin origin, int warp,
                           const float (&sums)[kParts][kCount]) {
  constexpr int kVectors = Inbox::kVectors;
  constexpr int kPartVectors = kCount / 4;
  const auto store = [&](int vector, int row, float4 values) {
    store_transposed<kFormat>(args, origin.token + vector % kPartVectors * 8 + lane_index() % 4 * 2,
                              origin.channel + vector / kPartVectors * kWgmmaRows + row, values);
  };
  if (args.slices.value == 1) {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      store(vector, warp * 16 + lane_index() / 4, vector_of(sums, vector));
    }
    return;
  }
  // A warp takes one vector of eight pairs at a time.
#pragma unroll 1
  for (uint32_t unit = warp;; unit += kGroupWarps) {
    const int pair = unit / kVectors * kWarpPairs + lane_index() / 4;
    if (pair >= inbox.owned_pairs()) return;
    float4 total[1];
    inbox.add_up(total, unit % kVectors, pair, lane_index() % 4);
    store(unit % kVectors, inbox.row_of(pair), total[0]);
  }
}

// One K block's product, and the scales that it is waiting for.
template <int kParts, int kTokens>
struct DecodeProduct {
  float values[kParts][kTokens / 2];
  float2 token_scales[kTokens / 8];
  float weight_scales[2 * kParts];
};

template <typename Config>
  requires(Config::kDecode)
__device__ void multiply(const Arguments& args, Pipeline<Config>& pipeline, int warp) {
  using Position = typename Pipeline<Config>::Position;
  constexpr int kParts = Config::kParts;
  constexpr int kCount = Config::kTokens / 2;
  using Product = DecodeProduct<kParts, Config::kTokens>;
  const Work work(args);
  const OperandLayout tokens = pipeline.token_rows(0);
  const OperandLayout weights = pipeline.weight_rows(args);
  auto inbox = pipeline.inbox(args, work.slice);
  const int lane_token = pinned(lane_index() % 4 * 2);
  const int row = warp * 16 + lane_index() / 4;
  // This thread has two channels in each part.
  const auto channel_of = [&](int i) { return i / 2 * kWgmmaRows + i % 2 * 8 + row; };
  float sums[kParts][kCount];
  bool known_full = false;

  // Scales are read first: a read from shared memory would wait behind this warp's own wgmmas.
  const auto start = [&](Product& product, Position at) {
    pipeline.wait_until_full(at, known_full);
#pragma unroll
    for (int v = 0; v < kCount / 4; ++v) {
      product.token_scales[v] =
          *reinterpret_cast<const float2*>(&pipeline.token_scales[at.stage][v * 8 + lane_token]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      product.weight_scales[i] =
          pipeline.weight_scales[at.stage][Config::kScaleSpan == 1 ? channel_of(i) : i / 2];
    }
    wgmma_fence();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint32_t offset = pipeline.weight_offset(at) + part * kWgmmaRows * weights.row_offset;
      block_product(product.values[part], weights.advanced(offset),
                    tokens.advanced(pipeline.token_offset(at)));
    }
    wgmma_commit_group();
    known_full = pipeline.is_full(at.next());
  };

  const auto finish = [&](Product& product, Position at, auto pending) {
    wgmma_wait_group<decltype(pending)::value>(product.values);
    pipeline.release(at, 0);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float2 token_scales = product.token_scales[i / 4];
        const float scale = (i % 2 == 0 ? token_scales.x : token_scales.y) *
                            product.weight_scales[2 * part + i / 2 % 2];
        sums[part][i] += product.values[part][i] * scale;
      }
    }
  };

  Position at;
  Origin origin;
  for (int tile = work.first; DenseTiles<Config>(args).locate(tile, origin); tile += work.stride) {
    const auto column_of = [&](int i) {
      return min(args.permutation.column_of(origin.channel + channel_of(i)), args.n - 1);
    };
    float channel_scales[2 * kParts];
    float biases[2 * kParts];
    cudaGridDependencySynchronize();
    gather(channel_scales, args.channel_scale, 1.0F,
           [&](int i) { return index_in(args.channel_scale, column_of(i)); });
    gather(biases, args.bias, 0.0F, [&](int i) { return index_in(args.bias, column_of(i)); });

    overlap_steps<Product>(work.steps.end - work.steps.begin, at, start, finish,
                           [&] { clear(sums); });

#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int own = 2 * part + i / 2 % 2;
        sums[part][i] =
            sums[part][i] * channel_scales[own] + (work.slice == 0 ? biases[own] : 0.0F);
      }
    }
    if (args.slices.value > 1) inbox.exchange(warp, sums);
    with_format(args.out.format, [&](auto format) {
      store_tile<decltype(format)::value>(args, inbox, origin, warp, sums);
    });
  }
}

}  // namespace torch_ck::gpu::hopper
