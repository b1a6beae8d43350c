// From a token's partial sums to its logits, and from those to its gates.
#pragma once

#include <cstdint>

#include "gpu/mhc/rows.h"
#include "gpu/platform/approximate.h"

namespace torch_ck::gpu {

CK_DEVICE float exponential(float x) { return approximate_exp2(x * 1.44269504F); }

CK_DEVICE float sigmoid(float x) { return approximate_rcp(1 + exponential(-x)); }

// The logits of a token with up to kStreams streams. All kThreads threads of a block make them
// together, adding the slices in an order that depends only on their number.
template <int kStreams, int kThreads>
class Logits {
 public:
  CK_DEVICE Logits(const MhcPreProblem& problem, const mhc::ProjectionPlan& plan,
                   const float* partials)
      : memory_(shared<Memory>()) {
    const int column = thread_id();
    const int logit = column - mhc::kSquareParts;
    const bool is_logit = logit >= 0 && logit < logit_count(problem.residual.streams);
    const float alpha = is_logit ? problem.alpha_of(logit) : 1;
    const float bias = is_logit ? problem.bias[logit] : 0;

    memory_.shares[thread_id() / kLineChunks][thread_id() % kLineChunks] =
        add_share(plan, partials);
    block_barrier();
    if (column < kLine) {
      float total = 0;
#pragma unroll
      for (int i = 0; i < kShares; ++i) {
        total += bit_cast<float>(memory_.shares[i][column / 4][column % 4]);
      }
      memory_.totals[column] = total * alpha;
      memory_.biases[column] = bias;
    }
    block_barrier();

    float squares = 0;
#pragma unroll
    for (int i = 0; i < mhc::kSquareParts; ++i) squares += memory_.totals[i];
    const int count = greater(problem.residual.streams * problem.residual.width, 1);
    inverse_rms_ =
        approximate_rsqrt(squares * approximate_rcp(static_cast<float>(count)) + problem.rms_eps);
  }

  CK_DEVICE float operator[](int logit) const {
    const int column = mhc::kSquareParts + logit;
    return memory_.totals[column] * inverse_rms_ + memory_.biases[column];
  }

 private:
  static constexpr int kLine = kStreams <= 4 ? 32 : 128;
  static constexpr int kLineChunks = kLine / 4;
  static constexpr int kShares = kThreads / kLineChunks;
  static_assert(mhc::kSquareParts + round_up(logit_count(kStreams), mhc::kBandRows) <= kLine &&
                kLine <= kThreads);

  struct Memory {
    Chunk shares[kShares][kLineChunks];
    float totals[kLine];
    float biases[kLine];
  };

  // This thread's four columns, over every kShares-th slice.
  static CK_DEVICE Chunk add_share(const mhc::ProjectionPlan& plan, const float* partials) {
    constexpr int kBatch = 4;  // loads in flight
    const int column = thread_id() % kLineChunks * 4;
    const int slices = column < plan.line() ? plan.slices : 0;
    float sums[4] = {};
#pragma unroll 1
    for (int first = thread_id() / kLineChunks; first < slices; first += kBatch * kShares) {
      Chunk batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int slice = first + i * kShares;
        if (slice < slices) {
          batch[i] = *reinterpret_cast<const Chunk*>(partials + slice * plan.line() + column);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch * 4; ++i) sums[i % 4] += bit_cast<float>(batch[i / 4][i % 4]);
    }
    return {bit_cast<uint32_t>(sums[0]), bit_cast<uint32_t>(sums[1]), bit_cast<uint32_t>(sums[2]),
            bit_cast<uint32_t>(sums[3])};
  }

  Memory& memory_;
  float inverse_rms_;
};

// One wave writes a token's `post` and `comb`. Lane i holds row i and column i of the matrix.
//
// Sinkhorn's steps only rescale rows and columns, so the matrix stays as it is and each lane tracks
// what its row and its column have been divided by. A step is then one round of shuffles.
template <int kStreams, int kThreads>
CK_DEVICE void store_gates(const MhcPreProblem& problem, const Logits<kStreams, kThreads>& logits,
                           uint32_t token) {
  const int streams = problem.residual.streams;
  const int own = lesser(lane_id(), streams - 1);
  const auto entry = [&](int row, int column) {
    return logits[(2 + lesser(row, streams - 1)) * streams + lesser(column, streams - 1)];
  };
  const float eps = problem.sinkhorn_eps;

  float largest = entry(own, 0);
#pragma unroll
  for (int j = 1; j < kStreams; ++j) largest = greater(largest, entry(own, j));
  float row[kStreams];
  float sum = 0;
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    row[j] = j < streams ? exponential(entry(own, j) - largest) : 0;
    sum += row[j];
  }
  const float inverse_sum = approximate_rcp(sum);
  float column[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    const float share = exponential(entry(i, own) - shuffle(largest, i)) * shuffle(inverse_sum, i);
    column[i] = i < streams ? share + eps : 0;
    row[i] = i < streams ? row[i] * inverse_sum + eps : 0;
  }

  // A line under the divisor d, with the sum S / d, gets the divisor d (S / d + eps).
  const auto next_divisor = [eps](float divisor, const float (&line)[kStreams], float across) {
    const float factor = approximate_rcp(across);
    divisor *= eps;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) divisor += line[i] * shuffle(factor, i);
    return divisor;
  };
  float row_divisor = 1;
  float column_divisor = next_divisor(1, column, row_divisor);
#pragma unroll 1
  for (int step = 1; step < problem.sinkhorn_iters; ++step) {
    row_divisor = next_divisor(row_divisor, row, column_divisor);
    column_divisor = next_divisor(column_divisor, column, row_divisor);
  }

#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    row[j] = row[j] * shuffle(approximate_rcp(column_divisor), j) * approximate_rcp(row_divisor);
  }
  if (lane_id() >= streams) return;
  const int64_t index = int64_t{token} * streams + own;
  problem.post[index] = problem.post_mult * sigmoid(logits[streams + own]);
#pragma unroll
  for (int j = 0; j < kStreams; ++j) {
    if (j < streams) problem.comb[index * streams + j] = row[j];
  }
}

}  // namespace torch_ck::gpu
