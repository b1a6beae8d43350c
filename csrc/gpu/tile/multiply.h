// What a wave does with one step of K: widens its weights, multiplies them by every token, and
// applies the scales. A `step` counts from the start of the stage.
#pragma once

#include <type_traits>

#include "gpu/tile/epilogue.h"
#include "gpu/tile/group_values.h"
#include "gpu/tile/staging.h"

namespace torch_ck::gpu::tile {

// What the waves of a block share of one stage.
template <typename C>
struct StageBuffer {
  template <bool kOfRows, int kCount>
  using Scales = std::conditional_t<C::kMicroscaled, MicroscaleStage<C, kOfRows>,
                                    GroupValueStage<C, kCount, false>>;
  using TokenScales = Scales<false, C::kTokens>;
  using RowScales = Scales<true, C::kRows / C::kRowsToAScale>;
  using Zeros = GroupValueStage<C, C::kHasZeros ? C::kRows : 1, true>;

  typename ActivationStage<C>::Buffer activations;
  typename TokenScales::Buffer token_scales;
  typename RowScales::Buffer row_scales;
  typename Zeros::Buffer zeros;
};

// What a wave keeps to itself.
template <typename C>
struct WaveStage {
  typename WeightStage<C>::Codes codes;
  uint32_t left;          // of the slice's K, counting this stage
  bool scales_are_usual;  // if they are folded
};

template <typename C>
class Multiplier {
  static constexpr Math kMath = C::kMath;
  static constexpr int kTokenTiles = C::kTokens / Lanes::kTokens;

  using Buffer = StageBuffer<C>;
  using Stage = WaveStage<C>;
  using Codes = typename C::WeightCodes;
  using Runs = typename C::WeightRuns;
  using Partials = typename Atom<kMath>::Sum[C::kRowTiles][kResults];

 public:
  using Sums = WaveSums<C::kTokens, C::kRowTiles>;

  // Calls `walk` once, with a function that multiplies a Buffer and a Stage.
  //
  // A choice that is made here costs a copy of the main loop. That pays where few tokens leave
  // widening most of the work, and where the choice would otherwise copy the sums.
  template <typename Walk>
  CK_DEVICE void run(const GemmProblem& problem, const WideningTable<kMath>& table, Walk walk) {
    const auto walk_steps = [&](auto multiply) {
      walk([&](const Buffer& buffer, const Stage& stage) {
#pragma unroll
        for (int i = 0; i < C::kSteps && !is_past(i, stage.left); ++i) {
          multiply(buffer, step_of(i), stage.codes.steps[i]);
        }
      });
    };
    const auto walk_with = [&](auto with_widener, auto multiply) {
      walk_steps([&](const Buffer& buffer, int step, const Codes& codes) {
        Runs runs;
        with_widener([&](auto widen) { widen_step(buffer, step, codes, widen, runs); });
        multiply(buffer, step, runs);
      });
    };
    const auto any_format = [&](auto use) { with_widener(problem, table, use); };
    const auto scaled = [&](const auto&... arguments) { multiply_scaled(arguments...); };
    if constexpr (C::kScaling == Scaling::kHardware) {
      walk_steps([&](const auto&... arguments) { multiply_microscaled(arguments...); });
    } else if constexpr (C::kScaling == Scaling::kFolded) {
      walk([&](const auto&... arguments) { multiply_folded(arguments...); });
    } else if constexpr (C::kTokens <= 16) {
      any_format([&](auto widen) { walk_with([&](auto use) { use(widen); }, scaled); });
    } else if constexpr (C::kWidensBytes && !C::kHasTokenScales) {
      if (problem.b_scale.varies_along_k() || problem.k > longest_chain(kArchitecture)) {
        walk_with(any_format, scaled);
      } else {
        walk_with(any_format, [&](const auto&... arguments) { multiply_chained(arguments...); });
      }
    } else {
      walk_with(any_format, scaled);
    }

    constexpr float kDivisor = C::kScaling == Scaling::kFolded ? kMxfp4Divisor
                               : C::kWidensNibbles             ? kNibbleDivisor<kMath>
                                                               : 1;
#pragma unroll
    for (auto& token : sums.tokens) {
#pragma unroll
      for (float& sum : token.value) sum *= kDivisor;
    }
  }

  Sums sums{};

