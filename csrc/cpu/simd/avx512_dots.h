// The dot products of bfloat16 pairs and int8 quads, and the decoders that feed them.
#pragma once

#include "cpu/simd/avx512_vectors.h"

namespace torch_ck::cpu::avx512 {

// The bfloat16 value of every code, which is exact for all formats of 8 bits or fewer.
struct alignas(kCacheLine) Lookup {
  std::array<uint8_t, 128> low{};  // the two bytes for each magnitude of an 8-bit format
  std::array<uint8_t, 128> high{};
  std::array<uint16_t, 32> nibbles{};      // twice over, since vpermw reads five bits
  std::array<uint16_t, 32> differences{};  // of a nibble and a zero point, from the least up
  uint16_t sign_alone = 0;                 // code 0x80

  static const Lookup& of(Format format) {
    static const auto all = [] {
      std::array<Lookup, static_cast<int>(Format::kFp4) + 1> tables;
      for (size_t i = 0; i < tables.size(); ++i) tables[i].fill(static_cast<Format>(i));
      return tables;
    }();
    return all[static_cast<int>(format)];
  }

  void fill(Format format) {
    const auto value = [&](int code) { return encode_bfloat16(decode(format, code)); };
    for (int code = 0; code < 128 && bits_of(format) == 8; ++code) {
      low[code] = value(code) & 0xFF;
      high[code] = value(code) >> 8;
      sign_alone = value(0x80);
    }
    for (int code = 0; code < 32 && bits_of(format) == 4; ++code) {
      nibbles[code] = value(code % 16);
      differences[code] = encode_bfloat16(static_cast<float>(code - kLargestZeroOfPairs));
    }
  }
};

template <int kWordsOfQuarter>
struct WordDecoder {
  static constexpr int kWords = kWordsOfQuarter;
  static constexpr float kGain = 1.0F;
  static constexpr bool kTakesHalves = false;

  CK_INLINE static auto quarters(const uint8_t* rows) { return Avx512::transpose_words(rows); }
};

// Two lookups of the magnitude give a bfloat16's two bytes. kSignAlone: 0x80 is not minus zero.
template <bool kSignAlone, bool kTwosComplement = false>
struct BytePairs : WordDecoder<2> {
  std::array<Bits, 2> low;
  std::array<Bits, 2> high;
  Bits alone_low;
  Bits alone_high;

  CK_INLINE explicit BytePairs(const Lookup& lookup)
      : low{load<Bits>(lookup.low.data()), load<Bits>(&lookup.low[64])},
        high{load<Bits>(lookup.high.data()), load<Bits>(&lookup.high[64])},
        alone_low(_mm512_set1_epi8(static_cast<char>(lookup.sign_alone))),
        alone_high(_mm512_set1_epi8(static_cast<char>(lookup.sign_alone >> 8))) {}

  // The low 8 bytes of each 128 bits, and the high 8.
  [[nodiscard]] CK_INLINE std::array<Bits, 2> in_order(Ints raw) const {
    const auto codes = as<Bits>(raw);
    const Bits sign = _mm512_set1_epi8(INT8_MIN);
    const Bits index = kTwosComplement ? _mm512_abs_epi8(codes) : codes;
    Bits lows = _mm512_permutex2var_epi8(low[0], index, low[1]);
    Bits highs = _mm512_permutex2var_epi8(high[0], index, high[1]) | (codes & sign);
    if constexpr (kSignAlone) {
      const __mmask64 alone = _mm512_cmpeq_epi8_mask(codes, sign);
      highs = _mm512_mask_mov_epi8(highs, alone, alone_high);
      // The low byte of -128 is zero already.
      if constexpr (!kTwosComplement) lows = _mm512_mask_mov_epi8(lows, alone, alone_low);
    }
    return {_mm512_unpacklo_epi8(lows, highs), _mm512_unpackhi_epi8(lows, highs)};
  }

  [[nodiscard]] CK_INLINE std::array<Bits, 2> words(Ints raw) const {
    return in_order(as<Ints>(vpshufb(as<Bits>(raw), {0, 2, 4, 6, 1, 3, 5, 7})));
  }
};

// Word i pairs nibbles i and i + 4.
struct NibblePairs : WordDecoder<4> {
  Halves table;

  CK_INLINE explicit NibblePairs(const Lookup& lookup) : table(as<Halves>(lookup.nibbles)) {}

  [[nodiscard]] CK_INLINE std::array<Halves, 4> words(Ints raw) const {
    std::array<Halves, 4> out;
    CK_UNROLL for (int i = 0; i < 4; ++i) out[i] = vpermw(as<Halves>(raw >> (4 * i)), table);
    return out;
  }
};

// The zero point moves the index, so that equal codes give an exact zero.
struct ShiftedNibblePairs : WordDecoder<4> {
  Halves table;
  Halves shift{};

  CK_INLINE explicit ShiftedNibblePairs(const Lookup& lookup)
      : table(as<Halves>(lookup.differences)) {}

  CK_INLINE void set_zeros(Floats zeros) {
    const Ints steps = kLargestZeroOfPairs - __builtin_convertvector(zeros, Ints);
    shift = as<Halves>(steps | steps << 16);
  }

