// The mixed kernel's epilogue.
//
// `thread` counts the math threads. It holds the tile's columns 2(thread / 4) and the next. Its
// vector v has them for the rows 8v + 2(thread % 4) and the next: x and y are the first column's.
#pragma once

#include <cstdint>

#include "gpu/hopper/mixed/block.cuh"

namespace torch_ck::gpu::hopper::mixed {

// One warp's loads of what a tile's epilogue needs.
template <typename C>
__device__ void load_tile_terms(const Arguments& args, TileTerms<C>& terms, Origin origin,
                                bool with_bias, uint32_t phase) {
  const Epilogue& epilogue = args.epilogue;
  const int last_n = epilogue.n - 1;
  prefetch_row(epilogue.scale, origin.expert, min(origin.n + lane_index() * 4, last_n), 0, 0);
  prefetch_row(epilogue.bias, origin.expert, min(origin.n + lane_index() * 4, last_n), 0, 0);
  cudaGridDependencySynchronize();
  ColumnTerms columns[C::kTileN / kWarpSize];
  load_terms(columns, epilogue, origin.expert, with_bias,
             [&](int i) { return min(origin.n + i * kWarpSize + lane_index(), last_n); });
  float a_scales[ceil_div(C::kTileM, kWarpSize)];
  gather(a_scales, args.a_scale, kNoScale, [&](int i) {
    return index_in(args.a_scale, min(origin.m + i * kWarpSize + lane_index(), origin.m_end - 1));
  });
  mbarrier_wait(&terms.empty, phase ^ 1);
#pragma unroll
  for (int i = 0; i < C::kTileN; i += kWarpSize) {
    terms.columns[i + lane_index()] = columns[i / kWarpSize];
  }
#pragma unroll
  for (int i = 0; i < C::kTileM; i += kWarpSize) {
    if (lane_index() < C::kTileM) terms.a_scales[i + lane_index()] = a_scales[i / kWarpSize];
  }
  if (lane_index() == 0) terms.origin = origin;
  ptx::mbarrier_arrive(&terms.full);
}

template <typename C>
__device__ __forceinline__ void finish_sums(const Arguments& args, const TileTerms<C>& terms,
                                            uint32_t thread, const typename C::Sums& sums,
                                            const float (&units)[2],
                                            float (&results)[C::kTileM / 2]) {
  const bool swapped = !C::kConverts && has_rows_swapped(thread / 4);
  ColumnTerms columns[2];
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    columns[c] = terms.columns[thread / 4 * 2 + c];
    columns[c].scale *= args.sum_unit * units[c];
  }
  const auto sum = [&](int i) { return static_cast<float>(swapped ? sums[i ^ 2] : sums[i]); };
  if (C::kConverts && !args.a_scale.present()) {
#pragma unroll
    for (int i = 0; i < C::kTileM / 2; ++i) results[i] = finish(sum(i), columns[i / 2 % 2]);
    return;
  }
#pragma unroll
  for (int i = 0; i < C::kTileM / 2; ++i) {
    const float a_scale = terms.a_scales[i / 4 * 8 + thread % 4 * 2 + i % 2];
    results[i] = finish(sum(i), columns[i / 2 % 2], a_scale);
  }
}

// Some vectors in a row, of which the first has the rows `m` and the next.
template <int kCount>
__device__ void store_vectors(const Arguments& args, int m, int m_end, int n,
                              const float4 (&vectors)[kCount]) {
  const Output& out = args.epilogue.out;
  if (m >= m_end || n >= args.epilogue.n) return;
  if (args.store_pairs) {
    auto* const first = reinterpret_cast<uint32_t*>(element_at<Format::kBFloat16>(out, m, n));
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int row = i / 2 * 8 + i % 2;
      const float4& v = vectors[i / 2];
      const uint32_t pair =
          i % 2 == 0 ? pack_pair(out.format, v.x, v.z) : pack_pair(out.format, v.y, v.w);
      if (i == 0 || row < m_end - m) first[row * (out.row_stride >> 1)] = pair;
    }
    return;
  }
  with_format(out.format, [&](auto format) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      store_2x2<decltype(format)::value>(args.epilogue, {m + 8 * i, 1}, m_end, {n, 1},
                                         transposed(vectors[i]));
    }
  });
}

// The registers move down after each round, so that the loop can stay rolled.
template <int kCount>
__device__ __forceinline__ void store_from_registers(const Arguments& args, Origin origin,
                                                     uint32_t thread, float (&results)[1][kCount]) {
  constexpr int kRound = lesser(kCount, 16);
#pragma unroll 1
  for (int row = 0; row < 2 * kCount; row += 2 * kRound) {
    float4 vectors[kRound / 4];
#pragma unroll
    for (int v = 0; v < kRound / 4; ++v) vectors[v] = vector_of(results, v);
    store_vectors(args, origin.m + row + thread % 4 * 2, origin.m_end, origin.n + thread / 4 * 2,
                  vectors);
#pragma unroll
    for (int i = kRound; i < kCount; ++i) results[0][i - kRound] = results[0][i];
  }
}

