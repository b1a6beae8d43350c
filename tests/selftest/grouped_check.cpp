#include "selftest/grouped_check.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "gpu/tile/gemm.h"
#include "gpu/tile/tile.h"
#include "selftest/gemm_check.h"
#include "selftest/numbers.h"

namespace torch_ck::gpu::selftest {
namespace {

// The data of each expert that has rows.
using Experts = std::map<int, GemmData>;

// For every row up to the last expert's.
std::vector<int> experts_of_rows(const GroupedSpec& spec) {
  std::vector<int> experts;
  for (int expert = 0; expert < std::ssize(spec.offsets); ++expert) {
    while (std::ssize(experts) < std::min(spec.offsets[expert], spec.gemm.m)) {
      experts.push_back(expert);
    }
  }
  return experts;
}

// One tensor of every expert, in device memory.
class Stack {
 public:
  // `part` picks that tensor's bytes from an expert's data.
  template <typename Part>
  Stack(const Experts& experts, const GemmData& any, int element_bytes, int64_t gap, Part part)
      : stride_(std::ssize(part(any)) / element_bytes + gap),
        skipped_(experts.empty() ? 0 : experts.begin()->first * stride_ * element_bytes),
        buffer_([&] {
          Bytes bytes;
          for (const auto& [expert, data] : experts) {
            if (part(data).empty()) break;
            bytes.resize(expert * stride_ * element_bytes - skipped_, kJunk);
            bytes.insert(bytes.end(), part(data).begin(), part(data).end());
          }
          return experts.empty() ? part(any) : bytes;
        }()) {}

  [[nodiscard]] int64_t stride() const { return stride_; }

  // Where expert 0 would be.
  [[nodiscard]] const void* data() const {
    const auto address = reinterpret_cast<uintptr_t>(buffer_.data());
    return address == 0 ? nullptr : reinterpret_cast<const void*>(address - skipped_);
  }

