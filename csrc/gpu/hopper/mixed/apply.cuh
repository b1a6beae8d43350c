// How the mixed kernel's math warps apply the scales in their tables: to the weights or, where that
// would leave the 16-bit format's range, to the sums.
#pragma once

#include <cstdint>

#include "gpu/hopper/mixed/block.cuh"

namespace torch_ck::gpu::hopper::mixed {

// What a thread knows of its two rows of B, besides their sums.
struct Rows {
  float units[2] = {1, 1};    // what 1 stands for in the sums
  uint32_t extremes[2] = {};  // for Fp8Decoder

  // Moves the sums to the units of a kRescaled entry.
  template <int kCount>
  __device__ void rescale(float (&sums)[kCount], uint32_t mantissas) {
    float ratios[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float mantissa = __uint_as_float(prmt(mantissas, 0x3F, row == 0 ? 0x4105 : 0x4325));
      ratios[row] = units[row] * rcp_approx(mantissa);
      units[row] = mantissa;
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) sums[j] *= ratios[j / 2 % 2];
    fence_registers(sums);
  }

  // A weight that is not finite spoils its whole row, which four lanes share.
  __device__ void spread_nans(const Fp8Decoder& decoder) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t lanes = __ballot_sync(kAllLanes, decoder.saw_special(extremes[row]));
      if ((lanes >> (lane_index() & ~3) & 15) != 0) units[row] = quiet_nan();
    }
  }
};

// A math warp's place along K, and in its ring of scale tables.
template <typename C>
struct Steps {
  __device__ Steps(const Groups& groups, typename Storage<C>::OwnTables& tables, BlockRange range)
      : groups(groups), tables(tables), range(range) {}

  [[nodiscard]] __device__ bool are_left() const { return step < range.end; }

  __device__ void start_tile() {
    step = range.begin;
    if (groups.scaling != Scaling::kNone) open_table(step & groups.table_steps - 1);
  }

  template <Scaling kScaling>
  __device__ void advance() {
    ++step;
    if constexpr (kScaling != Scaling::kNone) {
      entries += groups.step_bytes;
      offsets += groups.step_bytes / 2;
      if ((step & groups.table_steps - 1) != 0 && are_left()) return;
      ptx::mbarrier_arrive(&tables.empty[at.stage]);
      at.advance();
      if (are_left()) open_table(0);
    }
  }

  __device__ void open_table(int first_step) {
    if constexpr (C::kConverts) {
      const uint32_t bytes = first_step * groups.step_bytes;
      entries = shared_address(tables.ring[at.stage].entries) + bytes;
      offsets = shared_address(tables.ring[at.stage].offsets) + bytes / 2;
      mbarrier_wait(&tables.full[at.stage], at.phase);
      in_window = uniform(tables.in_window[at.stage]);
    }
  }

  const Groups& groups;
  typename Storage<C>::OwnTables& tables;
  BlockRange range;
  Cursor<kTables> at;
  int step = 0;
  int in_window = 1;     // as a bool, the warp would wait for its load at once
  uint32_t entries = 0;  // the addresses of the step's first ones
  uint32_t offsets = 0;
};

template <typename Value>
__device__ Value load_shared(uint32_t address) {
  return *static_cast<const Value*>(__cvta_shared_to_generic(address));
}

// A thread's entry of a table, as Table describes it.
struct Entry {
  uint4 words;
  uint32_t offsets;
};

template <Format kB, Scaling kScaling, typename C>
__device__ Entry read_entry(const Steps<C>& steps, uint32_t bytes, uint32_t pair) {
  constexpr Format kMath = C::kMath;
  Entry entry = {};
  if constexpr (kScaling == Scaling::kPacked) {
    entry.words = ld_shared_v4(steps.entries + bytes + pair * 16);
  } else {
    const auto two = load_shared<uint2>(steps.entries + bytes + pair * 8);
    entry.words = {two.x, two.y};
    if constexpr (kB == Format::kInt4 && !scales_bare_nibbles(kMath, kScaling)) {
      entry.offsets = load_shared<uint32_t>(steps.offsets + bytes / 2 + pair * 4);
    }
  }
  return entry;
}

// One row's share of the fragment for wgmma `i` of a step: converted, and times the group's scale.
template <Format kMath, Format kB, Scaling kScaling, int kGroup, int kBits>
__device__ __forceinline__ void scaled_row(Fragment& fragment, const Arguments& args,
                                           const Codes<kBits>& codes, int i, int row,
                                           const Entry& entry, uint32_t selector,
                                           const Pair<kMath>& dithers, uint32_t& extremes) {
  const auto factor = both<kMath>(entry.words.x, row);
  const auto second = both<kMath>(entry.words.y, row);
  if constexpr (scales_bare_nibbles(kMath, kScaling)) {
    constexpr uint32_t kShares = power_bits(kMath, -4) << 16 | power_bits(kMath, 0);
    const auto factors = __hmul2(factor, bit_cast<Pair<kMath>>(kShares));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t nibbles = bare_nibbles(codes.word(row, i % 2 * 2 + half), selector);
      fragment.words[2 * half + row] = multiply_add<kMath>(nibbles, factors, second);
    }
    return;
  }
  convert_row<kMath, kB>(fragment, codes, i % 2, row, selector, both<kMath>(entry.offsets, row),
                         args.decoder);
  constexpr bool kMovesBits = is_fp8(kB) && kMath == Format::kBFloat16;
  if constexpr (kMovesBits) {
    Fp8Decoder::watch<kB>(extremes, fragment.words[row]);
    Fp8Decoder::watch<kB>(extremes, fragment.words[2 + row]);
  }
  if constexpr (kScaling == Scaling::kNone) {
    if (kMovesBits) multiply_row<kMath>(fragment, row, bit_cast<Pair<kMath>>(args.plain_factor));
  } else if constexpr (kScaling == Scaling::kPacked) {
    const uint32_t words[] = {entry.words.x, entry.words.y, entry.words.z, entry.words.w};
    const int group = i * 16 / kGroup % 4;
    multiply_row<kMath>(fragment, row, both<kMath>(words[2 * row + group / 2], group % 2));
  } else if constexpr (kScaling == Scaling::kDithered && kMath == Format::kBFloat16) {
    const Pair<kMath> rest = __hfma2(factor, dithers, second);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t& pair = fragment.words[2 * half + row];
      pair = multiply_add<kMath>(pair, factor,
                                 bit_cast<Pair<kMath>>(multiply_pair<kMath>(pair, rest)));
    }
  } else {
    multiply_row<kMath>(fragment, row, factor);
  }
}

