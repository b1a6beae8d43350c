// The three GEMM microkernels, written once for every dot-product instruction.
//
// A `Dot` wraps the instruction: start() gives the sums that a group begins with, add() takes one
// word of K, and finish() gives floats. It also names its register tile, and has the decoders.
#pragma once

#include "cpu/simd/one_row.h"

namespace torch_ck::cpu {

template <typename Dot>
struct Microkernels {
  using Simd = typename Dot::Simd;
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  using Sums = typename Dot::Sums;

  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kColumns = Dot::kVectors * kLanes;
  static constexpr int kQuarters = 4;

  template <typename Decoder>
  static constexpr int kChunkDepth = kQuarters * Decoder::kWords * Dot::kPerWord;

  CK_INLINE static Ints word_at(const Word* word) { return splat<Ints>(load<int32_t>(word)); }

  CK_INLINE static void accumulate(float* sums, Floats group_sums, Floats scales) {
    store(sums, Simd::fma(group_sums, scales, load<Floats>(sums)));
  }

  template <typename Decoder>
  static void expand_with(Decoder decoder, const Tiles tiles, int depth, Word* lines,
                          int64_t stride) {
    const uint8_t* tile = tiles.data;
    for (int k = 0; k < depth; k += kChunkDepth<Decoder>) {
      for (int lane = 0; lane < kTileRows; lane += kLanes) {
        const auto quarters = Decoder::quarters(tile + int64_t{lane} * kChunkBytes);
        Word* line = lines + k / Dot::kPerWord * stride + lane;
        CK_UNROLL for (int quarter = 0; quarter < kQuarters; ++quarter) {
          if constexpr (requires { &Decoder::set_zeros; }) {
            // A chunk of nibbles can be two groups, of which the second may lie past the end.
            const int first = k + quarter * kChunkDepth<Decoder> / kQuarters;
            if (quarter % 2 == 0 && first < depth && tiles.zeros.values != nullptr) {
              decoder.set_zeros(load<Floats>(tiles.zeros.at(first) + lane));
            }
          }
          const auto words = decoder.words(quarters[quarter]);
          CK_UNROLL for (int word = 0; word < Decoder::kWords; ++word, line += stride) {
            if constexpr (Decoder::kGain == 1.0F) {
              store(line, words[word]);
            } else {
              store(line, words[word] * Decoder::kGain);
            }
          }
        }
      }
      tile += kTileBytes;
    }
  }

  static void expand(const Tiles& tiles, int depth, void* lines, int64_t stride) {
    Dot::with_decoder(tiles, [&](auto decoder) {
      expand_with(decoder, tiles, depth, static_cast<Word*>(lines), stride);
    });
  }

  // Adds one group of kLanes columns. With fewer than kRows rows, the last is computed again.
  template <int kRows, typename Decoder>
  CK_INLINE static void stream_group(const Decoder& decoder, const Product& product,
                                     const uint8_t* tile, int k, int lane, const Lookahead& next,
                                     int& piece) {
    // Independent sums hide the instruction's latency.
    constexpr int kChains = 2;
    constexpr int kChunkWords = kQuarters * Decoder::kWords;
    const int depth = std::min(product.group, product.depth - k);
    std::array<const Word*, kRows> a;
    std::array<std::array<Sums, kChains>, kRows> sums;
    CK_UNROLL for (int row = 0; row < kRows; ++row) {
      const int source = row == 0 ? 0 : std::min(row, product.rows - 1);
      a[row] = product.a + source * product.a_stride + k / Dot::kPerWord;
      sums[row][0] = Dot::start(a[row], depth);
      sums[row][1] = Sums{};
    }
    for (int64_t first = 0; first * Dot::kPerWord < depth; first += kChunkWords) {
      next.fetch<kLanes * kChunkBytes>(piece++);
      const auto quarters = Decoder::quarters(tile);
      CK_UNROLL for (int quarter = 0; quarter < kQuarters; ++quarter) {
        const auto words = decoder.words(quarters[quarter]);
        CK_UNROLL for (int word = 0; word < Decoder::kWords; ++word) {
          const int index = quarter * Decoder::kWords + word;
          CK_UNROLL for (int row = 0; row < kRows; ++row) {
            Sums& sum = sums[row][index % kChains];
            sum = Dot::add(sum, word_at(a[row] + first + index), as<Ints>(words[word]));
          }
        }
      }
      tile += kTileBytes;
    }
    const auto b_scales = load<Floats>(product.b_scales.at(k) + lane);
    CK_UNROLL for (int row = 0; row < kRows; ++row) {
      if (row > 0 && row >= product.rows) break;
      const Sums sum = sums[row][0] + sums[row][1];
      const bool scaled = product.a_scales.values != nullptr;
      accumulate(product.sums + row * product.sums_stride + lane, Dot::finish(sum) * Decoder::kGain,
                 scaled ? b_scales * product.a_scales.at(k)[row] : b_scales);
    }
  }

