// The kernel. It computes the transposed product, because only wgmma's left operand may come from
// registers: each of two math warpgroups converts 64 rows of weights there, while its last batch of
// wgmmas runs, and tokens stay in shared memory.
#pragma once

#include "hopper/mixed/epilogue.cuh"
#include "hopper/mixed/pipeline.cuh"

namespace torch_ck::hopper::mixed {

// One math warp's walk through the ring. wgmma's rows g and g + 8 are the warp's channels 2g and
// 2g + 1, so that a thread's results lie side by side.
template <typename Shape>
class Multiplier {
  static constexpr Format kMath = Shape::kMath;
  static constexpr int kTokens = Shape::kTokens;
  static constexpr int kBatchSlabs = 2;
  static constexpr int kStepSlabs = kStepBatches * kBatchSlabs;
  static constexpr int kStageSlabs = Shape::kStageBatches * kBatchSlabs;
  using Codes = SlabCodes<Shape::kWeightBits>;
  using Position = typename Pipeline<Shape>::Position;

 public:
  using Sums = typename Shape::Sum[kTokens / 2];

  __device__ Multiplier(const Arguments& args, Pipeline<Shape>& pipeline, int warp)
      : args_(args),
        pipeline_(pipeline),
        warp_(warp),
        tokens_(swizzled_rows().placed_at(shared_address(pipeline.tokens))) {
    int row = lane_index() / 4 * 2;
    int chunk = 0;
    if constexpr (!Shape::kWidens) {
      const int pair = lane_index() % 8;
      row = 2 * pair + (lane_index() / 8 % 2 ^ (has_channels_swapped(pair) ? 1 : 0));
      chunk = lane_index() / 16;
    }
    own_chunk_ = pinned(chunk_offset(args.preshuffled, Shape::kRowBytes, warp * 16 + row, chunk));
  }

  // Adds the products of the next `steps` steps.
  __device__ void add_steps(Sums& sums, int steps) {
    if constexpr (!Shape::kWidens) {
      const auto read = [&](int slab) {
        const int chunk = slab % kStageSlabs * 4;
        return Slab{
            {ldmatrix_x4(chunk_address(0, chunk)), ldmatrix_x4(chunk_address(0, chunk + 2))}};
      };
      run(sums, steps, read, [](const Slab& codes, int /*slab*/) { return codes; });
    } else if (Shape::kWeightBits == 8 && args_.folding == Folding::kNone) {
      with_weight_format([&](auto format) {
        run_widening<decltype(format)::value, Folding::kNone>(sums, steps, 0);
      });
    } else {
      const int page_steps = kPageGroups >> args_.log2_step_groups;
      for (; steps > 0; steps -= page_steps) add_page(sums, min(steps, page_steps));
    }
  }

 private:
  template <typename Visit>
  __device__ void with_weight_format(Visit visit) const {
    constexpr Format kInteger = Shape::kWeightBits == 4 ? Format::kInt4 : Format::kInt8;
    constexpr Format kFloat = Shape::kWeightBits == 4 ? Format::kFp4 : Format::kE4M3;
    if (args_.weight_format == kInteger) {
      visit(std::integral_constant<Format, kInteger>{});
    } else {
      visit(std::integral_constant<Format, kFloat>{});
    }
  }

  __device__ void add_page(Sums& sums, int steps) {
    GroupPages& pages = pipeline_.pages[warp_ / kGroupWarps];
    mbarrier_wait(&pages.full[page_.stage], page_.phase);
    const uint32_t entries =
        shared_address(&pages.entries[page_.stage][warp_ % kGroupWarps][0][lane_index() / 4]);
    if (__builtin_expect(uniform(pages.folded[page_.stage]) == 0, 0)) {
      run_unfolded(sums, steps, entries);
    } else {
      with_weight_format([&](auto format) {
        constexpr Format kWeights = decltype(format)::value;
        if constexpr (Shape::kWeightBits == 8) {
          run_widening<kWeights, Folding::kSplit>(sums, steps, entries);
        } else if (kWeights == Format::kFp4 || args_.folding == Folding::kWhole) {
          run_widening<kWeights, Folding::kWhole>(sums, steps, entries);
        } else if constexpr (kWeights == Format::kInt4) {
          run_widening<kWeights, Folding::kSplit>(sums, steps, entries);
        }
      });
    }
    ptx::mbarrier_arrive(&pages.empty[page_.stage]);
    page_.advance();
  }

