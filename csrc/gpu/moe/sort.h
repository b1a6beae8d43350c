// Sorts the pairs by expert, by counting. Every block counts all pairs, and then places its own
// share, so blocks need not talk to each other. The order within an expert may vary from run to
// run, but no product's result depends on a row's place.
#pragma once

#include "gpu/moe/steps.h"
#include "gpu/platform/counting.h"

namespace torch_ck::gpu::moe {

inline constexpr int kSortThreads = 512;

inline int sort_blocks(const Routing& routing) {
  return lesser(ceil_div(routing.pairs(), kSortThreads), 32);
}
inline int sort_shared_bytes(const Routing& routing) { return 2 * routing.experts * 4; }

// The sum of `value` over the threads before this one.
CK_DEVICE int sum_before(int value) {
  auto& totals = shared<int[kSortThreads / kWaveSize]>();
  int sum = value;
#pragma unroll
  for (int step = 1; step < kWaveSize; step *= 2) {
    const int other = shuffle(sum, greater(lane_id() - step, 0));
    if (lane_id() >= step) sum += other;
  }
  block_barrier();
  if (lane_id() == kWaveSize - 1) totals[wave_id()] = sum;
  block_barrier();
  for (int wave = 0; wave < wave_id(); ++wave) sum += totals[wave];
  return sum - value;
}

// The experts for which this thread does the sums.
struct ExpertRange {
  CK_DEVICE explicit ExpertRange(int experts) {
    const int each = ceil_div(experts, kSortThreads);
    begin = lesser(thread_id() * each, experts);
    end = lesser(begin + each, experts);
  }

  int begin;
  int end;
};

// The experts of every kSortThreads-th pair from `first` on. All loads come before any use.
template <int kCount>
CK_DEVICE void load_experts(const Routing& routing, int first, int end, int (&experts)[kCount]) {
  const auto load = [&](const auto* ids) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t id = first + i * kSortThreads < end ? ids[first + i * kSortThreads] : -1;
      experts[i] = id == static_cast<int>(id) ? static_cast<int>(id) : kNoExpert;
    }
  };
  if (routing.ids.wide) {
    load(static_cast<const int64_t*>(routing.ids.data));
  } else {
    load(static_cast<const int32_t*>(routing.ids.data));
  }
  if (routing.map.data != nullptr) {
#pragma unroll
    for (int& expert : experts) expert = routing.expert_for(expert);
  }
#pragma unroll
  for (int& expert : experts) expert = expert >= 0 && expert < routing.experts ? expert : kNoExpert;
}

// Block `block` of `blocks`. Returns each expert's end row, in shared memory.
CK_DEVICE const int* sort_pairs(const Routing& routing, const SortedPairs& sorted, int block,
                                int blocks) {
  constexpr int kBatch = 16;  // loads in flight
  int* const next_row = reinterpret_cast<int*>(dynamic_shared());
  int* const ends = next_row + routing.experts;
  const int pairs = routing.pairs();
  const int share = ceil_div(pairs, blocks);
  const int own_begin = block * share;
  const int own_end = lesser(own_begin + share, pairs);
  int own_expert[1];
  load_experts(routing, own_begin + thread_id(), own_end, own_expert);
  for (int i = thread_id(); i < 2 * routing.experts; i += kSortThreads) next_row[i] = 0;
  block_barrier();

  // Pairs before the block's own are counted in `next_row`, and the rest in `ends`.
#pragma unroll 1
  for (int first = thread_id(); first < pairs; first += kBatch * kSortThreads) {
    int experts[kBatch];
    load_experts(routing, first, pairs, experts);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = first + i * kSortThreads;
      if (experts[i] != kNoExpert) {
        increment_shared(next_row + experts[i] + (pair < own_begin ? 0 : routing.experts));
      }
    }
  }
  block_barrier();

  const ExpertRange own(routing.experts);
  int rows = 0;
  for (int expert = own.begin; expert < own.end; ++expert) rows += next_row[expert] + ends[expert];
  int row = sum_before(rows);
  for (int expert = own.begin; expert < own.end; ++expert) {
    next_row[expert] += row;
    row = ends[expert] += next_row[expert];
    if (block == 0) sorted.offsets[expert] = row;
  }
  block_barrier();

  for (int pair = own_begin + thread_id(); pair < own_end; pair += kSortThreads) {
    const int expert = own_expert[0];
    load_experts(routing, pair + kSortThreads, own_end, own_expert);
    const int place = expert == kNoExpert ? -1 : increment_shared(next_row + expert);
    sorted.row_of_pair[pair] = place;
    if (place < 0) continue;
    sorted.pair_of_row[place] = pair;
    sorted.token_of_row[place] = pair / routing.choices;
  }
  return ends;
}

}  // namespace torch_ck::gpu::moe
