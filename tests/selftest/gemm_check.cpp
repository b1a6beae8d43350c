#include "selftest/gemm_check.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "selftest/device.h"
#include "selftest/numbers.h"
#include "selftest/selftest.h"
#include "tile/gemm.h"
#include "tile/tile.h"

namespace torch_ck::selftest {
namespace {

int row_bytes(Format format, int k) { return k * bits_of(format) / 8; }

int blocks_along(int extent, int shift) { return ((std::max(extent, 1) - 1) >> shift) + 1; }

// ---- From a spec to a problem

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

struct Addresses {
  const void* a;
  const void* b;
  const void* a_scale;
  const void* b_scale;
  const void* b_zero;
  const void* bias;
  void* out;
};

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
          .out = {at.out, spec.n + spec.out_padding, spec.out_format},
          .split_k = spec.split_k,
          .batch_invariant = spec.batch_invariant};
}

// ---- Data

// Scales, zero points or a bias.
class Values {
 public:
  Values(const std::optional<ValuesSpec>& spec, int rows, int k, double if_absent,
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

Values draw_scales(const GemmSpec& spec, bool is_weight, Random& random) {
  const std::optional<ValuesSpec>& scale = is_weight ? spec.b_scale : spec.a_scale;
  const bool has_sign = scale && scale->format != Format::kE8M0;
  const auto draw = [&](int index, int count) -> double {
    if (spec.data == Data::kGaussian) return random.between(20, 200) / 999.0;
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
  kNonFinite
};

Pattern pattern_of(Data data, bool is_weight) {
  switch (data) {
    case Data::kIntegersWithNan: return Pattern::kIntegersWithNan;
    case Data::kGaussian: return Pattern::kGaussian;
    case Data::kEveryWeightCode: return is_weight ? Pattern::kEveryCode : Pattern::kOneHot;
    case Data::kEveryActivationCode: return is_weight ? Pattern::kOneHot : Pattern::kEveryCode;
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
  if (pattern == Pattern::kOneHot) {
    codes.at(row % 16 + 16 * random.between(0, k / 16 - 1)) = code_of(format, 1);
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

struct Matrix {
  Bytes bytes;
  std::vector<double> values;  // dequantized, [rows, k]
};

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

// ---- The comparison

constexpr uint8_t kUntouched = 0x55;

// gfx11's 16-bit matrix instructions are reported to be inexact even for small integers:
// https://github.com/ROCm/rocm-systems/issues/12056
bool sums_exactly(const GemmSpec& spec, const GemmProblem& problem, const DeviceInfo& device) {
  if (device.architecture != Architecture::kGfx11) return true;
  const TileKernel kernel = spec.kernel ? *spec.kernel : plan_tiles(problem, device).kernel;
  return bits_of(traits_of(kernel.recipe).math) != 16;
}

std::string compare_element(const GemmSpec& spec, bool exact_sums, double got, const double* a,
                            const double* b, double bias) {
  double expected = bias;
  double squares = bias * bias;
  double magnitudes = std::abs(bias);
  for (int i = 0; i < spec.k; ++i) {
    const double term = a[i] * b[i];
    expected += term;
    squares += term * term;
    magnitudes += std::abs(term);
  }
  if (!std::isfinite(expected)) {
    // An infinity may turn into NaN on its way.
    const bool good = spec.data == Data::kNonFiniteCodes ? !std::isfinite(got) : std::isnan(got);
    return good ? "" : text(got, ", expected ", expected);
  }
  const Format format = spec.out_format;
  const double roundoff = (value_of(format, code_of(format, 1) + 1) - 1) / 2;
  double bound = 0;
  if (spec.data == Data::kGaussian) {
    bound = (roundoff + 0x1p-9) * std::abs(expected) + 0x1p-6 * std::sqrt(squares);
  } else if (exact_sums) {
    expected = value_of(format, code_of(format, expected));
  } else {
    bound = roundoff * std::abs(expected) + 0x1p-20 * magnitudes;
  }
  if (std::abs(got - expected) <= bound) return {};
  return text(got, ", expected ", expected, bound > 0 ? text(" within ", bound) : "");
}

std::string compare(const GemmSpec& spec, bool exact_sums, const Bytes& out, const Matrix& a,
                    const Matrix& b, const Values& bias) {
  const int stride = spec.n + spec.out_padding;
  const uint32_t untouched = read_code(Bytes(4, kUntouched), spec.out_format, 0);
  int wrong = 0;
  std::string first;
  for (int index = 0; index < (spec.m - 1) * stride + spec.n; ++index) {
    const int row = index / stride;
    const int column = index % stride;
    const uint32_t code = read_code(out, spec.out_format, index);
    if (column >= spec.n) {
      if (code != untouched) return text("the padding at out[", row, ", ", column, "] was written");
      continue;
    }
    const std::string fault = compare_element(
        spec, exact_sums, value_of(spec.out_format, code), a.values.data() + row * spec.k,
        b.values.data() + column * spec.k, bias.at(column, 0));
    if (!fault.empty() && wrong++ == 0) first = text("out[", row, ", ", column, "] is ", fault);
  }
  return wrong == 0 ? "" : text(wrong, " of ", spec.m * spec.n, " elements are wrong; ", first);
}

void run(const GemmSpec& spec, const GemmProblem& problem, const DeviceInfo& device) {
  if (!spec.kernel) {
    const Buffer workspace(Bytes(tile::workspace_bytes(problem, device), kJunk));
    tile::quant_gemm(problem, device, workspace.data(), nullptr);
    return;
  }
  TilePlan plan = plan_tiles(problem, device, *spec.kernel);
  if (spec.small_panels) {
    plan.panel_tokens = ceil_div(spec.m, 2);
    plan.panel_columns = std::min(spec.n, kPanelColumnUnit);
  }
  const Buffer workspace(Bytes(plan.workspace_bytes(), kJunk));
  tile::run_plan(plan, problem, device, workspace.data(), nullptr);
}

Bytes untouched_output(const GemmSpec& spec) {
  const size_t elements = spec.m * (spec.n + spec.out_padding) - spec.out_padding;
  Bytes bytes(elements * bits_of(spec.out_format) / 8, kUntouched);
  return bytes;
}

// Runs some rows of the batch again without the others, which moves them within their tiles.
std::string check_invariance(const GemmSpec& spec, const Addresses& at, const Bytes& whole,
                             const DeviceInfo& device) {
  const auto advance = [](const void* data, int64_t bytes) {
    return static_cast<const uint8_t*>(data) + bytes;
  };
  const int64_t a_pitch = row_bytes(spec.a.format, spec.k) + spec.a.padding;
  const BlockValues a_scale = describe(spec, at).a_scale;
  const int64_t scale_pitch = spec.a_scale ? a_scale.row_stride * bits_of(a_scale.format) / 8 : 0;
  const int64_t out_pitch = row_bytes(spec.out_format, spec.n + spec.out_padding);
  for (const auto& [first, count] : {std::pair{spec.m - 1, 1}, std::pair{5, spec.m / 2}}) {
    GemmSpec part = spec;
    part.m = count;
    const Buffer out(untouched_output(part));
    Addresses moved = at;
    moved.a = advance(at.a, first * a_pitch);
    moved.a_scale = advance(at.a_scale, first * scale_pitch);
    moved.out = out.data();
    run(part, describe(part, moved), device);
    const Bytes bytes = out.download();
    if (!std::equal(bytes.begin(), bytes.end(), whole.begin() + first * out_pitch)) {
      return text("rows ", first, " to ", first + count - 1, " have other bits on their own");
    }
  }
  return {};
}

std::string name_of(const OperandSpec& spec) {
  const RowPermutation permutation = spec.permutation;
  return text(selftest::name_of(spec.format), spec.preshuffled ? ",preshuffled" : "",
              permutation.is_identity() ? ""
                                        : text(",permuteN", 1 << permutation.log2_repeats, "x",
                                               1 << permutation.log2_waves),
              spec.padding != 0 ? ",padded" : "", spec.offset != 0 ? ",unaligned" : "");
}

std::string name_of(const char* label, const std::optional<ValuesSpec>& spec) {
  if (!spec) return "";
  return text(" ", label, "=", selftest::name_of(spec->format), ",",
              block_name(spec->row_shift, spec->k_shift), spec->column_major ? ",transposed" : "");
}

}  // namespace

std::string name_of(const GemmSpec& spec) {
  constexpr const char* kData[] = {"integers",          "nan",
                                   "gaussian",          "weight-codes",
                                   "activation-codes",  "edge:non-finite",
                                   "edge:scales",       "edge:tiny-a-scales",
                                   "edge:tiny-b-scales"};
  return text("gemm ", spec.kernel ? torch_ck::name_of(*spec.kernel) : "planned", " ",
              kData[static_cast<int>(spec.data)], " ", spec.m, "x", spec.n, "x", spec.k,
              " a=", name_of(spec.a), " b=", name_of(spec.b), name_of("a_scale", spec.a_scale),
              name_of("b_scale", spec.b_scale), spec.b_zero ? " b_zero" : "",
              spec.bias ? " bias" : "", " out=", name_of(spec.out_format), "+", spec.out_padding,
              " split_k=", spec.split_k, spec.small_panels ? " panels" : "",
              spec.batch_invariant ? " edge:batch-invariant" : "");
}

bool is_runnable(const GemmSpec& spec, Architecture architecture) {
  // The planner looks at addresses, but never through them.
  alignas(256) static uint8_t memory[256];
  const GemmProblem problem = describe(spec, {memory + spec.a.offset, memory + spec.b.offset,
                                              memory, memory, memory, memory, memory});
  return !spec.kernel || can_run(*spec.kernel, problem, architecture);
}

std::string check(const GemmSpec& spec, const DeviceInfo& device, uint64_t seed) {
  Random random(seed);
  const Values a_scale = draw_scales(spec, false, random);
  const Values b_scale = draw_scales(spec, true, random);
  const Values a_zero({}, spec.m, spec.k, 8, {});
  // Checkpoints hold zero points from 0 to 16, but any byte is legal.
  const Values b_zero(spec.b_zero, spec.n, spec.k, 8,
                      [&](int, int) { return random.between(0, random.among({16, 16, 16, 255})); });
  const Values bias(spec.bias, spec.n, 1, 0, [&](int, int) { return random.between(-9, 9); });
  const Matrix a =
      draw_matrix(spec.a, pattern_of(spec.data, false), spec.m, spec.k, a_scale, a_zero, random);
  const Matrix b =
      draw_matrix(spec.b, pattern_of(spec.data, true), spec.n, spec.k, b_scale, b_zero, random);

  std::deque<Buffer> inputs;
  const auto upload = [&](const Bytes& bytes, int offset = 0) {
    return inputs.emplace_back(bytes, offset).data();
  };
  const Buffer out(untouched_output(spec));
  const Addresses at = {upload(a.bytes, spec.a.offset),
                        upload(b.bytes, spec.b.offset),
                        upload(a_scale.bytes()),
                        upload(b_scale.bytes()),
                        upload(b_zero.bytes()),
                        upload(bias.bytes()),
                        out.data()};
  const GemmProblem problem = describe(spec, at);
  run(spec, problem, device);
  const Bytes result = out.download();
  const std::string fault = compare(spec, sums_exactly(spec, problem, device), result, a, b, bias);
  return fault.empty() && spec.batch_invariant ? check_invariance(spec, at, result, device) : fault;
}

}  // namespace torch_ck::selftest
