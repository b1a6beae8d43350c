// Which matrix element each lane holds, for the instructions D[m][n] += A[m][k] B[k][n].
//
// lane_maps_test.cpp checks gfx90a, gfx942, gfx11 and gfx12 against the tables of AMD's matrix
// instruction calculator. That tool does not cover gfx950 or gfx1250.
#pragma once

#include <algorithm>
#include <cstdint>

namespace torch_ck::gpu::simulator {

// AMD's are 16 x 16, and NVIDIA's 16 x 8.
enum class Family : uint8_t { kMfma, kWmmaGfx11, kWmmaGfx12, kWmmaGfx1250, kMmaSync };

enum class Side : uint8_t { kA, kB };

// (m, k) of A, (n, k) of B, or (m, n) of D.
struct Cell {
  int row;
  int column;
};

inline int wave_size(Family family) { return family == Family::kMfma ? 64 : 32; }

inline int rows_of(Family family, Side side) {
  return family == Family::kMmaSync && side == Side::kB ? 8 : 16;
}

// On gfx11 both halves of the wave hold all of an operand.
inline int operand_elements(Family family, Side side, int k) {
  return family == Family::kWmmaGfx11 ? k : rows_of(family, side) * k / wave_size(family);
}

inline int result_elements(Family family) {
  return 16 * rows_of(family, Side::kB) / wave_size(family);
}

// `element` counts through a lane's registers from the lowest bits, in elements of `bits` bits.
inline Cell operand_cell(Family family, Side side, int k, int bits, int lane, int element) {
  if (family == Family::kWmmaGfx11) return {lane % 16, element};
  if (family == Family::kMmaSync) {
    const int per_register = 32 / bits;
    const int index = element / per_register;
    const int within = lane % 4 * per_register + element % per_register;
    if (side == Side::kB) return {lane / 4, index * 4 * per_register + within};
    return {lane / 4 + index % 2 * 8, index / 2 * 4 * per_register + within};
  }
  // K is dealt out in runs to the wave's groups of 16 lanes.
  const int groups = wave_size(family) / 16;
  const int run = std::min(k / groups, (family == Family::kWmmaGfx12 ? 64 : 128) / bits);
  return {lane % 16, (element / run * groups + lane / 16) * run + element % run};
}

inline Cell result_cell(Family family, int lane, int element) {
  switch (family) {
    case Family::kMmaSync: return {lane / 4 + element / 2 * 8, lane % 4 * 2 + element % 2};
    case Family::kWmmaGfx11: return {element * 2 + lane / 16, lane % 16};
    default: return {lane / 16 * result_elements(family) + element, lane % 16};
  }
}

}  // namespace torch_ck::gpu::simulator
