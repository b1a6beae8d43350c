// Plans a mixture's steps on any GPU. Pure functions that never see the routing.
#pragma once

#include <optional>

#include "core/moe.h"
#include "gpu/platform/device.h"

namespace torch_ck::gpu::moe {

// For each run of tokens on the fused way, which has the rest of 512 MB for the pairs' outputs.
inline constexpr int64_t kScratchBytes = 300'000'000;

inline constexpr int kDecodeWaves = 8;
inline constexpr int kDecodeWaveN = 2 * kTileRows;  // weight rows of a wave
inline constexpr int kMostDecodePairs = 32;
inline constexpr int kDecodeSumsPitch = 17;

// The bytes of each weight row that a wave loads at a time.
CK_HOST_DEVICE constexpr int decode_stage_bytes(Architecture architecture) {
  return wave_size_of(architecture) == 64 ? 128 : 64;
}

// The blocks that share a processor's registers.
CK_HOST_DEVICE constexpr int decode_residents(Architecture architecture) {
  return is_nvidia(architecture) ? 3 : wave_size_of(architecture) == 64 ? 1 : 2;
}

// How the decode kernel runs one product, and where its parts lie in shared memory.
struct DecodeShape {
  Math math = Math::kBFloat16;
  bool has_zeros = false;
  int log2_waves_k = 0;    // the other waves lie side by side along N
  int padded_k = 0;        // a whole number of stages
  int tokens = 0;          // that a block takes at most
  int groups = 0;          // of a weight row's scales
  int blocks = 0;          // for each pair
  int prefetch_bytes = 0;  // of each weight row, that a block asks of L2 at its start

  [[nodiscard]] CK_HOST_DEVICE int waves_k() const { return 1 << log2_waves_k; }
  [[nodiscard]] CK_HOST_DEVICE int n() const { return kDecodeWaves * kDecodeWaveN >> log2_waves_k; }
  [[nodiscard]] CK_HOST_DEVICE int input_pitch() const { return 2 * padded_k + kChunkBytes; }
  [[nodiscard]] CK_HOST_DEVICE int scale_pitch() const { return n() + 4; }
  [[nodiscard]] CK_HOST_DEVICE int input_scales_at() const { return tokens * input_pitch(); }
  [[nodiscard]] CK_HOST_DEVICE int scales_at() const {
    return input_scales_at() + tokens * padded_k / 4;
  }
  [[nodiscard]] CK_HOST_DEVICE int zeros_at() const {
    return scales_at() + groups * scale_pitch() * 4;
  }
  // The waves' sums take the same memory afterwards.
  [[nodiscard]] int shared_bytes() const {
    return greater(zeros_at() + (has_zeros ? groups * scale_pitch() : 0),
                   kDecodeWaves * kDecodeWaveN * kDecodeSumsPitch * 4);
  }
};

struct DecodePlan {
  DecodeShape first;
  DecodeShape second;
};

// Nothing if the tokens are too many, or the weights' layout is not for that kernel.
std::optional<DecodePlan> plan_decode(const MoeProblem& problem, const DeviceInfo& device);

}  // namespace torch_ck::gpu::moe
