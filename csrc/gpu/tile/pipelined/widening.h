// The pipelined main loop for FP8 on sm_90, whose mma.sync takes it only as float16: out = A B^T
// for one tile and one slice of K. A block widens each element once.
//
// Tile     64 or 128 tokens by 256 columns, by 128 of K. A warp has 32 columns of all tokens.
// Roles    Every warp loads, widens and multiplies: its own weights, and a share of the tokens.
// Memory   Weights: global -> cp.async -> the warp's shared memory -> ldmatrix -> widened into
//          registers, which hold them for the whole stage.
//          Activations: global -> cp.async -> the thread's shared memory -> widened into a ring of
//          three, a stage ahead -> ldmatrix. Scales: global -> registers -> the same ring.
//          A warp arrives at the barrier a stage before it waits there. So warps drift apart, and
//          one multiplies while another loads.
// Sums     A stage is one scale group. In each *turn*, sixteen tokens are summed over it from zero,
//          then scaled and added in fp32.
#pragma once

#include "gpu/tile/finish.h"
#include "gpu/tile/pipelined/scales.h"
#include "gpu/tile/pipelined/stages.h"

namespace torch_ck::gpu::tile {

template <typename C>
class WideningLoop {
  static constexpr int kFragmentsN = C::kFragmentsN;
  static constexpr int kLaneColumns = kFragmentsN * Lanes::kRun;
  static constexpr int kChunks = C::kTileK / kChunkBytes;  // each is one instruction's K
  static constexpr int kTokenStep = C::kThreads / kChunks;
  static constexpr int kTokenCopies = C::kTileM / kTokenStep;
  static constexpr int kTurnTokens = 2 * Lanes::kTokens;
  static constexpr int kTurns = C::kTileM / kTurnTokens;
  static constexpr int kRowChunks = 2 * kChunks + 1;  // the odd one spreads tokens over all banks

  using Scales = StageScales<C>;
  using Order = StageOrder<C::kTileK>;
  using Codes = Words<4>[kChunks];
  static_assert(kFragmentsN == 2 && Scales::kLoads == 1 && C::kStages == 3);

  struct Slot {
    Chunk tokens[C::kTileM][kRowChunks];
    typename Scales::Buffer scales;
  };

  // Where a thread reads and writes. Offsets are in dynamic shared memory, and in its first slot.
  struct alignas(16) Places {
    const uint8_t* weight_rows[kFragmentsN];
    const uint8_t* token_rows[kTokenCopies];
    uint32_t weights_to, weights_from, tokens_to, tokens_from;
    uint32_t token_scales, column_scale, products_from, own;
    Scales scales;
  };

  // Beside the sums of 128 tokens, the registers have no room for them.
  static constexpr bool kSharesPlaces = C::kTileM == 128;
  static constexpr int kPlacesChunks = sizeof(Places) / kChunkBytes | 1;

  struct Dynamic {
    Slot ring[C::kStages];
    Chunk weights[kChunks][C::kThreads];
    Chunk codes[kTokenCopies][C::kThreads];
    Chunk products[C::kThreads];
    Chunk places[C::kThreads][kPlacesChunks];
  };
  static_assert(sizeof(Dynamic) <= kWideningBytes);

  struct Shared {
    EpilogueTerms<C::kTileM, C::kTileN> terms;
    Chunk zeros;
    Chunk order;
    uint64_t barrier;
  };

 public:
  CK_DEVICE WideningLoop(const GemmProblem& problem, const Work& work)
      : problem_(problem),
        work_(work),
        shared_(shared<Shared>()),
        order_(work),
        places_(places_of(problem, work)) {}

  CK_DEVICE void start() {
    release_next_kernel();
    wait_for_prior_kernel();
    copy_first_stage();
    first_scale_ = places_.scales.load(0, order_.first_k());
    copy_tokens(places_, order_.k_of(1));
    cp_async_commit_group();
    loaded_scale_ = places_.scales.load(0, order_.k_of(1));
  }

