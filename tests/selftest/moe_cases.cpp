// A mixture's kernels, on both of the paths that every GPU has.
#include <cmath>
#include <deque>
#include <numeric>

#include "gpu/moe/sorted.h"
#include "gpu/tile/gemm.h"
#include "selftest/gemm_data.h"
#include "selftest/numbers.h"

namespace torch_ck::gpu::selftest {
namespace {

using enum Format;
using Row = std::vector<double>;

struct MixtureSpec {
  int tokens = 2;
  int experts = 7;
  int choices = 3;
  int hidden = 288;
  int channels = 96;
  OperandSpec weights = {.preshuffled = true};
  ValuesSpec scale = {.row_shift = 7, .k_shift = 7};
  bool zero_points = false;
  Format x_format = kBFloat16;
  std::optional<InputFormat> input;
  Activation activation;
  bool weights_on_input = false;
  bool has_static_scales = false;  // one for each expert
  bool decodes = true;
  std::optional<TileKernel> kernel;  // of the first product, or the planner's choice
  int columns = 0;                   // of a run of the second, or the planner's choice

  [[nodiscard]] std::string name() const {
    return text("moe ", decodes ? "decode " : "sorted ", tokens, "x", hidden, "x", channels, " ",
                name_of(weights.format), weights.preshuffled ? " tiled " : " plain ",
                block_name(scale.row_shift, scale.k_shift), " ",
                name_of(input ? input->format : x_format),
                " activation=", static_cast<int>(activation.kind),
                kernel ? " " + name_of(*kernel) : "", has_static_scales ? " static" : "");
  }
};

template <typename T>
Bytes bytes_of(const std::vector<T>& numbers) {
  const auto* first = reinterpret_cast<const uint8_t*>(numbers.data());
  return {first, first + sizeof(T) * numbers.size()};
}

// One product's weights, for all experts.
class Stack {
 public:
  Stack(const MixtureSpec& spec, int n, int k, Random& random) : spec_(spec), n_(n), k_(k) {
    GemmSpec gemm{.n = n,
                  .k = k,
                  .a = {.format = kBFloat16},
                  .b = spec.weights,
                  .b_scale = spec.scale,
                  .bias = ValuesSpec{.row_shift = 0},
                  .data = Data::kGaussian};
    gemm.outer_scale = gemm.bias;
    if (spec.zero_points)
      gemm.b_zero = ValuesSpec{kUInt8, spec.scale.row_shift, spec.scale.k_shift};
    for (int expert = 0; expert < spec.experts; ++expert) experts_.emplace_back(gemm, random);
    const auto stacked = [&](int64_t& stride, Format format, auto part) {
      Bytes bytes;
      for (const GemmData& data : experts_)
        bytes.insert(bytes.end(), part(data).begin(), part(data).end());
      stride = std::ssize(part(experts_[0])) * 8 / bits_of(format);
      return buffers_.emplace_back(bytes).data();
    };
    ExpertStrides& strides = product_.weights.strides;
    Addresses at{};
    at.b = stacked(strides.b, kUInt8, [](auto& data) -> auto& { return data.b.bytes; });
    at.b_scale = stacked(strides.b_scale, spec.scale.format,
                         [](auto& data) -> auto& { return data.b_scale.bytes(); });
    at.b_zero =
        stacked(strides.b_zero, kUInt8, [](auto& data) -> auto& { return data.b_zero.bytes(); });
    at.bias =
        stacked(strides.bias, kFloat32, [](auto& data) -> auto& { return data.bias.bytes(); });
    at.outer_scale = stacked(strides.outer_scale, kFloat32,
                             [](auto& data) -> auto& { return data.outer_scale.bytes(); });
    product_.weights.first = describe(gemm, at);
    product_.weights.experts = spec.experts;
    product_.input = spec.input.value_or(InputFormat{.format = spec.x_format});
    if (!spec.has_static_scales) return;
    for (int expert = 0; expert < spec.experts; ++expert)
      static_scales_.push_back(static_cast<float>(3 + expert) / 64);
    product_.input.static_scales =
        reinterpret_cast<const float*>(buffers_.emplace_back(bytes_of(static_scales_)).data());
    product_.input.static_stride = 1;
  }

  [[nodiscard]] const MoeProduct& product() const { return product_; }

  // Adds each result's squared terms to `squares`.
  Row multiply(int expert, const Row& input, Row& squares) const {
    const GemmData& data = experts_[expert];
    Row sums(n_);
    squares.assign(n_, 0);
    for (int row = 0; row < n_; ++row) {
      sums[row] = data.bias.at(row, 0);
      for (int i = 0; i < k_; ++i) {
        const double term = input[i] * data.b.values[row * k_ + i] * data.outer_scale.at(row, 0);
        sums[row] += term;
        squares[row] += term * term;
      }
    }
    return sums;
  }

