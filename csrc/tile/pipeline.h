// The block pipeline, for every recipe, tile and GPU.
//
// A block walks its slice of K in stages. While it multiplies one stage, the loads of the next are
// in flight. Activations and scales pass through two buffers in shared memory, which needs one
// barrier a stage; weights go straight to the registers of the wave that uses them. The products of
// each scale group are summed apart, then scaled and added in fp32.
#pragma once

#include <type_traits>

#include "tile/epilogue.h"
#include "tile/staging.h"

namespace torch_ck::tile {

// The weights that a decode block asks of the L2 cache while the kernel before it still runs. More
// than this only gets in that kernel's way.
inline constexpr int kPrefetchBytes = 32768;

template <typename C>
class Pipeline {
  static constexpr Math kMath = C::kMath;
  static constexpr bool kOnNvidia = is_nvidia(kArchitecture);
  static constexpr bool kHardwareScales = C::kScaling == Scaling::kHardware;
  static constexpr bool kHasTokenScales = C::kScaling != Scaling::kRow;
  static constexpr int kRowsToAScale = C::kScaling == Scaling::kTokenAndTile ? kTileRows : 1;
  static constexpr int kTokenTiles = C::kTokens / Lanes::kTokens;

  using Activations = ActivationStage<C>;
  using Weights = WeightStage<C>;
  using TokenScales = GroupValueStage<C, C::kTokens, kHardwareScales>;
  using RowScales = GroupValueStage<C, C::kRows / kRowsToAScale, kHardwareScales>;
  using Zeros = GroupValueStage<C, C::kWidensNibbles ? C::kRows : 1, true>;
  using Sums = WaveSums<C::kTokens, C::kRowTiles>;

  template <typename Stage>
  using ScalesOf =
      std::conditional_t<kHardwareScales, typename Stage::Bytes, typename Stage::Floats>;

  struct Buffer {
    typename Activations::Buffer activations;
    ScalesOf<TokenScales> token_scales;
    ScalesOf<RowScales> row_scales;
    typename Zeros::Bytes zeros;
  };

  // The sums of the waves that lie further along K than the first.
  struct Exchange {
    static constexpr int kSlots = C::kWavesK > 1 ? Sums::kLaneTokens* Sums::kLaneRows : 1;
    float sums[greater(C::kWavesK - 1, 1)][kSlots][C::kWavesN * kWaveSize];
  };

  struct Shared {
    union {
      Buffer buffers[2];
      Exchange exchange;
    };
    FinalFactors<C::kTokens, C::kRows> factors;
    WideningTable<kMath> tables[C::kWidensBytes || C::kWidensActivations ? 2 : 1];
  };

 public:
  CK_DEVICE Pipeline(const GemmProblem& problem, const Work& work)
      : problem_(problem),
        work_(work),
        shared_(shared<Shared>()),
        activations_(problem.a, work),
        weights_(problem.b, work),
        token_scales_(problem.a_scale, kHardwareScales || problem.a_scale.varies_along_k(),
                      [&](int token) { return clamped_token(work, token); }),
        row_scales_(problem.b_scale, kHardwareScales || problem.b_scale.varies_along_k(),
                    [&](int i) { return clamped_column(problem.b, work, i * kRowsToAScale); }),
        zeros_(problem.b_zero, problem.b_zero.present(),
               [&](int row) { return clamped_column(problem.b, work, row); }) {}

  CK_DEVICE void run() {
    constexpr uint32_t kAhead =
        C::kTokens > 16 ? 0 : kPrefetchBytes * 8 / C::kWeightBits / C::kRows;
    release_next_kernel();
    if constexpr (kAhead > 0) Weights::prefetch(problem_.b, work_, kAhead);
    fill_constants();
    wait_for_prior_kernel();

    fetch(work_.k_begin);
    shared_.factors.fill(problem_, work_, C::kThreads, kHardwareScales);
    int parity = 0;
#pragma unroll 1
    for (uint32_t k = work_.k_begin; k < work_.k_end; k += C::kStageDepth, parity ^= 1) {
      Buffer& buffer = shared_.buffers[parity];
      commit(buffer);
      const typename Weights::Codes codes = weights_.fetched();
      // A fetch past the end is harmless, and to a large tile cheaper than a branch.
      if (C::kTokens > 16 || k + C::kStageDepth < work_.k_end) fetch(k + C::kStageDepth);
      // This also keeps the next commit from the other buffer until every wave has left it.
      block_barrier();
      multiply_stage(buffer, codes);
    }

    if constexpr (C::kWavesK > 1) add_across_waves();
    if (C::wave_k() == 0) {
      sums_.store(shared_.factors, problem_.b.permutation, work_, C::first_wave_row());
    }
  }

