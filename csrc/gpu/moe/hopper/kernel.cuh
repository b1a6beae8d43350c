// Either product of a mixture on wgmma. The first gathers its tokens, and applies the activation
// and the next quantization to its sums; the second writes a row for each pair, which combine()
// adds.
//
// Tile: 256 weight rows by 16 to 128 of one expert's tokens. The product is transposed, so that the
// tokens take wgmma's flexible side, and each tile runs the loop of its own width. The rows are two
// parts of 128, gate and up in the first product. Each of two math warp groups takes 64 rows of
// both.
//
// A third warp group loads: weights by TMA, tokens and scales by cp.async. The grid is persistent,
// with one block to an SM, or two of the kernel for short tiles.
//
// Shared memory: a ring of 3 to 8 stages, each one K block of 128 of the weights and the tokens;
// the scales; and for the first product the activations of 32 tokens.
#pragma once

#include "gpu/moe/hopper/epilogue.cuh"
#include "gpu/moe/hopper/loads.cuh"

namespace torch_ck::gpu::hopper::mixture {

inline constexpr int kThreads = 3 * kGroupThreads;

// Where a math warp is in the ring of stages, and in the two scale buffers.
struct Progress {
  Position stage;
  Position buffer;
};

__device__ inline void release(uint64_t* barrier) {
  __syncwarp();
  if (lane_index() == 0) ptx::mbarrier_arrive(barrier);
}

// Both operands come from shared memory. Each K block's product is scaled and added in fp32, while
// the other warp group has the tensor cores.
template <int kWidth>
__device__ void multiply_fp8(const Arguments& args, int warp, Position& at,
                             float (&sums)[2][kWidth / 2]) {
  constexpr int kUnits = kWidth / kUnitM;
  // Scales that there are registers for are read first: a later read waits behind the wgmmas.
  constexpr int kEarly = kWidth <= 96 ? kUnits : kWidth == 112 ? 4 : 2;
  const OperandLayout layout =
      args.product.weights.first.b.preshuffled ? chunk_columns(kHalfN) : swizzled_rows();
  const uint32_t first_stage = shared_address(stage_at(args, 0));
  const OperandLayout weights =
      layout.placed_at(first_stage + warp / kGroupWarps * kWgmmaRows * layout.row_offset * 16);
  const OperandLayout tokens =
      token_layout(Family::kFp8).placed_at(first_stage + weight_bytes(Family::kFp8));
#pragma unroll 1
  for (int step = k_blocks(args.product.k()); step > 0; --step, at.advance(args.stages)) {
    const uint32_t offset = at.stage * (args.stage_bytes / 16);
    const StageScales& scales = stage_scales(args, at.stage);
    const auto* token_scales = reinterpret_cast<const float4*>(scales.tokens) + lane_index() % 4;
    mbarrier_wait(&control().full[at.stage], at.phase);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const float weight_scale = scales.weights[part * kMathWarps + warp];
      float factors[kUnits][4];
      const auto read = [&](int unit) {
        *reinterpret_cast<float4*>(factors[unit]) = token_scales[4 * unit];
      };
#pragma unroll
      for (int unit = 0; unit < kEarly; ++unit) read(unit);

      float product[kWidth / 2];
      wgmma_fence();
      block_product(product, weights.advanced(offset + part * kHalfN * kBlockBytes / 16),
                    tokens.advanced(offset));
      wgmma_commit_group();
#pragma unroll
      for (int i = 0; i < 4 * kEarly; ++i) pin(factors[i / 4][i % 4] *= weight_scale);
      wgmma_wait_group<0>(product);

#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        if (unit >= kEarly) {
          read(unit);
#pragma unroll
          for (float& factor : factors[unit]) factor *= weight_scale;
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& sum = sums[part][8 * unit + i];
          sum = __builtin_fmaf(product[8 * unit + i], factors[unit][i / 4 * 2 + i % 2], sum);
        }
      }
    }
    release(&control().empty[at.stage]);
  }
}

// Where a thread finds one of its four weight rows, of which it has 32 elements in each K block.
// One register holds it, as the widest loops have none to spare.
struct PackedRow {
  uint32_t bits;

