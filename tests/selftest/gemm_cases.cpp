// Every compiled GEMM kernel meets the shapes and layouts at which a pipeline breaks. Formats take
// turns, and scales are drawn from those that the kernel accepts.
#include <algorithm>
#include <bit>
#include <limits>
#include <stdexcept>

#include "selftest/gemm_check.h"
#include "selftest/grouped_check.h"
#include "selftest/selftest.h"

namespace torch_ck::gpu::selftest {
namespace {

using enum Format;

constexpr Format kOperandFormats[] = {kE4M3, kInt4,    kInt8,     kE4M3Fnuz, kBFloat16,
                                      kFp4,  kFloat16, kE5M2Fnuz, kE5M2};

constexpr OperandSpec kPreshuffled = {.preshuffled = true};

constexpr OperandSpec permuted(uint8_t log2_repeats, uint8_t log2_waves) {
  return {.preshuffled = true, .permutation = {log2_repeats, log2_waves}};
}

// A list's scales are drawn for this, whose every axis has several blocks.
const GemmSpec kListMode = {.m = 2, .n = 200, .k = 1024};

// A float32 result of Gaussian data shows any change in the order of a sum.
GemmSpec batch_invariant(GemmSpec spec) {
  spec.data = Data::kGaussian;
  spec.batch_invariant = true;
  return spec;
}

class CaseList {
 public:
  explicit CaseList(const DeviceInfo& device) : device_(device) {}

  std::vector<Case> build() && {
    for (const TileKernel kernel : compiled_kernels(device_.architecture)) {
      choose(kernel);
      add_shapes();
      add_every_code();
      if (shape_of(device_.architecture, kernel).is_pipelined()) add_ring_remainders();
      if (stands_for_all(kernel)) add_schedules();
      if (kernel.recipe == Recipe::kGeneral) add_pairings();
    }
    kernel_.reset();
    add_planned();
    add_planned_invariance();
    for (const TileKernel kernel : compiled_kernels(device_.architecture)) {
      choose(kernel);
      add_edges();
    }
    for (const TileKernel kernel : compiled_kernels(device_.architecture)) {
      choose(kernel);
      add_groups();
      if (stands_for_all(kernel)) add_routings();
    }
    kernel_.reset();
    group_shift_ = 7;
    add_planned_groups();
    add_split_groups();
    return std::move(cases_);
  }

 private:
  // For the cases that do not depend on the recipe.
  static bool stands_for_all(TileKernel kernel) {
    return kernel.recipe == Recipe::kInt8 || kernel == TileKernel{Recipe::kInt8Rows, Tile::k64x128};
  }

  void choose(TileKernel kernel) {
    kernel_ = kernel;
    const RecipeTraits traits = traits_of(kernel.recipe);
    const auto formats_of = [&](int bits) {
      std::vector<Format> formats;
      for (const Format format : kOperandFormats) {
        const bool fits = bits == bits_of(traits.math)
                              ? format == format_of(traits.math, device_.architecture)
                              : bits == bits_of(format);
        if (fits || kernel.recipe == Recipe::kGeneral) formats.push_back(format);
      }
      return formats;
    };
    a_formats_ = formats_of(traits.activation_bits);
    if (traits.takes_nibbles(device_.architecture))
      a_formats_.insert(a_formats_.end(), {kInt4, kFp4});
    b_formats_ = formats_of(traits.weight_bits);
    group_shift_ = std::countr_zero(static_cast<unsigned>(traits.group));
    // The pipeline takes whole 16-byte chunks of weights.
    least_k_ = kernel.recipe == Recipe::kGeneral ? 6 : 128 / traits.weight_bits;
    if (traits.scaling == Scaling::kColumn && shape_of(device_.architecture, kernel).is_pipelined())
      b_formats_ = {kInt4};
    if (traits.scaling == Scaling::kFolded) {
      b_formats_ = {kFp4};
      least_k_ = 96;  // more than one group
    }
  }