 private:
  static CK_DEVICE int step_of(int wave_step) { return C::wave_k() * C::kSteps + wave_step; }

  // Slices end on whole K blocks, and a stage may be longer than one. The branch also keeps the
  // compiler from spilling with groups of 32. With longer ones it costs more than it saves.
  static CK_DEVICE bool is_past(int wave_step, uint32_t left) {
    const uint32_t k = wave_step * C::kStep;
    return C::kGroup < kBlockK && k > 0 && k % kBlockK == 0 && k >= left;
  }

  static CK_DEVICE int operand_row(int tile, int i) {
    return C::first_wave_row() + tile * kTileRows + Lanes::operand_row() + i;
  }

  // Calls `use` with a function that turns a word of weights into what the instruction takes. That
  // function is also shown the word's zero point.
  template <typename Use>
  static CK_DEVICE void with_widener(const GemmProblem& problem, const WideningTable<kMath>& table,
                                     Use use) {
    const Format format = problem.b.format;
    if constexpr (C::kWidensBytes) {
      with_byte_widener(format, table, [&](auto widen) {
        use([&](uint32_t word, const uint8_t&) { return widen(word); });
      });
    } else if constexpr (C::kWidensToFp8) {
      const Words<4> codes = fp8_codes_of(format);
      use([&](uint32_t word, const uint8_t&) { return look_up_nibbles(word, codes); });
    } else if constexpr (!C::kWidensNibbles) {
      use([](uint32_t word, const uint8_t&) { return Words<1>{word}; });
    } else if (format == Format::kFp4) {
      use([](uint32_t word, const uint8_t&) { return widen_fp4<kMath>(word); });
    } else if (!problem.b_zero.present()) {
      use([](uint32_t word, const uint8_t&) { return widen_int4<kMath>(word, kInt4DefaultZero); });
    } else {
      use([](uint32_t word, const uint8_t& zero) { return widen_int4<kMath>(word, zero); });
    }
  }

  // `widen` is told each word's tile, row and piece.
  template <typename Widen>
  static CK_DEVICE void widen_words(const Codes& codes, Runs& runs, Widen widen) {
#pragma unroll
    for (int tile = 0; tile < C::kRowTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Lanes::kOperandRows; ++i) {
#pragma unroll
        for (int word = 0; word < C::kCodeWords; ++word) {
          runs[tile][i].set_part(word,
                                 widen(codes[tile][i][word], tile, i, 4 * word / C::kPieceBytes));
        }
      }
    }
  }

  template <typename Widen>
  static CK_DEVICE void widen_step(const Buffer& buffer, int step, const Codes& codes, Widen widen,
                                   Runs& runs) {
    widen_words(codes, runs, [&](uint32_t word, int tile, int i, int /*piece*/) {
      return widen(word, buffer.zeros.codes[C::kHasZeros ? operand_row(tile, i) : 0][step]);
    });
  }

  // The E8M0 codes of a lane's pieces, in the halves of a word. Only NVIDIA's lanes have two.
  static CK_DEVICE uint32_t piece_scales(const Buffer& buffer, int step, int tile, int i) {
    static_assert(C::kPieces == 1 || (C::kPieces == 2 && C::kStep == 4 * C::kGroup));
    const uint32_t group = Lanes::group() * C::kPieceBytes / kChunkBytes;
    return pick_e8m0(buffer.row_scales.words[step][operand_row(tile, i)][0], group);
  }

  // A piece lies within one group, whose scale therefore goes into the weights.
  CK_DEVICE void multiply_folded(const Buffer& buffer, const Stage& stage) {
    const auto widen = [&](auto is_usual, int s, Runs& runs) {
      widen_words(stage.codes.steps[s], runs, [&](uint32_t word, int tile, int i, int piece) {
        const uint32_t scales = piece_scales(buffer, step_of(s), tile, i);
        return widen_mxfp4<decltype(is_usual)::value>(word, scales, piece);
      });
    };
    const auto choose = [&](auto use) {
      __builtin_expect(stage.scales_are_usual, true) ? use(std::true_type{})
                                                     : use(std::false_type{});
    };
    const auto multiply_steps = [&](auto widen_runs) {
#pragma unroll
      for (int s = 0; s < C::kSteps && !is_past(s, stage.left); ++s) {
        Runs runs;
        widen_runs(s, runs);
        multiply_chained(buffer, step_of(s), runs);
      }
    };
    // NVIDIA's compiler mingles widening and multiplying if the branch goes around both. AMD's
    // would copy the sums.
    if constexpr (is_nvidia(kArchitecture)) {
      choose([&](auto is_usual) {
        multiply_steps([&](int s, Runs& runs) { widen(is_usual, s, runs); });
      });
    } else {
      multiply_steps(
          [&](int s, Runs& runs) { choose([&](auto is_usual) { widen(is_usual, s, runs); }); });
    }
  }

