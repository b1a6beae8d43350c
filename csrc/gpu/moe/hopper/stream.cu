// A mixture for a few tokens in two launches, at the pace of memory. A block of the first product
// takes some channels of one pair. A block of the second takes some columns of one token for all of
// its choices, and so can add them up itself.
//
// Tile: up to 32 *strips* of 16 weight rows by all of K. A *step* is 64 bytes of a strip's rows.
// The block's steps, strip after strip, are dealt out to the warps in equal runs.
//
// Each warp copies its own steps by cp.async through a ring of its own, and multiplies them with
// mma.sync. A block of each product fits an SM, so the second's weights arrive while the first
// ends.
//
// Shared memory: the rings, the inputs in 16 bits, and the scales and zero points as stored.
#include "core/epilogue.h"
#include "gpu/moe/hopper/fused.h"
#include "gpu/moe/hopper/loads.cuh"
#include "gpu/platform/memory.h"
#include "gpu/platform/nvidia/check.h"
#include "gpu/platform/runtime.h"

namespace torch_ck::gpu::hopper::mixture {
namespace {

constexpr int kThreads = kStreamWarps * kWarpSize;
// Steps that a warp has left when it lets the next kernel start. Its loads compete from then on.
constexpr int kStreamLead = 7;
constexpr int kStepChunks = kStepRowBytes / kChunkBytes;

struct StreamArguments {
  Routing routing;
  MoeProduct product;
  StreamShape shape;
  bool is_first;  // which reads x and applies the activation; the second reads float32
  Activation activation;
  const uint8_t* source;
  int64_t source_stride;  // in bytes
  Format source_format;
  Output out;
  int columns;  // of `out`
};

// Where a row's first scale and first zero point lie in shared memory.
struct alignas(8) RowValues {
  uint32_t scales;
  uint32_t zero_points;
};

// By the block's rows, which are also its threads.
struct Rows {
  const uint8_t* weights[kThreads];  // null without an expert
  RowValues values[kThreads];
  // A warp leaves its part of a strip's sums at the sum of their numbers.
  float parts[kMostStrips + kStreamWarps][kTileRows];
  float results[kThreads];
  Words<16> zeros;
};

struct Step {
  int strip;
  int along_k;

  __device__ bool advance(int steps) {
    if (++along_k < steps) return false;
    *this = {strip + 1, 0};
    return true;
  }
};

// A chunk's place within a step, free of bank conflicts whether lanes run along rows or along K.
__device__ int place_of(int row, int chunk) {
  return (chunk * kTileRows + (row ^ 2 * chunk)) * kChunkBytes;
}

// Walks a warp's steps. A lane has the same chunk of two rows that are eight apart.
class Walk {
 public:
  __device__ Walk(const StreamArguments& args, Step first) : args_(args), strip_(first.strip) {
    const bool preshuffled = args.product.weights.first.b.preshuffled;
    row_ = pinned(preshuffled ? lane_index() % 8 : lane_index() / 4);
    own_ = pinned(preshuffled ? lane_index() / 8 : lane_index() % 4);
    start_strip(first.along_k * kStepChunks + own_);
  }

  [[nodiscard]] __device__ int place() const { return place_of(row_, own_); }

  // Calls use(r, source, exists) for both rows.
  template <typename Use>
  __device__ void take_step(Use use) {
    if (steps_left_ == 0) {
      ++strip_;
      start_strip(own_);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      use(r, sources_[r], chunks_left_ > 0);
      sources_[r] += kStepChunks * stride();
    }
    chunks_left_ -= kStepChunks;
    --steps_left_;
  }

 private:
  [[nodiscard]] __device__ int64_t stride() const {
    return args_.product.weights.first.b.chunk_stride;
  }

  __device__ void start_strip(int chunk) {
    const uint8_t* const* const rows = &shared<Rows>().weights[strip_ * kTileRows + row_];
    steps_left_ = args_.shape.steps - uniform(chunk) / kStepChunks;
    chunks_left_ = rows[0] == nullptr ? 0 : args_.shape.chunks - chunk;
#pragma unroll
    for (int r = 0; r < 2; ++r) sources_[r] = rows[8 * r] + chunk * static_cast<int>(stride());
  }

