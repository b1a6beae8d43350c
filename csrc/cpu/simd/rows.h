// The kernels that run along one row: conversions, and the two passes of quantize.
#pragma once

#include "cpu/simd/decode.h"
#include "cpu/simd/vector.h"

namespace torch_ck::cpu {

template <typename Simd>
struct RowKernels {
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  using enum Format;

  static constexpr int kLanes = Simd::kLanes;
  static constexpr auto kInfinity = static_cast<int32_t>(detail::kInfinityBits);

  CK_INLINE static Ints magnitudes(Floats values) { return as<Ints>(values) & INT32_MAX; }

  static void widen_nibbles(const uint8_t* codes, Format format, int count, float* values) {
    std::array<float, 16> table;
    for (int code = 0; code < 16; ++code) table[code] = decode(format, code);
    for (int i = 0; i < count; i += 2) {
      values[i] = table[codes[i / 2] & 15];
      values[i + 1] = table[codes[i / 2] >> 4];
    }
  }

  static void widen(const uint8_t* codes, Format format, int count, float* values) {
    if (bits_of(format) == 4) return widen_nibbles(codes, format, count, values);
    const int whole = count / kLanes * kLanes;
    with_format<kFloat32, kBFloat16, kFloat16, kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz, kInt8, kE8M0,
                kUInt8>(format, [=](auto tag) {
      for (int64_t i = 0; i < whole; i += kLanes) {
        store(values + i, load_floats<Simd, tag.value>(codes + i * (bits_of(tag.value) / 8)));
      }
    });
    for (int i = whole; i < count; ++i) values[i] = decode(format, load_code(codes, format, i));
  }

  static void pack(const Activations& row, Word* words) {
    auto* values = reinterpret_cast<float*>(words);
    widen(row.data, row.format, row.depth, values);
    std::fill(values + row.depth, values + round_up(row.depth, kPackedMultiple), 0.0F);
  }

  static void finish(float* sums, const float* scales, const float* bias, int count) {
    for (int i = 0; i < count; ++i) sums[i] = torch_ck::finish(sums[i], {scales[i], bias[i]});
  }

  static void narrow(const float* sums, int count, Format format, uint8_t* out) {
    const int whole = count / kLanes * kLanes;
    for (int64_t i = 0; i < whole; i += kLanes) {
      const Floats values = load<Floats>(sums + i);
      if (format == kFloat32) {
        store(out + 4 * i, values);
      } else if (format == kFloat16) {
        Simd::store_float16(out + 2 * i, values);
      } else {
        // A NaN is replaced before the rounding, which could carry out of it.
        const Ints nan = splat<Ints>(static_cast<int32_t>(detail::kNanBits));
        const Ints bits = magnitudes(values) > kInfinity ? nan : as<Ints>(values);
        Simd::store_uint16(out + 2 * i, ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) & 0xFFFF);
      }
    }
    const Output row{.data = out, .format = format};
    for (int i = whole; i < count; ++i) row.store(0, i, sums[i]);
  }

  static bool any_outside(const uint8_t* row, Format format, int count, uint32_t low,
                          uint32_t high) {
    constexpr int kBatch = 512;
    uint32_t least = UINT32_MAX;
    uint32_t most = 0;
    std::array<float, kBatch> values;
    for (int64_t first = 0; first < count; first += kBatch) {
      const auto batch = static_cast<int>(std::min<int64_t>(count - first, kBatch));
      widen(row + bytes_of(format, first), format, batch, values.data());
      for (int i = 0; i < batch; ++i) {
        const uint32_t magnitude = as<uint32_t>(values[i]) & INT32_MAX;
        least = std::min(least, magnitude - 1);  // which takes zero to the top of the range
        most = std::max(most, magnitude);
      }
    }
    return least < low - 1 || most > high;
  }

