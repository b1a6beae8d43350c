// The main loops for 16-bit and INT8 tokens, in which wgmma adds straight into a tile's sums.
#pragma once

#include "gpu/hopper/mixed/consumer.cuh"
#include "gpu/hopper/mixed/widen.cuh"

namespace torch_ck::gpu::hopper::mixed {

inline constexpr int kBatchSlabs = kBatchWgmmas / 2;
inline constexpr int kStepSlabs = kStepBatches * kBatchSlabs;

// A warpgroup prepares a step's weights while the others' wgmmas run, and then issues its own.
// Overlapping the two within a warp measures slower.
template <typename Shape, typename Sums, typename Prepare>
__device__ void run_steps(Consumer<Shape>& consumer, Sums& sums, int steps, Prepare prepare) {
  constexpr int kStageSlabs = Shape::kStageBatches * kBatchSlabs;
  bool known_full = false;
  fence_registers(sums);
#pragma unroll 1
  do {
    Slab slabs[kStepSlabs];
    int stages[kStepBatches];
#pragma unroll
    for (int slab = 0; slab < kStepSlabs; ++slab) {
      if (slab % kStageSlabs == 0 && (slab > 0 || !known_full)) consumer.wait_for_stage();
      stages[slab / kBatchSlabs] = consumer.stage();
      slabs[slab] = prepare(slab);
      if (slab % kStageSlabs == kStageSlabs - 1) consumer.advance();
    }
#pragma unroll
    for (int i = 0; i < 2 * kStepSlabs; ++i) fence_registers(slabs[i / 2].fragments[i % 2].words);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kStepSlabs; ++i) {
      const OperandLayout tokens = consumer.tokens(stages[i / kBatchWgmmas], i / kBatchWgmmas);
      wgmma<Shape::kMath>(sums, slabs[i / 2].fragments[i % 2], tokens.descriptor(i % kBatchWgmmas));
      if ((i + 1) % (2 * kStageSlabs) == 0) wgmma_commit_group();
    }
    // Asking while the tensor cores are busy hides the answer's latency.
    known_full = consumer.stage_is_full();
    if constexpr (Shape::kStepStages == 2) {
      wgmma_wait_group<1>();
      consumer.release(stages[0]);
    }
    wgmma_wait_group<0>();
    consumer.release(stages[1]);
  } while (--steps > 0);
  fence_registers(sums);
}

template <typename Shape, typename Sums>
__device__ void multiply_int8(Consumer<Shape>& consumer, Sums& sums, int steps) {
  run_steps(consumer, sums, steps, [&](int slab) {
    const int chunk = slab % kBatchSlabs * 4;
    return Slab{{ldmatrix_x4(consumer.chunk_address(0, chunk)),
                 ldmatrix_x4(consumer.chunk_address(0, chunk + 2))}};
  });
}

template <typename Shape>
__device__ SlabCodes<Shape::kWeightBits> read_slab(const Consumer<Shape>& consumer, int slab) {
  SlabCodes<Shape::kWeightBits> codes;
  const int first = slab % (Shape::kStageBatches * kBatchSlabs) * codes.kChunks;
#pragma unroll
  for (int i = 0; i < 2 * codes.kChunks; ++i) {
    codes.rows[i % 2][i / 2] = ld_shared_v4(consumer.chunk_address(i % 2, first + i / 2));
  }
  return codes;
}

// With `kShortGroups` a step has more than one entry in the page.
template <Format kWeights, Folding kFolding, bool kShortGroups = false, typename Shape,
          typename Sums>
__device__ void run_widening(const Arguments& args, Consumer<Shape>& consumer, Sums& sums,
                             int steps, PageView page) {
  constexpr Format kMath = Shape::kMath;
  const uint32_t selector = pinned(lane_selector<kWeights>());
  uint32_t slabs_done = 0;
  Entry entries[2] = {};
  run_steps(consumer, sums, steps, [&](int slab) {
    if (kFolding != Folding::kNone && (kShortGroups || slab == 0)) {
      page.read(entries, (slabs_done << (kShortGroups ? args.log2_step_groups : 0)) / kStepSlabs);
    }
    ++slabs_done;
    return widen_slab<kMath, kWeights, kFolding>(read_slab(consumer, slab), selector, [&](int row) {
      const Entry entry = entries[row];
      if constexpr (kWeights == Format::kFp4) {
        return Factors<kMath>{.high = both<kMath>(slab < 2 ? entry.x : entry.y, slab % 2)};
      } else {
        return Factors<kMath>{.high = both<kMath>(entry.y, 1),
                              .low = bit_cast<Pair<kMath>>(entry.x),
                              .offset = both<kMath>(entry.y, 0)};
      }
    });
  });
}

