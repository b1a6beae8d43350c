// What the self-test's cases share.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <sstream>
#include <string>
#include <vector>

#include "core/layout.h"
#include "gpu/platform/device.h"

namespace torch_ck::gpu::selftest {

struct Case {
  std::string name;
  // Returns what is wrong, or nothing.
  std::function<std::string()> run;
};

std::vector<Case> quantize_cases(const DeviceInfo& device);
std::vector<Case> gemm_cases(const DeviceInfo& device);
std::vector<Case> moe_cases(const DeviceInfo& device);
std::vector<Case> mhc_cases(const DeviceInfo& device);

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.precision(9);
  (stream << ... << parts);
  return stream.str();
}

inline std::string block_name(int row_shift, int k_shift) {
  const auto side = [](int shift) { return shift == kWholeAxis ? "all" : text(1 << shift); };
  return text(side(row_shift), "x", side(k_shift));
}

// The same sequence everywhere, which the standard distributions do not promise.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  // From `low` to `high`, both included.
  int between(int low, int high) {
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;
    return low + static_cast<int>((state_ >> 33) % static_cast<uint64_t>(high - low + 1));
  }

  template <typename T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

  // Bell-shaped, with a variance of one.
  double normal() {
    constexpr int kRange = 1 << 24;
    double sum = 0;
    for (int i = 0; i < 3; ++i) sum += between(-kRange, kRange);
    return sum / kRange;
  }

 private:
  uint64_t state_;
};

}  // namespace torch_ck::gpu::selftest
