// Finds a block's tasks: one tile of a dense GEMM, or a run of tiles of experts or of a list.
#pragma once

#include <cstdint>

#include "core/moe.h"
#include "gpu/tile/epilogue.h"
#include "gpu/tile/work.h"

namespace torch_ck::gpu::tile {

struct Job {
  GemmProblem problem;
  Panel panel;
};

// Tasks and the reduction's blocks are numbered through the whole list.
struct ListEntry {
  Job job;
  uint32_t first_task;
  uint32_t first_reduction;
};

// In device memory.
struct ListTable {
  const ListEntry* entries = nullptr;
  int count = 0;
  uint32_t tasks = 0;

  // The last entry whose `first` is `index` or less.
  [[nodiscard]] CK_DEVICE const ListEntry* find(uint32_t ListEntry::* first, uint32_t index) const {
    int low = 0;
#pragma unroll 1
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (read_uniform(entries + middle).*first <= index ? low : high) = middle;
    }
    return entries + low;
  }
};

// The experts of a GroupedProblem, whose `first` is the job's problem.
struct Experts {
  const int32_t* offsets = nullptr;
  int count = 0;
  ExpertStrides strides;
  const int32_t* a_rows = nullptr;
};

// What every GEMM kernel takes.
struct Schedule {
  Job job;  // of a list, any one
  // Block b takes the tasks b, b + blocks, and so on. Zero in a dense launch.
  uint32_t blocks = 0;
  Experts experts;
  ListTable list;
  NextInput next;
};

// One tile of one slice.
struct Task {
  const Job* listed;  // or the schedule's own job
  int expert;
  uint32_t first_token;  // of the expert, or else of the panel
  uint32_t token_end;
  uint32_t tile;
  int slice;
};

// The tokens that one expert has in a panel.
struct ExpertTokens {
  int expert;  // Experts::count for the tokens after the last one's
  uint32_t begin;
  uint32_t end;
  uint32_t tiles_before;  // tiles of tokens that earlier experts have
};

// Combines the values of this lane and of all before it.
template <typename Combine>
CK_DEVICE int scan_wave(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWaveSize; distance *= 2) {
    const int earlier = shuffle(value, greater(lane_id() - distance, 0));
    if (lane_id() >= distance) value = combine(earlier, value);
  }
  return value;
}

// Numbers the experts' tiles of tokens, and finds whose `wanted` is. One wave calls this, and one
// of its lanes writes `found`. Each round of loads covers 256 experts.
template <uint32_t kTileM>
CK_DEVICE void find_expert(const Experts& all, const Panel& panel, uint32_t wanted,
                           ExpertTokens& found) {
  constexpr int kRun = 256 / kWaveSize;
  const auto larger = [](int x, int y) { return greater(x, y); };
  const auto tiles_of = [](uint32_t tokens) { return (tokens + kTileM - 1) / kTileM; };
  const auto experts = static_cast<uint32_t>(all.count);
  auto round_begin = static_cast<int>(panel.first_token);
  uint32_t round_tiles_before = 0;
#pragma unroll 1
  for (uint32_t round = 0; round < experts; round += kRun * kWaveSize) {
    // Experts past the last repeat its offset, which leaves them empty.
    const uint32_t first = round + lane_id() * kRun;
    int ends[kRun];
    int largest = round_begin;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int offset = all.offsets[lesser(first + i, experts - 1)];
      ends[i] = largest = greater(largest, lesser(offset, static_cast<int>(panel.token_end)));
    }
    largest = scan_wave(largest, larger);
    const int largest_before = shuffle(largest, greater(lane_id() - 1, 0));

    const int lane_begin = lane_id() == 0 ? round_begin : largest_before;
    uint32_t lane_tiles = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      ends[i] = greater(ends[i], lane_begin);
      lane_tiles += tiles_of(ends[i] - (i == 0 ? lane_begin : ends[i - 1]));
    }
    const uint32_t tiles_so_far =
        round_tiles_before + scan_wave(lane_tiles, [](int x, int y) { return x + y; });

    ExpertTokens walk{static_cast<int>(first), static_cast<uint32_t>(lane_begin), 0,
                      tiles_so_far - lane_tiles};
    if (walk.tiles_before <= wanted && wanted < tiles_so_far) {
#pragma unroll 1
      for (;; ++walk.expert) {
        walk.end = ends[0];
        const uint32_t tiles = tiles_of(walk.end - walk.begin);
        if (wanted < walk.tiles_before + tiles) break;
        walk.begin = walk.end;
        walk.tiles_before += tiles;
        shift_down(ends);
      }
      found = walk;
    }
    round_begin = shuffle(largest, kWaveSize - 1);
    round_tiles_before = shuffle(tiles_so_far, kWaveSize - 1);
    if (wave_uniform(wanted < round_tiles_before) != 0) return;
  }
  if (lane_id() == 0) {
    found = {all.count, static_cast<uint32_t>(round_begin), panel.token_end, 0};
  }
}

