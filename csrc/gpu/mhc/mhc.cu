// mHC on a GPU. mhc_pre is a projection split along K, and then a kernel that adds up the slices,
// works out the gates and mixes the streams. mhc_post is one pass over memory.
#include "gpu/mhc/mhc.h"

#include <cstdint>

#include "gpu/mhc/gates.h"
#include "gpu/mhc/projection.h"
#include "gpu/platform/runtime.h"

namespace torch_ck::gpu {
namespace {

constexpr int kMixThreads = 256;
constexpr int kPostThreads = 128;
// Kernels are compiled for up to this many streams, and for up to kMostStreams.
constexpr int kUsualStreams = 4;

// A token's blocks divide its columns, with a chunk of each stream to a thread.
struct TokenWork {
  mhc::Fold fold;
  bool aligned;  // see Columns
};

template <Math kMath, bool kAligned>
CK_KERNEL(kMostProjectionThreads<kMath>, 1)
void mhc_project_kernel(const MhcPreProblem problem, const ProjectionWork work) {
  release_next_kernel();
  Projection<kMath, kAligned>(problem, work).run();
}

template <Math kMath, int kStreams>
CK_KERNEL(kMixThreads, kStreams == kUsualStreams ? 4 : 3)
void mhc_mix_kernel(const MhcPreProblem problem, const TokenWork work,
                    const ProjectionWork projection) {
  release_next_kernel();
  const Residual& residual = problem.residual;
  const FoldedBlock block(work.fold);
  const uint32_t token = block.item;
  if (token >= static_cast<uint32_t>(residual.tokens)) return;
  const Columns columns(block.index * kMixThreads + thread_id(), residual.width, work.aligned);
  const uint8_t* addresses[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) addresses[i] = columns.in(residual.row(token, i));
  wait_for_prior_kernel();

  Chunk streams[kStreams];
  columns.load(streams, addresses, residual.streams);
  const Logits<kStreams, kMixThreads> logits(problem, projection.plan, projection.line(token, 0));
  // Absent streams are zeros, and repeat the last gate.
  const float gate = sigmoid(logits[lesser(lane_id(), residual.streams - 1)]) + problem.pre_eps;
  float gates[kStreams];
#pragma unroll
  for (int j = 0; j < kStreams; ++j) gates[j] = shuffle(gate, j);
  columns.store_sum<kMath>(problem.layer_input + int64_t{token} * residual.width * kElementBytes,
                           streams, gates);

  // The last wave is the likeliest to have had no columns.
  if (block.index == work.fold.item_blocks - 1 && wave_id() == kMixThreads / kWaveSize - 1) {
    store_gates(problem, logits, token);
  }
}

struct PostSchedule {
  int block_results;  // along z, blocks share out the streams of the result
  bool releases_early;
};

template <Math kMath, int kStreams>
CK_KERNEL(kPostThreads, kStreams == kUsualStreams ? 7 : 4)
void mhc_post_kernel(const MhcPostProblem problem, const TokenWork work,
                     const PostSchedule schedule) {
  if (schedule.releases_early) release_next_kernel();
  const Residual& residual = problem.residual;
  const FoldedBlock block(work.fold);
  const uint32_t token = block.item;
  if (token >= static_cast<uint32_t>(residual.tokens)) return;
  const Columns columns(block.index * kPostThreads + thread_id(), residual.width, work.aligned);
  const int streams = residual.streams;
  const int64_t first_row = int64_t{token} * streams;
  const int first_result = block_id_z() * schedule.block_results;
  const int end_result = lesser(first_result + schedule.block_results, streams);
  const int64_t row_bytes = int64_t{residual.width} * kElementBytes;
  uint8_t* out = problem.out + (first_row + first_result) * row_bytes;
  const float* post = problem.post + first_row;
  const float* comb = problem.comb + first_row * streams;
  // The terms of the sums are the layer's output and then the streams. The layer has run since
  // those were last used, and may have pushed them out of the cache.
  const uint8_t* addresses[1 + kStreams] = {
      columns.in(problem.layer_output + token * problem.layer_output_stride)};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    addresses[1 + i] = columns.in(residual.row(token, i));
    if (i < streams) columns.prefetch_wave(addresses[1 + i]);
  }
  wait_for_prior_kernel();
  if (!schedule.releases_early) release_next_kernel();