template <typename Shape, typename Sums>
__device__ void run_int4(const Arguments& args, Consumer<Shape>& consumer, Sums& sums, int steps,
                         PageView page) {
  constexpr Format kInt4 = Format::kInt4;
  const bool whole = args.folding == Folding::kWhole;
  if (args.log2_step_groups == 0 && whole) {
    run_widening<kInt4, Folding::kWhole>(args, consumer, sums, steps, page);
  } else if (args.log2_step_groups == 0) {
    run_widening<kInt4, Folding::kSplit>(args, consumer, sums, steps, page);
  } else if (whole) {
    run_widening<kInt4, Folding::kWhole, true>(args, consumer, sums, steps, page);
  } else {
    run_widening<kInt4, Folding::kSplit, true>(args, consumer, sums, steps, page);
  }
}

// For scales outside the window. Each slab is multiplied unscaled, a few tokens at a time, and its
// product is scaled in fp32.
template <typename Shape, typename Sums>
__device__ void run_unfolded(const Arguments& args, Consumer<Shape>& consumer, Sums& sums,
                             int steps, PageView page) {
  constexpr Format kMath = Shape::kMath;
  constexpr int kStageSlabs = Shape::kStageBatches * kBatchSlabs;
  constexpr int kPartTokens = Shape::kBlocksPerSm == 1 ? 32 : 16;
  const float gain = detail::power_of_two(args.window.gain);
#pragma unroll 1
  for (int slab = 0; slab < steps * kStepSlabs; ++slab) {
    if (slab % kStageSlabs == 0) consumer.wait_for_stage();
    Entry entries[2];
    page.read(entries, (slab << args.log2_step_groups) / kStepSlabs);
    const auto codes = read_slab(consumer, slab);
    Slab weights;
    float scales[2];
    with_weight_format<Shape>(args, [&](auto format) {
      constexpr Format kWeights = decltype(format)::value;
      const uint32_t selector = lane_selector<kWeights>();
      weights = widen_slab<kMath, kWeights, Folding::kWhole>(codes, selector, [&](int row) {
        const Entry entry = entries[row];
        scales[row] = kWeights == Format::kFp4
                          ? decode(Format::kE8M0, prmt(entry.x, entry.y, slab % 4 * 2) & 0xFF)
                          : __uint_as_float(entry.x);
        return Factors<kMath>{.high = both<kMath>(power_bits(kMath, shrinkage(kMath, kWeights)), 0),
                              .offset = both<kMath>(entry.y, 0)};
      });
    });
    const OperandLayout tokens = consumer.tokens(consumer.stage(), slab / kBatchSlabs);
    multiply_in_parts<Shape, kPartTokens>(
        args, weights.fragments, tokens.advanced(slab % kBatchSlabs * 2 * tokens.k_offset),
        [&](int first, const auto& product) {
#pragma unroll
          for (int i = 0; i < kPartTokens / 2; ++i) {
            sums[first + i] += product[i] * (scales[i / 2 % 2] * gain);
          }
        });
    if (slab % kStageSlabs == kStageSlabs - 1) {
      consumer.release(consumer.stage());
      consumer.advance();
    }
  }
}

template <typename Shape, typename Sums>
__device__ void multiply_widening(const Arguments& args, Consumer<Shape>& consumer, Sums& sums,
                                  int steps) {
  if (Shape::kWeightBits == 8 && args.folding == Folding::kNone) {
    with_weight_format<Shape>(args, [&](auto format) {
      run_widening<decltype(format)::value, Folding::kNone>(args, consumer, sums, steps, {});
    });
    return;
  }
  consumer.for_each_page(steps, [&](PageView page, int page_steps) {
    if (__builtin_expect(!page.folded, 0)) {
      run_unfolded(args, consumer, sums, page_steps, page);
      return;
    }
    with_weight_format<Shape>(args, [&](auto format) {
      constexpr Format kWeights = decltype(format)::value;
      if constexpr (kWeights == Format::kInt4) {
        run_int4(args, consumer, sums, page_steps, page);
      } else {
        constexpr Folding kFolding = kWeights == Format::kFp4 ? Folding::kWhole : Folding::kSplit;
        run_widening<kWeights, kFolding>(args, consumer, sums, page_steps, page);
      }
    });
  });
}

}  // namespace torch_ck::gpu::hopper::mixed