 private:
  CK_DEVICE void fill_constants() {
    if constexpr (!kHardwareScales) {
#pragma unroll
      for (Buffer& buffer : shared_.buffers) {
        if constexpr (kHasTokenScales) token_scales_.fill_if_unused(buffer.token_scales);
        row_scales_.fill_if_unused(buffer.row_scales);
      }
    }
    if constexpr (C::kWidensBytes) {
      if (needs_table(problem_.b.format)) shared_.tables[0].fill(problem_.b.format, C::kThreads);
    }
    if constexpr (C::kWidensActivations) {
      if (needs_table(problem_.a.format)) shared_.tables[1].fill(problem_.a.format, C::kThreads);
      block_barrier();
    }
  }

  CK_DEVICE void fetch(uint32_t k) {
    weights_.fetch(k, work_.k_end);
    activations_.fetch(k, work_.k_end);
    if constexpr (kHasTokenScales) token_scales_.fetch(k, work_.k_end);
    row_scales_.fetch(k, work_.k_end);
    if constexpr (C::kWidensNibbles) zeros_.fetch(k, work_.k_end);
  }

  CK_DEVICE void commit(Buffer& buffer) const {
    if constexpr (C::kWidensActivations) {
      with_byte_widener(problem_.a.format, shared_.tables[1], [&](auto widen) {
        activations_.commit(buffer.activations, [&](const Words<2>& codes) {
          Chunk chunk;
          chunk.set_part(0, widen(codes[0]));
          chunk.set_part(1, widen(codes[1]));
          return chunk;
        });
      });
    } else {
      activations_.commit(buffer.activations, [](const Chunk& chunk) { return chunk; });
    }
    if constexpr (kHasTokenScales) token_scales_.commit(buffer.token_scales);
    row_scales_.commit(buffer.row_scales);
    if constexpr (C::kWidensNibbles) zeros_.commit(buffer.zeros);
  }

  // Calls `use` with a function that turns a word of weights into what the instruction takes. That
  // function is also told the word's step, and its row counted from the lane's first.
  template <typename Use>
  CK_DEVICE void with_widener(const Buffer& buffer, Use use) const {
    const Format format = problem_.b.format;
    if constexpr (C::kWidensBytes) {
      with_byte_widener(format, shared_.tables[0], [&](auto widen) {
        use([&](uint32_t word, int, int) { return widen(word); });
      });
    } else if constexpr (C::kWidensToFp8) {
      const Words<4> table = fp8_codes_of(format);
      use([&](uint32_t word, int, int) { return look_up_nibbles(word, table); });
    } else if constexpr (!C::kWidensNibbles) {
      use([](uint32_t word, int, int) { return Words<1>{word}; });
    } else if (format == Format::kFp4) {
      use([](uint32_t word, int, int) { return widen_fp4<kMath>(word); });
    } else if (!problem_.b_zero.present()) {
      use([](uint32_t word, int, int) { return widen_int4<kMath, false>(word, kInt4DefaultZero); });
    } else {
      const auto* zeros = buffer.zeros.codes + C::first_wave_row() + Lanes::operand_row();
      use([zeros](uint32_t word, int step, int row) {
        return widen_int4<kMath, true>(word, zeros[row][C::wave_k() * C::kSteps + step]);
      });
    }
  }

  template <typename Widen>
  static CK_DEVICE void widen_step(const typename Weights::Codes& codes, int step, Widen widen,
                                   typename C::WeightRuns& runs) {
#pragma unroll
    for (int tile = 0; tile < C::kRowTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Lanes::kOperandRows; ++i) {
#pragma unroll
        for (int word = 0; word < Weights::kCodeWords; ++word) {
          const uint32_t packed = codes.runs[step][tile][i][word];
          runs[tile][i].set_part(word, widen(packed, step, tile * kTileRows + i));
        }
      }
    }
  }

  // `widen` sets the runs of a step.
  template <typename Widen>
  CK_DEVICE void multiply_steps(const Buffer& buffer, Widen widen) {
#pragma unroll
    for (int step = 0; step < C::kSteps; ++step) {
      typename C::WeightRuns weights;
      widen(step, weights);
      if constexpr (kHardwareScales) {
        multiply_microscaled(buffer, weights, C::wave_k() * C::kSteps + step);
      } else {
        multiply(buffer, weights, C::wave_k() * C::kSteps + step);
      }
    }
  }

  // With few tokens widening is most of the work, and NVIDIA's compiler mingles it with the
  // multiplies if the branch on the format goes around both. Elsewhere that only costs registers.
  CK_DEVICE void multiply_stage(const Buffer& buffer, const typename Weights::Codes& codes) {
    if constexpr (kOnNvidia && C::kTokens <= 16 && C::kStep == kBlockK) {
      with_widener(buffer, [&](auto widen) {
        multiply_steps(buffer, [&](int step, auto& runs) { widen_step(codes, step, widen, runs); });
      });
    } else {
      multiply_steps(buffer, [&](int step, auto& runs) {
        with_widener(buffer, [&](auto widen) { widen_step(codes, step, widen, runs); });
      });
    }
  }

