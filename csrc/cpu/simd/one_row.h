// The GEMM microkernel for one row of activations and 8-bit weights, written once for every `Dot`.
//
// With one row nearly all the work is decoding, so tiles are not transposed. Each column keeps the
// four lanes in which its chunk lies, and they are added when a step ends.
#pragma once

#include "cpu/simd/finite_fp8.h"

namespace torch_ck::cpu {

// The factors of some of a tile's columns, times the row's own if it has any.
template <typename Floats>
CK_INLINE Floats tile_factors(const Factors& columns, int64_t k, int first,
                              const Factors& row = {}) {
  const auto values = load<Floats>(columns.values + (k >> columns.shift) * kTileRows + first);
  return row.values == nullptr ? values : values * row.values[(k >> row.shift) * row.stride];
}

template <typename Dot>
struct OneRowKernels {
  using Simd = typename Dot::Simd;
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  using Bytes = typename Simd::Bytes;
  using Sums = typename Dot::Sums;
  using Quad = float __attribute__((vector_size(16)));

  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kQuarters = 4;
  static constexpr int kChunkWords = kChunkBytes / Dot::kPerWord;
  static constexpr int kWords = kChunkWords / kQuarters;

  template <typename Decoder>
  static constexpr bool kWatches = requires { &Decoder::watch; };

  template <typename Body>
  CK_INLINE static void with_decoder(Format format, Body body) {
    if constexpr (Dot::kPerWord == 1) {
      with_one_row_decoder<Simd>(format, body);
    } else {
      Dot::with_byte_decoder(format, body);
    }
  }

  // In each chunk, the four words that meet one of the decoder's vectors come to lie together.
  static constexpr int place_of(int word) { return word % kWords * kQuarters + word / kWords; }

  static void pack(const Activations& row, Word* words) {
    Dot::pack(row, words);
    if constexpr (Dot::kPerWord == 1) {
      with_decoder(row.weights, [=]<typename Decoder>(const Decoder& /*decoder*/) {
        for (int64_t first = 0; first < row.depth; first += kQuarters * kLanes) {
          const auto places = Simd::transpose_words(reinterpret_cast<uint8_t*>(words + first));
          CK_UNROLL for (int word = 0; word < kWords; ++word) {
            auto values = as<Floats>(places[word]);
            if constexpr (requires { Decoder::kLift; }) values *= Decoder::kLift;
            const auto chunks = as<std::array<Quad, kLanes / kQuarters>>(values);
            CK_UNROLL for (size_t i = 0; i < chunks.size(); ++i) {
              store(words + first + i * kChunkWords + place_of(word), chunks[i]);
            }
          }
        }
      });
    }
  }

  template <typename Decoder>
  CK_INLINE static auto words_of(const Decoder& decoder, Ints codes) {
    if constexpr (requires { &Decoder::in_order; }) {
      return decoder.in_order(codes);
    } else if constexpr (Decoder::kTakesHalves) {
      return decoder.words(Simd::split_halves(codes));
    } else {
      return decoder.words(codes);
    }
  }

  // Adds the chunks of kLanes columns. Their vectors take turns, which hides the sums' latency.
  template <typename Decoder>
  CK_INLINE static void add_chunks(const Decoder& decoder, const uint8_t* chunks, const Word* a,
                                   std::array<Sums, kQuarters>& sums, Bytes& watched) {
    std::array<decltype(words_of(decoder, Ints{})), kQuarters> words;
    CK_UNROLL for (int i = 0; i < kQuarters; ++i) {
      const Ints codes = Simd::pinned(load<Ints>(chunks + i * sizeof(Ints)));
      if constexpr (kWatches<Decoder>) watched = Decoder::watch(watched, codes);
      words[i] = words_of(decoder, codes);
    }
    CK_UNROLL for (int turn = 0; turn < kWords; ++turn) {
      // Even words come first, since they are decoded together.
      const int64_t word = 2 * turn % kWords + 2 * turn / std::max(kWords, 2);
      const Ints left = Simd::repeat(a + word * kQuarters);
      CK_UNROLL for (int i = 0; i < kQuarters; ++i) {
        sums[i] = Simd::pinned(Dot::add(sums[i], left, as<Ints>(words[i][word])));
      }
    }
  }

