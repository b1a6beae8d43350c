// AMD's pipelined main loop: out = A B^T for one tile and one slice of K, for FP8, INT8, MXFP8,
// MXFP4 and INT4 x 16-bit.
//
// Tile     16 to 256 tokens by 64 to 256 columns. Each wave has 16 or 32 columns and all tokens.
// Roles    Every wave both loads and multiplies. A CU takes only 32 KB of loads at a time, and
//          stalls a wave that asks for more, so loads go out singly between matrix instructions.
// Memory   Weights and zero points: global -> registers, a ring of kStages.
//          Activations and scales: global -> registers, a ring of kStages -> two LDS buffers.
//          One barrier a stage, placed early so that the next stage's first reads hide as well.
// Sums     A stage is one scale group, which is summed from zero. It is scaled and added in fp32
//          one step late, behind the next matrix instructions. The instruction does the adding
//          itself for MX formats, and for INT8 without scales along K.
//
// A *step* multiplies one fragment of 16 tokens, for one *part* of the stage's K, by all of the
// wave's columns. A *slot* is the gap after one matrix instruction.
#pragma once

#include "gpu/tile/activation_buffer.h"
#include "gpu/tile/finish.h"
#include "gpu/tile/pipelined/scales.h"
#include "gpu/tile/pipelined/stages.h"

namespace torch_ck::gpu::tile {

template <typename C>
class InterleavedLoop {
  static constexpr Math kMath = C::kMath;
  static constexpr int kStages = C::kStages;
  static constexpr int kFragmentsM = C::kFragmentsM;
  static constexpr int kFragmentsN = C::kFragmentsN;
  static constexpr bool kWidens = C::kWidensNibbles;
  static constexpr bool kHardwareScales = C::kScaling == Scaling::kHardware;
  static constexpr bool kHasScales = StageScales<C>::kLoads > 0;
  static constexpr bool kScalesSums = kHasScales && !kHardwareScales;

  static constexpr int kAtomWords = Atom<kMath>::kWords;
  static constexpr int kPartWords = greater(kAtomWords, 4);
  static constexpr int kParts = C::kSteps * C::kFragmentWords / kPartWords;
  static constexpr int kSteps = kParts * kFragmentsM;
  static constexpr int kStepSlots = kPartWords / kAtomWords * kFragmentsN;
  // The steps by which reads from the LDS run ahead.
  static constexpr int kAhead = lesser(kPartWords == 4 ? 2 : 1, kSteps / 2);

  using Activations = ActivationBuffer<C>;
  using Scales = StageScales<C>;
  using Part = Words<kPartWords>;
  using Sums = WaveSums<C::kTileM, kFragmentsN>;

  static constexpr int kWeightChunks = C::kSteps * C::kPieces;  // for each column of a lane
  static constexpr int kWeightLoads = kWeightChunks * kFragmentsN;
  static constexpr int kZeroLoads = kWidens ? kFragmentsN : 0;
  static constexpr int kLoads = kWeightLoads + kZeroLoads + Activations::kLoads + Scales::kLoads;
  static_assert(kStages == 2 || kStages == 4);
  static_assert(C::kPieceBytes == kChunkBytes && C::kTileM % Activations::kTokenStep == 0);

  struct Buffer {
    Activations activations;
    typename Scales::Buffer scales;
  };

  struct Shared {
    Buffer buffers[2];
    EpilogueTerms<C::kTileM, C::kTileN> terms;
  };

  // What a lane has loaded of one stage.
  struct Loaded {
    WholeChunk weights[kWeightChunks][kFragmentsN];
    LoadedElement zeros[kFragmentsN];
    WholeChunk activations[Activations::kLoads];
    typename Scales::Loaded scales[greater(Scales::kLoads, 1)];
  };

  // Floats for a lane's results, or codes for its operands.
  using Scale = std::conditional_t<kHardwareScales, uint32_t, float>;
  static constexpr int kLaneScales = kHardwareScales ? kParts : kWidens ? Lanes::kRun : 1;
  struct ColumnScales {
    Scale of[kFragmentsN][kLaneScales];
  };

  // What a step has read from the LDS.
  struct Operands {
    Part tokens;
    Scale token_scale;
    ColumnScales column_scales;
  };

