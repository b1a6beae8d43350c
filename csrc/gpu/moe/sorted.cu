// A mixture on two grouped GEMMs, for any formats and sizes. The steps: sort the pairs; quantize or
// copy the input, unless the first product can read it as it is; that product; the activation and
// the next quantization; the second product; combine().
#include "gpu/moe/piece.h"
#include "gpu/moe/sort.h"
#include "gpu/platform/runtime.h"

namespace torch_ck::gpu::moe {
namespace {

constexpr int kThreads = 256;
// Waves outnumber rows where they are few, and the limit on a grid then still holds.
constexpr int64_t kLeastPairBytes = 1024;

CK_KERNEL(kSortThreads, 1)
void sort_kernel(Routing routing, SortedPairs sorted, int blocks) {
  wait_for_prior_kernel();
  release_next_kernel();
  sort_pairs(routing, sorted, block_id_x(), blocks);
}

struct RowsArguments {
  Routing routing;
  SortedPairs sorted;
  bool by_pair;  // else a row is a token's
  InputFormat input;
  InputRows rows;
  int k;
  int row_waves;  // that share a row
  const uint8_t* source;
  int64_t source_stride;  // in bytes
  Format source_format;
  Activation activation;
};

CK_DEVICE void activate_piece(const float* sums, const Activation& activation, int first,
                              int channels, Values& values) {
  Values ups;
  if (activation.interleaved) {
    Values both[2];
    load_piece(sums, 2 * first, 2 * channels, both[0]);
    load_piece(sums, 2 * first + kPieceElements, 2 * channels, both[1]);
#pragma unroll
    for (int i = 0; i < kPieceElements; ++i) {
      values[i] = both[i / 8][2 * i % kPieceElements];
      ups[i] = both[i / 8][2 * i % kPieceElements + 1];
    }
  } else {
    load_piece(sums, first, channels, values);
    load_piece(sums + activation.up_row(0, channels), first, channels, ups);
  }
  activation.apply<ApproximateFunctions>(values, ups);
}

// Makes a product's input: from x, or with kActivates from the first product's sums.
template <bool kActivates>
CK_KERNEL(kThreads, 2)
void rows_kernel(RowsArguments arguments) {
  const RowsArguments& args = arguments_in_place(arguments);
  const Routing& routing = args.routing;
  const int wave = block_id_x() * (kThreads / kWaveSize) + wave_id();
  const int row = wave / args.row_waves;
  wait_for_prior_kernel();
  release_next_kernel();
  if (row >= (args.by_pair ? args.sorted.offsets[routing.experts - 1] : routing.tokens)) return;

  const int pair = args.by_pair ? args.sorted.pair_of_row[row] : 0;
  const int expert = args.input.static_stride != 0 ? routing.expert_of(pair) : 0;
  const int source_row = kActivates || !args.by_pair ? row : pair / routing.choices;
  const uint8_t* source = args.source + source_row * args.source_stride;
  const float factor = kActivates ? 1 : routing.input_weight(pair);
  const auto load = [&](int first, Values& values) {
    if constexpr (kActivates) {
      activate_piece(reinterpret_cast<const float*>(source), args.activation, first, args.k,
                     values);
    } else {
      load_piece(source, args.source_format, first, args.k, factor, values);
    }
  };

  const uint32_t largest = largest_in_row(args.input, args.k, load);
  constexpr int kWaveElements = kWaveSize * kPieceElements;
#pragma unroll 1
  for (int start = wave % args.row_waves * kWaveElements; start < args.k;
       start += args.row_waves * kWaveElements) {
    const int first = start + lane_id() * kPieceElements;
    Values values;
    load(first, values);
    // Read anew, or AMD's compiler holds all that any format needs in scalar registers.
    const RowsArguments& anew = arguments_in_place(arguments);
    store_piece(values, anew.input, anew.rows, row, first, args.k, first < args.k, expert, largest);
  }
}

template <bool kActivates>
void launch_rows(RowsArguments args, const DeviceInfo& device, void* stream) {
  const int wave_size = wave_size_of(device.architecture);
  args.row_waves = args.input.needs_whole_row() ? 1 : ceil_div(args.k, wave_size * kPieceElements);
  const int blocks = ceil_div(args.rows.rows * args.row_waves, kThreads / wave_size);
  launch(rows_kernel<kActivates>,
         {.grid = {blocks}, .threads = kThreads, .stream = stream, .dependent = true}, args);
}

struct Buffers {
  Buffers(const MoeProblem& problem, const SortedPlan& plan, Arena& arena)
      : gathers(plan.gathers && problem.pairs_share_input()),
        sorted(SortedPairs::in(arena, problem.routing)) {
    const int pairs = problem.routing.pairs();
    const auto rows_for = [&](const MoeProduct& product, int rows) {
      uint8_t* const data = arena.take(rows * product.row_stride());
      return product.rows_at(data, arena.take(rows * product.row_scale_bytes()), rows);
    };
    const auto output = [&](int n, Format format) {
      const auto stride = round_up<int64_t>(n, 8);
      return Output{arena.take(pairs * stride * bits_of(format) / 8), stride, format};
    };
    reads_x = gathers && !problem.first.input.is_quantized();
    input = reads_x ? InputRows{.data = const_cast<uint8_t*>(problem.x),
                                .rows = problem.routing.tokens,
                                .stride = problem.x_stride}
                    : rows_for(problem.first, gathers ? problem.routing.tokens : pairs);
    sums = output(problem.first.n(), Format::kFloat32);
    inner = rows_for(problem.second, pairs);
    outputs = output(problem.hidden(), outputs_format(problem));
  }

