// Plans a mixture's steps on any GPU. Pure functions that never see the routing.
#pragma once

#include <optional>

#include "core/moe.h"
#include "gpu/platform/device.h"

namespace torch_ck::gpu::moe {

// Of the 512 MB that a call may take, this leaves room for the products' own workspaces.
inline constexpr int64_t kScratchBytes = 300'000'000;

// Runs every problem, on grouped GEMMs.
struct SortedPlan {
  bool gathers = false;  // the first product reads each token's row through GroupedProblem::a_rows
};

inline constexpr int kDecodeWaves = 8;
inline constexpr int kDecodeWaveN = 2 * kTileRows;  // weight rows of a wave
inline constexpr int kMostDecodePairs = 128;
inline constexpr int kMostDecodeTokens = 4;

// The bytes of each weight row that a wave loads at a time.
CK_HOST_DEVICE constexpr int decode_stage_bytes(Architecture architecture) {
  return is_nvidia(architecture) || wave_size_of(architecture) == 64 ? 128 : 64;
}

// How the decode kernel runs one product, and where its parts lie in shared memory.
struct DecodeShape {
  Math math = Math::kBFloat16;
  int waves_k = 1;      // the other waves lie side by side along N
  int span = 0;         // the elements of K whose inputs and scales are held at a time
  int tokens = 0;       // that a pass takes at most
  int scale_pitch = 0;  // a weight row's scales in a span
  int blocks = 0;       // for each pair

  [[nodiscard]] CK_HOST_DEVICE int n() const { return kDecodeWaves / waves_k * kDecodeWaveN; }
  [[nodiscard]] CK_HOST_DEVICE int input_pitch() const { return 2 * span + kChunkBytes; }
  [[nodiscard]] CK_HOST_DEVICE int input_scales_at() const { return tokens * input_pitch(); }
  [[nodiscard]] CK_HOST_DEVICE int scales_at() const {
    return input_scales_at() + tokens * span / 4;
  }
  [[nodiscard]] CK_HOST_DEVICE int zeros_at() const { return scales_at() + n() * scale_pitch * 4; }
  // The waves' sums take the same memory afterwards.
  [[nodiscard]] int shared_bytes() const {
    return greater(zeros_at() + n() * scale_pitch, kDecodeWaves * kDecodeWaveN * 17 * 4);
  }
};

struct DecodePlan {
  DecodeShape first;
  DecodeShape second;
};

// Nothing if the tokens are too many, or the weights' layout is not for that kernel.
std::optional<DecodePlan> plan_decode(const MoeProblem& problem, const DeviceInfo& device);

}  // namespace torch_ck::gpu::moe
