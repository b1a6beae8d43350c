// The general loop: out = A B^T for every problem that the tuned loops do not take, such as any
// pairing of formats, scale groups of 16, ragged K and unaligned weights.
//
// Tile     64 tokens by 64 columns by 64 of K. Each of four waves has 16 columns.
// Roles    All waves load a stage, and then all multiply it. Nothing overlaps.
// Memory   Both operands: global -> registers, where they widen to bfloat16 -> one shared buffer.
//          That is exact for every format but float16, which goes as two planes that add up to it.
// Sums     Every 16 of K are summed from zero, then scaled and added in fp32.
#pragma once

#include "gpu/tile/finish.h"
#include "gpu/tile/kernels.h"

namespace torch_ck::gpu::tile {

template <TileShape kShape>
class GeneralLoop {
  static constexpr Math kMath = Math::kBFloat16;
  static constexpr int kSide = kShape.m;
  static constexpr int kDepth = kShape.depth;
  static constexpr int kThreads = kShape.waves() * kWaveSize;
  static_assert(kShape.n() == kSide && kShape.fragments_n == 1 && kShape.waves_k == 1);

  // A thread moves one step of a row at a time: the smallest scale group.
  static constexpr int kStep = 16;
  static constexpr int kSteps = kDepth / kStep;
  static constexpr int kRowStep = kThreads / kSteps;
  using Step = Words<kStep / 2>;

  // gfx950 and gfx1250 multiply 32 deep, and get zeros for the second half.
  static constexpr int kFragmentWords = kStep / 2 / Lanes::kGroups;
  using Fragment = Words<Atom<kMath>::kWords>;

  struct Side {
    // The padding spreads the rows over the banks.
    struct Row {
      Words<kFragmentWords> fragments[kSteps][Lanes::kGroups];
      Chunk padding;
    };

    Row planes[2][kSide];
    float scales[kSteps][kSide];
    WideningTable<kMath> table;

    [[nodiscard]] CK_DEVICE Fragment read(int plane, int row, int step) const {
      Fragment fragment{};
      fragment.set_part(0, planes[plane][row].fragments[step][Lanes::group()]);
      return fragment;
    }
  };

  struct Shared {
    Side sides[2];
    uint32_t a_rows[kSide];
    EpilogueTerms<kSide, kSide, true> terms;
  };

  // The codes of one step of a row. Missing elements read as zero bytes.
  static CK_DEVICE Step load_step(const Operand& operand, const uint8_t* row, uint32_t k,
                                  int elements) {
    const int bits = bits_of(operand.format);
    const uint32_t offset = k / kStep * (2 * bits);
    const uint8_t* address =
        row + offset / kChunkBytes * operand.chunk_stride + offset % kChunkBytes;
    // 16-bit rows are never preshuffled, so a step is always contiguous.
    if (elements < kStep || !(kLoadsAnyAddress || is_aligned(address, bits == 4 ? 8 : 16))) {
      return load_bytes<kStep / 2>(address, elements * bits / 8);
    }
    Step codes{};
    if (bits == 4) {
      codes.set_part(0, load_vector<2>(address));
    } else {
      codes.set_part(0, load_vector<4>(address));
      if (bits == 16) codes.set_part(1, load_vector<4>(address + kChunkBytes));
    }
    return codes;
  }

  static CK_DEVICE uint32_t truncated_pair(float low, float high) {
    return pick_bytes<0x7632>(bit_cast<uint32_t>(low), bit_cast<uint32_t>(high));
  }

