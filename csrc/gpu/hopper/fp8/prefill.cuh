// The kernel for many tokens. Each math warpgroup takes 64 tokens across the whole tile.
//
// Every K block's product must be scaled and added in fp32, and the tensor cores must not wait for
// that. A narrow tile has the registers to keep a second product in flight. On a wide one the two
// warpgroups take turns. A finished tile is stored while the next one's first product is under way.
#pragma once

#include "gpu/hopper/fp8/epilogue.cuh"
#include "gpu/hopper/fp8/pipeline.cuh"

namespace torch_ck::gpu::hopper {

template <int tokens, int channels, int scale_span, int blocks_per_sm, bool grouped>
struct PrefillConfig {
  static constexpr int kTokens = tokens;
  static constexpr int kChannels = channels;
  static constexpr int kScaleSpan = scale_span;
  static constexpr bool kDecode = false;
  static constexpr bool kGrouped = grouped;
  static constexpr int kMathGroups = tokens / kWgmmaRows;
  static constexpr int kBlocksPerSm = blocks_per_sm;
  // Sums and products together may take 192 registers.
  static constexpr bool kTwoProducts = channels <= 128;
  static constexpr int kParts = channels > 192 ? 2 : 1;
  static constexpr int kPartChannels = channels / kParts;
  static constexpr int kWarpBoxes = kMathGroups == 1 ? 1 : greater(1, kPartChannels / kBoxChannels);
  static constexpr int kEpilogueBytes = kMathGroups * kGroupWarps * kWarpBoxes * kBoxBytes;

  // A thread's two tokens are eight apart. Their scales lie side by side, and take one read.
  __device__ static int token_in_slot(int slot) {
    return (slot & ~15) + (slot & 1) * 8 + (slot & 15) / 2;
  }
};

// One K block's product for one part, and the scales that it is waiting for.
template <typename Config>
struct PrefillProduct {
  float values[1][Config::kPartChannels / 2];
  float scales[Config::kChannels / Config::kScaleSpan][2];
};

template <typename Config>
  requires(!Config::kDecode)
__device__ __forceinline__ void multiply(const Arguments& args, Pipeline<Config>& pipeline,
                                         int warp) {
  using Position = typename Pipeline<Config>::Position;
  using Product = PrefillProduct<Config>;
  constexpr int kParts = Config::kParts;
  constexpr int kCount = Config::kPartChannels / 2;
  constexpr int kSpans = Config::kChannels / Config::kScaleSpan;
  const Work work(args);
  const int tiles = Config::kGrouped ? count_tiles_and_clear_rest<Config>(args, warp) : args.tiles;
  if (Config::kGrouped && work.first >= tiles) return;
  const int steps = work.steps.end - work.steps.begin;
  const int first_token = warp / kGroupWarps * kWgmmaRows;
  const OperandLayout tokens = pipeline.token_rows(first_token);
  const OperandLayout weights = pipeline.weight_rows(args);
  const uint32_t partner = pipeline.partner_barrier(args);
  const int slot = pinned(warp * kBoxTokens + lane_index() / 4 * 2);
  float sums[kParts][kCount];

  // Scales are read first: a read from shared memory would wait behind this warp's own wgmmas.
  const auto start = [&](Product& product, Position at, int part) {
    float2 token_scales;
    float weight_scales[kSpans];
    if (part == 0) {
      pipeline.wait_until_full(at);
      token_scales = *reinterpret_cast<const float2*>(&pipeline.token_scales[at.stage][slot]);
#pragma unroll
      for (int i = 0; i < kSpans; ++i) weight_scales[i] = pipeline.weight_scales[at.stage][i];
    }
    const uint32_t offset =
        pipeline.weight_offset(at) + part * Config::kPartChannels * weights.row_offset;
    wgmma_fence();
    block_product(product.values[0], tokens.advanced(pipeline.token_offset(at)),
                  weights.advanced(offset));
    wgmma_commit_group();
    if (part == 0) {
#pragma unroll
      for (int i = 0; i < kSpans; ++i) {
        pin(product.scales[i][0] = token_scales.x * weight_scales[i]);
        pin(product.scales[i][1] = token_scales.y * weight_scales[i]);
      }
    }
  };

  const auto add = [&](const Product& product, int part) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int span = (part * kCount + i) * 2 / Config::kScaleSpan;
      pin(sums[part][i] += product.values[0][i] * product.scales[span][i / 2 % 2]);
    }
  };

  Position at;
  int tile = work.first;
  Origin origin = {};
  const auto store_previous = [&](int part) {
    if (tile != work.first) store_part(args, pipeline, warp, origin, part, sums[part]);
    if (part == kParts - 1) origin = pipeline.origin(args, at);
#pragma unroll
    for (float& sum : sums[part]) sum = 0;
  };

  // From one product's end to the next one's start every cycle counts, and a taken branch costs
  // dozens. With the multiply-adds and the next wait in one run of code, the assembler overlaps
  // them.
  const auto take_turn = [&](bool is_first) {
    Product product;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      start(product, at, part);
      if (is_first) store_previous(part);
      const Position next = at.next();
      wgmma_wait_group<0>(product.values);
      if (part == kParts - 1) {
        pipeline.release(at, partner);
        at = next;
      }
      add(product, part);
    }
  };

  // A full stage says that the kernel before has finished, so these warps need not ask.
  do {
    if constexpr (Config::kTwoProducts) {
      overlap_steps<Product>(
          steps, at, [&](Product& product, Position from) { start(product, from, 0); },
          [&](Product& product, Position from, auto pending) {
            wgmma_wait_group<decltype(pending)::value>(product.values);
            pipeline.release(from, partner);
            add(product, 0);
          },
          [&] { store_previous(0); });
    } else {
      take_turn(true);
      int left = steps - 1;
      if (origin.token + first_token < origin.token_end) {
        constexpr int kUnrolled = Config::kChannels < 176 ? 3 : 2;  // more would spill
#pragma unroll 1
        for (; left >= kUnrolled; left -= kUnrolled) {
#pragma unroll
          for (int i = 0; i < kUnrolled; ++i) take_turn(false);
        }
#pragma unroll 1
        for (; left > 0; --left) take_turn(false);
      } else {
        // A warpgroup without tokens only keeps the ring moving.
#pragma unroll 1
        for (; left > 0; --left, at.advance()) {
          pipeline.wait_until_full(at);
          pipeline.release(at, partner);
        }
      }
    }
  } while ((tile += work.stride) < tiles);

  if (args.slices.value > 1) {
    reduce_and_store(args, pipeline, work.slice, warp, origin, sums);
    return;
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    store_part(args, pipeline, warp, origin, part, sums[part]);
  // Shared memory must outlive the copies that read it.
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
}

}  // namespace torch_ck::gpu::hopper