  __device__ static PackedRow of(const Arguments& args, const Tile& tile, int row) {
    const GroupedProblem& stack = args.product.weights;
    const auto misalignment = [&](const BlockValues& values, int64_t stride) {
      const uint32_t index = tile.expert * static_cast<uint32_t>(stride) +
                             (clamped_weight_row(args, tile, row) >> values.row_shift) *
                                 static_cast<uint32_t>(values.row_stride);
      return (static_cast<uint32_t>(reinterpret_cast<uintptr_t>(values.data)) +
              index * size_of(values.format)) %
             kChunkBytes;
    };
    // A preshuffled tile of 16 rows arrives as eight lines of 128 bytes, under TMA's swizzle.
    const int chunk = lane_index() % 4;
    const int line = 2 * chunk + row / 8 % 2;
    const uint32_t weights = stack.first.b.preshuffled ? row / kTileRows * 1024 + line * 128 +
                                                             (row % 8 ^ line) * kChunkBytes
                                                       : row * 64 + chunk * kChunkBytes;
    return {weights << 18 | misalignment(stack.first.b_zero, stack.strides.b_zero) << 13 |
            (row * kWindowBytes + misalignment(stack.first.b_scale, stack.strides.b_scale))};
  }

  [[nodiscard]] __device__ uint32_t in_stage() const { return bits >> 18; }
  [[nodiscard]] __device__ uint32_t scales() const { return bits & 0x1FFFU; }
  // The window moves by less than a chunk from one buffer to the next.
  [[nodiscard]] __device__ uint32_t zeros(int first_step) const {
    return (bits & 0x1FE0U) + ((bits >> 13) + first_step) % kChunkBytes;
  }
};

inline constexpr uint32_t kLargestQuickE8M0 = 130;

// A thread's two rows of one part of a K block, as they are stored, and what they are widened with.
struct PackedPart {
  Chunk codes[2];
  float scales[2];  // INT4's, for the sums
  // By row and half: INT4's zero point, or FP4's bfloat16 factor twice over. MXFP4 has one factor
  // for both halves, and then its scale's code.
  uint32_t factors[2][2];
};

// `step` counts from the tile's first K block.
template <Family kFamily>
__device__ void read_part(const Arguments& args, PackedRow (&rows)[2], const Progress& at, int step,
                          PackedPart& part) {
  const GemmProblem& gemm = args.product.weights.first;
  const uint8_t* const buffer = scale_buffer(args, at.buffer.stage);
  const uint32_t in_buffer = static_cast<uint32_t>(step) % buffer_steps(kFamily);
  const uint32_t group = 4 * in_buffer + lane_index() % 4;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    pin(rows[r].bits);
    part.codes[r] = bit_cast<Chunk>(
        ld_shared_v4(shared_address(stage_at(args, at.stage.stage)) + rows[r].in_stage()));
    const uint8_t* const scales = buffer + rows[r].scales();
    auto& [first, second] = part.factors[r];
    if constexpr (kFamily == Family::kInt4) {
      part.scales[r] =
          half_of(reinterpret_cast<const uint16_t*>(scales)[in_buffer], 0, gemm.b_scale.format);
      first = second = kInt4DefaultZero;
    } else if constexpr (kFamily == Family::kMxFp4) {
      // Up to a scale of 8, one factor also holds the way back from tiny_fp4().
      second = scales[group];
      first = min(second, kLargestQuickE8M0) * 0x00800080U + bfloat16_powers(-3);
    } else {
      // With the way back from tiny_fp4(), these still fit.
      const Words<2> pairs =
          widen_fp8<Math::kBFloat16>(scales[2 * group] | scales[2 * group + 1] << 8);
      const uint32_t both = fma_bf16x2(pairs[0], bfloat16_powers(118), kSignBits);
      first = mov_half_twice(both, 0);
      second = mov_half_twice(both, 1);
    }
  }
  if (kFamily == Family::kInt4 && __builtin_expect(gemm.b_zero.present(), false)) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      part.factors[r][0] = part.factors[r][1] =
          buffer[2 * kScaleBufferBytes + rows[r].zeros(step - in_buffer) + in_buffer];
    }
  }
}

// What widened weights fall short of their values by.
template <Family kFamily, Format kInput>
inline constexpr float kSumUnit = kFamily == Family::kMxFp4     ? kMxfp4Divisor
                                  : kFamily == Family::kNvFp4   ? 256
                                  : kInput == Format::kBFloat16 ? kNibbleDivisor<Math::kBFloat16>
                                                                : 1;

