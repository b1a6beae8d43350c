// A mixture in four launches: one that sorts the pairs and prepares the tokens, the two products,
// and combine(). The last two repeat for runs of columns where the pairs' rows would not fit.
// Where the inputs are quantized apart, one more launch comes before each product.
#include "gpu/hopper/launch.cuh"
#include "gpu/moe/hopper/fused.h"
#include "gpu/moe/hopper/kernel.cuh"
#include "gpu/moe/sort.h"
#include "gpu/platform/memory.h"
#include "gpu/platform/runtime.h"

namespace torch_ck::gpu::hopper::mixture {
namespace {

constexpr int kMostBlocks = kSortThreads;
constexpr int64_t kAllScratchBytes = 506'000'000;

struct Buffers {
  Buffers(const MoeProblem& problem, const FusedPlan& plan, Arena& arena)
      : sorted(SortedPairs::in(arena, problem.routing)) {
    const int pairs = problem.routing.pairs();
    // A K block's scales lie together.
    const auto rows_for = [&](const MoeProduct& product, int rows, Arena& from) {
      const int64_t scales =
          plan.family == Family::kFp8 ? int64_t{rows} * k_blocks(product.k()) : 0;
      return InputRows{from.take(rows * product.row_stride()),
                       rows,
                       product.row_stride(),
                       from.take(4 * scales),
                       Format::kFloat32,
                       1,
                       product.input.groups(product.k()) > 1 ? rows : 0};
    };
    const int most_entries = lesser(problem.routing.experts, pairs) + pairs / plan.tile_m;
    entry_count = arena.take<int>(1);
    entries = arena.take<ExpertRows>(most_entries);
    const int64_t n_tiles = ceil_div(problem.hidden(), kTileN);
    claims = arena.take<int>((1 + n_tiles) * kMostBlocks);
    inner = rows_for(problem.second, pairs, arena);

    const Format format = outputs_format(problem);
    const int64_t tile_bytes = int64_t{pairs} * kTileN * bits_of(format) / 8;
    const int64_t fit = (kAllScratchBytes - static_cast<int64_t>(arena.bytes())) / tile_bytes;
    const int64_t run = ceil_div(n_tiles, ceil_div(n_tiles, fit));
    launches = 1 + static_cast<int>(ceil_div(n_tiles, run));
    // The outputs take the input's place.
    Arena later = arena;
    outputs = {later.take(run * tile_bytes), run * kTileN, format};
    input = rows_for(problem.first, problem.pairs_share_input() ? problem.routing.tokens : pairs,
                     arena);
    if (plan.quantizes_apart) {
      const int64_t stride = problem.second.row_stride();
      floats = {arena.take<float>(pairs * stride), stride, Format::kFloat32};
    }
    if (later.bytes() > arena.bytes()) arena = later;
  }

