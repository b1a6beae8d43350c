// The fused kernel's main loop for 4-bit weights, which pass through registers to be widened.
#pragma once

#include "gpu/moe/hopper/tiles.cuh"

namespace torch_ck::gpu::hopper::mixture {

// Where a math warp is in the ring of stages, and in the two scale buffers.
struct Progress {
  StageCursor stage;
  Cursor<2> buffer;
};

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

// A thread's two rows of one part of a K block, as they are stored.
struct PackedPart {
  Chunk codes[2];
  uint32_t scales[2][2];  // only NVFP4 has two to a row
  uint32_t zeros[2] = {kInt4DefaultZero, kInt4DefaultZero};
};

// `step` counts from the tile's first K block. Nothing here uses what it reads, since the reads
// wait behind the warp's wgmmas.
template <Family kFamily>
__device__ void read_part(const Arguments& args, const PackedRow (&rows)[2], const Progress& at,
                          int step, PackedPart& part) {
  constexpr int kStepScaleBytes = kChunkBytes / buffer_steps(kFamily);
  const uint8_t* const buffer = scale_buffer(args, at.buffer.stage);
  const uint32_t in_buffer = static_cast<uint32_t>(step) % buffer_steps(kFamily);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    part.codes[r] = bit_cast<Chunk>(
        ld_shared_v4(shared_address(stage_at(args, at.stage.stage)) + rows[r].in_stage()));
    const uint8_t* const scales = buffer + in_buffer * kStepScaleBytes + rows[r].scales();
    if constexpr (kFamily == Family::kInt4) {
      part.scales[r][0] = *reinterpret_cast<const uint16_t*>(scales);
    } else {
#pragma unroll
      for (int i = 0; i < kStepScaleBytes / 4; ++i)
        part.scales[r][i] = scales[lane_index() % 4 * (kStepScaleBytes / 4) + i];
    }
  }
  if (kFamily == Family::kInt4 &&
      __builtin_expect(args.product.weights.first.b_zero.present(), false)) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      part.zeros[r] = buffer[2 * kScaleBufferBytes + rows[r].zeros(step - in_buffer) + in_buffer];
  }
}

// What widened weights fall short of their values by.
template <Family kFamily, Format kInput>
inline constexpr float kSumUnit = kFamily == Family::kMxFp4     ? kMxfp4Divisor
                                  : kFamily == Family::kNvFp4   ? 256
                                  : kInput == Format::kBFloat16 ? kNibbleDivisor<Math::kBFloat16>
                                                                : 1;

// Up to a scale of 8, one factor also holds the way back from tiny_fp4().
inline constexpr uint32_t kLargestQuickE8M0 = 130;

// The bfloat16 factor, twice over, for one half of a row's FP4 codes.
template <Family kFamily>
__device__ uint32_t fp4_factor(const uint32_t (&scales)[2], int half) {
  if constexpr (kFamily == Family::kMxFp4)
    return min(scales[0], kLargestQuickE8M0) * 0x00800080U + bfloat16_powers(-3);
  // With the way back from tiny_fp4(), these still fit.
  const Words<2> pairs = widen_fp8<Math::kBFloat16>(scales[0] | scales[1] << 8);
  return mov_half_twice(fma_bf16x2(pairs[0], bfloat16_powers(118), kSignBits), half);
}

inline constexpr int kPartFragments = kBlockK / 16;

// Exactly. FP4 takes its scales along.
template <Family kFamily, Format kInput>
__device__ void widen_part(const PackedPart& part, Fragment (&fragments)[kPartFragments]) {
  constexpr Math kMath = math_of(kInput);
#pragma unroll
  for (int word = 0; word < 4; ++word) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t codes = part.codes[r][word];
      Words<4> pairs;
      if constexpr (kFamily == Family::kInt4) {
        pairs = widen_int4<kMath>(codes, part.zeros[r]);
      } else {
        pairs = times<kMath>(tiny_fp4<kMath>(codes), fp4_factor<kFamily>(part.scales[r], word / 2));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments[2 * word + i / 2].words[2 * (i % 2) + r] = pairs[i];
    }
  }
  if constexpr (kFamily == Family::kMxFp4) {
    const uint32_t largest = max(part.scales[0][0], part.scales[1][0]);
    if (__builtin_expect(__any_sync(kAllLanes, largest > kLargestQuickE8M0), false)) {
#pragma unroll
      for (int i = 0; i < 4 * kPartFragments; ++i) {
        const uint32_t code = part.scales[i % 2][0];
        const int exponent = static_cast<int>(max(code, kLargestQuickE8M0) - kLargestQuickE8M0);
        uint32_t& pair = fragments[i / 4].words[i % 4];
        pair = fma_bf16x2(pair, code == 0xFFU ? ~0U : bfloat16_powers(exponent), kSignBits);
      }
    }
  }