  // The main loop. No wgmma is pending when it turns: ptxas would reserve the registers of its
  // fragments in the whole kernel.
  template <typename Read, typename Convert>
  __device__ void run(Sums& sums, int steps, Read read, Convert convert) {
    fence_sums(sums);
#pragma unroll 1
    do {
      const int first_stage = at_.stage;
#pragma unroll
      for (int first = 0; first < kStepSlabs; first += kBatchSlabs) {
        if (first == kStageSlabs) at_.advance();
        if (first % kStageSlabs == 0) mbarrier_wait(&pipeline_.full[at_.stage], at_.phase);
        const Slab slabs[] = {convert(read(first), first), convert(read(first + 1), first + 1)};
        const OperandLayout tokens = token_rows(at_.stage, first);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatchWgmmas; ++i) {
          wgmma<kMath>(sums, slabs[i / 2].fragments[i % 2], tokens.descriptor(i));
        }
        wgmma_commit_group();
      }
      if constexpr (Shape::kStepStages == 2) {
        wgmma_wait_group<1>();
        release(first_stage);
      }
      wgmma_wait_group<0>();
      release(at_.stage);
      at_.advance();
    } while (--steps > 0);
    fence_sums(sums);
  }

  // `entries` is the address of the thread's first two in the page.
  template <Format kWeights, Folding kFolding>
  __device__ void run_widening(Sums& sums, int steps, uint32_t entries) {
    const uint32_t selector = pinned(lane_selector<kWeights>());
    // INT4 may start a group at any slab, and the other formats only at a step.
    const int within_group = kWeights == Format::kInt4 ? 3 >> args_.log2_step_groups : 3;
    uint4 two = {};
    const auto read = [&](int slab) {
      if (kFolding != Folding::kNone && (slab & within_group) == 0) {
        two = ld_shared_v4(entries);
        entries += sizeof(GroupPages::entries[0][0][0]);
      }
      return read_codes(slab);
    };
    run(sums, steps, read, [&](const Codes& codes, int slab) {
      return widen_slab<kMath, kWeights, kFolding>(codes, selector, [&](int row) {
        const Entry entry = row == 0 ? Entry{two.x, two.y} : Entry{two.z, two.w};
        if constexpr (kWeights == Format::kFp4) {
          return Factors<kMath>{both<kMath>(slab < 2 ? entry.x : entry.y, slab % 2)};
        } else {
          return Factors<kMath>{both<kMath>(entry.y, 1), bit_cast<Pair<kMath>>(entry.x),
                                both<kMath>(entry.y, 0)};
        }
      });
    });
  }

