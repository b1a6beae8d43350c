// The launches of a grouped GEMM and of a list, and the small kernels around their GEMM kernel.
#include <algorithm>

#include "gpu/platform/runtime.h"
#include "gpu/tile/gemm.h"
#include "gpu/tile/launches.h"
#include "gpu/tile/reduce.h"
#include "gpu/tile/tile.h"

namespace torch_ck::gpu::tile {
namespace {

// ---- Experts

// The first expert whose offset is past `token`, or experts.count. The whole wave calls this.
CK_DEVICE int expert_of(const Experts& experts, int token) {
  auto first = static_cast<uint32_t>(experts.count);
  for (uint32_t expert = lane_id(); expert < static_cast<uint32_t>(experts.count);
       expert += kWaveSize) {
    if (experts.offsets[expert] > token) first = lesser(first, expert);
  }
#pragma unroll
  for (int mask = 1; mask < kWaveSize; mask *= 2) first = lesser(first, shuffle_xor(first, mask));
  return static_cast<int>(first);
}

// A block stays within one token, so that it has one bias.
CK_KERNEL(kReduceThreads, 1)
void reduce_experts_kernel(Panel panel, const Experts experts, BlockValues bias, const Output out,
                           const uint32_t blocks_per_token) {
  release_next_kernel();
  const uint32_t block = block_id_x();
  const ReducePlace place{
      .token = block / blocks_per_token,
      .column = (block % blocks_per_token * kReduceThreads + thread_id()) * kReduceColumns};
  wait_for_prior_kernel();
  const int expert = expert_of(experts, static_cast<int>(panel.first_token + place.token));
  if (expert == experts.count) {
    panel.slices = 0;
    bias.data = nullptr;
  }
  reduce(panel, advanced(bias, expert * experts.strides.bias), out, place);
}

void run_groups(const GroupedPlan& plan, const GroupedProblem& problem, const NextInput& next,
                const DeviceInfo& device, void* workspace, void* stream) {
  const GemmProblem& first = problem.first;
  const Experts experts{problem.offsets, problem.experts, problem.strides, problem.a_rows};
  for_each_panel(plan.tiles, first, device, workspace, [&](const Panel& panel) {
    const Schedule schedule{.job = {first, panel},
                            .blocks = static_cast<uint32_t>(plan.blocks),
                            .experts = experts,
                            .next = next};
    launch_gemm(plan.tiles.kernel, device.architecture, schedule, {.x = plan.blocks}, stream);
    if (panel.slices == 1) return;
    const auto blocks_per_token =
        ceil_div<uint32_t>(reduce_threads_per_token(panel), kReduceThreads);
    launch(reduce_experts_kernel,
           reduce_launch((panel.token_end - panel.first_token) * blocks_per_token, stream), panel,
           experts, first.bias, first.out, blocks_per_token);
  });
}

// ---- Lists

// A list's entries travel as the arguments of a kernel that stores them. A graph keeps arguments by
// value, whereas a copy from the host would be replayed from memory that is long gone.
struct EntryPacket {
  static constexpr int kMostEntries = 4000 / sizeof(ListEntry);  // arguments may have 4 KB

