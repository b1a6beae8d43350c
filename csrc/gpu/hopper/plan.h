// Chooses among the FP8 and mixed kernels, and holds a plan for any family. Pure functions of the
// problem and the device.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <variant>

#include "gpu/hopper/fp8/plan.h"
#include "gpu/hopper/mixed/plan.h"
#include "gpu/hopper/skinny/plan.h"

namespace torch_ck::gpu::hopper {

// A pass over A before the GEMM, into the workspace.
enum class Pass : uint8_t {
  kNone,
  kCopy,   // to rows that TMA can read
  kWiden,  // to bfloat16, with its group scales multiplied in
};

struct Plan {
  Pass pass = Pass::kNone;
  std::variant<fp8::Plan, mixed::Plan, skinny::Plan> kernel;

  [[nodiscard]] int slices() const {
    const auto* const serial = std::get_if<fp8::Plan>(&kernel);
    return std::visit([](const auto& plan) { return plan.grid.slices; }, kernel) *
           (serial != nullptr ? serial->serial_slices : 1);
  }
  [[nodiscard]] double microseconds() const {
    return std::visit([](const auto& plan) { return plan.microseconds; }, kernel);
  }
};

// None if the problem belongs to the tile engine.
std::optional<Plan> best_plan(const Problem& problem, const Device& device);

// Such as "fp8/prefill/128x256" or "widen+mixed/64x128".
std::string name_of(const Plan& plan);

size_t workspace_bytes(const GemmProblem& problem, Pass pass);

// What is left for the GEMM. A lies at the start of the workspace, and any new scales follow.
Problem after_pass(Problem problem, Pass pass, const void* workspace);

}  // namespace torch_ck::gpu::hopper