  // Gives the first plane, and for float16 sets `rest` to the second.
  static CK_DEVICE Step widen(Format format, const Step& codes, int elements, float zero,
                              const WideningTable<kMath>& table, Step& rest) {
    Step pairs = codes;
    if (format == Format::kFloat16) {
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i) {
        const float low = float16_value(codes[i]);
        const float high = float16_value(codes[i] >> 16);
        pairs[i] = truncated_pair(low, high);
        rest[i] = truncated_pair(low - bit_cast<float>(pairs[i] << 16),
                                 high - bit_cast<float>(pairs[i] & 0xFFFF0000U));
      }
    } else if (bits_of(format) == 8) {
#pragma unroll
      for (int i = 0; i < kStep / 4; ++i) pairs.set_part(i, table.widen(codes[i]));
    } else if (bits_of(format) == 4) {
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i) {
        const uint32_t low = codes[i / 4] >> (i % 4 * 8) & 0xFU;
        const uint32_t high = codes[i / 4] >> (i % 4 * 8 + 4) & 0xFU;
        pairs[i] = format == Format::kFp4 ? table.pair(low, high)
                                          : truncated_pair(static_cast<float>(low) - zero,
                                                           static_cast<float>(high) - zero);
        if (2 * i >= elements) pairs[i] = 0;  // INT4's code 0 is not zero
      }
    }
    return pairs;
  }

  static CK_DEVICE void stage(const GemmProblem& problem, const Work& work, bool is_weight,
                              uint32_t stage_k, Side& side) {
    const Operand& operand = is_weight ? problem.b : problem.a;
    const BlockValues& scale = is_weight ? problem.b_scale : problem.a_scale;
    const int step = thread_id() % kSteps;
    const uint32_t k = stage_k + step * kStep;
    if (k >= work.k_end) return;
    const auto elements = static_cast<int>(lesser<uint32_t>(work.k_end - k, kStep));
#pragma unroll 1
    for (int row = thread_id() / kSteps; row < kSide; row += kRowStep) {
      const uint32_t a_row = shared<Shared>().a_rows[row];
      const uint8_t* data =
          is_weight ? weight_row(operand, work, row) : operand.data + a_row * operand.row_stride;
      const Step codes = load_step(operand, data, k, elements);
      const auto index =
          static_cast<int>(is_weight ? clamped_column(operand.permutation, work, row) : a_row);
      const auto group_k = static_cast<int>(k);
      side.scales[step][row] = scale.varies_along_k() ? scale.at(index, group_k, 1) : 1.0F;
      uint32_t zero = kInt4DefaultZero;
      if (is_weight && problem.b_zero.present()) {
        zero = load_code(problem.b_zero.data, Format::kUInt8, problem.b_zero.index(index, group_k));
      }
      Step rest{};
      const Step pairs =
          widen(operand.format, codes, elements, static_cast<float>(zero), side.table, rest);
#pragma unroll
      for (int group = 0; group < Lanes::kGroups; ++group) {
        side.planes[0][row].fragments[step][group] = pairs.template part<kFragmentWords>(group);
        if (operand.format == Format::kFloat16) {
          side.planes[1][row].fragments[step][group] = rest.template part<kFragmentWords>(group);
        }
      }
    }
  }

  static CK_DEVICE void multiply(const Side& a, int a_plane, const Side& b, int b_plane, int step,
                                 WaveSums<kSide, 1>& sums) {
    const int first_column = wave_id() * kTileRows;
    Fragment weights[1][Lanes::kOperandRows];
#pragma unroll
    for (int i = 0; i < Lanes::kOperandRows; ++i) {
      weights[0][i] = b.read(b_plane, first_column + Lanes::operand_row() + i, step);
    }
    const float* column_scales = b.scales[step] + first_column + Lanes::result_row();
#pragma unroll
    for (int fm = 0; fm < kSide / Lanes::kTokens; ++fm) {
      const int first_token = fm * Lanes::kTokens;
      const float* token_scales = a.scales[step] + first_token + Lanes::result_token();
      float partial[1][kResults];
      multiply_runs<kMath>(weights, a.read(a_plane, first_token + Lanes::operand_token(), step),
                           partial);
#pragma unroll
      for (int i = 0; i < kResults; ++i) {
        sums.add(fm, 0, i, partial[0][i],
                 column_scales[i / Lanes::kResultTokens] * token_scales[i % Lanes::kResultTokens]);
      }
    }
  }

 public:
  CK_DEVICE GeneralLoop(const GemmProblem& problem, const Work& work)
      : problem_(problem), work_(work) {}

  CK_DEVICE void start() const {
    auto& sides = shared<Shared>().sides;
    release_next_kernel();
    if (bits_of(problem_.a.format) <= 8) sides[0].table.fill(problem_.a.format, kThreads);
    if (bits_of(problem_.b.format) <= 8) sides[1].table.fill(problem_.b.format, kThreads);
    wait_for_prior_kernel();
    if (thread_id() < kSide)
      shared<Shared>().a_rows[thread_id()] = row_of_token(work_, thread_id());
    shared<Shared>().terms.fill(problem_, work_, problem_.b.permutation, kThreads);
  }

  CK_DEVICE void run(const GemmProblem& problem, const Schedule& schedule) const {
    const Work& work = work_;
    auto& [sides, a_rows, terms] = shared<Shared>();
    block_barrier();

    const int a_planes = problem.a.format == Format::kFloat16 ? 2 : 1;
    const int b_planes = problem.b.format == Format::kFloat16 ? 2 : 1;
    WaveSums<kSide, 1> sums{};
#pragma unroll 1
    for (uint32_t k = work.k_begin; k < work.k_end; k += kDepth) {
      stage(problem, work, false, k, sides[0]);
      stage(problem, work, true, k, sides[1]);
      block_barrier();
#pragma unroll 1
      for (int step = 0; step < kSteps && k + step * kStep < work.k_end; ++step) {
#pragma unroll 1
        for (int pass = 0; pass < a_planes * b_planes; ++pass) {
          multiply(sides[0], pass & (a_planes - 1), sides[1], pass >> (a_planes - 1), step, sums);
        }
      }
      block_barrier();
    }
    finish_tile<Config<Recipe::kGeneral, kShape>, sizeof(sides)>(sums, terms, problem.b.permutation,
                                                                 work, schedule, sides);
  }

 private:
  const GemmProblem& problem_;
  const Work& work_;
};

}  // namespace torch_ck::gpu::tile
