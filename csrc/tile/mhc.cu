// mHC on a GPU. mhc_pre is a projection split along K, and then a kernel that adds up the slices,
// works out the gates and mixes the streams. mhc_post is one pass over memory.
#include "tile/mhc.h"

#include <cstdint>

#include "tile/mhc/gates.h"
#include "tile/mhc/projection.h"
#include "tile/runtime.h"

namespace torch_ck::tile {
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

template <Math kMath>
CK_KERNEL(kMostProjectionThreads, 1)
void mhc_project_kernel(const MhcPreProblem problem, const ProjectionWork work) {
  release_next_kernel();
  Projection<kMath>(problem, work).run();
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
  wait_for_prior_kernel();

  Chunk streams[kStreams];
  columns.load(streams, residual.streams, [&](int i) { return residual.row(token, i); });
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

// Along z, blocks share out the streams of the result, `block_results` to each.
template <Math kMath, int kStreams>
CK_KERNEL(kPostThreads, kStreams == kUsualStreams ? 7 : 4)
void mhc_post_kernel(const MhcPostProblem problem, const TokenWork work, const int block_results) {
  release_next_kernel();
  const Residual& residual = problem.residual;
  const FoldedBlock block(work.fold);
  const uint32_t token = block.item;
  if (token >= static_cast<uint32_t>(residual.tokens)) return;
  const Columns columns(block.index * kPostThreads + thread_id(), residual.width, work.aligned);
  const int64_t first_row = int64_t{token} * residual.streams;
  const int first_result = block_id_z() * block_results;
  const int end_result = lesser(first_result + block_results, residual.streams);
  // The layer has run since the residual was last used, and may have pushed it out of the cache.
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    if (i < residual.streams) columns.prefetch_row(residual.row(token, i));
  }
  wait_for_prior_kernel();

  // The terms are the layer's output and then the streams. Lane j has their weights in result j.
  const int own_result = lesser(lane_id(), residual.streams - 1);
  const float* comb = problem.comb + first_row * residual.streams + own_result;
  float own[1 + kStreams] = {problem.post[first_row + own_result]};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    if (i < residual.streams) own[1 + i] = comb[i * residual.streams];
  }
  Chunk terms[1 + kStreams];
  columns.load(terms, 1 + residual.streams, [&](int i) {
    return i == 0 ? problem.layer_output + token * problem.layer_output_stride
                  : residual.row(token, i - 1);
  });
#pragma unroll 1
  for (int j = first_result; j < end_result; ++j) {
    float weights[1 + kStreams];
#pragma unroll
    for (int i = 0; i <= kStreams; ++i) weights[i] = shuffle(own[i], j);
    columns.store_sum<kMath>(problem.out + (first_row + j) * residual.width * kElementBytes, terms,
                             weights);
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
  ProjectionWork projection{
      .plan = plan,
      .aligned = rows_aligned(residual) && rows_aligned(problem.phi, problem.phi_stride),
      .partials = static_cast<float*>(workspace)};
  if (plan.slices > 0) {
    projection.fold =
        mhc::fold_grid(ceil_div(residual.tokens, plan.block_tokens), plan.slices * plan.bands);
    launch(mhc_project_kernel<kMath>,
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
  launch(residual.streams <= kUsualStreams ? mhc_post_kernel<kMath, kUsualStreams>
                                           : mhc_post_kernel<kMath, kMostStreams>,
         shape, problem, work, ceil_div(residual.streams, shape.grid.z));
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

}  // namespace torch_ck::tile
