// A mixture's products for a few tokens, with no sorting. Each chosen expert's weights are read
// once, straight into registers, and widened exactly to 16 bits.
//
// Tile: a block belongs to a pair, and takes 32 to 256 weight rows against that pair's token and
// the next ones of the same expert, whose own blocks leave at once. A wave has two fragments of 16
// rows, gate and up where there are both, and the waves share out K.
//
// All threads load. Shared memory holds the inputs, which are rounded or quantized on their way
// there, and the decoded scales of the block's weights.
//
// The lanes that share a weight row hold 16 bytes of it each, which may lie in different scale
// groups. The instruction would add them up, so a token takes one column for each of those lanes,
// with zeros for the others. Each column is then scaled in fp32, for any group from 16 up.
#include "core/epilogue.h"
#include "gpu/moe/steps.h"
#include "gpu/platform/counting.h"
#include "gpu/platform/memory.h"
#include "gpu/platform/runtime.h"
#include "gpu/quantize/product_input.h"

namespace torch_ck::gpu::moe {
namespace {

constexpr int kThreads = kDecodeWaves * kWaveSize;
constexpr int kFragments = kDecodeWaveN / kTileRows;
constexpr int kSteps = decode_stage_bytes(kArchitecture) / (Lanes::kGroups * kChunkBytes);

struct Arguments {
  Routing routing;
  MoeProduct product;
  DecodeShape shape;
  bool is_first;    // which reads x and applies the activation; the second reads float32
  bool has_halves;  // a wave's fragments are gate rows and their up rows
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
  WideningTable<kMath> weight_table;
  WideningTable<kMath> input_table;
};

// The pairs that a block computes.
struct Members {
  int expert;
  int count;       // 0 if the block has nothing to do
  uint32_t pairs;  // a bit for each

