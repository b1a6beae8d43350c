// `quantize` on a GPU. Threads take pieces of 16 elements, and a block's size decides how many must
// agree on its scale: a few lanes, a thread block, or several thread blocks over two launches.
#include "core/quantize.h"

#include <bit>
#include <cstdint>

#include "gpu/platform/primitives.h"
#include "gpu/platform/runtime.h"
#include "gpu/quantize/piece.h"
#include "gpu/quantize/quantize.h"

namespace torch_ck::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kMostThreads = 512;
constexpr int kNarrowestWave = 32;
constexpr int kWidestWave = 64;
// Keeps a launch's thread indices within an int.
constexpr int64_t kThreadsPerLaunch = int64_t{1} << 30;

CK_DEVICE float settle_scale(const QuantizeProblem& problem, int64_t block, uint32_t largest,
                             bool writes) {
  const uint32_t code = problem.scale_code(block, largest);
  if (writes) store_code(problem.scale, problem.scale_format, block, code);
  return decode(problem.scale_format, code);
}

// Activations mostly come as bfloat16, and leave as INT8 or the GPU's own e4m3 under new float32
// scales. Fixing those formats at compile time saves branches and registers.
enum class Preset : uint8_t { kNone, kFp8, kInt8 };

Preset preset_of(const QuantizeProblem& problem, const DeviceInfo& device) {
  if (problem.x_format != Format::kBFloat16 || problem.scale_format != Format::kFloat32 ||
      problem.given_scale != nullptr) {
    return Preset::kNone;
  }
  if (problem.format == format_of(Math::kFp8, device.architecture)) return Preset::kFp8;
  return problem.format == Format::kInt8 ? Preset::kInt8 : Preset::kNone;
}

template <Preset kPreset>
CK_DEVICE void assume(QuantizeProblem& problem) {
  if (kPreset == Preset::kNone) return;
  problem.x_format = Format::kBFloat16;
  problem.scale_format = Format::kFloat32;
  problem.given_scale = nullptr;
  problem.format = format_of(kPreset == Preset::kFp8 ? Math::kFp8 : Math::kInt8, kArchitecture);
}

// ---- Blocks within a wave, or with a scale that depends on no element

struct GroupLayout {
  int lanes;            // that share a scale
  int threads_per_row;  // a multiple of `lanes`
  int64_t first_row;
  int rows;
};

template <Preset kPreset>
CK_KERNEL(kThreads, 4)
void quantize_groups(QuantizeProblem problem, GroupLayout layout) {
  release_next_kernel();
  assume<kPreset>(problem);
  const auto thread = static_cast<uint32_t>(block_id_x() * kThreads + thread_id());
  const auto local_row = static_cast<int>(thread / static_cast<uint32_t>(layout.threads_per_row));
  const int index = static_cast<int>(thread) - local_row * layout.threads_per_row;
  const bool present = local_row < layout.rows && index <= (problem.k - 1) >> kPieceShift;
  const int64_t row = layout.first_row + local_row;
  const int64_t row_block = row >> problem.row_shift;
  const int group_shift = problem.k_shift - kPieceShift;
  const int group = index >> group_shift;
  const bool first = row_block << problem.row_shift == row && group << group_shift == index;

  wait_for_prior_kernel();
  Piece piece(problem, row, index, present);
  const uint32_t largest = largest_across(layout.lanes, piece.find_largest(problem));
  if (!present) return;
  piece.store(problem,
              settle_scale(problem, row_block * problem.k_groups() + group, largest, first));
}

// ---- Larger blocks

struct BlockLayout {
  int threads;
  int parts;  // thread blocks to a block
  int64_t first_block;
  uint32_t* part_largest;  // [blocks, parts], where there are several parts
};