// Widens half of a part, exactly. FP4 takes its scales along.
template <Family kFamily, Format kInput>
__device__ void widen_half(const PackedPart& part, int half, Fragment (&fragments)[4]) {
  constexpr Math kMath = kInput == Format::kFloat16 ? Math::kFloat16 : Math::kBFloat16;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const uint32_t codes = part.codes[r][2 * half + word];
      const uint32_t factor = part.factors[r][kFamily == Family::kMxFp4 ? 0 : half];
      Words<4> pairs;
      if constexpr (kFamily == Family::kInt4) {
        pairs = widen_int4<kMath>(codes, factor);
      } else {
        pairs = times<kMath>(tiny_fp4<kMath>(codes), factor);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments[2 * word + i / 2].words[2 * (i % 2) + r] = pairs[i];
    }
  }
  if constexpr (kFamily == Family::kMxFp4) {
    const uint32_t largest = max(part.factors[0][1], part.factors[1][1]);
    if (__builtin_expect(__any_sync(kAllLanes, largest > kLargestQuickE8M0), false)) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const uint32_t code = part.factors[i % 2][1];
        const int exponent = static_cast<int>(max(code, kLargestQuickE8M0) - kLargestQuickE8M0);
        uint32_t& pair = fragments[i / 4].words[i % 4];
        pair = fma_bf16x2(pair, code == 0xFFU ? ~0U : bfloat16_powers(exponent), kSignBits);
      }
    }
  }
#pragma unroll
  for (Fragment& fragment : fragments) fence_registers(fragment.words);
}

template <Format kInput, int kCount>
__device__ void start_half(float (&sums)[kCount], const Fragment (&fragments)[4],
                           OperandLayout tokens, bool from_zero) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    wgmma<kInput>(sums, fragments[i], tokens.descriptor(i), !from_zero || i > 0);
  wgmma_commit_group();
}

// The weights pass through registers, half a part at a time: one half is widened while the other is
// multiplied. FP4 adds to the sums directly. INT4 sums each K block from zero and scales it in
// fp32, so no scale is ever rounded.
template <Family kFamily, Format kInput, int kWidth>
__device__ void multiply_packed(const Arguments& args, PackedRow (&rows)[2][2], Progress& at,
                                float (&sums)[2][kWidth / 2]) {
  constexpr bool kPromotes = kFamily == Family::kInt4;
  const OperandLayout first_tokens =
      token_layout(kFamily).placed_at(shared_address(stage_at(args, 0)) + weight_bytes(kFamily));
  const int steps = k_blocks(args.product.k());
  PackedPart packed = {};
  Fragment halves[2][4];
  mbarrier_wait(&control().buffer_full[at.buffer.stage], at.buffer.phase);
  read_part<kFamily>(args, rows[0], at, 0, packed);
  widen_half<kFamily, kInput>(packed, 0, halves[0]);

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int stage = at.stage.stage;
    const OperandLayout tokens = first_tokens.advanced(stage * (args.stage_bytes / 16));
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      float product[kWidth / 2];
      auto& target = kPromotes ? product : sums[part];
      start_half<kInput>(target, halves[0], tokens, kPromotes);
      if (!kPromotes && part == 1) wgmma_wait_group<1>();
      widen_half<kFamily, kInput>(packed, 1, halves[1]);
      const float scales[] = {packed.scales[0], packed.scales[1]};

      // The next part is read first, as a later read would wait behind these wgmmas.
      if (part == 1) {
        const bool goes_on = step + 1 < steps;
        at.stage.advance(args.stages);
        if (!goes_on || (step + 1) % buffer_steps(kFamily) == 0) {
          release(&control().buffer_empty[at.buffer.stage]);
          at.buffer.advance(2);
          if (goes_on) mbarrier_wait(&control().buffer_full[at.buffer.stage], at.buffer.phase);
        }
        if (goes_on) {
          mbarrier_wait(&control().full[at.stage.stage], at.stage.phase);
          read_part<kFamily>(args, rows[0], at, step + 1, packed);
        }
      } else {
        read_part<kFamily>(args, rows[1], at, step, packed);
      }
      start_half<kInput>(target, halves[1], tokens.advanced(kBoxBytes / 16), false);
      wgmma_wait_group<1>();
      widen_half<kFamily, kInput>(packed, 0, halves[0]);

      // With wgmmas in flight from one turn of the loop to the next, ptxas would serialize them
      // all.
      if (kPromotes || part == 1) wgmma_wait_group<0>(target);
      if (part == 1) release(&control().empty[stage]);
      if constexpr (kPromotes) {
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i)
          sums[part][i] = __builtin_fmaf(product[i], scales[i / 2 % 2], sums[part][i]);
      }
    }
    if constexpr (!kPromotes) fence_registers(sums[0]);
  }
}

// Runs the narrowest loop that holds the tile's tokens.
template <Family kFamily, Format kInput, int kWidth = kUnitM, int kCount>
__device__ __forceinline__ void multiply(const Arguments& args, int tokens, int warp,
                                         PackedRow (&rows)[2][2], Progress& at,
                                         float (&sums)[2][kCount]) {
  if constexpr (kWidth < 2 * kCount) {
    if (tokens > kWidth)
      return multiply<kFamily, kInput, kWidth + kUnitM>(args, tokens, warp, rows, at, sums);
  }
  float own[2][kWidth / 2] = {};
  if constexpr (kFamily == Family::kFp8) {
    multiply_fp8<kWidth>(args, warp, at.stage, own);
  } else {
    multiply_packed<kFamily, kInput, kWidth>(args, rows, at, own);
  }
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    sums[i / kCount][i % kCount] =
        i % kCount < kWidth / 2 ? own[i / kCount][i % kCount % (kWidth / 2)] : 0;
  }
}