 public:
  CK_DEVICE InterleavedLoop(const GemmProblem& problem, const Work& work)
      : problem_(problem),
        work_(work),
        shared_(shared<Shared>()),
        first_column_(C::first_wave_column()),
        order_(work),
        scales_(problem, work, problem.b.permutation),
        zeros_(problem,
               [&](int fn) { return clamped_column(problem.b.permutation, work, column(fn)); }) {
#pragma unroll
    for (int fn = 0; fn < kFragmentsN; ++fn) {
      weight_offsets_[fn] =
          static_cast<uint32_t>(weight_row(problem.b, work, column(fn)) - problem.b.data) +
          Lanes::group() * chunk_stride();
    }
#pragma unroll
    for (int i = 0; i < Activations::kLoads; ++i) {
      token_offsets_[i] =
          row_of_token(work, Activations::token(i)) * static_cast<uint32_t>(problem.a.row_stride) +
          Activations::source_chunk() * kChunkBytes;
    }
  }

  // Past the end of K, activations are zeros, and weights and scales repeat.
  CK_DEVICE void start() {
    const uint32_t k = order_.first_k();
    Loaded& first = loaded_[0];
#pragma unroll
    for (int i = 0; i < Activations::kLoads; ++i) {
      const bool exists =
          k + Activations::source_chunk() * Activations::kChunkElements < work_.k_end;
      const uint32_t offset = token_offsets_[i] + (exists ? activation_bytes(k) : 0);
      const auto chunk = load_whole<WholeChunk>(problem_.a.data + offset);
      first.activations[i] = exists ? chunk : WholeChunk{};
    }
    if constexpr (kHasScales) {
#pragma unroll
      for (int i = 0; i < Scales::kLoads; ++i)
        first.scales[i] = scales_.load_first(i, k, work_.k_end);
    }
    const uint32_t last = chunk_of(work_.k_end) - 1;
#pragma unroll
    for (int i = 0; i < kWeightLoads; ++i) {
      const uint32_t chunk =
          lesser(chunk_of(k) + i / kFragmentsN * Lanes::kGroups + Lanes::group(), last);
      const uint32_t offset =
          weight_offsets_[i % kFragmentsN] + (chunk - Lanes::group()) * chunk_stride();
      first.weights[i / kFragmentsN][i % kFragmentsN] = load_weights(problem_.b.data + offset);
    }
#pragma unroll
    for (int fn = 0; fn < kZeroLoads; ++fn) first.zeros[fn] = zeros_.load(fn, k);
  }

  CK_DEVICE void run(const GemmProblem& problem, const Schedule& schedule) {
    shared_.terms.fill(problem, work_, problem.b.permutation, C::kThreads, kHardwareScales);
    fill_rings();

    // A whole round of the rings, so that no register is ever copied. The stages left over have
    // code of their own, as Clang copies the sums in a loop with several exits.
    uint32_t stage = 0;
#pragma unroll 1
    for (; stage + kStages <= order_.count(); stage += kStages) {
      multiply_stage<0>(stage);
      multiply_stage<1>(stage + 1);
      if constexpr (kStages == 4) {
        multiply_stage<2>(stage + 2);
        multiply_stage<3>(stage + 3);
      }
    }
    if (stage < order_.count()) multiply_stage<0>(stage);
    if constexpr (kStages == 4) {
      if (stage + 1 < order_.count()) multiply_stage<1>(stage + 1);
      if (stage + 2 < order_.count()) multiply_stage<2>(stage + 2);
    }

    finish_sums();
    finish_tile<C, sizeof(shared_.buffers)>(sums_, shared_.terms, problem_.b.permutation, work_,
                                            schedule, shared_.buffers);
  }

 private:
  // Widened weights serve every token before the next part is widened. Otherwise a fragment of
  // tokens is finished first, so that only two have partial sums at a time.
  static CK_DEVICE int fragment_of(int step) {
    return kWidens ? step % kFragmentsM : step / kParts;
  }
  static CK_DEVICE int part_of(int step) { return kWidens ? step / kFragmentsM : step % kParts; }
  static CK_DEVICE bool ends_group(int step) { return part_of(step) == kParts - 1; }

