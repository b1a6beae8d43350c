#include "selftest/gemm_data.h"

#include <algorithm>
#include <cmath>

#include "selftest/numbers.h"

namespace torch_ck::gpu::selftest {
namespace {

int blocks_along(int extent, int shift) { return ((std::max(extent, 1) - 1) >> shift) + 1; }

BlockValues describe(const std::optional<ValuesSpec>& spec, int rows, int k, const void* data) {
  if (!spec) return {};
  const int row_blocks = blocks_along(rows, spec->row_shift);
  const int groups = blocks_along(k, spec->k_shift);
  return {.data = data,
          .row_stride = spec->column_major ? 1 : groups,
          .k_stride = spec->column_major ? row_blocks : 1,
          .format = spec->format,
          .row_shift = row_blocks == 1 ? kWholeAxis : spec->row_shift,
          .k_shift = groups == 1 ? kWholeAxis : spec->k_shift};
}

Operand describe(const OperandSpec& spec, int rows, int k, const void* data) {
  const int bytes = row_bytes(spec.format, k);
  if (!spec.preshuffled) return plain_operand(data, spec.format, rows, bytes + spec.padding);
  return preshuffled_operand(data, spec.format, round_up(rows, spec.permutation.run()),
                             ceil_div(bytes, 16), spec.permutation);
}

Values draw_scales(const GemmSpec& spec, bool is_weight, Random& random) {
  const std::optional<ValuesSpec>& scale = is_weight ? spec.b_scale : spec.a_scale;
  const bool has_sign = scale && scale->format != Format::kE8M0;
  const auto draw = [&](int index, int count) -> double {
    if (spec.data == Data::kGaussian) return random.between(20, 200) / 999.0;
    if (spec.data == Data::kExtremeWeightScales) {
      if (is_fp8(scale->format)) return value_of(scale->format, index * 256 / count);
      const auto block = index / (count / (std::ssize(kExtremeExponents) + 1));
      return block == 0 ? NAN : std::ldexp(1.0, kExtremeExponents[block - 1]);
    }
    const bool tiny =
        spec.data == Data::kTinyActivationScales || spec.data == Data::kTinyWeightScales;
    if (!tiny && spec.data != Data::kSpecialScales) return random.among({0.5, 1.0, 2.0});
    if (index == count * 3 / 4) return NAN;
    if (tiny) {
      return std::ldexp(is_weight == (spec.data == Data::kTinyWeightScales) ? 0x1p-127 : 0x1p64,
                        index % 3);
    }
    constexpr double kSigned[] = {-1, 0, 2, -0.5, 1};
    return has_sign ? kSigned[index % 5] : random.among({0.5, 1.0, 2.0});
  };
  return {scale, is_weight ? spec.n : spec.m, spec.k, 1, draw};
}

enum class Pattern : uint8_t {
  kIntegers,
  kIntegersWithNan,
  kGaussian,
  kEveryCode,
  kOneHot,
  kOneEighth,  // keeps the largest weight finite
  kNonFinite
};

Pattern pattern_of(Data data, bool is_weight) {
  switch (data) {
    case Data::kIntegersWithNan: return Pattern::kIntegersWithNan;
    case Data::kGaussian: return Pattern::kGaussian;
    case Data::kEveryWeightCode: return is_weight ? Pattern::kEveryCode : Pattern::kOneHot;
    case Data::kEveryActivationCode: return is_weight ? Pattern::kOneHot : Pattern::kEveryCode;
    case Data::kExtremeWeightScales: return is_weight ? Pattern::kEveryCode : Pattern::kOneEighth;
    case Data::kNonFiniteCodes: return Pattern::kNonFinite;
    default: return Pattern::kIntegers;
  }
}

// All those of an 8-bit format, and a sample of a 16-bit one's.
std::vector<uint32_t> non_finite_codes(Format format) {
  if (bits_of(format) == 16) {
    return {code_of(format, HUGE_VAL) + 1, code_of(format, -HUGE_VAL) + 1, 0x7FFF, 0xFFFF};
  }
  std::vector<uint32_t> codes;
  for (uint32_t code = 0; code < 1U << bits_of(format); ++code) {
    if (!std::isfinite(value_of(format, code))) codes.push_back(code);
  }
  return codes;
}

std::vector<uint32_t> draw_row(Pattern pattern, Format format, int row, int k, Random& random) {
  std::vector<uint32_t> codes(k, code_of(format, 0));
  if (pattern == Pattern::kOneHot || pattern == Pattern::kOneEighth) {
    codes.at(row % 16 + 16 * random.between(0, k / 16 - 1)) =
        code_of(format, pattern == Pattern::kOneHot ? 1 : 0.125);
    return codes;
  }
  uint32_t integers[5];
  for (int i = 0; i < 5; ++i) integers[i] = code_of(format, i - 2);
  const double deviation = std::min(limit_of(format), 200.0) / 3;
  for (int i = 0; i < k; ++i) {
    if (pattern != Pattern::kGaussian && pattern != Pattern::kEveryCode) {
      codes[i] = integers[random.between(0, 4)];
    } else if (pattern == Pattern::kGaussian || bits_of(format) == 16) {
      codes[i] = code_of(format, deviation * random.normal());
    } else {
      // Any 16 columns of 16 rows hold every code. Zero times a NaN would hide the others.
      const uint32_t code = (row * 16 + (row + i) % 16) % (1U << bits_of(format));
      if (std::isfinite(value_of(format, code))) codes[i] = code;
    }
  }
  if (pattern == Pattern::kNonFinite && row % 2 == 1) {
    const std::vector<uint32_t> special = non_finite_codes(format);
    if (!special.empty()) codes[random.between(0, k - 1)] = special[row / 2 % special.size()];
  }
  return codes;
}

// Where a byte of a row is stored.
int64_t byte_offset(const OperandSpec& spec, int bytes, int row, int byte) {
  if (!spec.preshuffled) return int64_t{row} * (bytes + spec.padding) + byte;
  // [N / NT, NR, NW, K / 16, 16, 16], where row (wave, lane, repeat) is at (repeat, wave, lane).
  const int repeats = 1 << spec.permutation.log2_repeats;
  const int waves = 1 << spec.permutation.log2_waves;
  const int repeat = row % repeats;
  const int lane = row / repeats % 16;
  const int wave = row / repeats / 16 % waves;
  const int64_t tile = (row / repeats / 16 / waves * repeats + repeat) * waves + wave;
  return ((tile * ceil_div(bytes, 16) + byte / 16) * 16 + lane) * 16 + byte % 16;
}

Matrix draw_matrix(const OperandSpec& spec, Pattern pattern, int rows, int k, const Values& scale,
                   const Values& zero, Random& random) {
  if (k == 0) return {};
  const Format format = spec.format;
  const int bytes = row_bytes(format, k);
  const int64_t size = spec.preshuffled
                           ? round_up(rows, spec.permutation.run()) * round_up(bytes, 16)
                           : byte_offset(spec, bytes, rows - 1, bytes);
  // Padding holds NaN.
  Matrix matrix = {Bytes(size, is_fp8(format) ? code_of(format, NAN) : kJunk), {}};
  const bool spoils = pattern == Pattern::kIntegersWithNan;
  const int spoiled_row = spoils ? random.among({0, rows / 2, rows - 1}) : -1;
  Bytes packed(bytes);
  for (int row = 0; row < rows; ++row) {
    std::vector<uint32_t> codes = draw_row(pattern, format, row, k, random);
    if (row == spoiled_row) codes[random.among({0, k / 2, k - 1})] = code_of(format, NAN);
    for (int i = 0; i < k; ++i) {
      write_code(packed, format, i, codes[i]);
      const double value =
          format == Format::kInt4 ? codes[i] - zero.at(row, i) : value_of(format, codes[i]);
      matrix.values.push_back(value * scale.at(row, i));
    }
    for (int i = 0; i < bytes; ++i) matrix.bytes[byte_offset(spec, bytes, row, i)] = packed[i];
  }
  return matrix;
}

}  // namespace

GemmProblem describe(const GemmSpec& spec, const Addresses& at) {
  return {.m = spec.m,
          .n = spec.n,
          .k = spec.k,
          .a = describe(spec.a, spec.m, spec.k, at.a),
          .b = describe(spec.b, spec.n, spec.k, at.b),
          .a_scale = describe(spec.a_scale, spec.m, spec.k, at.a_scale),
          .b_scale = describe(spec.b_scale, spec.n, spec.k, at.b_scale),
          .b_zero = describe(spec.b_zero, spec.n, spec.k, at.b_zero),
          .bias = describe(spec.bias, spec.n, 1, at.bias),
          .outer_scale = describe(spec.outer_scale, spec.n, 1, at.outer_scale),
          .out = {at.out, spec.n + spec.out_padding, spec.out_format},
          .split_k = spec.split_k,
          .batch_invariant = spec.batch_invariant};
}

Values::Values(const std::optional<ValuesSpec>& spec, int rows, int k, double if_absent,
               const std::function<double(int index, int count)>& draw)
    : spec_(spec.value_or(ValuesSpec{})),
      row_blocks_(blocks_along(rows, spec_.row_shift)),
      groups_(blocks_along(k, spec_.k_shift)),
      values_(row_blocks_ * groups_, if_absent) {
  if (!spec) return;
  bytes_.resize(values_.size() * bits_of(spec_.format) / 8);
  for (int i = 0; i < row_blocks_ * groups_; ++i) {
    const uint32_t code = code_of(spec_.format, draw(i, row_blocks_ * groups_));
    write_code(bytes_, spec_.format, i, code);
    values_[i] = value_of(spec_.format, code);
  }
}

GemmData::GemmData(const GemmSpec& spec, Random& random)
    : a_scale(draw_scales(spec, false, random)),
      b_scale(draw_scales(spec, true, random)),
      // Checkpoints hold zero points from 0 to 16, but any byte is legal.
      b_zero(spec.b_zero, spec.n, spec.k, 8,
             [&](int, int) { return random.between(0, random.among({16, 16, 16, 255})); }),
      bias(spec.bias, spec.n, 1, 0, [&](int, int) { return random.between(-9, 9); }),
      outer_scale(spec.outer_scale, spec.n, 1, 1,
                  [&](int, int) { return random.among({-1.0, -0.5, 0.25}); }),
      a(draw_matrix(spec.a, pattern_of(spec.data, false), spec.m, spec.k, a_scale,
                    Values({}, spec.m, spec.k, 8, {}), random)),
      b(draw_matrix(spec.b, pattern_of(spec.data, true), spec.n, spec.k, b_scale, b_zero, random)) {
}

Bytes untouched_output(const GemmSpec& spec) {
  const size_t elements = spec.m * (spec.n + spec.out_padding) - spec.out_padding;
  Bytes bytes(elements * bits_of(spec.out_format) / 8, kUntouched);
  return bytes;
}

DeviceGemm::DeviceGemm(const GemmSpec& spec, const GemmData& data) : out_(untouched_output(spec)) {
  const auto upload = [&](const Bytes& bytes, int offset = 0) {
    return inputs_.emplace_back(bytes, offset).data();
  };
  addresses_ = {upload(data.a.bytes, spec.a.offset),
                upload(data.b.bytes, spec.b.offset),
                upload(data.a_scale.bytes()),
                upload(data.b_scale.bytes()),
                upload(data.b_zero.bytes()),
                upload(data.bias.bytes()),
                out_.data(),
                upload(data.outer_scale.bytes())};
}

}  // namespace torch_ck::gpu::selftest