  [[nodiscard]] Row as_input(int expert, Row values) const {
    const InputFormat& input = product_.input;
    const auto rounded = [](Format format, double value) {
      return value_of(format, code_of(format, value));
    };
    const int group = input.k_shift == kWholeAxis ? k_ : 1 << input.k_shift;
    for (int first = 0; first < k_; first += group) {
      const int end = std::min(first + group, k_);
      double largest = 0;
      for (int i = first; i < end; ++i) largest = std::max(largest, std::abs(values[i]));
      const bool scaled = spec_.input && largest > 0;
      double scale =
          scaled ? rounded(input.scale_format, static_cast<float>(largest / limit_of(input.format)))
                 : 1;
      if (spec_.has_static_scales) scale = static_scales_[expert];
      for (int i = first; i < end; ++i)
        values[i] = scale * rounded(input.format, static_cast<float>(values[i] / scale));
    }
    return values;
  }

 private:
  const MixtureSpec& spec_;
  int n_;
  int k_;
  std::deque<GemmData> experts_;
  std::deque<Buffer> buffers_;
  std::vector<float> static_scales_;
  MoeProduct product_;
};

Row activate(const Activation& activation, const Row& sums, int channels) {
  Row values(channels);
  const double limit = activation.limit;
  for (int i = 0; i < channels; ++i) {
    const double x = std::min(sums[activation.interleaved ? 2 * i : i], limit);
    const double forms[] = {
        x / (1 + std::exp(-activation.alpha * x)), x / 2 * std::erfc(-x / std::sqrt(2.0)),
        x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))),
        x > 0 ? x * x : 0};
    values[i] = forms[static_cast<int>(activation.kind)];
    if (!activation.gated) continue;
    values[i] *=
        std::clamp(sums[activation.interleaved ? 2 * i + 1 : channels + i], -limit, limit) +
        activation.up_offset;
  }
  return values;
}

// What the second product got for each pair. `at` counts from the start of `scratch`.
std::vector<Row> read_inner(const MoeProblem& problem, const moe::SortedBuffers& at,
                            const Bytes& scratch) {
  const auto code_at = [&](const void* start, Format format, int64_t index) {
    return read_code(scratch, format,
                     reinterpret_cast<intptr_t>(start) * 8 / bits_of(format) + index);
  };
  const InputFormat& input = problem.second.input;
  const InputRows& rows = at.inner;
  std::vector<Row> inner(problem.routing.pairs());
  for (int pair = 0; pair < problem.routing.pairs(); ++pair) {
    const int64_t row = static_cast<int>(code_at(at.sorted.row_of_pair, kFloat32, pair));
    for (int i = 0; row >= 0 && i < problem.channels(); ++i) {
      const int64_t element = row * rows.stride * 8 / bits_of(input.format) + i;
      const int64_t group = row * rows.scale_row_stride + (i >> input.k_shift);
      inner[pair].push_back(value_of(input.format, code_at(rows.data, input.format, element)));
      if (!input.is_quantized()) continue;
      inner[pair][i] *= value_of(rows.scale_format, code_at(rows.scales, rows.scale_format, group));
    }
  }
  return inner;
}

// Whether each value is as near to the exact one as `rounded` is, give or take the first product's
// error. Near a tie it may then have rounded either way.
bool is_rounding_of(const Row& exact, const Row& rounded, const Row& found) {
  const double squares = std::inner_product(exact.begin(), exact.end(), exact.begin(), 0.0);
  const double typical = std::sqrt(squares / static_cast<double>(exact.size()));
  for (size_t i = 0; i < exact.size(); ++i) {
    const double error = (std::abs(exact[i]) + typical) / 256;
    const bool is_near = std::abs(found[i] - exact[i]) <= std::abs(rounded[i] - exact[i]) + error;
    if (!is_near) return false;
  }
  return true;
}

// False if the decode kernel was asked for, and declines. Only the sorted way fills `inner`.
bool run(const MixtureSpec& spec, const MoeProblem& problem, const DeviceInfo& device,
         std::vector<Row>& inner) {
  if (spec.decodes) {
    const auto plan = moe::plan_decode(problem, device);
    if (!plan) return false;
    const Buffer workspace(Bytes(moe::workspace_bytes(problem, *plan), kJunk));
    moe::run_plan(*plan, problem, device, workspace.data(), nullptr);
    return !workspace.download().empty();
  }
  moe::SortedPlan plan = moe::plan_sorted(problem, device, false, spec.kernel);
  if (spec.columns != 0) plan.columns = spec.columns;
  const Buffer workspace(Bytes(moe::workspace_bytes(problem, plan), kJunk));
  moe::run_plan(plan, problem, device, workspace.data(), nullptr,
                [&](const GroupedProblem& product) {
                  const GroupedPlan groups = plan_groups(product, device);
                  const Buffer partials(Bytes(groups.tiles.workspace_bytes(), kJunk));
                  tile::run_plan(groups, product, device, partials.data(), nullptr);
                });
  inner = read_inner(problem, moe::SortedBuffers(problem, plan), workspace.download());
  return true;
}

