// What the ops ask of a backend. Each library links exactly one definition.
#pragma once

#include <span>

#include "core/grouped.h"
#include "core/mhc.h"
#include "core/problem.h"
#include "core/quantize.h"
#include "ops/tensor.h"

namespace torch_ck::ops::backend {

// Refuses a device that this library has no kernels for.
void require_device(Place place);

void run(const GemmProblem& problem, Place place);
void run(const GroupedProblem& problem, Place place);
// At least one problem. They share the formats of a, b and the output, and batch_invariant.
void run(std::span<const GemmProblem> problems, Place place);
void run(const QuantizeProblem& problem, Place place);
void run(const MhcPreProblem& problem, Place place);
void run(const MhcPostProblem& problem, Place place);

}  // namespace torch_ck::ops::backend
