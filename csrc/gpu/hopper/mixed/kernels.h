// The tables of the mixed kernel: the tiles that are compiled, and the main loops that each holds.
#pragma once

#include <array>

#include "gpu/hopper/mixed/folding.h"

namespace torch_ck::gpu::hopper::mixed {

// Small blocks share an SM, with each other or with the next kernel.
CK_HOST_DEVICE constexpr int blocks_per_sm(int tile_m, int tile_n) {
  return tile_m <= 64 && tile_n == 128 ? 2 : 1;
}

// Its sums leave few registers, and its stages little shared memory.
CK_HOST_DEVICE constexpr bool is_largest_tile(int tile_m, int tile_n) {
  return tile_m > 128 && tile_n > 128;
}

// The main loop walks K in steps of 256 bytes of A.
CK_HOST_DEVICE constexpr int step_k(Format a) { return 2048 / bits_of(a); }

struct Kernel {
  Format a;
  int b_bits;
  int m;  // of the tile
  int n;

  [[nodiscard]] constexpr int blocks_per_sm() const { return mixed::blocks_per_sm(m, n); }
};

// clang-format off
inline constexpr auto kKernels = [] {
  using enum Format;
  return std::to_array<Kernel>({
      {kBFloat16, 4, 32, 128}, {kFloat16, 4, 32, 128},
      {kBFloat16, 4, 32, 192},
      {kBFloat16, 4, 64, 128}, {kFloat16, 4, 64, 128},
      {kBFloat16, 4, 64, 192},
      {kBFloat16, 4, 128, 128}, {kFloat16, 4, 128, 128},
      {kBFloat16, 4, 128, 192}, {kFloat16, 4, 128, 192},
      {kBFloat16, 4, 192, 128}, {kFloat16, 4, 192, 128},
      {kBFloat16, 4, 192, 192}, {kFloat16, 4, 192, 192},
      {kBFloat16, 4, 256, 128}, {kFloat16, 4, 256, 128},
      {kBFloat16, 8, 16, 128}, {kFloat16, 8, 16, 128}, {kInt8, 8, 16, 128},
      {kBFloat16, 8, 32, 128}, {kFloat16, 8, 32, 128}, {kInt8, 8, 32, 128},
      {kBFloat16, 8, 64, 128}, {kFloat16, 8, 64, 128}, {kInt8, 8, 64, 128},
      {kBFloat16, 8, 128, 128}, {kFloat16, 8, 128, 128}, {kInt8, 8, 128, 128},
      {kBFloat16, 8, 128, 192}, {kFloat16, 8, 128, 192},
      {kBFloat16, 8, 192, 128},
      {kBFloat16, 8, 192, 192}, {kFloat16, 8, 192, 192},
      {kBFloat16, 8, 256, 128}, {kFloat16, 8, 256, 128}, {kInt8, 8, 256, 128},
  });
}();
// clang-format on

// float16 has no range to spare for e5m2, and no instruction that reads FNUZ.
CK_HOST_DEVICE constexpr bool converts(Format math, Format b) {
  return math == Format::kBFloat16 || !is_fp8(b) || b == Format::kE4M3;
}

// A kernel for 16-bit A holds all the main loops for its width of B. A call takes the first that
// fits it.
struct Loop {
  Format b;  // e4m3 stands for e5m2 too
  Scaling scaling;
  int group;  // the fewest elements of K that a scale may cover; for kPacked, exactly so many
};

inline constexpr auto kLoops = std::to_array<Loop>({
    {Format::kInt4, Scaling::kFolded, 128},
    {Format::kInt4, Scaling::kRescaled, 128},
    {Format::kInt4, Scaling::kFolded, 32},
    {Format::kInt4, Scaling::kDithered, 16},
    {Format::kFp4, Scaling::kPacked, 32},
    {Format::kFp4, Scaling::kPacked, 16},
    {Format::kFp4, Scaling::kDithered, 16},
    {Format::kInt8, Scaling::kNone, 128},
    {Format::kInt8, Scaling::kDithered, 128},
    {Format::kInt8, Scaling::kDithered, 16},
    {Format::kE4M3, Scaling::kNone, 128},
    {Format::kE4M3, Scaling::kPacked, 32},
    {Format::kE4M3, Scaling::kDithered, 128},
    {Format::kE4M3, Scaling::kDithered, 16},
    {Format::kE4M3Fnuz, Scaling::kNone, 128},
    {Format::kE4M3Fnuz, Scaling::kDithered, 16},
});

}  // namespace torch_ck::gpu::hopper::mixed
