// The first kernel of mhc_pre: one slice of each token's products with phi, and of its squares.
//
// Tile: a block takes a run of tokens against all rows of phi, over one slice of K.
// Tokens go from memory straight to registers, while phi passes through shared memory. Matrix cores
// see only bfloat16: phi goes as a high and a low part, which keep 15 of its bits or more, and
// float16 tokens as two parts whose sum is exact. No range or subnormal of float16 then matters.
#pragma once

#include <cstdint>

#include "gpu/mhc/rows.h"

namespace torch_ck::gpu {

template <Math kMath>
inline constexpr int kMostProjectionThreads =
    mhc::most_block_tokens(kArchitecture, format_of(kMath, kArchitecture)) * mhc::kThreadsPerToken;

struct ProjectionWork {
  mhc::ProjectionPlan plan;
  mhc::Fold fold;  // of blocks of tokens
  float* partials;

  [[nodiscard]] CK_DEVICE float* line(int64_t token, int slice) const {
    return partials + (token * plan.slices + slice) * plan.line();
  }
};

struct Parts {
  uint32_t high;
  uint32_t low;
};

// Two pairs of bfloat16. Truncation is cheap, and cannot overflow.
CK_DEVICE Parts split_pair(float first, float second) {
  const auto tops = [](float x, float y) {
    return pick_bytes<0x7632>(bit_cast<uint32_t>(x), bit_cast<uint32_t>(y));
  };
  const auto rest = [](float x) {
    return x - bit_cast<float>(bit_cast<uint32_t>(x) & 0xFFFF0000U);
  };
  return {.high = tops(first, second), .low = tops(rest(first), rest(second))};
}

// kMath is the residual's format. kAligned says that its rows and phi's are whole, aligned chunks;
// as a branch, that would make AMD's compiler wait for each group of loads before the next.
template <Math kMath, bool kAligned>
class Projection {
 public:
  CK_DEVICE Projection(const MhcPreProblem& problem, const ProjectionWork& work)
      : problem_(problem), work_(work) {
    const FoldedBlock block(work.fold);
    slice_ = block.index / work.plan.bands;
    first_row_ = block.index % work.plan.bands * mhc::kBandRows;
    first_token_ = block.item * work.plan.block_tokens + wave_id() * kWaveTokens;
  }

  CK_DEVICE void run() {
    const int stages = problem_.residual.streams * work_.plan.stream_stages;
    const bool has_tokens = first_token_ < token_count();
    const bool moves_phi = wave_id() < kPhiWaves;
    auto& buffers = shared<Buffers>();
    if (kAligned && moves_phi) prefetch_phi(stages);

    // A round loads one stage and multiplies the one before. With the first loads ahead of the
    // loop, AMD's compiler would wait for every round's at once.
    Tokens next_tokens{};
    Phi phi{};
#pragma unroll 1
    for (int next = slice_, buffer = 0;; next += work_.plan.slices, buffer ^= 1) {
      const bool first = next == slice_;
      const bool more = next < stages;
      const Stage stage = stage_at(next);
      if (first) wait_for_prior_kernel();
      Tokens tokens = next_tokens;
      if (kAligned) next_tokens = load_tokens(stage, more && has_tokens);
      if (!first && moves_phi) store_phi(phi, buffers.at[buffer]);
      phi = load_phi(stage, more && moves_phi);
      if (first) continue;
      // Loads by the byte do not stay in flight, so there is no use in starting them early.
      if (!kAligned) tokens = load_tokens(stage_at(next - work_.plan.slices), has_tokens);
      block_barrier();
      if (has_tokens) multiply(buffers.at[buffer], tokens);
      if (!more) break;
    }
    store_partials();
  }

 private:
  using Instruction = Atom<Math::kBFloat16>;

  static constexpr int kWaveTokens = kWaveSize / mhc::kThreadsPerToken;
  static constexpr int kTokenTiles = kWaveTokens / Lanes::kTokens;
  // Row r of the band becomes rows 2r and 2r + 1, whose results land in one lane.
  static constexpr int kRowTiles = 2 * mhc::kBandRows / kTileRows;
  static constexpr int kStageChunks = mhc::kStageColumns / kChunkElements;
  static constexpr int kLaneChunks = kStageChunks / Lanes::kGroups;
  // A step is as many of a lane's chunks as make whole instructions.
  static constexpr int kStepChunks = ceil_div(Instruction::kWords, 4);
  // The waves that every block has move phi, in pieces of four elements.
  static constexpr int kPhiWaves = mhc::kFewestBlockTokens / kWaveTokens;
  static constexpr int kRowPieces = mhc::kStageColumns / 4;
  static constexpr int kPassRows = kPhiWaves * kWaveSize / kRowPieces;
  static constexpr int kPasses = mhc::kBandRows / kPassRows;
  static_assert(kPasses * kPassRows == mhc::kBandRows && Lanes::kGroups <= mhc::kSquareParts);