  CK_DEVICE void run(const GemmProblem& problem, const Schedule& schedule) {
    Dynamic& memory = at<Dynamic>(0);
    const uint32_t kept = offset_of(memory.places[thread_id()]);
    if constexpr (kSharesPlaces) at<Places>(kept) = places_;
    auto& kept_order = reinterpret_cast<Order&>(shared_.order);
    if (thread_id() == 0) {
      barrier_init(shared_.barrier, C::kThreads);
      kept_order = order_;
      shared_.zeros = {};
    }
    shared_.terms.fill(problem, work_, {}, C::kThreads);
    block_barrier();
    clear_sums();
    cp_async_wait_group<1>();
    widen_tokens(kLastSlot + places_.own, places_.tokens_to);
    places_.scales.write(0, first_scale_, memory.ring[0].scales);
    barrier_arrive(shared_.barrier);

    uint32_t left = order_.count();
#pragma unroll 1
    do {
      const Places places = kSharesPlaces ? at<Places>(kept) : places_;
      const Order order = kSharesPlaces ? kept_order : order_;
      const uint32_t stage = order.count() - left;
      const uint32_t slot = stage % C::kStages * sizeof(Slot);
      const uint32_t next = slot == kLastSlot ? 0 : slot + sizeof(Slot);
      cp_async_wait_group<0>();
      wave_barrier();
      // The tokens in `slot` are widened, and every warp has left `next`.
      barrier_wait(shared_.barrier, stage % 2);

      Codes codes;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        codes[i] = ldmatrix_x4(&at(places.weights_from) + i * C::kThreads);
      }
      multiply_scales(places, slot);
      widen_tokens(offsetof(Dynamic, codes) + places.own, next + places.tokens_to);
      wave_barrier();
      copy_next(places, order.k_of(stage + 1), order.k_of(stage + 2));
      advance_scales(places.scales, next, order.k_of(stage + 2));
      barrier_arrive(shared_.barrier);

      multiply(codes, &at(slot + places.tokens_from), &at(places.products_from));
    } while (--left != 0);
    cp_async_wait_group<0>();
    finish_tile<C, sizeof(memory.ring)>(sums_, shared_.terms, {}, work_, schedule, memory.ring);
    block_barrier();
    if (thread_id() == 0) barrier_invalidate(shared_.barrier);
  }

 private:
  static constexpr uint32_t kLastSlot = (C::kStages - 1) * sizeof(Slot);

  template <typename T = Chunk>
  static CK_DEVICE T& at(uint32_t offset) {
    return *reinterpret_cast<T*>(dynamic_shared() + static_cast<int>(offset));
  }

  static CK_DEVICE uint32_t offset_of(const auto& part) { return pinned(shared_offset(&part)); }

  // Spreads over all banks the columns that ldmatrix reads at once, which are four apart.
  static CK_DEVICE int swizzled(int column) { return column ^ column / 8; }

  // A warp copies two chunks of 16 columns at a time, in the order that they have in global memory.
  static CK_DEVICE int copied_chunk(const Operand& b) {
    return b.preshuffled ? lane_id() / kTileRows : lane_id() % 2;
  }

