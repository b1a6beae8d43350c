// NVIDIA's pipelined main loop: out = A B^T for one tile and one slice of K, for FP8, INT8 and
// INT4 x 16-bit.
//
// Tile     32 to 128 tokens by 128 or 256 columns, by 128 of K. Warps lie along M and N.
// Roles    Every warp both loads and multiplies.
// Memory   Both operands: global -> cp.async -> a ring of kStages in shared memory -> ldmatrix ->
//          registers, one step of 32 ahead of mma.sync. One barrier a stage.
//          Scales: global -> registers -> two shared buffers. Zero points: global -> registers.
// Sums     A stage is one scale group, which is summed from zero, then scaled and added in fp32.
//          Without scales along K, INT8 sums stay in int32.
//
// Each lane feeds the instructions consecutive columns, and so can store them as one vector.
#pragma once

#include "gpu/tile/finish.h"
#include "gpu/tile/pipelined/scales.h"
#include "gpu/tile/pipelined/stages.h"
#include "gpu/tile/pipelined/weight_layout.h"

namespace torch_ck::gpu::tile {

template <typename C>
class MultistageLoop {
  static constexpr Math kMath = C::kMath;
  static constexpr int kStages = C::kStages;
  static constexpr int kFragmentsM = C::kFragmentsM;
  static constexpr int kFragmentsN = C::kFragmentsN;
  static constexpr int kLaneColumns = kFragmentsN * Lanes::kRun;
  static constexpr bool kWidens = C::kWidensNibbles;
  static constexpr bool kScalesSums = StageScales<C>::kLoads > 0;

  static constexpr int kStepK = 32;
  static constexpr int kSteps = C::kTileK / kStepK;
  static constexpr int kChunkTokenElements = 8 * kChunkBytes / C::kMathBits;
  static constexpr int kTokenChunks = C::kTileK / kChunkTokenElements;
  static constexpr int kColumnChunks = C::kTileK * C::kWeightBits / 8 / kChunkBytes;
  static constexpr int kTokenCopies = C::kTileM * kTokenChunks / C::kThreads;
  static constexpr int kWeightCopies = C::kTileN * kColumnChunks / C::kThreads;
  // The steps over which a stage's copies are spread. With two stages they must start at once, and
  // a loop that scales is short of issue slots, of which each batch of copies costs three.
  static constexpr int kCopySteps = kStages == 2 || kScalesSums ? 1 : kSteps - 1;
  static_assert(kSteps % 2 == 0 && C::kTileM * kTokenChunks % C::kThreads == 0);

  // The four lanes that have the same columns share out their zero points.
  static constexpr int kZeroLoads = kLaneColumns / Lanes::kGroups;

  using Scales = StageScales<C>;
  using Layout = WeightLayout<kColumnChunks, kLaneColumns>;

  // A slot of the ring has the weights, and then the activations.
  static constexpr uint32_t kWeightBytes = C::kTileN * kColumnChunks * kChunkBytes;
  static constexpr uint32_t kSlotBytes = kWeightBytes + C::kTileM * kTokenChunks * kChunkBytes;

  struct Shared {
    typename Scales::Buffer scales[2];
    EpilogueTerms<C::kTileM, C::kTileN> terms;
  };

  // An RTX card's limit. The scheduler has a little too, and the ring starts on a multiple of 128.
  static_assert(kArchitecture == Architecture::kSm90 ||
                sizeof(Shared) + 256 + kStages * kSlotBytes <= 99 * 1024);

  // A lane's operands of one step.
  static constexpr int kStepWords = kStepK / Lanes::kGroups * C::kMathBits / 32;
  struct Fragments {
    Words<kStepWords> weights[kFragmentsN][Lanes::kOperandRows];
    Words<kStepWords> tokens[kFragmentsM];
  };

