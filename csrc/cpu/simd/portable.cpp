// 128-bit vectors with no intrinsics, which the compiler maps onto SSE2, NEON or scalars.
#include <bit>

#include "cpu/simd/float32.h"

namespace torch_ck::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Halves = int16_t __attribute__((vector_size(16)));
  using Bytes = uint8_t __attribute__((vector_size(16)));
  using ByteSums = Halves;  // what add_bytes() keeps; Ints where an instruction does so
  using Words = uint32_t __attribute__((vector_size(16)));

  static constexpr int kLanes = 4;
  static constexpr int kTileHeight = 2;  // a register tile is this many rows by kTileVectors
  static constexpr int kTileVectors = 4;
  static constexpr int kPanelWords = 256;
  static constexpr int kStreamRows = 1;

  CK_INLINE static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

  // From kLanes chunks: vector j holds the j-th 32 bits of each.
  CK_INLINE static std::array<Ints, 4> transpose_words(const uint8_t* rows) {
    std::array<Ints, 4> out;
    CK_UNROLL for (int64_t j = 0; j < 4; ++j) {
      const uint8_t* first = rows + 4 * j;
      out[j] = Ints{load<int32_t>(first), load<int32_t>(first + 16), load<int32_t>(first + 32),
                    load<int32_t>(first + 48)};
    }
    return out;
  }

  // The low 16 bits of each lane go to the vector's low half, and the others to its high half.
  CK_INLINE static Halves split_halves(Ints words) {
    const auto h = as<Halves>(words);
    return Halves{h[0], h[2], h[4], h[6], h[1], h[3], h[5], h[7]};
  }

  // split_halves() of each of transpose_words().
  CK_INLINE static std::array<Halves, 4> transpose_halves(const uint8_t* rows) {
    const std::array<Ints, 4> r = transpose_words(rows);
    return {split_halves(r[0]), split_halves(r[1]), split_halves(r[2]), split_halves(r[3])};
  }

  // Where it pays, keeps the compiler from loading a value again or computing it in another order.
  template <typename Vector>
  CK_INLINE static Vector pinned(Vector value) {
    return value;
  }

  // Four words, in each 128 bits.
  CK_INLINE static Ints repeat(const void* words) { return load<Ints>(words); }

  // Each lane in turn, four times over.
  CK_INLINE static std::array<Floats, 4> spread(Floats v) {
    return {splat<Floats>(v[0]), splat<Floats>(v[1]), splat<Floats>(v[2]), splat<Floats>(v[3])};
  }

  // Adds the products of small unsigned codes with signed digits, each within its own 32 bits.
  CK_INLINE static ByteSums add_bytes(ByteSums sums, Bytes codes, Bytes digits) {
    const auto left = as<Halves>(codes);
    const auto right = as<Halves>(digits);
    return sums + (left & 0xFF) * byte_times(1, right, 0) + (left >> 8) * (right >> 8);
  }

  // The total may wrap around.
  CK_INLINE static Ints add_shifted(Ints total, ByteSums sums, int shift) {
    const Ints sum = ((as<Ints>(sums) << 16) >> 16) + (as<Ints>(sums) >> 16);
    return as<Ints>(as<Words>(total) + (as<Words>(sum) << shift));
  }

  // The signed byte 0 or 1 of each lane, times a power of two up to 128.
  CK_INLINE static Halves byte_times(int factor, Halves pairs, int byte) {
    return ((byte == 0 ? pairs << 8 : pairs) >> 8) * static_cast<int16_t>(factor);
  }

  // The float16 in the top of each lane.
  CK_INLINE static Floats from_top_float16(Ints code) {
    const Ints body = (code >> 16) & 0x7FFF;
    const Ints normal = ((body << 13) + ((127 - 15) << 23)) | ((body >= 0x7C00) & 0x7F800000);
    const auto subnormal = as<Ints>(__builtin_convertvector(body, Floats) * 0x1p-24F);
    return as<Floats>((body < 0x400 ? subnormal : normal) | (code & INT32_MIN));
  }

  // The low half, and the high half.
  CK_INLINE static std::array<Floats, 2> from_float16(Halves h) {
    return {from_top_float16(as<Ints>(Halves{h[0], h[0], h[1], h[1], h[2], h[2], h[3], h[3]})),
            from_top_float16(as<Ints>(Halves{h[4], h[4], h[5], h[5], h[6], h[6], h[7], h[7]}))};
  }

  // Loads and stores move kLanes elements.
  CK_INLINE static Ints load_int8(const uint8_t* source) {
    const auto bytes = load<std::array<int8_t, kLanes>>(source);
    return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
  }

  CK_INLINE static Halves load_int8_into_low_half(const uint8_t* source) {
    const auto bytes = load<std::array<int8_t, kLanes>>(source);
    return Halves{bytes[0], bytes[1], bytes[2], bytes[3]};
  }

  CK_INLINE static Ints load_uint16(const uint8_t* source) {
    const auto codes = load<std::array<uint16_t, kLanes>>(source);
    return Ints{codes[0], codes[1], codes[2], codes[3]};
  }

  CK_INLINE static Floats load_float16(const uint8_t* source) {
    return from_top_float16(load_uint16(source) << 16);
  }

  CK_INLINE static void store_uint4(uint8_t* target, Ints codes) {
    store(target, static_cast<uint16_t>(codes[0] | codes[1] << 4 | codes[2] << 8 | codes[3] << 12));
  }

  CK_INLINE static void store_uint8(uint8_t* target, Ints codes) {
    store(target, codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24);
  }

  CK_INLINE static void store_uint16(uint8_t* target, Ints codes) {
    CK_UNROLL for (int64_t i = 0; i < kLanes; ++i) {
      store(target + 2 * i, static_cast<uint16_t>(codes[i]));
    }
  }

  CK_INLINE static void store_float16(uint8_t* target, Floats values) {
    for (int64_t i = 0; i < kLanes; ++i) {
      store(target + 2 * i, static_cast<uint16_t>(encode_float16(values[i])));
    }
  }

  CK_INLINE static int32_t largest_lane(Ints values) {
    return std::max({values[0], values[1], values[2], values[3]});
  }
};

constexpr InstructionSet kPortable = instruction_set_of<Portable>("portable");

}  // namespace

const InstructionSet& portable_kernels() { return kPortable; }

}  // namespace torch_ck::cpu