  template <int kRows, typename Decoder>
  static void stream_with(Decoder decoder, const Product product, const Tiles tiles,
                          const Lookahead next) {
    int piece = 0;
    for (int k = 0; k < product.depth; k += product.group) {
      const uint8_t* tile = tiles.data + int64_t{k / kChunkDepth<Decoder>} * kTileBytes;
      CK_NO_UNROLL for (int lane = 0; lane < kTileRows; lane += kLanes) {
        stream_group<kRows>(decoder, product, tile + int64_t{lane} * kChunkBytes, k, lane, next,
                            piece);
      }
    }
  }

  template <int kRows = Simd::kStreamRows>
  static void stream(const Product& product, const Tiles& tiles, const Lookahead& next) {
    if constexpr (kRows > 2) {
      if (product.rows <= kRows / 2) return stream<kRows / 2>(product, tiles, next);
    }
    if constexpr (kRows > 1) {
      Dot::with_byte_decoder(
          tiles.format, [&](auto decoder) { stream_with<kRows>(decoder, product, tiles, next); });
    }
  }

  // Multiplies kRows rows by the panel, and returns the first piece of `next` left to fetch.
  template <int kRows>
  static int multiply_rows(const Product product, int first_row, const Word* panel,
                           const Lookahead& next, int piece) {
    constexpr int kUnrolled = 4;
    std::array<const Word*, kRows> a;
    float* const totals = product.sums + first_row * product.sums_stride;
    CK_UNROLL for (int row = 0; row < kRows; ++row) {
      a[row] = product.a + (first_row + row) * product.a_stride;
      CK_UNROLL for (int column = 0; column < kColumns; column += kTileRows) {
        __builtin_prefetch(totals + row * product.sums_stride + column);
      }
    }
    for (int k = 0; k < product.depth; k += product.group) {
      const int depth = std::min(product.group, product.depth - k);
      std::array<std::array<Sums, Dot::kVectors>, kRows> sums;
      CK_UNROLL for (int row = 0; row < kRows; ++row) {
        const Sums start = Dot::start(a[row] + k / Dot::kPerWord, depth);
        CK_UNROLL for (int vector = 0; vector < Dot::kVectors; ++vector) sums[row][vector] = start;
      }
      int64_t first = k / Dot::kPerWord;
      const int64_t end = first + depth / Dot::kPerWord;
      do {
        next.fetch<kTileBytes>(piece++);
        CK_UNROLL for (int word = 0; word < kUnrolled; ++word, panel += kColumns) {
          CK_UNROLL for (int row = 0; row < kRows; ++row) {
            const Ints left = word_at(a[row] + first + word);
            CK_UNROLL for (int vector = 0; vector < Dot::kVectors; ++vector) {
              Sums& sum = sums[row][vector];
              sum = Dot::add(sum, left, load<Ints>(panel + int64_t{vector} * kLanes));
            }
          }
        }
        first += kUnrolled;
      } while (first < end);
      const float* b_scales = product.b_scales.at(k);
      const float* a_scales = product.a_scales.from(k, first_row).values;
      CK_UNROLL for (int row = 0; row < kRows; ++row) {
        const float a_scale = a_scales != nullptr ? a_scales[row] : 1.0F;
        CK_UNROLL for (int vector = 0; vector < Dot::kVectors; ++vector) {
          const int column = vector * kLanes;
          accumulate(totals + row * product.sums_stride + column, Dot::finish(sums[row][vector]),
                     load<Floats>(b_scales + column) * a_scale);
        }
      }
    }
    return piece;
  }

  template <int kRows = Dot::kRows>
  static void multiply_from(int row, const Product& product, const Word* panel,
                            const Lookahead& next, int piece) {
    for (; row + kRows <= product.rows; row += kRows) {
      piece = multiply_rows<kRows>(product, row, panel, next, piece);
    }
    if constexpr (kRows > 1) multiply_from<kRows - 1>(row, product, panel, next, piece);
  }

  static void multiply(const Product& product, const Word* panel, const Lookahead& next) {
    multiply_from(0, product, panel, next, 0);
  }

  static constexpr GemmKernels kTable = {.per_word = Dot::kPerWord,
                                         .rows = Dot::kRows,
                                         .columns = kColumns,
                                         .panel_depth = Simd::kPanelWords * Dot::kPerWord,
                                         .stream_rows = Simd::kStreamRows,
                                         .pack = Dot::pack,
                                         .expand = expand,
                                         .multiply = multiply,
                                         .stream = stream<>,
                                         .one_row = &OneRowKernels<Dot>::kTable};
};

}  // namespace torch_ck::cpu
