// A mixture's products for a few tokens, with no sorting. Each chosen expert's weights are read
// once, straight into registers, and widened exactly to 16 bits.
//
// Tile: a block belongs to a pair, and leaves at once unless that is the first pair of its expert.
// It takes 32 to 256 weight rows against all of that expert's tokens. A wave has two fragments of
// 16 rows, gate and up where there are both, and the waves share out K.
//
// All threads load. The inputs are rounded or quantized on their way to shared memory, and the
// weights' scales are decoded there, one span of K at a time.
//
// The lanes that share a weight row hold 16 bytes of it each, which may lie in different scale
// groups. The instruction would add them up, so a token takes one column for each of those lanes,
// with zeros for the others. Each column is then scaled in fp32, for any group from 16 up.
#include "core/epilogue.h"
#include "gpu/moe/piece.h"
#include "gpu/moe/steps.h"
#include "gpu/platform/atomic.h"
#include "gpu/platform/memory.h"
#include "gpu/platform/runtime.h"

namespace torch_ck::gpu::moe {
namespace {

constexpr int kThreads = kDecodeWaves * kWaveSize;
constexpr int kFragments = kDecodeWaveN / kTileRows;
constexpr int kSteps = decode_stage_bytes(kArchitecture) / (Lanes::kGroups * kChunkBytes);
constexpr int kSumsPitch = 17;
// Of a block's weights, this much is asked of L2 at the start.
constexpr int kPrefetchBytes = 64 << 10;

struct Arguments {
  Routing routing;
  MoeProduct product;
  DecodeShape shape;
  bool is_first;  // which reads x and applies the activation; the second reads float32
  Activation activation;
  const uint8_t* source;
  int64_t source_stride;  // in bytes
  Format source_format;
  float* out;  // a row for each pair
  int64_t out_stride;
};

template <Math kMath>
struct Shared {
  Words<16> zeros;
  int members[kMostDecodePairs];  // the pairs of this block's expert
  int count;
  int first_member;
  WideningTable<kMath> weight_table;
  WideningTable<kMath> input_table;
};

// A lane's weights of one stage.
struct Stage {
  Chunk chunks[kSteps][kFragments][Lanes::kOperandRows];
};

// Where a lane has two rows, taking them eight apart makes each load cover whole cache lines.
CK_DEVICE int row_in_fragment(int slot) {
  return Lanes::kOperandRows == 2 ? slot / 2 + slot % 2 * 8 : slot;
}

CK_DEVICE bool has_halves(const Arguments& args) {
  return args.is_first && args.activation.gated && !args.activation.interleaved;
}

// The weight row for row `i` of the block. Those past the end repeat the last.
CK_DEVICE int weight_row(const Arguments& args, int i) {
  const int row = block_id_x() * args.shape.n() + i;
  const int n = args.product.n();
  if (!has_halves(args)) return lesser(row, n - 1);
  return lesser(row / kDecodeWaveN * kTileRows + row % kTileRows, n / 2 - 1) +
         row / kTileRows % 2 * (n / 2);
}

CK_DEVICE void prefetch_weights(const Arguments& args, const Operand& b, int row_bytes) {
  if (thread_id() >= args.shape.n()) return;
  const int row = weight_row(args, thread_id());
  const int bytes = lesser(row_bytes, kPrefetchBytes / args.shape.n());
  // A preshuffled tile is in one piece, which its rows share out.
  prefetch_l2(b.preshuffled ? b.chunk(row & ~15, 0) + row % 16 * bytes : b.chunk(row, 0), bytes);
}

CK_DEVICE void stage_scales(const Arguments& args, int expert, int span_begin) {
  constexpr int kBatch = 4;  // loads in flight
  const DecodeShape& shape = args.shape;
  const GroupedProblem& weights = args.product.weights;
  const BlockValues scale = advanced(weights.first.b_scale, expert * weights.strides.b_scale);
  const BlockValues zero = advanced(weights.first.b_zero, expert * weights.strides.b_zero);
  auto* const scales = reinterpret_cast<float*>(dynamic_shared() + shape.scales_at());
  uint8_t* const zeros = dynamic_shared() + shape.zeros_at();
  const uint32_t count = shape.n() * shape.scale_pitch;
  const int last_group = (args.product.k() - 1) >> scale.k_shift;
#pragma unroll 1
  for (uint32_t first = thread_id(); first < count; first += kBatch * kThreads) {
    uint32_t codes[kBatch] = {};
    uint32_t zero_codes[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t index = lesser(first + i * kThreads, count - 1);
      const uint32_t own_row = index / shape.scale_pitch;
      const int group = (span_begin >> scale.k_shift) + index - own_row * shape.scale_pitch;
      const int k = lesser(group, last_group) << scale.k_shift;
      const int row = weight_row(args, own_row);
      if (scale.present()) codes[i] = load_code(scale.data, scale.format, scale.index(row, k));
      zero_codes[i] = zero.present() ? load_code(zero.data, Format::kUInt8, zero.index(row, k))
                                     : kInt4DefaultZero;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t index = first + i * kThreads;
      if (index >= count) break;
      scales[index] = scale.present() ? decode(scale.format, codes[i]) : kNoScale;
      zeros[index] = static_cast<uint8_t>(zero_codes[i]);
    }
  }
}

template <Math kMath, int kBits>
CK_DEVICE void stage_input(const Arguments& args, const Shared<kMath>& memory, int expert, int pair,
                           int token, int span_begin) {
  const DecodeShape& shape = args.shape;
  const InputFormat& input = args.product.input;
  const int k = args.product.k();
  const int row = args.is_first ? pair / args.routing.choices : pair;
  const uint8_t* source = args.source + row * args.source_stride;
  const float factor = args.is_first ? args.routing.input_weight(pair) : 1;
  const auto load = [&](int first, Values& values) {
    if (args.is_first) {
      load_piece(source, args.source_format, first, k, factor, values);
    } else {
      load_piece(reinterpret_cast<const float*>(source), first, k, values);
    }
  };
  const uint32_t largest = largest_in_row(input, k, load);
#pragma unroll 1
  for (int start = wave_id() * kWaveSize; start * kPieceElements < shape.span; start += kThreads) {
    const int piece = start + lane_id();
    Values values;
    load(span_begin + piece * kPieceElements, values);
    Words<8> pairs;
    float scale = kNoScale;
    if (input.is_quantized()) {
      const QuantizedPiece quantized = quantize_piece(values, input, expert, largest);
      scale = quantized.scale;
      with_byte_widener(input.format, memory.input_table, [&](auto widen) {
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs.set_part(i, widen(quantized.codes[i]));
      });
    } else {
      pairs = round_piece<kMath>(values);
    }
    if constexpr (kBits == 4 && !kNibblesComeInOrder<kMath>) {
#pragma unroll
      for (int i = 0; i < 2; ++i) pairs.set_part(i, in_nibble_order(pairs.part<4>(i)));
    }
    if (piece * kPieceElements >= shape.span) continue;
    reinterpret_cast<Words<8>*>(dynamic_shared() + token * shape.input_pitch())[piece] = pairs;
    reinterpret_cast<float*>(dynamic_shared() +
                             shape.input_scales_at())[token * shape.span / kPieceElements + piece] =
        scale;
  }
}

// Multiplies one stage, which starts `k` elements into the span. widen(codes, zero) takes a word.
template <Math kMath, int kBits, int kGroup, typename Widen>
CK_DEVICE void multiply_stage(const Arguments& args, const Shared<kMath>& memory,
                              const Stage& stage, int span_begin, int k, int tokens, Widen widen,
                              float (&sums)[kFragments][kResults]) {
  constexpr int kChunkElements = 8 * kChunkBytes / kBits;
  constexpr int kGroupWords = kGroup * kBits / 32;
  const DecodeShape& shape = args.shape;
  const int shift = args.product.weights.first.b_scale.k_shift;
  const int first_row = wave_id() / shape.waves_k * kDecodeWaveN;
  const auto* scales = reinterpret_cast<const float*>(dynamic_shared() + shape.scales_at());
  const auto* input_scales =
      reinterpret_cast<const float*>(dynamic_shared() + shape.input_scales_at());
  const uint8_t* zeros = dynamic_shared() + shape.zeros_at();
  const auto scale_index = [&](int fragment, int slot, int own_k) {
    return (first_row + fragment * kTileRows + row_in_fragment(slot)) * shape.scale_pitch +
           ((span_begin + own_k) >> shift) - (span_begin >> shift);
  };
  const int token = Lanes::operand_token() / Lanes::kGroups;
  const bool feeds = Lanes::operand_token() % Lanes::kGroups == Lanes::group() && token < tokens;

#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int part = 0; part < kChunkElements / kGroup; ++part) {
      const auto k_of = [&](int lane_group) {
        return k + (step * Lanes::kGroups + lane_group) * kChunkElements + part * kGroup;
      };
      const int own_k = k_of(Lanes::group());
      const auto* source = feeds ? reinterpret_cast<const Chunk*>(
                                       dynamic_shared() + token * shape.input_pitch() + 2 * own_k)
                                 : reinterpret_cast<const Chunk*>(&memory.zeros);
      Words<kGroup / 2> inputs;
#pragma unroll
      for (int i = 0; i < kGroup / 8; ++i) inputs.set_part(i, read_chunk(source[i]));

      Words<kGroup / 2> weights[kFragments][Lanes::kOperandRows];
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
#pragma unroll
        for (int r = 0; r < Lanes::kOperandRows; ++r) {
          const uint32_t zero =
              kBits == 4 ? zeros[scale_index(f, Lanes::operand_row() + r, own_k)] : 0;
#pragma unroll
          for (int i = 0; i < kGroupWords; ++i) {
            weights[f][r].set_part(i,
                                   widen(stage.chunks[step][f][r][part * kGroupWords + i], zero));
          }
        }
      }
      float products[kFragments][kResults];
      multiply_runs<kMath>(weights, inputs, products);

#pragma unroll
      for (int i = 0; i < kResults; ++i) {
        const int column = Lanes::result_token() + i % Lanes::kResultTokens;
        const int column_k = k_of(column % Lanes::kGroups);
        const int column_token = lesser(column / Lanes::kGroups, tokens - 1);
        const float input_scale =
            input_scales[(column_token * shape.span + column_k) / kPieceElements];
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          const float scale =
              scales[scale_index(f, Lanes::result_row() + i / Lanes::kResultTokens, column_k)];
          sums[f][i] = __builtin_fmaf(products[f][i], scale * input_scale, sums[f][i]);
        }
      }
      keep_order();
    }
  }
}

