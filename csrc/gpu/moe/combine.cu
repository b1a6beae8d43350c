// The last step of a mixture: each token's rows are weighted and added in fp32, and rounded once.
#include "gpu/moe/piece.h"
#include "gpu/moe/steps.h"
#include "gpu/platform/memory.h"
#include "gpu/platform/runtime.h"

namespace torch_ck::gpu::moe {
namespace {

constexpr int kThreads = 128;
constexpr int kColumns = 8;  // of a thread
constexpr int kBatch = 8;    // rows in flight

// kWords of a row hold a thread's columns: 8 in float32, and 4 in 16 bits.
template <int kWords>
CK_DEVICE void add_rows(const ExpertOutputs& outputs, int place, int own_row, float own_weight,
                        int count, float (&sums)[kColumns]) {
  const auto* data = static_cast<const uint8_t*>(outputs.rows.data);
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    Words<kWords> loaded[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = shuffle(own_row, first + i);
      if (row < 0) continue;
      loaded[i] =
          load_vector<kWords>(data + (row * outputs.rows.row_stride + place) * (kWords / 2));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = shuffle(own_weight, first + i);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const float value = kWords == kColumns
                                ? bit_cast<float>(loaded[i][c % kWords])
                                : half_of(loaded[i][c / 2], c % 2, outputs.rows.format);
        sums[c] = __builtin_fmaf(value, weight, sums[c]);
      }
    }
  }
}

CK_DEVICE void store_two(const Output& out, int64_t token, int column, int end, float low,
                         float high) {
  auto* const address = static_cast<uint16_t*>(out.data) + token * out.row_stride + column;
  if (column + 1 < end && out.format != Format::kFloat32 && is_aligned(address, 4)) {
    *reinterpret_cast<uint32_t*>(address) = out.format == Format::kFloat16
                                                ? round_pair<Math::kFloat16>(low, high)
                                                : round_pair<Math::kBFloat16>(low, high);
    return;
  }
  if (column < end) out.store(token, column, low);
  if (column + 1 < end) out.store(token, column + 1, high);
}

// A wave takes a run of one token's columns, and each lane looks up one of its choices.
CK_KERNEL(kThreads, 4)
void combine_kernel(Routing routing, ExpertOutputs outputs, Output result, int token_waves) {
  const int wave = block_id_x() * (kThreads / kWaveSize) + wave_id();
  const int token = wave / token_waves;
  const int place = (wave % token_waves * kWaveSize + lane_id()) * kColumns;
  wait_for_prior_kernel();
  release_next_kernel();
  if (token >= routing.tokens) return;

  float sums[kColumns] = {};
  const int read_at = lesser(place, static_cast<int>(outputs.rows.row_stride) - kColumns);
#pragma unroll 1
  for (int first = 0; first < routing.choices; first += kWaveSize) {
    const int count = lesser(routing.choices - first, kWaveSize);
    const int pair = token * routing.choices + first + lesser(lane_id(), count - 1);
    const float weight = routing.output_weight(pair);
    int row = outputs.row_of_pair != nullptr         ? outputs.row_of_pair[pair]
              : routing.expert_of(pair) == kNoExpert ? -1
                                                     : pair;
    if (lane_id() >= count) row = -1;
    // The weight of a pair without an expert may be NaN.
    if (outputs.rows.format == Format::kFloat32) {
      add_rows<kColumns>(outputs, read_at, row, row < 0 ? 0 : weight, count, sums);
    } else {
      add_rows<kColumns / 2>(outputs, read_at, row, row < 0 ? 0 : weight, count, sums);
    }
  }

  const int end = outputs.first_column + outputs.columns;
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    if (outputs.in_wgmma_order) {
      const int column =
          place / 256 * 256 + i / 2 * 128 + place % 256 / 32 * 16 + i % 2 * 8 + place % 32 / 4;
      store_two(result, token, outputs.first_column + column, end, sums[i], sums[i + 4]);
    } else {
      store_two(result, token, outputs.first_column + place + 2 * i, end, sums[2 * i],
                sums[2 * i + 1]);
    }
  }
}

}  // namespace

void combine(const MoeProblem& problem, const ExpertOutputs& outputs, const DeviceInfo& device,
             void* stream) {
  const int wave_size = wave_size_of(device.architecture);
  const int token_waves = ceil_div(outputs.columns, wave_size * kColumns);
  const int blocks = ceil_div(problem.routing.tokens * token_waves, kThreads / wave_size);
  launch(combine_kernel,
         {.grid = {blocks}, .threads = kThreads, .stream = stream, .dependent = true},
         problem.routing, outputs, problem.result, token_waves);
}

}  // namespace torch_ck::gpu::moe