  [[nodiscard]] CK_DEVICE int pair(int token) const {
    uint32_t rest = pairs;
    for (; token > 0; --token) rest &= rest - 1;
    return count_bits((rest - 1) & ~rest);
  }
};

CK_DEVICE Members find_members(const Arguments& args) {
  const int own = lane_id() < args.routing.pairs() ? args.routing.expert_of(lane_id()) : kNoExpert;
  const int expert = wave_uniform(shuffle(own, block_id_y()));
  uint32_t same = own == expert && expert != kNoExpert ? 1U << lane_id() % kMostDecodePairs : 0;
#pragma unroll
  for (int step = 1; step < kWaveSize; step *= 2) same |= shuffle_xor(same, step);
  same = wave_uniform(static_cast<int>(same));
  const uint32_t before = same & ((1U << block_id_y()) - 1);
  const bool leads = count_bits(before) % args.shape.tokens == 0;
  return {expert, leads ? lesser(count_bits(same - before), args.shape.tokens) : 0, same - before};
}

// Where a lane has two rows, taking them eight apart makes each load cover whole cache lines.
CK_DEVICE int row_in_fragment(int slot) {
  return Lanes::kOperandRows == 2 ? slot / 2 + slot % 2 * 8 : slot;
}

// The weight row for row `i` of the block. Those past the end repeat the last.
CK_DEVICE uint32_t weight_row(const Arguments& args, uint32_t i) {
  const uint32_t row = block_id_x() * args.shape.n() + i;
  const uint32_t n = args.product.n();
  if (!args.has_halves) return lesser(row, n - 1);
  return lesser(row / kDecodeWaveN * kTileRows + row % kTileRows, n / 2 - 1) +
         row / kTileRows % 2 * (n / 2);
}

// Asks L2 for the bytes from `begin` to `end` of each of the block's rows.
CK_DEVICE void prefetch_weights(const Arguments& args, int expert, int begin, int end) {
  if (thread_id() >= args.shape.n() || end <= begin) return;
  const GroupedProblem& weights = args.product.weights;
  const Operand& b = weights.first.b;
  const uint32_t row = weight_row(args, thread_id());
  // A preshuffled tile is in one piece, which its rows share out.
  const uint8_t* start = b.preshuffled
                             ? b.chunk(row & ~15U, begin / kChunkBytes) + row % 16 * (end - begin)
                             : b.chunk(row, 0) + begin;
  prefetch_l2(start + expert * weights.strides.b, end - begin);
}

// Scales and zero points lie by group, and within a group a lane's rows lie side by side.
CK_DEVICE uint32_t row_at(uint32_t place) {
  const uint32_t in_wave = place % kDecodeWaveN;
  return place - in_wave + in_wave % kFragments * kTileRows + row_in_fragment(in_wave / kFragments);
}

// The threads of a row take its groups in turn. store(index, code) gets each.
template <typename Code, typename Store>
CK_DEVICE void stage_values(const Arguments& args, const BlockValues& values, Store store) {
  constexpr int kBatch = 8;  // loads in flight
  const DecodeShape& shape = args.shape;
  const int row_threads = kWaveSize / kDecodeWaveN << shape.log2_waves_k;
  const int place = thread_id() / (kWaveSize / kDecodeWaveN) >> shape.log2_waves_k;
  const Code* row =
      static_cast<const Code*>(values.data) + values.index(weight_row(args, row_at(place)), 0);
  const int last = (args.product.k() - 1) >> values.k_shift;
#pragma unroll 1
  for (int first = thread_id() & (row_threads - 1); first < shape.groups;
       first += kBatch * row_threads) {
    Code codes[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      codes[i] = row[lesser(first + i * row_threads, last) * values.k_stride];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int group = first + i * row_threads;
      if (group >= shape.groups) break;
      store(group * shape.scale_pitch() + place, codes[i]);
    }
  }
}

CK_DEVICE void stage_scales(const Arguments& args, int expert) {
  const GroupedProblem& weights = args.product.weights;
  const BlockValues scale = advanced(weights.first.b_scale, expert * weights.strides.b_scale);
  auto* const scales = reinterpret_cast<float*>(dynamic_shared() + args.shape.scales_at());
  if (scale.format == Format::kFloat32) {
    stage_values<float>(args, scale, [&](int i, float value) { scales[i] = value; });
  } else if (scale.format == Format::kE8M0) {
    stage_values<uint8_t>(args, scale,
                          [&](int i, uint32_t code) { scales[i] = decode(Format::kE8M0, code); });
  } else if (scale.format == Format::kE4M3) {
    stage_values<uint8_t>(args, scale,
                          [&](int i, uint32_t code) { scales[i] = decode(Format::kE4M3, code); });
  } else {
    stage_values<uint16_t>(
        args, scale, [&](int i, uint32_t code) { scales[i] = half_of(code, 0, scale.format); });
  }
  if (!weights.first.b_zero.present()) return;
  uint8_t* const zeros = dynamic_shared() + args.shape.zeros_at();
  stage_values<uint8_t>(args, advanced(weights.first.b_zero, expert * weights.strides.b_zero),
                        [&](int i, uint8_t code) { zeros[i] = code; });
}

template <Math kMath, int kBits>
CK_DEVICE void stage_input(const Arguments& arguments, const Shared<kMath>& memory,
                           const Members& members, int token) {
  const int pair = members.pair(token);
  const auto load = [&](int first, Values& values) {
    const Arguments& args = arguments_in_place(arguments);
    const uint8_t* source =
        args.source + (args.is_first ? pair / args.routing.choices : pair) * args.source_stride;
    if (args.is_first) {
      load_piece(source, args.source_format, first, args.product.k(),
                 args.routing.input_weight(pair), values);
    } else {
      load_piece(reinterpret_cast<const float*>(source), first, args.product.k(), values);
    }
  };
  const MoeProduct& product = arguments_in_place(arguments).product;
  const uint32_t largest = largest_in_row(product.input, product.k(), load);
  const int pieces = arguments_in_place(arguments).shape.padded_k / kPieceElements;
#pragma unroll 1
  for (int start = wave_id() * kWaveSize; start < pieces; start += kThreads) {
    const int piece = start + lane_id();
    Values values;
    load(piece * kPieceElements, values);
    // Read anew, or AMD's compiler holds all that any format needs in scalar registers.
    const Arguments& args = arguments_in_place(arguments);
    const DecodeShape& shape = args.shape;
    const InputFormat& input = args.product.input;
    Words<8> pairs;
    float scale = kNoScale;
    if (input.is_quantized()) {
      const QuantizedPiece quantized = quantize_piece(values, input, members.expert, largest);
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
    if (piece >= pieces) continue;
    reinterpret_cast<Words<8>*>(dynamic_shared() + token * shape.input_pitch())[piece] = pairs;
    reinterpret_cast<float*>(dynamic_shared() + shape.input_scales_at())[token * pieces + piece] =
        scale;
  }
}

// A lane's weights of one stage.
struct Stage {
  Chunk chunks[kSteps][kFragments][Lanes::kOperandRows];
};

// Multiplies the stage that starts at element `k`. widen(codes, zero) takes one word.
template <Math kMath, int kBits, int kGroup, bool kHasZeros, typename Widen>
CK_DEVICE void multiply_stage(const Arguments& args, const Shared<kMath>& memory,
                              const Stage& stage, uint32_t k, int tokens, Widen widen,
                              float (&sums)[kFragments][kResults]) {
  constexpr int kChunkElements = 8 * kChunkBytes / kBits;
  constexpr int kGroupWords = kGroup * kBits / 32;
  const DecodeShape& shape = args.shape;
  const int first_row = (wave_id() >> shape.log2_waves_k) * kDecodeWaveN;
  const auto* scales = reinterpret_cast<const float*>(dynamic_shared() + shape.scales_at()) +
                       first_row + kFragments * Lanes::result_row();
  const uint8_t* zeros =
      dynamic_shared() + shape.zeros_at() + first_row + kFragments * Lanes::operand_row();
  const auto* input_scales =
      reinterpret_cast<const float*>(dynamic_shared() + shape.input_scales_at());
  const auto group_at = [&](uint32_t own_k) {
    return (own_k >> args.product.weights.first.b_scale.k_shift) * shape.scale_pitch();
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
      const uint32_t own_k = k_of(Lanes::group());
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
              kHasZeros ? zeros[group_at(own_k) + kFragments * r + f] : kInt4DefaultZero;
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
      for (int c = 0; c < Lanes::kResultTokens; ++c) {
        const int column = Lanes::result_token() + c;
        const uint32_t column_k = k_of(column % Lanes::kGroups);
        const int column_token = lesser(column / Lanes::kGroups, tokens - 1);
        const float input_scale =
            input_scales[(column_token * shape.padded_k + column_k) / kPieceElements];
        const auto own =
            *reinterpret_cast<const Words<kFragments * Lanes::kRun>*>(scales + group_at(column_k));
#pragma unroll
        for (int i = 0; i < kFragments * Lanes::kRun; ++i) {
          const int f = i % kFragments;
          const int result = i / kFragments * Lanes::kResultTokens + c;
          sums[f][result] = __builtin_fmaf(products[f][result],
                                           bit_cast<float>(own[i]) * input_scale, sums[f][result]);
        }
      }
      keep_order();
    }
  }
}

// The main loop, over this wave's stages. The next one is on its way while one is multiplied.
template <Math kMath, int kBits, int kGroup, bool kHasZeros, typename Widen>
CK_DEVICE void multiply(const Arguments& args, const Shared<kMath>& memory, const Members& members,
                        Widen widen, float (&sums)[kFragments][kResults]) {
  constexpr uint32_t kChunkElements = 8 * kChunkBytes / kBits;
  constexpr uint32_t kStageK = kSteps * Lanes::kGroups * kChunkElements;
  constexpr int kRows = kFragments * Lanes::kOperandRows;
  const DecodeShape& shape = args.shape;
  const Operand& b = args.product.weights.first.b;
  const uint8_t* const data = pinned(b.data + members.expert * args.product.weights.strides.b);
  const uint32_t end = args.product.k();
  uint32_t rows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int slot = Lanes::operand_row() + i % Lanes::kOperandRows;
    const uint32_t row =
        weight_row(args, (wave_id() >> shape.log2_waves_k) * kDecodeWaveN +
                             i / Lanes::kOperandRows * kTileRows + row_in_fragment(slot));
    rows[i] = pinned(row / kTileRows * static_cast<uint32_t>(b.tile_stride) +
                     row % kTileRows * static_cast<uint32_t>(b.row_stride));
  }
  // Past the end of K the weights repeat, and meet zeros.
  const auto load = [&](uint32_t k) {
    Stage stage;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t chunk = lesser<uint32_t>(
          k / kChunkElements + step * Lanes::kGroups + Lanes::group(), end / kChunkElements - 1);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        stage.chunks[step][i / Lanes::kOperandRows][i % Lanes::kOperandRows] =
            load_streaming<4>(data + (rows[i] + chunk * static_cast<uint32_t>(b.chunk_stride)));
      }
    }
    return stage;
  };

  const uint32_t stride = kStageK << shape.log2_waves_k;
  uint32_t k = (wave_id() & (shape.waves_k() - 1)) * kStageK;
  Stage next = load(k);
  block_barrier();
