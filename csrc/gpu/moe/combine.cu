// The last step of a mixture: each token's rows are weighted and added in fp32, and rounded once.
#include "gpu/moe/steps.h"
#include "gpu/platform/memory.h"
#include "gpu/platform/runtime.h"
#include "gpu/quantize/product_input.h"

namespace torch_ck::gpu::moe {
namespace {

constexpr int kThreads = 128;
constexpr int kColumns = 8;  // of a thread
constexpr int kBatch = 8;    // rows in flight

// What one lane looks up for the wave.
struct Choice {
  int row;  // negative without an expert
  float weight;
};

CK_DEVICE Choice look_up(const Routing& routing, const ExpertOutputs& outputs, int token,
                         int first) {
  if (token >= routing.tokens || first + lane_id() >= routing.choices) return {-1, 0};
  const int pair = token * routing.choices + first + lane_id();
  const int row = outputs.row_of_pair != nullptr         ? outputs.row_of_pair[pair]
                  : routing.expert_of(pair) == kNoExpert ? -1
                                                         : pair;
  const float weight = routing.output_weight(pair);
  return {row, row < 0 ? 0 : weight};  // which may be NaN there
}

// A thread's columns, as four pairs of neighbours.
struct Pairs {
  float values[kColumns];
  int first;
  int near;  // from the first pair to the second
  int far;   // and to the third

  [[nodiscard]] CK_DEVICE int column(int pair) const {
    return first + pair % 2 * near + pair / 2 * far;
  }
};

CK_DEVICE void store(const Output& out, int64_t token, int end, Pairs pairs) {
  auto* const row = static_cast<uint16_t*>(out.data) + token * out.row_stride;
  if (out.format != Format::kFloat32 && pairs.column(3) + 1 < end && is_aligned(row, 4)) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const float* two = &pairs.values[2 * i];
      *reinterpret_cast<uint32_t*>(row + pairs.column(i)) =
          out.format == Format::kFloat16 ? round_pair<Math::kFloat16>(two[0], two[1])
                                         : round_pair<Math::kBFloat16>(two[0], two[1]);
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < kColumns; ++i) {
    const int column = pairs.column(i / 2) + i % 2;
    if (column < end) out.store(token, column, pairs.values[0]);
    // An index would send the array to memory.
#pragma unroll
    for (int c = 1; c < kColumns; ++c) pairs.values[c - 1] = pairs.values[c];
  }
}

// A wave takes a run of one token's columns, from rows in kFormat.
template <Format kFormat>
CK_KERNEL(kThreads, 4)
void combine_kernel(Routing routing, ExpertOutputs outputs, Output result, uint32_t token_waves) {
  constexpr int kBytes = bits_of(kFormat) / 8;
  const uint32_t wave = block_id_x() * (kThreads / kWaveSize) + wave_id();
  const auto token = static_cast<int>(wave / token_waves);
  const int place = (static_cast<int>(wave % token_waves) * kWaveSize + lane_id()) * kColumns;
  const auto* const data = static_cast<const uint8_t*>(outputs.rows.data) +
                           lesser<int64_t>(place, outputs.rows.row_stride - kColumns) * kBytes;
  // The second product lets this start only once the kernels that sort or write the routing are
  // done.
  Choice choice = look_up(routing, outputs, token, 0);
  wait_for_prior_kernel();
  release_next_kernel();
  if (token >= routing.tokens) return;

  float sums[kColumns] = {};
#pragma unroll 1
  for (int first = 0; first < routing.choices; first += kBatch) {
    if (first > 0 && first % kWaveSize == 0) choice = look_up(routing, outputs, token, first);
    Words<2 * kBytes> loaded[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = shuffle(choice.row, first % kWaveSize + i);
      if (row >= 0)
        loaded[i] = load_vector<2 * kBytes>(data + row * outputs.rows.row_stride * kBytes);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = shuffle(choice.weight, first % kWaveSize + i);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const uint32_t word = loaded[i][c * kBytes / 4];
        const float value =
            kFormat == Format::kFloat32 ? bit_cast<float>(word) : half_of(word, c % 2, kFormat);
        sums[c] = __builtin_fmaf(value, weight, sums[c]);
      }
    }
  }

  const bool shuffled = outputs.in_wgmma_order;
  Pairs pairs{
      .first = outputs.first_column +
               (shuffled ? place / 256 * 256 + place % 256 / 32 * 16 + place % 32 / 4 : place),
      .near = shuffled ? 8 : 2,
      .far = shuffled ? 128 : 4};
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    const float natural = sums[c];
    const float apart = sums[c / 2 + c % 2 * 4];
    pairs.values[c] = shuffled ? apart : natural;
  }
  store(result, token, outputs.first_column + outputs.columns, pairs);
}

}  // namespace

void combine(const MoeProblem& problem, const ExpertOutputs& outputs, const DeviceInfo& device,
             void* stream) {
  const int wave_size = wave_size_of(device.architecture);
  const int token_waves = ceil_div(outputs.columns, wave_size * kColumns);
  const int blocks = ceil_div(problem.routing.tokens * token_waves, kThreads / wave_size);
  launch(outputs.rows.format == Format::kFloat32 ? combine_kernel<Format::kFloat32>
                                                 : combine_kernel<Format::kBFloat16>,
         {.grid = {blocks}, .threads = kThreads, .stream = stream, .dependent = true},
         problem.routing, outputs, problem.result, token_waves);
}

}  // namespace torch_ck::gpu::moe
