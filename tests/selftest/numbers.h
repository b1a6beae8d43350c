// The number formats, worked out from their definitions in float64 and not from core/format.h.
#pragma once

#include <cstdint>
#include <vector>

#include "core/format.h"

namespace torch_ck::gpu::selftest {

const char* name_of(Format format);

double value_of(Format format, uint32_t code);

// Rounds to nearest, ties to even, and saturates. E8M0 rounds upwards. NaN becomes a NaN code, or
// zero where there is none.
uint32_t code_of(Format format, double value);

// The largest finite value.
double limit_of(Format format);

// Element `index` of packed little-endian elements.
uint32_t read_code(const std::vector<uint8_t>& bytes, Format format, int64_t index);
void write_code(std::vector<uint8_t>& bytes, Format format, int64_t index, uint32_t code);

}  // namespace torch_ck::gpu::selftest