  // For scales outside the window. Each slab is multiplied unscaled, a few tokens at a time, and
  // its product is scaled in fp32.
  __device__ void run_unfolded(Sums& sums, int steps, uint32_t entries) {
    constexpr int kPartTokens = Shape::kBlocksPerSm == 1 ? 32 : 16;
    const float gain = detail::power_of_two(args_.window.gain);
    // If ptxas saw that each part starts afresh, it would hold all their products at once.
    const int hidden_zero = args_.m >> 31;
#pragma unroll 1
    for (int slab = 0; slab < steps * kStepSlabs; ++slab) {
      if (slab % kStageSlabs == 0) mbarrier_wait(&pipeline_.full[at_.stage], at_.phase);
      const int group = (slab << args_.log2_step_groups) / kStepSlabs;
      const uint4 two = ld_shared_v4(entries + group * sizeof(GroupPages::entries[0][0][0]));
      const Codes codes = read_codes(slab);
      Slab weights;
      float scales[2];
      with_weight_format([&](auto format) {
        constexpr Format kWeights = decltype(format)::value;
        const auto factors_of = [&](int row) {
          const Entry entry = row == 0 ? Entry{two.x, two.y} : Entry{two.z, two.w};
          scales[row] = kWeights == Format::kFp4
                            ? decode(Format::kE8M0, prmt(entry.x, entry.y, slab % 4 * 2) & 0xFF)
                            : __uint_as_float(entry.x);
          constexpr uint32_t kUnit = power_bits(kMath, shrinkage(kMath, kWeights));
          return Factors<kMath>{.high = both<kMath>(kUnit, 0), .offset = both<kMath>(entry.y, 0)};
        };
        weights = widen_slab<kMath, kWeights, Folding::kWhole>(codes, lane_selector<kWeights>(),
                                                               factors_of);
      });
      float product[kPartTokens / 2] = {};
      fence_sums(product);
      const OperandLayout tokens = token_rows(at_.stage, slab);
#pragma unroll
      for (int first = 0; first < kTokens; first += kPartTokens) {
        const OperandLayout part = tokens.advanced(first * tokens.row_offset);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          wgmma<kMath>(product, weights.fragments[i], part.descriptor(i), i | hidden_zero);
        }
        wgmma_commit_group();
        wgmma_wait_group<0>();
        fence_sums(product);
#pragma unroll
        for (int i = 0; i < kPartTokens / 2; ++i) {
          sums[first / 2 + i] += product[i] * (scales[i / 2 % 2] * gain);
        }
      }
      if (slab % kStageSlabs == kStageSlabs - 1) {
        release(at_.stage);
        at_.advance();
      }
    }
  }

  __device__ Codes read_codes(int slab) const {
    Codes codes;
#pragma unroll
    for (int i = 0; i < 2 * Codes::kChunks; ++i) {
      const int chunk = slab % kStageSlabs * Codes::kChunks + i / 2;
      codes.rows[i % 2][i / 2] = ld_shared_v4(chunk_address(i % 2, chunk));
    }
    return codes;
  }

  __device__ uint32_t chunk_address(int row, int chunk) const {
    return shared_address(pipeline_.weights) +
           ((own_chunk_ + at_.stage * sizeof(pipeline_.weights[0])) ^
            args_.chunk_offsets[row][chunk]);
  }

  __device__ OperandLayout token_rows(int stage, int slab) const {
    const int batch = stage * Shape::kStageBatches + slab % kStageSlabs / kBatchSlabs;
    return tokens_.advanced(batch * kTokens * tokens_.row_offset +
                            slab % kBatchSlabs * 2 * tokens_.k_offset);
  }

  // Every lane arrives, for its own reads of the weights.
  __device__ void release(int stage) { ptx::mbarrier_arrive(&pipeline_.empty[stage]); }

  const Arguments& args_;
  Pipeline<Shape>& pipeline_;
  int warp_;
  OperandLayout tokens_;
  uint32_t own_chunk_;  // the offset in a stage of this lane's first read
  Position at_;
  GroupPages::Position page_;
};

template <typename Shape>
__device__ void multiply(const Arguments& args, Pipeline<Shape>& pipeline, int warp) {
  const Work work(args);
  Multiplier<Shape> multiplier(args, pipeline, warp);
  uint32_t phase = 0;
  for (int tile = work.first; tile < args.tiles; tile += work.stride, phase ^= 1) {
    typename Multiplier<Shape>::Sums sums = {};
    multiplier.add_steps(sums, work.steps.end - work.steps.begin);
    // Unless pinned here, the addresses of the stores would take registers from the main loop.
    const uint32_t thread = pinned(warp * kWarpSize + lane_index());
    float results[1][Shape::kTokens / 2];
    const Origin origin =
        finish_sums(args, pipeline.finish, phase, work.slice == 0, thread, sums, results[0]);
    if (args.slices > 1) {
      reduce_and_store(args, pipeline, work.slice, origin, warp, results);
      return;
    }
    store_tile(args, pipeline, origin, thread, results);
  }
  // Shared memory must outlive the copies that read it.
  if constexpr (Pipeline<Shape>::kHasBoxes) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
}

template <typename Shape>
__global__ void __launch_bounds__(kThreads, Shape::kBlocksPerSm)
    mixed_kernel(const __grid_constant__ Arguments args) {
  constexpr bool kIsAlone = Shape::kBlocksPerSm == 1;
  auto& pipeline = Pipeline<Shape>::of_this_block();
  const int warp = warp_index();
  if (warp < kGroupWarps) {
    setmaxnreg_dec<kIsAlone ? 56 : 48>();
    if (warp == 0) {
      pipeline.fill_stages(args);
    } else if (warp == 1) {
      fill_finish(args, pipeline.finish);
    } else if constexpr (Shape::kWidens) {
      fill_pages<Shape>(args, pipeline.pages[warp - 2], warp - 2);
    } else {
      wait_for_set_up(args);
    }
  } else {
    pipeline.set_up(args, warp - kGroupWarps);
    setmaxnreg_inc<kIsAlone ? 224 : 96>();
    multiply(args, pipeline, warp - kGroupWarps);
  }
}

}  // namespace torch_ck::hopper::mixed