  SortedPairs sorted;
  int* entry_count;
  ExpertRows* entries;
  int launches;
  int* claims;
  InputRows input;
  InputRows inner;
  Output floats;  // the activations, if they are quantized apart
  Output outputs;
};

template <typename Run>
void in_chunks(const MoeProblem& problem, const FusedPlan& plan, Run run) {
  const auto bytes = [](const MoeProduct& product) { return product.row_stride() * 33 / 32; };
  const int choices = problem.routing.choices;
  const int64_t pair_bytes =
      bytes(problem.second) * (plan.quantizes_apart ? 5 : 1) + 4 * kTileN + 64;
  // The outputs will lie over float32 activations, so those need leave them no room.
  problem.in_chunks(
      plan.quantizes_apart ? kAllScratchBytes * 9 / 10 : kScratchBytes,
      bytes(problem.first) * (problem.pairs_share_input() ? 1 : choices) + choices * pair_bytes,
      run);
}

__device__ void list_tiles(const Routing& routing, const int* ends, int tile_m, const Buffers& at) {
  const ExpertRange own(routing.experts);
  const auto first_row = [&](int expert) { return expert == 0 ? 0 : ends[expert - 1]; };
  int count = 0;
  for (int e = own.begin; e < own.end; ++e) count += m_tiles_of(ends[e] - first_row(e), tile_m);
  int entry = sum_before(count);
  for (int e = own.begin; e < own.end; ++e) {
    const ExpertRows rows = {e, first_row(e), ends[e] - first_row(e), entry};
    for (int left = m_tiles_of(rows.m, tile_m); left > 0; --left) at.entries[entry++] = rows;
  }
  if (thread_id() == kSortThreads - 1) *at.entry_count = entry;
}

// Keeps memory busy until the first product can start, with a piece of one pair's expert.
__device__ void warm_weights(const MoeProblem& problem, int block) {
  constexpr int kThreadBytes = 4096;
  constexpr int kBlockThreads = 64;
  if (thread_id() >= kBlockThreads) return;
  const Routing& routing = problem.routing;
  const GroupedProblem& stack = problem.first.weights;
  const Operand& b = stack.first.b;
  const int expert = routing.expert_of(block % routing.pairs());
  const int offset = (block / routing.choices * kBlockThreads + thread_id()) * kThreadBytes;
  if (expert != kNoExpert &&
      offset + kThreadBytes <= (stack.first.n / kTileRows - 1) * b.tile_stride)
    gpu::prefetch_l2(b.data + expert * stack.strides.b + offset, kThreadBytes);
}

// The first blocks sort, and the next ones warm. A thread of the rest takes 32 elements of a token:
// two pieces to quantize, or a quarter of a K block to put in the order of nibble_place().
template <bool kQuantizes>
CK_KERNEL(kSortThreads, 2)
void prepare_kernel(const __grid_constant__ MoeProblem problem, const __grid_constant__ Buffers at,
                    FusedPlan plan, int sorting_blocks) {
  wait_for_prior_kernel();
  release_next_kernel();
  if (block_id_x() < sorting_blocks) {
    const int* ends = sort_pairs(problem.routing, at.sorted, block_id_x(), sorting_blocks);
    if (block_id_x() != 0) return;
    for (int i = 0; i < at.launches; ++i) at.claims[i * kMostBlocks + thread_id()] = 0;
    list_tiles(problem.routing, ends, plan.tile_m, at);
    return;
  }
  if (block_id_x() < sorting_blocks + plan.warming_blocks) {
    warm_weights(problem, block_id_x() - sorting_blocks);
    return;
  }
  const int k = problem.hidden();
  const auto k_block_of = [&](uint32_t index, int& token) {
    token = static_cast<int>(index / k_blocks(k));
    return static_cast<int>(index % k_blocks(k)) * kBlockK;
  };
  const uint32_t block = block_id_x() - sorting_blocks - plan.warming_blocks;
  if constexpr (kQuantizes) {
    Values values[2];
    int tokens[2];
    int firsts[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t piece = (2 * block + i) * kSortThreads + thread_id();
      firsts[i] = k_block_of(piece / 8, tokens[i]) + thread_id() % 8 * kPieceElements;
      load_piece(problem.x + tokens[i] * problem.x_stride, problem.x_format, firsts[i],
                 tokens[i] < problem.routing.tokens ? k : 0, 1, values[i]);
    }
    const InputFormat format{
        .format = Format::kE4M3, .scale_format = problem.first.input.scale_format, .k_shift = 7};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      store_piece(values[i], format, at.input, tokens[i], firsts[i], k,
                  tokens[i] < problem.routing.tokens);
    }
  } else {
    int token = 0;
    const int first = k_block_of((block * kSortThreads + thread_id()) / 4, token);
    const int j = thread_id() % 4;
    if (token >= problem.routing.tokens) return;
    Chunk loaded[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const int element = plan.family == Family::kFineInt4 ? 32 * j + 8 * t : 32 * t + 8 * j;
      loaded[t] = load_halves<4>(problem.x + token * problem.x_stride, first + element, k);
    }
    auto* const target =
        reinterpret_cast<Chunk*>(at.input.data + token * at.input.stride) + first / 8 + 4 * j;
#pragma unroll
    for (Chunk& chunk : loaded) chunk = in_nibble_order(chunk);
#pragma unroll
    for (int s = 0; s < 4; ++s)
      target[s] = {loaded[0][s], loaded[1][s], loaded[2][s], loaded[3][s]};
  }
}

CUtensorMap weight_map(const MoeProduct& product, Family family) {
  const Operand& b = product.weights.first.b;
  const int64_t rows =
      b.stored_rows + (product.weights.experts - 1) * rows_between_experts(product);
  const int64_t row_bytes = int64_t{product.k()} * bits_of(b.format) / 8;
  const int box_bytes = kBlockK * bits_of(b.format) / 8;
  if (!b.preshuffled) {
    return encode_map(
        {.data = b.data,
         .sizes = {row_bytes, rows, 1},
         .strides = {b.row_stride, b.row_stride},
         .box = {box_bytes, kHalfN, 1},
         .swizzle = has_nibbles(family) ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B});
  }
  if (family != Family::kFp8) {
    return encode_map({.data = b.data,
                       .sizes = {128, row_bytes / 8, rows / kTileRows},
                       .strides = {128, b.tile_stride},
                       .box = {128, box_bytes / 8, kHalfN / kTileRows}});
  }
  return encode_map({.data = b.data,
                     .sizes = {256, rows / kTileRows, row_bytes / kChunkBytes},
                     .strides = {b.tile_stride, b.chunk_stride},
                     .box = {256, kHalfN / kTileRows, 8},
                     .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE});
}

template <Family kFamily, Format kInput>
auto packed_kernel(const FusedPlan& plan) {
  return plan.is_short() ? product_kernel<kFamily, kInput, kShortTileM>
                         : product_kernel<kFamily, kInput, most_tile_m(kFamily)>;
}

auto kernel_for(const FusedPlan& plan, Format input) {
  using enum Family;
  const bool is_half = input == Format::kFloat16;
  if (input == Format::kInt8) return product_kernel<kFp8, Format::kInt8, most_tile_m(kFp8)>;
  switch (plan.family) {
    case kFp8: return product_kernel<kFp8, Format::kE4M3, most_tile_m(kFp8)>;
    case kMxFp4: return packed_kernel<kMxFp4, Format::kBFloat16>(plan);
    case kNvFp4: return packed_kernel<kNvFp4, Format::kBFloat16>(plan);
    case kFineInt4:
      return is_half ? packed_kernel<kFineInt4, Format::kFloat16>(plan)
                     : packed_kernel<kFineInt4, Format::kBFloat16>(plan);
    case kW8:
      return is_half ? product_kernel<kW8, Format::kFloat16, most_tile_m(kW8)>
                     : product_kernel<kW8, Format::kBFloat16, most_tile_m(kW8)>;
    case kInt4: break;
  }
  return is_half ? packed_kernel<kInt4, Format::kFloat16>(plan)
                 : packed_kernel<kInt4, Format::kBFloat16>(plan);
}

void launch_product(Arguments args, const FusedPlan& plan, const Buffers& at, int index,
                    int processors, void* stream) {
  const GemmProblem& gemm = args.product.weights.first;
  const int residents = plan.is_short() ? 2 : 1;
  const bool fp8 = plan.family == Family::kFp8;
  args.weights = weight_map(args.product, plan.family);
  args.rows_between_experts = static_cast<int>(rows_between_experts(args.product));
  args.processors = processors;
  args.claims = at.claims + index * kMostBlocks;
  args.entry_count = at.entry_count;
  args.entries = at.entries;
  const int buffer_bytes = fp8 ? kMostStages * static_cast<int>(sizeof(StageScales))
                               : kScaleBufferBytes * (gemm.b_zero.present() ? 4 : 2);
  const int fp8_staging =
      args.is_first ? kRoundM * kStagingPitch * 4 : kTileN * int{sizeof(ColumnTerms)};
  const int staging_bytes = fp8 ? fp8_staging : 0;
  constexpr int kControlBytes = sizeof(Control);
  args.tile_m = plan.tile_m;
  // 4-bit weights meet all their scales in the main loop.
  if (!has_nibbles(plan.family)) args.row_scale = left_for_epilogue(gemm.b_scale);
  args.has_terms = args.row_scale.present() || gemm.outer_scale.present() || gemm.bias.present();
  args.stage_bytes =
      weight_bytes(plan.family) + token_boxes(plan.family) * plan.tile_m * kBlockBytes;
  args.stages =
      lesser((shared_bytes_for(residents) - kControlBytes - buffer_bytes - staging_bytes) /
                 args.stage_bytes,
             kMostStages);
  args.buffers_at = kControlBytes + args.stages * args.stage_bytes;
  args.staging_at = args.buffers_at + buffer_bytes;

  // A wide tile of 80 tokens reads 48 rows past its stage, and never stores their sums.
  static_assert(kMostStages * sizeof(StageScales) + kTileN * sizeof(ColumnTerms) >=
                (most_tile_m(Family::kFp8) - kMostTransposedFp8M - kUnitM) * kBlockBytes);

  // Even for few tiles. In a smaller grid, blocks would search long for a place.
  const int blocks = lesser(residents * processors, kMostBlocks);
  launch(kernel_for(plan, args.product.input.format),
         {.grid = {blocks},
          .threads = kThreads,
          .shared_bytes = args.staging_at + staging_bytes,
          .stream = stream,
          .dependent = true},
         args);
}

void run_chunk(const MoeProblem& problem, const FusedPlan& plan, const DeviceInfo& device,
               void* workspace, void* stream) {
  Arena arena(workspace);
  const Buffers at(problem, plan, arena);
  const Routing& routing = problem.routing;
  const int sorting_blocks = sort_blocks(routing);
  const int token_blocks =
      plan.quantizes_apart
          ? 0
          : ceil_div(routing.tokens * k_blocks(problem.hidden()) * 4, kSortThreads);
  launch(plan.family == Family::kFp8 ? prepare_kernel<true> : prepare_kernel<false>,
         {.grid = {sorting_blocks + plan.warming_blocks + token_blocks},
          .threads = kSortThreads,
          .shared_bytes = sort_shared_bytes(routing),
          .stream = stream,
          .dependent = true},
         problem, at, plan, sorting_blocks);
  if (plan.quantizes_apart) quantize_tokens(problem, at.input, device, stream);
  launch_product(
      {.product = problem.first,
       .activation = problem.activation,
       .is_first = true,
       .has_halves = !problem.activation.interleaved,
       .n_tiles = k_blocks(problem.channels()),
       .token_of_row = problem.pairs_share_input() ? at.sorted.token_of_row : at.sorted.pair_of_row,
       .input = at.input,
       .next_scale_format = problem.second.input.scale_format,
       .next_input = at.inner,
       .out = at.floats},
      plan, at, 0, device.processors, stream);
  if (plan.quantizes_apart)
    quantize_inner(problem, at.sorted, at.floats, false, at.inner, device, stream);
  const auto run = static_cast<int>(at.outputs.row_stride);
  for (int first = 0; first < problem.hidden(); first += run) {
    const int columns = lesser(run, problem.hidden() - first);
    launch_product({.product = problem.second,
                    .first_n = first,
                    .n_tiles = ceil_div(columns, kTileN),
                    .input = at.inner,
                    .out = at.outputs},
                   plan, at, 1 + first / run, device.processors, stream);
    combine(problem, {at.outputs, at.sorted.row_of_pair, first, columns, true}, device, stream);
  }
}

}  // namespace
}  // namespace torch_ck::gpu::hopper::mixture

namespace torch_ck::gpu::moe {

size_t workspace_bytes(const MoeProblem& problem, const FusedPlan& plan) {
  size_t most = 0;
  hopper::mixture::in_chunks(problem, plan, [&](const MoeProblem& chunk) {
    Arena arena;
    const hopper::mixture::Buffers buffers(chunk, plan, arena);
    most = greater(most, arena.bytes());
  });
  return most;
}

void run_plan(const FusedPlan& plan, const MoeProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream) {
  hopper::mixture::in_chunks(problem, plan, [&](const MoeProblem& chunk) {
    hopper::mixture::run_chunk(chunk, plan, device, workspace, stream);
  });
}

}  // namespace torch_ck::gpu::moe