  const StreamArguments& args_;
  int strip_;
  int row_;
  int own_;
  int steps_left_;
  int chunks_left_;
  const uint8_t* sources_[2];
};

// Copies the aligned chunks around some bytes, and says where the first will be.
template <int kSharers>
__device__ uint32_t load_window(const uint8_t* first, int bytes, uint32_t window) {
  const int misalignment = reinterpret_cast<uintptr_t>(first) % kChunkBytes;
  const int end = misalignment + bytes;
#pragma unroll 1
  for (int at = thread_id() % kSharers * kChunkBytes; at < end; at += kSharers * kChunkBytes) {
    cp_async_16(shared_address(dynamic_shared()) + window + at, first - misalignment + at,
                min(end - at, kChunkBytes));
  }
  return window + misalignment;
}

// A strip of FP8 shares its scales. Windows of zero points follow those of all scales.
template <Family kFamily>
__device__ RowValues load_row_values(const StreamArguments& args, int expert, int row) {
  constexpr int kSharers = kFamily == Family::kFp8 ? kTileRows : 1;
  const StreamShape& shape = args.shape;
  const GroupedProblem& stack = args.product.weights;
  const uint32_t window = shape.scales_at + thread_id() / kSharers * shape.scale_pitch;
  RowValues at = {};
  at.scales =
      load_window<kSharers>(values_of_row(stack.first.b_scale, stack.strides.b_scale, expert, row),
                            shape.scale_bytes, window);
  if (kFamily == Family::kInt4 && stack.first.b_zero.present()) {
    at.zero_points =
        load_window<kSharers>(values_of_row(stack.first.b_zero, stack.strides.b_zero, expert, row),
                              shape.steps, window + shape.strips * kTileRows * shape.scale_pitch);
  }
  return at;
}

// Rounds or quantizes the inputs.
template <Family kFamily, Math kMath>
__device__ void stage_inputs(const StreamArguments& args, int token, int first_pair) {
  constexpr int kStepPieces = kFamily == Family::kFp8 ? 4 : 8;
  const StreamShape& shape = args.shape;
  const int row_pieces = shape.input_steps * kStepPieces;
  const int pieces = shape.inputs * row_pieces;
#pragma unroll 1
  for (int piece = thread_id(); piece - lane_index() < pieces; piece += kThreads) {
    const int input = static_cast<uint32_t>(piece) / row_pieces;
    const int first = (piece - input * row_pieces) * kPieceElements;
    const bool exists = piece < pieces && first < args.product.k();
    Values values = {};
    if (exists && args.is_first) {
      load_piece(args.source + token * args.source_stride, args.source_format, first,
                 args.product.k(), 1, values);
    } else if (exists && shared<Rows>().weights[input * shape.tiles * kTileRows] != nullptr) {
      const auto words = load_vector<kPieceElements>(
          args.source + (first_pair + input) * args.source_stride + 4 * first);
#pragma unroll
      for (int i = 0; i < kPieceElements; ++i) values[i] = bit_cast<float>(words[i]);
    }
    Words<8> pairs;
    if constexpr (kFamily == Family::kFp8) {
      const InputFormat format{
          .format = Format::kE4M3, .scale_format = args.product.input.scale_format, .k_shift = 7};
      const QuantizedPiece quantized = quantize_piece(values, format, 0, 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs.set_part(i, widen_fp8<kMath>(quantized.codes[i]));
      if (piece < pieces && piece % 8 == 0)
        reinterpret_cast<float*>(dynamic_shared() + shape.input_scales_at)[piece / 8] =
            quantized.scale;
    } else {
      pairs = round_piece<kMath>(values);
#pragma unroll
      for (int i = 0; i < 2; ++i) pairs.set_part(i, in_nibble_order(pairs.part<4>(i)));
    }
    if (piece < pieces)
      reinterpret_cast<Words<8>*>(dynamic_shared() + shape.inputs_at)[piece] = pairs;
  }
}

// The scales of both halves of a lane's chunk.
template <Family kFamily>
__device__ float2 scales_of(const StreamArguments& args, const uint8_t* row, int along_k,
                            int input_step) {
  const int chunk = min(along_k * kStepChunks + lane_index() % 4, args.shape.chunks - 1);
  float scale = 0;
  if constexpr (kFamily == Family::kFp8) {
    const auto* inputs = reinterpret_cast<float*>(dynamic_shared() + args.shape.input_scales_at);
    scale = reinterpret_cast<const float*>(row)[along_k >> 1] * inputs[input_step >> 1];
  } else if constexpr (kFamily == Family::kInt4) {
    scale = half_of(reinterpret_cast<const uint16_t*>(row)[along_k], 0,
                    args.product.weights.first.b_scale.format);
  } else if constexpr (kFamily == Family::kMxFp4) {
    // An infinity times zero is NaN, and the least code is a subnormal.
    const float power = bit_cast<float>(max(row[chunk] << 23, 1 << 22));
    scale = __builtin_fmaf(power, 0, power);
  } else {
    const uint32_t both = cvt_f16x2_e4m3x2(row[2 * chunk] | row[2 * chunk + 1] << 8, 0);
    return {float16_value(both), float16_value(both >> 16)};
  }
  return {scale, scale};
}

// Adds a step to this lane's sums of two rows. Each half of each lane's chunk has a column of the
// instruction to itself, in which the other inputs stay zero. The lane gets those two columns back.
template <Family kFamily, Math kMath>
__device__ void multiply_step(const StreamArguments& args, const uint8_t* slot, int along_k,
                              int input_step, const RowValues (&values)[2], float (&sums)[2]) {
  constexpr int kWords = kFamily == Family::kFp8 ? 8 : 16;
  const int own = lane_index() % 4;
  const uint32_t first = shared_address(dynamic_shared()) + args.shape.inputs_at +
                         (input_step * kStepChunks + own) * sizeof(Words<kWords>);
  Words<kWords> inputs;
#pragma unroll
  for (int i = 0; i < kWords / 4; ++i) {
    const bool feeds = lane_index() / 4 == 2 * own + i / (kWords / 8);
    const uint32_t source = feeds ? first : hopper::shared_address(&shared<Rows>().zeros);
    inputs.set_part(i, bit_cast<Chunk>(ld_shared_v4(source + i * kChunkBytes)));
  }
  Words<kWords> weights[1][2];
  float2 scales[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Chunk codes =
        *reinterpret_cast<const Chunk*>(slot + place_of(lane_index() / 4 + 8 * r, own));
    const bool has_zero = kFamily == Family::kInt4 && args.product.weights.first.b_zero.present();
    const uint32_t zero =
        has_zero ? dynamic_shared()[values[r].zero_points + along_k] : kInt4DefaultZero;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kFamily == Family::kFp8) {
        weights[0][r].set_part(i, widen_fp8<kMath>(codes[i]));
      } else if constexpr (kFamily == Family::kInt4) {
        weights[0][r].set_part(i, widen_int4<kMath>(codes[i], zero));
      } else {
        weights[0][r].set_part(i, widen_fp4<kMath>(codes[i]));
      }
    }
    const uint32_t row = values[kFamily == Family::kFp8 ? 0 : r].scales;
    scales[r] = scales_of<kFamily>(args, dynamic_shared() + row, along_k, input_step);
  }
  float products[1][kResults];
  multiply_runs<kMath>(weights, inputs, products);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    sums[r] = __builtin_fmaf(products[0][2 * r], scales[r].x, sums[r]);
    sums[r] = __builtin_fmaf(products[0][2 * r + 1], scales[r].y, sums[r]);
  }
}

