// Emulates how the wgmma kernels multiply a group's scale into 16-bit weights, and holds the
// products to the exact ones at both ends of each window.
#include "gpu/hopper/mixed/folding.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace torch_ck::gpu::hopper::mixed {
namespace {

using enum Format;

constexpr std::array kMaths = {kBFloat16, kFloat16};

double rounded(Format math, double value) {
  const int exponent = std::max(std::ilogb(value), 1 - exponent_bias(math)) - mantissa_bits(math);
  const double result = std::ldexp(std::nearbyint(std::ldexp(value, -exponent)), exponent);
  return std::abs(result) > largest_value(math) ? HUGE_VAL : result;
}

// The weight that the tensor cores see.
double folded(Format math, Window window, double value, double scale) {
  const double code = rounded(math, std::ldexp(value, -window.shrinkage));
  const double factor = rounded(math, std::ldexp(scale, window.shrinkage + window.gain));
  return std::ldexp(rounded(math, code * factor), -window.gain);
}

// The same for element k under Scaling::kDithered, in bfloat16.
double dithered(Window window, double value, float scale, int k) {
  const auto in_math = [](double number) { return number == 0 ? 0 : rounded(kBFloat16, number); };
  const float top = bit_cast<float>(bit_cast<uint32_t>(scale) & 0xFFFF0000);
  const double gain = std::ldexp(1, window.shrinkage + window.gain);
  const double code = std::ldexp(value, -window.shrinkage);
  const double factor = in_math(top * gain);
  const double rest = in_math(in_math((scale - top) * gain) - factor * dither(k));
  return std::ldexp(in_math(code * factor + in_math(code * rest)), -window.gain);
}

// A zero point can take INT4 down to -255.
std::vector<double> magnitudes_of(Format weights) {
  const int count = weights == kInt4 ? 255 : weights == kInt8 ? 128 : weights == kFp4 ? 7 : 127;
  std::vector<double> values;
  for (int code = 1; code <= count; ++code) {
    values.push_back(weights == kInt4 || weights == kInt8 ? code : decode(weights, code));
  }
  std::erase_if(values, [](double value) { return !std::isfinite(value); });
  return values;
}

TEST(MixedFolding, PowersOfTwoInTheWindowGiveExactProducts) {
  for (const Format math : kMaths) {
    for (const Format weights : {kInt4, kInt8, kFp4, kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz}) {
      if (math == kFloat16 && (weights == kE5M2 || weights == kE5M2Fnuz)) continue;  // not planned
      for (const Scaling scaling : {Scaling::kFolded, Scaling::kPacked, Scaling::kDithered}) {
        if (scaling == Scaling::kFolded && weights != kInt4) continue;
        const Window window = window_of(math, weights, kE8M0, scaling);
        const bool dithers = math == kBFloat16 && scaling == Scaling::kDithered;
        for (int exponent = window.lowest; exponent < window.highest; ++exponent) {
          const float scale = std::ldexp(1.0F, exponent);
          for (const double value : magnitudes_of(weights)) {
            for (const int k : {0, 7}) {
              ASSERT_EQ(
                  dithers ? dithered(window, value, scale, k) : folded(math, window, value, scale),
                  value * scale)
                  << exponent;
            }
          }
        }
      }
    }
  }
}

TEST(MixedFolding, EveryNvfp4ProductIsExact) {
  for (const Format math : kMaths) {
    for (const double scale : magnitudes_of(kE4M3)) {
      for (const double value : magnitudes_of(kFp4)) {
        ASSERT_EQ(folded(math, window_of(math, kFp4, kE4M3, Scaling::kPacked), value, scale),
                  value * scale)
            << scale;
      }
    }
  }
}

TEST(MixedFolding, AnyBfloat16ScaleInTheWindowCostsOneRounding) {
  for (const Format math : kMaths) {
    const Window window = window_of(math, kInt4, kBFloat16, Scaling::kFolded);
    for (const int exponent : {window.lowest, window.highest - 1}) {
      for (int step = 0; step < 128; ++step) {
        const double scale = std::ldexp(1 + step / 128.0, exponent);
        for (const double value : magnitudes_of(kInt4)) {
          ASSERT_NEAR(folded(math, window, value, scale) / (value * scale), 1, 0x1p-8)
              << value << " x " << scale;
        }
      }
    }
  }
}

// With positive data and one scale for a whole row, the bound leaves 2^-9 for the mean error.
TEST(MixedFolding, RoundingsOfPositiveWeightsMostlyCancel) {
  for (const bool gaussian : {false, true}) {
    for (int step = 0; step < 128; ++step) {
      const double scale = (1 + step / 128.0) / 1024;
      double sum = 0;
      double exact = 0;
      for (int value = 1; value <= 7; ++value) {
        const double deviations = 2.7 * value / 7;
        const double share = gaussian ? std::exp(-deviations * deviations / 2) : 1;
        sum += share * folded(kBFloat16, window_of(kBFloat16, kInt4, kBFloat16, Scaling::kFolded),
                              value, scale);
        exact += share * value * scale;
      }
      ASSERT_NEAR(sum / exact, 1, 0.9 * 0x1p-9) << scale;
    }
  }
}

// Without the dither, a row that holds one code could be off by 2^-8. The dither covers half
// of the largest step, in eight places.
TEST(MixedFolding, DitheredRoundingsOfOneCodeHalfCancel) {
  for (const Format weights : {kInt8, kFp4, kE4M3}) {
    const Window window = window_of(kBFloat16, weights, kFloat32, Scaling::kDithered);
    for (int step = 0; step < 1000; ++step) {
      const float scale = (1 + static_cast<float>(step) / 1000) / 1024;
      for (const double value : magnitudes_of(weights)) {
        double sum = 0;
        for (int k = 0; k < 8; ++k) sum += dithered(window, value, scale, k);
        ASSERT_NEAR(sum / (8 * value * scale), 1, 1.25 * 0x1p-9) << value << " x " << scale;
      }
    }
  }
}

}  // namespace
}  // namespace torch_ck::gpu::hopper::mixed