// TMA clips a box at the end of the output, but not at an expert's last row.
__device__ inline void send_boxes(const Arguments& args, int m, int m_end, int n,
                                  const uint8_t* box, uint32_t thread) {
  const int whole_end = args.schedule.experts > 0 ? m_end - kBoxM + 1 : m_end;
#pragma unroll 1
  for (; m < whole_end; m += kBoxM, box += kBoxBytes) {
    if (thread % kGroupThreads == 0) tma_store(args.maps.out, n, m, box);
  }
  ptx::cp_async_bulk_commit_group();
  if (m < m_end) {
    copy_box<kBoxM, 8, kGroupThreads>(args.epilogue, m, m_end, n, box, thread % kGroupThreads);
  }
}

// Through shared memory and TMA, so that the last boxes leave while the next tile is under way.
template <Format kFormat, int kGroupBoxes, int kCount>
__device__ __forceinline__ void store_boxes(const Arguments& args, Origin origin, uint32_t thread,
                                            uint8_t* all_boxes, const float (&results)[kCount]) {
  constexpr int kRoundM = kGroupBoxes * kBoxM;
  const int group = uniform(thread / kGroupThreads);
  const bool is_sender = thread % kGroupThreads == 0;
  const int n = origin.n + group * kBoxN;
  const int row = thread % 4 * 2;
  const int byte = thread % kGroupThreads / 4 * 4;
  uint8_t* const boxes = all_boxes + group * kGroupBoxes * kBoxBytes;
#pragma unroll
  for (int first = 0; first < 2 * kCount; first += kRoundM) {
    if (is_sender) tma_store_wait<0>();
    bar_sync(kBoxBarrier + group, kGroupThreads);
#pragma unroll
    for (int v = 0; v < kRoundM / 8; ++v) {
      const float* const four = &results[first / 2 + v * 4];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int swizzled = byte ^ (row + r) * kChunkBytes;
        *reinterpret_cast<uint32_t*>(boxes + (v * 8 + row + r) * kBoxRowBytes + swizzled) =
            pack_pair(kFormat, four[r], four[2 + r]);
      }
    }
    ptx::fence_proxy_async(ptx::space_shared);
    bar_sync(kBoxBarrier + group, kGroupThreads);
    send_boxes(args, origin.m + first, min(origin.m + first + kRoundM, origin.m_end), n, boxes,
               thread);
  }
}

template <typename C, int kCount>
__device__ __forceinline__ void store_tile(const Arguments& args, Storage<C>& storage,
                                           Origin origin, uint32_t thread,
                                           float (&results)[1][kCount]) {
  if constexpr (Storage<C>::kHasBoxes) {
    constexpr int kBoxes = Storage<C>::kGroupBoxes;
    if (args.epilogue.store_by_tma) {
      if (args.epilogue.out.format == Format::kBFloat16) {
        store_boxes<Format::kBFloat16, kBoxes>(args, origin, thread, storage.epilogue, results[0]);
      } else {
        store_boxes<Format::kFloat16, kBoxes>(args, origin, thread, storage.epilogue, results[0]);
      }
      return;
    }
  }
  store_from_registers(args, origin, thread, results);
}

// Adds up the cluster's slices of a tile, and stores this block's share.
template <typename C, int kCount>
__device__ __forceinline__ void reduce_and_store(const Arguments& args, Storage<C>& storage,
                                                 Origin origin, int warp,
                                                 const float (&results)[1][kCount]) {
  constexpr int kVectors = kCount / 4;
  constexpr bool kOwnsInbox = Storage<C>::kOwnsInbox;
  const Divisor& run = args.epilogue.run;
  const auto slice = static_cast<int>(ptx::get_sreg_cluster_ctarank());
  Inbox<C::kMathWarps, kVectors, !kOwnsInbox> inbox(kOwnsInbox ? storage.epilogue : storage.b[0],
                                                    &storage.inbox_full, args.schedule.slices.value,
                                                    run, slice);
  wait_for_cluster(args.schedule);
  inbox.exchange(warp, results);
  // A warp takes a few vectors of eight pairs of columns at a time.
  constexpr int kBatch = lesser(ceil_div(kVectors, 4), 4);
  constexpr int kBatches = kVectors / kBatch;
#pragma unroll 1
  for (uint32_t unit = warp;; unit += C::kMathWarps) {
    const int pair = unit / kBatches * kWarpPairs + lane_index() / 4;
    if (pair >= inbox.owned_pairs()) return;
    const int vector = unit % kBatches * kBatch;
    float4 totals[kBatch];
    inbox.template add_up<1, 0>(totals, vector, pair, lane_index() % 4);
    store_vectors(args, origin.m + vector * 8 + lane_index() % 4 * 2, origin.m_end,
                  origin.n + (slice * run.value + pair) * 2, totals);
  }
}

}  // namespace torch_ck::gpu::hopper::mixed