#pragma unroll 1
  for (; k < end; k += stride) {
    const Stage stage = next;
    if (k + stride < end) next = load(k + stride);
    multiply_stage<kMath, kBits, kGroup, kHasZeros>(args, memory, stage, k, members.count, widen,
                                                    sums);
  }
}

// Adds up the waves and a token's columns in a fixed order, and finishes the sums.
CK_DEVICE void store_results(const Arguments& args, const Members& members, float unit,
                             const float (&sums)[kFragments][kResults]) {
  const DecodeShape& shape = args.shape;
  auto* const all = reinterpret_cast<float*>(dynamic_shared());
  block_barrier();
#pragma unroll
  for (int i = 0; i < kFragments * kResults; ++i) {
    const int f = i / kResults;
    const int slot = Lanes::result_row() + i % kResults / Lanes::kResultTokens;
    const int row = wave_id() * kDecodeWaveN + f * kTileRows + row_in_fragment(slot);
    all[row * kDecodeSumsPitch + Lanes::result_token() + i % Lanes::kResultTokens] =
        sums[f][i % kResults];
  }
  block_barrier();
  if (wave_id() * kWaveSize >= shape.n()) return;

  // A gate and its up lie in neighbouring lanes.
  const int place = thread_id() & (shape.n() - 1);
  const int wave_n = place / kDecodeWaveN;
  const int in_wave =
      args.has_halves ? place % 2 * kTileRows + place % kDecodeWaveN / 2 : place % kDecodeWaveN;
  const auto row = static_cast<int>(weight_row(args, wave_n * kDecodeWaveN + in_wave));
  const GroupedProblem& weights = args.product.weights;
  const ColumnTerms terms = {
      advanced(weights.first.outer_scale, members.expert * weights.strides.outer_scale)
          .at(row, 0, kNoScale),
      advanced(weights.first.bias, members.expert * weights.strides.bias).at(row, 0, kNoBias)};
  const bool gated = args.is_first && args.activation.gated;
  const int column = block_id_x() * shape.n() + place;
  const bool stores =
      thread_id() < shape.n() && column < args.product.n() && !(gated && place % 2 == 1);
#pragma unroll 1
  for (int token = 0; token < members.count; ++token) {
    const float* own = all +
                       (wave_n * shape.waves_k() * kDecodeWaveN + in_wave) * kDecodeSumsPitch +
                       token * Lanes::kGroups;
    float sum = 0;
    for (int wave = 0; wave < shape.waves_k(); ++wave, own += kDecodeWaveN * kDecodeSumsPitch) {
#pragma unroll
      for (int group = 0; group < Lanes::kGroups; ++group) sum += own[group];
    }
    float value[] = {finish(sum, terms, unit)};
    const float up[] = {shuffle_xor(value[0], 1)};
    if (args.is_first) args.activation.apply<ApproximateFunctions>(value, up);
    if (stores)
      args.out[members.pair(token) * args.out_stride + (gated ? column / 2 : column)] = value[0];
  }
}

