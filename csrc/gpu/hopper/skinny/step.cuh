// What a warp of the skinny kernel reads in one step: strips of codes, and their groups' values.
//
// Lane 4g + j works on the rows g and g + 8 of a strip. Of every 16 elements along K it multiplies
// the four from 4j on, and of a step's four groups it fetches the values of group j.
#pragma once

#include <cstdint>

#include "gpu/hopper/epilogue.cuh"
#include "gpu/hopper/skinny/plan.h"
#include "gpu/platform/convert.h"
#include "gpu/platform/memory.h"

namespace torch_ck::gpu::hopper::skinny {

inline constexpr int kGroup = 16;  // the K of one mma.sync, and the smallest group of scales
inline constexpr int kStepGroups = kStepK / kGroup;

// ---- Codes ----

enum class Side : uint8_t { kA, kB };

// The rows of one chunk in shared memory. A is copied along its rows, and its padding spreads those
// over the banks. Preshuffled B is copied down them.
__host__ __device__ constexpr int pitch_of(Side side) {
  return kTileRows + (side == Side::kA ? 1 : 0);
}

// A step of 16 rows, for codes of up to kMostBits.
template <Side kSide, int kMostBits>
struct Strip {
  static constexpr int kChunks = kStepK * kMostBits / 8 / kChunkBytes;
  Chunk chunks[kChunks][pitch_of(kSide)];

  // Each function gives the lane's elements of row g + 8 `half`.
  [[nodiscard]] __device__ Words<2> halves(int group, int half) const {
    const Chunk& chunk = chunks[2 * group + lane_index() / 2 % 2][row(half)];
    return reinterpret_cast<const Words<2>*>(&chunk)[lane_index() % 2];
  }

  [[nodiscard]] __device__ uint32_t bytes(int group, int half) const {
    return chunks[group][row(half)][lane_index() % 4];
  }

  // Of the groups 2 `pair` and the next.
  [[nodiscard]] __device__ uint32_t nibbles(int pair, int half, uint32_t order) const {
    const uint32_t* const words = &chunks[pair][row(half)].word[lane_index() / 2 % 2];
    return prmt(words[0], words[2], order + lane_index() % 2 * 0x2222);
  }

  __device__ static int row(int half) { return lane_index() / 4 + 8 * half; }
};

// For Strip::nibbles(): the first group's two bytes and then the second's, or one of each in turn.
inline constexpr uint32_t kGroupsInOrder = 0x5410;
inline constexpr uint32_t kGroupsInTurn = 0x5140;

// A kernel's argument. A warp copies a strip in rounds of 32 chunks, which lie side by side in
// memory: down the rows of a preshuffled operand, and along those of a plain one.
struct Source {
  const uint8_t* data;
  int rows;
  uint32_t row_stride;  // strides are in bytes
  uint32_t chunk_stride;
  uint32_t strip_stride;
  uint32_t turn_stride;  // from one of a warp's steps to its next
  int log2_step_chunks;
  bool preshuffled;
  int round_rows;  // from one round to the next
  uint32_t round_stride;
  uint32_t round_place;  // in a Strip
};

// A lane's share of those copies. Rows past the end keep what they held, and are never stored.
template <Side kSide, int kMostBits>
class Copier {
  static constexpr int kStrips = kSide == Side::kB ? kTeamStrips : 1;
  using Target = Strip<kSide, kMostBits>;

 public:
  __device__ Copier(const Source& source, int first_strip, int strips, int first_step)
      : source_(source) {
    const int shift = source.log2_step_chunks;
    const bool down = kSide == Side::kB && source.preshuffled;
    const int row = down ? lane_index() % kTileRows : lane_index() >> shift;
    const int chunk = down ? lane_index() / kTileRows : lane_index() - (row << shift);
    rows_left_ = min(source.rows - first_strip * kTileRows, strips * kTileRows) - row;
    pin(place_ = (chunk * pitch_of(kSide) + row) * kChunkBytes);
    next_ = gpu::pinned(source.data + (first_strip * source.strip_stride + row * source.row_stride +
                                       ((first_step << shift) + chunk) * source.chunk_stride));
  }