  static void measure(const Segment& segment, uint32_t* largest) {
    with_format<kFloat32, kBFloat16, kFloat16>(segment.format, [=](auto tag) {
      uint32_t* entry = largest;
      for (int64_t i = 0; i < segment.count; ++entry) {
        const int64_t end = std::min<int64_t>(i + segment.group, segment.count);
        Ints most = splat<Ints>(static_cast<int32_t>(*entry));
        for (; i < end; i += kLanes) {
          const uint8_t* x = segment.x + i * (bits_of(tag.value) / 8);
          const Ints bits = magnitudes(load_floats<Simd, tag.value>(x));
          most = bits > most ? bits : most;
        }
        *entry = Simd::largest_lane(most);
      }
    });
  }

  // detail::encode_magnitude() in each lane.
  CK_INLINE static Ints encode_magnitudes(Ints bits, int mantissa_bits, int bias) {
    const int dropped = 23 - mantissa_bits;
    const Ints anchor = splat<Ints>((128 - bias + dropped) << 23);
    const Ints subnormal = as<Ints>(as<Floats>(bits) + as<Floats>(anchor)) - anchor;
    const int32_t rebias = (1 << (dropped - 1)) - 1 - ((127 - bias) << 23);
    const Ints normal = (bits + rebias + ((bits >> dropped) & 1)) >> dropped;
    return bits < (128 - bias) << 23 ? subnormal : normal;
  }

  // quantize_element() in each lane.
  template <Format kFormat>
  CK_INLINE static Ints quantize_lanes(Floats x, float scale) {
    // x - x is NaN for an infinity, and otherwise a zero whose subtraction keeps the sign.
    const Floats value = (x - (x - x)) / scale;  // NOLINT(misc-redundant-expression)
    const Ints magnitude = magnitudes(value);
    const Ints nan = magnitude > kInfinity;
    if constexpr (kFormat == kInt8 || kFormat == kInt4) {
      const auto high = splat<Floats>(largest_value(kFormat));
      const Floats low = -high - 1.0F;
      const Floats raised = value > low ? value : low;
      const Ints nearest = as<Ints>((raised < high ? raised : high) + 0x1.8p23F) - 0x4B400000;
      const Ints number = nan ? Ints{} : nearest;
      return kFormat == kInt8 ? number & 0xFF : number + kInt4DefaultZero;
    } else {
      constexpr bool kFnuz = kFormat == kE4M3Fnuz || kFormat == kE5M2Fnuz;
      constexpr int kMantissa = kFormat == kFp4                            ? 1
                                : kFormat == kE4M3 || kFormat == kE4M3Fnuz ? 3
                                                                           : 2;
      constexpr int kBias = (1 << (bits_of(kFormat) - 2 - kMantissa)) - (kFnuz ? 0 : 1);
      constexpr int kNan = kFnuz ? 0x80 : kFormat == kFp4 ? 0 : 0x7F;
      const Ints limit = as<Ints>(splat<Floats>(largest_value(kFormat)));
      const Ints body = encode_magnitudes(magnitude < limit ? magnitude : limit, kMantissa, kBias);
      Ints code = body | ((as<Ints>(value) >> 31) & (1 << (bits_of(kFormat) - 1)));
      if constexpr (kFnuz) code = body == 0 ? body : code;
      return nan ? splat<Ints>(kNan) : code;
    }
  }

  template <Format kSource, Format kTarget>
  static void encode_as(const Segment segment, const float* scales, uint8_t* q) {
    for (int64_t i = 0; i < segment.count; ++scales) {
      const int64_t end = std::min<int64_t>(i + segment.group, segment.count);
      for (const float scale = *scales; i < end; i += kLanes) {
        const Floats x = load_floats<Simd, kSource>(segment.x + i * (bits_of(kSource) / 8));
        const Ints codes = quantize_lanes<kTarget>(x, scale);
        if constexpr (bits_of(kTarget) == 8) {
          Simd::store_uint8(q + i, codes);
        } else {
          Simd::store_uint4(q + i / 2, codes);
        }
      }
    }
  }

  static void encode(const Segment& segment, const float* scales, Format format, uint8_t* q) {
    with_format<kFloat32, kBFloat16, kFloat16>(segment.format, [&](auto source) {
      with_format<kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz, kInt8, kInt4, kFp4>(format, [&](auto target) {
        encode_as<decltype(source)::value, target.value>(segment, scales, q);
      });
    });
  }
};

}  // namespace torch_ck::cpu
