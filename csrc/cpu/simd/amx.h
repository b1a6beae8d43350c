// The panel microkernel on AMX tiles. Packing, decoding and streaming are those of AVX-512.
#pragma once

#include "cpu/simd/avx512_dots.h"
#include "cpu/simd/microkernels.h"

namespace torch_ck::cpu::avx512 {

// Assembly, since GCC's intrinsics for these do not say that they touch memory.
template <int kTile>
CK_INLINE void tileloadd(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
CK_INLINE void tilestored(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
CK_INLINE void tilezero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kSums, int kLeft, int kRight>
CK_INLINE void tdpbf16ps() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

template <int kSums, int kLeft, int kRight>
CK_INLINE void tdpbssd() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

// Makes all eight tiles 16 rows of 16 words.
inline void ldtilecfg() {
  struct Config {
    std::array<uint8_t, 16> palette{1};
    std::array<uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Config kConfig{};
  asm volatile("ldtilecfg %0" ::"m"(kConfig));
}

inline void tilerelease() { asm volatile("tilerelease"); }

// Tiles 0 to 3 hold a block of 32 by 32 sums, 4 and 5 its rows of `a`, and 6 and 7 its weights.
template <typename Dot>
struct TileKernels {
  using Vectors = Microkernels<Dot>;
  using Sums = typename Dot::Sums;

  static constexpr bool kIntegers = std::is_same_v<Dot, Int8Dot>;
  static constexpr int kBlock = 2 * kTileRows;
  static constexpr int kTileDepth = kTileRows * Dot::kPerWord;
  static constexpr int64_t kLineBytes = Vectors::kColumns * sizeof(Word);

  struct SignedQuads : WordDecoder<1> {
    CK_INLINE static std::array<Ints, 1> words(Ints raw) { return {raw}; }
  };

  // A block's sums over one group, on their way from the tiles to the totals.
  struct Pending {
    const Sums* sums = nullptr;
    const float* a_scales = nullptr;
    std::array<Floats, 2> b_scales{};
    float* totals = nullptr;
    int64_t stride = 0;
    int64_t rows = 0;

    CK_INLINE void drain() const {
      for (int64_t row = 0; row < rows; ++row) {
        const float a_scale = a_scales != nullptr ? a_scales[row] : 1.0F;
        CK_UNROLL for (int64_t half = 0; half < 2; ++half) {
          Vectors::accumulate(totals + row * stride + half * kTileRows,
                              Dot::finish(sums[2 * row + half]), b_scales[half] * a_scale);
        }
      }
    }
  };

  // A tile is deeper than a chunk, so zeros fill up the last.
  static void expand(const Tiles& tiles, int depth, void* lines, int64_t stride) {
    auto* const words = static_cast<Word*>(lines);
    if constexpr (kIntegers) {
      Vectors::expand_with(SignedQuads{}, tiles, depth, words, stride);
    } else {
      Vectors::expand(tiles, depth, lines, stride);
    }
    for (int line = depth / Dot::kPerWord; line % kTileRows != 0; ++line) {
      store(words + line * stride, Ints{});
    }
  }

  template <int kSums>
  CK_INLINE static void add() {
    if constexpr (kIntegers) {
      tdpbssd<kSums, 4 + kSums / 2, 6 + kSums % 2>();
    } else {
      tdpbf16ps<kSums, 4 + kSums / 2, 6 + kSums % 2>();
    }
  }

  CK_INLINE static void add_tiles(const Word* a, int64_t a_stride, const Word* b, bool tall) {
    const int64_t row_bytes = a_stride * int64_t{sizeof(Word)};
    tileloadd<4>(a, row_bytes);
    tileloadd<6>(b, kLineBytes);
    add<0>();
    tileloadd<7>(b + kTileRows, kLineBytes);
    add<1>();
    if (!tall) return;
    tileloadd<5>(a + kTileRows * a_stride, row_bytes);
    add<2>();
    add<3>();
  }

  template <int kFirst>
  CK_INLINE static void store_and_clear(Sums* sums) {
    tilestored<kFirst>(sums, 2 * sizeof(Sums));
    tilezero<kFirst>();
    tilestored<kFirst + 1>(sums + 1, 2 * sizeof(Sums));
    tilezero<kFirst + 1>();
  }

  // The vector units scale one block while the tiles work on the next. Tiles are zero between
  // calls.
  static void multiply(const Product& whole, const Word* panel, const Lookahead& next) {
    const Product product = whole;
    const int steps = ceil_div(product.depth, kTileDepth) * ceil_div(product.rows, kBlock) * 2;
    const int pieces_per_step = ceil_div(next.bytes << next.log2_runs, steps * kTileBytes);
    std::array<Sums, 2 * kBlock> sums;
    Pending pending;
    int piece = 0;
    for (int row = 0; row < product.rows; row += kBlock) {
      const int rows = std::min(product.rows - row, kBlock);
      const Word* a = product.a + row * product.a_stride;
      for (int k = 0; k < product.depth; k += product.group) {
        const int end = std::min(k + product.group, product.depth);
        for (int column = 0; column < Vectors::kColumns; column += kBlock) {
          for (int64_t word = k / Dot::kPerWord; word * Dot::kPerWord < end; word += kTileRows) {
            add_tiles(a + word, product.a_stride, panel + word * Vectors::kColumns + column,
                      rows > kTileRows);
            for (int i = 0; i < pieces_per_step; ++i) next.fetch<kTileBytes>(piece++);
          }
          pending.drain();
          store_and_clear<0>(sums.data());
          if (rows > kTileRows) store_and_clear<2>(&sums[kBlock]);
          const float* b_scales = product.b_scales.at(k) + column;
          pending = {.sums = sums.data(),
                     .a_scales = product.a_scales.from(k, row).values,
                     .b_scales = {load<Floats>(b_scales), load<Floats>(b_scales + kTileRows)},
                     .totals = product.sums + row * product.sums_stride + column,
                     .stride = product.sums_stride,
                     .rows = rows};
        }
      }
    }
    pending.drain();
  }

  static constexpr GemmKernels kTable = [] {
    GemmKernels table = Vectors::kTable;
    table.rows = kBlock;
    table.stream_rows = 2;
    table.smallest_group = kTileDepth;
    table.expand = expand;
    table.multiply = multiply;
    table.enter = ldtilecfg;
    table.leave = tilerelease;
    return table;
  }();
};

}  // namespace torch_ck::cpu::avx512