 private:
  int64_t stride_;
  int64_t skipped_;
  Buffer buffer_;
};

void spoil_rows(const GemmSpec& spec, int first_row, Bytes& a) {
  const Format format = spec.a.format;
  const size_t first =
      static_cast<size_t>(first_row) * (row_bytes(format, spec.k) + spec.a.padding);
  if (first >= a.size()) return;
  std::fill(a.begin() + first, a.end(), is_fp8(format) ? code_of(format, NAN) : kJunk);
}

Bytes bytes_of(const std::vector<int32_t>& numbers) {
  const auto* first = reinterpret_cast<const uint8_t*>(numbers.data());
  return {first, first + sizeof(int32_t) * numbers.size()};
}

// Draws a_rows among the first `rows`, with repeats, and moves the values of `a` to match.
Bytes gather(int k, int rows, Matrix& a, Random& random) {
  const std::vector<double> stored = a.values;
  std::vector<int32_t> a_rows(rows);
  for (int row = 0; row < rows; ++row) {
    a_rows[row] = random.between(0, rows - 1);
    std::copy_n(&stored[a_rows[row] * k], k, &a.values[row * k]);
  }
  return bytes_of(a_rows);
}

TileKernel run(const GroupedSpec& spec, const GroupedProblem& problem, const DeviceInfo& device) {
  if (!spec.gemm.kernel) {
    const Buffer workspace(Bytes(tile::workspace_bytes(problem, device), kJunk));
    tile::quant_gemm(problem, device, workspace.data(), nullptr);
    return plan_groups(problem, device).tiles.kernel;
  }
  GroupedPlan plan = plan_groups(problem, device, *spec.gemm.kernel);
  plan.tiles = with_panels_of(spec.gemm, plan.tiles);
  if (spec.blocks != 0) plan.blocks = spec.blocks;
  const Buffer workspace(Bytes(plan.tiles.workspace_bytes(), kJunk));
  tile::run_plan(plan, problem, device, workspace.data(), nullptr);
  return plan.tiles.kernel;
}

ListPlan run(const ListSpec& spec, std::span<const GemmProblem> problems,
             const DeviceInfo& device) {
  const std::optional<TileKernel> kernel = spec.gemms.front().kernel;
  if (!kernel) {
    const Buffer workspace(Bytes(tile::workspace_bytes(problems, device), kJunk));
    tile::quant_gemm(problems, device, workspace.data(), nullptr);
    return plan_list(problems, device);
  }
  ListPlan plan = plan_list(problems, device, *kernel);
  if (spec.blocks != 0) plan.front().most_blocks = spec.blocks;
  const Buffer workspace(Bytes(tile::workspace_bytes(plan), kJunk));
  tile::run_plan(plan, problems, device, workspace.data(), nullptr);
  return plan;
}

Bytes dense_result(const GemmSpec& spec, GemmProblem problem, const DeviceInfo& device) {
  const Buffer out(untouched_output(spec));
  problem.out.data = out.data();
  const Buffer workspace(Bytes(tile::workspace_bytes(problem, device), kJunk));
  tile::quant_gemm(problem, device, workspace.data(), nullptr);
  return out.download();
}

}  // namespace

std::string name_of(const GroupedSpec& spec) {
  constexpr size_t kMostNamed = 8;
  std::string name = text(name_of(spec.gemm), " offsets=");
  for (size_t i = 0; i < std::min(spec.offsets.size(), kMostNamed); ++i) {
    name += text(i == 0 ? "" : ",", spec.offsets[i]);
  }
  return text(name, spec.offsets.size() > kMostNamed ? ",..." : "", " gap=", spec.gap,
              spec.gathers ? " gathered" : "");
}

std::string name_of(const ListSpec& spec) {
  return text(name_of(spec.gemms.front()), " and ", spec.gemms.size() - 1, " more");
}

std::string check(const GroupedSpec& spec, const DeviceInfo& device, uint64_t seed) {
  const GemmSpec& gemm = spec.gemm;
  const std::vector<int> expert_of = experts_of_rows(spec);
  Random random(seed);
  GemmData tokens(gemm, random);
  spoil_rows(gemm, static_cast<int>(expert_of.size()), tokens.a.bytes);
  Experts experts;
  for (const int expert : expert_of) experts.try_emplace(expert, gemm, random);

  const auto stack_of = [&](const std::optional<ValuesSpec>& values, Values GemmData::* member) {
    return Stack(experts, tokens, values ? bits_of(values->format) / 8 : 1, spec.gap,
                 [&](const GemmData& data) -> const Bytes& { return (data.*member).bytes(); });
  };
  const Stack b(experts, tokens, 1, spec.gap,
                [](const GemmData& data) -> const Bytes& { return data.b.bytes; });
  const Stack b_scale = stack_of(gemm.b_scale, &GemmData::b_scale);
  const Stack b_zero = stack_of(gemm.b_zero, &GemmData::b_zero);
  const Stack bias = stack_of(gemm.bias, &GemmData::bias);
  const Stack outer_scale = stack_of(gemm.outer_scale, &GemmData::outer_scale);
  const Buffer offsets(bytes_of(spec.offsets));
  const Buffer a_rows(spec.gathers ? gather(gemm.k, std::ssize(expert_of), tokens.a, random)
                                   : Bytes{});
  const DeviceGemm dense(gemm, tokens);
  const Addresses& at = dense.addresses();
  const GroupedProblem problem = {
      .first = describe(gemm, {at.a, b.data(), at.a_scale, b_scale.data(), b_zero.data(),
                               bias.data(), at.out, outer_scale.data()}),
      .offsets = reinterpret_cast<const int32_t*>(offsets.data()),
      .experts = static_cast<int>(spec.offsets.size()),
      .strides = {b.stride(), b_scale.stride(), b_zero.stride(), bias.stride(),
                  outer_scale.stride()},
      .a_rows = reinterpret_cast<const int32_t*>(a_rows.data())};

  const TileKernel kernel = run(spec, problem, device);
  const Bytes result = dense.result();
  std::string fault = compare(gemm, kernel, device.architecture, result, tokens.a, [&](int row) {
    return row < std::ssize(expert_of) ? &experts.at(expert_of[row]) : nullptr;
  });
  if (!fault.empty() || !gemm.batch_invariant) return fault;

  const int pitch = row_bytes(gemm.out_format, gemm.n);
  for (const auto& [expert, data] : experts) {
    const Bytes alone = dense_result(gemm, problem.with_expert(expert), device);
    const auto rows = std::ranges::equal_range(expert_of, expert);
    const int64_t first = (rows.begin() - expert_of.begin()) * pitch;
    if (!std::equal(&alone[first], &alone[first] + rows.size() * pitch, &result[first])) {
      return text("expert ", expert, " has other bits in a dense GEMM");
    }
  }
  return {};
}

std::string check(const ListSpec& spec, const DeviceInfo& device, uint64_t seed) {
  Random random(seed);
  std::deque<GemmData> data;
  std::deque<DeviceGemm> gemms;
  std::vector<GemmProblem> problems;
  for (const GemmSpec& gemm : spec.gemms) {
    gemms.emplace_back(gemm, data.emplace_back(gemm, random));
    problems.push_back(describe(gemm, gemms.back().addresses()));
  }
  std::map<size_t, TileKernel> kernels;
  for (const ListLaunch& launch : run(spec, problems, device)) {
    for (const auto& [index, plan] : launch.members) kernels[index] = plan.kernel;
  }
  for (size_t i = 0; i < problems.size(); ++i) {
    const GemmSpec& gemm = spec.gemms[i];
    const Bytes result = gemms[i].result();
    const std::string fault = compare(gemm, kernels.at(i), device.architecture, result, data[i].a,
                                      [&](int) { return &data[i]; });
    if (!fault.empty()) return text("problem ", i, ": ", fault);
    if (gemm.batch_invariant && dense_result(gemm, problems[i], device) != result) {
      return text("problem ", i, " has other bits on its own");
    }
  }
  return {};
}

}  // namespace torch_ck::gpu::selftest