  void add_shapes() {
    const TileShape shape = shape_of(device_.architecture, *kernel_);
    const int tokens = shape.m;
    const int rows = shape.n();
    const int stage = shape.k();
    const int b_offset = kernel_->recipe == Recipe::kGeneral ? 2 : 0;
    add({.m = tokens, .n = rows, .k = 2 * greater(stage, 128), .b = kPreshuffled});
    add({.m = tokens + 3,
         .n = rows + 5,
         .k = 2 * stage + least_k_,
         .a = {.padding = 6, .offset = 2},
         .b = {.padding = 16, .offset = b_offset},
         .out_padding = 3});
    add({.m = 1, .n = 7, .k = least_k_});
    add({.m = tokens - 1, .n = 40, .k = 512 + least_k_, .b = kPreshuffled, .split_k = 3});
    add({.m = 9, .n = 128, .k = 256 - least_k_, .b = permuted(1, 1), .out_padding = 8});
    add({.m = 5, .n = 70, .k = 256, .b = permuted(2, 0), .split_k = 2});
    add({.m = 6,
         .n = 19,
         .k = 128 + least_k_,
         .a = {.padding = 16},
         .data = Data::kIntegersWithNan});
    add({.m = 11, .n = 48, .k = 3 * stage + 128, .b = kPreshuffled, .data = Data::kGaussian});
  }

  // Every count of stages that the ring can leave over, with a short last one and without.
  void add_ring_remainders() {
    const TileShape shape = shape_of(device_.architecture, *kernel_);
    for (int stages = 1; stages <= 2 * shape.stages; ++stages) {
      add({.m = 3,
           .n = 40,
           .k = stages * shape.k() + stages % 3 * least_k_,
           .b = {.preshuffled = stages % 2 == 0}});
    }
  }

  void add_every_code() {
    GemmSpec spec = {.m = 16, .n = 16, .k = 128, .data = Data::kEveryWeightCode};
    for (const Format format : b_formats_) add(spec, next_a_format(), format);
    spec.data = Data::kEveryActivationCode;
    for (const Format format : a_formats_) add(spec, format, next_b_format());
  }

  void add_edges() {
    const RecipeTraits traits = traits_of(kernel_->recipe);
    GemmSpec spec = {.m = 16, .n = 70, .k = 256 + least_k_};
    for (const Data data :
         {Data::kSpecialScales, Data::kTinyActivationScales, Data::kTinyWeightScales}) {
      spec.data = data;
      if (data == Data::kSpecialScales || !traits.is_nvfp4()) add(spec);  // its scales are not E8M0
    }
    if (traits.is_nvfp4()) {
      for (const Format format : {kE4M3, kE4M3Fnuz}) {
        add_case("gemm", GemmSpec{.m = 16,
                                  .n = 256,
                                  .k = 128,
                                  .a = {.format = a_formats_.front()},
                                  .b = {.format = kFp4},
                                  .b_scale = ValuesSpec{format, 0, 4},
                                  .data = Data::kExtremeWeightScales,
                                  .kernel = kernel_});
      }
      if (traits.takes_nibbles(device_.architecture)) add_folded_tokens();
    } else if (traits.scaling == Scaling::kFolded) {
      // A wave's 32 rows share a scale, as one unusual scale changes the method for them all.
      add_case("gemm", GemmSpec{.m = 16,
                                .n = 32 * static_cast<int>(std::size(kExtremeExponents) + 1),
                                .k = 128,
                                .a = {.format = a_formats_.front()},
                                .b = {.format = kFp4},
                                .b_scale = ValuesSpec{kE8M0, 5, 5},
                                .data = Data::kExtremeWeightScales,
                                .kernel = kernel_});
    }
    // e5m2 has the most such codes.
    const auto e5m2_or = [](const std::vector<Format>& formats, Format other) {
      return std::ranges::count(formats, kE5M2) != 0 ? kE5M2 : other;
    };
    add({.m = 16, .n = 16, .k = 128, .data = Data::kNonFiniteCodes},
        e5m2_or(a_formats_, next_a_format()), e5m2_or(b_formats_, next_b_format()));
    add(batch_invariant({.m = shape_of(device_.architecture, *kernel_).m + 3, .n = 16, .k = 256}));
  }

