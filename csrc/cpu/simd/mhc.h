// The vector kernels of mHC, which multiply and add in float32.
#pragma once

#include "cpu/simd/decode.h"
#include "cpu/simd/vector.h"

namespace torch_ck::cpu {

template <typename Simd>
struct StripKernels {
  using Floats = typename Simd::Floats;
  using enum Format;

  static constexpr int kLanes = Simd::kLanes;
  // With 16 registers, this many tokens leave room for the sums and one vector of phi.
  static constexpr int kTokens = 3;
  // Independent sums, which hide the latency of a multiply-add.
  static constexpr int kChains = 4;

  template <Format kFormat>
  CK_INLINE static Floats vector_at(const uint8_t* row, int64_t column) {
    return load_floats<Simd, kFormat>(row + bytes_of(kFormat, column));
  }

  template <Format kFormat>
  CK_INLINE static float element_at(const uint8_t* row, int column) {
    return decode(kFormat, load_code(row, kFormat, column));
  }

  CK_INLINE static float sum_lanes(Floats vector) {
    using Quad = float __attribute__((vector_size(16)));
    const auto quads = as<std::array<Quad, kLanes / 4>>(vector);
    Quad sum = quads[0];
    CK_UNROLL for (int i = 1; i < kLanes / 4; ++i) sum += quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
  }

  template <Format kFormat, int kCount>
  static void project_tile(const uint8_t* const* tokens, int width, const float* phi,
                           double* totals) {
    std::array<Floats, size_t{kCount} * kProjectedRows> sums{};
    int64_t column = 0;
    for (; column + kLanes <= width; column += kLanes) {
      std::array<Floats, kCount> x;
      CK_UNROLL for (int t = 0; t < kCount; ++t) x[t] = vector_at<kFormat>(tokens[t], column);
      CK_UNROLL for (int r = 0; r < kProjectedRows; ++r) {
        const auto row = load<Floats>(phi + r * width + column);
        CK_UNROLL for (int t = 0; t < kCount; ++t) {
          sums[t * kProjectedRows + r] = Simd::fma(x[t], row, sums[t * kProjectedRows + r]);
        }
      }
    }
    CK_UNROLL for (int i = 0; i < kCount * kProjectedRows; ++i) totals[i] += sum_lanes(sums[i]);
    for (; column < width; ++column) {
      CK_NO_UNROLL for (int i = 0; i < kCount * kProjectedRows; ++i) {
        totals[i] += element_at<kFormat>(tokens[i / kProjectedRows], column) *
                     phi[i % kProjectedRows * width + column];
      }
    }
  }

  static void project(const Strip& tokens, const float* phi, double* sums) {
    with_format<kBFloat16, kFloat16>(tokens.format, [&](auto tag) {
      int t = 0;
      for (; t + kTokens <= tokens.count; t += kTokens) {
        project_tile<tag.value, kTokens>(tokens.rows + t, tokens.width, phi,
                                         sums + t * kProjectedRows);
      }
      for (; t < tokens.count; ++t) {
        project_tile<tag.value, 1>(tokens.rows + t, tokens.width, phi, sums + t * kProjectedRows);
      }
    });
  }

  template <Format kFormat>
  static float squares_of(const uint8_t* row, int width) {
    std::array<Floats, kChains> sums{};
    int column = 0;
    for (; column + kChains * kLanes <= width; column += kChains * kLanes) {
      CK_UNROLL for (int i = 0; i < kChains; ++i) {
        const Floats x = vector_at<kFormat>(row, column + i * kLanes);
        sums[i] = Simd::fma(x, x, sums[i]);
      }
    }
    CK_UNROLL for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
    float total = sum_lanes(sums[0]);
    for (; column < width; ++column) {
      const float x = element_at<kFormat>(row, column);
      total += x * x;
    }
    return total;
  }

  static float sum_of_squares(const Strip& strip) {
    float total = 0;
    with_format<kBFloat16, kFloat16>(strip.format, [&](auto tag) {
      for (int i = 0; i < strip.count; ++i) {
        total += squares_of<tag.value>(strip.rows[i], strip.width);
      }
    });
    return total;
  }

  template <Format kFormat>
  static void mix_as(const Strip strip, const float* weights, float* totals) {
    int column = 0;
    for (; column + kChains * kLanes <= strip.width; column += kChains * kLanes) {
      std::array<Floats, kChains> sums{};
      for (int row = 0; row < strip.count; ++row) {
        CK_UNROLL for (int i = 0; i < kChains; ++i) {
          sums[i] = Simd::fma(splat<Floats>(weights[row]),
                              vector_at<kFormat>(strip.rows[row], column + i * kLanes), sums[i]);
        }
      }
      CK_UNROLL for (int i = 0; i < kChains; ++i) store(totals + column + i * kLanes, sums[i]);
    }
    for (; column < strip.width; ++column) {
      totals[column] = 0;
      for (int row = 0; row < strip.count; ++row) {
        totals[column] += weights[row] * element_at<kFormat>(strip.rows[row], column);
      }
    }
  }

  static void mix(const Strip& strip, const float* weights, float* sums) {
    with_format<kBFloat16, kFloat16>(strip.format,
                                     [&](auto tag) { mix_as<tag.value>(strip, weights, sums); });
  }

  static constexpr MhcKernels kTable = {
      .project = project, .sum_of_squares = sum_of_squares, .mix = mix};
};

}  // namespace torch_ck::cpu