  bool gathers;
  bool reads_x;
  SortedPairs sorted;
  InputRows input;
  Output sums;
  InputRows inner;
  Output outputs;
};

template <typename Run>
void in_chunks(const MoeProblem& problem, Run run) {
  int64_t pair_bytes = kLeastPairBytes;
  for (const MoeProduct* product : {&problem.first, &problem.second}) {
    pair_bytes += product->row_stride() + product->row_scale_bytes() + int64_t{4} * product->n();
  }
  problem.in_chunks(kScratchBytes, pair_bytes * problem.routing.choices, run);
}

}  // namespace

size_t workspace_bytes(const MoeProblem& problem, const SortedPlan& plan) {
  size_t most = 0;
  in_chunks(problem, [&](const MoeProblem& chunk) {
    Arena arena;
    const Buffers buffers(chunk, plan, arena);
    most = greater(most, arena.bytes());
  });
  return most;
}

void run_plan(const SortedPlan& plan, const MoeProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream, const Multiply& multiply) {
  in_chunks(problem, [&](const MoeProblem& chunk) {
    Arena arena(workspace);
    const Buffers at(chunk, plan, arena);
    const Routing& routing = chunk.routing;
    const int blocks = sort_blocks(routing);
    launch(sort_kernel,
           {.grid = {blocks},
            .threads = kSortThreads,
            .shared_bytes = sort_shared_bytes(routing),
            .stream = stream,
            .dependent = true},
           routing, at.sorted, blocks);
    if (!at.reads_x) {
      launch_rows<false>({.routing = routing,
                          .sorted = at.sorted,
                          .by_pair = !at.gathers,
                          .input = chunk.first.input,
                          .rows = at.input,
                          .k = chunk.hidden(),
                          .source = chunk.x,
                          .source_stride = chunk.x_stride,
                          .source_format = chunk.x_format},
                         device, stream);
    }
    GroupedProblem first = chunk.first.on(at.input, routing.pairs(), at.sorted.offsets, at.sums);
    if (at.gathers) first.a_rows = at.sorted.token_of_row;
    multiply(first);
    launch_rows<true>({.routing = routing,
                       .sorted = at.sorted,
                       .by_pair = true,
                       .input = chunk.second.input,
                       .rows = at.inner,
                       .k = chunk.channels(),
                       .source = static_cast<const uint8_t*>(at.sums.data),
                       .source_stride = at.sums.row_stride * 4,
                       .activation = chunk.activation},
                      device, stream);
    multiply(chunk.second.on(at.inner, routing.pairs(), at.sorted.offsets, at.outputs));
    combine(chunk,
            {.rows = at.outputs, .row_of_pair = at.sorted.row_of_pair, .columns = chunk.hidden()},
            device, stream);
  });
}

}  // namespace torch_ck::gpu::moe