template <TileShape kShape>
class Scheduler {
 public:
  // x counts tiles and y slices.
  static CK_DEVICE Task dense_task(const Panel& panel) {
    return {.first_token = panel.first_token,
            .token_end = panel.token_end,
            .tile = static_cast<uint32_t>(block_id_x()),
            .slice = panel.first_slice + block_id_y()};
  }

  // Returns whether there is such a task. If so, all waves have left the one before.
  static CK_DEVICE bool find_task(const Schedule& schedule, uint32_t index, Task& task) {
    uint32_t tiles_n = schedule.job.panel.tiles_n;
    if (schedule.list.entries != nullptr) {
      if (index >= schedule.list.tasks) return false;
      block_barrier();
      const ListEntry* address = schedule.list.find(&ListEntry::first_task, index);
      const ListEntry& entry = read_uniform(address);
      task = {.listed = &address->job, .token_end = entry.job.panel.token_end};
      tiles_n = entry.job.panel.tiles_n;
      index -= entry.first_task;
    } else {
      const uint32_t tasks_per_tile_m = tiles_n * schedule.job.panel.slices;
      const ExpertTokens tokens = share_expert(schedule, index / tasks_per_tile_m);
      if (tokens.expert == schedule.experts.count) {
        if (schedule.job.panel.slices == 1 && schedule.next.channels == 0) {
          store_zeros(schedule, tokens.begin + index % schedule.blocks);
        }
        return false;
      }
      task = {.expert = tokens.expert, .first_token = tokens.begin, .token_end = tokens.end};
      index -= tokens.tiles_before * tasks_per_tile_m;
    }
    const uint32_t tiles = tiles_m(task) * tiles_n;
    task.slice = static_cast<int>(index / tiles);
    task.tile = index % tiles;
    return true;
  }

  // Narrowed to the task's expert.
  static CK_DEVICE Job job_of(const Schedule& schedule, const Task& task) {
    Job job = schedule.job;
    if constexpr (!is_nvidia(kArchitecture)) {
      job = read_uniform(task.listed != nullptr ? task.listed : &schedule.job);
    } else {  // a kernel's parameters have no address in global memory
      if (task.listed != nullptr) job = *task.listed;
      // These are the same throughout a list, and parameters cost no registers.
      const GemmProblem& first = schedule.job.problem;
      job.problem.a.format = first.a.format;
      job.problem.b.format = first.b.format;
      job.problem.a_scale.format = first.a_scale.format;
      job.problem.b_scale.format = first.b_scale.format;
    }
    if (task.expert != 0) {
      job.problem =
          GroupedProblem{.first = job.problem, .strides = schedule.experts.strides}.with_expert(
              task.expert);
    }
    job.panel.first_token = task.first_token;
    job.panel.token_end = task.token_end;
    job.panel.tiles_m = tiles_m(task);
    return job;
  }

 private:
  static CK_DEVICE uint32_t tiles_m(const Task& task) {
    return (task.token_end - task.first_token + kShape.m - 1) / kShape.m;
  }

  // Every task has a barrier, so no wave still reads the answer before.
  static CK_DEVICE ExpertTokens share_expert(const Schedule& schedule, uint32_t index_m) {
    auto& found = shared<ExpertTokens>();
    if (wave_id() == 0) {
      find_expert<kShape.m>(schedule.experts, schedule.job.panel, index_m, found);
    }
    block_barrier();
    const auto uniform = [](uint32_t value) -> uint32_t { return wave_uniform(value); };
    return {wave_uniform(found.expert), uniform(found.begin), uniform(found.end),
            uniform(found.tiles_before)};
  }

  // The blocks take turns at the tokens that no expert has. `first_token` is this one's first.
  static CK_DEVICE void store_zeros(const Schedule& schedule, uint32_t first_token) {
    const Panel& panel = schedule.job.panel;
    const Output& out = schedule.job.problem.out;
    const int halves = out.format == Format::kFloat32 ? 2 : 1;
#pragma unroll 1
    for (uint32_t token = first_token; token < panel.token_end; token += schedule.blocks) {
      uint16_t* const row =
          static_cast<uint16_t*>(out.data) + (token * out.row_stride + panel.first_column) * halves;
#pragma unroll 1
      for (uint32_t i = thread_id(); i < (panel.column_end - panel.first_column) * halves;
           i += kShape.waves() * kWaveSize) {
        row[i] = 0;
      }
    }
  }
};

}  // namespace torch_ck::gpu::tile