#pragma unroll
  for (Fragment& fragment : fragments) fence_registers(fragment.words);
}

// Left to themselves, the two warp groups would share the tensor cores and then both widen. Short
// tiles have a second block to fill the gaps.
__host__ __device__ constexpr bool takes_turns(Family family, int most_m) {
  return family != Family::kFp8 && most_m > kShortTileM;
}
__device__ inline void await_turn(int warp) { bar_sync(2 + warp / kGroupWarps, 2 * kGroupThreads); }
__device__ inline void pass_turn(int warp) {
  bar_arrive(3 - warp / kGroupWarps, 2 * kGroupThreads);
}

// One warp group widens a part while the other has the tensor cores. FP4 adds to the sums directly.
// INT4 sums each K block from zero and scales it in fp32, so no scale is ever rounded.
template <Family kFamily, Format kInput, int kWidth, int kMostM>
__device__ void multiply_packed(const Arguments& args, int warp, PackedRow (&rows)[2][2],
                                Progress& at, float (&sums)[2][kWidth / 2]) {
  constexpr bool kPromotes = kFamily == Family::kInt4;
  const OperandLayout first_tokens =
      token_layout(kFamily).placed_at(shared_address(stage_at(args, 0)) + weight_bytes(kFamily));
  const int steps = k_blocks(args.product.k());
  PackedPart packed;
  const auto read = [&](int part, int step) {
    // Or the compiler would keep each address in a register of its own.
    if constexpr (kWidth == kMostM) {
      for (PackedRow& row : rows[part]) pin(row.bits);
    }
    read_part<kFamily>(args, rows[part], at, step, packed);
  };
  mbarrier_wait(&control().buffer_full[at.buffer.stage], at.buffer.phase);
  read(0, 0);
  // Zeros that are made among the wgmmas would have ptxas serialize them.
  if constexpr (!kPromotes) {
    for (auto& part : sums) fence_registers(part);
  }

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int stage = at.stage.stage;
    const OperandLayout tokens = first_tokens.advanced(stage * (args.stage_bytes / 16));
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      Fragment fragments[kPartFragments];
      widen_part<kFamily, kInput>(packed, fragments);
      const uint32_t scales[] = {packed.scales[0][0], packed.scales[1][0]};
      float product[kWidth / 2];
      auto& target = kPromotes ? product : sums[part];
      if constexpr (takes_turns(kFamily, kMostM)) await_turn(warp);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kPartFragments; ++i) {
        wgmma<kInput>(target, fragments[i],
                      tokens.advanced(i / 4 * kBoxBytes / 16).descriptor(i % 4),
                      !kPromotes || i > 0);
      }
      wgmma_commit_group();
      if constexpr (takes_turns(kFamily, kMostM)) pass_turn(warp);

      if (part == 0) {
        read(1, step);
      } else {
        const bool goes_on = step + 1 < steps;
        at.stage.advance(args.stages);
        if (__builtin_expect(!goes_on || (step + 1) % buffer_steps(kFamily) == 0, false)) {
          release(&control().buffer_empty[at.buffer.stage]);
          at.buffer.advance(2);
          if (goes_on) mbarrier_wait(&control().buffer_full[at.buffer.stage], at.buffer.phase);
        }
        if (__builtin_expect(goes_on, true)) {
          mbarrier_wait(&control().full[at.stage.stage], at.stage.phase);
          read(0, step + 1);
        }
      }
      wgmma_wait_group<0>(target);
      if (part == 1) release(&control().empty[stage]);
      if constexpr (kPromotes) {
        const Format format = args.product.weights.first.b_scale.format;
        const float factors[] = {half_of(scales[0], 0, format), half_of(scales[1], 0, format)};
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i)
          sums[part][i] = __builtin_fmaf(product[i], factors[i / 2 % 2], sums[part][i]);
      }
    }
  }
}

}  // namespace torch_ck::gpu::hopper::mixture