// Adds up the waves and a token's columns in a fixed order, and finishes the sums.
CK_DEVICE void store_results(const Arguments& args, int expert, const int* pairs, int tokens,
                             float unit, const float (&sums)[kFragments][kResults]) {
  const DecodeShape& shape = args.shape;
  auto* const all = reinterpret_cast<float*>(dynamic_shared());
  block_barrier();
#pragma unroll
  for (int i = 0; i < kFragments * kResults; ++i) {
    const int f = i / kResults;
    const int slot = Lanes::result_row() + i % kResults / Lanes::kResultTokens;
    const int row = wave_id() * kDecodeWaveN + f * kTileRows + row_in_fragment(slot);
    all[row * kSumsPitch + Lanes::result_token() + i % Lanes::kResultTokens] =
        sums[f][i % kResults];
  }
  block_barrier();

  const GroupedProblem& weights = args.product.weights;
  const BlockValues outer =
      advanced(weights.first.outer_scale, expert * weights.strides.outer_scale);
  const BlockValues bias = advanced(weights.first.bias, expert * weights.strides.bias);
  const bool gated = args.is_first && args.activation.gated;
  // A gate and its up lie in neighbouring lanes.
#pragma unroll 1
  for (int start = wave_id() * kWaveSize; start < tokens * shape.n(); start += kThreads) {
    const int token = (start + lane_id()) / shape.n();
    const int place = (start + lane_id()) % shape.n();
    const int in_wave =
        has_halves(args) ? place % 2 * kTileRows + place % kDecodeWaveN / 2 : place % kDecodeWaveN;
    const int wave_n = place / kDecodeWaveN;
    float sum = 0;
    for (int wave = wave_n * shape.waves_k; wave < (wave_n + 1) * shape.waves_k; ++wave) {
#pragma unroll
      for (int group = 0; group < Lanes::kGroups; ++group) {
        sum += all[(wave * kDecodeWaveN + in_wave) * kSumsPitch +
                   lesser(token, tokens - 1) * Lanes::kGroups + group];
      }
    }
    const int row = weight_row(args, wave_n * kDecodeWaveN + in_wave);
    float value[] = {finish(sum * unit, {outer.at(row, 0, kNoScale), bias.at(row, 0, kNoBias)})};
    const float up[] = {shuffle_xor(value[0], 1)};
    if (args.is_first) args.activation.apply<ApproximateFunctions>(value, up);
    const int column = block_id_x() * shape.n() + place;
    if (token < tokens && column < args.product.n() && !(gated && place % 2 == 1)) {
      args.out[pairs[token] * args.out_stride + (gated ? column / 2 : column)] = value[0];
    }
  }
}

