#include <array>

#include "core/split_k.h"
#include "cpu/cpu.h"

namespace torch_ck::cpu {
namespace {

constexpr int kRows = 32;
using Table = std::array<float, 256>;
using Lanes = std::array<float, kTileRows>;

Table table_of(Format format) {
  Table table{};
  for (int code = 0; bits_of(format) <= 8 && code < 1 << bits_of(format); ++code) {
    table[code] = decode(format, code);
  }
  return table;
}

float element(const Operand& operand, const Table& table, int64_t row, int k) {
  const int bits = bits_of(operand.format);
  const int64_t byte = int64_t{k} * bits / 8;
  const uint8_t* at = operand.chunk(row, byte / kChunkBytes) + byte % kChunkBytes;
  if (bits == 16) return decode(operand.format, load_code(at, operand.format, 0));
  return table[bits == 8 ? *at : (*at >> (k % 2 * 4)) & 15];
}

void multiply_tile(const GemmProblem& p, const Table& a_table, const Table& b_table, int row0,
                   int64_t stored0) {
  const int rows = lesser(kRows, p.m - row0);
  const int step = 1 << lesser<int>(7, lesser(p.a_scale.k_shift, p.b_scale.k_shift));
  const auto column = [&](int lane) { return p.b.permutation.column_of(stored0 + lane); };
  const auto live = [&](int lane) { return column(lane) < static_cast<uint32_t>(p.n); };
  std::array<Lanes, kRows> total{};
  std::array<Lanes, kBlockK> b{};
  const int slices = greater(p.split_k, 1);
  for (int slice = 0; slice < slices; ++slice) {
    const BlockRange range = k_slice(k_blocks(p.k), slices, slice);
    const int end = static_cast<int>(lesser<int64_t>(p.k, int64_t{range.end} * kBlockK));
    std::array<Lanes, kRows> partial{};
    for (int k0 = range.begin * kBlockK, depth = 0; k0 < end; k0 += depth) {
      depth = lesser(step, end - k0);
      Lanes b_scale{};
      for (int lane = 0; lane < kTileRows; ++lane) {
        if (!live(lane)) continue;
        const int j = static_cast<int>(column(lane));
        b_scale[lane] = p.b_scale.at(j, k0, 1.0F);
        const float offset = kInt4DefaultZero - p.b_zero.at(j, k0, kInt4DefaultZero);
        for (int k = 0; k < depth; ++k) {
          b[k][lane] = element(p.b, b_table, stored0 + lane, k0 + k) + offset;
        }
      }
      for (int i = 0; i < rows; ++i) {
        Lanes sum{};
        for (int k = 0; k < depth; ++k) {
          const float a = element(p.a, a_table, row0 + i, k0 + k);
#pragma GCC unroll 1
          for (int lane = 0; lane < kTileRows; ++lane) sum[lane] += a * b[k][lane];
        }
        const float a_scale = p.a_scale.at(row0 + i, k0, 1.0F);
        for (int lane = 0; lane < kTileRows; ++lane) {
          partial[i][lane] += sum[lane] * a_scale * b_scale[lane];
        }
      }
    }
    for (int i = 0; i < rows; ++i) {
      for (int lane = 0; lane < kTileRows; ++lane) total[i][lane] += partial[i][lane];
    }
  }
  for (int lane = 0; lane < kTileRows; ++lane) {
    if (!live(lane)) continue;
    const float bias = p.bias.at(static_cast<int>(column(lane)), 0, 0.0F);
    for (int i = 0; i < rows; ++i) p.out.store(row0 + i, column(lane), total[i][lane] + bias);
  }
}

}  // namespace

void quant_gemm(const GemmProblem& problem, const ThreadPool& pool) {
  const Table a_table = table_of(problem.a.format);
  const Table b_table = table_of(problem.b.format);
  const int64_t row_blocks = ceil_div(problem.m, kRows);
  const int64_t tiles = ceil_div<int64_t>(problem.b.stored_rows, kTileRows);
  pool.parallel_for(row_blocks * tiles, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      multiply_tile(problem, a_table, b_table, static_cast<int>(task % row_blocks * kRows),
                    task / row_blocks * kTileRows);
    }
  });
}

const char* instruction_set() { return "portable"; }

}  // namespace torch_ck::cpu
