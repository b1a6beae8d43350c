// The GEMM microkernel for one row of activations and 4-bit weights, in exact integer arithmetic.
//
// Turning nibbles into floats takes longer than reading them, so the activations become integers
// instead. The 32 that meet a tile share a power of two as their unit, and each is three byte-sized
// digits of it. If small ones leave a remainder, as they seldom do, that forms a further layer with
// a smaller unit.
#pragma once

#include "cpu/simd/one_row.h"
#include "cpu/simd/rows.h"

namespace torch_ck::cpu {

template <typename Simd>
struct NibbleKernels {
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  using Bytes = typename Simd::Bytes;
  using ByteSums = typename Simd::ByteSums;
  using enum Format;

  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kVectors = kTileRows / kLanes;
  static constexpr int kQuarters = 4;
  static constexpr int kDepth = 2 * kChunkBytes;
  // Of a magnitude. Its products with weights of up to 15 add up to less than 2^31 over a tile.
  static constexpr int kBits = 22;
  static constexpr int kDigits = 3;
  static constexpr std::array<int, kDigits> kDigitShifts = {0, 8, 15};
  // Enough for every bit of bfloat16 values from kLeastStreamed to kGreatestOfOneRow.
  static constexpr int kMostLayers = 6;
  static constexpr int kBatch = 8;  // tiles
  // The instructions take unsigned codes, so FP4's become twice their value, plus this.
  static constexpr uint8_t kFp4Zero = 12;

  template <typename Vector>
  using Columns = std::array<Vector, kVectors>;
  using DigitSums = std::array<ByteSums, kDigits>;
  using Digits = std::array<std::array<Word, kQuarters>, kDigits>;

  struct Layer {
    std::array<Digits, 2> digits;  // of the even elements, and of the odd ones
    // For each group, what cancels the code for zero. For FP4 these are ByteSums to start from, or
    // 16 bits would overflow. For INT4 the first is minus the sum of the activations.
    std::array<std::array<Word, kDigits>, 2> starts;
    float unit;
    int32_t next;  // this many layers further on, or 0
  };
  static_assert(sizeof(Layer) == kDepth * sizeof(Word));

  template <typename Vector>
  CK_INLINE static Vector word_at(const Word& word) {
    return as<Vector>(splat<Ints>(load<int32_t>(&word)));
  }

  // Moves the leading kBits bits of a tile's activations into words of three digits, and returns
  // their unit.
  CK_INLINE static float take_digits(const Word* values, uint8_t* words, Word* rest) {
    Ints most{};
    CK_UNROLL for (int k = 0; k < kDepth; k += kLanes) {
      const Ints bits = load<Ints>(values + k) & INT32_MAX;
      most = bits > most ? bits : most;
    }
    const int exponent = std::max((Simd::largest_lane(most) >> 23) - (kBits - 1), 2);
    const auto unit = as<float>(exponent << 23);
    const auto per_unit = as<float>((254 - exponent) << 23);
    CK_UNROLL for (int k = 0; k < kDepth; k += kLanes) {
      const auto value = load<Floats>(values + k);
      const Ints whole = __builtin_convertvector(value * per_unit, Ints);
      store(rest + k,
            Simd::fma(__builtin_convertvector(whole, Floats), splat<Floats>(-unit), value));
      // The low digit is signed, and the middle one has seven bits.
      const Ints carried = whole + 0x80;
      store(words + k * sizeof(Word), ((carried & 0x7FFF) ^ 0x80) | (carried >> 15) << 16);
    }
    return unit;
  }

  // The even bytes, and then the odd ones.
  static void unzip(const uint8_t* __restrict bytes, int64_t pairs, uint8_t* __restrict out) {
    for (int64_t i = 0; i < pairs; ++i) {
      out[i] = bytes[2 * i];
      out[pairs + i] = bytes[2 * i + 1];
    }
  }

  CK_INLINE static Ints total_of(Ints total, const DigitSums& sums) {
    CK_UNROLL for (int digit = 0; digit < kDigits; ++digit) {
      total = Simd::add_shifted(total, sums[digit], kDigitShifts[digit]);
    }
    return total;
  }