// kGroup elements of a lane's 16 bytes share a scale.
template <Math kMath, int kBits, int kGroup>
CK_KERNEL(kThreads, kWaveSize == 32 ? 2 : 1)
void decode_kernel(Arguments arguments) {
  constexpr int kStageChunks = kSteps * Lanes::kGroups;
  constexpr int kStageK = kStageChunks * 8 * kChunkBytes / kBits;
  const Arguments& args = arguments_in_place(arguments);
  const DecodeShape& shape = args.shape;
  auto& memory = shared<Shared<kMath>>();
  const Format format = args.product.weights.first.b.format;
  if (thread_id() < 16) memory.zeros[thread_id()] = 0;
  if (thread_id() == 0) {
    memory.count = 0;
    memory.first_member = block_id_y();
  }
  if (needs_table(format)) memory.weight_table.fill(format, kThreads);
  if (needs_table(args.product.input.format))
    memory.input_table.fill(args.product.input.format, kThreads);

  // The first product lets the second start only once all earlier kernels have ended. So the second
  // may read the routing and its weights while the first still runs.
  if (args.is_first) {
    wait_for_prior_kernel();
    release_next_kernel();
  }
  const int own =
      thread_id() < args.routing.pairs() ? args.routing.expert_of(thread_id()) : kNoExpert;
  const int expert = wave_uniform(args.routing.expert_of(block_id_y()));
  block_barrier();
  if (own == expert && expert != kNoExpert) {
    memory.members[increment_shared(&memory.count)] = thread_id();
    if (thread_id() < block_id_y()) memory.first_member = -1;
  }
  block_barrier();
  if (expert == kNoExpert || memory.first_member < 0) {
    // The last kernel's wait covers the first one only through this one's.
    if (block_id_x() == 0) wait_for_prior_kernel();
    return;
  }

  Operand b = args.product.weights.first.b;
  b.data += expert * args.product.weights.strides.b;
  const int k = args.product.k();
  const int chunks = k * kBits / 8 / kChunkBytes;
  const uint8_t* rows[kFragments][Lanes::kOperandRows];
#pragma unroll
  for (int i = 0; i < kFragments * Lanes::kOperandRows; ++i) {
    const int f = i / Lanes::kOperandRows;
    const int slot = Lanes::operand_row() + i % Lanes::kOperandRows;
    const int row =
        wave_id() / shape.waves_k * kDecodeWaveN + f * kTileRows + row_in_fragment(slot);
    rows[f][i % Lanes::kOperandRows] = b.chunk(weight_row(args, row), 0);
  }
  // Past the end of K the weights repeat, and meet zeros.
  const auto load_stage = [&](int index, Stage& stage) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int chunk =
          lesser(index * kStageChunks + step * Lanes::kGroups + Lanes::group(), chunks - 1);
      const uint32_t offset = chunk * static_cast<uint32_t>(b.chunk_stride);
#pragma unroll
      for (int i = 0; i < kFragments * Lanes::kOperandRows; ++i) {
        const int f = i / Lanes::kOperandRows;
        const int r = i % Lanes::kOperandRows;
        stage.chunks[step][f][r] = load_streaming<4>(rows[f][r] + offset);
      }
    }
  };

  const int count = wave_uniform(memory.count);
