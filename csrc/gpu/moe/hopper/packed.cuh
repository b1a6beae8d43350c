// The fused kernel's main loops for weights that pass through registers to be widened to 16 bits.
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

  template <Family kFamily>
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
    // A preshuffled tile of 16 rows arrives as lines of 128 bytes, under TMA's swizzle. So do plain
    // rows of 8 bits.
    constexpr int kRowBytes = weight_bytes(kFamily) / kTileN;
    const int chunk = lane_index() % 4 * (kRowBytes / 64);
    const int line = 2 * chunk + row / 8 % 2;
    uint32_t weights =
        stack.first.b.preshuffled
            ? row / kTileRows * kTileRows * kRowBytes + line * 128 +
                  (row % 8 ^ (line & 7)) * kChunkBytes
            : row * kRowBytes + (has_nibbles(kFamily) ? chunk : chunk ^ row % 8) * kChunkBytes;
    // ldmatrix takes the address of row i's chunk j from lane 8 j + i.
    if constexpr (kFamily == Family::kFineInt4)
      weights = __shfl_sync(kAllLanes, weights, lane_index() % 8 * 4 + lane_index() / 8);
    return {weights << 17 | misalignment(stack.first.b_zero, stack.strides.b_zero) << 13 |
            (row * kWindowBytes + misalignment(stack.first.b_scale, stack.strides.b_scale))};
  }

  [[nodiscard]] __device__ uint32_t in_stage() const { return bits >> 17; }
  [[nodiscard]] __device__ uint32_t scales() const { return bits & 0x1FFFU; }
  // The window moves by less than a chunk from one buffer to the next.
  [[nodiscard]] __device__ uint32_t zeros(int first_group) const {
    return (bits & 0x1FE0U) + ((bits >> 13) + first_group) % kChunkBytes;
  }
  [[nodiscard]] __device__ uint32_t fine_scales(int first_group) const {
    return (bits & 0x1FE0U) + (bits + 2 * first_group) % kChunkBytes;
  }
};

// A thread's two rows of one part of a K block, as they are stored.
struct PackedPart {
  Chunk codes[2];
  Chunk later_codes[2];   // of 8 bits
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
    const uint32_t stage = shared_address(stage_at(args, at.stage.stage));
    part.codes[r] = bit_cast<Chunk>(ld_shared_v4(stage + rows[r].in_stage()));
    const uint8_t* const scales = buffer + in_buffer * kStepScaleBytes + rows[r].scales();
    if constexpr (kFamily == Family::kInt4) {
      part.scales[r][0] = *reinterpret_cast<const uint16_t*>(scales);
    } else if constexpr (kFamily == Family::kW8) {
      const GemmProblem& gemm = args.product.weights.first;
      // Under the swizzle, the row's next chunk is two lines on, or in the same line.
      const uint32_t flip = gemm.b.preshuffled ? 2 * (128 + kChunkBytes) : kChunkBytes;
      part.later_codes[r] = bit_cast<Chunk>(ld_shared_v4(stage + (rows[r].in_stage() ^ flip)));
      part.scales[r][0] = gemm.b_scale.varies_along_k() ? *reinterpret_cast<const uint32_t*>(scales)
                                                        : bit_cast<uint32_t>(1.0F);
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

// For kFineInt4. A thread has a word of each 32 codes, and the scale and zero point of one such 32.
__device__ inline void read_groups(const Arguments& args, const PackedRow (&rows)[2],
                                   const Progress& at, int step, PackedPart& part) {
  const GemmProblem& gemm = args.product.weights.first;
  const uint8_t* const buffer = scale_buffer(args, at.buffer.stage);
  const int in_buffer = step & (buffer_steps(Family::kFineInt4) - 1);
  const int first = (step - in_buffer) * kBlockK >> gemm.b_scale.k_shift;
  const int own = (in_buffer * kBlockK + lane_index() % 4 * 32) >> gemm.b_scale.k_shift;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    uint32_t codes[4];
    ldmatrix_x4(codes, shared_address(stage_at(args, at.stage.stage)) + rows[r].in_stage());
    part.codes[r] = {codes[0], codes[1], codes[2], codes[3]};
    part.scales[r][0] =
        *reinterpret_cast<const uint16_t*>(buffer + rows[r].fine_scales(first) + 2 * own);
    if (gemm.b_zero.present())
      part.zeros[r] = buffer[2 * kScaleBufferBytes + rows[r].zeros(first) + own];
  }
}

// Reads the part after this one, and moves on in the rings where that lies in the next K block.
template <Family kFamily, typename Read>
__device__ __forceinline__ void read_next(const Arguments& args, int part, int step, int steps,
                                          Progress& at, Read read) {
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
}

// What widened weights fall short of their values by.
template <Family kFamily, Format kInput>
inline constexpr float kSumUnit = kFamily == Family::kMxFp4   ? kMxfp4Divisor
                                  : kFamily == Family::kNvFp4 ? 256
                                  : has_nibbles(kFamily)      ? kNibbleDivisor<math_of(kInput)>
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
}

// Exactly, and in the order of nibbles.
template <typename Widen>
__device__ void widen_bytes(const PackedPart& part, Fragment (&fragments)[kPartFragments],
                            Widen widen) {
#pragma unroll
  for (int i = 0; i < kPartFragments; ++i) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Chunk& codes = i < 4 ? part.codes[r] : part.later_codes[r];
      const Words<2> pairs =
          widen(prmt(codes[i & 2], codes[(i & 2) + 1], i % 2 == 0 ? 0x5140 : 0x7362));
      fragments[i].words[r] = pairs[0];
      fragments[i].words[2 + r] = pairs[1];
    }
  }
}

