// AVX2 with FMA and F16C.
#ifdef __x86_64__
#include "cpu/simd/target.h"

CK_BEGIN_TARGET("avx2,fma,f16c")

#include "cpu/simd/float32.h"

namespace torch_ck::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Halves = int16_t __attribute__((vector_size(32)));
  using Bytes = uint8_t __attribute__((vector_size(32)));
  using ByteSums = uint16_t __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
  // __m256i and __m128i without the attribute that templates would drop.
  using Bits = long long __attribute__((vector_size(32)));
  using HalfBits = long long __attribute__((vector_size(16)));

  static constexpr int kLanes = 8;
  static constexpr int kTileHeight = 6;
  static constexpr int kTileVectors = 2;
  static constexpr int kPanelWords = 256;
  static constexpr int kStreamRows = 4;

  CK_INLINE static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  // Unpacking stays within 128 bits, so rows i and i + 4 share a vector.
  CK_INLINE static std::array<Bits, 4> load_rows(const uint8_t* rows) {
    std::array<Bits, 4> out;
    CK_UNROLL for (int64_t i = 0; i < 4; ++i) {
      out[i] = _mm256_set_m128i(load<HalfBits>(rows + (i + 4) * kChunkBytes),
                                load<HalfBits>(rows + i * kChunkBytes));
    }
    return out;
  }

  CK_INLINE static std::array<Ints, 4> transpose_words(const uint8_t* rows) {
    const auto r = load_rows(rows);
    const Bits low01 = _mm256_unpacklo_epi32(r[0], r[1]);
    const Bits low23 = _mm256_unpacklo_epi32(r[2], r[3]);
    const Bits high01 = _mm256_unpackhi_epi32(r[0], r[1]);
    const Bits high23 = _mm256_unpackhi_epi32(r[2], r[3]);
    return {as<Ints>(_mm256_unpacklo_epi64(low01, low23)),
            as<Ints>(_mm256_unpackhi_epi64(low01, low23)),
            as<Ints>(_mm256_unpacklo_epi64(high01, high23)),
            as<Ints>(_mm256_unpackhi_epi64(high01, high23))};
  }

  CK_INLINE static Halves swap_middle_quarters(Bits bits) {
    return as<Halves>(_mm256_permute4x64_epi64(bits, _MM_SHUFFLE(3, 1, 2, 0)));
  }

  CK_INLINE static std::array<Halves, 4> transpose_halves(const uint8_t* rows) {
    const auto r = load_rows(rows);
    const Bits low01 = _mm256_unpacklo_epi16(r[0], r[1]);
    const Bits low23 = _mm256_unpacklo_epi16(r[2], r[3]);
    const Bits high01 = _mm256_unpackhi_epi16(r[0], r[1]);
    const Bits high23 = _mm256_unpackhi_epi16(r[2], r[3]);
    return {swap_middle_quarters(_mm256_unpacklo_epi32(low01, low23)),
            swap_middle_quarters(_mm256_unpackhi_epi32(low01, low23)),
            swap_middle_quarters(_mm256_unpacklo_epi32(high01, high23)),
            swap_middle_quarters(_mm256_unpackhi_epi32(high01, high23))};
  }

  CK_INLINE static Halves split_halves(Ints words) {
    const Bytes order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,
                         0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return swap_middle_quarters(_mm256_shuffle_epi8(as<Bits>(words), as<Bits>(order)));
  }

  template <typename Vector>
  CK_INLINE static Vector pinned(Vector value) {
    asm("" : "+v"(value));
    return value;
  }

  CK_INLINE static Ints repeat(const void* words) {
    return as<Ints>(_mm256_broadcastsi128_si256(load<HalfBits>(words)));
  }

  CK_INLINE static std::array<Floats, 4> spread(Floats values) {
    values = _mm256_permutevar8x32_ps(values, as<Bits>(Ints{0, 2, 4, 6, 1, 3, 5, 7}));
    return {_mm256_permute_ps(values, 0x00), _mm256_permute_ps(values, 0x55),
            _mm256_permute_ps(values, 0xAA), _mm256_permute_ps(values, 0xFF)};
  }

  CK_INLINE static Bytes look_up(const std::array<uint8_t, 16>& table, Bytes indices) {
    return as<Bytes>(_mm256_shuffle_epi8(as<Bits>(repeat(&table)), as<Bits>(indices)));
  }

  CK_INLINE static ByteSums add_bytes(ByteSums sums, Bytes codes, Bytes digits) {
    return sums + as<ByteSums>(_mm256_maddubs_epi16(as<Bits>(codes), as<Bits>(digits)));
  }

  // 2^15 fits 16 bits only as a negative number.
  CK_INLINE static Ints add_shifted(Ints total, ByteSums sums, int shift) {
    const auto factor = as<Bits>(splat<Halves>(static_cast<int16_t>(-(1 << shift))));
    return as<Ints>(as<Words>(total) - as<Words>(_mm256_madd_epi16(as<Bits>(sums), factor)));
  }

  CK_INLINE static Halves byte_times(int factor, Halves pairs, int byte) {
    const auto factors = splat<Halves>(static_cast<int16_t>(factor << (8 * byte)));
    return as<Halves>(_mm256_maddubs_epi16(as<Bits>(factors), as<Bits>(pairs)));
  }

  CK_INLINE static std::array<Floats, 2> from_float16(Halves halves) {
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(as<Bits>(halves))),
            _mm256_cvtph_ps(_mm256_extracti128_si256(as<Bits>(halves), 1))};
  }

  CK_INLINE static Ints load_int8(const uint8_t* source) {
    return as<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
  }

  CK_INLINE static Halves load_int8_into_low_half(const uint8_t* source) {
    return as<Halves>(_mm256_zextsi128_si256(_mm_cvtepi8_epi16(_mm_loadu_si64(source))));
  }

  CK_INLINE static Ints load_uint16(const uint8_t* source) {
    return as<Ints>(_mm256_cvtepu16_epi32(load<HalfBits>(source)));
  }

  CK_INLINE static Floats load_float16(const uint8_t* source) {
    return _mm256_cvtph_ps(load<HalfBits>(source));
  }

  CK_INLINE static HalfBits to_uint16(Ints codes) {
    return _mm_packus_epi32(_mm256_castsi256_si128(as<Bits>(codes)),
                            _mm256_extracti128_si256(as<Bits>(codes), 1));
  }

  CK_INLINE static HalfBits to_uint8(HalfBits codes) { return _mm_packus_epi16(codes, codes); }

  CK_INLINE static void store_uint4(uint8_t* target, Ints codes) {
    const HalfBits pairs = _mm_maddubs_epi16(to_uint8(to_uint16(codes)), _mm_set1_epi16(0x1001));
    store(target, _mm_cvtsi128_si32(to_uint8(pairs)));
  }

  CK_INLINE static void store_uint8(uint8_t* target, Ints codes) {
    store(target, to_uint8(to_uint16(codes))[0]);
  }

  CK_INLINE static void store_uint16(uint8_t* target, Ints codes) {
    store(target, to_uint16(codes));
  }

  CK_INLINE static void store_float16(uint8_t* target, Floats values) {
    store(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  CK_INLINE static int32_t largest_lane(Ints values) {
    HalfBits most = _mm_max_epi32(_mm256_castsi256_si128(as<Bits>(values)),
                                  _mm256_extracti128_si256(as<Bits>(values), 1));
    most = _mm_max_epi32(most, _mm_srli_si128(most, 8));
    return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_srli_si128(most, 4)));
  }
};

constexpr InstructionSet kAvx2 = instruction_set_of<Avx2>("avx2");

}  // namespace
}  // namespace torch_ck::cpu

CK_END_TARGET

const torch_ck::cpu::InstructionSet& torch_ck::cpu::avx2_kernels() { return kAvx2; }
#endif