  // `sums` has, for each digit and quarter, the products with the code for zero or with one.
  CK_INLINE static void set_starts(Layer& layer, const Digits& sums, const Activations& row) {
    std::array<DigitSums, 2> groups;
    CK_UNROLL for (int digit = 0; digit < kDigits; ++digit) {
      const auto& quarters = sums[digit];
      groups[0][digit] = -word_at<ByteSums>(quarters[0]) - word_at<ByteSums>(quarters[1]);
      groups[1][digit] = -word_at<ByteSums>(quarters[2]) - word_at<ByteSums>(quarters[3]);
      if (row.group >= kDepth) groups[0][digit] += groups[1][digit];
    }
    CK_UNROLL for (int group = 0; group < 2; ++group) {
      CK_UNROLL for (int digit = 0; digit < kDigits; ++digit) {
        layer.starts[group][digit] = as<Ints>(groups[group][digit])[0];
      }
      if (row.weights == kInt4) layer.starts[group][0] = total_of(Ints{}, groups[group])[0];
    }
  }

  // Makes layers of the floats of up to kBatch tiles. Each stage takes them all, since one tile's
  // stages would wait for each other.
  static void make_layers(const Activations& row, const Word* values, int tiles, Layer* layers) {
    std::array<Word, kBatch * kDepth> rest;
    std::array<float, kBatch> units;
    std::array<uint8_t, kBatch * sizeof(Layer)> words;
    std::array<uint8_t, kBatch * sizeof(Layer)> planes;
    for (int64_t i = 0; i < tiles; ++i) {
      units[i] = take_digits(values + i * kDepth, &words[i * sizeof(Layer)], &rest[i * kDepth]);
    }
    const int64_t pairs = tiles * sizeof(Layer) / 2;
    // Three rounds gather every eighth byte, which is one digit of every other element.
    unzip(words.data(), pairs, planes.data());
    unzip(planes.data(), pairs, words.data());
    unzip(words.data(), pairs, planes.data());
    const auto code = splat<Bytes>(row.weights == kFp4 ? kFp4Zero : uint8_t{1});
    std::array<Digits, kBatch> sums;
    for (int64_t i = 0; i < tiles; ++i) {
      CK_UNROLL for (int64_t digit = 0; digit < kDigits; ++digit) {
        ByteSums sum{};
        CK_UNROLL for (int parity = 0; parity < 2; ++parity) {
          const Ints digits =
              Simd::repeat(&planes[parity * pairs + (digit * tiles + i) * kChunkBytes]);
          std::memcpy(&layers[i].digits[parity][digit], &digits, kChunkBytes);
          sum = Simd::add_bytes(sum, code, as<Bytes>(digits));
        }
        std::memcpy(&sums[i][digit], &sum, kChunkBytes);
      }
    }
    for (int64_t i = 0; i < tiles; ++i) {
      set_starts(layers[i], sums[i], row);
      layers[i].unit = row.weights == kFp4 ? units[i] / 2 : units[i];
      Ints remains{};
      CK_UNROLL for (int k = 0; k < kDepth; k += kLanes) {
        remains |= load<Ints>(&rest[i * kDepth + k]);
      }
      const bool more = Simd::largest_lane(remains & INT32_MAX) != 0;
      layers[i].next = more ? ceil_div(row.depth, kDepth) : 0;
      if (more) make_layers(row, &rest[i * kDepth], 1, &layers[i] + layers[i].next);
    }
  }

  static void pack(const Activations& row, Word* words) {
    RowKernels<Simd>::pack(row, words);
    for (int k = 0; k < row.depth; k += kBatch * kDepth) {
      make_layers(row, words + k, std::min(ceil_div(row.depth - k, kDepth), kBatch),
                  reinterpret_cast<Layer*>(words + k));
    }
  }

  // No weight is near a zero point beyond 15, so the rest of one can be taken off in float32.
  CK_INLINE static Floats with_zeros(const DigitSums& sums, Ints negated_sum, Floats zeros) {
    const Ints all = __builtin_convertvector(zeros, Ints);
    const Ints exact = all < 15 ? all : splat<Ints>(15);
    return Simd::fma(__builtin_convertvector(all - exact, Floats),
                     __builtin_convertvector(negated_sum, Floats),
                     __builtin_convertvector(total_of(exact * negated_sum, sums), Floats));
  }

  CK_INLINE static Bytes fp4_codes(Bytes nibbles) {
    if constexpr (requires { &Simd::look_up; }) {
      return Simd::look_up({12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}, nibbles);
    } else {
      const Bytes steps = nibbles & 7;
      const Bytes twice = (steps > 4 ? steps + steps - 4 : steps) + (as<Bytes>(steps == 7) & 2);
      return nibbles == steps ? kFp4Zero + twice : kFp4Zero - twice;
    }
  }

