// Whether tensors share memory.
#pragma once

#include "ops/tensor.h"

namespace torch_ck::ops {

// Both are exact for slices of a padded matrix, and err towards true for stranger strides.
bool overlaps_itself(const View& view);
bool overlap(const View& first, const View& second);

}  // namespace torch_ck::ops
