// What a wave does with one stage: widens its weights, multiplies them by every token, and
// applies the scales. A `step` counts from the start of the stage.
#pragma once

#include <type_traits>

#include "gpu/tile/double_buffered/group_values.h"
#include "gpu/tile/double_buffered/staging.h"
#include "gpu/tile/epilogue.h"

namespace torch_ck::gpu::tile {

template <Math kMath, typename Use>
CK_DEVICE void with_quickest_widener(Format format, const auto& table, Use use) {
  if constexpr (is_nvidia(kArchitecture)) {
    with_computing_widener<kMath>(format, use);
  } else {
    with_byte_widener(format, table, use);
  }
}

// What the waves of a block share of one stage.
template <typename C>
struct StageBuffer {
  template <bool kOfColumns, int kCount>
  using Scales = std::conditional_t<C::kMicroscaled, MicroscaleStage<C, kOfColumns>,
                                    GroupValueStage<C, kCount, false>>;
  using TokenScales = Scales<false, C::kTileM>;
  using ColumnScales = Scales<true, C::kTileN / C::kColumnsPerScale>;
  using Zeros = GroupValueStage<C, C::kHasZeros ? C::kTileN : 1, true>;

  ActivationBuffer<C> activations;
  typename TokenScales::Buffer token_scales;
  typename ColumnScales::Buffer column_scales;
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
  static constexpr int kFragmentsM = C::kFragmentsM;

  using Buffer = StageBuffer<C>;
  using Stage = WaveStage<C>;
  using Codes = typename C::WeightCodes;
  using Fragments = typename C::WeightFragments;
  using Partials = typename Atom<kMath>::Sum[C::kFragmentsN][kResults];

 public:
  using Sums = WaveSums<C::kTileM, C::kFragmentsN>;

  using Table = std::conditional_t<C::kIsNvfp4, Nvfp4Table<kMath>, WideningTable<kMath>>;