#pragma unroll 1
  for (int member = 0; member < count; member += shape.tokens) {
    const int tokens = lesser(count - member, shape.tokens);
    float sums[kFragments][kResults] = {};
    int index = wave_id() % shape.waves_k;
    Stage next = {};
#pragma unroll 1
    for (int span_begin = 0; span_begin < k; span_begin += shape.span) {
      if (span_begin == 0) {
        if (index * kStageK < k) load_stage(index, next);
        if (member == 0) prefetch_weights(args, b, chunks * kChunkBytes);
      }
      block_barrier();
      stage_scales(args, expert, span_begin);
      wait_for_prior_kernel();
      release_next_kernel();
#pragma unroll 1
      for (int token = 0; token < tokens; ++token) {
        stage_input<kMath, kBits>(args, memory, expert, memory.members[member + token], token,
                                  span_begin);
      }
      block_barrier();

#pragma unroll 1
      for (; index * kStageK < lesser(span_begin + shape.span, k); index += shape.waves_k) {
        const Stage stage = next;
        if ((index + shape.waves_k) * kStageK < k) load_stage(index + shape.waves_k, next);
        const auto multiply = [&](auto widen) {
          multiply_stage<kMath, kBits, kGroup>(args, memory, stage, span_begin,
                                               index * kStageK - span_begin, tokens, widen, sums);
        };
        if constexpr (kBits == 8) {
          with_byte_widener(format, memory.weight_table, [&](auto widen) {
            multiply([&](uint32_t codes, uint32_t /*zero*/) { return widen(codes); });
          });
        } else if (format == Format::kInt4) {
          multiply([](uint32_t codes, uint32_t zero) { return widen_int4<kMath>(codes, zero); });
        } else {
          multiply([](uint32_t codes, uint32_t /*zero*/) { return widen_fp4<kMath>(codes); });
        }
      }
    }
    store_results(args, expert, memory.members + member, tokens,
                  kBits == 4 ? kNibbleDivisor<kMath> : 1, sums);
  }
}

