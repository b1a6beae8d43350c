// What becomes of the fused kernel's sums. In each part, a thread's sum 4v + 2r + c belongs to its
// weight row r and to token 8v + 2(lane % 4) + c.
#pragma once

#include "core/epilogue.h"
#include "gpu/moe/hopper/tiles.cuh"

namespace torch_ck::gpu::hopper::mixture {

__device__ inline void sync_math_warps() { bar_sync(1, kMathWarps * kWarpSize); }

// For row `i` of the tile.
__device__ inline ColumnTerms terms_of(const Arguments& args, const Tile& tile, int i) {
  const GroupedProblem& weights = args.product.weights;
  const int row = clamped_weight_row(args, tile, i);
  const auto at = [&](const BlockValues& values, int64_t stride, float if_absent) {
    return advanced(values, tile.expert * stride).at(row, 0, if_absent);
  };
  return {at(args.row_scale, weights.strides.b_scale, kNoScale) *
              at(weights.first.outer_scale, weights.strides.outer_scale, kNoScale),
          at(weights.first.bias, weights.strides.bias, kNoBias)};
}

struct RowTerms {
  ColumnTerms of[2][2];  // by part and row
};

// The four lanes that share rows look up one each.
template <Family kFamily>
__device__ RowTerms row_terms(const Arguments& args, const Tile& tile, int warp) {
  RowTerms terms;
  if (!args.has_terms) return terms;
  const int lane = lane_index() % 4;
  const ColumnTerms own = terms_of(args, tile, own_row<kFamily>(args, warp, lane / 2, lane % 2));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    terms.of[i / 2][i % 2] = {__shfl_sync(kAllLanes, own.scale, i, 4),
                              __shfl_sync(kAllLanes, own.bias, i, 4)};
  }
  return terms;
}

__device__ inline InputFormat next_format(const Arguments& args) {
  return {.format = Format::kE4M3, .scale_format = args.next_scale_format, .k_shift = 7};
}

// A round's activations pass through shared memory, where eight lanes quantize a token's 128.
__device__ inline void store_quantized(const Arguments& args, const Tile& tile, int warp, int first,
                                       const Values& activations) {
  auto* const staging = reinterpret_cast<float*>(shared_at(args.staging_at));
  sync_math_warps();
#pragma unroll
  for (int i = 0; i < kPieceElements; ++i) {
    const int token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    staging[token * kStagingPitch + natural_row(warp, i / 2 % 2)] = activations[i];
  }
  sync_math_warps();

  if (first + 4 * warp >= tile.m) return;
  const int token = 4 * warp + lane_index() / 8;
  const int piece = lane_index() % 8 * kPieceElements;
  const int channels = args.product.n() / 2;
  const bool has_token = first + token < tile.m;
  Values values = {};
  if (has_token && tile.n_tile * kHalfN + piece < channels) {
#pragma unroll
    for (int i = 0; i < kPieceElements; i += 4) {
      *reinterpret_cast<float4*>(&values[i]) =
          *reinterpret_cast<const float4*>(staging + token * kStagingPitch + piece + i);
    }
  }
  InputRows rows = args.next_input;
  rows.scale_format = Format::kFloat32;
  store_piece(values, next_format(args), rows, tile.first_m + first + token,
              tile.n_tile * kHalfN + piece, channels, has_token);
}

template <Format kInput>
__device__ bool stores_floats(const Arguments& args) {
  return kInput == Format::kInt8 || __builtin_expect(args.out.data != nullptr, false);
}

// Rows have room for whole tiles.
__device__ inline float* floats_of(const Arguments& args, const Tile& tile, int token) {
  return static_cast<float*>(args.out.data) + (tile.first_m + token) * args.out.row_stride +
         tile.n_tile * kHalfN;
}

__device__ inline void store_floats(const Arguments& args, const Tile& tile, int warp, int first,
                                    const Values& activations) {
#pragma unroll
  for (int i = 0; i < kPieceElements; ++i) {
    const int token = first + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    if (token < tile.m) floats_of(args, tile, token)[natural_row(warp, i / 2 % 2)] = activations[i];
  }
}

