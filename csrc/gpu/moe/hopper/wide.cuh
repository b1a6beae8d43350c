// FP8 tiles of more than 64 tokens, which are not transposed: a warp group takes 64 tokens by both
// parts. A thread then needs two token scales in place of 32, and four lanes hold a token's whole
// row. In each part, sum 4v + 2r + c belongs to token r and to weight row 8v + 2(lane % 4) + c.
// The bits are those of a transposed tile, since a token may fall into either.
#pragma once

#include "gpu/moe/hopper/epilogue.cuh"

namespace torch_ck::gpu::hopper::mixture {

inline constexpr int kWideCount = kHalfN / 2;
using WideSums = float[2][kWideCount];

__device__ inline int own_token(int warp, int r) { return 16 * warp + 8 * r + lane_index() / 4; }

template <Format kInput>
__device__ void multiply_wide(const Arguments& args, int warp, StageCursor& at, WideSums& sums) {
  constexpr int kSpans = kHalfN / kWideScaleRows;
  const uint32_t first_stage = shared_address(stage_at(args, 0));
  const OperandLayout weights =
      (args.product.weights.first.b.preshuffled ? chunk_columns(kHalfN) : swizzled_rows())
          .placed_at(first_stage);
  const OperandLayout tokens = swizzled_rows().placed_at(
      first_stage + weight_bytes(Family::kFp8) + warp / kGroupWarps * kWgmmaRows * kBlockBytes);
  const int slot = pinned(token_slot(own_token(warp, 0)));
  const auto take_turn = [&] {
    const uint32_t offset = at.stage * (args.stage_bytes / 16);
    const StageScales& scales = stage_scales(args, at.stage);
    mbarrier_wait(&control().full[at.stage], at.phase);
    const float token_scales[] = {scales.tokens[slot], scales.tokens[slot + 2]};
    float weight_scales[2][kSpans];
    *reinterpret_cast<float4*>(weight_scales) = *reinterpret_cast<const float4*>(scales.weights);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      ProductOf<kInput> product[kWideCount];
      wgmma_fence();
      block_product(product, tokens.advanced(offset),
                    weights.advanced(offset + part * kHalfN * kBlockBytes / 16));
      wgmma_commit_group();
      float factors[kSpans][2];
#pragma unroll
      for (int i = 0; i < 2 * kSpans; ++i)
        pin(factors[i / 2][i % 2] = token_scales[i % 2] * weight_scales[part][i / 2]);
      wgmma_wait_group<0>();
      fence_registers(product);
      if (part == 1) release(&control().empty[at.stage]);
#pragma unroll
      for (int i = 0; i < kWideCount; ++i) {
        const float factor = factors[2 * i / kWideScaleRows][i / 2 % 2];
        pin(sums[part][i] = __builtin_fmaf(static_cast<float>(product[i]), factor, sums[part][i]));
      }
    }
    at.advance(args.stages);
  };
  // A taken branch between two turns costs dozens of cycles.
  int left = k_blocks(args.product.k());
#pragma unroll 1
  for (; left >= 2; left -= 2) {
    take_turn();
    take_turn();
  }
  if (left > 0) take_turn();
}

// Each thread looks up one weight row's terms for all.
__device__ inline void finish_wide(const Arguments& args, const Tile& tile, int warp,
                                   WideSums& sums) {
  auto* const terms = reinterpret_cast<ColumnTerms*>(shared_at(args.staging_at));
  const int row = warp * kWarpSize + lane_index();
  const ColumnTerms own = terms_of(args, tile, row);
  sync_math_warps();
  terms[row] = own;
  sync_math_warps();
#pragma unroll
  for (int i = 0; i < 2 * kWideCount; ++i) {
    float& sum = sums[i / kWideCount][i % kWideCount];
    sum = finish(sum, terms[i / 4 * 8 + lane_index() % 4 * 2 + i % 2]);
  }
}

// Four lanes trade their pairs of codes, until each has eight in a row.
__device__ inline uint2 in_runs_of_eight(uint32_t first, uint32_t second) {
  const bool is_high = lane_index() % 4 >= 2;
  const uint32_t kept = is_high ? second : first;
  const uint32_t got = shuffle_xor(is_high ? first : second, 2);
  const uint32_t selector = lane_index() % 2 == 0 ? 0x5410 : 0x3276;
  const uint32_t near = prmt(kept, shuffle_xor(kept, 1), selector);
  const uint32_t far = prmt(got, shuffle_xor(got, 1), selector);
  return is_high ? uint2{far, near} : uint2{near, far};
}

// In pieces, as the compiler would not unroll longer loops.
__device__ inline void apply_wide(const Activation& activation, WideSums& sums) {
#pragma unroll
  for (int i = 0; i < kWideCount; i += kPieceElements) {
    activation.apply<ApproximateFunctions>(reinterpret_cast<Values&>(sums[0][i]),
                                           reinterpret_cast<Values&>(sums[1][i]));
  }
}

__device__ inline void store_wide_floats(const Arguments& args, const Tile& tile, int warp,
                                         const float (&activations)[kWideCount]) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (own_token(warp, r) >= tile.m) continue;
    auto* const row = reinterpret_cast<float2*>(floats_of(args, tile, own_token(warp, r)));
