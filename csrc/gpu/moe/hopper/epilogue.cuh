// What becomes of the fused kernel's sums. In each part, a thread's sum 4v + 2r + c belongs to its
// weight row r and to token 8v + 2(lane % 4) + c.
#pragma once

#include "core/epilogue.h"
#include "gpu/moe/hopper/tiles.cuh"

namespace torch_ck::gpu::hopper::mixture {

struct RowTerms {
  ColumnTerms of[2][2];  // by part and row
};

__device__ inline RowTerms row_terms(const Arguments& args, const Tile& tile, int warp) {
  const GroupedProblem& weights = args.product.weights;
  const GemmProblem& gemm = weights.first;
  RowTerms terms;
  // 4-bit weights meet all their scales in the main loop.
  const bool has_row_scale =
      bits_of(gemm.b.format) == 8 && gemm.b_scale.present() && !gemm.b_scale.varies_along_k();
  if (!has_row_scale && !gemm.outer_scale.present() && !gemm.bias.present()) return terms;
  // The four lanes that share rows look up one each.
  const int own = lane_index() % 4;
  const int row = clamped_weight_row(args, tile, own_row(args, warp, own / 2, own % 2));
  const auto at = [&](const BlockValues& values, int64_t stride, float if_absent) {
    return advanced(values, tile.expert * stride).at(row, 0, if_absent);
  };
  const float scale =
      at(has_row_scale ? gemm.b_scale : BlockValues{}, weights.strides.b_scale, kNoScale) *
      at(gemm.outer_scale, weights.strides.outer_scale, kNoScale);
  const float bias = at(gemm.bias, weights.strides.bias, kNoBias);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    terms.of[i / 2][i % 2] = {__shfl_sync(kAllLanes, scale, i, 4),
                              __shfl_sync(kAllLanes, bias, i, 4)};
  }
  return terms;
}

// Against 4-bit weights, a K block of 16-bit inputs is held in the order in which wgmma meets the
// widened nibbles: element 32 t + 8 j + 4 c + s lies at 32 j + 8 s + 2 t + c.
__device__ inline void read_in_nibble_order(const float* block, int piece, Values& values) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto two = *reinterpret_cast<const float2*>(block + 32 * (i / 2) + piece / 2 * 8 +
                                                      4 * (i % 2) + piece % 2 * 2);
    values[i] = two.x;
    values[8 + i] = two.y;
  }
}

// The first product: the activation, then through shared memory, where eight lanes take a token's
// 128 channels and round or quantize them.
template <Family kFamily, Format kInput, int kCount>
__device__ void activate_and_store(const Arguments& args, const Tile& tile, int warp, float unit,
                                   const float (&sums)[2][kCount]) {
  constexpr int kRoundSums = kRoundM / 2;
  const RowTerms terms = row_terms(args, tile, warp);
  auto* const staging = reinterpret_cast<float*>(shared_at(args.staging_at));
  const int channels = args.product.n() / 2;
  const InputFormat format{
      .format = kInput, .scale_format = args.next_format.scale_format, .k_shift = 7};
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

    const int own_token = lane_index() % 4 * 2;
    if (first + kRoundM > tile.m || (tile.n_tile + 1) * kHalfN > channels) {
#pragma unroll
      for (int i = 0; i < kRoundSums; ++i) {
        const bool is_real = first + own_token + i / 4 * 8 + i % 2 < tile.m &&
                             tile.n_tile * kHalfN + own_channel(warp, i / 2 % 2) < channels;
        if (!is_real) gates[i] = 0;
      }
    }

    bar_sync(1, kMathWarps * kWarpSize);
#pragma unroll
    for (int i = 0; i < kRoundSums; ++i) {
      staging[(own_token + i / 4 * 8 + i % 2) * kStagingPitch + own_channel(warp, i / 2 % 2)] =
          gates[i];
    }
    bar_sync(1, kMathWarps * kWarpSize);

    if (first + 4 * warp >= tile.m) continue;
    const int token = 4 * warp + lane_index() / 8;
    const int piece = lane_index() % 8;
    Values values;
    if constexpr (kFamily == Family::kFp8) {
#pragma unroll
      for (int i = 0; i < kPieceElements; i += 4) {
        const auto four = *reinterpret_cast<const float4*>(staging + token * kStagingPitch +
                                                           piece * kPieceElements + i);
        values[i] = four.x;
        values[i + 1] = four.y;
        values[i + 2] = four.z;
        values[i + 3] = four.w;
      }
    } else {
      read_in_nibble_order(staging + token * kStagingPitch, piece, values);
    }
    InputRows rows = args.next_input;
    rows.scale_format = Format::kFloat32;
    store_piece(values, format, rows, tile.first_m + first + token,
                tile.n_tile * kHalfN + piece * kPieceElements, channels, first + token < tile.m);
  }
}

// The second product: straight from registers, in ExpertOutputs' wgmma order.
template <Format kFormat, int kCount>
__device__ void store_outputs(const Arguments& args, const Tile& tile, int warp, float unit,
                              const float (&sums)[2][kCount]) {
  constexpr int kBytes = bits_of(kFormat) / 8;
  const RowTerms terms = row_terms(args, tile, warp);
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