  using Step = Words<4 * kStepChunks>;

  struct Tokens {
    Chunk at[kTokenTiles][kLaneChunks];
  };

  struct Phi {
    Chunk at[kPasses];
  };

  struct Buffer {
    Chunk rows[2 * mhc::kBandRows][kStageChunks];

    CK_DEVICE Chunk& at(int row, int chunk) {
      return rows[row][Lanes::swizzle<kStageChunks>(row / Lanes::kOperandRows, chunk)];
    }
  };

  struct Buffers {
    Buffer at[2];
  };

  struct Stage {
    int stream;
    int column;
  };

  [[nodiscard]] CK_DEVICE uint32_t token_count() const { return problem_.residual.tokens; }

  [[nodiscard]] CK_DEVICE int phi_bytes() const {
    return problem_.phi_format == Format::kFloat32 ? 4 : kElementBytes;
  }

  [[nodiscard]] CK_DEVICE Stage stage_at(uint32_t index) const {
    const auto stream = static_cast<int>(index / work_.plan.stream_stages);
    const int in_stream = static_cast<int>(index) - stream * work_.plan.stream_stages;
    return {.stream = stream, .column = in_stream * mhc::kStageColumns};
  }

  // Rows past the end repeat the last one.
  [[nodiscard]] CK_DEVICE const uint8_t* phi_at(int row, int stream, int column) const {
    const int last_row = logit_count(problem_.residual.streams) - 1;
    return problem_.phi + lesser(first_row_ + row, last_row) * problem_.phi_stride +
           (int64_t{stream} * problem_.residual.width + column) * phi_bytes();
  }

  // With few tokens a block has a stage or two, and their latency is most of its time.
  CK_DEVICE void prefetch_phi(int stages) const {
    // A wave sends its requests one after another, so they are dealt out to all waves.
    const int request = lane_id() * kPhiWaves + wave_id();
    const int index = slice_ + request / mhc::kBandRows * work_.plan.slices;
    if (request >= 2 * mhc::kBandRows || index >= stages) return;
    const Stage stage = stage_at(index);
    prefetch(phi_at(request % mhc::kBandRows, stage.stream, stage.column),
             lesser(problem_.residual.width - stage.column, mhc::kStageColumns) * phi_bytes());
  }

  // If phi has 16 bits, two threads load the same chunk and each uses half.
  [[nodiscard]] CK_DEVICE Phi load_phi(const Stage& stage, bool wanted) const {
    const int piece = thread_id() % kRowPieces;
    const int column = stage.column + (phi_bytes() == 4 ? piece : piece & ~1) * 4;
    const int left = wanted ? problem_.residual.width - column : 0;
    Phi phi;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows + thread_id() / kRowPieces;
      phi.at[pass] = load_chunk<kAligned>(phi_at(row, stage.stream, column), left, phi_bytes());
    }
    return phi;
  }

