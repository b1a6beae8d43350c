// AMD's pipelined main loop: out = A B^T for one tile and one slice of K, for FP8, INT8, MXFP8,
// MXFP4, and INT4 or FP4 x 16-bit.
//
// Tile     16 to 256 tokens by 64 to 256 columns. Each wave has 16 or 32 columns and all tokens.
// Roles    Every wave both loads and multiplies. A CU takes only 32 KB of loads at a time, and
//          stalls a wave that asks for more, so loads go out singly between matrix instructions.
// Memory   Weights, and what widens them: global -> registers, a ring of kStages.
//          Activations and scales: global -> registers, a ring of kStages -> two LDS buffers.
//          One barrier a stage, placed early so that the next stage's first reads hide as well.
// Sums     A stage is one scale group, which is summed from zero. It is scaled and added in fp32
//          late, behind the next matrix instructions. The instruction does the adding itself
//          where it applies the scales, where FP4 has them folded in, and where INT8 has none.
//
// A *step* multiplies one fragment of 16 tokens, for one *part* of the stage's K, by all of the
// wave's columns. A *slot* is the gap after one matrix instruction.
#pragma once

#include "gpu/tile/activation_buffer.h"
#include "gpu/tile/finish.h"
#include "gpu/tile/pipelined/scales.h"
#include "gpu/tile/pipelined/stages.h"
#include "gpu/tile/pipelined/wideners.h"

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
  // Usually a fragment of tokens is finished before the next, which spreads the scaling evenly. All
  // of a stage's weights are then widened during the stage before. If there is no scaling, or no
  // room for those, a part serves every token while the next part is widened.
  static constexpr bool kPartsFirst =
      kWidens && (!kScalesSums || kWaveSize == 32 || C::kTileM <= 32);
  static constexpr int kWidenedParts = kPartsFirst ? 1 : kParts;
  // The steps by which reads from the LDS run ahead.
  static constexpr int kAhead = lesser(kPartWords > 4 ? 1 : kStepSlots > 1 ? 2 : 4, kSteps / 2);

  using Activations = ActivationBuffer<C>;
  using Scales = StageScales<C>;
  using Widener = WidenerOf<C>;
  using Part = Words<kPartWords>;
  using Sums = WaveSums<C::kTileM, kFragmentsN>;

  static constexpr int kWeightChunks = C::kSteps * C::kPieces;  // for each column of a lane
  static constexpr int kWeightLoads = kWeightChunks * kFragmentsN;
  static constexpr int kOwnLoads = kWeightLoads + Widener::kLoads;  // the rest go to the LDS
  static constexpr int kLoads = kOwnLoads + Activations::kLoads + Scales::kLoads;
  static constexpr int kLateLoads = kPartsFirst ? kOwnLoads : 0;  // see load_ahead()
  static_assert(kStages == 2 || kStages == 4);
  static_assert(C::kPieceBytes == kChunkBytes && C::kTileM % Activations::kTokenStep == 0);

  // Scales come first, as a read beyond 64 KB needs a register for its address.
  struct Buffers {
    typename Scales::Buffer scales[2];
    Activations activations[2];
  };

  struct Shared {
    Buffers buffers;
    EpilogueTerms<C::kTileM, C::kTileN> terms;
  };

  // What a lane has loaded of one stage.
  struct Loaded {
    WholeChunk weights[kWeightChunks][kFragmentsN];
    typename Widener::Loaded widening[greater(Widener::kLoads, 1)];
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
        widener_(problem,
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
    for (int i = 0; i < Widener::kLoads; ++i)
      first.widening[i] = widener_.load_first(i, k, work_.k_end);
  }

  CK_DEVICE void run(const GemmProblem& problem, const Schedule& schedule) {
    shared_.terms.fill(problem, work_, problem.b.permutation, C::kThreads, kHardwareScales);
    widener_.fill_table(problem);
    fill_rings();

    // A whole round of the rings, so that no register is ever copied. The stages left over have
    // code of their own, as Clang copies the sums in a loop with several exits. Were they
    // to go on from the loop's own counter, it would hold the rings twice.
    const uint32_t rest = order_.count() / kStages * kStages;
#pragma unroll 1
    for (uint32_t stage = 0; stage < rest; stage += kStages) {
      multiply_stage<0>(stage);
      multiply_stage<1>(stage + 1);
      if constexpr (kStages == 4) {
        multiply_stage<2>(stage + 2);
        multiply_stage<3>(stage + 3);
      }
    }
    if (rest < order_.count()) multiply_stage<0>(rest);
    if constexpr (kStages == 4) {
      if (rest + 1 < order_.count()) multiply_stage<1>(rest + 1);
      if (rest + 2 < order_.count()) multiply_stage<2>(rest + 2);
    }

    finish_sums();
    finish_tile<C, sizeof(shared_.buffers)>(sums_, shared_.terms, problem_.b.permutation, work_,
                                            schedule, &shared_.buffers);
  }

 private:
  static CK_DEVICE int fragment_of(int step) {
    return kPartsFirst ? step % kFragmentsM : step / kParts;
  }
  static CK_DEVICE int part_of(int step) {
    return kPartsFirst ? step / kFragmentsM : step % kParts;
  }
  static CK_DEVICE bool ends_group(int step) { return part_of(step) == kParts - 1; }

  // What falls to one slot when kItems are spread evenly over the first kSlots.
  template <int kSlots, int kItems>
  struct Share {
    static constexpr int kMost = (kItems + kSlots - 1) / kSlots;

    CK_DEVICE explicit Share(int slot) : first(before(slot)), count(before(slot + 1) - first) {}

    static CK_DEVICE int before(int slot) {
      return (lesser(greater(slot, 0), kSlots) * kItems + kSlots - 1) / kSlots;
    }

    int first;
    int count;
  };

  [[nodiscard]] CK_DEVICE int column(int fn) const {
    return first_column_ + fn * kTileRows + Lanes::operand_row();
  }

  // Leaves everything as the stage before the first would have.
  CK_DEVICE void fill_rings() {
#pragma unroll
    for (int stage = 1; stage < kStages; ++stage) {
#pragma unroll
      for (int turn = 0; turn < kLoads; ++turn) {
        const int i = (turn + kLateLoads) % kLoads;  // as in the loop, whose waits count on it
        const int loaded = i < kOwnLoads && !kWidens ? stage - 1 : stage;
        if (loaded > 0) load(i, loaded, loaded);
      }
    }
#pragma unroll
    for (int i = kOwnLoads; i < kLoads; ++i) write(i, 0);
    block_barrier();
#pragma unroll
    for (int step = 0; step < kAhead; ++step) read(step, 0);
    if constexpr (kWidens) {
#pragma unroll
      for (int fn = 0; fn < kFragmentsN && Widener::kPreparesEarly; ++fn) {
        widener_.prepare(fn, 0, loaded_[0].widening);
      }
#pragma unroll
      for (int turn = 0; turn < kFirstTurn; ++turn) widen(turn);
    }
  }

  // kPhase is the stage's place in the rings.
  template <int kPhase>
  CK_DEVICE void multiply_stage(uint32_t stage) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int ahead = step + kAhead;
      if (ahead == kSteps) block_barrier();
      read(ahead % kSteps, (kPhase + ahead / kSteps) % 2);
      keep_order();
#pragma unroll
      for (int slot = 0; slot < kStepSlots; ++slot) {
        multiply(step, slot, kPhase);
        keep_order();
        if constexpr (kScalesSums) add_scaled(step, slot);
        if constexpr (kWidens) widen_ahead(kPhase, step * kStepSlots + slot);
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

  // Spreads a stage's loads evenly over its slots. Activations and scales of the next stage go to
  // the LDS before the barrier, and are then replaced. Weights replace the last that are used up.
  // With kPartsFirst those are the stage's own, from its last part on.
  template <int kPhase>
  CK_DEVICE void load_ahead(uint32_t stage, int slot) {
    constexpr int kBarrier = (kSteps - kAhead) * kStepSlots;
    constexpr int kPartSlots = kFragmentsM * kStepSlots;
    constexpr int kLastPart = (kParts - 1) * kPartSlots;
    constexpr int kSlots = kPartsFirst ? lesser(kBarrier, kLastPart) : kBarrier;
    const Share<kSlots, kLoads - kLateLoads> early(slot);
#pragma unroll
    for (int turn = 0; turn < early.kMost; ++turn) {
      if (turn >= early.count) break;
      if (const int i = kLateLoads + early.first + turn; i < kOwnLoads) {
        constexpr int kLead = kWidens ? kStages : kStages - 1;
        load(i, stage + kLead, (kPhase + kLead) % kStages);
      } else {
        write(i, (kPhase + 1) % kStages);
        load(i, stage + kStages, kPhase);
      }
    }
    const Share<kPartSlots, kLateLoads> late(slot - kLastPart);
#pragma unroll
    for (int turn = 0; turn < late.kMost; ++turn) {
      if (turn < late.count) load(late.first + turn, stage + kStages, kPhase);
    }
  }

  // Loads are numbered: weights, the widener's, activations, scales.
  CK_DEVICE void load(int i, uint32_t stage, int phase) {
    const uint32_t k = order_.k_of(stage);
    Loaded& to = loaded_[phase];
    if (i < kWeightLoads) {
      const int fn = i % kFragmentsN;
      const uint8_t* chunks =
          problem_.b.data + (chunk_of(k) + i / kFragmentsN * Lanes::kGroups) * chunk_stride();
      to.weights[i / kFragmentsN][fn] = load_weights(offset_from(chunks, weight_offsets_[fn]));
    } else if (i -= kWeightLoads; i < Widener::kLoads) {
      to.widening[i] = widener_.load(i, k);
    } else if (i -= Widener::kLoads; i < Activations::kLoads) {
      to.activations[i] = load_whole<WholeChunk>(
          offset_from(problem_.a.data + activation_bytes(k), token_offsets_[i]));
    } else if constexpr (kHasScales) {
      to.scales[i - Activations::kLoads] = scales_.load(i - Activations::kLoads, k);
    }
  }

  CK_DEVICE void write(int i, int phase) {
    if (i -= kOwnLoads; i < Activations::kLoads) {
      shared_.buffers.activations[phase % 2].write(i, words_of(loaded_[phase].activations[i]));
    } else if constexpr (kHasScales) {
      i -= Activations::kLoads;
      scales_.write(i, loaded_[phase].scales[i], shared_.buffers.scales[phase % 2]);
    }
  }

  // ---- From the LDS to registers

  CK_DEVICE void read(int step, int buffer) {
    const typename Scales::Buffer& scales = shared_.buffers.scales[buffer];
    const int fm = fragment_of(step);
    Operands& operands = operands_[step];
    operands.tokens =
        shared_.buffers.activations[buffer].template read<kPartWords>(fm, part_of(step));
    if constexpr (kHardwareScales) {
      const auto codes = [](const Words<kParts>& words, int part) {
        return MicroscaledAtom<kMath>::read_scales(
            reinterpret_cast<const uint8_t*>(&words.word[part]));
      };
      const int token = fm * Lanes::kTokens + Lanes::operand_token();
      operands.token_scale = codes(scales.of_token(token), part_of(step));
#pragma unroll
      for (int i = 0; i < kFragmentsN * kParts; ++i) {
        if (step != 0) break;
        column_scales_.of[i / kParts][i % kParts] =
            codes(scales.of_column(column(0), i / kParts * kTileRows), i % kParts);
      }
    } else if constexpr (kScalesSums) {
      if (!ends_group(step)) return;
      if constexpr (C::kHasTokenScales) {
        operands.token_scale = scales.of_token(fm * Lanes::kTokens + Lanes::result_token());
      }
      const int first = first_column_ + (kWidens ? Lanes::result_row() : 0);
#pragma unroll
      for (int fn = 0; fn < kFragmentsN; ++fn) {
        if (fm != 0) break;
        constexpr int kBytes = sizeof(column_scales_.of[fn]);
        const void* run = &scales.of_column(first, fn * kTileRows);
        __builtin_memcpy(column_scales_.of[fn], __builtin_assume_aligned(run, kBytes > 4 ? 16 : 4),
                         kBytes);
      }
    }
    operands.column_scales = column_scales_;
  }

  // ---- Arithmetic

  // A pair of weights is widened in two turns, as three vector instructions fit behind an MFMA.
  static constexpr int kWordTurns = 8;
  static constexpr int kPartTurns = kFragmentsN * kPartWords * 2;
  // Odd, so that a slot does not finish the pair that it begins, which would cost a wait state.
  static constexpr int kFirstTurn = kWidenedParts * kPartTurns + 1;

  CK_DEVICE void widen_ahead(int phase, int slot) {
    const Share<kSteps * kStepSlots, kParts * kPartTurns> share(slot);
#pragma unroll
    for (int turn = 0; turn < share.kMost; ++turn) {
      if (turn >= share.count) break;
      widen(kFirstTurn + phase * kParts * kPartTurns + share.first + turn);
    }
  }

  // `turn` counts from the start of the rings. Pairs that share work follow each other, and the
  // compiler does that work only once.
  CK_DEVICE void widen(int turn) {
    constexpr int kPartCodes = kPartWords / 4;  // words of codes, for each column
    constexpr int kCodes = kParts * kPartCodes;
    const int part = turn / kPartTurns;
    const int fn = turn / kWordTurns / kPartCodes % kFragmentsN;
    const int word = part * kPartCodes + turn / kWordTurns % kPartCodes;
    const int pair = turn / 2 % 2 * 2 + turn / 4 % 2;
    if (turn % kWordTurns == 0) {
      const Loaded& loaded = loaded_[word / kCodes % kStages];
      codes_ = loaded.weights[word % kCodes / 4][fn][word % 4];
      pin_here(codes_);
      if (!Widener::kPreparesEarly) widener_.prepare(fn, word % kCodes, loaded.widening);
    }
    if (turn % 2 == 0) return widener_.begin_pair(fn, codes_, pair);
    uint32_t& widened = widened_[part % (2 * kWidenedParts)][fn][word % kPartCodes * 4 + pair];
    widened = widener_.finish_pair();
    pin_here(widened);
    if (turn % kWordTurns == kWordTurns - 1 && Widener::kPreparesEarly) {
      widener_.prepare(fn, (word + 1) % kCodes, loaded_[(word + 1) / kCodes % kStages].widening);
    }
  }

  // One matrix instruction. The fragments of weights take turns, so none waits for the one before.
  CK_DEVICE void multiply(int step, int slot, int phase) {
    const int fn = slot % kFragmentsN;
    const int atom = slot / kFragmentsN;
    const int part = part_of(step);
    const Operands& operands = operands_[step];
    auto& sums = accumulators_[fragment_of(step)][fn];
    Part weights = widened_[(phase * kParts + part) % (2 * kWidenedParts)][fn];
    if constexpr (!kWidens) {
#pragma unroll
      for (int i = 0; i < kPartWords / 4; ++i) {
        weights.set_part(i, words_of(loaded_[phase].weights[part * kPartWords / 4 + i][fn]));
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
    }
    pin_sums(sums);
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

  // From the end of one fragment's group to that of the next.
  static constexpr int kScalingSteps = kPartsFirst ? 1 : kParts;

  // One slot's share of the partial sums that were finished last.
  CK_DEVICE void add_scaled(int step, int slot) {
    const int finished = (step - step % kScalingSteps + kSteps - 1) % kSteps;
    if (!ends_group(finished)) return;
    constexpr int kSlots = kScalingSteps * kStepSlots;
    constexpr int kDelay = kSlots >= 8 ? 1 : 0;  // the first slot would wait for the last result
    const Share<kSlots - kDelay, kFragmentsN * kResults> share(step % kScalingSteps * kStepSlots +
                                                               slot - kDelay);
#pragma unroll
    for (int turn = 0; turn < share.kMost; ++turn) {
      if (turn >= share.count) break;
      const int fn = (share.first + turn) / kResults;
      const int result = (share.first + turn) % kResults;
      sums_.add(fragment_of(finished), fn, result, static_cast<float>(late_sums_[fn][result]),
                late_scales_.of[fn][result % kLaneScales]);
      pin_here(sums_.at(fragment_of(finished), fn, result));
    }
  }

  CK_DEVICE void finish_sums() {
    if constexpr (kScalesSums) {
#pragma unroll
      for (int slot = 0; slot < kScalingSteps * kStepSlots; ++slot) {
        add_scaled(slot / kStepSlots, slot % kStepSlots);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kFragmentsM * kFragmentsN * kResults; ++i) {
        const int fm = i / kResults / kFragmentsN;
        const int fn = i / kResults % kFragmentsN;
        sums_.at(fm, fn, i % kResults) =
            static_cast<float>(accumulators_[fm][fn][i % kResults]) * Widener::kDivisor;
      }
    }
  }

  const GemmProblem& problem_;
  const Work& work_;
  Shared& shared_;
  int first_column_;  // of the wave
  StageOrder<C::kTileK> order_;
  Scales scales_;
  Widener widener_;
  uint32_t weight_offsets_[kFragmentsN];
  uint32_t token_offsets_[Activations::kLoads];

  // Every index is a constant once the loops are unrolled, and only what is live takes registers.
  Loaded loaded_[kStages];
  Operands operands_[kSteps];
  uint32_t codes_;  // the word that is being widened
  Part widened_[2 * kWidenedParts][kFragmentsN];
  ColumnScales column_scales_{};
  ColumnScales late_scales_{};
  typename Atom<kMath>::Sum accumulators_[kFragmentsM][kFragmentsN][kResults] = {};
  typename Atom<kMath>::Sum late_sums_[kFragmentsN][kResults] = {};
  Sums sums_{};
};

}  // namespace torch_ck::gpu::tile
