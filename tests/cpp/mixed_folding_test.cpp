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

// The weight that the tensor cores see, for an even (1) or an odd (-1) element.
double folded(Format math, Format weights, double value, double scale, int side) {
  const int gain = window_of(math, weights).gain;
  const double code = rounded(math, std::ldexp(value, -shrinkage(math, weights)));
  const double factor = std::ldexp(scale, shrinkage(math, weights) + gain);
  const double high = rounded(math, factor);
  if (weights == kFp4) return std::ldexp(rounded(math, code * high), -gain);
  const double low = rounded(math, factor - high + side * factor * nudge(math));
  return std::ldexp(rounded(math, code * high + rounded(math, code * low)), -gain);
}

// A zero point can take INT4 down to -255.
std::vector<double> magnitudes_of(Format weights) {
  const int count = weights == kInt4 ? 255 : weights == kInt8 ? 128 : weights == kFp4 ? 7 : 126;
  std::vector<double> values;
  for (int code = 1; code <= count; ++code) {
    values.push_back(weights == kInt4 || weights == kInt8 ? code : decode(weights, code));
  }
  return values;
}

TEST(MixedFolding, PowersOfTwoInTheWindowGiveExactProducts) {
  for (const Format math : kMaths) {
    for (const Format weights : {kInt4, kInt8, kFp4, kE4M3}) {
      const Window window = window_of(math, weights);
      for (int exponent = window.lowest; exponent < window.highest; ++exponent) {
        const double scale = std::ldexp(1, exponent);
        for (const double value : magnitudes_of(weights)) {
          for (const int side : {1, -1}) {
            ASSERT_EQ(folded(math, weights, value, scale, side), value * scale) << exponent;
          }
        }
      }
    }
  }
}

TEST(MixedFolding, AnyScaleInTheWindowCostsAboutOneRounding) {
  for (const Format math : kMaths) {
    for (const Format weights : {kInt4, kInt8, kE4M3}) {
      const Window window = window_of(math, weights);
      for (int step = 0; step < 2 * 512; ++step) {
        const double scale = step < 512
                                 ? std::ldexp(1 + step / 509.0, window.lowest)
                                 : std::ldexp(1 - 0x1p-24 - (step - 512) / 1031.0, window.highest);
        for (const double value : magnitudes_of(weights)) {
          // The few e4m3 codes under 1/4 need only meet the bound for data of any kind.
          const double limit = value < 0.25 ? 0x1p-5 : 0x1.5p-8;
          ASSERT_NEAR(folded(math, weights, value, scale, 1) / (value * scale), 1, limit)
              << value << " x " << scale;
        }
      }
    }
  }
}

// With positive data and one scale for a whole row, the bound leaves 2^-9 for the mean error.
TEST(MixedFolding, RoundingsOfPositiveWeightsMostlyCancel) {
  for (const Format weights : {kInt4, kInt8, kE4M3}) {
    for (const bool gaussian : {false, true}) {
      std::vector<double> values = magnitudes_of(weights);
      std::erase_if(values, [&](double value) { return value > largest_value(weights); });
      for (int step = 0; step < 4096; ++step) {
        const double scale = (1 + step / 4096.0) / 1024;
        double sum = 0;
        double exact = 0;
        double previous = 0;
        for (const double value : values) {
          const double deviations = 2.7 * value / largest_value(weights);
          const double share =
              (value - previous) * (gaussian ? std::exp(-deviations * deviations / 2) : 1);
          for (const int side : {1, -1})
            sum += share * folded(kBFloat16, weights, value, scale, side);
          exact += 2 * share * value * scale;
          previous = value;
        }
        ASSERT_NEAR(sum / exact, 1, 0.9 * 0x1p-9) << scale;
      }
    }
  }
}

}  // namespace
}  // namespace torch_ck::gpu::hopper::mixed