template <Math kMath>
auto kernel_for(const GemmProblem& gemm) {
  if (bits_of(gemm.b.format) == 8) return decode_kernel<kMath, 8, 16>;
  return gemm.b_scale.k_shift == 4 ? decode_kernel<kMath, 4, 16> : decode_kernel<kMath, 4, 32>;
}

void launch_product(const Arguments& args, const DeviceInfo& device, void* stream) {
  const GemmProblem& gemm = args.product.weights.first;
  launch(args.shape.math == Math::kFloat16 ? kernel_for<Math::kFloat16>(gemm)
                                           : kernel_for<Math::kBFloat16>(gemm),
         {.grid = {args.shape.blocks, args.routing.pairs()},
          .threads = kDecodeWaves * wave_size_of(device.architecture),
          .shared_bytes = args.shape.shared_bytes(),
          .stream = stream,
          .dependent = true},
         args);
}

struct Buffers {
  Buffers(const MoeProblem& problem, Arena& arena)
      : inner_stride(round_up<int64_t>(problem.channels(), 8)),
        output_stride(round_up<int64_t>(problem.hidden(), 8)),
        inner(arena.take<float>(problem.routing.pairs() * inner_stride)),
        outputs(arena.take<float>(problem.routing.pairs() * output_stride)) {}

  int64_t inner_stride;
  int64_t output_stride;
  float* inner;
  float* outputs;
};

}  // namespace

size_t workspace_bytes(const MoeProblem& problem, const DecodePlan& /*plan*/) {
  Arena arena;
  const Buffers buffers(problem, arena);
  return arena.bytes();
}

void run_plan(const DecodePlan& plan, const MoeProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream) {
  Arena arena(workspace);
  const Buffers at(problem, arena);
  launch_product({problem.routing, problem.first, plan.first, true, problem.activation, problem.x,
                  problem.x_stride, problem.x_format, at.inner, at.inner_stride},
                 device, stream);
  launch_product({problem.routing, problem.second, plan.second, false, problem.activation,
                  reinterpret_cast<const uint8_t*>(at.inner), at.inner_stride * 4, Format::kFloat32,
                  at.outputs, at.output_stride},
                 device, stream);
  combine(problem,
          {.rows = {at.outputs, at.output_stride, Format::kFloat32}, .columns = problem.hidden()},
          device, stream);
}

}  // namespace torch_ck::gpu::moe