 public:
  CK_DEVICE MultistageLoop(const GemmProblem& problem, const Work& work)
      : problem_(problem),
        work_(work),
        shared_(shared<Shared>()),
        order_(work),
        layout_{problem.b.preshuffled},
        scales_(problem, work, {}),
        zeros_(problem,
               [&](int i) {
                 return clamped_column({}, work,
                                       first_lane_column() + i * Lanes::kGroups + Lanes::group());
               }),
        chunk_stride_(static_cast<uint32_t>(problem.b.chunk_stride)) {
#pragma unroll
    for (int i = 0; i < kWeightCopies; ++i) {
      const auto [column, chunk] = layout_.cell_at(i * C::kThreads + thread_id());
      const uint32_t row = problem.b.permutation.stored_row_of(clamped_column({}, work, column));
      weight_offsets_[i] = pinned(row / kTileRows * static_cast<uint32_t>(problem.b.tile_stride) +
                                  row % kTileRows * static_cast<uint32_t>(problem.b.row_stride) +
                                  chunk * chunk_stride_);
    }
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      const uint32_t row = row_of_token(work, (i * C::kThreads + thread_id()) / kTokenChunks);
      token_offsets_[i] = pinned(row * static_cast<uint32_t>(problem.a.row_stride) +
                                 copied_token_chunk() * kChunkBytes);
    }
  }

  CK_DEVICE void start() {
    if constexpr (kWidens) {
#pragma unroll
      for (uint32_t& addend : addends_) addend = int4_addend<kMath>(kInt4DefaultZero);
    }
    release_next_kernel();
    wait_for_prior_kernel();
    copy_first_stage();
#pragma unroll
    for (int stage = 1; stage < kStages - 1; ++stage) {
#pragma unroll
      for (int step = 0; step < kCopySteps; ++step) copy(stage, step, stage * kSlotBytes);
    }
    load_zeros(order_.first_k());
    load_scales(order_.first_k());
  }

  CK_DEVICE void run(const GemmProblem& problem, const Schedule& schedule) {
    shared_.terms.fill(problem, work_, {}, C::kThreads);
    if constexpr (kScalesSums) shared_.scales[1].clear();
    next_zeros(order_.k_of(1));

    // A round begins with the last step of the stage before, which hides the barrier and the first
    // reads. In the middle of a round the compiler would move that step in front of the barrier.
    Fragments fragments[2] = {};
    uint32_t free_slot = (kStages - 1) * kSlotBytes;
#pragma unroll 1
    for (uint32_t stage = 0; stage < order_.count(); ++stage) {
      const uint32_t slot = free_slot == (kStages - 1) * kSlotBytes ? 0 : free_slot + kSlotBytes;
      cp_async_wait_group<kStages - 2>();
      block_barrier();  // the stage has arrived, and every warp has read all of the one before
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        fragments[step % 2] = read(slot, step);
        if (step < kCopySteps) copy(stage + kStages - 1, step, free_slot);
        multiply(fragments[1 - step % 2], kScalesSums && step == 1);
        if (kScalesSums && step == 0) add_scaled(shared_.scales[1 - stage % 2]);
      }
      write_scales(shared_.scales[stage % 2]);
      load_scales(order_.k_of(stage + 1));
      next_zeros(order_.k_of(stage + 2));
      free_slot = slot;
    }
    multiply(fragments[1], false);
    if constexpr (kScalesSums) {
      block_barrier();
      add_scaled(shared_.scales[1 - order_.count() % 2]);
    }