  // NVFP4 on both sides, which few draws come to.
  void add_folded_tokens() {
    for (const Data data : {Data::kIntegers, Data::kGaussian, Data::kSpecialScales}) {
      for (const Format format : {kFp4, kInt4}) {
        add_case("gemm", GemmSpec{.m = 19,
                                  .n = 40,
                                  .k = 608,
                                  .a = {.format = format},
                                  .b = {.format = kFp4},
                                  .a_scale = ValuesSpec{kE4M3, 0, 4, format == kInt4},
                                  .b_scale = ValuesSpec{kE4M3, 0, 4},
                                  .split_k = 2,
                                  .data = data,
                                  .kernel = kernel_});
      }
    }
  }

  // The order of tiles, the panels and the reduction do not depend on the recipe.
  void add_schedules() {
    const TileShape shape = shape_of(device_.architecture, *kernel_);
    if (shape.m == 16) add({.m = 10 * 16 + 1, .n = 2 * shape.n() + 8, .k = 32});
    add({.m = 7, .n = 300, .k = 144, .b = permuted(1, 2), .split_k = 2, .small_panels = true});
    add({.m = 7, .n = 264, .k = 48, .b = permuted(4, 0), .small_panels = true});
    add({.m = 3, .n = 18, .k = 11 * 128, .split_k = 11});
  }

  void add_pairings() {
    for (const Format a : kOperandFormats) {
      for (const Format b : kOperandFormats) {
        const bool odd = bits_of(a) != 4 && bits_of(b) != 4;
        add({.m = 5, .n = 19, .k = odd ? 75 : 74, .b = {.preshuffled = random_.between(0, 1) == 1}},
            a, b);
      }
    }
  }

  void add_planned() {
    group_shift_ = 7;
    const Format fp8 = format_of(Math::kFp8, device_.architecture);
    add({.m = 3, .n = 20, .k = 0, .split_k = 0}, fp8, fp8);
    add({.m = 1, .n = 64, .k = 4096, .b = kPreshuffled, .split_k = 0}, fp8, fp8);
    add({.m = 150, .n = 192, .k = 256, .b = kPreshuffled, .split_k = 0}, fp8, fp8);
    add({.m = 4, .n = 96, .k = 2048, .b = kPreshuffled, .split_k = 0}, kBFloat16, kInt4);
  }

  void add_planned_invariance() {
    const Format fp8 = format_of(Math::kFp8, device_.architecture);
    const GemmSpec invariant = batch_invariant({.m = 150, .n = 32, .k = 1024, .split_k = 0});
    add(invariant, fp8, fp8);
    add(invariant, kInt8, kInt8);
    add(invariant, kBFloat16, kInt4);
  }

  // Few blocks, so that each takes one task after another.
  void add_groups() {
    const int tokens = shape_of(device_.architecture, *kernel_).m;
    add_grouped({.gemm = draw({.m = tokens + 7, .n = 24, .k = 128 + least_k_}),
                 .offsets = {0, 3, 3, tokens + 5},
                 .blocks = 2});
    add_grouped(
        {.gemm = draw({.m = 9, .n = 20, .k = 256 + least_k_, .b = kPreshuffled, .split_k = 2}),
         .offsets = {2, 2, 7},
         .blocks = 3,
         .gathers = true});
    add_list(draw(kListMode),
             {{.m = 3, .n = 17, .k = least_k_},
              {.m = tokens + 1, .n = 16, .k = 128 + least_k_},
              {.m = 2, .n = 21, .k = 256 + least_k_, .split_k = 2}},
             2);
  }

