// The way of a mixture that takes any formats and sizes, on two grouped GEMMs. Its planner is a
// pure function that never sees the routing.
#pragma once

#include <functional>
#include <optional>

#include "gpu/moe/steps.h"
#include "gpu/tile/grouped_plan.h"

namespace torch_ck::gpu::moe {

// Of the 512 MB that a call may take. An allocator rounds up.
inline constexpr int64_t kSortedScratchBytes = 508'000'000;

// What the first product's epilogue stores. A kernel of its own does whatever is left.
enum class Epilogue : uint8_t { kSums, kActivations, kNextInput };

struct SortedPlan {
  tile::TileKernel kernel;  // of the first product
  Epilogue epilogue = Epilogue::kSums;
  // Within the limit on scratch memory, all steps repeat for runs of tokens, and within those the
  // second product and combine() for runs of the result's columns.
  int tokens = 0;
  int columns = 0;
  int second_split_k = 0;  // 0 lets its planner choose
};

// `may_widen` says that the second product may copy a quantized input to 16 bits. A given `kernel`
// must be able to run the first.
SortedPlan plan_sorted(const MoeProblem& problem, const DeviceInfo& device, bool may_widen = false,
                       std::optional<tile::TileKernel> kernel = std::nullopt);

// The first product without an output, on x or on rows of scratch memory.
GroupedProblem first_product(const MoeProblem& problem, const SortedPairs& sorted,
                             const InputRows& input);

// For one run of tokens. The outputs lie over `input` and `floats`.
struct SortedBuffers {
  SortedBuffers(const MoeProblem& problem, const SortedPlan& plan, void* workspace = nullptr);

  SortedPairs sorted;
  InputRows inner;
  InputRows input;  // unsorted, with a row for each token or pair; x itself if that will do
  Output floats;    // what the epilogue stores, unless that is `inner`
  Output outputs;
  size_t bytes;
};

size_t workspace_bytes(const MoeProblem& problem, const SortedPlan& plan);

// Leaves the second product to `multiply`.
using Multiply = std::function<void(const GroupedProblem&)>;
void run_plan(const SortedPlan& plan, const MoeProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream, const Multiply& multiply);

}  // namespace torch_ck::gpu::moe
