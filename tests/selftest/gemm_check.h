// Runs a GEMM and checks it against float64. A check returns what is wrong, or nothing.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "gpu/tile/plan.h"
#include "selftest/gemm_data.h"

namespace torch_ck::gpu::selftest {

std::string name_of(const GemmSpec& spec);

// Whether spec.kernel takes this problem.
bool is_runnable(const GemmSpec& spec, Architecture architecture);

TilePlan with_panels_of(const GemmSpec& spec, TilePlan plan);

// The data whose `b` and bias a row meets, or null for a row of zeros.
using WeightsOfRow = std::function<const GemmData*(int row)>;

std::string compare(const GemmSpec& spec, TileKernel kernel, Architecture architecture,
                    const Bytes& out, const Matrix& a, const WeightsOfRow& weights_of);

std::string check(const GemmSpec& spec, const DeviceInfo& device, uint64_t seed);

}  // namespace torch_ck::gpu::selftest
