// The tile engine's host interface. It needs no GPU headers; a stream is the runtime's handle.
// Every function works on the current device, and throws std::runtime_error if the runtime fails.
#pragma once

#include <cstddef>
#include <span>

#include "core/grouped.h"
#include "core/problem.h"
#include "gpu/platform/device.h"

namespace torch_ck::gpu::tile {

// A workspace is uninitialized, aligned to 256 bytes, and used on `stream` alone.
size_t workspace_bytes(const GemmProblem& problem, const DeviceInfo& device);
void quant_gemm(const GemmProblem& problem, const DeviceInfo& device, void* workspace,
                void* stream);

size_t workspace_bytes(const GroupedProblem& problem, const DeviceInfo& device);
void quant_gemm(const GroupedProblem& problem, const DeviceInfo& device, void* workspace,
                void* stream);

size_t workspace_bytes(std::span<const GemmProblem> problems, const DeviceInfo& device);
void quant_gemm(std::span<const GemmProblem> problems, const DeviceInfo& device, void* workspace,
                void* stream);

}  // namespace torch_ck::gpu::tile
