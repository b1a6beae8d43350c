// out = A x B^T in e4m3, with scales for each K block of 128, for large M and for experts.
//
// Tile    64 or 128 along M by 32 to 256 along N.
// Warps   One warp group loads (pipeline.cuh). Each of the others multiplies 64 rows of A by the
//         whole tile of B, and each of its warps stores its own 16 rows.
// Memory  A ring of stages, and for each warp one or two boxes on their way to the output. Split-K
//         borrows the ring for its inbox.
//
// Every K block's product must be scaled and added in fp32, and the tensor cores must not wait for
// that. A narrow tile has the registers to keep a second product in flight. On a wide one the two
// warp groups take turns. A finished tile is stored while the next one's first product is under
// way.
#pragma once

#include "gpu/hopper/fp8/pipeline.cuh"

namespace torch_ck::gpu::hopper::fp8 {

inline constexpr int kBoxM = 16;
inline constexpr int kBoxBytes = kBoxM * kBoxRowBytes;

template <size_t kIndex, bool grouped>
struct PrefillConfig : TileConfig<kIndex, grouped> {
  static constexpr Tile kTile = kTiles[kIndex];
  // Sums and products together may take 192 registers, so the widest tiles go in two parts.
  static constexpr bool kTwoProducts = kTile.n <= 128;
  static constexpr int kParts = kTile.n > 192 ? 2 : 1;
  static constexpr int kPartN = kTile.n / kParts;
  static constexpr int kWarpBoxes = kTile.m == kWgmmaRows ? 1 : greater(1, kPartN / kBoxN);
  static constexpr int kEpilogueBytes = kTile.m / kBoxM * kWarpBoxes * kBoxBytes;

  // A thread's two rows of A are eight apart. Their scales lie side by side, and take one read.
  __device__ static int row_in_slot(int slot) {
    return (slot & ~15) + (slot & 1) * 8 + (slot & 15) / 2;
  }
};

// ---- The epilogue ----

// The eight lanes that share columns each hold an eighth of the terms, and pass them round.
template <bool kHasBias, int kCount, int kHeld>
__device__ void apply_terms(float (&sums)[kCount], const ColumnTerms (&own)[kHeld]) {
#pragma unroll
  for (int vector = 0; vector < kCount / 4; ++vector) {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const ColumnTerms& held = own[vector / 8 * 2 + c];
      const int holder = vector % 8 * 4 + lane_index() % 4;
      const ColumnTerms terms = {__shfl_sync(kAllLanes, held.scale, holder),
                                 kHasBias ? __shfl_sync(kAllLanes, held.bias, holder) : kNoBias};
      sums[vector * 4 + c] = finish(sums[vector * 4 + c], terms);
      sums[vector * 4 + 2 + c] = finish(sums[vector * 4 + 2 + c], terms);
    }
  }
}

template <int kCount>
__device__ void finish_sums(const Arguments& args, Origin origin, bool with_bias,
                            float (&sums)[kCount]) {
  if (!args.has_terms) return;
  ColumnTerms own[2 * ceil_div(2 * kCount, kBoxN)];
  load_terms(own, args.epilogue, origin.expert, with_bias, [&](int i) {
    return args.epilogue.clamped_column(origin.n + i / 2 * kBoxN + lane_index() * 2 + i % 2);
  });
  if (args.epilogue.bias.present()) {
    apply_terms<true>(sums, own);
  } else {
    apply_terms<false>(sums, own);
  }
}

// Stores one vector: row m and 8 more, for two adjacent stored rows of B.
__device__ inline void store_vector(const Epilogue& epilogue, int m, int m_end, int n,
                                    float4 values) {
  const Two columns = {static_cast<int>(epilogue.permutation.column_of(n)),
                       1 << epilogue.permutation.log2_repeats};
  with_format(epilogue.out.format, [&](auto format) {
    store_2x2<decltype(format)::value>(epilogue, {m, 8}, m_end, columns, values);
  });
}

// For outputs that TMA cannot write. Passing through shared memory lets the loop stay rolled.
template <int kCount>
__device__ void store_vectors(const Epilogue& epilogue, Origin origin, uint8_t* staging,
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
    store_vector(epilogue, origin.m + lane_index() / 4, origin.m_end,
                 origin.n + vector * 8 + lane_index() % 4 * 2,
                 swap_neighbours(own[vector % kRound * kWarpSize]));
  }
}

// Writes kChunks chunks of 16 bytes to each row of a box.
template <Format kFormat, int kChunks>
__device__ void fill_box(uint8_t* box, const float* sums) {
  const int row = lane_index() % kBoxM;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    const float* eight = sums + chunk * 4;
    const int swizzled_chunk = (chunk + lane_index() / kBoxM) ^ (row % 8);
    stmatrix_x4(shared_address(box) + row * kBoxRowBytes + swizzled_chunk * kChunkBytes,
                {pack_pair(kFormat, eight[0], eight[1]), pack_pair(kFormat, eight[2], eight[3]),
                 pack_pair(kFormat, eight[4], eight[5]), pack_pair(kFormat, eight[6], eight[7])});
  }
}

