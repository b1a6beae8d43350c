// Either product of a mixture on wgmma. The first gathers its tokens, and applies the activation
// and the next quantization to its sums; the second writes a row for each pair, which combine()
// adds.
//
// Tile: 256 weight rows by 16 to 128 of one expert's tokens. The rows are two parts of 128, gate
// and up in the first product. The product is transposed, so that the tokens take wgmma's flexible
// side, and each tile runs the loop of its own width. Each of two math warp groups then takes 64
// rows of both parts. Only long FP8 tiles (wide.cuh) are not transposed.
//
// A third warp group loads: weights by TMA, tokens and scales by cp.async. The grid is persistent,
// with one block to an SM, or two of the kernel for short tiles.
//
// Shared memory: a ring of 3 to 8 stages, each one K block of 128 of the weights and the tokens;
// the scales; and for FP8 the activations of 32 tokens.
#pragma once

#include "gpu/moe/hopper/epilogue.cuh"
#include "gpu/moe/hopper/loads.cuh"
#include "gpu/moe/hopper/packed.cuh"
#include "gpu/moe/hopper/wide.cuh"

namespace torch_ck::gpu::hopper::mixture {

inline constexpr int kThreads = 3 * kGroupThreads;

// Both operands come from shared memory. Each K block's product is scaled and added in fp32, while
// the other warp group has the tensor cores.
template <Format kInput, int kWidth>
__device__ void multiply_fp8(const Arguments& args, int warp, StageCursor& at,
                             float (&sums)[2][kWidth / 2]) {
  constexpr int kUnits = kWidth / kUnitM;
  const OperandLayout layout =
      args.product.weights.first.b.preshuffled ? chunk_columns(kHalfN) : swizzled_rows();
  const uint32_t first_stage = shared_address(stage_at(args, 0));
  const OperandLayout weights =
      layout.placed_at(first_stage + warp / kGroupWarps * kWgmmaRows * layout.row_offset * 16);
  const OperandLayout tokens =
      token_layout(Family::kFp8).placed_at(first_stage + weight_bytes(Family::kFp8));
#pragma unroll 1
  for (int step = k_blocks(args.product.k()); step > 0; --step, at.advance(args.stages)) {
    const uint32_t offset = at.stage * (args.stage_bytes / 16);
    const StageScales& scales = stage_scales(args, at.stage);
    const auto* token_scales = reinterpret_cast<const float4*>(scales.tokens) + lane_index() % 4;
    mbarrier_wait(&control().full[at.stage], at.phase);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const float weight_scale = scales.weights[weight_slot(warp) + weight_slot(part * kMathWarps)];
      float factors[kUnits][4];
      // Read first, as a later read would wait behind the wgmmas.
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit)
        *reinterpret_cast<float4*>(factors[unit]) = token_scales[4 * unit];

      ProductOf<kInput> product[kWidth / 2];
      wgmma_fence();
      block_product(product, weights.advanced(offset + part * kHalfN * kBlockBytes / 16),
                    tokens.advanced(offset));
      wgmma_commit_group();
#pragma unroll
      for (int i = 0; i < 4 * kUnits; ++i) pin(factors[i / 4][i % 4] *= weight_scale);
      wgmma_wait_group<0>();
      fence_registers(product);

#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& sum = sums[part][8 * unit + i];
          sum = __builtin_fmaf(static_cast<float>(product[8 * unit + i]),
                               factors[unit][i / 4 * 2 + i % 2], sum);
        }
      }
    }
    release(&control().empty[at.stage]);
  }
}

// Runs the narrowest loop that holds the tile's tokens.
template <Family kFamily, Format kInput, int kWidth = kUnitM, int kCount>
__device__ __forceinline__ void multiply(const Arguments& args, int tokens, int warp,
                                         PackedRow (&rows)[2][2], Progress& at,
                                         float (&sums)[2][kCount]) {
  if constexpr (kWidth < 2 * kCount) {
    if (tokens > kWidth)
      return multiply<kFamily, kInput, kWidth + kUnitM>(args, tokens, warp, rows, at, sums);
  }
  float own[2][kWidth / 2] = {};
  if constexpr (kFamily == Family::kFp8) {
    multiply_fp8<kInput, kWidth>(args, warp, at.stage, own);
  } else if constexpr (kFamily == Family::kFineInt4) {
    multiply_groups<kInput, kWidth, 2 * kCount>(args, rows, at, own);
  } else {
    multiply_packed<kFamily, kInput, kWidth, 2 * kCount>(args, warp, rows, at, own);
  }
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    sums[i / kCount][i % kCount] =
        i % kCount < kWidth / 2 ? own[i / kCount][i % kCount % (kWidth / 2)] : 0;
  }
}

