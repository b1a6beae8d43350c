// mhc_pre and mhc_post against their equations in float64.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "gpu/mhc/mhc.h"
#include "selftest/device.h"
#include "selftest/numbers.h"
#include "selftest/selftest.h"

namespace torch_ck::gpu::selftest {
namespace {

using enum Format;
using Values = std::vector<double>;

// Large enough that leaving one out would show.
constexpr float kRmsEps = 0.25F;
constexpr float kPreEps = 0.125F;
constexpr float kSinkhornEps = 0.015625F;
constexpr float kPostMult = 1.5F;
constexpr int kIterations = 3;
constexpr double kGateError = 2e-4;

struct Shape {
  int tokens;
  int streams;
  int width;
  Format format = kBFloat16;
  Format phi = kFloat32;
  int padding = 0;   // elements of NaN after each row, and as many before the first
  double scale = 1;  // of the residual
  int nan_token = -1;

  [[nodiscard]] std::string name() const {
    return text(tokens, "x", streams, "x", width, " ", name_of(format), ", phi ", name_of(phi),
                ", padding ", padding, ", scale ", scale, nan_token < 0 ? "" : ", NaN");
  }
};

// A matrix on the device, and its exact values.
class Input {
 public:
  template <typename Draw>
  Input(Format format, int rows, int columns, int padding, Draw draw)
      : stride(int64_t{columns + padding} * bits_of(format) / 8),
        buffer_(fill(format, rows, columns, padding, draw), padding * bits_of(format) / 8) {}

  [[nodiscard]] const uint8_t* data() const { return buffer_.data(); }
  [[nodiscard]] const float* floats() const { return reinterpret_cast<const float*>(data()); }

  int64_t stride;
  Values values;

 private:
  template <typename Draw>
  Bytes fill(Format format, int rows, int columns, int padding, Draw draw) {
    Bytes bytes(rows * stride - padding * bits_of(format) / 8, kJunk);
    for (int i = 0; i < rows * columns; ++i) {
      const uint32_t code = code_of(format, draw(i));
      write_code(bytes, format, i + i / columns * padding, code);
      values.push_back(value_of(format, code));
    }
    return bytes;
  }

  Buffer buffer_;
};

class Result {
 public:
  Result(const char* name, Format format, int count)
      : name_(name), format_(format), buffer_(Bytes(count * bits_of(format) / 8, kJunk)) {}

  [[nodiscard]] uint8_t* data() const { return buffer_.data(); }
  [[nodiscard]] float* floats() const { return reinterpret_cast<float*>(data()); }

  void expect(double value, double error) {
    const double rounding = format_ == kBFloat16 ? 0x1p-8 : format_ == kFloat16 ? 0x1p-11 : 0;
    expected_.push_back(value);
    errors_.push_back(error + rounding * std::abs(value) + (format_ == kFloat16 ? 0x1p-25 : 0));
  }

  [[nodiscard]] std::string fault() const {
    const Bytes bytes = buffer_.download();
    for (size_t i = 0; i < expected_.size(); ++i) {
      const double value = value_of(format_, read_code(bytes, format_, static_cast<int64_t>(i)));
      const bool right = std::isnan(expected_[i]) ? std::isnan(value)
                                                  : std::abs(value - expected_[i]) <= errors_[i];
      if (!right) return text(name_, "[", i, "] is ", value, "; expected ", expected_[i], ". ");
    }
    return "";
  }