// Left to themselves, the two warp groups would share the tensor cores and then both widen. Short
// tiles have a second block to fill the gaps.
__host__ __device__ constexpr bool takes_turns(Family family, int most_m) {
  return family != Family::kFp8 && family != Family::kFineInt4 && most_m > kShortTileM;
}
__device__ inline void await_turn(int warp) { bar_sync(2 + warp / kGroupWarps, 2 * kGroupThreads); }
__device__ inline void pass_turn(int warp) {
  bar_arrive(3 - warp / kGroupWarps, 2 * kGroupThreads);
}

// One warp group widens a part while the other has the tensor cores. FP4 adds to the sums directly.
// The others sum each K block from zero and scale it in fp32, so no scale is ever rounded.
template <Family kFamily, Format kInput, int kWidth, int kMostM>
__device__ void multiply_packed(const Arguments& args, int warp, PackedRow (&rows)[2][2],
                                Progress& at, float (&sums)[2][kWidth / 2]) {
  constexpr bool kPromotes = kFamily == Family::kInt4 || kFamily == Family::kW8;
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
      if constexpr (has_nibbles(kFamily)) {
        widen_part<kFamily, kInput>(packed, fragments);
      } else if (args.product.weights.first.b.format == Format::kInt8) {
        widen_bytes(packed, fragments,
                    [](uint32_t codes) { return widen_int8<math_of(kInput)>(codes); });
      } else {
        widen_bytes(packed, fragments,
                    [](uint32_t codes) { return widen_fp8<math_of(kInput)>(codes); });
      }
#pragma unroll
      for (Fragment& fragment : fragments) fence_registers(fragment.words);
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

      read_next<kFamily>(args, part, step, steps, at, read);
      wgmma_wait_group<0>(target);
      if (part == 1) release(&control().empty[stage]);
      if constexpr (kPromotes) {
        const Format format = args.product.weights.first.b_scale.format;
        const auto value = [format](uint32_t scale) {
          return kFamily == Family::kW8 ? bit_cast<float>(scale) : half_of(scale, 0, format);
        };
        const float factors[] = {value(scales[0]), value(scales[1])};
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i)
          sums[part][i] = __builtin_fmaf(product[i], factors[i / 2 % 2], sums[part][i]);
      }
    }
  }
}

// Sums each 32 of K from zero and scales them in fp32. The next 32 are widened during the wgmmas,
// and the other warp group has the tensor cores during the scaling.
template <Format kInput, int kWidth, int kMostM>
__device__ void multiply_groups(const Arguments& args, PackedRow (&rows)[2][2], Progress& at,
                                float (&sums)[2][kWidth / 2]) {
  constexpr Family kFamily = Family::kFineInt4;
  const OperandLayout first_tokens =
      token_layout(kFamily).placed_at(shared_address(stage_at(args, 0)) + weight_bytes(kFamily));
  const Format format = args.product.weights.first.b_scale.format;
  const int steps = k_blocks(args.product.k());
  PackedPart packed;
  uint32_t terms[2];  // of each row: a group's scale, and its zero point above that
  Fragment fragments[2][2];
  const auto read = [&](int part, int step) {
    if constexpr (kWidth == kMostM) {
      for (PackedRow& row : rows[part]) pin(row.bits);
    }
    read_groups(args, rows[part], at, step, packed);
  };
  const auto share_terms = [&](int group) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      terms[r] = __shfl_sync(kAllLanes, packed.scales[r][0] | packed.zeros[r] << 16, group, 4);
  };
  const auto widen = [&](int group) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Words<4> pairs = widen_int4<math_of(kInput)>(packed.codes[r][group], terms[r] >> 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments[group % 2][i / 2].words[2 * (i % 2) + r] = pairs[i];
    }
#pragma unroll
    for (Fragment& fragment : fragments[group % 2]) fence_registers(fragment.words);
  };
  mbarrier_wait(&control().buffer_full[at.buffer.stage], at.buffer.phase);
  read(0, 0);
  share_terms(0);
  widen(0);

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int stage = at.stage.stage;
    const OperandLayout tokens = first_tokens.advanced(stage * (args.stage_bytes / 16));
#pragma unroll
    for (int unit = 0; unit < 8; ++unit) {
      const int part = unit / 4;
      const int group = unit % 4;
      const float factors[] = {half_of(terms[0], 0, format), half_of(terms[1], 0, format)};
      share_terms((group + 1) % 4);
      float product[kWidth / 2];
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        wgmma<kInput>(product, fragments[group % 2][i],
                      tokens.advanced(group / 2 * kBoxBytes / 16).descriptor(group % 2 * 2 + i),
                      i > 0);
      }
      wgmma_commit_group();
      widen((group + 1) % 4);
      if (group == 2) read_next<kFamily>(args, part, step, steps, at, read);
      wgmma_wait_group<0>(product);
      if (unit == 7) release(&control().empty[stage]);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i)
        sums[part][i] = __builtin_fmaf(product[i], factors[i / 2 % 2], sums[part][i]);
    }
  }
}

}  // namespace torch_ck::gpu::hopper::mixture