// kGroup elements of a lane's 16 bytes share a scale.
template <Math kMath, int kBits, int kGroup>
CK_DEVICE void decode_block(const Arguments& arguments) {
  const Arguments& args = arguments_in_place(arguments);
  auto& memory = shared<Shared<kMath>>();
  const Format format = args.product.weights.first.b.format;
  if (thread_id() < 16) memory.zeros[thread_id()] = 0;
  if (needs_table(format)) memory.weight_table.fill(format, kThreads);
  if (needs_table(args.product.input.format)) {
    memory.input_table.fill(args.product.input.format, kThreads);
    block_barrier();
  }

  // The first product lets the second start only once all earlier kernels have ended. So the second
  // may read the routing and its weights while the first still runs.
  if (args.is_first) {
    wait_for_prior_kernel();
    release_next_kernel();
  }
  const Members members = find_members(args);
  if (members.count == 0) {
    // The next kernel's wait covers the first product only through this one's.
    if (block_id_x() == 0) wait_for_prior_kernel();
    return;
  }
  // With all of the weights asked for at once, the scales would queue behind them.
  const int early_bytes = lesser(args.shape.prefetch_bytes, 128 << args.shape.log2_waves_k);
  prefetch_weights(args, members.expert, 0, early_bytes);
  stage_scales(args, members.expert);
  prefetch_weights(args, members.expert, early_bytes, args.shape.prefetch_bytes);
  wait_for_prior_kernel();
  release_next_kernel();
#pragma unroll 1
  for (int token = 0; token < members.count; ++token)
    stage_input<kMath, kBits>(arguments, memory, members, token);

  float sums[kFragments][kResults] = {};
  const auto int4 = [](uint32_t codes, uint32_t zero) { return widen_int4<kMath>(codes, zero); };
  const auto fp4 = [](uint32_t codes, uint32_t /*zero*/) { return widen_fp4<kMath>(codes); };
  if constexpr (kBits == 8) {
    with_byte_widener(format, memory.weight_table, [&](auto widen) {
      const auto bytes = [&](uint32_t codes, uint32_t /*zero*/) { return widen(codes); };
      multiply<kMath, kBits, kGroup, false>(args, memory, members, bytes, sums);
    });
  } else if (format == Format::kFp4) {
    multiply<kMath, kBits, kGroup, false>(args, memory, members, fp4, sums);
  } else if (args.product.weights.first.b_zero.present()) {
    multiply<kMath, kBits, kGroup, true>(args, memory, members, int4, sums);
  } else {
    multiply<kMath, kBits, kGroup, false>(args, memory, members, int4, sums);
  }
  store_results(args, members, kBits == 4 ? kNibbleDivisor<kMath> : 1, sums);
}

