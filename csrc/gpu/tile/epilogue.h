// From a wave's sums to the output: the scales that do not vary along K, the bias, and vector
// stores straight from registers.
#pragma once

#include "core/epilogue.h"
#include "gpu/platform/convert.h"
#include "gpu/tile/work.h"

namespace torch_ck::gpu::tile {

struct alignas(16) KeptWork {
  Work work;
  RowPermutation permutation;
};

// Lives in shared memory. It is filled before the main loop, which hides the loads.
//
// With kKeepsWork it also carries the Work through the main loop, which spares the registers that
// NVIDIA and CDNA lack. RDNA has scalar registers for it, and lacks vector ones in the epilogue.
template <int kTileM, int kTileN, bool kKeepsWork = is_nvidia(kArchitecture) || kWaveSize == 64>
struct alignas(16) EpilogueTerms {
  // Each part is a whole number of waves long, so that a wave decodes one format at a time.
  static constexpr int kColumnScales = round_up(kTileM, kWaveSize);
  static constexpr int kBiases = kColumnScales + round_up(kTileN, kWaveSize);
  static constexpr int kCount = kBiases + round_up(kTileN, kWaveSize);

  float values[kCount];              // the tokens' scales come first
  Words<sizeof(KeptWork) / 4> kept;  // shared memory takes no type with a constructor

  // A barrier must follow. `order` is that of the tile's columns. `scales_applied` says that the
  // main loop applies every scale.
  CK_DEVICE void fill(const GemmProblem& problem, const Work& work, RowPermutation order,
                      int threads, bool scales_applied = false) {
    if (kKeepsWork && thread_id() == 0) {
      kept = bit_cast<decltype(kept)>(KeptWork{work, order});
    }
#pragma unroll 1
    for (int first = wave_id() * kWaveSize; first < kCount; first += threads) {
      const bool is_token = first < kColumnScales;
      const bool is_bias = first >= kBiases;
      // Choosing among whole structs would move them to scratch memory.
      const auto pick = [=](auto token, auto column, auto bias) {
        return is_token ? token : is_bias ? bias : column;
      };
      const BlockValues& a = problem.a_scale;
      const BlockValues& b = problem.b_scale;
      const BlockValues& bias = problem.bias;
      BlockValues source{.data = pick(a.data, b.data, bias.data),
                         .row_stride = pick(a.row_stride, b.row_stride, bias.row_stride),
                         .format = pick(a.format, b.format, bias.format),
                         .row_shift = pick(a.row_shift, b.row_shift, bias.row_shift),
                         .k_shift = pick(a.k_shift, b.k_shift, bias.k_shift)};
      if (is_bias ? !work.adds_bias : scales_applied || source.varies_along_k()) {
        source.data = nullptr;
      }
      const int i = first + lane_id();
      const uint32_t index =
          is_token ? row_of_token(work, i)
                   : clamped_column(order, work, i - (is_bias ? kBiases : kColumnScales));
      const float outer = is_token || is_bias ? kNoScale : outer_scale_of(problem, index);
      values[i] = source.at(static_cast<int>(index), 0, is_bias ? kNoBias : kNoScale) * outer;
    }
  }

  // What fill() was given.
  CK_DEVICE void restore(Work& work, RowPermutation& order) const {
    if constexpr (kKeepsWork) {
      const auto both = bit_cast<KeptWork>(kept);
      work = both.work;
      work.out.data = in_global_memory(work.out.data);
      order = both.permutation;
    }
  }
};

// Writes `values` to a whole number of aligned vectors.
template <int kCount>
CK_DEVICE void store_vectors(void* address, Format format, const float (&values)[kCount]) {
  if (format == Format::kFloat32) {
    Words<kCount> words;
#pragma unroll
    for (int i = 0; i < kCount; ++i) words[i] = bit_cast<uint32_t>(values[i]);
    *static_cast<Words<kCount>*>(address) = words;
    return;
  }
  Words<kCount / 2> pairs;
  if (format == Format::kBFloat16) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      pairs[i] = round_pair<Math::kBFloat16>(values[2 * i], values[2 * i + 1]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      pairs[i] = round_pair<Math::kFloat16>(values[2 * i], values[2 * i + 1]);
    }
  }
  *static_cast<Words<kCount / 2>*>(address) = pairs;
}

// Moves every element one place down. A rolled loop can then take element 0 each time, where an
// index would send the array to scratch memory.
template <typename T, int kCount>
CK_DEVICE void shift_down(T (&array)[kCount]) {
#pragma unroll
  for (int i = 0; i + 1 < kCount; ++i) array[i] = array[i + 1];
}

// A lane's results for one token.
template <int kFragmentsN>
struct TokenSums {
  float value[kFragmentsN * Lanes::kRun];
};

// A lane's results for all of its tokens. Its columns come in runs of kRun consecutive ones.
template <int kWaveM, int kFragmentsN, int kRun = Lanes::kRun>
struct WaveSums {
  static constexpr int kLaneTokens = kWaveM / Lanes::kTokens * Lanes::kResultTokens;
  static constexpr int kLaneColumns = kFragmentsN * Lanes::kRun;

  TokenSums<kFragmentsN> tokens[kLaneTokens];

  CK_DEVICE float& at(int fm, int fn, int result) {
    return tokens[fm * Lanes::kResultTokens + result % Lanes::kResultTokens]
        .value[fn * Lanes::kRun + result / Lanes::kResultTokens];
  }