  __device__ void prefetch() const {
    for_each([](uint32_t /*place*/, const uint8_t* from) { prefetch_l2(from); });
  }

  // Each call takes the warp's next step. A goes through L1, as several teams may read it. A cache
  // hint would suit B, but CUDA 13.0 turns it into an illegal instruction here.
  __device__ void copy(Target* targets) {
    const uint32_t first = hopper::shared_address(targets) + place_;
    for_each([&](uint32_t place, const uint8_t* from) {
      if constexpr (kSide == Side::kB) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(first + place), "l"(from)
                     : "memory");
      } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(first + place), "l"(from)
                     : "memory");
      }
    });
    next_ += source_.turn_stride;
  }

 private:
  template <typename Use>
  __device__ void for_each(Use use) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int round = 0; round < Target::kChunks / 2; ++round) {
        if (strip * kTileRows + round * source_.round_rows >= rows_left_) continue;
        use(strip * sizeof(Target) + round * source_.round_place,
            next_ + (strip * source_.strip_stride + round * source_.round_stride));
      }
    }
  }

  const Source& source_;
  const uint8_t* next_;
  uint32_t place_;
  int rows_left_;
};

// ---- Scales and zero points ----

// A kernel's argument: values that lie side by side along K, in rows of whole words.
struct GroupSource {
  const uint8_t* data;  // has a word to read even if it is not used
  bool is_used;
  Format format;
  uint32_t row_stride;  // in bytes
  uint32_t row_shift;
  uint32_t k_shift;
  uint32_t log2_bytes;
  uint32_t selector;       // brings the first value of a word to its top, above zeros
  uint32_t selector_step;  // for each byte further on

  [[nodiscard]] __device__ uint32_t offset_of(uint32_t row) const {
    return (row >> row_shift) * row_stride;
  }
};

// A step's values, for some runs of eight rows.
template <typename Value, int kRuns>
struct alignas(16) GroupTable {
  Value values[kRuns][8][kStepGroups];

  [[nodiscard]] __device__ Value& own(int run) { return (&values[run][0][0])[lane_index()]; }
};

// The words that hold a lane's values, on their way to a table. Loading whole words takes no
// branch on the dtype.
template <int kRuns>
class GroupWords {
 public:
  // In run i the lane has row `row` + `runs[i]`: one of them is 0, or else `row` is below eight and
  // `runs` has multiples of eight.
  __device__ void fetch(const GroupSource& source, uint32_t row, const uint32_t (&runs)[kRuns],
                        int step) {
    const uint32_t k = step * kStepK + lane_index() % kStepGroups * kGroup;
    const uint32_t byte = source.offset_of(row) + (k >> source.k_shift << source.log2_bytes);
    const uint8_t* const first = gpu::pinned(source.data + (byte & ~3));
    selector_ = source.selector + byte % 4 * source.selector_step;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      words_[i] = *reinterpret_cast<const uint32_t*>(first + source.offset_of(runs[i]));
    }
  }

  __device__ void commit(GroupTable<float, kRuns>& table, const GroupSource& source) const {
    float scales[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) scales[i] = __uint_as_float(prmt(words_[i], 0, selector_));
    if (source.format > Format::kBFloat16) {
      __builtin_assume(source.data != nullptr);
      load_scales(scales, {.data = source.data, .format = source.format},
                  [&](auto /*code*/, auto& codes) {
#pragma unroll
                    for (int i = 0; i < kRuns; ++i) codes[i] = __float_as_uint(scales[i]);
                  });
    }
#pragma unroll
    for (int i = 0; i < kRuns; ++i) table.own(i) = scales[i];
  }

  __device__ void commit(GroupTable<uint32_t, kRuns>& table) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) table.own(i) = prmt(words_[i], 0, selector_) >> 24;
  }

 private:
  uint32_t words_[kRuns] = {};
  uint32_t selector_ = 0;
};

}  // namespace torch_ck::gpu::hopper::skinny
