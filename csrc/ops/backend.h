// What the ops ask of a backend. Each library links exactly one definition.
#pragma once

#include <span>
#include <variant>

#include "core/grouped.h"
#include "core/kernel_choice.h"
#include "core/mhc.h"
#include "core/moe.h"
#include "core/problem.h"
#include "core/quantize.h"
#include "ops/tensor.h"

namespace torch_ck::ops::backend {

// Refuses a device that this library has no kernels for.
void require_device(Place place);

// At least one problem. They share the formats of a, b and the output, and batch_invariant.
using ProblemList = std::span<const GemmProblem>;

using AnyProblem =
    std::variant<const GemmProblem*, const GroupedProblem*, const ProblemList*, const MoeProblem*,
                 const QuantizeProblem*, const MhcPreProblem*, const MhcPostProblem*>;
void run(const AnyProblem& problem, Place place);

using AnyProduct = std::variant<GemmProblem, GroupedProblem>;
KernelChoice explain(const AnyProduct& problem, Place place);

}  // namespace torch_ck::ops::backend
