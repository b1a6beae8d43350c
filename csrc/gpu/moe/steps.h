// The host interface of a mixture's kernels. A workspace is uninitialized and aligned to 256 bytes.
#pragma once

#include "core/moe.h"
#include "gpu/moe/plan.h"

namespace torch_ck::gpu::moe {

// Hands out aligned parts of a workspace. Without one it only counts the bytes.
class Arena {
 public:
  explicit Arena(void* workspace = nullptr) : base_(reinterpret_cast<uintptr_t>(workspace)) {}

  template <typename T = uint8_t>
  T* take(int64_t count) {
    const uintptr_t address = base_ + bytes_;
    bytes_ += round_up<size_t>(count * sizeof(T), 256);
    return reinterpret_cast<T*>(address);
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  size_t bytes_ = 0;
};

// A *row* is a pair's place once they are sorted by expert.
struct SortedPairs {
  int32_t* offsets;      // each expert's end row
  int32_t* row_of_pair;  // negative for a pair without an expert
  int32_t* pair_of_row;
  int32_t* token_of_row;

  static SortedPairs in(Arena& arena, const Routing& routing) {
    return {arena.take<int32_t>(routing.experts), arena.take<int32_t>(routing.pairs()),
            arena.take<int32_t>(routing.pairs()), arena.take<int32_t>(routing.pairs())};
  }
};

// The second product's results for a run of the result's columns. Rows are padded to whole vectors.
struct ExpertOutputs {
  Output rows;
  const int32_t* row_of_pair = nullptr;  // null if each pair's row is its own number
  int first_column = 0;
  int columns = 0;
  // Within each 256, column 128 p + 16 w + 8 r + g lies at 32 w + 4 g + 2 p + r.
  bool in_wgmma_order = false;
};

// Only a bfloat16 result has them in 16 bits: float16 could overflow before the weights apply.
inline Format outputs_format(const MoeProblem& problem) {
  return problem.result.format == Format::kBFloat16 ? Format::kBFloat16 : Format::kFloat32;
}

// These make a product's input in any format. The first has a row for each token if
// pairs_share_input(), and else for each pair. `floats` are sorted: activations, or still sums.
void quantize_tokens(const MoeProblem& problem, const InputRows& input, const DeviceInfo& device,
                     void* stream);
void quantize_inner(const MoeProblem& problem, const SortedPairs& sorted, const Output& floats,
                    bool are_sums, const InputRows& inner, const DeviceInfo& device, void* stream);

// Adds up each token's weighted rows, in the order of its choices.
void combine(const MoeProblem& problem, const ExpertOutputs& outputs, const DeviceInfo& device,
             void* stream);

// Two products on unsorted pairs, and combine().
size_t workspace_bytes(const MoeProblem& problem, const DecodePlan& plan);
void run_plan(const DecodePlan& plan, const MoeProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream);

}  // namespace torch_ck::gpu::moe
