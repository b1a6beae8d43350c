// The kernels that need only a float32 multiply-add, which is all that most instruction sets have.
#pragma once

#include "cpu/simd/decode.h"
#include "cpu/simd/mhc.h"
#include "cpu/simd/microkernels.h"
#include "cpu/simd/one_row_nibbles.h"
#include "cpu/simd/rows.h"

namespace torch_ck::cpu {

template <typename Vectors>
struct FloatDot {
  using Simd = Vectors;
  using Sums = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  using enum Format;

  static constexpr int kPerWord = 1;
  static constexpr int kRows = Simd::kTileHeight;
  static constexpr int kVectors = Simd::kTileVectors;

  CK_INLINE static Sums start(const Word* /*a*/, int /*depth*/) { return Sums{}; }
  CK_INLINE static Sums finish(Sums sums) { return sums; }

  CK_INLINE static Sums add(Sums sums, Ints a, Ints b) {
    return Simd::fma(as<Sums>(a), as<Sums>(b), sums);
  }

  static constexpr auto pack = RowKernels<Simd>::pack;

  template <typename Body>
  CK_INLINE static void with_byte_decoder(Format format, Body body) {
    with_format<kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz, kInt8>(
        format, [&](auto tag) { body(FloatDecoder<Simd, tag.value>{}); });
  }

  template <typename Body>
  CK_INLINE static void with_decoder(const Tiles& tiles, Body body) {
    with_format<kFloat32, kBFloat16, kFloat16, kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz, kInt8, kInt4,
                kFp4, kE8M0, kUInt8>(tiles.format,
                                     [&](auto tag) { body(FloatDecoder<Simd, tag.value>{}); });
  }
};

template <typename Simd>
constexpr InstructionSet instruction_set_of(const char* name, const GemmKernels* bfloat16 = nullptr,
                                            const GemmKernels* int8 = nullptr) {
  using Rows = RowKernels<Simd>;
  return {.name = name,
          .float32 = &Microkernels<FloatDot<Simd>>::kTable,
          .bfloat16 = bfloat16,
          .int8 = int8,
          .nibbles = &NibbleKernels<Simd>::kTable,
          .mhc = &StripKernels<Simd>::kTable,
          .widen = Rows::widen,
          .finish = Rows::finish,
          .narrow = Rows::narrow,
          .any_outside = Rows::any_outside,
          .measure = Rows::measure,
          .encode = Rows::encode};
}

}  // namespace torch_ck::cpu
