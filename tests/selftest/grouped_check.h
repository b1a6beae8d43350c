// Runs a grouped GEMM or a list and checks it against float64. With batch_invariant, every row must
// also have the bits of a dense GEMM.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "selftest/gemm_data.h"

namespace torch_ck::gpu::selftest {

// Rows that no expert has are full of NaN. Memory exists only from the first expert that has rows
// to the last, so that reading an empty one at either end is out of bounds.
struct GroupedSpec {
  GemmSpec gemm;
  std::vector<int32_t> offsets;
  int64_t gap = 0;       // between experts: bytes of weights, and elements of the rest
  int blocks = 0;        // or the planner's; needs gemm.kernel
  bool gathers = false;  // through a_rows
};

struct ListSpec {
  std::vector<GemmSpec> gemms;
  int blocks = 0;  // or the planner's; needs their kernel
};

std::string name_of(const GroupedSpec& spec);
std::string name_of(const ListSpec& spec);

std::string check(const GroupedSpec& spec, const DeviceInfo& device, uint64_t seed);
std::string check(const ListSpec& spec, const DeviceInfo& device, uint64_t seed);

}  // namespace torch_ck::gpu::selftest
