// 512-bit vectors. portable.cpp documents what a `Simd` provides.
#pragma once

#include "cpu/simd/vector.h"

namespace torch_ck::cpu::avx512 {

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Halves = int16_t __attribute__((vector_size(64)));
using Bytes = uint8_t __attribute__((vector_size(64)));
// __m512i and its parts, without the attribute that templates would drop.
using Bits = long long __attribute__((vector_size(64)));
using HalfBits = long long __attribute__((vector_size(32)));
using QuarterBits = long long __attribute__((vector_size(16)));

CK_INLINE Ints vpermt2d(Ints low, Ints index, Ints high) {
  return as<Ints>(_mm512_permutex2var_epi32(as<Bits>(low), as<Bits>(index), as<Bits>(high)));
}

CK_INLINE Halves vpermw(Halves index, Halves table) {
  return as<Halves>(_mm512_permutexvar_epi16(as<Bits>(index), as<Bits>(table)));
}

// Reorders the 16-bit lanes of each 128 bits.
CK_INLINE Bits vpshufb(Bits bits, const std::array<int16_t, 8>& order) {
  std::array<int16_t, 8> bytes{};
  CK_UNROLL for (int i = 0; i < 8; ++i) bytes[i] = static_cast<int16_t>(order[i] * 0x202 + 0x100);
  return _mm512_shuffle_epi8(bits, _mm512_broadcast_i32x4(as<QuarterBits>(bytes)));
}

// Up to 64 bytes, and zeros after them.
CK_INLINE Bits load_bytes(const void* source, int64_t count) {
  return _mm512_maskz_loadu_epi8(count >= 64 ? ~0ULL : (1ULL << count) - 1, source);
}

struct Avx512 {
  using Floats = avx512::Floats;
  using Ints = avx512::Ints;
  using Halves = avx512::Halves;
  using Bytes = avx512::Bytes;
  using ByteSums = uint32_t __attribute__((vector_size(64)));

  static constexpr int kLanes = 16;
  static constexpr int kTileHeight = 6;
  static constexpr int kTileVectors = 4;
  static constexpr int kPanelWords = 128;
  static constexpr int kStreamRows = 4;

  CK_INLINE static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  CK_INLINE static std::array<Ints, 4> transpose_words(const uint8_t* rows) {
    const Ints pick = {0, 4, 8, 12, 16, 20, 24, 28, 1, 5, 9, 13, 17, 21, 25, 29};
    const Ints join = {0, 1, 2, 3, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23};
    std::array<Ints, 4> r;
    CK_UNROLL for (int i = 0; i < 4; ++i) r[i] = load<Ints>(rows + i * sizeof(Ints));
    const Ints top01 = vpermt2d(r[0], pick, r[1]);
    const Ints top23 = vpermt2d(r[0], pick + 2, r[1]);
    const Ints bottom01 = vpermt2d(r[2], pick, r[3]);
    const Ints bottom23 = vpermt2d(r[2], pick + 2, r[3]);
    return {vpermt2d(top01, join, bottom01), vpermt2d(top01, join + 8, bottom01),
            vpermt2d(top23, join, bottom23), vpermt2d(top23, join + 8, bottom23)};
  }

  CK_INLINE static Halves split_halves(Ints words) {
    const Halves evens_first = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return vpermw(evens_first, as<Halves>(words));
  }

  CK_INLINE static std::array<Halves, 4> transpose_halves(const uint8_t* rows) {
    const std::array<Ints, 4> r = transpose_words(rows);
    return {split_halves(r[0]), split_halves(r[1]), split_halves(r[2]), split_halves(r[3])};
  }

  template <typename Vector>
  CK_INLINE static Vector pinned(Vector value) {
    asm("" : "+v"(value));
    return value;
  }

  CK_INLINE static Ints repeat(const void* words) {
    return as<Ints>(_mm512_broadcast_i32x4(load<QuarterBits>(words)));
  }

  CK_INLINE static std::array<Floats, 4> spread(Floats values) {
    const Ints pick = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
    std::array<Floats, 4> out;
    CK_UNROLL for (int i = 0; i < 4; ++i) {
      out[i] = _mm512_permutexvar_ps(as<Bits>(pick + 4 * i), values);
    }
    return out;
  }

  CK_INLINE static Bytes look_up(const std::array<uint8_t, 16>& table, Bytes indices) {
    return as<Bytes>(_mm512_shuffle_epi8(as<Bits>(repeat(&table)), as<Bits>(indices)));
  }

  CK_INLINE static ByteSums add_bytes(ByteSums sums, Bytes codes, Bytes digits) {
    return as<ByteSums>(_mm512_dpbusd_epi32(as<Bits>(sums), as<Bits>(codes), as<Bits>(digits)));
  }

  CK_INLINE static Ints add_shifted(Ints total, ByteSums sums, int shift) {
    return as<Ints>(as<ByteSums>(total) + (sums << shift));
  }

  CK_INLINE static Halves byte_times(int factor, Halves pairs, int byte) {
    const auto factors = splat<Halves>(static_cast<int16_t>(factor << (8 * byte)));
    return as<Halves>(_mm512_maddubs_epi16(as<Bits>(factors), as<Bits>(pairs)));
  }

  CK_INLINE static std::array<Floats, 2> from_float16(Halves halves) {
    return {_mm512_cvtph_ps(_mm512_castsi512_si256(as<Bits>(halves))),
            _mm512_cvtph_ps(_mm512_extracti64x4_epi64(as<Bits>(halves), 1))};
  }

  CK_INLINE static Ints load_int8(const uint8_t* source) {
    return as<Ints>(_mm512_cvtepi8_epi32(load<QuarterBits>(source)));
  }

  CK_INLINE static Halves load_int8_into_low_half(const uint8_t* source) {
    return as<Halves>(_mm512_zextsi256_si512(_mm256_cvtepi8_epi16(load<QuarterBits>(source))));
  }

  CK_INLINE static Ints load_uint16(const uint8_t* source) {
    return as<Ints>(_mm512_cvtepu16_epi32(load<HalfBits>(source)));
  }

  CK_INLINE static Floats load_float16(const uint8_t* source) {
    return _mm512_cvtph_ps(load<HalfBits>(source));
  }

  CK_INLINE static void store_uint4(uint8_t* target, Ints codes) {
    const auto pairs = as<Bits>(codes);
    store(target, _mm512_cvtepi64_epi8(pairs | pairs >> 28)[0]);
  }

  CK_INLINE static void store_uint8(uint8_t* target, Ints codes) {
    store(target, _mm512_cvtepi32_epi8(as<Bits>(codes)));
  }

  CK_INLINE static void store_uint16(uint8_t* target, Ints codes) {
    store(target, _mm512_cvtepi32_epi16(as<Bits>(codes)));
  }

  CK_INLINE static void store_float16(uint8_t* target, Floats values) {
    store(target, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  CK_INLINE static int32_t largest_lane(Ints values) {
    return _mm512_reduce_max_epi32(as<Bits>(values));
  }
};

}  // namespace torch_ck::cpu::avx512