  static CK_DEVICE Places places_of(const GemmProblem& problem, const Work& work) {
    const Dynamic& memory = at<Dynamic>(0);
    const Slot& slot = memory.ring[0];
    const Operand& b = problem.b;
    const int lane = lane_id();
    const int wave = wave_id() * kWaveSize;
    const int copied = b.preshuffled ? lane % kTileRows : lane / 2;
    const int token = thread_id() / kChunks;
    const int chunk = thread_id() % kChunks;
    const int turn = lane / Lanes::kGroups % kTurns;
    Places places{
        .weights_to = offset_of(memory.weights[copied_chunk(b)][wave + copied]),
        .weights_from = offset_of(memory.weights[0][wave + swizzled(lane % 8 * 4 + lane / 8)]),
        .tokens_to = offset_of(slot.tokens[token][chunk]),
        .tokens_from = offset_of(slot.tokens[lane / 16 * 8 + lane % 8][lane / 8 % 2 * kChunks]),
        .token_scales = offset_of(slot.scales.of_token(turn * kTurnTokens + Lanes::result_token())),
        .column_scale = offset_of(slot.scales.of_column(C::first_wave_column(), 0)),
        .products_from = offset_of(memory.products[wave + Lanes::group()]),
        .own = pinned(static_cast<uint32_t>(thread_id() * kChunkBytes)),
        .scales = Scales(problem, work, {})};
#pragma unroll
    for (int fn = 0; fn < kFragmentsN; ++fn) {
      const int column = C::first_wave_column() + swizzled(fn * kTileRows + copied);
      const uint32_t row = b.permutation.stored_row_of(clamped_column({}, work, column));
      places.weight_rows[fn] = pinned(b.chunk(row, copied_chunk(b)));
    }
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      places.token_rows[i] =
          pinned(token_row(problem.a, work, token + i * kTokenStep) + chunk * kChunkBytes);
    }
    return places;
  }

  // ---- From global to shared memory

  // `bytes_of` is told how many chunks a copy lies after the lane's first.
  template <typename BytesOf>
  static CK_DEVICE void copy_weights(const Places& places, BytesOf bytes_of) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int ahead = i / 2 * 2;
      cp_async(&at(places.weights_to) + ahead * C::kThreads + i % 2 * kTileRows,
               places.weight_rows[i % 2] + bytes_of(ahead), true);
    }
  }

  static CK_DEVICE void copy_tokens(const Places& places, uint32_t k) {
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      cp_async(&at(offsetof(Dynamic, codes) + places.own) + i * C::kThreads,
               places.token_rows[i] + k, true);
    }
  }

  // Its activations wait in the last slot, so that the second stage's can be copied too. Past the
  // end of K, activations are zeros and weights repeat.
  CK_DEVICE void copy_first_stage() const {
    const uint32_t k = order_.first_k();
    const bool exists = k + thread_id() % kChunks * kChunkBytes < work_.k_end;
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      cp_async_or_zeros(&at(kLastSlot + places_.own) + i * C::kThreads,
                        places_.token_rows[i] + (exists ? k : 0), exists);
    }
    cp_async_commit_group();
    const uint32_t last = work_.k_end / kChunkBytes - 1 - copied_chunk(problem_.b);
    copy_weights(places_, [&](uint32_t ahead) {
      return static_cast<int>(lesser(k / kChunkBytes + ahead, last)) * problem_.b.chunk_stride;
    });
  }

  // Under a constant stride, the offsets cost no instructions.
  CK_DEVICE void copy_next(Places places, uint32_t weights_k, uint32_t tokens_k) const {
    const auto copy = [&](uint64_t stride) {
#pragma unroll
      for (auto& row : places.weight_rows) row = pinned(row + weights_k / kChunkBytes * stride);
      copy_weights(places, [&](uint32_t ahead) { return ahead * stride; });
      copy_tokens(places, tokens_k);
    };
    problem_.b.preshuffled ? copy(kTileRows * kChunkBytes) : copy(kChunkBytes);
    cp_async_commit_group();
  }

  // Writes the scale that has been loaded, and loads the one at `k`.
  CK_DEVICE void advance_scales(const Scales& scales, uint32_t slot, uint32_t k) {
    const auto advance = [&](Scales known) {
      known.write(0, loaded_scale_, at<Slot>(slot).scales);
      loaded_scale_ = known.load(0, k);
    };
    scales.with_float32_apart(advance);
  }

  // ---- Within shared memory

  // ldmatrix gives a lane the same word of both halves as it has of the weights' chunk.
  static CK_DEVICE void widen_tokens(uint32_t from, uint32_t to) {
    Chunk codes[kTokenCopies];
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) codes[i] = (&at(from))[i * C::kThreads];
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      Chunk halves[2];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const Words<2> pairs = widen_fp8<Math::kFloat16>(codes[i][word]);
        halves[0][word] = pairs[0];
        halves[1][word] = pairs[1];
      }
      Chunk* const token = &at(to) + i * kTokenStep * kRowChunks;
      token[0] = halves[0];
      token[kChunks] = halves[1];
    }
  }

  // A warp's columns share one scale, so its lanes share out the products with the tokens'. Each
  // takes the four that one group of lanes needs in one turn.
  static CK_DEVICE void multiply_scales(const Places& places, uint32_t slot) {
    const uint64_t* const pairs = &at<uint64_t>(slot + places.token_scales);
    Chunk products;
    products.set_part(0, bit_cast<Words<2>>(pairs[0]));
    products.set_part(1, bit_cast<Words<2>>(pairs[Lanes::kTokens / 2]));
#pragma unroll
    for (uint32_t& word : products.word) {
      word = bit_cast<uint32_t>(bit_cast<float>(word) * at<float>(slot + places.column_scale));
    }
    at(offsetof(Dynamic, products) + places.own) = products;
  }

  // ---- Arithmetic

  // Loading the zeros fixes the sums' registers, each in the other bank than its partial sum's.
  CK_DEVICE void clear_sums() {
#pragma unroll
    for (int i = 0; i < C::kFragmentsM * kFragmentsN; ++i) {
      float zeros[kResults];
      read_again(shared_.zeros, zeros);
#pragma unroll
      for (int j = 0; j < kResults; ++j) sums_.at(i / 2, i % 2, j ^ 1) = zeros[j];
    }
  }

  CK_DEVICE void multiply(const Codes& codes, const Chunk* rows, const Chunk* products) {
    constexpr int kReadsAhead = kSharesPlaces ? 2 : 3;
    Words<4> tokens[kTurns * kChunks];
    const auto read = [&](int i) {
      tokens[i] = ldmatrix_x4(rows + i / kChunks * kTurnTokens * kRowChunks + i % kChunks);
    };
#pragma unroll
    for (int i = 0; i < kReadsAhead; ++i) read(i);

    Words<2> weights[kChunks][kFragmentsN][Lanes::kOperandRows];
#pragma unroll
    for (int i = 0; i < kChunks * kLaneColumns; ++i) {
      weights[i / 4][i / 2 % 2][i % 2] = widen_fp8<Math::kFloat16>(codes[i / 4][i % 4]);
    }

#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Chunk scales = products[turn * Lanes::kGroups];
      float partials[2][kFragmentsN][kResults] = {};
#pragma unroll
      for (int i = turn * kChunks; i < (turn + 1) * kChunks; ++i) {
        if (i + kReadsAhead < kTurns * kChunks) read(i + kReadsAhead);
#pragma unroll
        for (int fm = 0; fm < 2; ++fm) {
          accumulate_runs<Math::kFloat16>(weights[i % kChunks], tokens[i].template part<2>(fm),
                                          partials[fm]);
        }
      }
      // Short of registers, the compiler would put off each read until it is needed.
      if (turn + 1 < kTurns) fence_schedule();
#pragma unroll
      for (int i = 0; i < 2 * kFragmentsN * kResults; ++i) {
        const int fm = i / kResults / kFragmentsN;
        const int fn = i / kResults % kFragmentsN;
        sums_.add(2 * turn + fm, fn, i % kResults, partials[fm][fn][i % kResults],
                  bit_cast<float>(scales[fm * 2 + i % 2]));
      }
    }
  }

  const GemmProblem& problem_;
  const Work& work_;
  Shared& shared_;
  Order order_;
  Places places_;

  LoadedElement first_scale_;
  LoadedElement loaded_scale_;
  WaveSums<C::kTileM, kFragmentsN, kLaneColumns> sums_;
};

}  // namespace torch_ck::gpu::tile