template <Format kFormat, typename Config, int kCount>
__device__ void store_boxes(const Arguments& args, Origin origin, uint8_t* staging,
                            const float (&sums)[kCount]) {
  constexpr int kBoxSums = kBoxN / 2;
  constexpr int kWholeBoxes = kCount / kBoxSums;
  constexpr int kBoxes = Config::kWarpBoxes;
  if constexpr (constexpr int kChunks = kCount % kBoxSums / 4; kChunks > 0) {
    tma_store_wait<0>();
    __syncwarp();
    fill_box<kFormat, kChunks>(staging, &sums[kWholeBoxes * kBoxSums]);
    __syncwarp();
    copy_box<kBoxM, kChunks, kWarpSize>(args.epilogue, origin.m, origin.m_end,
                                        origin.n + kWholeBoxes * kBoxN, staging, lane_index());
  }
#pragma unroll
  for (int first = 0; first < kWholeBoxes; first += kBoxes) {
    tma_store_wait<0>();
    __syncwarp();
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      fill_box<kFormat, 8>(staging + box * kBoxBytes, &sums[(first + box) * kBoxSums]);
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    const int n = origin.n + first * kBoxN;
    if (Config::kGrouped && origin.m + kBoxM > origin.m_end) {
#pragma unroll 1
      for (int box = 0; box < kBoxes; ++box) {
        copy_box<kBoxM, 8, kWarpSize>(args.epilogue, origin.m, origin.m_end, n + box * kBoxN,
                                      staging + box * kBoxBytes, lane_index());
      }
    } else if (elect_sync()) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        tma_store(args.maps.out, n + box * kBoxN, origin.m, staging + box * kBoxBytes);
      }
      ptx::cp_async_bulk_commit_group();
    }
  }
}

// Stores one warp's share of one part of a tile. It waits for no other warp.
template <typename Config, int kCount>
__device__ void store_part(const Arguments& args, Pipeline<Config>& pipeline, int warp,
                           Origin origin, int part, float (&sums)[kCount]) {
  origin.m += warp * kBoxM;
  if (origin.m >= origin.m_end) return;
  origin.n += part * Config::kPartN;
  uint8_t* const staging = pipeline.epilogue + warp * Config::kWarpBoxes * kBoxBytes;
  if (!args.store_is_plain) {
    finish_sums(args, origin, true, sums);
    if (!args.epilogue.store_by_tma) {
      store_vectors(args.epilogue, origin, staging, sums);
      return;
    }
    if (args.epilogue.out.format == Format::kFloat16) {
      store_boxes<Format::kFloat16, Config>(args, origin, staging, sums);
      return;
    }
  }
  store_boxes<Format::kBFloat16, Config>(args, origin, staging, sums);
}

// Adds up the cluster's slices of a tile and stores this block's share. A thread takes what four
// lanes held, which is eight adjacent columns of two rows.
template <typename Config, int kParts, int kCount>
__device__ void reduce_and_store(const Arguments& args, Pipeline<Config>& pipeline, int rank,
                                 int warp, Origin origin, float (&sums)[kParts][kCount]) {
  const Epilogue& epilogue = args.epilogue;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    Origin own = origin;
    own.n += part * Config::kPartN;
    finish_sums(args, own, rank == 0, sums[part]);
  }
  auto inbox = pipeline.inbox(args, rank);
  constexpr int kVectors = decltype(inbox)::kVectors;
  inbox.exchange(warp, sums);
#pragma unroll 1
  for (int item = warp * kWarpSize + lane_index(); item < inbox.owned_pairs() * kVectors;
       item += Config::kMathWarps * kWarpSize) {
    const int vector = item % kVectors;
    const int m = origin.m + inbox.row_of(item / kVectors);
    const int n = origin.n + vector * 8;
    float4 totals[4];
    inbox.add_up(totals, vector, item / kVectors, 0);
    if (!epilogue.store_by_tma) {
#pragma unroll
      for (int i = 0; i < 4; ++i) store_vector(epilogue, m, origin.m_end, n + 2 * i, totals[i]);
    } else if (n < epilogue.n) {
      uint32_t rows[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        rows[0][i] = pack_pair(epilogue.out.format, totals[i].x, totals[i].y);
        rows[1][i] = pack_pair(epilogue.out.format, totals[i].z, totals[i].w);
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (m + 8 * r >= origin.m_end) continue;
        *reinterpret_cast<uint4*>(element_at<Format::kBFloat16>(epilogue.out, m + 8 * r, n)) = {
            rows[r][0], rows[r][1], rows[r][2], rows[r][3]};
      }
    }
  }
}

