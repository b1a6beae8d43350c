// One GEMM: its description, and its check against float64.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/problem.h"
#include "core/tile_plan.h"

namespace torch_ck::selftest {

// All but kGaussian have exact answers.
enum class Data : uint8_t {
  kIntegers,
  kIntegersWithNan,  // one in each operand that can hold it
  kGaussian,
  kEveryWeightCode,  // each token picks out one element of K
  kEveryActivationCode,
  kNonFiniteCodes,        // one in each odd row of an operand that has any
  kSpecialScales,         // negative, zero and NaN, where the format has them
  kTinyActivationScales,  // E8M0 from code 0 up, against large ones, with a NaN on either side
  kTinyWeightScales,
};

struct OperandSpec {
  Format format = Format::kE4M3;
  int padding = 0;  // bytes after each plain row
  int offset = 0;   // bytes before the first
  bool preshuffled = false;
  RowPermutation permutation;
};

struct ValuesSpec {
  Format format = Format::kFloat32;
  uint8_t row_shift = kWholeAxis;
  uint8_t k_shift = kWholeAxis;
  bool column_major = false;
};

struct GemmSpec {
  int m = 1;
  int n = 1;
  int k = 0;
  OperandSpec a;
  OperandSpec b;
  std::optional<ValuesSpec> a_scale;
  std::optional<ValuesSpec> b_scale;
  std::optional<ValuesSpec> b_zero;
  std::optional<ValuesSpec> bias;
  Format out_format = Format::kFloat32;
  int out_padding = 0;  // elements after each row
  int split_k = 1;
  Data data = Data::kIntegers;
  std::optional<TileKernel> kernel;  // or the planner's choice
  bool small_panels = false;         // needs `kernel`
  bool batch_invariant = false;      // needs a row-major `a_scale` of single rows, or none
};

std::string name_of(const GemmSpec& spec);

// Whether spec.kernel takes this problem.
bool is_runnable(const GemmSpec& spec, Architecture architecture);

// Returns what is wrong, or nothing.
std::string check(const GemmSpec& spec, const DeviceInfo& device, uint64_t seed);

}  // namespace torch_ck::selftest
