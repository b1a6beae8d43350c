// The double-buffered main loop: out = A B^T for one tile and one slice of K, for every recipe on
// every GPU.
//
// Tile     8 to 128 tokens by 32 to 256 columns; see kernels.h. Waves lie along N and K.
// Roles    Every wave both loads and multiplies. It loads its own weights, and a share of the
//          activations and scales. The next stage is in flight while this one is multiplied.
// Memory   Weights: global -> the registers of the lane that hands them to the instruction.
//          Activations, scales, zero points: global -> registers -> one of two shared buffers.
//          One barrier a stage.
// Sums     Each scale group is summed from zero, then scaled and added in fp32.
#pragma once

#include "gpu/tile/double_buffered/multiply.h"
#include "gpu/tile/finish.h"

namespace torch_ck::gpu::tile {

// The weights that a decode block asks of the L2 cache while the kernel before it still runs. More
// than this only gets in that kernel's way.
inline constexpr int kPrefetchWeights = 32768;

template <typename C>
class DoubleBufferedLoop {
  static constexpr bool kHardwareScales = C::kScaling == Scaling::kHardware;
  // Where the registers allow, decode asks for the next stage before it commits this one.
  static constexpr bool kFetchesFirst =
      is_nvidia(kArchitecture) && C::kTileM <= 16 && C::kGroup * C::kWeightBits >= 256;

  using Buffer = StageBuffer<C>;
  using Weights = WeightStage<C>;
  using Codes = typename Weights::Codes;
  using Sums = typename Multiplier<C>::Sums;

  // The sums of the waves that lie further along K than the first.
  struct Exchange {
    static constexpr int kSlots = C::kWavesK > 1 ? Sums::kLaneTokens* Sums::kLaneColumns : 1;
    float sums[greater(C::kWavesK - 1, 1)][kSlots][C::kWavesN * kWaveSize];
  };

  struct Shared {
    union {
      Buffer buffers[2];
      Exchange exchange;
    };
    EpilogueTerms<C::kTileM, C::kTileN> terms;
    typename Multiplier<C>::Table tables[C::kWidensBytes || C::kWidensActivations ? 2 : 1];
  };

 public:
  CK_DEVICE DoubleBufferedLoop(const GemmProblem& problem, const Work& work)
      : problem_(problem),
        work_(work),
        shared_(shared<Shared>()),
        activations_(problem.a, work),
        folded_scales_(problem.a_scale, work),
        weights_(problem.b, work),
        token_scales_(problem.a_scale, kHardwareScales || problem.a_scale.varies_along_k(),
                      [&](int token) { return row_of_token(work, token); }),
        column_scales_(problem.b_scale, kHardwareScales || problem.b_scale.varies_along_k(),
                       [&](int i) {
                         return clamped_column(problem.b.permutation, work,
                                               i * C::kColumnsPerScale);
                       }),
        zeros_(problem.b_zero, problem.b_zero.present(),
               [&](int column) { return clamped_column(problem.b.permutation, work, column); }) {}

  // Comes before all else, as the rest of a block's set-up takes a microsecond.
  static CK_DEVICE void prefetch(const GemmProblem& problem, const Work& work) {
    Weights::prefetch(problem.b, work, kPrefetchWeights / C::kTileN);
  }

  CK_DEVICE void start() {
    release_next_kernel();
    fill_constants();
    wait_for_prior_kernel();
    fetch(work_.k_begin);
  }

  CK_DEVICE void run(const GemmProblem& problem, const Schedule& schedule) {
    shared_.terms.fill(problem, work_, problem.b.permutation, C::kThreads, kHardwareScales);
    choose_main_loop();
    multiplier_.restore_magnitude();

    if constexpr (C::kWavesK > 1) add_across_waves();
    finish_tile<C, sizeof(shared_.buffers)>(multiplier_.sums, shared_.terms, problem_.b.permutation,
                                            work_, schedule, shared_.buffers);
  }

 private:
  CK_DEVICE void fill_constants() {
    if constexpr (!C::kMicroscaled) {
#pragma unroll
      for (Buffer& buffer : shared_.buffers) {
        if constexpr (C::kHasTokenScales) token_scales_.fill_if_unused(buffer.token_scales);
        column_scales_.fill_if_unused(buffer.column_scales);
      }
    }
    if constexpr (C::kIsNvfp4) shared_.tables[0].fill(problem_.b_scale.format, C::kThreads);
    if constexpr (C::kWidensBytes && !is_nvidia(kArchitecture)) {
      if (needs_table(problem_.b.format)) shared_.tables[0].fill(problem_.b.format, C::kThreads);
    }
    if constexpr (C::kWidensActivations && !is_nvidia(kArchitecture)) {
      if (needs_table(problem_.a.format)) shared_.tables[1].fill(problem_.a.format, C::kThreads);
      block_barrier();
    }
  }