// From the rows' results: the activation, or the sum of the choices in their order.
__device__ void store_results(const StreamArguments& args, const float* results) {
  const int width = args.shape.tiles * kTileRows;
  const int column = block_id_x() * width + thread_id();
  if (thread_id() >= width || column >= args.columns) return;
  float value[] = {results[args.is_first ? args.activation.gate_row(thread_id()) : thread_id()]};
  if (args.is_first) {
    const float up[] = {results[args.activation.up_row(thread_id(), width)]};
    args.activation.apply<ApproximateFunctions>(value, up);
  } else {
#pragma unroll 4
    for (int choice = 1; choice < args.shape.inputs; ++choice)
      value[0] += results[choice * width + thread_id()];
  }
  args.out.store(block_id_y(), column, value[0]);
}

template <Family kFamily, Math kMath>
__global__ void __launch_bounds__(kThreads, 2)
    stream_kernel(const __grid_constant__ StreamArguments args) {
  constexpr float kUnit = kFamily == Family::kFp8 ? 1 : kNibbleDivisor<kMath>;
  const StreamShape& shape = args.shape;
  const Routing& routing = args.routing;
  const GroupedProblem& stack = args.product.weights;
  Rows& rows = shared<Rows>();
  if (thread_id() < 16) rows.zeros[thread_id()] = 0;

  // A thread looks after one weight row. A part is the gates, the ups, or one choice. All divisions
  // come here, while the kernel before still runs.
  const int width = shape.tiles * kTileRows;
  const int first_column = block_id_x() * width;
  const int part = thread_id() / width;
  const int first_pair = block_id_y() * shape.inputs;
  const int token = first_pair / routing.choices;
  const int own_strip = thread_id() / kTileRows;
  const bool has_row = own_strip < shape.strips;
  const int pair = args.is_first || !has_row ? first_pair : first_pair + part;
  const bool alternates = args.is_first && args.activation.interleaved;
  const int row = alternates ? min(2 * first_column + thread_id(), args.product.n() - 1)
                             : min(first_column + thread_id() % width, args.columns - 1) +
                                   (args.is_first ? part * args.columns : 0);
  const int first_warp = pinned(own_strip * shape.steps / shape.share);
  const int last_warp = pinned(((own_strip + 1) * shape.steps - 1) / shape.share);
  const int warp = warp_index();
  const int begin = warp * shape.share;
  const int count = min(shape.share, shape.strips * shape.steps - begin);
  Step step = {min(begin / shape.steps, shape.strips - 1), begin % shape.steps};

  // The first product lets the second start only once all earlier kernels have ended. So the second
  // may read the routing and its weights while the first still runs.
  if (args.is_first) {
    if (thread_id() == 0)
      prefetch_l2(static_cast<const uint8_t*>(routing.ids.data) +
                  pair * (routing.ids.wide ? 8 : 4));
    wait_for_prior_kernel();
    if (count <= kStreamLead) release_next_kernel();
    if (thread_id() * 64 < args.product.k())
      prefetch_l1(args.source + token * args.source_stride + thread_id() * 128);
  }
  const float weight = args.is_first ? 1 : routing.weight_of(pair);
  const int expert = routing.expert_of(pair);
  if (args.is_first && expert == kNoExpert) return;
  const bool is_real = has_row && expert != kNoExpert;
  rows.weights[thread_id()] =
      is_real ? stack.first.b.chunk(row, 0) + expert * stack.strides.b : nullptr;
  // A row without an expert reads values that nothing writes meanwhile, and drops its sum.
  const auto unused = static_cast<uint32_t>(shape.inputs_at);
  rows.values[thread_id()] =
      is_real ? load_row_values<kFamily>(args, expert, row) : RowValues{unused, unused};
  cp_async_commit_group();
  __syncthreads();

  uint8_t* const ring = dynamic_shared() + warp * kStreamDepth * kStepBytes;
  Walk walk(args, step);
  const uint32_t own_place = pinned(shared_address(ring) + walk.place());
  const auto load = [&](int index, int slot) {
    if (index < count) {
      walk.take_step([&](int r, const uint8_t* source, bool exists) {
        // No cache hint: ptxas 13.0 can make an illegal instruction of one here.
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                         own_place + slot * kStepBytes + r * 8 * kChunkBytes),
                     "l"(source), "r"(exists ? kChunkBytes : 0)
                     : "memory");
      });
    }
    cp_async_commit_group();
  };
  load(0, 0);  // and no more, or the inputs would queue behind them
  ColumnTerms terms;
  if (is_real) {
    terms = {
        advanced(stack.first.outer_scale, expert * stack.strides.outer_scale).at(row, 0, kNoScale),
        advanced(stack.first.bias, expert * stack.strides.bias).at(row, 0, kNoBias)};
  }
  if (!args.is_first) {
    wait_for_prior_kernel();
    release_next_kernel();
  }
  stage_inputs<kFamily, kMath>(args, token, first_pair);
