// Either product of a mixture on wgmma. The first gathers its tokens, and applies the activation
// and the next quantization to its sums; the second writes a row for each pair, which combine()
// adds.
//
// Tile: 256 weight rows by 16 to 128 of one expert's tokens. The product is transposed, so that the
// tokens take wgmma's flexible side, and each tile runs the loop of its own width. The rows are two
// parts of 128, gate and up in the first product. Each of two math warp groups takes 64 rows of
// both.
//
// A third warp group loads: weights by TMA, tokens and scales by cp.async. The grid is persistent.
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

// What a part's rows need in one K block. INT4: a float32 scale and a zero point. FP4: the bfloat16
// scale of the thread's first 16 elements, twice over, and that of the other 16.
template <Family kFamily>
__device__ void read_scales(const Arguments& args, const PackedRow (&rows)[2], int buffer, int step,
                            int in_buffer, uint2 (&result)[2]) {
  const GemmProblem& gemm = args.product.weights.first;
  const Format format = gemm.b_scale.format;
  const uint8_t* const start = scale_buffer(args, buffer);
  const auto each = [&](auto read) {
    result[0] = read(start + rows[0].scales());
    result[1] = read(start + rows[1].scales());
  };
  if constexpr (kFamily == Family::kInt4) {
    const auto plain = [](float scale) { return uint2{__float_as_uint(scale), kInt4DefaultZero}; };
    if (args.buffer_steps == 8) {
      each([&](const uint8_t* row) {
        return plain(half_of(reinterpret_cast<const uint16_t*>(row)[in_buffer], 0, format));
      });
    } else {
      each([&](const uint8_t* row) {
        return plain(args.buffer_steps == 0 ? kNoScale
                                            : reinterpret_cast<const float*>(row)[in_buffer]);
      });
    }
    if (!gemm.b_zero.present()) return;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      result[r].y = start[2 * kScaleBufferBytes + rows[r].zeros(step - in_buffer) + in_buffer];
  } else {
    const int group = 4 * in_buffer + lane_index() % 4;
    if (args.buffer_steps != 2) {
      each([&](const uint8_t* row) {
        // E8M0's 0 is a subnormal. Its 255 becomes infinite, which spoils the same results as NaN.
        const uint32_t code = args.buffer_steps == 0 ? 127 : row[group];
        const uint32_t twice = max(code * 0x00800080U, 0x00400040U);
        return uint2{twice, twice};
      });
    } else {
      each([&](const uint8_t* row) {
        const uint32_t pair =
            widen_fp8<Math::kBFloat16>(row[2 * group] | row[2 * group + 1] << 8)[0];
        return uint2{mov_half_twice(pair, 0), mov_half_twice(pair, 1)};
      });
    }
  }
}

// Widens one part's K block, exactly. FP4 takes its scales along, and comes out as a quarter.
template <Family kFamily, Format kInput>
__device__ void widen_part(uint32_t stage, const PackedRow (&rows)[2], const uint2 (&scales)[2],
                           Fragment (&fragments)[8]) {
  constexpr Math kMath = kInput == Format::kFloat16 ? Math::kFloat16 : Math::kBFloat16;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const auto codes = bit_cast<Chunk>(ld_shared_v4(stage + rows[r].in_stage()));
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      Words<4> pairs;
      if constexpr (kFamily == Family::kInt4) {
        pairs = widen_int4<kMath>(codes[word], scales[r].y);
      } else {
        pairs = times<kMath>(times<kMath>(tiny_fp4<kMath>(codes[word]), bfloat16_powers(124)),
                             word < 2 ? scales[r].x : scales[r].y);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments[2 * word + i / 2].words[2 * (i % 2) + r] = pairs[i];
    }
  }
#pragma unroll
  for (Fragment& fragment : fragments) fence_registers(fragment.words);
}

