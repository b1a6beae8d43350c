// out = A x B^T in e4m3, with scales for each K block of 128, for small M.
//
// Tile    8 to 64 along M by 64 along N. The product is transposed: B takes wgmma's fixed 64 rows
//         and A its flexible side, so hardly any work is padding and reading B sets the pace.
// Warps   One warp group loads (pipeline.cuh), and one multiplies.
// Memory  Half of an SM: a ring of stages, and an inbox for split-K. A thread holds its sums and
//         two products, so that one K block is multiplied while the last is scaled and added.
#pragma once

#include "gpu/hopper/fp8/pipeline.cuh"

namespace torch_ck::gpu::hopper::fp8 {

template <size_t kIndex>
struct DecodeConfig : TileConfig<kIndex, false> {
  static constexpr Tile kTile = kTiles[kIndex];
  static_assert(kTile.n == kWgmmaRows);
  static constexpr int kEpilogueBytes = inbox_bytes(kGroupWarps, kTile.m / 8);
  static constexpr int kNarrowN = 0;
  __device__ static int row_in_slot(int slot) { return slot; }
};

// Stores the thread's own results or, under split-K, its share of the inbox's totals.
template <Format kFormat, typename Inbox, int kCount>
__device__ void store_transposed(const Arguments& args, const Inbox& inbox, Origin origin, int warp,
                                 const float (&results)[1][kCount]) {
  constexpr int kVectors = Inbox::kVectors;
  const RowPermutation permutation = args.epilogue.permutation;
  const auto store = [&](int vector, int row, float4 values) {
    const Two m = {origin.m + vector * 8 + lane_index() % 4 * 2, 1};
    const Two n = {static_cast<int>(permutation.column_of(origin.n + row)),
                   8 << permutation.log2_repeats};
    store_2x2<kFormat>(args.epilogue, m, origin.m_end, n, transposed(values));
  };
  if (args.schedule.slices.value == 1) {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      store(vector, warp * 16 + lane_index() / 4, vector_of(results, vector));
    }
    return;
  }
  // A warp takes one vector of eight pairs at a time.
#pragma unroll 1
  for (uint32_t unit = warp;; unit += kGroupWarps) {
    const int pair = unit / kVectors * kWarpPairs + lane_index() / 4;
    if (pair >= inbox.owned_pairs()) return;
    float4 total[1];
    inbox.template add_up<0, 1>(total, unit % kVectors, pair, lane_index() % 4);
    store(unit % kVectors, inbox.row_of(pair), total[0]);
  }
}

// ---- A math warp's whole work ----

template <typename Config>
  requires(Config::kTile.kernel == Kernel::kDecode)
__device__ void multiply(const Arguments& args, Pipeline<Config>& pipeline, int warp) {
  constexpr int kCount = Config::kTileM / 2;
  using Position = typename Pipeline<Config>::Position;
  // One K block's product, and the scales that it is waiting for.
  struct Product {
    float values[kCount];
    float2 a_scales[kCount / 4];
    float b_scales[2];
  };
  const Work work(args.schedule);
  const OperandLayout a = pipeline.first_a(0);
  const OperandLayout b = pipeline.first_b(args);
  auto inbox = pipeline.inbox(args, work.slice);
  const int lane_m = pinned(lane_index() % 4 * 2);
  const int lane_n = warp * 16 + lane_index() / 4;  // the thread has this column and 8 more
  float sums[1][kCount];
  float2 totals[kCount / 2];
  SerialSlices<Config, kCount> serial(totals);
  Position at;  // of the oldest product that is not yet added
  bool known_full = false;

  // Scales are read first: a read from shared memory would wait behind this warp's own wgmmas.
  const auto start = [&](Product& product, Position from) {
    pipeline.wait_until_full(from, known_full);
#pragma unroll
    for (int v = 0; v < kCount / 4; ++v) {
      product.a_scales[v] =
          *reinterpret_cast<const float2*>(&pipeline.a_scales[from.stage][v * 8 + lane_m]);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      product.b_scales[r] =
          pipeline.b_scales[from.stage][Config::kScaleSpan == 1 ? lane_n + 8 * r : 0];
    }
    wgmma_fence();
    block_product(product.values, b.advanced(pipeline.b_offset(from)),
                  a.advanced(pipeline.a_offset(from)));
    wgmma_commit_group();
    known_full = pipeline.is_full(from.next());
  };

  const auto add = [&](const Product& product) {
    pipeline.release(at, 0);
    at.advance();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float2 a_scales = product.a_scales[i / 4];
      const float scale = (i % 2 == 0 ? a_scales.x : a_scales.y) * product.b_scales[i / 2 % 2];
      pin(sums[0][i] = fmaf(product.values[i], scale, sums[0][i]));
    }
  };

  Scheduler<Config> scheduler(args.schedule);
  Origin origin;
  for (int tile = work.first; scheduler.locate(tile, origin);) {
    ColumnTerms terms[2];
    cudaGridDependencySynchronize();
    if (args.has_terms) {
      load_terms(terms, args.epilogue, 0, work.slice + serial.slice() == 0,
                 [&](int r) { return args.epilogue.clamped_column(origin.n + lane_n + 8 * r); });
    }

    Product even;
    Product odd;
    start(even, at);
#pragma unroll
    for (float& sum : sums[0]) sum = 0;
    int left = serial.steps(args, work);
#pragma unroll 1
    for (; left > 2; left -= 2) {
      start(odd, at.next());
      wgmma_wait_group<1>(even.values);
      add(even);
      start(even, at.next());
      wgmma_wait_group<1>(odd.values);
      add(odd);
    }
    if (left == 2) {
      start(odd, at.next());
      wgmma_wait_group<1>(even.values);
      add(even);
      wgmma_wait_group<0>(odd.values);
      add(odd);
    } else {
      wgmma_wait_group<0>(even.values);
      add(even);
    }

    if (args.has_terms) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[0][i] = finish(sums[0][i], terms[i / 2 % 2]);
    }
    if (serial.carry(args, sums[0])) continue;
    if (args.schedule.slices.value > 1) inbox.exchange(warp, sums);
    with_format(args.epilogue.out.format, [&](auto format) {
      store_transposed<decltype(format)::value>(args, inbox, origin, warp, sums);
    });
    tile += work.stride;
  }
}

}  // namespace torch_ck::gpu::hopper::fp8