  // Fused by name, so that every token of a tile is rounded alike whatever the compiler prefers.
  CK_DEVICE void add(int fm, int fn, int result, float partial, float scale) {
    float& sum = at(fm, fn, result);
    sum = __builtin_fmaf(partial, scale, sum);
  }

  // `first_column` and `first_token` are the wave's, within the tile.
  template <typename Terms>
  CK_DEVICE void apply(const Terms& terms, int first_column, int first_token) {
    first_column += lane_column();
#pragma unroll
    for (int t = 0; t < kLaneTokens; ++t) {
      const float token_scale = terms.values[first_token + token_of(t)];
#pragma unroll
      for (int r = 0; r < kLaneColumns; ++r) {
        const float* column = terms.values + first_column + column_of(r);
        tokens[t].value[r] =
            finish(tokens[t].value[r], {column[Terms::kColumnScales], column[Terms::kBiases]},
                   token_scale);
      }
    }
  }

  // Copies the sums of those tokens that `staging` takes in this round.
  template <typename Staging>
  CK_DEVICE void stage(Staging& staging, int round, int first_column, int first_token) const {
    constexpr int kCount = lesser(kRun, 4);
#pragma unroll
    for (int t = 0; t < kLaneTokens; ++t) {
      const int fragment = first_token + t / Lanes::kResultTokens * Lanes::kTokens;
      if (fragment / Staging::kTokens != round) continue;
#pragma unroll
      for (int r = 0; r < kLaneColumns; r += kCount) {
        Words<kCount> run;
#pragma unroll
        for (int i = 0; i < kCount; ++i) run[i] = bit_cast<uint32_t>(tokens[t].value[r + i]);
        staging.write(fragment % Staging::kTokens, token_of(t % Lanes::kResultTokens),
                      first_column + lane_column() + column_of(r), run);
      }
    }
  }

  CK_DEVICE void store(RowPermutation permutation, Work work, int first_column, int first_token) {
    work.first_token += first_token;
    const TileOrder order{permutation};
    const uint32_t position = work.first_column + first_column + lane_column();
    const int bytes = size_of(work.out.format);
    const bool vectors_fit =
        order.column(position + column_of(kLaneColumns - 1)) < work.column_end &&
        is_aligned(work.out.data, 16) && work.out.row_stride * bytes % 16 == 0;
    if (vectors_fit && permutation.log2_repeats < kRuns) {
      // One choice for all stores. A decode tile would spend longer on branches than on storing.
      const auto store_as = [&](Format format) {
        if (kRuns == 2 && !permutation.is_identity()) {
          store_wide(work, format, order.column(position), true);
        } else {
          store_wide(work, format, order.column(position), false);
        }
      };
      if (work.out.format == Format::kFloat32) {
        store_as(Format::kFloat32);
      } else if (work.out.format == Format::kBFloat16) {
        store_as(Format::kBFloat16);
      } else {
        store_as(Format::kFloat16);
      }
    } else {
      store_each(work, order, position);
    }
  }

 private:
  static constexpr int kRuns = kLaneColumns / kRun;

  static CK_DEVICE int token_of(int index) {
    return index / Lanes::kResultTokens * Lanes::kTokens + Lanes::result_token() +
           index % Lanes::kResultTokens;
  }

  static CK_DEVICE int lane_column() { return Lanes::result_row() * (kRun / Lanes::kRun); }
  static CK_DEVICE int column_of(int index) { return index / kRun * kTileRows + index % kRun; }

  // With two repeats of permuteN, two runs interleave into one of twice the length.
  CK_DEVICE void store_wide(const Work& work, Format format, uint32_t column,
                            bool interleaved) const {
    static_assert(kRuns <= 2);
    const Output& out = work.out;
    const int bytes = size_of(format);
    const uint32_t first_token = work.first_token + token_of(0);
    uint8_t* const first = static_cast<uint8_t*>(out.data) +
                           (work.out_origin + first_token * out.row_stride + column) * bytes;
#pragma unroll
    for (int t = 0; t < kLaneTokens; ++t) {
      const int step = token_of(t) - token_of(0);
      if (first_token + step >= work.token_end) break;
      uint8_t* const address = first + step * out.row_stride * bytes;
      const auto& values = tokens[t].value;
      if (kRuns == 2 && interleaved) {
        float run[kLaneColumns];
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i) run[i] = values[i % kRuns * kRun + i / kRuns];
        store_vectors(address, format, run);
        continue;
      }
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        float run[kRun];
#pragma unroll
        for (int i = 0; i < kRun; ++i) run[i] = values[r * kRun + i];
        store_vectors(address + r * kTileRows * bytes, format, run);
      }
    }
  }

  // For ragged edges, unaligned outputs and the other permutations.
  CK_DEVICE void store_each(const Work& work, TileOrder order, uint32_t position) {
#pragma unroll 1
    for (int t = 0; t < kLaneTokens && work.first_token + token_of(t) < work.token_end; ++t) {
      const int64_t origin =
          work.out_origin + (work.first_token + token_of(t)) * work.out.row_stride;
#pragma unroll 1
      for (int r = 0; r < kLaneColumns; ++r) {
        const uint32_t column = order.column(position + column_of(r));
        if (column < work.column_end) work.out.store(0, origin + column, tokens[0].value[0]);
        shift_down(tokens[0].value);
      }
      shift_down(tokens);
    }
  }
};

}  // namespace torch_ck::gpu::tile