  ListEntry entries[kMostEntries];
  ListEntry* destination;
  int count;
};

constexpr int kStoreThreads = 256;

CK_KERNEL(kStoreThreads, 1)
void store_entries_kernel(const EntryPacket argument) {
  const EntryPacket& packet = arguments_in_place(argument);
  release_next_kernel();
  wait_for_prior_kernel();
  const auto* from = reinterpret_cast<const uint8_t*>(packet.entries);
  auto* to = reinterpret_cast<uint8_t*>(packet.destination);
  for (size_t byte = thread_id() * sizeof(Words<2>); byte < packet.count * sizeof(ListEntry);
       byte += kStoreThreads * sizeof(Words<2>)) {
    *reinterpret_cast<Words<2>*>(to + byte) = load_vector<2>(from + byte);
  }
}

CK_KERNEL(kReduceThreads, 1)
void reduce_list_kernel(const ListTable list) {
  release_next_kernel();
  wait_for_prior_kernel();
  const ListEntry& entry = read_uniform(list.find(&ListEntry::first_reduction, block_id_x()));
  const Job job = entry.job;
  reduce(job.panel, job.problem.bias, job.problem.out,
         reduce_place(job.panel, block_id_x() - entry.first_reduction));
}

// The workspace holds the partial sums, and then the entries.
void run_launch(const ListLaunch& plan, std::span<const GemmProblem> problems,
                const DeviceInfo& device, uint8_t* workspace, void* stream) {
  auto* const table = reinterpret_cast<ListEntry*>(workspace + plan.partial_bytes());
  ListTable list{.entries = table};
  uint32_t reductions = 0;
  EntryPacket packet{.destination = table};
  for (const auto& [index, tiles] : plan.members) {
    for_each_panel(tiles, problems[index], device, workspace, [&, i = index](Panel panel) {
      packet.entries[packet.count++] = {{problems[i], panel}, list.tasks, reductions};
      list.tasks += panel.tiles_m * panel.tiles_n * panel.slices;
      if (panel.slices > 1) reductions += reduce_blocks(panel);
    });
    workspace += tiles.workspace_bytes();
    ++list.count;
    if (packet.count == EntryPacket::kMostEntries || &tiles == &plan.members.back().plan) {
      launch(store_entries_kernel, {.threads = kStoreThreads, .stream = stream, .dependent = true},
             packet);
      packet.destination += packet.count;
      packet.count = 0;
    }
  }

  const uint32_t blocks = lesser<uint32_t>(list.tasks, plan.most_blocks);
  launch_gemm(plan.members.front().plan.kernel, device.architecture,
              {.job = packet.entries[0].job, .blocks = blocks, .list = list},
              {.x = static_cast<int>(blocks)}, stream);
  if (reductions != 0) launch(reduce_list_kernel, reduce_launch(reductions, stream), list);
}

}  // namespace

void run_plan(const GroupedPlan& plan, const GroupedProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream) {
  run_groups(plan, problem, {}, device, workspace, stream);
}

void run_plan(const GroupedPlan& plan, const GroupedProblem& problem, const NextInput& next,
              const DeviceInfo& device, void* stream) {
  run_groups(plan, problem, next, device, nullptr, stream);
}

size_t workspace_bytes(const GroupedProblem& problem, const DeviceInfo& device) {
  return plan_groups(problem, device).tiles.workspace_bytes();
}

void quant_gemm(const GroupedProblem& problem, const DeviceInfo& device, void* workspace,
                void* stream) {
  run_plan(plan_groups(problem, device), problem, device, workspace, stream);
}

size_t workspace_bytes(const ListPlan& plan) {
  size_t bytes = 0;
  for (const ListLaunch& one : plan) {
    const size_t entries = one.members.size() == 1 ? 0 : one.members.size();
    bytes = std::max(bytes, one.partial_bytes() + entries * sizeof(ListEntry));
  }
  return bytes;
}

void run_plan(const ListPlan& plan, std::span<const GemmProblem> problems, const DeviceInfo& device,
              void* workspace, void* stream) {
  for (const ListLaunch& one : plan) {
    if (one.members.size() == 1) {
      run_plan(one.members[0].plan, problems[one.members[0].index], device, workspace, stream);
    } else {
      run_launch(one, problems, device, static_cast<uint8_t*>(workspace), stream);
    }
  }
}

size_t workspace_bytes(std::span<const GemmProblem> problems, const DeviceInfo& device) {
  return workspace_bytes(plan_list(problems, device));
}

void quant_gemm(std::span<const GemmProblem> problems, const DeviceInfo& device, void* workspace,
                void* stream) {
  run_plan(plan_list(problems, device), problems, device, workspace, stream);
}

}  // namespace torch_ck::gpu::tile
