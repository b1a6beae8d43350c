// What an instruction set gives the loops of mhc.cpp.
#pragma once

#include <cstdint>

#include "core/format.h"

namespace torch_ck::cpu {

// Rows of phi that project() takes at once.
inline constexpr int kProjectedRows = 4;

// The same `width` columns of some rows in bfloat16 or float16.
struct Strip {
  const uint8_t* const* rows = nullptr;
  int count = 0;
  int width = 0;
  Format format = Format::kBFloat16;
};

struct MhcKernels {
  // Adds the product of the strip's row t and phi's row r to sums[t * kProjectedRows + r]. The
  // rows of phi lie `width` floats apart.
  void (*project)(const Strip& tokens, const float* phi, double* sums);
  float (*sum_of_squares)(const Strip& strip);
  // The sum of the rows, each times its weight.
  void (*mix)(const Strip& strip, const float* weights, float* sums);
};

}  // namespace torch_ck::cpu