// The fragment of B's plain values for wgmma `i` of a step.
template <Format kMath, Format kB, int kBits>
__device__ Fragment unscaled_fragment(const Arguments& args, Codes<kBits> codes, int i,
                                      uint32_t offsets, Rows& rows) {
  const Entry entry = {{args.plain_factor}, offsets};
  constexpr Scaling kByFactor = Scaling::kRescaled;
  Fragment fragments[2];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    scaled_row<kMath, kB, kByFactor, 16>(fragments[j / 2], args, codes, j / 2, j % 2, entry,
                                         lane_selector<kB, kMath>(), {}, rows.extremes[j % 2]);
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (i % 2 == 1) fragments[0].words[j] = fragments[1].words[j];
  }
  return fragments[0];
}

// For a table with a scale outside the window. Each 16 of K is multiplied unscaled, a few rows of A
// at a time, and its product is scaled in fp32.
template <typename C>
__device__ __forceinline__ void run_step_in_fp32(Reader<C>& reader, typename C::Sums& sums,
                                                 Rows& rows, Steps<C>& steps) {
  constexpr Format kMath = C::kMath;
  constexpr int kPartM = C::kTileM > 128 && !C::kIsLargest ? 32 : 16;
  const Arguments& args = reader.args;
  const Groups& groups = args.groups;
  const float gain = detail::power_of_two(groups.window.gain);
  const uint32_t pair = threadIdx.x % kGroupThreads / 4;
  const bool is_packed = groups.scaling == Scaling::kPacked;
#pragma unroll 1
  for (int i = 0; i < kStepWgmmas; ++i) {
    // The other warp groups may be in the fast loop, and count on their turns.
    if (i % C::kTurnWgmmas == 0) {
      reader.begin_turn();
      reader.end_turn();
    }
    if (i % C::kStageWgmmas == 0) reader.wait_until_full();
    const uint32_t bytes = groups.entry_offsets[i];
    float scales[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t entry = steps.entries + bytes + pair * (is_packed ? 16 : 8);
      const float scale =
          is_packed ? decode(Format::kE8M0, load_shared<uint16_t>(entry + row * 8 + i % 8 / 2 * 2))
                    : load_shared<float>(entry + row * 4);
      scales[row] = scale * (gain * rcp_approx(rows.units[row]));
    }
    const auto codes = reader.template read_codes<false>(i);
    Fragment fragment;
    if constexpr (C::kBBits == 4) {
      fragment = args.b_format == Format::kFp4
                     ? unscaled_fragment<kMath, Format::kFp4>(args, codes, i, 0, rows)
                     : unscaled_fragment<kMath, Format::kInt4>(
                           args, codes, i,
                           load_shared<uint32_t>(steps.offsets + bytes / 2 + pair * 4), rows);
    } else if (args.b_format == Format::kInt8) {
      fragment = unscaled_fragment<kMath, Format::kInt8>(args, codes, i, 0, rows);
    } else if (kMath == Format::kFloat16 || args.b_format == Format::kE4M3) {
      fragment = unscaled_fragment<kMath, Format::kE4M3>(args, codes, i, 0, rows);
    } else {
      fragment = unscaled_fragment<kMath, Format::kE4M3Fnuz>(args, codes, i, 0, rows);
    }

    float product[kPartM / 2] = {};
    fence_registers(product);
#pragma unroll
    for (int first_row = 0; first_row < C::kTileM; first_row += kPartM) {
      wgmma_fence();
      // If ptxas saw that each part starts afresh, it would hold all their products at once.
      wgmma<kMath>(product, fragment, reader.a_descriptor(reader.at.stage, i, first_row),
                   hidden_zero(args));
      wgmma_commit_group();
      wgmma_wait_group<0>(product);
#pragma unroll
      for (int j = 0; j < kPartM / 2; ++j)
        sums[first_row / 2 + j] += product[j] * scales[j / 2 % 2];
    }
    if ((i + 1) % C::kStageWgmmas == 0) {
      reader.release(reader.at.stage);
      reader.at.advance();
    }
  }
  steps.template advance<Scaling::kFolded>();
}

}  // namespace torch_ck::gpu::hopper::mixed
