// AVX2's kernel for one row of activations and E4M3 weights.
//
// With one row, nearly all the work is decoding, so this kernel does less of it than the general
// one. Lanes run along K, which needs no transposition, and NaNs are looked for on the side.
#pragma once

#include "cpu/simd/float32.h"

namespace torch_ck::cpu {

template <typename Simd>
struct OneRowKernels {
  using Floats = typename Simd::Floats;
  using Halves = typename Simd::Halves;
  using Bytes = uint8_t __attribute__((vector_size(32)));

  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kColumnsPerVector = sizeof(Bytes) / kChunkBytes;

  template <Format kFormat>
  static constexpr uint8_t kNanMark = kFormat == Format::kE4M3 ? 0xFE : 0xFF;

  // Each chunk's even elements come first, then its odd ones.
  static void pack(const uint8_t* row, Format format, int depth, Format weights, Word* words) {
    FloatDot<Simd>::pack(row, format, depth, weights, words);
    for (int k = 0; k < depth; k += kChunkBytes) Simd::deinterleave(words + k);
  }

  // Turns NaN codes into kNanMark, and all others into less.
  template <Format kFormat, typename Codes>
  CK_INLINE static Codes mark_nans(Codes codes) {
    return kFormat == Format::kE4M3 ? codes + codes : codes ^ 0x7F;
  }

  // Adds one chunk of kLanes columns, each to a vector of its own. NaN codes count as numbers.
  template <Format kFormat>
  CK_INLINE static void add_chunk(const Word* a, const uint8_t* chunks,
                                  std::array<Floats, kLanes>& sums, Bytes& marks) {
    constexpr int16_t kSignAndMagnitude = INT16_MIN | 0x3F80;
    alignas(kCacheLine) std::array<std::array<Halves, 2>, kLanes / kColumnsPerVector> halves;
    CK_UNROLL for (auto& [even, odd] : halves) {
      const auto codes = load<Halves>(chunks);
      chunks += sizeof(codes);
      even = Simd::byte_times_128(codes, 0) & kSignAndMagnitude;
      odd = (codes >> 1) & kSignAndMagnitude;
      const Bytes marked = mark_nans<kFormat>(as<Bytes>(codes));
      marks = marked > marks ? marked : marks;
    }
    // Keeps them in memory, from where a conversion needs no shuffle.
    asm("" : "+m"(halves));
    CK_UNROLL for (int64_t parity = 0; parity < 2; ++parity) {
      const auto left = load<Floats>(a + parity * kLanes);
      CK_UNROLL for (int64_t column = 0; column < kLanes; ++column) {
        const auto* both =
            reinterpret_cast<const uint8_t*>(&halves[column / kColumnsPerVector][parity]);
        const Floats right = Simd::load_float16(both + column % kColumnsPerVector * kChunkBytes);
        sums[column] = Simd::fma(left, right, sums[column]);
      }
    }
  }

  // Makes the sum of each column that holds a NaN code NaN.
  template <Format kFormat>
  static void spread_nans(const uint8_t* tiles, int depth, float* sums) {
    for (int byte = 0; byte < depth * kTileRows; ++byte) {
      if (mark_nans<kFormat>(tiles[byte]) != kNanMark<kFormat>) continue;
      sums[byte / kChunkBytes % kTileRows] = as<float>(detail::kNanBits);
    }
  }

  template <Format kFormat>
  static void stream_as(const Product product, const uint8_t* tiles, const Lookahead next) {
    Bytes marks{};
    int64_t half_tiles = 0;
    // One run that is as long as this step needs none of fetch()'s arithmetic.
    const bool in_line = next.log2_runs == 0 && next.bytes >= product.depth * kTileRows;
    for (int k = 0; k < product.depth; k += product.group) {
      const int64_t end = std::min(k + product.group, product.depth);
      const float a_scale = product.a_scales.values != nullptr ? *product.a_scales.at(k) : 1.0F;
      CK_NO_UNROLL for (int64_t lane = 0; lane < kTileRows; lane += kLanes) {
        std::array<Floats, kLanes> sums{};
        for (int64_t i = k; i < end; i += kChunkBytes, ++half_tiles) {
          if (in_line) {
            const uint8_t* ahead = next.data + half_tiles * (kTileBytes / 2);
            __builtin_prefetch(ahead);
            __builtin_prefetch(ahead + kCacheLine);
          } else if (half_tiles % 2 == 0) {
            next.fetch<kTileBytes>(static_cast<int>(half_tiles >> 1));
          }
          add_chunk<kFormat>(product.a + i, tiles + i * kTileRows + lane * kChunkBytes, sums,
                             marks);
        }
        Microkernels<FloatDot<Simd>>::accumulate(
            product.sums + lane, Simd::sum_each(sums) * gain_over_float16(kFormat),
            load<Floats>(product.b_scales.at(k) + lane) * a_scale);
      }
    }
    if (Simd::any_byte(marks == kNanMark<kFormat>))
      spread_nans<kFormat>(tiles, product.depth, product.sums);
  }

  static void stream(const Product& product, const Tiles& tiles, const Lookahead& next) {
    with_format<Format::kE4M3, Format::kE4M3Fnuz>(
        tiles.format, [&](auto tag) { stream_as<tag.value>(product, tiles.data, next); });
  }

  static constexpr GemmKernels kTable = {
      .per_word = 1, .rows = 1, .stream_rows = 1, .pack = pack, .stream = stream};
};

}  // namespace torch_ck::cpu