  struct Share {
    int first;
    int count;
  };

  // What falls to one slot when `items` are spread evenly over `slots`.
  static CK_DEVICE Share share_of(int slot, int slots, int items) {
    const int first = (slot * items + slots - 1) / slots;
    return {first, ((slot + 1) * items + slots - 1) / slots - first};
  }

  [[nodiscard]] CK_DEVICE int column(int fn) const {
    return first_column_ + fn * kTileRows + Lanes::operand_row();
  }

  // Leaves everything as the stage before the first would have.
  CK_DEVICE void fill_rings() {
#pragma unroll
    for (int stage = 1; stage < kStages; ++stage) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int loaded = i < kWeightLoads + kZeroLoads ? stage - 1 : stage;
        if (loaded > 0) load(i, loaded, loaded);
      }
    }
#pragma unroll
    for (int i = kWeightLoads + kZeroLoads; i < kLoads; ++i) write(i, 0);
    block_barrier();
#pragma unroll
    for (int step = 0; step < kAhead; ++step) read(step, shared_.buffers[0]);
    if constexpr (kWidens) {
#pragma unroll
      for (int pair = 0; pair < kPairsToWiden; ++pair) widen(pair, 0, loaded_[0]);
    }
  }

  // kPhase is the stage's place in the rings.
  template <int kPhase>
  CK_DEVICE void multiply_stage(uint32_t stage) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int ahead = step + kAhead;
      if (ahead == kSteps) block_barrier();
      read(ahead % kSteps, shared_.buffers[(kPhase + ahead / kSteps) % 2]);
      keep_order();