  // `step` counts from the start of the stage.
  CK_DEVICE void multiply(const Buffer& buffer, const typename C::WeightRuns& weights, int step) {
    float row_scales[C::kRowTiles][Lanes::kRun];
#pragma unroll
    for (int tile = 0; tile < C::kRowTiles; ++tile) {
      const int first = (C::first_wave_row() + tile * kTileRows) / kRowsToAScale;
#pragma unroll
      for (int i = 0; i < Lanes::kRun; ++i) {
        const int within = kRowsToAScale == 1 ? Lanes::result_row() + i : 0;
        row_scales[tile][i] = buffer.row_scales.values[step][first + within];
      }
    }

    // While one tile of tokens is multiplied, the next is read and the one before is scaled.
    typename C::Run tokens[2] = {buffer.activations.read(0, step)};
    typename Atom<kMath>::Sum partials[2][C::kRowTiles][kResults];
    float token_scales[2][Lanes::kResultTokens];
#pragma unroll
    for (int t = 0; t <= kTokenTiles; ++t) {
      const int now = t % 2;
      const int other = 1 - now;
      if (t + 1 < kTokenTiles) tokens[other] = buffer.activations.read(t + 1, step);
      if (t < kTokenTiles) {
#pragma unroll
        for (int i = 0; i < Lanes::kResultTokens; ++i) {
          const int token = t * Lanes::kTokens + Lanes::result_token() + i;
          token_scales[now][i] = kHasTokenScales ? buffer.token_scales.values[step][token] : 1.0F;
        }
        if (kTokenTiles > 1) keep_order();
        multiply_runs<kMath>(weights, tokens[now], partials[now]);
      }
      if (t > 0) add_scaled(t - 1, partials[other], row_scales, token_scales[other]);
      if (kTokenTiles > 1) keep_order();
    }
  }

  CK_DEVICE void add_scaled(int token_tile,
                            const typename Atom<kMath>::Sum (&partials)[C::kRowTiles][kResults],
                            const float (&row_scales)[C::kRowTiles][Lanes::kRun],
                            const float (&token_scales)[Lanes::kResultTokens]) {
#pragma unroll
    for (int tile = 0; tile < C::kRowTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kResults; ++i) {
        const float scale =
            row_scales[tile][i / Lanes::kResultTokens] * token_scales[i % Lanes::kResultTokens];
        sums_.add(token_tile, tile, i, static_cast<float>(partials[tile][i]), scale);
      }
    }
  }

  // One instruction takes the whole step with its four scales a side, and adds to the sums itself.
  CK_DEVICE void multiply_microscaled(const Buffer& buffer, const typename C::WeightRuns& weights,
                                      int step) {
    const auto* row_scales = buffer.row_scales.codes + C::first_wave_row() + Lanes::operand_row();
    const auto* token_scales = buffer.token_scales.codes + Lanes::operand_token();
#pragma unroll
    for (int token_tile = 0; token_tile < kTokenTiles; ++token_tile) {
      const typename C::Run tokens = buffer.activations.read(token_tile, step);
#pragma unroll
      for (int tile = 0; tile < C::kRowTiles; ++tile) {
        MicroscaledAtom<kMath>::multiply(
            weights[tile][0], row_scales[tile * kTileRows] + 4 * step, tokens,
            token_scales[token_tile * Lanes::kTokens] + 4 * step, &sums_.at(token_tile, tile, 0));
      }
    }
  }

  // In a fixed order, into the first wave along K.
  CK_DEVICE void add_across_waves() {
    const int lane = C::wave_n() * kWaveSize + lane_id();
    const auto sum = [&](int slot) -> float& {
      return sums_.tokens[slot / Sums::kLaneRows].value[slot % Sums::kLaneRows];
    };
    block_barrier();  // the exchange lies over the buffers
    if (C::wave_k() > 0) {
#pragma unroll
      for (int slot = 0; slot < Exchange::kSlots; ++slot) {
        shared_.exchange.sums[C::wave_k() - 1][slot][lane] = sum(slot);
      }
    }
    block_barrier();
    if (C::wave_k() > 0) return;
#pragma unroll 1
    for (int wave = 0; wave < C::kWavesK - 1; ++wave) {
#pragma unroll
      for (int slot = 0; slot < Exchange::kSlots; ++slot) {
        sum(slot) += shared_.exchange.sums[wave][slot][lane];
      }
    }
  }

  const GemmProblem& problem_;
  const Work& work_;
  Shared& shared_;
  Activations activations_;
  Weights weights_;
  TokenScales token_scales_;
  RowScales row_scales_;
  Zeros zeros_;
  Sums sums_{};
};

}  // namespace torch_ck::tile
