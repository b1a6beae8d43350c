// The loop nest of quantize. A patch of whole blocks is measured and then encoded from cache.
#include <algorithm>
#include <array>
#include <atomic>

#include "cpu/cpu.h"
#include "cpu/kernels.h"

namespace torch_ck::cpu {
namespace {

constexpr int kMostGroups = 64;
constexpr int64_t kPatchElements = 64 * 1024;
constexpr int64_t kLongestSegment = 1 << 20;
// Less work than this is not worth waking a thread for.
constexpr int64_t kParallelElements = 16 * 1024;

using Magnitudes = std::array<uint32_t, kMostGroups>;
using Scales = std::array<float, kMostGroups>;

// Neighbouring blocks along K, or some rows of them. Rows count through all matrices.
struct Patch {
  int64_t row_begin;
  int64_t row_end;
  int64_t k_begin;
  int64_t k_end;
  int64_t first_block;
  int groups;
};

class Quantizer {
 public:
  Quantizer(const QuantizeProblem& problem, const InstructionSet& set)
      : problem_(problem),
        set_(set),
        block_rows_(std::min<int64_t>(int64_t{1} << problem.row_shift, problem.rows)),
        group_(int64_t{1} << problem.k_shift),
        patch_groups_(std::clamp<int64_t>(kPatchElements / block_rows_ / group_, 1, kMostGroups)),
        patches_across_(ceil_div<int64_t>(problem.k_groups(), patch_groups_)) {}

  [[nodiscard]] int64_t patches() const {
    return problem_.matrices * problem_.row_blocks() * patches_across_;
  }

  void run(int64_t begin, int64_t end) const {
    for (int64_t index = begin; index < end; ++index) {
      const Patch patch = patch_at(index);
      encode(patch, store_scales(patch, measure(patch)));
    }
  }

  // For blocks too few to go round, such as a whole tensor's: the threads share each one's rows.
  void run_by_rows(const ThreadPool& pool) const {
    for (int64_t index = 0; index < patches(); ++index) {
      const Patch patch = patch_at(index);
      const auto in_parallel = [&](const auto& work) {
        pool.parallel_for(patch.row_end - patch.row_begin, [&](int64_t begin, int64_t end) {
          Patch part = patch;
          part.row_begin = patch.row_begin + begin;
          part.row_end = patch.row_begin + end;
          work(part);
        });
      };
      std::array<std::atomic<uint32_t>, kMostGroups> shared{};
      in_parallel([&](const Patch& part) {
        const Magnitudes own = measure(part);
        for (int group = 0; group < part.groups; ++group) {
          uint32_t seen = shared[group];
          while (seen < own[group] && !shared[group].compare_exchange_weak(seen, own[group])) {
          }
        }
      });
      Magnitudes largest{};
      std::ranges::copy(shared, largest.begin());
      const Scales scales = store_scales(patch, largest);
      in_parallel([&](const Patch& part) { encode(part, scales); });
    }
  }

  [[nodiscard]] int64_t block_rows() const { return block_rows_; }

 private:
  [[nodiscard]] Patch patch_at(int64_t index) const {
    const int64_t band = index / patches_across_;
    const int64_t first_group = index % patches_across_ * patch_groups_;
    const int64_t matrix_begin = band / problem_.row_blocks() * problem_.rows;
    const int64_t row = matrix_begin + band % problem_.row_blocks() * block_rows_;
    const int64_t groups = std::min(patch_groups_, problem_.k_groups() - first_group);
    return {.row_begin = row,
            .row_end = std::min(row + block_rows_, matrix_begin + problem_.rows),
            .k_begin = first_group * group_,
            .k_end = std::min<int64_t>((first_group + groups) * group_, problem_.k),
            .first_block = band * problem_.k_groups() + first_group,
            .groups = static_cast<int>(groups)};
  }

  // Calls vectors(segment, index in q) for most of each row, and scalar(x, group, index in q) for
  // the ragged rest. Only a patch of one group is long enough to be several segments.
  template <typename Vectors, typename Scalar>
  void for_each_part(const Patch& patch, Vectors vectors, Scalar scalar) const {
    const Format format = problem_.x_format;
    const int64_t ragged = patch.k_end / kSmallestGroup * kSmallestGroup;
    for (int64_t row = patch.row_begin; row < patch.row_end; ++row) {
      const uint8_t* x =
          static_cast<const uint8_t*>(problem_.x) + bytes_of(format, row * problem_.x_row_stride);
      for (int64_t k = patch.k_begin; k < ragged; k += kLongestSegment) {
        vectors(Segment{.x = x + bytes_of(format, k),
                        .format = format,
                        .count = static_cast<int>(std::min(ragged - k, kLongestSegment)),
                        .group = static_cast<int>(std::min(group_, kLongestSegment))},
                row * problem_.k + k);
      }
      for (int64_t k = ragged; k < patch.k_end; ++k) {
        scalar(decode(format, load_code(x, format, k)), patch.groups - 1, row * problem_.k + k);
      }
    }
  }

  [[nodiscard]] Magnitudes measure(const Patch& patch) const {
    Magnitudes largest{};
    if (!problem_.needs_largest()) return largest;
    for_each_part(
        patch, [&](const Segment& segment, int64_t) { set_.measure(segment, largest.data()); },
        [&](float x, int group, int64_t) {
          largest[group] = std::max(largest[group], magnitude_bits(x));
        });
    return largest;
  }

  [[nodiscard]] Scales store_scales(const Patch& patch, const Magnitudes& largest) const {
    Scales scales{};
    for (int group = 0; group < patch.groups; ++group) {
      const uint32_t code = problem_.scale_code(patch.first_block + group, largest[group]);
      store_code(problem_.scale, problem_.scale_format, patch.first_block + group, code);
      scales[group] = decode(problem_.scale_format, code);
    }
    return scales;
  }

  void encode(const Patch& patch, const Scales& scales) const {
    const Format format = problem_.format;
    for_each_part(
        patch,
        [&](const Segment& segment, int64_t index) {
          set_.encode(segment, scales.data(), format, problem_.q + bytes_of(format, index));
        },
        [&](float x, int group, int64_t index) {
          const uint32_t code = quantize_element(x, scales[group], format);
          uint8_t& byte = problem_.q[bytes_of(format, index)];
          const bool high_nibble = bits_of(format) == 4 && index % 2 != 0;
          byte = static_cast<uint8_t>(high_nibble ? byte | code << 4 : code);
        });
  }

  const QuantizeProblem& problem_;
  const InstructionSet& set_;
  int64_t block_rows_;
  int64_t group_;
  int64_t patch_groups_;
  int64_t patches_across_;
};

}  // namespace

void run(const QuantizeProblem& problem, const ThreadPool& pool) {
  const Quantizer quantizer(problem, chosen_kernels());
  const int64_t patches = quantizer.patches();
  if (problem.matrices * problem.rows * problem.k < kParallelElements) {
    quantizer.run(0, patches);
  } else if (patches < pool.threads && patches < quantizer.block_rows()) {
    quantizer.run_by_rows(pool);
  } else {
    pool.parallel_for(patches, [&](int64_t begin, int64_t end) { quantizer.run(begin, end); });
  }
}

}  // namespace torch_ck::cpu