  CK_DEVICE void store_phi(const Phi& phi, Buffer& buffer) const {
    const int piece = thread_id() % kRowPieces;
    const auto own_half = [=](uint32_t low, uint32_t high) { return piece % 2 == 0 ? low : high; };
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = bit_cast<float>(phi.at[pass][i]);
      if (problem_.phi_format != Format::kFloat32) {
        const Words<2> half = {own_half(phi.at[pass][0], phi.at[pass][2]),
                               own_half(phi.at[pass][1], phi.at[pass][3])};
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] = element_of<kMath>(half, i);
      }
      const auto place = [&](int part) -> Words<2>& {
        const int row = 2 * (pass * kPassRows + thread_id() / kRowPieces) + part;
        return reinterpret_cast<Words<2>*>(&buffer.at(row, piece / 2))[piece % 2];
      };
      const Parts first = split_pair(values[0], values[1]);
      const Parts second = split_pair(values[2], values[3]);
      place(0) = {first.high, second.high};
      place(1) = {first.low, second.low};
    }
  }

  // The groups of lanes take turns at chunks. Tokens past the end repeat the last one.
  [[nodiscard]] CK_DEVICE Tokens load_tokens(const Stage& stage, bool wanted) const {
    const int first = stage.column + Lanes::group() * kChunkElements;
    const int left = wanted ? problem_.residual.width - first : 0;
    Tokens tokens;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const uint32_t token = first_token_ + tile * Lanes::kTokens + Lanes::operand_token();
      const uint8_t* row = problem_.residual.row(lesser(token, token_count() - 1), stage.stream) +
                           int64_t{first} * kElementBytes;
#pragma unroll
      for (int i = 0; i < kLaneChunks; ++i) {
        const int offset = i * Lanes::kGroups * kChunkElements;
        tokens.at[tile][i] = load_chunk<kAligned>(row + offset * kElementBytes, left - offset);
      }
    }
    return tokens;
  }

  CK_DEVICE void multiply(Buffer& buffer, const Tokens& tokens) {
#pragma unroll
    for (int first = 0; first < kLaneChunks; first += kStepChunks) {
      Step rows[kRowTiles][Lanes::kOperandRows];
#pragma unroll
      for (int i = 0; i < kRowTiles * Lanes::kOperandRows; ++i) {
        const int tile = i / Lanes::kOperandRows;
        const int row = tile * kTileRows + Lanes::operand_row() + i % Lanes::kOperandRows;
#pragma unroll
        for (int j = 0; j < kStepChunks; ++j) {
          const int chunk = (first + j) * Lanes::kGroups + Lanes::group();
          rows[tile][i % Lanes::kOperandRows].set_part(j, read_chunk(buffer.at(row, chunk)));
        }
      }
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        Step step;
#pragma unroll
        for (int j = 0; j < kStepChunks; ++j) step.set_part(j, tokens.at[tile][first + j]);
        multiply_step(rows, step, tile);
      }
      keep_order();
    }
  }

  CK_DEVICE void multiply_step(const Step (&rows)[kRowTiles][Lanes::kOperandRows], Step step,
                               int token_tile) {
    [[maybe_unused]] Step low;
#pragma unroll
    for (int i = 0; i < 4 * kStepChunks; ++i) {
      const float first = element_of<kMath>(step, 2 * i);
      const float second = element_of<kMath>(step, 2 * i + 1);
      squares_[token_tile] += first * first;
      squares_[token_tile] += second * second;
      if constexpr (kMath == Math::kFloat16) {
        const Parts parts = split_pair(first, second);
        step[i] = parts.high;
        low[i] = parts.low;
      }
    }
    add_products(rows, step, sums_[token_tile]);
    if constexpr (kMath == Math::kFloat16) add_products(rows, low, sums_[token_tile]);
  }

  static CK_DEVICE void add_products(const Step (&rows)[kRowTiles][Lanes::kOperandRows],
                                     const Step& tokens, float (&sums)[kRowTiles][kResults]) {
    constexpr int kWords = Instruction::kWords;
#pragma unroll
    for (int i = 0; i < 4 * kStepChunks / kWords * kRowTiles; ++i) {
      Words<kWords> operand[Lanes::kOperandRows];
#pragma unroll
      for (int row = 0; row < Lanes::kOperandRows; ++row) {
        operand[row] = rows[i % kRowTiles][row].template part<kWords>(i / kRowTiles);
      }
      Instruction::multiply(operand, tokens.template part<kWords>(i / kRowTiles),
                            sums[i % kRowTiles]);
    }
  }

  CK_DEVICE void store_partials() const {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const uint32_t first = first_token_ + tile * Lanes::kTokens;
      if (first_row_ == 0 && first + Lanes::operand_token() < token_count()) {
        float* parts = work_.line(first + Lanes::operand_token(), slice_) + Lanes::group();
#pragma unroll
        for (int i = 0; i < mhc::kSquareParts; i += Lanes::kGroups) {
          parts[i] = i == 0 ? squares_[tile] : 0;
        }
      }
#pragma unroll
      for (int t = 0; t < Lanes::kResultTokens; ++t) {
        const uint32_t token = first + Lanes::result_token() + t;
        if (token >= token_count()) continue;
        float* products =
            work_.line(token, slice_) + mhc::kSquareParts + first_row_ + Lanes::result_row() / 2;
#pragma unroll
        for (int i = 0; i < kRowTiles * Lanes::kRun; i += 2) {
          const float* high =
              &sums_[tile][i / Lanes::kRun][i % Lanes::kRun * Lanes::kResultTokens + t];
          products[(i / Lanes::kRun * kTileRows + i % Lanes::kRun) / 2] =
              high[0] + high[Lanes::kResultTokens];
        }
      }
    }
  }

  const MhcPreProblem& problem_;
  const ProjectionWork& work_;
  int slice_;
  int first_row_;
  uint32_t first_token_;  // of the wave
  float sums_[kTokenTiles][kRowTiles][kResults] = {};
  float squares_[kTokenTiles] = {};
};

}  // namespace torch_ck::gpu