    for_each_result([&](int fm, int fn, int i) {
      float& sum = sums_.at(fm, fn, i);
      if constexpr (kWidens) sum *= kOrderedNibbleDivisor<kMath>;
      if constexpr (!kScalesSums) sum = static_cast<float>(accumulators_[fm][fn][i]);
    });
    finish_tile<C, kStages * kSlotBytes>(sums_, shared_.terms, {}, work_, schedule,
                                         dynamic_shared());
  }

 private:
  static CK_DEVICE int first_lane_column() {
    return C::first_wave_column() + Lanes::operand_row() * kFragmentsN;
  }

  // ---- From global to shared memory

  // Eight chunks that are read together lie in different banks: those of eight tokens for ldmatrix,
  // and four each of two tokens for plain loads.
  static CK_DEVICE int swizzled(int token, int chunk) {
    return kWidens ? Lanes::swizzle<kTokenChunks>(token, chunk) : chunk ^ token % 8;
  }

  // A thread's copies land side by side with its neighbours', so the swizzle is in their source.
  static CK_DEVICE int copied_token_chunk() {
    return swizzled(thread_id() / kTokenChunks, thread_id() % kTokenChunks);
  }

  static CK_DEVICE uint8_t* destination(uint32_t start, int copy) {
    return dynamic_shared() + start + (copy * C::kThreads + thread_id()) * kChunkBytes;
  }

  static CK_DEVICE uint32_t weight_chunk(uint32_t k) {
    return k / (8 * kChunkBytes / C::kWeightBits);
  }

  // Past the end of K, activations are zeros and weights repeat.
  CK_DEVICE void copy_first_stage() const {
    const uint32_t k = order_.first_k();
#pragma unroll
    for (int i = 0; i < kWeightCopies; ++i) {
      const uint32_t chunk = layout_.cell_at(i * C::kThreads + thread_id()).chunk;
      const uint32_t first = lesser(weight_chunk(k), weight_chunk(work_.k_end) - 1 - chunk);
      cp_async(destination(0, i), problem_.b.data + (weight_offsets_[i] + first * chunk_stride_),
               true);
    }
    const bool exists = k + copied_token_chunk() * kChunkTokenElements < work_.k_end;
    const uint8_t* tokens = problem_.a.data + (exists ? k / kChunkTokenElements * kChunkBytes : 0);
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      cp_async_or_zeros(destination(kWeightBytes, i), tokens + token_offsets_[i], exists);
    }
    cp_async_commit_group();
  }

  // One step's share of a stage.
  CK_DEVICE void copy(uint32_t stage, int step, uint32_t slot) const {
    constexpr int kCopies = kWeightCopies + kTokenCopies;
    const bool exists = stage < order_.count();
    const uint32_t k = order_.k_of(stage);
    const uint8_t* weights = problem_.b.data + weight_chunk(k) * chunk_stride_;
    const uint8_t* tokens = problem_.a.data + k / kChunkTokenElements * kChunkBytes;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * kCopySteps / kCopies != step) continue;
      const uint8_t* source = i < kWeightCopies ? weights + weight_offsets_[i]
                                                : tokens + token_offsets_[i - kWeightCopies];
      cp_async(destination(slot, i), source, exists);
    }
    if (step == kCopySteps - 1) cp_async_commit_group();
  }

  CK_DEVICE void load_scales(uint32_t k) {
    if constexpr (kScalesSums) {
#pragma unroll
      for (int i = 0; i < Scales::kLoads; ++i) loaded_scales_[i] = scales_.load(i, k);
    }
  }

  CK_DEVICE void write_scales(typename Scales::Buffer& buffer) const {
    if constexpr (kScalesSums) {
#pragma unroll
      for (int i = 0; i < Scales::kLoads; ++i) scales_.write(i, loaded_scales_[i], buffer);
    }
  }

  CK_DEVICE void load_zeros(uint32_t k) {
    if (kWidens && problem_.b_zero.present()) {
#pragma unroll
      for (int i = 0; i < kZeroLoads; ++i) loaded_zeros_[i] = zeros_.load(i, k);
    }
  }

  // Takes up the zero points that have been loaded, and loads those at `k`.
  CK_DEVICE void next_zeros(uint32_t k) {
    if constexpr (kWidens) {
      if (!problem_.b_zero.present()) return;
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        const uint32_t addend = int4_addend<kMath>(loaded_zeros_[i / Lanes::kGroups].word);
        addends_[i] = shuffle_xor(addend, Lanes::group() ^ i % Lanes::kGroups);
      }
      load_zeros(k);
    }
  }

  // ---- From shared memory to registers

  [[nodiscard]] CK_DEVICE Fragments read(uint32_t slot, int step) const {
    // ldmatrix reads four matrices, each of one chunk from eight columns or tokens.
    constexpr int kStepChunks = kColumnChunks / kSteps;
    constexpr int kReadColumns = 4 / kStepChunks;
    const int matrix = lane_id() / 8;
    const int row = lane_id() % 8;
    Fragments fragments;

    const uint32_t weights = slot + layout_.offset_of(C::first_wave_column() + row * kLaneColumns +
                                                          matrix % kReadColumns,
                                                      matrix / kReadColumns);
#pragma unroll
    for (int column = 0; column < kLaneColumns; column += kReadColumns) {
      const Words<4> words =
          ldmatrix_x4(dynamic_shared() + (weights ^ layout_.offset_of(column, step * kStepChunks)));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int own = column + i % kReadColumns;
        auto& fragment = fragments.weights[own / 2][own % 2];
        if constexpr (kWidens) {
          fragment = widen_int4_in_order<kMath>(words[i], addends_[own]);
        } else {
          fragment[i / kReadColumns] = words[i];
        }
      }
    }

    const int token =
        C::first_wave_token() + (kWidens ? Lanes::operand_token() : matrix / 2 * 8 + row);
    const int chunk = swizzled(token, kWidens ? Lanes::group() : matrix % 2);
    const uint32_t first = slot + kWeightBytes + (token * kTokenChunks + chunk) * kChunkBytes;
    const uint8_t* tokens = dynamic_shared() + (first ^ step * kTokenChunks / kSteps * kChunkBytes);