// ---- The kernel ----

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    prefill_kernel(const __grid_constant__ Arguments args) {
  auto& pipeline = Pipeline<Config>::of_this_block();
  const int warp = warp_index() - kGroupWarps;
  if (warp < 0) {
    run_loading_warp(args, pipeline, warp + kGroupWarps);
    return;
  }
  start_math_warp(args, pipeline, warp);

  constexpr int kParts = Config::kParts;
  constexpr int kCount = Config::kPartN / 2;
  constexpr int kSpans = Config::kTileN / Config::kScaleSpan;
  using Position = typename Pipeline<Config>::Position;
  // One K block's product for one part, and the scales that it is waiting for.
  struct Product {
    float values[kCount];
    float scales[kSpans][2];
  };
  const Work work(args.schedule);
  const int tiles = count_tiles_and_clear_rest<Config>(args.schedule, args.epilogue, warp);
  if (Config::kGrouped && work.first >= tiles) return;
  const int steps = work.steps.end - work.steps.begin;
  const int first_row = warp / kGroupWarps * kWgmmaRows;
  const OperandLayout a = pipeline.first_a(first_row);
  const OperandLayout b = pipeline.first_b(args);
  const uint32_t partner = pipeline.partner_barrier(args);
  const int slot = pinned(warp * kBoxM + lane_index() / 4 * 2);
  float sums[kParts][kCount];
  Position at;  // of the oldest stage that is not yet released
  int tile = work.first;
  Origin origin = {};

  // Scales are read first: a read from shared memory would wait behind this warp's own wgmmas.
  const auto start = [&](Product& product, Position from, int part = 0) {
    float2 a_scales;
    float b_scales[kSpans];
    if (part == 0) {
      pipeline.wait_until_full(from);
      a_scales = *reinterpret_cast<const float2*>(&pipeline.a_scales[from.stage][slot]);
#pragma unroll
      for (int i = 0; i < kSpans; ++i) b_scales[i] = pipeline.b_scales[from.stage][i];
    }
    const uint32_t b_offset = pipeline.b_offset(from) + part * Config::kPartN * b.row_offset;
    wgmma_fence();
    block_product(product.values, a.advanced(pipeline.a_offset(from)), b.advanced(b_offset));
    wgmma_commit_group();
    if (part == 0) {
#pragma unroll
      for (int i = 0; i < kSpans; ++i) {
        pin(product.scales[i][0] = a_scales.x * b_scales[i]);
        pin(product.scales[i][1] = a_scales.y * b_scales[i]);
      }
    }
  };

  const auto add = [&](const Product& product, Position next, int part = 0) {
    if (part == kParts - 1) {
      pipeline.release(at, partner);
      at = next;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int span = (part * kCount + i) * 2 / Config::kScaleSpan;
      pin(sums[part][i] = fmaf(product.values[i], product.scales[span][i / 2 % 2], sums[part][i]));
    }
  };

  // A full stage says that the kernel before has finished, so these warps need not ask.
  const auto store_previous_tile = [&](int part) {
    if (tile != work.first) store_part(args, pipeline, warp, origin, part, sums[part]);
    if (part == kParts - 1) origin = pipeline.origin(args, at);
#pragma unroll
    for (float& sum : sums[part]) sum = 0;
  };

  // One K block of a wide tile.
  const auto take_turn = [&](bool is_first) {
    Product product;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      start(product, at, part);
      if (is_first) store_previous_tile(part);
      const Position next = at.next();
      wgmma_wait_group<0>(product.values);
      add(product, next, part);
    }
  };

  do {
    int left = steps;
    if constexpr (Config::kTwoProducts) {
      Product even;
      Product odd;
      start(even, at);
      store_previous_tile(0);
#pragma unroll 1
      for (; left > 2; left -= 2) {
        start(odd, at.next());
        wgmma_wait_group<1>(even.values);
        add(even, at.next());
        start(even, at.next());
        wgmma_wait_group<1>(odd.values);
        add(odd, at.next());
      }
      if (left == 2) {
        start(odd, at.next());
        wgmma_wait_group<1>(even.values);
        add(even, at.next());
        wgmma_wait_group<0>(odd.values);
        add(odd, at.next());
      } else {
        wgmma_wait_group<0>(even.values);
        add(even, at.next());
      }
    } else {
      take_turn(true);
      --left;
      if (origin.m + first_row < origin.m_end) {
        // A taken branch between two turns costs dozens of cycles. Unrolled, the assembler also
        // overlaps one turn's multiply-adds with the next one's wait.
        constexpr int kUnrolled = Config::kTileN < 176 ? 3 : 2;  // more would spill
#pragma unroll 1
        for (; left >= kUnrolled; left -= kUnrolled) {
#pragma unroll
          for (int i = 0; i < kUnrolled; ++i) take_turn(false);
        }
#pragma unroll 1
        for (; left > 0; --left) take_turn(false);
      } else {
        // A warp group past the end of M only keeps the ring moving.
#pragma unroll 1
        for (; left > 0; --left, at.advance()) {
          pipeline.wait_until_full(at);
          pipeline.release(at, partner);
        }
      }
    }
  } while ((tile += work.stride) < tiles);

  if (args.schedule.slices.value > 1) {
    reduce_and_store(args, pipeline, work.slice, warp, origin, sums);
    return;
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    store_part(args, pipeline, warp, origin, part, sums[part]);
  }
  tma_store_wait<0>();  // shared memory must outlive the copies that read it
}

}  // namespace torch_ck::gpu::hopper::fp8