  [[nodiscard]] CK_INLINE std::array<Halves, 4> words(Ints raw) const {
    std::array<Halves, 4> out;
    CK_UNROLL for (int i = 0; i < 2; ++i) {
      // No byte's sum passes 30, so two nibbles of each 16 bits move in one addition.
      const Halves index = as<Halves>((raw >> (4 * i)) & 0x0F0F0F0F) + (shift | shift << 8);
      out[i] = vpermw(index, table);
      out[i + 2] = vpermw(index >> 8, table);
    }
    return out;
  }
};

struct Bfloat16Dot {
  using Simd = Avx512;
  using Sums = Floats;

  static constexpr int kPerWord = 2;
  static constexpr int kRows = Simd::kTileHeight;
  static constexpr int kVectors = Simd::kTileVectors;

  CK_INLINE static Sums start(const Word* /*a*/, int /*depth*/) { return Sums{}; }
  CK_INLINE static Floats finish(Sums sums) { return sums; }

  CK_INLINE static Sums add(Sums sums, Ints a, Ints b) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(b), reinterpret_cast<__m512bh>(a));
  }

  template <typename Body>
  CK_INLINE static void with_byte_decoder(Format format, Body body) {
    const Lookup& lookup = Lookup::of(format);
    if (format == Format::kInt8) {
      body(BytePairs<true, true>(lookup));
    } else if (format == Format::kE4M3 || format == Format::kE5M2) {
      body(BytePairs<false>(lookup));
    } else {
      body(BytePairs<true>(lookup));
    }
  }

  template <typename Body>
  CK_INLINE static void with_decoder(const Tiles& tiles, Body body) {
    if (bits_of(tiles.format) == 8) {
      with_byte_decoder(tiles.format, body);
    } else if (tiles.zeros.values == nullptr) {
      body(NibblePairs(Lookup::of(tiles.format)));
    } else {
      body(ShiftedNibblePairs(Lookup::of(tiles.format)));
    }
  }

  static void pack(const Activations& activations, Word* words) {
    const uint8_t* row = activations.data;
    const Format format = activations.format;
    const int depth = activations.depth;
    const bool interleave = bits_of(activations.weights) == 4;
    const auto put = [&](int64_t k, Bits values) {
      store(words + k / 2, interleave ? vpshufb(values, {0, 4, 1, 5, 2, 6, 3, 7}) : values);
    };
    if (format == Format::kBFloat16) {
      for (int64_t k = 0; k < depth; k += 32) put(k, load_bytes(row + 2 * k, 2 * (depth - k)));
    } else if (bits_of(format) == 8) {
      with_byte_decoder(format, [&](const auto& decoder) {
        const Bits order = {0, 4, 1, 5, 2, 6, 3, 7};
        for (int64_t k = 0; k < depth; k += 64) {
          const Bits codes = _mm512_permutexvar_epi64(order, load_bytes(row + k, depth - k));
          const std::array<Bits, 2> values = decoder.in_order(as<Ints>(codes));
          put(k, values[0]);
          put(k + 32, values[1]);
        }
      });
    } else {
      const auto table = as<Halves>(Lookup::of(format).nibbles);
      const Ints position = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      for (int k = 0; k < depth; k += 32) {
        const int bytes = std::min(depth - k, 32) / 2;
        const auto pairs =
            as<Ints>(_mm512_cvtepu8_epi32(_mm512_castsi512_si128(load_bytes(row + k / 2, bytes))));
        const Halves values = vpermw(as<Halves>(pairs | pairs << 12), table);
        put(k, as<Bits>(as<Ints>(values) & (position < bytes)));
      }
    }
  }
};

// vpdpbusd wants one side unsigned. The weights gain 128, and the sums start that much lower.
struct Int8Dot {
  using Simd = Avx512;
  using Sums = Ints;

  static constexpr int kPerWord = 4;
  static constexpr int kRows = Simd::kTileHeight;
  static constexpr int kVectors = Simd::kTileVectors;
  static constexpr auto kOffsets = static_cast<int32_t>(0x80808080U);

  struct Decoder : WordDecoder<1> {
    CK_INLINE static std::array<Ints, 1> words(Ints raw) { return {raw ^ kOffsets}; }
  };

  CK_INLINE static Sums add(Sums sums, Ints a, Ints b) {
    return as<Ints>(_mm512_dpbusd_epi32(as<Bits>(sums), as<Bits>(b), as<Bits>(a)));
  }

  CK_INLINE static Sums start(const Word* a, int depth) {
    Sums excess{};
    for (int k = 0; k < depth; k += 64) {
      excess =
          add(excess, as<Ints>(load_bytes(a + k / kPerWord, depth - k)), splat<Ints>(kOffsets));
    }
    return splat<Ints>(-_mm512_reduce_add_epi32(as<Bits>(excess)));
  }

  CK_INLINE static Floats finish(Sums sums) { return __builtin_convertvector(sums, Floats); }

  template <typename Body>
  CK_INLINE static void with_byte_decoder(Format /*format*/, Body body) {
    body(Decoder{});
  }

  template <typename Body>
  CK_INLINE static void with_decoder(const Tiles& /*tiles*/, Body body) {
    body(Decoder{});
  }

  static void pack(const Activations& row, Word* words) {
    for (int k = 0; k < row.depth; k += 64) {
      store(words + k / kPerWord, load_bytes(row.data + k, row.depth - k));
    }
  }
};

}  // namespace torch_ck::cpu::avx512
