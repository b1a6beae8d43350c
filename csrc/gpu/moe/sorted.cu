// A mixture on two grouped GEMMs, for any formats and sizes. The launches:
//
// 1. The pairs are sorted. Other blocks quantize the tokens, unless x will do as it is.
// 2. The first product, on the tile engine, gathers its rows. Its epilogue activates and quantizes.
// 3. Only if that epilogue cannot, a kernel finishes the second product's input.
// 4. The second product.
// 5. combine().
#include "gpu/moe/sorted.h"

#include "core/split_k.h"
#include "gpu/moe/sort.h"
#include "gpu/platform/runtime.h"
#include "gpu/quantize/product_input.h"
#include "gpu/tile/gemm.h"

namespace torch_ck::gpu::moe {
namespace {

constexpr int kThreads = 256;

struct RowsArguments {
  Routing routing;
  SortedPairs sorted;
  InputFormat input;
  InputRows rows;
  int k;
  const uint8_t* source;
  int64_t source_stride;  // in bytes
  Format source_format;
  Activation activation;
  bool activates;
  int sorting_blocks;
  uint32_t row_lanes;  // a wave if a row has one scale, and else a lane for each piece
};

// A lane's part in making a product's input. load(first, values) gives a piece of its row.
// Zeros fill the last K block.
template <typename Load>
CK_DEVICE void store_row(const RowsArguments& arguments, uint32_t thread, bool present, int expert,
                         Load load) {
  const RowsArguments& args = arguments_in_place(arguments);
  const uint32_t largest = largest_in_row(args.input, args.k, load);
  const auto row = static_cast<int>(thread / args.row_lanes);
  const auto own = static_cast<int>(thread % args.row_lanes) * kPieceElements;
#pragma unroll 1
  for (int start = 0; start < args.k; start += static_cast<int>(args.row_lanes) * kPieceElements) {
    Values values;
    load(start + own, values);
    // Read anew, or AMD's compiler holds all that any format needs in scalar registers.
    const RowsArguments& anew = arguments_in_place(arguments);
    store_piece(values, anew.input, anew.rows, row, start + own, args.k,
                present && start + own < round_up(args.k, kBlockK), expert, largest);
  }
}

// A row is a token's, or a pair's if a routing weight or an expert's scale goes into it.
CK_KERNEL(kSortThreads, 1)
void prepare_kernel(RowsArguments arguments) {
  const RowsArguments& args = arguments_in_place(arguments);
  const Routing& routing = args.routing;
  wait_for_prior_kernel();
  release_next_kernel();
  if (block_id_x() < args.sorting_blocks) {
    sort_pairs(routing, args.sorted, block_id_x(), args.sorting_blocks);
    return;
  }
  const uint32_t thread = (block_id_x() - args.sorting_blocks) * kSortThreads + thread_id();
  const auto own_row = static_cast<int>(thread / args.row_lanes);
  const int row = lesser(own_row, args.rows.rows - 1);
  const int token = args.rows.rows == routing.tokens ? row : row / routing.choices;
  const int expert = args.input.static_stride != 0 ? greater(routing.expert_of(row), 0) : 0;
  const float factor = routing.input_weight(row);
  const uint8_t* source = args.source + token * args.source_stride;
  store_row(arguments, thread, row == own_row, expert, [&](int first, Values& values) {
    load_piece(source, args.source_format, first, args.k, factor, values);
  });
}

CK_DEVICE void activate_piece(const float* sums, const Activation& activation, int first,
                              int channels, Values& values) {
  Values ups;
  if (activation.interleaved) {
    load_piece(sums, 2 * first, 2 * channels, values);
    load_piece(sums, 2 * first + kPieceElements, 2 * channels, ups);
    deinterleave(values, ups);
  } else {
    load_piece(sums, first, channels, values);
    load_piece(sums + activation.up_row(0, channels), first, channels, ups);
  }
  activation.apply<ApproximateFunctions>(values, ups);
}

// From the first product's sums or activations to the second one's input.
CK_KERNEL(kThreads, 2)
void inner_kernel(RowsArguments arguments) {
  const RowsArguments& args = arguments_in_place(arguments);
  const Routing& routing = args.routing;
  const uint32_t thread = block_id_x() * kThreads + thread_id();
  const auto own_row = static_cast<int>(thread / args.row_lanes);
  wait_for_prior_kernel();
  release_next_kernel();
  const int rows = args.sorted.offsets[routing.experts - 1];
  if (wave_uniform(shuffle(own_row, 0)) >= rows) return;
  const int row = lesser(own_row, rows - 1);
  const int expert =
      args.input.static_stride != 0 ? routing.expert_of(args.sorted.pair_of_row[row]) : 0;
  const auto* source = reinterpret_cast<const float*>(args.source + row * args.source_stride);
  store_row(arguments, thread, row == own_row, expert, [&](int first, Values& values) {
    if (args.activates) {
      activate_piece(source, args.activation, first, args.k, values);
    } else {
      load_piece(source, first, args.k, values);
    }
  });
}

// Sets `row_lanes`, and returns the blocks that the rows take.
int share_out_rows(RowsArguments& args, int threads, const DeviceInfo& device) {
  const int group = args.input.k_shift == kWholeAxis ? 1 : 1 << args.input.k_shift;
  args.row_lanes = args.input.needs_whole_row()
                       ? wave_size_of(device.architecture)
                       : round_up(args.k, greater(group, kBlockK)) / kPieceElements;
  return static_cast<int>(ceil_div<int64_t>(int64_t{args.rows.rows} * args.row_lanes, threads));
}

// Sorts only if given `sorted`.
void prepare(const MoeProblem& problem, const SortedPairs* sorted, const InputRows& input,
             const DeviceInfo& device, void* stream) {
  RowsArguments args{.routing = problem.routing,
                     .sorted = sorted != nullptr ? *sorted : SortedPairs{},
                     .input = problem.first.input,
                     .rows = input,
                     .k = problem.hidden(),
                     .source = problem.x,
                     .source_stride = problem.x_stride,
                     .source_format = problem.x_format,
                     .sorting_blocks = sorted != nullptr ? sort_blocks(problem.routing) : 0};
  const int row_blocks = problem.reads_x() ? 0 : share_out_rows(args, kSortThreads, device);
  launch(prepare_kernel,
         {.grid = {args.sorting_blocks + row_blocks},
          .threads = kSortThreads,
          .shared_bytes = sort_shared_bytes(problem.routing),
          .stream = stream,
          .dependent = true},
         args);
}

void run_first_product(const MoeProblem& problem, const SortedPlan& plan, const SortedBuffers& at,
                       const DeviceInfo& device, void* stream) {
  const int channels = problem.channels();
  GroupedProblem first = first_product(problem, at.sorted, at.input);
  NextInput next;
  if (plan.epilogue == Epilogue::kSums) {
    first.first.out = at.floats;
  } else {
    next = {channels, problem.activation.has_halves() ? channels : 0, problem.activation,
            problem.second.input, at.inner};
  }
  if (plan.epilogue == Epilogue::kActivations) {
    next.format = {.format = Format::kFloat32};
    next.rows = {.data = static_cast<uint8_t*>(at.floats.data), .stride = 4 * at.floats.row_stride};
  }
  tile::run_plan(tile::plan_groups(first, device, plan.kernel), first, next, device, stream);
  if (plan.epilogue == Epilogue::kNextInput) return;
  quantize_inner(problem, at.sorted, at.floats, plan.epilogue == Epilogue::kSums, at.inner, device,
                 stream);
}

// `first` is the start of a block of scales and of a run of permuteN.
GroupedProblem with_columns(GroupedProblem problem, int first, int count) {
  GemmProblem& gemm = problem.first;
  gemm.b.data = gemm.b.chunk(first, 0);
  gemm.b.stored_rows = first + count == gemm.n ? gemm.b.stored_rows - first : count;
  gemm.n = count;
  for (BlockValues* values : {&gemm.b_scale, &gemm.b_zero, &gemm.bias, &gemm.outer_scale}) {
    *values = advanced(*values, values->index(first, 0));
  }
  return problem;
}

}  // namespace

void quantize_tokens(const MoeProblem& problem, const InputRows& input, const DeviceInfo& device,
                     void* stream) {
  prepare(problem, nullptr, input, device, stream);
}

void quantize_inner(const MoeProblem& problem, const SortedPairs& sorted, const Output& floats,
                    bool are_sums, const InputRows& inner, const DeviceInfo& device, void* stream) {
  RowsArguments args{.routing = problem.routing,
                     .sorted = sorted,
                     .input = problem.second.input,
                     .rows = inner,
                     .k = problem.channels(),
                     .source = static_cast<const uint8_t*>(floats.data),
                     .source_stride = 4 * floats.row_stride,
                     .activation = problem.activation,
                     .activates = are_sums};
  const int blocks = share_out_rows(args, kThreads, device);
  launch(inner_kernel, {.grid = {blocks}, .threads = kThreads, .stream = stream, .dependent = true},
         args);
}

void run_plan(const SortedPlan& plan, const MoeProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream, const Multiply& multiply) {
  problem.in_chunks(plan.tokens, 1, [&](const MoeProblem& chunk) {
    const SortedBuffers at(chunk, plan, workspace);
    prepare(chunk, &at.sorted, at.input, device, stream);
    run_first_product(chunk, plan, at, device, stream);
    GroupedProblem second =
        chunk.second.on(at.inner, chunk.routing.pairs(), at.sorted.offsets, at.outputs);
    second.first.split_k = plan.second_split_k;
    for (int first = 0, columns = 0; first < chunk.hidden(); first += columns) {
      columns = lesser(plan.columns, chunk.hidden() - first);
      multiply(with_columns(second, first, columns));
      combine(chunk, {at.outputs, at.sorted.row_of_pair, first, columns}, device, stream);
    }
  });
}

}  // namespace torch_ck::gpu::moe