#pragma unroll 1
  for (int i = 1; i < kStreamDepth; ++i) load(i, i);
  cp_async_wait_group<kStreamDepth>();
  __syncthreads();

#pragma unroll 1
  for (int i = 0, slot = 0; i < count;) {
    const int strip = step.strip;
    const RowValues* const own = &rows.values[strip * kTileRows + lane_index() / 4];
    const RowValues values[] = {own[0], own[8]};
    const int first_step = args.is_first ? 0 : strip / shape.tiles * shape.input_steps;
    float sums[2] = {};
#pragma unroll 1
    do {
      if (count - i == kStreamLead) release_next_kernel();
      cp_async_wait_group<kStreamDepth - 1>();
      __syncwarp();
      multiply_step<kFamily, kMath>(args, ring + slot * kStepBytes, step.along_k,
                                    first_step + step.along_k, values, sums);
      __syncwarp();
      load(i + kStreamDepth, slot);
      slot = slot + 1 == kStreamDepth ? 0 : slot + 1;
    } while (++i < count && !step.advance(shape.steps));
    // Even lanes collect the first row, and odd ones the second.
    const bool is_odd = lane_index() % 2 == 1;
    float sum = (is_odd ? sums[1] : sums[0]) + shuffle_xor(is_odd ? sums[0] : sums[1], 1);
    sum += shuffle_xor(sum, 2);
    if (lane_index() % 4 < 2) rows.parts[strip + warp][lane_index() / 4 + (is_odd ? 8 : 0)] = sum;
  }
  __syncthreads();

  float result = 0;
  if (is_real) {
#pragma unroll 2
    for (int other = first_warp; other <= last_warp; ++other)
      result += rows.parts[own_strip + other][thread_id() % kTileRows];
    result = finish(result, terms, kUnit) * weight;
  }
  rows.results[thread_id()] = result;
  __syncthreads();
  store_results(args, rows.results);
}

