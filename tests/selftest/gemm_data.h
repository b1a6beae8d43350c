// A GEMM's description, and the inputs drawn for it.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "core/problem.h"
#include "gpu/tile/kernels.h"
#include "selftest/device.h"
#include "selftest/selftest.h"

namespace torch_ck::gpu::selftest {

using namespace tile;

// All but kGaussian have exact answers.
enum class Data : uint8_t {
  kIntegers,
  kIntegersWithNan,  // one in each operand that can hold it
  kGaussian,
  kEveryWeightCode,  // each token picks out one element of K
  kEveryActivationCode,
  kNonFiniteCodes,        // one in each odd row of an operand that has any
  kSpecialScales,         // negative, zero and NaN, where the format has them
  kTinyActivationScales,  // E8M0 from code 0 up, against large ones, with a NaN on either side
  kTinyWeightScales,
  kExtremeWeightScales,  // every weight code under NaN and kExtremeExponents, or every FP8 code
};

// The ends of E8M0, and both sides of wherever a kernel changes its method.
inline constexpr int kExtremeExponents[] = {-127, -126, -125, -64, -63, 3, 4, 64, 65, 126, 127};

struct OperandSpec {
  Format format = Format::kE4M3;
  int padding = 0;  // bytes after each plain row
  int offset = 0;   // bytes before the first
  bool preshuffled = false;
  RowPermutation permutation;
};

struct ValuesSpec {
  Format format = Format::kFloat32;
  uint8_t row_shift = kWholeAxis;
  uint8_t k_shift = kWholeAxis;
  bool column_major = false;
};

struct GemmSpec {
  int m = 1;
  int n = 1;
  int k = 0;
  OperandSpec a;
  OperandSpec b;
  std::optional<ValuesSpec> a_scale;
  std::optional<ValuesSpec> b_scale;
  std::optional<ValuesSpec> b_zero;
  std::optional<ValuesSpec> bias;
  std::optional<ValuesSpec> outer_scale;
  Format out_format = Format::kFloat32;
  int out_padding = 0;  // elements after each row
  int split_k = 1;
  Data data = Data::kIntegers;
  std::optional<TileKernel> kernel;  // or the planner's choice
  bool small_panels = false;         // needs `kernel`
  bool batch_invariant = false;      // needs a row-major `a_scale` of single rows, or none
};

inline int row_bytes(Format format, int k) { return k * bits_of(format) / 8; }

struct Addresses {
  const void* a;
  const void* b;
  const void* a_scale;
  const void* b_scale;
  const void* b_zero;
  const void* bias;
  void* out;
  const void* outer_scale;
};

GemmProblem describe(const GemmSpec& spec, const Addresses& at);

// Scales, zero points or a bias.
class Values {
 public:
  Values(const std::optional<ValuesSpec>& spec, int rows, int k, double if_absent,
         const std::function<double(int index, int count)>& draw);

  [[nodiscard]] const Bytes& bytes() const { return bytes_; }

  [[nodiscard]] double at(int row, int k) const {
    const int block = row >> spec_.row_shift;
    const int group = k >> spec_.k_shift;
    return values_[spec_.column_major ? group * row_blocks_ + block : block * groups_ + group];
  }

 private:
  ValuesSpec spec_;
  int row_blocks_;
  int groups_;
  std::vector<double> values_;
  Bytes bytes_;
};

struct Matrix {
  Bytes bytes;
  std::vector<double> values;  // dequantized, [rows, k]
};

struct GemmData {
  GemmData(const GemmSpec& spec, Random& random);

  Values a_scale;
  Values b_scale;
  Values b_zero;
  Values bias;
  Values outer_scale;
  Matrix a;
  Matrix b;
};

inline constexpr uint8_t kUntouched = 0x55;

Bytes untouched_output(const GemmSpec& spec);

// A problem in device memory.
class DeviceGemm {
 public:
  DeviceGemm(const GemmSpec& spec, const GemmData& data);

  [[nodiscard]] const Addresses& addresses() const { return addresses_; }
  [[nodiscard]] Bytes result() const { return out_.download(); }

 private:
  std::deque<Buffer> inputs_;
  Buffer out_;
  Addresses addresses_;
};

}  // namespace torch_ck::gpu::selftest