  // Finding a tile's expert does not depend on the recipe.
  void add_routings() {
    const TileShape shape = shape_of(device_.architecture, *kernel_);
    const int tokens = shape.m;
    constexpr int kLeast = std::numeric_limits<int32_t>::min();
    constexpr int kMost = std::numeric_limits<int32_t>::max();
    for (const int split_k : {1, 2}) {
      const GemmSpec gemm = {.m = 20, .n = 18, .k = 144, .split_k = split_k};
      add_grouped({.gemm = draw(gemm), .offsets = {0, 0}});
      add_grouped({.gemm = draw(gemm), .offsets = {-5, 7, 2, kLeast, 9, kMost, 3, 25}});
      GemmSpec panels = {.m = 11, .n = 264, .k = 144, .b = permuted(1, 1), .split_k = split_k};
      panels.small_panels = true;
      if (tokens == 64) add_grouped({.gemm = draw(panels), .offsets = {2, 9}});
    }
    if (tokens != 16) return;
    add_grouped({.gemm = draw({.m = 10 * tokens, .n = shape.n() + 8, .k = 16, .out_padding = 5}),
                 .offsets = {1, 9 * tokens + 2, 10 * tokens},
                 .blocks = 8});
    // Experts on both sides of where lanes and rounds of the search meet. The others' offsets fall.
    for (const int split_k : {1, 2}) {
      std::vector<int32_t> offsets(600, 1);
      int end = 1;
      for (const int expert : {3, 4, 7, 8, 255, 256, 511, 599}) {
        offsets[expert] = end += expert == 8 ? tokens + 1 : 2;
      }
      add_grouped({.gemm = draw({.m = end + 1, .n = 9, .k = 144, .split_k = split_k}),
                   .offsets = offsets,
                   .blocks = 4});
    }
  }

  void add_planned_groups() {
    const Format fp8 = format_of(Math::kFp8, device_.architecture);
    const auto grouped = [&](const GemmSpec& gemm, Format a, Format b, int64_t gap = 0) {
      add_grouped({.gemm = draw(gemm, a, b), .offsets = {3, 3, gemm.m - 2}, .gap = gap});
    };
    grouped({.m = 7, .n = 20, .k = 0, .split_k = 0}, fp8, fp8);
    grouped({.m = 9, .n = 32, .k = 4096, .b = kPreshuffled, .split_k = 0}, fp8, fp8);
    grouped({.m = 9, .n = 32, .k = 128, .split_k = 0}, fp8, fp8, 2);
    grouped({.m = 150, .n = 64, .k = 256, .b = permuted(1, 1), .split_k = 0}, kBFloat16, kFp4);
    grouped(batch_invariant({.m = 30, .n = 32, .k = 1024, .split_k = 0}), kInt8, kInt8);
    grouped(batch_invariant({.m = 30, .n = 32, .k = 1024, .split_k = 0}), kBFloat16, kInt4);
    for (const int split_k : {1, 2}) {
      GemmSpec far = draw({.m = 5, .n = 16, .k = 256, .split_k = split_k}, kBFloat16, kInt4);
      far.b_scale = {.row_shift = 0, .k_shift = 7};
      far.b_zero = {.format = kUInt8, .row_shift = 0, .k_shift = 7};
      far.bias = {.row_shift = 0};
      far.out_format = kFloat32;
      add_grouped({.gemm = far, .offsets = {0, 0, 0, 5}, .gap = int64_t{1} << 32});
    }

    // Layouts, empty and ragged K, and more entries than one kernel's arguments hold.
    std::vector<GemmSpec> mixed = {{.m = 70, .n = 40, .k = 256, .b = kPreshuffled, .split_k = 0},
                                   {.m = 3, .n = 5, .k = 0, .split_k = 0},
                                   {.m = 1, .n = 64, .k = 128, .b = permuted(1, 1), .split_k = 0},
                                   {.m = 4, .n = 9, .k = 70, .split_k = 0},
                                   {.m = 2, .n = 16, .k = 4096, .split_k = 0}};
    add_list(draw(kListMode, fp8, fp8), mixed);
    add_list(draw(batch_invariant(kListMode), kBFloat16, kInt4), mixed);
    std::vector<GemmSpec> many(25);
    for (int i = 0; i < std::ssize(many); ++i) {
      many[i] = {.m = 1 + i % 5, .n = 7 + i, .k = 144 + i % 2 * 128, .split_k = 1 + i % 3 / 2};
    }
    add_list(draw(kListMode, kInt8, kInt8), many);
  }

