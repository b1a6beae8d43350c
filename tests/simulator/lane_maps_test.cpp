// Compares lane_maps.h with the tables of AMD's matrix instruction calculator, in the given folder.
// A table has a row for each lane and a column for each element, with cells such as A[m][k].
#include "simulator/lane_maps.h"

#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>

namespace torch_ck::gpu::simulator {
namespace {

struct Table {
  const char* instruction;
  Family family;
  int k;
  int bits;
};

constexpr Table kTables[] = {
    {"cdna2.v_mfma_f32_16x16x16bf16_1k", Family::kMfma, 16, 16},
    {"cdna2.v_mfma_f32_16x16x16f16", Family::kMfma, 16, 16},
    {"cdna2.v_mfma_i32_16x16x16i8", Family::kMfma, 16, 8},
    {"cdna3.v_mfma_f32_16x16x16_bf16", Family::kMfma, 16, 16},
    {"cdna3.v_mfma_f32_16x16x16_f16", Family::kMfma, 16, 16},
    {"cdna3.v_mfma_f32_16x16x32_fp8_fp8", Family::kMfma, 32, 8},
    {"cdna3.v_mfma_f32_16x16x32_bf8_bf8", Family::kMfma, 32, 8},
    {"cdna3.v_mfma_i32_16x16x32_i8", Family::kMfma, 32, 8},
    {"rdna3.v_wmma_f32_16x16x16_bf16", Family::kWmmaGfx11, 16, 16},
    {"rdna3.v_wmma_f32_16x16x16_f16", Family::kWmmaGfx11, 16, 16},
    {"rdna3.v_wmma_i32_16x16x16_iu8", Family::kWmmaGfx11, 16, 8},
    {"rdna4.v_wmma_f32_16x16x16_bf16", Family::kWmmaGfx12, 16, 16},
    {"rdna4.v_wmma_f32_16x16x16_f16", Family::kWmmaGfx12, 16, 16},
    {"rdna4.v_wmma_f32_16x16x16_fp8_fp8", Family::kWmmaGfx12, 16, 8},
    {"rdna4.v_wmma_f32_16x16x16_bf8_bf8", Family::kWmmaGfx12, 16, 8},
    {"rdna4.v_wmma_i32_16x16x16_iu8", Family::kWmmaGfx12, 16, 8},
};

std::string modelled_row(const Table& table, char matrix, int lane) {
  const Side side = matrix == 'A' ? Side::kA : Side::kB;
  const int elements =
      matrix == 'D' ? result_elements(table.family) : operand_elements(table.family, side, table.k);
  std::string row = std::to_string(lane);
  for (int i = 0; i < elements; ++i) {
    Cell cell = matrix == 'D' ? result_cell(table.family, lane, i)
                              : operand_cell(table.family, side, table.k, table.bits, lane, i);
    if (matrix == 'B') std::swap(cell.row, cell.column);
    row += {',', matrix, '['};
    row += std::to_string(cell.row) + "][" + std::to_string(cell.column) + "]";
  }
  return row;
}

bool matches(const std::filesystem::path& folder, const Table& table, char matrix) {
  const std::string name = std::string(table.instruction) + "." + matrix + ".csv";
  std::ifstream file(folder / name);
  std::string row;
  std::getline(file, row);  // the heading
  for (int lane = 0; lane < wave_size(table.family); ++lane) {
    const std::string modelled = modelled_row(table, matrix, lane);
    if (!(file >> row) || row != modelled) {
      std::cout << name << " has\n  " << row << "\nbut the model has\n  " << modelled << '\n';
      return false;
    }
  }
  return true;
}

}  // namespace
}  // namespace torch_ck::gpu::simulator

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: lane_maps_test FOLDER\n";
    return 2;
  }
  bool all_match = true;
  for (const auto& table : torch_ck::gpu::simulator::kTables) {
    for (const char matrix : {'A', 'B', 'D'}) {
      all_match &= torch_ck::gpu::simulator::matches(argv[1], table, matrix);
    }
  }
  return all_match ? 0 : 1;
}