// Blocks that start early land on any SM. Taking its number for a place gives neighbouring tiles to
// neighbouring SMs, whose requests merge before L2, and spreads the last round over all SMs.
__device__ inline int claim_place(const Arguments& args) {
  if (args.claims == nullptr) return static_cast<int>(blockIdx.x);
  const auto blocks = static_cast<int>(gridDim.x);
  const int processors = min(args.processors, blocks);
  int place = static_cast<int>(ptx::get_sreg_smid() % processors);
  while (atomicExch(&args.claims[place], 1) != 0) {
    place = place + processors < blocks ? place + processors : (place + 1) % processors;
  }
  return place;
}

template <Family kFamily>
__device__ void set_up(const Arguments& args) {
  constexpr int kCopyingWarps = kTokenWarps + (kFamily == Family::kFp8 ? 1 : 0);
  const auto thread = static_cast<int>(threadIdx.x);
  if (thread < kMostStages) {
    ptx::mbarrier_init(&control().full[thread], 1 + kCopyingWarps * kWarpSize);
    ptx::mbarrier_init(&control().empty[thread], int{kMathWarps});
  }
  if (thread < 2) {
    ptx::mbarrier_init(&control().buffer_full[thread], int{kWarpSize});
    ptx::mbarrier_init(&control().buffer_empty[thread], int{kMathWarps});
  }
  if (thread == kWarpSize) prefetch_tensormap(args.weights);
  if (kFamily == Family::kFp8 && thread < 16 * args.stages) {
    stage_scales(args, thread / 16).weights[thread % 16] = kNoScale;
  }
  ptx::fence_proxy_async(ptx::space_shared);
  // The first product lets the second start only once the sorting and all before it have ended. So
  // the second may read the tiles and its weights early, and only its tokens wait.
  if (args.is_first) wait_for_prior_kernel();
  if (thread == 0) control().place = claim_place(args);
  if (thread == kWarpSize) prefetch_l1(args.entry_count);
  __syncthreads();
}

template <Family kFamily, Format kInput, int kMostM>
__global__ void __launch_bounds__(kThreads, kMostM == kShortTileM ? 2 : 1)
    product_kernel(const __grid_constant__ Arguments args) {
  set_up<kFamily>(args);
  const int warp = warp_index() - kGroupWarps;
  if (warp < 0) {
    setmaxnreg_dec<kMostM == kShortTileM ? 32 : 40>();
    if (warp == -4) {
      if (elect_sync()) load_weights<kFamily>(args);
    } else if (warp == -1 && kFamily != Family::kFp8) {
      if constexpr (kFamily != Family::kFp8) load_scale_buffers<kFamily>(args);
    } else {
      wait_for_prior_kernel();
      release_next_kernel();
      if (warp == -1) {
        load_stage_scales(args);
      } else {
        load_tokens<kFamily, kMostM>(args, warp + 3);
      }
    }
    cp_async_wait_all();
  } else {
    setmaxnreg_inc<kMostM == kShortTileM ? 104 : 232>();
    constexpr float kUnit = kSumUnit<kFamily, kInput>;
    Progress at;
    for (bool more = control().place < *args.entry_count * args.n_tiles; more;) {
      mbarrier_wait(&control().full[at.stage.stage], at.stage.phase);
      Tile tile = control().tiles[at.stage.stage];
      __syncwarp();
      if (lane_index() == 0) control().kept[warp] = tile;
      PackedRow rows[2][2];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        rows[i / 2][i % 2] = PackedRow::of(args, tile, own_row(args, warp, i / 2, i % 2));
      float sums[2][kMostM / 2];
      multiply<kFamily, kInput>(args, uniform(tile.m), warp, rows, at, sums);

      tile = control().kept[warp];
      more = uniform(int{tile.is_last}) == 0;
      if (args.is_first) {
        activate_and_store<kFamily, kInput>(args, tile, warp, kUnit, sums);
      } else if (args.out.format == Format::kBFloat16) {
        store_outputs<Format::kBFloat16>(args, tile, warp, kUnit, sums);
      } else {
        store_outputs<Format::kFloat32>(args, tile, warp, kUnit, sums);
      }
    }
  }
}

}  // namespace torch_ck::gpu::hopper::mixture
