// The kernel for many tokens. Each math warpgroup takes 64 tokens across the whole tile.
//
// Every K block's product must be scaled and added in fp32, and the tensor cores must not wait for
// that. A narrow tile has the registers to keep a second product in flight. On a wide one the two
// warpgroups take turns. A finished tile is stored while the next one's first product is under way.
#pragma once

#include "hopper/epilogue.cuh"
#include "hopper/pipeline.cuh"

namespace torch_ck::hopper {

template <int tokens, int channels, int scale_span, bool grouped>
struct PrefillConfig {
  static constexpr int kTokens = tokens;
  static constexpr int kChannels = channels;
  static constexpr int kScaleSpan = scale_span;
  static constexpr bool kDecode = false;
  static constexpr bool kGrouped = grouped;
  static constexpr int kMathGroups = tokens / kWgmmaRows;
  // Sums and products together may take 192 registers.
  static constexpr bool kTwoProducts = channels <= 128 && kMathGroups == 2;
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
  float2 token_scales;
  float weight_scales[Config::kChannels / Config::kScaleSpan];
};

template <typename Config>
  requires(!Config::kDecode)
__device__ void multiply(const Arguments& args, Pipeline<Config>& pipeline, int warp) {
  using Position = typename Pipeline<Config>::Position;
  using Product = PrefillProduct<Config>;
  constexpr int kParts = Config::kParts;
  constexpr int kCount = Config::kPartChannels / 2;
  constexpr bool kOrdered = Config::kMathGroups == 2 && !Config::kTwoProducts && kParts == 1;
  const Work work(args);
  const int tiles = Config::kGrouped ? count_tiles_and_clear_rest<Config>(args, warp) : args.tiles;
  if (Config::kGrouped && work.first >= tiles) return;
  const int steps = work.steps.end - work.steps.begin;
  const int group = warp / kGroupWarps;
  const int slot = pinned(warp * kBoxTokens + lane_index() / 4 * 2);
  const OperandLayout tokens = pipeline.token_rows(group * kWgmmaRows);
  const OperandLayout weights = pipeline.weight_rows(args);
  const uint32_t partner = pipeline.partner_barrier(args, work);
  float sums[kParts][kCount];
  Position following;
  bool known_full = false;

  // Scales are read first: a read from shared memory would wait behind this warp's own wgmmas.
  const auto start = [&](Product& product, Position at, int part) {
    if (part == 0) {
      pipeline.wait_until_full(at, known_full);
      product.token_scales =
          *reinterpret_cast<const float2*>(&pipeline.token_scales[at.stage][slot]);
#pragma unroll
      for (int i = 0; i < Config::kChannels / Config::kScaleSpan; ++i) {
        product.weight_scales[i] = pipeline.weight_scales[at.stage][i];
      }
    }
    const uint32_t offset =
        pipeline.weight_offset(at) + part * Config::kPartChannels * weights.row_offset;
    if (kOrdered) bar_sync(1 + group, 2 * kGroupThreads);
    wgmma_fence();
    block_product(product.values[0], tokens.advanced(pipeline.token_offset(at)),
                  weights.advanced(offset));
    wgmma_commit_group();
    if (kOrdered) bar_arrive(2 - group, 2 * kGroupThreads);
    if (part == kParts - 1) {
      following = at.next();
      known_full = pipeline.is_full(following);
    }
  };

  const auto finish = [&](Product& product, Position at, auto pending, int part) {
    wgmma_wait_group<decltype(pending)::value>(product.values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float token_scale = i / 2 % 2 == 0 ? product.token_scales.x : product.token_scales.y;
      const float scale =
          token_scale * product.weight_scales[(part * kCount + i) * 2 / Config::kScaleSpan];
      sums[part][i] += product.values[0][i] * scale;
    }
    if (part == kParts - 1) pipeline.release(at, partner);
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
  // Leaves the step's last part under way.
  const auto start_step = [&](Product& product, bool is_first) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part > 0) finish(product, at, Pending<0>{}, part - 1);
      start(product, at, part);
      if (is_first) store_previous(part);
    }
  };
  const auto finish_step = [&](Product& product) {
    finish(product, at, Pending<0>{}, kParts - 1);
    at = following;
  };

  // A warpgroup without tokens in a tile only keeps the ring moving after the first step.
  const auto is_idle = [&] {
    return Config::kMathGroups == 2 && origin.token + group * kWgmmaRows >= origin.token_end;
  };
  const auto skip_steps = [&] {
#pragma unroll 1
    for (int step = 1; step < steps; ++step, at.advance()) {
      pipeline.wait_until_full(at);
      if (kOrdered) bar_sync(1 + group, 2 * kGroupThreads);
      if (kOrdered) bar_arrive(2 - group, 2 * kGroupThreads);
      pipeline.release(at, partner);
    }
    known_full = false;
  };

  if (kOrdered && group == 1) bar_arrive(1, 2 * kGroupThreads);
  // A full stage says that the kernel before has finished, so these warps need not ask.
  do {
    if constexpr (Config::kTwoProducts) {
      overlap_steps<Product>(
          at, [&](Product& product, Position from) { start(product, from, 0); },
          [&](Product& product, Position from, auto pending) { finish(product, from, pending, 0); },
          [&] {
            store_previous(0);
            return is_idle() ? 1 : steps;
          });
    } else {
      // The loop turns while a product is under way, so that the tensor cores hide its overhead.
      Product product;
      start_step(product, true);
#pragma unroll 1
      for (int left = is_idle() ? 0 : steps - 1; left > 0; --left) {
        finish_step(product);
        start_step(product, false);
      }
      finish_step(product);
    }
    if (is_idle()) skip_steps();
    tile += work.stride;
  } while (tile < tiles);

  if (args.slices.value > 1) {
    reduce_and_store(args, pipeline, work.rank, warp, origin, sums);
    return;
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    store_part(args, pipeline, warp, origin, part, sums[part]);
  // Shared memory must outlive the copies that read it.
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
}

}  // namespace torch_ck::hopper
