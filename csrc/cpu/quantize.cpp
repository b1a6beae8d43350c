#include "cpu/cpu.h"

namespace torch_ck::cpu {
namespace {

void quantize_block(const QuantizeProblem& p, int64_t block) {
  const int64_t band = block / p.k_groups();
  const int64_t matrix_row = band / p.row_blocks() * p.rows;
  const int64_t first = (band % p.row_blocks()) << p.row_shift;
  const int64_t row_begin = matrix_row + first;
  const int64_t row_end = matrix_row + lesser<int64_t>(p.rows, first + (int64_t{1} << p.row_shift));
  const int64_t k_begin = (block % p.k_groups()) << p.k_shift;
  const int64_t k_end = lesser<int64_t>(p.k, k_begin + (int64_t{1} << p.k_shift));
  const auto x = [&](int64_t row, int64_t k) {
    return decode(p.x_format, load_code(p.x, p.x_format, row * p.x_row_stride + k));
  };
  uint32_t largest = 0;
  for (int64_t row = row_begin; row < row_end; ++row) {
    for (int64_t k = k_begin; k < k_end; ++k) largest = greater(largest, magnitude_bits(x(row, k)));
  }
  const uint32_t scale_code = p.scale_code(block, largest);
  store_code(p.scale, p.scale_format, block, scale_code);
  const float scale = decode(p.scale_format, scale_code);
  for (int64_t row = row_begin; row < row_end; ++row) {
    for (int64_t k = k_begin; k < k_end; ++k) {
      const uint32_t code = quantize_element(x(row, k), scale, p.format);
      const int64_t index = row * p.k + k;
      if (bits_of(p.format) == 8) {
        p.q[index] = code;
      } else {
        p.q[index / 2] = k % 2 == 0 ? code : p.q[index / 2] | code << 4;
      }
    }
  }
}

}  // namespace

void quantize(const QuantizeProblem& problem, const ThreadPool& pool) {
  const int64_t blocks = problem.matrices * problem.row_blocks() * problem.k_groups();
  pool.parallel_for(blocks, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) quantize_block(problem, block);
  });
}

}  // namespace torch_ck::cpu