  // Calls `use` with a function that turns a word of weights into what the instruction takes. That
  // function is also shown the word's zero point.
  template <typename Use>
  static CK_DEVICE void with_widener(const GemmProblem& problem, const Table& table, Use use) {
    const Format format = problem.b.format;
    if constexpr (C::kWidensBytes) {
      with_quickest_widener<kMath>(format, table, [&](auto widen) {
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

  // With kChained the instruction adds to the sums itself, as no scale comes between.
  // `with_widener` is as above, or has made its choice already.
  template <bool kChained, typename WithWidener>
  CK_DEVICE void multiply(const Buffer& buffer, const Stage& stage, const Table& table,
                          WithWidener with_widener) {
    if constexpr (C::kScaling == Scaling::kFolded && !C::kIsNvfp4) multiply_mxfp4(buffer, stage);
#pragma unroll
    for (int i = 0; i < C::kSteps && !is_past(i, stage.left); ++i) {
      const Codes& codes = stage.codes.steps[i];
      if constexpr (C::kScaling == Scaling::kHardware) {
        multiply_microscaled(buffer, step_of(i), codes);
      } else if constexpr (C::kIsNvfp4) {
        multiply_nvfp4(buffer, step_of(i), codes, table);
      } else if constexpr (!C::kMicroscaled) {
        Fragments weights;
        with_widener([&](auto widen) { widen_step(buffer, step_of(i), codes, widen, weights); });
        if constexpr (kChained) {
          multiply_chained(buffer, step_of(i), weights);
        } else {
#pragma unroll
          for (int part = 0; part < C::kStepGroups; ++part) {
            multiply_scaled(buffer, step_of(i), part, weights);
          }
        }
      }
    }
  }

  // Some weights widen to a fixed fraction of their value.
  CK_DEVICE void restore_magnitude() {
    constexpr float kDivisor = C::kIsNvfp4                       ? kNvfp4Divisor
                               : C::kScaling == Scaling::kFolded ? kMxfp4Divisor
                               : C::kWidensNibbles               ? kNibbleDivisor<kMath>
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

  static CK_DEVICE int operand_column(int fn, int i) {
    return C::first_wave_column() + fn * kTileRows + Lanes::operand_row() + i;
  }

  // `widen` is told each word's fragment, column and number.
  template <typename Widen>
  static CK_DEVICE void widen_words(const Codes& codes, Fragments& fragments, Widen widen) {
#pragma unroll
    for (int fn = 0; fn < C::kFragmentsN; ++fn) {
#pragma unroll
      for (int i = 0; i < Lanes::kOperandRows; ++i) {
#pragma unroll
        for (int word = 0; word < C::kCodeWords; ++word) {
          fragments[fn][i].set_part(word, widen(codes[fn][i][word], fn, i, word));
        }
      }
    }
  }

  template <typename Widen>
  static CK_DEVICE void widen_step(const Buffer& buffer, int step, const Codes& codes, Widen widen,
                                   Fragments& fragments) {
    widen_words(codes, fragments, [&](uint32_t word, int fn, int i, int number) {
      const auto& zeros = buffer.zeros.codes[C::kHasZeros ? operand_column(fn, i) : 0];
      if constexpr (C::kStepGroups == 1) {
        return widen(word, zeros[step]);
      } else {
        word = part_groups(codes[fn][i])[number];
        auto wide = widen(word, zeros[2 * step]);
        // A word of nibbles now holds both groups.
        if constexpr (C::kWidensNibbles) {
          wide.set_part(1, widen(word, zeros[2 * step + 1]).template part<2>(1));
        }
        return wide;
      }
    });
  }

  // The E8M0 codes of a lane's pieces, in the halves of a word. Only NVIDIA's lanes have two.
  static CK_DEVICE uint32_t piece_scales(const Buffer& buffer, int step, int fn, int i) {
    static_assert(C::kPieces == 1 || (C::kPieces == 2 && C::kStep == 4 * C::kGroup));
    const uint32_t group = Lanes::group() * C::kPieceBytes / kChunkBytes;
    return pick_e8m0(buffer.column_scales.words[step][operand_column(fn, i)][0], group);
  }

  // A piece lies within one group, whose scale therefore goes into the weights.
  CK_DEVICE void multiply_mxfp4(const Buffer& buffer, const Stage& stage) {
    const auto widen = [&](auto is_usual, int s, Fragments& fragments) {
      widen_words(stage.codes.steps[s], fragments, [&](uint32_t word, int fn, int i, int number) {
        const uint32_t scales = piece_scales(buffer, step_of(s), fn, i);
        return widen_mxfp4<decltype(is_usual)::value>(word, scales, 4 * number / C::kPieceBytes);
      });
    };
    const auto choose = [&](auto use) {
      __builtin_expect(stage.scales_are_usual, true) ? use(std::true_type{})
                                                     : use(std::false_type{});
    };
    const auto multiply_steps = [&](auto widen_fragments) {
#pragma unroll
      for (int s = 0; s < C::kSteps && !is_past(s, stage.left); ++s) {
        Fragments fragments;
        widen_fragments(s, fragments);
        multiply_chained(buffer, step_of(s), fragments);
      }
    };
    // NVIDIA's compiler mingles widening and multiplying if the branch goes around both. AMD's
    // would copy the sums.
    if constexpr (is_nvidia(kArchitecture)) {
      choose([&](auto is_usual) {
        multiply_steps([&](int s, Fragments& fragments) { widen(is_usual, s, fragments); });
      });
    } else {
      multiply_steps([&](int s, Fragments& fragments) {
        choose([&](auto is_usual) { widen(is_usual, s, fragments); });
      });
    }
  }

  // Two words of weights share a scale.
  CK_DEVICE void multiply_nvfp4(const Buffer& buffer, int step, const Codes& codes,
                                const Table& table) {
    constexpr int kPieceGroups = C::kPieceBytes / 8;
    Fragments weights;
    widen_words(codes, weights, [&](uint32_t word, int fn, int i, int number) {
      const int piece = number / 2 / kPieceGroups * Lanes::kGroups + Lanes::group();
      const uint32_t group = step * C::kStep / C::kGroup + piece * kPieceGroups;
      const uint8_t* scales = buffer.column_scales.codes(group / 4, operand_column(fn, i));
      return widen_nvfp4<kMath>(word, table.factors[scales[group % 4 + number / 2 % kPieceGroups]]);
    });
    multiply_chained(buffer, step, weights);
  }

  // The instruction adds to the sums itself.
  CK_DEVICE void multiply_chained(const Buffer& buffer, int step, const Fragments& weights) {
    typename C::Fragment tokens[2] = {buffer.activations.read(0, step)};
#pragma unroll
    for (int t = 0; t < kFragmentsM; ++t) {
      if (t + 1 < kFragmentsM) tokens[1 - t % 2] = buffer.activations.read(t + 1, step);
      Partials chained;
      for_each_result([&](int fn, int i) { chained[fn][i] = sums.at(t, fn, i); });
      if (kFragmentsM > 1) keep_order();
      accumulate_runs<kMath>(weights, tokens[t % 2], chained);
      for_each_result([&](int fn, int i) { sums.at(t, fn, i) = chained[fn][i]; });
      if (kFragmentsM > 1) keep_order();
    }
  }

  // One group, which is `part` of the step, is summed from zero, then scaled and added.
  CK_DEVICE void multiply_scaled(const Buffer& buffer, int step, int part,
                                 const Fragments& fragments) {
    constexpr int kWords = C::kFragmentWords / C::kStepGroups;
    const int group = step * C::kStepGroups + part;
    Words<kWords> weights[C::kFragmentsN][Lanes::kOperandRows];
    float column_scales[C::kFragmentsN][Lanes::kRun];
#pragma unroll
    for (int fn = 0; fn < C::kFragmentsN; ++fn) {
#pragma unroll
      for (int i = 0; i < Lanes::kOperandRows; ++i) {
        weights[fn][i] = fragments[fn][i].template part<kWords>(part);
      }
      const int first = (C::first_wave_column() + fn * kTileRows) / C::kColumnsPerScale;
#pragma unroll
      for (int i = 0; i < Lanes::kRun; ++i) {
        const int within = C::kColumnsPerScale == 1 ? Lanes::result_row() + i : 0;
        column_scales[fn][i] = buffer.column_scales.values[group][first + within];
      }
    }

    // While one fragment of tokens is multiplied, the next is read and the one before is scaled.
    typename C::Fragment tokens[2] = {buffer.activations.read(0, step)};
    Partials partials[2];
    float token_scales[2][Lanes::kResultTokens];
#pragma unroll
    for (int t = 0; t <= kFragmentsM; ++t) {
      const int now = t % 2;
      const int other = 1 - now;
      if (t + 1 < kFragmentsM) tokens[other] = buffer.activations.read(t + 1, step);
      if (t < kFragmentsM) {
#pragma unroll
        for (int i = 0; i < Lanes::kResultTokens; ++i) {
          token_scales[now][i] = token_scale(buffer, group, t, i);
        }
        if (kFragmentsM > 1) keep_order();
        multiply_runs<kMath>(weights, tokens[now].template part<kWords>(part), partials[now]);
      }
      if (t > 0) {
        for_each_result([&](int fn, int i) {
          const float scale = column_scales[fn][i / Lanes::kResultTokens] *
                              token_scales[other][i % Lanes::kResultTokens];
          sums.add(t - 1, fn, i, static_cast<float>(partials[other][fn][i]), scale);
        });
      }
      if (kFragmentsM > 1) keep_order();
    }
  }

  // One instruction takes the whole step with its four scales a side, and adds to the sums itself.
  CK_DEVICE void multiply_microscaled(const Buffer& buffer, int step, const Codes& weights) {
#pragma unroll
    for (int t = 0; t < kFragmentsM; ++t) {
      const typename C::Fragment tokens = buffer.activations.read(t, step);
      const int token = t * Lanes::kTokens + Lanes::operand_token();
#pragma unroll
      for (int fn = 0; fn < C::kFragmentsN; ++fn) {
        using Atom = MicroscaledAtom<kMath>;
        Atom::multiply(weights[fn][0],
                       Atom::read_scales(buffer.column_scales.codes(step, operand_column(fn, 0))),
                       tokens, Atom::read_scales(buffer.token_scales.codes(step, token)),
                       &sums.at(t, fn, 0));
      }
    }
  }

  static CK_DEVICE float token_scale(const Buffer& buffer, int group, int fn, int i) {
    if constexpr (C::kHasTokenScales) {
      return buffer.token_scales.values[group][fn * Lanes::kTokens + Lanes::result_token() + i];
    } else {
      return 1;
    }
  }

  template <typename Use>
  static CK_DEVICE void for_each_result(Use use) {
#pragma unroll
    for (int i = 0; i < C::kFragmentsN * kResults; ++i) use(i / kResults, i % kResults);
  }
};

}  // namespace torch_ck::gpu::tile