  template <Format kFormat>
  CK_INLINE static void add_quarter(const Columns<Ints>& nibbles, const Layer& layer, int quarter,
                                    Columns<DigitSums>& sums) {
    CK_UNROLL for (int parity = 0; parity < 2; ++parity) {
      Columns<Bytes> codes;
      CK_UNROLL for (int i = 0; i < kVectors; ++i) {
        codes[i] = as<Bytes>(nibbles[i] >> (4 * parity)) & 0x0F;
        if constexpr (kFormat == kFp4) codes[i] = fp4_codes(codes[i]);
      }
      CK_UNROLL for (int digit = 0; digit < kDigits; ++digit) {
        const auto digits = word_at<Bytes>(layer.digits[parity][digit][quarter]);
        CK_UNROLL for (int i = 0; i < kVectors; ++i) {
          sums[i][digit] = Simd::pinned(Simd::add_bytes(sums[i][digit], codes[i], digits));
        }
      }
    }
  }

  // A tile is one group, or two.
  template <Format kFormat, bool kZeros, int kGroups>
  CK_INLINE static void add_tile(const Product& product, const Tiles& tiles, int k,
                                 const Layer& layer, Columns<Floats>& totals) {
    const uint8_t* tile = tiles.data + int64_t{k} * (kTileBytes / kDepth);
    std::array<Columns<Ints>, kQuarters> nibbles;
    CK_UNROLL for (int i = 0; i < kVectors; ++i) {
      const auto quarters = Simd::transpose_words(tile + i * kQuarters * sizeof(Ints));
      CK_UNROLL for (int j = 0; j < kQuarters; ++j) nibbles[j][i] = quarters[j];
    }
    CK_UNROLL for (int group = 0; group < kGroups; ++group) {
      const auto& starts = layer.starts[group];
      Columns<DigitSums> sums{};
      if constexpr (kFormat == kFp4) {
        sums.fill({word_at<ByteSums>(starts[0]), word_at<ByteSums>(starts[1]),
                   word_at<ByteSums>(starts[2])});
      }
      CK_UNROLL for (int j = 0; j < kQuarters / kGroups; ++j) {
        const int quarter = group * kQuarters / kGroups + j;
        add_quarter<kFormat>(nibbles[quarter], layer, quarter, sums);
      }
      const int place = group == 0 ? k : std::min(k + kSmallestGroup, product.depth - 1);
      const Ints negated_sum = kFormat == kInt4 ? word_at<Ints>(starts[0]) : Ints{};
      CK_UNROLL for (int lane = 0; lane < kTileRows; lane += kLanes) {
        const int i = lane / kLanes;
        Floats sum;
        if constexpr (kZeros) {
          sum = with_zeros(sums[i], negated_sum, tile_factors<Floats>(tiles.zeros, place, lane));
        } else {
          sum = __builtin_convertvector(total_of(negated_sum * kInt4DefaultZero, sums[i]), Floats);
        }
        const auto scales = tile_factors<Floats>(product.b_scales, place, lane, product.a_scales);
        totals[i] = Simd::fma(sum * layer.unit, scales, totals[i]);
      }
    }
  }

  template <Format kFormat, bool kZeros, int kGroups>
  static void stream_as(const Product& product, const Tiles& tiles, const Lookahead& next) {
    Columns<Floats> totals{};
    Fetcher<kTileBytes> fetcher(next);
    const auto* first_layer = reinterpret_cast<const Layer*>(product.a);
    const Layer* layer = first_layer;
    // One loop, since with another for the layers compilers hoist the decoding and spill it.
    for (int k = 0; k < product.depth;) {
      add_tile<kFormat, kZeros, kGroups>(product, tiles, k, *layer, totals);
      if (layer->next != 0) {
        layer += layer->next;
        continue;
      }
      fetcher.fetch();
      layer = ++first_layer;
      k += kDepth;
    }
    CK_UNROLL for (int64_t vector = 0; vector < kVectors; ++vector) {
      float* sums = product.sums + vector * kLanes;
      store(sums, load<Floats>(sums) + totals[vector]);
    }
  }

  template <Format kFormat, bool kZeros = false>
  static constexpr std::array kByGroups = {stream_as<kFormat, kZeros, 1>,
                                           stream_as<kFormat, kZeros, 2>};

  static void stream(const Product& product, const Tiles& tiles, const Lookahead& next) {
    const auto& kernels = tiles.format == kFp4            ? kByGroups<kFp4>
                          : tiles.zeros.values == nullptr ? kByGroups<kInt4>
                                                          : kByGroups<kInt4, true>;
    kernels[product.group < kDepth ? 1 : 0](product, tiles, next);
  }

  static constexpr GemmKernels kTable = {.per_word = 1,
                                         .rows = 1,
                                         .stream_rows = 1,
                                         .layers = kMostLayers,
                                         .pack = pack,
                                         .stream = stream};
};

}  // namespace torch_ck::cpu
