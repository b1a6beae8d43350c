// out = A x B^T in e4m3, with scales for each K block of 128, for large M and for experts.
//
// Tile    64 or 128 along M by 32 to 256 along N.
// Warps   One warp group loads (pipeline.cuh). Each of the others multiplies 64 rows of A by the
//         whole tile of B, and each of its warps stores its own 16 rows.
// Memory  A ring of stages, and boxes on their way to the output: for the whole tile, or for half
//         of the widest. Split-K borrows the ring for its inbox.
//
// Every K block's product must be scaled and added in fp32, and the tensor cores must not wait for
// that. A finished tile is stored while the next one's first product is under way.
#pragma once

#include "gpu/hopper/fp8/pipeline.cuh"

namespace torch_ck::gpu::hopper::fp8 {

inline constexpr int kBoxM = 16;
inline constexpr int kBoxBytes = kBoxM * kBoxRowBytes;

// What keeps the tensor cores busy while a warp group scales a product.
enum class Loop : uint8_t {
  kTwoBlocks,  // its product of the next K block
  kTwoHalves,  // its product of the tile's other half, or the other group's
  kTurns,      // the other group's product alone
};

template <size_t kIndex, bool grouped>
struct PrefillConfig : TileConfig<kIndex, grouped> {
  static constexpr Tile kTile = kTiles[kIndex];
  static constexpr Loop kLoop = kTile.n <= 128                     ? Loop::kTwoBlocks
                                : kTile.n >= 160 && kTile.n <= 192 ? Loop::kTwoHalves
                                                                   : Loop::kTurns;
  static constexpr int kParts = kTile.parts();
  static constexpr int kPartN = kTile.n / kParts;
  // A warp stages 16 rows of one part: whole boxes, and a narrow one for any other columns.
  static constexpr int kBoxes = kPartN / kBoxN;
  static constexpr int kNarrowN = kPartN % kBoxN;
  static constexpr int kEpilogueBytes = kTile.m * greater(kPartN, kBoxN) * 2;

