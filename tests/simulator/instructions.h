// What the models of instructions are made of.
#pragma once

#include <cstdint>
#include <optional>

#include "core/format.h"
#include "simulator/lane_maps.h"

namespace torch_ck::gpu::simulator {

// The value of every code of a format of 16 bits or fewer.
const float* values_of(Format format);

// Into bfloat16 or float16: to nearest, and to infinity on overflow.
uint32_t round_to(Format format, double value);

uint32_t shuffle(uint32_t bits, int lane);

// Each lane's condition, in the bit of its number.
uint64_t ballot(bool condition);

struct MatrixInstruction {
  Family family;
  int k;
  Format a;
  Format b;  // INT8 accumulates in int32, and all else in float32

  bool operator==(const MatrixInstruction&) const = default;
};

// E8M0 scales, one for each 32 elements of K. On gfx950 lane 16x + row holds block x's in its low
// byte. On gfx1250 lane `row` holds it in byte x.
struct Scales {
  uint32_t a;
  uint32_t b;
};

// One lane's registers of each matrix.
void multiply_add(const MatrixInstruction& instruction, const void* a, const void* b, void* sums,
                  std::optional<Scales> scales = std::nullopt);

}  // namespace torch_ck::gpu::simulator