  // Every block has a scale of its own, so that a slice or an expert that takes another's shows.
  void add_split_groups() {
    const Format fp8 = format_of(Math::kFp8, device_.architecture);
    for (const bool column_major : {false, true}) {
      const GemmSpec gemm = {.m = 12,
                             .n = 136,
                             .k = 4 * 128 + 48,
                             .a = {.format = fp8},
                             .b = {.format = fp8},
                             .a_scale = ValuesSpec{kFloat32, 0, 7, column_major},
                             .b_scale = ValuesSpec{kFloat32, 7, 7},
                             .split_k = 3,
                             .data = Data::kGaussian};
      add_grouped({.gemm = gemm, .offsets = {4, 4, 11}});
      add_list(gemm, {{.m = 5, .n = 136, .k = gemm.k, .split_k = 3},
                      {.m = 3, .n = 16, .k = 2 * 128 + 16, .split_k = 2}});
    }
  }

  Format next_a_format() { return a_formats_[a_turn_++ % a_formats_.size()]; }
  Format next_b_format() { return b_formats_[b_turn_++ % b_formats_.size()]; }

  std::optional<ValuesSpec> draw_scale(std::initializer_list<int> row_shifts) {
    if (random_.between(0, 9) == 0) return std::nullopt;
    const int group = group_shift_;
    return ValuesSpec{
        .format = random_.among({kFloat32, kFloat32, kBFloat16, kFloat16, kE8M0, kE4M3, kE4M3Fnuz}),
        .row_shift = static_cast<uint8_t>(random_.among(row_shifts)),
        .k_shift =
            static_cast<uint8_t>(random_.among({group, group, group, group + 1, +kWholeAxis})),
        .column_major = random_.between(0, 1) == 1};
  }

  // Several blocks of rows, so that a NaN leaves the others to be checked.
  ValuesSpec draw_edge_scale(std::initializer_list<int> row_shifts, bool e8m0) {
    ValuesSpec scale = draw_scale(row_shifts).value_or(ValuesSpec{.row_shift = 0});
    if (e8m0)
      scale.format = kE8M0;
    else if (scale.format == kE8M0)
      scale.format = kFloat32;
    return scale;
  }

  void draw_rest(GemmSpec& spec) {
    const bool tiny =
        spec.data == Data::kTinyActivationScales || spec.data == Data::kTinyWeightScales;
    if (tiny || spec.data == Data::kSpecialScales) {
      const bool e8m0 = tiny || (kernel_ && traits_of(kernel_->recipe).is_microscaled() &&
                                 !traits_of(kernel_->recipe).is_nvfp4());
      spec.a_scale = draw_edge_scale({0}, e8m0);
      spec.b_scale = draw_edge_scale({0, 0, 4}, e8m0);
    } else {
      spec.a_scale = draw_scale({0, 0, 0, kWholeAxis});
      spec.b_scale = draw_scale({0, 0, 0, 2, 4, 5, 7, kWholeAxis});
    }
    if (spec.batch_invariant && spec.a_scale) {
      spec.a_scale->row_shift = 0;
      spec.a_scale->column_major = false;
    }
    // Sums of far-apart values would not be exact.
    const bool single_terms =
        spec.data == Data::kEveryWeightCode || spec.data == Data::kEveryActivationCode;
    spec.b_zero.reset();
    if (spec.b.format == kInt4 && spec.b_scale && spec.data != Data::kEveryActivationCode &&
        random_.between(0, 2) != 0) {
      spec.b_zero = spec.b_scale;
      spec.b_zero->format = kUInt8;
    }
    if (single_terms || tiny || spec.batch_invariant) return;
    spec.out_format = random_.among({kFloat32, kBFloat16, kFloat16});
    // Large zero points and Gaussian data could overflow float16.
    if ((spec.b_zero || spec.data == Data::kGaussian) && spec.out_format == kFloat16)
      spec.out_format = kFloat32;
    spec.outer_scale.reset();
    if (random_.between(0, 2) == 0) {
      spec.outer_scale = {.row_shift = random_.among<uint8_t>({0, kWholeAxis})};
    }
    spec.bias.reset();
    if (random_.between(0, 2) != 0) {
      spec.bias = {.format = random_.among({kFloat32, kBFloat16, kFloat16}), .row_shift = 0};
    }
  }