// A thread's two channels are neighbours in nibble order, and go straight from registers.
template <Family kFamily, Format kInput>
__device__ void store_rounded(const Arguments& args, const Tile& tile, int warp, int first,
                              const Values& activations) {
  const InputRows& rows = args.next_input;
  const int own_token = first + lane_index() % 4 * 2;
  const auto stride = static_cast<uint32_t>(rows.stride);
  uint8_t* const target = rows.data + ((tile.first_m + own_token) * stride +
                                       2 * (tile.n_tile * kHalfN + nibble_place(warp)));
  const bool is_padding =
      tile.n_tile * kHalfN + nibble_channel(kFamily, warp, 0) >= args.product.n() / 2;
#pragma unroll
  for (int i = 0; i < kPieceElements / 2; ++i) {
    const float* own = &activations[i / 2 * 4 + i % 2];
    uint32_t pair = round_pair<math_of(kInput)>(own[0], own[2]);
    if (reverses_channels(kFamily) != 0) pair = pick_bytes<0x1032>(pair, 0);
    const int token = i / 2 * 8 + i % 2;
    if (token < tile.m - own_token)
      *reinterpret_cast<uint32_t*>(target + token * stride) = is_padding ? 0 : pair;
  }
}

// The first product, in rounds of 32 tokens.
template <Family kFamily, Format kInput, int kCount>
__device__ void activate_and_store(const Arguments& args, const Tile& tile, int warp, float unit,
                                   const float (&sums)[2][kCount]) {
  constexpr int kRoundSums = kRoundM / 2;
  const RowTerms terms = row_terms<kFamily>(args, tile, warp);
#pragma unroll 1
  for (int first = 0; first < tile.m; first += kRoundM) {
    Values gates = {};
    Values ups = {};
#pragma unroll
    for (int from = 0; from < kCount; from += kRoundSums) {
      if (2 * from != first) continue;
#pragma unroll
      for (int i = 0; i < kRoundSums; ++i) {
        gates[i] = finish(sums[0][lesser(from + i, kCount - 1)], terms.of[0][i / 2 % 2], unit);
        ups[i] = finish(sums[1][lesser(from + i, kCount - 1)], terms.of[1][i / 2 % 2], unit);
      }
    }
    args.activation.apply<ApproximateFunctions>(gates, ups);
    if constexpr (kFamily != Family::kFp8) {
      store_rounded<kFamily, kInput>(args, tile, warp, first, gates);
    } else if (stores_floats<kInput>(args)) {
      store_floats(args, tile, warp, first, gates);
    } else {
      store_quantized(args, tile, warp, first, gates);
    }
  }
}

// The second product: straight from registers, in ExpertOutputs' wgmma order.
template <Family kFamily, Format kFormat, int kCount>
__device__ void store_outputs(const Arguments& args, const Tile& tile, int warp, float unit,
                              const float (&sums)[2][kCount]) {
  constexpr int kBytes = bits_of(kFormat) / 8;
  const RowTerms terms = row_terms<kFamily>(args, tile, warp);
  const int own_token = lane_index() % 4 * 2;
  const auto stride = static_cast<uint32_t>(args.out.row_stride) * kBytes;
  uint8_t* const first = static_cast<uint8_t*>(args.out.data) +
                         uint64_t{stride} * (tile.first_m + own_token) +
                         (tile.n_tile * kTileN + 32 * warp + lane_index() / 4 * 4) * kBytes;
#pragma unroll
  for (int v = 0; v < kCount / 4; ++v) {
    if (v % 2 == 0 && 8 * v >= tile.m) break;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const auto value = [&](int part, int r) {
        return finish(sums[part][4 * v + 2 * r + c], terms.of[part][r], unit);
      };
      if (8 * v + c + own_token >= tile.m) continue;
      uint8_t* const address = first + uint64_t{stride} * (8 * v + c);
      if constexpr (kFormat == Format::kFloat32) {
        *reinterpret_cast<float4*>(address) = {value(0, 0), value(0, 1), value(1, 0), value(1, 1)};
      } else {
        *reinterpret_cast<uint2*>(address) = {
            round_pair<Math::kBFloat16>(value(0, 0), value(0, 1)),
            round_pair<Math::kBFloat16>(value(1, 0), value(1, 1))};
      }
    }
  }
}

}  // namespace torch_ck::gpu::hopper::mixture