  // A thread's two rows of A are eight apart. Their scales lie side by side, and take one read.
  __device__ static int row_in_slot(int slot) {
    return (slot & ~15) + (slot & 1) * 8 + (slot & 15) / 2;
  }
};

// ---- The epilogue ----

// Keeps the epilogue's addresses from being computed early, into the main loop's registers.
__device__ inline int fresh_lane_index() {
  uint32_t thread = threadIdx.x;
  pin(thread);
  return static_cast<int>(thread % kWarpSize);
}

// Applies the scales and the bias that the main loop has left. The eight lanes that share columns
// each load an eighth of them, and pass them round.
template <int kCount>
__device__ void finish_sums(const Arguments& args, int expert, int n, bool with_bias,
                            float (&sums)[kCount]) {
  const int lane = fresh_lane_index();
  ColumnTerms own[2 * ceil_div(2 * kCount, kBoxN)];
  load_terms(own, args.epilogue, expert, with_bias, [&](int i) {
    return args.epilogue.clamped_column(n + i / 2 * kBoxN + lane * 2 + i % 2);
  });
#pragma unroll
  for (int vector = 0; vector < kCount / 4; ++vector) {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const ColumnTerms& held = own[vector / 8 * 2 + c];
      const int holder = vector % 8 * 4 + lane % 4;
      const ColumnTerms terms = {__shfl_sync(kAllLanes, held.scale, holder),
                                 __shfl_sync(kAllLanes, held.bias, holder)};
      pin(sums[vector * 4 + c] = finish(sums[vector * 4 + c], terms));
      pin(sums[vector * 4 + 2 + c] = finish(sums[vector * 4 + 2 + c], terms));
    }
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

// For outputs that TMA cannot write. Passing through shared memory lets the loop stay rolled. Pairs
// are swapped on the way, which also decides the sums' register banks: see swap_neighbours().
template <int kCount>
__device__ void store_vectors(const Epilogue& epilogue, Origin origin, uint8_t* staging,
                              const float (&sums)[kCount]) {
  const int lane = fresh_lane_index();
  constexpr int kRound = kBoxBytes / (kWarpSize * sizeof(float2));
  float2* const own = reinterpret_cast<float2*>(staging) + lane;
#pragma unroll 1
  for (int pair = 0; pair < kCount / 2; pair += 2) {
#pragma unroll
    for (int first = 0; first < kCount / 2; first += kRound) {
      if (pair != first) continue;
#pragma unroll
      for (int i = 0; i < lesser(kRound, kCount / 2 - first); ++i) {
        own[i * kWarpSize] = {sums[2 * (first + i) + 1], sums[2 * (first + i)]};
      }
    }
    const float2 upper = own[pair % kRound * kWarpSize];
    const float2 lower = own[(pair % kRound + 1) * kWarpSize];
    store_vector(epilogue, origin.m + lane / 4, origin.m_end, origin.n + pair * 4 + lane % 4 * 2,
                 swap_neighbours({upper.x, upper.y, lower.x, lower.y}));
  }
}

// Writes the first kColumns of a warp's sums to a box. Only a whole box is swizzled.
template <Format kFormat, int kColumns>
__device__ void fill_box(uint8_t* box, const float* sums) {
  const int lane = fresh_lane_index();
  const int row = lane % kBoxM;
#pragma unroll
  for (int chunk = 0; chunk < kColumns / 8; chunk += 2) {
    const float* eight = sums + chunk * 4;
    const int place = (chunk + lane / kBoxM) ^ (kColumns == kBoxN ? row % 8 : 0);
    stmatrix_x4(shared_address(box) + row * kColumns * 2 + place * kChunkBytes,
                {pack_pair(kFormat, eight[0], eight[1]), pack_pair(kFormat, eight[2], eight[3]),
                 pack_pair(kFormat, eight[4], eight[5]), pack_pair(kFormat, eight[6], eight[7])});
  }
}

template <typename Config>
__device__ uint8_t* boxes_of(Pipeline<Config>& pipeline, int warp) {
  return pipeline.epilogue + warp * greater(Config::kBoxes, 1) * kBoxBytes;
}

// Stores one warp's share of one part of a tile. It waits for no other warp.
template <typename Config, int kCount>
__device__ void store_part(const Arguments& args, Pipeline<Config>& pipeline, int warp,
                           Origin origin, int part, const float (&sums)[kCount]) {
  const int lane = fresh_lane_index();
  constexpr int kBoxes = Config::kBoxes;
  constexpr int kNarrowN = Config::kNarrowN;
  const int m = origin.m + warp * kBoxM;
  const int n = origin.n + part * Config::kPartN;
  if (m >= origin.m_end) return;
  uint8_t* const boxes = boxes_of(pipeline, warp);
  uint8_t* const narrow_box =
      kBoxes == 0
          ? boxes
          : pipeline.epilogue + (Config::kTileM * kBoxes * kBoxN + warp * kBoxM * kNarrowN) * 2;
  const auto fill = [&]<Format kFormat> {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      fill_box<kFormat, kBoxN>(boxes + box * kBoxBytes, sums + box * kBoxN / 2);
    }
    fill_box<kFormat, kNarrowN>(narrow_box, sums + kBoxes * kBoxN / 2);
  };
  tma_store_wait<0>();
  __syncwarp();
  if (__builtin_expect(args.store_is_plain, 1)) {
    fill.template operator()<Format::kBFloat16>();
  } else if (args.epilogue.store_by_tma) {
    fill.template operator()<Format::kFloat16>();
  } else {
    store_vectors(args.epilogue, {m, n, origin.m_end}, boxes, sums);
    return;
  }
  ptx::fence_proxy_async(ptx::space_shared);
  __syncwarp();
  if (Config::kGrouped && m + kBoxM > origin.m_end) {
#pragma unroll 1
    for (int box = 0; box < kBoxes; ++box) {
      copy_box<kBoxM, 8, kWarpSize>(args.epilogue, m, origin.m_end, n + box * kBoxN,
                                    boxes + box * kBoxBytes, lane);
    }
  } else if (elect_sync()) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      tma_store(args.maps.out, n + box * kBoxN, m, boxes + box * kBoxBytes);
    }
    if (kNarrowN > 0) tma_store(args.narrow_out, n + kBoxes * kBoxN, m, narrow_box);
    ptx::cp_async_bulk_commit_group();
  }
}