template <Family kFamily, Format kInput, int kMostWidth>
__device__ __forceinline__ void run_transposed_tile(const Arguments& args, Tile tile, int warp,
                                                    Progress& at) {
  constexpr float kUnit = kSumUnit<kFamily, kInput>;
  PackedRow rows[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    rows[i / 2][i % 2] =
        PackedRow::of<kFamily>(args, tile, own_row<kFamily>(args, warp, i / 2, i % 2));
  float sums[2][kMostWidth / 2];
  multiply<kFamily, kInput>(args, uniform(tile.m), warp, rows, at, sums);

  tile = kept_tile(warp);
  if (args.is_first) {
    activate_and_store<kFamily, kInput>(args, tile, warp, kUnit, sums);
  } else if (args.out.format == Format::kBFloat16) {
    store_outputs<kFamily, Format::kBFloat16>(args, tile, warp, kUnit, sums);
  } else {
    store_outputs<kFamily, Format::kFloat32>(args, tile, warp, kUnit, sums);
  }
}

// Blocks that start early land on any SM. Taking its number for a place gives neighbouring tiles to
// neighbouring SMs, whose requests merge before L2, and spreads the last round over all SMs.
__device__ inline int claim_place(const Arguments& args) {
  const auto blocks = static_cast<int>(gridDim.x);
  const int processors = min(args.processors, blocks);
  int place = static_cast<int>(ptx::get_sreg_smid() % processors);
  while (atomicExch(&args.claims[place], 1) != 0) {
    place = place + processors < blocks ? place + processors : (place + 1) % processors;
  }
  return place;
}

template <Family kFamily>
__device__ void set_up(const Arguments& args) {
  constexpr int kCopyingWarps = kTokenWarps + (kFamily == Family::kFp8 ? 1 : 0);
  const auto thread = static_cast<int>(threadIdx.x);
  if (thread < kMostStages) {
    ptx::mbarrier_init(&control().full[thread], 1 + kCopyingWarps * kWarpSize);
    ptx::mbarrier_init(&control().empty[thread], kMathWarps * kWarpSize);
  }
  if (thread < 2) {
    ptx::mbarrier_init(&control().buffer_full[thread], int{kWarpSize});
    ptx::mbarrier_init(&control().buffer_empty[thread], kMathWarps * kWarpSize);
  }
  if (thread == kWarpSize) prefetch_tensormap(args.weights);
  if (kFamily == Family::kFp8 && thread < 16 * args.stages) {
    stage_scales(args, thread / 16).weights[thread % 16] = kNoScale;
  }
  ptx::fence_proxy_async(ptx::space_shared);
  // The first product lets the second start only once the sorting and all before it have ended. So
  // the second may read the tiles and its weights early, and only its tokens wait.
  if (args.is_first) wait_for_prior_kernel();
  if (thread == 0) control().place = claim_place(args);
  if (thread == kWarpSize) prefetch_l1(args.entry_count);
  __syncthreads();
}

template <Family kFamily, Format kInput, int kMostM>
__global__ void __launch_bounds__(kThreads, kMostM == kShortTileM ? 2 : 1)
    product_kernel(const __grid_constant__ Arguments args) {
  set_up<kFamily>(args);
  const int warp = warp_index() - kGroupWarps;
  if (warp < 0) {
    setmaxnreg_dec<kMostM == kShortTileM ? 32 : 40>();
    if (warp == -4) {
      if (elect_sync()) load_weights<kFamily>(args);
    } else if (warp == -1 && kFamily != Family::kFp8) {
      if constexpr (kFamily != Family::kFp8) load_scale_buffers<kFamily>(args);
    } else {
      wait_for_prior_kernel();
      release_next_kernel();
      if (warp == -1) {
        load_stage_scales(args);
      } else {
        load_tokens<kFamily, kMostM>(args, warp + 3);
      }
    }
    cp_async_wait_all();
  } else {
    setmaxnreg_inc<kMostM == kShortTileM ? 104 : 232>();
    Progress at;
    if (takes_turns(kFamily, kMostM) && warp >= kGroupWarps) pass_turn(warp);
    for (bool more = control().place < *args.entry_count * args.n_tiles; more;) {
      mbarrier_wait(&control().full[at.stage.stage], at.stage.phase);
      const Tile tile = control().tiles[at.stage.stage];
      __syncwarp();
      if (lane_index() == 0) control().kept[warp] = tile;
      __syncwarp();
      if (kFamily == Family::kFp8 && uniform(tile.m) > kMostTransposedFp8M) {
        run_wide_tile<kInput>(args, warp, at.stage);
      } else {
        constexpr int kMostWidth = kFamily == Family::kFp8 ? kMostTransposedFp8M : kMostM;
        run_transposed_tile<kFamily, kInput, kMostWidth>(args, tile, warp, at);
      }
      more = uniform(int{control().kept[warp].is_last}) == 0;
    }
    if (takes_turns(kFamily, kMostM) && warp < kGroupWarps) await_turn(warp);
  }
}

}  // namespace torch_ck::gpu::hopper::mixture