  // Each choice here costs a copy of the main loop. That pays where few tokens leave widening most
  // of the work, and where a choice inside the loop would make the compiler copy the sums.
  CK_DEVICE void choose_main_loop() {
    const auto any_format = [&](auto use) {
      Multiplier<C>::with_widener(problem_, shared_.tables[0], use);
    };
    if constexpr (C::kTileM <= 16 && !C::kMicroscaled) {
      any_format([&](auto widen) { main_loop<false>([&](auto use) { use(widen); }); });
    } else if constexpr (C::kWidensBytes && !C::kHasTokenScales) {
      if (problem_.b_scale.varies_along_k() || problem_.k > longest_chain(kArchitecture)) {
        main_loop<false>(any_format);
      } else {
        main_loop<true>(any_format);
      }
    } else {
      main_loop<false>(any_format);
    }
  }

  template <bool kChained, typename WithWidener>
  CK_DEVICE void main_loop(WithWidener with_widener) {
    int parity = 0;
#pragma unroll 1
    for (uint32_t k = work_.k_begin; k < work_.k_end; k += C::kTileK, parity ^= 1) {
      Buffer& buffer = shared_.buffers[parity];
      const DoubleBufferedLoop fetched = *this;
      if constexpr (!kFetchesFirst) commit(buffer);
      WaveStage<C> stage{.codes = codes_, .left = work_.k_end - k};
      if constexpr (C::kScaling == Scaling::kFolded && !C::kIsNvfp4) {
        stage.scales_are_usual = column_scales_.are_usual();
      }
      // A fetch past the end is harmless, and to a large tile cheaper than a branch.
      if (C::kTileM > 16 || k + C::kTileK < work_.k_end) fetch(k + C::kTileK);
      if constexpr (kFetchesFirst) fetched.commit(buffer);
      // This also keeps the next commit from the other buffer until every wave has left it.
      block_barrier();
      multiplier_.template multiply<kChained>(buffer, stage, shared_.tables[0], with_widener);
    }
  }

  CK_DEVICE void fetch(uint32_t k) {
    weights_.fetch(k, work_.k_end, codes_);
    activations_.fetch(k, work_.k_end);
    folded_scales_.fetch(k, work_.k_end);
    if constexpr (C::kHasTokenScales) token_scales_.fetch(k, work_.k_end);
    column_scales_.fetch(k, work_.k_end);
    if constexpr (C::kHasZeros) zeros_.fetch(k, work_.k_end);
  }

  CK_DEVICE void commit(Buffer& buffer) const {
    if constexpr (C::kWidensActivations) {
      commit_widened(buffer.activations);
    } else {
      activations_.commit(buffer.activations, [](const Chunk& chunk, int) { return chunk; });
    }
    if constexpr (C::kHasTokenScales) token_scales_.commit(buffer.token_scales);
    column_scales_.commit(buffer.column_scales);
    if constexpr (C::kHasZeros) zeros_.commit(buffer.zeros);
  }

  CK_DEVICE void commit_widened(ActivationBuffer<C>& buffer) const {
    const auto commit_bytes = [&](Format format, auto bytes_of) {
      with_quickest_widener<C::kMath>(format, shared_.tables[1], [&](auto widen) {
        activations_.commit(buffer, [&](const Words<2>& codes, int load) {
          const Words<2> bytes = bytes_of(codes);
          Chunk chunk;
          chunk.set_part(0, widen(bytes[0]));
          chunk.set_part(1, widen(bytes[1]));
          return folded_scales_.fold(load, chunk);
        });
      });
    };
    if constexpr (C::kTakesNibbles) {
      if (activations_.are_nibbles()) {
        const Words<4> table = fp8_codes_of(problem_.a.format);
        commit_bytes(Format::kE4M3,
                     [&](const Words<2>& codes) { return look_up_nibbles(codes[0], table); });
        return;
      }
    }
    commit_bytes(problem_.a.format, [](const Words<2>& codes) { return codes; });
  }

  // In a fixed order, into the first wave along K.
  CK_DEVICE void add_across_waves() {
    const int lane = C::wave_n() * kWaveSize + lane_id();
    const auto sum = [&](int slot) -> float& {
      return multiplier_.sums.tokens[slot / Sums::kLaneColumns].value[slot % Sums::kLaneColumns];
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
  ActivationStage<C> activations_;
  FoldedTokenScales<C> folded_scales_;
  Weights weights_;
  Codes codes_;  // of the next stage
  typename Buffer::TokenScales token_scales_;
  typename Buffer::ColumnScales column_scales_;
  typename Buffer::Zeros zeros_;
  Multiplier<C> multiplier_;
};

}  // namespace torch_ck::gpu::tile
