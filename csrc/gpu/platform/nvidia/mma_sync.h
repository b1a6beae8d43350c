// NVIDIA's m16n8 mma.sync instructions, from sm_80 on. See atom.h.
#pragma once

#include <type_traits>

#include "gpu/platform/device.h"
#include "gpu/platform/nvidia/mma.h"
#include "gpu/platform/nvidia/packed.h"
#include "gpu/platform/words.h"

namespace torch_ck::gpu {

#if __CUDA_ARCH__ == 900
inline constexpr Architecture kArchitecture = Architecture::kSm90;
#elif __CUDA_ARCH__ >= 890
inline constexpr Architecture kArchitecture = Architecture::kSm89;
#else
inline constexpr Architecture kArchitecture = Architecture::kSm80;
#endif

CK_DEVICE void keep_order() {}

CK_DEVICE bool all_lanes(bool condition) { return vote_all(condition); }

// The instruction gives a lane rows r and r + 8. Feeding it rows 2r and 2r + 1 in their place
// leaves the lane with adjacent columns of the output.
struct Lanes {
  static constexpr int kTokens = 8;
  static constexpr int kGroups = 4;
  static constexpr int kOperandRows = 2;
  static constexpr int kRun = 2;
  static constexpr int kResultTokens = 2;
  static constexpr int kBankChunks = 8;

  static CK_DEVICE int group() { return lane_id() % 4; }
  static CK_DEVICE int operand_row() { return lane_id() / 4 * 2; }
  static CK_DEVICE int operand_token() { return lane_id() / 4; }
  static CK_DEVICE int result_row() { return operand_row(); }
  static CK_DEVICE int result_token() { return group() * 2; }

  // The eight lanes served together read four chunks each of two tokens.
  template <int kRowChunks>
  static CK_DEVICE int swizzle(int token, int chunk) {
    return kRowChunks < kBankChunks ? chunk : chunk ^ (token % 2 * 4);
  }
};

template <Math kMath>
struct Atom {
  using Sum = std::conditional_t<kMath == Math::kInt8, int, float>;
  static constexpr int kWords = 2;

  static CK_DEVICE void multiply(const Words<2> (&weights)[2], const Words<2>& tokens,
                                 Sum (&sums)[4]) {
    const uint32_t a[4] = {weights[0][0], weights[1][0], weights[0][1], weights[1][1]};
    if constexpr (kMath == Math::kBFloat16) {
      mma_m16n8k16_bf16(sums, a, tokens.word);
    } else if constexpr (kMath == Math::kFloat16) {
      mma_m16n8k16_f16(sums, a, tokens.word);
    } else if constexpr (kMath == Math::kFp8 && kArchitecture == Architecture::kSm90) {
      // Hopper's mma.sync has no FP8. The compiler would do this too, but add four FADDs.
      const auto widen = [](uint32_t codes, int half) { return cvt_f16x2_e4m3x2(codes, half); };
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t rows[4] = {widen(a[2 * i], 0), widen(a[2 * i + 1], 0), widen(a[2 * i], 1),
                                  widen(a[2 * i + 1], 1)};
        const uint32_t columns[2] = {widen(tokens[i], 0), widen(tokens[i], 1)};
        mma_m16n8k16_f16(sums, rows, columns);
      }
    } else if constexpr (kMath == Math::kFp8) {
      mma_m16n8k32_e4m3(sums, a, tokens.word);
    } else if constexpr (kMath == Math::kBf8) {
      mma_m16n8k32_e5m2(sums, a, tokens.word);
    } else {
      mma_m16n8k32_s8(sums, a, tokens.word);
    }
  }
};

}  // namespace torch_ck::gpu