#pragma unroll
    for (int fm = 0; fm < kFragmentsM; fm += kWidens ? 1 : 2) {
      const auto* address =
          reinterpret_cast<const Chunk*>(tokens) + fm * Lanes::kTokens * kTokenChunks;
      if constexpr (kWidens) {
        // A lane has eight consecutive weights, so it needs a whole chunk of activations.
        fragments.tokens[fm] = *address;
      } else {
        const Words<4> words = ldmatrix_x4(address);
        fragments.tokens[fm] = words.template part<2>(0);
        fragments.tokens[fm + 1] = words.template part<2>(1);
      }
    }
    return fragments;
  }

  // ---- Arithmetic

  CK_DEVICE void multiply(const Fragments& fragments, bool from_zero) {
    if (from_zero) for_each_result([&](int fm, int fn, int i) { accumulators_[fm][fn][i] = 0; });
#pragma unroll
    for (int fm = 0; fm < kFragmentsM; ++fm) {
      accumulate_runs<kMath>(fragments.weights, fragments.tokens[fm], accumulators_[fm]);
    }
  }

  CK_DEVICE void add_scaled(const typename Scales::Buffer& scales) {
    const int first_token = C::first_wave_token() + Lanes::result_token();
    for_each_result([&](int fm, int fn, int i) {
      float scale =
          scales.of_column(first_lane_column(), fn * Lanes::kRun + i / Lanes::kResultTokens);
      if constexpr (C::kHasTokenScales) {
        scale *= scales.of_token(first_token + fm * Lanes::kTokens + i % Lanes::kResultTokens);
      }
      sums_.add(fm, fn, i, static_cast<float>(accumulators_[fm][fn][i]), scale);
    });
  }

  template <typename Use>
  static CK_DEVICE void for_each_result(Use use) {
#pragma unroll
    for (int i = 0; i < kFragmentsM * kFragmentsN * kResults; ++i) {
      use(i / kResults / kFragmentsN, i / kResults % kFragmentsN, i % kResults);
    }
  }

  const GemmProblem& problem_;
  const Work& work_;
  Shared& shared_;
  StageOrder<C::kTileK> order_;
  Layout layout_;
  Scales scales_;
  ZeroPoints<kZeroLoads> zeros_;
  uint32_t chunk_stride_;
  uint32_t weight_offsets_[kWeightCopies];
  uint32_t token_offsets_[kTokenCopies];

  typename Scales::Loaded loaded_scales_[greater(Scales::kLoads, 1)];
  LoadedElement loaded_zeros_[kZeroLoads] = {};
  uint32_t addends_[kLaneColumns];
  typename Atom<kMath>::Sum accumulators_[kFragmentsM][kFragmentsN][kResults] = {};
  WaveSums<C::kWaveM, kFragmentsN, kLaneColumns> sums_{};
};

}  // namespace torch_ck::gpu::tile