 private:
  const char* name_;
  Format format_;
  Buffer buffer_;
  Values expected_;
  Values errors_;
};

Input draw_residual(const Shape& shape, Random& random) {
  const int k = shape.streams * shape.width;
  return {shape.format, shape.tokens * shape.streams, shape.width, shape.padding, [&](int i) {
            return i == shape.nan_token * k + k / 2 ? NAN : shape.scale * random.normal();
          }};
}

Residual describe(const Shape& shape, const Input& x) {
  return {.data = x.data(),
          .format = shape.format,
          .tokens = shape.tokens,
          .streams = shape.streams,
          .width = shape.width,
          .token_stride = shape.streams * x.stride,
          .stream_stride = x.stride};
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

Values sinkhorn(Values matrix, int n) {
  const auto divide = [&](bool by_rows, double eps) {
    Values sums(n, eps);
    for (int i = 0; i < n * n; ++i) sums[by_rows ? i / n : i % n] += matrix[i];
    for (int i = 0; i < n * n; ++i) matrix[i] /= sums[by_rows ? i / n : i % n];
  };
  for (double& entry : matrix) entry = std::exp(entry);
  divide(true, 0);
  for (double& entry : matrix) entry += kSinkhornEps;
  for (int step = 1; step < 2 * kIterations; ++step) divide(step % 2 == 0, kSinkhornEps);
  return matrix;
}

std::string check_pre(const Shape& shape, const DeviceInfo& device) {
  const int n = shape.streams;
  const int k = n * shape.width;
  const int rows = 2 * n + n * n;
  Random random(k);
  const Input x = draw_residual(shape, random);
  const Input phi(shape.phi, rows, k, shape.padding,
                  [&](int) { return random.normal() / std::sqrt(k); });
  const Input alpha(kFloat32, 1, 3, 0, [](int i) { return 0.75 + 0.25 * i; });
  const Input bias(kFloat32, 1, rows, 0, [&](int) { return random.normal(); });
  Result post("post", kFloat32, shape.tokens * n);
  Result comb("comb", kFloat32, shape.tokens * n * n);
  Result layer_input("layer_input", shape.format, shape.tokens * shape.width);
  const MhcPreProblem problem{.residual = describe(shape, x),
                              .phi = phi.data(),
                              .phi_format = shape.phi,
                              .phi_stride = phi.stride,
                              .alpha = alpha.floats(),
                              .bias = bias.floats(),
                              .rms_eps = static_cast<float>(kRmsEps * shape.scale * shape.scale),
                              .pre_eps = kPreEps,
                              .sinkhorn_eps = kSinkhornEps,
                              .post_mult = kPostMult,
                              .sinkhorn_iters = kIterations,
                              .post = post.floats(),
                              .comb = comb.floats(),
                              .layer_input = layer_input.data()};
  const Buffer workspace(Bytes(workspace_bytes(problem, device), kJunk));
  mhc_pre(problem, device, workspace.data(), nullptr);

  for (int token = 0; token < shape.tokens; ++token) {
    const auto own = x.values.begin() + token * k;
    const double rms =
        std::sqrt(std::inner_product(own, own + k, own, 0.0) / std::max(k, 1) + problem.rms_eps);
    Values z = bias.values;
    for (int row = 0; row < rows; ++row) {
      z[row] += alpha.values[std::min(row / n, 2)] / rms *
                std::inner_product(own, own + k, phi.values.begin() + row * k, 0.0);
    }
    for (int i = 0; i < n; ++i) post.expect(kPostMult * sigmoid(z[n + i]), kGateError);
    for (const double entry : sinkhorn({z.begin() + 2 * n, z.end()}, n)) {
      comb.expect(entry, kGateError);
    }
    for (int column = 0; column < shape.width; ++column) {
      double sum = 0;
      for (int i = 0; i < n; ++i) sum += (sigmoid(z[i]) + kPreEps) * own[i * shape.width + column];
      layer_input.expect(sum, n * shape.scale * kGateError);
    }
  }
  return post.fault() + comb.fault() + layer_input.fault();
}

std::string check_post(const Shape& shape, const DeviceInfo& device) {
  const int n = shape.streams;
  Random random(shape.width);
  const auto normal = [&](int) { return random.normal(); };
  const Input x = draw_residual(shape, random);
  const Input y(shape.format, shape.tokens, shape.width, 2 * shape.padding,
                [&](int) { return shape.scale * random.normal(); });
  const Input post(kFloat32, shape.tokens, n, 0, normal);
  const Input comb(kFloat32, shape.tokens, n * n, 0, normal);
  Result out("out", shape.format, shape.tokens * n * shape.width);
  mhc_post({.residual = describe(shape, x),
            .layer_output = y.data(),
            .layer_output_stride = y.stride,
            .post = post.floats(),
            .comb = comb.floats(),
            .out = out.data()},
           device, nullptr);

  for (int row = 0; row < shape.tokens * n; ++row) {
    const int token = row / n;
    for (int column = 0; column < shape.width; ++column) {
      double sum = post.values[row] * y.values[token * shape.width + column];
      for (int i = token * n; i < (token + 1) * n; ++i) {
        sum += comb.values[i * n + row % n] * x.values[i * shape.width + column];
      }
      out.expect(sum, 1e-5 * shape.scale);
    }
  }
  return out.fault();
}

}  // namespace

std::vector<Case> mhc_cases(const DeviceInfo& device) {
  const std::vector<Shape> shapes = {
      {.tokens = 1, .streams = 4, .width = 2304},
      {.tokens = 130, .streams = 2, .width = 136, .nan_token = 77},
      {.tokens = 19, .streams = 4, .width = 640, .format = kFloat16, .padding = 8},
      {.tokens = 5, .streams = 3, .width = 85, .phi = kBFloat16, .nan_token = 4},
      {.tokens = 3, .streams = 4, .width = 128, .format = kFloat16, .phi = kFloat16, .padding = 1},
      {.tokens = 3, .streams = 4, .width = 256, .format = kFloat16, .scale = 0x1p-18},
      {.tokens = 2, .streams = 5, .width = 1160, .phi = kBFloat16, .padding = 16},
      {.tokens = 2, .streams = 6, .width = 1, .padding = 3},
      {.tokens = 9, .streams = 7, .width = 131, .format = kFloat16, .nan_token = 0},
      {.tokens = 17, .streams = 8, .width = 384, .format = kFloat16, .phi = kFloat16},
      {.tokens = 2, .streams = 4, .width = 0},
  };
  std::vector<Case> cases;
  for (const Shape& shape : shapes) {
    cases.push_back({"mhc_pre " + shape.name(), [=] { return check_pre(shape, device); }});
    if (shape.width == 0) continue;
    cases.push_back({"mhc_post " + shape.name(), [=] { return check_post(shape, device); }});
  }
  // Enough tokens for the projection's largest blocks.
  const Shape many = {.tokens = 2050, .streams = 2, .width = 8};
  cases.push_back({"mhc_pre " + many.name(), [=] { return check_pre(many, device); }});
  return cases;
}

}  // namespace torch_ck::gpu::selftest