auto kernel_for(Family family, Format input) {
  using enum Family;
  switch (family) {
    case kFp8: return stream_kernel<kFp8, Math::kFloat16>;
    case kMxFp4: return stream_kernel<kMxFp4, Math::kBFloat16>;
    case kNvFp4: return stream_kernel<kNvFp4, Math::kBFloat16>;
    default: break;
  }
  return input == Format::kFloat16 ? stream_kernel<kInt4, Math::kFloat16>
                                   : stream_kernel<kInt4, Math::kBFloat16>;
}

void launch_product(const StreamArguments& args, Family family, int groups, void* stream) {
  const auto kernel = kernel_for(family, args.product.input.format);
  // An SM divides its memory only when it is empty, and must leave room for the next kernel.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "give a kernel its shared memory");
  launch(kernel,
         {.grid = {ceil_div(args.columns, args.shape.tiles * kTileRows), groups},
          .threads = kThreads,
          .shared_bytes = args.shape.shared_bytes,
          .stream = stream,
          .dependent = true},
         args);
}

}  // namespace
}  // namespace torch_ck::gpu::hopper::mixture

namespace torch_ck::gpu::moe {

size_t workspace_bytes(const MoeProblem& problem, const StreamPlan& /*plan*/) {
  return sizeof(float) * problem.routing.pairs() * problem.channels();
}

void run_plan(const StreamPlan& plan, const MoeProblem& problem, const DeviceInfo& /*device*/,
              void* workspace, void* stream) {
  const Routing& routing = problem.routing;
  const int channels = problem.channels();
  hopper::mixture::launch_product({routing,
                                   problem.first,
                                   plan.first,
                                   true,
                                   problem.activation,
                                   problem.x,
                                   problem.x_stride,
                                   problem.x_format,
                                   {workspace, channels, Format::kFloat32},
                                   channels},
                                  plan.family, routing.pairs(), stream);
  hopper::mixture::launch_product({routing, problem.second, plan.second, false, problem.activation,
                                   static_cast<const uint8_t*>(workspace), int64_t{4} * channels,
                                   Format::kFloat32, problem.result, problem.hidden()},
                                  plan.family, routing.tokens, stream);
}

}  // namespace torch_ck::gpu::moe
