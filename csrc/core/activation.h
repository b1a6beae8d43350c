// The activation between a mixture's two products, in fp32.
#pragma once

#include <cstdint>

#include "core/format.h"

namespace torch_ck {

enum class ActivationKind : uint8_t { kSilu, kGelu, kGeluTanh, kRelu2 };

// f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). SiLU is x sigmoid(alpha x).
struct Activation {
  ActivationKind kind = ActivationKind::kSilu;
  bool gated = true;
  bool interleaved = false;  // gate and up rows alternate, gate first
  float limit = __builtin_huge_valf();
  float alpha = 1;
  float up_offset = 0;

  // Whether all gate rows come first, and then all up rows.
  [[nodiscard]] CK_HOST_DEVICE bool has_halves() const { return gated && !interleaved; }

  // The rows of the first weight that make channel `i` of `channels`.
  [[nodiscard]] CK_HOST_DEVICE int gate_row(int i) const { return interleaved ? 2 * i : i; }
  [[nodiscard]] CK_HOST_DEVICE int up_row(int i, int channels) const {
    return interleaved ? 2 * i + 1 : gated ? channels + i : i;
  }

  // Replaces each gate. `Functions` has exp2 and reciprocal, since GPUs have their own.
  template <typename Functions, int kCount>
  CK_HOST_DEVICE void apply(float (&gates)[kCount], const float (&ups)[kCount]) const {
    constexpr float kLog2E = 1.44269504F;
    const auto sigmoid = [](float x) {
      return Functions::reciprocal(1 + Functions::exp2(-kLog2E * x));
    };
    // The comparisons let a NaN through.
    const bool clamps = is_finite(limit);
    if (clamps) {
      for (float& x : gates) x = x > limit ? limit : x;
    }
    if (kind == ActivationKind::kSilu) {
      for (float& x : gates) x *= sigmoid(alpha * x);
    } else if (kind == ActivationKind::kGeluTanh) {
      for (float& x : gates) x *= sigmoid(1.59576912F * (x + 0.044715F * x * x * x));
    } else if (kind == ActivationKind::kRelu2) {
      for (float& x : gates) x = x < 0 ? 0 : x * x;
    } else {
      // The normal distribution's tail, to 1e-7: Abramowitz and Stegun, formula 26.2.17.
      for (float& x : gates) {
        const float t = Functions::reciprocal(1 + 0.2316419F * (x < 0 ? -x : x));
        const float series =
            0.319381530F +
            t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F)));
        const float tail = 0.39894228F * Functions::exp2(-0.5F * kLog2E * x * x) * t * series;
        x *= x < 0 ? tail : 1 - tail;
      }
    }
    if (!gated) return;
    if (clamps) {
      for (int i = 0; i < kCount; ++i) {
        const float below = ups[i] > limit ? limit : ups[i];
        gates[i] *= (below < -limit ? -limit : below) + up_offset;
      }
    } else {
      for (int i = 0; i < kCount; ++i) gates[i] *= ups[i] + up_offset;
    }
  }
};

}  // namespace torch_ck