#pragma unroll
      for (int slot = 0; slot < kStepSlots; ++slot) {
        multiply(step, slot, loaded_[kPhase]);
        keep_order();
        if constexpr (kScalesSums) add_scaled((step + kSteps - 1) % kSteps, slot);
        if constexpr (kWidens) widen_ahead<kPhase>(step, slot);
        load_ahead<kPhase>(stage, step * kStepSlots + slot);
        keep_order();
      }
      if constexpr (kScalesSums) keep_for_scaling(step);
    }
    if constexpr (kAhead == 0) block_barrier();
  }

  // ---- From global memory to registers, and on to the LDS

  [[nodiscard]] CK_DEVICE uint32_t chunk_stride() const {
    return static_cast<uint32_t>(problem_.b.chunk_stride);
  }

  static CK_DEVICE uint32_t chunk_of(uint32_t k) { return k / (8 * kChunkBytes / C::kWeightBits); }

  static CK_DEVICE uint32_t activation_bytes(uint32_t k) {
    return k / Activations::kChunkElements * kChunkBytes;
  }

  // Decode reads a weight once, so it should not push activations and scales out of the caches.
  static CK_DEVICE WholeChunk load_weights(const uint8_t* address) {
    if constexpr (C::kTileM <= 16) return bit_cast<WholeChunk>(load_streaming<4>(address));
    return load_whole<WholeChunk>(address);
  }

  // Spreads a stage's loads evenly over the slots before the barrier. Weights replace those of the
  // stage before. Activations and scales of the next stage go to the LDS, and are then replaced.
  template <int kPhase>
  CK_DEVICE void load_ahead(uint32_t stage, int slot) {
    constexpr int kSlots = (kSteps - kAhead) * kStepSlots;
    const Share share = share_of(slot, kSlots, kLoads);
#pragma unroll
    for (int turn = 0; turn < ceil_div(kLoads, kSlots); ++turn) {
      if (slot >= kSlots || turn >= share.count) break;
      const int i = share.first + turn;
      if (i < kWeightLoads + kZeroLoads) {
        load(i, stage + kStages - 1, (kPhase + kStages - 1) % kStages);
      } else {
        write(i, (kPhase + 1) % kStages);
        load(i, stage + kStages, kPhase);
      }
    }
  }

  // Loads are numbered: weights, zero points, activations, scales.
  CK_DEVICE void load(int i, uint32_t stage, int phase) {
    const uint32_t k = order_.k_of(stage);
    Loaded& to = loaded_[phase];
    if (i < kWeightLoads) {
      const int fn = i % kFragmentsN;
      const uint8_t* chunks =
          problem_.b.data + (chunk_of(k) + i / kFragmentsN * Lanes::kGroups) * chunk_stride();
      to.weights[i / kFragmentsN][fn] = load_weights(offset_from(chunks, weight_offsets_[fn]));
    } else if (i -= kWeightLoads; i < kZeroLoads) {
      to.zeros[i] = zeros_.load(i, k);
    } else if (i -= kZeroLoads; i < Activations::kLoads) {
      to.activations[i] = load_whole<WholeChunk>(
          offset_from(problem_.a.data + activation_bytes(k), token_offsets_[i]));
    } else if constexpr (kHasScales) {
      to.scales[i - Activations::kLoads] = scales_.load(i - Activations::kLoads, k);
    }
  }

  CK_DEVICE void write(int i, int phase) {
    Buffer& buffer = shared_.buffers[phase % 2];
    if (i -= kWeightLoads + kZeroLoads; i < Activations::kLoads) {
      buffer.activations.write(i, words_of(loaded_[phase].activations[i]));
    } else if constexpr (kHasScales) {
      i -= Activations::kLoads;
      scales_.write(i, loaded_[phase].scales[i], buffer.scales);
    }
  }

  // ---- From the LDS to registers

  CK_DEVICE void read(int step, const Buffer& buffer) {
    const int fm = fragment_of(step);
    Operands& operands = operands_[step];
    operands.tokens = buffer.activations.template read<kPartWords>(fm, part_of(step));
    if constexpr (kHardwareScales) {
      const auto codes = [](const Words<kParts>& words, int part) {
        return MicroscaledAtom<kMath>::read_scales(
            reinterpret_cast<const uint8_t*>(&words.word[part]));
      };
      const int token = fm * Lanes::kTokens + Lanes::operand_token();
      operands.token_scale = codes(buffer.scales.of_token(token), part_of(step));
#pragma unroll
      for (int i = 0; i < kFragmentsN * kParts; ++i) {
        if (step != 0) break;
        column_scales_.of[i / kParts][i % kParts] =
            codes(buffer.scales.of_column(column(0), i / kParts * kTileRows), i % kParts);
      }
    } else if constexpr (kScalesSums) {
      if (!ends_group(step)) return;
      if constexpr (C::kHasTokenScales) {
        operands.token_scale = buffer.scales.of_token(fm * Lanes::kTokens + Lanes::result_token());
      }
      const int first = first_column_ + (kWidens ? Lanes::result_row() : 0);
#pragma unroll
      for (int i = 0; i < kFragmentsN * kLaneScales; ++i) {
        if (fm != 0) break;
        column_scales_.of[i / kLaneScales][i % kLaneScales] =
            buffer.scales.of_column(first, i / kLaneScales * kTileRows + i % kLaneScales);
      }
    }
    operands.column_scales = column_scales_;
  }

  // ---- Arithmetic

  static constexpr int kPairsToWiden = kFragmentsN * kPartWords;  // for each part

  // Widens the next part's weights, a pair at a time, over the slots of this one.
  template <int kPhase>
  CK_DEVICE void widen_ahead(int step, int slot) {
    constexpr int kSlots = kFragmentsM * kStepSlots;
    const int part = part_of(step) + 1;
    const Share share = share_of(fragment_of(step) * kStepSlots + slot, kSlots, kPairsToWiden);
#pragma unroll
    for (int turn = 0; turn < ceil_div(kPairsToWiden, kSlots); ++turn) {
      if (turn >= share.count) break;
      widen(share.first + turn, part % kParts, loaded_[(kPhase + part / kParts) % kStages]);
    }
  }

  // The compiler does the work that a word's four pairs share only once.
  CK_DEVICE void widen(int pair, int part, const Loaded& loaded) {
    const int fn = pair / kPartWords;
    const int word = (part * kPartWords + pair % kPartWords) / 4;
    if (pair % 4 == 0) {
      codes_ = loaded.weights[word / 4][fn][word % 4];
      pin_here(codes_);
    }
    if (pair % 4 == 0 && word == 0) {
      stage_zeros_[fn] = zeros_.value_of(loaded.zeros[fn]);
      pin_here(stage_zeros_[fn]);
    }
    uint32_t& widened = widened_[part % 2][fn][pair % kPartWords];
    widened = widen_int4<kMath>(codes_, stage_zeros_[fn])[pair % 4];
    pin_here(widened);
  }

  // One matrix instruction. The fragments of weights take turns, so none waits for the one before.
  CK_DEVICE void multiply(int step, int slot, const Loaded& loaded) {
    const int fn = slot % kFragmentsN;
    const int atom = slot / kFragmentsN;
    const int part = part_of(step);
    const Operands& operands = operands_[step];
    auto& sums = accumulators_[fragment_of(step)][fn];
    Part weights = widened_[part % 2][fn];
    if constexpr (!kWidens) {
#pragma unroll
      for (int i = 0; i < kPartWords / 4; ++i) {
        weights.set_part(i, words_of(loaded.weights[part * kPartWords / 4 + i][fn]));
      }
    }
    if constexpr (kHardwareScales) {
      MicroscaledAtom<kMath>::multiply(weights, operands.column_scales.of[fn][part],
                                       operands.tokens, operands.token_scale, sums);
    } else {
#pragma unroll
      for (auto& sum : sums) sum = kScalesSums && part == 0 && atom == 0 ? 0 : sum;
      Atom<kMath>::multiply({weights.template part<kAtomWords>(atom)},
                            operands.tokens.template part<kAtomWords>(atom), sums);
      pin_sums(sums);
    }
  }

  CK_DEVICE void keep_for_scaling(int step) {
    if (!ends_group(step)) return;
#pragma unroll
    for (int i = 0; i < kFragmentsN * kResults; ++i) {
      late_sums_[i / kResults][i % kResults] =
          accumulators_[fragment_of(step)][i / kResults][i % kResults];
    }
    late_scales_ = operands_[step].column_scales;
    if constexpr (C::kHasTokenScales) {
      const float product = late_scales_.of[0][0] * operands_[step].token_scale;
#pragma unroll
      for (auto& scales : late_scales_.of) scales[0] = product;
    }
  }

  // One slot's share of the partial sums that `step` has finished.
  CK_DEVICE void add_scaled(int step, int slot) {
    constexpr int kShare = kFragmentsN * kResults / kStepSlots;
    if (!ends_group(step)) return;
    const int fm = fragment_of(step);
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int fn = (slot * kShare + i) / kResults;
      const int result = (slot * kShare + i) % kResults;
      sums_.add(fm, fn, result, static_cast<float>(late_sums_[fn][result]),
                late_scales_.of[fn][result % kLaneScales]);
      pin_here(sums_.at(fm, fn, result));
    }
  }

  CK_DEVICE void finish_sums() {
    if constexpr (kScalesSums) {
#pragma unroll
      for (int slot = 0; slot < kStepSlots; ++slot) add_scaled(kSteps - 1, slot);
    } else {
#pragma unroll
      for (int i = 0; i < kFragmentsM * kFragmentsN * kResults; ++i) {
        const int fm = i / kResults / kFragmentsN;
        const int fn = i / kResults % kFragmentsN;
        sums_.at(fm, fn, i % kResults) = static_cast<float>(accumulators_[fm][fn][i % kResults]);
      }
    }
  }

  const GemmProblem& problem_;
  const Work& work_;
  Shared& shared_;
  int first_column_;  // of the wave
  StageOrder<C::kTileK> order_;
  Scales scales_;
  ZeroPoints<kFragmentsN> zeros_;
  uint32_t weight_offsets_[kFragmentsN];
  uint32_t token_offsets_[Activations::kLoads];

  // Every index is a constant once the loops are unrolled, and only what is live takes registers.
  Loaded loaded_[kStages];
  Operands operands_[kSteps];
  uint32_t codes_;  // the word that is being widened
  uint32_t stage_zeros_[kFragmentsN];
  Part widened_[2][kFragmentsN];
  ColumnScales column_scales_{};
  ColumnScales late_scales_{};
  typename Atom<kMath>::Sum accumulators_[kFragmentsM][kFragmentsN][kResults] = {};
  typename Atom<kMath>::Sum late_sums_[kFragmentsN][kResults] = {};
  Sums sums_{};
};

}  // namespace torch_ck::gpu::tile