  // A pipelined loop needs a whole stage of K, and on NVIDIA aligned activations.
  void fit_to_kernel(GemmSpec& spec) const {
    if (!kernel_) return;
    const TileShape shape = shape_of(device_.architecture, *kernel_);
    if (!shape.is_pipelined()) return;
    if (spec.k < shape.k()) spec.k += shape.k();
    if (is_nvidia(device_.architecture)) {
      spec.a.offset = 0;
      spec.a.padding = round_up(spec.a.padding, kChunkBytes);
    }
  }

  GemmSpec draw(const GemmSpec& spec) { return draw(spec, next_a_format(), next_b_format()); }

  GemmSpec draw(GemmSpec spec, Format a, Format b) {
    spec.kernel = kernel_;
    spec.a.format = a;
    spec.b.format = b;
    fit_to_kernel(spec);
    if (bits_of(b) == 16 && spec.b.preshuffled) spec.b = {.format = b};
    for (int attempt = 0; attempt < 1000000; ++attempt) {
      draw_rest(spec);
      if (is_runnable(spec, device_.architecture)) return spec;
    }
    throw std::logic_error("the kernel takes no such problem: " + name_of(spec));
  }

  template <typename Spec>
  void add_case(const char* kind, const Spec& spec) {
    cases_.push_back(
        {text(kind, " ", name_of(spec)),
         [spec, device = device_, seed = cases_.size()] { return check(spec, device, seed); }});
  }

  void add(const GemmSpec& spec) { add_case("gemm", draw(spec)); }
  void add(const GemmSpec& spec, Format a, Format b) { add_case("gemm", draw(spec, a, b)); }
  void add_grouped(const GroupedSpec& spec) { add_case("grouped", spec); }

  // Each of `shapes` gives its sizes, layout and split, and `mode` the rest.
  void add_list(const GemmSpec& mode, const std::vector<GemmSpec>& shapes, int blocks = 0) {
    ListSpec list{.blocks = blocks};
    for (const GemmSpec& shape : shapes) {
      GemmSpec& spec = list.gemms.emplace_back(mode);
      spec.m = shape.m;
      spec.n = shape.n;
      spec.k = shape.k;
      spec.b = shape.b;
      spec.b.format = mode.b.format;
      spec.split_k = shape.split_k;
      fit_to_kernel(spec);
    }
    add_case("grouped list", list);
  }

  DeviceInfo device_;
  Random random_{2};
  std::vector<Case> cases_;

  std::optional<TileKernel> kernel_;
  std::vector<Format> a_formats_;
  std::vector<Format> b_formats_;
  size_t a_turn_ = 0;
  size_t b_turn_ = 0;
  int group_shift_ = 0;
  int least_k_ = 0;
};

}  // namespace

std::vector<Case> gemm_cases(const DeviceInfo& device) { return CaseList(device).build(); }

}  // namespace torch_ck::gpu::selftest
