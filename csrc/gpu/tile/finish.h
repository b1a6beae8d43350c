// How a tile ends. Its sums get their scales and bias, and are stored. In a mixture's first product
// they become the second one's input instead: gates and ups lie in different waves, so they meet in
// the shared memory that the main loop has left, where a rolled loop activates and quantizes them.
#pragma once

#include <bit>

#include "gpu/quantize/product_input.h"
#include "gpu/tile/config.h"
#include "gpu/tile/grouped_plan.h"
#include "gpu/tile/scheduler.h"

namespace torch_ck::gpu::tile {

inline constexpr int kPieceChannels = 8;  // of a thread
using Channels = float[kPieceChannels];

// The sums of as many of a tile's tokens as fit kBytes.
template <int kTileM, int kTileN, size_t kBytes>
struct StagedSums {
  static constexpr int kTokens =
      lesser<int>(std::bit_ceil(unsigned{kTileM}), std::bit_floor(kBytes / sizeof(float) / kTileN));
  static_assert(kTokens >= Lanes::kTokens);

  // A swizzle spreads the same columns of eight tokens over all banks.
  Chunk chunks[kTokens][kTileN / 4];

  // `fragment` is a multiple of eight tokens.
  template <int kCount>
  CK_DEVICE void write(int fragment, int token, int column, const Words<kCount>& sums) {
    Chunk& chunk = (chunks + token)[fragment][column / 4 ^ token % 8];
    *reinterpret_cast<Words<kCount>*>(&chunk.word[column % 4]) = sums;
  }

  // `channel` counts from the tile's first. Half a piece at a time is half the code.
  template <typename Terms>
  CK_DEVICE void activate(const Activation& activation, const Terms& terms, uint32_t token,
                          uint32_t channel, Channels& values) const {
    const float token_scale = terms.values[token];
    const auto read = [&](uint32_t column, float (&sums)[4]) {
      const Chunk chunk = read_chunk(chunks[token % kTokens][column / 4 ^ token % 8]);
      const float* own = terms.values + column / 4 * 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = finish(bit_cast<float>(chunk[i]),
                         {own[Terms::kColumnScales + i], own[Terms::kBiases + i]}, token_scale);
      }
    };
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const uint32_t first = (channel + 4 * half) << int{activation.interleaved};
      float gates[4];
      float ups[4];
      read(first, gates);
      read(first | (activation.interleaved ? 4 : kTileN / 2), ups);
      if (activation.interleaved) deinterleave(gates, ups);
      activation.apply<ApproximateFunctions>(gates, ups);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = values[4 + i];
        values[4 + i] = gates[i];
      }
    }
  }
};

// In whole words. AMD's scalar loads take nothing smaller, and a vector load would wait for the
// stores before it.
CK_DEVICE NextInput next_input_of(const Schedule& schedule) {
  struct AsWords {
    int words[sizeof(NextInput) / 4];
  };
  const NextInput& source = arguments_in_place(schedule).next;
  auto copy = bit_cast<AsWords>(source);
#pragma unroll
  for (int& word : copy.words) word = wave_uniform(word);
  auto next = bit_cast<NextInput>(copy);
  // Only as arguments are these known to point to global memory.
  next.format.static_scales = source.format.static_scales;
  next.rows.data = source.rows.data;
  next.rows.scales = source.rows.scales;
  return next;
}

template <typename C>
CK_DEVICE void store_channels(const NextInput& next, Channels& values, uint32_t row, int first,
                              bool present, int expert) {
  constexpr Format kQuantized = epilogue_format(C::kMath, C::kActivationBits, kArchitecture);
  InputFormat format = next.format;
  if constexpr (bits_of(kQuantized) <= 8) {
    if (format.format == kQuantized) {
      // Past the last channel, zeros leave a group's scale alone.
      const int left = next.channels - first;
#pragma unroll
      for (int i = 0; i < kPieceChannels; ++i) {
        values[i] = bit_cast<float>(bit_cast<int>(values[i]) & (i - left) >> 31);
      }
      // Saying what can_quantize() has seen to spares the code for any other format.
      InputRows rows = next.rows;
      rows.scale_format = format.scale_format =
          format.scale_format == Format::kE8M0 ? Format::kE8M0 : Format::kFloat32;
      store_piece(values, format, rows, row, first, next.channels, present, expert);
      return;
    }
    format.format = Format::kFloat32;
  }
  if (!present) return;
  store_vectors(next.rows.data + row * next.rows.stride + first * int64_t{size_of(format.format)},
                format.format, values);
}

template <typename C, typename Sums, typename Terms, typename Staged>
CK_DEVICE void store_next_input(const Sums& sums, const Terms& terms, const Work& work,
                                const Schedule& schedule, Staged& staged) {
  const int tokens = wave_uniform(lesser<uint32_t>(work.token_end - work.first_token, C::kTileM));
#pragma unroll 1
  for (int first = 0; first < tokens; first += Staged::kTokens) {
    block_barrier();
    if (C::wave_k() == 0) {
      sums.stage(staged, first / Staged::kTokens, C::first_wave_column(), C::first_wave_token());
    }
    block_barrier();

    // Neighbouring lanes take neighbouring pieces of a token.
    constexpr int kUngatedShift = std::countr_zero(unsigned{C::kTileN / kPieceChannels});
    const int shift = kUngatedShift - int{next_input_of(schedule).activation.gated};
    const uint32_t count = lesser(tokens - first, Staged::kTokens);
    // All threads take every turn. If ptxas could not see that, it would keep nothing in uniform
    // registers, not even in the main loop.
#pragma unroll 1
    for (uint32_t turn = 0; turn < count << shift; turn += C::kThreads) {
      const NextInput next = next_input_of(schedule);
      const uint32_t piece = turn + thread_id();
      const uint32_t token = piece >> shift;
      const uint32_t in_tile = (piece - (token << shift)) * kPieceChannels;
      const auto channel =
          static_cast<int>((work.first_column >> int{next.activation.interleaved}) + in_tile);
      Channels values = {};
      staged.activate(next.activation, terms, first + lesser(token, count - 1), in_tile, values);
      store_channels<C>(next, values, work.first_token + first + token, channel,
                        token < count && channel < next.channels, work.expert);
    }
  }
}

// Every wave calls this, though only the first along K have the sums. `order` is that of the tile's
// columns, and `buffers` are kBytes of shared memory that the main loop is done with.
template <typename C, size_t kBytes, typename Sums, typename Terms>
CK_DEVICE void finish_tile(Sums& sums, const Terms& terms, RowPermutation order, Work work,
                           const Schedule& schedule, void* buffers) {
  if (__builtin_expect(arguments_in_place(schedule).next.channels == 0, true)) {
    if (C::wave_k() != 0) return;
    terms.restore(work, order);
    sums.apply(terms, C::first_wave_column(), C::first_wave_token());
    sums.store(order, work, C::first_wave_column(), C::first_wave_token());
  } else {
    terms.restore(work, order);
    store_next_input<C>(sums, terms, work, schedule,
                        *static_cast<StagedSums<C::kTileM, C::kTileN, kBytes>*>(buffers));
  }
}

}  // namespace torch_ck::gpu::tile