  // The instruction adds to the sums itself.
  CK_DEVICE void multiply_chained(const Buffer& buffer, int step, const Runs& weights) {
    typename C::Run tokens[2] = {buffer.activations.read(0, step)};
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      if (t + 1 < kTokenTiles) tokens[1 - t % 2] = buffer.activations.read(t + 1, step);
      Partials chained;
      for_each_result([&](int tile, int i) { chained[tile][i] = sums.at(t, tile, i); });
      if (kTokenTiles > 1) keep_order();
      accumulate_runs<kMath>(weights, tokens[t % 2], chained);
      for_each_result([&](int tile, int i) { sums.at(t, tile, i) = chained[tile][i]; });
      if (kTokenTiles > 1) keep_order();
    }
  }

  // The step is summed from zero, then scaled and added.
  CK_DEVICE void multiply_scaled(const Buffer& buffer, int step, const Runs& weights) {
    float row_scales[C::kRowTiles][Lanes::kRun];
#pragma unroll
    for (int tile = 0; tile < C::kRowTiles; ++tile) {
      const int first = (C::first_wave_row() + tile * kTileRows) / C::kRowsToAScale;
#pragma unroll
      for (int i = 0; i < Lanes::kRun; ++i) {
        const int within = C::kRowsToAScale == 1 ? Lanes::result_row() + i : 0;
        row_scales[tile][i] = buffer.row_scales.values[step][first + within];
      }
    }

    // While one tile of tokens is multiplied, the next is read and the one before is scaled.
    typename C::Run tokens[2] = {buffer.activations.read(0, step)};
    Partials partials[2];
    float token_scales[2][Lanes::kResultTokens];
#pragma unroll
    for (int t = 0; t <= kTokenTiles; ++t) {
      const int now = t % 2;
      const int other = 1 - now;
      if (t + 1 < kTokenTiles) tokens[other] = buffer.activations.read(t + 1, step);
      if (t < kTokenTiles) {
#pragma unroll
        for (int i = 0; i < Lanes::kResultTokens; ++i) {
          token_scales[now][i] = token_scale(buffer, step, t, i);
        }
        if (kTokenTiles > 1) keep_order();
        multiply_runs<kMath>(weights, tokens[now], partials[now]);
      }
      if (t > 0) {
        for_each_result([&](int tile, int i) {
          const float scale = row_scales[tile][i / Lanes::kResultTokens] *
                              token_scales[other][i % Lanes::kResultTokens];
          sums.add(t - 1, tile, i, static_cast<float>(partials[other][tile][i]), scale);
        });
      }
      if (kTokenTiles > 1) keep_order();
    }
  }

  // One instruction takes the whole step with its four scales a side, and adds to the sums itself.
  CK_DEVICE void multiply_microscaled(const Buffer& buffer, int step, const Codes& weights) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const typename C::Run tokens = buffer.activations.read(t, step);
      const int token = t * Lanes::kTokens + Lanes::operand_token();
#pragma unroll
      for (int tile = 0; tile < C::kRowTiles; ++tile) {
        MicroscaledAtom<kMath>::multiply(
            weights[tile][0], buffer.row_scales.codes(step, operand_row(tile, 0)), tokens,
            buffer.token_scales.codes(step, token), &sums.at(t, tile, 0));
      }
    }
  }

  static CK_DEVICE float token_scale(const Buffer& buffer, int step, int tile, int i) {
    if constexpr (C::kHasTokenScales) {
      return buffer.token_scales.values[step][tile * Lanes::kTokens + Lanes::result_token() + i];
    } else {
      return 1;
    }
  }

  template <typename Use>
  static CK_DEVICE void for_each_result(Use use) {
#pragma unroll
    for (int i = 0; i < C::kRowTiles * kResults; ++i) use(i / kResults, i % kResults);
  }
};

}  // namespace torch_ck::gpu::tile