// The weights pass through registers. FP4 adds to the sums directly. INT4 sums each K block from
// zero and scales it in fp32, so no scale is ever rounded.
template <Family kFamily, Format kInput, int kWidth>
__device__ void multiply_packed(const Arguments& args, PackedRow (&rows)[2][2], Progress& at,
                                float (&sums)[2][kWidth / 2]) {
  constexpr bool kPromotes = kFamily == Family::kInt4;
  // With registers for both parts, the second is widened while the first is multiplied.
  constexpr bool kWidensAhead = !kPromotes || kWidth <= 64;
  const uint32_t first_stage = shared_address(stage_at(args, 0));
  const OperandLayout first_tokens =
      token_layout(kFamily).placed_at(first_stage + weight_bytes(kFamily));
  const int steps = k_blocks(args.product.k());
  int in_buffer = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.stage.advance(args.stages)) {
    if (in_buffer == 0 && args.buffer_steps != 0) {
      mbarrier_wait(&control().buffer_full[at.buffer.stage], at.buffer.phase);
    }
    const uint32_t offset = at.stage.stage * args.stage_bytes;
    mbarrier_wait(&control().full[at.stage.stage], at.stage.phase);
    uint2 scales[2][2];
    Fragment fragments[2][8];
    const auto widen = [&](int part) {
      pin(rows[part][0].bits);
      pin(rows[part][1].bits);
      read_scales<kFamily>(args, rows[part], at.buffer.stage, step, in_buffer, scales[part]);
      widen_part<kFamily, kInput>(first_stage + offset, rows[part], scales[part], fragments[part]);
    };
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      if (part == 0 || !kWidensAhead) widen(part);
      float product[kWidth / 2];
      auto& target = kPromotes ? product : sums[part];
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const OperandLayout tokens = first_tokens.advanced((offset + i / 4 * kBoxBytes) / 16);
        wgmma<kInput>(target, fragments[part][i], tokens.descriptor(i % 4), !kPromotes || i > 0);
      }
      wgmma_commit_group();
      if (part == 0 && kWidensAhead) widen(1);
      if (part == 1 && args.buffer_steps != 0 &&
          (++in_buffer == args.buffer_steps || step == steps - 1)) {
        release(&control().buffer_empty[at.buffer.stage]);
        at.buffer.advance(2);
        in_buffer = 0;
      }
      if (!kPromotes && part == 0) continue;
      wgmma_wait_group<0>(target);
      if (part == 1) release(&control().empty[at.stage.stage]);
      if constexpr (kPromotes) {
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) {
          sums[part][i] =
              __builtin_fmaf(product[i], __uint_as_float(scales[part][i / 2 % 2].x), sums[part][i]);
        }
      } else {
        fence_registers(sums[0]);
      }
    }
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
  __syncthreads();
}

template <Family kFamily, Format kInput>
__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Arguments args) {
  set_up<kFamily>(args);
  // The first product lets the second start only once the sorting and all before it have ended. So
  // the second may read the tiles and its weights early, and only its tokens wait.
  if (args.is_first) wait_for_prior_kernel();
  const int warp = warp_index() - kGroupWarps;
  if (warp < 0) {
    setmaxnreg_dec<40>();
    if (warp == -4) {
      if (elect_sync()) load_weights<kFamily>(args);
    } else if (warp == -1 && kFamily != Family::kFp8) {
      load_scale_buffers(args);
    } else {
      wait_for_prior_kernel();
      release_next_kernel();
      if (warp == -1) {
        load_stage_scales(args);
      } else {
        load_tokens<kFamily>(args, warp + 3);
      }
    }
    cp_async_wait_all();
  } else {
    setmaxnreg_inc<232>();
    constexpr float kUnit = kFamily == Family::kFp4       ? kMxfp4Divisor
                            : kInput == Format::kBFloat16 ? kNibbleDivisor<Math::kBFloat16>
                                                          : 1;
    Progress at;
    for (bool more = blockIdx.x < *args.entry_count * args.n_tiles; more;) {
      mbarrier_wait(&control().full[at.stage.stage], at.stage.phase);
      Tile tile = control().tiles[at.stage.stage];
      __syncwarp();
      if (lane_index() == 0) control().kept[warp] = tile;
      PackedRow rows[2][2];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        rows[i / 2][i % 2] = PackedRow::of(args, tile, own_row(args, warp, i / 2, i % 2));
      float sums[2][most_tile_m(kFamily) / 2];
      multiply<kFamily, kInput>(args, uniform(tile.rows), warp, rows, at, sums);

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
