// `quantize` must give exactly the bytes of a plain division and rounding.
#include <algorithm>
#include <cmath>

#include "gpu/quantize/quantize.h"
#include "selftest/device.h"
#include "selftest/numbers.h"
#include "selftest/selftest.h"

namespace torch_ck::gpu::selftest {
namespace {

using enum Format;

struct Shape {
  int matrices;
  int rows;
  int k;
  uint8_t row_shift;
  uint8_t k_shift;
  int padding = 0;  // elements after each row of x
  int offset = 0;   // elements before x
};

constexpr Shape kShapes[] = {
    {1, 13, 400, 0, 7},                  // groups, the last one short
    {1, 7, 96, 0, 4},                    // a group to a lane
    {1, 5, 1056, 0, 9, 8},               // a group to half a wave or a whole one
    {1, 9, 80, 0, kWholeAxis},           // short rows
    {1, 6, 150, 0, 5, 3, 1},             // nothing aligned
    {1, 7, 1584, 0, kWholeAxis},         // a row to a thread block
    {1, 2, 2202, 0, 10, 6},              // long groups
    {3, 11, 80, 2, 5},                   // small blocks in a stack
    {2, 9, 48, kWholeAxis, kWholeAxis},  // a block to a matrix
};

// These cost more, so they meet fewer formats.
constexpr Shape kLargeShapes[] = {
    {1, 1, 16432, 0, kWholeAxis},           // more than registers hold
    {1, 130, 144, 7, 7},                    // weight blocks
    {1, 67, 1008, kWholeAxis, kWholeAxis},  // two launches
    {1, 2, 65554, 0, kWholeAxis, 6},        // two launches, several blocks
};

struct Variant {
  Shape shape;
  Format x_format;
  Format format;
  Format scale_format;
  bool given_scale;
  bool extremes;  // some blocks are zero, tiny, huge or not finite
};

class QuantizeCheck {
 public:
  QuantizeCheck(const Variant& variant, uint64_t seed)
      : variant_(variant),
        shape_(variant.shape),
        random_(seed),
        rows_(shape_.matrices * shape_.rows),
        x_stride_(shape_.k + shape_.padding),
        blocks_(block_of(rows_ - 1, shape_.k - 1) + 1),
        x_((((rows_ - 1) * x_stride_) + shape_.k) * bits_of(variant.x_format) / 8, kJunk),
        largest_(blocks_, 0.0) {
    fill_x();
    if (variant.given_scale) fill_given_scale();
  }

  std::string run(const DeviceInfo& device) const {
    const Buffer x(x_, shape_.offset * bits_of(variant_.x_format) / 8);
    const Buffer given(given_);
    const Buffer q(Bytes(size_t{1} * rows_ * shape_.k * bits_of(variant_.format) / 8, 0x55));
    const Buffer scale(Bytes(blocks_ * bits_of(variant_.scale_format) / 8, 0x55));
    const QuantizeProblem problem = {.matrices = shape_.matrices,
                                     .rows = shape_.rows,
                                     .k = shape_.k,
                                     .row_shift = shape_.row_shift,
                                     .k_shift = shape_.k_shift,
                                     .x = x.data(),
                                     .x_row_stride = x_stride_,
                                     .x_format = variant_.x_format,
                                     .q = q.data(),
                                     .format = variant_.format,
                                     .scale = scale.data(),
                                     .given_scale = given.data(),
                                     .scale_format = variant_.scale_format};
    const Buffer workspace(Bytes(workspace_bytes(problem, device), kJunk));
    quantize(problem, device, workspace.data(), nullptr);
    return compare(q.download(), scale.download());
  }

 private:
  [[nodiscard]] int block_of(int row, int column) const {
    const int row_blocks = ((shape_.rows - 1) >> shape_.row_shift) + 1;
    const int groups = ((shape_.k - 1) >> shape_.k_shift) + 1;
    const int band = row / shape_.rows * row_blocks + (row % shape_.rows >> shape_.row_shift);
    return band * groups + (column >> shape_.k_shift);
  }

  void fill_x() {
    std::vector<double> gains(blocks_);
    for (double& gain : gains) {
      gain = variant_.extremes ? random_.among({1.0, 1.0, 50.0, 0.0, 1e-6, 1e-39, 1e-22, 1e37})
                               : random_.between(1, 40);
    }
    const int spoiled = variant_.extremes ? random_.between(0, rows_ * shape_.k - 1) : -1;
    const uint32_t infinity = code_of(variant_.x_format, HUGE_VAL) + 1;
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < shape_.k; ++column) {
        const int block = block_of(row, column);
        // Small elements reach the subnormal codes, and the zero of either sign.
        const double size = gains[block] * random_.among({1.0, 1.0, 1.0, 1e-2, 1e-5, 1e-10, 0.0});
        uint32_t code = code_of(variant_.x_format, size * random_.normal());
        if (row * shape_.k + column == spoiled) code = infinity + random_.between(0, 1);
        write_code(x_, variant_.x_format, row * x_stride_ + column, code);
        const double value = value_of(variant_.x_format, code);
        largest_[block] = std::max(largest_[block], std::isnan(value) ? HUGE_VAL : std::abs(value));
      }
    }
  }