  // The lanes of a wave hold the weights between them.
  const float own_post = post[lesser(lane_id(), streams - 1)];
  const float own_comb = comb[lesser(lane_id(), streams * streams - 1)];
  float later_comb = own_comb;
  if constexpr (kStreams * kStreams > kWaveSize) {
    later_comb = comb[lesser(kWaveSize + lane_id(), streams * streams - 1)];
  }
  Chunk terms[1 + kStreams];
  columns.load(terms, addresses, 1 + streams);
#pragma unroll 1
  for (int j = first_result; j < end_result; ++j, out += row_bytes) {
    float weights[1 + kStreams] = {shuffle(own_post, j)};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      const int entry = i * streams + j;
      const float weight =
          shuffle(entry < kWaveSize ? own_comb : later_comb, entry & (kWaveSize - 1));
      weights[1 + i] = i < streams ? weight : 0;
    }
    columns.store_sum<kMath>(out, terms, weights);
  }
}

// ---- Launches

bool rows_aligned(const void* data, int64_t stride) {
  return (reinterpret_cast<uintptr_t>(data) | static_cast<uintptr_t>(stride)) % kChunkBytes == 0;
}

bool rows_aligned(const Residual& residual) {
  return rows_aligned(residual.data, residual.token_stride | residual.stream_stride) &&
         residual.width % kChunkElements == 0;
}

mhc::Fold fold_tokens(const Residual& residual, int threads) {
  return mhc::fold_grid(residual.tokens,
                        greater(ceil_div(residual.width, threads * kChunkElements), 1));
}

Launch shape_of(const mhc::Fold& fold, int threads, void* stream) {
  return {.grid = {.x = fold.row_items * fold.item_blocks, .y = fold.rows},
          .threads = threads,
          .stream = stream,
          .dependent = true};
}

template <Math kMath>
void launch_pre(const MhcPreProblem& problem, const DeviceInfo& device, void* workspace,
                void* stream) {
  const Residual& residual = problem.residual;
  const mhc::ProjectionPlan plan = mhc::plan_projection(residual, device);
  ProjectionWork projection{.plan = plan, .partials = static_cast<float*>(workspace)};
  if (plan.slices > 0) {
    projection.fold =
        mhc::fold_grid(ceil_div(residual.tokens, plan.block_tokens), plan.slices * plan.bands);
    const bool aligned = rows_aligned(residual) && rows_aligned(problem.phi, problem.phi_stride);
    launch(aligned ? mhc_project_kernel<kMath, true> : mhc_project_kernel<kMath, false>,
           shape_of(projection.fold, plan.block_tokens * mhc::kThreadsPerToken, stream), problem,
           projection);
  }
  const TokenWork work{.fold = fold_tokens(residual, kMixThreads),
                       .aligned = rows_aligned(residual) && rows_aligned(problem.layer_input, 0)};
  launch(residual.streams <= kUsualStreams ? mhc_mix_kernel<kMath, kUsualStreams>
                                           : mhc_mix_kernel<kMath, kMostStreams>,
         shape_of(work.fold, kMixThreads, stream), problem, work, projection);
}

template <Math kMath>
void launch_post(const MhcPostProblem& problem, const DeviceInfo& device, void* stream) {
  const Residual& residual = problem.residual;
  const TokenWork work{.fold = fold_tokens(residual, kPostThreads),
                       .aligned = rows_aligned(residual) && rows_aligned(problem.out, 0) &&
                                  rows_aligned(problem.layer_output, problem.layer_output_stride)};
  Launch shape = shape_of(work.fold, kPostThreads, stream);
  // While processors are idle, reading everything twice costs less than a longer block.
  shape.grid.z = shape.grid.x <= device.processors ? 2 : 1;
  // Only the shortest kernels end before their successor could start. Behind longer ones, a queue
  // of waiting kernels slows all of them down.
  const PostSchedule schedule{.block_results = ceil_div(residual.streams, shape.grid.z),
                              .releases_early = shape.grid.x <= device.processors / 8};
  launch(residual.streams <= kUsualStreams ? mhc_post_kernel<kMath, kUsualStreams>
                                           : mhc_post_kernel<kMath, kMostStreams>,
         shape, problem, work, schedule);
}

}  // namespace

size_t workspace_bytes(const MhcPreProblem& problem, const DeviceInfo& device) {
  return mhc::plan_projection(problem.residual, device).workspace_bytes(problem.residual.tokens);
}

void mhc_pre(const MhcPreProblem& problem, const DeviceInfo& device, void* workspace,
             void* stream) {
  const auto run = problem.residual.format == Format::kFloat16 ? launch_pre<Math::kFloat16>
                                                               : launch_pre<Math::kBFloat16>;
  run(problem, device, workspace, stream);
}

void mhc_post(const MhcPostProblem& problem, const DeviceInfo& device, void* stream) {
  const auto run = problem.residual.format == Format::kFloat16 ? launch_post<Math::kFloat16>
                                                               : launch_post<Math::kBFloat16>;
  run(problem, device, stream);
}

}  // namespace torch_ck::gpu
