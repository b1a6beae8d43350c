// mHC on a GPU. mhc_pre is a projection split along K, and then a kernel that adds up the slices,
// works out the gates and mixes the streams. mhc_post is one pass over memory.
#include "tile/mhc.h"

#include <cstdint>

#include "tile/mhc/gates.h"
#include "tile/mhc/projection.h"
#include "tile/runtime.h"

namespace torch_ck::tile {
namespace {

constexpr int kMixThreads = 128;
constexpr int kPostThreads = 128;
// Kernels are compiled for up to this many streams, and for up to kMostStreams.
constexpr int kUsualStreams = 4;

// A thread's chunks of each stream.
CK_HOST_DEVICE constexpr int mix_chunks(int streams) { return streams <= kUsualStreams ? 2 : 1; }

// A token's blocks divide its columns.
struct TokenWork {
  mhc::Fold fold;
  bool aligned;  // see Columns
};

template <Math kMath>
CK_KERNEL(kProjectionThreads, mhc::kResidentProjections)
void mhc_project_kernel(const MhcPreProblem problem, const ProjectionWork work) {
  release_next_kernel();
  Projection<kMath>(problem, work).run();
}

template <Math kMath, int kStreams>
CK_KERNEL(kMixThreads, 7)
void mhc_mix_kernel(const MhcPreProblem problem, const TokenWork work,
                    const mhc::ProjectionPlan plan, const float* partials) {
  constexpr int kChunks = mix_chunks(kStreams);
  release_next_kernel();
  const Residual& residual = problem.residual;
  const FoldedBlock block(work.fold);
  const uint32_t token = block.item;
  const auto columns = [&](int i) {
    return Columns((block.index * kChunks + i) * kMixThreads + thread_id(), residual.width,
                   work.aligned);
  };
  wait_for_prior_kernel();
  if (token >= static_cast<uint32_t>(residual.tokens)) return;

  Chunk streams[kChunks][kStreams];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    columns(i).load(streams[i], residual.streams, [&](int j) { return residual.row(token, j); });
  }
  const Logits<kStreams, kMixThreads> logits(problem, plan,
                                             partials + int64_t{token} * plan.slices * plan.line());
  // Absent streams are zeros, and repeat the last gate.
  const float gate = sigmoid(logits[lesser(lane_id(), residual.streams - 1)]) + problem.pre_eps;
  float gates[kStreams];
#pragma unroll
  for (int j = 0; j < kStreams; ++j) gates[j] = shuffle(gate, j);
  uint8_t* out = problem.layer_input + int64_t{token} * residual.width * kElementBytes;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) columns(i).template store_sum<kMath>(out, streams[i], gates);

  // The last wave is the likeliest to have had no columns.
  if (block.index == work.fold.item_blocks - 1 && wave_id() == kMixThreads / kWaveSize - 1) {
    store_gates(problem, logits, token);
  }
}

template <Math kMath, int kStreams>
CK_KERNEL(kPostThreads, 1)
void mhc_post_kernel(const MhcPostProblem problem, const TokenWork work) {
  release_next_kernel();
  const Residual& residual = problem.residual;
  const FoldedBlock block(work.fold);
  const uint32_t token = block.item;
  const Columns columns(block.index * kPostThreads + thread_id(), residual.width, work.aligned);
  const int64_t first_row = int64_t{token} * residual.streams;
  wait_for_prior_kernel();
  if (token >= static_cast<uint32_t>(residual.tokens)) return;

  // The terms are the layer's output and then the streams. Lane j has their weights in result j.
  Chunk terms[1 + kStreams];
  columns.load(terms, 1 + residual.streams, [&](int i) {
    return i == 0 ? problem.layer_output + token * problem.layer_output_stride
                  : residual.row(token, i - 1);
  });
  float own[1 + kStreams] = {};
  if (lane_id() < residual.streams) {
    own[0] = problem.post[first_row + lane_id()];
    const float* column = problem.comb + first_row * residual.streams + lane_id();
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      if (i < residual.streams) own[1 + i] = column[i * residual.streams];
    }
  }
#pragma unroll 1
  for (int j = 0; j < residual.streams; ++j) {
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

mhc::Fold fold_tokens(const Residual& residual, int block_chunks) {
  return mhc::fold_grid(residual.tokens,
                        greater(ceil_div(residual.width, block_chunks * kChunkElements), 1));
}

Launch shape_of(const mhc::Fold& fold, int threads, void* stream) {
  return {.grid = {.x = fold.row_items * fold.item_blocks, .y = fold.rows},
          .threads = threads,
          .stream = stream,
          .dependent = true};
}

template <Math kMath>
void launch_pre(const MhcPreProblem& problem, const mhc::ProjectionPlan& plan, float* partials,
                void* stream) {
  const Residual& residual = problem.residual;
  if (plan.slices > 0) {
    const ProjectionWork work{
        .plan = plan,
        .fold =
            mhc::fold_grid(ceil_div(residual.tokens, mhc::kBlockTokens), plan.slices * plan.bands),
        .aligned = rows_aligned(residual) && rows_aligned(problem.phi, problem.phi_stride),
        .partials = partials};
    launch(mhc_project_kernel<kMath>, shape_of(work.fold, kProjectionThreads, stream), problem,
           work);
  }
  const TokenWork work{.fold = fold_tokens(residual, kMixThreads * mix_chunks(residual.streams)),
                       .aligned = rows_aligned(residual) && rows_aligned(problem.layer_input, 0)};
  launch(residual.streams <= kUsualStreams ? mhc_mix_kernel<kMath, kUsualStreams>
                                           : mhc_mix_kernel<kMath, kMostStreams>,
         shape_of(work.fold, kMixThreads, stream), problem, work, plan, partials);
}

template <Math kMath>
void launch_post(const MhcPostProblem& problem, void* stream) {
  const Residual& residual = problem.residual;
  const TokenWork work{.fold = fold_tokens(residual, kPostThreads),
                       .aligned = rows_aligned(residual) && rows_aligned(problem.out, 0) &&
                                  rows_aligned(problem.layer_output, problem.layer_output_stride)};
  launch(residual.streams <= kUsualStreams ? mhc_post_kernel<kMath, kUsualStreams>
                                           : mhc_post_kernel<kMath, kMostStreams>,
         shape_of(work.fold, kPostThreads, stream), problem, work);
}

}  // namespace

size_t workspace_bytes(const MhcPreProblem& problem, const DeviceInfo& device) {
  return mhc::plan_projection(problem.residual, device).workspace_bytes(problem.residual.tokens);
}

void mhc_pre(const MhcPreProblem& problem, const DeviceInfo& device, void* workspace,
             void* stream) {
  const auto run = problem.residual.format == Format::kFloat16 ? launch_pre<Math::kFloat16>
                                                               : launch_pre<Math::kBFloat16>;
  run(problem, mhc::plan_projection(problem.residual, device), static_cast<float*>(workspace),
      stream);
}

void mhc_post(const MhcPostProblem& problem, void* stream) {
  const auto run = problem.residual.format == Format::kFloat16 ? launch_post<Math::kFloat16>
                                                               : launch_post<Math::kBFloat16>;
  run(problem, stream);
}

}  // namespace torch_ck::tile