// Walks one thread's pieces of a block, row by row.
class Cursor {
 public:
  CK_DEVICE Cursor(const QuantizeProblem& problem, const BlockLayout& layout, int64_t block) {
    // Whole rows are the hot path, and skip the divisions.
    const int64_t band = problem.k_groups() == 1 ? block : block / problem.k_groups();
    const int64_t matrix = problem.matrices == 1 ? 0 : band / problem.row_blocks();
    const int64_t top = (band - matrix * problem.row_blocks()) << problem.row_shift;
    const int64_t left = (block - band * problem.k_groups()) << problem.k_shift;
    const int64_t columns = lesser(problem.k - left, int64_t{1} << problem.k_shift);
    width_ = static_cast<int>((columns - 1) >> kPieceShift) + 1;
    first_index_ = static_cast<int>(left >> kPieceShift);
    row_ = matrix * problem.rows + top;
    end_row_ = row_ + lesser(problem.rows - top, int64_t{1} << problem.row_shift);

    const int step = layout.parts * layout.threads;
    index_ = block_id_y() * layout.threads + thread_id();
    if (problem.row_shift == 0) {
      row_ += index_ >= width_ ? 1 : 0;
      index_step_ = step;
    } else {
      row_ += index_ / width_;
      index_ %= width_;
      row_step_ = step / width_;
      index_step_ = step % width_;
    }
  }

  [[nodiscard]] CK_DEVICE bool done() const { return row_ >= end_row_; }

  CK_DEVICE Piece take(const QuantizeProblem& problem) {
    Piece piece(problem, row_, first_index_ + index_, !done());
    row_ += row_step_;
    index_ += index_step_;
    if (index_ >= width_) {
      index_ -= width_;
      ++row_;
    }
    return piece;
  }

 private:
  int64_t row_;
  int64_t end_row_;
  int first_index_;
  int width_;
  int index_;
  int row_step_ = 0;
  int index_step_;
};

CK_DEVICE uint32_t largest_of_rest(const QuantizeProblem& problem, Cursor cursor) {
  uint32_t largest = 0;
  while (!cursor.done()) largest = greater(largest, cursor.take(problem).find_largest(problem));
  return largest;
}

struct WaveLargest {
  uint32_t at[kMostThreads / kNarrowestWave];
};

CK_DEVICE uint32_t largest_across_threads(int threads, uint32_t largest) {
  auto& waves = shared<WaveLargest>();
  largest = largest_across(kWaveSize, largest);
  if (lane_id() == 0) waves.at[thread_id() / kWaveSize] = largest;
  block_barrier();
  return largest_across(kWaveSize, lane_id() * kWaveSize < threads ? waves.at[lane_id()] : 0);
}

CK_KERNEL(kThreads, 4)
void quantize_survey(QuantizeProblem problem, BlockLayout layout) {
  release_next_kernel();
  const int64_t block = layout.first_block + block_id_x();
  const Cursor cursor(problem, layout, block);
  wait_for_prior_kernel();
  const uint32_t largest = largest_across_threads(kThreads, largest_of_rest(problem, cursor));
  if (thread_id() == 0) layout.part_largest[block * layout.parts + block_id_y()] = largest;
}

// A thread's first two pieces stay in registers, so a block of up to 16384 elements is read once.
template <Preset kPreset>
CK_KERNEL(kMostThreads, kPreset == Preset::kNone ? 1 : 2)
void quantize_blocks(QuantizeProblem problem, BlockLayout layout) {
  release_next_kernel();
  assume<kPreset>(problem);
  const int64_t block = layout.first_block + block_id_x();
  Cursor cursor(problem, layout, block);

  wait_for_prior_kernel();
  Piece piece = cursor.take(problem);
  Piece second = cursor.take(problem);
  uint32_t largest = greater(piece.find_largest(problem), second.find_largest(problem));
  if (layout.parts == 1) {
    largest = greater(largest, largest_of_rest(problem, cursor));
  } else {
    for (int part = thread_id(); part < layout.parts; part += layout.threads) {
      largest = greater(largest, layout.part_largest[block * layout.parts + part]);
    }
  }
  largest = largest_across_threads(layout.threads, largest);
  const float scale = settle_scale(problem, block, largest, thread_id() == 0 && block_id_y() == 0);
  second.store(problem, scale);
  while (true) {
    piece.store(problem, scale);
    if (cursor.done()) break;
    piece = cursor.take(problem);
    piece.find_largest(problem);
  }
}

// ---- Launches

int pieces_across_block(const QuantizeProblem& problem) {
  const int64_t columns = lesser(int64_t{problem.k}, int64_t{1} << problem.k_shift);
  return static_cast<int>(ceil_div(columns, int64_t{kPieceElements}));
}

