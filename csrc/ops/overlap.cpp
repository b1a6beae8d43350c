#include "ops/overlap.h"

#include <algorithm>
#include <utility>

namespace torch_ck::ops {
namespace {

int64_t address(const View& view) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(view.data));
}

// Bytes from the first element to the end of the last, leaving out axes that step by whole pitches.
int64_t span_within(const View& view, std::optional<int64_t> pitch) {
  int64_t bytes = view.element_bytes;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const int64_t step = view.strides[axis] * view.element_bytes;
    if (!pitch || step % *pitch != 0) bytes += (view.sizes[axis] - 1) * step;
  }
  return bytes;
}

}  // namespace

bool overlaps_itself(const View& view) {
  if (view.numel() == 0) return false;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.sizes[axis] > 1) axes.emplace_back(view.strides[axis], view.sizes[axis]);
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

bool overlap(const View& first, const View& second) {
  if (first.numel() == 0 || second.numel() == 0) return false;
  const int64_t distance = address(second) - address(first);
  if (distance >= span_within(first, {}) || -distance >= span_within(second, {})) return false;
  // Column slices of one buffer interleave without touching: they are apart modulo its pitch.
  return std::ranges::none_of(first.strides, [&](int64_t stride) {
    const int64_t pitch = stride * first.element_bytes;
    if (pitch == 0) return false;
    const int64_t offset = (distance % pitch + pitch) % pitch;
    return offset >= span_within(first, pitch) && offset + span_within(second, pitch) <= pitch;
  });
}

}  // namespace torch_ck::ops
