// out = A x B^T for 16-bit A against 8- or 4-bit B with group scales, and for INT8 x INT8. Dense
// and for experts.
//
// Tile    16 to 256 along M by 128 or 192 along N. The product is transposed, because only wgmma's
//         left operand may come from registers: B is converted there, and A stays in shared memory.
// Warps   One warp group loads. Its first warp drives TMA, and its last ones fill tables with B's
//         group scales (scales.cuh), one warp for each math warp group. The epilogue's terms are
//         fetched by the warp that is left, or else by the first.
//         Two or three math warp groups take 64 rows of B each. They multiply in turn, and in
//         between convert their next weights (convert.cuh) and scale them (apply.cuh).
// Memory  A ring of stages of A and B; a ring of tables for each math warp group; one tile's terms;
//         and boxes of results, or an inbox for split-K (block.cuh). Small tiles take half of an
//         SM.
//
// A step along K is 256 bytes of A, so eight wgmmas. They add straight into the tile's sums. A warp
// group's turn is a step, or half of one in the largest tile.
#pragma once

#include <cstdint>

#include "gpu/hopper/mixed/apply.cuh"
#include "gpu/hopper/mixed/store.cuh"

namespace torch_ck::gpu::hopper::mixed {

// ---- The loading warps ----

// One thread's loads for one tile. `depth` counts stages along K.
template <typename C>
__device__ void load_tile(const Arguments& args, Storage<C>& storage, const Work& work,
                          Cursor<Storage<C>::kStages> at, Origin origin, uint64_t policy,
                          bool is_first, bool starts_next) {
  using Ring = Storage<C>;
  constexpr int kOpeningStages =
      lesser(Ring::kStages - 1, ceil_div(48 * 1024, Ring::kABytes + Ring::kBBytes));
  const Schedule& schedule = args.schedule;
  const int begin = work.steps.begin * C::kStepStages;
  const int end = work.steps.end * C::kStepStages;
  const int row = origin.n + origin.expert * schedule.rows_between_experts;
  const auto box_of_b = [&](int depth) {
    return args.preshuffled ? int3{0, depth * (C::kRowBytes / kChunkBytes), row / kTileRows}
                            : int3{depth * C::kRowBytes, row, 0};
  };
  if (is_first && !C::is_grouped(schedule)) {
    // Keeps memory busy while the kernel before this one finishes. That kernel may still be writing
    // B: a prefetch is safe because it stops at L2, where those writes land too.
    const int prefetch_end = min(end, begin + schedule.prefetch_steps * C::kStepStages);
#pragma unroll 1
    for (int depth = begin; depth < prefetch_end; ++depth) {
      cp_async_bulk_prefetch_tensor(args.maps.b, box_of_b(depth));
    }
  }
  const bool is_short = origin.m_end - origin.m <= schedule.short_m;
  const CUtensorMap& a_map = is_short ? args.maps.short_a : args.maps.a;
  const int a_rows = is_short ? schedule.short_m : C::kTileM;
  const int lead = starts_next ? max(begin, end - 1 - kLeadSteps * C::kStepStages) : -1;
  cudaGridDependencySynchronize();
#pragma unroll 1
  for (int depth = begin; depth < end; ++depth, at.advance()) {
    // The first stage, and the scales above all, must not queue behind a whole ring of loads.
    if (is_first && depth == begin + kOpeningStages) {
      const bool has_tables = args.groups.scaling != Scaling::kNone;
      mbarrier_wait(has_tables ? &storage.tables_started : storage.full, 0);
    }
    mbarrier_wait(&storage.empty[at.stage], at.phase ^ 1);
    uint64_t* const barrier = &storage.full[at.stage];
    mbarrier_arrive_expect_tx(barrier, C::kStageBlocks * a_rows * kBlockBytes + Ring::kBBytes);
    cp_async_bulk_tensor(storage.b[at.stage], args.maps.b, box_of_b(depth), barrier, policy);
#pragma unroll
    for (int block = 0; block < C::kStageBlocks; ++block) {
      const int byte = (depth * C::kStageBlocks + block) * kBlockBytes;
      cp_async_bulk_tensor(storage.a[at.stage] + block * C::kTileM * kBlockBytes, a_map,
                           {byte, origin.m, 0}, barrier, kEvictNormal);
    }
    if (depth == lead) cudaTriggerProgrammaticLaunchCompletion();
  }
}

// The work of a warp that drives TMA, or fetches the epilogue's terms, or does both.
template <bool kOperands, bool kTerms, typename C>
__device__ void load_tiles(const Arguments& args, Storage<C>& storage) {
  const Schedule& schedule = args.schedule;
  const Work work(schedule);
  Scheduler<C> scheduler(schedule);
  Origin origin;
  bool more = scheduler.locate(work.first, origin);
  wait_for_set_up<C>(schedule);
  Cursor<Storage<C>::kStages> at;
  uint32_t phase = 0;
  for (int tile = work.first; more; more = scheduler.locate(tile += work.stride, origin)) {
    const bool starts_next = !C::is_grouped(schedule) && tile + work.stride >= schedule.tiles;
    if (kOperands && elect_sync()) {
      load_tile(args, storage, work, at, origin, scheduler.policy_for_b(), tile == work.first,
                starts_next);
    }
    if constexpr (kTerms) {
      __syncwarp();
      load_tile_terms(args, storage.terms, origin, work.slice == 0, phase);
    }
    at = at.after((work.steps.end - work.steps.begin) * C::kStepStages);
    phase ^= 1;
  }
  if (kOperands && C::is_grouped(schedule)) cudaTriggerProgrammaticLaunchCompletion();
}

// ---- The math warps ----

// The main loop. A warp converts a whole turn's weights and then multiplies them; overlapping the
// two measures slower.
template <Format kB, Scaling kScaling, int kGroup, typename C>
__device__ __forceinline__ void run_steps(Reader<C>& reader, typename C::Sums& sums, Rows& rows,
                                          Steps<C>& steps) {
  constexpr Format kMath = C::kMath;
  constexpr int kEntryWgmmas = kGroup / 16 * (kScaling == Scaling::kPacked ? 4 : 1);  // at least
  constexpr int kTurnStages = C::kTurnWgmmas / C::kStageWgmmas;
  const Arguments& args = reader.args;
  const uint32_t selector = pinned(lane_selector<kB, kMath>());
  const int own_k = lane_index() % 4 * 2;
  const auto dithers =
      bit_cast<Pair<kMath>>(pinned(pack_pair(kMath, -dither(own_k), -dither(own_k + 1))));
  const uint32_t pair = pinned(threadIdx.x % kGroupThreads / 4);
  bool known_full = false;
  fence_registers(sums);
#pragma unroll 1
  do {
    Entry entry = {};
#pragma unroll
    for (int first = 0; first < kStepWgmmas; first += C::kTurnWgmmas) {
      // Read and convert.
      Fragment fragments[C::kTurnWgmmas];
      int stages[kTurnStages];
      Codes<C::kBBits> codes;
#pragma unroll
      for (int j = 0; j < C::kTurnWgmmas; ++j) {
        const int i = first + j;
        if (j % C::kStageWgmmas == 0) {
          if (j > 0 || !known_full) reader.wait_until_full();
          stages[j / C::kStageWgmmas] = reader.at.stage;
        }
        if constexpr (C::kConverts) {
          if (kScaling != Scaling::kNone && i % kEntryWgmmas == 0) {
            entry =
                read_entry<kB, kScaling>(steps, i == 0 ? 0 : args.groups.entry_offsets[i], pair);
          }
          if (i % 2 == 0) codes = reader.read_codes(i);
#pragma unroll
          for (int row = 0; row < 2; ++row) {
            scaled_row<kMath, kB, kScaling, kGroup>(fragments[j], args, codes, i, row, entry,
                                                    selector, dithers, rows.extremes[row]);
          }
        } else {
          ldmatrix_x4(fragments[j].words, reader.b_address(reader.chunks[0][i % kBlockWgmmas * 2]));
        }
        if ((j + 1) % C::kStageWgmmas == 0) reader.at.advance();
      }
      if constexpr (is_fp8(kB) && kMath == Format::kBFloat16) {
        // Unless the first wgmma needs them, ptxas leaves the checks for NaN until the turn.
        fragments[0].words[0] |= (rows.extremes[0] | rows.extremes[1]) & hidden_zero(args);
      }
#pragma unroll
      for (Fragment& fragment : fragments) fence_registers(fragment.words);
      if constexpr (kScaling == Scaling::kRescaled) {
        if (first == 0) rows.rescale(sums, entry.words.y);
      }

      // Multiply.
      wgmma_fence();
#pragma unroll
      for (int j = 0; j < C::kTurnWgmmas; ++j) {
        // Before the first wgmma, ptxas would move half of the conversion into the turn.
        if (C::kConverts && j == 1) reader.begin_turn();
        if (C::kConverts && j == C::kTurnWgmmas - 2) reader.end_turn();  // early, to leave no gap
        wgmma<kMath>(sums, fragments[j], reader.a_descriptor(stages[j / C::kStageWgmmas], j));
        if ((j + 1) % C::kStageWgmmas == 0) wgmma_commit_group();
      }
      // Asking while the tensor cores are busy hides the answers' latency.
      if (first + C::kTurnWgmmas == kStepWgmmas) steps.template advance<kScaling>();
      known_full = reader.is_full();
      if constexpr (kTurnStages == 2) {
        wgmma_wait_group<1>();
        reader.release(stages[0]);
      }
      wgmma_wait_group<0>();
      if constexpr (kScaling == Scaling::kRescaled) fence_registers(sums);
      reader.release(stages[kTurnStages - 1]);
    }
  } while (steps.are_left() && (kScaling == Scaling::kNone || steps.in_window != 0));
  fence_registers(sums);
}

// Device code cannot call std::array's functions.
inline constexpr int kLoopCount = kLoops.size();
template <int kIndex>
inline constexpr Loop kLoopAt = kLoops[kIndex];

// Runs the row of kLoops that the call has.
template <int kIndex = 0, typename C>
__device__ __forceinline__ void run_loop(Reader<C>& reader, typename C::Sums& sums, Rows& rows,
                                         Steps<C>& steps) {
  if constexpr (kIndex < kLoopCount) {
    constexpr Loop kLoop = kLoopAt<kIndex>;
    if constexpr (bits_of(kLoop.b) == C::kBBits && converts(C::kMath, kLoop.b)) {
      if (reader.args.loop == kIndex) {
        run_steps<kLoop.b, kLoop.scaling, kLoop.group>(reader, sums, rows, steps);
        return;
      }
    }
    run_loop<kIndex + 1>(reader, sums, rows, steps);
  } else {
    __builtin_unreachable();
  }
}

// ---- The kernel ----

template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    mixed_kernel(const __grid_constant__ Arguments args) {
  const Schedule& schedule = args.schedule;
  auto& storage = shared_storage<Storage<C>>();
  const int warp = warp_index() - kGroupWarps;
  if (warp < 0) {
    const int loader = warp + kGroupWarps;
    setmaxnreg_dec<C::kBlocksPerSm == 1 ? 56 : 48>();
    const int served = loader - (kGroupWarps - C::kMathGroups);
    if (loader == 0) {
      load_tiles<true, C::kMathGroups == 3>(args, storage);
    } else if (C::kMathGroups == 2 && served < 0) {
      load_tiles<false, true>(args, storage);
    } else {
      wait_for_set_up<C>(schedule);
      if constexpr (C::kConverts) {
        if (args.groups.scaling != Scaling::kNone) {
          fill_tables<C>(schedule, args.groups, storage.tables[served], &storage.tables_started,
                         served * kWgmmaRows);
        }
      }
    }
    wait_for_cluster(schedule);
    return;
  }

  // The math warps set up, while the loading warps work out their first addresses.
  if (warp == 0 && elect_sync()) {
    storage.set_up();
  } else if (warp == 1 && elect_sync()) {
    prefetch_tensormap(args.maps.b);
    args.maps.prefetch(schedule, args.epilogue);
  }
  wait_for_set_up<C>(schedule);
  if constexpr (C::kConverts) {
    prefetch_first_groups<C>(schedule, args.groups, warp * kWarpSize + lane_index());
  }
  setmaxnreg_inc<C::kBlocksPerSm == 2 ? 96 : C::kMathGroups == 3 ? 152 : 224>();

  const Work work(schedule);
  const int tiles = count_tiles_and_clear_rest<C>(schedule, args.epilogue, warp);
  Reader<C> reader(args, storage, warp);
  Steps<C> steps(args.groups, storage.tables[warp / kGroupWarps], work.steps);
  uint32_t phase = 0;
  for (int tile = work.first; tile < tiles; tile += work.stride, phase ^= 1) {
    typename C::Sums sums = {};
    Rows rows;
    steps.start_tile();
    if constexpr (C::kConverts) {
      while (steps.are_left()) {
        if (__builtin_expect(steps.in_window, 1)) {
          run_loop(reader, sums, rows, steps);
        } else {
          run_step_in_fp32(reader, sums, rows, steps);
        }
      }
    } else {
      run_steps<Format::kInt8, Scaling::kNone, 128>(reader, sums, rows, steps);
    }
    if constexpr (C::kMath == Format::kBFloat16 && C::kBBits == 8) rows.spread_nans(args.decoder);

    // Unless pinned here, the addresses of the stores would take registers from the main loop.
    const uint32_t thread = pinned(threadIdx.x - kGroupThreads);
    float results[1][C::kTileM / 2];
    mbarrier_wait(&storage.terms.full, phase);
    const Origin origin = storage.terms.origin;
    finish_sums<C>(args, storage.terms, thread, sums, rows.units, results[0]);
    ptx::mbarrier_arrive(&storage.terms.empty);
    if (schedule.slices.value > 1) {
      reduce_and_store(args, storage, origin, thread / kWarpSize, results);
      return;
    }
    store_tile(args, storage, origin, thread, results);
  }
  // Shared memory must outlive the copies that read it.
  if constexpr (Storage<C>::kHasBoxes) tma_store_wait<0>();
}

}  // namespace torch_ck::gpu::hopper::mixed