bool fits_groups(const QuantizeProblem& problem) {
  if (!problem.needs_largest()) return problem.row_shift == 0 || problem.matrices == 1;
  return problem.row_shift == 0 && pieces_across_block(problem) <= kNarrowestWave;
}

int64_t block_count(const QuantizeProblem& problem) {
  return problem.matrices * problem.row_blocks() * problem.k_groups();
}

// Blocks are shared out only if they are large, and too few to fill the GPU.
BlockLayout block_layout(const QuantizeProblem& problem, const DeviceInfo& device) {
  const int64_t pieces =
      lesser(int64_t{problem.rows}, int64_t{1} << problem.row_shift) * pieces_across_block(problem);
  const int64_t blocks = block_count(problem);
  if (pieces <= int64_t{8} * kMostThreads || blocks >= device.processors) {
    // Two pieces to a thread keep more loads in flight, while one has less latency.
    const int64_t wanted = blocks > device.processors ? ceil_div(pieces, int64_t{2}) : pieces;
    const int64_t threads = lesser(round_up(wanted, int64_t{kWidestWave}), int64_t{kMostThreads});
    return {.threads = static_cast<int>(threads), .parts = 1};
  }
  const int64_t parts =
      lesser(ceil_div(pieces, int64_t{kThreads}), int64_t{4} * device.processors / blocks);
  return {.threads = kThreads, .parts = static_cast<int>(parts)};
}

void launch_groups(const QuantizeProblem& problem, Preset preset, void* stream) {
  const auto pieces = static_cast<unsigned>(pieces_across_block(problem));
  const int lanes = problem.needs_largest() ? static_cast<int>(std::bit_ceil(pieces)) : 1;
  const int threads_per_row = round_up(ceil_div(problem.k, kPieceElements), lanes);
  const int64_t all_rows = problem.matrices * problem.rows;
  const int64_t rows_per_launch = kThreadsPerLaunch / threads_per_row;
  for (int64_t row = 0; row < all_rows; row += rows_per_launch) {
    const auto rows = static_cast<int>(lesser(rows_per_launch, all_rows - row));
    launch(preset == Preset::kFp8 ? quantize_groups<Preset::kFp8> : quantize_groups<Preset::kNone>,
           {.grid = {.x = ceil_div(rows * threads_per_row, kThreads)},
            .threads = kThreads,
            .stream = stream,
            .dependent = true},
           problem,
           {.lanes = lanes, .threads_per_row = threads_per_row, .first_row = row, .rows = rows});
  }
}

void launch_blocks(const QuantizeProblem& problem, BlockLayout layout, Preset preset,
                   void* stream) {
  constexpr int64_t kBlocksPerLaunch = kThreadsPerLaunch / kMostThreads;
  auto* kernel = quantize_blocks<Preset::kNone>;
  if (preset == Preset::kFp8) kernel = quantize_blocks<Preset::kFp8>;
  if (preset == Preset::kInt8) kernel = quantize_blocks<Preset::kInt8>;
  const int64_t all_blocks = block_count(problem);
  for (; layout.first_block < all_blocks; layout.first_block += kBlocksPerLaunch) {
    const auto blocks = static_cast<int>(lesser(kBlocksPerLaunch, all_blocks - layout.first_block));
    const Launch shape = {.grid = {.x = blocks, .y = layout.parts},
                          .threads = layout.threads,
                          .stream = stream,
                          .dependent = true};
    if (layout.parts > 1) launch(quantize_survey, shape, problem, layout);
    launch(kernel, shape, problem, layout);
  }
}

}  // namespace

size_t workspace_bytes(const QuantizeProblem& problem, const DeviceInfo& device) {
  const int parts = fits_groups(problem) ? 1 : block_layout(problem, device).parts;
  return parts == 1 ? 0 : block_count(problem) * parts * sizeof(uint32_t);
}

void quantize(const QuantizeProblem& problem, const DeviceInfo& device, void* workspace,
              void* stream) {
  if (fits_groups(problem)) {
    launch_groups(problem, preset_of(problem, device), stream);
    return;
  }
  BlockLayout layout = block_layout(problem, device);
  layout.part_largest = static_cast<uint32_t*>(workspace);
  launch_blocks(problem, layout, preset_of(problem, device), stream);
}

}  // namespace torch_ck::gpu
