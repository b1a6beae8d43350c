#include "simulator/instructions.h"

#include <cmath>
#include <cstring>
#include <map>
#include <vector>

#include "selftest/numbers.h"
#include "simulator/machine.h"

namespace torch_ck::gpu::simulator {
namespace {

struct ShuffleOperands {
  uint32_t bits;
  int lane;
  uint32_t result;
};

void run_shuffle(std::span<void* const> operands) {
  for (void* each : operands) {
    auto& own = *static_cast<ShuffleOperands*>(each);
    own.result = static_cast<ShuffleOperands*>(operands[own.lane % operands.size()])->bits;
  }
}

struct MatrixOperands {
  MatrixInstruction instruction;
  const void* a;
  const void* b;
  void* sums;
  std::optional<Scales> scales;
};

constexpr int kLongestK = 128;

// Fills matrix[k][row] from the registers of all lanes.
void gather(std::span<void* const> operands, Side side, float (&matrix)[kLongestK][16]) {
  const MatrixInstruction& instruction = static_cast<MatrixOperands*>(operands[0])->instruction;
  const Family family = instruction.family;
  const Format format = side == Side::kA ? instruction.a : instruction.b;
  const int bits = bits_of(format);
  const int elements = operand_elements(family, side, instruction.k);
  const float* values = values_of(format);
  // The map is the same on every call, and working it out would take most of the time.
  static std::map<std::tuple<Family, Side, int, int>, std::vector<Cell>> maps;
  std::vector<Cell>& cells = maps[{family, side, instruction.k, bits}];
  for (int i = static_cast<int>(cells.size()); i < wave_size(family) * elements; ++i) {
    cells.push_back(operand_cell(family, side, instruction.k, bits, i / elements, i % elements));
  }
  const auto registers = [&](int lane) {
    const auto& own = *static_cast<MatrixOperands*>(operands[lane]);
    return static_cast<const uint8_t*>(side == Side::kA ? own.a : own.b);
  };
  for (int lane = 0; lane < wave_size(family); ++lane) {
    const uint8_t* bytes = registers(lane);
    if (family == Family::kWmmaGfx11 &&
        std::memcmp(bytes, registers(lane % 16), elements * bits / 8) != 0) {
      fail("the halves of a gfx11 wave hold different operands");
    }
    for (int i = 0; i < elements; ++i) {
      const int code = bits == 16  ? bytes[2 * i] | bytes[2 * i + 1] << 8
                       : bits == 8 ? bytes[i]
                                   : bytes[i / 2] >> (i % 2 * 4) & 15;
      const Cell cell = cells[lane * elements + i];
      matrix[cell.column][cell.row] = values[code];
    }
  }
}

void apply_scales(std::span<void* const> operands, Side side, float (&matrix)[kLongestK][16]) {
  const bool by_lane =
      static_cast<MatrixOperands*>(operands[0])->instruction.family == Family::kMfma;
  const float* values = values_of(Format::kE8M0);
  for (int k = 0; k < kLongestK; ++k) {
    for (int row = 0; row < 16; ++row) {
      const int lane = by_lane ? k / 32 * 16 + row : row;
      const Scales scales = static_cast<MatrixOperands*>(operands[lane])->scales.value();
      const uint32_t bytes = side == Side::kA ? scales.a : scales.b;
      matrix[k][row] *= values[bytes >> (by_lane ? 0 : k / 32 * 8) & 0xFF];
    }
  }
}

template <typename Sum>
void scatter(const float (&products)[16][16], Family family, int lane, void* registers) {
  Sum sums[8];
  const int elements = result_elements(family);
  std::memcpy(sums, registers, elements * sizeof(Sum));
  for (int i = 0; i < elements; ++i) {
    const Cell cell = result_cell(family, lane, i);
    sums[i] += static_cast<Sum>(products[cell.row][cell.column]);
  }
  std::memcpy(registers, sums, elements * sizeof(Sum));
}

void run_multiply_add(std::span<void* const> operands) {
  const MatrixInstruction instruction = static_cast<MatrixOperands*>(operands[0])->instruction;
  if (static_cast<int>(operands.size()) != wave_size(instruction.family)) {
    fail("a matrix instruction belongs to another wave size");
  }
  static float a[kLongestK][16];
  static float b[kLongestK][16];
  gather(operands, Side::kA, a);
  gather(operands, Side::kB, b);
  if (static_cast<MatrixOperands*>(operands[0])->scales) {
    apply_scales(operands, Side::kA, a);
    apply_scales(operands, Side::kB, b);
  }
  // One instruction's INT8 sums stay below 2^24, so they are exact.
  float products[16][16] = {};
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < instruction.k; ++k) {
      for (int n = 0; n < 16; ++n) products[m][n] += a[k][m] * b[k][n];
    }
  }
  for (int lane = 0; lane < wave_size(instruction.family); ++lane) {
    const auto& own = *static_cast<MatrixOperands*>(operands[lane]);
    if (own.instruction != instruction) fail("a wave's lanes are at different matrix instructions");
    if (instruction.a == Format::kInt8) {
      scatter<int32_t>(products, instruction.family, lane, own.sums);
    } else {
      scatter<float>(products, instruction.family, lane, own.sums);
    }
  }
}

}  // namespace

const float* values_of(Format format) {
  static std::vector<float> tables[static_cast<int>(Format::kUInt8) + 1];
  std::vector<float>& table = tables[static_cast<int>(format)];
  for (auto code = static_cast<uint32_t>(table.size()); code < 1U << bits_of(format); ++code) {
    table.push_back(static_cast<float>(selftest::value_of(format, code)));
  }
  return table.data();
}

uint32_t round_to(Format format, double value) {
  const uint32_t code = selftest::code_of(format, value);
  // code_of saturates. Infinity is the next code, from half a step past the largest value.
  const float* values = values_of(format);
  if (!std::isinf(values[code + 1])) return code;
  const double midpoint = 1.5 * values[code] - 0.5 * values[code - 1];
  return std::abs(value) < std::abs(midpoint) ? code : code + 1;
}

uint32_t shuffle(uint32_t bits, int lane) {
  ShuffleOperands operands = {.bits = bits, .lane = lane};
  execute(run_shuffle, &operands);
  return operands.result;
}

uint64_t ballot(bool condition) {
  uint64_t bits = condition ? 1 : 0;
  execute(
      [](std::span<void* const> lanes) {
        uint64_t all = 0;
        for (size_t i = 0; i < lanes.size(); ++i) all |= *static_cast<uint64_t*>(lanes[i]) << i;
        for (void* lane : lanes) *static_cast<uint64_t*>(lane) = all;
      },
      &bits);
  return bits;
}

void multiply_add(const MatrixInstruction& instruction, const void* a, const void* b, void* sums,
                  std::optional<Scales> scales) {
  MatrixOperands operands = {instruction, a, b, sums, scales};
  execute(run_multiply_add, &operands);
}

}  // namespace torch_ck::gpu::simulator