  // Adds the infinite and NaN terms, which swallow the numbers that they were taken for.
  template <typename Decoder>
  static void add_special_terms(const Product& product, const Tiles& tiles) {
    for (int byte = 0; byte < product.depth * kTileRows; ++byte) {
      if (!Decoder::is_special(tiles.data[byte])) continue;
      const int k = byte / kTileBytes * kChunkBytes;
      const int column = byte / kChunkBytes % kTileRows;
      const auto a = as<float>(product.a[k + place_of(byte % kChunkBytes)]);
      const float a_scale = product.a_scales.values != nullptr ? *product.a_scales.at(k) : 1.0F;
      product.sums[column] +=
          decode(tiles.format, tiles.data[byte]) * a * a_scale * product.b_scales.at(k)[column];
    }
  }

  template <typename Decoder>
  __attribute__((noinline)) static void stream_with(const Decoder decoder, const Product& product,
                                                    const Tiles& tiles, const Lookahead& next) {
    std::array<std::array<Floats, kQuarters>, kTileRows / kLanes> totals{};
    Bytes watched{};
    Fetcher<kLanes * kChunkBytes> fetcher(next);
    for (int64_t k = 0; k < product.depth; k += product.group) {
      const int64_t depth = std::min<int64_t>(product.group, product.depth - k);
      CK_NO_UNROLL for (int lane = 0; lane < kTileRows; lane += kLanes) {
        const uint8_t* chunks = tiles.data + k * kTileRows + int64_t{lane} * kChunkBytes;
        const Word* a = product.a + k / Dot::kPerWord;
        const Word* const end = a + depth / Dot::kPerWord;
        std::array<Sums, kQuarters> sums{};
        Sums excess{};
        do {
          fetcher.fetch();
          add_chunks(decoder, chunks, a, sums, watched);
          // Integer weights are offset, and so are the sums by as much as weights of zero give.
          if constexpr (std::is_same_v<Sums, Ints>) {
            excess = Dot::add(excess, Simd::repeat(a), decoder.words(Ints{})[0]);
          }
          chunks += kTileBytes;
          a += kChunkWords;
        } while (a < end);
        const auto scales =
            Simd::spread(tile_factors<Floats>(product.b_scales, k, lane, product.a_scales));
        CK_UNROLL for (int i = 0; i < kQuarters; ++i) {
          Floats& total = totals[lane / kLanes][i];
          total = Simd::fma(Dot::finish(sums[i] - excess) * Decoder::kGain, scales[i], total);
        }
      }
    }
    CK_UNROLL for (int lane = 0; lane < kTileRows; lane += kLanes) {
      const auto parts = as<std::array<Floats, kQuarters>>(
          Simd::transpose_words(reinterpret_cast<const uint8_t*>(&totals[lane / kLanes])));
      const Floats sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
      store(product.sums + lane, load<Floats>(product.sums + lane) + sum);
    }
    if constexpr (kWatches<Decoder>) {
      if (Decoder::any_special(watched)) add_special_terms<Decoder>(product, tiles);
    }
  }

  static void stream(const Product& product, const Tiles& tiles, const Lookahead& next) {
    with_decoder(tiles.format, [&]<typename Decoder>(const Decoder& decoder) {
      [[maybe_unused]] const SubnormalOperands<requires { Decoder::kLift; }> kept;
      stream_with(decoder, product, tiles, next);
    });
  }

  static constexpr GemmKernels kTable = {
      .per_word = Dot::kPerWord, .rows = 1, .stream_rows = 1, .pack = pack, .stream = stream};
};

}  // namespace torch_ck::cpu