std::string check(const MixtureSpec& spec, const DeviceInfo& device) {
  Random random(spec.hidden + spec.tokens);
  const int hidden = spec.hidden;
  const Stack first(spec, spec.channels * (spec.activation.gated ? 2 : 1), hidden, random);
  const Stack second(spec, hidden, spec.channels, random);
  Bytes x(size_t{2} * spec.tokens * hidden);
  for (int i = 0; i < spec.tokens * hidden; ++i) {
    write_code(x, spec.x_format, i, code_of(spec.x_format, random.normal() / 16));
  }
  // A given kernel gets a whole tile. Else the first token repeats an expert, and some ids name
  // none.
  std::vector<int64_t> ids;
  std::vector<float> weights;
  for (int pair = 0; pair < spec.tokens * spec.choices; ++pair) {
    ids.push_back(spec.kernel ? 0 : pair < spec.choices ? 2 : random.between(-1, spec.experts));
    const bool is_expert = ids.back() >= 0 && ids.back() < spec.experts;
    weights.push_back(is_expert ? static_cast<float>(random.normal()) : NAN);
  }
  const Buffer x_buffer(x);
  const Buffer id_buffer(bytes_of(ids));
  const Buffer weight_buffer(bytes_of(weights));
  const Buffer out(Bytes(x.size(), kJunk));
  const MoeProblem problem{.x = x_buffer.data(),
                           .x_stride = 2 * hidden,
                           .x_format = spec.x_format,
                           .routing = {.tokens = spec.tokens,
                                       .choices = spec.choices,
                                       .experts = spec.experts,
                                       .ids = {id_buffer.data(), true},
                                       .weights = weight_buffer.data(),
                                       .weights_on_input = spec.weights_on_input},
                           .first = first.product(),
                           .activation = spec.activation,
                           .second = second.product(),
                           .result = {out.data(), hidden, spec.x_format}};
  std::vector<Row> found_inner;
  if (!run(spec, problem, device, found_inner)) return "the decode kernel declined it";

  const Bytes result = out.download();
  for (int token = 0; token < spec.tokens; ++token) {
    Row input(hidden);
    for (int i = 0; i < hidden; ++i)
      input[i] = value_of(spec.x_format, read_code(x, spec.x_format, token * hidden + i));
    Row expected(hidden);
    Row all_squares(hidden);
    for (int pair = token * spec.choices; pair < (token + 1) * spec.choices; ++pair) {
      if (std::isnan(weights[pair])) continue;
      const auto expert = static_cast<int>(ids[pair]);
      const double weight = spec.weights_on_input ? 1 : weights[pair];
      Row weighted = input;
      for (double& value : weighted)
        value = static_cast<float>(value * (spec.weights_on_input ? weights[pair] : 1));
      Row squares;
      const Row sums = first.multiply(expert, first.as_input(expert, weighted), squares);
      const Row exact = activate(spec.activation, sums, spec.channels);
      const Row rounded = second.as_input(expert, exact);
      const Row& inner = spec.decodes ? rounded : found_inner[pair];
      if (!is_rounding_of(exact, rounded, inner))
        return text("pair ", pair, " is activated wrongly");
      const Row outputs = second.multiply(expert, inner, squares);
      for (int i = 0; i < hidden; ++i) {
        expected[i] += weight * outputs[i];
        all_squares[i] += weight * weight * (squares[i] + outputs[i] * outputs[i]);
      }
    }
    for (int i = 0; i < hidden; ++i) {
      const double bound = std::abs(expected[i]) / 256 + std::sqrt(all_squares[i]) / 64;
      const double found =
          value_of(spec.x_format, read_code(result, spec.x_format, token * hidden + i));
      if (std::abs(found - expected[i]) <= bound) continue;
      return text("at [", token, ", ", i, "] came ", found, ", expected ", expected[i]);
    }
  }
  return "";
}