// Adds up the cluster's slices of a tile and stores this block's share. A thread takes what four
// lanes held, which is eight adjacent columns of two rows.
template <typename Config, int kParts, int kCount>
__device__ void reduce_and_store(const Arguments& args, Pipeline<Config>& pipeline, int rank,
                                 int warp, Origin origin, const float (&sums)[kParts][kCount]) {
  const Epilogue& epilogue = args.epilogue;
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
    inbox.template add_up<0, 1>(totals, vector, item / kVectors, 0);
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

// ---- A math warp's whole work ----

template <typename Config>
  requires(Config::kTile.kernel == Kernel::kPrefill)
__device__ void multiply(const Arguments& args, Pipeline<Config>& pipeline, int warp) {
  constexpr int kParts = Config::kParts;
  constexpr int kCount = Config::kPartN / 2;
  constexpr int kSpans = Config::kTileN / Config::kScaleSpan;
  constexpr Loop kLoop = Config::kLoop;
  using Position = typename Pipeline<Config>::Position;
  using Scales = float[kSpans][2];  // of one K block, for the thread's two rows
  const Work work(args.schedule);
  const int tiles = count_tiles_and_clear_rest<Config>(args.schedule, args.epilogue, warp);
  if (Config::kGrouped && work.first >= tiles) return;
  const int first_row = warp / kGroupWarps * kWgmmaRows;
  const OperandLayout a = pipeline.first_a(first_row);
  const OperandLayout b = pipeline.first_b(args);
  const uint32_t partner = pipeline.partner_barrier(args);
  const int slot = pinned(warp * kBoxM + lane_index() / 4 * 2);
  float sums[kParts][kCount];
  float2 totals[kCount / 2];
  SerialSlices<Config, kCount> serial(totals);
  Position at;  // of the oldest stage that is not yet released
  int tile = work.first;
  Origin origin = {};
  float2 a_scales;
  float b_scales[kSpans];
  // Decided now: after the last product, every cold constant and every taken branch costs time.
  const bool ends_plainly = uniform(!args.has_terms && !serial.is_on(args));
  const bool is_split = Config::kTile.may_cluster() && uniform(args.schedule.slices.value > 1);

  // B's scales are the same in all lanes. If the assembler saw that, it would wait for them at once
  // to move them to uniform registers.
  const auto read_scales = [&](Position from) {
    pipeline.wait_until_full(from);
    a_scales = *reinterpret_cast<const float2*>(&pipeline.a_scales[from.stage][slot]);
    const int stage = from.stage + (kLoop == Loop::kTurns ? static_cast<uint32_t>(slot) / 256 : 0);
#pragma unroll
    for (int i = 0; i < kSpans; ++i) b_scales[i] = pipeline.b_scales[stage][i];
  };

  const auto start_columns = [&](auto& product, Position from, int column) {
    wgmma_fence();
    block_product(product, a.advanced(pipeline.a_offset(from)),
                  b.advanced(pipeline.b_offset(from) + column * b.row_offset));
    wgmma_commit_group();
  };

  // Scales are read first: a read from shared memory would wait behind this warp's own wgmmas.
  const auto start_block = [&](auto& product, Scales& scales, Position from) {
    if (kLoop != Loop::kTurns) read_scales(from);
    start_columns(product, from, 0);
#pragma unroll
    for (int i = 0; i < kSpans; ++i) {
      pin(scales[i][0] = a_scales.x * b_scales[i]);
      pin(scales[i][1] = a_scales.y * b_scales[i]);
    }
  };

  // Adds a product that starts at `column`. The tile's last columns release the stage.
  const auto add = [&]<int kValues>(const float (&product)[kValues], const Scales& scales,
                                    int column) {
    if (column + 2 * kValues == Config::kTileN) {
      pipeline.release(at, partner);
      at.advance();
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int place = column / 2 + i;
      float& sum = sums[place / kCount][place % kCount];
      pin(sum = fmaf(product[i], scales[place * 2 / Config::kScaleSpan][i / 2 % 2], sum));
    }
  };

  // A full stage says that the kernel before has finished, so these warps need not ask.
  const auto store_previous_tile = [&](int part) {
    if (serial.slice() == 0) {
      if (tile != work.first) store_part(args, pipeline, warp, origin, part, sums[part]);
      if (part == kParts - 1) origin = pipeline.origin(args, at);
    }
#pragma unroll
    for (float& sum : sums[part]) sum = 0;
  };

  // One K block. Turns have no slack, so each reads the next block's scales while it waits.
  const auto multiply_wide_block = [&](bool is_first, bool is_last) {
    Scales scales;
    if constexpr (kLoop == Loop::kTwoHalves) {
      float halves[2][kCount / 2];
      start_block(halves[0], scales, at);
      start_columns(halves[1], at, Config::kTileN / 2);
      if (is_first) store_previous_tile(0);
      wgmma_wait_group<1>(halves[0]);
      add(halves[0], scales, 0);
      wgmma_wait_group<0>(halves[1]);
      add(halves[1], scales, Config::kTileN / 2);
    } else {
      float product[kCount];
      if (is_first) read_scales(at);
      start_block(product, scales, at);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (part > 0) start_columns(product, at, part * Config::kPartN);
        if (is_first) store_previous_tile(part);
        if (part == kParts - 1) read_scales(is_last ? at : at.next());
        wgmma_wait_group<0>(product);
        add(product, scales, part * Config::kPartN);
      }
    }
  };

  while (true) {
    int left = serial.steps(args, work);
    if constexpr (kLoop == Loop::kTwoBlocks) {
      float even[kCount];
      float odd[kCount];
      Scales even_scales;
      Scales odd_scales;
      start_block(even, even_scales, at);
      store_previous_tile(0);
#pragma unroll 1
      for (; left > 2; left -= 2) {
        start_block(odd, odd_scales, at.next());
        wgmma_wait_group<1>(even);
        add(even, even_scales, 0);
        start_block(even, even_scales, at.next());
        wgmma_wait_group<1>(odd);
        add(odd, odd_scales, 0);
      }
      if (left == 2) {
        start_block(odd, odd_scales, at.next());
        wgmma_wait_group<1>(even);
        add(even, even_scales, 0);
        wgmma_wait_group<0>(odd);
        add(odd, odd_scales, 0);
      } else {
        wgmma_wait_group<0>(even);
        add(even, even_scales, 0);
      }
    } else {
      multiply_wide_block(true, --left == 0);
      if (origin.m + first_row < origin.m_end) {
        // A taken branch between two turns costs dozens of cycles.
        constexpr int kUnrolled = Config::kTileN < 176 ? 3 : 2;  // more would spill
#pragma unroll 1
        for (; kLoop == Loop::kTurns && left > kUnrolled; left -= kUnrolled) {
#pragma unroll
          for (int i = 0; i < kUnrolled; ++i) multiply_wide_block(false, false);
        }
#pragma unroll 1
        for (; left > 0; --left) multiply_wide_block(false, left == 1);
      } else {
        // A warp group past the end of M only keeps the ring moving.
#pragma unroll 1
        for (; left > 0; --left, at.advance()) {
          pipeline.wait_until_full(at);
          pipeline.release(at, partner);
        }
      }
    }
    if (!ends_plainly) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (!args.has_terms) break;
        finish_sums(args, origin.expert, origin.n + part * Config::kPartN,
                    work.slice + serial.slice() == 0, sums[part]);
      }
      if (serial.is_on(args)) tma_store_wait<0>();  // frees the boxes
      __syncwarp();
      constexpr int kLent = Config::kBoxes * kBoxBytes;
      if (serial.template carry<kLent>(args, sums[0], boxes_of(pipeline, warp))) continue;
    }
    tile += work.stride;
    if (tile >= tiles) break;
  }

  if (is_split) {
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
