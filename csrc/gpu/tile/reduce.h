// The second step of split-K: adds the slices in order, then the bias, and rounds once. A kernel of
// its own does that, or the last block to finish a tile. No block ever waits for another.
#pragma once

#include <cstdint>

#include "gpu/platform/launch_shape.h"
#include "gpu/platform/memory.h"
#include "gpu/tile/epilogue.h"
#include "gpu/tile/plan.h"
#include "gpu/tile/work.h"

namespace torch_ck::gpu::tile {

inline constexpr int kReduceThreads = 128;
inline constexpr int kReduceColumns = 4;  // for each thread

// A thread's token and first column, counted from the panel's.
struct ReducePlace {
  uint32_t token;
  uint32_t column;
};

CK_HOST_DEVICE uint32_t reduce_threads_per_token(const Panel& panel) {
  return ceil_div<uint32_t>(panel.column_end - panel.first_column, kReduceColumns);
}

// Tokens follow each other without a gap.
inline uint32_t reduce_blocks(const Panel& panel) {
  const uint32_t threads = (panel.token_end - panel.first_token) * reduce_threads_per_token(panel);
  return ceil_div<uint32_t>(threads, kReduceThreads);
}

CK_DEVICE ReducePlace reduce_place(const Panel& panel, uint32_t block) {
  const uint32_t token_threads = reduce_threads_per_token(panel);
  const uint32_t index = block * kReduceThreads + thread_id();
  return {index / token_threads, index % token_threads * kReduceColumns};
}

inline Launch reduce_launch(uint32_t blocks, void* stream) {
  return {.grid = {.x = static_cast<int>(blocks)},
          .threads = kReduceThreads,
          .stream = stream,
          .dependent = true};
}

CK_DEVICE void reduce(const Panel& panel, const BlockValues& bias, const Output& out,
                      ReducePlace place) {
  constexpr int kBatch = 8;  // loads in flight
  using Partials = Words<kReduceColumns>;
  const uint32_t token = panel.first_token + place.token;
  const uint32_t column = panel.first_column + place.column;
  if (token >= panel.token_end || column >= panel.column_end) return;

  // Columns past the last hold whatever the workspace did.
  float biases[kReduceColumns] = {};
  if (bias.present()) {
#pragma unroll
    for (int i = 0; i < kReduceColumns; ++i) {
      biases[i] = bias.at(static_cast<int>(lesser(column + i, panel.column_end - 1)), 0, kNoBias);
    }
  }

  const float* partials = panel.partials + place.token * panel.partial_token_stride + place.column;
  float sums[kReduceColumns] = {};
  for (int first = 0; first < panel.slices; first += kBatch) {
    Partials batch[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= panel.slices) break;
      batch[i] =
          *reinterpret_cast<const Partials*>(partials + (first + i) * panel.partial_slice_stride);
    }
#pragma unroll
    for (int i = 0; i < kBatch * kReduceColumns; ++i) {
      sums[i % kReduceColumns] += bit_cast<float>(batch[i / kReduceColumns][i % kReduceColumns]);
    }
  }

#pragma unroll
  for (int i = 0; i < kReduceColumns; ++i) sums[i] = finish(sums[i], {.bias = biases[i]});
  const int bytes = size_of(out.format);
  void* const address = static_cast<uint8_t*>(out.data) + (token * out.row_stride + column) * bytes;
  if (column + kReduceColumns <= panel.column_end && is_aligned(address, kReduceColumns * bytes)) {
    store_vectors(address, out.format, sums);
    return;
  }
#pragma unroll
  for (int i = 0; i < kReduceColumns; ++i) {
    if (column + i < panel.column_end) out.store(token, column + i, sums[i]);
  }
}

// Whether this block is the one to add up a tile's slices. If so, it leaves their flags clear.
CK_DEVICE bool is_last_slice(uint64_t* flags, uint64_t done, int slices, int slice) {
  struct Verdict {
    bool is_last;
  };
  bool& is_last = shared<Verdict>().is_last;
  device_fence();
  block_barrier();
  if (wave_id() == 0) {
    if (lane_id() == 0) device_exchange(flags + slice, done);
    // Of two blocks that finish together, at least one now sees the other's flag.
    device_fence();
    const bool all_done = all_lanes(device_load(flags + lesser(lane_id(), slices - 1)) == done);
    // If both do, the first to clear this flag wins.
    if (lane_id() == 0) is_last = all_done && device_exchange(flags, 0) == done;
  }
  block_barrier();
  if (!is_last) return false;
  device_fence();
  if (thread_id() < slices) device_exchange(flags + thread_id(), 0);
  return true;
}

template <TileShape kShape>
CK_DEVICE void reduce_if_last(const GemmProblem& problem, const Panel& panel, uint32_t tile,
                              int slice) {
  constexpr int kTokenThreads = kShape.n() / kReduceColumns;
  if (!is_last_slice(panel.flags + tile * panel.slices, panel.done, panel.slices, slice)) return;
  const Work work = work_of(problem, panel, tile, slice, kShape.m, kShape.n());
#pragma unroll 1
  for (int i = thread_id(); i < kShape.m * kTokenThreads; i += kShape.waves() * kWaveSize) {
    reduce(panel, problem.bias, problem.out,
           {work.first_token - panel.first_token + i / kTokenThreads,
            work.first_column - panel.first_column + i % kTokenThreads * kReduceColumns});
  }
}

}  // namespace torch_ck::gpu::tile