// The activating epilogue of every tile that the common recipes have.
template <typename Add>
void add_tiles(const DeviceInfo& device, Add add) {
  const Architecture architecture = device.architecture;
  const Format fp8 = format_of(Math::kFp8, architecture);
  const MixtureSpec base{
      .experts = 1, .choices = 1, .hidden = 256, .channels = 160, .decodes = false};
  const auto with = [&](Format weights, ValuesSpec scale, std::optional<InputFormat> input) {
    MixtureSpec spec = base;
    spec.weights.format = weights;
    spec.scale = scale;
    spec.input = input;
    return spec;
  };
  const std::pair<Recipe, MixtureSpec> mixtures[] = {
      {Recipe::kFp8, with(fp8, base.scale, {{.format = fp8, .k_shift = 7}})},
      {Recipe::kInt8, with(kInt8, base.scale, {{.format = kInt8, .k_shift = 7}})},
      {Recipe::kInt8Rows, with(kInt8, {.row_shift = 0}, {{.format = kInt8}})},
      {Recipe::kMxFp8, with(fp8, {kE8M0, 0, 5}, {{fp8, kE8M0, 5}})},
      {Recipe::kMxFp4, with(kFp4, {kE8M0, 0, 5}, {{kFp4, kE8M0, 5}})},
      {Recipe::kW4A8Fine, with(kInt4, {kBFloat16, 0, 5}, {{.format = fp8, .k_shift = 5}})},
      {Recipe::kW4Bf16, with(kInt4, {kBFloat16, 0, 7}, {})},
      {Recipe::kMxFp4Bf16, with(kFp4, {kE8M0, 0, 5}, {})}};
  int count = 0;
  for (auto [recipe, spec] : mixtures) {
    for (const TileKernel kernel : compiled_kernels(architecture)) {
      if (kernel.recipe != recipe) continue;
      spec.kernel = kernel;
      spec.tokens = shape_of(architecture, kernel).m + 3;
      ++count;
      spec.activation = {.gated = count % 5 != 0, .interleaved = count % 5 == 2};
      add(spec);
    }
  }
}

}  // namespace

std::vector<Case> moe_cases(const DeviceInfo& device) {
  using enum ActivationKind;
  const Format fp8 = format_of(Math::kFp8, device.architecture);
  const Format half = device.architecture == Architecture::kGfx90a ? kBFloat16 : kFloat16;
  const std::vector<MixtureSpec> specs = {
      {.channels = 160,
       .weights = {.format = fp8, .preshuffled = true},
       .input = InputFormat{.format = fp8, .k_shift = 7}},
      {.hidden = 1040,
       .channels = 48,
       .weights = {.format = kInt8},
       .scale = {.row_shift = 0},
       .input = InputFormat{.format = kInt8},
       .activation = {.kind = kGelu}},
      {.weights = {.format = kE5M2Fnuz},
       .scale = {kE8M0, 0, 5},
       .input = InputFormat{kE5M2Fnuz, kE8M0, 5},
       .activation = {.kind = kRelu2, .gated = false}},
      {.channels = 160, .activation = {.kind = kGeluTanh}, .columns = 256},
      {.channels = 160,
       .weights = {.format = kInt4, .preshuffled = true},
       .scale = {kBFloat16, 0, 7}},
      {.weights = {.format = kInt4},
       .scale = {kFloat16, 0, 4},
       .zero_points = true,
       .x_format = half,
       .activation = {.limit = 8}},
      {.weights = {.format = kFp4, .preshuffled = true},
       .scale = {kE8M0, 0, 5},
       .activation = {.interleaved = true, .limit = 7, .alpha = 1.702F, .up_offset = 1}},
      {.experts = 3,
       .hidden = 2080,
       .channels = 32,
       .weights = {.format = kFp4, .preshuffled = true},
       .scale = {kE4M3, 0, 4}},
      {.weights = {.format = kFp4},
       .scale = {kE8M0, 0, 5},
       .input = InputFormat{.format = fp8, .k_shift = 6}},
      {.weights = {.format = fp8},
       .scale = {.row_shift = 0},
       .input = InputFormat{.format = fp8},
       .weights_on_input = true,
       .has_static_scales = true},
      // The input's groups are shorter than the weights'.
      {.weights = {.format = kInt4},
       .scale = {kBFloat16, 0, 5},
       .input = InputFormat{.format = kInt8, .k_shift = 4}},
  };
  std::vector<Case> cases;
  const auto add = [&](const MixtureSpec& spec) {
    cases.push_back({spec.name(), [=] { return check(spec, device); }});
  };
  for (MixtureSpec spec : specs) {
    add(spec);
    spec.decodes = false;
    spec.tokens = spec.hidden > 1000 ? 3 : 12;
    add(spec);
  }
  add_tiles(device, add);
  // Several blocks sort, and each thread has several experts.
  add({.tokens = 1100,
       .experts = 600,
       .choices = 2,
       .hidden = 32,
       .channels = 32,
       .weights = {.format = kFp4},
       .scale = {kE8M0, 0, 4},
       .input = InputFormat{kFp4, kE8M0, 4},
       .decodes = false});
  return cases;
}

}  // namespace torch_ck::gpu::selftest