template <Math kMath, int kBits, int kGroup>
CK_KERNEL(kThreads, decode_residents(kArchitecture))
void decode_kernel([[maybe_unused]] Arguments arguments) {
  // No plan asks gfx90a for float16, whose subnormals its matrix cores flush.
  if constexpr (kMath != Math::kFloat16 || kArchitecture != Architecture::kGfx90a)
    decode_block<kMath, kBits, kGroup>(arguments);
}

template <Math kMath>
auto kernel_for(const MoeProduct& product) {
  const GemmProblem& gemm = product.weights.first;
  if (bits_of(gemm.b.format) == 8) return decode_kernel<kMath, 8, 16>;
  const bool groups_of_16 =
      gemm.b_scale.k_shift == 4 || (product.input.is_quantized() && product.input.k_shift == 4);
  return groups_of_16 ? decode_kernel<kMath, 4, 16> : decode_kernel<kMath, 4, 32>;
}

void launch_product(const Arguments& args, const DeviceInfo& device, void* stream) {
  launch(args.shape.math == Math::kFloat16 ? kernel_for<Math::kFloat16>(args.product)
                                           : kernel_for<Math::kBFloat16>(args.product),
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
  const Activation& activation = problem.activation;
  launch_product({problem.routing, problem.first, plan.first, true,
                  activation.gated && !activation.interleaved, activation, problem.x,
                  problem.x_stride, problem.x_format, at.inner, at.inner_stride},
                 device, stream);
  launch_product({problem.routing, problem.second, plan.second, false, false, activation,
                  reinterpret_cast<const uint8_t*>(at.inner), at.inner_stride * 4, Format::kFloat32,
                  at.outputs, at.output_stride},
                 device, stream);
  combine(problem,
          {.rows = {at.outputs, at.output_stride, Format::kFloat32}, .columns = problem.hidden()},
          device, stream);
}

}  // namespace torch_ck::gpu::moe