  // Most are too small for their block, which then saturates.
  void fill_given_scale() {
    given_.resize(blocks_ * bits_of(variant_.scale_format) / 8);
    for (int block = 0; block < blocks_; ++block) {
      double scale = random_.among({0.25, 0.013, 3.0, 0.003});
      if (variant_.extremes && variant_.scale_format != kE8M0) scale *= random_.between(-1, 3);
      write_code(given_, variant_.scale_format, block, code_of(variant_.scale_format, scale));
    }
  }

  [[nodiscard]] uint32_t expected_scale(int block) const {
    const Format format = variant_.scale_format;
    const double largest = largest_[block];
    if (std::isinf(largest) && !(variant_.given_scale && is_fp8(variant_.format))) {
      return code_of(format, NAN);
    }
    if (variant_.given_scale) return read_code(given_, format, block);
    const auto ideal = static_cast<float>(largest / limit_of(variant_.format));
    return std::max(code_of(format, largest == 0 ? 1 : ideal), format == kE8M0 ? 0U : 1U);
  }

  [[nodiscard]] std::string compare(const Bytes& q, const Bytes& scales) const {
    for (int block = 0; block < blocks_; ++block) {
      const uint32_t code = read_code(scales, variant_.scale_format, block);
      if (code != expected_scale(block)) {
        return text("scale ", block, " has code ", code, ", expected ", expected_scale(block));
      }
    }
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < shape_.k; ++column) {
        const double x =
            value_of(variant_.x_format, read_code(x_, variant_.x_format, row * x_stride_ + column));
        const double scale = value_of(
            variant_.scale_format, read_code(scales, variant_.scale_format, block_of(row, column)));
        // float64 is wide enough that rounding its quotient again gives float32's.
        const float quotient = std::isfinite(x) ? static_cast<float>(x / scale) : NAN;
        const uint32_t expected = code_of(variant_.format, quotient);
        const uint32_t code = read_code(q, variant_.format, row * shape_.k + column);
        if (code != expected) {
          return text("q[", row, ", ", column, "] has code ", code, ", expected ", expected,
                      " for ", x, " / ", scale);
        }
      }
    }
    return {};
  }

  Variant variant_;
  Shape shape_;
  Random random_;
  int rows_;
  int x_stride_;
  int blocks_;
  Bytes x_;
  Bytes given_;
  std::vector<double> largest_;  // infinite for a block that holds NaN
};

std::string name_of(const Variant& variant) {
  const Shape& shape = variant.shape;
  return text("quantize ", selftest::name_of(variant.x_format), " to ",
              selftest::name_of(variant.format), " ", shape.matrices, "x", shape.rows, "x", shape.k,
              " blocks=", block_name(shape.row_shift, shape.k_shift),
              variant.given_scale ? " given=" : " scale=", selftest::name_of(variant.scale_format),
              variant.extremes ? " extremes" : "");
}

}  // namespace

std::vector<Case> quantize_cases(const DeviceInfo& device) {
  std::vector<Case> cases;
  const auto add = [&](const Variant& variant) {
    cases.push_back({name_of(variant), [=, seed = cases.size()] {
                       return QuantizeCheck(variant, seed).run(device);
                     }});
  };
  // The kernels have versions of their own from bfloat16 to this format and to INT8.
  const Format usual = device.architecture == Architecture::kGfx942 ? kE4M3Fnuz : kE4M3;
  Random random(1);
  for (const Shape& shape : kShapes) {
    add({shape, kBFloat16, usual, kFloat32, false, false});
    add({shape, kBFloat16, usual, kFloat32, false, true});
    add({shape, kBFloat16, kInt8, kFloat32, false, true});
    for (const Format format : {kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz, kInt8, kInt4, kFp4}) {
      for (const bool given : {false, true}) {
        add({shape, random.among({kFloat32, kBFloat16, kFloat16}), format,
             random.among({kFloat32, kFloat32, kBFloat16, kFloat16, kE8M0, kE4M3}), given,
             random.between(0, 1) == 1});
      }
    }
  }
  for (const Shape& shape : kLargeShapes) {
    add({shape, kBFloat16, usual, kFloat32, false, false});
    add({shape, kFloat32, kInt8, kFloat16, false, true});
  }
  add({kLargeShapes[1], kFloat16, usual, kFloat32, true, true});
  return cases;
}

}  // namespace torch_ck::gpu::selftest