#pragma unroll
    for (int v = 0; v < kWideCount / 4; ++v)
      row[4 * v + lane_index() % 4] = {activations[4 * v + 2 * r], activations[4 * v + 2 * r + 1]};
  }
}

// The first product: the activation and the next quantization, in registers. The usual case runs
// straight through, since each jump misses the instruction cache.
template <Format kInput>
__device__ void activate_wide(const Arguments& args, const Tile& tile, int warp, WideSums& sums) {
  const Activation& given = args.activation;
  if (__builtin_expect(given.kind == ActivationKind::kSilu && !is_finite(given.limit), true)) {
    apply_wide({.alpha = given.alpha, .up_offset = given.up_offset}, sums);
  } else {
    apply_wide(given, sums);
  }
  if (stores_floats<kInput>(args)) {
    store_wide_floats(args, tile, warp, sums[0]);
    return;
  }
  if (const int left = args.product.n() / 2 - tile.n_tile * kHalfN; left < kHalfN) {
#pragma unroll
    for (int i = 0; i < kWideCount; ++i) {
      if (i / 8 * kTileRows >= left) sums[0][i] = 0;
    }
  }
  const InputFormat format = next_format(args);
  float values[2][2][kPieceElements];  // by token and half
  uint32_t largest[2];
  float scales[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int i = 0; i < 2 * kPieceElements; ++i)
      values[r][i / kPieceElements][i % kPieceElements] = sums[0][i / 2 * 4 + 2 * r + i % 2];
    const uint32_t own = max(largest_of(values[r][0]), largest_of(values[r][1]));
    largest[r] = largest_across(4, own_token(warp, r) < tile.m ? own : 0);
  }
  if (format.scale_format == Format::kFloat32) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      scales[r] = bit_cast<float>(InputFormat{format.format}.scale_code(0, largest[r]));
  } else {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      scales[r] = decode(format.scale_format, format.scale_code(0, largest[r]));
  }

  Words<4> codes[2][2];
  if (__builtin_expect(is_moderate(scales[0], largest[0]) && is_moderate(scales[1], largest[1]),
                       true)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      divide(values[i / 2][i % 2], scales[i / 2]);
      codes[i / 2][i % 2] = encode_words<Format::kE4M3>(values[i / 2][i % 2]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      codes[i / 2][i % 2] = encode_piece(values[i / 2][i % 2], Format::kE4M3, scales[i / 2], ~0U);
  }

  const InputRows& rows = args.next_input;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    uint2 runs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      runs[i] = in_runs_of_eight(codes[r][i / 2][i % 2 * 2], codes[r][i / 2][i % 2 * 2 + 1]);
    if (own_token(warp, r) >= tile.m) continue;
    const int64_t row = tile.first_m + own_token(warp, r);
    auto* const target =
        reinterpret_cast<uint2*>(rows.data + row * rows.stride + tile.n_tile * kHalfN);
#pragma unroll
    for (int i = 0; i < 4; ++i) target[4 * i + lane_index() % 4] = runs[i];
    if (lane_index() % 4 == 0)
      reinterpret_cast<float*>(rows.scales)[row + tile.n_tile * rows.scale_group_stride] =
          scales[r];
  }
}

// The second product, in ExpertOutputs' wgmma order.
template <Format kFormat>
__device__ void store_wide(const Arguments& args, const Tile& tile, int warp,
                           const WideSums& sums) {
  constexpr int kBytes = bits_of(kFormat) / 8;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (own_token(warp, r) >= tile.m) continue;
    uint8_t* const row = static_cast<uint8_t*>(args.out.data) +
                         ((tile.first_m + own_token(warp, r)) * args.out.row_stride +
                          tile.n_tile * kTileN + lane_index() % 4 * 8) *
                             kBytes;
#pragma unroll
    for (int w = 0; w < kMathWarps; ++w) {
      Words<2 * kBytes> words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = sums[i % 2][8 * w + 2 * r + i / 2];
        const float high = sums[i % 2][8 * w + 4 + 2 * r + i / 2];
        if constexpr (kFormat == Format::kFloat32) {
          words.set_part(i, bit_cast<Words<2>>(float2{low, high}));
        } else {
          words[i] = round_pair<Math::kBFloat16>(low, high);
        }
      }
      *reinterpret_cast<Words<2 * kBytes>*>(row + 32 * w * kBytes) = words;
    }
  }
}

template <Format kInput>
__device__ __forceinline__ void run_wide_tile(const Arguments& args, int warp, StageCursor& at) {
  WideSums sums = {};
  multiply_wide<kInput>(args, warp, at, sums);
  const Tile tile = kept_tile(warp);
  if (__builtin_expect(args.has_terms, false)) finish_wide(args, tile, warp, sums);
  if (args.is_first) {
    activate_wide<kInput>(args, tile, warp, sums);
  } else if (args.out.format == Format::kBFloat16) {
    store_wide<Format::kBFloat16>(args, tile, warp, sums);
  } else {
    store_wide<Format::kFloat32>(args, tile, warp, sums);
  }
}

}  // namespace torch_ck::gpu::hopper::mixture
